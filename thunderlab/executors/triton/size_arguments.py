"""Symbolic sizes are worked out on the host, and reach a kernel as plain integer arguments."""

from __future__ import annotations

from thunderlab.executors.fusion.size_symbols import KernelSizes
from thunderlab.executors.triton.tiling import ONE_BLOCK_EACH, BlockRange
from thunderlab.ir import is_symbolic, text_of


class HostSizes:
    """Spells sizes in Python, in terms of the names that `nest_sizes` gives the symbols."""

    def __init__(self, nest_sizes: KernelSizes) -> None:
        self.nest_sizes = nest_sizes
        self._names = dict(nest_sizes.names)
        self._counts: dict[str, int] = {}

    def python(self, sizes: int | tuple[int, ...]) -> str:
        if isinstance(sizes, tuple):
            return f"({', '.join(map(self.python, sizes))}{',' * (len(sizes) == 1)})"
        return text_of(sizes, self._names)

    def reading(self) -> list[str]:
        return self.nest_sizes.reading()

    def blocks(self, span: BlockRange) -> int:
        if not is_symbolic(span.size) or span.block == 1:
            return -(-span.size // span.block)
        return self._count(f"(({self.python(span.size + span.block - 1)}) // {span.block})")

    def programs(self, span: BlockRange) -> int:
        """How many share the span in a call. None of them is without a block."""
        if not is_symbolic(span.size) or span.programs == 1:
            return span.programs
        if span.programs == ONE_BLOCK_EACH:
            return self.blocks(span)
        return self._count(f"min({self.python(self.blocks(span))}, {span.programs})")

    def _count(self, expression: str) -> int:
        """A positive size that Python gives as `expression`."""
        if expression not in self._counts:
            count = self._counts[expression] = self.nest_sizes.symbol(expression, 1)
            (symbol,) = count.symbols
            symbol.low, self._names[symbol] = 1, expression
        return self._counts[expression]
