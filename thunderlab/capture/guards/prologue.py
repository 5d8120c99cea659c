"""The prologue: one generated function that checks every guard and fetches the trace's inputs."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.namespace_versions import behind_versions
from thunderlab.capture.guards.private_keys import DataKeys
from thunderlab.capture.vm.atoms import SINGLETONS, is_constant, same
from thunderlab.ir import ShapeEnv, Sizes, SourceLine, TensorType, as_comment
from thunderlab.util.generated_code import GeneratedFunction, Scope, as_tuple
from thunderlab.util.interrupts import pass_on_interrupt

MAX_GUARDS = 400_000


class Miss(Exception):
    """A guard does not hold. Its argument is what the guard found."""


class Guard(NamedTuple):
    subject: str
    expected: str
    line: SourceLine | None
    is_number: bool = False
    is_data: bool = False  # Text, a list of constants or a NumPy scalar.


@dataclass(frozen=True)
class Change:
    """Why a call could not use a cache entry."""

    subject: str
    old: str
    new: str
    line: SourceLine | None
    is_tensor: bool = False


def are_floats(value: Any) -> bool:
    """Whether it is a pair such as Adam's betas, which a scheduler may change."""
    return type(value) is tuple and len(value) == 2 and all(type(each) is float for each in value)


def describe(value: Any) -> str:
    """Short text for a value, which runs none of the user's code."""
    if isinstance(value, torch.Tensor):
        layout = "" if value.is_contiguous() else f" with strides {value.stride()}"
        grad = ", requires grad" if value.requires_grad else ""
        kind = "" if type(value) is torch.Tensor else f"{type(value).__name__} "
        return f"{kind}{TensorType.of(value)}{layout}{grad}"
    if is_constant(value) or (type(value) is list and all(map(is_constant, value))):
        return reprlib.repr(value)
    if isinstance(value, type):
        return value.__name__
    return f"a {type(value).__name__} at {id(value):#x}"


class Prologue(GeneratedFunction):
    """`run(function, args, kwargs)` returns the trace's inputs and the epilogue's objects."""

    guards: list[Guard]
    tensor_guards: list[Guard]
    checked_versions: list[int]  # Of the namespaces whose guards it skips.
    shape_env: ShapeEnv
    has_read_numbers: bool  # Whether Python saw numbers from tensors, which may be anywhere now.

    def explain(self, error: Exception) -> Change:
        """The guard at which `run` raised `error`."""
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code is not self.run.__code__:
            traceback = traceback.tb_next
        assert traceback is not None
        guard = self.guards[traceback.tb_lineno - 2]
        if not isinstance(error, Miss):
            return Change(guard.subject, guard.expected, "absent", guard.line)
        if type(error.args[0]) is Change:
            return error.args[0]
        found, is_tensor = error.args[0], guard is _TENSORS
        if is_tensor:
            pairs = zip(self.tensor_guards, found, strict=True)
            guard, found = next(
                ((each, t) for each, t in pairs if describe(t) != each.expected),
                (Guard("a tensor's layout or dispatch keys", "as captured", None), "different"),
            )
        return Change(guard.subject, guard.expected, describe(found), guard.line, is_tensor)

    def changed_numbers(self, *call: Any) -> set[str]:
        """The labels of the numbers and data that differ, as far as the guards can be followed."""
        changed = set()

        def note(found: Any) -> None:
            guard = self.guards[sys._getframe(1).f_lineno - 2]
            is_number = type(found) in (int, float) or are_floats(found)
            if guard.is_data or (guard.is_number and is_number):
                changed.add(guard.subject)

        lenient = self.text.replace(": raise Miss(", ": Miss(")
        # It passes guards that fail, so it notes the versions in a list of its own.
        names = self.run.__globals__
        names = {key: [] if each is self.checked_versions else each for key, each in names.items()}
        try:
            GeneratedFunction(self.name, lenient, names | {"Miss": note}).run(*call)
        except Exception as error:
            pass_on_interrupt(error)
        return changed


