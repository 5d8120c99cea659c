"""Deleting the magic's line changes only speed and rounding."""

import builtins
import traceback
from pathlib import Path

import pytest
import torch

import thunderlab
from tests.support import assert_same


@pytest.mark.parametrize(
    "cell",
    [
        "%time y = x * 2\ny = y + 1",
        "names = !echo one\ny = x * len(names)",
        "import asyncio\nawait asyncio.sleep(0)\ny = x * 2",
        "from math import *\ny = x * pi",
        "from __future__ import annotations\ny: Undefined = x * 2",
        "global y\nz = x * 2\ny = z + 1\ndel z",
        "y = (z := x * 2) + 1\ny = y * z",
        "y = x\nwhile y.abs().max() > 0.5:\n    y = y / 2\n    y = y * 0.9",
        "try:\n    z = x * 2\n    y = z @ z\nexcept RuntimeError:\n    y = x * 3",
        "match x.ndim:\n    case 2 | -1:\n        y = x * 2",
        "class Holder:\n    x = b * 2\n    z = x + 1\ny = Holder.z * 2",
        "lazy = (row * 2 for row in x)\nz = next(lazy)\ny = z + 1",
        "y = x + torch.randn_like(x)\nz = torch.rand(1)\ny = F.dropout(y) + z",
        "z = x.clone()\nview = z[0]\nz *= 2\ny = view + 1",
        "get_ipython().run_cell('')\nget_ipython().run_cell('z = 2')\ny = x * z",
        "get_ipython().run_cell('%%thunder\\nz = x * 3')\ny = x * z",
    ],
)
def test_syntax(session, cell):
    eager, ours = session.both(cell)
    assert_same(ours["y"], eager["y"])
    assert ours.keys() == eager.keys()
    assert session.shown
    assert not [name for name in vars(builtins) if name.startswith("@thunder")]


def test_an_expression_too_deep_to_rewrite_still_runs(session):
    session.thunder("y = " + " + ".join(["1"] * 400))
    assert session["y"] == 400


def test_the_last_expression_is_shown_unless_silenced(session):
    value = session.thunder("y = x * 2\ny + 1")
    assert_same(value, session["x"] * 2 + 1)
    assert session["_"] is session["Out"][session.shell.execution_count - 1] is value
    assert session.thunder("y = x * 2\ny + 1;") is None
    assert session.thunder("y = x * 2") is None
    session.shell.ast_node_interactivity = "last_expr_or_assign"
    assert session.thunder("y = x * 2") is session["y"]


def test_prints_and_warnings_happen_once_and_in_order(session, capsys):
    with pytest.warns(UserWarning, match="careful") as caught:
        session.thunder("""
            import warnings
            def f(t):
                print("inside")
                warnings.warn("careful")
                return t * 2
            print("before")
            y = f(x)
            print("after")
        """)
    assert capsys.readouterr().out.split() == ["before", "inside", "after"]
    assert [warning.lineno for warning in caught] == [5]
    assert session.shown


@pytest.mark.parametrize("failing", ["y @ y", "f(y)", "nn.Linear(3, 3)(y)", "y + missing", "y[99]"])
def test_an_error_is_eagers_at_the_users_line(session, capsys, failing):
    cell = f"def f(t): return t.view(7)\ny = x * 2\nz = {failing}\nnever = y + 1"
    eager = session.attempt(f"pass\n{cell}").error_in_exec
    del session.shell.user_ns["y"]
    capsys.readouterr()
    ours = session.attempt(f"%%thunder\n{cell}").error_in_exec
    assert (type(ours), str(ours), ours.__context__) == (type(eager), str(eager), None)
    assert f"----> 4 z = {failing}" in capsys.readouterr().out
    frames, eager_frames = (traceback.extract_tb(each.__traceback__) for each in (ours, eager))
    assert [frame.name for frame in frames] == [frame.name for frame in eager_frames]
    assert not any(Path(thunderlab.__file__).parent in Path(f.filename).parents for f in frames)
    assert_same(session["y"], session["x"] * 2)
    assert "never" not in session.shell.user_ns
    assert torch.nn.Module._compiled_call_impl is None


def test_a_syntax_error_names_its_line(session):
    error = session.attempt("%%thunder\ny = x * 2\nz = (").error_before_exec
    assert (type(error), error.lineno) == (SyntaxError, 3)


@pytest.mark.parametrize("outer", ["%%time", "%%capture"])
def test_under_another_magic(session, outer):
    session.run(f"{outer}\n%%thunder\ny = x * 2")
    assert_same(session["y"], session["x"] * 2)
    assert session.shown


def test_run_cell_magic(session):
    run = session.shell.run_cell_magic
    assert_same(run("thunder", "", "y = x * 2\ny + 1"), session["x"] * 2 + 1)
    assert len(session.shown) == 2
    assert run("thunder", "", "y + 1;") is None
    with pytest.raises(ZeroDivisionError) as raised:
        run("thunder", "", "z = x * 3\n1 / 0")
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.lineno, last.line) == (3, "1 / 0")


def test_the_terminal_waits_for_the_rest_of_the_cell(session):
    assert session.shell.check_complete("%%thunder\ny = x * 2")[0] == "incomplete"


def test_loading_twice_runs_a_cell_once(session):
    session.run("%reload_ext thunderlab\ncount = 0")
    session.thunder("count += 1\ny = x * count")
    assert (session["count"], len(session.shown)) == (1, 1)
