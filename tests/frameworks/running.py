"""Runs a program in eager, or by one of the four ways in, and notes what it printed and did.

A program is a plain script. `# %%` comes before the part that goes in a cell or a `record` block,
and `# jit: ` before the line that a user of `jit` would add. It prints "result" and some numbers
at each step.
"""

import atexit
import contextlib
import io
import json
import os
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import thunderlab
from tests.frameworks.work import Work
from thunderlab.cli.main import main
from thunderlab.ir import Kind
from thunderlab.jupyter import display
from thunderlab.runtime.cache_entry import CacheEntry

PROGRAMS = Path(__file__).with_name("programs")


@dataclass
class Outcome:
    results: list = field(default_factory=list)
    compilations: list = field(default_factory=list)
    work: Work = field(default_factory=Work)
    report: dict | None = None


class _Output(io.StringIO):
    """Standard output, which counts the work that is done between two of the results."""

    def __init__(self, outcome, counted):
        super().__init__()
        self._outcome, self._counted, self._line = outcome, counted, ""

    def write(self, text):
        *lines, self._line = (self._line + text).split("\n")
        for _, is_result, numbers in (line.partition("result ") for line in lines):
            if is_result:
                self._outcome.results.append([float(each) for each in numbers.split()])
                if len(self._outcome.results) == self._counted.start:
                    self._outcome.work.start()
                elif len(self._outcome.results) == self._counted.stop:
                    self._outcome.work.stop()
        return len(text)


def _parts(path):
    """Compiled with their places in the file, so that reports show the right lines."""
    setup, cell = path.read_text().split("# %%\n")
    return setup, "\n" * (setup.count("\n") + 1) + cell


def _execute(text, path, names):
    exec(compile(text, str(path), "exec"), names)
    return names


def eager(path):
    _execute(path.read_text(), path, {"__name__": "__main__"})


def jit(path):
    names = {"__name__": "__main__", "thunderlab": thunderlab}
    _execute(path.read_text().replace("# jit: ", ""), path, names)
    return thunderlab.explore(names["model"] if "model" in names else names["pipe"].unet).current()


def record(path):
    setup, cell = _parts(path)
    names = _execute(setup, path, {"__name__": "__main__"})
    with thunderlab.record() as view:
        _execute(cell, path, names)
    return view.current()


def magic(path):
    setup, cell = _parts(path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    try:
        with mock.patch.object(display, "show") as show:
            for text in ("%load_ext thunderlab", setup, f"%%thunder\n{cell.strip()};"):
                shell.run_cell(text, store_history=True).raise_error()
        return show.call_args.args[0].current()
    finally:
        InteractiveShell.clear_instance()
        atexit.unregister(shell.atexit_operations)


def command_line(path):
    with mock.patch.object(sys, "path", [*sys.path]), mock.patch.object(sys, "argv", []):
        assert main(["run", "-o", "report.json", str(path)]) == 0
    return json.loads(Path("report.json").read_text())


def _computes(node):
    """Between two graph breaks there is often a trace with nothing in it but single numbers."""
    return node.op.kind is not Kind.VIEW and any(v.type and v.shape for v in node.outputs)


def run(program, way, steps, counted):
    """`counted` is the range of the steps whose work is counted."""
    outcome, make_entry, main_module = Outcome(), CacheEntry.of, sys.modules["__main__"]

    def noting(captured, *args, **kwargs):
        entry = make_entry(captured, *args, **kwargs)
        entry.is_plain = False  # So its program starts in `run`, where `Work` marks it.
        if any(map(_computes, captured.trace.nodes)):
            outcome.compilations.append(captured.trace.name)
        return entry

    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(0)
    try:
        with (
            mock.patch.dict(os.environ, STEPS=str(steps)),
            mock.patch.object(CacheEntry, "of", noting),
            contextlib.redirect_stdout(_Output(outcome, counted)),
            outcome.work,
        ):
            outcome.report = way(PROGRAMS / f"{program}.py")
    finally:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main_module
    return outcome
