"""Autocast reaches the parts of a composite operator that it has no rule for, as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.support import assert_same

FUNCTIONS = {
    "einsum": lambda x, w: torch.einsum("ij,kj->ik", x, w),
    "einsum of three": lambda x, w: torch.einsum("ij,kj,kl->il", x, w, w),
    "tensordot": lambda x, w: torch.tensordot(x, w.T, 1),
    "inner": torch.inner,
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w.T, w]),
    "spelled": lambda x, w: torch.linalg.matmul(x, w.T),
    "with a rule": lambda x, w: F.cross_entropy(F.linear(x, w), x[:, :4].softmax(-1)),
}


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_eagers(name, is_inside):
    function, weight = FUNCTIONS[name], torch.randn(4, 5, requires_grad=True)
    function = torch.autocast("cpu")(function) if is_inside else function
    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    for rows in (3, 2, 6):
        x = torch.randn(rows, 5)
        with torch.autocast("cpu", enabled=not is_inside):
            ours, theirs = fast(x, weight), function(x, weight)
        assert_same(ours, theirs)
        found, expected = (torch.autograd.grad(y.float().sum(), weight) for y in (ours, theirs))
        assert_same(found, expected, rtol=2e-2, atol=2e-2)


def test_it_ends_with_its_block():
    def function(x):
        with torch.autocast("cpu"):
            inside = torch.einsum("ij,kj->ik", x, x)
            with torch.autocast("cpu", enabled=False):
                disabled = torch.einsum("ij,kj->ik", x, x)
        return inside, disabled, torch.einsum("ij,kj->ik", x, x)

    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    for x in torch.randn(2, 3, 5):
        assert_same(fast(x), function(x))


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN])
def test_a_recurrent_layer_that_is_kept_whole(layer):
    net = layer(5, 6)
    fast = thunderlab.jit(lambda x: net(x.sin())[0] * 2, executors=["torch"], fallback=False)
    for x in torch.randn(2, 4, 3, 5):
        with torch.autocast("cpu"):
            ours, theirs = fast(x), net(x.sin())[0] * 2
        assert_same(ours, theirs)
        # Eager casts a weight once for all steps, and so adds its gradients up in bfloat16.
        found, expected = (torch.autograd.grad(y.sum(), net.weight_hh_l0) for y in (ours, theirs))
        assert_same(found, expected, rtol=2e-2, atol=2e-2)


def test_a_custom_operator():
    with torch.library._scoped_library("inner_autocast", "DEF") as library:
        library.define("gram(Tensor x) -> Tensor")
        library.impl("gram", lambda x: x @ x.T, "CPU")
        gram = torch.ops.inner_autocast.gram
        fast = thunderlab.jit(lambda x: gram(x) + 1, executors=["torch"])
        for x in torch.randn(3, 3, 5):
            with torch.autocast("cpu"):
                assert_same(fast(x), gram(x) + 1)
        assert thunderlab.cache_hits(fast)
