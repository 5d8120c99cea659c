"""A program is timed as it will run after many calls, however few it has had."""

import math

import pytest
import torch

import thunderlab
from thunderlab.executors.command_buffers import warming
from thunderlab.report.profile import profiling_run, timing


@pytest.mark.parametrize("is_slow", [False, True])
def test_command_buffers_come_before_the_timing(monkeypatch, is_slow):
    events = []

    def noting(module, name):
        def noted(*args, original=getattr(module, name), **kwargs):  # noqa: B008
            events.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, noted)

    noting(warming, "with_command_buffers")
    noting(timing, "time_calls")
    monkeypatch.setattr(timing, "_SLOW_STEP", math.inf)
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
    monkeypatch.setattr(profiling_run, "_SLOW_NODE", 0.0 if is_slow else math.inf)
    fast = thunderlab.jit(lambda x: (x @ x).tanh() @ x, fallback=False)
    fast(torch.randn(4, 4, requires_grad=True))
    assert thunderlab.explore(fast).report["timings"]
    assert events.index("time_calls") == (0 if is_slow else 2)  # Forward and backward.
