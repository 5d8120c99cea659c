"""Updates in place as Triton kernels, against eager: on a GPU, or under TRITON_INTERPRET=1."""

import copy

import pytest
import torch

import thunderlab
from tests.gpu.support import assert_matches, assert_ran_on, kernels_of, needs_gpu
from thunderlab.executors.triton import expressions, is_interpreted, update_writer
from thunderlab.executors.updates import early
from thunderlab.ops.state import WRITE

DEVICE = "cpu" if is_interpreted() else "cuda"
pytestmark = [] if is_interpreted() else [needs_gpu]
SHAPES = [(50, 90), (2048,), (7,), (1,), (3, 4, 5)]
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"foreach": True}),
    "amsgrad": (torch.optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "fused amsgrad": (torch.optim.Adam, {"fused": True, "amsgrad": True, "weight_decay": 0.1}),
}


def jit(function):
    return thunderlab.jit(function, executors=["triton"], fallback=False)


def update_kernel(fast):
    assert_ran_on(fast, "triton")
    (kernel,) = [each for each in kernels_of(fast, "triton") if each.name == "triton_update"]
    return kernel


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in OPTIMIZERS), ("sgd", torch.bfloat16)]
)
def test_a_step_is_one_kernel_that_writes_in_place(name, dtype, monkeypatch):
    monkeypatch.setattr(update_writer, "_MAX_SLOTS", 3)  # so that it takes several launches
    ours = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in SHAPES]
    theirs, (kind, options) = copy.deepcopy(ours), OPTIMIZERS[name]
    optimizers = [kind(each, lr=0.1, **options) for each in (ours, theirs)]
    fast = jit(optimizers[0].step)
    for step in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad, b.grad = (grad := torch.randn_like(a)), grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        versions = ours[0]._version, theirs[0]._version
        (fast if step else optimizers[0].step)(), optimizers[1].step()
        assert_matches(ours, theirs)
        assert_matches(*([*each.state.values()] for each in optimizers), precision=dtype)
        assert (ours[0]._version > versions[0]) == (theirs[0]._version > versions[1])
    assert thunderlab.cache_misses(fast) <= 2 and update_kernel(fast)
    left = [node for node in thunderlab.last_traces(fast)[-1].nodes if node.op is WRITE]
    assert all(node.args[0].shape == () for node in left)  # Adam's counts may be on the CPU.


def test_a_whole_step_updates_layer_by_layer(monkeypatch):
    def train(layers, optimizer, x):
        layers(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for limit in ("_MIN_BYTES", "_MIN_SAVED_BYTES"):
        monkeypatch.setattr(early, limit, 1024)
    ours = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))).to(DEVICE)
    pairs = [(m, torch.optim.Adam(m.parameters(), 0.01)) for m in (ours, copy.deepcopy(ours))]
    fast = jit(train)
    for step, x in enumerate(torch.randn(4, 2, 16, device=DEVICE)):
        (fast if step else train)(*pairs[0], x), train(*pairs[1], x)
        assert_matches(*([*layers.parameters()] for layers, _ in pairs))
    assert_ran_on(fast, "triton")
    assert [each.name for each in kernels_of(fast, "triton")].count("triton_update") > 1


def test_a_number_that_is_written_is_read_as_it_was():
    def update(count, x, y):
        x.mul_(count)
        count.add_(1)
        y.add_(count)

    fast = jit(update)
    ours = [torch.rand(shape, device=DEVICE) + 1 for shape in ((), (5000,), (9,))]
    theirs = copy.deepcopy(ours)
    for _ in range(3):
        fast(*ours), update(*theirs)
        assert_matches(ours, theirs)
    assert len(update_kernel(fast).region.inputs) == 3


def test_unaligned_tensors_and_numbers_of_a_vector():
    def update(memory, x, factors):
        x.mul_(factors[2]).add_(memory)

    fast, memory = jit(update), torch.randn(2, 4200, device=DEVICE)
    expected, factors = memory.clone(), torch.rand(4, device=DEVICE)
    for start in (0, 1, 4):
        fast(*memory[:, start : start + 4100], factors)
        update(*expected[:, start : start + 4100], factors)
        assert_matches(memory, expected)
    assert update_kernel(fast)


def test_a_wrong_kernel_writes_nothing(monkeypatch):
    monkeypatch.setitem(expressions._GENERAL, "mul", "{0} + {1}")
    fast, x = jit(lambda x: x.mul_(3)), torch.ones(100, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="dropped triton_update.*differed"):
        fast(x)
    assert fast(x).eq(9).all()
