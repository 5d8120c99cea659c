"""Kernels, their owners, and the causes of idle time, on built profiles."""

import random

import numpy as np
import pytest

from tests.profiles.building import AUTOGRAD, LOADER, Built, launch_bound
from thunderlab.report.kineto import work
from thunderlab.report.kineto.intervals import Intervals, Partition


def micro(seconds):
    return {name: round(time * 1e6, 3) for name, time in seconds.items() if time}


def table(rank, by):
    groups = work.groups_by(rank, by)
    return {each["name"]: (each["count"], round(each["seconds"] * 1e6, 3)) for each in groups}


def test_a_kernel_belongs_to_what_was_open_around_its_launch(opened):
    built = Built()
    built.range("outer", 0, 1000)
    built.range("first", 10, 50)
    built.op("aten::linear", 15, 30)
    built.kernel("gemm", 20, 500, 100, op="aten::addmm")  # It runs while "second" is open.
    built.range("second", 400, 300)
    built.kernel("triton_0", 410, 600, 1.76, api="cuda_driver")
    built.kernel("gemm", 420, 610, 40, op="aten::mm", thread=AUTOGRAD)
    built.kernel("orphan", None, 700, 5)
    built.kernel("Memcpy HtoD", 800, 810, 30, category="gpu_memcpy", bytes=4000)
    built.kernel("Memset", 820, 850, 1, category="gpu_memset")
    rank = opened(built)
    assert table(rank, "annotation") == {"first": (1, 100), "": (2, 45), "second": (1, 1.76)}
    assert table(rank, "operator") == {"aten::addmm": (1, 100), "aten::mm": (1, 40), "": (2, 6.76)}
    assert table(rank, "kernel")["gemm"] == (2, 140)
    assert table(rank, "copy") == {"Memcpy HtoD": (1, 30), "Memset": (1, 1)}
    assert table(rank, "host")["aten::linear"] == (1, 24)
    totals = rank["totals"]
    assert (totals["kernels"], totals["copies"], totals["memsets"]) == (4, 1, 1)
    assert totals["kernel_seconds"] == pytest.approx(146.76e-6)


def test_a_gradients_kernel_has_the_module_and_line_of_its_forward_operator(opened):
    built = Built()
    built.python("/home/someone/train.py(3): main", 0, 1000)
    built.python("nn.Module: Net_0", 5, 200)
    built.python("model.py(40): forward", 6, 190)
    built.python("nn.Module: Linear_1", 10, 100)
    built.python("torch/nn/modules/linear.py(130): forward", 11, 90)
    built.kernel("gemm", 21, 30, 10, op="aten::addmm")
    built.kernel("loss", 301, 310, 3, op="aten::mse_loss")
    built.op("autograd::engine::evaluate_function: AddmmBackward0", 500, 100, AUTOGRAD)
    built.op("AddmmBackward0", 502, 90, AUTOGRAD)
    built.kernel("gemm", 510, 520, 25, op="aten::mm", thread=AUTOGRAD)
    built.gradient_arrow(20, 502)
    rank = opened(built)
    assert table(rank, "module") == {"Net_0/Linear_1": (2, 35), "": (1, 3)}
    assert table(rank, "line") == {"model.py:40 forward": (2, 35), "train.py:3 main": (1, 3)}
    assert work.groups_by(rank, "module")[0]["backward"] == pytest.approx(25e-6)
    assert "someone" not in str(rank)
    lanes = [lane["name"] for lane in rank["spans"]["lanes"]]
    assert lanes == [
        "Python stack",
        "Main thread",
        "Backward thread",
        "GPU 0 stream 7",
        "GPU 0 idle",
    ]


def test_the_kernels_of_a_graph_share_its_launch(opened):
    built = Built()
    built.range("replay", 0, 20)
    built.add("cuda_runtime", "cudaGraphLaunch", 5, 10, correlation=77)
    for start in (20, 32, 44):
        built.add("kernel", "node", start, 10, 7, 0, correlation=77)
    rank = opened(built)
    assert table(rank, "annotation") == {"replay": (3, 30)}
    assert micro(rank["gpus"][0]["seconds"]) == {"compute": 30, "launch": 20, "queued": 4}


@pytest.mark.parametrize(
    ("add", "cause", "finding"),
    [
        (lambda b: b.range(LOADER, 200, 5000), "data", "Bound by data loading"),
        (lambda b: b.range("compile_fx (dynamo_timed)", 200, 5000), "compile", "the compiler"),
        (lambda b: b.call("cudaMalloc", 200, 5000), "allocation", "memory is allocated"),
        (lambda b: b.op("aten::normal_", 200, 5000), "operator", "5 ms, is in aten::normal_"),
        (lambda b: b.range("log metrics", 200, 5000), "python", "is in log metrics"),
    ],
)
def test_a_long_gap_is_charged_to_what_the_host_did(opened, add, cause, finding):
    built = Built()
    built.kernel("gemm", 0, 0, 200)
    add(built)
    built.kernel("gemm", 5200, 5200, 100, op="aten::mm")
    rank = opened(built)
    (gpu,) = rank["gpus"]
    assert micro(gpu["seconds"])[cause] == pytest.approx(5000, abs=1)
    (gap,) = gpu["gaps"]
    assert (gap["cause"], gap["before"], gap["seconds"]) == (cause, "aten::mm", 5e-3)
    assert finding in rank["findings"][0]["message"]
    assert rank["findings"][0]["window"]["start"] == 200e-6


