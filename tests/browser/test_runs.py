"""Real training loops in JupyterLab: rerun, edited, toggled and stopped, as people do."""

import base64
import gzip
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Viewer
from tests.browser.loops import DEFINITIONS, training
from tests.browser.test_run_page import VERSION_1
from thunderlab.jupyter.comm.snapshot import MIME_TYPE

slow = pytest.mark.slow
RIDDLE = re.compile("0x[0-9a-f]{6}|[Kk]eep that value the same")
TIME = re.compile(r"\d [µm]?s")


@pytest.fixture(scope="module", autouse=True)
def definitions(shared_lab):
    shared_lab.run(DEFINITIONS)


def card_of(lab, cell):
    """The sidebar marks the active cell's card."""
    cell.locator(".jp-InputPrompt").click()
    return lab.sidebar().locator('.tl-card[aria-current="true"]')


def stop(lab):
    lab.command("notebook:interrupt-kernel")
    lab.wait_until_idle()


def test_a_slow_dataset_is_named_first_and_a_graph_break_is_not_hidden(lab):
    view = lab.view("""
        %%thunder
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def train_step(x, y):
            loss = F.mse_loss(model(x), y) * len(x.numpy())
            loss.backward()
            optimizer.step()

        for x, y in DataLoader(Rows(34, delay=0.04), batch_size=8):
            train_step(x, y)
    """)
    assert view.seconds("data") >= 34 * 0.04
    first = view.main.locator(".tl-finding").first
    expect(first).to_contain_text(re.compile(r"Data loading takes.*time\.sleep\(self\.delay\)"))
    expect(view.root).not_to_contain_text("larger batches")
    expect(view.fact("Ran compiled")).to_contain_text(re.compile("train_step.* graph break"))
    expect(view.steps.first).to_have_accessible_name(re.compile("Step 0: .*graph break"))
    first.get_by_role("button").click()
    expect(view.inspector.locator(".tl-line.tl-lit")).to_contain_text("time.sleep(self.delay)")


def test_a_bad_batch_at_step_7_is_named_with_its_operation_and_line(lab):
    view = lab.view(training(rows="bad=7 * 8 + 3"))
    expect(view.fact("First NaN")).to_contain_text("step 7")
    expect(view.main.locator(".tl-first-nan")).to_contain_text("features = torch.log(x)")
    expect(view.steps.nth(7)).to_have_accessible_name(re.compile("first NaN"))
    expect(view.fact("Results").locator(".tl-good")).to_have_count(0)
    view.button("Show the operation").click()
    facts = view.main.locator(".tl-diagnosis .tl-facts")
    expect(facts).to_contain_text("Step7Operationlog")


@slow
def test_a_cell_that_asserts_on_the_nan_still_shows_its_run(lab):
    cell = lab.start(training(rows="bad=7 * 8", check="assert not loss.isnan()"))
    lab.wait_for_cell()
    expect(cell).to_contain_text("Traceback")
    view = Viewer(cell)
    expect(view.root.locator(".tl-outcome")).to_contain_text("raised AssertionError after 7 steps")
    expect(view.main.locator(".tl-first-nan")).to_contain_text(re.compile("step 7.*torch.log"))


@slow
def test_rerun_and_catch_it_where_reading_a_loss_would_wait(lab):
    lab.run("""
        from thunderlab.recording import finite
        would_block, finite.would_block = finite.would_block, lambda tensor: True
    """)
    try:
        view = lab.view(training(rows="bad=7 * 8"))
        panel = view.main.locator(".tl-first-nan")
        expect(panel).to_contain_text(re.compile("step 7.*only the step is known"))
        view.button("Rerun and catch it").click()
        expect(panel).to_contain_text(re.compile("step 7.*torch.log"))
    finally:
        lab.run("finite.would_block = would_block")


