"""A `range` of varying numbers. Looping over it guards the trip count, and not its bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from thunderlab.capture.tracing.numbers import VaryingInt, plain
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import hint, is_symbolic

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_MAX_SYMBOLIC_ITEMS = 1024


@Sequence.register
class VaryingRange:
    """Its methods are interpreted. Those that need more than the items specialize the bounds."""

    __slots__ = ("_items", "start", "step", "stop")
    __class__ = property(lambda self: range)  # type: ignore[assignment]

    def __init__(self, start: int, stop: int, step: int, items: Sequence[int]) -> None:
        self.start, self.stop, self.step, self._items = start, stop, step, items

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def __reversed__(self) -> Iterator[int]:
        return reversed(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and -len(self) <= key < len(self):
            return self._items[key]
        return real_range(self)[key]

    def __contains__(self, item: Any) -> bool:
        return item in real_range(self)

    def index(self, item: Any) -> int:
        return real_range(self).index(item)

    def count(self, item: Any) -> int:
        return real_range(self).count(item)

    def __eq__(self, other: object) -> Any:
        return real_range(self) == other

    def __hash__(self) -> int:
        return hash(real_range(self))

    def __repr__(self) -> str:
        return repr(real_range(self))

    def __reduce__(self) -> Any:
        return range, (self.start, self.stop, self.step)


def real_range(varying: VaryingRange) -> range:
    return range(plain(varying.start), plain(varying.stop), plain(varying.step))


@instead_of(__name__, "real_range")
def _specialized(capture: Capture, _: Any, varying: VaryingRange) -> range:
    return without_varying_range(capture, varying)  # type: ignore[no-any-return]


def without_varying_range(capture: Capture, value: Any) -> Any:
    """For C code: a varying range is specialized, and anything else is returned as it is."""
    if type(value) is not VaryingRange:
        return value
    return range(*map(capture.numbers.specialize, (value.start, value.stop, value.step)))


def varying_range(capture: Capture, *args: Any) -> VaryingRange | None:
    """`range(*args)`, unless its trip count tells its bounds anyway or they are no symbols."""
    if not 2 <= len(args) <= 3 or not {int, VaryingInt}.issuperset(map(type, args)):
        return None
    bounds, numbers = (args[0], args[1], args[2] if args[2:] else 1), capture.numbers
    start, stop, step = sizes = [numbers.size_of(each) for each in bounds]
    if VaryingInt in map(type, sizes) or not any(map(is_symbolic, sizes)) or not hint(step):
        return None
    count = len(items := range(*map(plain, bounds)))
    has_symbolic_items = is_symbolic(start) or is_symbolic(step)
    if count > _MAX_SYMBOLIC_ITEMS if has_symbolic_items else abs(step) == 1 and count:
        return None
    # Each comparison leaves a constraint: the direction, the last item inside, the next outside.
    sign = 1 if hint(step) > 0 else -1
    gaps = [sign * step - 1, sign * (start + count * step - stop)]
    gaps += [sign * (stop - start - (count - 1) * step) - 1] * (count > 0)
    for gap in gaps:
        capture.sizes.shape_env.is_not_negative(gap)
    if has_symbolic_items:
        symbolic = tuple(numbers.of_size(start + at * step) for at in range(count))
        return VaryingRange(*bounds, symbolic)
    return VaryingRange(*bounds, range(items.start, items.start + count * step, step))
