"""The bytes that tensors hold as a trace runs. A storage counts once, however many view it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from thunderlab._torch import TorchDispatchMode
from thunderlab.ir import Node, Value
from thunderlab.ir.interpreter import Observer
from thunderlab.ops.autograd_operators import AutogradGraph
from thunderlab.report import schema
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.profile.profiling_run import ProfilingRun
from thunderlab.util.trees import tensors_in

Returned = TypeVar("Returned")

_MAX_LISTED = 200
_NOTE = (
    "Bytes of all tensors alive in a replay, with inputs, weights and gradients. Scratch memory "
    "inside an operator and idle memory in allocators are not counted, for eager either."
)


def _storages(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if tensor.layout is torch.strided and (storage := tensor.untyped_storage()).nbytes():
            yield storage


@dataclass(eq=False)
class _Block:
    value: Value
    size: int
    first_step: int
    end_step: int | None = None


class _Ledger(Observer):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.steps: list[schema.MemoryStep] = []
        self.live: dict[int, _Block] = {}
        self._holders: Counter[int] = Counter()
        self._total = 0
        # An operator that torch differentiates returns a graph, which holds tensors of its own.
        self._in_graphs: dict[int, list[int]] = {}
        self._blocks_of: dict[Value, list[_Block]] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if all(output.type is not None for output in node.outputs):
            return node.op.run(*args, **kwargs)
        # Under any hooks, a graph lists what it saves.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return node.op.run(*args, **kwargs)

    def hold(self, value: Value, item: Any) -> None:
        is_tensor = isinstance(item, torch.Tensor)
        cells = item.cells if type(item) is AutogradGraph else [[item]] if is_tensor else []
        storages = list(_storages([tensor for cell in cells for tensor in cell]))
        for storage in storages:
            if storage.data_ptr() not in self.live:
                self.blocks.append(_Block(value, storage.nbytes(), len(self.steps)))
                self.live[storage.data_ptr()] = self.blocks[-1]
                self._total += storage.nbytes()
        if storages and not is_tensor:
            self._in_graphs[id(item)] = [storage.data_ptr() for storage in storages]
        addresses = self._addresses(item)
        self._holders.update(addresses)
        # A value's gradient is later bound under the same key.
        self._blocks_of.setdefault(value, [self.live[address] for address in addresses])

    def _addresses(self, item: Any) -> list[int]:
        if isinstance(item, torch.Tensor):
            return [storage.data_ptr() for storage in _storages([item])]
        return [address for address in self._in_graphs.get(id(item), ()) if address in self.live]

    def finished(self, node: Node) -> None:
        self.steps.append({"node": node.id, "phase": self.phase, "bytes": self._total})

    def drop(self, item: Any) -> None:
        for address in self._addresses(item):
            self._holders[address] -= 1
            if not self._holders[address]:
                block = self.live.pop(address)
                block.end_step = len(self.steps)
                self._total -= block.size

    def blocks_behind(self, values: Iterable[Value | None]) -> list[_Block]:
        blocks = (block for v in values if v is not None for block in self._blocks_of.get(v, ()))
        return list(dict.fromkeys(blocks))


def measure_memory(
    profiling_run: ProfilingRun, catalog: Catalog, names: dict[Value, str], eager_peak: int | None
) -> schema.Memory:
    ledger, program = _Ledger(), profiling_run.program
    profiling_run.reset()
    profiling_run.stepwise(ledger)
    steps = ledger.steps
    peak_step = max(range(len(steps)), key=lambda step: steps[step]["bytes"], default=0)
    at_peak = [
        block
        for block in ledger.blocks
        if block.first_step <= peak_step and (block.end_step is None or peak_step < block.end_step)
    ]
    saved = ledger.blocks_behind(program.forward_stages[-1].outputs[at] for at in program.saved)

    def listed(blocks: list[_Block]) -> list[schema.Allocation]:
        blocks = sorted(blocks, key=lambda block: -block.size)
        entries = [_allocation(block, catalog, names) for block in blocks[:_MAX_LISTED]]
        if rest := blocks[_MAX_LISTED:]:
            size, name = sum(block.size for block in rest), f"{len(rest)} smaller tensors"
            entries.append({"name": name, "type": "", "bytes": size, "node": None, "line": None})
        return entries

    return {
        "peak": sum(block.size for block in at_peak),
        "peak_step": peak_step,
        "eager_peak": eager_peak,
        "note": _NOTE,
        "steps": steps,
        "at_peak": listed(at_peak),
        "saved": listed(saved),
    }


def footprint(profiling_run: ProfilingRun) -> tuple[int, int]:
    """The peak, and the bytes saved for the backward pass beyond inputs and weights."""
    ledger, program = _Ledger(), profiling_run.program
    profiling_run.reset()
    profiling_run.stepwise(ledger)
    saved = ledger.blocks_behind(program.forward_stages[-1].outputs[at] for at in program.saved)
    peak = max((step["bytes"] for step in ledger.steps), default=0)
    return peak, sum(block.size for block in saved if block.value.producer is not None)


def _allocation(block: _Block, catalog: Catalog, names: dict[Value, str]) -> schema.Allocation:
    value, maker = block.value, block.value.producer
    known = maker is not None and maker.id in catalog.nodes
    return {
        "name": names.get(value) or value.name or "gradient",
        "type": str(value.type or "kept by torch's autograd"),
        "bytes": block.size,
        "node": maker.id if maker is not None and known else None,
        "line": catalog.line_of(value),
    }


class _EagerLedger(TorchDispatchMode):
    """Eager's saved tensors are out of an observer's sight, so this watches storages die."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.peak = 0
        self.watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in _storages(tensors):
            key, size = storage._cdata, storage.nbytes()
            if key not in self.watched:
                self.watched[key] = weakref.ref(storage, lambda _, k=key, s=size: self._died(k, s))  # type: ignore[misc]
                self.total += size
        self.peak = max(self.peak, self.total)

    def _died(self, key: int, size: int) -> None:
        del self.watched[key]
        self.total -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.watch(tensors_in(result))
        return result


def with_peak(profiling_run: ProfilingRun, call: Callable[[], Returned]) -> tuple[Returned, int]:
    """What a call that runs in torch returns, and the most bytes that were alive in it."""
    profiling_run.reset()
    ledger = _EagerLedger()
    ledger.watch(tensors_in(profiling_run.inputs))
    ledger.watch(profiling_run.cotangents.values())
    try:
        with ledger:
            return call(), ledger.peak
    finally:
        ledger.watched.clear()
