"""The bytes that tensors hold as a trace runs. A storage counts once, however many view it."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import torch

from thunderlab._torch import TorchDispatchMode
from thunderlab.executors.gemm.int8 import is_int8_matmul
from thunderlab.executors.gemm.int8_copies import copy_held_for
from thunderlab.ir import Kernel, Node, Origin, TensorType, Trace, Value
from thunderlab.ir.interpreter import Observer
from thunderlab.ops.autograd_operators import AutogradGraph
from thunderlab.report import schema
from thunderlab.report.document.catalog import Catalog, origin_of
from thunderlab.report.profile.holdings import Holdings, Purpose, terms_of
from thunderlab.report.profile.profiling_run import ProfilingRun
from thunderlab.runtime.pipeline import Program
from thunderlab.util.trees import tensors_in

Returned = TypeVar("Returned")

_MAX_LISTED = 200
_NOTE = (
    "Bytes of all tensors alive in a replay. Weights include buffers and int8 copies, and "
    "activations include the inputs. Optimizer state is that of the weights which the call uses. "
    "Scratch memory inside an operator and idle memory in allocators are not counted, for eager "
    "either."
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
    purpose: Purpose | None = None  # None for an activation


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
        self.int8_copies: dict[int, _Block] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if all(output.type is not None for output in node.outputs):
            returned = node.op.run(*args, **kwargs)
            if isinstance(node.op, Kernel):
                self._note_int8_copies(node.op.region, args)
            return returned
        # Under any hooks, a graph lists what it saves.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return node.op.run(*args, **kwargs)

    def _note_int8_copies(self, region: Trace, args: Sequence[Any]) -> None:
        for node in filter(is_int8_matmul, region.nodes):
            weight = node.args[1]
            if weight in region.inputs and (
                packed := copy_held_for(tensor := args[region.inputs.index(weight)])
            ):
                stored = self.live[tensor.untyped_storage().data_ptr()].value
                copy = Value(TensorType.of(packed.levels), f"int8 copy of {stored.name}")
                purpose = Purpose("weights", node.origins[0] if node.origins else Origin())
                block = _Block(copy, packed.levels.nbytes + packed.scales.nbytes, 0, None, purpose)
                self.int8_copies.setdefault(packed.levels.data_ptr(), block)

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

    def blocks_in(self, item: Any) -> list[_Block]:
        return [self.live[address] for address in self._addresses(item) if address in self.live]

    def blocks_behind(self, values: Iterable[Value | None]) -> list[_Block]:
        blocks = (block for v in values if v is not None for block in self._blocks_of.get(v, ()))
        return list(dict.fromkeys(blocks))


class _Census:
    """Every block of one replay with its purpose, and those that are resident throughout it."""

    def __init__(self, profiling_run: ProfilingRun, arguments: Iterable[int] = ()) -> None:
        ledger, program = _Ledger(), profiling_run.program
        holdings = Holdings(profiling_run, arguments)
        final = program.forward_stages[-1]
        profiling_run.reset()
        _, gradients = profiling_run.stepwise(ledger)
        for value, purpose in zip(final.inputs, holdings.inputs, strict=True):
            for block in ledger.blocks_behind([value]):
                block.purpose = block.purpose or purpose
        for position, gradient in zip(profiling_run.sources, gradients, strict=False):
            blocks = ledger.blocks_in(gradient)
            if holdings.inputs[position].kind == "weights":
                blocks += ledger.blocks_behind(t for each in blocks for t in terms_of(each.value))
            for block in blocks:
                block.purpose = block.purpose or holdings.inputs[position]._replace(
                    kind="gradients"
                )
        for value, position in _gradients_in_step(program):
            for block in ledger.blocks_behind([value]):
                block.purpose = block.purpose or holdings.inputs[position]._replace(
                    kind="gradients"
                )
        state = {
            storage.data_ptr(): _Block(
                Value(TensorType.of(tensor), name), storage.nbytes(), 0, None, purpose
            )
            for name, tensor, purpose in holdings.resident
            for storage in _storages([tensor])
        }
        self.idle_state = _size(state.values())
        resident = [*state.values(), *ledger.int8_copies.values()]
        self.resident = _size(resident)
        self.blocks = [*ledger.blocks, *resident]
        self.steps: list[schema.MemoryStep] = [
            {**step, "bytes": step["bytes"] + self.resident} for step in ledger.steps
        ]
        totals = [step["bytes"] for step in self.steps]
        self.peak_step = totals.index(max(totals)) if totals else 0
        self.at_peak = [
            block
            for block in self.blocks
            if block.first_step <= self.peak_step
            and (block.end_step is None or self.peak_step < block.end_step)
        ]
        saved = ledger.blocks_behind(final.outputs[at] for at in program.saved)
        if program.shared.takes_gradients:
            saved = ledger.blocks_behind(_read_by_gradients(final))
            saved = [each for each in saved if origin_of(each.value).forward_node is None]
        # Inputs and weights would be in memory anyway.
        self.saved = [block for block in saved if block.value.producer is not None]

    def curves(self) -> dict[str, list[int]]:
        count = len(self.steps)
        changes = {kind: [0] * (count + 1) for kind in get_args(schema.MemoryKind)}
        for block in self.blocks:
            own = changes[_purpose_of(block).kind]
            own[block.first_step] += block.size
            own[count if block.end_step is None else block.end_step] -= block.size
        return {kind: list(itertools.accumulate(own[:count])) for kind, own in changes.items()}


def _gradients_in_step(program: Program) -> Iterator[tuple[Value, int]]:
    """The final trace's values that are a weight's gradient, each with that weight's position."""
    final, parts = program.forward_stages[-1], program.shared.step_parts
    weights = [(at, value) for at, value in enumerate(final.inputs) if value.is_parameter]
    by_name = {f"grad_{value.name}": at for at, value in weights}
    by_shape = {value.shape: at for at, value in weights}
    for node in final.nodes if program.shared.takes_gradients else ():
        for value in node.outputs:
            if value.name in by_name:
                yield value, by_name[value.name]
            elif value in final.outputs and "forward" not in parts.of_node(node):
                at = by_shape.get(value.shape)  # It was clipped, or else scaled.
                if at is not None:
                    yield value, at


