"""Every sample against eager: as torch runs its nodes, and again in primitives alone."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops.harness import backward_of, in_primitives, record, run_checking_types
from tests.ops.samples import EXTREMES, SAMPLES, random

TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
CASES = [pytest.param(s, d, id=f"{s.name}-{str(d)[6:]}") for s in SAMPLES for d in s.dtypes]
EXTREME = [pytest.param(s, id=s.name) for s in SAMPLES if s.extremes]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def arguments_of(sample, dtype):
    return [each(dtype) if callable(each) else random(each, dtype) for each in sample.arguments]


def assert_agrees(trace, tensors, expected):
    lowest = max(TOLERANCES.get(t.dtype, 0) for t in (*tensors, *expected))
    for form in (trace, in_primitives(trace)):
        for actual, wanted in zip(run_checking_types(form, tensors), expected, strict=True):
            tolerance = lowest if wanted.is_floating_point() else 0
            scale = max(wanted.double().nan_to_num(0, 0, 0).abs().median().item(), 1)
            torch.testing.assert_close(
                actual, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )


def assert_gradients_agree(sample, trace, tensors):
    differentiable = [t.is_floating_point() for t in tensors]
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    results = [y for y in tree_leaves(sample.function(*leaves)) if y.is_floating_point()]
    seeds = [torch.randn_like(y) for y in results]
    if live := [(y, seed) for y, seed in zip(results, seeds, strict=True) if y.requires_grad]:
        outputs, live_seeds = zip(*live, strict=True)
        sources = [leaf for leaf in leaves if leaf.requires_grad]
        expected = torch.autograd.grad(outputs, sources, live_seeds, materialize_grads=True)
        assert_agrees(backward_of(trace, differentiable), tensors + seeds, expected)


@pytest.mark.parametrize(("sample", "dtype"), CASES)
def test_results_and_gradients_are_eagers(sample, dtype):
    trace, _ = record(sample.function, arguments_of(sample, dtype))
    tensors = arguments_of(sample, dtype)
    assert_agrees(trace, tensors, tree_leaves(sample.function(*tensors)))
    assert_gradients_agree(sample, trace, tensors)


def drawn_from(numbers, tensors):
    return [t.copy_(torch.tensor(numbers)[torch.randint(len(numbers), t.shape)]) for t in tensors]


@pytest.mark.parametrize("sample", EXTREME)
def test_infinities_and_nan_give_eagers_results(sample):
    tensors = arguments_of(sample, torch.float32)
    trace, _ = record(sample.function, tensors)
    for _ in range(6):
        tensors = drawn_from(EXTREMES, tensors)
        assert_agrees(trace, tensors, tree_leaves(sample.function(*tensors)))


@pytest.mark.parametrize("sample", EXTREME)
def test_kinks_ties_and_large_numbers_give_eagers_gradients(sample):
    tensors = arguments_of(sample, torch.float32)
    trace, _ = record(sample.function, tensors)
    for _ in range(4):
        assert_gradients_agree(sample, trace, drawn_from(EXTREMES[:-3], tensors))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_predicted_strides_are_torchs(sample):
    _, predictions = record(sample.function, arguments_of(sample, sample.dtypes[0]))
    assert predictions
    for overload, predicted, strides in predictions:
        steps = zip(predicted.shape, predicted.strides, strides, strict=True)
        assert all(size == 1 or ours == real for size, ours, real in steps), overload
