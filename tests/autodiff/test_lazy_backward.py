"""The backward pass is compiled when it first runs."""

import pytest
import torch

import thunderlab
from tests.passes.helpers import agree, leaf
from thunderlab.executors.c import EXECUTOR
from thunderlab.ir import Kernel, Rewriter, Trace, emit


def chain(x):
    inner = x.sin()
    return inner, inner.exp() * x


def claim_backward_with(monkeypatch, claim):
    usual = EXECUTOR.claim
    monkeypatch.setattr(
        EXECUTOR,
        "claim",
        lambda trace, context: claim(trace) if trace.name == "backward" else usual(trace, context),
    )


def test_a_fault_in_an_executor_leaves_the_backward_pass_to_torch(monkeypatch):
    def broken(trace):
        raise KeyError("no luck")

    claim_backward_with(monkeypatch, broken)
    x = leaf(3)
    with pytest.warns(RuntimeWarning, match="backward pass of `chain` raised KeyError"):
        thunderlab.jit(chain, executors=["c"])(x)[0].sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    with pytest.raises(KeyError, match="no luck"):
        thunderlab.jit(chain, executors=["c"], fallback=False)(x)[0].sum().backward()


def test_an_executor_may_make_one_kernel_of_all_segments(monkeypatch):
    def all_in_one(trace):
        read = {value for node in trace.nodes for value in node.inputs}
        inputs = tuple(value for value in trace.inputs if value in read)
        outputs = tuple(value for value in trace.outputs if value is not None and value.producer)
        region = Trace("region", inputs, trace.nodes, outputs)
        kernel = Kernel("c_everything", region.to_callable(), executor="c", region=region)
        with Rewriter(trace, "c") as rewriter:
            with rewriter.replacing(trace.nodes, "one kernel"):
                results = emit(kernel, inputs, [value.type for value in outputs])
            for old, new in zip(outputs, results, strict=True):
                rewriter.bind(old, new)
            return rewriter.finish()

    claim_backward_with(monkeypatch, all_in_one)
    fast = agree(chain, lambda: (leaf(3),), executors=["c"])
    assert "c_everything" in str(thunderlab.last_backward_traces(fast)[-1])


def test_looking_at_the_backward_pass_first_compiles_what_then_runs():
    fast = thunderlab.jit(lambda x: (x.sin(), x.sin().exp().sum()), fallback=False)
    _, loss = fast(leaf(3))
    before = thunderlab.last_backward_traces(fast)
    loss.backward()
    assert thunderlab.last_backward_traces(fast) == before
