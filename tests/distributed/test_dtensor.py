import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.testing import assert_close

import thunderlab
from tests.distributed.support import collectives_in, on_ranks
from tests.distributed.training import (
    fused_calls,
    gradients,
    language_loss,
    line,
    llama,
    parallel_llama,
    train,
    whole,
)
from tests.support import IS_TORCH_2_10
from thunderlab.runtime.compiled import FallbackError


def jit(function, fallback=False, **options):
    return thunderlab.jit(function, fallback=fallback, **options)


def llama_follows_eager(jit_first):
    fast = parallel_llama(jit(llama())) if jit_first else jit(parallel_llama(llama()))
    loss_of = functools.partial(language_loss, seed=0)
    assert_close(train(fast, 20, loss_of), train(parallel_llama(llama()), 20, loss_of))
    assert (fused_calls(fast), thunderlab.cache_misses(fast)) == (20, 1)
    assert collectives_in(fast) == ["all_reduce"] * 5 + ["all_gather"]
    # The projections of one input share a sum, where eager has one for each.
    assert collectives_in(fast, backward=True) == ["all_reduce"] * 5


@pytest.mark.parametrize("jit_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tensor_parallel_llama_follows_eager(jit_first):
    on_ranks(2, llama_follows_eager, jit_first)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.mlp = norm(8), Gated()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def sequence_parallel(norm):
    plan = {
        "norm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "mlp.gate": ColwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(Block(norm), line(), plan)


def sequence_parallel_follows_eager(norm):
    def loss_of(model, step):
        generator = torch.Generator().manual_seed(100 * dist.get_rank() + step)
        return model(torch.randn(2, 3, 8, generator=generator)).square().mean()

    fast, eager = jit(sequence_parallel(norm)), sequence_parallel(norm)
    assert_close(train(fast, 20, loss_of), train(eager, 20, loss_of))
    assert fused_calls(fast) == 20
    for model in (fast, eager):
        loss_of(model, 0).backward()
    assert fast.norm.weight.grad.placements == eager.norm.weight.grad.placements
    for backward in (False, True):
        assert collectives_in(fast, backward=backward) == ["all_gather", "reduce_scatter"]


@pytest.mark.parametrize("norm", [nn.LayerNorm, Scaled])
def test_a_sequence_parallel_block_follows_eager(norm):
    on_ranks(2, sequence_parallel_follows_eager, norm)


def in_other_modes():
    fast, eager = jit(sequence_parallel(nn.LayerNorm)), sequence_parallel(nn.LayerNorm)
    for length in (3, 4, 5, 4):  # The second would make the length a symbol.
        x = torch.randn(2, length, 8) + dist.get_rank()
        ours, theirs = fast(x), eager(x)
        assert_close(ours, theirs)
        ours.square().mean().backward()
        theirs.square().mean().backward()
        assert_close(gradients(fast), gradients(eager))
    assert thunderlab.cache_misses(fast) == 3
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(fast(x), eager(x))
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = fast(x), eager(x)
    exact = eager(x)
    assert 0 < (ours - exact).norm() < 2 * (theirs - exact).norm()
    ours.sum().backward()


@pytest.mark.slow
def test_other_lengths_and_modes():
    on_ranks(2, in_other_modes)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mlp, self.head = nn.Embedding(11, 8, 2), Gated(), nn.Linear(8, 11, False)

    def forward(self, ids):
        hidden = self.table(ids)
        result = self.mlp(hidden)
        result += hidden
        return self.head(F.dropout(result.relu_(), 0.2))[:, 1:].logsumexp(-1).mean()


def tied_uneven_and_in_place():
    def build():
        plan = {f"mlp.{name}": ColwiseParallel() for name in ("gate", "up")}
        plan["mlp.down"] = RowwiseParallel()
        plan["table"] = RowwiseParallel(input_layouts=Replicate())
        plan["head"] = ColwiseParallel(output_layouts=Replicate())
        model = parallelize_module(Tied(), line(), plan)
        model.head.weight = model.table.weight
        return model

    def loss_of(model, step):
        torch.manual_seed(step)
        return model(torch.randint(11, (3, 6)))

    plain = Tied()
    plain.head.weight = plain.table.weight
    assert_close(train(jit(build()), 3, loss_of), train(plain, 3, loss_of))


@pytest.mark.slow
def test_a_tied_uneven_table_and_writes_to_results_follow_one_process():
    on_ranks(2, tied_uneven_and_in_place)


def under_fsdp_too():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def build():
        model = parallel_llama(llama(), mesh["tensor"])
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh["data"])
        return fully_shard(model, mesh=mesh["data"])

    loss_of = functools.partial(language_loss, seed=mesh.get_local_rank("data"))
    fast = jit(build())
    assert_close(train(fast, 3, loss_of), train(build(), 3, loss_of))
    assert fused_calls(fast) >= 6


@pytest.mark.slow
def test_tensor_parallel_under_fsdp_follows_eager():
    on_ranks(4, under_fsdp_too)


def in_place(x, w):
    y = (x * w.sum()).sin()
    y += 1
    return y.relu_()


def local_parts(x, w):
    part = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    mesh = x.device_mesh
    return DTensor.from_local(part * (mesh.get_local_rank() + 1), mesh, [Partial()]) @ w


def untracked(x, w):
    with torch.no_grad():
        scale = (x @ w).redistribute(placements=[Replicate()]).sum()
    return x * scale + w.detach().sum()


PROGRAMS = {
    "product": lambda x, w: (x @ w).tanh(),
    "linear": lambda x, w: F.linear(x, w.t(), w[0]).sin(),
    "mean": lambda x, w: (x @ w).square().mean(),
    "whole mean": lambda x, w: (x * w.mean()).mean().full_tensor(),
    "softmax": lambda x, w: x.softmax(0) @ w.softmax(1),
    "views": lambda x, w: torch.cat([x.t(), w], 1).unsqueeze(0).transpose(1, 2).contiguous(),
    "parts": lambda x, w: torch.mul(*x.chunk(2, 1)).exp().sum(0) * w.sum(),
    "resharded": lambda x, w: (x @ w).redistribute(placements=[Shard(0)] * x.device_mesh.ndim) * 2,
    "in place": in_place,
    "untracked": untracked,
    "local parts": local_parts,
}


def agrees_with_eager(name, rows, placements, shape=None):
    mesh = line() if shape is None else init_device_mesh("cpu", shape)
    program = PROGRAMS[name]
    for pair in placements:
        fast = jit(program, executors=["torch"], fallback=IS_TORCH_2_10 and program is local_parts)
        for _ in range(2):
            data, outcomes = (torch.randn(rows, 4), torch.randn(4, 6)), []
            for function in (fast, program):
                inputs = [
                    distribute_tensor(each, mesh, own).requires_grad_()
                    for each, own in zip(data, pair, strict=True)
                ]
                result = function(*inputs)
                full = whole(result)
                full.backward(torch.arange(full.numel()).view(full.shape).cos())
                grads = [None if each.grad is None else whole(each.grad) for each in inputs]
                outcomes.append((str(getattr(result, "placements", None)), (full, grads)))
            assert outcomes[0][0] == outcomes[1][0], pair
            assert_close(outcomes[0][1], outcomes[1][1], msg=lambda text, p=pair: f"{p}: {text}")
        assert thunderlab.cache_misses(fast) == 1


EACH = [Replicate(), Shard(0), Shard(1)]


def every_placement(name, rows):
    agrees_with_eager(name, rows, [([x], [w]) for x in EACH for w in EACH])


@pytest.mark.parametrize("rows", [4, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_on_every_placement(name, rows):
    on_ranks(2, every_placement, name, rows)


def on_a_grid(name):
    pairs = [
        ([Shard(0), Shard(1)], [Replicate(), Shard(0)]),
        ([Shard(0), Replicate()], [Replicate(), Shard(1)]),
        ([Shard(0), Shard(0)], [Shard(1), Shard(0)]),
    ]
    agrees_with_eager(name, 8, pairs, (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["product", "mean", "resharded"])
def test_operators_on_a_mesh_of_two_dimensions(name):
    on_ranks(4, on_a_grid, name)


def recompiles_for_other_placements():
    fast, data = jit(lambda x: x.sum(0).full_tensor()), torch.randn(4, 4)
    for placement in (Shard(0), Shard(1), Shard(0)):
        assert_close(fast(distribute_tensor(data, line(), [placement])), data.sum(0))
    assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (2, 1)


def test_placements_are_guarded():
    on_ranks(2, recompiles_for_other_placements)


def takes_a_result_under_way():
    fast = jit(lambda x: x.tanh() * x)
    for _ in range(2):
        x = distribute_tensor(torch.randn(4, 4), line(), [Shard(0)]).requires_grad_()
        outcomes = []
        for function in (fast, fast.__wrapped__):
            pending = x.redistribute(placements=[Replicate()], async_op=True).to_local()
            assert type(pending).__name__ == "AsyncCollectiveTensor"
            result = function(pending)
            outcomes.append((result, whole(torch.autograd.grad(result.sum(), x)[0])))
        assert_close(*outcomes)
    assert fused_calls(fast) == 2


def test_an_input_may_still_be_arriving():
    on_ranks(2, takes_a_result_under_way)


def leaves_the_rest_to_torch():
    data = torch.randn(4, 4)
    x = distribute_tensor(data, line(), [Shard(0)])
    with pytest.raises(FallbackError, match=r"placed as Partial\(max\)"):
        jit(lambda x: x.amax(0))(x)
    with pytest.raises(FallbackError, match="writes to a DTensor from outside"):
        jit(lambda x: x.mul_(2))(x)
    assert_close(thunderlab.jit(lambda x: x.mul_(2).amax(0).full_tensor())(x), 2 * data.amax(0))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        thunderlab.jit(lambda x: x + data)(x)


def test_what_cannot_be_traced_runs_natively_and_says_why():
    on_ranks(2, leaves_the_rest_to_torch)
