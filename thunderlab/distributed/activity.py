"""When this rank ran compiled code, started each collective and waited for it, in real calls.

The log is kept while the world lasts and somebody who has joined it does: a compiled function, or
a recording. Nothing is recorded in a single process. Times are `time.perf_counter`'s.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any, Literal

import torch.distributed as dist

from thunderlab import _torch
from thunderlab.distributed import native_collectives
from thunderlab.ir import SourceLine
from thunderlab.util.paths import OUR_FOLDER, TORCH_FOLDER
from thunderlab.util.phases import in_phase
from thunderlab.util.trees import tensors_in

MAX_ENTRIES = 4000

Issuer = Literal["trace", "DDP", "FSDP2", "Python"]

_TRACED = os.path.join(OUR_FOLDER, "distributed", "transfers.py")
_WRAPPERS: dict[Issuer, str] = {
    "DDP": os.path.join(TORCH_FOLDER, "nn", "parallel", ""),
    "FSDP2": os.path.join(TORCH_FOLDER, "distributed", "fsdp", "_fully_shard", ""),
}
_BACKWARD = "_engine_run_backward"


@dataclass(slots=True)
class Call:
    """An outermost compiled call, or a piece of a compiled backward pass."""

    name: str
    key: int | None  # The function's. None for a backward pass.
    start: float
    end: float | None = None
    compiled: bool = False  # Something was compiled between its start and the next call's.


@dataclass(slots=True)
class Exchange:
    """One collective. `wait` stays None unless this thread was seen to block on it."""

    kind: str
    group: tuple[str, tuple[int, ...]]  # Its name and its ranks.
    sequence: int | None  # The backend's count, on which the group's ranks agree.
    peer: int | None
    bytes: int
    is_on_host: bool
    in_backward: bool
    issuer: Issuer
    line: SourceLine | None
    start: float
    wait: tuple[float, float] | None = None
    node: int | None = None

    def wait_for(self, work: Any) -> None:
        began = perf_counter()
        with in_phase("waiting"):
            work.wait()
        if self.is_on_host:  # A GPU's wait only queues.
            self.wait = began, perf_counter()


class _Thread(threading.local):
    is_in_call = is_paused = False
    latest: Exchange | None = None


thread = _Thread()


def _is_wanted() -> bool:
    """By default only with gloo: other backends block on a device, where no wait is measured."""
    if choice := os.environ.get("THUNDERLAB_RECORD_COLLECTIVES"):
        return choice != "0"
    return all(each.endswith("gloo") for each in dist.get_backend_config().split(","))


class Log:
    """The latest activity of this process in one world."""

    def __init__(self) -> None:
        self.world = weakref.ref(dist.group.WORLD, _world_ended)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.is_on = False
        self.entries: deque[Call | Exchange] = deque(maxlen=MAX_ENTRIES)
        self._latest_call: Call | None = None
        self.users: dict[int, weakref.finalize[Any, Any]] = {}  # By id.
        self._groups: dict[str, tuple[str, tuple[int, ...]]] = {}

    def run(self, name: str, key: int | None, function: Callable[..., Any], *args: Any) -> Any:
        if thread.is_in_call or thread.is_paused or not self.is_on:
            return function(*args)
        self.entries.append(call := Call(name, key, perf_counter()))
        if key is not None:
            self._latest_call = call
        thread.is_in_call = True
        try:
            return function(*args)
        finally:
            thread.is_in_call, call.end = False, perf_counter()

    def note_compiling(self) -> None:
        if self._latest_call is not None and not thread.is_paused:
            self._latest_call.compiled = True

    def witness(self, started: native_collectives.Started) -> None:
        tensors = [tensors_in(each) for each in started.args[:2]]
        device = next((each[0].device.type for each in tensors if each), "meta")
        if device == "meta":
            return
        group, family = started.group, started.family
        if (name := group.group_name) not in self._groups:
            try:
                self._groups[name] = name, tuple(dist.get_process_group_ranks(group))
            except (KeyError, ValueError):  # It was made behind `torch.distributed`'s back.
                return
        ranks, sequence, peer = self._groups[name][1], None, None
        if family not in ("send", "recv"):
            with suppress(RuntimeError):  # Not every backend counts.
                sequence = group._get_sequence_number_for_group()
        elif started.peer is not None:
            peer = ranks[started.peer]
        size = max(sum(t.numel() * t.element_size() for t in each) for each in tensors)
        issuer, line = _issuer(started.caller)
        in_backward = _torch.current_graph_task_id() != -1
        exchange = thread.latest = Exchange(
            family,
            self._groups[name],
            sequence,
            peer,
            0 if family == "barrier" else size,
            device == "cpu",
            in_backward,
            issuer,
            line,
            started.time,
        )
        self.entries.append(exchange)
        if issuer == "trace" or not exchange.is_on_host or sequence is None:
            return
        # Native code waits out of sight, so the wait is done here, just before it would.
        caller = started.caller.f_code.co_name if started.caller else ""
        if started.is_synchronous or caller == "_distributed_broadcast_coalesced":
            _wait_quietly(exchange, started.work)
            if exchange.wait:
                exchange.wait = started.time, exchange.wait[1]
        elif caller == _BACKWARD and _is_gradient_bucket(started.caller):
            exchange.issuer, exchange.line, work = "DDP", None, started.work
            engine = _torch.execution_engine
            engine.queue_callback(lambda: _wait_quietly(exchange, work))


@native_collectives.hidden_from_dynamo
def _wait_quietly(exchange: Exchange, boxed: Any) -> None:
    with suppress(RuntimeError):  # The program's own wait raises it again.
        exchange.wait_for(dist.Work.unbox(boxed))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _issuer(caller: FrameType | None) -> tuple[Issuer, SourceLine | None]:
    for frame in _frames(caller):
        filename = frame.f_code.co_filename
        if filename == _TRACED:
            return "trace", None
        for wrapper, folder in _WRAPPERS.items():
            if filename.startswith(folder):
                return wrapper, None
        if not filename.startswith((TORCH_FOLDER, OUR_FOLDER)):
            return "Python", SourceLine(filename, frame.f_lineno, frame.f_code.co_qualname)
    return "Python", None


def _is_gradient_bucket(caller: FrameType | None) -> bool:
    """DDP sends one from C++ as a gradient arrives, and waits when the outermost backward ends."""
    node = _torch.current_autograd_node()
    depth = sum(frame.f_code.co_name == _BACKWARD for frame in _frames(caller))
    return depth == 1 and type(node).__name__ == "AccumulateGrad"


current: Log | None = None
_lock = threading.RLock()  # The garbage collector may call `leave` at any point.


def join(user: object) -> Log | None:
    """The log of this process's world, if it is in one. It is kept until `user` leaves or dies."""
    global current
    is_distributed = dist.is_available() and dist.is_initialized()
    with _lock:
        if (log := current) is not None and not (
            is_distributed and log.world() is dist.group.WORLD
        ):
            _end()
        if not is_distributed:
            return None
        log, key = current or Log(), id(user)
        if key not in log.users:
            log.users[key] = weakref.finalize(user, _leave, key)
        if log is not current:
            current, log.is_on = log, log.world_size > 1 and _is_wanted()
            native_collectives.witness_with(log.witness if log.is_on else None)
        return log


def leave(user: object) -> None:
    _leave(id(user))


def _leave(key: int) -> None:
    with _lock:
        if (log := current) is not None and key in log.users:
            log.users.pop(key).detach()
            if not log.users:
                _end()


def _world_ended(world: object) -> None:
    with _lock:
        if current is not None and current.world is world:
            _end()


def _end() -> None:
    global current
    log, current = current, None
    if log is not None:
        log.is_on = False
        native_collectives.witness_with(None)
        while log.users:
            log.users.popitem()[1].detach()


@contextmanager
def meeting(ranks: tuple[int, ...], number: int, start: float) -> Iterator[None]:
    """Ranks wait for each other in the store. That holds them up as a barrier would."""
    began = perf_counter()
    with in_phase("waiting"):
        yield
    if (log := current) is not None and log.is_on and not thread.is_paused:
        group, wait = ("store", ranks), (began, perf_counter())
        log.entries.append(
            Exchange("barrier", group, number, None, 0, True, True, "trace", None, start, wait)
        )


@contextmanager
def paused() -> Iterator[None]:
    """For profiling runs, which are no part of the program's timeline."""
    before, thread.is_paused = thread.is_paused, True
    try:
        yield
    finally:
        thread.is_paused = before
