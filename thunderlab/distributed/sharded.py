"""Runs Python natively around DDP, FSDP2 and inner `jit`s, and compiles the modules inside."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.capture import Captured
from thunderlab.distributed.equal_traces import are_equal
from thunderlab.distributed.handover import handing_over
from thunderlab.runtime.cache_entry import CacheEntry, Event
from thunderlab.runtime.compiled import Args, CompiledFunction, Kwargs
from thunderlab.runtime.interception import compiling_modules
from thunderlab.runtime.pipeline import Program

_UNFIT = object()
_forwards: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


def _is_sharded(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def share_fsdp_state(source: Any, target: Any) -> None:
    """FSDP2 files its state under a module's identity, and a jitted module has two."""
    if _is_sharded(source):
        states = sys.modules["torch.distributed._composable_state"]._module_state_mapping
        if source in states:
            states[target] = states[source]


def _as_fsdp_knows(module: Any) -> Any:
    """The module or its jitted twin: the hooks of a group count off the objects they were given."""
    twins = (each for each in module._get_fsdp_state()._modules if vars(each) is vars(module))
    return next(twins, module)


def _was_compiled_from(program: Program, captured: Captured) -> bool:
    return (
        program.differentiation == captured.differentiation
        and program.shared.overlaps == captured.overlaps
        and are_equal(program.shared.captured, captured.trace)
    )


class _SharedForward(CompiledFunction):
    """Compiled for one module. Guards go by structure, so it serves the layers like that one."""

    def __init__(self, module: torch.nn.Module, parent: CompiledFunction) -> None:
        super().__init__(type(module).__name__, parent.options, is_child=True)
        self.module = weakref.ref(module)
        _forwards.add(self)

    def _program_of(self, captured: Captured) -> Program:
        """Layers that read their own index fail each other's guards, yet record the same trace."""
        for peer in list(_forwards):
            if (peer.name, peer.options, peer.unfused) == (self.name, self.options, frozenset()):
                for cache_entry in peer.cache_entries:
                    if _was_compiled_from(cache_entry.program, captured):
                        return cache_entry.program
        return super()._program_of(captured)

    def _miss(
        self,
        function: Any,
        args: Args,
        kwargs: Kwargs,
        tried: Sequence[CacheEntry],
        failure: Event | None,
        *rest: Any,
    ) -> Any:
        owner = getattr(function, "__self__", None)
        if failure is None and owner is not None and owner is not self.module():
            return _UNFIT
        return super()._miss(function, args, kwargs, tried, failure, *rest)


class ShardedModules:
    """The `forward` of each module under `fully_shard` that one function has called."""

    def __init__(self) -> None:
        self.functions: list[CompiledFunction] = []
        self._latest: weakref.WeakKeyDictionary[Any, CompiledFunction] = weakref.WeakKeyDictionary()

    def run_around(
        self, parent: CompiledFunction, function: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """Call `function` natively. That is a hit if the modules inside were all compiled."""
        misses = _misses_inside(parent)
        with handing_over():
            result = self._run(parent, function, args, kwargs)
        if parent.children and _misses_inside(parent) == misses:
            parent.hits, parent.misses = parent.hits + 1, max(parent.misses - 1, 1)
        return result

    def _run(self, parent: CompiledFunction, function: Any, args: Args, kwargs: Kwargs) -> Any:
        def call_module(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
            if not _is_sharded(module):
                return parent.call_module(module, args, kwargs)
            return _call_with(
                module, lambda *call: self._forward(parent, module, *call), args, kwargs
            )

        if getattr(function, "__func__", None) is _torch.call_impl:
            module = function.__self__
        else:
            module = function
        has_own_call = type(module).__call__ is not torch.nn.Module.__call__
        if _is_sharded(module) and (module is not function or not has_own_call):
            with compiling_modules(None):
                return call_module(module, args, kwargs)
        exempt = None if _is_sharded(module) else function
        with compiling_modules(call_module, exempt=exempt, through_checkpoints=True):
            return function(*args, **kwargs)

    def _forward(
        self, parent: CompiledFunction, module: torch.nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        forward, latest = module.forward, self._latest.get(module)
        if latest is not None and (result := latest.call(forward, args, kwargs)) is not _UNFIT:
            return result
        if getattr(forward, "__self__", None) is module:
            for peer in self.functions:
                if peer is not latest and peer.name == type(module).__name__:
                    self._latest[module] = peer
                    if (result := peer.call(forward, args, kwargs)) is not _UNFIT:
                        return result
        own = self._latest[module] = _SharedForward(module, parent)
        self.functions.append(own)
        weakref.finalize(module, _forget, weakref.ref(self), weakref.ref(own))
        return own.call(forward, args, kwargs)


def _misses_inside(function: CompiledFunction) -> int:
    return sum(child.misses for child in function.children)


def _forget(modules: Callable[[], ShardedModules | None], function: Callable[[], Any]) -> None:
    if (alive := modules()) is not None:
        alive.functions = [each for each in alive.functions if each is not function()]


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
