"""A user's kernel runs, forward and backward, and a wrong one never reaches the user."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.extend.support import (
    agreeing,
    assert_agrees,
    counted,
    gated,
    leaves,
    swiglu,
    swiglu_backward,
)
from tests.support import kernels
from thunderlab import extend

pytestmark = pytest.mark.filterwarnings("error:thunderlab")
SHAPES = (16, 16), (16, 16)
FORWARD = "y = a / (1 + expf(-a)) * b;"
BACKWARD = "float s = 1 / (1 + expf(-a)); da = g * b * s * (1 + a * (1 - s)); db = g * a * s;"


def test_both_directions_run_once_a_call_after_their_trial():
    forward, backward = counted(swiglu), counted(swiglu_backward)
    extend.executor(swiglu, forward, backward=backward, name="mine")
    fast = agreeing(gated, "mine", *SHAPES)
    forward.calls = backward.calls = 0
    assert_agrees(fast, gated, *SHAPES)
    assert (forward.calls, backward.calls) == (3, 3)


@pytest.mark.parametrize("backward", [None, swiglu_backward])
def test_second_derivatives_of_a_kernel_that_autograd_cannot_see(backward):
    kernel = extend.c_elementwise("a, b -> y", FORWARD)
    extend.executor(swiglu, kernel, backward=backward, name="mine")
    fast, (x, w) = agreeing(gated, "mine", *SHAPES), leaves(*SHAPES)
    assert kernels(fast, "mine")

    def curvature(function):
        (grad,) = torch.autograd.grad(function(x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)

    torch.testing.assert_close(curvature(fast), curvature(gated))


def test_the_forward_kernel_can_save_for_the_backward():
    def forward(a, b):
        s = torch.sigmoid(a)
        return a * s * b, s

    def backward(grad, a, b, s):
        return grad * b * s * (1 + a * (1 - s)), grad * a * s

    extend.executor(swiglu, forward, backward=backward, name="mine")
    fast = agreeing(gated, "mine", *SHAPES)
    assert [k.fault for k in kernels(fast, "mine", backward=True)] == [None]
    assert all(each["matches"] for each in thunderlab.explore(fast).report["numerics"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.05, 0.95])
@pytest.mark.parametrize("way", ["forward", "backward"])
def test_five_percent_is_caught(dtype, scale, way):
    def forward(a, b):
        return swiglu(a, b) * (scale if way == "forward" else 1)

    def backward(grad, a, b):
        da, db = swiglu_backward(grad, a, b)
        return da, db * (scale if way == "backward" else 1)

    extend.executor(swiglu, forward, backward=backward, name="mine")
    with pytest.warns(RuntimeWarning, match=r"dropped.* mine: .*relative error 0.0[45]") as caught:
        tolerance = 2e-2 if dtype.itemsize == 2 else 1e-5
        fast = agreeing(swiglu, "mine", *SHAPES, dtype=dtype, tolerance=tolerance)
    assert len(caught) == 1
    faults = [bool(kernels(fast, "mine", backward=back)[0].fault) for back in (False, True)]
    assert faults == [way == "forward", way == "backward"]


@pytest.mark.parametrize("scale", [1.0, 1.05])
def test_rounding_in_eager_excuses_an_exact_kernel_but_not_a_scaled_one(scale, recwarn):
    def noisy(x):
        return (x + 40) - 40

    extend.executor(noisy, lambda x: x * scale, name="mine")
    fast = thunderlab.jit(noisy, executors=["mine"], fallback=False)
    fast(torch.randn(4096, dtype=torch.bfloat16))
    assert bool(kernels(fast, "mine")[0].fault) == (scale != 1)


BUFFER = torch.empty(16, 16)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda a, b: F.silu(a, inplace=True) * b, "writes to an argument"),
        (lambda a, b: torch.mul(F.silu(a), b, out=BUFFER), "same memory"),
        (lambda a, b: swiglu(a, b).double(), r"returned f64\[16, 16\] for f32\[16, 16\]"),
        (lambda a, b: None, "returned NoneType"),
        (lambda a, b: 1 / 0, "raised ZeroDivisionError"),
        (lambda a, b: swiglu(a, b) * torch.nan, "NaN"),
    ],
)
def test_other_faults_are_reported_and_harmless(kernel, message):
    extend.executor(swiglu, kernel, name="mine")
    with pytest.warns(RuntimeWarning, match=message):
        agreeing(swiglu, "mine", *SHAPES)


def test_zeros_and_ones_in_the_first_call_hide_nothing():
    extend.executor(swiglu, lambda a, b: F.silu(a), name="forgets_b")
    with pytest.warns(RuntimeWarning, match="on other data"):
        thunderlab.jit(swiglu, executors=["forgets_b"])(torch.randn(8), torch.ones(8))
    extend.executor(swiglu, lambda a, b: swiglu(a, b) * 1.05, name="scaled")
    with pytest.warns(RuntimeWarning, match="on other data"):
        thunderlab.jit(swiglu, executors=["scaled"])(torch.zeros(8), torch.zeros(8))
    forgets_grad = lambda grad, a, b: swiglu_backward(1, a, b)  # noqa: E731
    extend.executor(swiglu, swiglu, backward=forgets_grad, name="mine")
    with pytest.warns(RuntimeWarning, match="backward of mine"):
        thunderlab.jit(swiglu, executors=["mine"])(*leaves(8, 8)).sum().backward()


def test_zeros_hide_no_mistake_in_signs_and_fault_no_kernel_outside_its_domain(recwarn):
    extend.executor(lambda a: a.sqrt() + 1, lambda a: a.abs().sqrt() + 1, name="root")
    fast = thunderlab.jit(lambda a: a.sqrt() + 1, executors=["root"], fallback=False)
    assert fast(torch.zeros(8, 8)).eq(1).all()
    assert kernels(fast, "root") and not recwarn
    extend.executor(lambda a: a.abs() + 1, lambda a: a + 1, name="signless")
    with pytest.warns(RuntimeWarning, match="on other data"):
        thunderlab.jit(lambda a: a.abs() + 1, executors=["signless"])(torch.zeros(8, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("scale", [1.0, 1.05])
def test_a_mask_hides_nothing(scale, fill, dtype, recwarn):
    def masked(scores, mask):
        return scores / 3 + mask

    extend.executor(masked, lambda x, mask: torch.add(mask, x, alpha=scale / 3), name="mine")
    fast = thunderlab.jit(masked, executors=["mine"], fallback=False)
    given = torch.randn(16, 16, dtype=dtype), torch.full((16, 16), fill, dtype=dtype).triu(1)
    torch.testing.assert_close(fast(*given), masked(*given))
    assert bool(kernels(fast, "mine")[0].fault) == (scale != 1)


def test_each_new_shape_is_tried():
    def without_the_tail(a, b):
        result = swiglu(a, b)
        result[len(a) // 4 * 4 :] = 0
        return result

    extend.executor(swiglu, without_the_tail, name="mine")
    fast = agreeing(swiglu, "mine", 8, 8)
    assert_agrees(fast, swiglu, 12, 12)
    with pytest.warns(RuntimeWarning, match="differs"):
        assert_agrees(fast, swiglu, 10, 10)


def test_a_tolerance_admits_an_approximation():
    rough = lambda x: x * torch.sigmoid(1.702 * x)  # noqa: E731
    extend.executor(F.gelu, rough, name="mine", tolerance=0.05)
    fast, x = thunderlab.jit(lambda x: F.gelu(x), executors=["mine"]), torch.randn(64)
    assert torch.equal(fast(x), rough(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_elementwise_c(dtype):
    forward = extend.c_elementwise("a, b -> y", FORWARD)
    backward = extend.c_elementwise("g, a, b -> da, db", BACKWARD)
    extend.executor(swiglu, forward, backward=backward, name="mine")
    tolerance = 1e-4 if dtype is torch.float32 else 3e-2
    fast = agreeing(swiglu, "mine", (3, 7001), 7001, dtype=dtype, tolerance=tolerance)
    (kernel,) = kernels(fast, "mine", backward=True)
    assert "db = g * a * s" in kernel.sources["c"]


def test_a_c_library_checks_its_arguments():
    c = extend.c_library("""
        static float square(float x) { return x * x; }
        void norms(long rows, long width, const float *x, float *y) {
            for (long i = 0; i < rows; i++) {
                float sum = 0;
                for (long j = 0; j < width; j++) sum += square(x[i * width + j]);
                y[i] = sqrtf(sum);
            }
        }
    """)

    @extend.executor(lambda x: (x * x).sum(-1).sqrt())
    def norms(x):
        y = x.new_empty(x.shape[:-1])
        c.norms(y.numel(), x.shape[-1], x, y)
        return y

    assert kernels(agreeing(lambda x: (x * x).sum(-1).sqrt(), "norms", (5, 9)), "norms")
    with pytest.raises(TypeError, match=r"`x` of the C function norms takes .* torch.float32"):
        norms(torch.ones(2, 2).double())
    with pytest.raises(ValueError, match=r"does not build.*error"):
        extend.c_elementwise("a -> y", "y = b;")


@pytest.mark.slow
def test_a_triton_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton")
    tl = pytest.importorskip("triton.language")
    monkeypatch.setitem(globals(), "tl", tl)

    @triton.jit
    def kernel(a, b, y):
        at = tl.arange(0, 256)
        x = tl.load(a + at)
        tl.store(y + at, x / (1 + tl.exp(-x)) * tl.load(b + at))

    @extend.executor(swiglu, when=lambda a, b: a.numel() == b.numel() == 256)
    def mine(a, b):
        y = torch.empty_like(a)
        kernel[(1,)](a, b, y)
        return y

    assert kernels(agreeing(gated, "mine", *SHAPES), "mine")


def test_elementwise_c_promotes_its_arguments_under_autocast():
    extend.executor(swiglu, extend.c_elementwise("a, b -> y", FORWARD), name="mine")
    with torch.autocast("cpu"):
        fast = agreeing(gated, "mine", *SHAPES, tolerance=3e-2)
    assert [kernel.fault for kernel in kernels(fast, "mine")] == [None]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_wrong_element_among_many_is_caught_in_bf16(is_wrong, recwarn):
    def kernel(a, b):
        result = swiglu(a.float(), b.float()).bfloat16()
        result[300, 300] *= 1 - is_wrong
        return result

    a, b = torch.randn(2, 512, 512).bfloat16()
    a[300, 300], b[300, 300] = 0.5, 0.25
    extend.executor(swiglu, kernel, name="mine")
    fast = thunderlab.jit(swiglu, executors=["mine"], fallback=False)
    assert fast(a, b)[300, 300] > 0
    assert bool(kernels(fast, "mine")[0].fault) == is_wrong
