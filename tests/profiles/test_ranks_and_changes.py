"""Several ranks' profiles as one, and two profiles side by side."""

import pytest

import thunderlab
from tests.profiles.building import Built, launch_bound, rank_of
from thunderlab.report.kineto import assembly

EARLY, LATE = [2000] * 4, [8000] * 4


def saved(folder, *profiles):
    return [each.save(folder / f"{at}.pt.trace.json.gz") for at, each in enumerate(profiles)]


def test_the_rank_that_arrives_last_is_the_straggler(tmp_path):
    paths = saved(tmp_path, rank_of(2, EARLY), rank_of(0, EARLY), rank_of(1, LATE))
    view = thunderlab.load(*paths)
    profile = view.report["profile"]
    assert profile["straggler"] == 1 and view.report["run"] == profile["ranks"][1]["run"]
    times = [(each["rank"], each["waited"], each["held_up"]) for each in profile["ranks"]]
    assert times == [(0, 0.024, 0), (1, 0, 0.024), (2, 0.024, 0)]
    assert "Rank 1 kept the others waiting for 24 ms" in str(view)
    assert "Only 3 of the 4 ranks" in str(view)
    assert thunderlab.load(paths).report == thunderlab.load(tmp_path).report == view.report


def test_ranks_that_take_turns_have_no_straggler(tmp_path):
    paths = saved(tmp_path, rank_of(0, [2000, 8000] * 2), rank_of(1, [8000, 2000] * 2))
    assert thunderlab.load(paths).report["profile"]["straggler"] is None


def test_another_machines_clock_is_set_by_the_collectives(tmp_path):
    ahead = rank_of(1, LATE, clock=3_000_000, host_name="b")
    paths = saved(tmp_path, rank_of(0, EARLY, host_name="a"), ahead)
    profile = thunderlab.load(paths).report["profile"]
    assert [each["offset"] for each in profile["ranks"]] == [0, 0]
    assert profile["straggler"] == 1 and "moved by up to 3 s" in profile["message"]


def test_collectives_that_one_profile_lacks_are_not_paired_with_others(tmp_path):
    paths = saved(tmp_path, rank_of(0, EARLY, skipped=[0, 2]), rank_of(1, LATE, skipped=[3]))
    profile = thunderlab.load(paths).report["profile"]
    assert profile["ranks"][0]["waited"] == 0.006 and "the 1 collective" in profile["message"]


def test_ranks_beyond_the_room_for_lanes_keep_their_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "MAX_DRAWN_EVENTS", 50)
    paths = saved(tmp_path, rank_of(0, EARLY), rank_of(1, LATE))
    first, second = thunderlab.load(paths).report["profile"]["ranks"]
    assert first["spans"] and second["spans"] is None and second["totals"]["kernels"] == 8


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (rank_of(0, LATE, host_name="a"), "both of rank 0"),
        (launch_bound(), "names no rank"),
        (rank_of(1, LATE, clock=10**9, host_name="a"), "not of the same steps"),
    ],
)
def test_files_that_are_not_ranks_of_one_run_are_refused(tmp_path, other, message):
    with pytest.raises(ValueError, match=message):
        thunderlab.load(saved(tmp_path, rank_of(0, EARLY, host_name="a"), other))


def test_a_report_and_a_profile_do_not_open_together(tmp_path):
    (path,) = saved(tmp_path, rank_of(0, EARLY))
    thunderlab.load(path).save(tmp_path / "report.json")
    with pytest.raises(ValueError, match="one at a time"):
        thunderlab.load(path, tmp_path / "report.json")


def test_gloos_collectives_overlap_the_hosts_operators(opened):
    built = Built()
    built.op("aten::mm", 0, 300)
    built.range("gloo:all_reduce", 100, 900, thread=105)
    rank = opened(built)
    overlap = rank["communication"]
    assert (overlap["overlapped"], overlap["exposed"]) == (200e-6, 700e-6)
    assert rank["run"]["seconds"]["waiting"] == 700e-6


def test_two_profiles_compare_per_step(tmp_path):
    fused = launch_bound(steps=8, kernels=10, kernel="fused")
    before, after = saved(tmp_path, launch_bound(), fused)
    result = thunderlab.compare(before, after)
    assert result.verdict == "faster" and result.data["headline"]["difference"].startswith("5.0")
    rows = {group["title"]: group["changes"][0] for group in result.data["groups"]}
    assert rows["GPU"]["label"] == "waiting for launches"
    assert (rows["Operators"]["before"], rows["Operators"]["after"]) == ("100 µs", "20 µs")
    assert result.data["kernels_gained"] == ["fused"]
    assert result.data["kernels_lost"] == ["tiny<float>"]
    assert thunderlab.compare(after, before).verdict == "slower"
    assert thunderlab.compare(before, before).verdict == "no detectable difference"


def test_two_steps_are_too_few_for_a_verdict(tmp_path):
    result = thunderlab.compare(*saved(tmp_path, launch_bound(2), launch_bound(2, pace=80)))
    assert result.verdict == "not measured" and "GPU" in str(result)


def test_a_comparison_says_if_only_one_side_recorded_stacks(tmp_path):
    slowed = launch_bound(pace=80)
    slowed.python("train.py(1): main", 0, 100)
    result = thunderlab.compare(*saved(tmp_path, slowed, launch_bound()))
    assert "Only one side was profiled with_stack" in result.data["noise"]
