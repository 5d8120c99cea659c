"""FSDP2: the hooks of a module under `fully_shard` run natively, and its `forward` is compiled."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlab.capture import Captured
from thunderlab.distributed.capture.wrapper_rules import is_sharded
from thunderlab.distributed.equal_traces import are_equal
from thunderlab.runtime.cache_entry import Event
from thunderlab.runtime.compiled import Call, CompiledFunction
from thunderlab.runtime.hooks import Args, Kwargs, ModuleRunner
from thunderlab.runtime.pipeline import Program

_TAG = "sharded forward"  # In the parent's table of children.
_forwards: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


def share_fsdp_state(source: Any, target: Any) -> None:
    """FSDP2 files its state under a module's identity, and a jitted module has two."""
    if is_sharded(source):
        states = sys.modules["torch.distributed._composable_state"]._module_state_mapping
        if source in states:
            states[target] = states[source]


def _as_fsdp_knows(module: Any) -> Any:
    """The module or its jitted wrapper: a group's hooks count off the objects they were given."""
    aliases = (each for each in module._get_fsdp_state()._modules if vars(each) is vars(module))
    return next(aliases, module)


def _was_compiled_from(program: Program, captured: Captured) -> bool:
    return (
        program.differentiation == captured.differentiation
        and program.shared.overlaps == captured.overlaps
        and are_equal(program.shared.captured, captured.trace)
    )


class _Unfit(Exception):
    """The guards of another layer's function do not hold for this layer."""


class _SharedForward(CompiledFunction):
    """Compiled for one module. Guards go by structure, so it serves the layers like that one."""

    def __init__(self, module: torch.nn.Module, parent: CompiledFunction) -> None:
        super().__init__(type(module).__name__, parent.options, is_child=True)
        self.module = weakref.ref(module)
        _forwards.add(self)

    def after_capture(self, captured: Captured) -> Program | None:
        """Layers that read their own index fail each other's guards, yet record the same trace."""
        for peer in list(_forwards):
            if (peer.name, peer.options, peer.unfused) == (self.name, self.options, frozenset()):
                for cache_entry in peer.cache_entries:
                    if _was_compiled_from(cache_entry.program, captured):
                        return cache_entry.program
        return None

    def before_miss(self, call: Call, failure: Event | None) -> bool:
        owner = getattr(call[0], "__self__", None)
        if failure is None and owner is not None and owner is not self.module():
            raise _Unfit
        return False


def runner_for(module: Any) -> ModuleRunner | None:
    return _run_sharded if is_sharded(module) else None


def _run_sharded(
    parent: CompiledFunction, module: torch.nn.Module, args: Args, kwargs: Kwargs
) -> Any:
    return _call_with(module, functools.partial(_forward, parent, module), args, kwargs)


def _candidates(parent: CompiledFunction, module: torch.nn.Module) -> Iterator[CompiledFunction]:
    """The function that served the module last, and then those of the layers like it."""
    if (latest := parent.child_table.get(module, _TAG)) is not None:
        yield latest
    if getattr(module.forward, "__self__", None) is module:
        for peer in parent.child_table.functions():
            if peer is not latest and peer in _forwards and peer.name == type(module).__name__:
                yield peer


def _forward(parent: CompiledFunction, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    for function in _candidates(parent, module):
        parent.child_table.put(module, _TAG, function)
        with contextlib.suppress(_Unfit):
            return function.call(module.forward, args, kwargs)
    parent.child_table.put(module, _TAG, own := _SharedForward(module, parent))
    return own.call(module.forward, args, kwargs)


def _call_with(
    module: torch.nn.Module, forward: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs
) -> Any:
    """Call the module and its hooks as torch does, with `forward` in place of its own."""
    names = vars(module)
    own = {"forward": names["forward"]} if "forward" in names else {}

    def put_back() -> None:
        if names.get("forward") is once:
            del names["forward"]
            names.update(own)

    def once(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return forward(args, kwargs)

    names["forward"] = once
    try:
        return _as_fsdp_knows(module)._call_impl(*args, **kwargs)
    finally:
        put_back()
