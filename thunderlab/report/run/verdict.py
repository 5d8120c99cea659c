"""The line of facts at the top of a run, and the findings about its largest parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

from thunderlab.recording.nan_watch import NanChecks
from thunderlab.report import schema
from thunderlab.report.document import wording
from thunderlab.report.document.verdict import NOT_MEASURED, fact

PART_NAMES: dict[schema.Part, str] = {
    "data": "data loading",
    "compile": "compiling",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "fused": "fused passes",
    "waiting": "waiting",
    "other": "other Python",
}
# A part is worth a finding from this share of the run, and this many seconds.
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 0.05


def parts_of(run: schema.Run) -> Mapping[schema.Part, float]:
    return cast(Mapping[schema.Part, float], {"fused": 0.0} | run["seconds"])


def _running_seconds(run: schema.Run) -> float:
    return max(run["wall"] - run["seconds"]["compile"], 1e-9)


def percent(share: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{min(share, 1):.0%}"


def facts(run: schema.Run, checks: NanChecks) -> list[schema.Fact]:
    return [_wall(run), _step(run), _compiled(run), _compiling(run), _nan(run, checks)]


def _wall(run: schema.Run) -> schema.Fact:
    parts = parts_of(run)
    largest = max(parts, key=parts.__getitem__)
    steps = wording.counted(run["steps"], "step")
    endings = {"raised": f", then {run['error']}", "stopped": ", then it was stopped"}
    share = percent(parts[largest] / (run["wall"] or 1))
    detail = f"{steps}{endings.get(run['outcome'], '')}; {share} {PART_NAMES[largest]}"
    tone: schema.Tone = "neutral" if run["outcome"] == "finished" else "warning"
    return fact("Run", wording.duration(run["wall"]), detail, tone, "run")


def _step(run: schema.Run) -> schema.Fact:
    if (step := run["step"]) is None:
        detail = "it takes a second step, and one in which nothing is compiled"
        return fact("Step", NOT_MEASURED, detail, "neutral", "run")
    time = step["whole"]
    detail = f"{wording.duration(time['low'])} to {wording.duration(time['high'])}"
    if (estimate := run["estimate"]) is not None:
        is_same = estimate["eager_step"] == time["median"]
        eager = "the same" if is_same else f"about {wording.duration(estimate['eager_step'])}"
        detail += f"; eager {eager}, estimated"
    return fact("Step", wording.duration(time["median"]), detail, "neutral", "run")


def _compiled(run: schema.Run) -> schema.Fact:
    seconds, compiled = parts_of(run), run["compiled_seconds"]
    model = seconds["forward"] + seconds["backward"] + seconds["optimizer"] + seconds["fused"]
    of_the_model = percent(compiled / (model or 1))
    detail = f"of the run without compiling, and {of_the_model} of the model and optimizer"
    stops = [each for each in run["events"] if each["kind"] not in ("compile", "recompile")]
    if stops:
        what = "has a graph break" if stops[0]["kind"] == "break" else "fell back"
        detail = f"of the run without compiling; {stops[0]['function']} {what}"
    elif not compiled and _compilations(run):
        detail = "a first call that has side effects runs in eager, while it is captured"
    share = percent(compiled / _running_seconds(run))
    return fact("Ran compiled", share, detail, "warning" if stops else "neutral", "run")


def _compilations(run: schema.Run) -> list[schema.RunEvent]:
    return [each for each in run["events"] if each["kind"] in ("compile", "recompile")]


def _payback(run: schema.Run) -> str:
    if (estimate := run["estimate"]) is None:
        return ""
    if estimate["payback_steps"] is None:
        return "no gain over eager was measured to pay for it"
    return f"pays off after an estimated {wording.counted(estimate['payback_steps'], 'step')}"


def _compiling(run: schema.Run) -> schema.Fact:
    seconds, count = run["seconds"]["compile"], len(_compilations(run))
    if not seconds:
        return fact("Compiling", "none", "", "neutral", "run")
    detail = "; ".join(filter(None, [wording.counted(count, "compilation"), _payback(run)]))
    return fact("Compiling", wording.duration(seconds), detail, "neutral", "run")


def _nan(run: schema.Run, checks: NanChecks) -> schema.Fact:
    """Green only if nothing that the program treats as a loss or a gradient can have slipped by."""
    if (found := run["first_nan"]) is not None:
        step = run["first_nan_step"]
        value = "in a weight" if step is None else f"step {step}"
        value = "after the steps" if is_after_the_steps(run, step) else value
        return fact("First NaN", value, found["message"], "bad", "numerics")
    if checks.whole_steps and not checks.losses:
        value = "none seen" if checks.gradients else "not checked"
        detail = "in the gradients; " * bool(checks.gradients) + "the step returns no loss"
        return fact("First NaN", value, detail, "neutral", "numerics")
    if not checks.losses and not checks.outputs:
        return fact("First NaN", "not checked", "there was no backward pass", "neutral", "numerics")
    tone: schema.Tone = "neutral"
    if checks.unused_nan_step is not None:
        tone = "warning"
        detail = f"in a training loss, but a call returned NaN at step {checks.unused_nan_step}"
    elif not checks.losses:
        detail = "in samples of the results; there was no backward pass"
    elif checks.scaled_loss:
        detail = "in any loss; scaled gradients may overflow, and were not checked"
    elif checks.without_backward:
        calls = wording.counted(checks.without_backward, "call")
        detail = f"in the losses that were used; {calls} had no backward pass"
    elif not checks.gradients or (checks.sampled_gradients and not checks.weights):
        detail = "in any loss" + ", or in samples of the gradients" * bool(checks.gradients)
    else:
        where = "samples of the gradients, or the final weights"
        where = where if checks.sampled_gradients else "or the weights' gradients"
        return fact("First NaN", "none", f"in any loss, {where}", "good", "numerics")
    return fact("First NaN", "none seen", detail, tone, "numerics")


def is_after_the_steps(run: schema.Run, step: int | None) -> bool:
    return run["outcome"] == "finished" and step == run["steps"] and step > 0


def nan_finding(run: schema.Run) -> Iterator[schema.Finding]:
    if (found := run["first_nan"]) is not None:
        step = "Look at that line, and at the batch of that step."
        if found["can_catch"]:
            step = "Run it again with --catch-nan, to find the operation and the line."
        target: schema.Target = {} if found["line"] is None else {"line": found["line"]}
        yield {
            "tone": "bad",
            "message": found["message"],
            "next_step": step,
            "view": "numerics",
            "target": target,
        }


def _set_up_seconds(run: schema.Run) -> float:
    """Other Python before the loop and after it, such as building a model or an import."""
    if (step := run["step"]) is None:
        return 0.0
    ends = (bar for bar in run["timeline"] if bar["first"] == 0 or bar["count"] == 0)
    return max(sum(bar["seconds"]["other"] for bar in ends) - step["parts"]["other"]["median"], 0.0)


def _is_set_up(part: schema.Part, run: schema.Run) -> bool:
    return part == "other" and _set_up_seconds(run) > run["seconds"]["other"] / 2


def _slow_steps(run: schema.Run) -> schema.Finding | None:
    """Other Python that fills the usual step. It names no line: most samples are the set-up's."""
    if (step := run["step"]) is None:
        return None
    other, whole = step["parts"]["other"]["median"], step["whole"]["median"]
    if other <= whole / 2 or other * run["steps"] < _NOTABLE_SECONDS:
        return None
    amount = f"{wording.duration(other)} of the usual step, {percent(other / whole)}"
    return {
        "tone": "neutral",
        "message": f"Other Python takes {amount}.",
        "next_step": "No compiler speeds this up: look for your loop among the sampled lines.",
        "view": "run",
        "target": {},
    }


