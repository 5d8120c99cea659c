"""Pickles traces with their kernels, which are closures, generated launchers and C functions.

What the passes were given, and thunderlab's globals, are written as references. A class of ours is
pickled as usual, so one that holds an address or a call's state defines `__reduce__` or
`__getstate__`. Any other class is refused, unless it is listed here.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import functools
import importlib
import io
import marshal
import operator
import pickle
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.executors import native
from thunderlab.ir import (
    Node,
    Origin,
    ShapeEnv,
    SourceLine,
    Symbol,
    SymExpr,
    TensorType,
    Trace,
    Value,
)
from thunderlab.ir.nodes import new_node_id
from thunderlab.ir.symbolic.expressions import Quotient, Terms
from thunderlab.ops.definition import Defined
from thunderlab.ops.state import CHECK_VALUE
from thunderlab.runtime.store.fingerprint import Fingerprint, Unstorable, bytes_of, is_ours
from thunderlab.util.generated_code import GENERATED_CODE
from thunderlab.util.locks import reentrant_lock

_NODE_IDS = "node ids"
_IMMUTABLE = (int, float, str, bytes, tuple, frozenset, type(None))
_LRU_CACHE = type(functools.cache(len))
_CONTEXT_MANAGER = type(contextlib.contextmanager(lambda: iter(()))())
# Pickle knows these, and they mean the same in another process.
_AS_USUAL = (
    type,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodType,
    functools.partial,
    operator.itemgetter,
    operator.attrgetter,
    slice,
    range,
    complex,
    type(...),
    torch.Size,
    torch.device,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


def _global_names() -> dict[int, int | str]:
    """By address, where thunderlab's operators, functions, tables and so on are found."""
    names: dict[int, int | str] = {}
    for name, module in list(sys.modules.items()):
        if is_ours(name):
            for attribute, item in list(vars(module).items()):
                if id(item) not in names and not issubclass(type(item), _IMMUTABLE):
                    names[id(item)] = f"{name}:{attribute}"
    return names


def _node(ids: Mapping[int, int], id: int, unpacks: bool, origins: Any, *call: Any) -> Node:
    return Node(*call, unpacks=unpacks, origins=origins, id=ids[id])


def _check(ids: Mapping[int, int], id: int, given: Node, tensor: Value, origins: Any) -> Node:
    return _node(ids, id, False, origins, given.op, (tensor, *given.args[1:]), {}, ())


def _origin(ids: Mapping[int, int], place: Origin, forward: int | None, *rest: Any) -> Origin:
    return Origin(place.stack, place.modules, None if forward is None else ids[forward], *rest)


def _sum(terms: Terms) -> SymExpr:
    """Quotients may have been made in another order here."""
    by_order = operator.attrgetter("order")
    return SymExpr({tuple(sorted(atoms, key=by_order)): n for atoms, n in terms.items()})


def _symbol(env: ShapeEnv, name: str, hint: int, unbacked: bool, *ends: float) -> Symbol:
    (symbol,) = env.symbol(name, hint, unbacked=unbacked).symbols
    symbol.low, symbol.high = ends
    return symbol


def _tensor(form: TensorType, content: bytes) -> torch.Tensor:
    tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
    flat = torch.frombuffer(bytearray(content), dtype=form.dtype)
    return tensor.copy_(flat.view(form.shape))


