"""`%%thunder`.

IPython runs the cell itself, so that `await`, `;`, `Out` and tracebacks work as in any other. An
input transformer turns the magic's line into a string, and an AST transformer that meets this
string rewrites the statements after it. The registered magic serves `run_cell_magic`.
"""

from __future__ import annotations

import ast
import builtins
import copy
import keyword
import shlex
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced
from IPython.core.magic_arguments import MagicArgumentParser

from thunderlab.executors.registry import resolve
from thunderlab.ir.redaction import Redactor
from thunderlab.jupyter import display
from thunderlab.jupyter.cell import Cell, CellRun, callers
from thunderlab.jupyter.cell_syntax import names_assigned, placed
from thunderlab.report.document import family
from thunderlab.report.explorer import explorer_for
from thunderlab.runtime import replay
from thunderlab.runtime.compiled import Options
from thunderlab.transforms.registry import resolve_transforms

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_MAGIC = "%%thunder"
_BEGIN = "@thunder"
_MOST_CELLS = 64
_OPTIONS = (
    "--executors NAME,NAME, --transforms NAME,NAME,"
    " --name VARIABLE, --strict, --check and --dynamic"
)


class _Parser(MagicArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{_MAGIC}: {message}. The options are {_OPTIONS}.")


def _parse(line: str) -> tuple[Options, str | None]:
    parser = _Parser(_MAGIC)
    parser.allow_abbrev = False
    parser.add_argument("--executors", nargs="+")
    parser.add_argument("--transforms", nargs="+", default=())
    parser.add_argument("--name")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--dynamic", action="store_true", default=None)
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        executors = resolve(given.executors and " ".join(given.executors).replace(",", " ").split())
        transforms = resolve_transforms(",".join(given.transforms))
    except ValueError as error:
        raise UsageError(f"{_MAGIC}: {error}") from None
    if given.name is not None and (not given.name.isidentifier() or keyword.iskeyword(given.name)):
        raise UsageError(f"{_MAGIC}: --name takes a variable's name, not {given.name!r}.")
    options = Options(
        executors, transforms, fallback=not given.strict, check=given.check, dynamic=given.dynamic
    )
    return options, given.name


@dataclass
class _Running:
    run: CellRun
    name: str | None
    depth: int


class _ThreadState(threading.local):
    """A kernel's subshells run cells and widgets' messages on threads of their own."""

    def __init__(self) -> None:
        self.rewritten: tuple[Cell, str | None] | None = None  # It is about to run.
        self.running: list[_Running] = []
        self.depth = 0  # A cell can run others.


class _Magic:
    # The terminal must still see the `%%` line to know that more lines will follow.
    has_side_effects = True

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._cells: OrderedDict[object, Cell] = OrderedDict()
        self._thread = _ThreadState()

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
        options, name = _parse(line.removeprefix(_MAGIC))
        cell = self._cell_for(body, options)
        # Other transformers may change it in place.
        tree.body = [begin, *(copy.deepcopy(cell.body) if cell.sites else body)]
        self._thread.rewritten = cell, name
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
        options, name = _parse(line)
        shell: Any = self._shell
        source = "\n" + shell.transform_cell(cell)
        filename = shell.compile.cache(f"{_MAGIC} {line}{source}", shell.execution_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        compiled = self._cell_for(tree.body, options)
        body: list[Any] = list(compiled.body if compiled.sites else tree.body)
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
        codes = [shell.compile(ast.Module([node], []), filename, "exec") for node in body]
        if last is not None:
            codes.append(shell.compile(ast.Expression(last), filename, "eval"))
        self._begin(compiled, name, filename, shell.user_ns is shell.user_global_ns)
        value, succeeded = None, False
        try:
            for code in codes:
                value = eval(code, shell.user_global_ns, shell.user_ns)
            succeeded = True
        finally:
            self._finish(succeeded)
        return value

    def _cell_for(self, body: list[ast.stmt], options: Options) -> Cell:
        try:
            key = options, tuple(ast.dump(node, include_attributes=True) for node in body)
            self._cells[key] = cell = self._cells.pop(key, None) or Cell(body, options)
        except RecursionError:  # Python compiles expressions that nest deeper than we can walk.
            cell = Cell([], options)
        if len(self._cells) > _MOST_CELLS:
            self._cells.popitem(last=False)
        return cell

    def _begin_in_caller(self) -> None:
        if self._thread.rewritten is not None:  # `%%timeit` runs the cell again and again.
            frame, (cell, name) = sys._getframe(1), self._thread.rewritten
            self._thread.rewritten = None
            self._begin(cell, name, frame.f_code.co_filename, frame.f_locals is frame.f_globals)

    def _begin(self, cell: Cell, name: str | None, filename: str, has_globals: bool) -> None:
        run = CellRun(cell, filename, self._shell.user_ns if has_globals else None)
        self._thread.running.append(_Running(run, name, self._thread.depth))

    def cell_started(self) -> None:
        self._thread.depth += 1

    def cell_ended(self) -> None:
        running = self._thread.running
        while running and running[-1].depth >= self._thread.depth:
            if any(each.f_code.co_filename == running[-1].run.filename for each in callers()):
                return  # It ran an empty cell, of which IPython announces only the end.
            self._finish(self._shell.last_execution_succeeded)
        self._thread.depth = max(self._thread.depth - 1, 0)

    def _finish(self, succeeded: bool) -> None:
        ended = self._thread.running.pop()
        functions = ended.run.finish()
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
        return (
            "thunderlab: nothing was compiled, as the cell does no arithmetic on existing tensors."
        )
    lines = ["thunderlab: nothing was compiled."]
    for event in dict.fromkeys(run.refusals):
        where = f"`{event.line.text}`: " if event.line else ""
        lines.append(f"  {where}{Redactor([where]).prose(event.message)}. {event.advice}".rstrip())
    return "\n".join(lines)


def register(ipython: InteractiveShell) -> None:
    if any(isinstance(each, _Magic) for each in ipython.ast_transformers):
        return
    magic = _Magic(ipython)
    ipython.input_transformer_manager.line_transforms.insert(0, magic)
    ipython.ast_transformers.append(magic)  # type: ignore[arg-type]
    ipython.events.register("pre_execute", magic.cell_started)
    ipython.events.register("post_execute", magic.cell_ended)
    ipython.register_magic_function(magic.thunder, "cell", "thunder")
