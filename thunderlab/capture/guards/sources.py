"""Reading objects that existed before the call: every read leaves a guard.

The interpreter holds plain objects. One counts as being from outside if it is registered here,
under the name by which the prologue fetches it; any other was made during the call.
"""

from __future__ import annotations

import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.identity import IdentityGuards
from thunderlab.capture.guards.prologue import are_floats, describe
from thunderlab.capture.guards.raw_reads import (
    attribute_or_missing,
    cell_contents,
    contents,
    keys_of,
    real_dict,
)
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.atoms import (
    ATOMS,
    MISSING,
    c_base,
    has_stable_identity,
    is_constant,
    is_immutable_class,
)
from thunderlab.util.generated_code import as_tuple

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

CONTAINERS = (dict, list, set, deque)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_IN_OPTIMIZER, _IN_STATE = ".param_groups[", ".state["
_MAX_ITEMS = 20_000
_UNKNOWN = object()


class GuardedSources:
    """The outside objects that the call has reached, and the guarded ways to read from them."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.guards = capture.guards
        self.constant = self.guards.scope.constant
        self.by_id: dict[int, Source] = {}
        self.local_classes: set[type] = set()
        self.identity = IdentityGuards(
            self.by_id, self.guards, lambda n: capture.numbers.specialize(n)
        )
        self._lookups: dict[tuple[type, str, type | None], Any] = {}
        self._c_base: Callable[[type], Any] = functools.cache(c_base)

    def knows(self, value: Any) -> bool:
        return id(value) in self.by_id

    def source(self, value: Any) -> Source | None:
        return self.by_id.get(id(value))

    def has_changed(self, value: Any) -> bool:
        """Whether the call has written to this outside object's items or attributes."""
        source = self.source(value)
        if source is None:
            return False
        names = source.reads.get("__dict__") if not isinstance(value, dict) else None
        is_written = bool(source.written) or source.original is not None
        return is_written or (names is not None and self.has_changed(names))

    def has_written(self, container: Any, key: Any) -> bool:
        return (source := self.source(container)) is not None and key in source.written

    def add_namespace(self, value: Any, label: str) -> Any:
        """Register a namespace that generated code can refer to directly."""
        if id(value) not in self.by_id:
            name = self.constant(value, f"{label or 'global'}_names")
            self.by_id[id(value)] = Source(value, name, label, is_namespace=True)
        return value

    def read(self, value: Any, expression: str, label: str, *, may_vary: bool = False) -> Any:
        """Guard that `expression` gives something like `value`, and return what stands for it."""
        if type(value) in VARYING:
            self.capture.breaks.stop(side_exit("it reads a number that another capture has stored"))
        if not self.capture.is_live:
            return value
        if may_vary and type(value) in (int, float) and self.capture.sizes.number_varies(label):
            number = self.capture.numbers.from_source(value, expression, label)
            self.identity.note_possible_addresses(number)
            return number
        if may_vary and are_floats(value) and self.capture.sizes.number_varies(label):
            name = self.guards.fetch(expression, label)
            self.guards.has_type(name, tuple, label)
            self.guards.equals(f"len({name})", len(value), f"len({label})")
            vary = self.capture.numbers.from_source
            return tuple(vary(x, f"{name}[{at}]", f"{label}[{at}]") for at, x in enumerate(value))
        if is_constant(value):
            self.identity.note_possible_addresses(value)
            self.guards.equals(expression, value, label)
        elif type(value) is types.CodeType:  # Running a `def` again makes new but equal code.
            name = self.constant(value)
            condition = f"(found := {expression}) is not {name} and found != {name}"
            self.guards.reject(condition, label, "its first definition", "'another'")
        elif has_stable_identity(value):
            self.guards.is_object(expression, self.constant(value), label, value)
        elif source := self.by_id.get(id(value)):
            self.guards.is_object(expression, source.name, label, value)
            # `zero_grad` reaches a weight before its module does, whose name for it says more.
            if _IN_OPTIMIZER in source.label and _IN_OPTIMIZER not in label:
                source.label = label
                self.capture.tensors.rename(value, label)
        else:
            self._register(value, self.guards.fetch(expression, label), label)
        return value

    def _register(self, value: Any, name: str, label: str) -> None:
        kind = type(value)
        source = self.by_id[id(value)] = Source(value, name, label)
        source.is_namespace = label.endswith(_MODULE_TABLES)
        if source.is_namespace:
            source.label = label.rpartition(".")[0]
        if issubclass(kind, torch.Tensor):
            try:
                self.capture.tensors.admit(value, name, label)
            except GraphBreak as graph_break:
                self.capture.breaks.stop(graph_break)
            return
        # Every module has four of these, and torch only asks whether they are empty.
        if not (kind is OrderedDict and not value and label.endswith(HOOK_TABLES)):
            self.guards.has_type(name, kind, label)
        if issubclass(kind, tuple | frozenset):
            self.touch(value)
        elif kind is types.FunctionType:
            self.c_attribute(value, "__code__")
        elif issubclass(kind, deque):
            self.c_attribute(value, "maxlen")
        elif kind is slice:
            for part in ("start", "stop", "step"):
                self.c_attribute(value, part)
        elif (base := self._c_base(kind)) in (int, float, str, bytes):
            plain = f"{self.constant(base.__getnewargs__)}({name})"  # type: ignore[attr-defined]
            self.guards.equals(plain, base.__getnewargs__(value), label)  # type: ignore[attr-defined]

    def expression(self, value: Any) -> str | None:
        """How the prologue can name this object, unless the call made it."""
        if type(value) is str:
            return self.constant(value)
        value = self.capture.numbers.specialize(value)
        if type(value) is int and value in self.identity.addresses:
            owner = self.source(self.identity.addresses[value])
            return f"id({owner.name})" if owner else None
        if source := self.source(value):
            return source.name
        if type(value) is tuple:
            items = [self.expression(item) for item in value]
            return None if None in items else as_tuple(items)  # type: ignore[arg-type]
        if is_constant(value) or (has_stable_identity(value) and not self.is_local_class(value)):
            return self.constant(value)
        return None

    def is_local_class(self, value: Any) -> bool:
        return isinstance(value, type) and value in self.local_classes

    def _once(self, source: Source, key: Any, value: Any, expression: str, label: str) -> Any:
        if key not in source.reads:
            source.reads[key] = self.read(value, expression, label, may_vary=True)
        return source.reads[key]

    # Attributes that C code stores

    def c_attribute(self, owner: Any, name: str) -> Any:
        """An attribute, named by the interpreter, that is read without running Python."""
        value, source = getattr(owner, name), self.by_id.get(id(owner))
        if source is None or name in source.written:
            return value
        if name in source.reads:
            return source.reads[name]
        expression = f"{source.name}.{name}"
        if name == "grad" and (owner.is_leaf or owner.retains_grad):  # Else torch warns of a read.
            expression += f" if {source.name}.is_leaf or {source.name}.retains_grad else 'no leaf'"
        return self._once(source, name, value, expression, f"{source.label}.{name}")

    def slot(self, owner: Any, descriptor: Any) -> Any:
        """What a C descriptor gives, or MISSING."""
        value, name = native(attribute_or_missing, descriptor, owner), descriptor.__name__
        source = self.source(owner)
        if source is None or name in source.written:
            return value
        arguments = f"{self.constant(descriptor, f'{name}_slot')}, {source.name}"
        expression = f"{self.constant(attribute_or_missing)}({arguments})"
        return self._once(source, name, value, expression, f"{source.label}.{name}")

    def namespace(self, owner: Any) -> dict[str, Any]:
        """An object's own `__dict__`."""
        getter = self._c_base(type(owner)).__getattribute__
        if isinstance(owner, type):
            names = real_dict(type.__dict__["__dict__"].__get__(owner))
            return (
                names if owner in self.local_classes else self.add_namespace(names, owner.__name__)
            )  # type: ignore[no-any-return]
        names = getter(owner, "__dict__")  # type: ignore[call-arg]
        source = self.by_id.get(id(owner))
        if source is None:
            if id(names) not in self.by_id and has_stable_identity(owner):
                self.add_namespace(names, str(names.get("__name__", type(owner).__name__)))
        elif "__dict__" not in source.reads:
            direct = type(owner).__getattribute__ is getter
            call = f"{self.constant(getter, 'get_attribute')}({source.name}, '__dict__')"
            expression = f"{source.name}.__dict__" if direct else call
            source.reads["__dict__"] = names
            if known := self.source(names):
                self.guards.is_object(expression, known.name, source.label, names)
            else:
                name = self.guards.fetch(expression, f"{source.label} dict")
                self.by_id[id(names)] = Source(names, name, source.label, is_namespace=True)
        return names  # type: ignore[no-any-return]

    def own_attribute(self, owner: Any, name: str) -> Any:
        """From its `__dict__`, or MISSING. An optimizer's state has none, which one guard says."""
        source = self.source(owner) if type(owner) is torch.Tensor else None
        if source and _IN_STATE in source.label and not (vars(owner) or "__dict__" in source.reads):
            self.guards.reject(f"{source.name}.__dict__", source.label, "without attributes")
            return MISSING
        return self.item(self.namespace(owner), name)

    def globals_of(self, function: types.FunctionType) -> dict[str, Any]:
        names = self.add_namespace(function.__globals__, "")
        if (source := self.source(function)) and "__globals__" not in source.reads:
            source.reads["__globals__"] = names
            expected = self.by_id[id(names)].name
            self.guards.is_object(f"{source.name}.__globals__", expected, source.label, names)
        return names  # type: ignore[no-any-return]

    def globals_used(self, function: Any) -> tuple[frozenset[Any], frozenset[Any]]:
        """The names in the function's globals that any code looked up, and those that it set."""
        source = self.source(function.__globals__) if type(function) is types.FunctionType else None
        if source is None:
            return frozenset(), frozenset()
        read = {key[1] if type(key) is tuple else key for key in source.reads}
        if source.keys_seen:
            read.update(source.value)
        return frozenset(read), frozenset(source.written)

    def closure_of(self, function: types.FunctionType) -> list[types.CellType]:
        cells, source = list(function.__closure__ or ()), self.source(function)
        if source is not None and ("cell", len(cells) - 1) in source.reads:
            return cells
        for index, cell in enumerate(cells if source else ()):
            assert source is not None
            expression, label = (
                f"{source.name}.__closure__[{index}]",
                function.__code__.co_freevars[index],
            )
            if known := self.source(cell):
                if ("cell", index) not in source.reads:
                    self.guards.is_object(expression, known.name, label, cell)
            else:
                self.by_id[id(cell)] = Source(
                    cell, self.guards.fetch(expression, f"{label} cell"), label
                )
            source.reads["cell", index] = cell
        return cells

    def cell_contents(self, cell: types.CellType) -> Any:
        value, source = cell_contents(cell), self.by_id.get(id(cell))
        if source is None or source.written:
            return value
        expression = f"{source.name}.cell_contents"
        if value is MISSING:
            expression = f"{self.constant(cell_contents)}({source.name})"
        return self._once(source, "contents", value, expression, source.label)

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        """A class attribute, along the method resolution order (from past `after`, for `super`)."""
        if (known := self._lookups.get((kind, name, after), _UNKNOWN)) is not _UNKNOWN:
            return known
        order, found = kind.__mro__, MISSING
        for base in order if after is None else order[order.index(after) + 1 :]:
            if is_immutable_class(base):
                found = vars(base).get(name, MISSING)
            else:
                found = self.item(self.namespace(base), name)
            if found is not MISSING:
                break
        self._lookups[kind, name, after] = found
        return found

    def forget_lookups(self) -> None:
        self._lookups.clear()

    # Containers

    def note_no_hooks(self, names: dict[str, Any]) -> None:
        """If a module with this `__dict__` has no hooks, guard that in one line and not eight."""
        source, tables = self.source(names), {key: names.get(key) for key in HOOK_TABLES}
        if source is None or source.written or len(set(map(id, tables.values()))) < len(tables):
            return
        if any(type(t) is not OrderedDict or t or id(t) in self.by_id for t in tables.values()):
            return
        reads = []
        for key, table in tables.items():
            reads.append(self._item_expression(source, repr(key)))
            label = self._label(source, key)
            self.by_id[id(table)] = Source(table, reads[-1], label, length_seen=True)
            source.reads[key] = table
        self.guards.reject(" or ".join(reads), f"the hooks of {source.label}", "none", "'present'")

    def _label(self, source: Source, key: Any) -> str:
        keys = self.guards.keys
        if source.is_namespace and type(key) is str and keys.is_name(key, source.value):
            return f"{source.label}.{key}" if source.label else key
        return source.label + (keys.subscript(key) if is_constant(key) else "[...]")

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        """A dict's value, or MISSING."""
        value, source = native(dict.get, mapping, key, MISSING), self.by_id.get(id(mapping))
        if source is None or key in source.written:
            return value
        if key in source.reads:
            return source.reads[key]
        if value is MISSING and (MISSING, key) in source.reads:
            return value
        text = self.expression(key)
        if text is None or value is MISSING:
            self.contains(mapping, key)
            return value
        self.guards.withdraw(source.reads.get((MISSING, key)))
        expression = self._item_expression(source, text)
        return self._once(source, key, value, expression, self._label(source, key))

    def _item_expression(self, source: Source, key: str) -> str:
        if type(source.value) in (dict, OrderedDict):
            return f"{source.name}[{key}]"
        return f"dict.get({source.name}, {key}, {self.constant(MISSING)})"

    def contains(self, container: Any, key: Any) -> bool:
        """Whether a dict or a set holds the key."""
        base: Any = dict if isinstance(container, dict) else set
        present, source = native(base.__contains__, container, key), self.source(container)
        if source is None or key in source.written or key in source.reads:
            return present  # type: ignore[no-any-return]
        if (text := self.expression(key)) is None:
            self.touch(container)
        elif (MISSING, key) not in source.reads:
            test = f"{text} in {source.name}"
            if type(container) not in (dict, OrderedDict, set):
                test = f"{base.__name__}.__contains__({source.name}, {text})"
            old, new = ("present", "'absent'") if present else ("absent", "'present'")
            line = self.guards.reject("not " * present + test, self._label(source, key), old, new)
            source.reads[MISSING, key] = line
        return present  # type: ignore[no-any-return]

    def forget_absence(self, mapping: dict[Any, Any], key: Any) -> None:
        """Withdraw the guard that the key is absent: native code has added it for good."""
        if source := self.source(mapping):
            self.guards.withdraw(source.reads.pop((MISSING, key), None))

    def length(self, container: Any) -> int:
        base: Any = dict
        if not isinstance(container, dict):
            base = next(kind for kind in CONTAINERS if isinstance(container, kind))
        source = self.source(container)
        if source is not None and source.original is not None and base in (dict, set):
            self.touch(container, values=False)
        elif source is not None and not (source.length_seen and source.original is None):
            count = len(source.original) if source.original is not None else base.__len__(container)
            size = f"len({source.name})"
            if type(container) is not self._c_base(type(container)):
                size = f"{self.constant(base.__len__, 'length')}({source.name})"
            condition = (
                source.name if count == 0 and size.startswith("len(") else f"{size} != {count}"
            )
            self.guards.has_length(size, count, f"len({source.label})", condition)
            source.length_seen = True
        return base.__len__(container)  # type: ignore[no-any-return]

    def varying_length(self, items: Any) -> int:
        """For the program's own `len`, of a list that may grow from call to call."""
        source = self.source(items)
        label = f"len({source.label})" if source and type(items) is list else ""
        if not source or source.length_seen or source.seen_whole:
            return self.length(items)
        if not self.capture.sizes.number_varies(label):
            return self.length(items)
        count = len(items if source.original is None else source.original)
        before = self._once(source, "length", count, f"len({source.name})", label)
        return self.capture.numbers.combine(operator.add, before, len(items) - count)  # type: ignore[no-any-return]

    def element(self, sequence: list[Any], index: int) -> Any:
        source = self.source(sequence)
        if source is None or source.seen_whole or type(sequence) is not list:
            self.touch(sequence)
            return native(list.__getitem__, sequence, index)
        if not -len(sequence) <= index < len(sequence):
            self.length(sequence)
        elif source.original is not None:  # Items have only been appended or replaced.
            if 0 < -index <= len(sequence) - len(source.original):
                return sequence[index]
            index %= self.length(sequence)
            if index in source.written or index >= len(source.original):
                return sequence[index]
        value, label = native(list.__getitem__, sequence, index), f"{source.label}[{index}]"
        return self._once(source, index, value, f"{source.name}[{index}]", label)

    def touch(self, container: Any, *, values: bool = True) -> None:
        """Guard all that a container holds, before C code looks inside."""
        source = self.by_id.get(id(container))
        if source is None or source.seen_whole:
            return
        items = contents(container) if source.original is None else source.original
        if len(items) > _MAX_ITEMS:
            reason = f"the call reads all {len(items):,} items of `{source.label}`"
            return self.capture.breaks.stop(GraphBreak(reason))
        if not isinstance(container, dict):
            self._read_all(items, f"{self.constant(contents)}({source.name})", source)
            source.seen_whole = True
            return
        if not source.keys_seen:
            source.keys_seen = source.length_seen = True
            self._read_all(
                [key for key, _ in items], f"{self.constant(keys_of)}({source.name})", source
            )
        if values:
            source.seen_whole = True
            for key, value in items:
                if key not in source.written and source.reads.get(key, MISSING) is not value:
                    expression = self._item_expression(source, str(self.expression(key)))
                    self.read(value, expression, self._label(source, key))

    def _read_all(self, items: list[Any], expression: str, source: Source) -> None:
        kind, subject = type(source.value), f"the contents of {source.label or 'the globals'}"
        if kind in (dict, OrderedDict, list):
            expression = f"list({source.name})"
        if all(type(item) is str for item in items):
            condition = f"(found := {expression}) != {self.constant(items, 'names')}"
            self.guards.reject(condition, subject, describe(items), "found")
        elif all(type(item) in ATOMS for item in items):
            self.identity.note_possible_addresses(tuple(items))
            self.guards.equals(expression, items, subject)
        else:
            name = source.name if kind in (list, tuple) else self.guards.fetch(expression, subject)
            size = f"len({name})"
            self.guards.reject(
                f"{size} != {len(items)}", f"len({source.label})", str(len(items)), size
            )
            for index, item in enumerate(items):
                self.read(item, f"{name}[{index}]", f"{source.label}[{index}]")
