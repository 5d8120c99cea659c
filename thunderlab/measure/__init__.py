"""The timer, the tensor comparison and the profile reader that the other layers share."""

from thunderlab.measure.comparison import Comparison, compare, tolerance_for
from thunderlab.measure.timer import Timing, time_calls

__all__ = ["Comparison", "Timing", "compare", "time_calls", "tolerance_for"]
