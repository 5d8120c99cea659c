"""What tuning keeps, on planted timings."""

import itertools
import pickle
import random

import pytest
import torch

import thunderlab
from tests.tuning.planted import USUAL, kernels, outcomes, tune, viewed, wave
from thunderlab import extend
from thunderlab.report.tuning import evidence
from thunderlab.util.timer import Timing


def test_it_keeps_the_fastest_right_executor(clock):
    def broken(result):
        raise RuntimeError("no such instruction")

    clock.executor("good", sin=-0.3)
    clock.executor("wrong", lambda result: result * 1.01, sin=-0.9)
    clock.executor("broken", broken, sin=-0.9)
    clock.executor("better", sin=-0.5)
    clock.executor("slow", cos=2.0)
    clock.executor("idle", tanh=-0.9)
    fast, view = viewed(wave, torch.randn(8))
    tuned = tune(view, "good", "wrong", "broken", "better", "slow", "idle")

    expected = {"good on": "faster", "wrong on": "wrong", "broken on": "failed"}
    expected |= {"better on": "faster", "slow on": "slower", "idle on": "idle"}
    assert expected.items() <= outcomes(tuned).items()
    assert tuned.improved and tuned.report["gain"]["difference"].startswith("2.0")
    assert "no such instruction" in tuned.report["trials"][2]["fault"]
    for x in torch.randn(2, 8):
        torch.testing.assert_close(fast(x), wave(x))
    assert kernels(fast) == ["better_sin"] and thunderlab.cache_misses(fast) == 1
    assert tuned.magic_line == view.current()["magic_line"]


def test_it_switches_off_an_executor_that_loses(clock):
    clock.executor("slow", sin=1.0)
    fast, view = viewed(wave, torch.randn(8), executors=["slow"])
    tuned = tune(view, "slow")
    assert outcomes(tuned)["slow off"] == "faster" and kernels(fast) == []
    assert tuned.magic_line == "%%thunder --executors torch"


def test_it_reorders_executors(clock):
    clock.executor("first", sin=-0.1, cos=-0.3)
    clock.executor("second", sin=-0.4)
    fast, view = viewed(wave, torch.randn(8), executors=["first", "second"])
    assert outcomes(tune(view, "first", "second"))["second first"] == "faster"
    assert kernels(fast) == ["first_cos", "second_sin"]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("start", "loss"), [(["mixed"], 0.2), (["mixed"], 2.0), (["torch"], 2.0)])
def test_an_executor_keeps_only_the_regions_that_it_wins(clock, start, loss, dynamic):
    clock.executor("mixed", sin=-0.5, cos=loss)
    fast, view = viewed(wave, torch.randn(8), executors=start, dynamic=dynamic)
    tuned = tune(view, "mixed")
    assert outcomes(tuned)["mixed except in 1 region"] == "faster"
    assert kernels(fast) == ["mixed_sin"]
    assert "cos on f32[" in tuned.report["trials"][-1]["reason"]

    again = thunderlab.jit(wave, **pickle.loads(pickle.dumps(tuned.jit_arguments)))
    for x in torch.randn(2, 8):
        torch.testing.assert_close(again(x), wave(x))
    assert kernels(again) == ["mixed_sin"]
    written = eval(f"dict({tuned.report['jit_arguments']})")
    assert written == tuned.jit_arguments

    view.switch("executor", "mixed", False)
    assert view.current()["magic_line"].startswith("%%thunder --executors torch")
    view.switch("executor", "mixed", True)
    assert kernels(fast) == ["mixed_sin"] and view.current()["tuning"]["in_use"]


def test_two_executors_share_the_regions_by_shape(clock):
    def two_sizes(x, y):
        return x.sin(), y.sin()

    clock.executor("small", sin=lambda x: -0.3 if len(x) == 2 else -0.1)
    clock.executor("large", sin=lambda x: -0.3 if len(x) == 9 else 0.2)
    fast, view = viewed(two_sizes, torch.randn(2), torch.randn(9), executors=["small"])
    tune(view, "small", "large")
    final = thunderlab.last_traces(fast)[-1]
    owners = {n.outputs[0].shape: n.op.name for n in final.nodes if n.op.name.endswith("_sin")}
    assert owners == {(2,): "small_sin", (9,): "large_sin"}


def test_a_wrong_gradient_rules_a_candidate_out(clock):
    clock.executor("fast", lambda result: result * 1.01, cos=-0.5)  # Only the backward has a cos.
    _, view = viewed(lambda x: x.sin().sum(), torch.randn(8, requires_grad=True))
    (trial,) = tune(view, "fast").report["trials"]
    assert trial["outcome"] == "wrong" and trial["fault"].startswith("gradient of x differs")


def test_a_candidate_that_goes_wrong_later_is_not_kept(clock):
    stale = clock.executor("stale", lambda result: result * (1 + (stale.calls > 4)), sin=-0.5)
    _, view = viewed(wave, torch.randn(8))
    assert outcomes(tune(view, "stale"))["stale on"] == "wrong"


def test_a_kernel_that_its_first_run_drops_counts_as_wrong(clock):
    extend.executor(torch.sin, lambda x: x.sin() * 1.05, name="off_by_5")
    _, view = viewed(wave, torch.randn(8))
    (trial,) = tune(view, "off_by_5").report["trials"]
    assert trial["outcome"] == "wrong" and "was dropped" in trial["fault"]


