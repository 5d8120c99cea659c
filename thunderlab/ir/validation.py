"""The rules that every trace obeys. `THUNDERLAB_VALIDATE=1` checks them after each pass."""

from __future__ import annotations

import os

from thunderlab.ir.nodes import Kind
from thunderlab.ir.trace import Trace

# The only stage in which a write may come before a read or a check.
CAPTURED = "captured"


class InvalidTrace(Exception):
    """A pass produced a malformed trace."""


def is_validating() -> bool:
    return os.environ.get("THUNDERLAB_VALIDATE") == "1"


def validate(trace: Trace) -> None:
    def require(condition: bool, problem: str, subject: object) -> None:
        if not condition:
            raise InvalidTrace(f"{trace.name} after {trace.stage!r}: {subject!r} {problem}")

    available = set(trace.inputs)
    require(len(available) == len(trace.inputs), "repeat a value", trace.inputs)
    defined, ids = set(available), set()
    has_written = False
    for node in trace.nodes:
        require(node.id not in ids, "appears twice", node)
        ids.add(node.id)
        for value in node.inputs:
            require(value in available, "reads a value that is undefined or freed", node)
        for value in node.outputs:
            require(value not in defined, "defines a value again", node)
            require(value.producer is node, "is not the producer of its output", node)
        defined.update(node.outputs)
        available.update(node.outputs)
        if node.op.kind is Kind.FREE:
            available.difference_update(node.inputs)
        if trace.stage != CAPTURED:
            has_written |= node.op.kind is Kind.WRITE and not node.op.is_reversible
            require(not (has_written and node.op.kind is Kind.CHECK), "follows a write", node)
    for output in trace.outputs:
        require(output is None or output in available, "is returned but undefined", output)
