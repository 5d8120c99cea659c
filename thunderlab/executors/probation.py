"""A kernel from an outside compiler has to pass its first run, or the next executor takes over.

Triton, nvFuser and Inductor finish compiling only when they see tensors, on devices and in
versions that our tests never met.
"""

from __future__ import annotations

import dataclasses
import functools
import textwrap
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import ops
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.fusion import Built, Policy, Region, fuse
from thunderlab.ir import (
    Formula,
    Kernel,
    Kind,
    Node,
    TensorType,
    Trace,
    Value,
    concrete,
    dense_strides,
    for_each_size,
    is_symbolic,
    map_values,
)
from thunderlab.measure import compare, tolerance_for
from thunderlab.transforms.free_values import free_values

_ROUNDINGS_OF_A_SUM = 32

Tensors: TypeAlias = Sequence[torch.Tensor]
Run: TypeAlias = Callable[..., Tensors]

# Their result jumps, so a half-precision operand is rounded first, as it is for a `cast`.
STEPWISE = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round"))

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_MOST_CACHED = 4096


def summary(error: BaseException) -> str:
    """The cause in one line, without the program or the C++ stack that a compiler adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    cause = message.partition("Exception raised from")[0]
    return f"{type(error).__name__}: {textwrap.shorten(cause, 500, placeholder=' ...')}"


def result_types(region: Trace) -> Callable[[], list[TensorType]]:
    """Gives the layouts that a kernel writes in this call: as expected, but no gaps or overlaps."""
    numbers: dict[TensorType, int] = {}
    order = [
        numbers.setdefault(x.tensor_type, len(numbers)) for x in region.outputs if x is not None
    ]

    def laid_out(types: list[TensorType]) -> list[TensorType]:
        dense = [dataclasses.replace(t, strides=dense_strides(t.shape, t.strides)) for t in types]
        return [dense[number] for number in order]

    return for_each_size(list(numbers), laid_out)


def as_results(outputs: Tensors, types: Sequence[TensorType], inputs: Tensors) -> Tensors:
    """`outputs` as a kernel must return them: laid out as `types` say, and sharing no memory."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    results = []
    for output, type in zip(outputs, types, strict=True):
        address = output.untyped_storage().data_ptr()
        layout = zip(type.shape, type.strides, output.stride(), strict=True)
        if address in taken or output._is_view() or any(n > 1 and a != b for n, a, b in layout):
            output = output.new_empty_strided(type.shape, type.strides).copy_(output)
        taken.add(address)
        results.append(output)
    return results


def in_torch(region: Trace) -> Run:
    """A kernel's stand-in that runs the nodes of `region` one by one."""
    run, types = free_values(region).to_callable(), result_types(region)
    return lambda *inputs: as_results(run(*inputs), types(), inputs)


def precise_results(region: Trace, inputs: Tensors) -> Tensors:
    """Computed in the next wider dtype, and rounded only where a fused kernel has to round."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))

    values: dict[Any, Any] = dict(zip(region.inputs, map(widened, inputs), strict=True))

    def rounded(value: Value) -> Any:
        return widened(values[value].to(value.dtype))

    for node in free_values(region).nodes:
        if node.op.kind is Kind.FREE:
            for value in node.inputs:
                del values[value]
            continue
        read = rounded if node.op is ops.cast or node.op.name in STEPWISE else values.__getitem__
        result = node.op.run(*map_values(read, concrete(node.args)), **concrete(node.kwargs))
        is_exact = node.op is ops.cast or node.op.kind is Kind.FACTORY
        values[node.output] = widened(result) if is_exact else result
    return [values[value].to(value.dtype) for value in region.outputs if value is not None]


def _cancellation_floor(region: Trace, inputs: Tensors) -> float:
    """No wider run can show that a float64 sum cancels to rounding, so its terms set the scale."""
    if not any(node.op is ops.reductions.sum_ for node in region.nodes):
        return 0.0
    floats = [each for each in inputs if each.is_floating_point() and each.numel()]
    largest = max((each.nan_to_num(0, 0, 0).abs().max().item() for each in floats), default=0.0)
    noise = _ROUNDINGS_OF_A_SUM * torch.finfo(torch.float64).eps * largest
    return noise / tolerance_for(torch.float64)


def _difference(region: Trace, inputs: Tensors, actual: Tensors, expected: Tensors) -> str | None:
    dtypes = {value.dtype for node in region.nodes for value in (*node.inputs, *node.outputs)}
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    floor = _cancellation_floor(region, inputs) if precision is torch.float64 else 0.0
    if compare(actual, expected, precision=precision, floor=floor):
        return None
    # Torch rounds after every operation and a fused kernel does not, so torch may be the one off.
    precise = precise_results(region, inputs)
    for ours, theirs, better in zip(actual, expected, precise, strict=True):
        found = compare(ours, theirs, precision=precision, rerun=better)
        if not found and not compare(ours, better, precision=precision):
            return found.description
    return None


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
        if difference := _difference(self.region, inputs, actual, expected):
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
