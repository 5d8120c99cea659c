"""What a call's inputs are held for: weights, gradients, optimizer state or activations."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from thunderlab.ir import Kernel, Kind, Origin, Trace, Value
from thunderlab.report import schema
from thunderlab.report.profile.profiling_run import ProfilingRun
from thunderlab.util.paths import TORCH_FOLDER
from thunderlab.util.trees import instances_in

_OPTIMIZERS = f"{TORCH_FOLDER}optim{os.sep}"
_GRADIENT_LISTS = ("grads", "d_p_list")  # as the functions of torch.optim name them


class Purpose(NamedTuple):
    """`origin` gives the module that the memory counts for."""

    kind: schema.MemoryKind
    origin: Origin


class OptimizerState(NamedTuple):
    name: str
    tensor: torch.Tensor
    weight: Value


def _optimizers() -> list[torch.optim.Optimizer]:
    """Nothing leads from a parameter to its optimizer, so the garbage collector is asked."""
    classes = [torch.optim.Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _optimizer_state(weights: dict[Value, torch.Tensor]) -> Iterator[OptimizerState]:
    for optimizer in _optimizers() if weights else ():
        states = vars(optimizer).get("state", {})  # A wrapper has none of its own.
        for value, weight in weights.items() if isinstance(states, dict) else ():
            state = states.get(weight)
            for key, item in state.items() if isinstance(state, dict) else ():
                # A subclass of tensor may have no storage of its own.
                for tensor in instances_in(torch.Tensor, item):
                    yield OptimizerState(f"{key} of {value.name}", tensor, value)


def _first_readers(trace: Trace) -> dict[Value, Origin]:
    """A weight belongs to the first module that reads it, and a tied one so counts once."""
    readers: dict[Value, Origin] = {}
    for node in trace.nodes:
        if node.op.kind is not Kind.CHECK and node.origins:
            readers |= {value: node.origins[0] for value in node.inputs if value not in readers}
    return readers


def terms_of(gradient: Value) -> set[Value]:
    """The values that are only added, cast or viewed to make it, as a tied weight's parts are."""
    terms: set[Value] = set()
    pending: list[tuple[Value, dict[Value, Value]]] = [(gradient, {})]
    while pending:
        value, arguments = pending.pop()
        if value in arguments:  # An input of the kernel that was entered.
            value, arguments = arguments[value], {}
        if value in terms or (node := value.producer) is None:
            continue
        terms.add(value)
        if isinstance(node.op, Kernel):
            region = node.op.region
            if (inner := region.outputs[node.outputs.index(value)]) is not None:
                pending.append((inner, dict(zip(region.inputs, node.args, strict=True))))
        elif node.op.kind is Kind.VIEW or node.op.name in ("add", "cast", "clone"):
            pending += ((each, arguments) for each in node.inputs if each.type is not None)
    return terms


def _is_optimizer_step(trace: Trace) -> bool:
    lines = (origin.line for node in trace.nodes for origin in node.origins)
    return any(line is not None and line.filename.startswith(_OPTIMIZERS) for line in lines)


class Holdings:
    """`inputs` has a purpose for each of the call's inputs. `resident` is the optimizer state of
    its weights that the call does not read, but that stays in memory while it runs.
    """

    def __init__(self, profiling_run: ProfilingRun, arguments: Iterable[int]) -> None:
        """`arguments` are the positions of the inputs that the caller passed in."""
        trace = profiling_run.captured
        items = dict(zip(trace.inputs, profiling_run.originals, strict=True))
        readers, is_step = _first_readers(trace), _is_optimizer_step(trace)
        modules = {path for origin in readers.values() for path, _ in origin.modules}
        passed = {trace.inputs[position] for position in arguments}
        weights = {value: item for value, item in items.items() if value.is_parameter}
        # An optimizer's own call is replayed on copies of its state, which go by their names.
        state = [] if is_step else list(_optimizer_state(weights))
        owners = {id(each.tensor): each.weight for each in state}

        def kind_of(value: Value) -> schema.MemoryKind:
            if value.is_parameter:
                return "weights"
            if value.name.endswith(".grad") or (is_step and value.name.startswith(_GRADIENT_LISTS)):
                return "gradients"
            if is_step or id(items[value]) in owners:
                return "optimizer"
            is_buffer = value not in passed and value.name.rpartition(".")[0] in modules
            return "weights" if is_buffer else "activations"

        self.inputs = [
            Purpose(kind_of(value), readers.get(owners.get(id(item), value), Origin()))
            for value, item in items.items()
        ]
        given = set(map(id, items.values()))
        self.resident = [
            (each.name, each.tensor, Purpose("optimizer", readers.get(each.weight, Origin())))
            for each in state
            if id(each.tensor) not in given
        ]