def test_it_says_so_if_the_function_is_wrong_already(clock):
    clock.executor("wrong", lambda result: result * 1.01, sin=-0.5)
    _, view = viewed(wave, torch.randn(8), executors=["wrong"])
    assert "results differ from eager's" in tune(view, "wrong").report["message"]


def test_a_candidate_that_changes_a_branch_fails(clock):
    def branching(x):
        return x + 1 if (x.sin() == 0).all() else x

    clock.executor("rounds", lambda result: result + 1e-9, sin=-0.5)
    _, view = viewed(branching, torch.zeros(8))
    (trial,) = tune(view, "rounds").report["trials"]
    assert trial["outcome"] == "failed" and "Python reads" in trial["reason"]


def test_a_lucky_start_is_not_enough(clock):
    costs = itertools.chain([-0.5] * 6, itertools.repeat(0.0))
    clock.executor("lucky", sin=lambda _: next(costs))
    fast, view = viewed(wave, torch.randn(8))
    tuned = tune(view, "lucky")
    assert outcomes(tuned)["lucky on"] == "same" and not tuned.improved and kernels(fast) == []


@pytest.mark.parametrize("seed", range(5))
def test_noise_alone_changes_nothing(clock, seed):
    noise, names = random.Random(seed), [f"noisy{number}" for number in range(4)]
    for name in names:
        clock.executor(name, sin=lambda _: noise.uniform(-0.4, 0.4))
    _, view = viewed(wave, torch.randn(8), executors=names[:1])
    program = view.call.cache_entry.program
    assert not tune(view, *names).improved and view.call.cache_entry.program is program


def test_equal_programs_rarely_pass_for_faster_and_a_clear_gain_mostly_does():
    noise = random.Random(0)

    def passes(scale):
        def timing(mean):
            return Timing(tuple(mean * noise.lognormvariate(0, 0.1) for _ in range(7)))

        return sum(evidence.is_surely_faster(timing(scale), timing(1)) for _ in range(1000))

    assert passes(1.0) < 10 and passes(0.6) > 950


def test_a_drifting_load_hides_no_gain_and_stalls_are_not_overlooked():
    load = Timing(tuple(1.2**number for number in range(20)))
    assert evidence.is_surely_faster(Timing(tuple(0.9 * each for each in load.samples)), load)
    assert not evidence.is_surely_faster(Timing((0.5,) * 19 + (30.0,)), Timing((1.0,) * 20))


@pytest.mark.parametrize(("elsewhere", "outcome"), [(1.0, "withheld"), (0.0, "faster")])
def test_the_functions_other_calls_must_not_lose(clock, elsewhere, outcome):
    clock.executor("picky", sin=lambda x: -0.5 if x.ndim == 1 else elsewhere)
    fast, view = viewed(wave, torch.randn(2, 2))
    fast(torch.randn(8))
    tuned = tune(view, "picky")
    assert outcomes(tuned)["picky on"] == outcome
    assert ("picky" in tuned.jit_arguments["executors"]) == (outcome == "faster")
    assert ("would be slower" in str(tuned)) == (outcome == "withheld")


def test_a_call_that_cannot_be_replayed_must_not_change(clock):
    clock.executor("fast", sin=-0.5)
    fast, view = viewed(wave, torch.randn(2, 2))
    view.free_replay()
    fast(torch.randn(8))
    trial = tune(view, "fast").report["trials"][0]
    assert trial["outcome"] == "withheld" and "cannot be replayed" in trial["reason"]
    view.set_up(trial["executors"], trial["transforms"])
    assert kernels(fast) == ["fast_sin"] and view.current()["tuning"]["trials"][0]["in_use"]


def test_a_backward_pass_that_is_not_replayed_is_not_vouched_for(clock):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * 2)

    clock.executor("fast", sin=-0.5)
    _, view = viewed(lambda x: Twice.apply(x.sin()), torch.randn(8, requires_grad=True))
    assert outcomes(tune(view, "fast"))["fast on"] == "withheld"


def test_it_ends_within_its_budget(clock):
    names = [clock.executor(f"slow{number}", sin=10.0).name for number in range(8)]
    _, view = viewed(wave, torch.randn(8))
    tuned = tune(view, *names, budget=10)
    assert outcomes(tuned)["slow0 on"] == "slower" and outcomes(tuned)["slow7 on"] == "not tried"
    assert tuned.report["seconds"] <= 10 + 12 * USUAL and "larger budget" in str(tuned)


def test_inductor_waits_for_a_large_budget(clock):
    _, view = viewed(lambda x: x.t(), torch.randn(2, 3))
    trials = {each["label"]: each for each in view.tune(60, transforms=()).report["trials"]}
    assert trials["inductor on"]["outcome"] == "not tried"
    assert "120 s" in trials["inductor on"]["reason"]


def test_a_cells_choice_is_kept_by_its_magic_line(clock):
    clock.executor("mixed", sin=-0.5, cos=2.0)

    class Wave(torch.nn.Module):
        def forward(self, x):
            return wave(x)

    def recorded(executors):
        with thunderlab.record(executors=executors) as view:
            Wave()(torch.randn(8))
        return view

    view = recorded(["mixed"])
    tuned = tune(view, "mixed")
    assert kernels(view) == ["mixed_sin"] and view.current()["run"]["switched_since"]
    assert kernels(recorded(tuned.magic_line.split()[-1])) == ["mixed_sin"]
