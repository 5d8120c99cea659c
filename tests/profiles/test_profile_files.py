"""Profiles as people store them, damaged ones, and what is saved of one."""

import gzip
import json
import lzma
import os
import tarfile
import threading
import tracemalloc

import pytest

import thunderlab
from tests.profiles.building import launch_bound
from thunderlab.jupyter.comm.snapshot import fitted
from thunderlab.report.export import loading, reading
from thunderlab.report.export.html import packed
from thunderlab.report.kineto import parsing

TEXT = launch_bound().text()


def load(folder, content):
    (folder / "profile.json").write_bytes(content)
    return thunderlab.load(folder / "profile.json")


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def edited(edit):
    document = json.loads(TEXT)
    edit(document["traceEvents"])
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), indent=2, sort_keys=True).replace("\n", "\r\n").encode(),
        edited(list.reverse),
        TEXT.replace('"dur": 4,', '"dur": "4",').replace('"tid": 7,', '"tid": 7.0,').encode(),
        TEXT.replace('"kernel"', '"Kernel"').replace("cuda_runtime", "Runtime").encode(),
        edited(lambda events: events.append({"ph": "C", "name": "power", "args": {"watts": 1}})),
        edited(lambda events: events.append(events[-1] | {"ts": 0, "dur": 0})),
    ],
    ids=[
        "gzip",
        "members",
        "bom",
        "utf-16",
        "indented",
        "reversed",
        "text",
        "old",
        "counter",
        "untimed",
    ],
)
def test_other_forms_give_the_same_figures(tmp_path, content):
    plain, other = (load(tmp_path, each).report["profile"] for each in (TEXT.encode(), content))
    assert plain["ranks"][0].pop("spans") and other["ranks"][0].pop("spans")
    assert other == plain


def test_a_name_with_raw_control_characters_or_in_no_encoding_opens(tmp_path):
    view = load(tmp_path, TEXT.encode().replace(b"aten::add", b"a\tb\xff"))
    assert "a b\ufffd" in str(view)


def test_a_gzip_opens_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(TEXT.encode())])
    writer.start()
    assert thunderlab.load(pipe).report["run"]["steps"] == 4
    writer.join()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[: len(TEXT) // 2].encode(), "JSON is cut short"),
        (TEXT[:-1].encode(), "JSON is cut short"),
        (TEXT[:20].encode(), "JSON is cut short"),
        (gzip.compress(TEXT.encode())[:-100], "gzip is cut short"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), "cannot be unzipped"),
        (gzip.compress(b""), "is empty"),
        (b"PK\x03\x04" + bytes(99), "a zip archive"),
        (gzip.compress(tarfile.TarInfo("rank0.json").tobuf()), "a tar archive"),
        (gzip.compress(gzip.compress(TEXT.encode())), "gzipped twice"),
        (lzma.compress(b"{}"), "not with gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(bytes(10**6)), "both are JSON"),
        (b'{"cells": []}', 'neither "format"'),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "no operator, kernel"),
        (b'{"traceEvents": 3}', "Expected `array`, got `int` at `traceEvents`"),
        (b'{"traceEvents": [0, 0]}', r"Expected `object`, got `int` at `traceEvents\[0\]`"),
        (b'{"traceEvents": [{"a": ' + b"[" * 100_000, "nested too deeply"),
        (TEXT.replace('"dur": 4,', '"dur": 4;', 1).encode(), 'near `.*"dur": 4;'),
        (edited(lambda events: events[3].update(ts="soon")), r"`traceEvents\[3\].ts`"),
        (edited(lambda events: events[3].update(dur=1e300)), r"`traceEvents\[3\].dur`"),
        (edited(lambda events: events[3].pop("dur")), r"`traceEvents\[3\]` lacks"),
        (edited(lambda es: [e["args"].update(device=id(e)) for e in es]), "over 64 GPUs"),
        (edited(lambda events: events[3].update(ts=5)), "span over 30 days"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"profile.json .*{message}"):
        load(tmp_path, content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused_before_it_is_kept(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(reading, "LARGEST_PROFILE", 2**23)
    (path := tmp_path / "large.json").write_bytes(pack(b'{"traceEvents": [' + b" " * 2**23))

    def refuse():
        with pytest.raises(ValueError, match="too large: a profile has at most 8 MiB"):
            thunderlab.load(path)

    assert peak_of(refuse) < 2**20


def test_a_large_file_of_another_kind_is_refused_unparsed(tmp_path):
    content = b"[" + b'{"loss": 0.5},' * 2**19 + b"{}]"

    def refuse():
        with pytest.raises(ValueError, match='neither "format"'):
            load(tmp_path, content)

    assert peak_of(refuse) < 1.5 * len(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32-be"])
def test_a_large_report_is_known_in_any_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(loading, "_ALWAYS_PARSED", 0)
    report = load(tmp_path, TEXT.encode()).report
    assert load(tmp_path, json.dumps(report).encode(encoding)).report == report


@pytest.mark.parametrize("limit", [10, 600])
def test_too_many_events_are_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(parsing, "MAX_EVENTS", limit)
    with pytest.raises(ValueError, match=f"at most {limit} events"):
        load(tmp_path, TEXT.encode())


def test_a_small_profile_takes_little_memory(tmp_path):
    load(tmp_path, content := gzip.compress(TEXT.encode()))
    assert peak_of(lambda: load(tmp_path, content)) < 2**20


def test_a_saved_profile_comes_back_whole_with_its_names(tmp_path):
    view = load(tmp_path, TEXT.replace("aten::add", "<class 'Mine'>").encode())
    view.save(tmp_path / "saved.json")
    assert thunderlab.load(tmp_path / "saved.json").report == view.report
    assert "<class 'Mine'>" in str(view)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ranks: ranks.clear(), "has no rank"),
        (lambda ranks: ranks[0]["spans"]["depth"].pop(), "different lengths"),
        (lambda ranks: ranks[0]["spans"]["labels"].clear(), "does not list"),
    ],
)
def test_damage_to_a_saved_profile_is_named(tmp_path, damage, message):
    report = load(tmp_path, TEXT.encode()).report
    damage(report["profile"]["ranks"])
    with pytest.raises(ValueError, match=f"report.profile .*{message}"):
        load(tmp_path, json.dumps(report).encode())


def test_a_notebook_keeps_the_figures_of_a_profile_whose_lanes_do_not_fit(tmp_path):
    report = load(tmp_path, TEXT.encode()).report
    whole = packed(report)
    cut = load(tmp_path, fitted(report, len(whole) - 1, whole)).report
    (rank,) = cut["profile"]["ranks"]
    assert rank["spans"] is None and "the timeline" in cut["abridged"]
    assert rank["groupings"] == report["profile"]["ranks"][0]["groupings"]


def test_a_profiles_figure_has_its_kernels_time(tmp_path):
    view = load(tmp_path, TEXT.encode())
    (bars,) = view.timings("operator").data
    assert (bars.y, bars.x) == (("aten::add",), pytest.approx((0.4,)))
    with pytest.raises(ValueError, match=r'by "operator", "kernel".* not by .module'):
        view.timings("module")
