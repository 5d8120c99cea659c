"""Kernels that differ only in where they start to read share one C file."""

import pytest
import torch

import thunderlab
from tests.support import assert_matches_eager, assert_same, kernels
from thunderlab.executors.kernel import launcher


def sources(fast, backward=False):
    return {kernel.sources["c"] for kernel in kernels(fast, backward=backward)}


STEPS = {
    "first axis": lambda x, t: x[t, :3],
    "second axis": lambda x, t: x[:3, t],
    "transposed": lambda x, t: x.transpose(0, 1)[t, :3],
    "backwards": lambda x, t: x.flip(0)[t, :3],
    "two places": lambda x, t: x[t, :3] * x[t + 1, 1:4],
    "padded": lambda x, t: torch.nn.functional.pad(x[t, :3, :6], (1, 1)),
}


@pytest.mark.parametrize("step", STEPS)
def test_an_unrolled_loop(step):
    weight = torch.randn(8, 8) / 4

    def loop(x, state):
        for t in range(12):
            state = torch.tanh(STEPS[step](x, t) + state @ weight)
        return state

    calls = [(torch.randn(13, 13, 8), torch.randn(3, 8)) for _ in range(2)]
    fast = assert_matches_eager(loop, *calls, executors=["c"])
    assert len(kernels(fast)) >= 12 and len(sources(fast)) <= 4


def test_its_gradient_at_changing_sizes():
    weight = (torch.randn(8, 8) / 4).requires_grad_()

    def loop(x):
        state = x[0]
        for t in range(1, 10):
            state = torch.tanh(x[t] * (state @ weight))
        return state.sum()

    fast = thunderlab.jit(loop, executors=["c"], fallback=False)
    for batch in (3, 5, 2):
        x = torch.randn(10, batch, 8)
        ours, theirs = ((y, *torch.autograd.grad(y, weight)) for y in (fast(x), loop(x)))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert thunderlab.cache_misses(fast) == 2
    for backward in (False, True):
        assert len(kernels(fast, backward=backward)) >= 9 and len(sources(fast, backward)) <= 4


def test_pairs_are_not_read_past_the_end_of_the_input():
    fast = assert_matches_eager(lambda x: x[65::2] * 2, (torch.randn(128),), executors=["c"])
    (source,) = sources(fast)
    assert "in0_start" in source and "one_of_pair" not in source


def test_an_expanded_gradient_is_copied_once_for_all_the_steps(monkeypatch):
    copies, conform = [], launcher.conform
    monkeypatch.setattr(launcher, "conform", lambda *given: copies.append(1) or conform(*given))
    weight = (torch.randn(7, 7) / 4).requires_grad_()

    def loop(x):
        states = [x[0]]
        for t in range(1, 12):
            states.append(torch.tanh(x[t] + states[-1] @ weight))
        return torch.stack(states)

    fast = thunderlab.jit(loop, executors=["c"], fallback=False)
    for batch in (3, 3, 5, 4):
        x = torch.randn(12, batch, 7)
        ours, theirs = (torch.autograd.grad(each(x).sum(), weight) for each in (fast, loop))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    assert len(kernels(fast, backward=True)) >= 11 and not copies
