"""Profiles from torch.profiler: as offline pages, in a cell, and from the file browser."""

import json

import pytest
from playwright.sync_api import expect

import thunderlab
from tests.browser.lab import Viewer
from tests.profiles.building import LOADER, Built, launch_bound, rank_of, record

# For each lane, the share of the pixels along its first row that are painted.
PAINTED = """canvas => {
    const { top } = canvas.getBoundingClientRect();
    const lanes = [...canvas.parentNode.querySelectorAll(".tl-lane")];
    return Object.fromEntries(lanes.map((lane) => {
        const y = lane.getBoundingClientRect().top - top + 3;
        const { data } = canvas.getContext("2d").getImageData(0, y, canvas.width, 1);
        const painted = data.filter((value, i) => i % 4 === 3 && value > 60).length;
        return [lane.firstChild.textContent.replace(/^[▸▾] /, ""), painted / canvas.width];
    }));
}"""


class Timeline:
    def __init__(self, view):
        self.page, self.root = view.root.page, view.root
        self.canvas = view.root.get_by_role("application", name="Lanes")
        self.selected = view.root.get_by_role("region", name="Selected span")
        self.extent = view.root.locator(".tl-lanes-extent")
        expect(self.extent).to_contain_text("in view")

    def point(self, lane, share):
        canvas = self.canvas.bounding_box()
        label = self.root.locator(".tl-lane", has_text=lane).first.bounding_box()
        return canvas["x"] + share * canvas["width"], label["y"] + 8

    def find(self, text):
        box = self.root.get_by_role("searchbox", name="Find a name")
        box.fill(text)
        box.press("Enter")


@pytest.fixture
def show(open_page, tmp_path):
    def viewer(*profiles):
        paths = [each.save(tmp_path / f"{at}.json") for at, each in enumerate(profiles)]
        return Viewer(open_page(thunderlab.load(paths).report))

    return viewer


def test_a_recorded_profile_shows_its_steps_lanes_and_modules(open_page, tmp_path):
    record(path := tmp_path / "train.json.gz", with_stack=True)
    view = Viewer(open_page(thunderlab.load(path).report))
    expect(view.steps).to_have_count(3)
    view.steps.nth(1).click()
    expect(view.main).to_contain_text("Host, in step 2")
    view.main.locator(".tl-row", has_text="Step 2:").get_by_role("button").click()
    timeline = Timeline(view)
    painted = timeline.canvas.evaluate(PAINTED)
    assert painted["Python stack"] > 0.9 and painted["Main thread"] > 0.9
    timeline.page.mouse.click(*timeline.point("Main thread", 0.5))
    expect(timeline.selected).to_contain_text("ProfilerStep#2")

    timeline.find("aten::gelu_backward")
    expect(view.main).to_contain_text("3 found")
    expect(timeline.selected).to_contain_text("Sequential_0/GELU_0")
    view.tab("Operators", "Module")
    view.main.locator("summary", has_text="GELU_0").click()
    expect(view.main.get_by_text("aten::gelu", exact=True)).to_be_visible()


def test_a_gap_has_its_cause_and_a_kernel_its_launch(show, tmp_path):
    built = Built()
    built.kernel("<b>first</b>", 1, 10, 2490, op="aten::mm")
    built.range(LOADER, 2500, 5000)
    built.kernel("second", 7500, 7510, 2490, op="aten::relu")
    view = show(built)
    expect(view.fact("GPU idle")).to_contain_text("50%")
    assert view.seconds("data") == 5e-3
    view.main.locator(".tl-finding", has_text="Bound by data loading").get_by_role("button").click()
    timeline = Timeline(view)
    view.button("Show all").click()
    expect(timeline.canvas).to_have_attribute("data-arrows", "2")
    assert timeline.canvas.evaluate(PAINTED)["GPU 0 stream 7"] == pytest.approx(0.5, abs=0.02)
    timeline.page.mouse.move(*timeline.point("GPU 0 idle", 0.5))
    expect(view.root.get_by_role("tooltip")).to_contain_text("5 mswaiting for data")
    timeline.page.mouse.click(*timeline.point("stream 7", 0.1))
    expect(timeline.selected).to_contain_text("<b>first</b>")
    expect(timeline.selected).to_contain_text("cudaLaunchKernel, 9 µs earlierOperatoraten::mm")
    expect(timeline.canvas).to_have_attribute("data-arrows", "1")
    timeline.canvas.press("ArrowRight")
    timeline.canvas.press("f")
    expect(timeline.extent).to_have_text("4.5 ms in view")

    timeline.page.goto(view.export("Offline page", tmp_path / "sent.html").as_uri())
    expect(timeline.selected).to_contain_text("aten::relu")
    expect(timeline.extent).to_have_text("4.5 ms in view")
    exported = thunderlab.load(view.export("Report (JSON)", tmp_path / "sent.json"))
    assert exported.report["profile"]["ranks"][0]["totals"]["kernels"] == 2


