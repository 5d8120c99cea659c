"""A cell's compiled functions, and one run of it: which sites are compiled, and in what spans."""

from __future__ import annotations

import ast
import builtins
import contextlib
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thunderlab.ir import SourceLine
from thunderlab.jupyter.cell.spans import (
    NO_WORK,
    Declined,
    StatementSpan,
    parameters_of,
    varying_items,
)
from thunderlab.jupyter.cell.syntax import Site, has_operation, names_assigned, names_read, rewrite
from thunderlab.jupyter.cell.values import callees, is_tensor_work, is_users_function
from thunderlab.recording.modules import ModuleCalls, ModuleCompiler
from thunderlab.report.run.subject import RunSubject
from thunderlab.runtime import patches
from thunderlab.runtime.compiled import CompiledFunction, Event, FallbackError, Options
from thunderlab.runtime.interception import compiling_modules

_numbers = itertools.count()


class Cell(ModuleCompiler):
    """What is kept from one run of the same text, with the same options, to the next."""

    def __init__(self, body: list[ast.stmt], options: Options) -> None:
        super().__init__("cell", options)
        self.written_options = options  # The viewer's switches change `options`.
        # A name for `builtins` that no program can spell, so the user's namespace needs none.
        self.hook = f"@thunder{next(_numbers)}"
        self.body, self.sites = rewrite(body, self.hook)
        self.spans: dict[object, StatementSpan] = {}

    def roots(self) -> list[CompiledFunction]:
        return [*self.spans.values(), self.modules]


class CellRun:
    """What the rewritten cell calls: `plain`, `declines` and `take`."""

    def __init__(
        self, cell: Cell, filename: str, namespace: dict[str, Any] | None, catch_nan: bool
    ) -> None:
        """Without a namespace, the cell's variables are not globals: only modules are compiled."""
        self.cell, self.filename = cell, filename
        self._namespace = {} if namespace is None else namespace
        self.plain = [namespace is None] * len(cell.sites)
        self._spans: dict[int, tuple[StatementSpan, list[int]]] = {}
        self._cuts: set[int] = set()  # Sites that no span may reach from an earlier one.
        self._done: set[int] = set()  # Statements that the latest span has run already.
        self._value: Any = None
        for function in (*cell.spans.values(), cell.modules):
            function.start_run()
        self._module_calls = ModuleCalls(cell)
        self.subject = RunSubject(cell, catch_nan)
        self._interception = contextlib.ExitStack()
        self._interception.enter_context(patches.builtin_name(cell.hook, self))
        self._interception.enter_context(self._module_calls.intercepting())

    def finish(self, error: BaseException | None) -> None:
        self._interception.close()
        self.subject.finish(error, self._namespace)

    def take(self) -> Any:
        value, self._value = self._value, None
        return value

    def declines(self, number: int, *local_values: Any) -> bool:
        """Run the site compiled, or return True for Python to run it."""
        __tracebackhide__ = True
        if number in self._done:
            self._done.remove(number)
            return False
        self._done.clear()
        site = self.cell.sites[number]
        scope: Mapping[str, Any] = self._namespace
        if local_values:
            scope = ChainMap(
                dict(zip(site.local_names, local_values, strict=True)), self._namespace
            )
        while not self.plain[number]:
            if number not in self._spans and not self._plan(number, scope):
                self.plain[number] = True
                break
            span, numbers = self._spans[number]
            try:
                with compiling_modules(None):
                    result = span.run(scope)
            except Declined as declined:
                event, line, rest = declined.event, declined.line, declined.rest
            else:
                self._assign(span, numbers, result)
                return False
            del self._spans[number]
            self._give_way(span.name, numbers, event, line, scope)
            if rest is not None:
                self._assign(span, numbers, rest.finish())
                return False
        return True

    def _assign(self, span: StatementSpan, numbers: list[int], result: Any) -> None:
        if isinstance(self.cell.sites[numbers[0]].node, ast.expr):
            self._value = result
        else:
            self._namespace.update(zip(span.results, result, strict=True))
            self._done.update(numbers[1:])

    def _plan(self, number: int, scope: Mapping[str, Any]) -> bool:
        """Find the longest span that starts here."""
        sites, numbers, items = self.cell.sites, [], []
        pending: set[str] = set()
        visible = ChainMap(scope, vars(builtins))  # type: ignore[arg-type]
        at = number
        while not self.plain[at] and is_tensor_work(sites[at].node, visible, pending):
            numbers.append(at)
            items += varying_items(sites[at], scope, pending)
            pending.update(names_assigned(sites[at].node))
            if not sites[at].is_followed or (at := sites[at].end) in self._cuts:
                break
            if any(not pending.isdisjoint(names_read(item)) for item in items):
                break  # The same text would now name another item.
        chosen = [sites[at] for at in numbers]
        if not any(has_operation(site.node) for site in chosen):
            return False
        variables = parameters_of(chosen, scope)
        key = tuple(numbers), variables, tuple(map(ast.unparse, items))
        if key not in self.cell.spans:
            name, options = _name(chosen, visible), self.cell.options
            self.cell.spans[key] = StatementSpan(
                name, options, chosen, variables, items, self.filename, self._namespace
            )
        self._spans[number] = self.cell.spans[key], numbers
        return True

    def _give_way(
        self,
        name: str,
        numbers: list[int],
        event: Event | None,
        line: int | None,
        scope: Mapping[str, Any],
    ) -> None:
        """Split a span that was declined, or leave it to Python for the rest of this run."""
        __tracebackhide__ = True
        sites = [self.cell.sites[number] for number in numbers]
        is_idle = event is None or event.message == NO_WORK
        shapes_vary = event is not None and event.kind == "limit" and event.affects_modules
        if len(numbers) > 1 and not is_idle and not shapes_vary:
            culprits: list[Sequence[int]] = [
                (number, site.end)
                for number, site in zip(numbers, sites, strict=True)
                if line is None or site.node.lineno <= line <= (site.node.end_lineno or line)
            ]
            self._cuts.update(*culprits or [numbers])
            return
        if event is not None and not is_idle and not event.at_wrapper:
            where = event.line or SourceLine(self.filename, sites[0].node.lineno, "cell")
            if not self.cell.options.fallback:
                raise FallbackError(
                    f"thunderlab does not compile line {sites[0].node.lineno}: {event.message}.\n"
                    f"  {where}: {where.text}\n{event.advice}"
                )
            assert self.subject.recorder is not None
            refusal = Event(event.kind, event.message, where, advice=event.advice)
            self.subject.recorder.mark(name, refusal)
        # The parts of such a span would fare no better than the whole.
        end = sites[-1].end if is_idle or shapes_vary else numbers[0] + 1
        self.plain[numbers[0] : end] = [True] * (end - numbers[0])
        for site in sites if shapes_vary else ():
            for _, path in callees(site.node, scope):
                if isinstance(path[-1], torch.nn.Module):
                    self._module_calls.leave_native(path[-1])


def _name(sites: list[Site], scope: Mapping[str, Any]) -> str:
    """After the first function or module of the user's that it calls, or else its result."""
    called = [
        (parts, path[-1])
        for site in sites
        for parts, path in reversed(list(callees(site.node, scope)))
    ]
    names = [
        ".".join(parts)
        for parts, callee in called
        if is_users_function(callee) or isinstance(callee, torch.nn.Module)
    ]
    names += [", ".join(names_assigned(sites[-1].node)) or "expression"]
    first, last = sites[0].node.lineno, sites[-1].node.end_lineno
    return f"{names[0]} ({f'line {first}' if first == last else f'lines {first}-{last}'})"
