"""What benchmarks/gpu.py and benchmarks/host.py run: Llama-sized work in bf16, or a small copy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[], Any]
Compile = Callable[[Any], Any]


@dataclass(frozen=True)
class Sizes:
    """Llama 2 7B's by default, on a batch of 4 sequences of 2,048 tokens."""

    device: str
    batch: int = 4
    length: int = 2048
    hidden: int = 4096
    intermediate: int = 11008
    heads: int = 32
    vocabulary: int = 32000
    layers: int = 2

    @classmethod
    def small(cls, device: str) -> "Sizes":
        return cls(device, 2, 16, hidden=64, intermediate=128, heads=2, vocabulary=128, layers=1)

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def ids(self, *shape: int) -> Tensor:
        return torch.randint(self.vocabulary, shape, device=self.device)


# A case makes its tensors, compiles its function, and returns a step that gives comparable results.
Case = Callable[[Sizes, Compile], Step]


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    y = (x + residual).float()
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def masked_softmax(scores: Tensor, hidden: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(hidden, float("-inf")).softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def inputs_of(function: Callable[..., Tensor], s: Sizes) -> list[Tensor]:
    if function is masked_softmax:
        hidden = torch.ones(s.length, s.length, dtype=torch.bool, device=s.device).triu(1)
        return [s.normal(1, s.heads, s.length, s.length), hidden]
    if function is cross_entropy:
        return [s.normal(s.tokens, s.vocabulary), s.ids(s.tokens)]
    narrow, wide, width = (s.tokens, s.hidden), (s.tokens, s.intermediate), s.hidden // s.heads
    shapes = {
        rms_norm: [narrow, narrow, narrow[1:]],
        layer_norm: [narrow, narrow[1:], narrow[1:]],
        rope: [(s.batch, s.length, s.heads, width), (s.length, width), (s.length, width)],
        swiglu: [wide, wide],
        bias_gelu: [wide, wide[1:]],
    }
    return [s.normal(*shape) for shape in shapes[function]]


def kernel(function: Callable[..., Tensor], *, train: bool) -> Case:
    def case(sizes: Sizes, compile: Compile) -> Step:
        inputs, fast = inputs_of(function, sizes), compile(function)
        if not train:
            return lambda: fast(*inputs)
        seed = torch.randn_like(function(*inputs))
        weights = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        return lambda: (result := fast(*inputs), torch.autograd.grad(result, weights, seed))

    return case


def pretrained_shape(family: str, s: Sizes, dtype: torch.dtype = torch.bfloat16) -> Any:
    """An unmodified model with random weights. GPT-2 has its own sizes, unless `s` is smaller."""
    import transformers

    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if family == "llama":
        sizes = {"hidden_size": s.hidden, "intermediate_size": s.intermediate}
        sizes |= {"num_attention_heads": s.heads, "num_hidden_layers": s.layers}
        config = transformers.LlamaConfig(vocab_size=s.vocabulary, **sizes, **tokens)
    else:
        config = transformers.GPT2Config(
            n_layer=2 * s.layers, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **tokens
        )
        if s.hidden < config.n_embd:
            config.update({"n_embd": s.hidden, "n_head": s.heads, "vocab_size": s.vocabulary})
    with torch.device(s.device):
        return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


class LanguageModel(torch.nn.Module):
    """Gives the loss in training, and else the logits."""

    def __init__(self, family: str, sizes: Sizes, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.model = pretrained_shape(family, sizes, dtype)
        self.model.config.use_cache = False

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, labels=ids).loss if self.training else self.model(ids).logits


def batch_for(family: str, s: Sizes) -> Tensor:
    return s.ids(s.batch // 2, s.length) if family == "llama" else s.ids(2 * s.batch, s.length // 2)


def training(family: str, dtype: torch.dtype = torch.bfloat16) -> Case:
    def case(sizes: Sizes, compile: Compile) -> Step:
        model = LanguageModel(family, sizes, dtype)
        fast, ids, weights = compile(model), batch_for(family, sizes), list(model.parameters())
        return lambda: (loss := fast(ids), torch.autograd.grad(loss, weights))

    return case


def inference(*, one_token: bool) -> Case:
    def case(sizes: Sizes, compile: Compile) -> Step:
        fast = compile(LanguageModel("llama", sizes).eval().requires_grad_(False))
        ids = sizes.ids(1, 1 if one_token else sizes.length)
        return lambda: fast(ids)

    return case


def whole_step(sizes: Sizes, compile: Compile) -> Step:
    """Autocast, backward, clipping, AdamW and a schedule, in one compiled function."""
    model, ids = LanguageModel("gpt2", sizes, torch.float32), batch_for("gpt2", sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def step(ids: Tensor) -> Tensor:
        with torch.autocast(sizes.device, torch.bfloat16):
            loss = model(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    fast = compile(step)
    return lambda: (fast(ids), schedule.step())


def changing_lengths(sizes: Sizes, compile: Compile) -> Step:
    """A step is three batches, so their lengths become a symbol."""
    model = LanguageModel("llama", sizes)
    fast, weights = compile(model), [model.model.model.norm.weight]
    weights.append(model.model.model.layers[0].input_layernorm.weight)
    batches = [sizes.ids(2, sizes.length * eighths // 8 - 1) for eighths in (3, 5, 8)]
    return lambda: [(loss := fast(ids), torch.autograd.grad(loss, weights)) for ids in batches]


def generation(cache: str) -> Case:
    def case(sizes: Sizes, compile: Compile) -> Step:
        fast = compile(pretrained_shape("llama", sizes).eval())
        prompt = sizes.ids(1, sizes.length // 4)
        options = {
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": min(sizes.length // 2, 32),
            "cache_implementation": cache,
            "disable_compile": True,
            # Random weights give near ties, so the token is fixed, and the logits are compared.
            "sequence_bias": [[[1], 1e4]],
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return lambda: torch.stack(fast.generate(prompt, **options).logits)

    return case


def one_rank(sizes: Sizes, compile: Compile) -> Step:
    """DDP, and a collective of the program's own, through NCCL on a GPU."""
    if not dist.is_initialized():
        backend = "nccl" if sizes.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model, ids = LanguageModel("gpt2", sizes), batch_for("gpt2", sizes)
    fast = compile(torch.nn.parallel.DistributedDataParallel(model))

    @compile
    def averaged(loss: Tensor) -> Tensor:
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    def step() -> Any:
        model.zero_grad()
        (loss := fast(ids)).backward()
        return averaged(loss), [each.grad for each in itertools.islice(model.parameters(), 8)]

    return step


SMALL_TRAINING = {
    f"{function.__name__}_train": kernel(function, train=True)
    for function in (rms_norm, layer_norm, swiglu, bias_gelu, cross_entropy)
}
# The most valuable first: what most users run, and then what has never run on a GPU.
CASES: dict[str, Case] = {
    "llama_train": training("llama"),
    "whole_step": whole_step,
    "changing_lengths": changing_lengths,
    "generate": generation("dynamic"),
    "transforms": training("llama"),
    "one_rank": one_rank,
    **SMALL_TRAINING,
    **{each.__name__: kernel(each, train=False) for each in (rms_norm, rope, masked_softmax)},
    "generate_static": generation("static"),
    "autocast": training("gpt2", torch.float32),
    "llama_one_token": inference(one_token=True),
    "llama_prefill": inference(one_token=False),
    "gpt2_train": training("gpt2"),
}
