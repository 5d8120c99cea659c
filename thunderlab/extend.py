"""Your own executors and transforms. docs/extending.md shows each of these at work."""

from __future__ import annotations

from thunderlab.executors.base import Executor
from thunderlab.transforms.base import Transform
from thunderlab.transforms.inlining import inline

__all__ = ["Executor", "Transform", "inline"]
