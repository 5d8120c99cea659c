"""Python numbers that change from call to call without a new capture.

A number varies if it was read from a tensor, or if it once made a guard miss. It is an instance of
a subclass of `int` or `float` that remembers how to compute it. Arithmetic gives another such
number, and a comparison guards only its outcome. Any other use specializes on its value.
A tensor's symbolic sizes are such numbers too.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import native
from thunderlab.ir import guard_equal, is_symbolic
from thunderlab.util.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class Varying:
    """Computed by the prologue, as `name`; or else by the trace, as the 0-dim `tensor`.

    An int that has met a tensor's size, or integer arithmetic, also has a symbolic expression.
    """

    size: int | None = None
    name: str = ""
    label: str = ""
    tensor: torch.Tensor | None = None
    is_specialized = False
    largest: float = math.inf  # What guards and checks so far say of its magnitude.


class VaryingInt(Varying, int):
    pass


class VaryingFloat(Varying, float):
    pass


VARYING = frozenset({VaryingInt, VaryingFloat})
_MAX_EXPRESSION_LENGTH = 200  # Characters. A loop that keeps multiplying would go on forever.
_ON_EXPRESSIONS = {
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "neg",
    "pos",
    "lt",
    "le",
    "eq",
    "ne",
    "gt",
    "ge",
}
_NUMBERS = frozenset({int, float, *VARYING})
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "neg": "-", "pos": "+",
}  # fmt: skip
_EXACT_IN_A_FLOAT, _SAFE_TO_ADD, _SAFE_TO_MULTIPLY = 2**53, 2**61, 2**30
_TESTS = {math.isfinite: torch.isfinite, math.isinf: torch.isinf, math.isnan: torch.isnan}
# In a tensor, these give exactly what Python gives, if the ints among them are not too large.
_IN_TENSORS = {
    int: {"add", "sub", "mul", "neg"},
    float: {"add", "sub", "mul", "truediv", "pow", "neg"},
    bool: {"lt", "le", "eq", "ne", "gt", "ge"},
}


def plain(number: Any) -> Any:
    if type(number) in VARYING:
        return int.__add__(number, 0) if isinstance(number, int) else float.__mul__(number, 1.0)
    return number


def _varying(value: int | float) -> Any:
    return (VaryingInt if type(value) is int else VaryingFloat)(value)


def number_as_tensor(number: float, device: torch.device) -> torch.Tensor:
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    return torch.full((), number, dtype=dtype, device=device)


def float_as_tensor(number: float, device: torch.device) -> torch.Tensor:
    """For the prologue, on a CPU. A call through the dispatcher takes several times as long."""
    tensor: torch.Tensor = _torch.empty_strided_cpu((), (), torch.float64)
    ctypes.c_double.from_address(tensor.data_ptr()).value = number
    return tensor


class Numbers:
    """Makes varying numbers, computes with them, and specializes on them where it must."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.guards = capture.guards
        self._inputs: dict[tuple[str, torch.device], torch.Tensor] = {}
        self._computed: dict[str, Any] = {}
        self.on_pin: Callable[[Any], None] = lambda value: None

    def from_source(self, value: int | float, expression: str, label: str) -> Any:
        number = _varying(value)
        number.name, number.label = self.guards.fetch(expression, label), label
        self.guards.has_type(number.name, type(value), label)
        return number

    def of_size(self, size: Any) -> Any:
        """The number for a symbolic expression. Anything else is returned as it is."""
        if not is_symbolic(size) or not is_symbolic(size := self.capture.sizes.simplified(size)):
            return size
        number = _varying(size.hint)
        number.size, number.label = size, repr(size)
        if not any(symbol.unbacked for symbol in size.symbols):
            number.name = f"({size!r})"
        return number

    def size_of(self, number: Any) -> Any:
        """The expression for a varying int, if it can have one. Anything else is returned as is."""
        sizes = self.capture.sizes
        if type(number) is not VaryingInt:
            return number
        if (
            number.size is None
            and sizes.enabled
            and not number.is_specialized
            and abs(number) < _EXACT_IN_A_FLOAT
        ):
            value = plain(number)
            if number.tensor is None:
                self.is_within(number, _EXACT_IN_A_FLOAT)  # Eager refuses what overflows 64 bits.
                word = number.label.rpartition(".")[2]
                number.size = sizes.symbol(word, value, number.name, number.label, None)
            elif sizes.automatic_dynamic.data_varies:
                self.capture.breaks.before_check()
                source = self.capture.tensors.value(number.tensor)
                label = self.capture.origins.describe_read(source)
                number.size = sizes.symbol_from_data(value, label, None)
                self.capture.origins.update()
                self.guards.keys.has_read_numbers = True
                ops.state.read_size(source, number.size, label)
        return number if number.size is None else number.size

    def _computable(self, number: Any) -> None:
        """Give a size that depends on data the tensor that other arithmetic needs."""
        if type(number) is VaryingInt and not number.name and number.tensor is None:
            options = {"dtype": torch.int64, "device": "cpu"}
            number.tensor = self.capture.symbolic.call(torch.full, ((), number.size), options)

    def from_tensor(self, tensor: torch.Tensor) -> Any:
        """`tensor.item()`."""
        if tensor.is_complex() or tensor.dtype in (torch.bool, torch.uint64) or tensor.numel() != 1:
            return native(tensor.item)
        dtype = torch.float64 if tensor.is_floating_point() else torch.int64
        number = self._held_in(tensor.detach().reshape(()).to(dtype, copy=True))
        if dtype is torch.int64:
            number.largest = 2 ** torch.iinfo(tensor.dtype).bits
        return number

    def _held_in(self, tensor: torch.Tensor) -> Any:
        with self.capture.tensors.paused():
            number = _varying(tensor.item())
        number.tensor = tensor
        return number

    def specialize(self, number: Any, *, as_text: bool = False) -> Any:
        """The plain number, which the compiled program is from now on specialized on."""
        if type(number) in VARYING and not number.is_specialized:
            if number.name and (as_text or type(number) is VaryingFloat):
                self.on_pin(plain(number))  # Other ints mostly shape the trace.
            if number.size is not None:
                int(number.size)
            elif number.tensor is not None:
                self.capture.tensors.check_contents(number.tensor)
            else:
                self.guards.equals(number.name, plain(number), number.label)
            number.is_specialized = True
        return plain(number)

    def is_within(self, number: Any, limit: float) -> bool:
        """Whether `abs(number) <= limit`, which holds for every call that gets this far."""
        if type(number) not in VARYING or number.is_specialized:
            return abs(plain(number)) <= limit  # type: ignore[no-any-return]
        if number.largest <= limit:
            return True
        self._computable(number)
        is_within: bool = abs(plain(number)) <= limit
        if number.tensor is None:
            test = f"({-limit!r} <= {number.name} <= {limit!r})"
            self.guards.equals(test, is_within, f"the range of {number.label}")
        else:
            is_within = bool(number.tensor.double().abs() < limit)
        if is_within:
            number.largest = limit
        return is_within

    def as_tensor(self, number: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if type(number) not in VARYING or number.is_specialized:
            return native(number_as_tensor, plain(number), device).to(dtype)  # type: ignore[no-any-return]
        self._computable(number)
        if number.tensor is not None:
            return number.tensor.to(device, dtype)  # type: ignore[no-any-return]
        if (number.name, device) not in self._inputs:
            with self.capture.tensors.paused():
                tensor = native(number_as_tensor, plain(number), device)
            is_quick = isinstance(number, float) and device.type == "cpu"
            maker = float_as_tensor if is_quick else number_as_tensor
            make, where = map(self.guards.scope.constant, (maker, device))
            self.capture.sources.read(tensor, f"{make}({number.name}, {where})", number.label)
            self._inputs[number.name, device] = tensor
        return self._inputs[number.name, device].to(dtype)

    def combine(self, function: Callable[..., Any], *operands: Any) -> Any:
        name = function.__name__
        name = name.removeprefix("i") if name.removeprefix("i") in _SYMBOLS else name
        varying = [each for each in operands if type(each) in VARYING and not each.is_specialized]
        if name in ("eq", "ne") and any(each is None or type(each) is str for each in operands):
            return name == "ne"
        if varying and name in _SYMBOLS and all(type(each) in _NUMBERS for each in operands):
            try:
                result = function(*map(plain, operands))
            except ArithmeticError:
                result = None
            if result is not None and name in _ON_EXPRESSIONS and self._suit_expressions(operands):
                return self._on_expressions(name, *map(self.size_of, operands))
            for each in varying:
                self._computable(each)
            tensors = [each.tensor for each in varying if each.tensor is not None]
            if type(result) in (int, float, bool) and not tensors:
                return self._in_prologue(name, operands, result, varying[0].label)
            if name in _IN_TENSORS.get(type(result), ()) and self._fit_in_tensors(name, operands):
                return self._in_trace(name, operands, tensors[0].device)
        return native(function, *map(self.specialize, operands))

    def _suit_expressions(self, operands: tuple[Any, ...]) -> bool:
        """A number held in a tensor stays there, as reading it would wait for the device."""
        return all(
            type(each) is int
            or (
                type(each) is VaryingInt
                and len(each.label) < _MAX_EXPRESSION_LENGTH
                and (each.size is not None or each.tensor is None)
                and is_symbolic(self.size_of(each))
            )
            for each in operands
        )

    def _on_expressions(self, name: str, *sizes: int) -> Any:
        if name in ("eq", "ne"):
            return guard_equal(*sizes) == (name == "eq")
        if name in ("floordiv", "mod"):
            guard_equal(sizes[1], 0)
        return self.of_size(getattr(operator, name)(*sizes))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A pure function of numbers, such as `math.cos`, which the prologue calls if it can."""
        try:
            result = function(*map(plain, operands))
        except Exception as error:
            pass_on_interrupt(error)
            result = None
        varying = [each for each in operands if type(each) in VARYING and not each.is_specialized]
        if varying and type(result) in (int, float, bool) and all(each.name for each in varying):
            call = f"{self.guards.scope.constant(function)}({', '.join(self._texts(operands))})"
            if type(result) is not bool:
                return self.from_source(result, call, varying[0].label)
            self.guards.equals(call, result, f"{function.__name__}({varying[0].label})")
            return result
        if varying and function in _TESTS and result is not None and varying[0].tensor is not None:
            return bool(_TESTS[function](varying[0].tensor))
        return native(function, *map(self.specialize, operands))

    def _texts(self, operands: tuple[Any, ...]) -> list[str]:
        return [
            each.name
            if type(each) in VARYING and each.name
            else f"({self.guards.scope.constant(plain(each))})"
            for each in operands
        ]

    def _in_prologue(self, name: str, operands: tuple[Any, ...], result: Any, label: str) -> Any:
        texts = self._texts(operands)
        expression = f" {_SYMBOLS[name]} ".join(texts) if texts[1:] else _SYMBOLS[name] + texts[0]
        if type(result) is bool:
            self.guards.equals(f"({expression})", result, f"a comparison with {label}")
            return result
        if expression not in self._computed:
            self._computed[expression] = self.from_source(result, expression, label)
        return self._computed[expression]

    def _fit_in_tensors(self, name: str, operands: tuple[Any, ...]) -> bool:
        """Python's ints neither wrap nor round, so a tensor holds only those that do neither."""
        ints = [each for each in operands if isinstance(each, int)]
        if any(abs(plain(each)) >= _EXACT_IN_A_FLOAT for each in ints):
            return False
        are_all_ints = len(ints) == len(operands)
        if name in _IN_TENSORS[bool]:
            at_risk = [] if are_all_ints else ints
        elif not are_all_ints:
            at_risk = []  # Python converts the int to a float too.
        elif name == "mul":
            return all(self.is_within(each, _SAFE_TO_MULTIPLY) for each in ints)
        elif name == "pow":
            return type(operands[1]) is int  # The exponent's sign decides the result's type.
        else:
            at_risk = [n for n in ints if name == "truediv" or _largest(n) > _SAFE_TO_ADD]
        return all(self.is_within(each, _EXACT_IN_A_FLOAT) for each in at_risk)

    def _in_trace(self, name: str, operands: tuple[Any, ...], device: torch.device) -> Any:
        exact = name not in ("truediv", "pow") and all(isinstance(each, int) for each in operands)
        dtype = torch.int64 if exact else torch.float64
        tensors = [self.as_tensor(each, dtype, device) for each in operands]
        result = getattr(operator, name)(*tensors)
        if result.dtype is torch.bool:
            return bool(result)
        # Where Python would raise or give a complex number, a tensor holds infinity or NaN.
        may_fail = name == "pow" or (name == "truediv" and type(operands[1]) in VARYING)
        if may_fail and not bool(result.abs() < float("inf")):
            return native(getattr(operator, name), *map(self.specialize, operands))
        number = self._held_in(result)
        if exact:
            number.largest = (math.prod if name == "mul" else sum)(map(_largest, operands))
        return number


def _largest(number: Any) -> float:
    varies = type(number) in VARYING and not number.is_specialized
    return number.largest if varies else abs(plain(number))  # type: ignore[no-any-return]
