"""The fusion planner, and the loop-level description of its regions. See docs/fusion.md."""

from thunderlab.executors.fusion.claiming import Built, fuse
from thunderlab.executors.fusion.lowering import lower
from thunderlab.executors.fusion.planner import Policy
from thunderlab.executors.fusion.regions import Region

__all__ = ["Built", "Policy", "Region", "fuse", "lower"]