def _purpose_of(block: _Block) -> Purpose:
    return block.purpose or Purpose("activations", origin_of(block.value))


def _read_by_gradients(step: Trace) -> Iterator[Value]:
    """A whole training step returns nothing for its backward pass, which is in the same trace."""
    for node in step.nodes:
        if any(origin.forward_node is not None for origin in node.origins):
            yield from node.inputs


def _size(blocks: Iterable[_Block]) -> int:
    return sum(block.size for block in blocks)


def footprint(profiling_run: ProfilingRun) -> tuple[int, int]:
    """The peak, and the bytes saved for the backward pass."""
    census = _Census(profiling_run)
    return _size(census.at_peak), _size(census.saved)


def measure_memory(
    profiling_run: ProfilingRun,
    catalog: Catalog,
    names: dict[Value, str],
    eager_peak: int | None,
    arguments: Iterable[int],
) -> schema.Memory:
    """`eager_peak` is from `with_peak`, and `arguments` are as for `Holdings`."""
    census = _Census(profiling_run, arguments)

    def listed(blocks: list[_Block]) -> list[schema.Allocation]:
        blocks = sorted(blocks, key=lambda block: -block.size)
        entries = [_allocation(block, catalog, names) for block in blocks[:_MAX_LISTED]]
        if rest := blocks[_MAX_LISTED:]:
            size, name = _size(rest), f"{len(rest)} smaller tensors"
            entries.append({"name": name, "type": "", "bytes": size, "node": None, "line": None})
        return entries

    return {
        "peak": _size(census.at_peak),
        "peak_step": census.peak_step,
        "eager_peak": None if eager_peak is None else eager_peak + census.idle_state,
        "note": _NOTE,
        "steps": census.steps,
        "at_peak": listed(census.at_peak),
        "saved": listed(census.saved),
        "saved_bytes": _size(census.saved),
        "kinds": census.curves(),
        "modules": _by_module(census, catalog),
        "resident": census.resident,
    }


def _by_module(census: _Census, catalog: Catalog) -> list[schema.ModuleMemory]:
    rows: dict[int | None, schema.ModuleMemory] = {}

    def row_of(block: _Block) -> schema.ModuleMemory:
        module = catalog.module(_purpose_of(block).origin.modules)
        empty = schema.ModuleMemory(
            module=module, weights=0, gradients=0, optimizer=0, activations=0, saved=0
        )
        return rows.setdefault(module, empty)

    for block in census.at_peak:
        row_of(block)[_purpose_of(block).kind] += block.size
    for block in census.saved:
        row_of(block)["saved"] += block.size
    return list(rows.values())


def _allocation(block: _Block, catalog: Catalog, names: dict[Value, str]) -> schema.Allocation:
    value, maker, purpose = block.value, block.value.producer, _purpose_of(block)
    known = maker is not None and maker.id in catalog.nodes
    return {
        "name": (maker is None and value.name) or names.get(value) or value.name or "gradient",
        "type": str(value.type or "kept by torch's autograd"),
        "bytes": block.size,
        "node": maker.id if maker is not None and known else None,
        "line": catalog.line(origin_of(value).line),
        "kind": purpose.kind,
        "module": catalog.module(purpose.origin.modules),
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
