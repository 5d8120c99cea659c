"""A function that can be replaced while generated code holds it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Trampoline(functools.partial[Any]):
    """Calls `func`, without the cost of a Python frame."""

    def to(self, run: Callable[..., Any]) -> None:
        vars(self).setdefault("earlier", []).append(self.func)  # It may still be running.
        self.__setstate__((run, (), {}, vars(self)))  # type: ignore[attr-defined]
