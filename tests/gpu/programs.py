"""Small programs that between them use every primitive and every kind of tiling."""

import math

import torch
import torch.nn.functional as F

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


def normal(*shape, dtype=F32):
    return lambda device: torch.randn(shape).to(device, dtype).requires_grad_()


def whole(*shape, low=-50, high=50, dtype=torch.int64):
    return lambda device: torch.randint(low, high, shape).to(device, dtype)


def flags(*shape):
    return whole(*shape, low=0, high=2, dtype=torch.bool)


def special(dtype):
    numbers = torch.tensor(
        [0.0, -0.0, 0.5, -1.5, 2.5, -3.0, 1e-3, 7.0, math.inf, -math.inf, math.nan]
    )
    return lambda device: numbers[torch.randperm(len(numbers))].to(device, dtype)


def unary(x):
    names = "neg abs sign exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid"
    return [getattr(torch, name)(x) for name in f"{names} floor ceil trunc round".split()]


def binary(x, y):
    y = y[:, None]
    return x + y, x - y, x * y, x / y, x**y, 2 - x, 3**x, torch.maximum(x, y), torch.minimum(x, y)


def comparisons(x, y):
    y = y[:, None]
    return x == y, x != y, x < y, x <= y, x > y, x >= 1, torch.where(x > y, x, 2)


def integers(x, y):
    return x * y - 3, -x, x.abs(), x.sign(), ~x, x & y, x | 5, x ^ y, x.clamp(2, 9), x.amax(0) + 1


def logic(a, b):
    return a & b, a | b, a ^ b, ~a, a < b, a.any(1), (a | b).all(1), a.sum(0), torch.where(a, b, ~b)


def casts(x):
    x = x * 8
    return [x.to(dtype) * 1 for dtype in (F64, F16, BF16, torch.int64, torch.int32)], x.bool()


def constants(x):
    filled = torch.full((3, 1), 2.5, device=x.device) + torch.arange(x.shape[-1], device=x.device)
    return x * filled, x * 0.1 + 1e-3, x.masked_fill(x > 0, -math.inf), x.detach() * x


def views(x):
    return x.permute(2, 0, 1).reshape(10, 12)[1:9, 2:].unsqueeze(0).expand(2, -1, -1) * 2


def joins(x, y):
    return F.pad(torch.cat([x, y * 2, x.exp()], 1), (2, 1, 0, 3), value=1.5) + 1


def rope(x, cos, sin):
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def extremes(x):
    x = x[:, None].expand(-1, 3) * torch.arange(1, 4, device=x.device)
    return x.amax(0), x.amin(0), x[:4].amax(1), x.sum(1)


# Each entry is the function, then a maker for each argument.
PRIMITIVES = {
    **{f"unary_{d}": (unary, special(d)) for d in (F64, F32, BF16)},
    **{f"binary_{d}": (binary, special(d), special(d)) for d in (F64, F32, F16)},
    **{f"comparisons_{d}": (comparisons, special(d), special(d)) for d in (F32, BF16)},
    "integer_comparisons": (comparisons, whole(9, low=0, high=4), whole(7, low=0, high=4)),
    **{
        f"integers_{d}": (integers, whole(5, 7, dtype=d), whole(7, dtype=d))
        for d in (torch.int64, torch.int32, torch.int8, torch.uint8)
    },
    "logic": (logic, flags(5, 3), flags(3)),
    "casts": (casts, normal(33)),
    **{f"constants_{d}": (constants, normal(3, 5, dtype=d)) for d in (F64, F32)},
    "views": (views, normal(4, 6, 5)),
    "steps_and_flips": (lambda x: x[::2, 1::3].flip(1) + 1, normal(7, 11)),
    "narrow_slice": (lambda x: x[:2, :4].sum(1), normal(5, 16)),
    "joins": (joins, normal(3, 4), normal(3, 5)),
    "no_dimensions": (lambda x, y: (x * y + 1, (x * 2).view(1, 1).sum()), normal(), normal()),
    "lookups": (
        lambda x, i: x[i] * x.gather(0, i[:, :1]).sum(),
        normal(9, 6),
        whole(4, 3, low=0, high=9),
    ),
    "extremes_with_nan": (extremes, special(F32)),
    "ties": (lambda x: (x * 1.7).amax(1), normal(6, 40, dtype=BF16)),
    "rope": (rope, *(normal(*s, dtype=BF16) for s in ((2, 5, 3, 8), (5, 8), (5, 8)))),
    "swiglu": (
        lambda gate, up: F.silu(gate) * up,
        normal(5, 9, dtype=F16),
        normal(5, 9, dtype=F16),
    ),
}

