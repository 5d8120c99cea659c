"""Triton's real compiler and launcher, under whole compiled calls."""

import functools

import pytest
import torch
import triton

import thunderlab
from tests.gpu.pretend.device import work_of
from tests.gpu.support import assert_ran_on, kernels_of
from thunderlab.executors import triton as executor


def test_a_call_is_one_launch_and_waits_for_nothing():
    fast = thunderlab.jit(lambda x: (x * 2).softmax(-1), executors=["triton"], fallback=False)
    fast(x := torch.ones(8, 64, device="cuda"))
    assert work_of(fast, x) == (1, 0, 0, 0)
    assert_ran_on(fast, "triton")


def test_without_a_c_compiler_it_says_so_and_decomposes_nothing(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", no_compiler)
    unasked = functools.cache(executor._driver_failure.__wrapped__)
    monkeypatch.setattr(executor, "_driver_failure", unasked)
    fast = thunderlab.jit(lambda x: x.softmax(-1), executors=["triton"], fallback=False)
    with pytest.warns(UserWarning, match="no Triton kernels.*Python.h.*Failed to find C") as warned:
        fast(x := torch.ones(8, 64, device="cuda"))
    assert len(warned) == 1 and not kernels_of(fast, "triton")
    assert work_of(fast, x).launches == 1
