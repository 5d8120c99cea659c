"""Choices that are made by timing, once for a machine, and kept on disk.

Each choice rounds in its own way. So under `torch.use_deterministic_algorithms` a back end asks
for none, and runs what it would run without any timing. It tests that in every call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from thunderlab import _torch
from thunderlab.executors.native import cache, finish_early_builds
from thunderlab.util.dependencies import depend_on

Choice = TypeVar("Choice")

is_deterministic: Callable[[], bool] = _torch.get_deterministic_algorithms
_choices: dict[str, str] = {}


def _recall(name: str) -> str | None:
    if name not in _choices and (stored := cache.read(name)) is not None:
        _choices[name] = stored.decode()
    return _choices.get(name)


class AutotuneRecord:
    """One choice. `key` holds all that the timings depend on."""

    def __init__(self, *key: str) -> None:
        self._name = f"autotune/{cache.digest(*key)}"

    def recall(self) -> str | None:
        """After None, the caller times the candidates."""
        if (choice := _recall(self._name)) is None:
            finish_early_builds()
        else:
            depend_on(_recall, self._name, choice)
        return choice

    def remember(self, choice: str, *, on_disk: bool = True) -> None:
        _choices[self._name] = choice
        depend_on(_recall, self._name, choice)
        if on_disk:
            cache.write(self._name, choice.encode())


def fastest_of(seconds: Mapping[Choice, float], default: Choice, margin: float) -> Choice:
    """`default`, unless another is faster by the factor `margin`."""
    return min(seconds, key=lambda each: seconds[each] * (1 if each == default else margin))
