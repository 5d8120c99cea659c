"""Torch's global settings, around the call and inside it."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cudnn, mkldnn
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunderlab
from tests.support import assert_matches_eager, assert_same
from thunderlab.capture.guards.backend_flags import flag_state, set_flag_state
from thunderlab.runtime.compiled import FallbackError


def jit(function, fallback=False):
    return thunderlab.jit(function, fallback=fallback, executors=["torch"])


@pytest.fixture(autouse=True)
def flags_are_put_back():
    before = flag_state()
    yield
    set_flag_state(before)


@contextlib.contextmanager
def deterministic():
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def without_mkldnn():
    return mkldnn.flags(enabled=False, allow_tf32=None)


def autocast_product(x):
    with torch.autocast("cpu"):
        return x @ x


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def caches(x):
    return x + torch.is_autocast_cache_enabled()


AROUND = {
    "autocast dtype": (autocast_product, lambda: torch.autocast("cpu", torch.half, enabled=False)),
    "autocast cache": (caches, lambda: torch.autocast("cpu", enabled=False, cache_enabled=False)),
    "attention": (attend, lambda: sdpa_kernel(SDPBackend.MATH)),
    "mkldnn": (lambda x: F.conv2d(x, x), without_mkldnn),
    "precision": (lambda x: x @ x, lambda: torch.backends.flags(fp32_precision="ieee")),
    "a flag that is read": (lambda x: x + cudnn.enabled, cudnn.flags),
    "determinism": (torch.sin, deterministic),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_setting_around_the_call_has_its_own_compilation(name):
    function, setting = AROUND[name]
    fast = jit(function)
    for context in (setting, contextlib.nullcontext) * 2:
        x = torch.randn(1, 1, 4, 4)
        with context():
            assert_same(fast(x), function(x))
    assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (2, 2)


def test_a_flag_that_no_operator_reads_is_not_guarded():
    fast = jit(torch.sin)
    fast(torch.ones(2))
    with sdpa_kernel(SDPBackend.MATH), without_mkldnn():
        fast(torch.ones(2))
    assert thunderlab.cache_hits(fast) == 1


def kernels_run(function, *args):
    with torch.profiler.profile() as profile:
        result = function(*args)
    names = [event.name for event in profile.events()]
    return result, sorted(name for name in names if "mkldnn_conv" in name or "slow_conv" in name)


def test_an_operator_runs_under_the_flags_that_the_call_sets():
    def convolve(x, weight):
        with without_mkldnn(), cudnn.flags(enabled=False):
            inner = F.conv2d(x, weight).relu() + cudnn.enabled
        return inner + F.conv2d(x, weight) * cudnn.enabled

    fast, weight = jit(convolve), torch.randn(4, 4, 3, 3, requires_grad=True)
    fast(torch.randn(2, 4, 8, 8), weight), fast(torch.randn(2, 4, 8, 8), weight)
    x, before = torch.randn(2, 4, 8, 8), flag_state()
    (ours, our_kernels), (theirs, their_kernels) = (
        kernels_run(each, x, weight) for each in (fast, convolve)
    )
    assert our_kernels == their_kernels and any("slow" in name for name in our_kernels)
    assert flag_state() == before and thunderlab.cache_hits(fast) == 2
    gradients = [torch.autograd.grad(each.sum(), weight) for each in (ours, theirs)]
    assert_same((ours, gradients[0]), (theirs, gradients[1]), atol=1e-4, rtol=1e-4)


def test_the_call_may_allow_a_kernel_that_its_caller_rules_out():
    def flash(x):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attend(x)

    with sdpa_kernel([]):
        assert_matches_eager(flash, *((torch.randn(1, 1, 4, 4),) for _ in range(2)))


def test_a_flag_that_the_call_sets_stays_set():
    def tune(x):
        cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        return x + 1

    fast = jit(tune)
    for _ in range(3):
        cudnn.benchmark = False
        torch.set_float32_matmul_precision("highest")
        fast(torch.ones(1))
        assert cudnn.benchmark and torch.get_float32_matmul_precision() == "high"
    assert thunderlab.cache_hits(fast) >= 1


def test_a_capture_that_ends_inside_blocks_leaves_nothing_set():
    def ends(x):
        with cudnn.flags(enabled=False), torch.inference_mode():
            return x.numpy().sum()

    before = flag_state()
    with pytest.raises(FallbackError):
        jit(ends)(torch.ones(2))
    assert flag_state() == before and not torch.is_inference_mode_enabled()
    assert (torch.ones(1, requires_grad=True) * 2).grad_fn is not None


def test_autocast_and_capability_on_a_mock_gpu(monkeypatch):
    gpu = types.SimpleNamespace(major=9, minor=0)
    for name, mock in {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "_get_device_properties": lambda index: gpu,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")  # torch 2.10 asks before it allows bf16.

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            major, _ = torch.cuda.get_device_capability(0)
            minor = torch.cuda.get_device_properties(0).minor
            return x * major + minor + torch.is_autocast_enabled("cuda")

    fast, x = jit(step), torch.ones(2)
    for gpu.major in (9, 9, 8):
        assert_same(fast(x), x * gpu.major + 1)
    assert thunderlab.cache_hits(fast) == 1


def test_an_inference_block_makes_inference_tensors():
    weight = torch.randn(3, requires_grad=True)

    def mixed(x):
        with torch.inference_mode():
            inside = x * weight + torch.is_inference_mode_enabled()
            inside.add_(1)
            x.add_(1)
        return inside, inside[1:], inside + weight, x

    fast = jit(mixed)
    for _ in range(3):
        x = torch.randn(3)
        ours, theirs = fast(x.clone()), mixed(x.clone())
        assert_same(ours, theirs)
        assert [each.is_inference() for each in ours] == [True, True, False, False]
        assert ours[1].data_ptr() == ours[0][1:].data_ptr()
    assert thunderlab.cache_hits(fast) == 2


@pytest.mark.parametrize("misuse", [torch.Tensor.mul, lambda made, _: made.add_(1)])
def test_misusing_an_inference_tensor_raises_as_in_eager(misuse):
    fast = jit(lambda w: misuse(torch.inference_mode()(torch.sin)(w), w))
    with pytest.raises(RuntimeError, match=r"[Ii]nference tensor"):
        fast(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_profiler_sees_the_ranges_around_their_operators(requires_grad):
    def ranged(x):
        with torch.profiler.record_function("outer"):
            with torch.profiler.record_function("inner"):
                y = x @ x
            return y.sin()

    fast, x = jit(ranged), torch.randn(3, 3, requires_grad=requires_grad)
    fast(x)
    assert "range" not in str(thunderlab.last_traces(fast)[-1]).replace("ranged", "")
    with torch.profiler.profile():
        fast(x)
    with torch.profiler.profile() as profile:
        result = fast(x)
    (inner,) = [event for event in profile.events() if event.name == "inner"]
    assert inner.cpu_parent.name == "outer"
    assert {"aten::matmul", "aten::mm"} & {each.name for each in inner.cpu_children}
    assert_same(result, ranged(x))
    if requires_grad:
        assert_same(*(torch.autograd.grad(each.sum(), x) for each in (result, ranged(x))))
