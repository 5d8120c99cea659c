"""One schema for Python and the viewer, under which version 1 still loads."""

import base64
import gzip
import json
import runpy
import tracemalloc
from pathlib import Path

import pytest

import thunderlab
from tests.browser.planted import with_run
from thunderlab.jupyter.comm.snapshot import MIME_TYPE

VERSION_1 = Path(__file__).parent / "version_1"
OLD_REPORT = VERSION_1 / "report.json"


def test_the_viewers_schema_is_current():
    writer = runpy.run_path(str(Path(__file__).parents[2] / "extension" / "write_schema.py"))
    is_current = writer["PATH"].read_text() == writer["schema_text"]()
    assert is_current, "run `python extension/write_schema.py`, then `npm run build`"


def test_a_version_1_report_loads_whole(tmp_path):
    old = json.loads(OLD_REPORT.read_text())
    loaded = thunderlab.load(OLD_REPORT)
    assert old["version"] == 1 and loaded.report == old
    assert "The first NaN comes from sqrt" in str(loaded)
    assert "c_fusion_0" in loaded.graph().source
    assert loaded.timings("line").data
    loaded.save(tmp_path / "again.json")
    assert thunderlab.load(tmp_path / "again.json").report["timings"] == old["timings"]


def test_a_version_1_notebook_output_holds_a_report_that_loads(tmp_path):
    notebook = json.loads((VERSION_1 / "notebook.ipynb").read_text())
    (entry,) = notebook["cells"][1]["outputs"][0]["data"][MIME_TYPE]["runs"]
    (tmp_path / "report.json").write_bytes(gzip.decompress(base64.b64decode(entry["report"])))
    loaded = thunderlab.load(tmp_path / "report.json")
    assert loaded.report["version"] == 1 and "match eager" in str(loaded)


def test_a_small_file_takes_little_memory():
    thunderlab.load(OLD_REPORT)
    tracemalloc.start()
    try:
        thunderlab.load(OLD_REPORT)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**21


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: r["calls"].pop(), r"report\.run\.timeline refers to call 2"),
        (lambda r: r.update(call=7), r"report\.call refers to call 7"),
        (lambda r: r["run"]["events"][1].update(line=99), r"run\.events refers to line 99"),
        (lambda r: r["run"]["hot_lines"][0].update(line=-1), r"hot_lines refers to line -1"),
        (lambda r: r["others"][0]["lines"][0].update(source=9), r"others\[0\]\.lines refers"),
        (lambda r: r["run"]["seconds"].pop("data"), r"field `data` at `report\.run\.seconds`"),
        (lambda r: r["run"].update(outcome="won"), r"'won' at `report\.run\.outcome`"),
    ],
)
def test_damage_to_a_run_is_named(damage, message, tmp_path):
    report, path = with_run(json.loads(OLD_REPORT.read_text())), tmp_path / "report.json"
    path.write_text(json.dumps(report))
    assert thunderlab.load(path).report["run"]["steps"] == 40
    damage(report)
    path.write_text(json.dumps(report))
    with pytest.raises(ValueError, match=message):
        thunderlab.load(path)
