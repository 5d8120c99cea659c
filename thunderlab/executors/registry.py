"""The executors by name, and the order in which they are asked."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterable

from thunderlab.executors.base import Executor

NAMES = ("gemm", "c", "nvfuser", "triton", "inductor", "cudagraphs", "torch")
_DEFAULT = ("gemm", "c", "nvfuser", "triton", "torch")


@functools.cache
def executor_named(name: str) -> Executor:
    executor: Executor = importlib.import_module(f"thunderlab.executors.{name}").EXECUTOR
    return executor


def all_executors() -> dict[str, Executor]:
    return {name: executor_named(name) for name in NAMES}


def default_executors() -> tuple[str, ...]:
    """Those named in `THUNDERLAB_EXECUTORS`, or else all that need no opting in."""
    setting = os.environ.get("THUNDERLAB_EXECUTORS", "")
    if not setting.strip():
        return _DEFAULT
    try:
        return resolve(setting)
    except ValueError as error:
        raise ValueError(f"THUNDERLAB_EXECUTORS: {error}") from None


def resolve(names: Iterable[str] | str | None) -> tuple[str, ...]:
    """Checked names, without repeats. A string is split at its commas.

    "torch" comes last, and "cudagraphs" just before it, as it wraps the others' kernels.
    """
    if names is None:
        return default_executors()
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    chosen = list(names)
    for name in chosen:
        if name not in NAMES:
            raise ValueError(f"unknown executor {name!r}; the valid ones are {', '.join(NAMES)}")
    first = dict.fromkeys(name for name in chosen if name not in ("cudagraphs", "torch"))
    return (*first, *(["cudagraphs"] if "cudagraphs" in chosen else []), "torch")
