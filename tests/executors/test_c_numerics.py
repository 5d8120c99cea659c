"""The arithmetic of C kernels, at the values where it is likeliest to differ from torch's."""

import math

import pytest
import torch

from tests.executors.fusing import assert_identical, one_kernel
from thunderlab import ops

EDGES = (
    0.0, 1e-45, 1e-40, 1.2e-38, 1e-20, 1e-7, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 20.0, 87.5, 88.7,
    89.5, 103.0, 105.0, 65504.0, 65520.0, 2.0**24, 3e38, math.inf, math.nan,
)  # fmt: skip
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def edges(dtype=torch.float32):
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.min + 1, 0, 1, 3, 100, limits.max], dtype=dtype)
    values = torch.tensor(EDGES)
    return torch.cat([values, -values]).to(dtype)


def every_kind_of_float():
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (50_000,), generator=generator).int()
    ordinary = torch.randn(3, 30_000, generator=generator) * torch.tensor([[1], [5], [50]])
    return torch.cat([edges(), bits.view(torch.float32), ordinary.flatten()])


def assert_within_ulps(found, exact, ulps):
    expected = exact.float()
    special = ~expected.isfinite() | (exact == 0)
    assert_identical(found[special], expected[special])
    spacing = (exact.abs().log2().floor().clamp_min(-126) - 23).exp2()
    assert ((found - exact).abs() / spacing)[~special].max() <= ulps


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_functions_are_within_a_few_ulps(name):
    x = every_kind_of_float()
    x = x[~(x.abs() > 1e6)] if name in ("sin", "cos") else x
    kernel, _ = one_kernel(getattr(ops, name), x)
    assert_within_ulps(kernel(x)[0], getattr(x.double(), name)(), 3.5)


def test_sigmoid_and_pow_are_within_a_few_ulps():
    x = every_kind_of_float()
    x = x[~((x < -87) & (x > -800))]  # where torch's float32 formula also gives zero
    assert_within_ulps(one_kernel(ops.sigmoid, x)[0](x)[0], x.double().sigmoid(), 3.5)
    base, exponent = x[::40, None].clone(), torch.cat([edges(), x[-90_000::3000]])
    base[:50, 0] = edges()
    kernel, _ = one_kernel(ops.pow, base, exponent)
    assert_within_ulps(kernel(base, exponent)[0], base.double() ** exponent.double(), 3.5)


def test_huge_angles_are_left_to_torch():
    x = torch.tensor([1.0, 1e7, -3e38, math.inf])
    kernel, reference = one_kernel(lambda x: ops.sin(x) + ops.cos(x), x)
    assert_identical(kernel(x)[0], reference(x)[0])


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_exact_operations_are_exact(dtype):
    binary = [ops.add, ops.sub, ops.mul, ops.lt, ops.ge, ops.eq, ops.ne]
    unary = [ops.neg, ops.abs, ops.sign]
    if dtype.is_floating_point:
        binary += [ops.div, lambda a, b: a * b + a]
        unary += [ops.floor, ops.ceil, ops.trunc, ops.round]
    else:
        binary += [ops.bitwise_and, ops.bitwise_xor, ops.maximum, lambda a, b: a + 1 > a]
        unary += [ops.bitwise_not]
    a, b = torch.cartesian_prod(edges(dtype), edges(dtype)).T.contiguous()
    for function in (
        lambda a, b: tuple(op(a, b) for op in binary),
        lambda a, b: (*(op(a) for op in unary), ops.where(a > 1, a, b)),
    ):
        kernel, reference = one_kernel(function, a, b)
        for found, expected in zip(kernel(a, b), reference(a, b), strict=True):
            assert_identical(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_casts_round_to_nearest_even(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    widen, _ = one_kernel(lambda x: ops.cast(x, torch.float32), halves)
    assert_identical(widen(halves)[0], halves.float())
    ties = halves[1:].float() / 2 + halves[:-1].float() / 2
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), every_kind_of_float()])

    def there_and_back(x):
        return (half := ops.cast(x, dtype)), ops.cast(half, torch.float32)

    narrow, back = one_kernel(there_and_back, x)[0](x)
    assert_identical(narrow, x.to(dtype))
    assert_identical(back, x.to(dtype).float())


