"""Triton kernels with symbolic sizes against eager: on a GPU, or under TRITON_INTERPRET=1."""

import pytest
import torch

import thunderlab
from tests.executors.symbolic_regions import SymbolicTrace
from tests.gpu.programs import SYMBOLIC
from tests.gpu.support import (
    assert_matches,
    assert_ran_on,
    check_model_sizes,
    check_selections,
    check_sizes,
    kernels_in,
    kernels_of,
    needs_gpu,
)
from thunderlab.executors.base import Context
from thunderlab.executors.triton import EXECUTOR, indices, is_interpreted
from thunderlab.executors.triton.bucketing import ShapeBucket

DEVICE = "cpu" if is_interpreted() else "cuda"
pytestmark = [] if is_interpreted() else [needs_gpu]


@pytest.fixture(autouse=True)
def candidates(monkeypatch):
    monkeypatch.setattr(EXECUTOR, "_candidates", type(EXECUTOR._candidates)())
    return EXECUTOR._candidates.values()


def jit(function):
    return thunderlab.jit(function, executors=["triton"], dynamic=True, fallback=False)


@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_compilation_serves_every_size(name, candidates):
    fast = check_sizes(SYMBOLIC[name], DEVICE, ["triton"])
    assert_ran_on(fast, "triton")
    assert thunderlab.cache_misses(fast) == 1
    specializations = [
        specialization
        for bucketed in candidates
        for specialization in getattr(bucketed, "specializations", {}).values()
    ]
    assert specializations and all(specialization.approved for specialization in specializations)


@pytest.mark.parametrize("name", ["transposed", "totals", "layer_norm", "numbers", "joins"])
def test_64_bit_indices_are_chosen_by_the_call(name, monkeypatch, candidates):
    monkeypatch.setattr(indices, "_LARGEST_32_BIT", 2000 if name == "layer_norm" else 200)
    assert_ran_on(check_sizes(SYMBOLIC[name], DEVICE, ["triton"]), "triton")
    buckets = [
        bucket for bucketed in candidates for bucket in getattr(bucketed, "specializations", ())
    ]
    assert {bucket.is_wide for bucket in buckets} == {False, True}


def test_a_growing_row_needs_few_kernels(candidates):
    fast = jit(lambda x: x.softmax(-1))
    for length in (*range(3, 40), 128, 129, 8192, 8193, 20_000):
        x = torch.randn(2, length, device=DEVICE)
        assert_matches(fast(x), x.softmax(-1))
    (bucketed,) = candidates
    assert [bucket.most_columns for bucket in bucketed.specializations] == [
        32,
        128,
        512,
        8192,
        None,
    ]


def test_few_long_rows_are_shared_however_small_the_first_call(candidates):
    fast = jit(lambda x: x.square().sum(1))
    for shape in ((5, 3), (2, 70_001)):
        x = torch.randn(shape, device=DEVICE)
        assert_matches(fast(x), x.square().sum(1))
    (bucketed,) = candidates
    assert list(bucketed.specializations) == [ShapeBucket(32), ShapeBucket(splits_rows=True)]
    assert "_finish" in kernels_of(fast, "triton")[0].sources["triton"]


def test_selections_of_one_element_and_of_none():
    check_selections(DEVICE, "triton")


def test_a_number_beyond_32_bits(candidates):
    fast, x = jit(lambda x, n: x * n + n // 7), torch.arange(5, device=DEVICE)
    for n in (3, -9, 2**31 + 5, -(2**40)):
        assert torch.equal(fast(x, n), x * n + n // 7)
    assert thunderlab.cache_misses(fast) == 1
    assert [list(bucketed.specializations) for bucketed in candidates] == [[ShapeBucket()]]


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "llama"])
def test_language_models(family):
    fast = check_model_sizes(family, DEVICE, ["triton"], [(3, 7), (2, 16), (5, 11)])
    assert_ran_on(fast, "triton")
    assert thunderlab.cache_misses(fast) == 1


def check_seed(seed):
    program = SymbolicTrace(seed)
    version = program.shape_env.version
    fused = EXECUTOR.claim(program.trace, Context())
    run, launches = fused.to_callable(), 0
    for _ in range(3):
        if (sizes := program.other_sizes()) is None:
            break
        with sizes:
            found = run(*[program.tensors[x] for x in program.trace.inputs])
        launches += len(kernels_in(fused))
        for value, tensor in zip(program.trace.outputs, found, strict=True):
            expected = program.tensors[value]
            error = 1e-5 * max(1, expected.abs().max().item()) if value in program.inexact else 0
            torch.testing.assert_close(tensor, expected, rtol=0, atol=error)
    assert program.shape_env.version == version
    assert [kernel.fault for kernel in kernels_in(fused) if kernel.fault] == []
    assert [d.reason for d in fused.decisions if "its region (" in d.reason] == []
    return launches


@pytest.mark.skipif(DEVICE == "cuda", reason="the random regions are on the CPU")
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 100, 10))]
)
def test_random_regions(first):
    assert sum(check_seed(seed) for seed in range(first, first + 10)) >= 20
