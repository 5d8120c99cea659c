"""`%%thunder`.

IPython runs the cell itself, so that `await`, `;`, `Out` and tracebacks work as in any other. An
input transformer turns the magic's line into a string, and an AST transformer that meets this
string rewrites the statements after it. The registered magic serves `run_cell_magic`.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import io
import keyword
import shlex
import sys
import threading
import tokenize
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from thunderlab.ir.redaction import Redactor
from thunderlab.jupyter import display
from thunderlab.jupyter.cell.cell_run import Cell, CellRun
from thunderlab.jupyter.cell.syntax import names_assigned, placed
from thunderlab.recording.options import add_options, options_from
from thunderlab.recording.recorder import Recording
from thunderlab.recording.stacks import callers
from thunderlab.report.run.subject import RunSubject
from thunderlab.runtime import example_inputs, patches
from thunderlab.runtime.compiled import Options
from thunderlab.transforms.registry import Choice

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

_MAGIC = "%%thunder"
_BEGIN = "@thunder"
_MAX_CELLS = 64
MAX_RUNS_OF_A_CELL = 10
_OPTIONS = (
    "--executors NAME,NAME, --transforms NAME,NAME,"
    " --name VARIABLE, --strict, --check, --dynamic and --catch-nan"
)


@dataclass(frozen=True)
class _Line:
    """What follows the magic's name."""

    options: Options
    name: str | None
    catch_nan: bool


