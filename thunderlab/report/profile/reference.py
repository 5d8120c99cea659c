"""The captured trace, in a form that torch's autograd can differentiate, and in one to time."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Rewriter, Trace, Value, map_values
from thunderlab.ir.interpreter import Observer
from thunderlab.ops.differentiation import GRADIENTS
from thunderlab.ops.state import CHECK_VALUE, WRITE
from thunderlab.passes.aliasing import Owners
from thunderlab.util.trees import tensors_in

Run = Callable[..., Any]

_IN_PLACE: dict[str, Run] = {
    "add": torch.Tensor.add_,
    "sub": torch.Tensor.sub_,
    "mul": torch.Tensor.mul_,
    "div": torch.Tensor.div_,
    "lerp": torch.Tensor.lerp_,
    "relu": torch.Tensor.relu_,
    "addcmul": lambda x, a, b, value: x.addcmul_(a, b, value=value),
    "addcdiv": lambda x, a, b, value: x.addcdiv_(a, b, value=value),
}
# Capture holds a Python number that may change as a tensor of one of these.
_PYTHON_DTYPES = (torch.float64, torch.int64, torch.bool)


def _saving_copies(run: Run) -> Run:
    def run_saving_copies(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return run(*args, **kwargs)

    return run_saving_copies


def _endangered(captured: Trace, in_place: Container[Node] = ()) -> Iterator[Node]:
    """The nodes that read what is later overwritten. One in place minds its own write itself."""
    owners, overwritten = Owners(captured.nodes), set[Value]()
    for node in reversed(captured.nodes):
        if node.op is GRADIENTS:  # What follows, as the optimizer does, comes too late to matter.
            overwritten.clear()
        elif node.op.kind is Kind.WRITE:
            if node.args[1].producer not in in_place:
                overwritten.add(owners[node.args[0]])
        elif node.op.kind is not Kind.VIEW:
            if any(owners[value] in overwritten for value in node.inputs):
                yield node
            if node in in_place:
                overwritten.add(owners[node.args[0]])


def _rewritten(
    captured: Trace,
    runs: Mapping[Node, Run],
    constants: Mapping[Node, torch.Tensor],
    left_out: Container[Node],
) -> Trace:
    with Rewriter(captured, captured.stage) as rewriter:
        for node in captured.nodes:
            if node in left_out:
                continue
            if node not in runs and node not in constants:
                rewriter.keep(node)
                continue
            op = copy.copy(node.op)
            if node in constants:
                op.run, args, kwargs = (lambda known=constants[node]: known), (), {}
            else:
                op.run = runs[node]
                args, kwargs = map_values(rewriter.lookup, (node.args, node.kwargs))
            outputs = [Value(output.type, output.name) for output in node.outputs]
            changed = Node(
                op, args, kwargs, outputs, unpacks=node.unpacks, origins=node.origins, id=node.id
            )
            rewriter.adopt(node, changed)
        return rewriter.finish(drop_dead=False)


def eager_reference(captured: Trace) -> Trace:
    """`x.div_(y)` is captured as `write(x, div(x, y))`, which overwrites what `div` has saved.

    So a node that reads what is later overwritten saves copies, as eager's `div_` does.
    """
    runs = {node: _saving_copies(node.op.run) for node in _endangered(captured)}
    return _rewritten(captured, runs, {}, ()) if runs else captured


def _is_python_arithmetic(node: Node) -> bool:
    if node.op.kind not in (Kind.POINTWISE, Kind.FACTORY) or node.op.effect:
        return False
    values = (*node.outputs, *node.inputs)
    are_numbers = all(v.type and v.shape == () and v.device.type == "cpu" for v in values)
    return are_numbers and any(value.dtype in _PYTHON_DTYPES for value in values)


class Rehearsal(Observer):
    """Watches one run of the reference, for what `timed_reference` has to know. By node id."""

    def __init__(self) -> None:
        self.differentiated: set[int] = set()
        self.numbers: dict[int, torch.Tensor] = {}

    def call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = super().call(node, args, kwargs)
        if any(tensor.requires_grad for tensor in tensors_in(returned)):
            self.differentiated.add(node.id)
        elif _is_python_arithmetic(node):
            self.numbers[node.id] = returned
        return returned


def _in_place(captured: Trace, differentiated: Container[int]) -> dict[Node, Node]:
    """Each operator that only overwrites its first operand, with the write that does so."""
    owners, users, returned = Owners(captured.nodes), captured.users(), set(captured.outputs)
    found = {}
    for node, write in itertools.pairwise(captured.nodes):
        if node.op.name not in _IN_PLACE or write.op is not WRITE:
            continue
        (target, source, tracked), first = write.args, node.args[0]
        if source is not node.output or len(users[source]) > 1 or source in returned:
            continue
        if not tracked:
            if node.id in differentiated:
                continue
            if type(first) is Value and first.producer and first.producer.op is ops.detach:
                first = first if first is target else first.producer.args[0]
        if first is target and all(owners[v] is not owners[target] for v in node.inputs[1:]):
            found[node] = write
    return found


def timed_reference(captured: Trace, rehearsal: Rehearsal) -> Trace:
    """Without what capture adds to eager's work, which would flatter the compiled program.

    That is the copy that stands for an operator in place, and the tensor operations and checks
    that stand for Python's arithmetic, as on Adam's step count.
    """
    in_place = _in_place(captured, rehearsal.differentiated)
    runs = {node: _IN_PLACE[node.op.name] for node in in_place}
    for node in _endangered(captured, in_place):
        if node.id in rehearsal.differentiated:
            runs[node] = _saving_copies(runs.get(node, node.op.run))
    owners = Owners(captured.nodes)
    overwritten = {owners[node.args[0]] for node in captured.nodes if node.op.kind is Kind.WRITE}
    numbers = {
        node: rehearsal.numbers[node.id]
        for node in captured.nodes
        if node.id in rehearsal.numbers and node not in runs and node.output not in overwritten
    }
    checks = (n for n in captured.nodes if n.op is CHECK_VALUE and n.args[0].producer in numbers)
    left_out = {*in_place.values(), *checks}
    read = {v for n in captured.nodes if n not in numbers and n not in left_out for v in n.inputs}
    left_out.update(n for n in numbers if n.output not in read and n.output not in captured.outputs)
    return _rewritten(captured, runs, numbers, left_out)
