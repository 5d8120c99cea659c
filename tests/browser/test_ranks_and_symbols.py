"""Symbols with their pins, several ranks on one timeline, and a kernel saved as a script."""

import json
import runpy

import pytest
from playwright.sync_api import expect

import thunderlab
from tests.browser.lab import Viewer
from tests.distributed.support import on_ranks
from tests.report.test_ranks import train_and_save

PINNED = """
    def columns(x):
        if x.shape[0] > 2:
            x = x.tanh()
        return sum(x[:, at] * 2 for at in range(x.shape[1]))

    fast = thunderlab.jit(columns, fallback=False, dynamic=True)
    fast(torch.randn(5, 3))
    thunderlab.explore(fast)
"""


@pytest.mark.slow
def test_symbols_and_the_line_that_pinned_one_and_a_script(lab, tmp_path, capsys):
    view = lab.view(PINNED)
    view.settle()
    expect(view.fact("Results")).to_contain_text("match eager")
    expect(view.root.get_by_role("tab", name="Ranks")).to_have_count(0)
    view.regions.locator("text").first.click()
    expect(view.inspector).to_contain_text("f32[batch, 3]")
    with lab.page.expect_download() as download:
        view.button("Save as script").click()
    download.value.save_as(script := tmp_path / download.value.suggested_filename)
    assert script.name == "c_fusion_0.py"
    runpy.run_path(str(script), run_name="__main__")
    assert "C agrees with torch" in capsys.readouterr().out

    view.button("Clear the selection").click()
    view.button("batch = 5").click()
    rows = view.main.locator("tr")
    expect(rows.filter(has_text="x.shape[0]").first).to_have_text("batchx.shape[0]5")
    expect(rows.filter(has_text="batch >= 3")).to_contain_text("if x.shape[0] > 2:")
    pin = rows.filter(has_text="width == 3")
    expect(pin).to_contain_text("pin")
    pin.get_by_role("button").click()
    expect(view.inspector.locator(".tl-line.tl-lit")).to_contain_text("range(x.shape[1])")


@pytest.mark.slow
def test_ranks_open_on_a_timeline_that_names_the_straggler(browser, tmp_path):
    paths = on_ranks(2, train_and_save, "summed", tmp_path)
    report = json.loads(paths[0].read_text())
    report["communication"]["ranks"][0]["collectives"][0]["place"] = "<i>mine</i>.py:1"
    paths[0].write_text(json.dumps(report))
    thunderlab.load(paths).save(tmp_path / "ranks.html")
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto((tmp_path / "ranks.html").as_uri())
    view = Viewer(page.locator("body"))
    expect(view.fact("Straggler")).to_contain_text("rank 1")
    expect(view.main.locator(".ytick")).to_have_text(["rank 0", "rank 1"])
    earlier = view.main.locator(".xtick", has_text="\N{MINUS SIGN}")
    expect(earlier).to_have_count(0)
    view.main.locator(".nsewdrag").dblclick(position={"x": 200, "y": 2}, force=True, delay=30)
    expect(earlier.first).to_be_visible()
    rows = view.main.locator("tr", has_text="all_reduce")
    expect(rows).to_have_count(2)
    expect(rows.first).to_contain_text("<i>mine</i>.py:1")
    expect(rows.first).to_contain_text("0 (ranks 0, 1)512 B")
    view.button("all_reduce").click()
    expect(view.inspector).to_contain_text("in 4 real calls")
    events = json.loads(view.export("Chrome trace", tmp_path / "t.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == ["rank 0", "rank 1"]
    expect(view.tab("Numerics")).to_contain_text("lacks the other ranks' data")
    page.close()
    assert errors == []


@pytest.mark.slow
def test_decode_shows_its_symbols_and_prefill_is_measured_when_picked(lab):
    lab.run("""
        import transformers
        config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, eos_token_id=None)
        model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[5, 6, 7]])
    """)
    view = lab.view("%%thunder --strict\ntokens = model.generate(ids, max_new_tokens=6)")
    view.call("decode").first.get_by_role("button").click()
    expect(view.fact("Results")).to_contain_text("match eager")
    expect(view.tab("Recompiles")).to_contain_text("keys.shape[2]")
    view.root.get_by_label("Function").select_option("GPT2LMHeadModel prefill")
    expect(view.main).to_contain_text("It never recompiled")
    expect(view.fact("Results")).to_contain_text("match eager")
