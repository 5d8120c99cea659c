"""The user's own Triton kernels as nodes of a trace, run by Triton's interpreter."""

import pytest
import torch

import thunderlab
from tests.support import assert_matches_eager, assert_same, kernels
from thunderlab.integrations.triton_kernels.written_arguments import written_parameters

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction


@interpreted
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * factor, mask=at < count)


@interpreted
def put(pointer, value):
    tl.atomic_add(pointer, value)


@interpreted
def add_rows(matrix, totals, row_stride, column_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    start = matrix + row * row_stride
    for at in tl.static_range(BLOCK):
        number = tl.load(start + at * column_stride, mask=at < width, other=0)
        put(totals + row, number.to(matrix.dtype.element_ty))


def scaled(x, factor, kernel=scale, **options):
    out, count = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count, factor, **options)
    return out


def names(fast):
    return [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]


def test_the_source_says_which_arguments_are_written():
    def carried(a, b, c, d):
        later = d
        for _ in range(2):
            tl.store(later, tl.load(tl.advance(a, (1,))))
            later = b + 1
        tl.inline_asm_elementwise("", "", [c])

    assert written_parameters(carried) == {"b", "c", "d"}
    assert written_parameters(scale.fn) & {"source", "target"} == {"target"}
    assert written_parameters(add_rows.fn) & {"matrix", "totals"} == {"totals"}


def test_a_kernel_is_a_node_between_fused_ones_for_any_size_and_number():
    def function(x, factor):
        return scaled(x.sin() + 1, factor, BLOCK=16).tanh() * 2

    fast = assert_matches_eager(function, *[(torch.randn(n), n / 7) for n in (9, 20, 70, 33)])
    assert names(fast).count("triton_scale") == 1 and len(kernels(fast)) == 2
    assert thunderlab.cache_misses(fast) == 2


def test_it_gets_eagers_layout_and_writes_to_the_callers_tensor_once():
    def function(x, totals):
        matrix = (x * 2).T[1:]
        rows, width = matrix.shape
        block = triton.next_power_of_2(width)
        for _ in range(2):
            add_rows[(rows,)](matrix, totals[2:], *matrix.stride(), width, BLOCK=block)
        return totals + 1

    calls = [(torch.randn(n, 4), torch.randn(6)) for n in (5, 6, 7, 8)]
    fast = assert_matches_eager(function, *calls)
    assert names(fast).count("triton_add_rows") == 2 and thunderlab.cache_misses(fast) == 2


def test_it_may_write_what_it_reads():
    def function(x):
        before = x + 1
        scale[(1,)](x, x, 8, 3.0, BLOCK=8)
        return before + x

    assert_matches_eager(function, *[(torch.randn(8),) for _ in range(3)])


def test_it_runs_once_a_call(monkeypatch):
    launches = []
    monkeypatch.setattr(scale, "pre_run_hooks", [lambda *args, **kwargs: launches.append(1)])
    fast = thunderlab.jit(lambda x: scaled(x, 2.0, BLOCK=8) + 1, fallback=False)
    for calls, x in enumerate(torch.randn(3, 8), 1):
        assert_same(fast(x), x * 2 + 1)
        assert len(launches) == calls


def test_a_custom_function_may_launch_one_in_each_pass():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, 3.0, BLOCK=8)

        @staticmethod
        def backward(ctx, grad):
            return scaled(grad.contiguous(), 3.0, BLOCK=8)

    fast = thunderlab.jit(lambda x: Triple.apply(x.sin()).square().sum(), fallback=False)
    for _ in range(3):
        x = torch.randn(12, requires_grad=True)
        assert_same(torch.autograd.grad(fast(x), x)[0], 18 * (x.sin() * x.cos()).detach())
    assert "triton_scale" in names(fast) and thunderlab.cache_misses(fast) == 1


def test_the_grid_follows_the_autotuners_choice():
    times = iter([2.0, 1.0, 1.0, 2.0] * 4)
    tuned = triton.autotune(
        [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})],
        key=["count"],
        do_bench=lambda call, quantiles: [next(times)] * 3,
    )(triton.heuristics({"factor": lambda meta: 2.0})(scale))

    def function(x):
        out, count = torch.zeros_like(x), x.numel()
        tuned[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count)
        return out

    fast, chosen = thunderlab.jit(function, fallback=False), set()
    for x in map(torch.randn, (20, 30, 40, 50)):
        assert_same(fast(x), x * 2)
        chosen.add(tuned.best_config.kwargs["BLOCK"])
    assert chosen == {4, 16} and thunderlab.cache_misses(fast) == 2
