"""Turns each operator that torch dispatches into nodes, and runs it on the real tensors.

Autograd's dispatch keys are switched off above this mode and on again below it. So operators
arrive as the user wrote them (`linear`, not `t` and `addmm`), with autocast already applied, and
their results still get eager's `requires_grad`, views and errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab._torch import TorchDispatchMode
from thunderlab.capture.fallback import GraphBreak, fault, is_program_error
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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default wraps the handler in a decorator that imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.capture.symbolic.fake_tensors is not None and func.overloadpacket in _PLAIN_SIZES:
            raise NotImplementedError("this code of torch's needs plain sizes")
        self.capture.stack.tensor_free_steps = 0
        self.capture.tensors.operators_seen += 1
        self.capture.origins.update()
        symbolic = self.capture.symbolic
        fake_tensors, symbolic.fake_tensors = symbolic.fake_tensors, None
        try:
            if fake_tensors is not None:
                args, kwargs = symbolic.revealed((args, kwargs))
            if subclass := next(filter(None, map(self.capture.subclass_rules, types)), None):
                with self, self.tensors.dispatch_keys(with_autograd=False):
                    return subclass.dispatch(func, args, kwargs or {})
            call = OperatorCall(self.capture, self, func, args, kwargs or {})
            result = record_operator(call)
            if "empty" in call.name and isinstance(result, torch.Tensor) and result.numel():
                self.tensors.blank.add(self.tensors.value(result))
            if self.capture.saves.checkpoint:
                self.capture.saves.note_recomputed(call.operands)
            if call.saved:
                self.capture.saves.note(*map(call.saved_among, (call.operands, tensors_in(result))))
            symbolic.fake_tensors = fake_tensors
            return result if fake_tensors is None else symbolic.disguised(result)
        except GraphBreak as graph_break:
            raise self.capture.breaks.note(graph_break) from None
        except Exception as error:
            if is_program_error(error):
                raise
            raise self.capture.breaks.note(fault(error)) from error
        finally:
            symbolic.fake_tensors = fake_tensors
