"""Sizes that only the call knows, as generated Python.

A growing cache brings new sizes on every call, so nothing is remembered for a size: evaluating
the formulas costs less than looking them up. Equal layers share their code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from thunderlab.ir import current_sizes, symbols_in, text_of


class Expressions:
    """Writes the numbers in `tree` as Python, for a function that starts with `reading`."""

    def __init__(self, tree: Any) -> None:
        self._names = {symbol: f"size{at}" for at, symbol in enumerate(symbols_in(tree))}
        reads = [f"{name} = sizes[{symbol.name!r}]" for symbol, name in self._names.items()]
        self.reading = ["sizes = current_sizes()", *reads] if reads else []

    def __call__(self, numbers: Any) -> str:
        """A size, or nested tuples of sizes."""
        if isinstance(numbers, tuple | list):
            return f"({''.join(self(each) + ', ' for each in numbers)})"
        return text_of(numbers, self._names)


def generated(parameters: Sequence[str], body: Sequence[str], **bound: Any) -> Callable[..., Any]:
    """A function with these lines, which may use the names in `bound`."""
    lines = [f"def bind({', '.join(bound)}):", f"    def launch({', '.join(parameters)}):"]
    lines += [f"        {line}" for line in body]
    function: Callable[..., Any] = _binder("\n".join([*lines, "    return launch"]))(**bound)
    return function


@functools.lru_cache(maxsize=1024)
def _binder(source: str) -> Any:
    scope: dict[str, Any] = {"current_sizes": current_sizes}
    exec(compile(source, "<thunderlab gemm launcher>", "exec"), scope)
    return scope.pop("bind")


def evaluator(numbers: Sequence[Any]) -> Callable[[], Any]:
    """A function that gives nested tuples of sizes as they are in the running call."""
    text = Expressions(tuple(numbers))
    return generated([], [*text.reading, f"return {text(numbers)}"])
