"""A view or a switch runs passes long after capture, when torch's settings may be others."""

import pytest
import torch

import thunderlab
from tests.store.test_staleness import setting
from tests.support import assert_same, kernels
from thunderlab.executors.gemm import tuning
from thunderlab.runtime.compiled import compiled_function


def windowed(x):
    return x * torch.hann_window(256).exp(), (torch.linspace(0, 1, 256) * 1000).long()


def switch(fast):
    compiled_function(fast).set_executors(["torch"])


@pytest.mark.parametrize("late", [switch, thunderlab.last_traces])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_no_constant_is_folded_in_another_default_dtype(store, late, dtype):
    for _ in range(2):
        (fast := thunderlab.jit(windowed, executors=["gemm"]))(torch.ones(256))
    assert compiled_function(fast).last.program.is_from_disk
    with setting(torch.set_default_dtype, dtype, torch.float32):
        late(fast)
    assert_same(fast(x := torch.randn(256)), windowed(x))
    assert thunderlab.cache_misses(fast) == 1


def test_a_call_that_changes_the_default_dtype_is_compiled_for_the_one_it_began_with():
    def changing(x):
        results = windowed(x)
        torch.set_default_dtype(torch.bfloat16)
        return results

    fast = thunderlab.jit(changing, executors=["torch"])
    for x in torch.randn(3, 256):
        with setting(torch.set_default_dtype, torch.float32, torch.float32):
            results = fast(x)
        assert_same(results, windowed(x))


def test_determinism_that_is_asked_for_meanwhile_costs_no_kernel(monkeypatch):
    monkeypatch.setattr(tuning, "fastest", lambda *_: tuning.Provider.OWN)
    fast, x = thunderlab.jit(torch.matmul, executors=["torch"]), torch.randn(64, 64)
    fast(x, x.T)
    with setting(torch.use_deterministic_algorithms, True, False):
        compiled_function(fast).set_executors(["gemm"])
    assert_same(fast(x, x.T), x @ x.T)
    assert len(kernels(fast, "gemm")) == 1 and thunderlab.cache_misses(fast) == 1
