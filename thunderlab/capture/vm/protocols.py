"""Operators, truth, items and iteration: each finds the special method as CPython would."""

from __future__ import annotations

import itertools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.fallback import GraphBreak, is_program_error, native, program_error
from thunderlab.capture.guards.deep_guards import TENSOR_AS_TEXT, formats_only_numbers
from thunderlab.capture.rules import torch_calls
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.atoms import ATOMS, MISSING, TENSORS
from thunderlab.capture.vm.frames import TENSOR_FREE_BUDGET

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

BINARY = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_SEQUENCES = (list, tuple, str, bytes, deque)
# Every module call tests and reads several of these, so they skip the search for a method.
_PLAIN_DICTS = (dict, OrderedDict)
_OPERANDS = ATOMS | TENSORS | VARYING
_LOCAL_ITERATOR_MODULES = {"builtins", "itertools", "collections", "_collections"}


def special(capture: Capture, owner: Any, name: str, *args: Any) -> Any:
    method = attributes.special_method(capture, owner, name)
    if method is MISSING or method is None:
        raise program_error(TypeError(f"'{type(owner).__name__}' object {_LACKS[name]}"))
    return capture.call(method, args)


_LACKS = {
    "__getitem__": "is not subscriptable",
    "__setitem__": "does not support item assignment",
    "__delitem__": "doesn't support item deletion",
    "__next__": "is not an iterator",
    "__iter__": "is not iterable",
    "__index__": "cannot be interpreted as an integer",
}


def _attempt(capture: Capture, owner: Any, name: str, *args: Any) -> Any:
    method = attributes.special_method(capture, owner, name)
    return NotImplemented if method is MISSING else capture.call(method, args)


def _on_numbers_and_tensors(capture: Capture, name: str, left: Any, right: Any) -> Any:
    function = getattr(operator, f"__{name}__")
    if type(left) in TENSORS or type(right) in TENSORS:
        if type(left) is str and name.endswith("mod") and not formats_only_numbers(left):
            capture.breaks.at_return(TENSOR_AS_TEXT)
        if type(left) in VARYING and name.removeprefix("i") in ("mul", "truediv"):
            # As the tensor's reflected methods do. A factor on the left is rounded to a half dtype.
            if name.endswith("truediv"):
                right = torch_calls.call(capture, torch.reciprocal, (right,), {})
            return torch_calls.call(capture, operator.__mul__, (right, left), {})
        return torch_calls.call(capture, function, (left, right), {})
    if type(left) in VARYING or type(right) in VARYING:
        return capture.numbers.combine(function, left, right)
    return native(function, left, right)


def binary(capture: Capture, symbol: str, left: Any, right: Any) -> Any:
    in_place = symbol.endswith("=")
    name = BINARY[symbol.removesuffix("=")]
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return _on_numbers_and_tensors(capture, "i" * in_place + name, left, right)
    lookup = capture.sources.lookup
    steps = [(left, f"__{name}__", right)]
    if type(right) is not type(left):
        reflected = (right, f"__r{name}__", left)
        overrides = issubclass(type(right), type(left)) and lookup(
            type(right), reflected[1]
        ) is not lookup(type(left), reflected[1])
        # Concatenation and repetition come after the other operand's arithmetic.
        in_c = type(lookup(type(left), steps[0][1])) is types.WrapperDescriptorType
        goes_last = in_c and isinstance(left, _SEQUENCES) and name in ("add", "mul")
        steps.insert(0 if overrides or goes_last else 1, reflected)
    if in_place:
        steps.insert(0, (left, f"__i{name}__", right))
    for owner, method, other in steps:
        result = _attempt(capture, owner, method, other)
        if result is not NotImplemented:
            return result
    kinds = f"'{type(left).__name__}' and '{type(right).__name__}'"
    raise program_error(TypeError(f"unsupported operand type(s) for {symbol}: {kinds}"))


def compare(capture: Capture, symbol: str, left: Any, right: Any) -> Any:
    name = COMPARISONS[symbol]
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return _on_numbers_and_tensors(capture, name, left, right)
    steps = [(left, name, right), (right, _MIRRORED[name], left)]
    if type(right) is not type(left) and issubclass(type(right), type(left)):
        steps.reverse()
    for owner, method, other in steps:
        result = _attempt(capture, owner, f"__{method}__", other)
        if result is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return capture.sources.identity.identical(left, right) == (name == "eq")
    kinds = f"'{type(left).__name__}' and '{type(right).__name__}'"
    raise program_error(TypeError(f"'{symbol}' not supported between instances of {kinds}"))


def equal(capture: Capture, left: Any, right: Any) -> bool:
    """As containers compare their items."""
    are_ints = isinstance(left, int) and isinstance(right, int)
    if not are_ints and capture.sources.identity.identical(left, right):
        return True
    return truth(capture, compare(capture, "==", left, right))


