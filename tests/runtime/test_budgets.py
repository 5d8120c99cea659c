"""What a function may spend: compilations that do not pay, and copies of its inputs."""

import time
import warnings
import weakref

import pytest
import torch

import thunderlab
from tests.support import assert_same
from thunderlab.runtime import example_inputs
from thunderlab.runtime.miss.budget import HITS_TO_REPAY, MAX_DEBT

X = torch.ones(3)


def by_name(x, name):
    return x * len(name)


def call_with_names(fast, lengths):
    for name in ("n" * length for length in lengths):
        assert_same(fast(X, name), X * len(name))


def test_compiling_that_never_pays_stops_and_says_so_once():
    fast = thunderlab.jit(by_name, executors=["torch"])
    with pytest.warns(RuntimeWarning, match="costs more than it saves.*name changed") as said:
        call_with_names(fast, range(40))
    assert len(said) == 1 and len(fast._thunderlab.cache_entries) == MAX_DEBT

    with warnings.catch_warnings(action="error"):
        call_with_names(fast, [1] * HITS_TO_REPAY + [50, 51, 50])
    assert len(fast._thunderlab.cache_entries) == MAX_DEBT + 1
    assert thunderlab.cache_hits(fast) == HITS_TO_REPAY + 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("repeats", "fallback"), [(HITS_TO_REPAY, True), (1, False)])
def test_it_goes_on_while_it_pays_or_was_insisted_on(repeats, fallback):
    fast = thunderlab.jit(by_name, executors=["torch"], fallback=fallback)
    call_with_names(fast, sorted([*range(MAX_DEBT + 4)] * repeats))
    assert len(fast._thunderlab.cache_entries) == MAX_DEBT + 4


@pytest.mark.parametrize(
    ("function", "is_copied"), [(torch.sum, False), (lambda x: x.repeat(16), True)]
)
def test_a_large_argument_is_copied_only_if_the_call_takes_far_more(
    function, is_copied, monkeypatch
):
    monkeypatch.setattr(example_inputs, "SPARE_BYTES", 1 << 16)
    fast, x = thunderlab.jit(function, executors=["torch"]), torch.ones(1 << 16)
    fast(x)
    kept = fast._thunderlab.last.example_inputs
    assert kept.nbytes == x.nbytes * is_copied and torch.equal(kept.inputs()[0], x)


def test_the_functions_of_a_run_share_their_allowance(monkeypatch):
    monkeypatch.setattr(example_inputs, "SPARE_BYTES", 3 << 17)
    functions = [thunderlab.jit(lambda x: x.sum(), executors=["torch"]) for _ in range(3)]
    with thunderlab.record():
        for fast in functions:
            fast(torch.ones(1 << 16))
    assert sum(each._thunderlab.last.example_inputs.nbytes for each in functions) == 1 << 18


def test_the_traces_after_breaks_share_their_allowance(monkeypatch):
    def program(x):
        for _ in range(2):
            x = x + 1
            time.time()
            x = x * 2
            time.time()
        return x

    monkeypatch.setattr(example_inputs, "SPARE_BYTES", 3 << 17)
    monkeypatch.setattr(example_inputs, "_kept", weakref.WeakKeyDictionary())
    fast = thunderlab.jit(program, executors=["torch"])
    assert_same(fast(x := torch.ones(1 << 16)), program(x))
    entries = [each for part in fast._thunderlab.children for each in part.cache_entries]
    assert len(entries) > 2 and sum(each.example_inputs.nbytes for each in entries) == 1 << 18
