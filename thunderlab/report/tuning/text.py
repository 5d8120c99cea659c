"""A tuning in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from thunderlab.report import schema
from thunderlab.report.document import wording


def message(trials: Sequence[schema.Trial], gain: schema.Change | None, is_right: bool) -> str:
    """`is_right` says whether the program that the tuning leaves gave the right results."""

    def labels(outcome: str) -> list[str]:
        return [each["label"] for each in trials if each["outcome"] == outcome]

    timed = sum(each["time"] is not None for each in trials)
    if gain is not None:
        latest = {label.split()[0]: label for label in labels("faster")}  # By executor.
        text = f"{gain['difference']} with {' and '.join(latest.values())}."
    elif withheld := labels("withheld"):
        text = f"Nothing was changed: {withheld[0]} is faster here, but may slow other work."
    elif timed:
        count = wording.counted(timed, "candidate")
        text = f"Nothing was changed: of {count} timed, none was faster beyond noise."
    else:
        text = "Nothing was changed: no candidate was timed."
    if left := labels("not tried"):
        more = left[0] if len(left) == 1 else f"{len(left)} more"
        text += f" A larger budget would try {more}."
    if not is_right:
        text += " The function's results differ from eager's: diagnose it."
    return text


def _error(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}" if error else "0"


def _outcome(trial: schema.Trial) -> str:
    parts: list[str] = []
    if trial["time"] is None:
        parts.append("" if trial["outcome"] == "idle" else trial["outcome"])
    else:
        medians = (each["median"] for each in (trial["time"], trial["against"]) if each)
        parts += trial["difference"], " vs ".join(map(wording.duration, medians))
        if "peak" in trial:
            parts += f"peak {wording.size(trial['peak'])}", f"error {_error(trial['error'])}"
        if "gradient_error" in trial:
            parts.append(f"in gradients {_error(trial['gradient_error'])}")
        parts.append("not kept" if trial["outcome"] == "withheld" else "")
    return ": ".join(
        filter(None, [", ".join(filter(None, parts)), trial["reason"], trial["fault"]])
    )


def lines(tuning: schema.Tuning) -> Iterator[str]:
    yield f"Tuning: {tuning['message']}"
    if (gain := tuning["gain"]) is not None:
        yield f"  {gain['before']} -> {gain['after']}"
    if not tuning["in_use"]:
        yield "  The function has been switched since."
    yield f"  {tuning['magic_line']}"
    yield f"  thunderlab.jit(..., {tuning['jit_arguments']})"
    groups = {"Executors": tuning["trials"], "Transforms, yours to pick": tuning["tradeoffs"]}
    width = max((len(each["label"]) for group in groups.values() for each in group), default=0)
    for title, group in groups.items():
        if group:
            yield title
            yield from (f"  {each['label']:<{width}}  {_outcome(each)}" for each in group)
