"""The list of passes, and the hook by which a plug-in joins it."""

import pytest
import torch

import thunderlab
from thunderlab import ops
from thunderlab.ir import rewrite
from thunderlab.runtime import stages


@pytest.fixture(autouse=True)
def own_list(monkeypatch):
    monkeypatch.setattr(stages, "PASSES", list(stages.PASSES))


def names(traces):
    return [trace.stage for trace in traces]


def test_a_registered_pass_changes_the_program_before_its_gradient_is_taken():
    def sine_to_cosine(trace):
        return rewrite(trace, {ops.sin: lambda node: ops.cos(*node.args)}, name="planted")

    stages.register_pass("functional", sine_to_cosine)
    fast = thunderlab.jit(lambda x: x.sin(), fallback=False)
    for _ in range(2):
        x = torch.randn(5, requires_grad=True)
        (y := fast(x)).sum().backward()
        torch.testing.assert_close((y, x.grad), (x.cos(), -x.sin()))
    assert names(thunderlab.last_traces(fast)).count("planted") == 1


def test_a_pass_is_a_stage_of_each_half_unless_it_returns_its_trace():
    def train():
        fast = thunderlab.jit(lambda x: x.sin(), executors=["torch"], fallback=False)
        fast(torch.randn(5, requires_grad=True)).sum().backward()
        return names(thunderlab.last_traces(fast)), names(thunderlab.last_backward_traces(fast))

    forward, backward = train()
    stages.register_pass("claiming", lambda trace: trace)
    assert train() == (forward, backward)
    stages.register_pass("claiming", lambda trace: rewrite(trace, {}, name="planted"))
    assert train() == (
        [*forward[:-2], "planted", *forward[-2:]],
        [*backward[:-1], "planted", backward[-1]],
    )


def test_an_unknown_group_is_refused():
    with pytest.raises(ValueError, match=r"unknown group 'late'.*lowering"):
        stages.register_pass("late", lambda trace: trace)
