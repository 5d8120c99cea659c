"""Turns each operator that torch dispatches into nodes, and runs it on the real tensors.

Autograd's dispatch keys are switched off above this mode and on again below it. So operators
arrive as the user wrote them (`linear`, not `t` and `addmm`), with autocast already applied, and
their results still get eager's autograd graph, views and errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab._torch import TorchDispatchMode
from thunderlab.capture.fallback import as_graph_break, native
from thunderlab.capture.tracing.inner_autocast import InnerAutocast
from thunderlab.capture.tracing.operator_call import OperatorCall
from thunderlab.capture.tracing.operator_recording import record_operator
from thunderlab.util.trees import tensors_in

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

aten = torch.ops.aten
_PLAIN_SIZES = {aten.size, aten.stride, aten.numel, aten.storage_offset}


class TracingMode(TorchDispatchMode):
    """The dispatch mode that is on while the call is interpreted."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self.capture = capture
        self.tensors = capture.tensors
        self._autocast = InnerAutocast()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default wraps the handler in a decorator that imports Dynamo.

    # The inherited pair also sets flags for the whole process, which threads would mix up.
    def __enter__(self) -> TracingMode:
        _torch.push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        _torch.pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture, symbolic = self.capture, self.capture.symbolic
        if symbolic.fake_tensors is not None and func.overloadpacket in _PLAIN_SIZES:
            raise NotImplementedError("this code of torch's needs plain sizes")
        fake_tensors, symbolic.fake_tensors = symbolic.fake_tensors, None
        is_disguised, symbolic.is_disguised = symbolic.is_disguised, False
        self.tensors.nesting += 1
        try:
            if is_disguised:
                args, kwargs = symbolic.revealed((args, kwargs))
            if not capture.is_live:
                return self._untraced(func, args, kwargs or {})
            result = self._traced(func, types, args, kwargs or {})
            symbolic.fake_tensors = fake_tensors
            is_plain = fake_tensors is None or not capture.is_live
            return result if is_plain else symbolic.disguised(result)
        finally:
            symbolic.fake_tensors, symbolic.is_disguised = fake_tensors, is_disguised
            self.tensors.nesting -= 1

    def _untraced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For the rest of the torch function in which tracing has stopped."""
        args, kwargs = self.capture.sizes.plain((tuple(args), kwargs))
        self.capture.stack.progress += 1
        with self.tensors.dispatch_keys(with_autograd=True):
            return native(func, *args, **kwargs)

    def _traced(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        capture, nodes = self.capture, self.tensors.builder.nodes
        capture.stack.tensor_free_steps = 0
        self.tensors.operators_seen += 1
        progress, start, call = capture.stack.progress, len(nodes), None
        try:
            if self.tensors.has_communicated:
                capture.breaks.exit_if_caught()
            capture.origins.update()
            if types and (subclass := next(filter(None, map(capture.subclass_rules, types)), None)):
                with self, self.tensors.dispatch_keys(with_autograd=False):
                    return subclass.dispatch(func, args, kwargs)
            call = OperatorCall(capture, self, func, args, kwargs)
            result = self._autocast.around(record_operator, call)
            if call.schema.is_random and any(node.op.random for node in nodes[start:]):
                self.tensors.note_draw(is_custom=not call.schema.is_builtin)
            if capture.is_live:
                self._note_result(call, result)
            return result
        except BaseException as error:
            has_run = call is not None and bool(call.results)
            if call is not None and call.has_begun and call.schema.is_random:
                self.tensors.note_draw(is_custom=not call.schema.is_builtin)
            if (graph_break := as_graph_break(error)) is None:
                raise
            if not capture.breaks.takes_over(
                graph_break, capture.stack.progress if has_run else progress
            ):
                raise graph_break from graph_break.__cause__
        if call is not None and has_run:
            return call.results[0]
        return self._untraced(func, args, kwargs)

    def _note_result(self, call: OperatorCall, result: Any) -> None:
        saves = self.capture.saves
        if "empty" in call.name and isinstance(result, torch.Tensor) and result.numel():
            self.tensors.blank.add(self.tensors.value(result))
        if saves.checkpoint:
            saves.note_recomputed(call.operands)
        if call.saved:
            saves.note(*map(call.saved_among, (call.operands, tensors_in(result))))
