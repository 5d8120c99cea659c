"""A span: consecutive statements of a cell, or one expression, as a function of their variables.

It returns what the statements assign instead of storing it, so it can be timed against eager.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from thunderlab import ops
from thunderlab.capture import Captured, EagerFallback
from thunderlab.capture.breaks.suspension import Suspension
from thunderlab.ir import Kind, Node, Trace, hint
from thunderlab.jupyter.cell.syntax import Site, names_assigned, names_read, placed
from thunderlab.recording.reruns import CellFunction
from thunderlab.runtime.compiled import Call, Event, Options
from thunderlab.runtime.interception import overrides_autocast
from thunderlab.util.generated_code import Names
from thunderlab.util.interrupts import pass_on_interrupt

NO_WORK = "it does too little arithmetic on tensors"
_SHARED_VARIABLES = "a function that it calls uses or changes its variables"
_WORKING_KINDS = (Kind.POINTWISE, Kind.REDUCTION, Kind.COMPOSITE, Kind.LIBRARY)
_INDEX_SYNTAX = (
    ast.Name, ast.Constant, ast.Slice, ast.Tuple, ast.BinOp, ast.UnaryOp,
    ast.operator, ast.unaryop, ast.expr_context,
)  # fmt: skip
_INDEXED = (torch.Tensor, torch.nn.Parameter, list, tuple)


class Declined(BaseException):
    """The span is left to Python. Without an event, the program itself raises.

    With a `rest`, capture has begun it, and that finishes it. Otherwise nothing has changed.
    Not an Exception, which the runtime would take for a fault of the compiler.
    """

    def __init__(
        self, event: Event | None, line: int | None = None, rest: Suspension | None = None
    ) -> None:
        self.event, self.line, self.rest = event, line, rest


def working_nodes(trace: Trace) -> Iterator[Node]:
    """Those that compute on more than a single number."""
    for node in trace.nodes:
        is_work = node.op.kind in _WORKING_KINDS and node.op not in (ops.cast, ops.clone)
        if is_work and any(value.type and hint(value.type.numel) > 1 for value in node.inputs):
            yield node


def varying_items(site: Site, scope: Mapping[str, Any], pending: Collection[str]) -> list[Any]:
    """Each `data[i : i + n]` in a loop. Passed in, it does not tie the compilation to one `i`."""

    def is_item(node: ast.AST) -> bool:
        if not isinstance(node, ast.Subscript) or not isinstance(node.value, ast.Name):
            return False
        names = list(names_read(node.slice))
        return (
            all(isinstance(part, _INDEX_SYNTAX) for part in ast.walk(node.slice))
            and bool(names)
            and not any(name in pending for name in names_read(node))
            and _can_fetch(node.value.id, names, scope)
        )

    return list(filter(is_item, ast.walk(site.node))) if site.is_repeated else []


def _can_fetch(container: str, indices: Sequence[str], scope: Mapping[str, Any]) -> bool:
    """Whether indexing runs none of the user's code and copies no tensor, so that it can move."""
    return type(scope.get(container)) in _INDEXED and all(
        type(scope.get(name)) is int for name in indices
    )


class _ItemsAsNames(ast.NodeTransformer):
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if name := self._names.get(ast.unparse(node)):
            return placed(ast.Name(name, ast.Load()), node)
        return self.generic_visit(node)


def parameters_of(sites: Sequence[Site], scope: Mapping[str, Any]) -> tuple[str, ...]:
    """The variables that the sites read before they assign them. Imports stay global."""
    found: dict[str, None] = {}
    assigned: set[str] = set()
    for site in sites:
        for name in names_read(site.node):
            is_variable = name in scope and type(scope[name]) is not types.ModuleType
            if name not in assigned and (is_variable or name in site.local_names):
                found[name] = None
        assigned.update(names_assigned(site.node))
    return tuple(found)


