"""The executors by name, and the order in which they are asked."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from thunderlab.executors.base import Executor
from thunderlab.ir import Node
from thunderlab.util.registry import DEFAULT, Registry

_ATTENTION = ("sdpa_cudnn", "sdpa_flash", "sdpa_efficient")
NAMES = ("gemm", "c", "nvfuser", "triton", "inductor", *_ATTENTION, "cudagraphs", "torch")
_DEFAULT = ("gemm", "c", "nvfuser", "triton", "torch")

_PLACES = {name: f"thunderlab.executors.{name}:EXECUTOR" for name in NAMES}
_PLACES |= {name: f"thunderlab.executors.sdpa:{name}" for name in _ATTENTION}
EXECUTORS = Registry("executor", Executor, _PLACES)
_SKIP = re.compile(r"(.+)-[0-9a-f]{8}")


def skip_of(name: object) -> str | None:
    """For "c-3f9a1c08", which names a region that an executor skips, that executor's name."""
    match = _SKIP.fullmatch(name) if isinstance(name, str) else None
    return match[1] if match else None


def executor_named(name: str) -> Executor:
    return EXECUTORS[name]


def anticipate(names: Iterable[str], node: Node) -> None:
    """Only ours are asked, as no code of the user's may run in the middle of capture."""
    for name in names:
        if name in NAMES:
            EXECUTORS[name].anticipate(node)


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

    "default" stands for the default ones. Skipped regions come first, "torch" last,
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
            EXECUTORS.require(skip_of(name) or name)
            chosen.append(name)
    first = dict.fromkeys(name for name in chosen if name not in ("cudagraphs", "torch"))
    ordered = *sorted(filter(skip_of, first)), *(name for name in first if not skip_of(name))
    return (*ordered, *(["cudagraphs"] if "cudagraphs" in chosen else []), "torch")
