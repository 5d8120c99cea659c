"""What the user asked of a part of the program holds, whatever is compiled around it."""

import pytest
import torch
from torch import nn

import thunderlab
from thunderlab import ops
from thunderlab.ir import rewrite


def sine_to_cosine(trace):
    return rewrite(trace, {ops.sin: lambda node: ops.cos(*node.args)}, name="sine_to_cosine")


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()

    def generate(self, x):
        return self(x)


def uncapturable(x):
    x.detach().numpy()
    return x


INNER = {
    "function": lambda **options: thunderlab.jit(lambda x: x.sin(), **options),
    "module": lambda **options: thunderlab.jit(Sine(), **options),
    "forward": lambda **options: thunderlab.jit(Sine(), **options).forward,
    "twice": lambda **options: thunderlab.jit(thunderlab.jit(Sine(), **options)),
}


@pytest.mark.parametrize("kind", INNER)
@pytest.mark.parametrize("before", [torch.clone, uncapturable])
def test_an_inner_transform_holds_and_stays_inside(kind, before):
    inner = INNER[kind](transforms=[sine_to_cosine])
    outer = thunderlab.jit(lambda x: inner(before(x)).sin(), fallback=before is uncapturable)
    for x in torch.randn(2, 5):
        torch.testing.assert_close(outer(x), x.cos().sin())
    assert thunderlab.cache_hits(inner) == 1


@pytest.mark.parametrize("method", ["__call__", "forward", "generate"])
def test_a_transform_that_is_switched_on_later_reaches_the_outer_call(method):
    inner, x = thunderlab.jit(Sine()), torch.randn(5)
    outer = thunderlab.jit(lambda x: getattr(inner, method)(x) * 2, fallback=False)
    torch.testing.assert_close(outer(x), x.sin() * 2)
    assert thunderlab.cache_misses(inner) == 0
    thunderlab.set_transforms(inner, [sine_to_cosine])
    torch.testing.assert_close(outer(x), x.cos() * 2)


def test_a_transformed_function_may_call_itself():
    def repeated(x, count):
        return fast(x.sin(), count - 1) if count else x

    fast, x = thunderlab.jit(repeated, transforms=[sine_to_cosine]), torch.randn(5)
    torch.testing.assert_close(fast(x, 2), x.cos().cos())


def test_inner_strictness_and_check_hold():
    strict, x = thunderlab.jit(uncapturable, fallback=False), torch.randn(5)
    for outer in (thunderlab.jit(lambda x: strict(x + 1)), thunderlab.jit(strict)):
        with pytest.raises(RuntimeError, match="does not compile `uncapturable`"):
            outer(x)
    checked = thunderlab.jit(Sine(), check=True)
    thunderlab.jit(lambda x: checked(x) + 1)(x)
    assert thunderlab.cache_misses(checked) == 1


@pytest.mark.parametrize("before", [torch.clone, uncapturable])
def test_autocast_leaves_a_disabled_block_in_f32(before):
    layer = nn.Linear(32, 32)

    def program(x):
        x = before(x)
        with torch.autocast("cpu", enabled=False):
            exact = layer(x)
        return exact, layer(x)

    fast = thunderlab.jit(program, transforms=["autocast"])
    for x in torch.randn(2, 4, 32):
        exact, rounded = fast(x)
        torch.testing.assert_close(exact, layer(x))
        assert 1e-4 < (rounded - exact).abs().max() < 0.05


@pytest.mark.parametrize("name", ["int8", "autocast"])
def test_check_accepts_the_rounding_that_was_asked_for_and_nothing_else(name):
    model, x = nn.Sequential(nn.Linear(64, 64), Sine()), torch.randn(4, 64)
    found = thunderlab.jit(model, transforms=[name], check=True)(x)
    assert 1e-4 < (found - model(x)).abs().max() < 0.05
    with pytest.raises(RuntimeError, match="differs from eager"):
        thunderlab.jit(model, transforms=[name, sine_to_cosine], check=True)(x)
