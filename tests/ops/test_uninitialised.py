"""Under deterministic algorithms, eager fills new memory so that a read of it shows."""

import pytest
import torch

import thunderlab


@pytest.fixture
def restored_flags():
    yield
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


def unwritten(x):
    partly = x.new_empty(2, 3)
    partly[0] = x
    return (
        partly,
        torch.empty_like(x) + x,
        torch.empty(3),
        torch.empty(3, dtype=x.dtype),
        torch.empty_like(x, dtype=torch.int16),
        x.new_empty(2, dtype=torch.float64),
        x.new_empty_strided((2, 2), (1, 2)),
    )


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_empty_is_filled_as_in_eager(dtype, restored_flags):
    fast = thunderlab.jit(unwritten, fallback=False)
    fast(torch.zeros(3, dtype=dtype))
    torch.use_deterministic_algorithms(True)
    for _ in range(2):
        x = torch.randint(2, (3,)).to(dtype)
        torch.testing.assert_close(fast(x), unwritten(x), equal_nan=True)
    assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (2, 1)
