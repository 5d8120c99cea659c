"""What Python's built-in functions and the methods of its plain types do."""

from __future__ import annotations

import cmath
import functools
import itertools
import math
import operator
import re
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy

from thunderlab.capture import attributes, calls, protocols
from thunderlab.capture.atoms import ATOMS, MISSING, TENSORS, is_constant
from thunderlab.capture.containers import mapping_items, ordering_options
from thunderlab.capture.ending import CaptureEnded, native, program_error
from thunderlab.capture.numbers import VARYING
from thunderlab.capture.settling import settle
from thunderlab.capture.tables import calls_of, methods_of

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture


def _c_functions_in(*modules: Any) -> list[Any]:
    members = (member for module in modules for member in vars(module).values())
    return [member for member in members if type(member) is types.BuiltinFunctionType]


def interpreted(capture: Capture, function: Any) -> Any:
    """A callable to hand to C code, whose Python is still interpreted."""
    if function is None:
        return None
    return lambda *args, **kwargs: capture.call(function, args, kwargs)


def _as_number(capture: Capture, value: Any) -> Any:
    """Run the Python method, if any, by which C code would turn this object into a number."""
    if type(value) not in ATOMS and type(value) not in TENSORS:
        for name in ("__index__", "__float__"):
            if type(capture.outside.lookup(type(value), name)) is types.FunctionType:
                return capture.call(attributes.special_method(capture, value, name), ())
    return value


