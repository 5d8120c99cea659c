"""Writes to objects from outside: done once now, and by the epilogue on later calls."""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from thunderlab.capture.fallback import BACKWARD_HAS_EFFECTS, GraphBreak, is_program_error, native
from thunderlab.capture.guards.raw_reads import attribute_or_missing, contents
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.tracing.numbers import plain
from thunderlab.capture.tracing.symbolic_calls import map_leaves
from thunderlab.capture.vm.atoms import MISSING, c_base

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class Effect(NamedTuple):
    """A call that the epilogue makes, with the arguments rebuilt."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def put_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(mapping, key, value)
    elif dict.__contains__(mapping, key):
        base.__delitem__(mapping, key)


def put_contents(container: Any, items: list[Any]) -> None:
    base: Any = c_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in items:
            put_item(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def put_slot(owner: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(owner, value)
    elif attribute_or_missing(descriptor, owner) is not MISSING:
        descriptor.__delete__(owner)


def put_cell(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value
    if value is MISSING:
        del cell.cell_contents


def put_class_attribute(kind: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(kind, name, value)
    elif name in vars(kind):
        type.__delattr__(kind, name)


class SideEffects:
    """The call's side effects. Each is done now, and `deferred` for the epilogue of later calls.

    In each method, a value of MISSING deletes.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.sources, self.stack = capture, capture.sources, capture.stack
        self.deferred: list[Effect] = []
        self.boxes: list[tuple[str, tuple[Any, ...]]] = []  # See `Tensors.add_box`.
        self.have_happened = False
        # Code that is only looked at may have no effect, or none but to fill a cache.
        self.allowed: Literal["all", "fills", "none"] = "all"
        self.watched: dict[int, Any] | None = None  # Collects all that is written, new or not.

    def permit(self, *, is_fill: bool = False) -> None:
        if self.allowed == "none" or (self.allowed == "fills" and not is_fill):
            raise GraphBreak(BACKWARD_HAS_EFFECTS)

    def note_effect(self, *, is_fill: bool = False) -> None:
        """Call it before anything that others could see, and that must not happen twice."""
        self.permit(is_fill=is_fill)
        self.have_happened = True
        self.stack.progress += 1

    def defer(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.deferred.append(Effect(function, args, kwargs))

    def perform(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make the call natively, now and in the epilogue."""
        self.note_effect()
        try:
            with self.capture.tensors.paused():
                result = native(function, *map_leaves(plain, args), **kwargs)
        except Exception as error:
            if is_program_error(error):  # Later calls may fare otherwise.
                self.capture.breaks.at_return(f"the program catches {type(error).__name__}")
            raise
        self.defer(function, *args, **kwargs)
        return result

    def _before_write(self, target: Any, *, is_fill: bool = False) -> Source | None:
        self.stack.progress += 1
        if self.watched is not None:
            self.watched[id(target)] = target
        if source := self.sources.source(target):
            self.note_effect(is_fill=is_fill)
        return source

    def before_change(self, container: Any, *, is_fill: bool = False) -> Source | None:
        """Guards that are made later still need to know what the container held at first."""
        source = self._before_write(container, is_fill=is_fill)
        if source is not None and source.original is None:
            source.original = contents(container)
        return source

    def set_item(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        old = native(dict.get, mapping, key, None)
        if source := self.before_change(mapping, is_fill=old is None):
            source.written.add(key)
            self.defer(put_item, mapping, key, value)
        put_item(mapping, key, value)

    def set_element(self, sequence: list[Any], index: int, value: Any) -> None:
        """Replace one item, which needs no guard on the others."""
        length = self.sources.length(sequence)
        source = self.before_change(sequence)
        native(list.__setitem__, sequence, index, value)
        if source:
            source.written.add(index % length)
            self.defer(list.__setitem__, sequence, index, value)

    def add(self, method: Callable[..., None], container: Any, item: Any) -> None:
        """Append, which needs no guard on what is there already."""
        if self.before_change(container):
            self.defer(method, container, item)
        native(method, container, item)

    def mutate(self, method: Callable[..., Any], container: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other change by C code: guard all of the container, and replay its new contents."""
        self.sources.touch(container)
        source = self.before_change(container)
        if source is None:
            return native(method, container, *args, **kwargs)
        before = contents(container)
        try:
            return native(method, container, *args, **kwargs)
        finally:
            after = contents(container)
            if isinstance(container, dict):
                source.written.update(key for key, _ in (*before, *after))
            self.defer(put_contents, container, after)

    def set_slot(self, owner: Any, descriptor: Any, value: Any) -> None:
        is_fill = self.allowed == "fills" and _is_empty(attribute_or_missing(descriptor, owner))
        source = self._before_write(owner, is_fill=is_fill)
        with self.capture.tensors.paused():
            native(put_slot, owner, descriptor, value)
        if source:
            source.written.add(descriptor.__name__)
            self.defer(put_slot, owner, descriptor, value)

    def set_cell(self, cell: types.CellType, value: Any) -> None:
        if source := self._before_write(cell):
            source.written.add("contents")
            self.defer(put_cell, cell, value)
        put_cell(cell, value)

    def set_class_attribute(self, kind: type, name: str, value: Any) -> None:
        source = self.before_change(self.sources.namespace(kind))
        native(put_class_attribute, kind, name, value)
        if source:
            source.written.add(name)
            self.defer(put_class_attribute, kind, name, value)
        self.sources.forget_lookups()


def _is_empty(value: Any) -> bool:
    return value is None or value is MISSING
