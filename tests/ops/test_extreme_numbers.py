"""Python numbers at the ends of their range give eager's result, or eager's error."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Truncating", "ignore:var")

X = torch.tensor([0.0, -1.0, 2.0, -2.0, math.inf, 1e-30, 1e30])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ArithmeticError, RuntimeError, TypeError, ValueError, IndexError) as error:
        return type(error).__name__


def assert_same_outcomes(function, *calls):
    fast = thunderlab.jit(function)
    for arguments in calls:
        actual, expected = outcome(fast, *arguments), outcome(function, *arguments)
        assert_same(actual, expected)
        if type(expected) is float:
            assert repr(actual) == repr(expected)
    return fast


USES = {
    "exponent": lambda x, n: x**n,
    "base": lambda x, n: n**x,
    "operand": lambda x, n: torch.stack([x + n, n - x, x * n, x / n, n / x, x < n, x == n]),
    "alpha": lambda x, n: torch.add(x, x.flip(0), alpha=n),
    "alpha beside a number": lambda x, n: torch.add(x, 1e-30, alpha=n),
    "a number beside alpha": lambda x, n: torch.add(x, n, alpha=1e-30),
    "value": lambda x, n: torch.addcmul(x, x, x.flip(0), value=n),
    "weight": lambda x, n: x.lerp(x.flip(0), n),
    "beta": lambda x, n: torch.addmm(x[None], x[None, 1:3], x.new_ones(2, 7), beta=n),
    "product's alpha": lambda x, n: torch.addmm(x[1], x[:, None], x.new_ones(1, 2), alpha=n),
    "bound": lambda x, n: x.clamp(max=n),
    "filler": lambda x, n: x.masked_fill(x > 0, n),
    "choice": lambda x, n: torch.where(x > 0, x, n),
    "slope": lambda x, n: F.leaky_relu(x, n),
    "elu": lambda x, n: F.elu(x, n),
    "celu": lambda x, n: F.celu(x, n),
    "softplus": lambda x, n: F.softplus(x, n),
    "threshold": lambda x, n: F.threshold(x, n, 5),
    "eps": lambda x, n: F.layer_norm(x[:4], (4,), eps=abs(n)),
    "delta": lambda x, n: F.huber_loss(x, x.flip(0), reduction="none", delta=n),
    "smoothing": lambda x, n: F.smooth_l1_loss(x, x.flip(0), reduction="none", beta=n),
    "step": lambda x, n: x[::n],
    "later step": lambda x, n: x[2::n],
    "bounds of a slice": lambda x, n: torch.cat([x[-n:n], x[n:]]),
    "diagonal": lambda x, n: torch.cat([x.expand(3, 7).tril(n), x.expand(3, 7).triu(n)]),
    "shift": lambda x, n: x.roll(n),
    "integers": lambda x, n: torch.stack(
        [x.sign().long() + n, x.sign().long() * n, x.sign().int() < n]
    ),
    "correction": lambda x, n: x[:4].var(correction=-n),
}
EXTREMES = (
    1e-50,
    1e-42,
    1e39,
    -1e300,
    2 + 1e-10,
    2**31 + 5,
    2**63 - 1,
    2**63,
    -(2**63),
    2**70,
    math.inf,
    math.nan,
)
QUICK = ("exponent", "beta", "alpha", "step")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in USES]
)
def test_a_constant(name):
    for number in EXTREMES:
        function = lambda x, number=number: USES[name](x, number) * 1  # noqa: E731
        assert_same_outcomes(function, (X,), (X.flip(0),))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in USES]
)
def test_a_varying_number(name):
    for number in EXTREMES:
        usual = (2, 3, 4) if type(number) is int else (1.5, 2.5, 3.5)
        function = lambda x, n: USES[name](x, n) * 1  # noqa: E731
        assert_same_outcomes(function, *[(X, n) for n in (*usual, number, usual[0])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_factor_read_from_a_tensor_overflows_as_in_eager(dtype):
    def scaled(x, alpha):
        return x.add(x, alpha=alpha.item())

    alphas = torch.tensor([1.5, 2.5, 7e4, 1e39, 3.5], dtype=torch.float64)
    assert_same_outcomes(scaled, *[(X[:4].to(dtype), alpha) for alpha in alphas])


ARITHMETIC = {
    "sum": lambda a, b: a + b,
    "difference": lambda a, b: a - b - b,
    "negation": lambda a, b: -b,
    "doubling": lambda a, b: [b := b + b for _ in range(12)][-1],
    "product": lambda a, b: a * b,
    "quotient": lambda a, b: a / b,
    "inverse quotient": lambda a, b: b / a,
    "floor": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "power": lambda a, b: b**a,
    "unused quotient": lambda a, b: (a / b, a)[1],
    "comparison": lambda a, b: (b > 2.0**53, a + b > 0),
    "into a tensor": lambda a, b: X * (b + b),
    "root": lambda a, b: math.sqrt(b),
}
INTEGERS = [
    (-1, 2),
    (-2, 3),
    (-3, 5),
    (2, 3),
    (3, 0),
    (-1, 0),
    (3, 2**53 - 1),
    (3, 2**53 + 1),
    (3, 2**62 + 1),
    (2, 2**63 - 1),
    (1, -(2**63)),
    (2, 7),
]
FLOATS = [
    (0.5, 2.0),
    (1.5, 3.0),
    (2.5, 5.0),
    (1.5, 0.0),
    (-1.0, -0.0),
    (0.5, -4.0),
    (2.0, 1e308),
    (0.0, math.nan),
    (2.0, math.inf),
    (0.5, 7.0),
]


@pytest.mark.parametrize("pairs", [INTEGERS, FLOATS], ids=["int", "float"])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_varying_numbers_is_pythons(name, pairs):
    function, dtype = ARITHMETIC[name], torch.int64 if pairs is INTEGERS else torch.float64
    for odd in pairs[3:]:
        calls = [*pairs[:3], odd]
        assert_same_outcomes(function, *calls)
        tensors = [torch.tensor(pair, dtype=dtype).unbind() for pair in calls]
        assert_same_outcomes(lambda a, b: function(a.item(), b.item()), *tensors)


def test_ordinary_integers_from_tensors_need_one_capture():
    def accuracy(right, wrong):
        return right.item() / (right.item() + wrong.item() + 1)

    calls = [(torch.tensor(n), torch.tensor(10**n)) for n in range(1, 12)]
    assert thunderlab.cache_misses(assert_same_outcomes(accuracy, *calls)) == 1
