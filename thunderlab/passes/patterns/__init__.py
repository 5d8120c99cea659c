"""Finds a pattern written in ordinary PyTorch in a trace."""