@slow
def test_a_changed_initialiser_leaves_no_green_verdict_behind(lab):
    cell = lab.run(training())
    view = Viewer(cell)
    expect(view.fact("First NaN").locator(".tl-good")).to_have_text("none")
    view.tab("Overview")
    expect(view.fact("Results")).to_contain_text("match eager")
    lab.rerun(cell, "gain=1.0", "gain=-1.0")
    expect(view.fact("First NaN")).to_contain_text("step 0")
    expect(view.main.locator(".tl-first-nan")).to_contain_text("sqrt")
    view.tab("Overview")
    expect(view.fact("Results")).to_contain_text("NaN or infinity")


@slow
def test_the_usual_batch_is_measured_also_after_a_rerun_and_a_toggle(lab):
    lab.run("model = Net()")
    cell = lab.run(training().replace("model = Net(gain=1.0)\n", ""))
    view = Viewer(cell)
    for _ in range(2):
        view.call("train").first.get_by_role("button").click()
        expect(view.call_bar).to_contain_text(
            re.compile(r"x f32\[8, 16\].*as in (all 10|10 of 11) calls")
        )
        expect(view.fact("Time")).to_contain_text(TIME)
        lab.rerun(cell)
    view.switch("c").click()
    expect(view.root.locator(".tl-switched")).to_contain_text("recorded before you switched")
    view.settle()
    view.tab("Overview")
    expect(view.root.locator(".tl-operation-box", has_text="tanh")).to_be_visible()
    expect(view.regions.filter(has_text="c_fusion")).to_have_count(0)
    expect(view.fact("Time")).to_contain_text(TIME)
    expect(view.call_bar).to_contain_text("x f32[8, 16]")
    view.button("Back to the run").click()
    view.button("Run it again").click()
    expect(view.root.locator(".tl-switched")).to_have_count(0)
    lab.wait_until_idle()
    expect(view.switch("c")).not_to_be_checked()


@slow
def test_training_leads_and_the_evaluation_after_it_is_listed_and_explained(lab, tmp_path):
    view = lab.view("""
        %%thunder
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for is_training, count in ((True, 82), (False, 16)):
            model.train(is_training)
            for x, y in DataLoader(Rows(count), batch_size=8):
                with torch.set_grad_enabled(is_training):
                    loss = F.mse_loss(model(x), y)
                if is_training:
                    loss.backward()
                    optimizer.step()
    """)
    expect(view.main.locator(".tl-call-list tr").nth(1)).to_contain_text("trainx f32[8, 16]")
    assert view.seconds("backward") > 0
    expect(view.main.locator(".tl-run-event").last).to_contain_text("from training to evaluation")
    expect(view.root).not_to_contain_text(RIDDLE)
    view.tab("Overview")
    expect(view.fact("Time")).to_contain_text("forward and backward")
    view.button("Back to the run").click()
    view.steps.last.click()
    view.main.get_by_role("region").get_by_role("button", name="eval").click()
    expect(view.call_bar).to_contain_text("eval replayed at x f32[8, 16]")
    expect(view.fact("Results")).to_contain_text("match eager")
    view.settle()

    sent = json.loads(view.export("Report (JSON)", tmp_path / "sent.json").read_text())
    assert sent["run"]["steps"] == 11
    modes = {call["id"]: call["mode"] for call in sent["calls"]}
    assert [modes[each["call"]] for each in sent["others"] if each["timings"]] == ["eval"]


@slow
def test_a_redefined_model_is_explained_in_plain_words(lab):
    cell = lab.run(training("--executors torch", rows="16"))
    view = Viewer(cell)
    lab.run(DEFINITIONS.replace("tanh", "relu"))
    lab.rerun(cell)
    lab.run(DEFINITIONS)
    expect(view.main.locator(".tl-run-event").first).to_contain_text("Net was defined again")
    expect(view.root).not_to_contain_text(RIDDLE)


@slow
def test_a_model_under_inference_mode(lab):
    view = lab.view("""
        %%thunder
        model = Net().eval()
        with torch.inference_mode():
            scores = [model(x) for x, _ in DataLoader(Rows(34), batch_size=8)]
    """)
    expect(view.fact("Run")).to_contain_text("5 steps")
    expect(view.fact("First NaN").locator(".tl-good")).to_have_count(0)
    view.call("eval").first.get_by_role("button").click()
    expect(view.call_bar).to_contain_text("x f32[8, 16]")
    expect(view.fact("Results")).to_contain_text("match eager")
    view.settle()


