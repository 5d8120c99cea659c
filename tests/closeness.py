"""Comparisons at each tensor's own scale, which use nothing of thunderlab's."""

import torch


def peak_of(tensor):
    """The largest magnitude, apart from infinities and the extremes that masks are filled with."""
    sizes = tensor.detach().abs()
    ordinary = sizes[sizes < torch.finfo(tensor.dtype).max / 2]
    return ordinary.max().item() if ordinary.numel() else 0.0


def assert_close_at_own_scale(actual, expected, tolerance):
    """Both the largest error and the error's norm are within `tolerance` of the tensor's own."""
    if expected is None or not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    peak = max(peak_of(expected), torch.finfo(expected.dtype).tiny)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    ordinary = expected.abs() <= peak
    torch.testing.assert_close(
        actual[~ordinary], expected[~ordinary], rtol=tolerance, atol=0, equal_nan=True
    )
    actual, expected = (each.detach()[ordinary].double() / peak for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    assert (actual - expected).norm() <= tolerance * max(expected.norm(), 1)


def assert_gradients_close(actual, expected, check, noise=1e-6):
    """Calls `check` on each pair of gradients.

    One below `noise` times the largest is zero but for rounding, as that of a key's bias is. It has
    no scale of its own, so ours only has to be as near to it as that.
    """
    limit = noise * max((peak_of(each) for each in expected if each is not None), default=0)
    for ours, eager in zip(actual, expected, strict=True):
        if eager is None:
            assert ours is None
        elif 0 < peak_of(eager) < limit:
            torch.testing.assert_close(ours, eager, rtol=0, atol=limit)
        else:
            check(ours, eager)
