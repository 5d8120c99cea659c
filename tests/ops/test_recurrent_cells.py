"""`RNNCell`, `GRUCell` and `LSTMCell` become matmuls and pointwise primitives."""

import functools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import thunderlab
from tests.support import assert_same

CELLS = {
    "tanh": nn.RNNCell,
    "relu": functools.partial(nn.RNNCell, nonlinearity="relu"),
    "gru": nn.GRUCell,
    "lstm": nn.LSTMCell,
}


def unrolled(cell):
    def run(inputs):
        state = None
        for x in inputs:
            state = cell(x, state)
        return tree_leaves(state) if type(state) is tuple else [state]

    return run


def results_and_gradients(run, cell, inputs):
    results = run(inputs)
    loss = sum(each.float().square().sum() for each in results)
    return *results, *torch.autograd.grad(loss, [inputs, *cell.parameters()])


def kinds(fast):
    return {node.op.kind.value for node in thunderlab.last_traces(fast)[0].nodes}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_is_pure_and_gives_eagers_gradients_at_any_batch_size(name, bias):
    cell = CELLS[name](5, 6, bias=bias)
    run = unrolled(cell)
    fast = thunderlab.jit(run, executors=["torch"], fallback=False)
    for batch in (2, 4, 3):
        inputs = torch.randn(3, batch, 5, requires_grad=True)
        assert_same(*(results_and_gradients(each, cell, inputs) for each in (fast, run)))
    assert thunderlab.cache_misses(fast) == 2
    assert kinds(fast).isdisjoint({"opaque", "write"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_a_fused_cell_without_a_batch(name, dtype):
    cell = CELLS[name](5, 6, dtype=dtype)
    run = unrolled(cell)
    fast = thunderlab.jit(run, fallback=False)
    tolerance = {"rtol": 3e-2, "atol": 1e-2} if dtype is torch.bfloat16 else {}
    for _ in range(2):
        inputs = torch.randn(2, 5, dtype=dtype, requires_grad=True)
        assert_same(*(results_and_gradients(f, cell, inputs) for f in (fast, run)), **tolerance)


def test_autocast_reaches_the_matmuls_of_a_cell_that_has_run_without_it():
    cell = nn.LSTMCell(5, 6)

    def twice(x):
        plain = cell(x)
        with torch.autocast("cpu"):
            return plain, cell(x)

    fast = thunderlab.jit(twice, executors=["torch"], fallback=False)
    for _ in range(2):
        x = torch.randn(3, 5)
        assert_same(fast(x), twice(x))


@pytest.mark.parametrize("state", [(1, 6), (3, 7)])
def test_a_state_of_the_wrong_shape_raises_eagers_error(state):
    fast = thunderlab.jit(nn.GRUCell(5, 6))
    with pytest.raises(RuntimeError, match="hidden0"):
        fast(torch.randn(3, 5), torch.randn(state))
