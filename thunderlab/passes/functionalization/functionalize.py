"""Functionalization: each write makes a new value, and writes to inputs move to the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlab import ops
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, emit, map_values, rewired
from thunderlab.ops.state import WRITE, write
from thunderlab.passes.aliasing import fresh_type, same_layout
from thunderlab.passes.functionalization.in_place_writes import (
    in_place_form,
    in_place_writes,
    updated_in_place,
)
from thunderlab.passes.functionalization.markers import overwriting, with_gradient_of
from thunderlab.passes.functionalization.partial_writes import (
    PartialWrites,
    closing_writes,
    updated,
    without_copies_back,
)
from thunderlab.passes.functionalization.view_inverses import (
    Placement,
    may_repeat_elements,
    overlaid,
    written_through,
    written_through_chain,
)

# Groups of inputs that share a storage: each input's position, and its offset in elements.
Overlaps = Sequence[Sequence[tuple[int, int]]]


def functionalize(
    trace: Trace, overlaps: Overlaps = (), *, training: bool = True, in_place: bool = False
) -> Trace:
    """Without `training`, gradient paths are ignored. Then `in_place` lets some writes stay."""
    shared = {trace.inputs[position] for group in overlaps for position, _ in group}
    needed = without_copies_back(trace)
    staying = in_place_writes(needed, shared) | closing_writes(needed, shared) if in_place else {}
    partial = PartialWrites(needed, shared, staying, is_inference=in_place)
    updates = (*staying.values(), *partial.updates.values())
    absorbed: dict[Node | None, tuple[Any, ...]] = dict.fromkeys(updates, ())
    with _Purifier(trace, overlaps, training) as purifier:
        for node in needed.nodes:
            if node in staying:
                purifier.write_in_place(node, staying[node], absorbed[staying[node]])
            elif node in partial.updates:
                purifier.write_part(node, partial.updates[node], absorbed[partial.updates[node]])
            elif node in partial.last:
                purifier.write_last(node)
            elif node in absorbed:
                absorbed[node] = map_values(purifier.read, node.args[1:])
            else:
                purifier.visit(node)
        outputs = map_values(purifier.read, trace.outputs)
        purifier.write_inputs()
        return purifier.finish(outputs=outputs)


def _parent(view: Value) -> Value:
    assert view.producer is not None
    return view.producer.inputs[0]


def _is_detached(view: Value) -> bool:
    return view.producer is not None and view.producer.op is ops.detach


class _Purifier(Rewriter):
    """Here a captured value names memory. `lookup` gives what it held when it was last read."""

    def __init__(self, trace: Trace, overlaps: Overlaps, training: bool) -> None:
        super().__init__(trace, "pure values")
        self._training = training
        self._inputs = set(trace.inputs)
        self._bases: dict[Value, Value] = {}
        self._write_counts: dict[Value, int] = {}
        self._read_at: dict[Value, int] = {}
        self._input_writes: dict[Value, Node] = {}
        self._window_writes: dict[Node, tuple[Value, Value]] = {}
        self._placements: dict[Value, Placement] = {}
        self._groups: dict[Value, list[Value]] = {}
        for group in overlaps:
            members = [trace.inputs[position] for position, _ in group]
            for member, (_, offset) in zip(members, group, strict=True):
                self._placements[member] = member.strides, offset
                self._groups[member] = members

    def visit(self, node: Node) -> None:
        if node.op is WRITE:
            target, source, tracked = node.args
            source = self.read(source)
            with self.replacing([node], "a write makes a new value"):
                self._write(node, target, source, tracked)
            return
        self.adopt(node, rewired(node, self.read))
        if node.op.kind is Kind.VIEW:
            base = self._bases.get(node.inputs[0], node.inputs[0])
            self._bases[node.output] = base
            self._read_at[node.output] = self._write_counts.get(base, 0)

    def read(self, value: Value) -> Value:
        """What `value` holds now. A view is taken again if its base was written since."""
        if value not in self._bases:
            return self.lookup(value)
        count = self._write_counts.get(self._bases[value], 0)
        stale, view = [], value
        while self._read_at.get(view, count) != count:
            stale.append(view)
            view = _parent(view)
        for view in reversed(stale):
            self._take_again(view)
            self._read_at[view] = count
        return self.lookup(value)

    def _take_again(self, view: Value) -> None:
        node = view.producer
        assert node is not None
        with self.replacing([], "view of a tensor written since", node.origins):
            fresh = emit(node.op, map_values(self.lookup, node.args), view.type, node.kwargs)
        self.bind(view, fresh)

    def _write(self, node: Node, target: Value, source: Value, tracked: bool) -> None:
        self.read(target)
        base = self._bases.get(target, target)
        chain, view = [], target
        while view is not base:
            chain.append(view)
            view = _parent(view)
        chain.reverse()
        tracked = tracked and not any(map(_is_detached, chain))

        repeating = self._repeating_tail(chain)
        if repeating:
            del chain[-len(repeating) :]
            source = written_through_chain(repeating, self.lookup(_parent(repeating[0])), source)
        for view in reversed(chain):
            if not _is_detached(view):
                source = written_through(view, self.lookup(_parent(view)), source)

        self._store(base, source, tracked)
        if base in self._inputs:
            self._input_writes[base] = node
        for other in self._groups.get(base, ()):
            if other is not base:
                places = self._placements
                both = overlaid(self.lookup(other), places[other], source, places[base])
                if both is not None:
                    self._store(other, both, tracked=False)

    def _store(self, base: Value, source: Value, tracked: bool) -> None:
        # A write keeps the layout, on which later views and the order of random draws depend.
        strides = fresh_type(base).strides
        if not same_layout(base.shape, source.strides, strides):
            source = ops.clone(source, strides)
        if self._training:
            source = (overwriting if tracked else with_gradient_of)(source, self.lookup(base))
        self.bind(base, source)
        self._write_counts[base] = self._write_counts.get(base, 0) + 1

    @staticmethod
    def _repeating_tail(chain: list[Value]) -> list[Value]:
        """The views from the first that repeats elements on, if they only rearrange elements."""
        for start, view in enumerate(chain):
            assert view.producer is not None
            if may_repeat_elements(view.producer):
                tail, dtype = chain[start:], _parent(view).dtype
                if not dtype.is_complex and all(each.dtype == dtype for each in tail):
                    return tail
        return []

    def write_in_place(self, node: Node, update: Node | None, args: tuple[Any, ...]) -> None:
        target, source = node.args[:2]
        base = self._bases.get(target, target)
        args, kwargs = (args, update.kwargs) if update else ((self.read(source),), {})
        with self.replacing([update, node] if update else [node], "the old contents are dead"):
            self.bind(base, updated_in_place(base, self.read(target), update, args, kwargs))
        self._write_counts[base] = 1

    def write_part(self, node: Node, update: Node | None, args: tuple[Any, ...]) -> None:
        target, source = node.args[:2]
        base = self._bases.get(target, target)
        args, kwargs = (args, update.kwargs) if update else ((self.read(source),), {})
        with self.replacing([update, node] if update else [node], "a write makes a new value"):
            old = ops.detach(self.lookup(base)) if self._training else self.lookup(base)
            self._store(base, updated(old, target, in_place_form(update), args, kwargs), False)
        if base in self._inputs:
            self._input_writes[base] = node

    def write_last(self, node: Node) -> None:
        self._window_writes[node] = self.read(node.args[0]), self.read(node.args[1])

    def write_inputs(self) -> None:
        for node, (window, source) in self._window_writes.items():
            with self.replacing([node], "writes to inputs come last"):
                write(window, source, False)
        for target, last in self._input_writes.items():
            with self.replacing([], "writes to inputs come last", last.origins):
                write(target, self.lookup(target), False)
