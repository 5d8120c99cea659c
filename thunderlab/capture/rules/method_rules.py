"""The C methods of `object`, numbers, strings, exceptions and callables."""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import functools
import re
import string
import types
from typing import TYPE_CHECKING, Any

import numpy
import torch

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import formats_only_numbers, guard_deeply
from thunderlab.capture.rules.builtin_rules import as_address, as_number, interpreted, pure
from thunderlab.capture.rules.containers import holds_varying, mapping_items
from thunderlab.capture.tracing.numbers import VARYING, VaryingInt
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm import attributes, calls, protocols
from thunderlab.capture.vm.atoms import ATOMS, MISSING, is_constant, is_immutable_class
from thunderlab.capture.vm.rule_tables import calls_of, methods_of
from thunderlab.util.trees import leaves

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def _partial_parts(capture: Capture, partial: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    parts = (capture.sources.c_attribute(partial, name) for name in ("func", "args", "keywords"))
    function, args, keywords = parts
    return function, args, dict(mapping_items(capture, keywords))


@methods_of(functools.partial)
def call_partial(capture: Capture, method: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        return object_method(capture, method, partial, *args, **kwargs)
    function, leading, keywords = _partial_parts(capture, partial)
    return calls.begin(capture, function, (*leading, *args), keywords | kwargs)


@calls_of(functools.partial)
def make_partial(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is functools.partial:  # The two are merged into one.
        _partial_parts(capture, args[0])
    return native(function, *args, **kwargs)


@methods_of(
    *ATOMS - {type(MISSING)},
    numpy.generic,
    slice,
    re.Pattern,
    re.Match,
    types.UnionType,
    types.GenericAlias,
)
def plain_method(capture: Capture, method: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    if type(value) is re.Match and capture.sources.knows(value):
        raise calls.unknown_c_code(method)
    if type(value) is torch.Size and name in ("__add__", "__radd__") and holds_varying(*args):
        return capture.call(getattr(VaryingShape, name), (value, *args))
    if name == "join":
        args = tuple(protocols.collect(capture, each) for each in args)
    elif name in ("sub", "subn") and args and callable(args[0]):
        guard_deeply(capture, (args[1:], kwargs), "data")
        return native(method, value, interpreted(capture, args[0]), *args[1:], **kwargs)
    elif name in ("format", "format_map") and not is_constant((*args, *kwargs.values())):
        # A field may read attributes and items, so the same steps are interpreted.
        if re.search(r"\{[.\[]", value):  # `Formatter` cannot number such a field.
            raise calls.unknown_c_code(method)
        fields = (args, kwargs) if name == "format" else (None, *args)
        return capture.call(string.Formatter.vformat, (string.Formatter(), value, *fields))
    is_text = name in ("format", "format_map", "__mod__") and isinstance(value, str)
    # An operator method only looks at the type of an operand that it does not know.
    foreign = name.startswith("__") and not isinstance(args[0] if args else None, tuple | slice)
    if is_text or not foreign or (args and isinstance(args[0], int | float)):
        for number in leaves(args) if is_text else ():
            capture.numbers.specialize(number, as_text=True)
        is_text = is_text and not (name == "__mod__" and formats_only_numbers(value))
        guard_deeply(capture, (args, kwargs), "text" if is_text else "data")
    elif name in ("__getitem__", "__mul__", "__rmul__"):
        args = (as_number(capture, args[0]),)
    guard_deeply(capture, value, "data" if type(value) is not re.Match else "compared")
    return native(method, value, *args, **kwargs)


@methods_of(
    object, BaseException, types.SimpleNamespace, types.FunctionType, types.MethodType,
    types.BuiltinFunctionType, types.ModuleType, property, staticmethod, classmethod,
)  # fmt: skip
def object_method(capture: Capture, method: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, sources = method.__name__, capture.sources
    if method.__objclass__ is object:
        match name:
            case "__eq__":
                return sources.identity.identical(value, args[0]) or NotImplemented
            case "__ne__":
                equal = capture.call(attributes.special_method(capture, value, "__eq__"), args)
                return equal if equal is NotImplemented else not protocols.truth(capture, equal)
            case "__str__":
                return capture.call(repr, (value,))
            case "__format__" if not args[0]:
                return capture.call(str, (value,))
            case "__hash__":
                sources.identity.note_identity_matters(value)
                return as_address(capture, method(value), value)
    if name == "__call__" and isinstance(value, staticmethod):
        return calls.begin(capture, sources.c_attribute(value, "__func__"), args, kwargs)
    if name in ("__repr__", "__str__"):
        guard_deeply(capture, value, "text")
    elif name in ("__eq__", "__ne__", "__hash__"):
        guard_deeply(capture, (value, args), "compared")
    elif name in ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__"):
        return _describe_object(capture, method, value, *args)
    elif sources.knows(value) and method.__objclass__ is not object:
        raise calls.unknown_c_code(method)
    return native(method, value, *args, **kwargs)


def _describe_object(capture: Capture, method: Any, value: Any, *args: Any) -> Any:
    sources, kind = capture.sources, type(value)
    reduces_itself = type(sources.lookup(kind, "__reduce__")) is types.FunctionType
    if method.__name__ == "__reduce_ex__" and reduces_itself:
        return capture.call(attributes.get(capture, value, "__reduce__"), ())
    if hasattr(kind, "__slots__") and kind.__slots__ and sources.knows(value):
        raise GraphBreak(f"the program copies a `{kind.__name__}`, which has slots")
    if method.__name__ == "__dir__":
        for base in kind.__mro__:
            if not is_immutable_class(base):
                sources.touch(sources.namespace(base), values=False)
    if kind.__dictoffset__:
        sources.touch(sources.namespace(value))
    if isinstance(value, dict | list | set):
        sources.touch(value)
    return native(method, value, *args)


@methods_of(numpy.ufunc, type(numpy.prod))
def numpy_on_numbers(
    capture: Capture, method: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """NumPy as a calculator, as in `np.sqrt(2)` and `np.prod(shape)`."""
    allowed = isinstance(function, numpy.ufunc) or function.__name__ in _NUMPY_REDUCTIONS
    flat = [item for each in args for item in (each if isinstance(each, list | tuple) else [each])]
    if allowed and not kwargs and all(type(item) in ATOMS | VARYING for item in flat):
        guard_deeply(capture, args, "data")
        result = native(method, function, *args)
        if is_constant(result):
            return result
    raise GraphBreak(f"the program calls `numpy.{function.__name__}` on or for an array")


calls_of(_string.formatter_parser, _string.formatter_field_name_split)(pure)
_NUMPY_REDUCTIONS = {"prod", "sum", "mean", "max", "min", "round", "clip", "all", "any"}
calls_of(*(kind for kind in ATOMS if kind.__module__ in ("numpy", "torch")))(pure)


@calls_of(torch.Size)
def make_shape(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(protocols.collect(capture, each) for each in args)
    kinds = {type(item) for each in args for item in each}
    if len(args) == 1 and not kwargs and VaryingInt in kinds and kinds <= {int, VaryingInt}:
        return VaryingShape(args[0])
    return pure(capture, function, *args, **kwargs)
