"""Counts the tensor work that eager torch does outside compiled programs, without a clock."""

import contextlib
import functools
import math
from collections import Counter
from unittest import mock

import torch

from thunderlab import _torch
from thunderlab.runtime.autograd import function
from thunderlab.runtime.cache_entry import CacheEntry

_COMPILED = "compiled program"


def _in_a_range(run):
    @functools.wraps(run)
    def run_in_a_range(*args, **kwargs):
        with torch.profiler.record_function(_COMPILED):
            return run(*args, **kwargs)

    return run_in_a_range


def _elements(shape):
    is_list = bool(shape) and isinstance(shape[0], list)
    return sum(map(_elements, shape)) if is_list else math.prod(shape) * bool(shape)


@functools.cache
def _is_view(name):
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    return packet is not None and all(getattr(packet, o).is_view for o in packet.overloads())


def _cost(event):
    """An operator's FLOPs where torch knows them, or else the elements that it reads."""
    own = 0 if _is_view(event.name) else sum(map(_elements, event.structured_input_shapes))
    return max(event.flops or 0, own, sum(map(_cost, event.cpu_children)))


class Work(contextlib.ExitStack):
    """Inside `with`, it counts from `start` to `stop`. `by_operator` is the result."""

    def __enter__(self):
        self.by_operator, self._profiler = Counter(), None
        # Or a program that has profiler ranges would be compiled once more, to keep them.
        self.enter_context(mock.patch.object(_torch, "profiler_enabled", lambda: False))
        for owner, name in ((CacheEntry, "run"), (function, "_gradients")):
            self.enter_context(mock.patch.object(owner, name, _in_a_range(getattr(owner, name))))
        self.callback(self.stop)
        return self

    def start(self):
        self._profiler = torch.autograd.profiler.profile(record_shapes=True, with_flops=True)
        self._profiler.__enter__()

    def stop(self):
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.__exit__(None, None, None)
        events = [each for each in profiler.function_events if each.cpu_parent is None]
        while events:
            if (event := events.pop()).name.startswith("aten::"):
                self.by_operator[event.name] += _cost(event)
            elif event.name != _COMPILED:
                events += event.cpu_children
