"""The operators that stand for a match until its kernel claims it. Torch can run both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunderlab import ops
from thunderlab.autodiff.segments import gradient_sources
from thunderlab.ir import (
    Kind,
    Node,
    Operator,
    TensorType,
    Value,
    dense_strides,
    emit,
)
from thunderlab.ir.interpreter import Observer, run_trace
from thunderlab.ops.definition import Defined
from thunderlab.passes.functionalization.markers import carries_gradient, with_gradient_of
from thunderlab.passes.patterns.inlining import emit_trace
from thunderlab.passes.patterns.matching import Match

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


@dataclass(frozen=True)
class Saved:
    """What a forward kernel returned beyond its results. None if torch ran in its place."""

    items: tuple[Any, ...] | None = None


def _dense(value: Value) -> TensorType:
    return replace(value.tensor_type, strides=dense_strides(value.shape, value.strides))


def _widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.to(_WIDER.get(item.dtype, item.dtype))
    return _WIDER.get(item, item) if isinstance(item, torch.dtype) else item


class _WiderDtypes(Observer):
    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = [_widened(each) if isinstance(each, torch.dtype) else each for each in args]
        return node.op.run(*args, **kwargs)


class Matched(Defined):
    """Takes the match's tensors. Returns its results and then, if it `saves`, a `Saved`."""

    max_order = 1

    def __init__(self, name: str, match: Match, *, has_backward: bool, saves: bool) -> None:
        super().__init__(name, Kind.LIBRARY, self._in_torch, self._emit)
        self.region, self.saves = match.traced.trace, saves
        self.types = [_dense(value) for value in match.results]
        self._constants = {at: a for at, a in enumerate(match.arguments) if type(a) is not Value}
        self.may_raise = any(node.op.may_raise or node.op.effect for node in match.nodes)
        if has_backward:
            self.joint_rule = self._gradients
        else:
            self.training_rule = self._with_gradients_of_pattern

    def _emit(self, *tensors: Value) -> Any:
        return emit(self, tensors, [*self.types, *[None] * self.saves])

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        """The pattern's arguments: `tensors`, with the constants of this match between them."""
        arguments = list(tensors)
        for position, constant in self._constants.items():
            arguments.insert(position, constant)
        return arguments

    @functools.cached_property
    def pattern(self) -> Callable[..., Sequence[torch.Tensor]]:
        return self.region.to_callable()

    def _in_torch(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return (*self.pattern(*tensors), *[Saved()] * self.saves)

    def widely(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The results, with each dtype one step wider."""
        return run_trace(self.region, tensors, _WiderDtypes())

    def precisely(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.widely(*map(_widened, tensors))

    def _with_gradients_of_pattern(self, *tensors: Value) -> list[Value]:
        results = self(*map(ops.detach, tensors))
        paths = emit_trace(self.region, tensors)
        return [with_gradient_of(*pair) for pair in zip(results, paths, strict=True)]

    def _gradients(
        self, node: Node, grads: Sequence[Value | None], wanted: Container[Value]
    ) -> Iterator[tuple[Value, Value]]:
        results = node.outputs[: len(self.types)]
        reached = {v for v, g in zip(self.region.outputs, grads, strict=False) if g is not None}
        for inner in reversed(self.region.nodes):
            if any(value in reached and carries_gradient(value) for value in inner.outputs):
                reached.update(gradient_sources(inner))
        pairs = enumerate(zip(node.args, self.region.inputs, strict=True))
        positions = [at for at, (outer, inner) in pairs if outer in wanted and inner in reached]
        if positions:
            seeds = [
                ops.zeros_like(result) if grad is None else grad
                for grad, result in zip(grads, results, strict=False)
            ]
            inputs = [node.args[at] for at in positions]
            op = MatchedBackward(self, positions, [_dense(value) for value in inputs])
            made = emit(op, (*seeds, *node.args, *node.outputs[len(results) :]), op.types)
            yield from zip(inputs, made, strict=True)


class MatchedBackward(Operator):
    """Takes the results' gradients, the tensors and any `Saved`. Returns those at `positions`."""

    def __init__(self, forward: Matched, positions: list[int], types: list[TensorType]) -> None:
        super().__init__(f"{forward.name}_backward", Kind.LIBRARY, self._in_torch)
        self.forward, self.positions, self.types = forward, positions, types

    def parts(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Saved]:
        grads, end = len(self.forward.types), len(inputs) - self.forward.saves
        return inputs[:grads], inputs[grads:end], inputs[end] if self.forward.saves else Saved(())

    def _differentiated(self, run: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        grads, tensors, _ = self.parts(inputs)
        with torch.enable_grad():
            leaves = [
                t.detach().requires_grad_(at in self.positions) for at, t in enumerate(tensors)
            ]
            pairs = [
                pair for pair in zip(run(*leaves), grads, strict=True) if pair[0].requires_grad
            ]
            roots, seeds = zip(*pairs, strict=True)
            sources = [leaves[at] for at in self.positions]
            return torch.autograd.grad(roots, sources, seeds, materialize_grads=True)

    def _in_torch(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self._differentiated(self.forward.pattern, inputs)

    def precisely(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self._differentiated(self.forward.widely, [*map(_widened, inputs)])
