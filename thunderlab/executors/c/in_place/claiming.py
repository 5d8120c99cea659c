"""One kernel, at the end of a trace, that makes all its elementwise updates in place."""

from __future__ import annotations

import ctypes
import dataclasses
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.executors import native
from thunderlab.executors.base import Context
from thunderlab.executors.c.in_place.templates import Template, source_of, template_for
from thunderlab.executors.kernel.launcher import KnownLayouts
from thunderlab.executors.kernel.prebuilt import CountedReference, Prebuilt
from thunderlab.executors.kernel.reference import Run, Tensors
from thunderlab.executors.kernel.validation import Trial, validated
from thunderlab.executors.updates.finding import Update, find_updates
from thunderlab.executors.updates.replacing import with_update_kernel
from thunderlab.executors.updates.trying import conformed, try_update
from thunderlab.ir import Kernel, Node, Trace, Value

_NAME = "c_update"
_WORTH_THREADS = 1 << 15
_MAX_LINES = 20_000
_ALIGNMENT = 64  # elements, so that threads share no cache line


def claim_updates(trace: Trace, context: Context, declines: Callable[[Node], str | None]) -> Trace:
    """`trace` itself if it has no such updates, or there can be no kernel for them."""
    updates = find_updates(trace, lambda node: declines(node) is None, context.unfused)
    if not updates.parts:
        return trace
    templates: dict[Template, int] = {}
    bound = []
    for update in updates.parts:
        template, tensors = template_for(update, updates.uniform)
        bound.append(
            _BoundUpdate(
                update, templates.setdefault(template, len(templates)), template.slots, tensors
            )
        )
    plan = _UpdateTable(bound, {x: x.numel for each in bound for x in each.tensors})
    helpers, text = source_of(list(templates))
    if text.count("\n") > _MAX_LINES:
        return trace
    (library,) = native.build_all([helpers + text])
    if isinstance(library, native.BuildError):
        return trace
    members = {node for part in updates.parts for node in (*part.nodes, *part.ends)}
    nodes = tuple(node for node in trace.nodes if node in members)
    region = Trace(_NAME, tuple(plan.tensors), nodes, ())
    fallback, sources = CountedReference(region), {"c": text, "c helpers": helpers}
    launcher = _UpdateCall(library, plan, region, fallback)
    kernel = Kernel(_NAME, launcher, executor="c", region=region, sources=sources)
    candidate = _UpdateCandidate(region, launcher, fallback, native.identity_of(library))
    candidate.bound = bound
    kernel.run = validated(candidate, kernel)

    return with_update_kernel(trace, kernel)


@dataclasses.dataclass(frozen=True)
class _BoundUpdate:
    """An update, with its template's number and slots, and the tensors that the template takes."""

    update: Update
    template: int
    slots: int
    tensors: Sequence[Value]


class _UpdateTable:
    """Holds a `struct plan` of driver.h at `address`. `sizes` are the tensors', in elements."""

    def __init__(self, bound: Sequence[_BoundUpdate], sizes: Mapping[Value, int]) -> None:
        self._arguments = bound, sizes
        self.tensors: dict[Value, int] = {}
        self.elements = slots = 0
        rows, operands = array("l"), array("l")
        written = set()
        for each in bound:
            targets = [end.args[0] for end in each.update.writes]
            size = sizes[targets[0]] if targets else 0
            rows.extend((each.template, len(operands), slots, self.elements, size))
            operands.extend(self.tensors.setdefault(x, len(self.tensors)) for x in each.tensors)
            written.update(targets)
            slots += each.slots
            self.elements += size + -size % _ALIGNMENT
        self.written = [at for at, value in enumerate(self.tensors) if value in written]
        extents = array(
            "l", (n for x in self.tensors for n in (sizes[x] * x.dtype.itemsize, x in written))
        )
        self._tables = extents, rows, operands
        counts = len(self.tensors), len(bound), slots, self.elements
        self._struct = array("l", (*counts, *(table.buffer_info()[0] for table in self._tables)))
        self.address = self._struct.buffer_info()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _UpdateTable, self._arguments


class _UpdateCall:
    def __init__(
        self, library: ctypes.CDLL, plan: _UpdateTable, region: Trace, reference: Run
    ) -> None:
        self.plan, self.reference = plan, reference
        self.types = [value.tensor_type for value in region.inputs]
        self.kernel = library["kernel"]
        self.kernel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
        self.known = KnownLayouts()

    def __call__(self, *tensors: torch.Tensor) -> Tensors:
        # If a check failed, the reference says which.
        return () if self.launch(tensors) else self.reference(*tensors)

    def launch(self, given: Sequence[torch.Tensor]) -> bool:
        plan = self.plan
        tensors = given if self.known.match(*given) else self.conformed(given)
        if tensors is None:
            return False
        pointers = array("L", map(torch.Tensor.data_ptr, tensors))
        threads = torch.get_num_threads() if plan.elements > _WORTH_THREADS else 1
        if self.kernel(plan.address, pointers.buffer_info()[0], threads):
            return False
        _torch.increment_version([*map(tensors.__getitem__, plan.written)])
        return True

    def conformed(self, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        tensors = conformed(given, self.types, self.plan.written)
        if tensors is not None and all(map(operator.is_, tensors, given)):
            self.known.learn(*given)
        return tensors


class _UpdateCandidate(Prebuilt):
    """Each template is tried on its largest update."""

    bound: Sequence[_BoundUpdate]

    def trial(self, run: Any, inputs: Tensors) -> Trial:
        if run.conformed(inputs) is None:
            return Trial(None, is_conclusive=False)
        given = dict(zip(self.region.inputs, inputs, strict=True))
        writing = [each for each in self.bound if each.update.writes]
        writing.sort(key=lambda each: each.update.writes[0].args[0].numel)
        largest = {each.template: each for each in writing}
        conclusive = [self._try(each, run.kernel, given) for each in largest.values()]
        return Trial(None, all(conclusive))

    def _try(self, one: _BoundUpdate, kernel: Any, given: Mapping[Value, torch.Tensor]) -> bool:
        def launch(copies: Mapping[Value, torch.Tensor]) -> bool:
            plan = _UpdateTable([one], {x: copy.numel() for x, copy in copies.items()})
            pointers = array("L", (copies[x].data_ptr() for x in plan.tensors))
            return not kernel(plan.address, pointers.buffer_info()[0], torch.get_num_threads())

        return try_update(one.update, {x: given[x] for x in one.tensors}, launch)
