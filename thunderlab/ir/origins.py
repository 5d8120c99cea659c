"""Where in the user's program an operation came from."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

# The `function` of a line that called a compiled function, and is no part of what was captured.
CALLER = "<caller>"


def _cell_name(filename: str) -> str | None:
    """A notebook's cell goes by its number: its file is a temporary one, named after a hash."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        label = shell.compile.format_code_name(filename)
        return f"Cell {label[1].removeprefix('In')}" if label else None
    # An older IPython keeps no table of numbers, so the text is looked up in its history.
    if os.path.exists(filename) or not (text := "".join(linecache.getlines(filename)).rstrip("\n")):
        return None
    inputs = shell.history_manager.input_hist_parsed
    return next((f"Cell [{n}]" for n in reversed(range(len(inputs))) if inputs[n] == text), None)


def short_file_name(filename: str) -> str:
    return _cell_name(filename) or os.path.basename(filename)


class SourceLine(NamedTuple):
    filename: str
    line: int
    function: str

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    @property
    def place(self) -> str:
        """For people to read. It is no key: a cell's number changes when the cell runs again."""
        return f"{short_file_name(self.filename)}:{self.line}"

    def __str__(self) -> str:
        return f"{_cell_name(self.filename) or self.filename}:{self.line}"


class Origin(NamedTuple):
    """`stack` runs from the outermost call inwards, and leaves out torch's own frames.

    `modules` holds (path, class name) for each module being called, outermost first. A gradient
    node has its forward node's origin, with that node's id in `forward_node`.
    `checkpoint` numbers the outermost `torch.utils.checkpoint` call that it ran in, from 1.
    `in_autocast_block` says that the call had entered a `torch.autocast`, enabled or not.
    """

    stack: tuple[SourceLine, ...] = ()
    modules: tuple[tuple[str, str], ...] = ()
    forward_node: int | None = None
    checkpoint: int = 0
    in_autocast_block: bool = False

    @property
    def line(self) -> SourceLine | None:
        return self.stack[-1] if self.stack else None

    @property
    def module(self) -> str:
        return self.modules[-1][0] if self.modules else ""


def merge_origins(groups: Iterable[Iterable[Origin]]) -> tuple[Origin, ...]:
    """The union, in order of first appearance."""
    # Hashing one takes as long as its stack is deep, and most repeats are one object.
    distinct = {id(origin): origin for group in groups for origin in group}.values()
    return tuple(dict.fromkeys(distinct) if len(distinct) > 1 else distinct)
