"""One kernel, at the end of a trace, that makes a device's elementwise updates in place."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from thunderlab import _torch, ops
from thunderlab.executors.kernel.launcher import KnownLayouts, Launcher, SizeExpressions
from thunderlab.executors.kernel.reference import Run, Tensors
from thunderlab.executors.kernel.validation import Candidate, Trial, validated
from thunderlab.executors.triton import compiling, launching
from thunderlab.executors.triton.update_writer import (
    BLOCK,
    Operand,
    Template,
    kernel_for,
    template_for,
)
from thunderlab.executors.triton.writer import HEADER, KernelSource
from thunderlab.executors.updates.finding import Update, Updates
from thunderlab.executors.updates.replacing import with_update_kernel
from thunderlab.executors.updates.trying import conformed, try_update
from thunderlab.ir import Kernel, Trace, Value
from thunderlab.util.extents import element_span, overlapping

_NAME = "triton_update"


class _BoundUpdate(NamedTuple):
    update: Update
    operands: Sequence[Operand]

    @property
    def target(self) -> Value:
        return self.update.writes[0].args[0]  # type: ignore[no-any-return]


def claim_updates(trace: Trace, updates: Updates) -> Trace:
    """`updates` are all on one device."""
    by_template: dict[Template, list[_BoundUpdate]] = {}
    for update in updates.parts:
        template, operands = template_for(update, updates.uniform)
        by_template.setdefault(template, []).append(_BoundUpdate(update, operands))
    values = [x.value for group in by_template.values() for each in group for x in each.operands]
    members = {node for part in updates.parts for node in (*part.nodes, *part.ends)}
    members.update(x.producer for x in values if x.producer and _place_of(x)[0] is not x)
    inputs = tuple(dict.fromkeys(_place_of(x)[0] for x in values))
    region = Trace(_NAME, inputs, tuple(node for node in trace.nodes if node in members), ())
    candidate = _UpdateCandidate(region, by_template)
    sources = candidate.sources
    kernel = Kernel(_NAME, candidate.reference, executor="triton", region=region, sources=sources)
    kernel.run = validated(candidate, kernel)
    return with_update_kernel(trace, kernel)


def _place_of(value: Value) -> tuple[Value, int]:
    """A tensor and a position in it. One number of a vector needs no view to be made for it."""
    node = value.producer
    if node is not None and node.op is ops.slice and value.shape == (1,):
        vector, _, start, *_ = node.args
        if not vector.tensor_type.is_symbolic and type(start) is int:
            return vector, start
    return value, 0


class _UpdateCandidate(Candidate):
    def __init__(self, region: Trace, by_template: Mapping[Template, list[_BoundUpdate]]) -> None:
        super().__init__(region)
        self._groups = [
            (kernel_for(template, template.slots_for(len(group))), group)
            for template, group in by_template.items()
        ]
        self._device = region.inputs[0].device
        self._positions = {value: at for at, value in enumerate(region.inputs)}
        self._types = [value.tensor_type for value in region.inputs]
        updates = (each.update for group in by_template.values() for each in group)
        self._written = [self._positions[w.args[0]] for each in updates for w in each.writes]
        self.sources["triton"] = "\n\n".join([HEADER, *(each.text for each, _ in self._groups)])

    def prepare(self, inputs: Tensors) -> Run:
        known = KnownLayouts()
        spans = [element_span(t.shape, t.strides) * t.dtype.itemsize for t in self._types]
        apart = functools.partial(overlapping, spans=spans, written=frozenset(self._written))
        launch = Launcher(
            ["*given"],
            SizeExpressions(()),
            reference=self.reference,
            known=known,
            conformed=functools.partial(self._conformed, known),
            overlapping=apart,
            data_ptr=torch.Tensor.data_ptr,
            increment_version=_torch.increment_version,
            written=self._written,
        )
        launching.enter_device(launch, self._device)
        launch.lines.append("tensors = given if known.match(*given) else conformed(given)")
        launch.fall_back_if("tensors is None or overlapping(tensors)")
        launch.lines.append("at = list(map(data_ptr, tensors))")
        copied = self._copy_written_numbers(launch)

        def address(operand: Operand) -> str:
            if operand in copied:
                return copied[operand]
            tensor, position = _place_of(operand.value)
            offset = position and position * tensor.strides[0] * tensor.dtype.itemsize
            return f"at[{self._positions[tensor]}]" + (f" + {offset}" if offset else "")

        for source, group in self._groups:
            self._launch(launch, source, group, address, operator.attrgetter("numel"))
        if self._device.type == "cuda":
            kernels = [compiling.loaded(source, self._device) for source, _ in self._groups]
            self.sources |= compiling.assembly(kernels)
        return launch.function(
            "increment_version(list(map(given.__getitem__, written)))", "return ()"
        )

    def _conformed(self, known: KnownLayouts, given: Tensors) -> Tensors | None:
        tensors = conformed(given, self._types, self._written)
        if tensors is not None and all(map(operator.is_, tensors, given)):
            known.learn(*given)
        return tensors

    def _copy_written_numbers(self, launch: Launcher) -> dict[Operand, str]:
        """Programs run in any order, so they read a copy of a single number that one writes."""
        written, alike = set(self._written), dict[object, dict[Operand, None]]()
        for _, group in self._groups:
            for operand in (x for each in group for x in each.operands if x.is_single):
                if self._positions.get(operand.value) in written:
                    alike.setdefault((operand.value.dtype, operand.value.shape), {})[operand] = None
        launch.bound["stack"], addresses = torch.stack, {}
        for number, operands in enumerate(alike.values()):
            parts = ", ".join(f"tensors[{self._positions[x.value]}]" for x in operands)
            launch.lines.append(f"copy{number} = stack([{parts}])")
            launch.lines.append(f"copy{number}_at = copy{number}.data_ptr()")
            for position, operand in enumerate(operands):
                addresses[operand] = f"copy{number}_at + {position * operand.value.dtype.itemsize}"
        return addresses

    def _launch(
        self,
        launch: Launcher,
        source: KernelSource,
        group: Sequence[_BoundUpdate],
        address: Callable[[Operand], str],
        size_of: Callable[[Value], int],
    ) -> None:
        compiled = compiling.loaded(source, self._device) if self._device.type == "cuda" else None
        width = 2 + len(group[0].operands)
        slots = len(source.sizes) // width
        for start in range(0, len(group), slots):
            programs, arguments = 0, []
            for each in group[start : start + slots]:
                size = size_of(each.target)
                arguments += [str(programs), str(size), *map(address, each.operands)]
                programs += -(-size // BLOCK)
            arguments += [str(programs)] * (len(source.sizes) - len(arguments))  # Unused slots.
            launching.add_launch(launch, source, compiled, str(programs), [], arguments)

    def trial(self, run: Run, inputs: Tensors) -> Trial:
        if conformed(inputs, self._types, self._written) is None:
            return Trial(None, is_conclusive=False)
        conclusive = []
        for source, group in self._groups:
            largest, given = max(group, key=lambda each: each.target.numel), {}
            for value, _ in largest.operands:
                tensor, position = _place_of(value)
                whole = inputs[self._positions[tensor]]
                given[value] = whole if tensor is value else whole[position : position + 1]
            on_copies = functools.partial(self._on_copies, source, largest)
            conclusive.append(try_update(largest.update, given, on_copies))
        return Trial(None, all(conclusive))

    def _on_copies(
        self, source: KernelSource, one: _BoundUpdate, copies: Mapping[Value, torch.Tensor]
    ) -> bool:
        launch = Launcher(["*at"], SizeExpressions(()))
        launching.enter_device(launch, self._device)
        names = {value: f"at[{position}]" for position, value in enumerate(copies)}
        self._launch(launch, source, [one], lambda x: names[x.value], lambda x: copies[x].numel())
        launch.function()(*map(torch.Tensor.data_ptr, copies.values()))
        return True
