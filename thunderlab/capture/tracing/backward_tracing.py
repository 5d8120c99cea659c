"""Records the backward of a user's `autograd.Function`, on copies, as its forward is captured.

Eager runs it later, so this is right only for one that depends on nothing but its context and its
tensors, and does nothing but compute and communicate. Any other runs as Python.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import os
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch

from thunderlab import _torch, ops
from thunderlab.capture.effects.side_effects import SideEffects
from thunderlab.capture.fallback import (
    BACKWARD_HAS_EFFECTS,
    GraphBreak,
    is_program_error,
)
from thunderlab.capture.guards.raw_reads import cell_contents
from thunderlab.capture.guards.thread_modes import DEVICES, ThreadModes
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm.atoms import ATOMS, MISSING, has_stable_identity
from thunderlab.ir import CAPTURED, Kind, Node, SymExpr, TensorType, Trace, Value

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture
    from thunderlab.capture.effects.rng import Generators
    from thunderlab.capture.guards.sources import GuardedSources

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_MODULES = os.path.dirname(torch.nn.modules.__file__) + os.sep
_DEPRECATION = ("warnings.py", "typing_extensions.py")  # They wrap some of torch's functions.
_DESCRIPTORS = (staticmethod, classmethod, property)
# What a backward may use of `GuardedSources` unwatched.
_READING_NO_STATE = frozenset({
    "add_namespace", "by_id", "closure_of", "constant", "expression", "globals_of", "has_changed",
    "has_written", "identity", "is_local_class", "knows", "local_classes", "read", "source",
})  # fmt: skip


def _refuse(what: str) -> NoReturn:
    raise GraphBreak(f"it {what}")


def _is_definition(value: Any) -> bool:
    """Whether it is part of the program's text or set-up, rather than state that changes."""
    if isinstance(value, enum.Enum | torch.nn.Module):
        return False
    is_distributed = type(value).__module__ == "torch._C._distributed_c10d"
    return (
        has_stable_identity(value)
        or callable(value)
        or isinstance(value, _DESCRIPTORS)
        or is_distributed
    )


