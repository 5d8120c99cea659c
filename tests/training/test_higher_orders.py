"""Each operator's gradient formulas, differentiated twice more inside one trace."""

import zlib

import pytest
import torch

import thunderlab
from tests.ops.samples import SAMPLES
from tests.support import assert_same
from thunderlab.util.trees import tensors_in

IN_DOUBLES = [each for each in SAMPLES if torch.float64 in each.dtypes]


def derivatives_of(function):
    def derivatives(*arguments):
        leaves = [each for each in arguments if each.requires_grad]
        found, results = [], tensors_in((function(*arguments),))
        for order in range(3):
            roots = [each for each in results if each is not None and each.requires_grad]
            if not roots:
                break
            total = sum((each / 4).sin().sum() for each in roots)
            results = torch.autograd.grad(total, leaves, create_graph=order < 2, allow_unused=True)
            found += [each if each is None else each.detach() for each in results]
        return found

    return derivatives


@pytest.mark.slow
@pytest.mark.parametrize("sample", IN_DOUBLES, ids=lambda sample: sample.name)
def test_three_orders_match_eager(sample):
    torch.manual_seed(zlib.crc32(sample.name.encode()))
    arguments = [
        each.requires_grad_(each.is_floating_point()) for each in sample.arguments_in(torch.float64)
    ]
    derivatives = derivatives_of(sample.function)
    try:
        expected = derivatives(*arguments)
    except RuntimeError as error:
        pytest.skip(f"eager has none: {error}")
    fast = thunderlab.jit(derivatives, executors=["torch"], fallback=False)
    fast(*arguments)
    assert_same(fast(*arguments), expected, rtol=1e-4, atol=1e-5)
    assert thunderlab.cache_hits(fast) == 1
