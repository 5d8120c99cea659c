"""A number beside bfloat16 or float16 is rounded where eager rounds it, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.ops.harness import backward_of, in_primitives, record
from tests.support import kernels
from thunderlab import ops
from thunderlab.capture.tracing import number_operands
from thunderlab.ir import Builder, TensorType, Trace, Value

HALVES = [pytest.param(torch.bfloat16, id="bfloat16"), pytest.param(torch.float16, id="float16")]
NUMBERS = (0.3, 1.001, -0.7, 0.6, 259, 2051)

# These also take a tensor in the number's place.
OPERATORS = {
    "add": lambda x, y, n: x + n,
    "radd": lambda x, y, n: n + x,
    "sub": lambda x, y, n: x - n,
    "rsub": lambda x, y, n: n - x,
    "sub from a number": lambda x, y, n: torch.sub(n, x),
    "mul": lambda x, y, n: x * n,
    "rmul": lambda x, y, n: n * x,
    "div": lambda x, y, n: x / n,
    "rdiv": lambda x, y, n: n / x,
    "div a number": lambda x, y, n: torch.div(n, x),
    "compare": lambda x, y, n: torch.stack([x < n, x <= n, x == n, n < x, n <= x, x != n]),
}
FACTORS = {
    "add alpha": lambda x, y, n: torch.add(x, y, alpha=n),
    "sub alpha": lambda x, y, n: torch.sub(x, y, alpha=n),
    "add alpha to a few": lambda x, y, n: torch.add(x[:24], y[:24], alpha=n),
    "addcmul": lambda x, y, n: torch.addcmul(x, y, x, value=n),
    "addcdiv": lambda x, y, n: torch.addcdiv(x, y, x, value=n),
}
SELECTIONS = {
    "clamp": lambda x, y, n: x.clamp(-n, n),
    "clamp_min": lambda x, y, n: x.clamp_min(n),
    "where": lambda x, y, n: torch.where(y > 0, x, n),
    "masked_fill": lambda x, y, n: x.masked_fill(y > 0, n),
    "pow": lambda x, y, n: x.abs() ** n,
    "rpow": lambda x, y, n: abs(n) ** x,
}
PARAMETERS = {
    "rsub alpha": lambda x, y, n: torch.rsub(x, y, alpha=n),
    "a number times alpha": lambda x, y, n: torch.add(x, 0.7, alpha=n),
    "from a number with alpha": lambda x, y, n: torch.rsub(x, 0.7, alpha=n),
    "lerp": lambda x, y, n: x.lerp(y, n),
    "threshold": lambda x, y, n: F.threshold(x, n, -n),
    "hardtanh": lambda x, y, n: F.hardtanh(x, -abs(n), abs(n)),
    "leaky_relu": lambda x, y, n: F.leaky_relu(x, n),
    "elu": lambda x, y, n: F.elu(x, n),
    "celu": lambda x, y, n: F.celu(x, n),
    "softplus": lambda x, y, n: F.softplus(x, abs(n), 2.1),
    "nan_to_num": lambda x, y, n: x.log().nan_to_num(n),
    "pad": lambda x, y, n: F.pad(x, (1, 1), value=n),
    "full_like": lambda x, y, n: torch.full_like(x, n) - x,
    **{f"pow {e}": lambda x, y, n, e=e: x**e for e in (2, 3, 4, 0.5, -0.5, -1, -2)},
}
EVERYTHING = OPERATORS | FACTORS | SELECTIONS | PARAMETERS
# Eager's float32 result may differ in its last bit, which now and then tips the rounding.
MAY_TIP = {"lerp", "addcmul", "elu", "celu", "softplus", "pow", "rpow"}


def operands(dtype, number):
    """Whole vectors of eager's, with elements at the rounded number to compare with it."""
    x, y = torch.randn(2, 256).to(dtype)
    x[:4], x[4:8] = number, -number
    return x.clone(), y.clone()


