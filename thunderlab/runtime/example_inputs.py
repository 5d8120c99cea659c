"""Inputs kept so that a compilation can be measured later, without keeping the user's alive."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.guards.torch_modes import current_modes
from thunderlab.capture.vm.atoms import is_constant
from thunderlab.ir import Sizes, TensorType, concrete, sizes_among
from thunderlab.ops.state import Box
from thunderlab.passes.liveness import Liveness
from thunderlab.runtime import usage
from thunderlab.runtime.interception import compiling_modules
from thunderlab.util.extents import span
from thunderlab.util.trees import pytree_leaves

if TYPE_CHECKING:
    from thunderlab.runtime.cache_entry import CacheEntry
    from thunderlab.runtime.pipeline import Program

MAX_BYTES = 256 * 2**20  # For all the cache entries of one function.
# What fits in eager has to fit here. So a function, or all those of a recorded run, may copy this
# much, and a share of the memory that the call itself takes. Small tensors are always copied.
SPARE_BYTES, _SHARE_OF_THE_PEAK, _SMALL_BYTES = 32 * 2**20, 0.1, 2**16
MAX_STATE_BYTES = 16 * 2**20  # For one tensor that is no argument, or that the call writes to.
_ALIGNMENT = 64

Getter = Callable[[], Any]


class _Gone(Exception):
    """Something that the call used no longer exists."""


_kept: weakref.WeakKeyDictionary[ExampleInputs, int] = weakref.WeakKeyDictionary()  # Their groups.


def _group_of(function: Any) -> int:
    """Those that share their spare bytes: a recorded run's functions, or else all continuations."""
    if (run := usage.thread.observer) is not None:
        return id(run)
    return id(ResumePoint) if type(function) is ResumePoint else 0


def _allowance(tensors: list[torch.Tensor], program: Program, group: int) -> int:
    alike = [r() for r in _kept.keyrefs()] if group else []
    spare = SPARE_BYTES - sum(each.nbytes for each in alike if each and _kept.get(each) == group)
    if sum(tensor.nbytes for tensor in tensors) <= spare // 2:
        return spare
    liveness = Liveness(program.final)
    peak = max(liveness.live_bytes(liveness.in_program_order()))
    return min(max(spare, 0) + int(peak * _SHARE_OF_THE_PEAK), MAX_BYTES)


def _copies(tensors: list[torch.Tensor], most: int) -> tuple[dict[int, torch.Tensor], int]:
    """Copies with the same strides and aliasing, by the original's id, up to the limit."""
    groups: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    copies, total = {}, 0
    for group in groups.values():
        offsets = [int(tensor.storage_offset()) * tensor.element_size() for tensor in group]
        start = min(offsets) // _ALIGNMENT * _ALIGNMENT
        end = max(offset + span(tensor) for offset, tensor in zip(offsets, group, strict=True))
        limit = MAX_BYTES if end - start <= _SMALL_BYTES else most
        if total + end - start > limit or any(tensor.is_conj() for tensor in group):
            continue
        total += end - start
        storage = group[0].untyped_storage()[start:end].clone()
        for offset, tensor in zip(offsets, group, strict=True):
            position = (offset - start) // tensor.element_size()
            copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            copy.set_(storage, position, tensor.shape, tensor.stride())  # type: ignore[call-overload]
            with contextlib.suppress(RuntimeError):  # Inference mode refuses.
                copies[id(tensor)] = copy.requires_grad_(tensor.requires_grad)
    return copies, total


def free_older(kept: Sequence[ExampleInputs]) -> None:
    """Of one function's, which are given with the latest first."""
    most, total = min(max(each.nbytes for each in kept) + SPARE_BYTES, MAX_BYTES), 0
    for each in kept:
        if (total := total + each.nbytes) > most:
            each.free()


def _weakly(item: Any, substitute: Any = None) -> Getter:
    try:
        reference = (weakref.WeakMethod if type(item) is types.MethodType else weakref.ref)(item)
    except TypeError:
        reference = lambda: None  # type: ignore[assignment]  # noqa: E731

    def get() -> Any:
        alive = reference()
        if type(alive) is torch.nn.Parameter and alive.untyped_storage().nbytes() < span(alive):
            alive = None  # FSDP2 has freed its memory.
        if alive is None and substitute is None:
            raise _Gone
        return substitute if alive is None else alive

    return get


def _strongly(item: Any) -> Getter:
    return lambda: item


