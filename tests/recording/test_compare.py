"""`thunderlab.compare`, on runs whose steps take planted times."""

import itertools

import pytest
import torch
from torch import nn

import thunderlab
from tests.recording.loops import Net, Rows, train
from thunderlab.util import phases


@pytest.fixture
def run(monkeypatch):
    """Records ten steps, whose items take these seconds to load, in turn."""
    now = [0.0]
    monkeypatch.setattr(phases, "perf_counter", lambda: now[0])

    def run(*seconds, model=None, rows=10, batch=1):
        delays = itertools.cycle(seconds)

        class Items(Rows):
            def __getitem__(self, at):
                now[0] += next(delays)
                return super().__getitem__(at)

        with thunderlab.record() as view:
            train(model or Net(), Items(rows), batch=batch)
        return view

    return run


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ((0.5,), "faster"),
        ((2.0,), "slower"),
        ((1.05,), "no detectable difference"),
        ((0.5, 1.2, 1.3), "no detectable difference"),
    ],
)
def test_the_verdict(run, capsys, after, verdict):
    result = thunderlab.compare(run(1.0), run(*after))
    printed = capsys.readouterr().out
    assert result.verdict == verdict and printed == f"{result}\n"
    words = [each for each in ("faster", "slower", "no detectable difference") if each in printed]
    assert words == [verdict] and "10%" in result.data["noise"]


def test_a_stall_in_every_few_steps_counts(run):
    assert thunderlab.compare(run(*[1.0] * 7, 30.0, rows=33), run(1.0, rows=33)).verdict == "faster"


def test_other_batch_sizes_are_compared_per_row(run):
    result = thunderlab.compare(run(1.0), run(0.5, rows=40, batch=4))
    assert (result.verdict, result.data["headline"]["label"]) == (
        "faster",
        "Step, per row of the batch",
    )


def test_paths_and_what_changed(run, tmp_path):
    run(2.0).save(tmp_path / "before.json")
    after = run(1.0, model=nn.Sequential(Net(), nn.Softplus()))
    data = thunderlab.compare(str(tmp_path / "before.json"), after).data
    groups = {group["title"]: group["changes"] for group in data["groups"]}
    assert list(groups) == ["Time per step", "Whole run", "Modules", "Kernels", "Memory"]
    assert [(row["label"], row["difference"], row["tone"]) for row in groups["Time per step"]] == [
        ("data loading", "1 s less", "good")
    ]
    assert any("log1p" in name or "softplus" in name for name in data["kernels_gained"])


def test_single_calls_are_compared_by_their_replays():
    views = []
    for size in (8, 2000):
        fast = thunderlab.jit(lambda x: (x @ x).tanh(), executors=["torch"])
        fast(torch.ones(size, size // 4 + 6)[: size // 4 + 6])
        views.append(thunderlab.explore(fast))
    result = thunderlab.compare(*views)
    assert result.data["headline"]["label"] == "Call"
    assert (
        "f32[8, 8] before" in result.data["noise"] and "f32[506, 506] after" in result.data["noise"]
    )


def test_what_cannot_be_compared(run):
    with pytest.raises(TypeError, match="a view or a report's path"):
        thunderlab.compare(run(1.0), 3)
    with thunderlab.record() as empty:
        pass
    assert thunderlab.compare(empty, empty).verdict == "not measured"
