"""A checkpoint around a compiled call recomputes it the way that its forward pass ran."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils import checkpoint as checkpointing

import thunderlab
from tests.autodiff.helpers import matches_eager
from tests.passes.helpers import leaf
from thunderlab.runtime.miss import budget

TORCH = {"executors": ["torch"]}


def checkpoint(function, *args, **options):
    return checkpointing.checkpoint(function, *args, **{"use_reentrant": False, **options})


def branching(x, y):
    hidden = torch.atan2(x, y)  # Opaque, so torch saves its arguments before the check.
    return hidden * y if x.sum() > 0 else hidden / y.exp()


def signed(sign):
    return (torch.rand(4) * sign).requires_grad_()


@pytest.mark.parametrize("options", [{}, {"early_stop": False}, {"use_reentrant": True}], ids=str)
def test_branches_on_data_in_one_checkpoint_and_in_several(options):
    def scenario(function, round):
        a, b, y = signed(1), signed(-1), leaf(4)
        both = checkpoint(lambda a, b: function(b, function(a, y)), a, b, **options)
        loss = both.sum() + checkpoint(function, (a, b)[round % 2], y, **options).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return a.grad, b.grad, y.grad

    fast = matches_eager(lambda: branching, scenario, check=True, **TORCH)
    assert thunderlab.cache_misses(fast) == 2 or "use_reentrant" in options


def test_nested_checkpoints_with_a_number_that_changes():
    def scenario(function, round):
        def outer(x):
            return function(checkpoint(function, function(x, 0.5), 1.5 + round), 3.0)

        return grad(checkpoint(outer, x := leaf(4)).sum(), x)

    matches_eager(lambda: lambda x, scale: (x * scale).sin(), scenario, **TORCH)


def test_a_cache_entry_that_fails_a_check_shows_the_hooks_nothing():
    fast, counts = thunderlab.jit(branching, fallback=False, **TORCH), []
    for sign in (1, -1, -1, 1, 1):
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: _):
            fast(signed(sign), leaf(4))
        counts.append(len(packed))
    assert counts[0] == counts[3] == counts[4] > 0 and counts[1] == counts[2]


def test_executors_change_between_forward_and_backward():
    def scenario(function, round):
        out = checkpoint(function, x := leaf(64))
        if hasattr(function, "_thunderlab"):
            thunderlab.set_executors(function, [["torch"], ["c"]][round % 2])
        return grad(out.sum(), x)

    matches_eager(lambda: lambda x: (x.sin() * x).tanh().exp(), scenario, executors=["c"])


def test_the_compilation_limit_is_reached_between_forward_and_backward(monkeypatch):
    monkeypatch.setattr(budget, "MAX_CACHE_ENTRIES", 1)

    def scenario(function, round):
        inputs = leaf(2), leaf(3)
        return grad([checkpoint(function, x).sum() for x in inputs], inputs)

    with pytest.warns(RuntimeWarning, match="compiled 1 times"):
        matches_eager(lambda: lambda x: x.sin().exp(), scenario, fallback=True, dynamic=False)


class Lazy(nn.Module):
    """Its first call differs from that call's recomputation, in Python and in a buffer."""

    def __init__(self):
        super().__init__()
        self.table = None
        self.register_buffer("ready", torch.tensor(False))
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, inputs):
        if self.table is None:
            self.table = torch.arange(4.0).sin()
        if not self.ready:
            self.ready.fill_(True)
        return F.dropout(inputs["x"] * self.table * self.scale).exp()


def test_state_that_the_forward_pass_sets_up():
    def scenario(module, round):
        if round == 2:
            module.ready.fill_(False)
        out = checkpoint(lambda x: F.dropout(module({"x": x.cos()})), x := leaf(4))
        return grad(out.sum(), (x, module.scale))

    matches_eager(Lazy, scenario, rounds=4, **TORCH)


class Counting(nn.Module):
    def __init__(self, is_late):
        super().__init__()
        self.norm, self.is_late, self.calls = nn.BatchNorm1d(3), is_late, []

    def forward(self, x):
        if not self.is_late:
            self.calls.append(1)
        out = self.norm(x).tanh()
        if self.is_late:
            self.calls.append(1)
        return out