class _WatchedSources:
    """Refuses, before any guard is made, a read whose answer might differ by backward's time."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._sources = capture, capture.sources
        self._owners: dict[int, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in _READING_NO_STATE:
            _refuse("reads state that may change before backward runs")
        return getattr(self._sources, name)

    def _reads(self, holder: Any, what: Any, *, is_steady: bool = False) -> None:
        filename = (
            self._capture.stack.frames[-1].code.co_filename if self._capture.stack.frames else ""
        )
        in_torch = filename.startswith(_TORCH) and not filename.startswith(_TORCH_MODULES)
        in_torch |= os.path.basename(filename).removeprefix("_py_") in _DEPRECATION
        is_special = type(what) is str and what.startswith("__")
        source = self._sources.source(holder)
        if (source or isinstance(holder, type)) and not (is_steady or in_torch or is_special):
            label = what if type(what) is str else source and source.label
            _refuse(f"reads `{label}`, which may change before backward runs")

    def namespace(self, owner: Any) -> dict[str, Any]:
        names = self._sources.namespace(owner)
        self._owners[id(names)] = owner
        return names

    def own_attribute(self, owner: Any, name: str) -> Any:
        return self.item(self.namespace(owner), name)

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        value, module = dict.get(mapping, key, MISSING), dict.get(mapping, "__name__")
        if value is MISSING:  # The search goes on in the builtins, or in the class.
            kind = type(self._owners.get(id(mapping)))
            steady = module is not None or (type(key) is str and hasattr(kind, key))
        else:
            steady = _is_definition(value) or str(module).split(".")[0] in ("torch", "math")
        self._reads(mapping, key, is_steady=steady)
        return self._sources.item(mapping, key)

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        value = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)
        self._reads(kind, name, is_steady=value is MISSING or _is_definition(value))
        return self._sources.lookup(kind, name, after)

    def cell_contents(self, cell: types.CellType) -> Any:
        self._reads(cell, None, is_steady=_is_definition(cell_contents(cell)))
        return self._sources.cell_contents(cell)

    def c_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, torch.Tensor):
            _refuse(f"reads `{name}` of a tensor")
        return self._sources.c_attribute(owner, name)

    def slot(self, owner: Any, descriptor: Any) -> Any:
        self._reads(owner, descriptor.__name__, is_steady=_is_definition(owner))
        return self._sources.slot(owner, descriptor)

    def _looks_inside(name: Any) -> Any:
        def method(self: _WatchedSources, container: Any, *args: Any, **kwargs: Any) -> Any:
            self._reads(container, None, is_steady=isinstance(container, tuple | frozenset))
            return getattr(self._sources, name)(container, *args, **kwargs)

        return method

    contains, length = _looks_inside("contains"), _looks_inside("length")
    element, touch = _looks_inside("element"), _looks_inside("touch")
    varying_length = _looks_inside("varying_length")


class _NoGenerators:
    def __getattr__(self, name: str) -> Any:
        _refuse("may draw random numbers")


@contextlib.contextmanager
def _as_in_backward(capture: Capture) -> Iterator[None]:
    """Nothing that happens inside can reach the rest of the capture, or another rank."""
    modes, effects = ThreadModes(), SideEffects(capture)
    effects.allowed = "none"
    outer = capture.sources, capture.side_effects, capture.generators
    try:
        capture.sources = cast("GuardedSources", _WatchedSources(capture))
        capture.side_effects, capture.generators = effects, cast("Generators", _NoGenerators())
        _torch.set_grad_enabled(False)
        for device in DEVICES:
            torch.set_autocast_enabled(device, False)
        with capture.breaks.speculating(), contextlib.ExitStack() as stack:
            for state in list(capture.states.values()):
                stack.enter_context(state.in_backward())
            yield
        if effects.boxes:
            raise GraphBreak(BACKWARD_HAS_EFFECTS)
    finally:
        capture.sources, capture.side_effects, capture.generators = outer
        modes.restore()
    capture.side_effects.deferred += effects.deferred


def _cannot_change(capture: Capture, value: Any) -> bool:
    """Whether nothing can change it unseen. What the backward reads from outside is watched."""
    if isinstance(value, torch.Tensor):
        return False
    if isinstance(value, tuple):
        return all(_cannot_change(capture, item) for item in value)
    if type(value) is types.MethodType:
        return _cannot_change(capture, (value.__func__, value.__self__))
    is_plain = (
        type(value) in ATOMS
        or isinstance(value, int | float | SymExpr)
        or has_stable_identity(value)
    )
    return is_plain or capture.sources.knows(value)


def trace_backward(
    capture: Capture,
    backward: Any,
    ctx: Any,
    saved: Sequence[torch.Tensor | None],
    results: Sequence[Any],
    args: Sequence[Any],
    wanted: Sequence[int],
    is_boxed: bool,
) -> Trace | str:
    """From the saved tensors and the cotangent to the wanted gradients; or why there is none."""
    if len(results) != 1:
        return "it takes several gradients, any of which may be absent"
    for name, value in vars(ctx).items():
        if not _cannot_change(capture, value):
            return f"`ctx.{name}` may change before backward runs"
    nodes = capture.tensors.builder.nodes
    start = len(nodes)
    try:
        return _trace(capture, backward, ctx, saved, results[0], args, wanted, is_boxed)
    except GraphBreak as graph_break:
        return graph_break.reason
    except Exception as error:
        if not is_program_error(error):
            raise
        return f"it raises {type(error).__name__} when traced"
    finally:
        del nodes[start:]


def _trace(
    capture: Capture,
    backward: Any,
    ctx: Any,
    saved: Sequence[torch.Tensor | None],
    result: torch.Tensor,
    args: Sequence[Any],
    wanted: Sequence[int],
    is_boxed: bool,
) -> Trace:
    tensors, start = capture.tensors, len(capture.tensors.builder.nodes)
    originals = [tensors.value(each) for each in saved if each is not None]
    own = copy.copy(ctx)
    own.saved_tensors = tuple(
        each if each is None else _saved_copy(capture, each) for each in saved
    )
    inputs = [tensors.value(each) for each in own.saved_tensors if each is not None]
    state, like = dict(vars(own)), tensors.value(result)
    with tensors.paused():
        grad = torch.ones(result.shape, dtype=result.dtype, device=result.device)
    cotangent = Value(TensorType.dense(like.shape, like.dtype, like.device), "grad")
    tensors.bind(grad, cotangent)

    with _as_in_backward(capture):
        returned = capture.call(backward, (own, [grad] if is_boxed else grad))
    if list(map(id, vars(own).values())) != list(map(id, state.values())):
        _refuse("changes its context")
    returned = returned if isinstance(returned, tuple) else (returned,)
    if len(returned) < len(args) or any(extra is not None for extra in returned[len(args) :]):
        _refuse("returns the wrong number of gradients")
    outputs = [_fitted(capture, returned[at], args[at]) for at in wanted]

    nodes = tensors.builder.nodes[start:]
    known = {None, cotangent, *inputs, *(value for node in nodes for value in node.outputs)}
    if not known.issuperset((*outputs, *(value for node in nodes for value in node.inputs))):
        _refuse("uses a tensor or a varying number that it has not saved")
    bases = [view_chain(value)[-1] for value in originals]
    shared = {
        v for v, b in zip(inputs, bases, strict=True) if b in tensors.inputs or bases.count(b) > 1
    }
    for node in nodes:
        _require_traceable(node, shared)
    traced = Trace("backward", (*inputs, cotangent), tuple(nodes), tuple(outputs), CAPTURED)
    return tensors.without_implicit_detaches(traced)  # With `create_graph`, gradients are enabled.


def _saved_copy(capture: Capture, tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since a backward may overwrite what it has saved."""
    value = capture.tensors.value(tensor)
    with capture.tensors.paused(), torch.no_grad():
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        if tensor.stride() == (dense := tensor.clone()).stride():
            twin = dense
        else:
            memory = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
            twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        twin.requires_grad_(tensor.requires_grad)
    if capture.sources.knows(tensor):
        twin.__dict__ = capture.sources.namespace(tensor)
    elif vars(tensor):
        _refuse("saves a tensor that has attributes")
    capture.tensors.bind(twin, Value(value.type, value.name))
    return twin


def _fitted(capture: Capture, grad: Any, argument: torch.Tensor) -> Value | None:
    """As autograd's engine treats what a backward returns."""
    if grad is None:
        return None
    if not isinstance(grad, torch.Tensor) or grad.device != argument.device:
        _refuse("returns a gradient of another kind")
    sizes = zip(argument.shape[::-1], grad.shape[::-1], strict=False)
    if grad.ndim < argument.ndim or any(own not in (1, given) for own, given in sizes):
        _refuse("returns a gradient of the wrong shape")
    like = capture.tensors.value(argument)
    return ops.convert(ops.sum_to_shape(capture.tensors.value(grad), like.shape), like.dtype)


def _require_traceable(node: Node, shared: set[Value]) -> None:
    if node.op.kind is Kind.WRITE:
        if view_chain(node.args[0])[-1] in shared:
            _refuse("overwrites a saved tensor that others can see")
    elif node.op.kind is Kind.CHECK:
        _refuse("reads the contents of a tensor")
    elif node.op.effect and not node.op.communicates:
        raise GraphBreak(BACKWARD_HAS_EFFECTS)
