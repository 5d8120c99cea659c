import math

import pytest
import torch

from thunderlab.recording import finite


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("shape", [(), (37,), (70, 90), (3, 50, 41), (9000,)])
def test_the_scan_reads_what_torch_would(shape, bad):
    finite.scanner.cache_clear()  # Another test may have taken the C compiler away.
    extremes = torch.tensor([torch.finfo().max, -torch.finfo().max, 1e-44])
    assert finite.scans_as_finite([extremes, torch.randn(shape)], [torch.randn(shape)])
    count = math.prod(shape)
    for at in {0, count - 1, *torch.randint(count, (200,)).tolist()}:
        tensor = torch.randn(count + 1)[1:].view(shape)
        tensor.view(-1)[at] = bad
        assert not finite.scans_as_finite([extremes, tensor], [])
        expected = finite.diagonal(tensor).isfinite().all()
        assert finite.scans_as_finite([extremes], [tensor]) == expected


def test_the_scan_leaves_other_tensors_to_torch():
    plain = torch.ones(4, 3)
    assert finite.can_scan([plain, plain[1:]])
    others = plain.half(), plain.T, plain[:0], plain.to("meta"), plain.to_sparse()
    for other in (*others, torch.nested.as_nested_tensor([plain]), 1.0):
        assert not finite.can_scan([plain, other])
    assert finite.are_finite([plain.half()]) and finite.are_finite([plain.T])
