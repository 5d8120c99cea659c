import math

import pytest
import torch

from thunderlab.recording import finite


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("shape", [(), (37,), (70, 90), (3, 50, 41), (9000,)])
def test_the_scan_reads_what_torch_would(shape, bad):
    finite.scanner.cache_clear()  # Another test may have taken the C compiler away.
    extremes = torch.tensor([torch.finfo().max, -torch.finfo().max, 1e-44])
    assert finite.are_plainly_finite([extremes, torch.randn(shape)], [torch.randn(shape)])
    count = math.prod(shape)
    for at in {0, count - 1, *torch.randint(count, (200,)).tolist()}:
        tensor = torch.randn(count + 1)[1:].view(shape)
        tensor.view(-1)[at] = bad
        assert not finite.are_plainly_finite([extremes, tensor], [])
        expected = finite.diagonal(tensor).isfinite().all()
        assert finite.are_plainly_finite([extremes], [tensor]) == expected


@pytest.mark.parametrize("tensor", [torch.ones(4).half(), torch.ones(4, 3).T], ids=["half", "T"])
def test_the_scan_leaves_other_tensors_to_torch(tensor):
    assert not finite.are_plainly_finite([tensor], []) and finite.are_finite([tensor])