def test_casts_between_kinds():
    x = torch.tensor([-200.7, -2.5, -0.3, 0.0, 0.5, 1.0, 127.9, 300.2] * 9)
    dtypes = (*INTEGERS, torch.bool, torch.float64)
    for source in (x, x.long(), x.bool()):
        kernel, reference = one_kernel(lambda x: tuple(ops.cast(x, d) for d in dtypes), source)
        for found, expected in zip(kernel(source), reference(source), strict=True):
            assert_identical(found, expected)


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_reductions_carry_nan_and_infinity(dims):
    def reduce(x):
        return tuple(op(x, dims, False) for op in (ops.amax, ops.amin, ops.sum))

    x = torch.randint(-9, 9, (150, 301)).float()
    kernel, reference = one_kernel(reduce, x)
    for special in (math.inf, -math.inf, math.nan, -math.nan):
        for row, column in ((0, 0), (149, 300), (70, 130)):
            data = x.clone()
            data[row, column] = special
            torch.testing.assert_close(kernel(data), reference(data), equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((1 << 21,), (0,)), ((2, 1 << 20), (1,)), ((1 << 17, 16), (0,)), ((2, 1 << 16, 16), (1,))],
)
def test_long_sums_are_accurate_and_the_same_on_any_number_of_threads(shape, dims):
    x = torch.rand(shape) * 1e-4
    kernel, _ = one_kernel(lambda x: ops.sum(x + 0.1, dims, False), x)
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results += kernel(x)
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0].double(), (x + 0.1).double().sum(dims), rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [-1, 40, 1 << 40, -(1 << 63)])
def test_an_index_out_of_range_raises_torchs_error(bad):
    table, index = torch.randn(40, 40), torch.randint(40, (40,))
    for function in (
        lambda table, index: ops.take(table, 0, index) * 2,
        lambda table, index: ops.sum(ops.take(table, 1, index), (1,), False),
        lambda table, index: ops.gather(table, 1, ops.unsqueeze(index, 1)) * 2,
    ):
        kernel, reference = one_kernel(function, table, index)
        torch.testing.assert_close(kernel(table, index), reference(table, index))
        wrong = index.clone()
        wrong[-1] = bad
        with pytest.raises((IndexError, RuntimeError)) as expected:
            reference(table, wrong)
        with pytest.raises(expected.type):
            kernel(table, wrong)


def test_inputs_in_an_unexpected_layout_give_the_same_results():
    row, x = torch.randn(6).expand(5, 6), torch.randn(5, 6)
    kernel, reference = one_kernel(lambda a, b: a * b + 1, row, x)
    negated = torch.randn(5, 6, dtype=torch.complex64).conj().imag
    for other in (torch.randn(6, 5).T, row, negated, torch._efficientzerotensor(5, 6)):
        for inputs in ((row, other), (other, x)):
            (found,) = kernel(*inputs)
            assert_identical(found, reference(*inputs)[0])
            assert found.stride() == (6, 1)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_compilers_do_not_simplify_away_the_sign_of_zero(length, dtype):
    def zeros(x):
        wholes = [ops.cast(ops.cast(x, kind), dtype) for kind in (torch.int32, torch.int64)]
        flag = ops.cast(x > 1, dtype)
        return *wholes, *(0.0 - y for y in (*wholes, flag, ops.abs(x * 0.0))), -flag, x * 0.0 + 0.0

    x = torch.full((length,), -0.3, dtype=dtype)
    kernel, reference = one_kernel(zeros, x)
    for found, expected in zip(kernel(x), reference(x), strict=True):
        assert_identical(found, expected)


@pytest.mark.parametrize("reduce", [ops.amax, ops.amin], ids=["any", "all"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_comparisons_reduced_along_a_short_reversed_row(reduce, dtype):
    def flags(x, y):
        x = ops.flip(x, (0, 1))
        flag = reduce(ops.ge(x, y), (1,), True)
        return flag, ops.where(flag, x, y)

    generator = torch.Generator().manual_seed(0)
    first, second = torch.randint(-3, 4, (2, 2, 2048, 4), generator=generator).to(dtype)
    kernel, reference = one_kernel(flags, *first)
    for inputs in (first, second):
        for found, expected in zip(kernel(*inputs), reference(*inputs), strict=True):
            assert_identical(found, expected)
