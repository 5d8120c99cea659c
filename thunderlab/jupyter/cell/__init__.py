"""Compiles a cell's statements."""