def test_several_ranks_open_on_the_straggler_and_share_the_timeline(show):
    view = show(rank_of(0, [2000] * 4), rank_of(1, [8000] * 4))
    expect(view.root.get_by_label("Rank")).to_have_value("Rank 1, the straggler")
    view.main.locator(".tl-finding", has_text="Rank 1 kept").get_by_role("button").click()
    expect(view.main.locator("tr", has_text="Rank 0")).to_contain_text("32 ms32 ms24 ms0 µs")
    expect(view.main.locator("section", has_text="Held up")).to_contain_text("Communicating")
    view.button("all_reduce").click()
    expect(Timeline(view).selected).to_contain_text("Collective2 ms")
    expect(view.root.locator(".tl-rank-heading")).to_have_text(["Rank 0", "Rank 1"])


@pytest.mark.slow
def test_drawing_costs_by_the_pixel_and_not_by_the_span(show):
    view = show(launch_bound(steps=10, kernels=4000))
    view.tab("Timeline")
    timeline = Timeline(view)
    timeline.page.evaluate(
        """() => {
            const { prototype } = CanvasRenderingContext2D, { fillRect } = prototype;
            window.boxes = 0;
            prototype.fillRect = function (...place) { boxes++; fillRect.apply(this, place); };
        }"""
    )
    timeline.canvas.press("w")
    expect(timeline.extent).to_have_text("505 ms in view")
    assert 1000 < timeline.page.evaluate("boxes") < 8 * timeline.canvas.bounding_box()["width"]


@pytest.mark.slow
def test_a_cell_shows_all_of_a_profile_that_its_notebook_cannot_keep(lab):
    record(lab.server.root / "long.json", steps=200, with_stack=True)
    view = lab.view("view = thunderlab.load('long.json'); view")
    expect(view.steps).to_have_count(200)
    view.tab("Timeline")
    assert Timeline(view).canvas.evaluate(PAINTED)["Main thread"] > 0.5
    assert len(json.dumps(lab.saved().cells[-1].outputs)) < 500_000


@pytest.mark.slow
def test_the_file_browser_opens_profiles_and_leaves_them_as_they_are(lab):
    (folder := lab.server.root / "from a cluster").mkdir()
    (folder / "thunderlab.py").write_text("raise SystemExit('a script beside the profile ran')")
    first = rank_of(0, [2000] * 4).save(folder / "a.pt.trace.json.gz")
    rank_of(1, [8000] * 4).save(folder / "b.pt.trace.json")
    (folder / "cut.json.gz").write_bytes((content := first.read_bytes())[:-50])
    lab.command("filebrowser:go-to-path", path=folder.name)
    files = lab.page.locator(".jp-DirListing-item")

    files.filter(has_text="cut.json").dblclick()
    expect(lab.main_area().get_by_role("alert")).to_contain_text("its gzip is cut short")
    files.filter(has_text="a.pt").dblclick()
    expect(Viewer(lab.main_area()).fact("Kernels")).to_contain_text("8 kernels")
    assert len([*folder.rglob("*.json*")]) == 3  # No copy went into a checkpoint.
    lab.command("docmanager:save")

    thunderlab.load(first).save(folder.parent / "saved.thunderlab.json")
    lab.command("docmanager:open", path="saved.thunderlab.json")
    expect(lab.page.locator(".lm-TabBar-tab.jp-mod-current")).to_have_text("saved.thunderlab.json")
    expect(Viewer(lab.main_area()).fact("Kernels")).to_contain_text("8 kernels")

    files.filter(has_text="a.pt").click()
    files.filter(has_text="b.pt").click(modifiers=["Control"])
    files.filter(has_text="b.pt").click(button="right")
    lab.page.get_by_role("menuitem", name="Open as the Ranks of One Run").click()
    expect(lab.main_area()).to_contain_text("Rank 1 kept the others waiting")
    running = "[...jupyterapp.serviceManager.sessions.running()]"
    lab.page.wait_for_function(f"{running}.every(({{ type }}) => type !== 'thunderlab')")
    assert first.read_bytes() == content
