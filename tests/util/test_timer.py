import pytest

from thunderlab.util import timer
from thunderlab.util.timer import time_calls


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def taking(self, name, seconds):
        def call():
            self.now += seconds
            self.calls.append(name)

        return call


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "time", Clock())
    return timer.time


def test_rivals_take_turns_until_the_budget_is_spent(clock):
    calls = {"a": clock.taking("a", 1.0), "b": clock.taking("b", 3.0)}
    timings = time_calls(calls, budget=17, warmup=1)
    assert "".join(clock.calls) == "ab" + "abbaabba"
    assert (timings["a"].median, timings["b"].median) == (1.0, 3.0)


def test_the_fewest_rounds_outrank_the_budget(clock):
    assert len(time_calls({0: clock.taking("a", 1.0)}, budget=0, min_rounds=2)[0].samples) == 2


def test_a_quick_call_is_repeated_within_each_sample(clock):
    timing = time_calls({0: clock.taking("a", 1e-5)}, budget=0)[0]
    assert timing.median == pytest.approx(1e-5)
    assert len(clock.calls) > 10 * len(timing.samples)
