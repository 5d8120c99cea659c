"""A kernel that fails its first run is dropped, with the reason."""

import pytest
import torch

import thunderlab
from tests.gpu.support import assert_matches, kernels_of
from thunderlab.executors import registry
from thunderlab.executors.kernel.buckets import BucketsByOnes
from thunderlab.executors.kernel.executor import FusingExecutor
from thunderlab.executors.kernel.validation import Candidate


class Pretend(FusingExecutor):
    """Its kernels are torch's operators, passed through `spoil`."""

    description = "for tests"

    def __init__(self, name, spoil):
        super().__init__()
        self.name, self.spoil, self.prepared, self.runs = name, spoil, 0, 0

    def tensors_refusal(self, node):
        return None

    def build(self, regions):
        executor = self

        class Spoiled(Candidate):
            def prepare(self, inputs):
                executor.prepared += 1
                return self.run

            def run(self, *inputs):
                executor.runs += 1
                return [executor.spoil(result) for result in self.reference(*inputs)]

        return [
            BucketsByOnes(r, lambda trace, _: Spoiled(trace)) if r.symbols else Spoiled(r.trace)
            for r in regions
        ]


@pytest.fixture
def install(monkeypatch):
    def install(first, second=lambda x: x):
        pretend = Pretend("nvfuser", first), Pretend("triton", second)
        for executor in pretend:
            monkeypatch.setitem(registry.EXECUTORS.loaded, executor.name, executor)
        return pretend

    return install


def two_equal_layers(x, weight):
    return (((x @ weight).sin() * 2) @ weight).sin() * 2


def run(function=two_equal_layers):
    fast = thunderlab.jit(function, executors=["nvfuser", "triton"], fallback=False)
    for _ in range(3):
        inputs = torch.randn(4, 4), torch.randn(4, 4)
        assert_matches(fast(*inputs), function(*inputs))
    return fast


def crash(result):
    raise RuntimeError("too many registers\nException raised from launch at a.cpp:1\nframe #0")


def test_equal_kernels_are_judged_once(install):
    first, second = install(lambda x: x)
    assert [kernel.fault for kernel in kernels_of(run(), "nvfuser")] == [None, None]
    assert (first.prepared, first.runs, second.runs) == (1, 6, 0)


def test_a_failed_launch_falls_to_the_next_executor(install):
    first, second = install(crash)
    with pytest.warns(RuntimeWarning, match="dropped nvfuser_fusion_0") as warned:
        fast = run()
    fault = "it failed to build or launch (RuntimeError: too many registers); triton runs it"
    assert [kernel.fault for kernel in kernels_of(fast, "nvfuser")] == [fault, fault]
    assert (len(warned), first.runs, second.runs) == (1, 1, 5)


@pytest.mark.parametrize("spoil", [lambda x: x * 1.01, lambda x: x.T, lambda x: x * torch.nan])
def test_a_wrong_result_is_never_returned(install, spoil):
    install(spoil, spoil)
    with pytest.warns(RuntimeWarning, match="first result differed from torch's"):
        fast = run()
    assert all("differed" in kernel.fault for kernel in kernels_of(fast, "nvfuser"))


def test_no_memory_for_the_comparison_does_not_fail_the_call(install, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    install(lambda x: x)
    monkeypatch.setattr("thunderlab.executors.kernel.comparison.compare", exhausted)
    with pytest.warns(RuntimeWarning, match="no memory to compare"):
        run()


def test_a_kernel_that_rounds_less_than_torch_is_kept(install):
    x = torch.rand(64).bfloat16()
    install(lambda result: ((x.float() + 300) - 300).bfloat16())
    fast = thunderlab.jit(lambda x: (x + 300) - 300, executors=["nvfuser"], fallback=False)
    assert_matches(fast(x), x)
    assert [kernel.fault for kernel in kernels_of(fast, "nvfuser")] == [None]


def test_nvfuser_says_which_torch_it_needs(monkeypatch):
    from thunderlab.executors import nvfuser

    monkeypatch.setattr(torch, "__version__", "2.13.0+cu130")
    monkeypatch.setattr(nvfuser.importlib.util, "find_spec", lambda name: None)
    reason = nvfuser._unavailable_reason.__wrapped__()
    assert reason == "nvFuser's wheels need torch 2.10, and this is torch 2.13"


def doubled_selection(x):
    return x[x > 0].sin() * 2


def select(fast, *counts):
    for count in counts:
        x = torch.arange(count, count - 9, -1.0)
        assert_matches(fast(x), doubled_selection(x))


def jit_selection():
    executors = ["nvfuser", "triton"]
    return thunderlab.jit(doubled_selection, executors=executors, dynamic=True, fallback=False)


def test_each_form_of_a_symbolic_kernel_has_its_own_first_run(install):
    _, second = install(lambda x: x + 1 if x.is_floating_point() and len(x) == 1 else x)
    fast = jit_selection()
    select(fast, 3, 0, 5)
    assert second.runs == 0
    with pytest.warns(RuntimeWarning, match="its first result differed.*triton runs it"):
        select(fast, 1)
    runs = second.runs
    select(fast, 4)
    assert second.runs == runs > 0


def test_a_kernel_that_fails_to_compile_for_later_sizes_is_dropped(install):
    def spoil(x):
        if len(x) == 5:
            raise RuntimeError("no schedule")
        return x

    _, second = install(spoil)
    fast = jit_selection()
    select(fast, 3)
    with pytest.warns(RuntimeWarning, match="failed at other sizes.*no schedule"):
        select(fast, 5)
    select(fast, 5, 4)
    assert second.runs > 0 and thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize(("off_by", "is_kept"), [(1e-15, True), (1e-12, False)])
def test_a_float64_sum_that_cancels_may_differ_by_rounding_only(install, off_by, is_kept, recwarn):
    _, second = install(lambda x: x + off_by)
    fast = thunderlab.jit(lambda x: (x * 2).sum(), executors=["nvfuser", "triton"], fallback=False)
    assert abs(fast(torch.tensor([0.5, 1, -1.5], dtype=torch.float64))) < 1e-14
    assert (not recwarn, not second.runs) == (is_kept, is_kept)