_TENSORS = Guard("the tensors", "", None)
_SYMBOLIC_TENSORS = Guard("a tensor with symbolic sizes", "its captured kind", None)
_VERSIONS = Guard("the versions of classes and modules", "", None)
_SIZES = Guard("the constraints on sizes", "", None)


def _size_check(shape_env: ShapeEnv) -> Callable[[Sizes], Change | None]:
    def unmet_constraint(sizes: Sizes) -> Change | None:
        sizes.shape_env, sizes.version = shape_env, shape_env.version
        if (unmet := shape_env.first_unmet(sizes)) is None:
            return None
        symbols = unmet.expr.symbols
        old = ", ".join(str(symbol.hint) for symbol in symbols)
        new = ", ".join(str(sizes[symbol.name]) for symbol in symbols)
        subject = ", ".join(symbol.source for symbol in symbols)
        return Change(subject, old, f"{new}, against `{unmet}`", unmet.line, is_tensor=True)

    return unmet_constraint


class GuardWriter:
    """Collects the prologue's lines, each of which raises if what it reads has changed."""

    def __init__(
        self,
        current_line: Callable[[], SourceLine | None],
        keys: DataKeys,
        stop: Callable[[GraphBreak], None],
    ) -> None:
        self.scope, self.keys, self._stop = Scope(), keys, stop
        self._current_line = current_line
        self.on_value: Callable[[Any, str], None] = lambda value, subject: None  # For data.
        self._lines: dict[str, Guard] = {}
        self._tensors: list[tuple[str, torch.Tensor, Guard]] = []
        self._symbolic_tensors: list[tuple[str, torch.Tensor]] = []
        self._twins: dict[int, torch.Tensor] = {}
        self.sizes = self.scope.names.fresh("sizes")
        self._miss = self.scope.constant(Miss)

    def _add(self, text: str, subject: str, expected: str, **kinds: bool) -> str:
        if text not in self._lines:
            if len(self._lines) > MAX_GUARDS:
                reason = f"the call reads more than {MAX_GUARDS:,} Python values"
                self._stop(GraphBreak(reason, kind="limit"))
            self._lines[text] = Guard(subject, expected, self._current_line(), **kinds)
        return text

    def withdraw(self, text: str | None) -> None:
        """Drop a guard that a later one implies."""
        self._lines.pop(text or "", None)

    def fetch(self, expression: str, subject: str, word: str = "") -> str:
        """Evaluate Python source in the prologue, and return the variable that holds its value."""
        public = self.keys.without(subject)
        word = word if public == subject or word.isalpha() else ""  # It may be a piece of a key.
        name = self.scope.names.fresh(word or "_".join(public.split(".")[-2:])[-40:] or "v")
        self._add(f"{name} = {expression}", subject, "present")
        return name

    def reject(self, condition: str, subject: str, expected: str, found: str = "'changed'") -> str:
        """Miss if `condition`, which is Python source, holds. The rest words the miss."""
        return self._add(f"if {condition}: raise {self._miss}({found})", subject, expected)

    def has_length(self, size: str, count: int, subject: str, condition: str) -> None:
        """`size` is source for a container's length, and `condition` holds if that has changed."""
        self._add(
            f"if {condition}: raise {self._miss}({size})", subject, str(count), is_number=True
        )

    def is_object(self, expression: str, name: str, subject: str, value: Any) -> None:
        self.reject(f"(found := {expression}) is not {name}", subject, describe(value), "found")

    def has_type(self, name: str, kind: type, subject: str) -> None:
        condition = f"type({name}) is not {self.scope.constant(kind)}"
        self.reject(condition, subject, f"a {kind.__name__}", name)

    def equals(self, expression: str, value: Any, subject: str) -> None:
        """The value is a constant, or a list of constants."""
        kind, constant = type(value), self.scope.constant(value)
        if kind in SINGLETONS:
            self.is_object(expression, constant, subject, value)
            return
        if kind in (int, str) or (kind is float and value != 0 and value == value):
            condition = f"type(found := {expression}) is not {kind.__name__} or found != {constant}"
        else:
            compare = f"not {self.scope.constant(same)}(found, {constant})"
            condition = f"(found := {expression}) is None or {compare}"
            if constant in self.scope.namespace:
                condition = f"(found := {expression}) is not {constant} and {compare}"
        text = f"if {condition}: raise {self._miss}(found)"
        is_number = kind in (int, float) or are_floats(value)
        is_data = kind in (str, list) or issubclass(kind, numpy.number)
        self._add(text, subject, describe(value), is_number=is_number, is_data=is_data)
        if is_data:
            self.on_value(value, subject)

    def is_like(self, name: str, tensor: torch.Tensor, subject: str) -> None:
        """Guard a tensor's type, dtype, device, sizes, strides and requires_grad."""
        guard = Guard(subject, describe(tensor), self._current_line())
        self._tensors.append((name, tensor, guard))

    def keep_as_it_is(self, tensor: torch.Tensor, twin: torch.Tensor) -> None:
        """The call is about to change what the guard on a tensor reads. `twin` stays as it was."""
        self._twins[id(tensor)] = twin

    def is_of_kind(self, name: str, tensor: torch.Tensor) -> None:
        """As `is_like`, but for any sizes and strides."""
        self._symbolic_tensors.append((name, tensor))

    def _check_tensors(self, named: Sequence[Any], hint: str, *, any_size: bool) -> str:
        """Type, dtype, device, sizes, strides and requires_grad, ten times as fast as Python."""
        tensors = [self._twins.get(id(each[1]), each[1]) for each in named]
        unknown: Any = [[None] * each.ndim for each in tensors] if any_size else None
        checker = _torch.TensorGuards(
            *tensors, dynamic_dims_sizes=unknown, dynamic_dims_strides=unknown
        )
        check, names = self.scope.constant(checker.check, hint), [each[0] for each in named]
        return f"if not {check}(*(found := {as_tuple(names)})): raise {self._miss}(found)"

    def finish(self, inputs: list[str], held: list[str], shape_env: ShapeEnv) -> Prologue:
        """Call it under the modes in which the call began, which the tensor guards take in."""
        lines, versions = behind_versions(list(self._lines.items()), self.scope, _VERSIONS)
        if self._tensors:
            check = self._check_tensors(self._tensors, "tensors_are_as_captured", any_size=False)
            lines.append((check, _TENSORS))
        if self._symbolic_tensors:
            check = self._check_tensors(
                self._symbolic_tensors, "kinds_are_as_captured", any_size=True
            )
            lines.append((check, _SYMBOLIC_TENSORS))
        if shape_env.symbols:
            known = (f"{s.name}={s.name}" for s in shape_env.symbols if not s.unbacked)
            make, unmet = map(self.scope.constant, (Sizes, _size_check(shape_env)))
            lines.append((f"{self.sizes} = {make}({', '.join(known)})", _SIZES))
            lines.append((f"if found := {unmet}({self.sizes}): raise {self._miss}(found)", _SIZES))
        body = [
            f"    {text}  # {as_comment(guard.subject)}"
            if text.startswith(("if ", "    if "))
            else f"    {text}"
            for text, guard in lines
        ]
        result = f"    return {as_tuple(inputs)}, {as_tuple(held)}\n"
        text = "\n".join(["def prologue(function, args, kwargs):", *body, result])
        prologue = Prologue("prologue", text, self.scope.namespace)
        prologue.guards, prologue.shape_env = [guard for _, guard in lines], shape_env
        prologue.tensor_guards = [guard for _, _, guard in self._tensors]
        prologue.checked_versions = versions
        prologue.has_read_numbers = self.keys.has_read_numbers
        return prologue
