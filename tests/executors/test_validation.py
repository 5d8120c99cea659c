"""First-run validation of C kernels, with a miscompiling compiler and with a sound one."""

import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import thunderlab
from tests.executors.fusing import one_kernel
from tests.executors.gemm.support import claimed, force, kernels_of
from tests.support import kernels
from thunderlab import ops
from thunderlab.executors import c
from thunderlab.executors.gemm import tuning
from thunderlab.executors.kernel import prebuilt
from thunderlab.executors.kernel.comparison import RegionCheck


@pytest.fixture
def new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(prebuilt, "_passed", set())
        monkeypatch.setattr(prebuilt, "_faults", {})
        monkeypatch.setattr(c.EXECUTOR, "_candidates", type(c.EXECUTOR._candidates)())

    return forget


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path, new_process):
    """One entry for each comparison, beside an empty cache."""
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "cache"))
    new_process()
    made, start = [], RegionCheck.__init__
    monkeypatch.setattr(RegionCheck, "__init__", lambda *args: made.append(1) or start(*args))
    return made


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    def plant(edit):
        script = tmp_path / "compiler"
        script.write_text(
            f"""#!/bin/sh
            for word; do case "$word" in *.c) sed -i -E '{edit}' "$word";; esac; done
            exec {shutil.which("cc")} "$@"
            """
        )
        script.chmod(0o755)
        monkeypatch.setenv("CC", str(script))

    return plant


def assert_dropped(function, *shapes, **options):
    fast = thunderlab.jit(function, fallback=False, **options)
    with pytest.warns(RuntimeWarning, match="differed from torch's.*C compiler") as warned:
        for _ in range(3):
            ours = [torch.randn(shape) for shape in shapes]
            theirs = [each.clone() for each in ours]
            torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs))
    assert len(warned) == 1
    return [
        node.op.fault for node in thunderlab.last_traces(fast)[-1].nodes if node.op.name != "free"
    ]


def masked_softmax(x):
    return (x * 0.75).masked_fill(x < -1, torch.finfo(x.dtype).min).softmax(-1)


@pytest.mark.parametrize("shape", [(3, 50), (700, 900)])
@pytest.mark.parametrize(
    "function",
    [masked_softmax, lambda x: (x * 0.75).square().sum(), lambda x: x.mul_(0.75).add_(1)],
)
def test_a_miscompiled_kernel_is_dropped(miscompile, function, shape):
    miscompile(r"s/\b0\.75f|0x1\.80*p-1f?/0.76f/")
    assert "torch runs it" in assert_dropped(function, shape)[0]


def test_a_miscompiled_product_is_dropped_in_every_layer(miscompile, monkeypatch):
    force(monkeypatch)
    miscompile(
        r"s/return \*\(const unaligned_vec \*\)from;/return 1.01f * *(unaligned_vec *)from;/"
    )
    faults = assert_dropped(lambda x, w: x @ w @ w, (300, 300), (300, 300), executors=["gemm"])
    assert len(faults) == 2 and all(faults)


def test_zeros_in_the_first_call_hide_nothing(miscompile):
    miscompile(r"s/\b0\.75f|0x1\.80*p-1f?/0.76f/")
    kernel, _ = one_kernel(lambda x: x * 0.75, torch.zeros(9))
    kernel(torch.zeros(9))
    with pytest.warns(RuntimeWarning, match="dropped c_fusion_0"):
        assert kernel(torch.ones(9))[0].eq(0.75).all()


def test_a_verdict_is_kept_on_disk_for_each_range_of_sizes(trials, new_process):
    for expected in (3, 0):
        trials.clear()
        fast = thunderlab.jit(lambda x: x.sin() * 3, dynamic=True, fallback=False)
        for size in (5, 6, 9, 40, 100, 5000, 70000):
            fast(torch.randn(size))
        assert len(trials) == expected and kernels(fast, "c")
        new_process()


def test_threads_wait_for_one_comparison(trials):
    x, barrier = torch.randn(300, 300), threading.Barrier(4)
    kernel, reference = one_kernel(lambda x: x * x + 1, x)
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (barrier.wait(), kernel(x))[1], range(4)))
    torch.testing.assert_close(results, [reference(x)] * 4)
    assert len(trials) == 1 and torch.equal(torch.get_rng_state(), state)


def test_a_large_kernel_is_compared_in_small_pieces(trials):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            result = op(*args, **kwargs or {})
            if torch.is_tensor(result) and not op.is_view and "set_" not in str(op):
                sizes.append(result.numel())
            return result

    def centred(x):
        rows = x - ops.amax(x, (1,), True)
        return rows, ops.sum(rows * rows, (0,), False)

    x = torch.randn(16384, 256)
    kernel, _ = one_kernel(centred, x)
    with Watch():
        kernel(x)
    assert trials and max(sizes) <= x.numel() / 32


def centred(x):
    return x - x.mean(-1, keepdim=True)


ILL_CONDITIONED = {
    "cancelling sum": lambda x: centred(x).sum(-1),
    "amplified noise": lambda x: centred(x * 0 + 1234.567) * 1e9,
    "sign of noise": lambda x: (centred(x).sum(-1) > 0).long() + 1,
    "steps": lambda x: (x.abs().round().add(1).log().exp().floor(), x.exp().log() == x),
    "ties": lambda x: (x.round().exp().log() - x.round()).argmax(-1),
    "overflow": lambda x: (x.sign() * 3e38).sum(-1),
    "not finite": lambda x: F.layer_norm(x.log() / x.round(), x.shape[-1:]) + x.log().sum(),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_rounding_raises_no_false_alarm(name, trials):
    fast = thunderlab.jit(ILL_CONDITIONED[name], fallback=False, dynamic=False)
    with warnings.catch_warnings(action="error"):
        fast(torch.randn(90, 1001))
        fast(torch.randn(30, 77).bfloat16())
    assert trials and not any(kernel.fault for kernel in kernels(fast, "c"))


def test_a_product_that_cancels_raises_no_false_alarm(monkeypatch, trials):
    force(monkeypatch)
    x, weight = centred(torch.randn(40, 3000)) * 1e4, torch.full((3000, 50), 0.3)
    trace = claimed(ops.matmul, x, weight)
    trace.to_callable()(x, weight)
    assert trials and [kernel.fault for kernel in kernels_of(trace)] == [None]


@pytest.mark.parametrize("dynamic", [False, True])
def test_no_timing_chooses_under_deterministic_algorithms(monkeypatch, dynamic):
    def step(function):
        x = inputs[0].clone().requires_grad_()
        y = function(x, inputs[1])
        return y, *torch.autograd.grad(y, x, y.detach())

    inputs = torch.randn(70, 1500), torch.randn(90, 1500)
    force(monkeypatch)
    early, late = (thunderlab.jit(F.linear, dynamic=dynamic, fallback=False) for _ in range(2))
    step(early)
    assert kernels(early, "gemm")
    monkeypatch.setattr(tuning, "fastest", None)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close([step(early), step(late)], [step(F.linear)] * 2, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)
