"""Values and gradients at ties, bounds, zeros and infinities, against the installed eager.

Random samples never meet these, and torch's releases disagree about some of them. Each function
gets every combination of `EDGES`: element by element, or in rows of three.
"""

import inspect
import math
import re

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.ops.harness import backward_of, in_primitives, record

INF = math.inf
EDGES = (0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 3.0, -3.0, 6.0, 20.0, 100.0, -100.0, INF, -INF, math.nan)
IN_ROWS = (0.0, -0.0, 1.0, -2.0, INF, -INF, math.nan)


def of_one(function):
    return lambda x: function(x)


def of_two(function):
    return lambda x, y: function(x, y)


def along_rows(function):
    return lambda x: function(x, -1)


def named(module, form, names):
    return {name: form(getattr(module, name)) for name in names.split()}


def unreduced(loss, **options):
    return lambda x, y: loss(x, y, reduction="none", **options)


ELEMENTWISE = {
    **named(
        torch, of_one, "neg abs sign floor ceil trunc round frac relu square reciprocal nan_to_num"
    ),
    **named(torch, of_one, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sigmoid"),
    **named(torch, of_one, "sin cos tan sinh cosh tanh"),
    **named(
        F, of_one, "silu mish elu selu celu softplus softsign logsigmoid leaky_relu tanhshrink"
    ),
    **named(F, of_one, "relu6 hardtanh hardswish hardsigmoid"),
    # Eager's own kernels disagree about infinity.
    "gelu": lambda x: F.gelu(torch.where(x == INF, 0, x)),
    **named(
        torch, of_two, "add sub mul div pow maximum minimum xlogy logaddexp clamp_min clamp_max"
    ),
    **{f"pow {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.5, 1.7)},
    **{f"{n} to a power": lambda x, n=n: n**x for n in (0, 1, 2, 0.5, -2)},
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus at its threshold": lambda x: F.softplus(x, 2, 6),
    "elu with alpha": lambda x: F.elu(x, 2.0),
    "leaky_relu without slope": lambda x: F.leaky_relu(x, 0.0),
    "threshold": lambda x: F.threshold(x, 0.5, 7),
    "prelu": lambda x, y: F.prelu(x[None], y)[0],
    "glu": lambda x, y: F.glu(torch.stack([x, y], -1))[:, 0],
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp from zero": lambda x: x.clamp(min=0),
    "clamp up to one": lambda x: x.clamp(max=1),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp with crossed bounds": lambda x: x.clamp(2, -1),
    "clamp to infinities": lambda x: x.clamp(-INF, INF),
    "clamp_min at a number": lambda x: x.clamp_min(0),
    "clamp_max at a number": lambda x: x.clamp_max(1),
    "clamp from a tensor": lambda x, y: x.clamp(min=y),
    "clamp up to a tensor": lambda x, y: x.clamp(max=y),
    "clamp between tensors": lambda x, y, z: x.clamp(y, z),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -INF),
    "add with alpha": lambda x, y: torch.add(x, y, alpha=0),
    "lerp": lambda x, y, z: x.lerp(y, z),
    **{f"lerp by {n}": lambda x, y, n=n: x.lerp(y, n) for n in (0, 0.25, 0.5, 1)},
    "addcmul": lambda x, y, z: x.addcmul(y, z, value=2),
    "addcdiv": lambda x, y, z: x.addcdiv(y, z, value=2),
    "mse_loss": unreduced(F.mse_loss),
    "l1_loss": unreduced(F.l1_loss),
    "huber_loss": unreduced(F.huber_loss, delta=2.0),
    "smooth_l1_loss": unreduced(F.smooth_l1_loss, beta=2.0),
    "binary_cross_entropy_with_logits": unreduced(F.binary_cross_entropy_with_logits),
    "with pos_weight": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), pos_weight=torch.full_like(x.detach(), 2), reduction="none"
    ),
    "kl_div": unreduced(F.kl_div),
    "poisson_nll_loss": unreduced(F.poisson_nll_loss),
}


def first_class(x):
    return torch.zeros(len(x), dtype=torch.int64)


