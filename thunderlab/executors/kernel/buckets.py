"""For a region with symbols: a few kernels, each specialized for a bucket of shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from thunderlab.executors.fusion import Region
from thunderlab.executors.kernel.reference import Run, Tensors
from thunderlab.executors.kernel.validation import Candidate, Specialized
from thunderlab.ir import SymExpr, Trace, concrete, for_each_size, is_symbolic
from thunderlab.util import phases
from thunderlab.util.interrupts import pass_on_interrupt


class BucketedCandidate(Specialized):
    """Makes a specialization when a call first needs its bucket. `sources` are the newest one's."""

    def __init__(self, region: Region) -> None:
        super().__init__(region.trace)
        self.symbols = sorted(region.symbols, key=lambda symbol: symbol.name)
        self.specializations: dict[Hashable, Candidate] = {}
        self._current = for_each_size(
            [SymExpr({(s,): 1}) for s in self.symbols], self._specialization_for
        )

    def select(self, *inputs: Any) -> Candidate | None:
        return self._current()

    def bucket(self, values: Sequence[int]) -> Hashable | None:
        """`values` are those of `symbols`. None where torch has to run the region."""
        raise NotImplementedError

    def make(self, bucket: Any) -> Candidate:
        raise NotImplementedError

    def _specialization_for(self, values: Sequence[int]) -> Candidate | None:
        if (bucket := self.bucket(values)) is None:
            return None
        with self._lock:
            if bucket not in self.specializations:
                try:
                    with phases.compiling():
                        specialization = self.make(bucket)
                except Exception as error:
                    pass_on_interrupt(error)
                    specialization = _Unbuildable(self.region, error)
                self.sources |= specialization.sources
                self.specializations[bucket], specialization.sources = specialization, self.sources
            return self.specializations[bucket]


class _Unbuildable(Candidate):
    def __init__(self, region: Trace, error: Exception) -> None:
        super().__init__(region)
        self._error = error

    def prepare(self, inputs: Tensors) -> Run:
        raise self._error


class BucketsByOnes(BucketedCandidate):
    """For a compiler that takes symbols itself. A bucket is the set of sizes that are 1."""

    def __init__(self, region: Region, make: Callable[[Trace, frozenset[int]], Candidate]) -> None:
        super().__init__(region)
        values = [*region.trace.inputs, *(node.output for node in region.trace.nodes)]
        self._dims = list(dict.fromkeys(n for x in values for n in x.shape if is_symbolic(n)))
        self._make = make

    def bucket(self, values: Sequence[int]) -> Hashable | None:
        sizes = concrete(self._dims)
        if 0 in sizes:
            return None
        return frozenset(dim for dim, size in zip(self._dims, sizes, strict=True) if size == 1)

    def make(self, bucket: Any) -> Candidate:
        specialization = self._make(self.region, bucket)
        specialization.may_fail_later = True
        return specialization
