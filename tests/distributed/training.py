"""A small Llama, trained on several ranks, eagerly and compiled."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from thunderlab.ir import Kind
from thunderlab.runtime.compiled import compiled_function, family

VOCABULARY = 64


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(**sizes | options))


def sharded(model, **options):
    for layer in model.model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def parallel_llama(model, mesh=None):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj")
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in (*columns, "mlp.up_proj")}
    plan |= {
        f"model.layers.*.{n}": RowwiseParallel() for n in ("self_attn.o_proj", "mlp.down_proj")
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh or line(), plan)


def batch(step, seed=None, length=8):
    """Different on each rank, unless they share a `seed`."""
    seed = dist.get_rank() if seed is None else seed
    generator = torch.Generator().manual_seed(1000 * seed + step)
    return torch.randint(VOCABULARY, (2, length), generator=generator)


def language_loss(model, step, **options):
    ids = batch(step, **options)
    return model(input_ids=ids, labels=ids).loss


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return [None if p.grad is None else whole(p.grad).clone() for p in model.parameters()]


def train(model, steps, loss_of=language_loss):
    """Each step's loss and gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    history = []
    for step in range(steps):
        loss = loss_of(model, step)
        loss.backward()
        history.append((whole(loss.detach()), gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return history


def functions(fast):
    return [each for each in family(compiled_function(fast)) if each.last is not None]


def fused_calls(fast):
    """How many calls ran fused kernels, both forward and backward."""

    def is_fused(trace):
        return any(n.op.kind is Kind.KERNEL and n.op.executor == "c" for n in trace.nodes)

    return sum(
        cache_entry.calls
        for function in functions(fast)
        for cache_entry in function.cache_entries
        if any(cache_entry.program.shared.patterns_seen)
        and is_fused(cache_entry.program.forward_stages[-1])
        and is_fused(cache_entry.program.backward_stages()[-1])
    )
