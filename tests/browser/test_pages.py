"""Reports that no test here can produce for real, shown as offline pages."""

import copy
import gzip
import json
import re

import pytest
import torch
from playwright.sync_api import expect

import thunderlab
from tests.browser.lab import Viewer
from thunderlab.jupyter.comm.snapshot import fitted
from thunderlab.report.export.html import packed
from thunderlab.report.schema import VERSION


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU())
    fast = thunderlab.jit(model, fallback=False)
    fast(torch.randn(32, 64)).sum().backward()
    return thunderlab.explore(fast).report


@pytest.fixture
def report(measured):
    return copy.deepcopy(measured)


def test_gpu_lanes(report, open_page):
    kernel = report["kernels"][0]
    launch = {"name": "cudaLaunchKernel", "start": 0.0, "seconds": 1e-5, "node": kernel["node"]}
    work = {"name": "triton_0", "start": 2e-5, "seconds": 8e-5, "node": kernel["node"]}
    transfer = {"name": "Memcpy HtoD", "start": 0.0, "seconds": 3e-5}
    report["timings"]["lanes"] = [
        {"name": "host", "kind": "host", "spans": [launch]},
        {"name": "stream 7", "kind": "stream", "spans": [work]},
        {"name": "stream 20", "kind": "stream", "spans": [transfer]},
    ]
    kernel["sources"] = {"triton": "@triton.jit", "ptx": ".target sm_90"}
    view = Viewer(open_page(report))
    view.tab("Time", "Timeline")
    expect(view.main.locator(".ytick")).to_have_text(["host", "stream 7", "stream 20"])
    view.main.locator(".barlayer .point").first.click(force=True)  # the longest span
    expect(view.inspector).to_contain_text(kernel["name"])
    view.tab("ptx")
    expect(view.inspector).to_contain_text(".target sm_90")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": VERSION + 1}, "newer than this viewer"),
        ({"format": "something else"}, "not a thunderlab report"),
        ({"lines": [{"source": 0, "number": "3"}]}, "damaged at lines.0.number: .* integer"),
        ({"memory": {"peak": 1}}, "damaged at memory: it must have required property"),
        ({"modules": [{"path": "", "type": "Loop", "parent": 0}]}, "modules refer to missing"),
    ],
)
def test_bad_report_gets_a_message_naming_the_cause(report, open_page, damage, message):
    expect(open_page(report | damage).get_by_role("alert")).to_contain_text(re.compile(message))


@pytest.mark.slow
def test_every_view_shows_every_cut_of_a_report(report, open_page):
    whole = data = packed(report)
    notes = []
    while data is not None:
        cut = json.loads(gzip.decompress(data))
        notes.append(cut.get("abridged"))
        view = Viewer(open_page(cut))
        view.main.locator(".tl-cost-row").first.click()
        expect(view.inspector).to_be_visible()
        for tab in view.root.locator(".tl-tabs .tl-tab").all():
            tab.click()
            expect(view.main).not_to_be_empty()
        data = fitted(report, len(data) - 1, whole)
    assert len(set(notes)) == 4
