"""Which nodes share a kernel, where regions end, and the reasons that the user is given."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.executors.fusing import fused, kernels, traced
from tests.ops.harness import backward_of, in_primitives, record
from thunderlab import ops
from thunderlab.executors.base import Context
from thunderlab.executors.fusion import Built, Policy, fuse, lower
from thunderlab.executors.fusion.loops import Divide
from thunderlab.ir import CheckFailed, Kind, validate
from thunderlab.ops.state import check_value, write


def planned(trace, totals=True):
    """The regions and the fused trace, with torch standing in for a compiler."""
    regions = []

    def build(found):
        regions.extend(found)
        return [Built(lambda kernel: kernel.region.to_callable(), {}) for _ in found]

    result = fuse(trace, Context(), Policy("test", lambda node: None, totals), build)
    validate(result)
    return regions, result


def reasons(trace, verdict):
    return [decision.reason for decision in trace.decisions if decision.verdict == verdict]


def rotate(x, cos, sin):
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def rotate_pairs(x, cos):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd, even + odd * cos), -1)


def group_norm_of_tokens(x, weight):
    return F.silu(F.group_norm(x.transpose(1, 2), 6, weight)).transpose(1, 2).contiguous()


ONE_KERNEL = {
    "layer norm": (lambda x, w, b: F.layer_norm(x + 1, (96,), w, b), (8, 50, 96), (96,), (96,)),
    "softmax": (lambda x: (x * 0.5).softmax(-1), (6, 40, 197)),
    "softmax of columns": (lambda x: x.softmax(1), (6, 21, 333)),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 4, w)), (2, 12, 9, 9), (12,)),
    "channels-last group norm": (group_norm_of_tokens, (2, 300, 60), (60,)),
    "channels-last pooling": (lambda x: F.max_pool2d(x.movedim(3, 1), 3, 2, 1), (2, 9, 8, 20)),
    "statistics of channels": (lambda x: (x.sum((0, 2)), x - x.amax((0, 2), True)), (5, 30, 7)),
    "rotation": (rotate, (2, 9, 4, 16), (9, 16), (9, 16)),
    "rotation of pairs": (rotate_pairs, (3, 70, 64), (70, 32)),
    "points": (lambda x: x / (x * x).sum(-1, keepdim=True), (5000, 3)),
    "transposition": (lambda x, y: x + y.T, (203, 301), (301, 203)),
    "siblings": (lambda x: (x.sum(0), x * 2, x.amax(0), x.sum()), (300, 200)),
    "split heads": (lambda x: (x * 2).transpose(1, 2).reshape(2, 9, 64), (2, 4, 9, 16)),
}


@pytest.mark.parametrize("rows, count", [(300, 1), (3000, 2)])
def test_columns_beyond_the_cache_are_summed_a_row_at_a_time(rows, count):
    x = torch.empty(rows, 300)
    assert len(planned(in_primitives(record(lambda x: x - x.sum(0), [x])[0]))[0]) == count


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_common_patterns_are_one_kernel_without_divisions(name):
    function, *shapes = ONE_KERNEL[name]
    tensors = [torch.randn(shape) for shape in shapes]
    trace = in_primitives(record(function, tensors)[0])
    (region,), _ = planned(trace)
    assert not any(isinstance(step, Divide) for step in lower(region).steps)
    result = fused(trace)
    assert len(kernels(result)) == 1
    for _ in range(2):
        tensors = [torch.randn(shape) for shape in shapes]
        found, expected = result.to_callable()(*tensors), trace.to_callable()(*tensors)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_norms_weight_gradients_share_the_kernel_of_its_rows():
    function, *shapes = ONE_KERNEL["layer norm"]
    tensors = [torch.randn(shape) for shape in shapes]
    trace = in_primitives(backward_of(record(function, tensors)[0], [True] * 3))
    tensors.append(torch.randn(shapes[0]))
    result = fused(trace)
    assert len(kernels(result)) == 1
    found, expected = result.to_callable()(*tensors), trace.to_callable()(*tensors)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    regions, _ = planned(trace, totals=False)
    assert not any(store.total for region in regions for store in lower(region).stores)


def test_a_region_does_not_reach_around_a_library_call():
    def residual(x, weight):
        h = ops.tanh(x)
        return h + ops.linear(h, ops.permute(weight, (1, 0)), None)

    result = fused(traced(residual, torch.randn(4, 8), torch.randn(8, 8)))
    assert [node.op.name for node in result.nodes] == [
        "c_fusion_0",
        "permute",
        "linear",
        "c_fusion_1",
    ]
    assert set(reasons(result, "boundary")) == {
        "linear is not fused: a tuned library runs it",
        "tanh runs apart: its result is needed before this region can run",
    }


def test_views_and_fills_alone_make_no_kernel():
    def views(x):
        return ops.reshape(ops.permute(x, (1, 0)), (12,)), ops.zeros_like(x)

    result = fused(traced(views, torch.randn(3, 4)))
    assert not kernels(result)
    assert len(reasons(result, "declined")) == 3


def test_nothing_moves_above_a_check():
    def guarded(table, index):
        doubled = table * 2
        check_value(ops.amax(index < 4, (0,), False), True, "in range")
        return doubled + ops.take(table, 0, index)

    table = torch.randn(4)
    result = fused(traced(guarded, table, torch.tensor([1])))
    with pytest.raises(CheckFailed):
        result.to_callable()(table, torch.tensor([9]))
    assert "mul runs apart: a check or a write stands between them" in reasons(result, "boundary")


def test_a_read_stays_before_a_write():
    def swap(x, y):
        old = ops.clone(x)
        write(x, y, False)
        return old + 1

    x, y = torch.zeros(3), torch.ones(3)
    (result,) = fused(traced(swap, x, y)).to_callable()(x, y)
    assert result.tolist() == x.tolist() == [1, 1, 1]


def test_indices_are_checked_where_their_rows_are_not_used():
    table, index = torch.randn(4, 3), torch.tensor([0, 1])
    trace = traced(lambda t, i: ops.slice(ops.take(t, 0, i), 0, 0, 1) * 2, table, index)
    result = fused(trace)
    assert kernels(result)
    with pytest.raises(IndexError):
        result.to_callable()(table, torch.tensor([0, 4]))


def test_a_node_taken_out_of_fusion_is_left_alone():
    trace = traced(lambda x: ops.exp(x * 2) + 1, torch.randn(5))
    result = fused(trace, unfused=frozenset({trace.nodes[1].id}))
    assert [node.op.name for node in result.nodes] == ["c_fusion_0", "exp", "c_fusion_1"]
    assert reasons(result, "declined") == ["it was taken out of fusion"]


def test_a_costly_broadcast_is_computed_once():
    trace = traced(lambda x, angle: x * ops.cos(angle), torch.randn(64, 1024), torch.randn(1024))
    regions, result = planned(trace)
    assert len(regions) == 2
    assert "broadcast" in reasons(result, "boundary")[0]


def test_repeated_layers_share_a_kernel_and_signed_zeros_do_not():
    trace = traced(lambda a, b, c: (a * 0.0, b * 0.0, c * -0.0), *torch.ones(3, 5))
    first, second, third = kernels(fused(trace))
    assert first.sources is second.sources is not third.sources


def test_a_long_trace_is_planned_into_bounded_regions():
    def layers(x, weight):
        for _ in range(1000):
            x = x + ops.linear(x - ops.amax(x, (1,), True), weight, None)
        for _ in range(5000):
            x = x * 0.5
        return x

    regions, result = planned(traced(layers, torch.randn(4, 8), torch.randn(8, 8)))
    assert 1000 < len(regions) < 1030
    assert max(len(region.trace.nodes) for region in regions) < 400
    assert all(node.op.kind in (Kind.KERNEL, Kind.LIBRARY) for node in result.nodes)


def test_a_kernel_is_labelled_with_a_line_that_computes():
    def activate(x):
        folded = x.view(4, 16)
        return folded.tanh() * 2

    fast = thunderlab.jit(activate, executors=["c"], fallback=False)
    fast(torch.randn(64))
    comment, kernel = str(thunderlab.last_traces(fast)[-1]).splitlines()[2:4]
    assert comment.endswith("return folded.tanh() * 2") and "c_fusion_0" in kernel
