"""Makes each `updated` write in place, where nothing reads the old contents afterwards.

If that is an input, a later check or error must still find nothing changed. So the elements that
are overwritten are kept until the call returns, unless running the call again would do no harm.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Rewriter, Trace, Value, emit, map_values, rewrite
from thunderlab.ops.autograd_operators import UnderAutograd
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import Owners, same_layout
from thunderlab.passes.functionalization.functionalize import Overlaps
from thunderlab.passes.functionalization.in_place_writes import is_overwriting
from thunderlab.passes.functionalization.partial_writes import (
    AT_ELEMENTS,
    AT_INDICES,
    AT_ROWS,
    AT_SLICES,
    UPDATED,
    Views,
    window_of,
)

_aten = torch.ops.aten


class _Running(threading.local):
    def __init__(self) -> None:
        self.reversals: list[tuple[Any, ...]] = []  # Each is a function and its arguments.


_running = _Running()


def _update(tensor: torch.Tensor, views: Views, update: Any, *args: Any, **kw: Any) -> torch.Tensor:
    update(window_of(tensor.detach(), views), *args, **kw)
    return tensor


def _reversal(part: torch.Tensor, update: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The call that puts back what `update` is about to overwrite. A bad index raises here."""
    if update in AT_INDICES:
        return update, part, args[0], _aten.index.Tensor(part, args[0])
    if update in AT_ELEMENTS:
        return _aten.scatter_.src, part, *args[:2], part.gather(*args[:2])
    if update in AT_ROWS or update in AT_SLICES:
        dim, index = (0, args[0]) if update in AT_ROWS else args[:2]
        indices = [*[None] * (dim % part.ndim), index.reshape(-1)]
        return _reversal(part, _aten.index_put_.default, (indices,))
    return update, part, part.clone()


def _update_reversibly(
    tensor: torch.Tensor, views: Views, update: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    part = window_of(tensor.detach(), views)
    _running.reversals.append(_reversal(part, update, args))
    update(part, *args, **kwargs)
    return tensor


def _write_operator(name: str, run: Callable[..., Any], *, is_reversible: bool) -> Operator:
    operator = Operator(name, Kind.WRITE, run)
    operator.is_reversible = is_reversible
    return operator


_UPDATE_OWN = _write_operator("update_own", _update, is_reversible=True)
_UPDATE_REPEATABLY = _write_operator("update_repeatably", _update, is_reversible=False)
# The viewer and scripts run the stages on copies. Only the real call keeps the old elements.
_UPDATE_INPUT = _write_operator("update_input", _update, is_reversible=True)
_UPDATE_INPUT_IN_A_CALL = _write_operator("update_input", _update_reversibly, is_reversible=True)


def reinplace(trace: Trace, overlaps: Overlaps) -> Trace:
    """Returns `trace` itself if it has no such write."""
    if not any(node.op is UPDATED for node in trace.nodes):
        return trace
    uses = _Uses(trace)
    shared = {trace.inputs[position] for group in overlaps for position, _ in group}
    # For a value that may be overwritten: the input whose memory it is, or None for the call's own.
    homes: dict[Value, Value | None] = {x: x for x in uses.final_contents if x not in shared}
    was_read: set[Value | None] = set()
    with Rewriter(trace, "reinplace") as rewriter:
        for at, node in enumerate(trace.nodes):
            if node.op is UPDATED and node.args[0] in homes and uses.allow(node, at, homes):
                old, _, views, update, *args = node.args
                home = homes[node.output] = homes[old]
                op = _UPDATE_OWN if home is None else _UPDATE_INPUT
                is_repeatable = at > uses.last_check and home not in was_read
                if home is not None and is_repeatable and is_overwriting(update, args, node.kwargs):
                    op = _UPDATE_REPEATABLY
                with rewriter.replacing([node], "the old contents are dead"):
                    arguments = map_values(rewriter.lookup, (old, views, update, *args))
                    rewriter.bind(node.output, emit(op, arguments, old.type, node.kwargs))
                read = node.inputs[1:] if op is _UPDATE_REPEATABLY else node.inputs
            elif node.op is WRITE and homes.get(node.args[1]) is node.args[0]:
                rewriter.log([node], [], "it has been written in place")
                continue
            else:
                rewriter.keep(node)
                if node.op in (UPDATED, ops.full):  # Fresh, and laid out as their types say.
                    homes[node.output] = None
                read = () if node.op.kind is Kind.VIEW else node.inputs
            was_read.update(homes.get(uses.owners[value]) for value in read)
        return rewriter.finish()


class _Uses:
    """When the memory of each value is last read, and whether it outlives the trace."""

    def __init__(self, trace: Trace) -> None:
        nodes = trace.nodes
        self.owners = owners = Owners(nodes)
        self.last_check = max(
            (at for at, node in enumerate(nodes) if node.op.kind is Kind.CHECK), default=-1
        )
        writes = [node.args[:2] for node in nodes if node.op is WRITE]
        self.final_contents = {target: x for target, x in writes if target.producer is None}
        self.last_read = {
            owners[value]: at
            for at, node in enumerate(nodes)
            for value in node.inputs[node.op is WRITE :]
        }
        self.kept = {owners[value] for value in trace.outputs if value is not None}
        self.copied_to: dict[Value, list[tuple[Value, Value]]] = {}
        for target, source in writes:
            self.copied_to.setdefault(owners[source], []).append((target, source))
        # An executor may put off the elementwise work behind a write until the end.
        put_off = {source for _, source in writes}
        for node in reversed(nodes):
            if isinstance(node.op, UnderAutograd):  # Its graph keeps its arguments.
                self.kept.update(owners[value] for value in node.inputs)
            elif node.op.kind in (Kind.POINTWISE, Kind.VIEW) and node.outputs[0] in put_off:
                put_off.update(node.inputs)
        self.last_read.update((owners[value], len(nodes)) for value in put_off)

    def allow(self, node: Node, at: int, homes: dict[Value, Value | None]) -> bool:
        old, new = node.args[0], node.output
        if self.last_read[old] > at or old in self.kept:
            return False
        if any(self.owners[value] is old for value in node.inputs[1:]):
            return False
        if (home := homes[old]) is None:
            return same_layout(old.shape, old.strides, new.strides)
        return new not in self.kept and all(
            target is home and source is new for target, source in self.copied_to.get(new, ())
        )


def reversibly(trace: Trace) -> Callable[..., Any]:
    """`trace` as a function that has changed no input if it raises."""
    if not any(node.op is _UPDATE_INPUT for node in trace.nodes):
        return trace.to_callable()

    def keeping_old_elements(node: Node) -> Any:
        return emit(_UPDATE_INPUT_IN_A_CALL, node.args, node.output.type, node.kwargs)

    rules = {_UPDATE_INPUT: keeping_old_elements}
    run = rewrite(trace, rules, name=trace.stage, drop_dead=False).to_callable()

    def run_reversibly(*inputs: Any) -> Any:
        outer, _running.reversals = _running.reversals, []
        try:
            return run(*inputs)
        except BaseException:
            for put_back, *args in reversed(_running.reversals):
                put_back(*args)
            raise
        finally:
            _running.reversals = outer

    return run_reversibly
