"""Works out the numbers that a GPU gets from the CPU first, as vectors, and sends them at once.

Adam keeps a step count on the CPU for each parameter, and derives two factors from it. One by one,
that is dozens of operators and two waits for the device, for every parameter.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Rewriter, TensorType, Trace, Value, emit, symbols_in
from thunderlab.ops.opaque import opaque_call
from thunderlab.ops.state import CHECK_VALUE, check_value
from thunderlab.passes.aliasing import Owners

_CPU = torch.device("cpu")
_SAME_NUMBER = (ops.clone, ops.detach, ops.reshape)
_COPY = torch.ops.aten._to_copy.default


def _is_number(value: Value) -> bool:
    return value.type is not None and value.shape == () and value.device == _CPU


class _HostNumbers:
    """The single numbers that follow from a trace's inputs on the CPU alone.

    Those that are computed in the same way, from any inputs of one dtype, have the same `form`.
    """

    def __init__(self, trace: Trace) -> None:
        self._forms: dict[Hashable, int] = {}
        self.form = {x: self._numbered(x.dtype) for x in filter(_is_number, trace.inputs)}
        self._made: dict[tuple[Value, ...], Value] = {}
        for node in trace.nodes:
            if (key := self._key(node)) is not None:
                self.form[node.output] = self._numbered(key)

    def _numbered(self, key: Hashable) -> int:
        return self._forms.setdefault(key, len(self._forms))

    def _key(self, node: Node) -> Hashable | None:
        op = node.op
        if len(node.outputs) != 1 or not _is_number(node.output) or op.may_raise:
            return None
        if not all(x in self.form for x in node.inputs) or symbols_in(node):
            return None
        if op.kind is Kind.FACTORY:
            return node
        if op.kind is not Kind.POINTWISE and op not in _SAME_NUMBER:
            return None
        return op, *(self.form[x] if type(x) is Value else repr(x) for x in node.args)

    def vector(self, numbers: Sequence[Value]) -> Value:
        """Emits distinct numbers of one form, side by side."""
        made = self._emit(tuple(numbers))
        return made if made.shape else ops.expand(ops.reshape(made, (1,)), (len(numbers),))  # type: ignore[no-any-return]

    def _emit(self, wanted: tuple[Value, ...]) -> Value:
        """Where all are one value, the result has no dimensions, and broadcasts."""
        pending = [wanted := _shortened(wanted)]
        while pending:  # No recursion, as a loop in the user's code makes a long chain.
            numbers = pending[-1]
            operands = _operands_of(numbers)
            if missing := [each for each in operands.values() if each not in self._made]:
                pending += missing
            elif pending.pop() not in self._made:
                self._made[numbers] = self._compute(numbers, operands)
        return self._made[wanted]

    def _compute(self, numbers: tuple[Value, ...], operands: dict[int, tuple[Value, ...]]) -> Value:
        first, node = numbers[0], numbers[0].producer
        form = TensorType.dense((len(numbers),) * (len(numbers) > 1), first.dtype, _CPU)
        if node is None:
            stack = opaque_call(torch.ops.aten.stack.default, None)
            return emit(stack, (list(numbers),), form) if form.shape else first
        args = [self._made[operands[at]] if at in operands else x for at, x in enumerate(node.args)]
        if not any(self._made[each].shape for each in operands.values()):
            form = TensorType.dense((), first.dtype, _CPU)
        result: Value = args[0] if node.op in _SAME_NUMBER else emit(node.op, args, form)
        return result


def _shortened(numbers: tuple[Value, ...]) -> tuple[Value, ...]:
    return numbers[:1] if len(set(numbers)) == 1 else numbers


def _operands_of(numbers: tuple[Value, ...]) -> dict[int, tuple[Value, ...]]:
    """By their position among the arguments."""
    rows = [number.producer.args for number in numbers if number.producer is not None]
    columns = enumerate(zip(*rows, strict=True))
    return {at: _shortened(column) for at, column in columns if type(column[0]) is Value}


def batch_host_numbers(trace: Trace, device_type: str = "cuda") -> Trace:
    """`trace` itself if it sends no such number. Their checks come first too, as one for a form."""
    copies = [
        node
        for node in trace.nodes
        if getattr(node.op, "overload", None) is _COPY and node.output.device.type == device_type
    ]
    if not any(_is_number(node.args[0]) for node in copies):
        return trace
    host, owners = _HostNumbers(trace), Owners(trace.nodes)
    returned = {owners[value] for value in trace.outputs if value is not None}
    sent: dict[TensorType, list[Node]] = {}
    for node in copies:
        if node.args[0] in host.form and node.output not in returned:
            sent.setdefault(node.output.tensor_type, []).append(node)
    if not sent:
        return trace
    checks: dict[tuple[int, bool], list[Node]] = {}
    for node in trace.nodes:
        if node.op is CHECK_VALUE and node.args[0] in host.form and type(node.args[1]) is bool:
            checks.setdefault((host.form[node.args[0]], node.args[1]), []).append(node)

    moved = [node for group in (*sent.values(), *checks.values()) for node in group]
    with Rewriter(trace, "batch host numbers") as rewriter:
        with rewriter.replacing(moved, "computed as vectors, and sent at once"):
            # All are computed before the first check, so that they can be one kernel.
            tested = [host.vector(_first_arguments(group)) for group in checks.values()]
            packed = [_packed(host, group) for group in sent.values()]
            for vector, (first, *_) in zip(tested, checks.values(), strict=True):
                check_value(vector, [first.args[1]] * vector.numel, first.args[2])
            for (vector, order), group in zip(packed, sent.values(), strict=True):
                device = group[0].output.device
                # CUDA has read a tensor that is not pinned by the time that the call returns.
                options = {"device": device, "non_blocking": True}
                form = TensorType.dense(vector.shape, vector.dtype, device)
                there = emit(opaque_call(_COPY, None), (vector,), form, options)
                for node in group:
                    at = order[node.args[0]]
                    rewriter.bind(node.output, ops.reshape(ops.slice(there, 0, at, at + 1), ()))
        gone = set(moved)
        for node in trace.nodes:
            if node not in gone:
                rewriter.keep(node)
        return rewriter.finish()


def _first_arguments(nodes: Sequence[Node]) -> list[Value]:
    return list(dict.fromkeys(node.args[0] for node in nodes))


def _packed(host: _HostNumbers, copies: Sequence[Node]) -> tuple[Value, dict[Value, int]]:
    """One vector of all that `copies` send, in their dtype, and each number's position in it."""
    by_form: dict[int, list[Value]] = {}
    for number in _first_arguments(copies):
        by_form.setdefault(host.form[number], []).append(number)
    parts = [ops.convert(host.vector(each), copies[0].output.dtype) for each in by_form.values()]
    order = [number for each in by_form.values() for number in each]
    vector = ops.cat(tuple(parts), 0) if len(parts) > 1 else parts[0]
    return vector, {number: at for at, number in enumerate(order)}
