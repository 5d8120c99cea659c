"""A new cache entry's first call, which capture may have made already."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunderlab import _torch
from thunderlab.capture import Captured
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.outcomes import RealCall
from thunderlab.ir import CheckFailed
from thunderlab.runtime import usage
from thunderlab.runtime.autograd.checkpoints import Call, Checkpoint
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.example_inputs import ExampleInputs
from thunderlab.runtime.pipeline import Program
from thunderlab.util import phases
from thunderlab.util.replay import replaying


class FirstCall(NamedTuple):
    cache_entry: CacheEntry
    inputs: Sequence[Any]
    held: Any
    outputs: Sequence[Any]
    sizes: usage.SizeKey
    started: float | None  # When the program began to run. None if it has not run.


def first_call(
    captured: Captured,
    program: Program,
    call: Call,
    checkpoint: Checkpoint | None,
    check: Callable[[CacheEntry, Sequence[Any]], None] | None,
) -> FirstCall:
    """Make the entry. Run its program, unless that would repeat what capture has done."""
    real = captured.real
    inputs, held = captured.prologue.run(*call) if real is None else (real.inputs, ())
    communicates = any(node.op.communicates for node in captured.trace.nodes)
    is_whole = captured.ends_at is None and type(call[0]) is not ResumePoint
    is_pure = is_whole and not (captured.has_effects or program.written_inputs or communicates)
    kept = ExampleInputs(*call, inputs, is_pure=is_pure, program=program)
    if real is not None:
        kept.rewind(real.positions)
    sizes = usage.size_key(inputs)
    cache_entry = CacheEntry.of(captured, program, usage.Usage(kept, sizes), is_whole=is_whole)
    kept.cache_entry = weakref.ref(cache_entry)
    if real is not None and real.earlier is None:
        if checkpoint:
            checkpoint.note(None)
        return FirstCall(cache_entry, inputs, held, real.outputs, sizes, None)

    def run() -> Sequence[Any]:
        if check is not None:
            check(cache_entry, inputs)
        with phases.running():
            if checkpoint:
                return checkpoint.run(cache_entry, inputs, held, call)
            return cache_entry.run(inputs, held)

    def run_somehow() -> Sequence[Any]:
        try:
            return run()
        except CheckFailed:
            # Python depends on the last bits of a float, which fused kernels round differently.
            cache_entry.program = program.with_executors(("torch",))
            return run()

    started = phases.running_time()
    outputs = run_somehow() if real is None else _run_again(real, program, run_somehow)
    return FirstCall(cache_entry, inputs, held, outputs, sizes, started)


def _run_again(real: RealCall, program: Program, run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """From the state before the call, so that its results are the transformed ones."""
    assert real.earlier is not None
    written = (real.inputs[at] for at in program.written_inputs)
    tensors = tuple(each for each in written if not each.is_inference())
    versions = tuple(each._version for each in tensors)
    real.earlier.exchange()
    try:
        with replaying(real.earlier.received):
            outputs = run()
    except BaseException:
        real.earlier.exchange()
        raise
    finally:
        _torch.unsafe_set_version_counter(tensors, versions)
    real.adopt(outputs)
    return outputs
