"""What Python's built-in functions do."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import sys
import types
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import native, program_error
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.tracing.numbers import VARYING, VaryingInt
from thunderlab.capture.tracing.ranges import varying_range
from thunderlab.capture.vm import attributes, protocols
from thunderlab.capture.vm.atoms import ATOMS, MISSING, TENSORS, is_constant
from thunderlab.capture.vm.rule_tables import calls_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def _c_functions_in(*modules: Any) -> list[Any]:
    members = (member for module in modules for member in vars(module).values())
    return [member for member in members if type(member) is types.BuiltinFunctionType]


def interpreted(capture: Capture, function: Any) -> Any:
    """A callable to hand to C code, whose Python is still interpreted."""
    if function is None:
        return None
    return lambda *args, **kwargs: capture.call(function, args, kwargs)


def as_number(capture: Capture, value: Any) -> Any:
    """Run the Python method, if any, by which C code would turn this object into a number."""
    if type(value) not in ATOMS and type(value) not in TENSORS:
        for name in ("__index__", "__float__"):
            if type(capture.sources.lookup(type(value), name)) is types.FunctionType:
                return capture.call(attributes.special_method(capture, value, name), ())
    return value


@calls_of(
    *_c_functions_in(math, cmath), bin, hex, oct, chr, ord, bytes, sys.intern,
    str.maketrans, int.from_bytes, float.fromhex,
)  # fmt: skip
def pure(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result depends on the arguments alone, which must be plain data."""
    args = tuple(as_number(capture, each) for each in args)
    kinds = set(map(type, args))
    if not kwargs and kinds & VARYING and kinds <= {int, float, *VARYING}:
        return capture.numbers.apply(function, *args)
    guard_deeply(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


@calls_of(range)
def make_range(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    varying = None if kwargs else varying_range(capture, *args)
    return pure(capture, function, *args, **kwargs) if varying is None else varying


@calls_of(math.prod, math.fsum)
def pure_over_items(capture: Capture, function: Any, items: Any, **kwargs: Any) -> Any:
    items = protocols.collect(capture, items)
    if function is math.prod and not kwargs and set(map(type, items)) - {int} == {VaryingInt}:
        return functools.reduce(functools.partial(protocols.binary, capture, "*"), items)
    return pure(capture, function, items, **kwargs)


@calls_of(
    slice, callable, types.MethodType, types.MappingProxyType, types.CellType,
    operator.attrgetter, operator.itemgetter, operator.methodcaller, types.GenericAlias,
)  # fmt: skip
def structural(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It holds on to its arguments, and does not look inside them."""
    return native(function, *args, **kwargs)


_CONVERSIONS = {
    int: "__int__", float: "__float__", complex: "__complex__", abs: "__abs__",
    round: "__round__", divmod: "__divmod__", operator.index: "__index__", operator.abs: "__abs__",
    math.floor: "__floor__", math.ceil: "__ceil__", math.trunc: "__trunc__",
}  # fmt: skip


@calls_of(*_CONVERSIONS)
def convert(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(args[0]) if args else int
    if len(args) == 1 and function is operator.index and kind is VaryingInt:
        return args[0]
    if len(args) == 1 and function in (int, float):
        if kind in TENSORS and args[0].is_floating_point() == (function is float):
            number = capture.numbers.from_tensor(args[0])
            return number if type(number) in VARYING else native(function, args[0])
        if kind in VARYING and issubclass(kind, function):
            return args[0]
    if type(capture.sources.lookup(kind, _CONVERSIONS[function])) is types.FunctionType:
        method = attributes.special_method(capture, args[0], _CONVERSIONS[function])
        return capture.call(method, args[1:], kwargs)
    return pure(capture, function, *args, **kwargs)


@calls_of(pow)
def power(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs:
        return protocols.binary(capture, "**", *args)
    return pure(capture, function, *args, **kwargs)


@calls_of(bool, operator.truth, operator.not_)
def truth(capture: Capture, function: Any, value: Any = False) -> bool:
    return protocols.truth(capture, value) != (function is operator.not_)


@calls_of(str, repr, ascii, format)
def text(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or type(args[0]) in ATOMS or (function is str and (args[1:] or kwargs)):
        return pure(capture, function, *args, **kwargs)
    value = capture.numbers.specialize(args[0], as_text=True)
    name = {str: "__str__", format: "__format__"}.get(function, "__repr__")
    arguments = (*args[1:], "")[:1] if function is format else ()
    result = capture.call(attributes.special_method(capture, value, name), arguments)
    if not isinstance(result, str):
        raise program_error(TypeError(f"{name} returned non-string"))
    return result.encode("ascii", "backslashreplace").decode() if function is ascii else result


@calls_of(len)
def length(capture: Capture, function: Any, value: Any) -> Any:
    method = attributes.special_method(capture, value, "__len__")
    return native(len, value) if method is MISSING else capture.call(method, ())


@calls_of(hash)
def hash_of(capture: Capture, function: Any, value: Any) -> Any:
    if type(capture.sources.lookup(type(value), "__hash__")) is types.FunctionType:
        value = capture.call(attributes.special_method(capture, value, "__hash__"), ())
    guard_deeply(capture, value, "compared")
    return as_address(capture, native(hash, value), value)


@calls_of(id)
def address(capture: Capture, function: Any, value: Any) -> int:
    capture.sources.identity.note_identity_matters(value)
    return as_address(capture, id(value), value)


def as_address(capture: Capture, number: int, owner: Any) -> int:
    if number == id(owner) or not is_constant(owner):
        capture.sources.identity.addresses[number] = owner
    return number


@calls_of(isinstance, issubclass)
def is_a(capture: Capture, function: Any, value: Any, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(is_a(capture, function, value, kind) for kind in kinds)
    hook = "__instancecheck__" if function is isinstance else "__subclasscheck__"
    if (
        type(value) is not kinds
        and type(capture.sources.lookup(type(kinds), hook)) is types.FunctionType
    ):
        method = attributes.special_method(capture, kinds, hook)
        return protocols.truth(capture, capture.call(method, (value,)))
    if function is isinstance:
        attributes.claimed_class(capture, value)
    return native(function, value, kinds)  # type: ignore[no-any-return]


@calls_of(getattr, hasattr, setattr, delattr)
def attribute(capture: Capture, function: Any, owner: Any, name: Any, value: Any = MISSING) -> Any:
    if not isinstance(name, str):
        raise program_error(
            TypeError(f"attribute name must be string, not '{type(name).__name__}'")
        )
    if function in (setattr, delattr):
        return attributes.assign(capture, owner, name, value)
    if function is getattr and value is MISSING:
        return attributes.get(capture, owner, name)
    found = attributes.optional(capture, owner, name)
    if function is hasattr:
        return found is not MISSING
    return value if found is MISSING else found


@calls_of(vars, locals, globals)
def namespace(capture: Capture, function: Any, *args: Any) -> Any:
    frame: Any = capture.stack.frames[-1]
    if args:
        names = attributes.optional(capture, args[0], "__dict__")
        return native(vars, *args) if names is MISSING else names
    if function is globals:
        return frame.globals
    cells = (*frame.code.co_cellvars, *frame.code.co_freevars)
    values = {
        name: capture.sources.cell_contents(value) if name in cells else value
        for name, value in zip(
            frame.slot_names, map(frame.local, range(len(frame.slots))), strict=True
        )
        if value is not MISSING
    }
    return frame.namespace or {
        name: value for name, value in values.items() if value is not MISSING
    }


@calls_of(sys.exc_info, sys.exception)
def current_exception(capture: Capture, function: Any) -> Any:
    error = capture.stack.handled_exception()
    if function is sys.exception:
        return error
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)
