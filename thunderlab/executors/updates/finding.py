"""Finds the writes to inputs that one elementwise pass can make in place, as an optimizer's.

Writes come last, so that a failed check or an error has changed nothing. An update keeps that
promise: it runs after everything else, and does nothing that can fail once its checks have passed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Trace, Value, dense_strides
from thunderlab.ops.state import CHECK_VALUE, WRITE
from thunderlab.passes.aliasing import Owners, same_layout

_MAX_NODES = 320
_MAX_WRITES = 12
_FREE = (ops.detach, ops.reshape, ops.expand, ops.full, ops.constant)
_CAN_FAIL = ("sin", "cos")  # a kernel leaves large angles to torch
# A check is not put off past these, which may be slow or fail on the branch that was not taken.
_BARRIERS = (Kind.LIBRARY, Kind.OPAQUE, Kind.KERNEL)


@dataclass(frozen=True)
class Update:
    """`ends` are writes to tensors of one layout, or one check. `nodes` compute their operands.

    All that they read from outside has that layout too, or is a single number.
    """

    nodes: tuple[Node, ...]
    ends: tuple[Node, ...]

    @property
    def writes(self) -> list[Node]:
        return [end for end in self.ends if end.op is WRITE]


@dataclass(frozen=True)
class Updates:
    """`uniform` holds the values whose elements are all one number."""

    parts: list[Update]
    uniform: set[Value]


def find_updates(trace: Trace, accepts: Callable[[Node], bool], unfused: Container[int]) -> Updates:
    """A pass reads a tensor at the element that it writes, and no other pass reads that tensor.

    Single numbers are the exception: all are to be read before the first write.
    """
    if not any(node.op is WRITE for node in trace.nodes):
        return Updates([], set())
    finder = _Finder(trace, lambda node: node.id not in unfused and accepts(node))
    writes = [node for node in trace.nodes if finder.is_plain_write(node)]
    checks = finder.last_checks()
    while writes:
        inside = finder.needed_only_by({*writes, *checks})
        updates = [finder.update(ends, inside) for ends in finder.entangled(writes, inside)]
        updates = [*(finder.update([check], inside) for check in checks), *updates]
        refused = finder.refused(updates)
        if not refused:
            return Updates(updates, finder.uniform)
        writes, checks = ([n for n in nodes if n not in refused] for nodes in (writes, checks))
    return Updates([], set())


def _has_fixed_size(value: Value) -> bool:
    if value.type is None:
        return False
    return all(type(n) is int for n in (*value.shape, *value.strides)) and 0 not in value.shape


def _is_laid_out_as(value: Value, other: Value) -> bool:
    dense = dense_strides(other.shape, other.strides)
    return value.shape == other.shape and all(
        same_layout(other.shape, each.strides, dense) for each in (value, other)
    )


class _Finder:
    def __init__(self, trace: Trace, accepts: Callable[[Node], bool]) -> None:
        self.trace, self.accepts = trace, accepts
        self.inputs = set(trace.inputs)
        self.owners = Owners(trace.nodes)
        self.uniform = {x for x in trace.inputs if _has_fixed_size(x) and x.numel == 1}
        self.elementwise: set[Node] = set()
        for node in trace.nodes:
            self.uniform.update(x for x in node.outputs if _has_fixed_size(x) and x.numel == 1)
            if self.is_elementwise(node):
                self.elementwise.add(node)
                if self.uniform.issuperset(node.inputs):
                    self.uniform.add(node.output)

    def is_elementwise(self, node: Node) -> bool:
        op = node.op
        if op.kind is not Kind.POINTWISE and op not in _FREE:
            return False
        if not all(map(_has_fixed_size, (*node.inputs, node.output))) or op.name in _CAN_FAIL:
            return False
        if op is ops.constant and node.output.numel > 1:
            return False
        if op is ops.full and type(node.args[1]) not in (bool, int, float):
            return False
        is_arithmetic = op.kind is Kind.POINTWISE and op not in (ops.cast, ops.clone)
        if is_arithmetic and any(type(x) not in (Value, bool, int, float) for x in node.args):
            return False
        large = [x for x in node.inputs if x not in self.uniform]
        return all(_is_laid_out_as(x, node.output) for x in large) and self.accepts(node)

    def is_plain_write(self, node: Node) -> bool:
        if node.op is not WRITE:
            return False
        target, source, tracked = node.args
        return (
            not tracked
            and target in self.inputs
            and _has_fixed_size(target)
            and _has_fixed_size(source)
            and source.dtype is target.dtype
            and _is_laid_out_as(target if source in self.uniform else source, target)
            and self.accepts(node)
        )

    def last_checks(self) -> list[Node]:
        """Those of one computed truth value that may as well wait for the end."""
        found: list[Node] = []
        for node in self.trace.nodes:
            if node.op is CHECK_VALUE:
                value, expected = node.args[:2]
                is_truth = value.dtype is torch.bool and type(expected) is bool
                if is_truth and value.producer in self.elementwise and self.accepts(node):
                    found.append(node)
            elif node.op is not WRITE and (
                node.op.effect or node.op.may_raise or node.op.kind in _BARRIERS
            ):
                found.clear()
        return found

    def needed_only_by(self, ends: Container[Node]) -> set[Node]:
        """The nodes that no other has to compute, and those that cost nothing to repeat."""
        outside, inside = set(self.trace.outputs), set()
        for node in reversed(self.trace.nodes):
            stays = node not in self.elementwise or node.output in outside
            if stays and node not in ends:
                outside.update(node.inputs)
            if node in self.elementwise and (not stays or self.is_free(node)):
                inside.add(node)
        return inside

    def is_free(self, node: Node) -> bool:
        return node.op in _FREE or (node.output in self.uniform and node.output.numel > 1)

    def entangled(self, writes: list[Node], inside: set[Node]) -> list[list[Node]]:
        """Groups the writes that share a large result, or read each other's large targets."""
        leaders: dict[Value, Value] = {}
        targets = {write.args[0] for write in writes}

        def leader(value: Value) -> Value:
            while (above := leaders.get(value, value)) is not value:
                leaders[value] = leaders.get(above, above)
                value = above
            return value

        def tie(value: Value, operands: Iterable[Value]) -> None:
            for x in operands:
                if x not in self.uniform and (x in targets or x.producer in inside):
                    leaders[leader(x)] = leader(value)

        for node in self.cone(writes, inside):
            tie(node.output, node.inputs)
        for write in writes:
            tie(write.args[0], write.inputs)
        groups: dict[Value, list[Node]] = {}
        for write in writes:
            groups.setdefault(leader(write.args[0]), []).append(write)
        return list(groups.values())

    def cone(self, ends: list[Node], inside: set[Node], most: float = math.inf) -> list[Node]:
        """What `ends` need, in an order set by the arithmetic alone. It stops past `most`."""
        found: dict[Node, None] = {}
        pending = [x.producer for end in reversed(ends) for x in end.inputs]
        while pending and len(found) <= most:
            node = pending[-1]
            if node is None or node not in inside or node in found:
                pending.pop()
                continue
            operands = [x.producer for x in reversed(node.inputs)]
            if missing := [each for each in operands if each in inside and each not in found]:
                pending += missing
            else:
                found[node] = None
        return list(found)

    def update(self, ends: list[Node], inside: set[Node]) -> Update:
        return Update(tuple(self.cone(ends, inside, _MAX_NODES)), tuple(ends))

    def refused(self, updates: list[Update]) -> set[Node]:
        """The ends of mere copies, of too large a pass, and of writes to what a view shows."""
        viewed: set[Value] = set()
        for update in updates:
            made = {node.output for node in update.nodes}
            read = {x for node in (*update.nodes, *update.ends) for x in node.inputs} - made
            viewed.update(self.owners[x] for x in read if self.owners[x] is not x)
        return {
            end
            for update in updates
            for end in update.ends
            if end.args[0] in viewed
            or len(update.nodes) > _MAX_NODES
            or len(update.ends) > _MAX_WRITES
            or all(node.op.kind is Kind.VIEW for node in update.nodes)
        }
