"""Executors that are made of a pattern and the user's own function."""

from thunderlab.executors.custom.executor import FunctionExecutor

__all__ = ["FunctionExecutor"]