def test_tiny_kernels_are_bound_by_launches(opened):
    rank = opened(launch_bound())
    assert micro(rank["gpus"][0]["seconds"]) == {"compute": 400, "launch": 3590, "python": 10}
    assert rank["gpus"][0]["name"] == "GPU 0 (Pretend GPU)"
    message = rank["findings"][0]["message"]
    assert message.startswith("Bound by launches") and "2 µs" in message and "20 µs" in message
    assert [bar["first"] for bar in rank["run"]["timeline"]] == [10, 11, 12, 13]
    assert [micro(step)["compute"] for step in rank["gpus"][0]["steps"]] == [100] * 4
    assert table(rank, "kernel") == {"tiny<float>": (200, 400)}


def test_a_read_that_drains_the_queue_is_named(opened):
    built = Built()
    for start in range(0, 2000, 200):
        built.kernel("gemm", start + 1, start + 10, 100, op="aten::mm")
        built.op("aten::_local_scalar_dense", start + 20, 100)
        built.call("cudaStreamSynchronize", start + 25, 90)
    rank = opened(built)
    assert micro(rank["gpus"][0]["seconds"])["sync"] == 900
    assert micro(rank["run"]["seconds"])["waiting"] == 900
    assert "The commonest is .item(), 10 times" in rank["findings"][0]["message"]


def test_a_gap_with_its_work_queued_or_unlaunched_is_not_the_hosts(opened):
    built = Built()
    built.range(LOADER, 20, 980)
    built.kernel("a", 0, 0, 100)
    built.kernel("b", 10, 400, 100)
    built.kernel("c", None, 900, 100)
    seconds = micro(opened(built)["gpus"][0]["seconds"])
    assert seconds == {"compute": 300, "queued": 300, "unknown": 400}


def test_launches_whose_kernels_were_dropped_are_not_blamed_on_the_host(opened):
    built = Built()
    built.op("aten::linear", 0, 9000)
    built.kernel("gemm", 0, 0, 100)
    for start in (1100, 3000, 5000):
        built.call("cudaLaunchKernel", start, 4)
    for start in (1, 1101):  # The runtime calls the driver, and that is no further launch.
        built.call("cuLaunchKernel", start, 2)
    rank = opened(built)
    assert micro(rank["gpus"][0]["seconds"]) == {"compute": 100, "operator": 1000, "unknown": 7900}
    assert "no kernel for 3 of its 4 launches" in rank["findings"][0]["message"]


def test_a_profile_with_launches_and_no_kernel_at_all_says_so(opened):
    built = Built()
    built.op("aten::mm", 0, 100)
    built.call("cuLaunchKernel", 10, 4), built.call("cudaGraphLaunch", 20, 4)
    assert "no kernel for 2 of its 2 launches" in opened(built)["findings"][0]["message"]


@pytest.mark.parametrize(
    ("add", "name", "advice"),
    [
        (Built.call, "cudaStreamCreateWithFlags", "when it starts the GPU"),
        (Built.op, "Torch-Compiled Region: 0/0", "torch.compile's own host code"),
        (Built.op, "aten::normal_", "Move that work"),
    ],
)
def test_the_advice_on_a_slow_call_suits_its_kind(opened, add, name, advice):
    built = Built()
    add(built, name, 0, 5000)
    built.kernel("gemm", 5000, 5005, 100)
    assert advice in opened(built)["findings"][0]["next_step"]


def test_the_costliest_is_a_kernel_where_most_have_no_operator(opened):
    built = Built()
    built.kernel("small", 1, 5, 100, op="aten::add")
    built.kernel("replayed", 20, 105, 900)
    assert "replayed has the most: 90%" in opened(built)["findings"][0]["message"]


def test_a_host_that_runs_ahead_has_the_gpus_step(opened):
    built = Built()
    for step in range(5):
        built.range(f"ProfilerStep#{step}", 100 * step, 100)
        built.kernel("gemm", 100 * step + 1, 10 + 3000 * step, 3000, op="aten::mm")
    built.call("cudaDeviceSynchronize", 500, 14_510)
    rank = opened(built)
    assert rank["run"]["step"]["whole"]["median"] == pytest.approx(3e-3)
    assert "the host runs ahead" in rank["run"]["verdict"][1]["detail"]
    assert rank["findings"][0]["message"].startswith("Bound by the GPU")


