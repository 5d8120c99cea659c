"""A kernel from an outside compiler has to pass its first run, or the next executor takes over.

Triton, nvFuser and Inductor finish compiling only when they see tensors, on devices and in
versions that our tests never met.
"""

from __future__ import annotations

import functools
import textwrap
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from thunderlab.executors.base import Context, Executor
from thunderlab.executors.fusion import Built, Policy, Region, fuse
from thunderlab.executors.references import (
    Run,
    Tensors,
    difference_from_torch,
    in_torch,
    result_types,
)
from thunderlab.ir import (
    Formula,
    Kernel,
    Kind,
    Node,
    Trace,
    concrete,
    for_each_size,
    is_symbolic,
)

_MOST_CACHED = 4096


def summary(error: BaseException) -> str:
    """The cause in one line, without the program or the C++ stack that a compiler adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    cause = message.partition("Exception raised from")[0]
    return f"{type(error).__name__}: {textwrap.shorten(cause, 500, placeholder=' ...')}"


class Candidate:
    """An executor's code for a region. Equal regions share it, and so its verdict."""

    compiles_later = False  # for other sizes, so that it may fail after a good first run

    def __init__(self, region: Trace) -> None:
        self.region = region
        self.sources: dict[str, str] = {}
        self.approved: Run | None = None
        self.fault: str | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def reference(self) -> Run:
        return in_torch(self.region)

    def prepare(self, inputs: Tensors) -> Run:
        """Finish building, now that there are tensors to compile or tune for."""
        raise NotImplementedError

    def judge(self, inputs: Tensors) -> None:
        """Set `approved` or `fault`. What torch itself raises on these inputs is passed on."""
        with self._lock, torch.no_grad():
            if self.approved is not None or self.fault is not None:
                return
            try:
                self.fault = self._trial(inputs)
            except torch.OutOfMemoryError:
                self.fault = "there was no memory to compare its first result with torch's"

    def _trial(self, inputs: Tensors) -> str | None:
        expected = self.reference(*inputs)
        try:
            run = self.prepare(inputs)
            actual = run(*inputs)
        except Exception as error:
            return f"it failed to build or launch ({summary(error)})"
        if difference := difference_from_torch(self.region, inputs, actual, expected):
            return f"its first result differed from torch's ({difference})"
        self.approved = run
        return None


class Family(Candidate):
    """For a region with symbols: a few candidates, each for the calls of one *form*.

    A member is made, and has its own first run, when a call first needs it. `member` gives this
    call's, and None where torch has to run the region. `sources` are the newest member's.
    """

    def __init__(self, region: Region) -> None:
        super().__init__(region.trace)
        self.symbols = sorted(region.symbols, key=lambda symbol: symbol.name)
        self.members: dict[Hashable, Candidate] = {}
        self.member = for_each_size([Formula({(s,): 1}) for s in self.symbols], self._member_for)

    def form(self, values: Sequence[int]) -> Hashable | None:
        """`values` are those of `symbols`."""
        raise NotImplementedError

    def make(self, form: Any) -> Candidate:
        raise NotImplementedError

    def _member_for(self, values: Sequence[int]) -> Candidate | None:
        if (form := self.form(values)) is None:
            return None
        with self._lock:
            if form not in self.members:
                try:
                    member = self.make(form)
                except Exception as error:
                    member = _Unbuildable(self.region, error)
                self.sources |= member.sources
                self.members[form], member.sources = member, self.sources
            return self.members[form]


class _Unbuildable(Candidate):
    def __init__(self, region: Trace, error: Exception) -> None:
        super().__init__(region)
        self._error = error

    def prepare(self, inputs: Tensors) -> Run:
        raise self._error


class FamilyByOnes(Family):
    """For a compiler that takes symbols itself. A form is the set of sizes that are 1."""

    def __init__(self, region: Region, make: Callable[[Trace, frozenset[int]], Candidate]) -> None:
        super().__init__(region)
        values = [*region.trace.inputs, *(node.output for node in region.trace.nodes)]
        self._dims = list(dict.fromkeys(n for x in values for n in x.shape if is_symbolic(n)))
        self._make = make

    def form(self, values: Sequence[int]) -> Hashable | None:
        sizes = concrete(self._dims)
        if 0 in sizes:
            return None
        return frozenset(dim for dim, size in zip(self._dims, sizes, strict=True) if size == 1)

    def make(self, form: Any) -> Candidate:
        member = self._make(self.region, form)
        member.compiles_later = True
        return member


