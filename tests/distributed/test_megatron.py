"""Unmodified Megatron models train as they do in eager, through both front doors."""

import importlib.util
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import thunderlab
from tests.distributed import megatron_models
from tests.distributed.support import Ranks, collectives_in
from tests.support import kernels
from thunderlab.runtime.compiled import CompiledFunction, all_functions

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")

STEPS = 20
PRECISIONS = ("fp32", "autocast", "master copies")
# Of the norm of a whole tensor. Kernels skip roundings to bf16, whose epsilon is 0.008.
TOLERANCES = {"fp32": 1e-4, "autocast": 0.04, "master copies": 0.04}


class Trainer:
    def __init__(self, kind, precision, compile):
        torch.manual_seed(0)
        self.kind, self.autocasts = kind, precision == "autocast"
        self.dtype = torch.bfloat16 if precision == "master copies" else torch.float32
        self.model = kind.build(self.dtype)
        self.function, self.parameters = compile(self.model), list(self.model.parameters())
        self.masters = [each.detach().float().clone() for each in self.parameters]

    def loss(self, batch):
        with torch.autocast("cpu", enabled=self.autocasts):
            return self.kind.loss(self.function(*batch[0], **batch[1]))

    def step(self, batch):
        loss = self.loss(batch)
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        for parameter, master, gradient in zip(
            self.parameters, self.masters, gradients, strict=True
        ):
            if gradient is not None:
                parameter.data.copy_(master.sub_(gradient, alpha=0.05))
        return loss, *gradients


def operations_outside_traces(run):
    call = CompiledFunction.call

    def marked(*args):
        with torch.profiler.record_function("trace"):
            return call(*args)

    with mock.patch.object(CompiledFunction, "call", marked), torch.profiler.profile() as profile:
        run()

    def is_operation(event):
        return event.name.startswith(("aten::", "c10d::", "_c10d"))

    def is_outermost(event):
        while (event := event.cpu_parent) is not None:
            if event.name == "trace" or is_operation(event):
                return False
        return True

    return [event.name for event in profile.events() if is_operation(event) and is_outermost(event)]


def train(name, door, precision):
    """Returns the share of the forward pass's operations that run inside traces."""
    megatron_models.set_up()
    warnings.simplefilter("ignore")
    torch.compiler.reset()
    earlier, kind = set(all_functions()), getattr(megatron_models, name)
    eager = Trainer(kind, precision, lambda model: model)
    doors = {
        "jit": lambda model: thunderlab.jit(model, fallback=False),
        "dynamo": lambda model: torch.compile(model, backend="thunderlab"),
    }
    compiled = Trainer(kind, precision, doors[door])
    for _ in range(STEPS):
        batch = kind.batch(eager.dtype)
        # Megatron gives some of its helpers to Inductor.
        with torch.compiler.set_stance("force_eager"):
            expected = eager.step(batch)
        for ours, theirs in zip(compiled.step(batch), expected, strict=True):
            assert (ours is None) == (theirs is None)
            if theirs is not None:
                error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
                assert ours.dtype == theirs.dtype and error < TOLERANCES[precision], error

    functions = [each for each in all_functions() if each not in earlier and each.misses]
    assert not [event for each in functions for event in each.events if event.kind != "recompile"]
    assert any(map(kernels, functions))
    assert any(thunderlab.last_backward_traces(f) and kernels(f, backward=True) for f in functions)
    if door == "jit":
        backward = thunderlab.last_backward_traces(compiled.function)[0]
        assert all(node.op.name != "custom_backward" for node in backward.nodes)
        for phase in (False, True) if dist.get_world_size() > 1 else ():
            assert collectives_in(compiled.function, backward=phase).count("all_reduce") >= 5
    with torch.compiler.set_stance("force_eager"):
        total = operations_outside_traces(lambda: eager.loss(batch))
    return 1 - len(operations_outside_traces(lambda: compiled.loss(batch))) / len(total)


@pytest.fixture(scope="module")
def ranks():
    """Megatron is slow to import, so each size's processes serve all tests."""
    started = {}
    yield started
    for each in started.values():
        each.close()


QUICK = [(2, "GPT", "jit", "master copies"), (2, "LLaVA", "jit", "fp32")]
CASES = [
    case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
    for case in itertools.product((1, 2), ("GPT", "LLaVA"), ("jit", "dynamo"), PRECISIONS)
]


@pytest.mark.parametrize(("size", "name", "door", "precision"), CASES)
def test_it_trains_like_eager(ranks, size, name, door, precision):
    if size not in ranks:
        ranks[size] = Ranks(size)
    try:
        shares = ranks[size].run(train, name, door, precision)
    except BaseException:
        ranks.pop(size).close()
        raise
    print(f"{min(shares):.1%} of the operations run inside traces")
    assert min(shares) >= 0.95
