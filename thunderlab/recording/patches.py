"""The hooks in torch through which a recorder sees loaders, backward passes and optimizers.

They are there only while some thread records, and do nothing on the other threads.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from thunderlab.capture import is_capturing
from thunderlab.runtime import usage
from thunderlab.runtime.interception import without_our_frames

# Where each function is, and the recorder's method that runs it.
_PATCHED = (
    (dataloader.DataLoader, "__iter__", "around_loading"),
    (dataloader._BaseDataLoaderIter, "__next__", "around_loading"),
    (torch.autograd, "_engine_run_backward", "around_backward"),
    (torch.amp.GradScaler, "scale", "around_scaling"),
    (torch.amp.GradScaler, "update", "around_rescaling"),
    (torch.cuda, "synchronize", "around_waiting"),
    (torch.cuda.Stream, "synchronize", "around_waiting"),
    (torch.cuda.Event, "synchronize", "around_waiting"),
)

_lock = threading.Lock()
_users = 0
_installed = ExitStack()


def _recorder() -> Any:
    """None while a compiler reads these hooks, so that they leave nothing in its trace."""
    return None if torch.compiler.is_compiling() or is_capturing() else usage.thread.observer


@functools.cache
def _observed(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    """Cached, so that a guard on the function holds from one run to the next."""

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


def _put_back(owner: Any, name: str, original: Any, observed: Any) -> None:
    """Unless somebody has patched it since. Ours, inside theirs, then passes calls on."""
    if vars(owner)[name] is observed:
        setattr(owner, name, original)


def _install() -> None:
    for owner, name, method in _PATCHED:
        original = vars(owner)[name]
        setattr(owner, name, observed := _observed(original, method))
        _installed.callback(_put_back, owner, name, original, observed)
    _installed.enter_context(optimizers.register_optimizer_step_pre_hook(_step_starts))
    _installed.enter_context(optimizers.register_optimizer_step_post_hook(_step_ends))


@contextmanager
def installed() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _installed.close()
