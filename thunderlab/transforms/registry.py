"""The transforms by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from thunderlab.ir import Trace
from thunderlab.transforms.base import Transform
from thunderlab.util.registry import Registry

# A registered transform is held by name, so that a new definition takes its place.
Choice: TypeAlias = str | Callable[[Trace], Trace]

_BUILT_IN = {
    name: f"thunderlab.transforms.{name}:TRANSFORM"
    for name in ("autocast", "fp8", "int8", "recompute")
}

TRANSFORMS = Registry("transform", Transform, _BUILT_IN)


def name_of(choice: Choice) -> str:
    if isinstance(choice, str):
        return choice
    name = getattr(choice, "name", None) or getattr(choice, "__name__", type(choice).__name__)
    return str(name)


def transform_for(choice: Choice) -> Callable[[Trace], Trace]:
    return TRANSFORMS[choice] if isinstance(choice, str) else choice


def resolve_transforms(choices: Iterable[Choice] | str) -> tuple[Choice, ...]:
    """Checked choices. A string is split at its commas."""
    if isinstance(choices, str):
        choices = [name.strip() for name in choices.split(",") if name.strip()]
    resolved: list[Choice] = []
    for choice in choices:
        if isinstance(choice, str):
            TRANSFORMS.require(choice)
        elif not callable(choice):
            raise TypeError(
                "each of `transforms` must be a name, or a function from a trace to a trace"
            )
        is_registered = TRANSFORMS.loaded.get(name_of(choice)) is choice
        resolved.append(name_of(choice) if is_registered else choice)
    return tuple(resolved)
