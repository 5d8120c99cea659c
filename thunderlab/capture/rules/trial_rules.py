"""NumPy and questions about files, inside the trial of a cached function.

No trace can hold these calls. But a cached function runs natively in the end, and its trial only
has to show that it has no effects. So those that have none run natively in the trial too.
"""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy
import torch

from thunderlab import ops
from thunderlab.capture.context import Capture
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.guards.raw_reads import contents
from thunderlab.capture.rules import torch_calls
from thunderlab.capture.vm.atoms import BOUND_C_METHODS, C_METHODS, is_constant

_NUMPY = """
    all any arange argmax argmin argsort array array_equal asarray ascontiguousarray bartlett
    blackman broadcast_to clip concatenate convolve cumprod cumsum diag diff dot einsum empty
    expand_dims eye flip full full_like geomspace hamming hanning hstack identity indices interp
    kaiser kron linspace logspace max mean meshgrid min nonzero ones ones_like outer pad prod repeat
    reshape roll round searchsorted sinc sort squeeze stack std sum tile transpose tri tril
    tril_indices triu triu_indices unique vstack where zeros zeros_like
"""
_WITHOUT_EFFECTS = [
    *(getattr(numpy, name) for name in _NUMPY.split()),
    numpy.fft.fft, numpy.fft.fftfreq, numpy.fft.rfft, numpy.fft.rfftfreq,
    numpy.linalg.inv, numpy.linalg.norm, numpy.linalg.pinv, numpy.linalg.solve,
    os.cpu_count, os.getcwd, os.listdir, os.path.abspath, os.path.exists, os.path.isdir,
    os.path.isfile, os.path.realpath, pathlib.Path.exists, pathlib.Path.is_dir,
    pathlib.Path.is_file,
]  # fmt: skip
_IDS = frozenset(map(id, _WITHOUT_EFFECTS))  # Not every callable can be hashed.
_METHODS_WITH_EFFECTS = ("dump", "tofile")
_PATH = type(pathlib.Path())


def find_trial_rule(function: Any) -> Callable[..., Any] | None:
    kind = type(function)
    if id(function) in _IDS or kind is numpy.ufunc:
        return _run_natively
    if function is torch.from_numpy or function is torch.tensor or function is torch.as_tensor:
        return _make_tensor
    is_method = (kind in C_METHODS and function.__objclass__ is numpy.ndarray) or (
        kind in BOUND_C_METHODS and type(function.__self__) is numpy.ndarray
    )
    return _run_natively if is_method and function.__name__ not in _METHODS_WITH_EFFECTS else None


def _is_plain(trial: Capture, value: Any) -> bool:
    """Whether it is data that native code can neither call nor change for anyone else."""
    kind = type(value)
    if kind in (tuple, list):
        trial.sources.touch(value)
        return all(_is_plain(trial, each) for each in contents(value))
    if kind is numpy.ndarray:
        return not trial.sources.knows(value) and _is_own_memory(trial, value)
    if kind is type:
        return value in (bool, int, float, complex) or issubclass(value, numpy.generic)
    return is_constant(value) or kind is _PATH or issubclass(kind, numpy.dtype)


def _is_own_memory(trial: Capture, array: Any) -> bool:
    return not array.dtype.hasobject and (array.base is None or _is_plain(trial, array.base))


def _run_natively(trial: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = function.__self__ if type(function) in BOUND_C_METHODS else None
    arrays = [owner] if type(owner) is numpy.ndarray else []
    if not _is_plain(trial, (*arrays, *args, *kwargs.values())):
        raise GraphBreak(f"`{function.__name__}` is given a tensor, or an object from outside")
    # A warning would come twice: now, and when the function really runs.
    with numpy.errstate(divide="call", over="call", invalid="call", call=_refuse_warning):
        return call_untraced(trial, function, *args, **kwargs)


def _refuse_warning(problem: str, flag: int) -> None:
    raise GraphBreak(f"NumPy warns of {problem}")


def _make_tensor(trial: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or type(args[0]) is not numpy.ndarray:
        return torch_calls.call_function(trial, function, args, kwargs)
    tensor = _run_natively(trial, function, *args, **kwargs)
    with trial.tensors.paused():
        copy = tensor.detach().clone()
    trial.tensors.bind(tensor, ops.constant(copy))
    return tensor
