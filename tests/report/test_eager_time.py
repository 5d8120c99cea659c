"""Where the function cannot be called again, its trace stands for eager, and does no more work."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thunderlab
from thunderlab.ir.interpreter import Observer
from thunderlab.report.profile.profiling_run import profiling


class Work(TorchDispatchMode):
    """Counts the operators that compute or copy."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


def work_of(call):
    with Work() as work:
        call()
    return work.counts


def replayed_work(fast):
    """It also checks that the timed reference gives the plain one's results."""
    entry = fast._thunderlab.last
    with profiling(entry.program, entry.example_inputs.inputs()) as run:
        expected = run.named(*run.eager(Observer()))
        timed = run.timed_reference
        run.reset()
        torch.testing.assert_close(run.named(*run.eager(Observer(), trace=timed)), expected)
        run.reset()
        return work_of(run.eager_at_speed())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_an_optimizer_updates_in_place_and_leaves_its_numbers_to_python(kind):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, x = kind(model.parameters(), lr=0.01), torch.randn(6, 4)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step(x)
    fast = thunderlab.jit(step, executors=["torch"], fallback=False)
    fast(x)
    eager, replayed = work_of(lambda: step(x)), replayed_work(fast)
    assert not replayed["copy_"] and not replayed["abs"] and replayed["pow"] == eager["pow"]
    # A step size that may change is a tensor, which costs each of the 4 weights a product.
    assert replayed.total() <= eager.total() + 4


def test_training_in_place_copies_nothing():
    class Block(nn.Linear):
        def forward(self, x):
            self.calls.add_(1)
            h = super().forward(x)
            h += x
            return h.relu_()

    block = Block(4, 4)
    block.register_buffer("calls", torch.zeros(2))
    fast = thunderlab.jit(copy.deepcopy(block), executors=["torch"], fallback=False)
    fast(torch.randn(3, 4))
    replayed = replayed_work(fast)
    assert (replayed["add_"], replayed["relu_"]) == (2, 1)
    assert not replayed["copy_"] and not replayed["clone"]


def test_a_result_that_is_saved_survives_the_next_write():
    weight = torch.randn(5, requires_grad=True)

    def program(x):
        h = x * weight
        h.copy_(h.relu())
        h.mul_(weight)
        h.mul_(h)
        return h.add_(1)

    fast = thunderlab.jit(program, executors=["torch"], fallback=False)
    fast(torch.randn(5))
    assert replayed_work(fast)["add_"] >= 1
