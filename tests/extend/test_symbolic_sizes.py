"""Patterns, replacements and conditions, where one compilation serves many shapes."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.extend.support import assert_agrees, counted, gated, swiglu, swiglu_backward
from tests.support import kernels
from thunderlab import extend

pytestmark = pytest.mark.filterwarnings("error:thunderlab")


def dynamic(function, **options):
    return thunderlab.jit(function, fallback=False, dynamic=True, **{"executors": []} | options)


@pytest.mark.parametrize("backward", [None, swiglu_backward])
def test_one_compilation_runs_the_kernel_on_every_size(backward):
    kernel = counted(swiglu)
    extend.executor(swiglu, kernel, backward=backward, name="mine")
    fast = dynamic(gated, executors=["mine", "default"])
    for rows, width in ((4, 6), (7, 6), (3, 9)):
        kernel.calls = 0
        assert_agrees(fast, gated, (rows, width), (width, width))
        assert kernel.calls >= 3
    assert thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize(
    "pattern",
    [lambda x: x.reshape(x.shape[1], -1).sin().sum(0), lambda x: x.cumsum(1).exp()],
)
def test_patterns_that_spell_out_sizes_or_are_opaque(pattern):
    extend.executor(pattern, pattern, name="mine")
    fast = dynamic(pattern, executors=["mine"])
    for shape in ((4, 6), (5, 3)):
        assert_agrees(fast, pattern, shape)
    assert kernels(fast, "mine") and thunderlab.cache_misses(fast) == 1


def test_a_number_is_not_mistaken_for_a_size():
    extend.transform(lambda x: x[: x.shape[0] - 1].exp(), lambda x: x[1:] * 0, name="mine")
    program = lambda x: x[:3].exp()  # noqa: E731
    fast = dynamic(program, transforms=["mine"])
    fast(torch.randn(4, 2))
    assert_agrees(fast, program, (6, 2))


def test_a_kernel_is_tried_and_its_condition_asked_for_each_size():
    def without_the_tail(a, b):
        return swiglu(a, b) * (torch.arange(len(a)) < len(a) // 4 * 4)

    extend.executor(swiglu, without_the_tail, name="careful", when=lambda a, b: len(a) % 4 == 0)
    extend.executor(swiglu, without_the_tail, name="careless")
    careful, careless = (dynamic(swiglu, executors=[name]) for name in ("careful", "careless"))
    for fast, size in ((careful, 8), (careful, 10), (careless, 8)):
        assert_agrees(fast, swiglu, size, size)
    with pytest.warns(RuntimeWarning, match="dropped careless"):
        assert_agrees(careless, swiglu, 10, 10)
    assert thunderlab.cache_misses(careful) == thunderlab.cache_misses(careless) == 1


def test_a_replacement_keeps_its_sizes_symbolic_and_its_branches_guarded():
    def replacement(x):
        flat = x.reshape(x.numel()).flip(0).view(x.shape)
        return flat * 2 if x.shape[0] > 5 else flat

    extend.transform(F.gelu, replacement, name="mine")
    fast = dynamic(lambda x: F.gelu(x) + 1, transforms=["mine"])
    for shape, misses in (((3, 4), 1), ((5, 7), 1), ((8, 7), 2), ((9, 2), 2)):
        assert_agrees(fast, lambda x: replacement(x) + 1, shape)
        assert thunderlab.cache_misses(fast) == misses


def test_a_transform_applies_at_just_the_sizes_that_its_condition_accepts():
    extend.transform(F.gelu, lambda x: x.relu(), name="mine", when=lambda x: x.shape[0] > 5)
    fast = dynamic(lambda x: F.gelu(x), transforms=["mine"])
    for size in (7, 4, 9, 3):
        assert_agrees(fast, F.relu if size > 5 else F.gelu, size)
    assert thunderlab.cache_misses(fast) == 2