class ExampleInputs:
    """The arguments are copied. Parameters and other state are read where they live."""

    cache_entry: Callable[[], CacheEntry | None]

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: Sequence[Any],
        *,
        is_pure: bool,
        program: Program,
    ) -> None:
        given = set(map(id, pytree_leaves((args, kwargs)))) - {
            id(inputs[at]) for at in program.written_inputs
        }
        # A large buffer or cache is read where it lives, for as long as it does.
        tensors = [
            each
            for each in inputs
            if type(each) is torch.Tensor and (id(each) in given or each.nbytes <= MAX_STATE_BYTES)
        ]
        tensors.sort(key=lambda each: id(each) not in given)
        group = _group_of(function)
        copies, self.nbytes = _copies(tensors, _allowance(tensors, program, group))
        _kept[self] = group
        arguments: set[int] = set()
        self.modes = current_modes()
        self._call: Getter | None = self._keep((function, args, kwargs), copies, arguments, 0)
        self.is_pure = is_pure
        self.argument_positions = [at for at, each in enumerate(inputs) if id(each) in arguments]
        # What a user knows the call by: its tensor arguments, or else all that is no weight.
        others = [at for at, each in enumerate(inputs) if type(each) is torch.Tensor]
        self.data_positions = self.argument_positions or others
        self.sizes = Sizes(sizes_among(inputs))
        self._latest: list[weakref.ref[torch.Tensor]] = []
        self._integers = {
            at: copies[id(each)]
            for at, each in enumerate(inputs)
            if id(each) in copies and each.dtype in (torch.int32, torch.int64)
        }
        self._inputs: list[Getter] | None = []
        for each in inputs:
            if type(each) in (Box, Sizes) or id(each) in arguments:
                self._inputs.append(_strongly(copies.get(id(each), each)))
            elif type(each) is list:  # The parameters whose gradients the call drops.
                self._inputs.append(list)
            elif type(each) is torch.Generator:
                self._inputs.append(_strongly(each.clone_state()))
            else:
                self._inputs.append(_weakly(each, copies.get(id(each))))

    def _keep(self, item: Any, copies: dict[int, Any], arguments: set[int], depth: int) -> Getter:
        if is_constant(item):
            return _strongly(item)
        if id(item) in copies:
            arguments.add(id(item))
            return _strongly(copies[id(item)])
        kind = type(item)
        if kind in (tuple, list, dict) and depth < 8:
            parts = item.items() if kind is dict else item
            getters = [self._keep(part, copies, arguments, depth + 1) for part in list(parts)]
            return lambda: kind([get() for get in getters])
        return _weakly(item)

    def rewind(self, positions: Mapping[int, torch.Tensor]) -> None:
        """For a call that capture has made, and whose inputs were copied only afterwards."""
        for at, before in positions.items():
            if at in self._integers and self._integers[at].shape == before.shape:
                self._integers[at].copy_(before)

    def note_call(self, inputs: Sequence[Any]) -> None:
        """A NaN often needs a later batch. Copying each would be expensive, so only point at it."""
        latest = []
        for at in self.argument_positions:  # A comprehension would cost a call.
            latest.append(weakref.ref(inputs[at]))
        self._latest = latest

    def _catch_up(self, inputs: list[Any]) -> None:
        """Copy in the latest call's arguments, if the user still holds them all."""
        latest, self._latest = [reference() for reference in self._latest], []
        if not latest or any(
            each is None or _torch.debug_has_internal_overlap(each) == 1 for each in latest
        ):
            return
        pairs = zip(self.argument_positions, latest, strict=True)
        if any(each is None or each.shape != inputs[at].shape for at, each in pairs):
            return  # Example inputs keep their sizes.
        with torch.inference_mode(self.modes[1]), torch.no_grad():
            for at, tensor in zip(self.argument_positions, latest, strict=True):
                inputs[at].copy_(tensor)

    @property
    def is_freed(self) -> bool:
        return self._inputs is None

    def free(self) -> None:
        self._inputs, self._call, self.nbytes, self._integers = None, None, 0, {}

    def inputs(self) -> list[Any] | None:
        """The trace's inputs, or None if they were freed or no longer exist."""
        cache_entry = self.cache_entry()
        if self._inputs is None or cache_entry is None:
            return None
        try:
            inputs = [get() for get in self._inputs]
        except _Gone:
            return None
        for at in self._integers.keys() & cache_entry.program.written_inputs:
            inputs[at] = self._integers[at]  # A position in a cache may have run to its end since.
        for value, real in zip(cache_entry.program.shared.captured.inputs, inputs, strict=True):
            if value.type is not None and not concrete(value.type, self.sizes).agrees_with(
                TensorType.of(real)
            ):
                return None  # `module.to` has changed a parameter in place.
        self._catch_up(inputs)
        return inputs

    @contextlib.contextmanager
    def _as_captured(self) -> Iterator[None]:
        grad, inference, _, autocast, _ = self.modes
        with contextlib.ExitStack() as stack:
            stack.enter_context(compiling_modules(None))
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield

    def _repeatable_call(self) -> tuple[CacheEntry, Any, tuple[Any, ...], dict[str, Any]] | None:
        cache_entry = self.cache_entry()
        if self._call is None or cache_entry is None or not self.is_pure:
            return None
        try:
            function, args, kwargs = self._call()
            with self._as_captured():
                cache_entry.prologue.run(function, args, kwargs)
        except Exception:  # Something is gone, or has changed so that a guard misses.
            return None
        return cache_entry, function, args, kwargs

    def native_call(self) -> Callable[[], Any] | None:
        """The user's own function on the kept arguments, if calling it changes nothing."""
        if (found := self._repeatable_call()) is None:
            return None
        _, function, args, kwargs = found
        return self._in_modes(lambda: function(*args, **kwargs))

    def compiled_call(self) -> Callable[[], Any] | None:
        """The same call compiled: guards, program and epilogue."""
        if (found := self._repeatable_call()) is None:
            return None
        cache_entry, function, args, kwargs = found

        def call() -> Any:
            inputs, held = cache_entry.prologue.run(function, args, kwargs)
            return cache_entry.epilogue.run(cache_entry.run(inputs), held)

        return self._in_modes(call)

    def _in_modes(self, call: Callable[[], Any]) -> Callable[[], Any]:
        return self._as_captured()(call)
