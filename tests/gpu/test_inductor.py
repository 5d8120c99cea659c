"""Inductor takes seconds for each kernel, so all but one of these are slow tests."""

import pytest
import torch

import thunderlab
from tests.gpu.programs import SYMBOLIC, normal
from tests.gpu.support import (
    assert_ran_on,
    check_model,
    check_program,
    check_selections,
    check_sizes,
    kernels_of,
    needs_gpu,
)
from thunderlab.executors.registry import default_executors

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def test_it_is_off_by_default():
    assert "inductor" not in default_executors()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_region_is_compiled_and_its_source_kept(device):
    program = (lambda x: torch.softmax(x * 2, -1), normal(8, 32))
    fast = check_program(program, device, ["inductor"])
    assert_ran_on(fast, "inductor")
    assert all("_fused_" in kernel.sources["inductor"] for kernel in kernels_of(fast, "inductor"))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["numbers", "slices", "softmax"])
def test_symbolic_sizes_do_not_compile_for_each_call(name, device):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    fast = check_sizes(SYMBOLIC[name], device, ["inductor"], slice(4))
    assert_ran_on(fast, "inductor")
    assert thunderlab.cache_misses(fast) == 1
    assert 0 < counters["stats"]["unique_graphs"] - before <= 2 * len(kernels_of(fast, "inductor"))


@pytest.mark.slow
def test_selections_of_one_element_and_of_none():
    check_selections("cpu", "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models(family):
    assert_ran_on(check_model(family, "cpu", ["inductor"]), "inductor")