def model_matters(run: schema.Run) -> bool:
    """Whether advice on the compiled calls could shorten the run."""
    seconds, looping = parts_of(run), _running_seconds(run) - _set_up_seconds(run)
    rest = looping - seconds["forward"] - seconds["backward"] - seconds["fused"]
    return run["steps"] < 2 or rest < max(_NOTABLE_SECONDS, 0.75 * looping)


def part_findings(
    run: schema.Run, report: schema.Report
) -> tuple[list[schema.Finding], list[schema.Finding]]:
    """About the parts that took longer than the forward and backward passes, and about the rest.

    Setting up and compiling are paid once, so they come after a part that slows every step.
    """
    parts, running = parts_of(run), _running_seconds(run)
    model = parts["forward"] + parts["backward"] + parts["fused"]
    least = max(_NOTABLE_SECONDS, _NOTABLE_SHARE * (running - _set_up_seconds(run)))
    candidates: tuple[schema.Part, ...] = ("data", "optimizer", "waiting", "other")
    notable = [each for each in candidates if parts[each] >= least]
    notable.sort(key=lambda each: (_is_set_up(each, run), -parts[each]))
    before = [_about(each, run, report) for each in notable if parts[each] > model]
    after = [_about(each, run, report) for each in notable if parts[each] <= model]
    if run["steps"] > 1 and parts["compile"] > max(running, _NOTABLE_SECONDS):
        in_each_step = sum(parts[each] > model and not _is_set_up(each, run) for each in notable)
        before.insert(in_each_step, _about("compile", run, report))
    return before, after


