"""Planted secrets reach the live report, and nothing that leaves the session."""

import base64
import gzip
import json
import os
import re
import runpy
import types

import pytest
import torch

import thunderlab
from thunderlab.ir.redaction import Redactor
from thunderlab.jupyter.comm import snapshot
from thunderlab.jupyter.comm.entries import Entry, Output
from thunderlab.report.export import charts
from thunderlab.report.export.redaction import redacted, with_redactions

# Built, not spelled: a report holds the source.
WORD, DIGITS = "zq" + "xv", str(7000 + 341)
NUMBER = int(DIGITS)


@torch.library.custom_op("redaction::tagged", mutates_args=())
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x + len(tag)


tagged.register_autograd(lambda ctx, grad: (grad, None))


def unpacked(text):
    return gzip.decompress(base64.b64decode(text)).decode()


def ways_out(fast, folder):
    view, output = thunderlab.explore(fast), Output(None, None)
    output.entries.append(run := Entry(view, output))
    for suffix in ("json", "dot"):
        view.save(folder / f"out.{suffix}")
        yield (folder / f"out.{suffix}").read_text()
    thunderlab.load(folder / "out.json")
    yield from (str(view), repr(view), view.graph(0).source)
    if view.report["timings"]:
        view.save(folder / "out.trace.json")
        yield (folder / "out.trace.json").read_text()
        yield json.dumps(charts.chrome_trace(redacted(view.report)))
    for trace in thunderlab.last_traces(fast)[:: len(thunderlab.last_traces(fast)) - 1]:
        thunderlab.save_script(fast, folder / "out.py", trace)
        yield (folder / "out.py").read_text()
    run.update()
    run.error = f"KeyError: {WORD}"
    bundle = snapshot.mime_bundle([run])
    yield json.dumps([bundle, run.summary(saved=True)])
    yield unpacked(bundle[snapshot.MIME_TYPE]["runs"][0]["report"])
    sent = json.loads(gzip.decompress(run.packed_report))
    changes = [(tuple(path), content) for path, content in sent.pop("redactions")]
    yield json.dumps(with_redactions(sent, changes))


def assert_only_live(fast, folder, secret):
    assert re.search(secret, json.dumps(thunderlab.explore(fast).report))
    for text in ways_out(fast, folder):
        assert not re.findall(f".{{0,60}}{secret}.{{0,20}}", text)


@pytest.mark.parametrize("text", [WORD, f"_{WORD}", f'it\'s "{WORD}"\n/{WORD}.{WORD}] ' * 9])
def test_strings_stay_in_the_live_report(text, tmp_path, monkeypatch):
    def program(x, prompt, table, config, raw, **options):
        for key, weight in table.items():
            x = x * weight[key] + getattr(config, key)
        mode = os.environ["PLANTED"]
        return tagged(x, prompt).sin(), prompt + mode, {prompt: raw}, list(options.values())

    fast, x = thunderlab.jit(program, fallback=False), torch.randn(4, requires_grad=True)
    for each in (text, text + "2"):
        monkeypatch.setenv("PLANTED", each)
        config = types.SimpleNamespace(**{each: 2.5})
        fast(x, each, {each: {each: x + 1}}, config, each.encode(), **{each: x + 2})
    assert_only_live(fast, tmp_path, WORD)


def test_tensor_values_stay_in_the_live_report(tmp_path):
    def program(x, ids, table, rows):
        first, second = ids.tolist()
        y = (x * (first + 0.5)).sin() + torch.tensor([first, second]).sum() + table[second]
        return y + rows[second], first, f"{second}"

    fast, x, table = thunderlab.jit(program, fallback=False), torch.randn(4), torch.randn(80000)
    for last in (1, 2):
        fast(
            x, torch.tensor([NUMBER * 10 + last, NUMBER * 10 + 5]), table, {NUMBER * 10 + 5: x + 1}
        )
    assert_only_live(fast, tmp_path, rf"(?<![\d.]){DIGITS}[1-6](?!\d)")
    assert runpy.run_path(str(tmp_path / "out.py"))["main"]()[0].shape == (4,)


def test_source_numbers_sizes_and_truth_values_are_kept():
    def program(x, scale, batch):
        return x * scale + batch["bias"] if x.sum() > 0 else x - 1

    fast = thunderlab.jit(program, dynamic=False)
    for sign, scale in ((-1, 1.25), (1, 1.25), (1, 2.75)):
        fast(torch.ones(3) * sign, scale, {"bias": torch.ones(3)})
    live = thunderlab.explore(fast).current()
    assert [(e["old"], e["new"]) for e in live["events"]] == [("False", "True"), ("1.25", "2.75")]
    captured = [s | {"text": ""} if s["function"] == "<caller>" else s for s in live["sources"]]
    assert redacted(live) == live | {"sources": captured, "redacted": True}


def test_an_errors_message_is_left_out():
    for text in (f"it raised Odd({WORD})", f"the interpreter failed with KeyError: {WORD}\n{WORD}"):
        assert WORD not in Redactor().prose(text)


def test_the_warning_of_too_many_compilations_quotes_no_string(monkeypatch):
    monkeypatch.setattr("thunderlab.runtime.miss.budget.MAX_CACHE_ENTRIES", 2)
    fast = thunderlab.jit(lambda x, prompt: x * len(prompt), executors=["torch"])
    with pytest.warns(RuntimeWarning, match="prompt changed") as caught:
        for count in range(1, 4):
            fast(torch.ones(2), WORD * count)
    assert WORD not in str(caught[0].message)
    assert WORD in fast._thunderlab.events[-1].message


def test_a_lambda_does_not_bring_the_lines_around_it(tmp_path):
    (path := tmp_path / "job.py").write_text(f"KEY = {WORD!r}\ndouble = lambda x: x * 2\n")
    fast = thunderlab.jit(runpy.run_path(str(path))["double"], executors=["torch"])
    fast(torch.ones(2))
    (source,) = thunderlab.explore(fast).current()["sources"]
    assert source["text"].strip() == "double = lambda x: x * 2"
