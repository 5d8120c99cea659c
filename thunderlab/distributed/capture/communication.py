"""A collective during capture: it is an effect, after which the program must not run again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from thunderlab.capture.breaks.early_checks import EarlyChecks
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.fallback import BACKWARD_HAS_EFFECTS, GraphBreak, Outlives, native
from thunderlab.distributed import checkpoints, collectives, transfers
from thunderlab.distributed.collectives import Collective, Group
from thunderlab.distributed.transfers import Transfer
from thunderlab.ir import TensorType, Value, hinted


class InFlight(NamedTuple):
    op: Collective
    work: Value
    transfer: Transfer
    into: list[torch.Tensor]


class Collectives(RuleState):
    """The collectives that the call has started and not yet waited for, by torch's handle."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.in_flight: dict[Any, InFlight] = {}
        self.options: dict[int, tuple[Any, dict[str, Any]]] = {}  # By id, with what has been set.
        self.has_dtensors = False

    def on_return(self) -> None:
        for handle in self.in_flight:  # Next time it is started natively, between two traces.
            graph_break = Outlives("the call returns with a collective under way", handle)
            graph_break.advice = "Call `wait()` on its handle inside the compiled function."
            raise graph_break

    def before_epilogue(self) -> None:
        tensors = self.capture.tensors
        if tensors.has_communicated and not EarlyChecks(tensors).move():
            raise GraphBreak("the shape of a result has to be checked after a collective")

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        outer, self.in_flight = self.in_flight, {}
        try:
            with transfers.silenced():
                yield
            if self.in_flight:
                raise GraphBreak(BACKWARD_HAS_EFFECTS)
        finally:
            self.in_flight = outer

    @contextmanager
    def in_custom_operator(self, operator: Any) -> Iterator[None]:
        """One that communicates runs between two traces, where nothing can repeat it."""
        before = transfers.started_so_far()
        try:
            yield
        finally:
            if transfers.started_so_far() > before:
                self.capture.side_effects.note_effect()
                self.capture.breaks.stop(side_exit(f"`{operator}` communicates with other ranks"))


def group_of(capture: Capture, group: Any) -> Group:
    """The group as a trace holds it, guarded by identity: a new one may take an old name."""
    source = capture.sources.source(group)
    if source is None or type(group) is not dist.ProcessGroup:
        raise GraphBreak(f"the program communicates through a `{type(group).__name__}`")
    if "group" not in source.reads:
        held = source.reads["group"] = Group(group)
        expected = f"{capture.sources.constant(held.reference, 'group')}()"
        capture.guards.is_object(source.name, expected, source.label, group)
    return source.reads["group"]  # type: ignore[no-any-return]


def require_no_checkpoint(capture: Capture, what: str) -> None:
    """A trace would save what arrived, where a native rank's recomputation communicates again."""
    if capture.saves.checkpoint and not transfers.thread.is_silent:
        raise _runs_natively(what)


def _require_no_inner_checkpoint(capture: Capture) -> None:
    """See `distributed/checkpoints.py`."""
    is_inside, guards = checkpoints.is_in_inner_checkpoint(), capture.guards
    ask = guards.scope.constant(checkpoints.is_in_inner_checkpoint)
    guards.equals(f"{ask}()", is_inside, "being inside a checkpoint of a compiled call")
    if is_inside:
        raise _runs_natively("a collective")


def _runs_natively(what: str) -> GraphBreak:
    advice = "To compile what is inside, jit that, and not the code around the checkpoint."
    return GraphBreak(f"a `checkpoint` around {what} runs natively", advice, kind="wrapper")


def begin(
    capture: Capture,
    op: Collective,
    sent: Sequence[torch.Tensor],
    received: Sequence[TensorType],
    group: Group,
    options: dict[str, Any],
    start: Callable[[], Transfer] | None = None,
) -> tuple[Value, Transfer]:
    """Emit the start of a collective, and really start it: by `start`, or else as the node will."""
    tensors, is_real = capture.tensors, not transfers.thread.is_silent
    require_no_checkpoint(capture, "a collective")
    if is_real and not (tensors.has_communicated or capture.state(Collectives).has_dtensors):
        _require_no_inner_checkpoint(capture)
    capture.breaks.exit_if_caught()
    values = [tensors.value(each) for each in sent]
    if is_real:
        capture.side_effects.note_effect()
        tensors.has_communicated = True
    capture.stack.tensor_free_steps = 0
    capture.origins.update()
    work = collectives.start(op, values, received, group, **options)
    assert work.producer is not None
    if start is None:
        arguments, options = hinted((work.producer.args[1:], options))
        start = functools.partial(_run_node, op, sent, *arguments, **options)
    transfer: Transfer = _really(capture, start)
    if transfer.exchange is not None:
        transfer.exchange.line = capture.stack.current_line()
    if is_real and capture.earlier is not None:
        capture.earlier.received.append(transfer)
    return work, transfer


def _run_node(op: Collective, /, *args: Any, **options: Any) -> Transfer:
    return op.run(*args, **options)[0]  # type: ignore[no-any-return]


def finish(capture: Capture, work: Value, transfer: Transfer) -> Sequence[Value]:
    """Really wait, and emit the wait. Returns the values that were received."""
    capture.stack.progress += 1
    _really(capture, transfer.wait)
    capture.origins.update()
    return collectives.wait(work)


def _really(capture: Capture, step: Callable[[], Any]) -> Any:
    try:
        with capture.tensors.paused():
            return native(step)
    except Exception:
        capture.breaks.at_return("the program catches an error from a collective")
        raise
