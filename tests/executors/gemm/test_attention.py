import random

import pytest
import torch

from tests.executors.gemm.support import (
    assert_near,
    check,
    claimed,
    force,
    kernels_of,
    laid_out,
    with_one_thread_and_three,
)
from thunderlab import ops
from thunderlab.report.profile.roofline import flops

DTYPES = [torch.float32, torch.bfloat16]
LAYOUTS = ["contiguous", "padded", "transposed", "strided", "reversed"]


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


def random_problem(choose, dtype, same_depth):
    batch, key_heads, group = choose([1, 2]), choose([1, 2]), choose([1, 3])
    queries, keys = choose([1, 7, 64, 65, 150]), choose([1, 9, 66, 67, 200])
    depth = choose([1, 8, 21, 64, 80])
    value_depth = depth if same_depth else choose([depth, 5, 33])
    shapes = [
        (batch, key_heads * group, queries, depth),
        (batch, key_heads, keys, depth),
        (batch, key_heads, keys, value_depth),
    ]
    causal = choose([False, True])
    if not causal and choose([False, True, True]):
        shapes.append(tuple(choose([1, size]) for size in (*shapes[0][:3], keys)))
    tensors = [laid_out(shape, choose(LAYOUTS), dtype) for shape in shapes]
    if len(tensors) == 4:
        tensors[3].masked_fill_(torch.rand(shapes[3]) < 0.3, -torch.inf)
    return tensors, causal, 0.3 if causal else choose([0.3, -0.2])


@pytest.mark.parametrize("dtype", DTYPES)
@with_one_thread_and_three
def test_random_attention(dtype):
    choose = random.Random(2).choice
    for _ in range(40):
        tensors, *settings = random_problem(choose, dtype, same_depth=False)
        check(lambda q, k, v, mask=None, s=settings: ops.attention(q, k, v, mask, *s), *tensors)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@with_one_thread_and_three
def test_random_gradients(dtype, tolerance):
    choose = random.Random(3).choice
    for _ in range(30):
        tensors, causal, scale = random_problem(choose, dtype, same_depth=True)
        grad = laid_out(tensors[0].shape, choose(LAYOUTS), dtype)

        def step(grad, q, k, v, mask=None, settings=(causal, scale)):
            result, totals = ops.attention_forward(q, k, v, mask, *settings)
            return result, ops.attention_backward(grad, q, k, v, result, totals, mask, *settings)

        trace = claimed(step, grad, *tensors)
        assert len(kernels_of(trace)) == len(trace.nodes) == 2
        results = trace.to_callable()(grad, *tensors)
        q, k, v, mask, *_ = *(t.double().contiguous().requires_grad_() for t in tensors), None
        exact = ops.attention.run(q, k, v, mask, causal, scale)
        expected = (exact, *torch.autograd.grad(exact, (q, k, v), grad.double()))
        # With one key, the gradients of query and key cancel to rounding noise.
        size = max(each.abs().max().item() for each in expected)
        for result, each in zip(results, expected, strict=True):
            torch.testing.assert_close(result.double(), each, rtol=0, atol=tolerance * size)


@pytest.mark.parametrize("shape", [(30, 12), (3, 30, 12)])
def test_fewer_dimensions(shape):
    tensors = [torch.randn(shape) for _ in range(3)]
    check(
        lambda q, k, v, mask: ops.attention(q, k, v, mask, False, 0.4),
        *tensors,
        torch.randn(30, 30),
    )


def test_decoding_with_a_query_that_may_see_no_key():
    q, k, v = (torch.randn(2, 3, rows, 32) for rows in (2, 37, 37))
    mask = torch.randn(2, 1, 2, 37)
    mask[0, :, 1], mask[1, :, 0, :35] = -torch.inf, -torch.inf
    check(lambda *tensors: ops.attention_forward(*tensors, False, 0.25), q, k, v, mask)


def test_either_forward_can_feed_torchs_backward():
    q, k, v = (torch.randn(2, 3, 70, 16) for _ in range(3))
    mask = torch.randn(1, 1, 70, 70)
    mask[:, :, 5], mask[:, :, 6, :68] = -torch.inf, -torch.inf
    check(lambda *tensors: ops.attention_forward(*tensors, False, 0.25), q, k, v, mask)


