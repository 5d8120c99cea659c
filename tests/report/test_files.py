import json
import os
import shutil
import sys
from xml.etree import ElementTree

import pytest
import torch

import thunderlab
from tests.report.programs import Stack, explored, randn
from thunderlab.report.document.catalog import without_local_paths
from thunderlab.report.export import loading

ODD_NAME = '<script>"größe" \\N &amp;</script>'


@pytest.fixture(scope="module")
def view():
    model = Stack(depth=2)
    torch.nn.init.constant_(model.layers[0].linear.bias, 0.3141592)
    view = explored(model, randn(8, 16))
    view.diagnose()
    return view


@pytest.fixture
def saved(view, tmp_path):
    view.save(tmp_path / "report.json")
    return tmp_path / "report.json"


def test_json_comes_back_whole_without_paths_or_tensor_data(view, saved):
    loaded = thunderlab.load(saved)
    assert loaded.report == view.report
    assert str(loaded) == str(view)
    assert loaded.graph().source == view.graph().source
    text = saved.read_text()
    assert "programs.py" in text
    for private in (os.path.dirname(__file__), sys.prefix, "314159"):
        assert private not in text


def test_only_real_paths_are_shortened():
    text = f"File '{__file__}', a /b/c, https://example.org/usr/x, /no/such/place"
    assert without_local_paths(text) == text.replace(os.path.dirname(__file__), "…")


def test_each_region_is_a_cluster(view):
    clusters = sum(
        view.graph(phase=p).source.count("subgraph cluster_") for p in ("forward", "backward")
    )
    assert clusters == len(view.report["kernels"])
    assert "cluster" not in view.graph("captured").source
    with pytest.raises(ValueError, match="stages are captured"):
        view.graph("nonsense")


def test_svg_needs_no_system_dot_and_shows_names_as_typed(saved, tmp_path, monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    loaded = thunderlab.load(saved)
    loaded.report["kernels"][0]["name"] = ODD_NAME
    loaded.save(tmp_path / "graph.svg")
    drawing = ElementTree.parse(tmp_path / "graph.svg")
    assert ODD_NAME in [text.text for text in drawing.iterfind(".//{*}text")]


def test_svg_without_graphviz_says_what_to_install(view, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(RuntimeError, match="pygraphviz"):
        view.save(tmp_path / "graph.svg")
    assert not (tmp_path / "graph.svg").exists()


@pytest.mark.parametrize("by", ["kernel", "module", "line"])
def test_the_bars_add_up_to_the_whole(view, by):
    timings = view.report["timings"]
    whole = sum(each["seconds"] for each in timings["nodes"] + timings["remainder"])
    assert sum(sum(bars.x) for bars in view.timings(by).data) == pytest.approx(whole * 1e3)


def test_the_chrome_trace_has_a_span_for_each_node(view, tmp_path):
    view.save(tmp_path / "run.trace.json")
    events = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == len(view.report["timings"]["nodes"])
    assert spans[0]["args"]["line"].startswith("programs.py:")


def test_an_unknown_suffix_lists_the_known_ones(view, tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.trace\.json, \.json, \.svg, \.dot"):
        view.save(tmp_path / "report.png")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_by_an_editor_loads(view, saved, encoding):
    saved.write_text(
        json.dumps(view.report, indent=2, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert thunderlab.load(saved).report == view.report


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "is empty"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace(b":", b";", 1), "invalid JSON at line 1, column 10"),
        (lambda text: b'{"name": "\xff"}', "byte 10 is not UTF-8"),
        (lambda text: b"<!doctype html>", "open it in a browser"),
        (lambda text: b"[" * 100_000, "nested too deeply"),
        (lambda text: b'{"traceEvents": []}', "not a thunderlab report"),
        (
            lambda text: text.replace(b'"version":2', b'"version":3'),
            "version 3 report, from a newer",
        ),
        (lambda text: text.replace(b'"stages":[', b'"steps":['), "missing required field `stages`"),
        (
            lambda text: text.replace(b'"cache_hits":0', b'"cache_hits":"0"'),
            "got `str` at `report.cache_hits`",
        ),
        (lambda text: text.replace(b'"source":0', b'"source":99'), "refers to source 99"),
        (lambda text: text.replace(b'"seconds":0.0,', b'"seconds":NaN,'), "should be finite"),
    ],
)
def test_a_damaged_file_gets_a_message_that_names_the_cause(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        thunderlab.load(saved)


def test_an_oversized_file_is_refused(saved, monkeypatch):
    monkeypatch.setattr(loading, "LARGEST_FILE", 1000)
    with pytest.raises(ValueError, match="too large"):
        thunderlab.load(saved)


def test_html_is_one_file_without_local_paths(view, tmp_path):
    view.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.lower().startswith("<!doctype html>")
    assert os.path.dirname(__file__) not in page and os.listdir(tmp_path) == ["report.html"]
