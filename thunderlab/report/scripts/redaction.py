"""Made-up arguments in place of those that may be the user's data."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Trace, hinted
from thunderlab.ir.redaction import HIDDEN, Redactor
from thunderlab.ops.state import CHECK_VALUE, READ_SIZE
from thunderlab.util.trees import leaves

_NUMBER = re.compile(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?")
# Torch's own operators take one of a few fixed words, except these.
_TAKES_A_MESSAGE = re.compile("assert|print|check_error|from_file")


def _source_of(node: Node) -> str:
    return "\n".join(line.text for origin in node.origins for line in origin.stack)


def _reads_numbers(node: Node) -> bool:
    return node.op is READ_SIZE or (node.op is CHECK_VALUE and node.args[0].dtype is not torch.bool)


def _unexplained(node: Node) -> Iterator[Any]:
    """The numbers among its arguments that are neither in its source nor sizes or axes."""
    explained = {sign * float(n) for n in _NUMBER.findall(_source_of(node)) for sign in (1, -1)}
    arguments = leaves([*node.args, *node.kwargs.values()])
    if node.op is ops.slice:
        arguments, explained = [node.args[2]], explained | {0}
    elif node.op is ops.full:
        arguments = [node.args[1]]
    elif node.op.kind is not Kind.POINTWISE:
        for form in (hinted(v.type) for v in (*node.inputs, *node.outputs) if v.type):
            rank = len(form.shape)
            explained.update(form.shape, form.strides, range(-rank - 1, rank + 2))
    for each in arguments:
        if isinstance(each, torch.Tensor):
            if not explained.issuperset(each.flatten().tolist()):
                yield each
        elif type(each) in (int, float, complex) and each not in explained:
            yield each


def uses_numbers_read(captured: Trace) -> bool:
    """Whether an operation may have been given a number that Python took from a tensor."""
    has_read = False
    for node in captured.nodes:
        if node.op.kind is Kind.CHECK:
            has_read |= _reads_numbers(node)
        elif has_read and list(_unexplained(node)):
            return True
    return False


def without_data(node: Node, *, numbers: bool) -> Node:
    """`node` without the user's strings, and with `numbers` without those that may be data."""
    if node.op.kind in (Kind.KERNEL, Kind.FREE) or node.op.name == "check_shape":
        return node
    overload = getattr(getattr(node.op, "recorded", node.op), "overload", None)
    takes_text = _TAKES_A_MESSAGE.search(node.op.name) or (
        node.op.kind in (Kind.OPAQUE, Kind.CHECK) and getattr(overload, "namespace", "") != "aten"
    )
    suspects = set(map(id, _unexplained(node))) if numbers else set()

    def made_up(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(made_up, item))
        if type(item) is str and takes_text:
            return item if Redactor([_source_of(node)]).is_public(item) else HIDDEN
        if id(item) not in suspects:
            return item
        if isinstance(item, torch.Tensor):
            return torch.full_like(item, int(item.is_floating_point()))
        return 1 if type(item) is int else 0.5

    other = copy.copy(node)  # A new node would become the producer of the live trace's values.
    if suspects and node.op is ops.slice:
        x, dim, start, stop, step = node.args
        other.args = x, dim, 0, stop - start, step
    elif suspects and node.op is ops.full:
        other.args = node.args[0], made_up(node.args[1]), *node.args[2:]
    else:
        other.args = made_up(node.args)
        other.kwargs = {key: made_up(item) for key, item in node.kwargs.items()}
    return other
