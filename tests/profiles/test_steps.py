"""Steps and phases, on built profiles and on real ones."""

import warnings

import pytest
import torch
from torch.profiler import profile, record_function

import thunderlab
from tests.profiles.building import AUTOGRAD, LOADER, Built, launch_bound, record
from thunderlab.report.kineto.work import groups_by

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def micro(seconds):
    return {name: round(time * 1e6) for name, time in seconds.items() if time}


def rank_in(path):
    return thunderlab.load(path).report["profile"]["ranks"][0]


@pytest.mark.parametrize("has_closure", [False, True])
def test_without_the_profilers_steps_a_step_ends_at_the_optimizers(opened, has_closure):
    built = Built()
    for start in range(0, 4000, 1000):
        built.range(LOADER, start, 300)
        built.op("aten::stack", start + 100, 100)
        built.op("aten::mm", start + 300, 100)
        built.op(BACKWARD, start + 500, 90, AUTOGRAD)
        built.op(BACKWARD, start + 610, 90, AUTOGRAD)
        first = start + (300 if has_closure else 700)
        built.range("Optimizer.step#SGD.step", first, start + 850 - first)
        built.range("Optimizer.step#Adam.step", start + 900, 100)
    run = opened(built)["run"]
    assert (run["steps"], run["step_ends_at"], run["step"]["count"]) == (4, "optimizer", 3)
    expected = {"data": 300, "forward": 100, "backward": 200, "optimizer": 250, "other": 150}
    assert [micro(bar["seconds"]) for bar in run["timeline"]] == [expected] * 4


def test_a_repeated_range_makes_steps_and_a_single_one_does_not(opened):
    built = Built()
    built.range("predict", 0, 90)
    assert opened(built)["run"]["steps"] == 0
    for start in (100, 200, 300):
        built.range("predict", start, 90)
    run = opened(built)["run"]
    assert (run["steps"], run["step"]["whole"]["median"]) == (4, 100e-6)


def test_a_step_that_never_ran_is_none_and_an_open_range_ends_with_the_recording(opened):
    built = launch_bound(steps=2)
    built.range("ProfilerStep#12", 2000, 9_000_000)
    built.add("Trace", "PyTorch Profiler (0)", -500, 2550, "PyTorch Profiler", "Spans")
    run = opened(built)["run"]
    assert (run["steps"], run["wall"]) == (2, 2050e-6)


def test_a_long_profile_has_several_steps_in_a_bar(opened):
    rank = opened(launch_bound(steps=600, kernels=1))
    bars = rank["run"]["timeline"]
    assert len(bars) == len(rank["step_windows"]) == len(rank["gpus"][0]["steps"]) == 200
    assert (bars[1]["first"], bars[1]["count"], rank["run"]["steps"]) == (13, 3, 600)


def test_a_slow_step_is_named_and_one_that_compiles_is_not_the_usual(opened):
    built, start = Built(), 0
    for step, length in enumerate([100, 100, 900, 100, 100]):
        built.range(f"ProfilerStep#{step}", start, length)
        built.op("aten::mm", start, 90)
        start += length
    assert any("Step 2 takes 900 µs" in each["message"] for each in opened(built)["findings"])
    built.range("compile (dynamo_timed)", 300, 700)
    assert opened(built)["run"]["step"]["count"] == 4


@pytest.mark.parametrize("name", ["eager.json", "eager.json.gz"])
def test_a_real_profile_has_the_times_that_torch_gives(tmp_path, name):
    profiler = record(tmp_path / name, record_shapes=True, profile_memory=True)
    rank = rank_in(tmp_path / name)
    run, ours = rank["run"], {each["name"]: each for each in groups_by(rank, "operator")}
    assert (run["steps"], run["step_ends_at"], rank["gpus"]) == (3, "profiler", [])
    assert all(run["seconds"][part] for part in ("data", "forward", "backward", "optimizer"))
    theirs = {each.key: each for each in profiler.key_averages()}
    for op in ("aten::addmm", "aten::mm", "aten::gelu"):
        assert ours[op]["count"] == theirs[op].count
        assert ours[op]["seconds"] * 1e6 == pytest.approx(theirs[op].self_cpu_time_total, abs=0.1)
    assert ours["aten::mm"]["backward"] == ours["aten::mm"]["seconds"]
    assert ours["aten::gelu"]["parts"][0]["name"] == "float[4, 32]"


def test_a_real_profile_with_stacks_has_modules_and_lines(tmp_path):
    record(tmp_path / "stacks.json", with_stack=True)
    rank = rank_in(tmp_path / "stacks.json")
    gelu = next(each for each in groups_by(rank, "module") if "GELU" in each["name"])
    assert gelu["name"] == "Sequential_0/GELU_0"
    assert {"aten::gelu", "aten::gelu_backward"} <= {part["name"] for part in gelu["parts"]}
    assert "building.py" in groups_by(rank, "line")[0]["name"]


def test_a_profile_of_our_annotated_traces_has_kernels_by_line(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDERLAB_ANNOTATE_TRACES", "1")
    record(tmp_path / "ours.json", lambda model: thunderlab.jit(model, fallback=False))
    rank = rank_in(tmp_path / "ours.json")
    activation = next(e for e in groups_by(rank, "line") if e["name"].startswith("activation.py:"))
    assert rank["run"]["steps"] == 3 and 0 < activation["backward"] < activation["seconds"]


@pytest.mark.slow
def test_a_profile_of_torch_compile_has_its_compiling_and_its_calls(tmp_path):
    fast = torch.compile(lambda x: x.sin() @ x, backend="aot_eager")
    with profile() as profiler:
        for _ in range(4):
            fast(torch.randn(8, 8))
    profiler.export_chrome_trace(str(tmp_path / "compiled.json"))
    rank = rank_in(tmp_path / "compiled.json")
    assert rank["findings"][0]["message"].startswith("Compiling takes")
    assert any(name.startswith("Torch-Compiled Region") for name in rank["spans"]["names"])


def test_any_name_that_a_range_may_have_opens(tmp_path):
    names = ["<b>", 'the "best" step', "two\nlines", "back\\slash", 'a", "b']
    with warnings.catch_warnings(action="ignore"), profile() as profiler:
        for name in names:
            with record_function(name):
                torch.ones(2).sin()
    profiler.export_chrome_trace(str(tmp_path / "names.json"))
    found = {each["name"] for each in groups_by(rank_in(tmp_path / "names.json"), "annotation")}
    assert len(found) == len(names) and {"<b>", "the 'best' step"} < found
