"""Clearing gradients, which needs no guard on the old ones and frees them at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import emit
from thunderlab.ops.differentiation import DROP_GRADIENTS

_GRAD = vars(_torch.TensorBase)["grad"]
_WORTH_FREEING = 1 << 20  # Bytes. No kernel reaches across the node that frees them.


class _Cleared(RuleState):
    """The tensors whose old gradients wait to be freed, as a loop clears small ones one by one."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.names: list[str] = []
        self.nbytes = 0


def _clear_groups(optimizer: Any) -> None:
    _clear([p for group in optimizer.param_groups for p in group["params"]])


def _clear_module(module: Any) -> None:
    _clear(list(module.parameters()))


def _clear(parameters: list[torch.Tensor]) -> None:
    for each in parameters:
        each.grad = None


@instead_of("torch.optim.optimizer", "Optimizer.zero_grad")
@instead_of("torch.nn.modules.module", "Module.zero_grad")
def zero_grad(capture: Capture, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch asks whether there is a gradient, so the first step would differ from the rest."""
    is_module = isinstance(owner, torch.nn.Module)
    is_replica = is_module and capture.optional_attribute(owner, "_is_replica") is True
    sets_to_none = (*args, *kwargs.items()) in ((), (True,), (("set_to_none", True),))
    if is_replica or not sets_to_none:
        return enter(capture, function, (owner, *args), kwargs)
    clear: Any = _clear_module if is_module else _clear_groups
    return enter(capture, clear, (owner,), {})


@instead_of(__name__, "_clear")
def clear_parameters(capture: Capture, function: Any, parameters: list[Any]) -> Any:
    if any(type(each) not in TENSORS for each in parameters):
        return enter(capture, function, (parameters,), {})
    return clear_gradients(capture, parameters)


def clear_gradients(capture: Capture, tensors: Sequence[torch.Tensor]) -> None:
    """The epilogue comes too late to free the last step's gradients, so the trace does that.

    That is safe for those that the call has not read: if the program fails later, the call starts
    again, takes the same path as far as here, and clears them anyway.
    """
    sources, guards = capture.sources, capture.guards
    outside = (source for source in map(sources.source, tensors) if source is not None)
    unread = [each for each in outside if "grad" not in each.reads and "grad" not in each.written]
    cleared = capture.state(_Cleared)
    cleared.names += [each.name for each in unread]
    cleared.nbytes += sum(each.value.nbytes for each in unread)
    if cleared.nbytes >= _WORTH_FREEING:
        name = guards.fetch(f"[{', '.join(cleared.names)}]", "parameters")
        cleared.names, cleared.nbytes = [], 0
        capture.origins.update()
        emit(DROP_GRADIENTS, (capture.tensors.add_input([], name, "parameters"),), None)
    for tensor in tensors:
        capture.side_effects.set_slot(tensor, _GRAD, None)
