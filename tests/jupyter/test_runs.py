"""Each execution of a cell is a run of its own: reruns, edits, errors and interrupts."""

import pytest
import torch

import thunderlab
from tests.recording.loops import fact, line_text
from tests.support import kernels
from thunderlab.report import explorer
from thunderlab.report.profile import footprint, timing
from thunderlab.util import phases

SETUP = "from tests.recording.loops import *\nscale, rows = 1.0, Rows(14)"
LOOP = """
model = Net()
model.a.weight.data.mul_(scale)
optimizer = torch.optim.RMSprop(model.parameters())
for inputs, targets in DataLoader(rows, batch_size=4):
    loss = F.mse_loss(model(inputs), targets)
    assert scale or not loss.isnan()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def cell(shell, monkeypatch):
    """Runs text as the cell with this id, and returns its view."""
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
    shell.run_cell(SETUP).raise_error()

    def cell(text, cell_id="a", options=""):
        source = f"%%thunder --name view {options}{text}"
        cell.result = shell.run_cell(source, store_history=True, cell_id=cell_id)
        return shell.user_ns["view"]

    return cell


def test_a_rerun_is_measured_anew_and_the_old_view_stays(cell, shell):
    first = cell(LOOP)
    report = first.report
    shell.run_cell("scale = float('nan')")
    second = cell(LOOP)
    assert second.report["run"]["first_nan_step"] == 0
    assert second.report["run"]["seconds"]["compile"] < report["run"]["seconds"]["compile"]
    assert fact(second.report["verdict"], "Results")["tone"] != "good"
    assert second.report["timings"] is not report["timings"]
    assert first.report["timings"] is report["timings"] and first.report["run"] == report["run"]
    assert fact(first.report["verdict"], "Results")["value"] == "match eager"
    with pytest.raises(ValueError, match="has run again"):
        first.measure()


def test_toggles_are_measured_after_a_rerun_with_a_short_last_batch(cell):
    cell(LOOP)
    view = cell(LOOP)
    assert view.report["events"] == []
    assert view.report["calls"][0]["sizes"] == "inputs f32[4, 8], targets f32[4, 1]"
    view.switch("executor", "c", False)
    report = view.report
    assert report["run"]["switched_since"] and not kernels(view)
    assert report["comparison"]["changes"][0]["difference"] != "not measured"


def test_an_edit_is_compared_with_the_run_before_and_keeps_the_switches(cell):
    first = cell(LOOP)
    assert first.report["since_previous"] is None
    order = first.function.executors
    first.switch("executor", "c", False)
    second = cell(LOOP.replace("mse_loss", "l1_loss"))
    assert not kernels(second) and second.report["since_previous"]["verdict"] != "not measured"
    second.switch("executor", "c", True)
    assert kernels(second) and second.function.executors == order
    second.switch("executor", "c", False)
    assert not kernels(cell(LOOP, options="--dynamic"))
    assert kernels(cell(LOOP, options="--executors c"))


def test_two_cells_with_one_text_keep_their_own_runs(cell, shell):
    first = cell(LOOP, "a")
    shell.run_cell("first_model = model")
    second = cell(LOOP, "b")
    second.switch("executor", "c", False)
    first.measure()
    assert kernels(first) and second.report["since_previous"] is None


def test_a_cell_that_raises_shows_its_run_so_far(cell, shell, capsys):
    shell.run_cell("rows = Rows(40, bad=29)")
    view = cell(LOOP.replace("scale or ", ""))
    run = view.current()["run"]
    assert isinstance(cell.result.error_in_exec, AssertionError)
    assert (run["outcome"], run["steps"], run["first_nan_step"]) == ("raised", 7, 7)
    assert line_text(view.current(), run["first_nan"]["line"]) == "logarithm = x.log()"
    assert "The first NaN comes from log" in capsys.readouterr().out


def test_a_step_that_cannot_be_captured_is_on_the_timeline(cell):
    view = cell("""
def train_step(x, y):
    loss = F.mse_loss(model(x), y)
    loss.detach().numpy()
    return loss * 2