class _Parser(MagicArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{_MAGIC}: {message}. The options are {_OPTIONS}.")


def _parse(line: str) -> _Line:
    parser = _Parser(_MAGIC)
    parser.allow_abbrev = False
    parser.add_argument("--name")
    add_options(parser, words_in_a_list="+")
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        options = options_from(given)
    except ValueError as error:
        raise UsageError(f"{_MAGIC}: {error}") from None
    if given.name is not None and (not given.name.isidentifier() or keyword.iskeyword(given.name)):
        raise UsageError(f"{_MAGIC}: --name takes a variable's name, not {given.name!r}.")
    return _Line(options, given.name, given.catch_nan)


@dataclass
class _Running:
    run: CellRun
    name: str | None
    depth: int
    place: object  # What its history is kept under.


class _ThreadState(threading.local):
    """A kernel's subshells run cells and widgets' messages on threads of their own."""

    def __init__(self) -> None:
        self.rewritten: tuple[Cell, _Line] | None = None  # It is about to run.
        self.cell_id: str | None = None
        self.running: list[_Running] = []
        self.depth = 0  # A cell can run others.
        self.patches = contextlib.ExitStack()  # Held until the outermost cell ends.


class _Magic:
    # The terminal must still see the `%%` line to know that more lines will follow.
    has_side_effects = True

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._cells: OrderedDict[object, Cell] = OrderedDict()
        self._history: OrderedDict[object, deque[RunSubject]] = OrderedDict()
        self._thread = _ThreadState()
        self._begin_name = patches.builtin_name(_BEGIN, self._begin_in_caller)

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
        given = _parse(line.removeprefix(_MAGIC))
        cell = self._cell_for(body, given.options)
        # Other transformers may change it in place.
        tree.body = [begin, *(copy.deepcopy(cell.body) if cell.sites else body)]
        self._thread.rewritten = cell, given
        self._thread.patches.enter_context(self._begin_name)
        return tree

    def thunder(self, line: str, cell: str) -> Any:
        """Run the cell with its tensor work compiled, and show what the compiler did.

        --executors c,torch  the back ends to use, in order of preference
        --transforms int8    the transforms, in order: autocast, fp8, int8, recompute or yours
        --name view          bind the viewer, which has the data as `view.report`, to a variable
        --dynamic            make sizes and numbers symbols from the first call
        --strict             raise where tensor work cannot be compiled
        --check              raise if a new compilation's results differ from eager's
        --catch-nan          wait for the GPU at each check, to find the first NaN's operation
        """
        __tracebackhide__ = True
        given = _parse(line)
        shell: Any = self._shell
        source = "\n" + shell.transform_cell(cell)
        filename = shell.compile.cache(f"{_MAGIC} {line}{source}", shell.execution_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        compiled = self._cell_for(tree.body, given.options)
        body: list[Any] = list(compiled.body if compiled.sites else tree.body)
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
        codes = [shell.compile(ast.Module([node], []), filename, "exec") for node in body]
        if last is not None:
            codes.append(shell.compile(ast.Expression(last), filename, "eval"))
        self._begin(compiled, given, filename, shell.user_ns is shell.user_global_ns)
        value = None
        try:
            for code in codes:
                value = eval(code, shell.user_global_ns, shell.user_ns)
        except BaseException as error:
            self._finish(error)
            raise
        self._finish(None)
        return None if _ends_in_a_semicolon(source) else value

    def _cell_for(self, body: list[ast.stmt], options: Options) -> Cell:
        try:
            text = tuple(ast.dump(node, include_attributes=True) for node in body)
            key = self._thread.cell_id, options, text
            self._cells[key] = cell = self._cells.pop(key, None) or Cell(body, options)
        except RecursionError:  # Python compiles expressions that nest deeper than we can walk.
            cell = Cell([], options)
        if len(self._cells) > _MAX_CELLS:
            self._cells.popitem(last=False)
        return cell

    def _begin_in_caller(self) -> None:
        if self._thread.rewritten is not None:  # `%%timeit` runs the cell again and again.
            frame, (cell, line) = sys._getframe(1), self._thread.rewritten
            self._thread.rewritten = None
            self._begin(cell, line, frame.f_code.co_filename, frame.f_locals is frame.f_globals)

    def _begin(self, cell: Cell, line: _Line, filename: str, has_globals: bool) -> None:
        # A terminal gives no id, and there only the same text is the same cell.
        place, previous, catch_nan = self._thread.cell_id or cell, None, line.catch_nan
        if runs := self._history.get(place):
            previous, earlier = runs[-1].supersede(), runs[-1].compiler
            catch_nan, earlier.catches_next_nan = catch_nan or earlier.catches_next_nan, False
            assert isinstance(earlier, Cell)
            was, now = (_choices(each.written_options) for each in (earlier, cell))
            if was == now and _choices(earlier.options) != _choices(cell.options):
                with contextlib.suppress(ValueError):  # A transform may have been unregistered.
                    cell.set_up(*_choices(earlier.options))
        run = CellRun(cell, filename, self._shell.user_ns if has_globals else None, catch_nan)
        run.subject.previous = previous
        self._thread.running.append(_Running(run, line.name, self._thread.depth, place))

    def cell_started(self) -> None:
        self._thread.depth += 1
        self._thread.cell_id = None

    def untimed(self, show: Callable[..., None]) -> Callable[..., None]:
        """IPython words a traceback before it says that the cell has ended, which takes long."""

        @functools.wraps(show)
        def show_untimed(*args: Any, **kwargs: Any) -> None:
            running = self._thread.running
            recorder = running[-1].run.subject.recorder if running else None
            with recorder.paused() if recorder else contextlib.nullcontext():
                show(*args, **kwargs)

        return show_untimed

    def note_cell_id(self, info: ExecutionInfo) -> None:
        self._thread.cell_id = info.cell_id

    def cell_ended(self) -> None:
        running, result = self._thread.running, self._shell.last_execution_result
        try:
            while running and running[-1].depth >= self._thread.depth:
                if any(each.f_code.co_filename == running[-1].run.filename for each in callers()):
                    return  # It ran an empty cell, of which IPython announces only the end.
                self._finish(result and result.error_in_exec)
        except display.MeasuringStopped as stop:
            # The kernel reads the result after this, and drops the queued cells if it failed.
            if result is not None:
                result.error_in_exec, self._shell.last_execution_succeeded = stop, False
            print(*stop._render_traceback_(), file=sys.stderr)
        self._thread.depth = max(self._thread.depth - 1, 0)
        if not self._thread.depth and self._thread.rewritten is None:
            self._thread.patches.close()

    def _finish(self, error: BaseException | None) -> None:
        ended = self._thread.running.pop()
        ended.run.finish(error)
        subject = ended.run.subject
        if ended.name is not None:
            self._shell.user_ns[ended.name] = subject.main if subject.has_work else None
        if subject.has_work:
            runs = self._history.pop(ended.place, None) or deque(maxlen=MAX_RUNS_OF_A_CELL)
            runs.append(subject)
            self._history[ended.place] = runs
        self._free_old_runs()
        if error is None and not subject.recording.calls:
            print(_why_nothing(subject.recording))
        if subject.has_work:
            display.show(subject.main, measure=error is None)

    def _free_old_runs(self) -> None:
        """Each cell's latest run keeps copies of its inputs."""
        if len(self._history) > _MAX_CELLS:
            self._history.popitem(last=False)
        total = 0
        for age, runs in enumerate(reversed(self._history.values())):
            for call in runs[-1].all_calls():
                total += call.usage.example_inputs.nbytes
                if age and total > example_inputs.MAX_BYTES:
                    call.usage.example_inputs.free()


def _choices(options: Options) -> tuple[tuple[str, ...], tuple[Choice, ...]]:
    return options.executors, options.transforms


def _ends_in_a_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [
        each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT
    ]
    return words[-1:] == [";"]


def _echo(last: ast.stmt) -> list[ast.stmt]:
    """What IPython would add to show a final assignment, which the rewriting hides from it."""
    targets = last.targets if isinstance(last, ast.Assign) else [getattr(last, "target", None)]
    if isinstance(last, ast.Assign | ast.AugAssign) and [*map(type, targets)] == [ast.Name]:
        return [placed(ast.Expr(ast.Name(next(names_assigned(last)), ast.Load())), last)]
    return []


def _why_nothing(recording: Recording) -> str:
    refusals = [mark.event for mark in recording.marks if mark.event]
    if not refusals:
        return (
            "thunderlab: nothing was compiled, as the cell does no arithmetic on existing tensors."
        )
    lines = ["thunderlab: nothing was compiled."]
    for event in dict.fromkeys(refusals):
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
    ipython.events.register("pre_run_cell", magic.note_cell_id)
    ipython.events.register("post_execute", magic.cell_ended)
    ipython.showtraceback = magic.untimed(ipython.showtraceback)  # type: ignore[method-assign]
    ipython.register_magic_function(magic.thunder, "cell", "thunder")
