"""The buttons that tune and that try a finding's advice, on a planted clock."""

import base64
import gzip
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from thunderlab.jupyter.comm.snapshot import MIME_TYPE

PLANTED = f"""
    import sys; sys.path.append({str(Path(__file__).parents[2])!r})
    from tests.tuning.planted import Clock, kernels, wave

    clock = Clock()
    clock.executor("mixed", sin=-0.5, cos=2.0)
    clock.executor("wrong", lambda result: result * 1.01, add=-0.9)
    thunderlab.extend.transform(torch.sin, lambda x: x.tanh(), name="rough")
    x = torch.randn(8)
    fast = thunderlab.jit(wave, executors=["mixed"], fallback=False)
    fast(x)
    thunderlab.explore(fast)
"""


@pytest.mark.slow
def test_tuning_keeps_the_winner_and_a_transform_waits_to_be_picked(lab):
    view = lab.view(PLANTED)
    view.tab("Tune")
    view.button("Tune").click()
    expect(view.main.locator(".tl-tuned")).to_contain_text("mixed except in 1 region")
    view.settle()
    expect(view.main.locator(".tl-tuned")).to_contain_text("--executors mixed-")
    expect(view.main.locator("tr", has_text="wrong on")).to_contain_text("differs from eager's")
    assert lab.printed("kernels(fast)") == "['mixed_sin']"

    rough = view.main.get_by_role("row").filter(has_text="rough on")
    expect(rough).to_contain_text("beyond rounding")
    view.button("Apply rough on").click()
    expect(rough).to_contain_text("in use")
    view.settle()

    is_exact = "torch.allclose(fast(x), wave(x), atol=1e-5)"
    view.tab("Overview")
    view.button("Try rough off").click()
    tried = view.main.get_by_role("group", name="rough off")
    expect(tried).to_contain_text("Error of results: within rounding")
    view.settle()
    outputs = (output for cell in lab.saved().cells for output in cell.get("outputs", ()))
    (saved,) = (o["data"][MIME_TYPE]["runs"] for o in outputs if MIME_TYPE in o.get("data", ()))
    report = json.loads(gzip.decompress(base64.b64decode(saved[0]["report"])))
    assert report["tuning"]["gain"] and report["findings"][0]["remedies"][0]["changes"]
    assert lab.printed(is_exact) == "False"
    view.button("Switch rough off").click()
    expect(view.switch("rough")).not_to_be_checked()
    view.settle()
    assert lab.printed(is_exact) == "True"

    lab.run('thunderlab.explore(fast).tune(executors=["wrong"]);')
    expect(view.tab("Tune").locator(".tl-tuned")).to_contain_text("Nothing was changed")
