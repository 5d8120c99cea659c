"""Every sample against eager: as torch runs its nodes, and again in primitives alone."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops.harness import assert_close, backward_of, in_primitives, record, run_checking_types
from tests.ops.samples import EXTREMES, SAMPLES, drawn_from

CASES = [pytest.param(s, d, id=f"{s.name}-{str(d)[6:]}") for s in SAMPLES for d in s.dtypes]
EXTREME = [pytest.param(s, id=s.name) for s in SAMPLES if s.extremes]


def assert_agrees(trace, tensors, expected):
    for form in (trace, in_primitives(trace)):
        assert_close(run_checking_types(form, tensors), expected, tensors)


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
    trace, _ = record(sample.function, sample.arguments_in(dtype))
    tensors = sample.arguments_in(dtype)
    assert_agrees(trace, tensors, tree_leaves(sample.function(*tensors)))
    assert_gradients_agree(sample, trace, tensors)


@pytest.mark.parametrize("size", [1e-6, 1e-2, 1e3])
def test_the_comparison_refuses_zeros_for_a_result_of_any_size(size):
    expected = [(torch.randn(3, 5) * size).bfloat16()]
    with pytest.raises(AssertionError, match="not close"):
        assert_close([torch.zeros_like(expected[0])], expected, expected)


@pytest.mark.parametrize("sample", EXTREME)
def test_infinities_and_nan_give_eagers_results(sample):
    tensors = sample.arguments_in(torch.float32)
    trace, _ = record(sample.function, tensors)
    for _ in range(6):
        tensors = drawn_from(EXTREMES, tensors)
        assert_agrees(trace, tensors, tree_leaves(sample.function(*tensors)))


@pytest.mark.parametrize("sample", EXTREME)
def test_kinks_ties_and_large_numbers_give_eagers_gradients(sample):
    tensors = sample.arguments_in(torch.float32)
    trace, _ = record(sample.function, tensors)
    for _ in range(4):
        assert_gradients_agree(sample, trace, drawn_from(EXTREMES[:-3], tensors))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_predicted_strides_are_torchs(sample):
    _, predictions = record(sample.function, sample.arguments_in(sample.dtypes[0]))
    assert predictions
    for overload, predicted, strides in predictions:
        steps = zip(predicted.shape, predicted.strides, strides, strict=True)
        assert all(size == 1 or ours == real for size, ours, real in steps), overload
