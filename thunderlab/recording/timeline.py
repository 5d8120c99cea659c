"""A run's steps, in bounded memory however many there are."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from thunderlab.util.phases import PHASES, Phase

MAX_BARS = 256
MAX_SAMPLED_STEPS = 2048
MAX_CALLS_IN_BAR = 8

# By a usage's id: how often it was called, and for how long.
CallTimes = dict[int, tuple[int, float]]


@dataclass
class Bar:
    """Consecutive steps, added up."""

    first: int
    count: int = 0
    seconds: dict[Phase, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    longest: float = 0.0
    calls: CallTimes = field(default_factory=dict)

    def add(self, seconds: Mapping[Phase, float], calls: CallTimes) -> None:
        own = self.seconds
        for phase, time in seconds.items():
            own[phase] += time
        for key, (count, time) in calls.items():
            before = self.calls.get(key, (0, 0.0))
            self.calls[key] = before[0] + count, before[1] + time
        if len(self.calls) > 8 * MAX_CALLS_IN_BAR:
            self.calls = self.costliest_calls()

    def absorb(self, other: Bar) -> None:
        self.add(other.seconds, other.calls)
        self.count += other.count
        self.longest = max(self.longest, other.longest)

    def costliest_calls(self) -> CallTimes:
        return dict(sorted(self.calls.items(), key=lambda item: -item[1][1])[:MAX_CALLS_IN_BAR])


class Timeline:
    """Neighbouring bars merge as the run grows. Step 0, which holds the set-up, stays apart."""

    def __init__(self) -> None:
        self.bars: list[Bar] = []
        self.steps = self.steady_steps = 0
        self.steady: list[Mapping[Phase, float]] = []  # an even sample of the steady steps
        self.steady_calls = Bar(0)
        self._width = 1
        self._random = random.Random(0)

    def add_step(self, seconds: Mapping[Phase, float], calls: CallTimes, is_steady: bool) -> None:
        if len(self.bars) < 2 or self.bars[-1].count >= self._width:
            self._open_bar()
        bar = self.bars[-1]
        bar.add(seconds, calls)
        bar.count += 1
        bar.longest = max(bar.longest, sum(seconds.values()))
        if is_steady and self.steps:
            self._sample(seconds)
            self.steady_calls.add({}, calls)
        self.steps += 1

    def add_rest(self, seconds: Mapping[Phase, float], calls: CallTimes) -> None:
        """What ran after the last step."""
        self.bars.append(Bar(self.steps))
        self.bars[-1].add(seconds, calls)

    def total(self) -> Bar:
        whole = Bar(0)
        for bar in self.bars:
            whole.absorb(bar)
        return whole

    def _open_bar(self) -> None:
        if len(self.bars) > MAX_BARS:
            for bar, following in zip(self.bars[1::2], self.bars[2::2], strict=True):
                bar.absorb(following)
            self.bars[1:], self._width = self.bars[1::2], 2 * self._width
        self.bars.append(Bar(self.steps))

    def _sample(self, seconds: Mapping[Phase, float]) -> None:
        self.steady_steps += 1
        if len(self.steady) < MAX_SAMPLED_STEPS:
            self.steady.append(seconds)
        elif (place := self._random.randrange(self.steady_steps)) < MAX_SAMPLED_STEPS:
            self.steady[place] = seconds
