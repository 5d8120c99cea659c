"""While Python runs natively, the arithmetic of torch's SGD, Adam and AdamW is compiled by itself.

Each `step` gathers a parameter group's tensors and hands them to one function. Only that function
is intercepted, so closures, hooks, schedulers and the state's layout stay torch's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from thunderlab.capture import is_capturing
from thunderlab.executors.registry import executor_named
from thunderlab.runtime import hooks, patches
from thunderlab.runtime.interception import Callee, current_handler, hand_over

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import Options

_MAX_PARAMETER_SETS = 2  # more would mean that gradients come and go, as with routed experts
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OWN_IMPLEMENTATIONS = ("fused", "capturable", "differentiable", "has_sparse_grad")


class _Group:
    """A parameter group, known by the sets of its parameters that have had gradients."""

    def __init__(self) -> None:
        self.parameter_sets: list[list[int]] = []

    def admits(self, params: Sequence[torch.Tensor]) -> bool:
        """Not the first step, which may be the only one, and which starts SGD's momentum."""
        chosen = list(map(id, params))
        if chosen in self.parameter_sets:
            return True
        if len(self.parameter_sets) < _MAX_PARAMETER_SETS:
            self.parameter_sets.append(chosen)
        return False


def _gains(executor: str, options: Options) -> bool:
    """The user's transforms are meant for the model, and one executor makes a step faster."""
    is_chosen = not options.transforms and executor in options.executors
    return is_chosen and not executor_named(executor).unavailable_reason()


def _suits(params: Any, kwargs: dict[str, Any]) -> bool:
    return (
        type(params) is list
        and bool(params)
        and not any(map(kwargs.get, _OWN_IMPLEMENTATIONS))
        and all(each is None or isinstance(each, int | float) for each in kwargs.values())
        and all(type(p) is torch.nn.Parameter and p.dtype in _DTYPES for p in params)
        and (all(p.is_cpu for p in params) or all(p.is_cuda for p in params))
    )


def _group_of(params: Sequence[torch.Tensor], groups: WeakIdKeyDictionary) -> _Group:
    group = groups.get(params[0])
    if group is None or list(map(id, params)) not in group.parameter_sets:
        group = next((groups[each] for each in params if each in groups), None) or _Group()
        groups.update((each, group) for each in params)
    return group  # type: ignore[no-any-return]


def _intercepted(original: Callable[..., None], optimizer: str) -> Callable[..., None]:
    groups = WeakIdKeyDictionary()  # by parameter

    @functools.wraps(original)
    def step(params: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not is_capturing() and _suits(params, kwargs):
            group = _group_of(params, groups)
            if (handler := current_handler()) is not None and group.admits(params):
                gains = functools.partial(_gains, "c" if params[0].is_cpu else "triton")
                callee = Callee(group, original, f"{optimizer}Step", is_optimizer=True, suits=gains)
                # NumPy's floats, which a schedule may give, would count as constants.
                floats = {key: float(x) for key, x in kwargs.items() if isinstance(x, float)}
                return hand_over(handler, callee, (params, *args), kwargs | floats)
        return original(params, *args, **kwargs)

    return step


hooks.interception_patches.append(patches.optimizer_functions(_intercepted))
