"""Saves no more for the backward pass than a budget allows, and computes the rest again.

The split's minimum cut weighs bytes against time. Here every operation may be computed again, and
the price of time is lowered until the cut fits the budget.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

from thunderlab import ops
from thunderlab.autodiff.rematerialization import Costs, values_to_save
from thunderlab.ir import Kind, Node, Trace, Value
from thunderlab.ir.symbolic.expressions import hint
from thunderlab.passes.aliasing import Owners
from thunderlab.transforms.base import Transform
from thunderlab.util.dependencies import forbid_storing

# Rough times, in the units of `Costs`.
_PER_BYTE_MOVED, _PER_MULTIPLY_ADD = 8, 2
_LOWEST_PRICE, _HIGHEST_PRICE, _BISECTIONS = 1e-5, 50.0, 10
# Like layers would all tip at one price. The earlier tip first, as their values would wait longest.
_TILT = 0.25


class Recompute(Transform):
    """Saves at most `share` of the bytes that would be saved without it, or at most `max_bytes`.

    Inputs, parameters and results do not count, as the caller holds them anyway. If the budget
    cannot be met, it warns and saves the least that it can.
    """

    name = "recompute"
    keeps_order = True

    def __init__(self, share: float | None = None, *, max_bytes: int | None = None) -> None:
        if share is not None and max_bytes is not None:
            raise ValueError("give Recompute a `share` or `max_bytes`, not both")
        if share is not None and not 0 <= share <= 1:
            raise ValueError(f"`share` runs from 0 to 1, not {share!r}; for bytes, use `max_bytes`")
        if max_bytes is not None and not max_bytes >= 0:
            raise ValueError(f"`max_bytes` cannot be {max_bytes!r}")
        self.share, self.max_bytes = 0.5 if share is None else share, max_bytes
        budget = f"{self.share:.0%} of the bytes" if max_bytes is None else f"{max_bytes:,} bytes"
        self.description = f"Saves at most {budget} for the backward pass, and recomputes the rest"

    def __call__(self, trace: Trace) -> Trace:
        return trace  # its work comes at the split

    def values_to_save(self, needed: Iterable[Value], costs: Costs) -> set[Value]:
        needed = list(needed)
        owners = Owners(costs.forward)
        results = {owners[value] for value in costs.outputs if value is not None}
        results = {value for value in results if value not in costs.copied}

        def spent(saved: set[Value]) -> int:
            return _bytes_of(saved - results)

        usual = values_to_save(needed, costs)
        budget = self.share * spent(usual) if self.max_bytes is None else self.max_bytes
        if spent(usual) <= budget:
            return usual
        priced = _PricedCosts(costs, results | _boundary_values(costs.forward, usual - results))
        best = min(usual, values_to_save(needed, priced.at(_LOWEST_PRICE)), key=spent)
        if spent(best) > budget:
            if budget:
                forbid_storing()
                warnings.warn(
                    f"recomputation cannot meet its budget of {int(budget):,} bytes: "
                    f"{spent(best):,} bytes are the least that it can save",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return best
        fits, too_dear = _LOWEST_PRICE, _HIGHEST_PRICE
        for _ in range(_BISECTIONS):
            price = math.sqrt(fits * too_dear)
            saved = values_to_save(needed, priced.at(price))
            if spent(saved) <= budget:
                fits, best = price, saved
            else:
                too_dear = price
        return best


def rematerialization_policy(
    transforms: Sequence[object],
) -> Callable[[Iterable[Value], Costs], set[Value]]:
    """What chooses the saved values: the last `Recompute`, if there is one."""
    budgets = [each for each in transforms if isinstance(each, Recompute)]
    return budgets[-1].values_to_save if budgets else values_to_save


def _size(value: Value) -> int:
    return 0 if value.type is None else hint(value.type.nbytes)


def _bytes_of(values: Iterable[Value]) -> int:
    return sum(_size(value) for value in values if value.producer is not None)


class _PricedCosts:
    def __init__(self, usual: Costs, boundaries: set[Value]) -> None:
        self.of_saving, self._usual, self._price = usual.of_saving, usual, 1.0
        self._times: dict[Value, float] = {}
        for position, node in enumerate(usual.forward):
            tilt = 1 + _TILT * position / len(usual.forward)
            for value in node.outputs:
                time = usual.of_recomputing(value)
                if time and (value in boundaries or not usual.may_recompute(value)):
                    time = math.inf
                elif time == math.inf:
                    time = _time_of(node) / len(node.outputs)
                self._times[value] = time * tilt

    def at(self, price: float) -> _PricedCosts:
        self._price = price
        return self

    def of_recomputing(self, value: Value) -> float:
        if value not in self._times:
            return self._usual.of_recomputing(value)
        time = self._times[value]
        # Whole numbers, with which the flows of the cut add up exactly.
        return time if time == math.inf else math.ceil(time * self._price)


def _time_of(node: Node) -> int:
    terms = 0
    if node.op in (ops.linear, ops.matmul):
        terms = node.output.numel * node.args[0].shape[-1]
    elif node.op is ops.convolution:
        terms = node.output.numel * math.prod(node.args[1].shape[1:])
    elif node.op in (ops.attention, ops.attention_forward):
        terms = 2 * node.args[0].numel * node.args[1].shape[-2]
    moved = sum(map(_size, (*node.inputs, *node.outputs)))
    return hint(terms) * _PER_MULTIPLY_ADD + moved * _PER_BYTE_MOVED


def _boundary_values(forward: Sequence[Node], saved: set[Value]) -> set[Value]:
    """What is alive at the narrowest places of the forward pass, as between layers.

    These are never recomputed. Else the backward pass would begin by bringing everything back at
    once. With `n` stretches it holds `n` boundaries and one stretch, which is least at the root.
    """
    owners = Owners(forward)
    last_read = {owners[value]: at for at, node in enumerate(forward) for value in node.inputs}
    lives = {
        value: range(at, last_read[value])
        for at, node in enumerate(forward)
        for value in node.outputs
        if value in last_read and node.op.kind is not Kind.FACTORY
    }
    changes = [0] * len(forward)
    for value, life in lives.items():
        changes[life.start] += _size(value)
        changes[life.stop] -= _size(value)
    alive = list(itertools.accumulate(changes))
    passed = list(itertools.accumulate(_bytes_of(saved & {*node.outputs}) for node in forward))
    inner = [at for at, total in enumerate(passed) if 0 < total < passed[-1] and alive[at]]
    if not inner:
        return set()
    narrow = sorted(alive[at] for at in inner)[len(inner) // 10]
    stretch = math.sqrt(passed[-1] * narrow)
    windows = itertools.groupby(inner, key=lambda at: round(passed[at] / stretch))
    places = [min(window, key=alive.__getitem__) for number, window in windows if number]
    cuts = [at for at in places if alive[at] <= 1.5 * narrow]
    return {value for value, life in lives.items() if any(at in life for at in cuts)}


TRANSFORM = Recompute()
