"""Guards on which objects are the same, for a call that uses `is`, `id` or `hash`, or writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunderlab.capture.guards.prologue import GuardWriter
from thunderlab.capture.guards.source_record import Source
from thunderlab.capture.vm.atoms import MISSING

_LOWEST_ADDRESS = 2**32


class IdentityGuards:
    """Most sources are guarded by type and contents alone. This adds identity where it matters."""

    def __init__(
        self, by_id: dict[int, Source], guards: GuardWriter, specialize: Callable[[Any], Any]
    ) -> None:
        self.by_id, self.guards, self._specialize = by_id, guards, specialize
        self.addresses: dict[int, Any] = {}  # What the program has seen the `id` of.
        self._possible_addresses: list[Any] = []
        self._compared: dict[int, Source] = {}

    def source(self, value: Any) -> Source | None:
        return self.by_id.get(id(value))

    def identical(self, left: Any, right: Any) -> bool:
        if isinstance(left, int) and isinstance(right, int):  # CPython shares the small ones.
            left, right = map(self._specialize, (left, right))
        if left is right:
            return True
        if (
            type(left) is type(right)
            and (one := self.source(left))
            and (other := self.source(right))
        ):
            subject = f"{one.label} and {other.label}"
            self.guards.reject(f"{one.name} is {other.name}", subject, "distinct", "'one object'")
        return False

    def note_identity_matters(self, value: Any) -> None:
        """C code hashes or compares it, so it must stay distinct from other such objects."""
        if source := self.source(value):
            self._compared[id(value)] = source

    def note_possible_addresses(self, value: Any) -> None:
        if type(value) in (tuple, frozenset):
            for item in value:
                self.note_possible_addresses(item)
        elif isinstance(value, int) and value > _LOWEST_ADDRESS:
            self._possible_addresses.append(value)

    def guard_addresses(self) -> None:
        """The program may have compared an `id` with one that it kept from earlier."""
        sources = [source for each in self.addresses.values() if (source := self.source(each))]
        if not sources or not self._possible_addresses:
            return
        kept = frozenset(map(self._specialize, self._possible_addresses))
        for source in sources:
            address, subject = id(source.value), f"id({source.label})"
            if address in kept:
                self.guards.reject(f"id({source.name}) != {address}", subject, "one kept earlier")
            else:
                self.guards.reject(
                    f"id({source.name}) in {self.guards.scope.constant(kept)}", subject, "new"
                )

    def guard_distinctness(self) -> None:
        """Objects that capture found distinct must stay so wherever it could make a difference."""
        groups = [list(self._compared.values())]
        written = [
            source
            for source in self.by_id.values()
            if source.written or source.original is not None
        ]
        for kind in {type(source.value) for source in written}:
            writers = [source for source in written if type(source.value) is kind]
            keys = set().union(*(source.written for source in writers))
            keys |= {(MISSING, key) for key in keys}
            selective = issubclass(kind, dict) and all(not s.seen_whole for s in writers)
            groups.append([
                source
                for source in self.by_id.values()
                if type(source.value) is kind
                and (
                    not selective
                    or source.original is not None
                    or source.length_seen
                    or not keys.isdisjoint(source.reads)
                )
            ])  # fmt: skip
        for group in groups:
            if len(group) > 1:
                addresses = ", ".join(f"id({source.name})" for source in group)
                subject = ", ".join(source.label for source in group[:3])
                condition = f"len({{{addresses}}}) != {len(group)}"
                self.guards.reject(condition, subject, "distinct objects", "'some are one object'")
