"""A trace with a kernel of the user can be saved as a script, where torch runs the pattern."""

import runpy

import pytest

import thunderlab
from tests.extend.support import agreeing, gated, swiglu, swiglu_backward
from thunderlab import extend


@pytest.mark.parametrize("stages", [thunderlab.last_traces, thunderlab.last_backward_traces])
def test_the_script_runs_and_holds_the_source_of_the_kernel(stages, tmp_path, monkeypatch, capsys):
    extend.executor(swiglu, swiglu, backward=swiglu_backward, name="mine")
    fast, path = agreeing(gated, "mine", (8, 8), (8, 8)), tmp_path / "script.py"
    thunderlab.save_script(fast, path, of=stages(fast)[-1])
    assert "def swiglu" in path.read_text() and "mine_pattern" in path.read_text()
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert "8, 8" in capsys.readouterr().out