@pytest.mark.parametrize("early_stop", [True, False])
@pytest.mark.parametrize("is_late", [False, True])
def test_side_effects_are_repeated_as_far_as_eager_repeats_them(is_late, early_stop):
    def scenario(module, round):
        checkpoint(module, x := leaf(5, 3), early_stop=early_stop).square().sum().backward()
        return x.grad, len(module.calls), module.state_dict()

    is_native = is_late and early_stop
    fast = matches_eager(lambda: Counting(is_late), scenario, fallback=is_native, **TORCH)
    assert (thunderlab.cache_hits(fast) == 0) == is_native


class Ramp(nn.Module):
    def __init__(self, is_scaled):
        super().__init__()
        self.step, self.is_scaled = 0, is_scaled

    def forward(self, x, scale=0.5):
        self.step += int(self.is_scaled is not None)
        return (x * scale * (self.step if self.is_scaled else 1)).tanh()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("source", ["counter", "argument"])
def test_a_number_that_differs_in_the_recomputation_makes_later_calls_native(source, dynamic):
    def gradients(module):
        scales = (0.1 * n if source == "argument" else 0.5 for n in range(1, 13))
        x = torch.linspace(0, 1, 4, requires_grad=True)
        return [grad(checkpoint(lambda x: module(x, next(scales)), x).sum(), x) for _ in range(6)]

    is_scaled = True if source == "counter" else None
    fast = thunderlab.jit(Ramp(is_scaled), dynamic=dynamic, **TORCH)
    with pytest.warns(RuntimeWarning, match="runs natively from now on") as caught:
        ours = gradients(fast)
    pairs = zip(ours, gradients(Ramp(is_scaled)), strict=True)
    are_eagers = [torch.allclose(one[0], other[0]) for one, other in pairs]
    assert are_eagers.count(False) <= 1 and all(are_eagers[-3:])
    assert len(caught) == 1


def test_a_counter_that_no_result_depends_on_stays_compiled():
    def scenario(module, round):
        return grad(checkpoint(module, x := leaf(4)).sum(), x), module.step

    assert thunderlab.cache_hits(matches_eager(lambda: Ramp(False), scenario, **TORCH))


def test_second_derivatives_through_several_outputs():
    def function(x):
        hidden = x.sin().exp()
        return hidden, (hidden * x).sum()

    def scenario(function, round):
        _, loss = checkpoint(function, x := leaf(4))
        (slope,) = grad(loss, x, create_graph=True)
        return slope, grad(slope.square().sum(), x)

    matches_eager(lambda: function, scenario, **TORCH)


def test_selective_checkpointing_runs_natively_though_a_compilation_exists():
    def contexts():
        return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def scenario(function, round):
        function(x := leaf(3, 3))
        return grad(checkpoint(function, x, context_fn=contexts).sum(), x)

    matches_eager(lambda: lambda x: (x @ x).sin(), scenario, fallback=True, **TORCH)


def test_the_checkpoint_still_frees_what_it_recomputes():
    fast, inner = thunderlab.jit(lambda x: x.sin().exp(), fallback=False, **TORCH), []

    def block(x):
        inner.append(weakref.ref((hidden := x * 2).untyped_storage()))
        return fast(hidden)

    checkpoint(block, leaf(4)).sum().backward()
    gc.disable()
    try:
        out = checkpoint(block, leaf(4))
        assert inner[-1]() is None and out.requires_grad
    finally:
        gc.enable()


def test_a_list_that_is_given_twice_only_in_the_forward_pass():
    def make():
        def function(new, kept, x, state):
            if not state:
                state.append("filled")
            return (new[0] * kept[0] * x.sin()).sum()

        return function

    def scenario(function, round):
        cache, state = {}, []

        def block(x):
            new = [x.detach().cos()]
            return function(new, cache.setdefault("first", new), x * 2, state)

        return grad(checkpoint(block, x := leaf(4)), x)

    assert thunderlab.cache_hits(matches_eager(make, scenario, **TORCH)) >= 2
