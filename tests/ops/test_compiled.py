"""The samples again, through capture, every pass and the default executors."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import thunderlab
from tests.ops.harness import assert_close
from tests.ops.samples import EXTREMES, SAMPLES, drawn_from
from tests.support import kernels
from thunderlab.ir import Kind

QUICK = ("norm", "cross_entropy", "softmax", "gelu", "embedding", "pool", "attention")


def case(sample, dtype):
    quick = dtype is torch.float32 and any(word in sample.name for word in QUICK)
    name = f"{sample.name}-{str(dtype)[6:]}"
    return pytest.param(sample, dtype, id=name, marks=() if quick else pytest.mark.slow)


def results_and_gradients(function, tensors, differentiate):
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    results = tree_leaves(function(*leaves))
    live = [y for y in results if y.requires_grad]
    if not live or not differentiate:
        return results
    generator = torch.Generator().manual_seed(1000)  # Seed 0 would repeat the inputs.
    seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in live]
    sources = [leaf for leaf in leaves if leaf.requires_grad]
    return [*results, *torch.autograd.grad(live, sources, seeds, materialize_grads=True)]


@pytest.mark.parametrize(("sample", "dtype"), [case(s, d) for s in SAMPLES for d in s.dtypes])
def test_compiled_results_and_gradients_are_eagers(sample, dtype):
    fast = thunderlab.jit(lambda *tensors: sample.function(*tensors), fallback=False)
    calls = [(sample.arguments_in(dtype), True) for _ in range(2)]
    if sample.extremes and dtype is torch.float32:
        calls.append((drawn_from(EXTREMES[:-3], sample.arguments_in(dtype)), True))
        calls.append((drawn_from(EXTREMES, sample.arguments_in(dtype)), False))
    for tensors, differentiate in calls:
        expected = results_and_gradients(sample.function, tensors, differentiate)
        assert_close(results_and_gradients(fast, tensors, differentiate), expected, tensors)

    assert thunderlab.cache_misses(fast) == 1
    traces = thunderlab.last_traces(fast)
    captured = {node.op.kind for node in traces[0].nodes}
    assert Kind.OPAQUE not in captured
    if Kind.COMPOSITE in captured and Kind.LIBRARY not in {n.op.kind for n in traces[-1].nodes}:
        assert kernels(fast)
