"""The user's own part in the backward pass: `autograd.Function` and tensor hooks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from thunderlab import ops
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.rules.checkpoint_rules import reentrant_checkpoint
from thunderlab.capture.tracing.backward_tracing import trace_backward
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm import attributes
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import TensorType, Value, concrete, hinted

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

Gradient = torch.Tensor | None


class FunctionContext:
    """The `ctx` of a user's function. Its methods are interpreted, and the epilogue rebuilds it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save: tuple[Gradient, ...] = ()
        self.non_differentiable: tuple[torch.Tensor, ...] = ()
        self.dirty_tensors: tuple[torch.Tensor, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Gradient) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Gradient) -> None:
        """Forward-mode differentiation is never compiled."""

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self.dirty_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def set_output_grad_dtype(self, *dtypes: torch.dtype | None) -> None:
        """`refuse_grad_dtypes` runs in its place."""


@instead_of(__name__, "FunctionContext.set_output_grad_dtype")
def refuse_grad_dtypes(capture: Capture, *_: Any) -> None:
    raise GraphBreak("an `autograd.Function` calls `set_output_grad_dtype`")


class Signature:
    """Where the tensors stand among a function's arguments, results and saved values."""

    def __init__(
        self,
        args: Sequence[Any],
        results: Sequence[Any],
        saved: Sequence[Any],
        differentiable: list[int],
        type_of: Callable[[torch.Tensor], TensorType],
        is_boxed: bool,
    ) -> None:
        def describe(items: Sequence[Any]) -> list[TensorType | None]:
            return [type_of(each) if isinstance(each, torch.Tensor) else None for each in items]

        self.args, self.results, self.saved = map(describe, (args, results, saved))
        self.wanted = [
            at
            for at, each in enumerate(args)
            if getattr(each, "requires_grad", 0) and self.args[at]
        ]
        self.differentiable, self.is_boxed = differentiable, is_boxed

    def backward(
        self,
        name: str,
        backward: Any,
        ctx: Any,
        saved: Sequence[torch.Tensor],
        grads: Sequence[Gradient],
        sizes_of: Callable[[Any], Any] = concrete,
    ) -> tuple[Gradient, ...]:
        remaining = iter(saved)
        ctx.saved_tensors = tuple(kind and next(remaining) for kind in self.saved)
        given = dict(zip(self.differentiable, grads, strict=True))
        incoming = [given.get(at) for at in range(len(self.results))]
        for at, kind in enumerate(self.results):
            if kind is not None and incoming[at] is None and ctx.materialize_grads:
                shape = sizes_of(kind.shape)
                incoming[at] = torch.zeros(shape, dtype=kind.dtype, device=kind.device)
        try:
            outgoing = backward(ctx, incoming) if self.is_boxed else backward(ctx, *incoming)
        finally:
            del ctx.saved_tensors
        outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
        count = len(self.args)
        if len(outgoing) < count or any(extra is not None for extra in outgoing[count:]):
            raise RuntimeError(
                f"function {name}Backward returned an incorrect number of gradients "
                f"(expected {count}, got {len(outgoing)})"
            )
        return tuple(_fitted(outgoing[at], self.args[at], sizes_of) for at in self.wanted)


def _fitted(grad: Gradient, kind: Any, sizes_of: Callable[[Any], Any]) -> Gradient:
    if grad is None:
        return None
    return grad.sum_to_size(sizes_of(kind.shape)).to(kind.device, kind.dtype)


class Differentiable(torch.autograd.Function):
    """Ties a capture's real results into autograd: `backward(saved, grads)` gives the gradients.

    Those of the `results` that are `dirty` are among the inputs, and have been written to.
    """

    @staticmethod
    def forward(
        ctx: Any, facts: tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any]], *inputs: Any
    ) -> Any:
        ctx.backward_of_user, results, saved, dirty = facts
        outputs = {id(each): each.detach() for each in results} | {id(each): each for each in dirty}
        ctx.save_for_backward(*(outputs.get(id(each), each) for each in saved))
        ctx.mark_dirty(*dirty)
        ctx.set_materialize_grads(False)
        return tuple(outputs[id(each)] for each in results)

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> Any:
        found = ctx.backward_of_user(ctx.saved_tensors, grads)
        return None, *found, *[None] * (len(ctx.needs_input_grad) - 1 - len(found))


