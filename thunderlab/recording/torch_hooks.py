"""Passes on to this thread's recorder what `patches.recorded_functions` sees in torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.capture import is_capturing
from thunderlab.runtime import patches, usage
from thunderlab.runtime.interception import without_our_frames


def _recorder() -> Any:
    """None while a compiler reads these hooks, so that they leave nothing in its trace."""
    return None if torch.compiler.is_compiling() or is_capturing() else usage.thread.observer


def _observed(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (recorder := _recorder()) is None:
            return original(*args, **kwargs)
        try:
            return getattr(recorder, method)(original, args, kwargs)
        except Exception as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    return observed


def _step_starts(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if (recorder := _recorder()) is None:
        return None
    return recorder.optimizer_starts(optimizer, args, kwargs, sys._getframe(1))


def _step_ends(optimizer: Any, args: Any, kwargs: Any) -> None:
    if (recorder := _recorder()) is not None:
        recorder.optimizer_ends(optimizer, sys._getframe(1))


patch = patches.recorded_functions(_observed, _step_starts, _step_ends)
