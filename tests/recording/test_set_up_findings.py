"""A long set-up must not hide other Python that slows every step."""

from thunderlab.report.run.verdict import part_findings

IDLE = dict.fromkeys(("data", "compile", "backward", "optimizer", "waiting"), 0.0)


def finding_about(set_up, in_a_step, steps=50, forward=0.002):
    def bar(first, count, other):
        seconds = IDLE | {"forward": count * forward, "other": other}
        return {"first": first, "count": count, "seconds": seconds}

    seconds = bar(0, steps, set_up + steps * in_a_step)["seconds"]
    parts = {"forward": {"median": forward}, "other": {"median": in_a_step}}
    run = {
        "steps": steps,
        "wall": sum(seconds.values()),
        "seconds": seconds,
        "timeline": [bar(0, 1, set_up + in_a_step), bar(1, steps - 1, (steps - 1) * in_a_step)],
        "step": {"whole": {"median": forward + in_a_step}, "parts": parts},
        "hot_lines": [],
    }
    (finding,), _ = part_findings(run, {})
    return finding


def test_a_slow_step_is_named_although_the_set_up_took_longer():
    finding = finding_about(set_up=2.0, in_a_step=0.018)
    assert "18 ms of the usual step, 90%" in finding["message"]
    assert "paid once" not in finding["next_step"]


def test_a_set_up_before_quick_steps_is_paid_once():
    assert "paid once" in finding_about(set_up=2.0, in_a_step=0.0002)["next_step"]