def _without_grad(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: Any = None
) -> Any:
    capture.tensors.grad_mode_uses += 1
    with torch.no_grad():
        return capture.call(function, args, kwargs)


@instead_of("torch.autograd.function", "Function.apply")
def apply_function(
    capture: Capture, apply: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if function is CheckpointFunction:
        return reentrant_checkpoint(capture, *args)
    forward, setup = (
        attributes.get(capture, function, name) for name in ("forward", "setup_context")
    )
    has_setup = setup is not torch.autograd.Function.setup_context
    if has_setup or kwargs:
        bound = native(inspect.signature(forward).bind, *[None] * (not has_setup), *args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs or not has_setup:
            raise GraphBreak(f"`{function.__name__}.apply` is given keyword arguments")
        args = bound.args
    needs_grad = tuple(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    ctx = FunctionContext(needs_grad)
    result = _without_grad(capture, forward, args if has_setup else (ctx, *args))
    if has_setup:
        _without_grad(capture, setup, (ctx, args, result))
    results = list(result) if isinstance(result, tuple) else [result]
    for at, each in enumerate(results):
        is_dirty = any(each is dirty for dirty in ctx.dirty_tensors)
        if isinstance(each, torch.Tensor) and not is_dirty and any(each is arg for arg in args):
            with torch.no_grad():
                results[at] = each.detach() if each.requires_grad else each.view_as(each)
            if any(each is marked for marked in ctx.non_differentiable):
                ctx.non_differentiable += (results[at],)
    if torch.is_grad_enabled() and any(needs_grad):
        _attach_backward(capture, function, ctx, args, results)
    return tuple(results) if isinstance(result, tuple) else results[0]


@instead_of("torch.autograd.function", "FunctionMeta.__init__")
def define_function(capture: Capture, initialise: Any, /, *args: Any) -> None:
    """It numbers the new class, and gives it a class for its autograd nodes."""
    call_untraced(capture, initialise, *args)


def _attach_backward(
    capture: Capture, function: Any, ctx: FunctionContext, args: tuple[Any, ...], results: list[Any]
) -> None:
    tensors = capture.tensors
    positions = [
        at
        for at, each in enumerate(results)
        if isinstance(each, torch.Tensor)
        and (each.is_floating_point() or each.is_complex())
        and all(each is not other for other in ctx.non_differentiable)
    ]
    if not positions:
        return
    backward = attributes.get(capture, function, "vjp")
    if backward is torch.autograd.Function.vjp:
        backward = attributes.get(capture, function, "backward")
    can_box = hasattr(torch.autograd.Function, "boxed_grads_call")  # torch 2.10 cannot.
    is_boxed = can_box and bool(attributes.get(capture, function, "boxed_grads_call"))
    signature = Signature(args, results, ctx.to_save, positions, capture.sizes.type_of, is_boxed)
    to_save, dirty = ctx.to_save, ctx.dirty_tensors
    ctx.to_save = ctx.non_differentiable = ctx.dirty_tensors = ()
    inputs, plain = [args[at] for at in signature.wanted], [results[at] for at in positions]
    kept, values = [each for each in to_save if each is not None], None
    try:
        if capture.is_live:
            values = _trace_function(
                capture, function, backward, ctx, signature, args, results, to_save, dirty
            )
    except GraphBreak as graph_break:
        capture.breaks.stop(graph_break)
    real_backward = functools.partial(
        signature.backward, function.__name__, backward, ctx, sizes_of=hinted
    )
    others = [each for each in dirty if all(each is not given for given in inputs)]
    with tensors.paused():
        outputs = native(
            Differentiable.apply, (real_backward, plain, kept, dirty), *inputs, *others
        )
    before = results[:]
    for at, output in zip(positions, outputs, strict=True):
        results[at] = output
    if values is None or not capture.is_live:
        return
    bases = {view_chain(tensors.value(each))[-1] for each in args if isinstance(each, torch.Tensor)}
    for at, output, value in zip(positions, outputs, values, strict=True):
        if any(before[at] is each for each in dirty):
            tensors.write(before[at], value)
            continue
        aliased = tensors.value(before[at])
        if (base := view_chain(aliased)[-1]) in bases:
            tensors.frozen.update((base, value))
            tensors.stands_for[value] = aliased
        tensors.bind(output, value)
    if kept:
        own = [results[at] for at in positions if any(before[at] is each for each in kept)]
        capture.saves.note(kept, own)


def _trace_function(
    capture: Capture,
    function: Any,
    backward: Any,
    ctx: FunctionContext,
    signature: Signature,
    args: Sequence[Any],
    results: Sequence[Any],
    to_save: Sequence[Gradient],
    dirty: Sequence[torch.Tensor],
) -> Sequence[Value]:
    tensors, wanted = capture.tensors, signature.wanted
    saved = [tensors.value(each) for each in to_save if each is not None]
    if not all(each.requires_grad and not each.is_leaf for each in dirty):
        raise GraphBreak(f"`{function.__name__}` changes a leaf tensor in place")
    grad_mode_uses = tensors.grad_mode_uses
    traced = trace_backward(
        capture, backward, ctx, to_save, results, args, wanted, signature.is_boxed
    )
    capture.origins.update()
    values = ops.state.custom_gradient(
        tensors.add_box(signature.backward, function.__name__, backward, ctx),
        [tensors.value(args[at]) for at in wanted],
        [tensors.value(results[at]) for at in signature.differentiable],
        saved,
        traced,
        only_once=tensors.grad_mode_uses != grad_mode_uses,
    )
    for each in dirty:
        tensors.before_write(each, tracked=True)
    return values


def _apply_hook(hook: Callable[[torch.Tensor], Gradient], grad: torch.Tensor) -> torch.Tensor:
    changed = hook(grad)
    return grad if changed is None else changed


class HookHandle:
    """The epilogue cannot make this again, so a hook whose handle is kept is added natively."""

    def __init__(self, real: Any, entries: list[Any]) -> None:
        self.real = real
        self.entries, self.entry = entries, entries[-1]  # The trace's nodes, or the effects.

    def remove(self) -> None:
        """While tracing, `remove_hook` runs in its place."""
        self.real.remove()


@instead_of("torch._tensor", "Tensor.register_hook")
def register_hook(capture: Capture, function: Any, tensor: torch.Tensor, hook: Any) -> Any:
    if not tensor.requires_grad:
        return native(function, tensor, hook)  # It raises.
    tensors, effects = capture.tensors, capture.side_effects
    if capture.sources.knows(tensor):
        if tensors.known_value(tensor) in tensors.rewritten:
            raise GraphBreak("the program registers a hook on an input that it has written to")
        handle = HookHandle(effects.perform(function, tensor, hook), effects.deferred)
    else:
        capture.origins.update()
        ops.state.gradient_hook(tensors.value(tensor), tensors.add_box(_apply_hook, hook))
        capture.stack.progress += 1
        handle = HookHandle(call_untraced(capture, function, tensor, hook), tensors.builder.nodes)
    capture.breaks.note_made(handle)
    return handle


@instead_of(__name__, "HookHandle.remove")
def remove_hook(capture: Capture, function: Any, handle: HookHandle) -> None:
    capture.stack.progress += 1
    handle.remove()
    handle.entries[:] = [each for each in handle.entries if each is not handle.entry]
