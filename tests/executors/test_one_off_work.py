"""What an executor does once, at a call, counts as compiling in a recorded run."""

import shutil
import time

import pytest
import torch

import thunderlab
from tests.support import kernels
from thunderlab import extend
from thunderlab.executors.gemm import tuning
from thunderlab.executors.kernel.comparison import RegionCheck
from thunderlab.recording import finite
from thunderlab.util import phases

# Far more than any step here takes. A clock that jumps stands in for the wait.
HOUR = 3600.0


@pytest.fixture
def delays(monkeypatch, tmp_path):
    """A file. The phases' clock gains an hour for each byte that is added to it."""
    finite.scanner()  # The recorder builds its own C before its clock starts.
    log = tmp_path / "delays"
    log.touch()
    monkeypatch.setattr(
        phases, "perf_counter", lambda: time.perf_counter() + HOUR * log.stat().st_size
    )
    return log


def slow_down(monkeypatch, owner, name, log):
    original = getattr(owner, name)

    def slow(*arguments):
        log.write_text(log.read_text() + "\n")
        return original(*arguments)

    monkeypatch.setattr(owner, name, slow)


def hours_by_phase(function, inputs, delays, **options):
    """And the delays during the run. Measuring it afterwards may add more."""
    fast = thunderlab.jit(function, fallback=False, **options)
    optimizer = torch.optim.SGD([each[0] for each in inputs], lr=0.1)
    before = delays.stat().st_size
    with thunderlab.record() as view:
        for arguments in inputs:
            fast(*arguments).sum().backward()
            optimizer.step()
        count = delays.stat().st_size - before
    seconds = view.report["run"]["seconds"]
    hours = {phase: int(time // HOUR) for phase, time in seconds.items() if time >= HOUR}
    return fast, hours, count


def test_a_slow_compiler_counts_as_compiling(delays, monkeypatch, tmp_path):
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\necho >> {delays}\nexec {shutil.which("cc")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(tmp_path / "cache"))
    # These are built for bf16 by their first calls, in the forward and in the backward pass.
    forward = extend.c_elementwise("a -> y", "y = tanhf(a);")
    backward = extend.c_elementwise("g, a -> da", "da = g * (1 - tanhf(a) * tanhf(a));")
    mine = extend.executor(lambda a: a.tanh(), forward, backward=backward, name="slow_to_build")
    inputs = [(torch.randn(9, 7, dtype=torch.bfloat16, requires_grad=True),) for _ in range(3)]
    fast, hours, builds = hours_by_phase(
        lambda x: (x * x + x).tanh(), inputs, delays, executors=[mine, "c"]
    )
    assert builds >= 4 and hours == {"compile": builds}
    assert kernels(fast, "c") and kernels(fast, "slow_to_build")


def test_validation_and_autotuning_count_as_compiling(delays, monkeypatch):
    slow_down(monkeypatch, RegionCheck, "in_samples", delays)
    slow_down(monkeypatch, tuning, "fastest", delays)
    monkeypatch.setattr("thunderlab.executors.kernel.prebuilt.Prebuilt.recall", lambda self: None)
    weight = torch.randn(96, 80)
    inputs = [(torch.randn(rows, 96, requires_grad=True),) for rows in (20, 21, 300, 301)]
    _, hours, count = hours_by_phase(
        lambda x: (x @ weight * 0.731).sin(), inputs, delays, dynamic=True
    )
    assert hours == {"compile": count} and count >= 8


@torch.no_grad()
def test_a_steady_call_compiles_nothing():
    layer = torch.nn.Linear(96, 80)
    fast = thunderlab.jit(lambda x: layer(x).tanh() * 2, dynamic=True, transforms=["int8"])
    for rows in (20, 21):
        fast(torch.randn(rows, 96))
    before = phases.thread.compile_seconds
    fast(torch.randn(22, 96))
    assert phases.thread.compile_seconds == before
