"""A region's buffers: which inputs a graph reads in place, and who owns its outputs."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from thunderlab import _torch
from thunderlab.executors.cudagraphs.recording import GraphRecorder
from thunderlab.executors.kernel.reference import Tensors, as_results
from thunderlab.ir import TensorType
from thunderlab.util import phases

# Kernels are built in the first call. A backward pass sees its inputs settle in the third.
_PLAIN_CALLS = 2
# An input whose move has spoiled this many recordings is copied from then on.
_MAX_MOVES = 2
_MAX_RECORDINGS = 12

Place = tuple[int, tuple[int, ...]]


def _holders(storage: torch.UntypedStorage) -> int:
    return _torch.storage_Use_Count(storage._cdata)


def _copy_all(targets: Tensors, sources: Tensors) -> None:
    if targets:
        _torch.foreach_copy_(list(targets), list(sources))


@dataclass
class _RecordedGraph:
    replay: Callable[[], None]
    in_place: dict[int, Place]
    staged: dict[int, torch.Tensor]
    outputs: Tensors
    idle_holders: list[tuple[torch.UntypedStorage, int]]

    def is_lent(self) -> bool:
        return any(_holders(storage) != idle for storage, idle in self.idle_holders)


class GraphedRegion:
    """Runs a pure function by replaying a graph of it, or directly when a replay is not safe.

    An input that stays at one address, as a parameter does, is read there; any other is copied in.
    Outputs are copied out, except the `lent` ones, which the user never sees. While anyone holds
    one of those (a backward pass that has yet to run), the graph is not replayed. It is recorded
    again when one of the `settings`, by which kernels are chosen, gives a new answer.
    """

    def __init__(
        self,
        run: Callable[..., Tensors],
        output_types: Sequence[TensorType],
        lent: frozenset[int],
        make_recorder: Callable[[], GraphRecorder],
        on_failure: Callable[[Exception], None],
        settings: Sequence[Callable[[], object]] = (),
        plain_calls: int = _PLAIN_CALLS,
    ) -> None:
        self._run = run
        self._types = output_types
        self._copied = {i: type for i, type in enumerate(output_types) if i not in lent}
        self._lent = lent
        self._make_recorder = make_recorder
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._recorder: GraphRecorder | None = None
        self._recording: _RecordedGraph | None = None
        self._previous: list[Place] = []
        self._moves: Counter[int] = Counter()
        self._plain_calls_left = plain_calls
        self._recordings_left = _MAX_RECORDINGS
        self._settings, self._recorded_under = settings, list(map(operator.call, settings))
        self.replays = 0

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        with self._lock:
            recording = self._recording_for(inputs)
            if recording is not None:
                return self._replay(recording, inputs)
        return as_results(self._run(*inputs), self._types, inputs)

    def _recording_for(self, inputs: Tensors) -> _RecordedGraph | None:
        places = [(tensor.data_ptr(), tensor.stride()) for tensor in inputs]
        previous, self._previous = self._previous, places
        if self._plain_calls_left:
            self._plain_calls_left -= 1
            return None
        self._recorder = self._recorder or self._make_recorder()
        if not self._recorder.is_usable():
            return None
        if (settings := list(map(operator.call, self._settings))) != self._recorded_under:
            self._recorded_under, self._recording = settings, None
            self._plain_calls_left = 1
            return None
        if self._recording is not None:
            moved = [i for i, place in self._recording.in_place.items() if places[i] != place]
            if not moved:
                return None if self._recording.is_lent() else self._recording
            # The next call shows whether they have settled somewhere else.
            self._moves.update(moved)
            self._recording = None
        elif self._recordings_left:
            self._recordings_left -= 1
            steady = {
                i: place
                for i, place in enumerate(places)
                if place == previous[i] and self._moves[i] < _MAX_MOVES
            }
            try:
                self._recording = self._record(self._recorder, inputs, steady)
            except RuntimeError as error:
                self._recordings_left = 0
                self._on_failure(error)
        return self._recording

    @phases.compiling()
    def _record(
        self, recorder: GraphRecorder, inputs: Tensors, steady: dict[int, Place]
    ) -> _RecordedGraph:
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            staged = {i: tensor.clone() for i, tensor in enumerate(inputs) if i not in steady}
            arguments = [staged.get(i, tensor) for i, tensor in enumerate(inputs)]

            def run() -> Tensors:
                return as_results(self._run(*arguments), self._types, arguments)

            replay, outputs = recorder.record(run, run)
        storages = [outputs[i].untyped_storage() for i in self._lent]
        return _RecordedGraph(replay, steady, staged, outputs, [(s, _holders(s)) for s in storages])

    def _replay(self, recording: _RecordedGraph, inputs: Tensors) -> Tensors:
        copies = {
            i: torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
            for i, type in self._copied.items()
        }
        with torch.no_grad():
            _copy_all(list(recording.staged.values()), [inputs[i] for i in recording.staged])
            recording.replay()
            _copy_all(list(copies.values()), [recording.outputs[i] for i in copies])
        self.replays += 1
        return [copies[i] if i in copies else t.detach() for i, t in enumerate(recording.outputs)]
