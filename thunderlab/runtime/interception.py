"""While Python runs natively on this thread, each outermost module call is compiled by itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.capture.guards.thread_modes import autocast_nesting
from thunderlab.runtime import hooks, patches
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.transforms.registry import name_of
from thunderlab.util.paths import OUR_FOLDER

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import Options


class Callee(NamedTuple):
    """Something that native code calls and that is compiled by itself: a module or an optimizer."""

    owner: Any  # Its compilations live as long as this does.
    function: Callable[..., Any]
    name: str
    phase: str | None = None  # See `hooks.call_phases`.
    is_optimizer: bool = False
    suits: Callable[[Options], bool] = lambda options: True  # If not, it is left native.


Handler = Callable[[Callee, Args, Kwargs], Any]


class _ThreadState(threading.local):
    handler: Handler | None = None
    exempt: object = None
    # With `through_checkpoints`: the saved-tensor hooks at the start, and whether they recompute.
    checkpoints: tuple[Any, bool] | None = None


_state = _ThreadState()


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


def current_handler() -> Handler | None:
    """Who compiles what this thread calls now."""
    if (handler := _state.handler) is None:
        return None
    # A checkpoint runs the call again later, maybe natively, and expects it to save the same.
    if (pack := _pack_hook()) is not None and not _will_intercept_again(pack, handler):
        return None
    return handler


def hand_over(handler: Handler, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
    try:
        with compiling_modules(None):
            return handler(callee, args, kwargs)
    except Exception as error:
        error.__traceback__ = without_our_frames(error.__traceback__)
        raise


def _call_module(handler: Handler, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    phase = hooks.first_answer(hooks.call_phases, module, args, kwargs)
    name = f"{type(module).__name__} {phase}" if phase else type(module).__name__
    try:
        return hand_over(handler, Callee(module, module._call_impl, name, phase), args, kwargs)
    except Exception as error:  # This frame has joined the traceback since.
        error.__traceback__ = without_our_frames(error.__traceback__)
        raise


class _Interceptor:
    """As `Module._compiled_call_impl`, it is None for each call that is left alone."""

    def __get__(self, module: torch.nn.Module | None, owner: type) -> Any:
        if module is None or module is _state.exempt or (handler := current_handler()) is None:
            return None
        return functools.partial(_call_module, handler, module)


_module_calls = patches.module_calls(_Interceptor())


def _pack_hook() -> Any:
    pair = _torch.top_saved_tensors_default_hooks(True)
    return None if pair is None else pair[0]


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
    def __init__(self, recompute: Callable[..., Any], handler: Handler) -> None:
        self._recompute, self._handler = recompute, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with compiling_modules(self._handler):
            _state.checkpoints = _pack_hook(), True
            return self._recompute(*args, **kwargs)


def _will_intercept_again(pack: Any, handler: Handler) -> bool:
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


def _hold_patches() -> ExitStack:
    with ExitStack() as held:
        for patch in (_module_calls, *hooks.interception_patches):
            held.enter_context(patch)
        return held.pop_all()


@contextmanager
def compiling_modules(
    handler: Handler | None, *, exempt: object = None, through_checkpoints: bool = False
) -> Iterator[None]:
    """Hand module calls to `handler`, or to nobody, except the calls of `exempt` itself."""
    before = _state.handler, _state.exempt, _state.checkpoints
    held = None if handler is None else _hold_patches()
    try:
        _state.handler, _state.exempt = handler, exempt
        _state.checkpoints = (_pack_hook(), False) if through_checkpoints else None
        yield
    finally:
        _state.handler, _state.exempt, _state.checkpoints = before
        if held is not None:
            held.close()
