"""Writes to objects from outside: done for real, undone after capture, replayed by the epilogue."""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from thunderlab.capture.fallback import native
from thunderlab.capture.guards.raw_reads import attribute_or_missing, cell_contents, contents
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.guards.sources import GuardedSources
from thunderlab.capture.vm.atoms import MISSING, c_base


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
    """The call's side effects: `deferred` for the epilogue, and a log by which capture undoes them.

    In each method, a value of MISSING deletes.
    """

    def __init__(self, sources: GuardedSources) -> None:
        self.sources = sources
        self.deferred: list[Effect] = []
        self.boxes: list[tuple[str, tuple[Any, ...]]] = []  # See `Tensors.add_box`.
        self._undo: list[Effect] = []
        self.watched: dict[int, Any] | None = None  # Collects all that is written, new or not.

    def defer(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.deferred.append(Effect(function, args, kwargs))

    def on_undo(self, function: Callable[..., Any], /, *args: Any) -> None:
        self._undo.append(Effect(function, args, {}))

    def undo(self) -> None:
        """Each step may safely run twice, so an interrupt cannot leave the state half restored."""
        interrupt = None
        while self._undo:
            try:
                self._undo[-1].function(*self._undo[-1].args)
                self._undo.pop()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt

    def _watch(self, target: Any) -> None:
        if self.watched is not None:
            self.watched[id(target)] = target

    def note_change(self, container: Any) -> None:
        """For a change that the caller replays itself, and that needs no undoing."""
        self._before_write(container, restore=False)

    def _before_write(self, container: Any, *, restore: bool = True) -> Source | None:
        self._watch(container)
        source = self.sources.source(container)
        if source is not None and source.original is None:
            source.original = contents(container)
            if restore:
                self.on_undo(put_contents, container, source.original)
        return source

    def set_item(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        old = native(dict.get, mapping, key, MISSING)
        # Undo key by key where the order allows: another thread may be using these globals.
        if source := self._before_write(mapping, restore=False):
            if value is MISSING:
                self.on_undo(put_contents, mapping, contents(mapping))
            else:
                self.on_undo(put_item, mapping, key, old)
            source.written.add(key)
            self.defer(put_item, mapping, key, value)
        put_item(mapping, key, value)

    def set_element(self, sequence: list[Any], index: int, value: Any) -> None:
        """Replace one item, which needs no guard on the others."""
        length = self.sources.length(sequence)
        source = self._before_write(sequence)
        native(list.__setitem__, sequence, index, value)
        if source:
            source.written.add(index % length)
            self.defer(list.__setitem__, sequence, index, value)

    def add(self, method: Callable[..., None], container: Any, item: Any) -> None:
        """Append, which needs no guard on what is there already."""
        if self._before_write(container):
            self.defer(method, container, item)
        native(method, container, item)

    def mutate(self, method: Callable[..., Any], container: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other change by C code: guard all of the container, and replay its new contents."""
        self.sources.touch(container)
        source = self._before_write(container, restore=False)
        if source is None:
            return native(method, container, *args, **kwargs)
        before = contents(container)
        self.on_undo(put_contents, container, before)
        try:
            return native(method, container, *args, **kwargs)
        finally:
            after = contents(container)
            if isinstance(container, dict):
                source.written.update(key for key, _ in (*before, *after))
            self.defer(put_contents, container, after)

    def set_slot(self, owner: Any, descriptor: Any, value: Any) -> None:
        self._watch(owner)
        if source := self.sources.source(owner):
            self.on_undo(put_slot, owner, descriptor, attribute_or_missing(descriptor, owner))
        native(put_slot, owner, descriptor, value)
        if source:
            source.written.add(descriptor.__name__)
            self.defer(put_slot, owner, descriptor, value)

    def set_cell(self, cell: types.CellType, value: Any) -> None:
        self._watch(cell)
        if source := self.sources.source(cell):
            self.on_undo(put_cell, cell, cell_contents(cell))
            source.written.add("contents")
            self.defer(put_cell, cell, value)
        put_cell(cell, value)

    def set_class_attribute(self, kind: type, name: str, value: Any) -> None:
        names = self.sources.namespace(kind)
        old = names.get(name, MISSING)
        source = self._before_write(names, restore=False)
        native(put_class_attribute, kind, name, value)
        if source:
            self.on_undo(put_class_attribute, kind, name, old)
            source.written.add(name)
            self.defer(put_class_attribute, kind, name, value)
        self.sources.forget_lookups()
