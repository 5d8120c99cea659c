"""Matmuls and opaque operators write to a large input without a tensor of its size."""

import pytest
import torch

import thunderlab
from tests.executors.test_peak_memory import names, peak
from tests.support import assert_matches_eager, assert_same
from thunderlab.passes.functionalization import in_place_products, partial_writes

SIZE = 32 * 32 * 4


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(in_place_products, "_LARGE", SIZE)
    monkeypatch.setattr(partial_writes, "_LARGE_INPUT", SIZE)


def compare(function, dtype=torch.float32):
    shapes = (32, 32), (32, 32), (32, 4), (4, 32)
    calls = [[torch.randn(shape).to(dtype) for shape in shapes] for _ in range(2)]
    return assert_matches_eager(function, *calls)


IN_PLACE = {
    "addmm_": lambda x, y, a, b: x.addmm_(a, b),
    "factors": lambda x, y, a, b: x.addmm_(a.tanh(), b, beta=0.5, alpha=-2),
    "beta of zero": lambda x, y, a, b: x.addmm_(a, b, beta=0),
    "out": lambda x, y, a, b: torch.mm(a, b, out=x),
    "spelled out": lambda x, y, a, b: x.mul_(0.9).sub_(0.1 * (a @ a.T)),
    "a loop": lambda x, y, a, b: [x.addmm_(a[:, at:], b[at:]) for at in range(3)],
    "two, and a small write": lambda x, y, a, b: (x.addmm_(a, b), y.addmm_(b.T, a.T), a.mul_(2)),
    "read before": lambda x, y, a, b: (x.sum(0), x.addmm_(a, b)),
    "addmv_ and fills": lambda x, y, a, b: (x.normal_(), a[:, 0].addmv_(x, b[0]), y.uniform_()),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_no_product_is_stored(name):
    assert peak(thunderlab.last_traces(compare(IN_PLACE[name]))[-1]) < SIZE / 2


def test_batches():
    calls = [[torch.randn(2, *shape) for shape in ((32, 16), (32, 2), (2, 16))] for _ in range(2)]
    assert "add_product" in names(assert_matches_eager(lambda x, a, b: x.baddbmm_(a, b), *calls))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, a, b: x.addmm_(a, b).sum(0),
        lambda x, y, a, b: x.add_(x @ y * 0.1),
        lambda x, y, a, b: (y.add_(x), x.addmm_(a, b)),
        lambda x, y, a, b: (y.addmm_(x[:, :4], b), x.addmm_(a, b)),
        lambda x, y, a, b: (y.copy_(x + y[:, :4] @ b), x.addmm_(a, b)),
        lambda x, y, a, b: x.copy_(x.div(0) * 0 + a @ b),
        lambda x, y, a, b: x.add_((a / 0) @ b * 0),
    ],
)
def test_other_readers_see_the_right_contents(function):
    compare(function)


def test_a_failed_check_or_an_error_adds_it_once():
    def step(x, a, at):
        x.addmm_(a, a.T)
        return 1 if a[at].sum() > 0 else 2

    fast, ours, theirs = thunderlab.jit(step), torch.zeros(32, 32), torch.zeros(32, 32)
    for sign in (1, 1, -1, 1):
        a, at = torch.rand(32, 2) * sign, torch.tensor([3])
        assert fast(ours, a, at) == step(theirs, a, at)
    assert "add_product" in names(fast)
    for function, x in ((fast, ours), (step, theirs)):
        with pytest.raises(IndexError):
            function(x, a, torch.tensor([32]))
    assert_same(ours, theirs)