class StatementSpan(CellFunction):
    """Where another function would run natively, it raises `Declined`, and the cell carries on."""

    # More means an unrolled loop. A model that is larger is still compiled, as a module.
    max_nodes = 3000

    def __init__(
        self,
        name: str,
        options: Options,
        sites: Sequence[Site],
        variables: Sequence[str],
        items: Sequence[ast.Subscript],
        filename: str,
        namespace: dict[str, Any],
    ) -> None:
        # The cell, not the span, knows what to run in its place and whether that is allowed.
        super().__init__(name, replace(options, fallback=True))
        self.sites = sites
        # At a break in the statements themselves, the cell splits the span instead.
        self.resumes_after_breaks = options.fallback and len(sites) == 1
        assigned = [list(names_assigned(site.node)) for site in sites]
        self.results = tuple(dict.fromkeys(name for names in assigned for name in names))
        self._held_back = {name for names in assigned[:-1] for name in names}
        self._variables = variables
        local_names = {name for site in sites for name in site.local_names}
        self.shared_names = frozenset({*self._held_back, *variables} - local_names)
        labelled = {ast.unparse(item): item for item in items}
        self._items = [
            (
                item.value.id,  # type: ignore[attr-defined]
                list(names_read(item.slice)),
                compile(ast.Expression(item), filename, "eval"),
            )
            for item in labelled.values()
        ]
        taken = Names(*self.results, *(name for site in sites for name in names_read(site.node)))
        names = {text: taken.fresh(f"{text.partition('[')[0]}_item") for text in labelled}
        nodes = [_ItemsAsNames(names).visit(copy.deepcopy(site.node)) for site in sites]
        still_read = {name for node in nodes for name in names_read(node)}
        self._passed = [name for name in variables if name in still_read]
        parameters = [*self._passed, *names.values()]
        self._function = types.FunctionType(self._code(nodes, parameters, filename), namespace)

    def _code(self, nodes: list[Any], parameters: list[str], filename: str) -> types.CodeType:
        if isinstance(nodes[0], ast.expr):
            body = [placed(ast.Return(nodes[0]), nodes[0])]
        else:
            results = ast.Tuple([ast.Name(name, ast.Load()) for name in self.results], ast.Load())
            body = [*nodes, placed(ast.Return(results), nodes[-1])]
        module: Any = ast.parse(f"def cell({', '.join(parameters)}): pass")
        # A guard on an argument is reported at the definition's line.
        ast.increment_lineno(module, nodes[0].lineno - 1)
        module.body[0].body = body
        code = compile(module, filename, "exec", dont_inherit=True)
        return next(each for each in code.co_consts if isinstance(each, types.CodeType))

    def run(self, scope: Mapping[str, Any]) -> Any:
        """The expression's value, or a value for each of `results`. It may raise `Declined`."""
        if overrides_autocast(self.options):
            raise Declined(None)
        try:
            args = [scope[name] for name in self._passed]
            for container, indices, code in self._items:
                if not _can_fetch(container, indices, scope):
                    raise Declined(None)
                args.append(eval(code, self._function.__globals__, scope))
        except Exception as error:
            pass_on_interrupt(error)
            raise Declined(None) from None
        return self.call(self._function, tuple(args), {})

    def before_miss(self, call: Call, failure: Event | None) -> bool:
        if super().before_miss(call, failure):
            return True
        if failure is not None and len(self.sites) > 1:
            raise Declined(failure)  # Only the statement that reads values need compile again.
        return False

    def after_capture(self, captured: Captured) -> None:
        if (reason := self._objection(captured)) is not None:
            refusal = EagerFallback("fallback", reason, "", None, captured.prologue)
            self.budget.fallbacks.append(refusal)
            raise Declined(Event("fallback", reason), rest=captured.rest)

    def _objection(self, captured: Captured) -> str | None:
        if (
            self._held_back & (captured.globals_read | captured.globals_written)
            or not captured.globals_written.isdisjoint(self._variables)
            or (self._items and captured.has_effects)
        ):
            return _SHARED_VARIABLES
        if captured.ends_at is not None:
            return None
        least = 1 if self.sites[0].is_whole else 2
        return NO_WORK if len(list(working_nodes(captured.trace))) < least else None

    def before_fallback(self, reason: Event | None, rest: Suspension | None) -> NoReturn:
        lines = (
            each.entry_line
            for each in reversed(self.budget.fallbacks)
            if reason is not None and (each.reason, each.line) == (reason.message, reason.line)
        )
        raise Declined(reason, next(lines, None), rest)