def differences(names, actual, expected):
    found = {}
    for name, ours, eager in zip(names, actual, expected, strict=True):
        assert ours.dtype is eager.dtype, name
        differs = (ours != eager) & ~(ours.isnan() & eager.isnan())
        if differs.sum() > (differs.numel() // 100 if name in MAY_TIP else 0):
            found[name] = int(differs.sum())
    return found


def all_of(table):
    return lambda x, y, n: [function(x, y, n) for function in table.values()]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", EVERYTHING)
def test_the_primitives_give_eagers_bits_and_so_do_their_gradients(name, dtype):
    for number in NUMBERS:
        function = lambda x, y, number=number: EVERYTHING[name](x, y, number)  # noqa: E731
        tensors = [each.requires_grad_() for each in operands(dtype, number)]
        trace, _ = record(function, tensors)
        expected, plain = function(*tensors), [each.detach() for each in tensors]
        actual = in_primitives(trace).to_callable()(*plain)
        assert not differences([name], actual, [expected]), number
        if expected.requires_grad:
            seed = torch.randn_like(expected)
            expected = torch.autograd.grad(expected, tensors, seed, materialize_grads=True)
            actual = in_primitives(backward_of(trace, [True, True])).to_callable()(*plain, seed)
            assert not differences([name, name], actual, expected), ("gradient", number)


def assert_same_bits(fast, table, x, y, n, given=None):
    actual = fast(x, y, n if given is None else given)
    assert not differences(table, actual, all_of(table)(x, y, n)), n
    assert kernels(fast)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_kernels_round_constants_as_eager_does(dtype):
    for number in (0.3, 2051):
        fast = thunderlab.jit(all_of(EVERYTHING), fallback=False)
        for _ in range(2):
            assert_same_bits(fast, EVERYTHING, *operands(dtype, number), number)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("numbers", [NUMBERS[:4], (257, 259, 2049, 2051)], ids=["float", "int"])
def test_kernels_round_varying_numbers_as_eager_does(numbers, dtype):
    table = OPERATORS | FACTORS
    fast = thunderlab.jit(all_of(table), fallback=False)
    for number in numbers:
        assert_same_bits(fast, table, *operands(dtype, number), number)
    assert thunderlab.cache_misses(fast) == 2


@pytest.mark.parametrize("dtype", HALVES)
def test_kernels_round_tensors_without_dimensions_as_eager_does(dtype):
    table = OPERATORS | SELECTIONS | {"mul a tensor": lambda x, y, n: torch.mul(n, x)}
    fast = thunderlab.jit(all_of(table), fallback=False)
    for number in NUMBERS:
        assert_same_bits(fast, table, *operands(dtype, number), torch.tensor(float(number)))


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_in_place_round_as_eager_does(dtype):
    def update(x, y, n):
        x.mul_(n).add_(y, alpha=n).sub_(n).addcdiv_(y, y, value=n).sub_(0.3).add_(y, alpha=0.1)

    fast = thunderlab.jit(update, fallback=False)
    for number in NUMBERS[:4]:
        x, y = operands(dtype, number)
        expected = x.clone()
        update(expected, y, number)
        fast(x, y, number)
        assert torch.equal(x, expected)
    assert thunderlab.cache_misses(fast) == 2


def as_on_cuda(overload, x, *args, **kwargs):
    """Runs on the CPU the primitives that CUDA tensors would get, as a kernel computes them."""
    tensors = [x, *(each for each in args if isinstance(each, torch.Tensor))]
    cuda = torch.device("cuda", 0)
    values = {t: Value(TensorType.dense(t.shape, t.dtype, cuda)) for t in tensors}
    with Builder() as builder:
        result = ops.recognise(overload, [values.get(each, each) for each in (x, *args)], kwargs)
    trace = in_primitives(Trace("cuda", tuple(values.values()), tuple(builder.nodes), (result,)))
    known = dict(zip(trace.inputs, tensors, strict=True))
    for node in trace.nodes:
        wide = [known[a].float() if type(a) is Value else a for a in node.args]
        known[node.output] = node.op.run(*wide).to(node.output.dtype)
    return known[trace.outputs[0]]


def test_cuda_keeps_a_number_in_float32_and_rounds_a_tensor():
    aten, (x, y) = torch.ops.aten, operands(torch.bfloat16, 0.3)
    wide, lone = x.float(), torch.tensor(0.3)
    for actual, expected in [
        (as_on_cuda(aten.sub.Tensor, x, 0.3), wide - 0.3),
        (as_on_cuda(aten.rsub.Scalar, x, 1.001), 1.001 - wide),
        (as_on_cuda(aten.add.Tensor, x, y, alpha=0.3), wide + y.float() * 0.3),
        (as_on_cuda(aten.mul.Tensor, x, lone), wide * lone.bfloat16().float()),
    ]:
        assert torch.equal(actual, expected.bfloat16())


def test_cuda_keeps_a_varying_number_in_float32(monkeypatch):
    monkeypatch.setattr(number_operands, "rounds_addends", lambda device: False)
    fast = thunderlab.jit(lambda x, y, n: (x - n, x.add(y, alpha=n), x.clone().add_(n)))
    for call, number in enumerate(NUMBERS[:4]):
        x, y = operands(torch.bfloat16, number)
        actual, wide = fast(x, y, number), x.float()
        expected = wide - number, wide + y.float() * number, wide + number
        if call:  # The first call's number is a constant, which takes the CPU's rule.
            assert not differences("abc", actual, [each.bfloat16() for each in expected])
    assert thunderlab.cache_misses(fast) == 2


def test_kernels_round_a_symbolic_size_as_eager_does():
    def beside_its_length(x, y):
        return all_of(OPERATORS | FACTORS)(x, y, len(x) + 1)

    fast = thunderlab.jit(beside_its_length, dynamic=True, fallback=False)
    for length in (256, 320, 512):
        x, y = (torch.randn(2, length) * 200).bfloat16().unbind()
        x, y = x.clone(), y.clone()
        assert not differences(OPERATORS | FACTORS, fast(x, y), beside_its_length(x, y))
    assert kernels(fast) and thunderlab.cache_misses(fast) == 1
