"""Graph breaks, whole training steps and first calls, as the viewer shows them."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import thunderlab
from tests.browser.lab import Viewer
from tests.recording.loops import broken_run, one_call_with_effects
from thunderlab.report.profile import timing


@pytest.fixture(autouse=True)
def shortest_measurement(monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET", 0.0)


def test_source_marks_each_break_and_leads_to_the_other_parts(open_page):
    view = Viewer(open_page(broken_run()._document()))
    view.tab("Source")
    expect(view.call_bar).to_contain_text("one part of step")
    links = view.main.locator(".tl-other-parts button")
    for _ in range(2):
        for text in ("before = h", "after = h", "loss.backward()"):
            expect(view.line(text).locator(".tl-remark")).to_contain_text("graph break")
        expect(view.line("after = h")).to_contain_text("<b>bold</b>")
        expect(view.main.locator(".tl-remark")).to_have_count(3)
        expect(links).to_have_count(3)
        name = links.first.inner_text()
        links.first.click()
        expect(view.call_bar.locator("option:checked")).to_have_text(name)


def test_a_call_that_only_capture_has_made_shows_no_time(open_page):
    view = Viewer(open_page(one_call_with_effects()._document()))
    expect(view.call("train").locator("td").last).to_have_text("in eager")


def test_the_optimizer_of_a_whole_step_is_among_the_costliest(open_page):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @thunderlab.jit(executors=["torch"], fallback=False)
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step(torch.ones(2, 4))
    report = thunderlab.explore(step).report
    (outside,) = (each for each in report["timings"]["modules"] if each["index"] is None)
    outside.update(forward=0.002, backward=0.001, optimizer=0.25)
    outside["estimated"] = {"forward": 0, "backward": 0}
    assert "250 ms  the optimizer" in repr(thunderlab.explore(step))
    view = Viewer(open_page(report))
    first = view.main.locator(".tl-cost-row").first
    expect(first).to_contain_text("the optimizer250 ms")
    expect(view.main).to_contain_text("3 ms in no module")
    first.click()
    expect(view.inspector).to_contain_text("optimizer.step()")
