"""When timings that were taken in turns show a difference that is not noise."""

from __future__ import annotations

import math
from typing import Literal

from thunderlab.report.document.verdict import speed_against
from thunderlab.report.profile.timing import spread_of
from thunderlab.util.timer import Timing

MAX_CHANCE = 0.01
# The fewest rounds in which winning them all is less likely than that by chance.
MIN_ROUNDS = math.ceil(-math.log2(MAX_CHANCE))
_PROMISING = 1.03


def speed(time: Timing, other: Timing) -> Literal["faster", "slower", "same"]:
    """By the viewer's rule for any two timings."""
    _, tone = speed_against(spread_of(time), spread_of(other))
    return "faster" if tone == "good" else "same" if tone == "neutral" else "slower"


def is_promising(time: Timing, other: Timing) -> bool:
    """Whether a first, short timing makes a longer one worth its cost."""
    return time.median * _PROMISING < other.median


def is_surely_faster(time: Timing, other: Timing) -> bool:
    """By the viewer's rule, and by a one-sided sign test on the rounds."""
    pairs = list(zip(time.samples, other.samples, strict=True))
    rounds, wins = len(pairs), sum(ours < theirs for ours, theirs in pairs)
    chance: float = sum(math.comb(rounds, k) for k in range(wins, rounds + 1)) / 2**rounds
    return chance < MAX_CHANCE and speed(time, other) == "faster"
