"""Turns the operators that torch dispatches into a trace, with symbolic sizes and numbers."""
