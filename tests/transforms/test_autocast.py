import contextlib

import torch
from torch import nn

import thunderlab
from thunderlab import ops


def autocast(function):
    return thunderlab.jit(function, transforms=["autocast"], fallback=False)


def product_dtypes(fast):
    (stage,) = (trace for trace in thunderlab.last_traces(fast) if trace.stage == "autocast")
    products = (ops.linear, ops.matmul, ops.convolution)
    return [node.output.dtype for node in stage.nodes if node.op in products]


def test_products_and_their_gradients_round_as_under_torch_autocast():
    model = nn.ModuleList([nn.Conv1d(8, 8, 3), nn.Linear(62, 48), nn.Linear(48, 48)])

    def network(x, lowered=False):
        for layer in model:
            with torch.autocast("cpu") if lowered else contextlib.nullcontext():
                x = layer(x)
            x = x.float().tanh()
        return x

    fast = autocast(network)
    for _ in range(2):
        x = torch.randn(16, 8, 64)
        ours, theirs = fast(x), network(x, lowered=True)
        assert ours.dtype is torch.float32
        assert (ours - theirs).norm() < (ours - network(x)).norm() / 4
        gradients = [torch.autograd.grad(y.sum(), model.parameters()) for y in (ours, theirs)]
        for one, other in zip(*gradients, strict=True):
            assert (one - other).norm() < other.norm() / 256
    assert product_dtypes(fast) == [torch.bfloat16] * 3


def test_short_sums_and_doubles_stay_exact():
    def products(frequencies, positions, double):
        return frequencies @ positions, double @ double

    arguments = torch.rand(32, 1), torch.arange(5000.0)[None], torch.randn(32, 32).double()
    fast = autocast(products)
    torch.testing.assert_close(fast(*arguments), products(*arguments))
    assert product_dtypes(fast) == [torch.float32, torch.float64]
