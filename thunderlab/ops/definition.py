"""How an operator is defined: its torch spellings, its decomposition and its gradient.

Equal layers share what each of these emits. So they see of a value only its type, and a spelling
declares the `settings` of torch's that it reads, other than the default dtype.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from thunderlab import ops
from thunderlab.ir import (
    Builder,
    Kind,
    Node,
    Operator,
    TensorType,
    Value,
    emit,
    emit_once,
    values_in,
)

Function = TypeVar("Function", bound=Callable[..., Any])
GradientRule: TypeAlias = Callable[..., Value]
Gradients: TypeAlias = Iterable[tuple[Value, Value]]
JointRule: TypeAlias = Callable[[Node, Sequence[Any], Container[Value]], Gradients]

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = frozenset((torch.bool, *_INTEGERS, *_FLOATS))


class Defined(Operator):
    """An operator whose meaning is known. Calling it on values emits a node.

    `build` takes the call's arguments and emits it; its parameters name the node's arguments.
    """

    # Beyond derivatives of this order, what its gradient rule emits does not give eager's.
    max_order = math.inf

    def __init__(
        self,
        name: str,
        kind: Kind,
        run: Callable[..., Any],
        build: Callable[..., Any],
        *,
        may_raise: bool = False,
    ) -> None:
        super().__init__(name, kind, run, may_raise=may_raise)
        self.build = build
        self.body: Callable[..., Any] | None = None
        self.rules: dict[int, GradientRule] = {}
        self.joint_rule: JointRule | None = None
        self.training_rule: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def gradient(self, parameter: str) -> Callable[[Function], Function]:
        """Register `rule(grad, result, *args)`. Broadcasting and dtype are undone for it."""
        position = list(inspect.signature(self.build).parameters).index(parameter)

        def register(rule: Function) -> Function:
            self.rules[position] = rule
            return rule

        return register

    def joint_gradient(self, rule: Function) -> Function:
        """Register `rule(node, grads, wanted)`, which yields pairs of an input and its gradient."""
        self.joint_rule = rule
        return rule

    def when_training(self, rule: Function) -> Function:
        """Register `rule(*args)`, which emits a form that keeps what the gradient needs."""
        self.training_rule = rule
        return rule


def primitive(
    kind: Kind, run: Callable[..., Any], *, may_raise: bool = False
) -> Callable[[Callable[..., Any]], Defined]:
    """Define an operator by a function from its arguments to the type of its result."""

    def define(infer: Callable[..., Any]) -> Defined:
        written = inspect.unwrap(infer)
        count, defaults = written.__code__.co_argcount, written.__defaults__ or ()

        @functools.wraps(infer)
        def build(*args: Any) -> Any:
            if len(args) < count:
                args += defaults[len(args) - count :]
            return emit(op, args, infer(*args))

        op = Defined(infer.__name__.rstrip("_"), kind, run, build, may_raise=may_raise)
        return op

    return define


def composite(
    run: Callable[..., Any], *, contiguous: bool = False, may_raise: bool = False
) -> Callable[[Callable[..., Any]], Defined]:
    """Define an operator by its decomposition. `run` is torch's own kernel for it.

    Say `contiguous` if that kernel's result is, whatever the layout of its input.
    """

    def define(body: Callable[..., Any]) -> Defined:
        @functools.lru_cache(maxsize=256)
        def result_type(*signature: Any) -> TensorType:
            with Builder():
                result = body(*(Value(a) if type(a) is TensorType else a for a in signature))
            if contiguous:
                return TensorType.dense(result.shape, result.dtype, result.device)
            return result.tensor_type  # type: ignore[no-any-return]

        @functools.wraps(body)
        def infer(*args: Any) -> TensorType:
            return result_type(*[a.type if type(a) is Value else a for a in args])

        op = primitive(Kind.COMPOSITE, run, may_raise=may_raise)(infer)
        op.body = body
        return op

    return define


class Declined(Exception):
    """A spelling cannot do exactly what eager does, so torch runs the call as it is."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


SPELLINGS: dict[str, Callable[..., Any]] = {}
_TAKES_EMPTY: set[Callable[..., Any]] = set()
_SETTINGS: dict[Callable[..., Any], Callable[[], Hashable]] = {}


def _full_name(overload: str) -> str:
    return f"aten.{overload}" + ("" if "." in overload else ".default")


def spelled(
    *overloads: str, takes_empty: bool = False, settings: Callable[[], Hashable] | None = None
) -> Callable[[Function], Function]:
    """Register a function with the signature of these aten overloads, such as "add.Tensor"."""

    def register(spelling: Function) -> Function:
        for overload in overloads:
            SPELLINGS[_full_name(overload)] = spelling
        if takes_empty:
            _TAKES_EMPTY.add(spelling)
        if settings is not None:
            _SETTINGS[spelling] = settings
        return spelling

    return register


