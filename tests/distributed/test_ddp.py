import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.distributed.support import on_ranks
from tests.distributed.training import fused_calls, language_loss, llama, train
from thunderlab.runtime.compiled import FallbackError

ORDERS = ["jit inside", "jit outside"]


def wrapped(model, order, **options):
    """The wrapped model, and what `jit` returned."""
    if order == "jit inside":
        fast = thunderlab.jit(model, fallback=False)
        return DDP(fast, **options), fast
    fast = thunderlab.jit(DDP(model, **options), fallback=False)
    return fast, fast


def follows_eager(order):
    model, fast = wrapped(llama(), order, bucket_cap_mb=0.03)
    assert_close(train(model, 20), train(DDP(llama()), 20))
    assert fused_calls(fast) == 20
    assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (1, 19)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", ORDERS)
def test_a_llama_follows_eager(order, size):
    on_ranks(size, follows_eager, order)


def different_lengths():
    def loss_of(model, step):
        return language_loss(model, step, length=8 + 3 * dist.get_rank() * (step % 2))

    model, fast = wrapped(llama(), "jit outside", bucket_cap_mb=0.03)
    assert_close(train(model, 4, loss_of), train(DDP(llama()), 4, loss_of))
    assert fused_calls(fast) == 4


@pytest.mark.slow
def test_one_rank_recompiles_alone():
    on_ranks(2, different_lengths)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.left, self.right, self.idle = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x, left):
        hidden = nn.functional.gelu(self.trunk(x)) * 2
        return (self.left if left else self.right)(hidden).tanh().square().mean()


def sample(step):
    generator = torch.Generator().manual_seed(100 * dist.get_rank() + step)
    return torch.randn(4, 16, generator=generator)


def accumulates_with_unused_parameters(order):
    def loss_of(model, step):
        left = (step + dist.get_rank()) % 3 == 0
        with model.no_sync():
            model(sample(50 + step), left).backward()
        return model(sample(step), left)

    model, fast = wrapped(Branches(), order, find_unused_parameters=True)
    history = train(model, 4, loss_of)
    assert_close(history, train(DDP(Branches(), find_unused_parameters=True), 4, loss_of))
    assert history[-1][1][-1] is None
    assert fused_calls(fast) == 8


@pytest.mark.parametrize("order", ORDERS)
def test_no_sync_and_unused_parameters(order):
    on_ranks(2, accumulates_with_unused_parameters, order)


def overlaps(order):
    layers = [each for _ in range(4) for each in (nn.Linear(16, 16), nn.GELU())]
    model, fast = wrapped(nn.Sequential(*layers), order, bucket_cap_mb=0.001)
    if order == "jit inside":
        fast(sample(0))  # This compilation knows nothing of the buckets.
    events = []

    def send(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    def noted(function):
        def run(*args):
            events.append("compute")
            return function(*args)

        return run

    model.register_comm_hook(None, send)
    for step in range(2):  # DDP settles its buckets after the first step.
        model(sample(step)).sum().backward()
    backward = thunderlab._last_cache_entry(fast).program.backward
    for known in backward._functions:
        known.update({pattern: noted(function) for pattern, function in known.items()})
    events.clear()
    model(sample(2)).sum().backward()
    return events


@pytest.mark.parametrize("order", ORDERS)
def test_buckets_are_sent_while_backward_goes_on(order):
    for events in on_ranks(2, overlaps, order):
        assert events == ["compute", "bucket"] * 4


def with_options(order, options):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 16))

    def loss_of(model, step):
        return model(sample(step)).square().mean()

    model, fast = wrapped(build(), order, bucket_cap_mb=0.001, **options)
    eager = DDP(build(), bucket_cap_mb=0.001, **options)
    assert_close(train(model, 4, loss_of), train(eager, 4, loss_of))
    assert_close(model.state_dict(), eager.state_dict())
    assert fused_calls(fast) == 4


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_buffers_a_static_graph_and_bucket_views(order):
    on_ranks(2, with_options, order, {"static_graph": True, "gradient_as_bucket_view": True})


class Checkpointed(nn.Module):
    def __init__(self, compile):
        super().__init__()
        torch.manual_seed(0)
        self.block = compile(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False).square().mean()


def recomputes_outside_ddp():
    def run(model):
        return train(DDP(model, bucket_cap_mb=0.001), 3, lambda model, step: model(sample(step)))

    model = Checkpointed(lambda block: thunderlab.jit(block, fallback=False))
    assert_close(run(model), run(Checkpointed(lambda block: block)))
    assert thunderlab.cache_misses(model.block) == 1


def test_a_checkpoint_recomputes_with_the_same_compilation():
    on_ranks(2, recomputes_outside_ddp)


class UsesNumpy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * x.numpy().max()


def refuses_what_is_inside():
    fast = thunderlab.jit(DDP(UsesNumpy(16, 16)), fallback=False)
    with pytest.raises(FallbackError, match="numpy"):
        fast(sample(0))


def test_the_module_inside_must_still_be_captured_whole():
    on_ranks(2, refuses_what_is_inside)