# Large enough for several blocks, and with sizes that fill no block exactly.
TILINGS = {
    "pointwise": (lambda x, bias: F.gelu(x + bias), normal(70, 100), normal(100)),
    "transposed": (lambda x, y: x + y.T, normal(70, 90), normal(90, 70)),
    "softmax": (lambda x: x.softmax(-1), normal(50, 100)),
    "long_softmax": (lambda x: x.softmax(-1), normal(4, 9000, dtype=BF16)),
    "padded_softmax": (lambda x: x[:, :1019].softmax(-1), normal(20, 1024, dtype=BF16)),
    "scaled_rows": (lambda x, s: x * s[:, None] + s[3], normal(6, 2100), normal(6)),
    "strided_softmax": (lambda x: x.softmax(1), normal(2, 300, 20)),
    "rms_norm": (rms_norm, normal(70, 600, dtype=BF16), normal(600, dtype=BF16)),
    "layer_norm": (layer_norm, normal(3, 30, 500), normal(500), normal(500)),
    "long_layer_norm": (layer_norm, normal(10, 8200), normal(8200), normal(8200)),
    "cross_entropy": (F.cross_entropy, normal(5, 8300), whole(5, low=0, high=8300)),
    "column_totals": (lambda x: (x.sum(0), x.amax(0)), normal(700, 70)),
    "totals_of_everything": (lambda x: (x.square().sum(), x.amin()), normal(300, 130)),
    "few_long_rows": (lambda x: (x.square().sum(1).sqrt(), x * 2), normal(2, 40000)),
    "channel_statistics": (lambda x: x.square().mean((0, 2)), normal(30, 3, 600)),
    "middle_axis": (lambda x: x.sum(1), normal(2, 3000, 6, dtype=F16)),
    "rows_then_total": (lambda x: x.exp().sum(1).log().sum(), normal(900, 50)),
}


def number(value):
    return lambda device: value


def shifted(x, step):
    filled = torch.full((x.shape[1],), step % 5, dtype=x.dtype, device=x.device)
    return x * (step // 3) + filled + torch.arange(x.shape[1], device=x.device) - x.shape[0]


def matrix(rows, columns):
    return [normal(rows, columns)]


_SMALL = [(5, 7), (3, 16), (37, 11), (4, 45)]
# The function, its makers for given sizes, and the sizes of each call.
SYMBOLIC = {
    "pointwise": (lambda x, b: F.gelu(x + b), lambda n, m: [normal(n, m), normal(m)], _SMALL),
    "transposed": (
        lambda x, y: x + y.T,
        lambda n, m: [normal(n, m), normal(m, n)],
        [*_SMALL, (70, 90)],
    ),
    "softmax": (lambda x: x.softmax(-1), matrix, [*_SMALL, (3, 600), (2, 9000)]),
    "totals": (
        lambda x: (x.square().sum(), x.amax(0), x.sum(1)),
        matrix,
        [*_SMALL, (2, 9000), (700, 9)],
    ),
    "layer_norm": (
        lambda x, w, b: layer_norm(x.view(-1, 24), w.view(24), b.view(24)),
        lambda n, m: [normal(n, m, 24), normal(24), normal(24)],
        [*_SMALL, (30, 41)],
    ),
    "joins": (joins, lambda n, m: [normal(n, m), normal(n, m + 1)], _SMALL),
    "slices": (lambda x: x[1:, : x.shape[1] // 2].reshape(-1).exp() * 2, matrix, _SMALL),
    "numbers": (shifted, lambda n, m: [normal(n, m), number(20 - 3 * m)], _SMALL),
    "rope": (rope, lambda n, m: [normal(n, m, 3, 8), normal(m, 8), normal(m, 8)], _SMALL),
    "cross_entropy": (
        F.cross_entropy,
        lambda n, m: [normal(n, m), whole(n, low=0, high=m)],
        _SMALL,
    ),
}


def language_model(family, device, dtype=F32):
    """A small, unmodified GPT-2 or Llama, and a maker of its keyword arguments."""
    import transformers

    torch.manual_seed(0)
    tokens = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, **tokens, **dropout)
    else:
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(**sizes, **heads, **tokens)
    config.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype)

    def arguments():
        mask = torch.arange(12) < torch.tensor([[12], [9], [7]])
        ids = torch.randint(4, 96, (3, 12)) * mask
        given = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        return {name: tensor.to(device) for name, tensor in given.items()}

    return model, arguments
