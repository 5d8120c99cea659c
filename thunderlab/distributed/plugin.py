"""Joins the collectives' log, the ranks' agreement and FSDP2 to the runtime's hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import thunderlab.distributed.capture  # noqa: F401
from thunderlab.distributed import activity, agreement, checkpoints, sharded
from thunderlab.runtime import hooks

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction


class _InWorld:
    """Wraps a function's calls in a process group: each is logged, and kept in step with others."""

    def __init__(self, log: activity.Log) -> None:
        self.log = log

    def around_call(self, function: CompiledFunction, call: Callable[..., Any], *args: Any) -> Any:
        name = function.name
        run = functools.partial(self.log.run, name, function.key, call, *args)
        if self.log.world_size == 1:
            return run()
        run = functools.partial(agreement.around_call, name, run)
        return checkpoints.around_call(name, run, args[:3])

    def note_compiling(self) -> None:
        self.log.note_compiling()


def _wrapper_of(function: CompiledFunction) -> _InWorld | None:
    return next((each for each in function.wrappers if isinstance(each, _InWorld)), None)


def log_of(function: CompiledFunction) -> activity.Log | None:
    """None unless it has been called in a process group."""
    return None if (wrapper := _wrapper_of(function)) is None else wrapper.log


def _call_wrapper(function: CompiledFunction) -> _InWorld | None:
    log, present = activity.join(function), _wrapper_of(function)
    return present if log is None or log is log_of(function) else _InWorld(log)


hooks.call_wrappers.append(_call_wrapper)
hooks.module_runners.append(sharded.runner_for)
hooks.module_aliases.append(sharded.share_fsdp_state)
