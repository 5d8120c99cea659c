import pytest
import torch

import thunderlab
from tests.passes.helpers import agree, leaf, operators, stage


def test_views_merge_and_needless_steps_go():
    def function(x):
        y = x.exp().permute(1, 2, 0).permute(2, 0, 1).reshape(6, 4).reshape(2, 12)
        return (y.detach().clone() * 1).double().float().neg().neg()[:, 2:][:, ::2].sin()

    fast = agree(function, lambda: (torch.randn(2, 3, 4),))
    assert operators(stage(fast, "simplify")) == ["exp", "reshape", "slice", "sin"]


@pytest.mark.parametrize("executors", [None, ["torch"]])
def test_nan_and_the_sign_of_zero_survive(executors):
    def function(x):
        y = -x
        return y + 0, y - 0, y * 0, y * 1, y + -0.0, y - y, y * 0.0, y * -0.0, y.half().float()

    fast = thunderlab.jit(function, executors=executors, fallback=False)
    for tiny in (1e-9, 0.1):
        x = torch.tensor([0.0, -0.0, float("nan"), float("inf"), tiny])
        assert repr([y.tolist() for y in fast(x)]) == repr([y.tolist() for y in function(x)])


def test_constants_fold_and_their_checks_go():
    def function(x):
        positions = torch.arange(4)
        assert (positions[1:] > positions[:-1]).all()
        return x * (positions * 2).float().cos()

    fast = agree(function, lambda: (torch.randn(4),))
    assert "check_value" in operators(stage(fast, "simplify"))
    assert operators(stage(fast, "fold constants")) == ["constant", "mul"]


def test_nothing_computed_from_a_parameter_is_folded():
    weight = torch.nn.Parameter(torch.ones(3))
    fast = thunderlab.jit(lambda x: x * (weight * 2).exp(), fallback=False)
    for _ in range(3):
        x = torch.randn(3)
        torch.testing.assert_close(fast(x), x * (weight * 2).exp())
        weight.data.add_(0.5)


def test_equal_values_merge_and_keep_both_origins():
    def function(x):
        first = x.sin()
        second = x.sin()
        return first * second + torch.rand(3) - torch.rand(3)

    merged = stage(agree(function, lambda: (torch.randn(3),)), "common subexpressions")
    (sine,) = (node for node in merged.nodes if node.op.name == "sin")
    assert len({origin.line for origin in sine.origins}) == 2
    assert sum(node.op.random for node in merged.nodes) == 2


def test_composites_stay_whole_unless_an_executor_wants_their_parts():
    def function(x):
        return x.softmax(-1)

    whole = agree(function, lambda: (leaf(3, 4),), executors=["torch"])
    assert "softmax" in operators(thunderlab.last_traces(whole)[-1])
    parts = agree(function, lambda: (leaf(3, 4),), executors=["c"])
    assert "exp" in operators(stage(parts, "decompose"))


def test_the_gradients_of_a_split_are_joined_not_added():
    def function(x):
        a, _, b, c = x.chunk(4, 1)
        return a * b * c

    fast = agree(function, lambda: (leaf(3, 8),), executors=["torch"])
    names = operators(thunderlab.last_backward_traces(fast)[-1])
    assert "cat" in names
    assert not {"pad", "add"} & set(names)


def test_elements_are_picked_before_they_are_widened():
    def function(logits, index):
        return logits.float().view(-1, 5).gather(1, index)

    fast = agree(function, lambda: (torch.randn(2, 3, 5).bfloat16(), torch.randint(5, (6, 1))))
    assert operators(stage(fast, "simplify")) == ["reshape", "gather", "cast"]


def test_values_are_freed_right_after_their_last_use():
    fast = agree(lambda x: x.sin().cos().exp(), lambda: (torch.randn(3),), executors=["torch"])
    names = operators(thunderlab.last_traces(fast)[-1])
    assert names[:5] == ["sin", "cos", "free", "exp", "free"]


def test_a_transform_that_returns_no_trace_is_named():
    def forgetful(trace):
        pass

    with pytest.raises(TypeError, match="forgetful returned NoneType"):
        thunderlab.jit(torch.sin, transforms=[forgetful], fallback=False)(torch.ones(2))