ALONG_ROWS = {
    **named(torch, along_rows, "sum mean amax amin var std logsumexp softmax"),
    "log_softmax": lambda x: x.log_softmax(-1),
    "max": lambda x: x.max(-1).values,
    "min": lambda x: x.min(-1).values,
    "var_mean": lambda x: torch.add(*torch.var_mean(x, -1)),
    "norm": lambda x: x.norm(dim=-1),
    "norm 1": lambda x: x.norm(1, dim=-1),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "layer_norm": lambda x: F.layer_norm(x, (3,), bias=torch.zeros(3)),
    "rms_norm": lambda x: F.rms_norm(x, (3,)),
    "group_norm": lambda x: F.group_norm(x[:, None], 1)[:, 0],
    "max_pool2d": lambda x: F.max_pool2d(x[:, None, None], (1, 2), 1)[:, 0, 0],
    "cross_entropy": lambda x: F.cross_entropy(x, first_class(x), reduction="none"),
    "ignored cross_entropy": lambda x: F.cross_entropy(
        x, first_class(x), ignore_index=0, reduction="none"
    ),
    "nll_loss": lambda x: F.nll_loss(x, first_class(x), reduction="none"),
}
ALONG_ROWS_BY_CAPTURE = {
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(-1)),
    "prod": lambda x: x.prod(-1),
    "norm 3": lambda x: x.norm(3, dim=-1),
    "norm inf": lambda x: x.norm(INF, dim=-1),
    "max of all": lambda x: torch.stack([row.max() for row in x[::40]]),
}
# Only capture takes these: torch writes in place inside them, or runs a part itself.
BY_CAPTURE = ALONG_ROWS_BY_CAPTURE | {
    "margin_ranking_loss": lambda x, y: F.margin_ranking_loss(
        x, y, torch.ones_like(x.detach()), margin=1.0, reduction="none"
    ),
    "hinge_embedding_loss": unreduced(F.hinge_embedding_loss),
    "clamp in place": lambda x: (x * 1).clamp_(-1, 2),
    "clamp_min in place": lambda x, y: (x * 1).clamp_min_(y),
    "hardtanh in place": lambda x: F.hardtanh(x * 1, inplace=True),
    "relu6 in place": lambda x: F.relu6(x * 1, inplace=True),
    "relu in place": lambda x: (x * 1).relu_(),
    "leaky_relu in place": lambda x: F.leaky_relu(x * 1, inplace=True),
    "threshold in place": lambda x: F.threshold(x * 1, 0.5, 7, inplace=True),
    "elu in place": lambda x: F.elu(x * 1, inplace=True),
    **named(torch, of_two, "fmax fmin fmod remainder"),
}
BY_THE_TABLE = ELEMENTWISE | ALONG_ROWS
FUNCTIONS = BY_THE_TABLE | BY_CAPTURE
QUICK = ("clamp", "clamp between tensors")


def arguments_of(name):
    if name in ALONG_ROWS | ALONG_ROWS_BY_CAPTURE:
        return [torch.cartesian_prod(*[torch.tensor(IN_ROWS)] * 3)]
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    edges = [torch.tensor(EDGES) for each in parameters if each.default is each.empty]
    return [each.flatten().clone() for each in torch.meshgrid(edges, indexing="ij")]


def value_and_gradients(function, tensors):
    leaves = [each.clone().requires_grad_() for each in tensors]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result, leaves, seed_for(result), materialize_grads=True)]


def seed_for(result):
    return torch.linspace(0.5, 1.5, result[0].numel()).expand(result.shape).contiguous()


def mismatches(name, tensors, actual, expected):
    found = []
    for position, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        wrong = ~torch.isclose(ours, eager, rtol=1e-4, atol=1e-5, equal_nan=True)
        # Which of two zeros is the greater depends on where in the tensor eager meets them.
        # The sign of GELU's zero depends on the kernel that eager picks for the CPU.
        if position == 0 and not re.search("max|min|tensor|^gelu$", name):
            wrong |= (eager == 0) & (ours == 0) & (ours.signbit() != eager.signbit())
        rows = wrong.reshape(len(wrong), -1).any(1).nonzero().flatten().tolist()
        for row in rows[:: max(len(rows) // 4, 1)]:
            at = [each[row].tolist() for each in tensors]
            what = f"gradient {position - 1}" if position else "value"
            found.append(f"{what} at {at}: {ours[row].tolist()}, not {eager[row].tolist()}")
    return "\n".join(found)


@pytest.mark.parametrize("name", BY_THE_TABLE)
def test_the_primitives_agree_with_eager(name):
    function, tensors = FUNCTIONS[name], arguments_of(name)
    expected = value_and_gradients(function, tensors)
    trace, _ = record(function, tensors)
    backward = backward_of(trace, [True] * len(tensors))
    actual = in_primitives(trace).to_callable()(*tensors)
    actual += in_primitives(backward).to_callable()(*tensors, seed_for(expected[0]))
    if found := mismatches(name, tensors, actual, expected):
        pytest.fail(found, pytrace=False)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FUNCTIONS]
)
def test_the_compiled_function_agrees_with_eager(name):
    function, tensors = FUNCTIONS[name], arguments_of(name)
    fast = thunderlab.jit(function, fallback=False)
    for each in (tensors, [tensor.flip(0) for tensor in tensors]):
        actual, expected = (value_and_gradients(f, each) for f in (fast, function))
        if found := mismatches(name, each, actual, expected):
            pytest.fail(found, pytrace=False)
    assert thunderlab.cache_misses(fast) == 1
