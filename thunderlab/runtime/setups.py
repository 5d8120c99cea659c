"""What a captured trace is compiled with: all that the viewer's switches change."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from thunderlab.executors.base import Executor
from thunderlab.executors.registry import executor_named, resolve, skip_of
from thunderlab.executors.skipping import with_skips
from thunderlab.ir import Trace
from thunderlab.transforms.registry import Choice, resolve_transforms, transform_for


@dataclass(frozen=True)
class Setup:
    """It holds the definitions beside their names, so it differs once one has been replaced.

    `early_steps` run before gradients are taken: the transforms, then the executors' markings.
    """

    executors: tuple[str, ...]
    transforms: tuple[Choice, ...]
    unfused: frozenset[int]
    available: tuple[Executor, ...]
    early_steps: tuple[Callable[[Trace], Trace], ...]

    @classmethod
    def of(
        cls, executors: Iterable[str] | None, transforms: Iterable[Choice], unfused: Iterable[int]
    ) -> Setup:
        names, choices = resolve(executors), resolve_transforms(transforms)
        named = (executor_named(name) for name in names if not skip_of(name))
        available = tuple(with_skips(e, names) for e in named if not e.unavailable_reason())
        markings = (each.marking for each in available if each.marking is not None)
        steps: tuple[Any, ...] = (*map(transform_for, choices), *markings)
        return cls(names, choices, frozenset(unfused), available, steps)
