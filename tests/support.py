"""What the compiler's tests share: comparing with eager, and asking what ran."""

import copy

import torch
from torch.utils._pytree import tree_flatten

import thunderlab
from thunderlab.ir import Kind

IS_TORCH_2_10 = torch.__version__ < "2.11"  # which `.ci/nvfuser` runs


def kernels(fast, executor="c", backward=False):
    """The kernels of one executor in the final trace of the latest call."""
    traces = thunderlab.last_backward_traces(fast) if backward else thunderlab.last_traces(fast)
    ops = [node.op for node in traces[-1].nodes]
    return [op for op in ops if op.kind is Kind.KERNEL and op.executor == executor]


def assert_same(actual, expected, **tolerances):
    """The same structure and types; close tensors and floats; everything else equal."""
    (ours, our_shape), (theirs, their_shape) = tree_flatten(actual), tree_flatten(expected)
    assert our_shape == their_shape
    for one, other in zip(ours, theirs, strict=True):
        assert type(one) is type(other)
        if isinstance(other, torch.Tensor):
            assert one.requires_grad == other.requires_grad
        if isinstance(other, torch.Tensor | float):
            options = {"rtol": 1e-5, "atol": 1e-6} if type(other) is float else {}
            torch.testing.assert_close(one, other, equal_nan=True, **options | tolerances)
        else:
            assert one == other


def assert_matches_eager(function, *calls, **options):
    """Call it with each tuple of arguments, compiled whole and eagerly, on separate copies."""
    fast = thunderlab.jit(function, fallback=False, **options)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        state = torch.get_rng_state()
        expected, after = function(*theirs), torch.get_rng_state()
        torch.set_rng_state(state)
        assert_same(fast(*ours), expected)
        assert torch.equal(torch.get_rng_state(), after)
        for one, other in zip(tree_flatten(ours)[0], tree_flatten(theirs)[0], strict=True):
            if isinstance(other, torch.Tensor):
                assert_same(one, other)
    return fast
