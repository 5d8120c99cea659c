"""A name that makes a real executor skip one region."""

import pytest
import torch

import thunderlab
from tests.gpu.support import assert_matches, kernels_of, with_gradients
from thunderlab.executors.skipping import skip_name


def two_regions(x, weight):
    return ((x.sin() * 2) @ weight).tanh() + 1


def test_c_skips_the_named_region_at_its_sizes_only():
    def compiled(rows, *skips):
        fast = thunderlab.jit(two_regions, executors=["c", *skips], fallback=False)
        for _ in range(2):
            inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 4), (4, 3))]
            expected = with_gradients(two_regions(*inputs), inputs)
            assert_matches(with_gradients(fast(*inputs), inputs), expected)
        return [skip_name(kernel) for kernel in kernels_of(fast, "c")]

    first, *others, last = compiled(5)
    assert others and compiled(5, first, last) == others
    assert len(compiled(6, first, last)) == len(others) + 2


@pytest.mark.parametrize("name", ["tpu-0123abcd", "c-0123", "c-"])
def test_a_mistyped_name_is_refused(name):
    with pytest.raises(ValueError, match="unknown executor"):
        thunderlab.jit(two_regions, executors=["c", name])