class _Probation:
    """A kernel's `run`."""

    kernel: Kernel

    def __init__(self, candidate: Candidate, following: Sequence[Executor]) -> None:
        self._candidate, self._following = candidate, following
        self._run: Run = self._first_run
        if isinstance(candidate, Family):
            self._members: dict[Candidate | None, Run] = {}
            self._member, self._run = candidate.member, self._run_member

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        return self._run(*inputs)

    def _run_member(self, *inputs: torch.Tensor) -> Tensors:
        member = self._member()
        if member is None:
            return self._candidate.reference(*inputs)
        if member not in self._members:
            probation = _Probation(member, self._following)
            probation.kernel = self.kernel
            self._members[member] = probation
        return self._members[member](*inputs)

    def _first_run(self, *inputs: torch.Tensor) -> Tensors:
        candidate = self._candidate
        is_new = candidate.approved is None and candidate.fault is None
        if is_new:
            # Comparing waits for the device, which the user's own graph capture forbids.
            is_cuda = result_types(candidate.region)()[0].device.type == "cuda"
            if is_cuda and torch.cuda.is_current_stream_capturing():
                return candidate.reference(*inputs)
            candidate.judge(inputs)
        if candidate.approved is None:
            self._run = self._replacement()
        else:
            self._run = self._watched_run if candidate.compiles_later else candidate.approved
        if is_new and candidate.fault:
            self._warn()
        return self._run(*inputs)

    def _watched_run(self, *inputs: torch.Tensor) -> Tensors:
        candidate = self._candidate
        if (run := candidate.approved) is None:
            return self._first_run(*inputs)
        try:
            return run(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            results = candidate.reference(*inputs)  # If torch raises too, the inputs are at fault.
            candidate.fault = f"it failed at other sizes ({summary(error)})"
            candidate.approved = None
        self._run = self._replacement()
        self._warn()
        return results

    def _warn(self) -> None:
        message = f"thunderlab dropped {self.kernel.name}: {self.kernel.fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _replacement(self) -> Run:
        trace = self.kernel.region
        for position, executor in enumerate(self._following):
            trace = executor.claim(trace, Context(following=(*self._following[position + 1 :],)))
        heirs = dict.fromkeys(n.op.executor for n in trace.nodes if isinstance(n.op, Kernel))
        self.kernel.fault = f"{self._candidate.fault}; {' and '.join(heirs) or 'torch'} runs it"
        return in_torch(trace)


class ProbationExecutor(Executor):
    """Takes its regions from the fusion planner, and puts each new kernel on probation."""

    def __init__(self) -> None:
        self._candidates: OrderedDict[Hashable, Candidate | str] = OrderedDict()
        self._lock = threading.Lock()

    def tensors_refusal(self, node: Node) -> str | None:
        """Why it cannot work on the node's device or dtypes."""
        raise NotImplementedError

    def operator_refusal(self, node: Node) -> str | None:
        """Why it has no translation of this primitive."""
        return None

    def build(self, regions: Sequence[Region]) -> Sequence[Candidate | str]:
        """For each of the distinct `regions`, its candidate or why there is none."""
        raise NotImplementedError

    def wants_parts(self, node: Node) -> bool:
        if any(value.type is None for value in (*node.inputs, *node.outputs)):
            return False
        if node.op.kind is Kind.COMPOSITE:
            return self.tensors_refusal(node) is None
        return self._refusal(node) is None

    def _refusal(self, node: Node) -> str | None:
        return self.tensors_refusal(node) or self.operator_refusal(node)

    def _candidates_for(self, regions: list[Region]) -> list[Candidate | str]:
        with self._lock:
            cache = self._candidates
            new = {region.key: region for region in regions if region.key not in cache}
            cache.update(zip(new, self.build(list(new.values())), strict=True))
            found = [cache[region.key] for region in regions]
            while len(cache) > _MOST_CACHED:
                cache.popitem(last=False)
        return found

    def claim(self, trace: Trace, context: Context) -> Trace:
        def build(regions: list[Region]) -> list[Built | str]:
            return [
                c if isinstance(c, str) else Built(_Probation(c, context.following), c.sources)
                for c in self._candidates_for(regions)
            ]

        fused = fuse(trace, context, Policy(self.name, self._refusal), build)
        for node in fused.nodes:
            if isinstance(node.op, Kernel) and isinstance(node.op.run, _Probation):
                node.op.run.kernel = node.op
        return fused


def device_refusal(node: Node, *device_types: str) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.device.type not in device_types:
            return f"it runs on {value.device.type}"
    return None
