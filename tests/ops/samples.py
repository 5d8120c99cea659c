"""The table of samples. Each is a function of tensors, and says how to make its arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

aten = torch.ops.aten

FLOATS = (torch.float32, torch.bfloat16, torch.float64)
WIDE = (torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.uint8)
NUMBERS = FLOATS + INTEGERS
EVERY = (*NUMBERS, torch.bool)
EXTREMES = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0, 6.0, 100.0, -100.0, math.inf, -math.inf, math.nan)


@dataclass
class Sample:
    """An argument is a shape, or a function from the dtype under test to a tensor.

    With `extremes`, the sample also runs on zeros, kinks, ties, infinities and NaN.
    """

    name: str
    function: Callable
    arguments: tuple
    dtypes: tuple
    extremes: bool

    def arguments_in(self, dtype):
        return [each(dtype) if callable(each) else random(each, dtype) for each in self.arguments]


SAMPLES = []


def sample(name, function, *arguments, dtypes=FLOATS, extremes=False):
    SAMPLES.append(Sample(name, function, arguments, dtypes, extremes))


def names(text):
    return text.split()


def random(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(0 if dtype in (torch.uint8, torch.bool) else -4, 5, shape).to(dtype)


def drawn_from(numbers, tensors):
    return [t.copy_(torch.tensor(numbers)[torch.randint(len(numbers), t.shape)]) for t in tensors]


def positive(*shape):
    return lambda dtype: (torch.rand(shape) * 3 + 1).to(dtype)


def always(dtype, *shape):
    return lambda _: random(shape, dtype)


def mask(*shape):
    return lambda _: torch.rand(shape) < 0.6


def labels(high, *shape, low=0):
    return lambda _: torch.randint(low, high, shape)


def permuted(shape, order):
    return lambda dtype: random(shape, dtype).permute(order)


MATRIX, CUBE, IMAGES = (3, 5), (2, 3, 4), (2, 4, 5, 6)
NOTHING = torch.tensor([])
TRANSPOSED = permuted((5, 3), (1, 0))
CHANNELS_LAST = permuted((2, 5, 6, 4), (0, 3, 1, 2))

for name in names("neg abs sign floor ceil trunc round relu square"):
    sample(name, getattr(torch, name), TRANSPOSED, dtypes=NUMBERS, extremes=True)
for name in names("exp exp2 expm1 sin cos tan sinh cosh tanh erf sigmoid"):
    sample(name, getattr(torch, name), MATRIX, dtypes=EVERY, extremes=True)
for name in names("log log1p sqrt rsqrt reciprocal"):
    sample(name, getattr(torch, name), positive(3, 5), dtypes=NUMBERS, extremes=True)
for name in ("log2", "log10"):
    sample(name, getattr(torch, name), positive(3, 5), dtypes=FLOATS[:2], extremes=True)
for name in names("isnan isinf isposinf isneginf isfinite frac nan_to_num logical_not"):
    sample(name, getattr(torch, name), MATRIX, extremes=True)
for name in names("gelu silu mish elu selu celu softplus logsigmoid leaky_relu relu6"):
    sample(name, getattr(F, name), TRANSPOSED, extremes=True)
sample("hardswish", F.hardswish, MATRIX, extremes=True)
# Eager's gradient is a float32 sixth, even in float64.
sample("hardsigmoid", F.hardsigmoid, MATRIX, dtypes=FLOATS[:2], extremes=True)
sample("gelu tanh", lambda x: F.gelu(x, approximate="tanh"), MATRIX, extremes=True)
sample("softplus sharp", lambda x: F.softplus(x, 3, 2), MATRIX, extremes=True)
sample("threshold", lambda x: F.threshold(x, 0.5, 7), MATRIX, extremes=True)
sample("prelu", F.prelu, CUBE, (3,))
sample("glu", lambda x: F.glu(x, -1), CUBE)

for name in names("add mul maximum minimum eq ne lt le gt ge logical_and logical_xor"):
    sample(name, getattr(torch, name), TRANSPOSED, (2, 1, 5), dtypes=EVERY, extremes=True)
sample("sub", lambda a, b: torch.sub(a, b, alpha=2), MATRIX, (5,), dtypes=NUMBERS, extremes=True)
sample("div", torch.div, MATRIX, positive(3, 1), dtypes=NUMBERS, extremes=True)
sample("pow", torch.pow, positive(3, 5), (5,), extremes=True)
sample("xlogy", torch.xlogy, MATRIX, positive(5), extremes=True)
sample("logaddexp", torch.logaddexp, MATRIX, (5,), extremes=True)
sample("pow of a number", lambda x: (2**x, 0.5**x), MATRIX, extremes=True)
for exponent in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7):
    sample(f"pow {exponent}", lambda x, n=exponent: x**n, positive(3, 5), extremes=True)
sample("bitwise", lambda a, b: (a & b, a | b, a ^ b, ~a), MATRIX, (5,), dtypes=EVERY[3:])
sample("numbers", lambda x: (x + 1, 2 - x, x * 0.5, 3 / (x + 9), x > 0.5), MATRIX, dtypes=NUMBERS)
sample("a number is rounded to compare", lambda x: torch.full_like(x, 0.1) == 0.1, MATRIX)
for other in (torch.float32, torch.float64, torch.int32, torch.bool):
    for shape in ((), (5,)):
        sample(
            f"promotion with {other} {shape}",
            lambda a, b: (a + b, b * a, a * b, a >= b, torch.where(a > 0, a, b)),
            MATRIX,
            always(other, *shape),
            dtypes=EVERY,
        )
sample(
    "a loss scale beyond float16",
    lambda x, scale: x * scale,
    lambda dtype: torch.full((4,), 2.0**-10, dtype=dtype),
    lambda _: torch.tensor(2.0**17),
    dtypes=(torch.float16,),
)
sample("clamp", lambda x: (x.clamp(0, 1), x.clamp(min=1), x.clamp_max(0.5)), MATRIX, extremes=True)
sample("clamp between tensors", torch.clamp, MATRIX, (5,), (3, 1), dtypes=NUMBERS, extremes=True)
sample("where", lambda c, x: (torch.where(c, x, 2), torch.where(c, 0.5, x)), mask(5), MATRIX)
sample("masked_fill", lambda x, m: x.masked_fill(m, 1), TRANSPOSED, mask(5), dtypes=EVERY)
sample("masked_fill with a tensor", torch.masked_fill, MATRIX, mask(3, 1), ())
sample("assign by mask", lambda x, m, v: x.index_put((m,), v), CUBE, mask(2, 3), ())
sample("lerp", lambda a, b, w: (a.lerp(b, w), a.lerp(b, 0.1), a.lerp(b, 1)), MATRIX, (5,), (3, 1))
sample("addcmul", lambda x, a, b: x.addcmul(a, b, value=0.3), MATRIX, (5,), (3, 1))
sample("addcdiv", lambda x, a, b: x.addcdiv(a, b, value=-2), MATRIX, (5,), positive(3, 1))

sample("to", lambda x: (x.double(), x.bool(), x.half().float()), TRANSPOSED, dtypes=EVERY)
sample("contiguous", lambda x: (x.contiguous(), x.clone()), TRANSPOSED)
sample("to channels last", lambda x: x.clone(memory_format=torch.channels_last), IMAGES)
sample("copy", lambda x, y: aten.copy(x.detach(), y.detach()), TRANSPOSED, always(torch.float32, 5))
sample("fill", lambda x: (torch.fill(x.detach(), 2), aten.zero(x.detach())), MATRIX, dtypes=EVERY)
sample("like", lambda x: (torch.ones_like(x), torch.full_like(x, 3)), TRANSPOSED, dtypes=EVERY)
sample("new", lambda x: (x.new_zeros(2), x.new_full((2, 1), 2.5), torch.ones(3)), MATRIX)
sample("arange", lambda x: (torch.arange(5), torch.arange(9, 1, -3), torch.arange(0, 1, 0.3)), ())

sample("reshape", lambda x: (x.view(-1, 4), x.flatten(1), x.mT.reshape(2, 2, 2, 3)), CUBE)
sample("reshape that copies", lambda x: x.reshape(-1), TRANSPOSED, dtypes=EVERY)
sample("squeeze", lambda x: (x.squeeze(), x.squeeze(0), x.squeeze(-1), x.unsqueeze(-2)), (1, 3, 2))
sample("permute", lambda x: (x.permute(2, 0, -2), x.transpose(0, -1), x[0].t()), CUBE)
sample("expand", lambda x, y: (x.expand(2, -1, 4), x.expand_as(y)), (3, 1), CUBE)
sample("slice", lambda x: (x[:, 1:], x[..., ::2], x[..., 1::3], x[:, -1], x[..., 2:99:7]), IMAGES)
sample("narrow", lambda x: x.narrow(-1, -3, 2), CUBE)
sample("split", lambda x: (x.split(2, -1), x.split([1, 2]), x.chunk(2, 1), x.unbind()), MATRIX)
sample("cat", lambda a, b: torch.cat([a, b, a], -1), MATRIX, always(torch.float32, 3, 2))
sample("cat channels last", lambda a, b: torch.cat([a, b], 1), CHANNELS_LAST, CHANNELS_LAST)
sample("cat onto nothing", lambda x: torch.cat([NOTHING, x], -2), CUBE)
sample("stack", lambda a, b: torch.stack([a, b], -1), MATRIX, MATRIX, dtypes=EVERY)
sample("pad", lambda x: (F.pad(x, (1, 2, 0, 1), value=1), F.pad(x, (-1, 2))), CUBE, dtypes=EVERY)
sample("flip and roll", lambda x: (x.flip(0, -1), x.roll(5), x.roll((1, -1), (1, 2))), CUBE)
sample("triangles", lambda x: (x.tril(), x.triu(1), x.tril(-1)), CUBE, dtypes=EVERY)
sample("repeat", lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0)), MATRIX, dtypes=EVERY)
sample("upsample", lambda x: F.interpolate(x, scale_factor=(2.0, 3.0)), IMAGES)
sample("upsample to a size", lambda x: F.interpolate(x, size=8), CUBE)
sample("slice_scatter", lambda x, y: x.slice_scatter(y, 1, 1, 3), MATRIX, (3, 2), dtypes=EVERY)
sample("strided slice_scatter", lambda x, y: x.slice_scatter(y, -1, 1, None, 3), MATRIX, (3, 2))
sample("select_scatter", lambda x, y: x.select_scatter(y, 0, -1), MATRIX, (5,))

sample("embedding", lambda w, i: F.embedding(i, w, padding_idx=1), MATRIX, labels(3, 2, 6))
sample("index_select", lambda x, i: x.index_select(1, i), CUBE, labels(3, 7), dtypes=EVERY)
sample("gather", lambda x, i: x.gather(1, i), CUBE, labels(3, 2, 6, 3), dtypes=EVERY)
sample("one_hot", lambda i: F.one_hot(i, 4), labels(4, 2, 3), dtypes=INTEGERS[:1])
sample("gather one", lambda x, i: x.gather(-1, i), MATRIX, labels(5, 3, 1))
sample("index", lambda x, i: (x[i], x[:, i], x[..., i]), CUBE, labels(2, 3, 2, low=-2))
sample(
    "index twice",
    lambda x, i, j: (x[i, j], x[:, i, j], x[i, :, j], x[:, i, :, j]),
    IMAGES,
    labels(2, 3, 1, low=-2),
    labels(4, 5, low=-4),
)

for reduction in (torch.sum, torch.amax, torch.amin, torch.any, torch.all):
    sample(
        reduction.__name__,
        lambda x, f=reduction: (f(x), f(x, -1), f(x, (0, 2), keepdim=True)),
        CUBE,
        dtypes=EVERY,
        extremes=True,
    )
for reduction in (
    torch.mean,
    torch.var,
    torch.std,
    torch.var_mean,
    torch.std_mean,
    torch.logsumexp,
):
    sample(reduction.__name__, lambda x, f=reduction: (f(x, -1), f(x, (0, 1), keepdim=True)), CUBE)
sample("logsumexp of rows", lambda x: x.logsumexp(-1), MATRIX, extremes=True)
# Any further out, the rounding of eager's own mean shows in its gradient.
sample("variance far from zero", lambda x: (x + 200).var(-1), (3, 64), dtypes=FLOATS[:1])
sample("std of a constant", lambda x: x.std(1), lambda dtype: torch.full((2, 7), 0.1, dtype=dtype))
for reduction in (torch.max, torch.min):
    sample(
        reduction.__name__,
        lambda x, f=reduction: (f(x), tuple(f(x, 1)), tuple(f(x, -1, keepdim=True))),
        CUBE,
        dtypes=NUMBERS,
        extremes=True,
    )
sample("norm", lambda x: (x.norm(), x.norm(1, -1), F.normalize(x, dim=0)), MATRIX)
sample("norm of zeros", lambda x: x.norm(dim=-1), lambda dtype: torch.zeros(2, 3, dtype=dtype))
sample("softmax", lambda x: x.softmax(-1), MATRIX, extremes=True)
sample("softmax in float32", lambda x: x.softmax(0, dtype=torch.float32), TRANSPOSED)
sample("log_softmax", lambda x: x.log_softmax(1), CUBE, extremes=True)

sample("layer_norm", lambda x, w, b: F.layer_norm(x, (3, 4), w, b), CUBE, (3, 4), (3, 4))
sample("plain layer_norm", lambda x: F.layer_norm(x, (5,)), TRANSPOSED)
sample(
    "layer_norm with float32 weights",
    lambda x, w, b: F.layer_norm(x, (5,), w, b),
    MATRIX,
    *[always(torch.float32, 5)] * 2,
    dtypes=(torch.bfloat16,),
)
sample("rms_norm", lambda x, w: (F.rms_norm(x, (4,), w), F.rms_norm(x * 1e-3, (4,))), CUBE, (4,))
sample("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, (4,), (4,))
sample("group_norm channels last", lambda x: F.group_norm(x, 2), CHANNELS_LAST)
sample("instance_norm", lambda x, w: F.instance_norm(x, weight=w), IMAGES, (4,))
sample("batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGES, (4,), (4,))
sample(
    "frozen batch_norm",
    lambda x, m, v, w, b: F.batch_norm(x, m.detach(), v.detach(), w, b),
    CHANNELS_LAST,
    (4,),
    positive(4),
    (4,),
    (4,),
)

for reduction in ("none", "mean", "sum"):
    for loss in (F.cross_entropy, F.nll_loss):
        sample(
            f"{loss.__name__} {reduction}",
            lambda x, t, w, f=loss, r=reduction: (
                f(x, t, reduction=r, ignore_index=-1),
                f(x, t, w.detach(), reduction=r, ignore_index=-1),
            ),
            (9, 4),
            labels(4, 9, low=-1),
            positive(4),
        )
    for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss):
        sample(
            f"{loss.__name__} {reduction}",
            lambda x, y, f=loss, r=reduction: f(x, y, reduction=r),
            MATRIX,
            MATRIX,
            dtypes=FLOATS if loss in (F.mse_loss, F.l1_loss) else WIDE,
        )
sample("cross_entropy of images", F.cross_entropy, IMAGES, labels(4, 2, 5, 6))
sample("cross_entropy of one row", F.cross_entropy, (5,), labels(5))
sample("cross_entropy, all ignored", F.cross_entropy, MATRIX, labels(-99, 3, low=-100))
sample(
    "binary_cross_entropy_with_logits",
    lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach()),
    MATRIX,
    MATRIX,
    positive(5),
)

sample("linear", F.linear, CUBE, (5, 4), (5,))
sample("linear of a vector", F.linear, (5,), TRANSPOSED)
sample("addmm", torch.addmm, (4,), MATRIX, (5, 4))
sample(
    "baddbmm",
    lambda c, a, b: c.baddbmm(a, b, beta=0.5, alpha=2),
    (3, 1),
    CUBE,
    (2, 4, 5),
    dtypes=WIDE,
)
sample("matmul", torch.matmul, (2, 1, 3, 4), (5, 4, 2))
sample("matmul by a matrix", torch.matmul, CUBE, (4, 2))
sample("matmul by vectors", lambda a, x, b: (a @ x, x @ b), (3,), CUBE, (4,))
sample("dot", lambda a, b, m: (a @ b, m.mv(a)), (5,), (5,), MATRIX)
sample("einsum", lambda a, b: torch.einsum("bij,kj->bki", a, b), CUBE, (5, 4))
sample("conv1d", lambda x, w: F.conv1d(x, w, dilation=2), (2, 3, 9), (4, 3, 2))
sample("conv2d", lambda x, w, b: F.conv2d(x, w, b, 2, (1, 0), 1, 2), IMAGES, (6, 2, 3, 2), (6,))
sample("conv2d channels last", F.conv2d, CHANNELS_LAST, (3, 4, 2, 2))
sample(
    "conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), IMAGES, (4, 3, 3, 2)
)
sample(
    "max_pool2d",
    lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[0], (2, 3))),
    IMAGES,
    extremes=True,
)
sample(
    "adaptive_avg_pool2d",
    lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x[0], 1)),
    CHANNELS_LAST,
)
sample("avg_pool2d", lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, (1, 2), 1)), CHANNELS_LAST)

attend = F.scaled_dot_product_attention
QUERY, KEY, SHARED_KEY = permuted((2, 3, 4, 8), (0, 2, 1, 3)), (2, 4, 5, 8), (2, 2, 5, 8)
sample("causal attention", lambda q, k, v: attend(q, k, v, is_causal=True), QUERY, KEY, KEY)
sample("masked attention", attend, QUERY, KEY, KEY, mask(2, 1, 3, 5))
sample(
    "attention with a hidden row", attend, QUERY, KEY, KEY, lambda _: torch.ones(3, 5).tril(-1) > 0
)
sample("attention without heads", lambda *qkv: attend(*qkv, scale=0.2), CUBE, (2, 5, 4), (2, 5, 6))
sample("grouped attention", lambda *qkv: attend(*qkv, enable_gqa=True), QUERY, *[SHARED_KEY] * 2)
sample(
    "grouped attention with a learnt bias",
    lambda *arguments: attend(*arguments, enable_gqa=True),
    QUERY,
    SHARED_KEY,
    SHARED_KEY,
    (4, 3, 5),
)
sample("attention to strided keys", attend, QUERY, permuted((2, 4, 8, 5), (0, 1, 3, 2)), KEY)
