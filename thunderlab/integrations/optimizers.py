"""While Python runs natively, the arithmetic of torch's SGD, Adam and AdamW is compiled by itself.

Each `step` gathers a parameter group's tensors and hands them to one function. Only that function
is diverted, so closures, hooks, schedulers and the state's layout stay torch's own.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from thunderlab.capture import is_capturing
from thunderlab.executors import native

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import Options

_MAX_PARAMETER_SETS = 2  # more would mean that gradients come and go, as with routed experts
_SHARE_OF_MEMORY = 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OWN_WAYS = ("fused", "capturable", "differentiable", "has_sparse_grad")


class GroupStep(torch.nn.Module):
    """One parameter group's step, as a module, since those are what is compiled by itself."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__()
        self._call_impl = function  # type: ignore[method-assign]
        self.parameter_sets: list[list[int]] = []

    def admits(self, params: Sequence[torch.Tensor]) -> bool:
        """Not the first step, which may be the only one, and which starts SGD's momentum."""
        chosen = list(map(id, params))
        if chosen in self.parameter_sets:
            return True
        if len(self.parameter_sets) < _MAX_PARAMETER_SETS and _leave_room_to_capture(params):
            self.parameter_sets.append(chosen)
        return False


class AdamStep(GroupStep):
    pass


class SGDStep(GroupStep):
    pass


STEP_NAMES = (AdamStep.__name__, SGDStep.__name__)


def stays_native(module: torch.nn.Module, options: Options) -> bool:
    """The user's transforms are meant for the model, and only `c` makes a step faster."""
    return isinstance(module, GroupStep) and (
        bool(options.transforms)
        or "c" not in options.executors
        or bool(native.unavailable_reason())
    )


def _leave_room_to_capture(params: Sequence[torch.Tensor]) -> bool:
    """Capture keeps a copy of the parameters and the state, to undo its own step."""
    return sum(each.nbytes for each in params) <= native.memory_limit() // _SHARE_OF_MEMORY


def _suits(params: Any, kwargs: dict[str, Any]) -> bool:
    return (
        type(params) is list
        and bool(params)
        and not any(map(kwargs.get, _OWN_WAYS))
        and all(each is None or isinstance(each, int | float) for each in kwargs.values())
        and all(type(p) is torch.nn.Parameter and p.is_cpu and p.dtype in _DTYPES for p in params)
    )


class _Diversion:
    """Stands in for one of torch's functions while some thread compiles modules by themselves."""

    def __init__(self, name: str, kind: type[GroupStep]) -> None:
        self._names, self._name = vars(sys.modules[f"torch.optim.{name}"]), name
        self._kind = kind
        self._steps = WeakIdKeyDictionary()  # by parameter
        self._original: Any = None
        self._diverted: Any = None

    def set(self, is_on: bool) -> None:
        present = self._names[self._name]
        if present is not self._diverted and present is not self._original:
            self._original, self._diverted = present, self._wrap(present)
        self._names[self._name] = self._diverted if is_on else self._original

    def _step_for(self, params: Sequence[torch.Tensor]) -> GroupStep:
        step = self._steps.get(params[0])
        if step is None or list(map(id, params)) not in step.parameter_sets:
            known = (self._steps[each] for each in params if each in self._steps)
            step = next(known, None) or self._kind(self._original)
            self._steps.update((each, step) for each in params)
        return step  # type: ignore[no-any-return]

    def _wrap(self, original: Any) -> Any:
        @functools.wraps(original)
        def diverted(params: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and not is_capturing() and _suits(params, kwargs):
                step = self._step_for(params)
                if (call := step._compiled_call_impl) is not None and step.admits(params):
                    # NumPy's floats, which a schedule may give, would count as constants.
                    floats = {key: float(x) for key, x in kwargs.items() if isinstance(x, float)}
                    return call(params, *args, **kwargs | floats)
            return original(params, *args, **kwargs)

        return diverted


_DIVERSIONS = (_Diversion("adam", AdamStep), _Diversion("sgd", SGDStep))


def divert_optimizers(is_on: bool) -> None:
    for diversion in _DIVERSIONS:
        diversion.set(is_on)