model = Net()
for inputs, targets in DataLoader(rows, batch_size=7):
    train_step(inputs, targets)
""")
    report = view.report
    (stop,) = (each for each in report["run"]["events"] if each["kind"] == "break")
    assert stop["function"].startswith("train_step") and "numpy" in stop["message"]
    assert line_text(report, stop["line"]) == "loss.detach().numpy()"
    assert fact(report["verdict"], "Captured")["tone"] == "warning"


def test_a_short_batchs_recompile_points_at_the_call(cell):
    report = cell(LOOP).current()
    (event,) = (each for each in report["run"]["events"] if each["kind"] == "recompile")
    assert line_text(report, event["line"]) == "loss = F.mse_loss(model(inputs), targets)"


def test_a_redefined_model_is_explained_in_plain_words(cell, shell):
    for activation in ("tanh", "relu"):
        shell.run_cell(f"class Mine(nn.Module):\n def forward(self, x): return x.{activation}()")
        view = cell("\nmodel = Mine()\ny = model(x)")
    (event,) = view.current()["run"]["events"]
    assert "Mine was defined again" in event["message"] and "0x" not in event["message"]


def test_a_redefined_model_is_the_news_after_training_and_evaluation(cell, shell):
    for activation in ("tanh", "relu"):
        shell.run_cell(f"class Mine(nn.Module):\n def forward(self, x): return x.{activation}()")
        view = cell("\nmodel = Mine()\ny = model(x)\nwith torch.no_grad():\n y = model(x)")
    events = view.current()["run"]["events"]
    assert ["Mine was defined again" in each["message"] for each in events] == [True, True]


def test_stop_while_measuring_fails_the_cell_without_a_traceback(cell, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(explorer, "measure", stop)
    view = cell("\ny = (x * 2).tanh()")
    assert isinstance(cell.result.error_in_exec, KeyboardInterrupt) and not cell.result.success
    assert "Traceback" not in "".join(capsys.readouterr())
    assert view.current()["measuring"]["state"] == "due"


def test_a_written_cache_is_measured_only_on_request(cell, shell, monkeypatch):
    monkeypatch.setattr(footprint, "NEGLIGIBLE_BYTES", 2**16)
    shell.run_cell("cache = torch.zeros(4096, 8)\ndef store(x):\n cache[:16] = x.tanh() * 2")
    view = cell("\nstore(x)")
    assert view.current()["measuring"]["state"] == "on request" and not view.current()["timings"]
    assert torch.equal(shell.user_ns["cache"][:16] != 0, shell.user_ns["x"] != 0)
    assert view.report["measuring"]["state"] == "done"
    assert cell(LOOP).current()["measuring"]["state"] == "done"


def test_the_statements_of_one_iteration_are_one_step(cell):
    view = cell("\nfor i in range(4):\n    y = x * i\n    print(i)\n    z = y.tanh() + 1")
    assert (view.current()["run"]["steps"], len(view.current()["calls"]) > 1) == (4, True)


def test_wording_a_traceback_is_no_part_of_the_run(cell, shell, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(phases, "perf_counter", lambda: now[0])
    monkeypatch.setattr(shell, "_showtraceback", lambda *_: now.__setitem__(0, 9.0))
    run = cell("\ny = x * 2\nraise KeyError").current()["run"]
    assert (now, run["wall"]) == ([9.0], 0)


def test_help_lists_every_option(shell):
    text = shell.find_cell_magic("thunder").__doc__
    options = "executors", "transforms", "name", "dynamic", "strict", "check", "catch-nan"
    assert all(f"--{option}" in text for option in options)


def test_record_inside_a_cell(cell, shell):
    view = cell("\nwith thunderlab.record() as inner:\n    train(Net(), rows)\ny = x * 2")
    inner = shell.user_ns["inner"].current()["run"]
    assert inner["steps"] == 4 and thunderlab.cache_misses(view) == 1
    assert view.current()["run"]["seconds"]["backward"] == inner["seconds"]["backward"]