@functools.cache
def _spelling_of(overload: Any) -> Callable[..., Any] | None:
    return SPELLINGS.get(str(overload))


def recognise(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Emit the nodes for a call that eager has accepted, and return its result.

    After NotImplemented, the caller discards whatever was emitted.
    """
    spelling = _spelling_of(overload)
    if spelling is None:
        return NotImplemented
    key = spelling, _SETTINGS[spelling]() if spelling in _SETTINGS else None
    return emit_once(key, (*args, kwargs), lambda: _spell(spelling, args, kwargs))


def _spell(spelling: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = (*args, *kwargs.values())
    if not _are_ordinary(arguments, spelling in _TAKES_EMPTY) or complex in map(type, arguments):
        return NotImplemented
    try:
        result = spelling(*args, **kwargs)
    except Declined:
        return NotImplemented
    return result if _are_ordinary(result, takes_empty=False) else NotImplemented


def _are_ordinary(tree: Any, takes_empty: bool) -> bool:
    """Whether all values are tensors on one device, of dtypes that kernels handle."""
    device = None
    for value in values_in(tree):
        found = value.type
        if found is None or found.dtype not in DTYPES or (0 in found.shape and not takes_empty):
            return False
        if device is not None and found.device != device:
            return False
        device = found.device
    return True


def decompose(node: Node) -> Any:
    """Emit the parts of a composite node, and return what stands for its result."""
    op = node.op
    if not isinstance(op, Defined) or op.body is None:
        raise TypeError(f"{op.name} has no decomposition")
    body = op.body
    return emit_once((body, node.output.type), node.args, lambda: _parts(body, node))


def _parts(body: Callable[..., Any], node: Node) -> Any:
    result = body(*node.args)
    if result not in node.inputs and result.producer.op.kind is not Kind.VIEW:
        result.type = node.output.type  # later views were laid out for it
    return result


def gradients(
    node: Node, grads: Sequence[Value | None], wanted: Container[Value]
) -> list[tuple[Value, Value]] | None:
    """Emit the gradients of the node's wanted inputs. None, with nothing emitted, without a rule.

    An input appears once for each argument that it is.
    """
    op = node.op
    if not has_gradient(op):
        return None
    assert isinstance(op, Defined)
    if all(grad is None for grad in grads):
        return []
    key = op, *[value in wanted for value in node.inputs]
    arguments = *node.args, *node.outputs, *grads, node.kwargs
    return emit_once(key, arguments, lambda: _gradients(op, node, grads, wanted))


def _gradients(
    op: Defined, node: Node, grads: Sequence[Any], wanted: Container[Value]
) -> list[tuple[Value, Value]]:
    if op.joint_rule is not None:
        return [(x, _fitted(grad, x)) for x, grad in op.joint_rule(node, grads, wanted)]
    return [
        (x, _fitted(rule(grads[0], node.outputs[0], *node.args), x))
        for position, rule in op.rules.items()
        if type(x := node.args[position]) is Value and x in wanted and x.dtype.is_floating_point
    ]


def has_gradient(op: Operator, order: int = 1) -> bool:
    """Whether `gradients` answers for it. A primitive without rules passes no gradient on."""
    if not isinstance(op, Defined) or order > op.max_order:
        return False
    return bool(op.rules or op.joint_rule) or op.kind not in (Kind.COMPOSITE, Kind.LIBRARY)


def _fitted(grad: Value, x: Value) -> Value:
    return ops.convert(ops.sum_to_shape(grad, x.shape), x.dtype)


_OPAQUE_WHEN_TRAINING: dict[str, Callable[[Node], Any]] = {}


def opaque_when_training(*overloads: str) -> Callable[[Function], Function]:
    """Register `rule(node, overload)`, which gives such an opaque node a form that has a gradient.

    It `require`s what it needs before it emits anything.
    """

    def register(rule: Function) -> Function:
        for overload in overloads:
            _OPAQUE_WHEN_TRAINING[_full_name(overload)] = functools.partial(rule, name=overload)
        return rule

    return register


def for_training(node: Node) -> Any:
    """Emit a replacement that also yields what the backward pass needs, or return None."""
    op = node.op
    if isinstance(op, Defined) and op.training_rule is not None:
        return op.training_rule(*node.args)
    rule = _OPAQUE_WHEN_TRAINING.get(str(getattr(op, "overload", "")))
    if rule is not None and _are_ordinary((node.inputs, node.outputs), takes_empty=False):
        with contextlib.suppress(Declined):
            return rule(node)
    return None
