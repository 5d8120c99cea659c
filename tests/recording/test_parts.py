"""Calls that graph breaks divide, and first calls that capture makes itself."""

import torch
from torch import nn

import thunderlab
from tests.recording.loops import broken_run, one_call_with_effects


def line_text(report, index):
    line = report["lines"][index]
    source = report["sources"][line["source"]]
    return source["text"].splitlines()[line["number"] - source["first_line"]].strip()


def fact(facts, label):
    return next(each for each in facts if each["label"] == label)


def test_each_part_knows_the_breaks_of_its_function():
    view = broken_run()
    assert len(view.calls) == 4
    for call in view.calls:
        report = call.current()
        assert {each["part_of"] for each in report["calls"]} == {"step"}
        breaks = [line_text(report, each["line"]) for each in report["events"]]
        assert [text.split(" ")[0] for text in breaks] == ["before", "after", "loss.backward()"]
        captured = fact(report["verdict"], "Captured")
        assert captured["value"] == "in part" and captured["detail"].startswith("3 graph breaks")


def test_the_finding_names_the_first_break_and_the_time_is_of_a_part():
    report = broken_run().report
    (finding,) = (each for each in report["findings"] if each["view"] == "events")
    assert finding["message"].startswith("The first of 3 graph breaks, at loops.py")
    assert line_text(report, finding["target"]["line"]).startswith("before")
    assert fact(report["verdict"], "Time")["detail"].startswith("this part alone")


def test_a_part_that_updates_and_clears_the_gradients_is_the_optimizer():
    report = broken_run().current()
    assert [each["mode"] for each in report["calls"]] == ["train"] * 3 + ["optimizer"]
    run = report["run"]
    assert (run["steps"], run["step_ends_at"]) == (4, "optimizer")
    assert run["step"]["parts"]["optimizer"]["median"] > 0


def test_explore_lists_the_optimizers_part_last():
    model = nn.Linear(4, 4)
    model.weight.register_hook(torch.clone)
    optimizer = torch.optim.Adam(model.parameters())

    @thunderlab.jit(executors=["torch"])
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    for _ in range(3):
        step(torch.ones(1, 4))
    modes = [each["mode"] for each in thunderlab.explore(step).current()["calls"]]
    assert modes[0] == "train" and set(modes[1:]) == {"optimizer"}


def test_a_call_that_only_capture_has_made_shows_no_time():
    view = one_call_with_effects()
    (call,) = view.current()["calls"]
    assert (call["calls"], call["timed_calls"], call["mode"]) == (1, 0, "train")
    text = repr(view)
    assert "1 call, in eager while it was captured" in text and " 0 µs" not in text
    assert "runs in eager" in fact(view.current()["run"]["verdict"], "Ran compiled")["detail"]


def test_only_a_first_call_with_effects_is_left_out_of_the_time():
    for function, timed in ((lambda x: x.mul_(2), 2), (lambda x: x * 2, 3)):
        fast = thunderlab.jit(function, executors=["torch"])
        for _ in range(3):
            fast(torch.ones(2))
        (call,) = thunderlab.explore(fast).current()["calls"]
        assert (call["calls"], call["timed_calls"]) == (3, timed)
