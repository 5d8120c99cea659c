"""The executors by name, and the order in which they are asked."""

from __future__ import annotations

import os
from collections.abc import Iterable

from thunderlab.executors.base import Executor
from thunderlab.util.registry import DEFAULT, Registry

NAMES = ("gemm", "c", "nvfuser", "triton", "inductor", "cudagraphs", "torch")
_DEFAULT = ("gemm", "c", "nvfuser", "triton", "torch")

EXECUTORS = Registry(
    "executor", Executor, {name: f"thunderlab.executors.{name}:EXECUTOR" for name in NAMES}
)


def executor_named(name: str) -> Executor:
    return EXECUTORS[name]


def all_executors() -> dict[str, Executor]:
    return EXECUTORS.all()


def default_executors() -> tuple[str, ...]:
    """Those named in `THUNDERLAB_EXECUTORS`, or else all that need no opting in."""
    setting = os.environ.get("THUNDERLAB_EXECUTORS", "")
    if not setting.strip():
        return _DEFAULT
    try:
        return resolve(setting, _DEFAULT)
    except ValueError as error:
        raise ValueError(f"THUNDERLAB_EXECUTORS: {error}") from None


def resolve(
    names: Iterable[str | Executor] | str | None, default: tuple[str, ...] | None = None
) -> tuple[str, ...]:
    """Checked names, without repeats. A string is split at its commas.

    "default" stands for the default ones. "torch" comes last,
    and "cudagraphs" just before it, as it wraps the others' kernels.
    """
    if names is None:
        return default_executors()
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    chosen: list[str] = []
    for name in (each.name if isinstance(each, Executor) else each for each in names):
        if name == DEFAULT:
            chosen += default or default_executors()
        else:
            EXECUTORS.require(name)
            chosen.append(name)
    first = dict.fromkeys(name for name in chosen if name not in ("cudagraphs", "torch"))
    return (*first, *(["cudagraphs"] if "cudagraphs" in chosen else []), "torch")
