import itertools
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
from thunderlab.executors.gemm.tuning import Provider

DTYPES = [torch.float32, torch.bfloat16]
LAYOUTS = ["contiguous", "padded", "transposed", "strided"]


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "m, n, k",
    [
        (1, 1, 1), (1, 70, 33), (2, 129, 64), (3, 17, 1), (4, 300, 515), (5, 16, 16), (37, 1, 50),
        (70, 3, 1100), (13, 67, 31), (50, 130, 1030), (7, 600, 3100), (790, 21, 9), (1, 5, 40000),
        (11, 259, 300), (32, 200, 1700),
    ],
)  # fmt: skip
def test_linear_in_every_layout(m, n, k, dtype):
    for x_layout, weight_layout in itertools.product(LAYOUTS, repeat=2):
        x, weight = laid_out((m, k), x_layout, dtype), laid_out((n, k), weight_layout, dtype)
        check(ops.linear, x, weight, laid_out((n,), x_layout, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@with_one_thread_and_three
def test_random_batches_broadcast(dtype):
    choose = random.Random(1).choice
    for _ in range(40):
        batch = [choose([1, 2, 3]) for _ in range(choose([0, 1, 2, 3]))]
        m, n, k = (choose([1, 2, 5, 16, 23, 64, 97]) for _ in range(3))
        a, b = (
            laid_out(
                (*(choose([1, size, size]) for size in batch[choose([0, 0, 1]) :]), *matrix),
                choose([*LAYOUTS, "reversed"]),
                dtype,
            )
            for matrix in [(m, k), (k, n)]
        )
        check(ops.matmul, a, b)


@pytest.mark.parametrize("m, n, k", [(1, 70, 33), (3, 40, 64), (50, 2, 17), (21, 130, 1601)])
def test_autocasts_casts_are_folded_in_and_still_round(m, n, k):
    def autocast_linear(*tensors):
        rounded = [ops.cast(tensor, torch.bfloat16) for tensor in tensors]
        return ops.cast(ops.linear(*rounded), torch.float32)

    for layouts in itertools.product(LAYOUTS, repeat=2):
        tensors = [*map(laid_out, [(m, k), (n, k)], layouts), torch.randn(n)]
        trace = claimed(autocast_linear, *tensors)
        assert len(kernels_of(trace)) == len(trace.nodes) == 1
        rounded = [tensor.bfloat16() for tensor in tensors]
        (expected,) = check(ops.linear, *(each.clone() for each in rounded)).to_callable()(*rounded)
        (result,) = trace.to_callable()(*tensors)
        # Another layout sums in another order, which can tip a rounding.
        assert torch.equal(result, result.bfloat16().float())
        assert (result != expected).float().mean() < 0.03
        assert_near(result.bfloat16(), expected, 2**-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "m, n, k", [(9, 320, 512), (64, 3200, 800), (130, 448, 1100), (400, 700, 530), (3200, 70, 40)]
)
def test_many_blocks_sum_alike_on_any_threads(m, n, k, dtype):
    for layouts in itertools.product(["contiguous", "transposed"], repeat=2):
        x, weight = (
            torch.randn(shape, dtype=dtype)
            if layout == "contiguous"
            else torch.randn(shape[::-1], dtype=dtype).T
            for shape, layout in zip([(m, k), (n, k)], layouts, strict=True)
        )
        tensors, results = (x, weight, torch.randn(n, dtype=dtype)), []
        run = claimed(ops.linear, *tensors).to_callable()
        with_one_thread_and_three(lambda r=run, t=tensors, to=results: to.extend(r(*t)))()
        assert torch.equal(*results)
        assert_near(results[0], ops.linear.run(*(each.double() for each in tensors)))


def test_operands_are_read_on_the_right_side_of_a_write():
    def step(x, weight):
        rounded = ops.cast(weight, torch.bfloat16)
        before = ops.linear(x, rounded)
        ops.state.write(weight, weight * 2, False)
        return before, ops.linear(x, rounded), ops.linear(x, ops.cast(weight, torch.bfloat16))

    x, weight = torch.randn(9, 20).bfloat16(), torch.randn(30, 20)
    before, stale, after = claimed(step, x, weight).to_callable()(x, weight)
    assert torch.equal(before, stale) and torch.equal(after, 2 * before)


def test_views_are_folded_in():
    def scores(fused, bias):
        heads = ops.permute(ops.reshape(fused, (2, 9, 6, 8)), (0, 2, 1, 3))
        query, key = ops.slice(heads, 1, 0, 3), ops.slice(heads, 1, 3, 4)
        weight = ops.slice(ops.reshape(fused, (18, 48)), 0, 1, 18, 2)
        return (
            ops.matmul(query, ops.permute(ops.expand(key, (2, 3, 9, 8)), (0, 1, 3, 2))),
            ops.linear(fused, weight, ops.expand(ops.slice(bias, 0, 2, 3), (9,))),
        )

    check(scores, torch.randn(2, 9, 48), torch.randn(4), kernels=2)


def test_a_reshape_that_copies_is_left_to_torch():
    x, weight = torch.randn(4, 5, 6), torch.randn(7, 30)
    trace = claimed(
        lambda x, w: ops.linear(ops.reshape(ops.permute(x, (0, 2, 1)), (4, 30)), w), x, weight
    )
    assert len(kernels_of(trace)) == 1
    assert_near(trace.to_callable()(x, weight)[0], x.mT.reshape(4, 30).double() @ weight.T.double())


@with_one_thread_and_three
def test_projections_of_one_input_are_one_call():
    def project(x, first, second, bias):
        return ops.linear(x, first, bias), ops.linear(x, second), ops.linear(x, first)

    check(project, torch.randn(3, 21, 40), torch.randn(70, 40), torch.randn(9, 40), torch.randn(70))


def test_a_product_of_an_earlier_result_is_a_separate_call():
    def chained(x, weight):
        return ops.linear(x, ops.linear(x, weight))

    check(chained, torch.randn(8, 12), torch.randn(12, 12), kernels=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [1, 3, 20])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_nan_and_infinity_reach_only_their_rows_and_columns(m, layout, dtype):
    x, weight = laid_out((m, 35), "contiguous", dtype), laid_out((21, 35), layout, dtype)
    x[0, 34], x[-1, 3], weight[2, 3], weight[20, 34], weight[7, 0] = (
        torch.inf,
        0,
        torch.inf,
        0,
        torch.nan,
    )
    check(ops.linear, x, weight)


def test_a_weight_changed_behind_torchs_back_is_read_again():
    x, weight = torch.randn(9, 20), torch.randn(30, 20)
    run = check(ops.linear, x, weight).to_callable()
    weight.numpy()[:] += 1
    assert_near(run(x, weight)[0], x.double() @ weight.double().T)


def test_inputs_in_an_unexpected_layout():
    x, weight = torch.randn(9, 20), torch.randn(30, 20)
    for built_for in (x, x[:1].expand(9, 20)):
        run = claimed(ops.linear, built_for, weight).to_callable()
        for given in (x.T.contiguous().T, x, torch._neg_view(x)):
            assert_near(run(given, weight)[0], given.double() @ weight.double().T)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("layout", ["contiguous", "padded"])
@pytest.mark.parametrize("m, k", [(1, 45), (37, 45), (37, 1)])
def test_onednn(monkeypatch, layout, m, k):
    force(monkeypatch, Provider.ONEDNN)
    x, weight = laid_out((m, k), layout), laid_out((19, k), layout)
    trace = check(ops.linear, x, weight, laid_out((19,), "strided"))
    check(ops.linear, x, weight[:1])
    assert "oneDNN" in trace.decisions[0].reason
    check(lambda x, w: ops.linear(ops.expand(x, (1, *x.shape)), ops.slice(w, 0, 2, 9)), x, weight)


@pytest.mark.parametrize("rows, width, depth", [(1, 64, 256), (3, 333, 1028), (4, 100, 258)])
def test_few_rows_of_a_row_major_weight_sum_alike_on_any_threads(rows, width, depth):
    x, weight = laid_out((rows, depth), "strided"), laid_out((width, depth), "transposed")
    tensors, results = (x, weight, torch.randn(width)), []

    @with_one_thread_and_three
    def multiply():
        results.append(claimed(ops.linear, *tensors).to_callable()(*tensors)[0])

    multiply()
    assert torch.equal(*results)
    check(ops.linear, *tensors)