@slow
def test_three_edits_make_one_card_whose_runs_can_be_compared(lab):
    cards = lab.sidebar().locator(".tl-card")
    cell = lab.run(training("--executors torch", rows="delay=0.02"))
    count = cards.count()
    view = Viewer(cell)
    lab.rerun(cell, "lr=0.01", "lr=0.02")
    lab.rerun(cell, "lr=0.02", "lr=0.03")
    lab.rerun(cell, "delay=0.02", "delay=0")
    expect(view.main.locator(".tl-since-previous")).to_contain_text("faster")
    view.button("Details").click()
    expect(view.main.locator("tr", has_text="data loading").first).to_contain_text("less")
    expect(view.main).to_contain_text("A difference counts if")

    card = card_of(lab, cell)
    expect(card.locator(".tl-history-row")).to_have_count(4)
    assert cards.count() <= count
    expect(card.locator(".tl-history-row").first).to_contain_text("faster")
    card.get_by_role("checkbox").first.check()
    card.get_by_role("checkbox").last.check()
    lab.sidebar().get_by_role("button", name="Compare Run").click()
    expect(lab.main_area().locator(".tl-headline-value")).to_contain_text("faster")

    card.locator(".tl-history-row").last.get_by_role("button").click()
    earliest = Viewer(lab.main_area())
    expect(earliest.root.locator(".tl-stale")).to_contain_text("An earlier run")
    assert earliest.seconds("data") >= 82 * 0.02
    expect(earliest.switch("c")).to_be_disabled()


@slow
def test_a_loaded_report_is_compared_in_python_and_in_the_sidebar(lab):
    lab.run("""
        def recorded(delay):
            model = Net()
            with thunderlab.record(executors=["torch"]) as view:
                for x, _ in DataLoader(Rows(50, delay), batch_size=8):
                    model(x)
            return view

        recorded(0).save("before.json")
    """)
    loaded = lab.run("before = thunderlab.load('before.json'); before")
    expect(Viewer(loaded).fact("Run")).to_contain_text("7 steps")
    live = lab.run("after = recorded(0.02); after")
    output = lab.run("thunderlab.compare('before.json', after)")
    expect(output.locator(".tl-headline-value")).to_contain_text("slower")
    for cell in (live, loaded):
        card_of(lab, cell).get_by_role("checkbox").first.check()
    lab.sidebar().get_by_role("button", name="Compare Run").click()
    expect(lab.main_area().locator(".tl-headline-value")).to_contain_text("slower")


@slow
def test_two_cells_with_the_same_text_keep_their_own_runs(lab):
    lab.run("count = 18")
    first = lab.view(training("--executors torch", rows="count"))
    lab.run("count = 34")
    second = lab.view(training("--executors torch", rows="count"))
    expect(second.fact("Run")).to_contain_text("5 steps")
    expect(second.main.locator(".tl-since-previous")).to_have_count(0)
    expect(first.fact("Run")).to_contain_text("3 steps")
    expect(first.root.locator(".tl-stale")).to_have_count(0)


@slow
def test_quick_toggles_all_take_effect_are_saved_and_survive_an_edit(lab, tmp_path):
    cell = lab.run(training(rows="18"))
    view, go = Viewer(cell), tmp_path / "go"
    busy = lab.start(f"import os\nwhile not os.path.exists({str(go)!r}): time.sleep(0.05)")
    try:
        for name in ("c", "gemm", "autocast", "autocast"):
            view.switch(name).click()
        for name in ("c", "gemm"):
            expect(view.switch(name)).to_have_attribute("aria-busy", "true")
    finally:
        go.touch()
    lab.finish(busy)
    expect(view.root.locator('[aria-busy="true"]')).to_have_count(0)
    view.tab("Time")
    expect(view.fact("Time")).to_contain_text(TIME)
    view.settle()
    expect(
        view.root.get_by_role("switch", checked=True, name=re.compile("^(c|gemm|autocast)$"))
    ).to_have_count(0)

    lab.run("pass")  # Its reply comes after all that the switches sent.
    (output,) = (
        each for each in lab.saved().cells[-3].outputs if MIME_TYPE in each.get("data", ())
    )
    packed = output.data[MIME_TYPE]["runs"][0]["report"]
    saved = json.loads(gzip.decompress(base64.b64decode(packed)))
    assert saved["kernels"] == [] and saved["timings"] is not None
    expect(view.root.get_by_role("tab", name="Time", exact=True)).to_have_attribute(
        "aria-selected", "true"
    )

    lab.rerun(cell, "lr=0.01", "lr=0.02")
    view.tab("Overview")
    expect(view.root.locator(".tl-operation-box", has_text="tanh")).to_be_visible()
    expect(view.regions).to_have_count(0)
    for name in ("c", "gemm"):
        expect(view.switch(name)).not_to_be_checked()


