import gzip
import json
from pathlib import Path

import pytest
import torch

from thunderlab.report.profile.attribution import attribute, profile_call, totals_by_owner

RECORDINGS = Path(__file__).parents[3] / "shared" / "gpu"


def recording(name):
    if not RECORDINGS.is_dir():
        pytest.skip("the recorded A100 profiles are not beside this checkout")
    return json.loads(gzip.decompress((RECORDINGS / name).read_bytes()))


def event(category, name, start, length, thread=1, **args):
    place = {"pid": 1, "tid": thread, "ts": start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, "args": args, **place}


def test_a_kernel_belongs_to_the_range_around_its_launch():
    events = [
        event("user_annotation", "step", 0, 100),
        event("user_annotation", "first", 10, 10),
        event("user_annotation", "second", 30, 60),
        event("user_annotation", "other thread", 11, 3, thread=2),
        event("cuda_runtime", "cudaLaunchKernel", 12, 2, correlation=1),
        event("cuda_driver", "cuLaunchKernel", 25, 2, correlation=2),
        event("kernel", "late", 40, 5.5, correlation=1, device=0, stream=7),
        event("kernel", "between ranges", 50, 2, correlation=2, device=0, stream=7),
        event("gpu_memcpy", "no launch", 60, 1, correlation=3, device=0, stream=8),
    ]
    spans = attribute({"traceEvents": events})
    totals = totals_by_owner(spans)
    assert totals["first"].kernel_seconds == pytest.approx(5.5e-6)
    assert totals["first"].host_seconds == pytest.approx(10e-6)
    assert totals["second"].kernels == totals["other thread"].kernels == 0
    assert (totals["step"].kernels, totals["step"].gap_seconds) == (1, pytest.approx(4.5e-6))
    assert totals[None].transfer_seconds == pytest.approx(1e-6)
    lanes = {span.lane for span in spans}
    assert lanes == {"host", "host thread 2", "GPU 0 stream 7", "GPU 0 stream 8"}


def test_the_recorded_alexnet_profile():
    spans = attribute(recording("a100_alexnet.json.gz"))
    found = {
        owner: (total.kernels, round(total.kernel_seconds * 1e6))
        for owner, total in totals_by_owner(spans).items()
        if total.kernels
    }
    assert sorted(found.values()) == [(1, 71), (39, 5306), (39, 5315)]
    assert found["[param|cuda]"] == (1, 71)
    assert [time for name, time in found.items() if "measure|forward" in name] == [(39, 5315)]
    kinds = [span.kind for span in spans]
    assert (kinds.count("copy"), kinds.count("memset")) == (16, 3)


def test_the_recorded_triton_profile():
    spans = attribute(recording("a100_triton.json.gz"))
    assert [span.name for span in spans if span.kind == "launch"] == ["cuLaunchKernel"]
    unattributed = totals_by_owner(spans)[None]
    assert (unattributed.kernels, unattributed.kernel_seconds) == (1, pytest.approx(1.76e-6))


def test_a_live_profile_keeps_only_ranges_with_the_prefix():
    def call():
        with torch.profiler.record_function("ours 1"), torch.profiler.record_function("theirs"):
            torch.ones(4).sum()

    assert [span.name for span in profile_call(call, torch.device("cpu"), "ours")] == ["ours 1"]
