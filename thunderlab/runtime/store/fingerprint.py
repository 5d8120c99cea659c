"""A digest of the passes' arguments that is the same in every process, and a list of their parts.

Arguments with one digest have the same structure, so their parts pair up by position. A stored
result refers to them in that way, and so gets this process's values, symbols, lines and strings.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import marshal
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from thunderlab import _torch
from thunderlab.ir import Node, Origin, ShapeEnv, Symbol, SymExpr, TensorType, Trace, Value
from thunderlab.ir.symbolic.expressions import Quotient
from thunderlab.ops.definition import Defined

# Numbers and strings as they are, and all else as a tuple that begins with its kind.
Form: TypeAlias = Any

_NUMBERS = frozenset((int, bool, float, complex, bytes, type(None), type(...)))
_BY_NAME = (torch.dtype, torch.device, torch.layout, torch.memory_format, range, enum.Enum)
_BUILT_IN = (type, types.BuiltinFunctionType, types.MethodDescriptorType)
_WITHOUT_SHARING = 2  # Later versions of `marshal` also write which objects are one.


class Unstorable(Exception):
    """The compilation involves something that no key can stand for, such as the user's code."""


def is_ours(module: str | None) -> bool:
    return f"{module}.".startswith("thunderlab.")


def _require_versioned(module: str | None) -> None:
    """Code is known by its name only where the environment holds its version."""
    if f"{module}.".partition(".")[0] not in ("thunderlab", "torch", "builtins"):
        raise Unstorable(f"code from {module}")


def bytes_of(tensor: torch.Tensor) -> bytes:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        raise Unstorable("a constant that is no plain CPU tensor")
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


