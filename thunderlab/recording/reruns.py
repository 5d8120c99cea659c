"""Compiled functions that outlive a cell's run, and fit the objects that its next run makes."""

from __future__ import annotations

import copy
import sys
import types
import weakref
from dataclasses import replace
from typing import Any

from thunderlab.capture import GeneratedFunction
from thunderlab.capture.guards.raw_reads import real_dict
from thunderlab.capture.vm.atoms import is_constant, same
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.compiled import Call, CompiledFunction, Event, Options
from thunderlab.runtime.hooks import Args, Kwargs
from thunderlab.runtime.interception import Callee
from thunderlab.runtime.setups import Setup
from thunderlab.util.interrupts import pass_on_interrupt

# Nobody asked for this very function to be compiled, so it gives up sooner than `jit`'s.
_MAX_UNREPAID_COMPILATIONS = 4
_IDLE_CACHE_ENTRIES_KEPT = 4
_CALLS_THAT_ADOPT = 32  # Later calls try only when they miss, as trying runs the guards again.


class CellFunction(CompiledFunction):
    """Lasts from one run of a cell to the next, and has a new budget in each."""

    warns_of_limits = False  # The viewer tells of them: a cell warns only of what eager warns of.

    def __init__(self, name: str, options: Options) -> None:
        # The sidebar lists its run, not the function.
        super().__init__(name, options, is_child=True)
        self.run_calls = self._run_hits = 0
        # The cache entries that this run has not adopted, with their calls before it.
        self._earlier: dict[CacheEntry, int] = {}
        self._modules: dict[object, tuple[weakref.ref[Any], CellFunction]] = {}
        self._module_functions: list[CellFunction] = []
        self._continuations: list[CellFunction] = []

    @property
    def children(self) -> list[CompiledFunction]:
        return [*super().children, *(each for each in self._module_functions if each.run_calls)]

    def set_up(self, setup: Setup) -> None:
        """Also for the modules that this run has not called."""
        super().set_up(setup)
        for idle in self._module_functions:
            if not idle.run_calls:
                idle.set_up(setup)

    def start_run(self) -> None:
        with self.lock:
            idle = sum(self._earlier.get(each) == each.calls for each in self.cache_entries)
            self.cache_entries = self.cache_entries[
                : len(self.cache_entries) - idle + _IDLE_CACHE_ENTRIES_KEPT
            ]
            self._earlier = {cache_entry: cache_entry.calls for cache_entry in self.cache_entries}
            self.budget.fallbacks = self.budget.fallbacks[-2:]
            self.run_calls = self._run_hits = self.budget.compilations = self.budget.total_nodes = 0
            self.budget.debt = 0.0
            self._modules.clear()
            for function in (*self._module_functions, *self._continuations):
                function.start_run()

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        for ended in () if self.run_calls else self.budget.fallbacks:
            if ended.prologue and _inputs(ended.prologue, (function, args, kwargs)) is None:
                ended.prologue = _rebound(ended.prologue, _redefinitions(ended.prologue))
        if self._earlier and self.run_calls < _CALLS_THAT_ADOPT:
            adopted = self._adopt(function, args, kwargs)
            if not adopted and not self.run_calls:
                self.budget.gave_up = None  # The program has changed, and may behave better now.
        self.run_calls += 1
        hits = self.hits
        try:
            return super().call(function, args, kwargs)
        finally:
            self._run_hits += self.hits - hits

    def child_for(self, callee: Callee) -> CompiledFunction:
        known = self._modules.get(key := (id(callee.owner), callee.phase))
        if known is None or known[0]() is not callee.owner:
            function = self._function_for(callee)
            function.phase, function.is_optimizer = callee.phase, callee.is_optimizer
            known = self._modules[key] = weakref.ref(callee.owner), function
        return known[1]

    def new_continuation(self, name: str) -> CompiledFunction:
        self._continuations.append(CellFunction(name, self.options))
        return self._continuations[-1]

    def _function_for(self, callee: Callee) -> CellFunction:
        """Modules inherit the functions of dead ones, and of those that the last run called."""
        self._modules = {key: pair for key, pair in self._modules.items() if pair[0]() is not None}
        taken = {function for _, function in self._modules.values()}
        for function in self._module_functions:
            is_alike = (function.name, function.is_optimizer) == (callee.name, callee.is_optimizer)
            if is_alike and function not in taken:
                return function
        self._module_functions.append(CellFunction(callee.name, self.options))
        return self._module_functions[-1]

    def before_miss(self, call: Call, failure: Event | None) -> bool:
        return self._adopt(*call)

    def _adopt(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        """Point the earlier cache entries that fit this call at its classes."""
        call, earlier = (function, args, kwargs), list(self._earlier)
        for cache_entry in earlier:
            prologue, epilogue = cache_entry.prologue, cache_entry.epilogue
            if _inputs(prologue, call) is None:
                if not (redefined := _redefinitions(prologue, epilogue)):
                    continue
                prologue, epilogue = _rebound(prologue, redefined), _rebound(epilogue, redefined)
                if _inputs(prologue, call) is None:
                    continue
            with self.lock:
                cache_entry.prologue, cache_entry.epilogue = prologue, epilogue
                self._earlier.pop(cache_entry, None)
        return len(self._earlier) < len(earlier)

    def further_limit(self) -> Event | None:
        if self.budget.compilations - self._run_hits < _MAX_UNREPAID_COMPILATIONS:
            return None
        cause = self.latest_recompile()
        message = f"it differs from call to call, last because {cause.message}"
        advice = "Keep shapes and the values that Python reads the same from call to call."
        return replace(cause, kind="limit", message=message, advice=advice)


def _inputs(prologue: GeneratedFunction, call: tuple[Any, ...]) -> Any:
    """None if a guard misses."""
    try:
        return prologue.run(*call)[0]
    except Exception as error:
        pass_on_interrupt(error)
        return None


def _rebound(generated: Any, replacements: dict[int, Any]) -> Any:
    scope = {k: replacements.get(id(v), v) for k, v in generated.run.__globals__.items()}
    rebound: GeneratedFunction = copy.copy(generated)
    rebound.run = types.FunctionType(generated.run.__code__, scope)
    return rebound


def _redefinitions(*generated: GeneratedFunction) -> dict[int, Any]:
    """Replacements, by id, for the classes in this code that have been defined again, unchanged.

    The guards then check the new classes' attributes. What they take for granted, which classes
    are distinct and how they inherit, must be alike.
    """
    scopes = [each.run.__globals__ for each in generated]
    classes = {each for scope in scopes for each in scope.values() if type(each) is type}
    successors = {base: _successor(base) for kind in classes for base in kind.__mro__}
    if len(set(successors.values())) < len(successors):
        return {}
    replacements: dict[int, Any] = {}
    for old, new in successors.items():
        if new.__mro__ != tuple(successors[base] for base in old.__mro__):
            return {}
        if new is not old:
            replacements |= {id(old): new, id(real_dict(vars(old))): real_dict(vars(new))}  # type: ignore[arg-type]
    return replacements


def _successor(old: type) -> type:
    module = sys.modules.get(old.__module__)
    new = vars(module).get(old.__qualname__) if type(module) is types.ModuleType else None
    if new is old or type(old) is not type or type(new) is not type:
        return old
    ours, theirs = vars(old), vars(new)
    names = ours.keys() - {"__slotnames__"}  # Copying an instance adds it.
    if new.__qualname__ != old.__qualname__ or names != theirs.keys() - {"__slotnames__"}:
        return old
    return new if all(_look_alike(ours[name], theirs[name]) for name in names) else old


def _look_alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) is types.FunctionType:
        return old.__code__ == new.__code__
    return same(new, old) if is_constant(old) else True
