"""Before a backward pass through DTensors, the ranks make sure that they will communicate alike.

A trace differentiates local tensors, so its collectives can differ from those of torch's own
DTensors. Capturing and compiled calls have the same ones. But a rank that ran some of the operators
natively would pair unlike collectives with the others', and hang or get wrong gradients. So ranks
compare what they traced, through the store, which involves neither a device nor a collective.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from thunderlab.capture import is_capturing
from thunderlab.distributed import activity
from thunderlab.runtime import patches
from thunderlab.util.backward_hooks import before_backward
from thunderlab.util.trees import pytree_leaves

_DTENSOR = "torch.distributed.tensor"


class Plan:
    """What one trace does with DTensors that need gradients, by mesh."""

    def __init__(self) -> None:
        self.steps: dict[Any, list[str]] = collections.defaultdict(list)
        self.unlike_eager: set[Any] = set()  # Where torch's backward may communicate otherwise.
        self.entered: set[Any] = set()  # Where a gradient comes in through `to_local`.

    def join(self) -> None:
        """Its trace is a part of the call in progress."""
        if (call := _thread.call) is not None:
            call.plans.append(self)

    def leave(self) -> None:
        if (call := _thread.call) is not None and self in call.plans:
            call.plans.remove(self)


class _Call:
    """An outermost compiled call, from its start or from its latest backward pass."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.plans: list[Plan] = []
        self.entered: set[Any] = set()  # As a plan's, but natively.
        self.due: set[Any] = set()  # The meshes whose ranks have yet to compare, once it has ended.

    def meshes(self, roots: Iterable[Any]) -> set[Any]:
        """Those that a backward pass will enter. They do not depend on how the call ran."""
        kind = sys.modules[_DTENSOR].DTensor
        own = (t.device_mesh for t in roots if isinstance(t, kind) and t.grad_fn is not None)
        return self.entered.union(own, *(each.entered for each in self.plans))

    def compare(self) -> None:
        ordered, self.due = sorted(self.due, key=_ranks_of), set()
        # All are told first, so that no rank waits for one that has already raised.
        meetings = [_Meeting(_ranks_of(mesh), self._summary(mesh)) for mesh in ordered]
        for meeting in meetings:
            summaries = meeting.summaries(self.name)
            digests, are_like_eager = zip(*(each.split() for each in summaries), strict=True)
            if len(set(digests)) > 1 and set(are_like_eager) != {"True"}:
                raise RuntimeError(_disagreement(self.name, meeting.ranks, digests))

    def _summary(self, mesh: Any) -> str:
        steps = "\n".join(step for each in self.plans for step in each.steps.get(mesh, ()))
        is_like_eager = not any(mesh in each.unlike_eager for each in self.plans)
        return f"{hashlib.sha256(steps.encode()).hexdigest()[:16]} {is_like_eager}"


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()
# By the world's group: how often each set of ranks has met.
_rounds: weakref.WeakKeyDictionary[Any, collections.Counter[Any]] = weakref.WeakKeyDictionary()


def plans_so_far() -> list[Plan]:
    return [] if _thread.call is None else _thread.call.plans


def comparison() -> Callable[[], None]:
    """For what must not communicate in backward until the ranks have compared this call's plans."""
    return (_thread.call or _Call("")).compare


def _ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


class _Meeting:
    """Each of some ranks leaves a text in the store, and then reads the others'."""

    def __init__(self, ranks: tuple[int, ...], summary: str) -> None:
        self.ranks, self._summary, self._started = ranks, summary, time.perf_counter()
        # A fake process group has no other ranks to answer.
        self._is_alone = len(ranks) < 2 or dist.get_rank() not in ranks
        self._is_alone |= dist.get_backend() == "fake"
        if self._is_alone:
            return
        world: Any = dist.group.WORLD
        rounds = _rounds.setdefault(world, collections.Counter())
        self._store, self._round = world.get_group_store(), rounds[ranks]
        self._name = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
        rounds[ranks] += 1
        self._store.set(self._key(self._round, dist.get_rank()), summary)

    def _key(self, number: int, rank: int) -> str:
        return f"thunderlab/{self._name}/{number}/{rank}"

    def summaries(self, function_name: str) -> list[str]:
        if self._is_alone:
            return [self._summary]
        try:
            with activity.meeting(self.ranks, self._round, self._started):
                found = self._store.multi_get([self._key(self._round, r) for r in self.ranks])
        except RuntimeError as error:
            raise RuntimeError(
                f"not all of the ranks {list(self.ranks)} have begun the backward pass of "
                f"`{function_name}`. It uses DTensors, so all of them must call it through "
                "thunderlab."
            ) from error
        if self._round > 1:  # Every rank has finished with that round, or it would not be here.
            self._store.delete_key(self._key(self._round - 2, dist.get_rank()))
        return [bytes(each).decode() for each in found]


def _disagreement(name: str, ranks: tuple[int, ...], digests: Iterable[str]) -> str:
    camps = collections.defaultdict(list)
    for rank, digest in zip(ranks, digests, strict=True):
        camps[digest].append(rank)
    return (
        f"the ranks {' and '.join(map(str, camps.values()))} have compiled different parts of the "
        f"DTensor operations in `{name}`, so their backward passes would not communicate alike. "
        "Some of them met a graph break among those operations, or ran them natively: "
        "`thunderlab.examine` says where. Move that line out, or let every rank run it."
    )


def _taking_local(original: Any, _: str) -> Any:
    def forward(ctx: Any, tensor: Any, *args: Any) -> Any:
        if (call := _thread.call) is not None and tensor.grad_fn is not None:
            call.entered.add(tensor.device_mesh)
        return original(ctx, tensor, *args)

    return staticmethod(forward)


def _starting_backward(original: Any, _: str) -> Any:
    def make_grads(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _thread.call) is not None and not is_capturing():
            _thread.call, call.due = _Call(call.name), call.meshes(roots)
            call.compare()
        return original(roots, *args, **kwargs)

    return make_grads


_patch = patches.dtensor_gradients(_taking_local, _starting_backward)


def differentiable_results(result: Any) -> list[torch.Tensor]:
    found = []
    for leaf in pytree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            found += [leaf] if leaf.grad_fn is not None else []
        elif dataclasses.is_dataclass(type(leaf)):
            fields = [getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)]
            found += [t for t in fields if isinstance(t, torch.Tensor) and t.grad_fn is not None]
    return found


def around_call(name: str, run: Callable[[], Any]) -> Any:
    if _thread.call is not None or _DTENSOR not in sys.modules:
        return run()
    try:
        _thread.call = _Call(name)
        with _patch:
            result = run()
        call = _thread.call
    finally:
        _thread.call = None
    results = differentiable_results(result)
    call.due = call.meshes(results)
    if call.due:
        before_backward(results, call.compare)
    return result


@contextmanager
def recomputing() -> Iterator[None]:
    """A checkpoint's recomputation makes no graph that a backward pass will run."""
    outer, _thread.call = _thread.call, _Call("")
    try:
        yield
    finally:
        _thread.call = outer
