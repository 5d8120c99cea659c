"""Trace to trace, one pass a file."""
