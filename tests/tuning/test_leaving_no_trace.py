"""Tuning changes nothing but the executors, and those only if it finishes."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import thunderlab
from tests.tuning.planted import kernels, outcomes, tune, viewed, wave
from thunderlab import extend
from thunderlab.runtime.compiled import CompiledFunction


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.generator, self.log = torch.Generator().manual_seed(3), []

    def forward(self, x):
        self.log.append("called")
        y = self.layers(x.mul_(2)).sin()
        return (y + torch.rand(y.shape, generator=self.generator)).sum()


def test_weights_gradients_generators_and_hooks_are_untouched(clock):
    clock.executor("fast", sin=-0.5)
    draws = clock.executor("draws", lambda result: result + 0 * torch.rand(()), cos=1.0)
    model, x, hooked = Stateful(), torch.randn(8, 16), []
    model.layers[0].weight.register_hook(hooked.append)
    fast = thunderlab.jit(model, executors=["torch"], fallback=False)
    fast(x).backward()

    def state():
        tensors = [x, *model.state_dict().values(), *(p.grad for p in model.parameters())]
        tensors += torch.get_rng_state(), model.generator.get_state()
        counts = len(hooked), len(model.log), thunderlab.cache_hits(fast)
        return copy.deepcopy(tensors), counts, [p._version for p in model.parameters()]

    before = state()
    tuned = tune(thunderlab.explore(fast), "fast", "draws", transforms=["autocast"])
    assert tuned.improved and draws.calls and tuned.report["tradeoffs"][1]["time"]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_kernel_that_writes_to_its_argument_cannot_reach_a_weight(clock):
    extend.executor(torch.sin, lambda x: x.sin_(), name="in_place")
    weight = nn.Parameter(torch.randn(8), requires_grad=False)
    before = weight.clone()
    _, view = viewed(lambda x: weight.sin() * x, torch.randn(8))
    assert outcomes(tune(view, "in_place")) == {"in_place on": "wrong"}
    assert torch.equal(weight, before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_at_any_moment_changes_nothing(clock, error):
    clock.executor("fast", sin=-0.5, cos=0.1)
    fast, view = viewed(lambda x: wave(x) + torch.rand(8), torch.randn(8))
    program, state = view.call.cache_entry.program, torch.get_rng_state()
    for moment in itertools.count(0, 13):
        ticks = itertools.count()

        def progress(label, fraction, moment=moment, ticks=ticks):
            if next(ticks) == moment:
                raise error

        try:
            tuned = tune(view, "fast", progress=progress)
        except error:
            assert view.call.cache_entry.program is program and "tuning" not in view.current()
            assert torch.equal(torch.get_rng_state(), state) and torch.is_grad_enabled()
        else:
            break
    assert moment > 50 and tuned.improved and kernels(fast) == ["fast_sin"]


def test_an_interrupt_while_the_winner_is_set_up_undoes_that(clock, monkeypatch):
    clock.executor("fast", sin=-0.5)
    fast, view = viewed(wave, torch.randn(8))
    set_up = CompiledFunction.set_up

    def interrupted(function, setup):
        set_up(function, setup)
        if "fast" in setup.executors:
            raise KeyboardInterrupt

    monkeypatch.setattr(CompiledFunction, "set_up", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(view, "fast")
    assert kernels(fast) == [] and view.function.executors == ("torch",)


def test_a_transform_that_fails_takes_the_executors_back_with_it(clock):
    clock.executor("fast", sin=-0.5)
    extend.rule(lambda node: 1 / 0, name="broken")
    fast, view = viewed(wave, torch.randn(8))
    with pytest.raises(Exception, match="division by zero"):
        view.set_up(["fast"], ["broken"])
    assert kernels(fast) == [] and view.function.executors == ("torch",)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"budget": 0}, ValueError, "positive, finite"),
        ({"budget": math.nan}, ValueError, "positive, finite"),
        ({"budget": "1m"}, TypeError, "number of seconds"),
        ({"executors": ["tpu"]}, ValueError, "unknown executor 'tpu'"),
        ({"transforms": "int4"}, ValueError, "unknown transform 'int4'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    _, view = viewed(wave, torch.randn(8))
    with pytest.raises(error, match=message):
        view.tune(**arguments)


def test_it_says_why_there_is_nothing_to_tune(tmp_path):
    with pytest.raises(ValueError, match="Nothing of wave has been compiled"):
        thunderlab.explore(thunderlab.jit(wave)).tune()
    _, view = viewed(wave, torch.randn(8))
    view.free_replay()
    with pytest.raises(ValueError, match="inputs kept for replay are gone"):
        view.tune()
    view.save(tmp_path / "report.json")
    with pytest.raises(ValueError, match="loaded from a file"):
        thunderlab.load(tmp_path / "report.json").tune()