def unary(capture: Capture, name: str, operand: Any) -> Any:
    if type(operand) in VARYING:
        return capture.numbers.combine(getattr(operator, name), operand)
    result = _attempt(capture, operand, f"__{name}__")
    return native(getattr(operator, name), operand) if result is NotImplemented else result


def truth(capture: Capture, value: Any) -> bool:
    kind = type(value)
    if not capture.is_live:
        return capture.call_natively(bool, (value,), {})  # type: ignore[no-any-return]
    if kind in ATOMS or kind is tuple:
        return bool(value)
    if kind in VARYING:
        return bool(capture.numbers.combine(operator.ne, value, 0))
    if kind in _PLAIN_DICTS:
        return capture.sources.length(value) > 0
    for name in ("__bool__", "__len__"):
        result = _attempt(capture, value, name)
        if result is not NotImplemented:
            if name == "__bool__" and type(result) is not bool:
                text = f"__bool__ should return bool, returned {type(result).__name__}"
                raise program_error(TypeError(text))
            return truth(capture, result)
    return True


def get_item(capture: Capture, container: Any, key: Any) -> Any:
    if not capture.is_live:  # An iterator over a sequence may outlive the capture.
        return capture.call_natively(operator.getitem, (container, key), {})
    kind = type(container)
    if type(key) is int and (kind is tuple or kind in ATOMS):
        return native(operator.getitem, container, key)
    if type(key) is int and kind is VaryingShape:
        return native(tuple.__getitem__, container, key)
    if kind in _PLAIN_DICTS and type(key) is str and key in container:
        return capture.sources.item(container, key)
    if issubclass(kind, type) and capture.sources.lookup(kind, "__getitem__") is MISSING:
        generic = attributes.optional(capture, container, "__class_getitem__")
        if generic is not MISSING or container is type:
            return native(operator.getitem, container, key)
    return special(capture, container, "__getitem__", key)


def contains(capture: Capture, container: Any, item: Any) -> bool:
    if type(container) in _PLAIN_DICTS and type(item) is str and capture.is_live:
        return capture.sources.contains(container, item)
    result = _attempt(capture, container, "__contains__", item)
    if result is not NotImplemented:
        return truth(capture, result)
    return any(equal(capture, each, item) for each in iterate(capture, container))


def _is_local_c_iterator(capture: Capture, value: Any) -> bool:
    kind = type(value)
    return (
        type(vars(kind).get("__next__")) is types.WrapperDescriptorType
        and kind.__module__ in _LOCAL_ITERATOR_MODULES
        and not capture.sources.knows(value)
    )


def iterator(capture: Capture, iterable: Any) -> Any:
    """What `iter` gives."""
    if type(iterable) is tuple or type(iterable) in ATOMS:
        return native(iter, iterable)
    lookup = capture.sources.lookup
    kind = type(iterable)
    if lookup(kind, "__iter__") is MISSING and lookup(kind, "__getitem__") is not MISSING:
        return _by_index(capture, iterable)
    return special(capture, iterable, "__iter__")


def _by_index(capture: Capture, sequence: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = get_item(capture, sequence, index)
        except (IndexError, StopIteration) as error:
            if is_program_error(error):
                return
            raise
        yield item


def advance(capture: Capture, source: Any) -> Any:
    """What `next` gives."""
    if not capture.is_live:
        return capture.call_natively(next, (source,), {})
    if _is_local_c_iterator(capture, source):
        capture.stack.progress += 1
        return native(next, source)
    return special(capture, source, "__next__")


def iterate(capture: Capture, iterable: Any) -> Iterator[Any]:
    """An iterator that C code may consume: any Python behind it is interpreted."""
    if not capture.is_live:
        return capture.call_natively(iter, (iterable,), {})  # type: ignore[no-any-return]
    source = iterator(capture, iterable)
    if _is_local_c_iterator(capture, source):
        capture.stack.progress += source is iterable
        return source  # type: ignore[no-any-return]
    return _advancing(capture, source)


def _advancing(capture: Capture, source: Any) -> Iterator[Any]:
    while True:
        try:
            item = advance(capture, source)
        except StopIteration:
            return
        yield item


def collect(capture: Capture, iterable: Any, at_most: int = TENSOR_FREE_BUDGET) -> list[Any]:
    source = iterate(capture, iterable)
    items: list[Any] = native(list, itertools.islice(source, at_most))
    if len(items) == TENSOR_FREE_BUDGET:
        reason = f"the program collects {TENSOR_FREE_BUDGET:,} items or more"
        capture.breaks.stop(GraphBreak(reason))
        items += native(list, source)
    return items
