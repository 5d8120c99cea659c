"""One kernel, at the end of a trace, that makes all its elementwise updates in place."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.executors import native
from thunderlab.executors.base import Context
from thunderlab.executors.c.in_place.finding import Updates, find_updates
from thunderlab.executors.c.in_place.recipes import Recipe, recipe_for, source_of
from thunderlab.executors.fusion.launching import conform
from thunderlab.ir import Decision, Kernel, Node, Rewriter, Trace, Value, emit, merge_origins
from thunderlab.ops.state import WRITE

_NAME = "c_update"
_WORTH_THREADS = 1 << 15
_MOST_LINES = 20_000
_ALIGNMENT = 64  # elements, so that threads share no cache line


def claim_updates(trace: Trace, context: Context, declines: Callable[[Node], str | None]) -> Trace:
    """`trace` itself if it has no such updates, or there can be no kernel for them."""
    updates = find_updates(trace, declines, context.unfused)
    if not updates.parts:
        return trace
    plan = _Plan(updates)
    helpers, text = source_of(list(plan.recipes))
    if text.count("\n") > _MOST_LINES:
        return trace
    (library,) = native.build_all([helpers + text])
    if isinstance(library, native.BuildError):
        return trace
    members = {node for part in updates.parts for node in (*part.nodes, *part.ends)}
    nodes = tuple(node for node in trace.nodes if node in members)
    region = Trace(_NAME, tuple(plan.tensors), nodes, ())
    run = _Launcher(library, plan, region)
    kernel = Kernel(
        _NAME, run, executor="c", region=region, sources={"c": text, "c helpers": helpers}
    )

    needed, staying = set(trace.outputs), []
    for node in reversed(trace.nodes):
        if node not in members or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            staying.append(node)
    staying.reverse()
    with Rewriter(trace, "c") as rewriter:
        rewriter.nodes += [node for node in staying if node.op is not WRITE]
        kept = set(staying)
        removed = [node for node in nodes if node not in kept]
        with rewriter.replacing(removed, "fused", merge_origins(n.origins for n in nodes)):
            emit(kernel, region.inputs, None)
        rewriter.nodes += [node for node in staying if node.op is WRITE]
        reason = f"fused into {_NAME}, which writes in place"
        rewriter.decisions += [Decision("c", node.id, "claimed", reason) for node in removed]
        return rewriter.finish()


class _Plan:
    """Holds a `struct plan` of driver.h at `address`."""

    def __init__(self, updates: Updates) -> None:
        self.recipes: dict[Recipe, int] = {}
        self.tensors: dict[Value, int] = {}
        self.elements = slots = 0
        rows, operands = array("l"), array("l")
        written = set()
        for part in updates.parts:
            recipe, tensors = recipe_for(part, updates.uniform)
            targets = [end.args[0] for end in part.ends if end.op is WRITE]
            size = targets[0].numel if targets else 0
            number = self.recipes.setdefault(recipe, len(self.recipes))
            rows.extend((number, len(operands), slots, self.elements, size))
            operands.extend(self.tensors.setdefault(x, len(self.tensors)) for x in tensors)
            written.update(targets)
            slots += recipe.slots
            self.elements += size + -size % _ALIGNMENT
        self.written = [at for at, value in enumerate(self.tensors) if value in written]
        extents = array(
            "l", (n for x in self.tensors for n in (x.tensor_type.nbytes, x in written))
        )
        self._tables = extents, rows, operands
        counts = len(self.tensors), len(updates.parts), slots, self.elements
        self._struct = array("l", (*counts, *(table.buffer_info()[0] for table in self._tables)))
        self.address = self._struct.buffer_info()[0]


class _Launcher:
    def __init__(self, library: ctypes.CDLL, plan: _Plan, region: Trace) -> None:
        self.plan = plan
        self.types = [value.tensor_type for value in region.inputs]
        self.in_torch = functools.cache(region.to_callable)
        self.kernel = library["kernel"]
        self.kernel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
        self.are_as_last_time: Callable[..., bool] = lambda *tensors: False

    def __call__(self, *tensors: torch.Tensor) -> None:
        if not self.launch(tensors):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self.in_torch()(*tensors)  # If a check failed, this says which.

    def launch(self, given: Sequence[torch.Tensor]) -> bool:
        plan = self.plan
        tensors = given if self.are_as_last_time(*given) else self.conformed(given)
        if tensors is None:
            return False
        pointers = array("L", map(torch.Tensor.data_ptr, tensors))
        threads = torch.get_num_threads() if plan.elements > _WORTH_THREADS else 1
        if self.kernel(plan.address, pointers.buffer_info()[0], threads):
            return False
        torch._C._increment_version([tensors[at] for at in plan.written])
        return True

    def conformed(self, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        tensors: list[Any] = list(map(conform, given, self.types))
        if any(tensor is None for tensor in tensors):
            return None
        if any(tensors[at] is not given[at] for at in self.plan.written):
            return None
        if all(ours is theirs for ours, theirs in zip(tensors, given, strict=True)):
            self.are_as_last_time = torch._C._dynamo.guards.TensorGuards(  # type: ignore[attr-defined]
                *given, dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check
        return tensors


def as_one_stage(first: Trace, second: Trace) -> Trace:
    """`second`, with the record of both passes."""
    return dataclasses.replace(
        second,
        edits=first.edits + second.edits,
        decisions=first.decisions + second.decisions,
        seconds=first.seconds + second.seconds,
    )
