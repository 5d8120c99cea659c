"""The run's screen on a planted run, as an offline page."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import thunderlab
from tests.browser.lab import Viewer
from tests.browser.planted import with_run

VERSION_1 = Path(__file__).parent.parent / "report" / "version_1"


@pytest.fixture
def old_report():
    return json.loads((VERSION_1 / "report.json").read_text())


@pytest.fixture
def report(old_report):
    return with_run(old_report)


def test_the_run_comes_first_and_leads_to_a_step_then_a_call_and_back(report, open_page):
    view = Viewer(open_page(report))
    shares = view.main.locator(".tl-part-share").all_inner_texts()
    assert shares == ["6.3%", "87.1%", "2.1%", "3.0%", "1.0%", "0.5%"]
    assert view.seconds("compile") == 3.5
    heights = [bar.bounding_box()["height"] for bar in view.main.locator(".tl-step-stack").all()]
    assert heights[0] / 3 < heights[1] == pytest.approx(heights[20] / 2, abs=1)
    expect(view.steps.first).to_contain_text("3.01 s")
    expect(view.main).to_contain_text("eager, estimated: 16 ms")
    expect(view.main.locator(".tl-sampled")).to_contain_text("estimates, not timings")
    expect(view.call("train")).to_have_text("modeltrainx f32[32, 64]40200 ms")

    view.steps.nth(8).click()
    view.root.page.keyboard.press("ArrowRight")
    step = view.main.get_by_role("region", name="Step 9")
    expect(step).to_contain_text("recompile of model: a batch of 2 rows")
    expect(step.locator('[data-part="compile"]')).to_contain_text("500 ms")
    expect(view.steps.nth(9)).to_have_accessible_name("Step 9: 513 ms, recompile")
    view.root.page.keyboard.press("End")
    rest = view.main.get_by_role("region", name="After the last step")
    rest.get_by_role("button", name="evaluate").click()
    expect(view.call_bar).to_contain_text("eval replayed at x f32[50, 64]")
    expect(view.fact("Time")).to_contain_text("the evaluation's own")
    view.root.get_by_label("Function call").select_option("model")
    expect(view.call_bar).to_contain_text("train replayed at x f32[32, 64], as in 36 of 40 calls")
    view.button("Back to the run").click()
    expect(rest).to_be_visible()

    expect(view.main.locator(".tl-since-previous")).to_contain_text("twice as fast")
    view.button("Details").click()
    expect(view.main.locator("tr", has_text="Data loading")).to_contain_text("18.5 ms6.00 ms")
    for text in ("Steps vary by 10%.", "<b>relu</b>", "layer_norm, gelu"):
        expect(view.main).to_contain_text(text)


@pytest.mark.slow
def test_what_went_wrong_and_what_is_unchecked_is_said(report, open_page):
    nan = {"message": "Step 27 is not finite.", "line": None, "call": None, "can_catch": True}
    report["run"] |= {"first_nan_step": 27, "first_nan": nan, "switched_since": True}
    report["run"] |= {"outcome": "raised", "error": "AssertionError"}
    report |= {"measuring": {"state": "on request", "reason": "It would take 9 GB."}}
    view = Viewer(open_page(report))
    expect(view.root).to_contain_text("This run raised AssertionError after 40 steps.")
    expect(view.root).to_contain_text("recorded before you switched")
    expect(view.root.locator(".tl-on-request")).to_contain_text("It would take 9 GB.")
    expect(view.button("Measure anyway")).to_be_disabled()
    expect(view.main.locator(".tl-first-nan")).to_contain_text("--catch-nan")
    view.button("Show step 27").click()
    expect(view.steps.nth(27)).to_have_accessible_name(re.compile("first NaN"))
    expect(view.main.get_by_role("region", name="Step 27")).to_contain_text("is not finite")


@pytest.mark.slow
def test_the_export_menu_fits_at_every_width(report, open_page):
    view = Viewer(open_page(report))
    view.root.locator(".tl-export summary").click()
    for width in range(240, 1500, 35):
        view.root.page.set_viewport_size({"width": width, "height": 720})
        menu = view.root.locator(".tl-export .tl-menu")
        box = menu.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
        assert menu.evaluate("menu => menu.scrollWidth <= menu.clientWidth")


@pytest.mark.slow
def test_exports_from_another_calls_view_keep_the_run_and_the_calls(report, open_page, tmp_path):
    view = Viewer(open_page(report))
    view.button("evaluate").click()
    exported = view.export("Report (JSON)", tmp_path / "sent.json")
    assert thunderlab.load(exported).report["run"] == report["run"]
    assert [other["name"] for other in json.loads(exported.read_text())["others"]] == ["evaluate"]
    view.root.page.goto(view.export("Offline page", tmp_path / "sent.html").as_uri())
    expect(view.fact("Time")).to_contain_text("the evaluation's own")
    view.button("Back to the run").click()
    expect(view.steps).to_have_count(41)


@pytest.mark.slow
def test_a_step_that_names_an_unlisted_call_is_damage(report, open_page):
    report["calls"].pop()
    expect(open_page(report).get_by_role("alert")).to_contain_text("steps refer to missing")


def test_a_version_1_report_opens_whole(old_report, open_page):
    view = Viewer(open_page(old_report))
    expect(view.regions.first).to_contain_text("c_fusion_0")
    expected = {
        "Time": "c_fusion_0",
        "Source": "return (x - 5).sqrt()",
        "Stages": "c_fusion_0",
        "Fusion": "c_fusion_0",
        "Executors": "%%thunder",
        "Transforms": "autocast",
        "Recompiles": "was 'a', now 'ab'",
        "Memory": "Saved for backward",
        "Numerics": "The first NaN comes from sqrt",
    }
    for tab, text in expected.items():
        expect(view.tab(tab)).to_contain_text(text)
    expect(view.main.locator("tr", has_text="output 0")).to_contain_text("as in eager")
    expect(view.main.locator("tr", has_text="output 1")).to_contain_text("matches")
