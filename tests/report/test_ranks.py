"""Collectives in the report, measured on two real ranks of which one is late."""

import copy
import gzip
import json
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import thunderlab
from tests.distributed.support import Ranks, on_ranks
from tests.report.programs import facts, node_of, text_of
from thunderlab.distributed import activity, native_collectives
from thunderlab.jupyter.comm import snapshot
from thunderlab.report.export.html import packed
from thunderlab.report.profile import timing
from thunderlab.report.ranks import merging
from thunderlab.report.ranks.periods import Periods

DELAY, STEPS = 0.1, 5


def summed(x):
    y = x.tanh() * 2
    dist.all_reduce(y)
    return y + 1


def relayed(x):
    y = x.tanh()
    if dist.get_rank() == 1:
        dist.send(y, 0)
    else:
        dist.recv(y, 1)
    return y + 1


def parallel(how):
    if how in ("summed", "relayed"):
        return globals()[how]
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    if how == "ddp":
        return DistributedDataParallel(model)
    mesh = dist.init_device_mesh("cpu", (2,))
    if how == "fsdp":
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if how == "columns":  # Only its backward pass communicates.
        return parallelize_module(model[0], mesh, ColwiseParallel())
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train_and_save(how, folder, late=1, steps=STEPS):
    timing._BUDGET = 0.0
    fast = thunderlab.jit(parallel(how), fallback=False)
    for _ in range(steps):
        time.sleep(DELAY * (dist.get_rank() == late))
        y = fast(torch.randn(8, 16, requires_grad=isinstance(fast, nn.Module)))
        if y.requires_grad:
            y.sum().backward()
    logged, path = list(activity.current.entries), folder / f"rank{dist.get_rank()}.json"
    thunderlab.explore(fast).save(path)
    assert list(activity.current.entries) == logged, "the replay communicated, or was logged"
    return path


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return on_ranks(2, train_and_save, "summed", tmp_path_factory.mktemp("ranks"))


def edited(paths, folder, edit):
    """The files, with the second rank's `communication` changed."""
    report = json.loads(paths[1].read_text())
    edit(report["communication"])
    (folder / "edited.json").write_text(json.dumps(report))
    return [paths[0], folder / "edited.json"]


def test_a_traced_collective_has_its_group_bytes_line_and_wait(paths):
    report = thunderlab.load(paths[0]).report
    (rank,) = report["communication"]["ranks"]
    (row,) = rank["collectives"]
    assert (row["kind"], row["bytes"], row["count"]) == ("all_reduce", 8 * 16 * 4, STEPS - 1)
    assert rank["groups"][row["group"]]["ranks"] == [0, 1]
    assert [node_of(report, node)["op"] for node in row["nodes"]] == ["all_reduce", "wait"]
    assert text_of(report, row["line"]) == "dist.all_reduce(y)"
    assert row["wait"]["median"] > DELAY / 2
    assert [call["kind"] for call in rank["calls"]] == ["compiling", *["call"] * (STEPS - 1)]
    late = thunderlab.load(paths[1]).report["communication"]["ranks"][0]
    assert late["collectives"][0]["wait"]["median"] < DELAY / 2


