"""Finds the writes to part of an input that can stay in place, as those to a static KV cache.

Writes otherwise come last, so that a failed check or an error has changed nothing. But that copies
the whole input twice. A write can stay where it is if no check follows it and nothing has read the
old contents: then running the call again natively, after an error, just repeats it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Trace, Value, emit
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import Owners

_aten = torch.ops.aten
WINDOW_VIEWS = (ops.slice, ops.permute, ops.reshape, ops.detach)  # They repeat no element.
# Operators that overwrite some elements of their first argument. Their nodes work on a copy of it.
_OVERWRITING = (_aten.index_copy_.default, _aten.index_put_.default, _aten.scatter_.src)


def _update_in_place(
    tensor: torch.Tensor, part: torch.Tensor, update: Callable[..., Any], *args: Any, **kwargs: Any
) -> torch.Tensor:
    update(part, *args, **kwargs)
    return tensor


UPDATE_IN_PLACE = Operator("update_in_place", Kind.WRITE, _update_in_place)
_DRAW_IN_PLACE = Operator("draw_in_place", Kind.WRITE, _update_in_place, random=True)


def updated_in_place(
    tensor: Value, part: Value, update: Node | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Value:
    """`tensor` after `update` has written to `part`. Readers use the result, so stay in order."""
    op = _DRAW_IN_PLACE if update is not None and update.op.random else UPDATE_IN_PLACE
    return emit(op, (tensor, part, in_place_form(update), *args), tensor.type, kwargs)  # type: ignore[no-any-return]


def in_place_writes(trace: Trace, excluded: Container[Value]) -> dict[Node, Node | None]:
    """Maps each such write of a captured trace to the node that it absorbs, if there is one."""
    writes = [node for node in trace.nodes if node.op is WRITE]
    if not writes:
        return {}
    owners, users = Owners(trace.nodes), trace.users()
    users.update((value, []) for value in trace.outputs if value is not None)
    counts = Counter(owners[node.args[0]] for node in writes)
    readers: dict[Value, set[Node]] = {value: set() for value in trace.inputs}
    found: dict[Node, Node | None] = {}
    for node in trace.nodes:
        if node.op.kind is Kind.CHECK:
            found.clear()
        if node.op is WRITE:
            target, source = node.args[:2]
            base = owners[target]
            alone = counts[base] == 1 and base in readers and base not in excluded
            if alone and _is_window(target) and owners[source] is not base:
                update = source.producer
                if not readers[base] and target.numel < base.numel:
                    found[node] = None
                elif (
                    readers[base] == {update}
                    and users[source] == [node]
                    and _only_overwrites(update, target, owners)
                ):
                    found[node] = update
        if node.op.kind is not Kind.VIEW:
            for value in node.inputs:
                if owners[value] in readers:
                    readers[owners[value]].add(node)
    return found


def in_place_form(update: Node | None) -> Any:
    return torch.Tensor.copy_ if update is None else update.op.overload  # type: ignore[attr-defined]


def _is_window(view: Value) -> bool:
    while view.producer is not None:
        if view.producer.op not in WINDOW_VIEWS:
            return False
        view = view.producer.inputs[0]
    return True


def _only_overwrites(node: Node, target: Value, owners: Owners) -> bool:
    overload = getattr(node.op, "overload", None)
    return is_overwriting(overload, node.args[1:], node.kwargs) and updates(node, target, owners)


def is_overwriting(update: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether what `update(part, *args, **kwargs)` writes is independent of what `part` held."""
    accumulates = update is _aten.index_put_.default and any(args[2:])
    return update in (torch.Tensor.copy_, *_OVERWRITING) and not (kwargs or accumulates)


def updates(node: Node, target: Value, owners: Owners) -> bool:
    """Whether `target` is the node's first argument, and shares no memory with the others."""
    first = node.args[0]
    while first is not target and first.producer and first.producer.op is ops.detach:
        first = first.producer.inputs[0]
    return first is target and all(owners[v] is not owners[target] for v in node.inputs[1:])
