"""A region's buffers: which inputs a graph reads in place, and who owns its outputs."""

from __future__ import annotations

import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from thunderlab import _torch
from thunderlab.executors.cudagraphs.recording import GraphRecorder
from thunderlab.executors.kernel.launcher import KnownLayouts
from thunderlab.executors.kernel.reference import Run, Tensors, as_results
from thunderlab.ir import TensorType
from thunderlab.util import phases
from thunderlab.util.rng import default_generator, drawing_from, states_of

# Kernels are built in the first call. A backward pass sees its inputs settle in the third.
_PLAIN_CALLS = 2
# An input whose move has spoiled this many recordings is copied from then on.
_MAX_MOVES = 2
_MAX_RECORDINGS = 12

Place = tuple[int, tuple[int, ...]]


@dataclass(frozen=True)
class Recordable:
    """What a graph is made of. `without_writes` gives the results of `run`, and writes nothing.

    `lent` are the positions of outputs that the user never sees, and `written` those of the inputs
    that `run` writes to. Each of `settings` reads something by which kernels are chosen.
    """

    run: Run
    without_writes: Run
    device: torch.device
    lent: frozenset[int] = frozenset()
    written: tuple[int, ...] = ()
    is_random: bool = False
    settings: Sequence[Callable[[], object]] = ()


def _holders(storage: torch.UntypedStorage) -> int:
    return _torch.storage_Use_Count(storage._cdata)


def _by_dtype(tensors: dict[int, torch.Tensor]) -> list[tuple[list[int], list[torch.Tensor]]]:
    """With their positions. Torch copies a list with one launch only if it has one dtype."""
    groups: dict[torch.dtype, list[int]] = {}
    for position, tensor in tensors.items():
        groups.setdefault(tensor.dtype, []).append(position)
    return [(group, [tensors[at] for at in group]) for group in groups.values()]


class _RecordedGraph:
    """Its methods are the path of every call, which may have a thousand inputs."""

    def __init__(
        self,
        replay: Callable[[], None],
        in_place: dict[int, Place],
        staged: dict[int, torch.Tensor],
        outputs: Tensors,
        lent: frozenset[int],
    ) -> None:
        self.in_place, self.layouts = in_place, KnownLayouts()
        self._replay, self._addresses = replay, [address for address, _ in in_place.values()]
        self._staged = _by_dtype(staged)
        self._copied = _by_dtype({at: x for at, x in enumerate(outputs) if at not in lent})
        self._makers = [
            x.detach if at in lent else functools.partial(torch.empty_like, x)
            for at, x in enumerate(outputs)
        ]
        storages = [outputs[at].untyped_storage() for at in lent]
        self._storages, self._idle_holders = storages, list(map(_holders, storages))

    def reads(self, inputs: Tensors) -> bool:
        addresses = map(torch.Tensor.data_ptr, map(inputs.__getitem__, self.in_place))
        return self.layouts.match(*inputs) and list(addresses) == self._addresses

    def is_lent(self) -> bool:
        return list(map(_holders, self._storages)) != self._idle_holders

    def run(self, inputs: Tensors) -> Tensors:
        results = list(map(operator.call, self._makers))  # First, as it may find no memory.
        with torch.no_grad():
            for positions, buffers in self._staged:
                _torch.foreach_copy_(buffers, list(map(inputs.__getitem__, positions)))
            self._replay()
            for positions, buffers in self._copied:
                _torch.foreach_copy_(list(map(results.__getitem__, positions)), buffers)
        return results


class GraphedRegion:
    """Runs a region by replaying a graph of it, or directly when a replay is not safe.

    An input that stays at one address, as a parameter does, is read there; any other is copied in.
    So there is no graph while a written input moves. Outputs are copied out, except the lent ones.
    While anyone holds one of those (a backward pass that has yet to run), the graph is not
    replayed. It is recorded again when a setting changes.
    """

    def __init__(
        self,
        region: Recordable,
        output_types: Sequence[TensorType],
        make_recorder: Callable[[torch.device], GraphRecorder],
        on_failure: Callable[[Exception], None],
        plain_calls: int = _PLAIN_CALLS,
    ) -> None:
        self._region, self._types = region, output_types
        self._make_recorder, self._on_failure = make_recorder, on_failure
        self._lock = threading.Lock()
        self._recorder: GraphRecorder | None = None
        self._recording: _RecordedGraph | None = None
        self._previous: list[Place] = []
        self._moves: Counter[int] = Counter()
        self._plain_calls_left = plain_calls
        self._recordings_left = _MAX_RECORDINGS
        self._settings = list(map(operator.call, region.settings))
        self.replays = 0

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        with self._lock:
            if (recording := self._recording_for(inputs)) is not None:
                results = recording.run(inputs)
                if written := self._region.written:
                    _torch.increment_version(list(map(inputs.__getitem__, written)))
                self.replays += 1
                return results
        return self._directly(self._region.run, inputs)

    def _directly(self, run: Run, inputs: Tensors) -> Tensors:
        return as_results(run(*inputs), self._types, inputs)

    def _recording_for(self, inputs: Tensors) -> _RecordedGraph | None:
        if (settings := list(map(operator.call, self._region.settings))) != self._settings:
            self._settings, self._recording = settings, None
            self._plain_calls_left = max(self._plain_calls_left, 1)
        self._recorder = self._recorder or self._make_recorder(self._region.device)
        if not self._recorder.is_usable():
            if self._recordings_left == _MAX_RECORDINGS:  # The first calls may have been a warm-up.
                self._recorder = None
            return None
        if self._recording is None or not self._recording.reads(inputs):
            self._follow(self._recorder, inputs)
        return None if self._recording is None or self._recording.is_lent() else self._recording

    def _follow(self, recorder: GraphRecorder, inputs: Tensors) -> None:
        """Drops the recording if its inputs have moved, and makes one once they have settled."""
        if self._recording is None and not self._recordings_left:
            return
        places = [(tensor.data_ptr(), tensor.stride()) for tensor in inputs]
        previous, self._previous = self._previous, places
        if self._plain_calls_left:
            self._plain_calls_left -= 1
        elif self._recording is not None:
            if moved := [at for at, was in self._recording.in_place.items() if places[at] != was]:
                self._moves.update(moved)
                self._recording = None
            else:
                self._recording.layouts.learn(*inputs)
        else:
            steady = {
                at: place
                for at, place in enumerate(places)
                if place == previous[at]
                and (self._moves[at] < _MAX_MOVES or at in self._region.written)
            }
            if steady.keys() >= set(self._region.written):
                self._recordings_left -= 1
                try:
                    self._recording = self._record(recorder, inputs, steady)
                except RuntimeError as error:
                    self._recordings_left = 0
                    self._on_failure(error)

    @phases.compiling()
    def _record(
        self, recorder: GraphRecorder, inputs: Tensors, steady: dict[int, Place]
    ) -> _RecordedGraph:
        region = self._region
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            staged = {at: tensor.clone() for at, tensor in enumerate(inputs) if at not in steady}
        arguments = [staged.get(at, tensor) for at, tensor in enumerate(inputs)]
        run, warm_up = (
            functools.partial(self._directly, each, arguments)
            for each in (region.run, region.without_writes)
        )
        is_inference = any(inputs[at].is_inference() for at in region.written)
        # The warm-up draws numbers, which the replay has to draw again.
        states = states_of([default_generator(region.device)] if region.is_random else [])
        with torch.inference_mode(is_inference), torch.no_grad(), drawing_from(states):
            replay, outputs = recorder.record(run, warm_up)
        return _RecordedGraph(replay, steady, staged, outputs, region.lent)
