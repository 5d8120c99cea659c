"""Calling a module, reading its members, and its full backward hooks and backward pre-hooks.

Torch hangs those on the autograd nodes of two identity functions, around the module's inputs and
outputs. A trace has no such nodes, so here the identity's own backward calls what torch hung on it.
"""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.guards.sources import HOOK_TABLES
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm import attributes, calls
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.decoder import decode
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


class _Node:
    """Stands for the identity's `grad_fn`."""

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self.hook = hook


class _HookedIdentity(torch.autograd.Function):
    """Only ever interpreted, but for its backward."""

    @staticmethod
    def forward(ctx: Any, node: _Node, *tensors: torch.Tensor) -> Any:
        ctx.node = node
        ctx.forms = [(tuple(each.shape), each.dtype, each.device) for each in tensors]
        ctx.set_materialize_grads(False)  # The hook on the outputs sees None for an unused one.
        return tuple([each for each in tensors if each.requires_grad])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        remaining = iter(grads)
        arrived = [next(remaining) if needed else None for needed in ctx.needs_input_grad[1:]]
        passed_on = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(arrived, ctx.forms, strict=True)
        ]
        changed = ctx.node.hook(tuple(passed_on), tuple(arrived))
        return None, *(passed_on if changed is None else changed)


def _through_identity(register: Callable[[_Node], None], args: Any) -> Any:
    positions = [at for at, each in enumerate(args) if isinstance(each, torch.Tensor)]
    differentiable = [at for at in positions if args[at].requires_grad]
    if not (differentiable and torch.is_grad_enabled()):
        return args, None
    node, items = _Node(), list(args)
    register(node)
    results = _HookedIdentity.apply(node, *[args[at] for at in positions])
    for at, result in zip(differentiable, results, strict=True):
        items[at] = result
    return tuple(items) if type(args) is tuple else type(args)(*items), positions


@instead_of("torch.utils.hooks", "BackwardHook._apply_on_tensors")
def apply_on_tensors(capture: Capture, _: Any, hooks: Any, register: Any, args: Any) -> Any:
    return capture.call(_through_identity, (register, args))


def _id_of(handle: Any, exists: bool) -> Any:
    """Interpreted."""
    return handle.id if exists else handle.next_id


@instead_of("torch.utils.hooks", "RemovableHandle.__init__", "RemovableHandle.remove")
def _use_hook_id(capture: Capture, function: Any, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An id that has changed once is new on every call, so adding or removing runs natively."""
    if type(capture.call(_id_of, (handle, function.__name__ == "remove"))) in VARYING:
        capture.breaks.try_exit("it adds or removes a hook", insists=True)
    return enter(capture, function, (handle, *args), kwargs)


@instead_of("torch.nn.modules.module", "Module._wrapped_call_impl")
def _call_module(capture: Capture, _: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Skips `_compiled_call_impl`, where `Module.compile` and the fallback intercept calls."""
    return calls.begin(capture, attributes.get(capture, module, "_call_impl"), args, kwargs)


_GLOBAL_TABLES = tuple(f"_global{table}" for table in HOOK_TABLES)
# It asks first whether `torch.jit.trace` is on, which the guard on the modes rules out.
_READ_FIRST = {"torch", "_C", "_get_tracing_state", "_slow_forward", "forward"}


@functools.cache
def _plain_call_in(code: types.CodeType) -> int | None:
    """Where `_call_impl` calls `forward` if there are no hooks, unless it has tested more."""
    instructions = decode(code).instructions
    line = next(each.line for each in instructions if each.name == "RETURN_VALUE")
    start = next(at for at, each in enumerate(instructions) if each.line == line)
    read = {
        each.value for each in instructions[:start] if each.name in ("LOAD_ATTR", "LOAD_GLOBAL")
    }
    return start if read == {*_READ_FIRST, *HOOK_TABLES, *_GLOBAL_TABLES} else None


def _has_no_hooks(capture: Capture, function: types.FunctionType, module: Any) -> bool:
    """With the guards for that answer. False where only interpreting the tests can tell."""
    sources, kind = capture.sources, type(module)
    if type(sources.lookup(kind, "__getattribute__")) is not types.WrapperDescriptorType:
        return False
    if not isinstance(module, torch.nn.Module):
        return False
    if any(sources.lookup(kind, name) is not MISSING for name in HOOK_TABLES):
        return False
    sources.note_no_hooks(own := sources.namespace(module))
    for names, keys in ((own, HOOK_TABLES), (sources.globals_of(function), _GLOBAL_TABLES)):
        for key in keys:
            if type(table := sources.item(names, key)) is not OrderedDict or sources.length(table):
                return False
    return True


@instead_of("torch.nn.modules.module", "Module._call_impl")
def _call_forward(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without hooks, its frame begins at the call of `forward`. The tests cost as much as that."""
    frame, start = enter(capture, function, args, kwargs), _plain_call_in(function.__code__)
    if start is None or not args or not _has_no_hooks(capture, function, args[0]):
        return frame
    frame.slots[frame.slot_names.index("forward_call")] = attributes.get(
        capture, args[0], "forward"
    )
    for at, name in enumerate(frame.slot_names):
        if name in frame.code.co_cellvars:
            value = frame.slots[at]
            frame.slots[at] = types.CellType() if value is MISSING else types.CellType(value)
    frame.jump(start)
    return frame


@instead_of("torch.nn.modules.module", "Module.__getattr__")
def _member_of(capture: Capture, function: Any, module: Any, name: Any) -> Any:
    """The same reads as interpreting it, which would be much of a model's capture."""
    sources, names = capture.sources, attributes.get(capture, module, "__dict__")
    for kind in ("_parameters", "_buffers", "_modules"):
        if type(names) is not dict or type(name) is not str:
            break
        if type(table := sources.item(names, kind)) is not dict:
            break
        if (member := sources.item(table, name)) is not MISSING:
            return member
    return enter(capture, function, (module, name), {})
