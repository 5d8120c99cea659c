"""A SwiGLU to match, and a comparison with eager that includes gradients."""

import torch
import torch.nn.functional as F

import thunderlab


def swiglu(a, b):
    return F.silu(a) * b


def swiglu_backward(grad, a, b):
    s = torch.sigmoid(a)
    return grad * b * s * (1 + a * (1 - s)), grad * a * s


def gated(x, w):
    return swiglu(x @ w, x + 1).tanh()


def counted(function):
    def counting(*arguments):
        counting.calls += 1
        return function(*arguments)

    counting.calls = 0
    return counting


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, arguments):
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(r.shape, generator=generator).to(r.dtype) for r in results]
    sources = [each for each in arguments if each.requires_grad]
    return results, torch.autograd.grad(results, sources, seeds, allow_unused=True)


def agreeing(function, name, *shapes, dtype=torch.float32, tolerance=1e-4, **options):
    """`function` compiled with that executor, after three calls that gave eager's results."""
    fast = thunderlab.jit(function, executors=[name], fallback=False, **options)
    assert_agrees(fast, function, *shapes, dtype=dtype, tolerance=tolerance)
    return fast


def assert_agrees(fast, function, *shapes, dtype=torch.float32, tolerance=1e-4):
    for _ in range(3):
        arguments = leaves(*shapes, dtype=dtype)
        ours, eager = (with_gradients(each, arguments) for each in (fast, function))
        torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance)


def reasons(fast, verdict):
    stages = [t for t in thunderlab.last_traces(fast) if t.stage.startswith("match ")]
    return [d.reason for stage in stages for d in stage.decisions if d.verdict == verdict]
