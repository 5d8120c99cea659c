"""`%%thunder`.

IPython runs the cell itself, so that `await`, `;`, `Out` and tracebacks work as in any other. An
input transformer turns the magic's line into a string, and an AST transformer that meets this
string rewrites the statements after it. The registered magic serves `run_cell_magic`.
"""

from __future__ import annotations

import ast
import builtins
import keyword
import shlex
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced
from IPython.core.magic_arguments import MagicArgumentParser

from thunderlab.executors.registry import resolve
from thunderlab.jupyter import display
from thunderlab.jupyter.cell import Cell, CellRun
from thunderlab.jupyter.cell_syntax import HOOK, names_assigned, placed, rewrite
from thunderlab.report.document import family
from thunderlab.report.explorer import explorer_for
from thunderlab.runtime import replay
from thunderlab.runtime.compiled import Options

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_MAGIC = "%%thunder"
_BEGIN = f"{HOOK}.begin"
_MOST_CELLS = 64
_OPTIONS = "--executors NAME,NAME, --name VARIABLE, --strict and --check"


class _Parser(MagicArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{_MAGIC}: {message}. The options are {_OPTIONS}.")


def _parse(line: str) -> tuple[Options, str | None]:
    parser = _Parser(_MAGIC)
    parser.allow_abbrev = False
    parser.add_argument("--executors", nargs="+")
    parser.add_argument("--name")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--check", action="store_true")
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        executors = resolve(given.executors and " ".join(given.executors).replace(",", " ").split())
    except ValueError as error:
        raise UsageError(f"{_MAGIC}: {error}") from None
    if given.name is not None and (not given.name.isidentifier() or keyword.iskeyword(given.name)):
        raise UsageError(f"{_MAGIC}: --name takes a variable's name, not {given.name!r}.")
    return Options(executors, fallback=not given.strict, check=given.check), given.name


@dataclass
class _Running:
    run: CellRun
    name: str | None
    depth: int


class _Magic:
    # The terminal must still see the `%%` line to know that more lines will follow.
    has_side_effects = True

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._cells: OrderedDict[object, Cell] = OrderedDict()
        self._rewritten: tuple[Cell, str | None] | None = None
        self._running: list[_Running] = []
        self._depth = 0  # A cell can run others.

    def __call__(self, lines: list[str]) -> list[str]:
        """The input transformer. What it leaves alone reaches `thunder`, which words the errors."""
        if len(lines) < 2 or lines[0].split()[:1] != [_MAGIC]:
            return lines
        try:
            _parse(lines[0].removeprefix(_MAGIC))
        except UsageError:
            return lines
        body = lines[1:]
        for clean in self._shell.input_transformer_manager.cleanup_transforms:
            body = clean(body)
        if not "".join(body).strip() or body[0].startswith("%%"):
            return lines
        blanks = ["\n"] * (len(lines) - 1 - len(body))
        return [f"{lines[0].rstrip()!r}\n", *blanks, *body]

    def visit(self, tree: Any) -> Any:
        """The AST transformer."""
        match tree:
            case ast.Module([ast.Expr(ast.Constant(str(line))) as first, _, *_]):
                if first.lineno != 1 or line.split()[:1] != [_MAGIC] or "\n" in line:
                    return tree
            case _:
                return tree
        body = tree.body[1:]
        if self._shell.ast_node_interactivity == "last_expr_or_assign":
            body += _echo(body[-1])
        begin = placed(ast.Expr(ast.Call(ast.Name(_BEGIN, ast.Load()), [], [])), first)
        tree.body = [begin, *self._rewrite(line.removeprefix(_MAGIC), body)]
        vars(builtins)[_BEGIN] = self._begin_in_caller
        return tree

    @output_can_be_silenced
    def thunder(self, line: str, cell: str) -> Any:
        """Run the cell with its tensor work compiled, and show what the compiler did.

        --executors c,torch  the back ends to use, in order of preference
        --name view          bind the viewer, which has the data as `view.report`, to a variable
        --strict             raise where tensor work cannot be compiled
        --check              raise if a new compilation's results differ from eager's
        """
        __tracebackhide__ = True
        _parse(line)
        shell = self._shell
        source = "\n" + shell.transform_cell(cell)
        filename = shell.compile.cache(f"{_MAGIC} {line}{source}", shell.execution_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        body = self._rewrite(line, tree.body)
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None  # type: ignore[attr-defined]
        codes = [shell.compile(ast.Module([node], []), filename, "exec") for node in body]
        if last is not None:
            codes.append(shell.compile(ast.Expression(last), filename, "eval"))
        self._begin(filename, has_globals=shell.user_ns is shell.user_global_ns)
        value, succeeded = None, False
        try:
            for code in codes:
                value = eval(code, shell.user_global_ns, shell.user_ns)
            succeeded = True
        finally:
            self._finish(succeeded)
        return value

    def _rewrite(self, line: str, body: list[ast.stmt]) -> list[ast.stmt]:
        options, name = _parse(line)
        rewritten, sites = rewrite(body)
        key = options, tuple(ast.dump(site.node, include_attributes=True) for site in sites)
        key += (tuple(map(ast.dump, body)) if sites else (),)  # type: ignore[assignment]
        self._cells[key] = cell = self._cells.pop(key, None) or Cell(sites, options)
        if len(self._cells) > _MOST_CELLS:
            self._cells.popitem(last=False)
        self._rewritten = cell, name
        return rewritten

    def _begin_in_caller(self) -> None:
        frame = sys._getframe(1)
        if self._running and self._running[-1].run.cell is self._rewritten[0]:  # type: ignore[index]
            return  # `%%timeit` repeats the cell.
        self._begin(frame.f_code.co_filename, has_globals=frame.f_locals is frame.f_globals)

    def _begin(self, filename: str, *, has_globals: bool) -> None:
        assert self._rewritten is not None
        cell, name = self._rewritten
        run = CellRun(cell, filename, self._shell.user_ns if has_globals else None)
        self._running.append(_Running(run, name, self._depth))
        vars(builtins)[HOOK] = run

    def cell_started(self) -> None:
        self._depth += 1

    def cell_ended(self) -> None:
        while self._running and self._running[-1].depth >= self._depth:
            self._finish(self._shell.last_execution_succeeded)
        self._depth = max(self._depth - 1, 0)

    def _finish(self, succeeded: bool) -> None:
        ended = self._running.pop()
        functions = ended.run.finish()
        if self._running:
            vars(builtins)[HOOK] = self._running[-1].run
        for function in functions:
            function.is_child = False
        if ended.name is not None:
            self._shell.user_ns[ended.name] = explorer_for(functions[0]) if functions else None
        self._free_old_replays()
        if succeeded and functions:
            display.show(functions)
        elif succeeded:
            print(_why_nothing(ended.run))

    def _free_old_replays(self) -> None:
        """Each edit of a cell leaves one behind, with its copies of the inputs."""
        total = 0
        for age, cell in enumerate(reversed(self._cells.values())):
            for function in cell.functions():
                for variant in (v for member in family(function) for v in member.variants):
                    total += variant.replay.nbytes
                    if age and total > replay.MAX_BYTES:
                        variant.replay.free()


def _echo(last: ast.stmt) -> list[ast.stmt]:
    """What IPython would add to show a final assignment, which the rewriting hides from it."""
    targets = last.targets if isinstance(last, ast.Assign) else [getattr(last, "target", None)]
    if isinstance(last, ast.Assign | ast.AugAssign) and [*map(type, targets)] == [ast.Name]:
        return [placed(ast.Expr(ast.Name(next(names_assigned(last)), ast.Load())), last)]
    return []


def _why_nothing(run: CellRun) -> str:
    if not run.refusals:
        return "thunderlab: nothing was compiled, as the cell does no arithmetic on existing tensors."
    lines = ["thunderlab: nothing was compiled."]
    for event in dict.fromkeys(run.refusals):
        where = f"`{event.line.text}`: " if event.line else ""
        lines.append(f"  {where}{event.message}. {event.advice}".rstrip())
    return "\n".join(lines)


def register(ipython: InteractiveShell) -> None:
    if any(isinstance(each, _Magic) for each in ipython.ast_transformers):
        return
    magic = _Magic(ipython)
    ipython.input_transformer_manager.line_transforms.insert(0, magic)
    ipython.ast_transformers.append(magic)
    ipython.events.register("pre_execute", magic.cell_started)
    ipython.events.register("post_execute", magic.cell_ended)
    ipython.register_magic_function(magic.thunder, "cell", "thunder")