@calls_of(
    *_c_functions_in(math, cmath), range, bin, hex, oct, chr, ord, bytes, sys.intern,
    str.maketrans, int.from_bytes, float.fromhex, sys.getrecursionlimit,
)  # fmt: skip
def pure(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result depends on the arguments alone, which must be plain data."""
    args = tuple(_as_number(capture, each) for each in args)
    settle(capture, (args, kwargs), "data")
    return native(function, *args, **kwargs)


@calls_of(math.prod, math.fsum)
def pure_over_items(capture: Capture, function: Any, items: Any, **kwargs: Any) -> Any:
    return pure(capture, function, protocols.collect(capture, items), **kwargs)


@calls_of(
    slice, callable, types.MethodType, types.MappingProxyType, types.CellType, functools.partial,
    operator.attrgetter, operator.itemgetter, operator.methodcaller, types.GenericAlias,
)  # fmt: skip
def structural(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It holds on to its arguments, and does not look inside them."""
    if function is functools.partial and args and type(args[0]) is functools.partial:
        _partial_parts(capture, args[0])
    return native(function, *args, **kwargs)


_CONVERSIONS = {
    int: "__int__", float: "__float__", complex: "__complex__", abs: "__abs__",
    round: "__round__", divmod: "__divmod__", operator.index: "__index__", operator.abs: "__abs__",
    math.floor: "__floor__", math.ceil: "__ceil__", math.trunc: "__trunc__",
}  # fmt: skip


@calls_of(*_CONVERSIONS)
def convert(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(args[0]) if args else int
    if len(args) == 1 and function in (int, float):
        if kind in TENSORS and args[0].is_floating_point() == (function is float):
            number = capture.numbers.from_tensor(args[0])
            return number if type(number) in VARYING else native(function, args[0])
        if kind in VARYING and issubclass(kind, function):
            return args[0]
    if type(capture.outside.lookup(kind, _CONVERSIONS[function])) is types.FunctionType:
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
    value = capture.numbers.pin(args[0])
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
    if type(capture.outside.lookup(type(value), "__hash__")) is types.FunctionType:
        value = capture.call(attributes.special_method(capture, value, "__hash__"), ())
    settle(capture, value, "compared")
    return _as_address(capture, native(hash, value), value)


@calls_of(id)
def address(capture: Capture, function: Any, value: Any) -> int:
    capture.outside.note_identity_matters(value)
    return _as_address(capture, id(value), value)


def _as_address(capture: Capture, number: int, owner: Any) -> int:
    if number == id(owner) or not is_constant(owner):
        capture.outside.addresses[number] = owner
    return number


@calls_of(isinstance, issubclass)
def is_a(capture: Capture, function: Any, value: Any, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(is_a(capture, function, value, kind) for kind in kinds)
    hook = "__instancecheck__" if function is isinstance else "__subclasscheck__"
    if (
        type(value) is not kinds
        and type(capture.outside.lookup(type(kinds), hook)) is types.FunctionType
    ):
        method = attributes.special_method(capture, kinds, hook)
        return protocols.truth(capture, capture.call(method, (value,)))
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
    frame = capture.frames[-1]
    if args:
        names = attributes.optional(capture, args[0], "__dict__")
        return native(vars, *args) if names is MISSING else names
    if function is globals:
        return frame.globals
    cells = (*frame.code.co_cellvars, *frame.code.co_freevars)
    values = {
        name: capture.outside.cell_contents(value) if name in cells else value
        for name, value in zip(frame.slot_names, frame.slots, strict=True)
        if value is not MISSING
    }
    return frame.namespace or {
        name: value for name, value in values.items() if value is not MISSING
    }


@calls_of(sys.exc_info, sys.exception)
def current_exception(capture: Capture, function: Any) -> Any:
    error = capture.handled_exception()
    if function is sys.exception:
        return error
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


# Iteration


@calls_of(iter)
def iterator(capture: Capture, function: Any, source: Any, *sentinel: Any) -> Any:
    if not sentinel:
        return protocols.iterator(capture, source)
    settle(capture, sentinel, "compared")
    return native(iter, interpreted(capture, source), *sentinel)


@calls_of(next)
def advance(capture: Capture, function: Any, source: Any, default: Any = MISSING) -> Any:
    try:
        return protocols.advance(capture, source)
    except StopIteration:
        if default is MISSING:
            raise
        return default


@calls_of(reversed)
def backwards(capture: Capture, function: Any, sequence: Any) -> Any:
    method = attributes.special_method(capture, sequence, "__reversed__")
    if method is not MISSING:
        return capture.call(method, ())
    if capture.outside.lookup(type(sequence), "__getitem__") is MISSING:
        return native(reversed, sequence)
    positions = reversed(range(capture.call(len, (sequence,))))
    return (protocols.get_item(capture, sequence, position) for position in positions)


# The role of each argument: Iterable, Function, Predicate, Object or Number. The last repeats.
_ITERATOR_TOOLS = {
    zip: "I", enumerate: "IN", map: "FI", filter: "PI", functools.reduce: "FIO",
    itertools.chain: "I", itertools.compress: "I", itertools.count: "N", itertools.cycle: "I",
    itertools.combinations: "IN", itertools.combinations_with_replacement: "IN",
    itertools.dropwhile: "PI", itertools.filterfalse: "PI", itertools.islice: "IN",
    itertools.pairwise: "I", itertools.permutations: "IN", itertools.product: "I",
    itertools.repeat: "ON", itertools.takewhile: "PI", itertools.tee: "IN",
    itertools.zip_longest: "I", 
}  # fmt: skip
if sys.version_info >= (3, 12):
    _ITERATOR_TOOLS[itertools.batched] = "IN"


@calls_of(*_ITERATOR_TOOLS)
def iterator_tool(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def prepare(role: str, value: Any) -> Any:
        if role == "N":
            settle(capture, value := _as_number(capture, value), "data")
        elif role == "P":
            test = interpreted(capture, value) or (lambda item: item)
            return lambda item: protocols.truth(capture, test(item))
        elif role != "O":
            return (protocols.iterate if role == "I" else interpreted)(capture, value)
        return value

    roles = _ITERATOR_TOOLS[function]
    args = tuple(prepare(roles[min(at, len(roles) - 1)], each) for at, each in enumerate(args))
    keyword_roles = {"iterable": "I", "fillvalue": "O", "initial": "O", "object": "O"}
    kwargs = {key: prepare(keyword_roles.get(key, "N"), each) for key, each in kwargs.items()}
    return native(function, *args, **kwargs)


@calls_of(itertools.chain.from_iterable)
def flatten(capture: Capture, function: Any, groups: Any) -> Any:
    return function(protocols.iterate(capture, each) for each in protocols.iterate(capture, groups))


@calls_of(itertools.starmap)
def star_map(capture: Capture, _: Any, function: Any, rows: Any) -> Any:
    items = (protocols.collect(capture, row) for row in protocols.iterate(capture, rows))
    return itertools.starmap(interpreted(capture, function), items)


@calls_of(itertools.accumulate)
def accumulate(capture: Capture, _: Any, items: Any, func: Any = None, initial: Any = None) -> Any:
    combine = interpreted(capture, func or operator.add)
    return itertools.accumulate(protocols.iterate(capture, items), combine, initial=initial)


@calls_of(itertools.groupby)
def group(capture: Capture, _: Any, items: Any, key: Any = None) -> Any:
    def settled_key(item: Any) -> Any:
        settle(capture, value := item if key is None else capture.call(key, (item,)), "compared")
        return value

    return itertools.groupby(protocols.iterate(capture, items), settled_key)


@calls_of(any, all)
def quantify(capture: Capture, function: Any, items: Any) -> Any:
    outcomes = map(functools.partial(protocols.truth, capture), protocols.iterate(capture, items))
    return native(function, outcomes)


@calls_of(sum)
def total(capture: Capture, function: Any, items: Any, start: Any = 0) -> Any:
    items = protocols.collect(capture, items)
    if isinstance(start, str) or all(type(item) in ATOMS for item in (start, *items)):
        return native(sum, items, start)  # CPython sums floats with compensation.
    return functools.reduce(functools.partial(protocols.binary, capture, "+"), items, start)


@calls_of(sorted, min, max)
def order(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        args = (protocols.collect(capture, args[0]),)
    return native(function, *args, **ordering_options(capture, kwargs))


# The operator module


def _register_operators() -> None:
    def rule(verb: Any, *leading: str) -> Any:
        return lambda capture, _, *operands: verb(capture, *leading, *operands)

    for symbol, name in protocols.BINARY.items():
        calls_of(getattr(operator, f"__{name}__"))(rule(protocols.binary, symbol))
        calls_of(getattr(operator, f"__i{name}__"))(rule(protocols.binary, f"{symbol}="))
    for symbol, name in protocols.COMPARISONS.items():
        calls_of(getattr(operator, name))(rule(protocols.compare, symbol))
    for name in ("neg", "pos", "invert"):
        calls_of(getattr(operator, name))(rule(protocols.unary, name))
    calls_of(operator.concat)(rule(protocols.binary, "+"))
    calls_of(operator.getitem)(rule(protocols.get_item))
    calls_of(operator.contains)(rule(protocols.contains))


_register_operators()


@calls_of(operator.setitem, operator.delitem)
def change_item(capture: Capture, function: Any, container: Any, *args: Any) -> None:
    protocols.special(capture, container, f"__{function.__name__}__", *args)


@calls_of(operator.is_, operator.is_not)
def is_same(capture: Capture, function: Any, left: Any, right: Any) -> bool:
    return capture.outside.identical(left, right) == (function is operator.is_)


def _reduced(getter: Any) -> tuple[Any, ...]:
    make, arguments = getter.__reduce__()
    if isinstance(make, functools.partial):
        return (*make.args, *arguments), make.keywords
    return arguments, {}


@methods_of(operator.attrgetter, operator.itemgetter, operator.methodcaller)
def apply_getter(capture: Capture, method: Any, getter: Any, *args: Any) -> Any:
    if method.__name__ != "__call__":
        raise calls.unknown_c_code(method)
    (owner,), parts = args, _reduced(getter)
    if source := capture.outside.source(getter):
        expression = f"{capture.outside.constant(_reduced)}({source.name})"
        capture.outside.read(parts, expression, source.label)
    keys, get = parts[0], functools.partial(attributes.get, capture)
    if isinstance(getter, operator.methodcaller):
        return capture.call(get(owner, keys[0]), keys[1:], dict(mapping_items(capture, parts[1])))
    if isinstance(getter, operator.itemgetter):
        values = [protocols.get_item(capture, owner, key) for key in keys]
    else:
        values = [functools.reduce(get, path.split("."), owner) for path in keys]
    return values[0] if len(values) == 1 else tuple(values)


def _partial_parts(capture: Capture, partial: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    parts = (capture.outside.c_attribute(partial, name) for name in ("func", "args", "keywords"))
    function, args, keywords = parts
    return function, args, dict(mapping_items(capture, keywords))


@methods_of(functools.partial)
def call_partial(capture: Capture, method: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ != "__call__":
        return object_method(capture, method, partial, *args, **kwargs)
    function, leading, keywords = _partial_parts(capture, partial)
    return calls.begin(capture, function, (*leading, *args), keywords | kwargs)


# Methods of plain types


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
    if type(value) is re.Match and capture.outside.knows(value):
        raise calls.unknown_c_code(method)
    if name == "join":
        args = tuple(protocols.collect(capture, each) for each in args)
    elif name in ("sub", "subn") and args and callable(args[0]):
        settle(capture, (args[1:], kwargs), "data")
        return native(method, value, interpreted(capture, args[0]), *args[1:], **kwargs)
    is_text = name in ("format", "format_map", "__mod__") and isinstance(value, str)
    # An operator method only looks at the type of an operand that it does not know.
    foreign = name.startswith("__") and not isinstance(args[0] if args else None, tuple | slice)
    if is_text or not foreign or (args and isinstance(args[0], int | float)):
        settle(capture, (args, kwargs), "text" if is_text else "data")
    elif name in ("__getitem__", "__mul__", "__rmul__"):
        args = (_as_number(capture, args[0]),)
    settle(capture, value, "data" if type(value) is not re.Match else "compared")
    return native(method, value, *args, **kwargs)


@methods_of(
    object, BaseException, types.SimpleNamespace, types.FunctionType, types.MethodType,
    types.BuiltinFunctionType, types.ModuleType, property, staticmethod, classmethod,
)  # fmt: skip
def object_method(capture: Capture, method: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, outside = method.__name__, capture.outside
    if method.__objclass__ is object:
        match name:
            case "__eq__":
                return outside.identical(value, args[0]) or NotImplemented
            case "__ne__":
                equal = capture.call(attributes.special_method(capture, value, "__eq__"), args)
                return equal if equal is NotImplemented else not protocols.truth(capture, equal)
            case "__str__":
                return capture.call(repr, (value,))
            case "__format__" if not args[0]:
                return capture.call(str, (value,))
            case "__hash__":
                outside.note_identity_matters(value)
                return _as_address(capture, method(value), value)
    if name == "__call__" and isinstance(value, staticmethod):
        return calls.begin(capture, outside.c_attribute(value, "__func__"), args, kwargs)
    if name in ("__repr__", "__str__"):
        settle(capture, value, "text")
    elif name in ("__eq__", "__ne__", "__hash__"):
        settle(capture, (value, args), "compared")
    elif name in ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__"):
        return _describe_object(capture, method, value, *args)
    elif outside.knows(value) and method.__objclass__ is not object:
        raise calls.unknown_c_code(method)
    return native(method, value, *args, **kwargs)


def _describe_object(capture: Capture, method: Any, value: Any, *args: Any) -> Any:
    outside, kind = capture.outside, type(value)
    if method.__name__ == "__reduce_ex__":
        if type(outside.lookup(kind, "__reduce__")) is types.FunctionType:
            return capture.call(attributes.get(capture, value, "__reduce__"), ())
    if hasattr(kind, "__slots__") and kind.__slots__ and outside.knows(value):
        raise CaptureEnded(f"the program copies a `{kind.__name__}`, which has slots")
    if kind.__dictoffset__:
        outside.touch(outside.namespace(value))
    if isinstance(value, dict | list | set):
        outside.touch(value)
    return native(method, value, *args)


@methods_of(numpy.ufunc, type(numpy.prod))
def numpy_on_numbers(
    capture: Capture, method: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """NumPy as a calculator, as in `np.sqrt(2)` and `np.prod(shape)`."""
    allowed = isinstance(function, numpy.ufunc) or function.__name__ in _NUMPY_REDUCTIONS
    flat = [item for each in args for item in (each if isinstance(each, list | tuple) else [each])]
    if allowed and not kwargs and all(type(item) in ATOMS | VARYING for item in flat):
        settle(capture, args, "data")
        result = native(method, function, *args)
        if is_constant(result):
            return result
    raise CaptureEnded(f"the program calls `numpy.{function.__name__}` on or for an array")


_NUMPY_REDUCTIONS = {"prod", "sum", "mean", "max", "min", "round", "clip", "all", "any"}
calls_of(*(kind for kind in ATOMS if kind.__module__ in ("numpy", "torch")))(pure)
