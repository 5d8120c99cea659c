"""`thunderlab view`, `thunderlab compare`, and the input that `thunderlab run` refuses."""

import json
import os
import tempfile
import webbrowser
from pathlib import Path

import pytest
import torch

import thunderlab
from thunderlab.cli.main import main


@pytest.fixture(scope="module")
def recorded():
    model = torch.nn.Linear(4, 4)
    with thunderlab.record(executors=["torch"]) as view:
        for _ in range(8):
            model(torch.ones(2, 4))
    return json.dumps(view.current())


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch, recorded):
    """With reports whose steps take 10, 10.5 and 20 ms, and one with too few steps."""
    monkeypatch.chdir(folder)
    for name, seconds in {"base": 0.01, "alike": 0.0105, "slow": 0.02, "short": None}.items():
        report = json.loads(recorded)
        if seconds is None:
            report["run"]["step"] = None
        else:
            step = report["run"]["step"]
            for spread in (step["whole"], step["means"]["whole"]):
                spread.update(median=seconds, low=seconds * 0.99, high=seconds * 1.01)
        Path(f"{name}.json").write_text(json.dumps(report))


@pytest.fixture
def opened(monkeypatch, tmp_path):
    addresses = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", lambda address: addresses.append(address) or True)
    return addresses


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        ("base", "slow", 1, "slower"),
        ("slow", "base", 0, "faster"),
        ("base", "alike", 0, "no detectable difference"),
        ("base", "short", 2, "cannot be compared"),
        ("base", "missing", 2, "missing.json: No such file"),
        ("cut", "base", 2, "cut.json"),
    ],
)
def test_compare_tells_a_slowdown_from_bad_input(before, after, code, words, capsys, recorded):
    Path("cut.json").write_text(recorded[:500])
    assert main(["compare", f"{before}.json", f"{after}.json"]) == code
    printed = capsys.readouterr()
    assert words in (printed.err if code == 2 else printed.out)


def test_view_opens_a_private_page_for_each_run(opened, capsys):
    assert main(["view", "base.json", "slow.json"]) == 0
    pages = [Path(address.removeprefix("file://")) for address in opened]
    assert [page.stat().st_mode & 0o777 for page in pages] == [0o600, 0o600]
    assert all("mountPage" in page.read_text() for page in pages)
    assert capsys.readouterr().out.count("8 steps") == 2


def test_view_writes_a_page_and_opens_one(opened, folder):
    assert main(["view", "-o", "page.html", "base.json"]) == 0 and not opened
    assert main(["view", "page.html"]) == 0 and opened == [(folder / "page.html").as_uri()]


def test_view_says_where_the_page_is_if_there_is_no_browser(opened, monkeypatch, capsys):
    monkeypatch.setattr(webbrowser, "open", lambda address: False)
    assert main(["view", "base.json"]) == 0
    assert "No browser was found. Copy " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("view missing.html", "missing.html: No such file"),
        ("view base.json train.py", "train.py"),
        ("view -o slow.json base.json", "end the name in .html"),
        ("run", "name a script"),
        ("run missing.py", "missing.py: No such file"),
        ("run --executors fast train.py", "unknown executor 'fast'"),
        ("run -o train.py train.py", "end the name in .json or .html"),
        ("run -o link.json train.py", "also names it as an input"),
        ("run -o base.json train.py --config=./base.json", "also names it as an input"),
        ("run -o new.json train.py --results new.json", "also names it as an input"),
        ("run -o nowhere/r.json train.py", "nowhere does not exist"),
        ("run -o folder.json train.py", "it is no file"),
        ("run -o r.trace.json train.py", "for timelines"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(line, words, opened, capsys, folder):
    Path("train.py").write_text("raise AssertionError")
    Path("link.json").symlink_to("train.py")
    Path("folder.json").mkdir()
    before = sorted(os.listdir())
    assert main(line.split()) == 2
    assert words in capsys.readouterr().err
    assert sorted(os.listdir()) == before and not opened
