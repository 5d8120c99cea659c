"""Windows of a result, and their intervals, against the whole result in torch."""

import random

import pytest
import torch

from tests.executors.gemm.support import traced
from tests.executors.gemm.test_convolution import random_problem, random_transposed_problem
from tests.executors.random_regions import RandomTrace
from thunderlab import ops
from thunderlab.executors.kernel import sampling
from thunderlab.executors.kernel.intervals import IntervalSampler, contains
from thunderlab.executors.kernel.windows import ValueWindow, narrowed
from thunderlab.ops.pooling import max_pool2d_forward


def check_windows(trace, inputs, generator):
    def span(size):
        start = generator.randrange(size)
        return range(start, generator.randint(start + 1, size))

    for value, whole in zip(trace.outputs, trace.to_callable()(*inputs), strict=True):
        for _ in range(3 * bool(whole.numel())):
            part = ValueWindow(value, tuple(map(span, whole.shape)))
            expected = narrowed(whole, part.window)
            (found,) = sampling.Sampler(trace, inputs).evaluate(part)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            interval = IntervalSampler(trace, inputs).evaluate(part)
            assert contains(interval, expected).all() and contains(interval, found).all()
            if found.dtype is torch.float32:
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("first", [0, pytest.param(40, marks=pytest.mark.slow)])
def test_random_regions(first, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_CHUNK", 200)
    for seed in range(first, first * 10 + 40):
        program = RandomTrace(seed, 14)
        inputs = [program.tensors[value] for value in program.trace.inputs]
        check_windows(program.trace, inputs, random.Random(seed))


@pytest.mark.parametrize("problem", [random_problem, random_transposed_problem])
def test_random_convolutions(problem):
    generator = random.Random(1)
    for _ in range(15):
        x, weight, settings = problem(generator.choice)
        grad = torch.randn_like(torch.convolution(x, weight, None, *settings))

        def both_ways(x, weight, bias, grad, settings=settings):
            grads = ops.convolution_backward(grad, x, weight, settings, (True, True))
            return ops.convolution(x, weight, bias, *settings), grads

        inputs = x, weight, torch.randn(grad.shape[1]), grad
        check_windows(traced(both_ways, *inputs), inputs, generator)


@pytest.mark.parametrize("key_heads", [2, 6])
def test_other_library_calls(key_heads):
    query, grad = torch.randn(2, 3, 6, 5, 8)
    key, value = torch.randn(2, 3, key_heads, 7, 8)
    mask, index = torch.randn(3, 1, 5, 7), torch.randint(9, (3, 6, 5))
    result, totals = ops.attention_forward.run(query, key, value, mask, False, 0.3, None, 1.0)

    def calls(query, key, value, mask, grad, result, totals, index, weight, bias):
        dropout = (mask, False, 0.3, ops.expand(mask > 0, (3, 6, 5, 7)), 0.5)
        return (
            ops.attention(query, key, value, None, True, 0.3),
            ops.attention_forward(query, key, value, mask, False, 0.3),
            ops.attention_backward(grad, query, key, value, result, totals, mask, False, 0.3),
            ops.attention_forward(query, key, value, *dropout),
            ops.attention_backward(grad, query, key, value, result, totals, *dropout, True),
            ops.matmul(mask, key),
            ops.linear(query, weight, bias),
            ops.embedding_backward(grad, index, 9, 2),
            max_pool2d_forward(query, (2, 2), (1, 2), (1, 0)),
        )

    inputs = query, key, value, mask, grad, result, totals, index, torch.randn(4, 8), torch.randn(4)
    check_windows(traced(calls, *inputs), inputs, random.Random(2))
