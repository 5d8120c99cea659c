"""One C kernel serves every size."""

import pytest
import torch

from tests.executors.fusing import assert_identical, fused, kernels
from tests.executors.symbolic_regions import SymbolicTrace
from thunderlab import ops
from thunderlab.executors import c
from thunderlab.executors.kernel.prebuilt import CountedReference
from thunderlab.ir import Builder, ShapeEnv, Sizes, TensorType, Trace, Value

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def handed_to_torch(monkeypatch):
    """The launches that torch ran in a kernel's place. A test that expects some clears them."""
    launches, in_torch = [], CountedReference.__call__

    def noting(reference, *inputs):
        launches.append(inputs)
        return in_torch(reference, *inputs)

    monkeypatch.setattr(CountedReference, "__call__", noting)
    yield launches
    assert not launches


def check_seed(seed, steps=14):
    program = SymbolicTrace(seed, steps)
    version = program.shape_env.version
    result = fused(program.trace)
    assert program.shape_env.version == version
    assert not [d for d in result.decisions if "failed to build" in d.reason]
    run, launches = result.to_callable(), 0
    for _ in range(5):
        if (sizes := program.other_sizes()) is None:
            break
        with sizes:
            found = run(*[program.tensors[x] for x in program.trace.inputs])
        launches += len(kernels(result))
        for value, tensor in zip(program.trace.outputs, found, strict=True):
            expected = program.tensors[value]
            inexact = value in program.inexact
            tolerance = 1e-5 * max(1, expected.abs().max().item()) if inexact else 0
            torch.testing.assert_close(tensor, expected, rtol=0, atol=tolerance)
    return launches


def test_random_regions_agree_with_torch_at_other_sizes():
    assert sum(check_seed(seed) for seed in range(8)) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 400, 50))
def test_many_random_regions(first):
    assert sum(check_seed(seed, 8 + seed % 25) for seed in range(first, first + 50)) >= 250


def symbolic(function, *shapes, dtype=torch.float32, hint=3):
    """A fused trace and the plain one. Names in shapes are symbols, as is a last argument."""
    shape_env = ShapeEnv()
    names = dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str))
    symbols = {name: shape_env.symbol(name, hint, low=0) for name in names}
    number = shape_env.symbol("number", hint)
    shape_env.close()
    shapes = [[symbols.get(size, size) for size in shape] for shape in shapes]
    inputs = tuple(Value(TensorType.dense(shape, dtype, CPU)) for shape in shapes)
    with Builder() as builder:
        results = function(*inputs, number)
    trace = Trace("example", inputs, tuple(builder.nodes), tuple(results))
    version, result = shape_env.version, fused(trace)
    assert shape_env.version == version
    assert len(result.nodes) == len(kernels(result))
    return result, trace


def softmax(x, _):
    powers = ops.exp(x - ops.amax(x, (1,), True))
    return [powers / ops.sum(powers, (1,), True)]


def test_rows_far_longer_than_at_capture_leave_the_stack():
    result, _ = symbolic(softmax, ("rows", "length"))
    assert len(kernels(result)) == 1
    for rows, length in ((1, 1), (3, 15), (900, 37), (5, 2049), (2, 3_000_000)):
        x = torch.randn(rows, length)
        with Sizes(rows=rows, length=length):
            (found,) = result.to_callable()(x)
        torch.testing.assert_close(found, x.double().softmax(1).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("shape", "dims"), [(("n",), (0,)), (("n", 4), (0,)), (("n", 24), (0,)), (("n", "m"), (0,))]
)
def test_long_sums_stay_accurate_on_any_number_of_threads(shape, dims):
    result, _ = symbolic(lambda x, _: [ops.sum(x, dims, False)], shape)
    sizes, threads = Sizes(n=300_000, m=9), torch.get_num_threads()
    x = torch.full([sizes.get(size, size) for size in shape], 0.1)
    with sizes:
        (found,) = result.to_callable()(x)
        torch.set_num_threads(3)
        try:
            assert_identical(result.to_callable()(x)[0], found)
        finally:
            torch.set_num_threads(threads)
    torch.testing.assert_close(found, x.double().sum(dims).float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_symbolic_operand_is_converted_as_a_python_number_is(dtype):
    result, _ = symbolic(lambda x, n: [x * n, x + n // 3, x * (n % 4)], ("size",), dtype=dtype)
    x = torch.arange(-20, 21).to(dtype)
    wide = x.float() if dtype is torch.bfloat16 else x
    for n in (-7, 0, 257, 100_003):
        with Sizes(size=len(x), number=n):
            found = result.to_callable()(x)
        for tensor, expected in zip(found, (wide * n, wide + n // 3, wide * (n % 4)), strict=True):
            assert_identical(tensor, expected.to(dtype))


def test_torch_takes_empty_tensors_and_numbers_beyond_64_bits(handed_to_torch):
    result, _ = symbolic(lambda x, n: [ops.sum(x * n, (0,), False)], ("rows", 5))
    with Sizes(rows=0, number=2):
        assert_identical(result.to_callable()(torch.ones(0, 5))[0], torch.zeros(5))
    with Sizes(rows=1, number=2**63):
        assert_identical(result.to_callable()(torch.ones(1, 5))[0], torch.ones(5) * 2**63)
    assert len(handed_to_torch) == 2
    handed_to_torch.clear()


def test_an_input_in_another_layout_is_copied():
    result, _ = symbolic(softmax, ("rows", "length"))
    x = torch.randn(9, 4).t()
    with Sizes(rows=4, length=9):
        torch.testing.assert_close(result.to_callable()(x)[0], x.softmax(1))


def test_source_names_its_sizes_and_ignores_the_first_call(monkeypatch):
    def source(hint):
        monkeypatch.setattr(c.EXECUTOR, "_candidates", type(c.EXECUTOR._candidates)())
        return kernels(symbolic(softmax, ("rows", "länge"), hint=hint)[0])[0].sources["c"]

    assert source(2) == source(5000)
    assert "long size_rows" in source(2) and source(2).isascii()


def test_regions_that_differ_only_in_their_symbols_get_their_own_kernels():
    x = torch.randn(3, 5)
    for shape in (("p", "q"), ("q", "p")):
        result, _ = symbolic(lambda x, _: [x / x.shape[0]], shape)
        with Sizes(zip(shape, x.shape, strict=True)):
            assert_identical(result.to_callable()(x)[0], x / 3)
