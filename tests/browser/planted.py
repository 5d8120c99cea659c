"""A run whose every figure is known, grafted onto a real report."""

import copy

PARTS = ("data", "compile", "forward", "backward", "optimizer", "waiting", "other")
USUAL = {"data": 0.006, "forward": 0.002, "backward": 0.003, "optimizer": 0.001, "other": 0.0005}


def seconds(**parts):
    return dict.fromkeys(PARTS, 0.0) | parts


def spread(median):
    return {"median": median, "low": 0.9 * median, "high": 1.1 * median, "runs": 5}


def change(label, before, after, difference, tone="neutral"):
    return {
        "label": label,
        "before": before,
        "after": after,
        "difference": difference,
        "tone": tone,
    }


def event(step, kind, message):
    return {
        "step": step,
        "kind": kind,
        "function": "model",
        "message": message,
        "advice": "",
        "line": 0,
    }


def comparison():
    headline = change("Time per step", "25.0 ms", "12.5 ms", "twice as fast", "good")
    loading = change("Data loading", "18.5 ms", "6.00 ms", "three times as fast", "good")
    forward = change("Forward", "2.01 ms", "2.00 ms", "no detectable difference")
    return {
        "before": "Run [2]",
        "after": "Run [3]",
        "verdict": "faster",
        "headline": headline,
        "noise": "Steps vary by 10%.",
        "groups": [{"title": "Time per step", "note": "Medians.", "changes": [loading, forward]}],
        "kernels_gained": ["layer_norm, gelu"],
        "kernels_lost": ["<b>relu</b>"],
    }


def with_run(report, steps=40):
    """Step 0 compiles for 3 s and step 9 recompiles. An evaluation follows the last step."""
    call = {"call": 1, "calls": 1, "seconds": 0.005}
    timeline = [
        {"first": at, "count": 1, "seconds": seconds(**USUAL), "longest": 0.0125, "calls": [call]}
        for at in range(steps)
    ]
    timeline[0]["seconds"]["compile"], timeline[9]["seconds"]["compile"] = 3.0, 0.5
    timeline[20]["seconds"]["data"] = 0.0185
    evaluation = [{"call": 2, "calls": 4, "seconds": 0.004}]
    rest = seconds(forward=0.004, other=0.001)
    timeline.append(
        {"first": steps, "count": 0, "seconds": rest, "longest": 0.0, "calls": evaluation}
    )
    totals = {part: sum(bar["seconds"][part] for bar in timeline) for part in PARTS}
    calls = [
        {
            "id": 1,
            "name": "model",
            "mode": "train",
            "sizes": "x f32[32, 64]",
            "calls": 40,
            "calls_at_sizes": 36,
        },
        {
            "id": 2,
            "name": "evaluate",
            "mode": "eval",
            "sizes": "x f32[50, 64]",
            "calls": 4,
            "calls_at_sizes": 4,
        },
    ]
    shared = {
        "calls": [each | {"seconds": 0.2 / each["id"], "rows": None} for each in calls],
        "measuring": {"state": "done", "reason": ""},
    }
    run = {
        "started": 1.7e9,
        "outcome": "finished",
        "error": "",
        "wall": sum(totals.values()),
        "seconds": totals,
        "compiled_seconds": 0.204,
        "steps": steps,
        "step_ends_at": "optimizer",
        "step": {"whole": spread(0.0125), "parts": {}, "means": {}, "count": steps - 2},
        "estimate": {"eager_step": 0.016, "payback_steps": 1000, "note": "From replays."},
        "first_nan_step": None,
        "first_nan": None,
        "timeline": timeline,
        "events": [event(0, "compile", ""), event(9, "recompile", "a batch of 2 rows")],
        "hot_lines": [{"part": "data", "line": 0, "share": 0.9}],
        "verdict": [
            {
                "label": "Wall time",
                "value": "4.02 s",
                "detail": "",
                "tone": "neutral",
                "view": "run",
            }
        ],
        "loader_workers": 0,
        "switched_since": False,
        "note": "Planted.",
    }
    other = copy.deepcopy(report) | shared | {"call": 2, "name": "evaluate"}
    other["verdict"][0]["value"] = "the evaluation's own"
    return (
        report | shared | {"call": 1, "run": run, "since_previous": comparison(), "others": [other]}
    )