def test_together_they_name_the_straggler_and_can_be_saved(paths, tmp_path):
    view = thunderlab.load(reversed(paths))
    assert facts(view.report)["Straggler"]["value"] == "rank 1"
    assert "Rank 1 kept the others waiting" in str(view)
    early, late = view.report["communication"]["ranks"]
    assert early["held_up"] < DELAY < late["held_up"] <= early["waited"]
    for mine, theirs in zip(early["transfers"], late["transfers"], strict=True):
        assert mine["sequence"] == theirs["sequence"]
        assert theirs["start"] < mine["wait"]["start"] + mine["wait"]["seconds"]
    view.save(tmp_path / "both.json")
    assert thunderlab.load(tmp_path / "both.json").report == view.report
    view.save(tmp_path / "both.trace.json")
    events = json.loads((tmp_path / "both.trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "thread_name"] == ["rank 0", "rank 1"]


def test_the_clock_of_another_machine_is_aligned(paths, tmp_path):
    def move(communication):
        communication["ranks"][0]["host"] = "elsewhere"
        communication["ranks"][0]["epoch"] -= 3600

    found = thunderlab.load(edited(paths, tmp_path, move)).report["communication"]
    expected = thunderlab.load(paths).report["communication"]
    assert found["straggler"] == 1 and "only roughly" in found["note"]
    starts = [
        each["ranks"][1]["calls"][-1]["start"] - each["ranks"][0]["calls"][-1]["start"]
        for each in (found, expected)
    ]
    assert starts[0] == pytest.approx(starts[1], abs=DELAY / 4)


def test_without_measured_waits_no_rank_is_named(paths, tmp_path):
    for path in paths:
        report = json.loads(path.read_text())
        for each in report["communication"]["ranks"][0]["transfers"]:
            each["wait"] = None
        (tmp_path / path.name).write_text(json.dumps(report))
    found = thunderlab.load(tmp_path.glob("*.json")).report["communication"]
    assert found["straggler"] is None and "No wait was measured" in found["message"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(world_size=4), "different sizes"),
        (lambda c: [c.update(rank=0), c["ranks"][0].update(rank=0)], "second report of rank 0"),
        (lambda c: c["ranks"][0].update(epoch=1e9), "same steps of one run"),
        (lambda c: c["ranks"][0]["collectives"][0].update(kind="barrier"), "same steps of one run"),
        (lambda c: c["ranks"][0]["transfers"][0].update(collective=7), "refers to collective 7"),
        (lambda c: c["ranks"].append(copy.deepcopy(c["ranks"][0])), "several ranks already"),
    ],
)
def test_reports_that_do_not_belong_together(paths, tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        thunderlab.load(edited(paths, tmp_path, edit))


def test_a_single_process_records_nothing(paths, tmp_path):
    fast = thunderlab.jit(torch.tanh, fallback=False)
    fast(torch.ones(3))
    assert not fast._thunderlab.wrappers and not native_collectives.patch.holders
    thunderlab.explore(fast).save(tmp_path / "alone.json")
    with pytest.raises(ValueError, match=r"alone\.json records no collective"):
        thunderlab.load([paths[0], tmp_path / "alone.json"])
    with pytest.raises(ValueError, match="empty"):
        thunderlab.load([])


def test_one_step_that_compiled_names_nobody(tmp_path):
    report = thunderlab.load(on_ranks(2, train_and_save, "summed", tmp_path, steps=1)).report
    assert report["communication"]["straggler"] is None
    assert "Run more steps" in report["communication"]["message"]


@pytest.mark.parametrize(
    ("how", "late", "expected"),
    [
        ("ddp", 0, {("DDP", "all_reduce", "backward")}),
        ("relayed", 1, {("trace", "recv", "forward")}),
        pytest.param(
            "fsdp",
            1,
            {("FSDP2", "all_gather", "forward"), ("FSDP2", "reduce_scatter", "backward")},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "tensor",
            0,
            {("trace", "all_reduce", "forward"), ("trace", "all_reduce", "backward")},
            marks=pytest.mark.slow,
        ),
        pytest.param("columns", 1, {("trace", "all_reduce", "backward")}, marks=pytest.mark.slow),
    ],
)
def test_the_late_rank_is_named(how, late, expected, tmp_path):
    report = thunderlab.load(on_ranks(2, train_and_save, how, tmp_path, late)).report
    found = report["communication"]
    assert found["straggler"] == found["rank"] == late
    waiting = found["ranks"][1 - late]
    timed = [row for row in waiting["collectives"] if row["wait"]]
    assert expected <= {(row["issuer"], row["kind"], row["phase"]) for row in timed}
    assert waiting["waited"] > (STEPS - 1) * DELAY / 2


def test_periods():
    periods = Periods([(5, 9), (0, 2), (1, 3), (4, 4)])
    assert periods.stretches == [(0, 3), (5, 9)]
    assert [periods.holds(moment) for moment in (0, 3, 4, 6, 10)] == [
        True,
        False,
        False,
        True,
        False,
    ]
    assert (periods - Periods([(-1, 1), (2, 6), (7, 8)])).stretches == [(1, 2), (6, 7), (8, 9)]


def look_alone():
    """Only rank 0 looks, so a replay that communicated would hang or upset the next sum."""
    timing._BUDGET = 0.0
    fast = thunderlab.jit(summed, fallback=False)
    fast(x := torch.ones(8, 16) * (dist.get_rank() + 1))
    view, report = thunderlab.explore(fast), None
    if dist.get_rank() == 0:
        report = view.report
        with pytest.raises(ValueError, match="other ranks' data"):
            view.diagnose()
    torch.testing.assert_close(fast(x), summed(x))
    return report


def test_a_replay_times_the_computation_and_says_what_it_leaves_out():
    report, _ = on_ranks(2, look_alone)
    assert facts(report)["Time"]["detail"].startswith("without communication")
    assert report["numerics"] is None and "other ranks" in facts(report)["Results"]["detail"]
    timed = {node_of(report, each["node"])["op"] for each in report["timings"]["nodes"]}
    assert timed and timed.isdisjoint({"all_reduce", "wait"})
    assert report["memory"]["peak"] > 0


def look_at_an_operator_whose_backward_communicates():
    @torch.library.custom_op("ranks_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def backward(ctx, grad):
        dist.all_reduce(grad := grad * 2)
        return grad

    doubled.register_autograd(backward)
    fast = thunderlab.jit(lambda x: doubled(x).sum(), fallback=False)
    fast(torch.ones(4, requires_grad=True))
    return facts(thunderlab.explore(fast).report)["Time"] if dist.get_rank() == 0 else None


def test_a_replay_refuses_a_collective_that_the_trace_does_not_show():
    fact, _ = on_ranks(2, look_at_an_operator_whose_backward_communicates)
    assert fact["value"] == "not measured" and "would call all_reduce" in fact["detail"]


def test_a_saved_notebook_keeps_the_latest_steps_and_the_straggler(paths, monkeypatch):
    monkeypatch.setattr(snapshot, "_RECENT_TRANSFERS", 2)
    report = thunderlab.load(paths).report
    whole = data = packed(report)
    kept = []
    while data := snapshot.fitted(report, len(data) - 1, whole):
        cut = json.loads(gzip.decompress(data))["communication"]
        assert cut["straggler"] == 1
        kept.append(len(cut["ranks"][0]["transfers"]))
    assert kept == [STEPS, 2, 0]


def planted(template, number, world_size, transfers):
    """A rank's report whose log is `(group, sequence, start, end)` for each all-reduce."""
    report = copy.deepcopy(template)
    (rank,) = report["communication"]["ranks"]
    report["communication"] |= {"rank": number, "world_size": world_size}
    groups = [[0, 1], [1, 2]]
    rank |= {
        "rank": number,
        "epoch": 0.0,
        "groups": [{"name": str(at), "ranks": each} for at, each in enumerate(groups)],
        "collectives": [rank["collectives"][0] | {"group": at} for at in range(len(groups))],
        "calls": [{"name": "step", "kind": "call", "start": 0.0, "seconds": 10.0}],
        "transfers": [
            {"collective": group, "sequence": sequence, "peer": None, "start": start}
            | {"wait": {"start": start, "seconds": end - start}}
            for group, sequence, start, end in transfers
        ],
    }
    return f"rank{number}.json", report


@pytest.mark.parametrize(
    ("logs", "straggler", "held_up"),
    [
        # Rank 1 is late for rank 0 only because it waits for rank 2.
        ([[(0, 1, 1, 8)], [(1, 1, 1, 7), (0, 1, 7.5, 8)], [(1, 1, 6.5, 7)]], 2, [0, 0.5, 5.5]),
        # They take turns.
        ([[(0, 1, 1, 4), (0, 2, 8, 9)], [(0, 1, 3, 4), (0, 2, 5, 9)]], None, [3, 2]),
        # A slow network is nobody's fault.
        ([[(0, 1, 1, 9)], [(0, 1, 1.25, 9)]], None, [0, 0.25]),
    ],
)
def test_who_is_blamed(paths, logs, straggler, held_up):
    template = thunderlab.load(paths[0]).report
    reports = [planted(template, at, 3, log) for at, log in enumerate(logs)]
    found = merging.together(reports)["communication"]
    assert found["straggler"] == straggler
    assert [rank["held_up"] for rank in found["ranks"]] == held_up
    assert ("Only 2 of the 3 ranks" in found["message"]) == (len(logs) == 2)


def unlogged():
    os.environ["THUNDERLAB_RECORD_COLLECTIVES"] = "0"
    fast = thunderlab.jit(summed, fallback=False)
    fast(torch.ones(8, 16))
    assert not native_collectives.patch.holders and not activity.current.entries
    return thunderlab.explore(fast).current()


@pytest.mark.slow
def test_with_the_log_off_the_collectives_are_listed_without_times():
    with Ranks(2) as fresh:
        reports = fresh.run(unlogged)
    (row,) = reports[0]["communication"]["ranks"][0]["collectives"]
    assert (row["kind"], row["bytes"], row["count"], row["wait"]) == ("all_reduce", 512, 0, None)
    assert facts(reports[0])["Waiting"]["value"] == "not measured"
    together = merging.together([("", report) for report in reports])["communication"]
    assert together["straggler"] is None and "No wait was measured" in together["message"]


def lose_a_rank(where):
    fast = thunderlab.jit(parallel("ddp"), fallback=False)
    for _ in range(3):
        fast(torch.randn(8, 16)).sum().backward()
    loss = fast(torch.randn(8, 16)).sum()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out"):
        loss.backward() if where == "backward" else dist.all_reduce(torch.ones(4))
    return activity.current.entries[-1].kind, activity.current.entries[-1].wait


@pytest.mark.slow
@pytest.mark.parametrize("where", ["backward", "plain"])
def test_measuring_a_native_wait_does_not_swallow_its_error(where):
    with Ranks(2, group_timeout=60) as fresh:
        outcomes = {rank: result for rank, _, result in fresh.outcomes(lose_a_rank, where)}
    assert outcomes == {0: ("all_reduce", None), 1: "the process died"}
