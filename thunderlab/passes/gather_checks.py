"""Read a GPU's checked values together, since each read waits for the device to drain."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunderlab.ir import Kind, Node, Operator, Rewriter, Trace, emit
from thunderlab.ops.state import CHECK_VALUE


def _check_values(
    tensors: Sequence[torch.Tensor], expected: Sequence[object], labels: Sequence[str]
) -> None:
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    for check in zip(copies, expected, labels, strict=True):
        CHECK_VALUE.run(*check)


CHECK_VALUES = Operator("check_values", Kind.CHECK, _check_values)


def _needs_earlier_checks(node: Node) -> bool:
    """Whether it could do harm on a branch that the data does not take.

    A bad index is fatal on a GPU, so `if i.max() < n: x[i]` has to check first.
    """
    return node.op.effect or node.op.may_raise or node.op.kind is Kind.OPAQUE


def _missing_for(check: Node, placed: set[Node], position: dict[Node, int]) -> list[Node] | None:
    """The nodes that `check` still needs, or None if one of them cannot run early."""
    missing: set[Node] = set()
    stack = [check]
    while stack:
        for value in stack.pop().inputs:
            node = value.producer
            if node is None or node not in position or node in placed or node in missing:
                continue
            if _needs_earlier_checks(node):
                return None
            missing.add(node)
            stack.append(node)
    return sorted(missing, key=position.__getitem__)


def gather_checks(trace: Trace, device_type: str = "cuda") -> Trace:
    """Move each value check up to the one before it where that is safe, and merge the two.

    Checks keep their order, so the same one fails first. They move up and not down because a
    wait near the start costs little, while a late one stops the host from running ahead.
    """
    checks = [node for node in trace.nodes if node.op.kind is Kind.CHECK]
    remote = {n for n in checks if n.op is CHECK_VALUE and n.args[0].device.type == device_type}
    if len(remote) < 2:
        return trace
    position = {node: index for index, node in enumerate(trace.nodes)}
    placed: set[Node] = set()
    with Rewriter(trace, "gather checks") as rewriter:
        for node in trace.nodes:
            if node in placed:
                continue
            group = []
            for check in checks[checks.index(node) :] if node in remote else ():
                missing = _missing_for(check, placed, position) if check in remote else None
                if missing is None:
                    break
                for needed in missing:
                    rewriter.keep(needed)
                placed.update(missing)
                group.append(check)
            placed.update(group or [node])
            if len(group) < 2:
                rewriter.keep(node)
                continue
            tensors, expected, labels = zip(*(check.args for check in group), strict=True)
            with rewriter.replacing(group, "one synchronisation for several checks"):
                emit(CHECK_VALUES, (tuple(map(rewriter.lookup, tensors)), expected, labels), None)
        return rewriter.finish()
