import pytest
import torch

from tests.executors.gemm.support import (
    assert_near,
    check,
    claimed,
    force,
    kernels_of,
    laid_out,
    traced,
    with_one_thread_and_three,
)
from thunderlab import ops

ROWS, WIDTH = 7001, 41


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


@pytest.fixture
def lookup():
    index = torch.randint(ROWS, (3, 50))
    index[0, :9], index[1, 0], index[2, 0] = 5, 0, ROWS - 1
    return laid_out((3, 50, WIDTH), "transposed"), index


@with_one_thread_and_three
@pytest.mark.parametrize("padding", [-1, 5])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_one_lookup(lookup, padding, dtype):
    grad, index = lookup
    check(lambda *tensors: ops.embedding_backward(*tensors, ROWS, padding), grad, index.to(dtype))


def tied_terms(grad, index, logits_grad, hidden):
    product = ops.matmul(ops.permute(logits_grad, (1, 0)), hidden)
    return product, *(ops.embedding_backward(grad, index, ROWS, padding) for padding in (5, 0))


@with_one_thread_and_three
def test_a_tied_weights_terms_share_one_table(lookup):
    def total(*tensors):
        product, first, second = tied_terms(*tensors)
        return first + product + second

    check(total, *lookup, torch.randn(6, ROWS), torch.randn(6, WIDTH))


def test_a_term_that_is_needed_elsewhere_is_not_overwritten(lookup):
    def totals(*tensors):
        product, first, second = tied_terms(*tensors)
        return product, product + (first + second)

    tensors = *lookup, torch.randn(6, ROWS), torch.randn(6, WIDTH)
    trace = claimed(totals, *tensors)
    assert len(kernels_of(trace)) == 2
    expected = traced(totals, *tensors).to_callable()(*tensors)
    for result, each in zip(trace.to_callable()(*tensors), expected, strict=True):
        assert_near(result, each)
