"""Trace to trace, one pass a file. `runtime/stages.py` lists them in order."""
