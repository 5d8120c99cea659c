"""The magic's viewer on a cell whose sizes are symbols."""

from tests.jupyter.conftest import shell  # noqa: F401
from thunderlab.report.profile import timing


def test_the_viewer_measures_and_later_sizes_still_hit(shell, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
    for rows in (5, 9, 4):
        shell.run_cell(f"x = torch.randn({rows}, 8)").raise_error()
        shell.run_cell("%%thunder --dynamic --name run\ny = (x @ w + b).tanh()").raise_error()
        assert "match eager" in capsys.readouterr().out
    report = shell.user_ns["run"].report
    assert (report["cache_hits"], report["cache_misses"]) == (2, 1)