def _about(part: schema.Part, run: schema.Run, report: schema.Report) -> schema.Finding:
    if _is_set_up(part, run) and (in_each_step := _slow_steps(run)):
        return in_each_step
    seconds, name = parts_of(run)[part], PART_NAMES[part]
    name = "The optimizer" if part == "optimizer" else name[0].upper() + name[1:]
    message = (
        f"{name} takes {wording.duration(seconds)}, {percent(seconds / run['wall'])} of the run"
    )
    target: schema.Target = {}
    hot = next((each for each in run["hot_lines"] if each["part"] == part), None)
    if hot is not None and hot["share"] >= 0.4:
        target["line"] = line = hot["line"]
        place, text = wording.line_place(report, line), wording.line_text(report, line)
        message += (
            f". Most samples of it are at {place}: {text}"
            if hot["share"] > 0.5
            else (f". Many samples of it are at {place}: {text}")
        )
    elif part == "compile" and (payback := _payback(run)):
        message += f": {payback}." if payback.startswith("no") else f", and {payback}."
    else:
        message += "."
    tone: schema.Tone = "warning" if part in ("data", "waiting") else "neutral"
    return {
        "tone": tone,
        "message": message,
        "next_step": _advice(part, run),
        "view": "run",
        "target": target,
    }


def _advice(part: schema.Part, run: schema.Run) -> str:
    if part == "data":
        if run["loader_workers"]:
            return "The workers do not keep up: add more, or make each item cheaper to load."
        return "Give the DataLoader num_workers, or make each item cheaper to load."
    if part == "compile":
        if any(each["kind"] == "recompile" for each in run["events"]):
            return "See the recompiles on the timeline. Each new value of their cause costs one."
        if run["estimate"] is not None and run["estimate"]["payback_steps"] is None:
            return "Compile a larger piece of the program, or run this one in eager."
        return "It is paid once, so a longer run gains more."
    if part == "optimizer":
        return "Its cost is the same for any batch: use larger ones, or accumulate gradients."
    if part == "waiting":
        return "Wait less often, or see which rank or kernel is waited for."
    if _is_set_up(part, run):
        return "Most of it is before the loop or after it, so it is paid once."
    return "No compiler speeds this up: move it out of the loop, or into a module."
