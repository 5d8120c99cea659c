"""Replaces the runs of commands in a final trace with command buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from thunderlab.executors import native
from thunderlab.executors.command_buffers.buffer import CommandBuffer
from thunderlab.executors.command_buffers.commands import Command, command_for, driver_source
from thunderlab.executors.gemm.operands import Neighbours
from thunderlab.ir import Kernel, Kind, Node, Rewriter, Trace, Value, emit, symbols_in
from thunderlab.passes.free_values import free_values
from thunderlab.passes.lay_out_outputs import LAID_OUT
from thunderlab.passes.liveness import bytes_of

# What the commands of one buffer make. It is allocated first, and no input is freed until the end.
_MAX_BYTES = 16 << 20


@dataclass
class _Run:
    """Consecutive nodes. The commands run after those `before`, and read through the `views`."""

    before: list[Node] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    nbytes: int = 0
    region: Trace | None = None


def with_command_buffers(trace: Trace, *, consume: bool) -> tuple[Trace, list[CommandBuffer]]:
    """Also the buffers, which may be none. With `consume`, the trace frees its inputs too."""
    is_on_cpu = any(x.type is not None and x.device.type == "cpu" for x in trace.inputs)
    if not is_on_cpu or symbols_in(trace.inputs, trace.nodes):
        return trace, []
    (driver,) = native.build_all([driver_source()])
    if isinstance(driver, native.BuildError):
        return trace, []
    runs = list(_runs(trace, driver))
    _find_regions(runs, trace)
    made: list[CommandBuffer] = []
    exact: set[Value] = set()
    with Rewriter(trace, trace.stage) as rewriter:
        for run in runs:
            for node in run.before if run.region else run.nodes:
                is_laid_out = node.op is LAID_OUT and node.args[0] in exact
                if is_laid_out and node.args[0].strides == node.args[1]:
                    rewriter.bind(node.output, rewriter.lookup(node.args[0]))
                else:
                    rewriter.keep(node)
            if run.region:
                made.append(CommandBuffer(run.commands, run.region, driver))
                exact.update(_emit(rewriter, made[-1]))
                for view in run.views:
                    rewriter.keep(view)
        buffered = rewriter.finish()
    return free_values(buffered, inputs=consume), made


def _runs(trace: Trace, driver: ctypes.CDLL) -> Iterator[_Run]:
    around, run = Neighbours(trace), _Run()
    for node in trace.nodes:
        if node.op.kind is Kind.FREE:
            continue
        if (command := command_for(node, around, driver)) is not None:
            nbytes = sum(map(bytes_of, node.outputs))
            if run.nbytes + nbytes > _MAX_BYTES:
                yield run
                run = _Run()
            run.commands.append(command)
            run.nbytes += nbytes
        elif node.op.kind is Kind.VIEW and around.operand(node.outputs[0]).views:
            (run.views if run.commands else run.before).append(node)
        elif node.op.kind is Kind.FACTORY and run.nbytes + bytes_of(node.output) <= _MAX_BYTES:
            run.before.append(node)
            run.nbytes += bytes_of(node.output)
        else:
            if run.commands:
                yield run
                run = _Run()
            run.before.append(node)
        run.nodes.append(node)
    yield run


def _find_regions(runs: Sequence[_Run], trace: Trace) -> None:
    """A result leaves its buffer if a later node needs it, or a view of it, as a tensor."""
    positions = {node: at for at, node in enumerate(trace.nodes)}
    needed: set[Value | None] = set(trace.outputs)

    def note_readers(nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            stays = node.op.kind is not Kind.VIEW or node.op.may_raise
            if stays or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)

    for run in reversed(runs):
        note_readers(run.views)
        made = dict.fromkeys(x for command in run.commands for x in command.node.outputs)
        outputs = tuple(filter(needed.__contains__, made))
        if len(run.commands) < 2 or not outputs:
            note_readers(run.nodes)
            continue
        operands = [each for command in run.commands for each in command.operands]
        inputs = tuple(dict.fromkeys(each.source for each in operands if each.source not in made))
        nodes = {command.node for command in run.commands}.union(*(x.views for x in operands))
        in_order = tuple(sorted(nodes, key=positions.__getitem__))
        run.region = Trace("command_buffer", inputs, in_order, outputs)
        needed.update(inputs)
        note_readers(run.before)


def _emit(rewriter: Rewriter, buffer: CommandBuffer) -> list[Value]:
    """Returns the values of the old trace that it computes."""
    region = buffer.region
    outputs = [x for x in region.outputs if x is not None]
    kernel = Kernel(region.name, buffer.run, executor="c", region=region)
    results = emit(kernel, list(map(rewriter.lookup, region.inputs)), [x.type for x in outputs])
    for old, new in zip(outputs, results, strict=True):
        rewriter.bind(old, new)
    return outputs