def _function(code: types.CodeType, scope: Any, *rest: Any) -> Any:
    """`scope` is a module's name, or the globals of generated code."""
    defaults, keyword_defaults, cells = rest
    if type(scope) is str:
        scope = vars(importlib.import_module(scope))
    else:
        scope["__builtins__"] = builtins
    function = types.FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def _cell() -> types.CellType:
    return types.CellType()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _context_manager(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return contextlib.contextmanager(function)(*args, **kwargs)


def _c_function(library: ctypes.CDLL, name: str, argtypes: Any, restype: Any) -> Any:
    function = library[name]
    function.restype = restype
    if argtypes is not None:
        function.argtypes = argtypes
    return function


def _overload(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, given: Fingerprint) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.node_ids: set[int] = set()
        self._given, self._ids = given, object()  # That stands for the loader's table of ids.
        self._references = _global_names() | given.positions | {id(self._ids): _NODE_IDS}

    def persistent_id(self, item: Any) -> int | str | None:
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if (reducer := _REDUCERS.get(kind)) is not None:
            return reducer(self, item)
        if is_ours(kind.__module__) or isinstance(item, _AS_USUAL):
            return NotImplemented
        if isinstance(item, _torch.OpOverload):
            return _overload, (str(item),)
        if (library := native.library_of(item)) is not None:
            return _c_function, (library, item.__name__, item.argtypes, item.restype)
        raise pickle.PicklingError(f"a {kind.__module__}.{kind.__qualname__} cannot be stored")

    def value(self, value: Value) -> Any:
        """Without its name, which is the user's, or its producer, which a stored node sets."""
        state = (None, {"is_parameter": True}) if value.is_parameter else None
        return Value, (value.type,), state

    def node(self, node: Node) -> Any:
        self.node_ids.add(node.id)
        if node.op is not CHECK_VALUE:
            call = node.op, node.args, node.kwargs, node.outputs
            return _node, (self._ids, node.id, node.unpacks, node.origins, *call)
        if node.id not in self._checks:
            raise Unstorable("a check holds the contents of a tensor")
        return _check, (self._ids, node.id, self._checks[node.id], node.args[0], node.origins)

    @functools.cached_property
    def _checks(self) -> dict[int, Node]:
        nodes = (part for part in self._given.parts if type(part) is Node)
        return {node.id: node for node in nodes if node.op is CHECK_VALUE}

    def origin(self, origin: Origin) -> Any:
        """A kernel that an earlier compilation built holds that one's origins, and loses them."""
        stack, modules, forward, *rest = origin
        if (place := self._given.places.get((stack, modules))) is None:
            return Origin, ()
        if forward is not None:
            self.node_ids.add(forward)
        return _origin, (self._ids, place, forward, *rest)

    def line(self, line: SourceLine) -> Any:
        places = (each for each in self._given.places.values() if each.line == line)
        return getattr, (next(places, Origin()), "line")

    def tensor(self, tensor: torch.Tensor) -> Any:
        if self._given.has_data:
            raise Unstorable("a constant may have been computed from the user's data")
        return _tensor, (TensorType.of(tensor), bytes_of(tensor))

    def function(self, function: types.FunctionType) -> Any:
        scope: Any = function.__globals__.get("__name__")
        if function.__code__.co_filename.startswith(GENERATED_CODE):
            scope = {k: v for k, v in function.__globals__.items() if k != "__builtins__"}
        elif not (is_ours(scope) or scope == "contextlib"):
            if f"{scope}.".startswith(("torch.", "copyreg.")):
                return NotImplemented
            raise Unstorable(f"code from {scope}")
        defaults = function.__defaults__, function.__kwdefaults__
        arguments = function.__code__, scope, *defaults, function.__closure__
        return _function, arguments, vars(function) or None

    def cell(self, cell: types.CellType) -> Any:
        try:
            return _cell, (), (None, {"cell_contents": cell.cell_contents})
        except ValueError:  # The variable is unbound.
            return _cell, ()

    def operator(self, op: Defined) -> Any:
        raise pickle.PicklingError(f"the operator {op.name} is no global of a module")


_REDUCERS: dict[type, Callable[[_Pickler, Any], Any]] = {
    Value: _Pickler.value,
    Node: _Pickler.node,
    Origin: _Pickler.origin,
    SourceLine: _Pickler.line,
    Defined: _Pickler.operator,
    Trace: lambda _, t: (Trace, (t.name, t.inputs, t.nodes, t.outputs, t.stage)),
    SymExpr: lambda _, size: (_sum, (size.terms,)),
    Quotient: lambda _, q: (ShapeEnv.quotient, (q.owner, q.top, q.bottom)),
    # These two are an earlier compilation's too. A kernel finds their values by name.
    Symbol: lambda _, s: (_symbol, (s.owner, s.name, s.hint, s.unbacked, s.low, s.high)),
    ShapeEnv: lambda _, env: (ShapeEnv, ()),
    torch.Tensor: _Pickler.tensor,
    types.FunctionType: _Pickler.function,
    types.CellType: _Pickler.cell,
    types.CodeType: lambda _, code: (marshal.loads, (marshal.dumps(code),)),
    _LRU_CACHE: lambda _, cache: (_cached, (cache.__wrapped__, cache.cache_parameters())),
    _CONTEXT_MANAGER: lambda _, each: (_context_manager, (each.func, each.args, each.kwds)),
    type(threading.RLock()): lambda _, lock: (reentrant_lock, ()),
    weakref.WeakKeyDictionary: lambda _, cache: (weakref.WeakKeyDictionary, ()),
    struct.Struct: lambda _, layout: (struct.Struct, (layout.format,)),
    ctypes.CDLL: lambda _, library: (native.load_again, native.record_of(library)),
}


def dumps(result: Any, given: Fingerprint) -> bytes:
    """Raises `Unstorable` for what must not be stored, and another error for a fault of ours."""
    pickler = _Pickler(file := io.BytesIO(), given)
    pickler.dump(result)
    new_ids = sorted(pickler.node_ids - given.node_ids.keys())
    return marshal.dumps((list(given.node_ids), new_ids, file.getvalue()))


class _References(dict[int | str, Any]):
    def __missing__(self, name: str) -> Any:
        module, _, attribute = name.partition(":")
        found = self[name] = getattr(importlib.import_module(module), attribute)
        return found


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, references: _References) -> None:
        self.persistent_load = references.__getitem__  # type: ignore[method-assign, assignment]
        super().__init__(io.BytesIO(content))


def loads(content: bytes, given: Fingerprint) -> Any:
    """`given` has the digest of the one that `dumps` had. This runs whatever `content` names."""
    given_ids, new_ids, pickled = marshal.loads(content)
    references = _References(enumerate(given.parts))
    references[_NODE_IDS] = ids = dict(zip(given_ids, given.node_ids, strict=True))
    ids.update((each, new_node_id()) for each in new_ids)
    return _Unpickler(pickled, references).load()
