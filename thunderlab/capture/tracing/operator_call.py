"""Runs one dispatched operator on the real tensors, and converts its arguments for the trace."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab._torch import TorchDispatchMode
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.backend_flags import State
from thunderlab.capture.guards.native_calls import call_guarded
from thunderlab.capture.tracing.saved_tensors import noting_saves, storage_id
from thunderlab.capture.tracing.schemas import Schema, schema_of
from thunderlab.capture.tracing.tensors import require_ordinary
from thunderlab.ir import SymExpr, Value, emit
from thunderlab.ops import opaque
from thunderlab.ops.sdpa import is_math_on_cpu
from thunderlab.util.interrupts import pass_on_interrupt
from thunderlab.util.trees import leaves, tensors_in

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_TAKE_SYMBOLIC_SCALARS = {
    "arange", "full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "where",
    "eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max",
}  # fmt: skip
_NUMBERS = frozenset((int, float, bool, SymExpr, type(None)))


class OperatorCall:
    """One dispatched operator: its real arguments, their values in the trace, and its real run."""

    def __init__(
        self,
        capture: Capture,
        mode: TorchDispatchMode,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
    ) -> None:
        self.mode, self.func, self.sizes = mode, func, capture.sizes
        self.given = tuple(args), kwargs  # Symbolic, where `args` and `kwargs` are plain.
        self.args, self.kwargs = self.sizes.plain(self.given)
        self.capture, self.tensors, self.nodes = (
            capture,
            capture.tensors,
            capture.tensors.builder.nodes,
        )
        self.schema: Schema = schema_of(func)
        self.name: str = self.schema.name
        self.operands = tensors_in((*args, *kwargs.values()))
        self.is_symbolic = self.sizes.are_in(self.given)
        has_scalars = self.is_symbolic and self.schema.scalars
        if has_scalars and self.name.rstrip("_") not in _TAKE_SYMBOLIC_SCALARS:
            self.sizes.specialize(
                [self.schema.argument(at, *self.given) for at in self.schema.scalars]
            )
        self.saved: set[int] = set()  # The storages that autograd keeps for the backward pass.
        self.own_flags: State | None = None  # The backend flags, if the call has set any it reads.
        self.autocast: Sequence[str] = ()  # The devices on which autocast reaches its parts.
        self.has_begun = False  # Whether torch has been given the real operator.
        self.results: list[Any] = []  # What that returned, once it has.

    def guard_settings(self) -> None:
        for each in (*self.args, *self.kwargs.values()):
            if type(each) is torch.device and each.type == "cuda" and each.index is None:
                call_guarded(self.capture, torch.cuda.current_device, (), {})
        if not self.operands:
            return
        device = self.operands[0].device
        self.own_flags = self.capture.flags.before_operator(self.name, device)
        if self.name == "scaled_dot_product_attention" and is_math_on_cpu(device):
            self.own_flags = None  # Its parts are recorded, and each takes the flags that it reads.

    def has_unbacked_result(self) -> bool:
        """Whether the result's shape depends on the contents of a tensor."""
        is_masked = any(each.dtype in (torch.bool, torch.uint8) for each in self.operands[1:])
        return self.schema.shape_depends_on_data and (self.name != "index" or is_masked)

    def saved_among(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [t for t in tensors if _torch.has_storage(t) and storage_id(t) in self.saved]

    def convert(self, item: Any) -> Any:
        if type(item) in _NUMBERS:
            return item
        if isinstance(item, torch.Tensor):
            return self.tensors.operand(item)
        if isinstance(item, list | tuple):
            return [self.convert(each) for each in item]
        if isinstance(item, torch.Generator):
            return self.capture.generators.value(item)
        if isinstance(item, torch.ScriptObject | torch.UntypedStorage):
            raise GraphBreak(f"`{self.func}` takes an object that a trace cannot hold")
        return item

    def convert_arguments(self) -> None:
        args, kwargs = self.sizes.simplified(self.given)
        self.values = tuple(map(self.convert, args))
        self.keywords = {key: self.convert(item) for key, item in kwargs.items()}
        self.start = len(self.nodes)

    def run(self, *, writes: bool = False) -> Any:
        capture = self.capture
        if not self.schema.is_builtin:  # The shapes of its results are checked.
            capture.breaks.exit_if_communicated()
        if self.schema.is_random:
            capture.generators.before_draw()
        elif self.schema.returns_a_number or self.has_unbacked_result():
            capture.breaks.before_check(self.operands if self.schema.returns_a_number else ())
        capture.stack.progress += writes
        self.has_begun = True
        try:
            with self.tensors.dispatch_keys(with_autograd=True):
                result = self._run_noting_saves()
        except Exception as error:
            # The program may catch this, and other data may not raise it.
            del self.nodes[self.start :]
            if writes or self.schema.is_random or self.tensors.has_communicated:
                capture.breaks.at_return(f"the program catches an error from `{self.func}`")
            else:
                check = opaque.check_raises(self.func, type(error))  # type: ignore[arg-type]
                emit(check, self.values, None, self.keywords)
            raise
        self.results[:] = [result]
        for tensor in tensors_in(result):
            require_ordinary(tensor)
        return result

    def _run_noting_saves(self) -> Any:
        saves = self.capture.saves
        if self.schema.is_builtin and not torch.is_grad_enabled():
            return native(self.func, *self.args, **self.kwargs)
        with noting_saves(self.saved, saves.numbers, drops=saves.drops):
            if self.schema.is_builtin:
                return native(self.func, *self.args, **self.kwargs)
            with ExitStack() as stack:
                for state in self.capture.states.values():
                    stack.enter_context(state.in_custom_operator(self.func))
                return native(self.func, *self.args, **self.kwargs)

    def recognise(self, func: Any, keywords: dict[str, Any]) -> list[Value] | None:
        try:
            result = ops.recognise(func, self.values, keywords)
        except Exception as error:  # Torch has not seen the arguments yet, and may refuse them.
            pass_on_interrupt(error)
            result = NotImplemented
        if result is NotImplemented:
            del self.nodes[self.start :]
            return None
        return leaves(result)

    def aliased_operand(self, result: torch.Tensor) -> torch.Tensor | None:
        storage = storage_id(result)
        for each in self.operands:
            if storage_id(each) == storage:
                return each
        return None

    def is_operand(self, result: Any) -> bool:
        return id(result) in map(id, self.operands)

    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.operands)

    def loses_gradient(self, results: list[Any]) -> bool:
        """Whether autograd stops here, as it does at `zeros_like` and `bernoulli`."""
        tensors = tensors_in(results) if self.is_differentiated() else []
        inexact = any(each.is_floating_point() or each.is_complex() for each in tensors)
        return inexact and not any(each.requires_grad for each in tensors)
