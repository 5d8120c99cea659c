"""Candidates in C, which are built before their first run. Their verdicts are kept on disk."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from thunderlab.executors.kernel.comparison import RegionCheck
from thunderlab.executors.kernel.launcher import Launcher, SizeExpressions
from thunderlab.executors.kernel.reference import Run, Tensors, in_torch
from thunderlab.executors.kernel.validation import Candidate, Specialized, Trial
from thunderlab.executors.native import cache
from thunderlab.ir import SymExpr, Trace, symbols_in

# Short and long loops are different code, so each range of sizes has a first run of its own:
# 1, up to 15, up to 127, up to 1,023, and more.
_BITS_PER_BUCKET, _LAST_BUCKET = 3, 4

_passed: set[str] = set()
_faults: dict[str, str] = {}  # Not on disk, so that each process says why it is slow.


class CountedReference:
    """A launcher's `reference`. A call that torch answered says nothing about the kernel."""

    def __init__(self, region: Trace) -> None:
        self.run, self.calls = in_torch(region), 0

    def __call__(self, *inputs: Any) -> Tensors:
        self.calls += 1
        return self.run(*inputs)


class Prebuilt(Candidate):
    """Samples of its results are compared. `identity` names the built code and how it is called."""

    def __init__(
        self, region: Trace, run: Run, fallback: CountedReference, identity: str, bucket: int = 0
    ) -> None:
        super().__init__(region)
        self._run, self._fallback, self.reference = run, fallback, fallback.run
        self._identity, self._record = identity, f"validated/{cache.digest(identity, str(bucket))}"

    def prepare(self, inputs: Tensors) -> Run:
        return self._run

    def trial(self, run: Run, inputs: Tensors) -> Trial:
        calls = self._fallback.calls
        results = run(*inputs)
        check = RegionCheck(self.region, inputs)
        check.in_samples(results)
        return Trial(results, check.is_conclusive and calls == self._fallback.calls)

    def recall(self) -> None:
        if self._identity in _faults:
            self.fault, self.approved = _faults[self._identity], None
        elif self._record in _passed or cache.read(self._record) is not None:
            _passed.add(self._record)
            self.approved = self._run

    def approve(self, run: Run, *, is_conclusive: bool) -> None:
        super().approve(run, is_conclusive=is_conclusive)
        if is_conclusive:
            _passed.add(self._record)
            cache.write(self._record, b"")

    def reject(self, fault: str, *, is_wrong: bool) -> bool:
        fault += ", so the C compiler may be at fault" * is_wrong
        super().reject(fault, is_wrong=is_wrong)
        return _faults.setdefault(self._identity, fault) is fault


class _BySize(Specialized):
    """Validates the same code anew for each bucket of the product of the symbolic sizes."""

    def __init__(
        self, region: Trace, size: int, identity: str, make: Callable[[int], Candidate]
    ) -> None:
        super().__init__(region)
        self._size, self._identity, self._make = size, identity, make
        self._specializations: dict[int, Candidate] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_specializations": {}}

    def recall(self) -> None:
        self.fault = _faults.get(self._identity)

    def specialization(self, key: int) -> Candidate:
        bucket = min((key + 1) // _BITS_PER_BUCKET, _LAST_BUCKET)
        return self._specializations.get(bucket) or self._specializations.setdefault(
            bucket, self._make(bucket)
        )

    def dispatcher(self, runs: Mapping[Hashable, Run]) -> Run:
        sizes = SizeExpressions(self._size)
        call = f"return runs[({sizes.python(self._size)}).bit_length()](*inputs)"
        return Launcher(["*inputs"], sizes, runs=runs).function(call)


def prebuilt(region: Trace, run: Run, fallback: CountedReference, identity: str) -> Candidate:
    shapes = [value.shape for node in region.nodes for value in (*node.inputs, *node.outputs)]
    if not (symbols := symbols_in(shapes)):
        return Prebuilt(region, run, fallback, identity)
    size = math.prod(SymExpr({(symbol,): 1}) for symbol in symbols)
    make = functools.partial(Prebuilt, region, run, fallback, identity)
    return _BySize(region, size, identity, make)
