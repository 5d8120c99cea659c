"""The minimum cut of a flow network, by Dinic's algorithm.

NetworkX has one too, but importing it takes longer than compiling a small model.
"""

from __future__ import annotations

import math
from collections import deque

SOURCE, SINK = 0, 1


class Network:
    """Edges come in pairs: `edge ^ 1` is the reverse of `edge`."""

    def __init__(self) -> None:
        self._edges_from: list[list[int]] = [[], []]
        self._heads: list[int] = []
        self._room: list[float] = []

    def vertex(self) -> int:
        self._edges_from.append([])
        return len(self._edges_from) - 1

    def connect(self, tail: int, head: int, capacity: float = math.inf) -> None:
        if capacity:
            self._edges_from[tail].append(len(self._heads))
            self._edges_from[head].append(len(self._heads) + 1)
            self._heads += (head, tail)
            self._room += (capacity, 0)

    def sink_side(self) -> set[int]:
        """The smallest set of vertices around the sink that a minimum cut separates."""
        while SOURCE in (distances := self._distances_to_sink()):
            self._saturate_shortest_paths(distances)
        return set(distances)

    def _distances_to_sink(self) -> dict[int, int]:
        distances, queue = {SINK: 0}, deque([SINK])
        while queue:
            vertex = queue.popleft()
            for edge in self._edges_from[vertex]:
                other = self._heads[edge]
                if self._room[edge ^ 1] and other not in distances:
                    distances[other] = distances[vertex] + 1
                    if other != SOURCE:
                        queue.append(other)
        return distances

    def _saturate_shortest_paths(self, distances: dict[int, int]) -> None:
        """Every path only has to approach the sink, so one round fills long ones as well."""
        heads, room = self._heads, self._room
        distances = {vertex: far for vertex, far in distances.items() if vertex != SOURCE}
        tried = [0] * len(self._edges_from)
        path: list[int] = []
        while True:
            vertex = heads[path[-1]] if path else SOURCE
            if vertex == SINK:
                flow = min(room[edge] for edge in path)
                assert flow < math.inf, "the network has no finite cut"
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                path.clear()
            elif tried[vertex] < len(self._edges_from[vertex]):
                edge = self._edges_from[vertex][tried[vertex]]
                far = distances.get(heads[edge])
                if room[edge] and far is not None and (not path or far < distances[vertex]):
                    path.append(edge)
                else:
                    tried[vertex] += 1
            elif path:
                del distances[vertex]
                path.pop()
            else:
                return
