"""Trace to trace, one pass a file. `runtime/pipeline.py` lists them in order."""
