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
_MARGIN = 1.03


def is_promising(time: Timing, other: Timing) -> bool:
    """Whether a first, short timing makes a longer one worth its cost."""
    return time.median * _MARGIN < other.median


def is_surely_faster(time: Timing, other: Timing) -> bool:
    """By a one-sided sign test on the rounds, which a machine whose load drifts does not upset.

    The total must be lower too, or a candidate that sometimes stalls would pass.
    """
    pairs = list(zip(time.samples, other.samples, strict=True))
    rounds, wins = len(pairs), sum(ours * _MARGIN < theirs for ours, theirs in pairs)
    chance: float = sum(math.comb(rounds, k) for k in range(wins, rounds + 1)) / 2**rounds
    is_less_in_all = sum(time.samples) < sum(other.samples)
    return chance < MAX_CHANCE and is_less_in_all and is_promising(time, other)


def speed(time: Timing, other: Timing) -> Literal["faster", "slower", "same"]:
    """By that test or, as a few rounds cannot pass it, by spreads that do not overlap."""
    _, tone = speed_against(spread_of(time), spread_of(other))
    if tone == "good" or is_surely_faster(time, other):
        return "faster"
    return "slower" if tone != "neutral" or is_surely_faster(other, time) else "same"
