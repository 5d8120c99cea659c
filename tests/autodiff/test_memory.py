import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.passes.helpers import agree, leaf, operators
from thunderlab.ir import Kind


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.gate, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x):
        normal = self.norm(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


def saved_storages(function, *inputs):
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(*inputs), storages


def test_a_gated_block_saves_far_less_than_eager():
    model, x = nn.Sequential(GatedBlock(), GatedBlock()), leaf(256, 32)
    sizes, grads = [], []
    for candidate in (model, thunderlab.jit(model, executors=["c"], fallback=False)):
        candidate(x)
        out, storages = saved_storages(candidate, x)
        sizes.append(sum(storages.values()))
        grads.append(torch.autograd.grad(out.square().mean(), [x, *model.parameters()]))
    torch.testing.assert_close(*grads)
    assert sizes[1] < 0.6 * sizes[0]


@pytest.mark.parametrize("executors", [["torch"], None])
def test_a_checkpoint_inside_saves_only_its_input(executors):
    blocks, x = [GatedBlock() for _ in range(3)], leaf(1, 2, 256, 32)
    parameters = [parameter for block in blocks for parameter in block.parameters()]

    def layer(block, x):
        return block(F.scaled_dot_product_attention(x, x, x))

    def function(x):
        for block in blocks:
            x = checkpoint(layer, block, x, use_reentrant=False)
        return x

    fast = thunderlab.jit(function, executors=executors, fallback=False)
    for _ in range(2):
        out, storages = saved_storages(fast, x)
        ours, eager = (
            torch.autograd.grad(each.square().mean(), [x, *parameters])
            for each in (out, function(x))
        )
        torch.testing.assert_close(ours, eager)
        assert sum(storages.values()) == 3 * x.nbytes + sum(p.nbytes for p in parameters)


def test_products_and_draws_are_never_recomputed():
    def function(x, weight):
        return ((x @ weight) * torch.rand(40, 40)).sin().cos()

    fast = agree(function, lambda: (leaf(40, 2), leaf(2, 40)), executors=["c"])
    backward = thunderlab.last_backward_traces(fast)[0]
    assert not any(node.op.random for node in backward.nodes)
    assert sum(name in ("matmul", "linear") for name in operators(backward)) == 2
    assert "sin" in operators(backward)
    assert all(node.origins[0].forward_node for node in backward.nodes)


def saved_values(fast):
    return [value for value in thunderlab.last_traces(fast)[-1].outputs[1:] if value.producer]


def test_dropout_saves_a_byte_for_each_element():
    fast = agree(lambda x: F.dropout(x, 0.3), lambda: (leaf(64, 64),), executors=["c"])
    assert [value.dtype for value in saved_values(fast)] == [torch.bool]


def test_what_is_in_memory_anyway_is_saved_rather_than_what_a_kernel_would_have_to_write():
    def function(x, weight):
        return F.cross_entropy(x @ weight, torch.arange(64))

    fast = agree(function, lambda: (leaf(64, 4), leaf(4, 256)), executors=["c"])
    (large,) = (value for value in saved_values(fast) if value.numel == 64 * 256)
    assert large.producer.op.kind is Kind.LIBRARY


def test_saved_tensors_are_freed_while_the_backward_pass_runs():
    saved, alive = [], []

    def function(x, weight):
        first = x @ weight
        first.register_hook(lambda grad: alive.append([ref() is not None for ref in saved]))
        return ((first.sin() @ weight).sin() @ weight).sin().sum()

    def pack(tensor):
        if tensor.shape == (64, 8) and not tensor.requires_grad:
            saved.append(weakref.ref(tensor))
        return tensor

    fast = thunderlab.jit(function, fallback=False)
    fast(leaf(64, 8), leaf(8, 8))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = fast(leaf(64, 8), leaf(8, 8))
    assert sum(ref() is not None for ref in saved) >= 3
    loss.backward()
    assert not any(alive[0])


def test_nothing_outlives_the_graph_even_without_the_collector():
    def function(x):
        hidden = x.exp().atan()
        return hidden, (hidden * x).sum()

    fast = thunderlab.jit(function, fallback=False)
    fast(leaf(3))[1].backward()
    gc.disable()
    try:
        for run_backward in (False, True):
            x = leaf(3) * 2
            hidden, loss = fast(x)
            watched = [weakref.ref(x), weakref.ref(hidden)]
            if run_backward:
                loss.backward()
            else:
                del loss
            del x, hidden
            assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("function", [lambda x: x * x, lambda x: x.exp(), lambda x: x.T.exp().T])
def test_a_result_that_is_never_differentiated_leaves_no_cycle(function):
    fast, x = thunderlab.jit(function, fallback=False), torch.randn(3, 4, requires_grad=True)
    for _ in range(6):
        given = x * 1
        result = fast(given)
        assert result.grad_fn is not None and given.grad_fn.name() == "MulBackward0"
    memory = StorageWeakRef(result.untyped_storage())
    del result
    assert memory.expired()