@pytest.mark.parametrize("where", range(4))
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("queries", [80, 2])
def test_nan_and_infinity_spread_as_in_the_definition(where, special, queries):
    tensors = [torch.randn(1, 2, rows, 80) for rows in (queries, 80, 80, queries)]
    tensors[where][0, 1, -2, 3] = special
    trace = claimed(lambda *operands: ops.attention(*operands, False, 0.1), *tensors)
    q, k, v, mask = (tensor.double() for tensor in tensors)
    assert_near(trace.to_callable()(*tensors)[0], (q @ k.mT * 0.1 + mask).softmax(-1) @ v)


def test_huge_scores_and_the_lowest_finite_mask():
    q, k, v = (torch.randn(1, 2, 90, 8).round() * 64 for _ in range(3))
    mask = torch.zeros(90, 90).masked_fill_(torch.rand(90, 90) < 0.5, torch.finfo().min)
    mask[3] = torch.finfo().min
    check(lambda *operands: ops.attention(*operands, False, 1.0), q, k, v, mask)


@pytest.mark.parametrize("mask_rows", [1, 150])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_keys_that_are_hidden_at_the_end(mask_rows, dtype, tolerance):
    grad, q, k, v = (torch.randn(5, heads, 150, 24).to(dtype) for heads in (4, 4, 2, 2))
    hidden = torch.arange(150) >= torch.tensor([150, 149, 70, 3, 0]).view(5, 1, 1, 1)
    hidden = hidden | torch.ones(150, 150, dtype=torch.bool).triu(1)[-mask_rows:]
    mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)

    def step(grad, q, k, v, mask):
        result, totals = ops.attention_forward(q, k, v, mask, False, 0.2)
        return result, ops.attention_backward(grad, q, k, v, result, totals, mask, False, 0.2)

    check(step, grad, q, k, v, mask, kernels=2, tolerance=tolerance)
    k[2, 0, 140, 23], v[3, 1, 149, 5] = torch.nan, torch.inf
    result, *_ = claimed(step, grad, q, k, v, mask).to_callable()(grad, q, k, v, mask)
    expected = torch.zeros(result.shape, dtype=torch.bool)
    expected[2, :2] = expected[3, 2:, :, 5] = True
    assert torch.equal(result.isnan(), expected)


@pytest.mark.parametrize("where", ["grad", "query", "key", "value"])
def test_a_nan_reaches_the_gradients_of_hidden_keys(where):
    def both(grad, q, k, v, mask):
        result, totals = ops.attention_forward(q, k, v, mask, False, 0.3)
        return ops.attention_backward(grad, q, k, v, result, totals, mask, False, 0.3)

    tensors = {name: torch.randn(1, 2, 70, 16) for name in ("grad", "query", "key", "value")}
    mask = torch.zeros(1, 1, 1, 70).masked_fill_(torch.arange(70) >= 10, -torch.inf)
    tensors[where][0, 0, 3, 1] = torch.nan
    trace = check(both, *tensors.values(), mask, kernels=2, tolerance=1e-5)
    assert trace.to_callable()(*tensors.values(), mask)[1][0, 0, -1].isnan().all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(5, 9), (9, 5)])
def test_the_report_counts_the_scores_that_are_needed(queries, keys, causal):
    def attend(q, k, v):
        result, totals = ops.attention_forward(q, k, k, None, causal, 0.3)
        grads = ops.attention_backward(q, q, k, k, result, totals, None, causal, 0.3)
        return grads, ops.attention(q, k, v, None, causal, 0.3)

    shapes = [(2, 6, queries, 8), (2, 3, keys, 8), (2, 3, keys, 24)]
    seen = torch.ones(2, 6, queries, keys)
    scores = (seen.tril() if causal else seen).count_nonzero()
    trace = claimed(attend, *map(torch.randn, shapes))
    assert [flops(node) for node in trace.nodes] == [2 * scores * n for n in (16, 40, 32)]
