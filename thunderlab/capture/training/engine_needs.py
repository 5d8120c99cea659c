"""What only torch's engine can do. A backward pass that needs it is a graph break."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.training.eager_graph import GraphNode, gives_sparse_gradient
from thunderlab.ir import Node
from thunderlab.ops.state import CUSTOM_GRADIENT, GRADIENT_HOOK

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_STILL_COMPILED = "The backward pass of each compiled part is still compiled."


def leave_to_engine(why: str) -> NoReturn:
    raise GraphBreak(f"torch's engine runs this backward pass, since {why}", _STILL_COMPILED)


def require_real_graph(capture: Capture) -> None:
    if capture.breaks.is_speculative or capture.saves.checkpoint:
        leave_to_engine("it is inside a checkpoint or another backward pass")
    if capture.saves.drops:
        leave_to_engine("the `recompute` transform works between a forward and a backward pass")


def _is_watched() -> bool:
    return torch.is_anomaly_enabled() or _torch.top_saved_tensors_default_hooks(False) is not None


def require_unwatched(capture: Capture) -> None:
    if _is_watched():
        leave_to_engine("anomaly detection or hooks on saved tensors are on")
    ask = capture.guards.scope.constant(_is_watched, "autograd_is_watched")
    capture.guards.equals(f"{ask}()", False, "anomaly detection or hooks on saved tensors")


def require_dense_gradients(nodes: Iterable[GraphNode]) -> None:
    if any(map(gives_sparse_gradient, nodes)):
        leave_to_engine("a gradient is sparse")


def require_formulas(capture: Capture, start: int, *, create_graph: bool) -> None:
    """The trace's nodes from `start` on must have gradients that a trace can hold."""
    tensors = capture.tensors
    for node in tensors.builder.nodes[start:]:
        if node.op is GRADIENT_HOOK:
            leave_to_engine("a tensor has a hook")
        if node.op.communicates:
            leave_to_engine("the call communicates with other processes")
        if node.op is CUSTOM_GRADIENT:
            _require_traced(node, create_graph)
        elif create_graph and _must_run_once(node) and tensors.differentiable & {*node.outputs}:
            leave_to_engine(f"the second derivative of `{node.op.name}` is not known")


def _must_run_once(node: Node) -> bool:
    overload = getattr(node.op, "overload", None)
    return node.op.effect or (overload is not None and overload.namespace != "aten")


def _require_traced(node: Node, create_graph: bool) -> None:
    if why := node.kwargs.get("as_python"):
        leave_to_engine(f"the backward of an `autograd.Function` runs as Python: {why}")
    if any(each.op.communicates for each in node.kwargs["traced"].nodes):
        leave_to_engine("the backward of an `autograd.Function` communicates")
    if create_graph and "only_once" in node.kwargs:
        leave_to_engine("the backward of an `autograd.Function` depends on the gradient mode")
