"""A graph fixes every size and number in it, so a symbolic partition gets one for each set."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from thunderlab.executors.cudagraphs.recording import GraphRecorder
from thunderlab.executors.cudagraphs.replay import GraphedRegion, Recordable
from thunderlab.executors.kernel.reference import Tensors, as_results
from thunderlab.ir import Kernel, Node, TensorType, current_sizes, symbols_in

MAX_GRAPHS = 8
# Sizes get a graph at this sighting. That call notes where the inputs are, and the next records.
_SIGHTINGS = 3
_MAX_COUNTED = 256
# A graph may be evicted for other sizes after this many calls without it.
_IDLE_CALLS = 1024


def symbols_read_by(nodes: Iterable[Node]) -> list[str]:
    """Their names. A number that a fused kernel computes with shows only in its region."""
    names: set[str] = set()
    for node in nodes:
        names.update(symbol.name for symbol in symbols_in(node))
        if isinstance(node.op, Kernel):
            names.update(symbols_read_by(node.op.region.nodes))
    return sorted(names)


class GraphsBySize:
    """A `GraphedRegion` for each of a few sets of sizes that recur. Others launch plainly."""

    def __init__(
        self,
        names: Sequence[str],
        region: Recordable,
        output_types: Callable[[], Sequence[TensorType]],
        make_recorder: Callable[[torch.device], GraphRecorder],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._key_of = operator.itemgetter(*names)
        self._region, self._types = region, output_types
        self._make_recorder, self._on_failure = make_recorder, on_failure
        self._lock = threading.Lock()
        self._sightings: Counter[Hashable] = Counter()
        self._last_used: dict[Hashable, int] = {}
        self._calls = 0
        self._has_failed = False
        self.graphs: dict[Hashable, GraphedRegion] = {}

    @property
    def replays(self) -> int:
        return sum(graph.replays for graph in self.graphs.values())

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        key = self._key_of(current_sizes())
        with self._lock:
            self._calls += 1
            graph = self.graphs.get(key) or self._admitted(key)
            if graph is not None:
                self._last_used[key] = self._calls
        if graph is None or self._has_failed:
            return as_results(self._region.run(*inputs), self._types(), inputs)
        return graph(*inputs)

    def _admitted(self, key: Hashable) -> GraphedRegion | None:
        if key not in self._sightings and len(self._sightings) >= _MAX_COUNTED:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] < _SIGHTINGS:
            return None
        if len(self.graphs) >= MAX_GRAPHS:
            oldest = min(self._last_used, key=self._last_used.__getitem__)
            if self._calls - self._last_used[oldest] <= _IDLE_CALLS:
                return None
            del self.graphs[oldest], self._last_used[oldest]
        del self._sightings[key]
        self.graphs[key] = GraphedRegion(
            self._region, self._types(), self._make_recorder, self._failed, plain_calls=1
        )
        return self.graphs[key]

    def _failed(self, error: Exception) -> None:
        self._has_failed = True
        self._on_failure(error)
