"""A trace: a straight-line program, with the record of the pass that made it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from thunderlab.ir.nodes import Node
from thunderlab.ir.printing import Listing, print_trace
from thunderlab.ir.values import Value


class Edit(NamedTuple):
    """The nodes that a pass took out and those it put in their place, by id."""

    removed: tuple[int, ...]
    added: tuple[int, ...]
    reason: str


class Decision(NamedTuple):
    """What an executor decided about a node, and why.

    "boundary" says why `node` is not in one region with its neighbour `other`.
    """

    executor: str
    node: int
    verdict: Literal["claimed", "declined", "boundary"]
    reason: str
    other: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Takes its inputs positionally and returns a tuple. `stage` names the pass that made it."""

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value | None, ...]
    stage: str = ""
    edits: tuple[Edit, ...] = ()
    decisions: tuple[Decision, ...] = ()
    seconds: float = field(default=0.0)

    def listing(self) -> Listing:
        return print_trace(self)

    def to_callable(self, *, consume: bool = False) -> Callable[..., tuple[Any, ...]]:
        """Run the printed program.

        With `consume` it takes one list and empties it, so that `del` really frees an input.
        """
        return print_trace(self, annotate=False, consume=consume).load()

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value. Values that nothing reads are left out."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                if value not in users:
                    users[value] = [node]
                elif users[value][-1] is not node:
                    users[value].append(node)
        return users

    def __str__(self) -> str:
        return self.listing().text

    __repr__ = __str__
