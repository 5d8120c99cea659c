import torch

import thunderlab


def stage(fast, name):
    return next(trace for trace in thunderlab.last_traces(fast) if trace.stage == name)


def operators(trace):
    return [node.op.name for node in trace.nodes]


def agree(function, make_inputs, *, executors=None, calls=3):
    """Compare results, inputs and gradients with eager's, and return the compiled function."""
    fast = thunderlab.jit(function, executors=executors, fallback=False)
    for call in range(calls):
        seen = []
        for candidate in (function, fast):
            torch.manual_seed(call)
            inputs = make_inputs()
            result = candidate(*inputs)
            outputs = [result] if isinstance(result, torch.Tensor) else list(result or ())
            roots = [out for out in outputs if out.requires_grad]
            if roots:
                torch.autograd.backward(roots, [torch.randn(out.shape) for out in roots])
            grads = [x.grad for x in inputs if x.is_leaf]
            seen.append((outputs, inputs, grads, [out.stride() for out in outputs]))
        torch.testing.assert_close(seen[1], seen[0])
    assert thunderlab.cache_hits(fast) == calls - 1
    return fast


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)
