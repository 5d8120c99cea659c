"""Leaves to Python a loop that only keeps books, once it has gone two ways.

Such a loop reads the contents of tensors, as in finding the images in each row of a batch.
Unrolled, it would tie the whole model's trace to one batch size and one pattern of values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import GraphBreak, Site
from thunderlab.capture.vm.decoder import decode
from thunderlab.ir import Kind, Node, SourceLine, Value

_BEFORE_A_STATEMENT = ("STORE_", "POP_", "DELETE_", "JUMP", "FOR_ITER", "MAKE_CELL")


class _Loop(NamedTuple):
    """A `for` statement, from the expression of its iterable to the end of its body."""

    positions: range
    lines: frozenset[SourceLine]

    def holds(self, node: Node) -> bool:
        return any(not self.lines.isdisjoint(origin.stack) for origin in node.origins)


def _loops_around(site: Site) -> Iterator[tuple[Site, _Loop]]:
    """Those of the innermost frame, each with the site of its first instruction."""
    code, position = site[-1]
    instructions = decode(code).instructions
    for at, each in enumerate(instructions[:position]):
        is_around = each.name == "FOR_ITER" and position < each.target
        if is_around and instructions[at - 1].name == "GET_ITER":
            start = at
            while start and not instructions[start - 1].name.startswith(_BEFORE_A_STATEMENT):
                start -= 1
            numbers = {inner.line for inner in instructions[start : each.target]}
            lines = frozenset(SourceLine(code.co_filename, n, code.co_name) for n in numbers)
            yield (*site[:-1], (code, start)), _Loop(range(start, each.target), lines)


class ValueLoops(RuleState):
    """The places at which one capture has read values."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._reads: set[Site] = set()

    def note_read(self, sites: Iterable[Site]) -> None:
        self._reads.update(sites)

    def on_return(self) -> None:
        """A trace in which such a loop has gone a second way is not worth compiling."""
        breaks, nodes = self.capture.breaks, self.capture.tensors.builder.nodes
        if (known := breaks.known) is None or not self._reads:
            return
        heavy = [node for node in nodes if node.op.kind is Kind.LIBRARY]
        checks = [node for node in nodes if node.op.kind is Kind.CHECK]
        loops = dict(pair for site in self._reads for pair in _loops_around(site))
        for site, loop in loops.items():
            is_settled = site in known.sites or site in known.unresumable
            if is_settled or not heavy or any(map(loop.holds, heavy)):
                continue
            read = (arg for node in filter(loop.holds, checks) for arg in node.args)
            way = hash(repr([each for each in read if not isinstance(each, Value | str)]))
            if known.loop_ways.setdefault(site, way) != way:
                side_exit = GraphBreak("a loop reads tensors' contents", "", kind="exit")
                side_exit.site, side_exit.is_placed = site, True
                side_exit.line = min(loop.lines)
                side_exit.native_positions = loop.positions
                known.learn(side_exit)
                breaks.pending = breaks.pending or side_exit
        breaks.raise_any()