@slow
def test_stop_in_the_loop_shows_the_run_so_far(lab):
    check = "if len(x) == 2: print('last batch', flush=True); time.sleep(600)"
    cell = lab.start(training("--executors torch", rows="26", check=check))
    expect(cell.locator(".jp-OutputArea")).to_contain_text("last batch")
    stop(lab)
    expect(Viewer(cell).root.locator(".tl-outcome")).to_contain_text("was stopped after 3 steps")


@slow
def test_stop_while_measuring_stops_the_queue_without_a_traceback(lab):
    cell = lab.start("""
        %%thunder --executors torch
        def order(x):
            return (x * 2).sort().values
        result = order(torch.randn(4_000_000))
    """)
    lab.start("went_on = True")
    view = Viewer(cell)
    expect(view.root.locator(".tl-progress")).to_be_visible()
    stop(lab)
    expect(cell).to_contain_text("measuring was stopped")
    expect(cell).not_to_contain_text("Traceback")
    view.settle()
    assert lab.printed("'went_on' in globals(), len(result)") == "(False, 4000000)"


@slow
def test_a_replay_that_needs_more_memory_than_the_run_waits_for_a_click(lab):
    lab.run("cache = torch.zeros(4000, 4096)")
    view = lab.view("""
        %%thunder --executors torch
        def remember(cache, row):
            cache[0].copy_(row * 2)
        remember(cache, torch.ones(4096))
    """)
    expect(view.root.locator(".tl-on-request")).to_contain_text("Measuring needs about")
    view.tab("Overview")
    expect(view.fact("Results")).to_contain_text("not measured")
    view.button("Measure anyway").click()
    expect(view.fact("Results")).to_contain_text("match eager")
    view.settle()


@slow
def test_an_unavailable_executor_is_on_the_first_screen_and_help_lists_the_options(lab):
    if lab.printed("print(torch.cuda.is_available())") == "True":
        pytest.skip("needs a machine without a GPU")
    view = lab.view(training("--executors cudagraphs,torch", rows="18"))
    expect(view.main).to_contain_text("You asked for cudagraphs, which is unavailable")
    expect(view.switch("cudagraphs")).to_be_disabled()
    expect(view.switch("cudagraphs")).not_to_be_checked()
    expect(view.switch("nvfuser")).to_have_count(0)
    manual = lab.run("%%thunder?")
    for option in ("--executors", "--transforms", "--strict", "--catch-nan"):
        expect(manual).to_contain_text(option)


@slow
def test_a_notebook_saved_with_version_1_opens_whole(lab):
    shutil.copy(VERSION_1 / "notebook.ipynb", lab.server.root / "old.ipynb")
    lab.command("docmanager:open", path="old.ipynb", kernelPreference={"shouldStart": False})
    expect(lab.cell(1)).to_contain_text("square().mean()")
    view = Viewer(lab.cell(1))
    expect(view.regions.first).to_contain_text("c_fusion_0")
    expect(view.fact("Results")).to_contain_text("match eager")
    expect(view.tab("Numerics").locator("tr", has_text="output")).to_contain_text("matches")
    expect(view.tab("Memory")).to_contain_text("Saved for backward")
    expect(lab.sidebar().locator(".tl-card")).to_contain_text("match eager")
