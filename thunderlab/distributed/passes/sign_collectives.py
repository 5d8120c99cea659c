"""Tells the log of collectives which node and line started each one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunderlab.distributed.collectives import Collective, communicates
from thunderlab.ir import Node, Trace
from thunderlab.runtime.annotation import with_runs


def sign_collectives(trace: Trace) -> Trace:
    return with_runs(trace, _signing) if communicates(trace) else trace


def _signing(node: Node) -> Callable[..., Any] | None:
    if not isinstance(node.op, Collective):
        return None
    run = node.op.run
    identity = node.id, node.origins[0].line if node.origins else None

    def run_and_sign(*args: Any, **kwargs: Any) -> Any:
        (transfer,) = run(*args, **kwargs)
        if transfer.exchange is not None:
            transfer.exchange.node, transfer.exchange.line = identity
        return (transfer,)

    return run_and_sign
