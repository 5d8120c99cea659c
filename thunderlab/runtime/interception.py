"""While Python runs natively on this thread, each outermost module call is compiled by itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.guards.torch_modes import autocast_nesting
from thunderlab.integrations.optimizers import divert_optimizers
from thunderlab.transforms.registry import name_of
from thunderlab.util.paths import OUR_FOLDER

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import Options

ModuleCall = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    handler: ModuleCall | None = None
    exempt: object = None
    # With `through_checkpoints`: the saved-tensor hooks at the start, and whether they recompute.
    checkpoints: tuple[Any, bool] | None = None


_state = _ThreadState()
_lock = threading.Lock()
_users = 0


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback as eager would give it. One that ends in thunderlab keeps that end."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    is_at_end = True
    for entry in reversed(entries):
        is_ours = entry.tb_frame.f_code.co_filename.startswith(OUR_FOLDER)
        is_at_end &= is_ours
        if is_at_end or not is_ours:
            entry.tb_next, traceback = traceback, entry
    return traceback


def _divert(handler: ModuleCall, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        with compiling_modules(None):
            return handler(module, args, kwargs)
    except Exception as error:
        error.__traceback__ = without_our_frames(error.__traceback__)
        raise


class _Diversion:
    """Stands in for `Module._compiled_call_impl`, which every module call consults."""

    def __get__(self, module: torch.nn.Module | None, owner: type) -> Any:
        handler = _state.handler
        if handler is None or module is None or module is _state.exempt:
            return None
        # A checkpoint runs the call again later, maybe undiverted, and expects it to save the same.
        if (pack := _pack_hook()) is not None and not _will_divert_again(pack, handler):
            return None
        return functools.partial(_divert, handler, module)


def _pack_hook() -> Any:
    hooks = _torch.top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def overrides_autocast(options: Options) -> bool:
    """Whether native code is in a `torch.autocast(enabled=False)`, against that transform.

    A checkpoint opens such a block for its recomputation, which must compile as its first run did.
    """
    return (
        bool(options.transforms)
        and any(name_of(each) == "autocast" for each in options.transforms)
        and autocast_nesting() > 0
        and not _torch.is_any_autocast_enabled()
        and _pack_hook() is None
    )


class _Recomputation:
    def __init__(self, recompute: Callable[..., Any], handler: ModuleCall) -> None:
        self._recompute, self._handler = recompute, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with compiling_modules(self._handler):
            _state.checkpoints = _pack_hook(), True
            return self._recompute(*args, **kwargs)


def _will_divert_again(pack: Any, handler: ModuleCall) -> bool:
    """Have the checkpoint that set this hook recompute with the same handler, if it can."""
    if _state.checkpoints is None:
        return False
    at_start, is_recomputing = _state.checkpoints
    if pack is at_start:
        return is_recomputing
    for cell in getattr(pack, "__closure__", None) or ():
        if type(frame := cell.cell_contents).__name__ == "_CheckpointFrame":
            if type(frame.recompute_fn) is not _Recomputation:
                frame.recompute_fn = _Recomputation(frame.recompute_fn, handler)
            return True
    return False


def _count_user(step: int) -> None:
    global _users
    with _lock:
        _users += step
        if _users == max(step, 0):
            torch.nn.Module._compiled_call_impl = _Diversion() if _users else None  # type: ignore[assignment]
            divert_optimizers(bool(_users))


@contextmanager
def compiling_modules(
    handler: ModuleCall | None, *, exempt: object = None, through_checkpoints: bool = False
) -> Iterator[None]:
    """Hand module calls to `handler`, or to nobody, except the calls of `exempt` itself."""
    before = _state.handler, _state.exempt, _state.checkpoints
    if handler is not None:
        _count_user(+1)
    try:
        _state.handler, _state.exempt = handler, exempt
        _state.checkpoints = (_pack_hook(), False) if through_checkpoints else None
        yield
    finally:
        _state.handler, _state.exempt, _state.checkpoints = before
        if handler is not None:
            _count_user(-1)
