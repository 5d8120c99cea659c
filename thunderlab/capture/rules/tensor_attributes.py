"""The attributes that tensors keep in C."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.training.optimizer_rules import clear_gradients
from thunderlab.ir import emit

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_HISTORY = ("is_leaf", "grad_fn", "retains_grad", "_base", "_version", "output_nr")
_GRADIENT = ("grad", "_grad")
_REQUIRES_GRAD = vars(_torch.TensorBase)["requires_grad"]
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks", "_cdata")


def get(capture: Capture, tensor: torch.Tensor, name: str) -> Any:
    if name in _HOOKS:
        raise GraphBreak(f"the program reads `{name}` of a tensor")
    if name in _GRADIENT:
        return capture.sources.c_attribute(tensor, "grad")
    if name in _HISTORY:
        capture.tensors.guard_base_of(tensor, "is_leaf" if name == "grad_fn" else name)
    if name in ("shape", "nbytes") and (form := capture.sizes.symbolic_type(tensor)):
        if name == "nbytes":
            return capture.numbers.of_size(form.nbytes)
        return VaryingShape(map(capture.numbers.of_size, form.shape))
    found = native(getattr, tensor, name)
    if name == "data":
        capture.tensors.through_data.add(capture.tensors.value(found))
    return found


def assign(capture: Capture, tensor: torch.Tensor, descriptor: Any, value: Any) -> None:
    name = descriptor.__name__
    if name in _GRADIENT and value is None:
        clear_gradients(capture, [tensor])
    elif name in _GRADIENT:
        capture.side_effects.set_slot(tensor, vars(_torch.TensorBase)["grad"], value)
    elif name == "data" and _is_same_memory(capture, tensor, value):
        return  # As after `p.data -= step`, and in `module.to` when nothing has to move.
    elif name == "requires_grad":
        set_requires_grad(capture, tensor, value)
    else:
        raise GraphBreak(f"the program sets `{name}` of a tensor")


def _is_same_memory(capture: Capture, tensor: torch.Tensor, other: Any) -> bool:
    if not isinstance(other, torch.Tensor):
        return False
    own, chain = capture.tensors.value(tensor), view_chain(capture.tensors.value(other))
    return own in chain and all(
        v.producer and v.producer.op is ops.detach for v in chain[: chain.index(own)]
    )


def retain_grad(capture: Capture, tensor: torch.Tensor) -> None:
    """A result gets the whole of its gradient, so the epilogue can ask for it to be kept."""
    if not tensor.requires_grad:
        native(tensor.retain_grad)  # It raises.
    value = capture.tensors.value(tensor)
    if value in capture.tensors.rewritten:
        raise GraphBreak("the program calls `retain_grad` on an input that it has written to")
    if view_chain(value)[-1] is not value:
        raise GraphBreak("the program calls `retain_grad` on a view")
    if value not in capture.tensors.new_leaves:
        capture.side_effects.perform(torch.Tensor.retain_grad, tensor)


def anchor(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device, requires_grad=True)


def _can_toggle(capture: Capture, tensor: torch.Tensor) -> bool:
    """An input is differentiable in the whole trace, and detached where it needs no gradient.

    That comes too late for the uses so far of one that has needed none.
    """
    value = capture.tensors.known_value(tensor)
    is_in_time = value is None or tensor.requires_grad or value in capture.tensors.toggled
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    if not (is_in_time and is_inexact) or tensor.is_inference() or capture.earlier is not None:
        return False
    return bool(capture.sources.c_attribute(tensor, "is_leaf"))


def set_requires_grad(
    capture: Capture, tensor: torch.Tensor, requires_grad: bool = True
) -> torch.Tensor:
    """A trace has no leaves of its own, so a new one becomes itself minus a zero that is a leaf."""
    tensors, sources = capture.tensors, capture.sources
    if requires_grad == tensor.requires_grad:
        capture.tensors.guard_base_of(tensor, "is_leaf")
        return native(torch.Tensor.requires_grad_, tensor, requires_grad)  # type: ignore[no-any-return]
    if sources.knows(tensor) and _can_toggle(capture, tensor):
        tensors.toggled.add(tensors.value(tensor))
        tensors.keep_as_given(tensor)
        capture.side_effects.set_slot(tensor, _REQUIRES_GRAD, requires_grad)
        return tensor
    if sources.knows(tensor) or not requires_grad or torch.is_inference_mode_enabled():
        raise GraphBreak(
            "the program changes `requires_grad` of a tensor",
            "Set it before the call, on a tensor that is passed in.",
        )
    before = tensors.value(tensor)
    capture.stack.progress += 1
    with tensors.paused():
        native(torch.Tensor.requires_grad_, tensor)
        zero = anchor(tensor.dtype, tensor.device)
    make, *options = map(sources.constant, (anchor, tensor.dtype, tensor.device))
    sources.read(zero, f"{make}({', '.join(options)})", "anchor")
    capture.origins.update()
    leaf = emit(ops.sub, (ops.detach(before), tensors.value(zero)), before.type)
    base = view_chain(before)[-1]
    others = (tensors.value(each) for each in tensors.alive() if each is not tensor)
    if base in tensors.inputs or any(view_chain(each)[-1] is base for each in others):
        tensors.frozen.update((base, leaf))
    tensors.new_leaves.add(leaf)
    capture.breaks.note_made(leaf)
    tensors.bind(tensor, leaf)
    return tensor
