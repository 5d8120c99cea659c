"""Rank 0 captures, breaks or falls back alone, while rank 1 runs compiled."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.distributed.support import needs_functional_gradients, on_ranks
from thunderlab.runtime.compiled import family

WAYS = ["captures", "breaks", "falls back"]
jit = functools.partial(thunderlab.jit, executors=["torch"])


class Watching(TorchDispatchMode):
    """Under a mode, nothing is compiled."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def detour(x, way):
    """Each new `way` is a new capture."""
    if way == "breaks":
        x.detach().numpy()
    elif way == "loses its trace":
        Opaque.apply(x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x + 1
        y.add_(1)
        y.numpy()
        return y


@functools.cache
def line():
    return init_device_mesh("cpu", (2,))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def data(step, *, own=False):
    generator = torch.Generator().manual_seed(step + 100 * own * dist.get_rank())
    return torch.randn(4, 8, generator=generator).requires_grad_()


def outcome(function, parameters, x, way, around=lambda function, *args: function(*args)):
    with Watching() if way == "falls back" else contextlib.nullcontext():
        result = whole(around(function, x, way))
    gradients = torch.autograd.grad(result.square().sum(), [x, *parameters])
    return result * 1, [whole(each) * 1 for each in gradients]


def ways_of_this_rank(way):
    """Both ranks compile. Then rank 0 goes its own way, twice, and comes back."""
    return [None, None, *[way if dist.get_rank() == 0 else None] * 2, None]


def follows_eager(function, parameters, way, *, own=False, **options):
    fast = jit(function)
    for step, each in enumerate(ways_of_this_rank(way)):
        expected = outcome(function, parameters, data(step, own=own), None, **options)
        assert_close(outcome(fast, parameters, data(step, own=own), each, **options), expected)
    return thunderlab.cache_misses(fast)


# DTensors


class Block(nn.Module):
    """If it is gated, two projections share an all-reduce, where eager has one for each."""

    def __init__(self, is_gated):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        self.is_gated = is_gated
        if is_gated:
            self.gate, plan["gate"] = nn.Linear(8, 16), ColwiseParallel()
        parallelize_module(self, line(), plan)

    def forward(self, x, way):
        hidden = self.up(x).tanh()
        if way == "breaks between projections":
            detour(x, "breaks")
        hidden = hidden * self.gate(x) if self.is_gated else hidden
        detour(x, way)
        return self.down(hidden)


def two_blocks(is_gated):
    blocks = nn.ModuleList([Block(is_gated), Block(is_gated)])
    return lambda x, way: blocks[1](blocks[0](x, None).sin(), way), list(blocks.parameters())


def tensor_parallel(way, is_gated):
    return follows_eager(*two_blocks(is_gated), way)


@pytest.mark.parametrize(
    ("way", "is_gated"),
    [
        *((way, False) for way in (*WAYS, "loses its trace")),
        *((way, True) for way in ("captures", "breaks", "loses its trace")),
    ],
)
def test_tensor_parallel_layers_stay_right(way, is_gated):
    misses = on_ranks(2, tensor_parallel, way, is_gated)
    assert misses[0] > misses[1] == 1


def with_dtensors_across_the_break(way):
    weight = distribute_tensor(torch.randn(8, 6), line(), [Shard(1)]).requires_grad_()

    def function(x, way):
        first = DTensor.from_local(x * 2, line(), [Replicate()]).sin()
        second = first @ weight
        second *= 3
        detour(x, way)
        return second.softmax(1) + (first.cos() @ weight)

    return follows_eager(function, [weight], way)


@pytest.mark.parametrize("way", ["captures", "breaks"])
def test_dtensors_that_cross_a_break_or_leave_the_call_stay_right(way):
    assert on_ranks(2, with_dtensors_across_the_break, way) == [2, 1]


def refused(way, backward_inside=False, is_checkpointed=False):
    function, _ = two_blocks(is_gated=not is_checkpointed)
    if is_checkpointed:
        function = functools.partial(checkpoint, function, use_reentrant=False)

    def step(x, way):
        return torch.autograd.grad(function(x, way).sum(), x)[0]

    def gradient(function, x, way):
        with Watching() if way == "falls back" else contextlib.nullcontext():
            result = function(x, way)
        return result if backward_inside else torch.autograd.grad(result.sum(), x)[0]

    fast = jit(step if backward_inside else function)
    for at, each in enumerate(ways_of_this_rank(way)):
        if at in (2, 3):
            with pytest.raises(RuntimeError, match=r"ranks \[0\] and \[1\] have compiled"):
                gradient(fast, data(at), each)
        else:
            assert_close(gradient(fast, data(at), each), step(data(at), None))


@pytest.mark.parametrize(
    ("way", "backward_inside"),
    [("falls back", False), ("falls back", True), ("breaks between projections", False)],
)
def test_all_ranks_raise_if_their_backward_passes_would_differ(way, backward_inside):
    on_ranks(2, refused, way, backward_inside)


def checked_and_transformed():
    function, parameters = two_blocks(is_gated=True)
    weight = distribute_tensor(torch.randn(8, 6), line(), [Shard(1)]).requires_grad_()

    def extended(x, way):
        return DTensor.from_local(function(x, way), line()) @ weight

    fast = jit(extended, check=dist.get_rank() == 0, fallback=False)
    for step in range(2):
        found = [outcome(f, [*parameters, weight], data(step), None) for f in (fast, extended)]
        assert_close(*found)


def test_one_rank_may_run_its_first_call_again():
    on_ranks(2, checked_and_transformed)


# Checkpoints


class GatheredAndScattered(nn.Module):
    """Its last collective follows its last save, and its backward begins with a collective."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(data(9, own=True).detach().repeat(2, 1))

    def forward(self, x, way):
        group = dist.group.WORLD
        hidden = (functional.all_gather_tensor(x, 0, group) @ self.weight).tanh()
        detour(x, way)
        return functional.reduce_scatter_tensor(hidden, "sum", 0, group)


def in_a_checkpoint(way, kind, where):
    if kind == "DTensors":
        function, parameters = two_blocks(is_gated=False)
    else:
        layer = GatheredAndScattered()
        function, parameters = layer if kind == "a module" else layer.forward, [layer.weight]

    def checkpointed(function, x, way):
        return checkpoint(function, x, way, use_reentrant=False) * x

    own = kind != "DTensors"
    if where == "around":
        return follows_eager(function, parameters, way, own=own, around=checkpointed)
    return follows_eager(functools.partial(checkpointed, function), parameters, way, own=own)


def functional_kind(name):
    return pytest.param(name, marks=needs_functional_gradients)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [functional_kind("collectives"), "DTensors"])
def test_a_checkpoint_around_the_call_repeats_the_same_collectives(kind, way):
    misses = on_ranks(2, in_a_checkpoint, way, kind, "around")
    assert misses[0] > misses[1] == 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [*map(functional_kind, ["collectives", "a module"]), "DTensors"])
def test_a_checkpoint_inside_the_call_repeats_the_same_collectives(kind, way):
    if kind == "DTensors" and way != "captures":  # Only rank 1 compiles the layer.
        on_ranks(2, refused, way, is_checkpointed=True)
    else:
        on_ranks(2, in_a_checkpoint, way, kind, "inside")


def in_a_reentrant_checkpoint():
    layer = GatheredAndScattered()

    def function(x, way):
        total = functional.all_reduce(x, "sum", dist.group.WORLD)  # It cannot start again now.
        detour(x, way)
        return checkpoint(layer, total, None, use_reentrant=True) * x

    fast = jit(function)
    for step, way in enumerate(ways_of_this_rank("captures")):
        gradients = []
        for each in (fast, function):
            each(x := data(step, own=True), way).square().sum().backward()
            gradients.append((x.grad, layer.weight.grad))
            layer.weight.grad = None
        assert_close(*gradients)


@needs_functional_gradients
def test_a_capture_recomputes_a_reentrant_checkpoint_when_eager_does():
    on_ranks(2, in_a_reentrant_checkpoint)


def checkpointed_layers():
    blocks = nn.ModuleList([Block(True), Block(True)])

    def function(x, way):
        for block in blocks:
            x = checkpoint(block, x, way, use_reentrant=False)
        return x

    fast, parameters = jit(function, fallback=False), list(blocks.parameters())
    for step in range(3):
        assert_close(*(outcome(f, parameters, data(step), None) for f in (fast, function)))
    return [each.hits for each in family(fast._thunderlab)[1:] if each.last.communicates]


def test_the_layers_inside_such_checkpoints_are_compiled():
    assert on_ranks(2, checkpointed_layers) == [[5, 5]] * 2


def with_state_that_changes():
    state = {"label": "a"}

    def function(x):
        assert state["label"]
        return functional.all_reduce(x.sin(), "sum", dist.group.WORLD).tanh()

    def gradient(function, step):
        x, state["label"] = data(step, own=True), "a"
        result = checkpoint(function, x, use_reentrant=False)
        state["label"] = "ab"[dist.get_rank()]  # Rank 1's guards then miss in the recomputation.
        return torch.autograd.grad(result.sum(), x)

    fast = jit(function, fallback=False)
    for step in range(3):
        assert_close(gradient(fast, step), gradient(function, step))


@needs_functional_gradients
def test_a_recomputation_whose_guards_miss_communicates_once():
    on_ranks(2, with_state_that_changes)


# Wrappers


def steps_with_effects(wrapper):
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
        if wrapper == "DDP":
            model = DistributedDataParallel(model)
        else:
            fully_shard(model[0], mesh=line())
            fully_shard(model, mesh=line())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        log, seen = [], torch.zeros(())

        def step(x):
            log.append("before")
            seen.add_(len(x))
            count = x.sum()
            dist.all_reduce(count)
            loss = model(nn.functional.dropout(x, 0.5)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), count

        step = compile(step)
        results = [step(data(at, own=True).detach()) for at in range(4)]
        return step, (results, len(log), seen, [whole(p.detach()) for p in model.parameters()])

    (fast, ours), (_, theirs) = run(jit), run(lambda step: step)
    assert_close(ours, theirs)
    entries = [entry for each in family(fast._thunderlab) for entry in each.cache_entries]
    return max(each.calls for each in entries if each.program.backward is not None)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_step_may_have_effects_before_it_meets_a_wrapper(wrapper):
    assert min(on_ranks(2, steps_with_effects, wrapper)) >= 3