def test_overlap_counts_each_moment_once(opened):
    built = Built()
    built.kernel("gemm", 0, 0, 400)
    built.kernel("gemm", 5, 300, 200, stream=8)
    built.all_reduce(20, 200, 800)
    stated = {"Collective name": "_allgather_base", "In msg nelems": 8, "dtype": "BFloat16"}
    built.kernel("ncclDevKernel_AllGather_RING_LL(int)", 40, 900, 100, stream=10, **stated)
    rank = opened(built)
    overlap = rank["communication"]
    assert micro({key: overlap[key] for key in ("seconds", "overlapped", "exposed")}) == {
        "seconds": 900,
        "overlapped": 300,
        "exposed": 500,
    }
    rows = [(row["kind"], row["bytes"]) for row in overlap["collectives"]]
    assert rows == [("all_reduce", 4000), ("all_gather", 16)]
    assert micro(rank["gpus"][0]["seconds"]) == {"compute": 500, "communication": 500}
    assert "largest part is all_reduce" in rank["findings"][0]["message"]


def test_each_gpu_of_a_process_has_its_own_time(opened):
    built = Built()
    built.kernel("small", 0, 0, 10, device=0)
    built.kernel("large", 5, 0, 100, device=3)
    gpus = opened(built)["gpus"]
    assert [(gpu["name"], micro(gpu["seconds"])["compute"]) for gpu in gpus] == [
        ("GPU 3", 100),
        ("GPU 0", 10),
    ]


def test_the_smallest_groups_share_a_row_so_that_the_table_adds_up(opened, monkeypatch):
    monkeypatch.setattr(work, "MAX_GROUPS", 3)
    built = Built()
    for size in range(1, 6):
        built.kernel(f"k{size}", 10 * size, 10 * size, size)
    assert table(opened(built), "kernel") == {"k5": (1, 5), "k4": (1, 4), "3 others": (3, 6)}


@pytest.mark.parametrize("seed", range(20))
def test_any_events_add_up_and_no_row_overlaps_itself(opened, seed):
    rng, built = random.Random(seed), Built()
    names = [LOADER, "Optimizer.step#SGD.step", "ProfilerStep#1", "gloo:all_reduce", "mine"]
    for _ in range(rng.randrange(1, 40)):
        start, length = rng.randrange(3000), rng.choice([0, 1, 30, 900])
        match rng.randrange(6):
            case 0:
                built.range(rng.choice(names), start, length, rng.choice([100, 102]))
            case 1:
                built.op("autograd::engine::evaluate_function: A", start, length, AUTOGRAD)
            case 2:
                built.call(rng.choice(["cudaStreamSynchronize", "cudaFree"]), start, length)
            case 3:
                built.python(rng.choice(["nn.Module: M_0", "a.py(1): f"]), start, length)
            case 4:
                built.all_reduce(start, rng.randrange(3000), length)
            case 5:
                built.kernel("k", rng.choice([start, None]), rng.randrange(3000), length)
    rank = opened(built)
    wall, spans = rank["run"]["wall"], rank["spans"]
    for seconds in (rank["run"]["seconds"], *(gpu["seconds"] for gpu in rank["gpus"])):
        assert sum(seconds.values()) == pytest.approx(wall) and min(seconds.values()) >= 0
    kernels = [each["dur"] for each in built.events if each["cat"] == "kernel"]
    assert sum(time for _, time in table(rank, "kernel").values()) == sum(kernels)
    starts = np.cumsum(spans["start_delta_ns"])
    for lane in spans["lanes"]:
        row_ends = {}
        for at in range(lane["first"], lane["first"] + lane["count"]):
            assert row_ends.get(spans["depth"][at], 0) <= starts[at]
            row_ends[spans["depth"][at]] = starts[at] + spans["duration_ns"][at]


@pytest.mark.parametrize("seed", range(20))
def test_intervals_agree_with_sets_of_moments(seed):
    rng = np.random.default_rng(seed)
    layers, moments = {}, {}
    for name in "ab":
        starts = rng.integers(0, 90, rng.integers(0, 8))
        ends = starts + rng.integers(0, 20, len(starts))
        layers[name] = Intervals(starts, ends)
        moments[name] = {at for pair in zip(starts, ends, strict=True) for at in range(*pair)}
    low, high = np.sort(rng.integers(0, 101, 2))
    window = set(range(low, high))
    (found,) = Partition(layers, "rest", 100).seconds_in(np.array([low]), np.array([high]))
    assert {name: round(time * 1e9) for name, time in found.items()} == {
        "a": len(window & moments["a"]),
        "b": len(window & moments["b"] - moments["a"]),
        "rest": len(window - moments["a"] - moments["b"]),
    }
