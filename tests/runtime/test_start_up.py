"""What a first call leaves undone, and how its work grows. Work is counted, not timed."""

import io
import sys

import pytest
import torch

import thunderlab
from tests.support import assert_same, kernels
from thunderlab.runtime import stages
from thunderlab.runtime.compiled import FallbackError
from thunderlab.runtime.miss.budget import LARGE_NODES
from thunderlab.util import progress


def logging_chain(x, log):
    log.append(None)
    for _ in range(LARGE_NODES // 2):
        x = x * 0.5 + 1
    return x


@pytest.fixture
def claimed(monkeypatch):
    """The traces that have reached the executors."""
    traces = []
    noting = ("claiming", lambda trace, _: traces.append(trace) or trace)
    monkeypatch.setattr(stages, "PASSES", [noting, *stages.PASSES])
    return traces


def call(fast, size, grad=False):
    x, log = torch.randn(size, requires_grad=grad), []
    ours, theirs = fast(x, log), logging_chain(x, [])
    assert_same(ours, theirs)
    assert log == [None]
    if grad:
        assert_same(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))


@pytest.mark.parametrize("grad", [False, True])
def test_a_program_that_is_never_hit_is_never_built(claimed, grad):
    fast = thunderlab.jit(logging_chain, executors=["torch"])
    call(fast, 3, grad)
    call(fast, 4, grad)
    assert not claimed
    call(fast, 5, grad)
    call(fast, 6, grad)
    assert len(claimed) == 1 + grad
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (2, 2)


def test_asking_for_its_traces_builds_it(claimed):
    fast = thunderlab.jit(logging_chain, executors=["c"])
    call(fast, 3)
    assert not claimed and kernels(fast)
    call(fast, 3)
    assert len(claimed) == 1 and thunderlab.cache_hits(fast) == 1


def test_a_constraint_of_a_late_pass_holds_for_the_call_that_builds(monkeypatch):
    pinning = ("forward", lambda trace, _: int(trace.inputs[0].shape[0]) and trace)
    monkeypatch.setattr(stages, "PASSES", [pinning, *stages.PASSES])
    fast = thunderlab.jit(logging_chain, executors=["torch"], dynamic=True)
    call(fast, 3)
    call(fast, 4)
    assert thunderlab.cache_hits(fast) == 0
    call(fast, 3)
    assert thunderlab.cache_hits(fast) == 1


def test_a_fault_of_a_late_pass_is_reported_and_the_call_goes_on(monkeypatch, faults):
    monkeypatch.setattr(stages, "PASSES", [("claiming", lambda *_: 1 / 0), *stages.PASSES])
    fast = thunderlab.jit(logging_chain, executors=["torch"])
    call(fast, 3)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        call(fast, 3)
        call(fast, 3)
    assert len(caught) == 1
    with pytest.raises(FallbackError):
        call(thunderlab.jit(logging_chain, fallback=False), 3)


def even(x, depth):
    for _ in range(1):
        x = odd(x, depth - 1) + 1 if depth else x.sin()
    return x


def odd(x, depth):
    return even(x, depth) * 0.5


def test_the_work_of_a_recursion_grows_with_its_depth():
    def python_calls(depth):
        count, x = 0, torch.randn(3)

        def counting(frame, event, argument):
            nonlocal count
            count += event == "call"

        fast, before = thunderlab.jit(even, executors=["torch"], fallback=False), sys.getprofile()
        sys.setprofile(counting)
        try:
            result = fast(x, depth)
        finally:
            sys.setprofile(before)
        assert_same(result, even(x, depth))
        return count, thunderlab.last_traces(fast)[0].nodes[0].origins[0].stack

    _, (shallow, short), (deep, long) = map(python_calls, (2, 25, 200))
    assert deep < 9 * shallow
    assert len(short) == 51 and len(long) < 70
    assert set(long) == set(short) and long[-1] == short[-1]


def test_a_module_that_recurs_does_not_lengthen_every_origin():
    class Nest(torch.nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) * 0.5 + 1 if depth else x

    fast, x = thunderlab.jit(Nest(), executors=["torch"], fallback=False), torch.randn(3)
    assert_same(fast(x, 150), Nest()(x, 150))
    depths = [len(node.origins[0].modules) for node in thunderlab.last_traces(fast)[0].nodes]
    assert depths[-4:] == [2, 2, 1, 1] and max(depths) <= 64


def test_a_generator_has_the_line_that_resumed_it():
    def doubles(x):
        while True:
            yield (x := x * 2)

    def function(x):
        each = doubles(x)
        first = next(each)
        return first, next(each)

    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    fast(torch.ones(2))
    callers = [node.origins[0].stack[0].text for node in thunderlab.last_traces(fast)[0].nodes]
    assert callers == ["first = next(each)", "return first, next(each)"]


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (False, 0), (True, 1e6)])
def test_a_long_wait_is_shown_in_a_terminal_and_erased(monkeypatch, is_terminal, quiet):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    thunderlab.jit(lambda x: x + 1, executors=["torch"])(torch.ones(2))
    if is_terminal and not quiet:
        assert "thunderlab is compiling" in stream.getvalue() and "\n" not in stream.getvalue()
        assert stream.getvalue().endswith(progress._AT_THE_CURSOR.format(""))
    else:
        assert not stream.getvalue()


def test_a_call_that_filled_a_cache_is_replayed_from_its_earlier_position():
    def append(x, cache, position):
        cache.index_copy_(0, position + torch.arange(len(x)), x)
        position += len(x)
        return cache.sum()

    fast = thunderlab.jit(append, executors=["torch"], fallback=False)
    cache, position = torch.zeros(4), torch.tensor(0)
    assert fast(torch.ones(3), cache, position) == 3
    assert thunderlab.explore(fast).report["timings"]
    assert position == 3 and cache.tolist() == [1, 1, 1, 0]
