"""Images are channels-last between convolutions, and nobody can tell."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.executors.gemm.support import assert_near, force
from tests.support import kernels
from thunderlab import ops
from thunderlab.executors.gemm.tuning import Provider

CHANNELS = 16


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


class Net(nn.Module):
    """`middle` stands in a stream of residual blocks. It may return further results."""

    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, CHANNELS, 3, padding=1), nn.Conv2d(CHANNELS, 2, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) for _ in range(6))
        self.middle = middle

    def forward(self, x):
        x, others = self.first(x), []
        for number, block in enumerate(self.blocks):
            x = x + block(x.tanh())
            if number == 2:
                x, *others = found if isinstance(found := self.middle(x), tuple) else (found,)
        return self.last(x), *others


def layouts(fast):
    """For each convolution, whether it writes its result channels-last."""
    stage = [each for each in thunderlab.last_traces(fast) if each.stage == "separate outputs"][-1]
    return [node.output.strides[1] == 1 for node in stage.nodes if node.op is ops.convolution]


def step(model, run, x, trains):
    torch.manual_seed(1)
    x = x.clone().requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        results = run(x)
    if not trains:
        return results
    cotangents = [torch.randn(each.shape) for each in results]
    return *results, *torch.autograd.grad(results, [x, *model.parameters()], cotangents)


def assert_like_eager(model, *shapes, trains=False, **options):
    reference, fast = copy.deepcopy(model), thunderlab.jit(model, fallback=False, **options)
    for x in [torch.randn(shape) for shape in shapes or [(2, 3, 6, 8)] * 2]:
        ours, eager = step(model, fast, x, trains), step(reference, reference, x, trains)
        for result, expected in zip(ours, eager, strict=True):
            assert result.stride() == expected.stride()
            assert_near(result, expected, 1e-4)
    assert not any(kernel.fault for each in ("gemm", "c") for kernel in kernels(fast, each))
    return fast


TIED = {
    "group norm": lambda x: F.silu(F.group_norm(x, 4)),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2),
    "pooling": lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "borders": lambda x: F.max_pool2d(F.pad(x, (1, 1, 2, 0), "reflect"), 3, 2, ceil_mode=True),
    "pieces": lambda x: F.pad(torch.cat(x.chunk(2, 1)[::-1], 1), (0, 1), value=1.0).flip(2),
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "tokens": lambda x: F.layer_norm(x.flatten(2).mT, (CHANNELS,)).mT.reshape(x.shape).contiguous(),
}
OBSERVERS = {
    "result": lambda x: (x, x),
    "views": lambda x: (x, x[:, 3:, ::2], x.permute(0, 2, 3, 1)),
    "flattened": lambda x: (x, x.view(2, -1).cumsum(1)),
    "as_strided": lambda x: (x, x[1:].as_strided((5, 7), (11, 2)) * 2),
    "dropout": lambda x: F.dropout(x, 0.3),
    "noise": lambda x: x + torch.rand_like(x),
    "unknown": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).cumsum(2), 2),
    "transposed": lambda x: x.transpose(2, 3) * 2,
}


@pytest.mark.parametrize("middle", TIED)
def test_a_stream_stays_channels_last(middle):
    assert layouts(assert_like_eager(Net(TIED[middle]))) == [True] * 7 + [False]


@pytest.mark.parametrize("middle", OBSERVERS)
def test_what_can_see_a_layout_gets_eagers(middle):
    assert all(layouts(assert_like_eager(Net(OBSERVERS[middle])))[:4])


@pytest.mark.parametrize("middle", ["gate", "pooling", "bilinear", "views", "dropout"])
def test_gradients_have_eagers_values_and_layouts(middle):
    fast = assert_like_eager(Net((TIED | OBSERVERS)[middle]), trains=True)
    assert any(layouts(fast))
    backward = thunderlab.last_backward_traces(fast)[-1]
    assert not any(node.op is ops.convolution_backward for node in backward.nodes)


@pytest.mark.parametrize("middle", ["as_strided", "noise"])
def test_torch_keeps_to_the_layouts_where_it_runs_the_nodes(monkeypatch, middle):
    force(monkeypatch, Provider.TORCH)
    fast = assert_like_eager(Net(OBSERVERS[middle]), trains=True, executors=["gemm"])
    assert any(layouts(fast)) and not kernels(fast, "gemm")


def test_a_layout_that_would_only_be_copied_back_stays():
    convolution = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
    fast = thunderlab.jit(lambda x: x + convolution(x).relu())
    with torch.no_grad():
        fast(torch.randn(2, CHANNELS, 6, 8))
    assert "channels last" not in [each.stage for each in thunderlab.last_traces(fast)]


def test_a_group_norm_is_not_trained_on_interleaved_groups():
    class Normed(nn.Sequential):
        def forward(self, x):
            return (super().forward(x),)

    layers = nn.Conv2d(3, CHANNELS, 3), nn.GroupNorm(4, CHANNELS), nn.Conv2d(CHANNELS, 2, 3)
    assert layouts(assert_like_eager(Normed(*layers))) == [True, False]
    assert layouts(assert_like_eager(Normed(*layers), trains=True)) == [False, False]


def test_it_follows_the_executors():
    fast = assert_like_eager(Net(), executors=["c"])
    assert not any(layouts(fast))
    thunderlab.set_executors(fast, ["gemm", "c"])
    with torch.no_grad():
        fast(torch.randn(2, 3, 6, 8))
    assert any(layouts(fast))


@pytest.mark.parametrize("middle", ["group norm", "upsampling", "tokens"])
def test_sizes_stay_symbolic(middle):
    shapes = (2, 3, 6, 8), (3, 3, 5, 9), (5, 3, 12, 4)
    fast = assert_like_eager(Net(TIED[middle]), *shapes, dynamic=True)
    assert thunderlab.cache_misses(fast) == 1 and all(layouts(fast)[:7])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_sequences(seed):
    parts = random.Random(seed).sample([*TIED.values(), *OBSERVERS.values()], 3)

    def middle(x):
        others = []
        for part in parts:
            x, *more = found if isinstance(found := part(x.contiguous()), tuple) else (found,)
            others += more
        return x, *others

    assert_like_eager(Net(middle), trains=seed % 2 == 1)
