"""Where a pattern matches, and why it nearly does."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.extend.support import agreeing, counted, gated, reasons, swiglu
from tests.support import assert_matches_eager, kernels
from thunderlab import extend

pytestmark = pytest.mark.filterwarnings("error:thunderlab")


def rms(x, weight, eps=1e-6):
    h = x.to(torch.float32)
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def test_operands_may_be_swapped_repeated_and_broadcast():
    extend.executor(swiglu, swiglu, name="mine")
    fast = agreeing(lambda x, y: y * F.silu(x) + swiglu(x * 2, x) + swiglu(y, y), "mine", (3, 5), 5)
    assert len(kernels(fast, "mine")) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_casts_and_numbers_follow_the_program(dtype):
    seen = set()

    @extend.executor(rms)
    def norm(x, weight, eps):
        seen.add((eps, x.dtype))
        return rms(x, weight, eps)

    def program(x, w):
        return rms(rms(x, w, 1e-3).view(6, 8), w)

    fast = agreeing(
        program, "norm", (2, 3, 8), 8, dtype=dtype, tolerance=3 * torch.finfo(dtype).eps ** 0.7
    )
    assert len(kernels(fast, "norm")) == 2
    assert seen == {(1e-3, dtype), (1e-6, dtype)}


def test_an_operator_takes_its_options_from_the_program():
    seen = set()

    @extend.executor(F.scaled_dot_product_attention, contiguous=False)
    def attend(q, k, v, is_causal=False, scale=None):
        seen.add((is_causal, scale))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)

    def program(x):
        q = x.transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return F.scaled_dot_product_attention(y, q, q, scale=0.3)

    assert len(kernels(agreeing(program, "attend", (1, 6, 2, 8)), "attend")) == 2
    assert seen == {(True, None), (False, 0.3)}


def test_an_optional_tensor():
    extend.executor(F.linear, lambda x, w, bias=None: F.linear(x, w, bias), name="mine")
    fast = agreeing(lambda x, w, b: F.linear(F.linear(x, w), w, b), "mine", (3, 4), (4, 4), 4)
    assert [len(kernel.region.inputs) for kernel in kernels(fast, "mine")] == [2, 3]


@pytest.mark.parametrize(
    ("pattern", "shapes"),
    [
        (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(3, 8), 8, 8]),
        (lambda x, w, b: F.conv2d(x, w, b).relu(), [(1, 2, 5, 5), (3, 2, 3, 3), 3]),
        (lambda x: x.cumsum(-1).exp(), [(3, 4)]),
        (lambda x, y: (x @ y.t()).softmax(-1).t() + 1, [(3, 4), (5, 4)]),
        (lambda x, r, w: (rms(h := x + r, w), h), [(3, 8), (3, 8), 8]),
    ],
)
def test_kinds_of_pattern(pattern, shapes):
    kernel = counted(pattern)
    extend.executor(pattern, kernel, name="mine")
    assert len(kernels(agreeing(pattern, "mine", *shapes), "mine")) == 1
    assert kernel.calls >= 3


def test_a_custom_operator():
    @torch.library.custom_op("thunderlab_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    extend.executor(lambda x: triple(x) + 1, lambda x: x * 3 + 1, name="mine")
    calls = [(torch.randn(3, 5),) for _ in range(2)]
    fast = assert_matches_eager(lambda x: (triple(x) + 1).sin(), *calls, executors=["mine"])
    assert kernels(fast, "mine")


def test_an_example_for_a_pattern_that_needs_certain_shapes():
    def pattern(x):
        return x.view(3, 7).sum(0)

    with pytest.raises(ValueError, match=r"cannot be traced.*pass `example=`"):
        extend.executor(pattern, pattern, name="mine")
    extend.executor(pattern, pattern, name="mine", example=[torch.ones(21)])
    assert kernels(agreeing(pattern, "mine", 21), "mine")


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda a, b: F.gelu(a) * b, "it has gelu where the pattern has silu"),
        (lambda a, b: (s := F.silu(a)) * b + s.exp(), "its silu is also read by exp"),
        (lambda a, b: ((s := F.silu(a)) * b, s), "its silu is also returned"),
        (lambda a, b: F.silu(a).detach() * b, "it has detach where the pattern has silu"),
        (
            lambda a, b: swiglu(a[:, :3], b[:, :3]),
            "the condition is false for f32[2, 3], f32[2, 3]",
        ),
    ],
)
def test_near_misses_say_why(program, reason):
    extend.executor(swiglu, swiglu, name="mine", when=lambda a, b: a.size(-1) % 4 == 0)
    fast = agreeing(program, "mine", (2, 4), (2, 4))
    assert not kernels(fast, "mine")
    assert any(reason in each for each in reasons(fast, "declined"))


def test_another_constant_is_a_near_miss():
    extend.executor(lambda x: x.softmax(-1) * 2, lambda x: x.softmax(-1) * 2, name="mine")
    fast = agreeing(lambda x: x.softmax(-1) * 3 + x.softmax(0) * 2, "mine", (4, 4))
    assert sorted(reasons(fast, "declined")) == [
        "its mul takes 3.0 where the pattern's takes 2.0",
        "its softmax takes 0 where the pattern's takes 1",
    ]


def test_no_read_moves_past_a_write():
    def program(cache, new):
        gate = F.silu(cache)
        cache[1] = new
        return gate * cache

    extend.executor(swiglu, swiglu, name="mine")
    calls = [(torch.randn(64, 8), torch.randn(8)) for _ in range(2)]
    fast = assert_matches_eager(program, *calls, executors=["mine"])
    assert reasons(fast, "claimed") or "writes to a tensor" in reasons(fast, "declined")[0]


def test_it_matches_without_gradients_and_beside_the_default_executors():
    extend.executor(swiglu, swiglu, name="mine")
    calls = [(torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)) for _ in range(2)]
    with torch.no_grad():
        fast = assert_matches_eager(gated, *calls, executors=["mine", "default"])
    assert kernels(fast, "mine") and kernels(fast, "c")
    assert "silu" not in str(thunderlab.last_traces(fast)[-1]).replace("F.silu", "")


OUTSIDE = torch.ones(1)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda x: x * OUTSIDE, "not one of its arguments"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: x.mul_(2), "writes to an argument"),
        (lambda x: x * 2 if x.sum() > 0 else x + 1, "values in Python"),
        (lambda x: x, "computes nothing"),
        (lambda x: (x.sin(), x.cos()), "computed from all the others"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        extend.executor(pattern, pattern, name="mine")
