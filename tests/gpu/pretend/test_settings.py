"""What a program on CUDA reads of torch's state, and what it leaves there."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunderlab
from tests.gpu.pretend.device import work_of
from tests.gpu.support import assert_ran_on
from thunderlab.report.profile.attribution import profile_call


def jit(function, executors=("torch",)):
    return thunderlab.jit(function, executors=executors, fallback=False)


def operators_of(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name for event in profile.events()}


def test_the_usual_autocast_block_is_captured_whole():
    layer = torch.nn.Linear(16, 16).cuda()

    def loss(x):
        with torch.autocast("cuda", torch.bfloat16):
            return F.gelu(layer(x)).sum(), torch.cuda.get_device_capability()

    fast, x = jit(loss, ["triton"]), torch.ones(4, 16, device="cuda")
    for _ in range(3):
        total, capability = fast(x)
        assert work_of(total.backward).launches
    assert (capability, thunderlab.cache_misses(fast)) == ((9, 0), 1)
    assert_ran_on(fast, "triton")


@pytest.mark.parametrize("is_inside", [False, True])
def test_attention_runs_the_kernel_that_sdpa_kernel_leaves(is_inside):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    def choosing(function, kernels):
        def run(q):
            with sdpa_kernel([*kernels, SDPBackend.MATH], set_priority=True):
                return function(q)

        return run

    fast, q = jit(attend), torch.ones(1, 2, 16, 64, device="cuda", dtype=torch.bfloat16)
    flash, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for name, order in {"flash": [flash, efficient], "efficient": [efficient, flash]}.items():
        run = jit(choosing(attend, order)) if is_inside else choosing(fast, order)
        run(q)
        assert f"aten::_scaled_dot_product_{name}_attention" in operators_of(run, q)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_is_captured_with_dropout_or_with_one_kernel_allowed(dropout, dynamic):
    def attend(q):
        return F.scaled_dot_product_attention(q * 2, q, q, dropout_p=dropout, is_causal=True)

    fast = thunderlab.jit(attend, executors=["torch"], dynamic=dynamic, fallback=False)
    for length in (16, 24 if dynamic else 16):
        q = torch.ones(3, 2, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        offsets = []
        for function in (fast, attend):
            torch.manual_seed(0)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                function(q).sum().backward()
            offsets.append(torch.cuda.default_generators[0].get_offset())
        assert offsets[0] == offsets[1] and bool(offsets[0]) == bool(dropout)
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("make", [torch.zeros, torch.tensor], ids=["factory", "from data"])
def test_cuda_without_a_number_is_the_device_of_each_call(make, monkeypatch):
    fast = jit(lambda: make([2], device="cuda") + 1)
    fast(), fast()
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
    fast()
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (1, 2)


def test_the_gradient_of_a_lookup_sorts_as_eager_does():
    x = torch.ones(5, 4, device="cuda", requires_grad=True)
    rows, fast = torch.zeros(9, device="cuda", dtype=torch.long), jit(lambda x, i: x[:, i].sum())
    fast(x, rows).backward()
    operators = operators_of(fast(x, rows).backward)
    assert "aten::index_put_" in operators and "aten::index_add_" not in operators


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_the_profiler_is_told_to_detach_unless_the_user_has_chosen(chosen, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {} if chosen is None else {"TEARDOWN_CUPTI": chosen})
    profile, activities = torch.profiler.profile, [torch.profiler.ProfilerActivity.CPU]
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: profile(activities=activities))
    seen = []
    profile_call(lambda: seen.append(os.environ["TEARDOWN_CUPTI"]), torch.device("cuda", 0))
    assert seen == [expected]