class Fingerprint:
    """Raises `Unstorable` for whatever it does not know. It leaves out what only the viewer reads:
    file names, line numbers, the names of values, and the logs of passes.
    """

    def __init__(self, arguments: Any) -> None:
        self.parts: list[Any] = []
        self.positions: dict[int, int] = {}  # By address, among the parts.
        self.node_ids: dict[int, int] = {}  # Numbered as they were met.
        self.places: dict[tuple[Any, Any], Origin] = {}  # By stack and modules, the first origin.
        self.shape_envs: list[ShapeEnv] = []
        self.has_data = False  # A constant holds more than one number.
        self._strings: dict[str, int] = {}
        self._forms: dict[int, Form] = {}  # By address.
        self._kept: list[Any] = []  # So that no address comes to mean something else.
        self._definitions: list[Form] = []
        self._types: dict[Form, int] = {}
        self._producers: list[Node] = []
        forms = [self._form(arguments)]
        while self._producers:  # A pass can look behind the inputs of a trace.
            forms.append(self._form(self._producers.pop()))
        everything = forms, self._definitions, list(self._types)
        self.digest = hashlib.sha256(marshal.dumps(everything, _WITHOUT_SHARING)).hexdigest()

    def _form(self, item: Any) -> Form:
        kind = type(item)
        if kind in _NUMBERS:
            return item
        if kind is tuple:
            return "tuple", *self._each(item)
        if (form := self._forms.get(id(item))) is None:
            if kind is Node:
                return self._node(item)
            if kind is Value:
                if item.producer is not None:
                    self._producers.append(item.producer)
                return self._value(item)
            form = self._forms[id(item)] = self._new_form(item)
            self._kept.append(item)
        return form

    def _each(self, items: Iterable[Any]) -> list[Form]:
        known, form = self._forms.get, self._form
        return [item if type(item) is int else known(id(item)) or form(item) for item in items]

    def _part(self, item: Any) -> Form:
        """For an object whose identity counts. It is numbered before what it refers to."""
        position = self.positions[id(item)] = len(self.parts)
        self.parts.append(item)
        form = self._forms[id(item)] = "part", position
        return form

    def _defined(self, item: Any, contents: Callable[[], Any]) -> Form:
        form = self._part(item)
        self._definitions.append((form, type(item).__qualname__, self._form(contents())))
        return form

    def _value(self, value: Value) -> Form:
        form = self._part(value)
        self._definitions.append((form, self._form(value.type), value.is_parameter))
        return form

    def _node(self, node: Node) -> Form:
        form, known, each = self._part(node), self._forms.get, self._each
        number = self.node_ids.setdefault(node.id, len(self.node_ids))
        call = each((node.op, *node.args)), node.kwargs and self._form(node.kwargs), node.unpacks
        outputs = [known(id(value)) or self._value(value) for value in node.outputs]
        self._definitions.append((form, number, call, outputs, each(node.origins)))
        return form

    def _origin(self, origin: Origin) -> Form:
        stack, modules, forward, *rest = origin
        first = self.places.setdefault((stack, modules), origin)
        if first is origin:
            self._definitions.append((self._part(origin), modules))
        number = None if forward is None else self.node_ids.setdefault(forward, len(self.node_ids))
        return "origin", self.positions[id(first)], number, *rest

    def _string(self, text: str) -> str:
        position = self._strings.setdefault(text, len(self.parts))
        if position == len(self.parts):
            self.parts.append(text)
        self.positions[id(text)] = position
        return text

    def _shape_env(self, env: ShapeEnv) -> Form:
        self.shape_envs.append(env)
        form = self._part(env)
        symbols = [
            (self._part(each), each.name, each.hint, each.low, each.high, each.unbacked)
            for each in env.symbols
        ]
        known = self._form((env.solved, [(each.expr, each.relation) for each in env]))
        self._definitions.append((form, symbols, known))
        return form

    def _new_form(self, item: Any) -> Form:
        kind = type(item)
        if kind is Origin:
            return self._origin(item)
        if kind is TensorType:
            if item.device.type != "cpu":
                raise Unstorable(f"a tensor on {item.device}")
            form = self._form((item.shape, item.strides, item.dtype))
            return "type", self._types.setdefault(form, len(self._types))
        if kind is SymExpr:
            terms = ((*sorted(self._each(atoms), key=repr), n) for atoms, n in item.terms.items())
            return "sum", *sorted(terms, key=repr)
        if kind is str:
            return self._string(item)
        if kind is list or kind is torch.Size:
            return kind.__name__, *self._each(item)
        if kind is dict:
            return "dict", self._each(item), self._each(item.values())
        if kind is set or kind is frozenset:
            return kind.__name__, *sorted(self._each(item), key=repr)
        if kind is slice:
            return "slice", *self._each((item.start, item.stop, item.step))
        if kind is Trace:
            return self._defined(
                item, lambda: (item.name, item.stage, item.inputs, item.nodes, item.outputs)
            )
        if kind is Quotient:
            return "quotient", *self._each((item.top, item.bottom))
        if kind is Symbol:
            self._form(item.owner)
            return self._forms[id(item)]
        if kind is ShapeEnv:
            return self._shape_env(item)
        if isinstance(item, torch.Tensor):
            self.has_data |= item.numel() > 1
            digest = hashlib.sha256(bytes_of(item)).digest()
            return self._defined(item, lambda: (TensorType.of(item), digest))
        if isinstance(item, _BY_NAME):
            _require_versioned(kind.__module__)
            return "constant", repr(item)
        return self._code_or_instance(item)

    def _code_or_instance(self, item: Any) -> Form:
        kind = type(item)
        if kind is Defined:
            rules = item.build, item.joint_rule, item.training_rule, *item.rules.values()
            for rule in filter(None, rules):
                _require_versioned(getattr(rule, "func", rule).__module__)
            return self._defined(item, lambda: item.name)
        if isinstance(item, _torch.OpOverload):  # Passes never run one that is not torch's own.
            return self._defined(item, lambda: (str(item._schema), repr(item.tags)))
        if kind is types.FunctionType:
            _require_versioned(module := item.__globals__.get("__name__"))
            place = module, item.__code__.co_qualname, item.__code__.co_firstlineno
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            defaults = item.__defaults__, item.__kwdefaults__
            return self._defined(item, lambda: (place, cells, defaults))
        if kind is types.MethodType:
            return "method", *self._each((item.__func__, item.__self__))
        if kind is functools.partial:
            return "partial", *self._each((item.func, item.args, item.keywords))
        if isinstance(item, _BUILT_IN):
            _require_versioned(module := getattr(item, "__objclass__", item).__module__)
            return "built in", module, item.__qualname__
        if is_ours(kind.__module__) and isinstance(item, tuple):
            return kind.__qualname__, *self._each(item)
        if is_ours(kind.__module__) and hasattr(item, "__dict__"):
            return self._defined(item, lambda: (kind.__module__, vars(item)))
        raise Unstorable(f"a {kind.__qualname__}")
