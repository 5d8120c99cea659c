"""Computes windows of a region's results in torch, in little memory whatever the tensors' sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.executors.kernel.windows import (
    ValueWindow,
    Window,
    WindowCall,
    count,
    narrowed,
    shape_of,
    step_for,
    whole,
)
from thunderlab.ir import Kind, Node, Trace, Value, concrete
from thunderlab.ops.layout import view_strides

# A tensor, or the two ends of an interval for each of its elements.
Estimate: TypeAlias = tuple[torch.Tensor, ...]

_MAX_ELEMENTS = 1 << 22  # in all the tensors of one evaluation together
_MAX_CHUNK = 1 << 17  # of a long reduction's operand
_MAX_WHOLE = 1 << 16  # A region with no larger value is compared in full.
_MAX_WINDOW, _MIN_WINDOW = 1 << 12, 2
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


class TooLarge(Exception):
    """The window depends on more elements at once than a sample may hold."""


class Sampler:
    """Evaluates the nodes of `region` on demand, and only where a window needs them."""

    def __init__(self, region: Trace, inputs: Sequence[torch.Tensor]) -> None:
        self._makers = {value: node for node in region.nodes for value in node.outputs}
        self._at_hand = dict(zip(region.inputs, inputs, strict=True))
        self._reductions: dict[ValueWindow, Estimate] = {}
        computed = sum(node.op.kind is not Kind.VIEW for node in region.nodes)
        self._limit = _MAX_ELEMENTS // max(computed, 1)
        self._largest = max(count(whole(value)) for value in (*self._makers, *region.inputs))
        for node in region.nodes:
            if node.op is ops.constant:
                self._at_hand[node.output] = node.args[0]
            elif node.op.kind is Kind.VIEW and (x := self._at_hand.get(node.args[0])) is not None:
                args = concrete(node.args[1:])
                is_copy = (
                    node.op is ops.reshape and view_strides(x.shape, x.stride(), *args) is None
                )
                if not is_copy:
                    self._at_hand[node.output] = node.op.run(x, *args)

    def samples(self, value: Value, *places: Sequence[int]) -> Iterator[tuple[Window, Estimate]]:
        """Windows at the start, middle and end of `value`, and around `places`.

        They are as large as the limits allow. There are none if not even one element fits.
        """
        shape = shape_of(whole(value))
        if not (size := count(whole(value))):
            return
        if self._largest > _MAX_WHOLE:  # An element of a smaller result has more behind it.
            size = min(max(_MAX_CHUNK * size // self._largest, _MIN_WINDOW), _MAX_WINDOW)
        centres = [*places, *([n * half // 2 for n in shape] for half in range(3))]
        done = set()
        for centre in centres:
            while size and (window := window_around(centre, shape, size)) not in done:
                with contextlib.suppress(TooLarge):
                    found = self.evaluate(ValueWindow(value, window))
                    done.add(window)
                    yield window, found
                    break
                size //= 4

    def evaluate(self, goal: ValueWindow) -> Estimate:
        known: dict[ValueWindow, Estimate] = {}
        steps: dict[ValueWindow, WindowCall] = {}
        pending = [goal]  # Not by recursion: a region may be a chain of hundreds of nodes.
        while pending:
            part, node = pending[-1], self._makers.get(pending[-1].value)
            if part in known:
                pending.pop()
            elif part.value in self._at_hand:
                known[part] = self.exactly(narrowed(self._at_hand[part.value], part.window))
            elif not count(part.window):
                value, shape = part.value, shape_of(part.window)
                known[part] = self.exactly(
                    torch.empty(shape, dtype=value.dtype, device=value.device)
                )
            elif node is not None and node.op.kind is Kind.REDUCTION:
                if part not in self._reductions:
                    self._reductions[part] = self._reduced(node, part.window)
                known[part] = self._reductions[part]
            elif node is not None and part not in steps:
                step = steps[part] = step_for(part.value, node, part.window)
                operands = [each for each in step.args if type(each) is ValueWindow]
                copied = [each.window for each in operands if node.op.kind is Kind.LIBRARY]
                if (
                    max(step.hidden, *map(count, (step.covers or part.window, *copied)))
                    > self._limit
                ):
                    raise TooLarge
                pending += operands
            else:
                assert node is not None
                step = steps[part]
                args = [
                    _EstimateArgument(known[each]) if type(each) is ValueWindow else each
                    for each in step.args
                ]
                found = self.apply(node, step.run, args)
                known[part] = tuple(narrowed(each, part.window, step.covers) for each in found)
        return known[goal]

    def _reduced(self, node: Node, window: Window) -> Estimate:
        x, dims = node.args[:2]
        kept = iter(window)
        if node.output.ndim == x.ndim:
            kept = (span for dim, span in enumerate(window) if dim not in dims)
        source = [span if dim in dims else next(kept) for dim, span in enumerate(whole(x))]
        sizes = list(map(len, source))
        for dim in dims:
            others = count(tuple(map(range, sizes))) // (sizes[dim] or 1)
            sizes[dim] = min(max(min(_MAX_CHUNK, self._limit) // (others or 1), 1), sizes[dim])
        chunks = [
            [span[at : at + size] for at in range(0, len(span), size)] if size else [span]
            for span, size in zip(source, sizes, strict=True)
        ]
        total: Estimate = ()
        for chunk in itertools.product(*chunks):
            found = self.reduce(node, self.evaluate(ValueWindow(x, chunk)))
            total = tuple(map(_COMBINE[node.op.name], total, found)) if total else found
        total = tuple(each.reshape(shape_of(window)) for each in total)
        return self.rounded(total, node.output.dtype)

    def exactly(self, tensor: torch.Tensor) -> Estimate:
        return (tensor,)

    def apply(self, node: Node, run: Callable[..., Any], args: Sequence[Any]) -> Estimate:
        """An `Estimate` among `args` is marked: see `is_operand`."""
        return (run(*(each[0] if is_operand(each) else each for each in args)),)

    def reduce(self, node: Node, operand: Estimate) -> Estimate:
        """One chunk's share. Floats are added in float64."""
        is_wide = node.op is ops.sum and node.output.dtype.is_floating_point
        return tuple(node.op.run(x.double() if is_wide else x, node.args[1], True) for x in operand)

    def rounded(self, total: Estimate, dtype: torch.dtype) -> Estimate:
        return tuple(each.to(dtype) for each in total)


class _EstimateArgument(tuple[torch.Tensor, ...]):
    pass


def is_operand(argument: Any) -> bool:
    """Tells an `Estimate` from a tuple of sizes."""
    return type(argument) is _EstimateArgument


def window_around(centre: Sequence[int], shape: Sequence[int], most: int) -> Window:
    """Of at most `most` elements, and about as long in each dimension."""
    sizes = list(shape)
    while count(tuple(map(range, sizes))) > most:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    starts = [
        min(max(c - n // 2, 0), end - n) for c, n, end in zip(centre, sizes, shape, strict=True)
    ]
    return tuple(range(start, start + size) for start, size in zip(starts, sizes, strict=True))
