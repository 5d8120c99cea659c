"""What a view is of: here a compiled function, and in `run/subject.py` a recorded run."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable
from typing import Any, Protocol

from thunderlab.recording.recorder import Call
from thunderlab.report import schema
from thunderlab.report.document import calls
from thunderlab.report.document.analysis import Analysis
from thunderlab.report.document.catalog import Catalog
from thunderlab.report.explorer import Explorer
from thunderlab.report.profile import footprint
from thunderlab.runtime.compiled import CompiledFunction, Options, compiled_function, family
from thunderlab.transforms.registry import Choice

_creating = threading.Lock()


class Owner(Protocol):
    """What a switch acts on."""

    @property
    def options(self) -> Options: ...

    def set_executors(self, names: Iterable[str] | None) -> None: ...

    def set_transforms(self, transforms: Iterable[Choice]) -> None: ...


class Subject:
    """A set of compiled calls, with an explorer for each. `main` follows the costliest."""

    has_nan = False

    def __init__(self) -> None:
        self.main = Explorer(self)
        # A replay refers to the weights weakly. Whoever keeps a view wants them to stay.
        self.kept_alive: object = None
        # So that what was switched off comes back as it was, even if it is not registered.
        self.transforms_seen: dict[str, Choice] = {}
        self.executor_order: tuple[str, ...] = ()
        self._explorers: dict[int, Explorer] = {}

    def all_calls(self) -> list[Call]:
        raise NotImplementedError

    def calls(self) -> list[Call]:
        """Those that are listed, the costliest first."""
        raise NotImplementedError

    def optimizer_calls(self) -> Container[int]:
        raise NotImplementedError

    def function_of(self, call: Call | None) -> CompiledFunction:
        """The function whose events and options go with the call."""
        raise NotImplementedError

    def owner_of(self, call: Call | None) -> Owner:
        return self.function_of(call)

    def state(self) -> object:
        """Changes whenever what `complete` adds does."""
        return [(each.usage.id, each.usage.calls, each.usage.seconds) for each in self.all_calls()]

    def complete(self, is_main: bool, report: schema.Report, catalog: Catalog) -> None:
        report["calls"] = calls.listed(self.calls(), self.optimizer_calls())

    def note_measured(self, analysis: Analysis) -> None:
        pass

    def state_bytes(self, among: Iterable[Call]) -> int:
        """Of the optimizers' state, which is about half of what their steps read."""
        steps = (each for each in among if each.usage.id in self.optimizer_calls())
        sizes = (
            footprint.input_bytes(each.cache_entry.program, calls.sizes_of(each)) for each in steps
        )
        return max(sizes, default=0) // 2

    def explorers(self) -> list[Explorer]:
        known, others = self._explorers, self.calls()[1:]
        self._explorers = {c.usage.id: known.get(c.usage.id) or Explorer(self, c) for c in others}
        return [self.main, *self._explorers.values()]


class FunctionSubject(Subject):
    """A function's cache entries, and those of the modules compiled by themselves inside it."""

    def __init__(self, function: CompiledFunction) -> None:
        super().__init__()
        self._function = function
        self._ranked: tuple[object, list[Call]] = None, []

    def all_calls(self) -> list[Call]:
        members = family(self._function)
        return [
            Call(member, each, each.usage)
            for member in members
            for each in member.cache_entries
            if not each.is_idle
        ]

    def calls(self) -> list[Call]:
        """A first call is left out of the ranking, so the latest of several new ones leads."""
        if self._ranked[0] != (state := self.state()):
            latest = self._function.latest

            def repeated_seconds(call: Call) -> float:
                usage = call.usage
                return (usage.seconds - usage.first_seconds) if usage.calls > 1 else 0.0

            def tie_break(call: Call) -> object:
                work, is_latest = calls.elements_read(call), call.cache_entry is call.function.last
                return (call.usage.calls - 1) * work, is_latest, call.function is latest, work

            order = calls.ranked(
                self.all_calls(), repeated_seconds, tie_break, self.optimizer_calls()
            )
            self._ranked = state, order
        return self._ranked[1]

    def optimizer_calls(self) -> Container[int]:
        return {each.usage.id for each in self.all_calls() if calls.is_update(each)}

    def function_of(self, call: Call | None) -> CompiledFunction:
        return self._function


def explorer_for(function: CompiledFunction) -> Explorer:
    """The same one each time."""
    with _creating:
        if function.explorer is None:
            function.explorer = FunctionSubject(function).main
        explorer: Explorer = function.explorer
        return explorer


def explore(fast: Any) -> Explorer:
    """The viewer of a function or module that `jit` returned. Its `report` is the data."""
    if isinstance(fast, Explorer):
        return fast
    explorer = explorer_for(compiled_function(fast))
    explorer.subject.kept_alive = fast
    return explorer
