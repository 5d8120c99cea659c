"""`range` of a size that changes guards the trip count, and is a `range` in every other way."""

import collections.abc
import copy
import random
import time

import pytest
import torch

import thunderlab
from tests.support import assert_matches_eager, assert_same


def forwards(x):
    return sum(x[at : at + 16].tanh().sum(0) for at in range(0, len(x), 16))


def numbered_backwards(x):
    starts = range(0, x.shape[0], 16)
    parts = [x[at : min(at + 16, len(x))] * k for k, at in enumerate(reversed(starts))]
    return torch.cat(parts) / len(starts) + starts[-1]


def from_the_end(x):
    return torch.stack([x[at - 2 : at].sum(0) for at in range(len(x), 0, -16)])


def last_few(x):
    return torch.stack([x[at] for at in range(len(x) - 3, len(x))])


def handed_out(x):
    starts = range(0, len(x), 16)
    facts = type(starts), isinstance(starts, collections.abc.Sequence), starts.stop, bool(starts)
    return x + 1, starts, list(starts), facts


@pytest.mark.parametrize(
    "function", [forwards, numbered_backwards, from_the_end, last_few, handed_out]
)
def test_a_loop_is_compiled_for_each_trip_count(function):
    calls = [(torch.randn(rows, 2),) for rows in (35, 37, 40, 48, 36, 51, 55, 62)]
    fast = assert_matches_eager(function, *calls, executors=["torch"])
    assert thunderlab.cache_misses(fast) == (2 if function is last_few else 3)


@pytest.mark.parametrize(
    "use",
    [
        lambda r, x: x[r] + torch.tensor(r),
        lambda r, x: (repr(r), f"{r}", r[1:], 4 in r, r.index(4), r.count(3)),
        lambda r, x: (r == range(0, 10, 4), range(0, 12, 4) != r, {r: 1}, copy.copy(r)),
    ],
)
def test_any_other_use_gets_the_real_range(use):
    calls = [(torch.randn(rows),) for rows in (9, 10, 11, 14)]
    assert_matches_eager(lambda x: use(range(0, len(x), 4), x), *calls, executors=["torch"])


def test_a_graph_break_in_the_loop():
    def function(x):
        starts, total = range(0, len(x), 4), 0
        for at in starts:
            time.time()
            total = total + x[at : at + 4].sum()
        return total, starts

    fast = thunderlab.jit(function, executors=["torch"])
    for x in map(torch.randn, (9, 10, 11, 14, 15, 10)):
        assert_same(fast(x), function(x))


@pytest.mark.parametrize("seed", range(8))
def test_the_items_are_pythons_for_any_bounds(seed):
    def items(start, stop, step):
        return list(range(start, stop, step)), list(range(0, stop, 3))

    fast = thunderlab.jit(items, dynamic=True, fallback=False, executors=["torch"])
    rng = random.Random(seed)
    for _ in range(24):
        bounds = rng.randint(-6, 6), rng.randint(-6, 6), rng.choice([-3, -1, 1, 2])
        assert fast(*bounds) == items(*bounds)


def test_a_position_that_changes_is_an_index():
    def step(x, at):
        x[..., at] = x[None, 0, at] + x[at, ..., -at]
        x[at] += 1
        return x[1:, at], x[at]

    fast = assert_matches_eager(step, *[(torch.randn(9, 9), at) for at in (1, 2, 3, 7, 5)])
    assert thunderlab.cache_misses(fast) == 2
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        fast(torch.randn(9, 9), 9)
