"""Copies results that would share memory with what they must not.

Earlier passes treat values as pure, so they drop copies and merge equal values. But the user may
write to any result, and the trace itself overwrites some inputs at its end.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping, Sequence

from thunderlab import ops
from thunderlab.ir import Node, Rewriter, TensorType, Trace, Value, dense_strides, rewired
from thunderlab.ops.autograd_operators import UnderAutograd
from thunderlab.ops.state import CHECK_SHAPE, WRITE
from thunderlab.passes.aliasing import Owners, is_alias, same_layout


def separate_outputs(
    trace: Trace,
    declared: Sequence[TensorType | None],
    overwritten: Container[Value],
    readable: Mapping[int, Container[int]],
) -> Trace:
    """The first outputs are the user's, of the `declared` types, and the rest are saved.

    Nothing may outlive the trace as a view of an `overwritten` input. What is saved at a position
    may share memory only with the inputs and outputs whose slots are `readable` for it.
    """
    owners = Owners(trace.nodes)
    taken, returned = set(trace.inputs), set(trace.outputs)
    slots = {value: slot for slot, value in enumerate(trace.inputs)}
    writes = [node for node in trace.nodes if node.op is WRITE]

    with _Separator(trace) as rewriter:
        for node in trace.nodes:
            is_saved = isinstance(node.op, UnderAutograd) and node.outputs[-1] in returned
            if is_saved and not is_alias(node):
                # Its graph may keep any argument or result.
                taken.update(owners[value] for value in (*node.inputs, *node.outputs))
                copies = {v: rewriter.copy(v) for v in node.inputs if owners[v] in overwritten}
                rewriter.adopt(node, _reading(node, copies, rewriter))
            elif node.op is not WRITE:
                rewriter.keep(node)

        outputs: list[Value | None] = []
        for position, value in enumerate(trace.outputs):
            if value is None or value.type is None:
                outputs.append(value if value is None else rewriter.lookup(value))
                continue
            owner = owners[value]
            if position >= len(declared):
                is_callers = owner in slots and slots[owner] not in readable[position]
                shared = owner in overwritten or is_callers
                outputs.append(rewriter.copy(value) if shared else rewriter.lookup(value))
                continue
            strides = layout_of_output(value, declared[position])
            fits = same_layout(value.shape, value.strides, strides) and _covers_its_owner(value)
            if fits and owner not in taken:
                taken.add(owner)
                slots[owner] = len(trace.inputs) + position
                outputs.append(rewriter.lookup(value))
            else:
                outputs.append(rewriter.copy(value, strides))

        sources = [node.args[1] for node in writes]
        copies = {value: rewriter.copy(value) for value in sources if owners[value] in overwritten}
        for node in writes:
            rewriter.adopt(node, _reading(node, copies, rewriter))
        return rewriter.finish(outputs=outputs)


def separate_gradients(
    trace: Trace, cotangents: Iterable[Value], visible: Mapping[int, Value]
) -> Trace:
    """The user may get to see the gradients at the `visible` positions.

    Each maps to what it was before equal values were merged. Those that were one value then, as
    for the operands of a sum, stay one tensor, as in eager. A gradient may be a view of a
    cotangent too, but not of a saved tensor or of another.
    """
    owners, shareable = Owners(trace.nodes), set(cotangents)
    saved = set(trace.inputs) - shareable
    holders: dict[Value, tuple[Value, Value]] = {}
    with _Separator(trace) as rewriter:
        rewriter.nodes += trace.nodes
        outputs = list(trace.outputs)
        for position, value in enumerate(trace.outputs):
            if value is None or value.type is None or owners[value] in shareable:
                continue
            holder = (visible[position], value) if position in visible else None
            if owners[value] in saved or (
                holder and holders.setdefault(owners[value], holder) != holder
            ):
                outputs[position] = rewriter.copy(value)
        return rewriter.finish(outputs=outputs)


def layout_of_output(value: Value, declared: TensorType | None) -> tuple[int, ...]:
    """The strides that eager gave the output, unless a user's transform has changed its shape."""
    if declared is None or declared.shape != value.shape:
        return dense_strides(value.shape, value.strides)
    return declared.strides


def _covers_its_owner(value: Value) -> bool:
    while (node := value.producer) is not None and is_alias(node):
        if node.op not in (ops.reshape, ops.permute, CHECK_SHAPE):
            return False
        value = node.inputs[0]
    return True


def _reading(node: Node, copies: dict[Value, Value], rewriter: Rewriter) -> Node:
    if node.op is WRITE:
        target, source, tracked = node.args
        args = (rewriter.lookup(target), copies.get(source, rewriter.lookup(source)), tracked)
        return Node(node.op, args, {}, (), origins=node.origins, id=node.id)
    return rewired(node, lambda value: copies.get(value, rewriter.lookup(value)))


class _Separator(Rewriter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace, "separate outputs")

    @functools.cached_property
    def _first_readers(self) -> dict[Value, Node]:
        return {value: node for node in reversed(self.trace.nodes) for value in node.inputs}

    def copy(self, value: Value, strides: tuple[int, ...] | None = None) -> Value:
        node = value.producer or self._first_readers.get(value)
        origins = () if node is None else node.origins
        strides = dense_strides(value.shape, value.strides) if strides is None else strides
        with self.replacing([], "must not share memory", origins):
            copy: Value = ops.clone(self.lookup(value), strides)
        copy.name = value.name
        return copy
