"""The Triton executor against eager: on a GPU, or on the CPU under TRITON_INTERPRET=1.

test_triton_without_a_gpu.py runs this file in the interpreter.
"""

import pytest
import torch

import thunderlab
from tests.fuzz.tensor_programs import fuzz
from tests.gpu.programs import PRIMITIVES, TILINGS, special, unary
from tests.gpu.support import (
    assert_matches,
    assert_ran_on,
    check_model,
    check_program,
    kernels_of,
    needs_gpu,
)
from thunderlab.executors.kernel import validation
from thunderlab.executors.triton import EXECUTOR, expressions, indices, is_interpreted

DEVICE = "cpu" if is_interpreted() else "cuda"
pytestmark = [] if is_interpreted() else [needs_gpu]


def jit(function):
    return thunderlab.jit(function, executors=["triton"], fallback=False)


@pytest.fixture
def fresh_kernels(monkeypatch):
    monkeypatch.setattr(EXECUTOR, "_candidates", type(EXECUTOR._candidates)())


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives(name):
    assert_ran_on(check_program(PRIMITIVES[name], DEVICE, ["triton"]), "triton")


@pytest.mark.parametrize(
    "choice", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
@pytest.mark.parametrize("name", TILINGS)
def test_each_tiling_that_tuning_may_choose(name, choice, monkeypatch, fresh_kernels):
    from thunderlab.executors.triton import building

    configs = building.configs
    monkeypatch.setattr(building, "configs", lambda r, _: configs(r, 4)[: choice + 1][-1:])
    assert_ran_on(check_program(TILINGS[name], DEVICE, ["triton"]), "triton")


@pytest.mark.parametrize("name", ["transposed", "rms_norm", "few_long_rows", "cross_entropy"])
def test_64_bit_indices(name, monkeypatch, fresh_kernels):
    monkeypatch.setattr(indices, "_LARGEST_32_BIT", 0)
    fast = check_program(TILINGS[name], DEVICE, ["triton"], calls=1)
    assert_ran_on(fast, "triton")
    assert all(".to(tl.int64)" in kernel.sources["triton"] for kernel in kernels_of(fast, "triton"))


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_language_models(family, dtype):
    assert_ran_on(check_model(family, DEVICE, ["triton"], dtype), "triton")


def test_samples_of_a_large_result_find_a_wrong_kernel(monkeypatch, fresh_kernels):
    monkeypatch.setattr(validation, "_MAX_COMPARED_WHOLE", 100)
    monkeypatch.delattr(validation.RegionCheck, "in_full")
    assert_ran_on(check_program(TILINGS["softmax"], DEVICE, ["triton"], calls=1), "triton")
    monkeypatch.setitem(expressions._GENERAL, "exp", "tl.exp({0} * 1.01)")
    x = torch.randn(30, 70, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="dropped triton_fusion.*differed"):
        assert_matches(jit(lambda x: x.exp() + 1)(x), x.exp() + 1)


def test_the_sign_of_zero_is_kept():
    def signed(x):
        return *unary(x), x * -0.0, torch.where(x > 0, x, -0.0)

    x = special(torch.float32)(DEVICE)
    for ours, eager in zip(jit(signed)(x), signed(x), strict=True):
        assert torch.equal(ours[eager == 0].signbit(), eager[eager == 0].signbit())


def test_half_precision_sums_accumulate_in_float32():
    fast = jit(lambda x: (x.sum(0), x.sum(1)))
    columns, rows = fast(torch.ones(600, 400, dtype=torch.bfloat16, device=DEVICE))
    assert_ran_on(fast, "triton")
    assert columns.eq(600).all() and rows.eq(400).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_constant_row_normalises_to_zero(dtype):
    fast = jit(lambda x: (torch.layer_norm(x, (768,)), x.var(-1), x - x.mean(-1, keepdim=True)))
    x = (torch.randn(6, 1, dtype=torch.float64) * 1e4).expand(6, 768).to(DEVICE, dtype, copy=True)
    assert not any(result.any() for result in fast(x))
    assert_ran_on(fast, "triton")


def test_a_quotient_that_is_whole_is_not_floored_below_it():
    fast = jit(lambda x: (x * 7 / x).floor().bfloat16())
    assert fast(torch.arange(1.0, 3000.0, device=DEVICE)).eq(7).all()
    assert_ran_on(fast, "triton")


def test_inputs_that_start_between_16_byte_boundaries():
    fast, memory = jit(lambda x: x * 2 + 1), torch.randn(600, device=DEVICE)
    for start in (0, 1, 3, 4):
        assert_matches(fast(memory[start : start + 512]), memory[start : start + 512] * 2 + 1)
    assert_ran_on(fast, "triton")


def test_a_kernel_given_another_layout_than_it_was_built_for():
    fast = jit(lambda x, y: x * y)
    x, row = torch.randn(8, 8, device=DEVICE), torch.randn(8, device=DEVICE)
    fast(x, row.expand(8, 8))
    (kernel,) = kernels_of(fast, "triton")
    assert_matches(kernel.run(x.T, row.expand(8, 8))[0], x.T * row)
    assert_matches(kernel.run(x, x)[0], x * x)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU a bad index ends the process, as in eager")
def test_an_index_out_of_range_raises():
    fast, table = jit(lambda x, i: x.index_select(0, i) * 2), torch.randn(5, 3)
    fast(table, torch.tensor([0, 4]))
    (kernel,) = kernels_of(fast, "triton")
    with pytest.raises(Exception, match="index out of range"):
        kernel.run(table, torch.tensor([0, 5]))
    with pytest.raises(IndexError):
        fast(table, torch.tensor([-1, 2]))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 400, 40))]
)
def test_random_programs(first, fresh_kernels):
    assert "\n".join(fuzz(range(first, first + 40), ["triton"], device=DEVICE)) == ""
    candidates = list(EXECUTOR._candidates.values())
    assert len(candidates) > 40
    assert [c if isinstance(c, str) else c.fault for c in candidates] == [None] * len(candidates)
