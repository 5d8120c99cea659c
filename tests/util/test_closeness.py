import math

import pytest
import torch

from thunderlab.util.closeness import compare

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_rounding_passes_and_five_percent_fails_at_any_scale(dtype, scale):
    x = sample(64, 64).to(dtype)
    stepwise = (x.sigmoid() * x + x) * scale
    at_once = ((x.double().sigmoid() + 1) * x.double() * scale).to(dtype)
    assert compare(at_once, stepwise).matches
    wrong = compare(at_once * 1.05, stepwise)
    assert not wrong.matches
    assert wrong.error == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scales_whose_squares_are_out_of_range(scale):
    x = sample(64).float() * scale
    assert compare(x * (1 + 1e-6), x).matches
    wrong = compare(x * 1.05, x)
    assert wrong.error == pytest.approx(0.05, rel=1e-3)
    assert wrong.largest_difference / float(x.abs().max()) == pytest.approx(0.05, rel=1e-3)


def test_one_wrong_element_among_many_is_found():
    expected = sample(100_000).bfloat16()
    actual = expected.clone()
    actual[-1] += 1
    assert not compare(actual, expected).matches


def test_nans_and_infinities_must_be_in_the_same_places():
    expected = torch.tensor([math.nan, math.inf, -math.inf, 1.0])
    assert compare(expected.clone(), expected).error == 0
    for position, value in enumerate([0.0, -math.inf, math.nan, math.inf]):
        actual = expected.clone()
        actual[position] = value
        assert "NaN or infinite" in compare(actual, expected).description
    assert not compare(torch.tensor([math.nan, math.inf, -math.inf, 1.1]), expected).matches


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_mask_of_extreme_values_hides_no_error(dtype):
    expected = torch.tensor([torch.finfo(dtype).min, 1.0], dtype=dtype)
    assert not compare(torch.tensor([torch.finfo(dtype).min, 1.1], dtype=dtype), expected).matches
    assert not compare(torch.tensor([0.0, 1.0], dtype=dtype), expected).matches


def test_integers_are_exact():
    assert compare(torch.arange(5), torch.arange(5)).matches
    result = compare(torch.tensor([10**9, 1]), torch.tensor([10**9 + 1, 1]))
    assert (result.matches, result.description) == (False, "1 of 2 elements differ")


def test_the_worst_tensor_is_named():
    x = sample(4)
    result = compare([x, {"loss": x * 2}, None], (x, {"loss": x}, None))
    assert result.path == (1, "loss")
    assert result.description.startswith("[1]['loss']: relative error 1")


@pytest.mark.parametrize("actual", [torch.ones(1), torch.ones(2).double(), None, [torch.ones(2)]])
def test_another_form_is_a_mismatch(actual):
    assert "was expected" in compare(actual, torch.ones(2)).description


def test_zeros_have_no_scale_unless_one_is_given():
    noise, zeros = sample(8).float() * 1e-9, torch.zeros(8)
    assert not compare(noise, zeros).matches
    assert compare(noise, zeros, floor=1.0).matches


def test_a_rerun_excuses_noise_but_not_a_fault():
    first, second, third = sample(3, 100).float() * 1e-9
    assert not compare([first], [second]).matches
    assert compare([first], [second], rerun=[third]).matches
    assert not compare([first + 1e-6], [second], rerun=[third]).matches


def test_precision_widens_the_tolerance_of_floats_only():
    x = sample(16).float()
    assert not compare(x.bfloat16().float(), x).matches
    assert compare(x.bfloat16().float(), x, precision=torch.bfloat16).matches


def test_complex_sparse_and_empty_tensors():
    z = torch.complex(sample(4), sample(4))
    assert compare(z.conj(), z.conj().resolve_conj()).matches
    assert not compare(z.conj(), z).matches
    assert not compare(torch.eye(3).to_sparse(), (2 * torch.eye(3)).to_sparse()).matches
    assert compare(torch.ones(0, 3), torch.ones(0, 3)).matches
