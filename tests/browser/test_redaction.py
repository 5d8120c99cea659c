"""The live viewer shows a planted string, and neither its exports nor the saved notebook do."""

import base64
import gzip
import re

import pytest
from playwright.sync_api import expect

SECRET = "zqxv"
PROMPTED = """
    def f(x, prompt, table):
        return (x * len(prompt) + table[prompt]).tanh() * 2

    fast, secret = thunderlab.jit(f, executors=["c"]), "zq" + "xv"
    for prompt in (secret, secret + "!"):
        fast(torch.randn(64, 64), prompt, {prompt: torch.randn(64)})
    thunderlab.explore(fast)
"""


def with_packed_parts(text):
    """Unpacked in place, as any four letters turn up in enough base64."""

    def unpacked(part):
        return gzip.decompress(base64.b64decode(part[0])).decode()

    return re.sub(r"H4sI[\w+/=]+", unpacked, text)


@pytest.mark.slow
def test_a_guarded_string_is_only_in_the_live_viewer(lab, tmp_path):
    view = lab.view(PROMPTED)
    view.tab("Recompiles")
    expect(view.main).to_contain_text(SECRET)
    for label in ("Offline page", "Report (JSON)", "Graph (DOT)", "Graph (SVG)", "Chrome trace"):
        text = with_packed_parts(view.export(label, tmp_path / "export").read_text())
        assert "c_fusion_0" in text and SECRET not in text, label
    lab.run(f"thunderlab.explore(fast).save({str(tmp_path / 'saved.html')!r});")
    assert SECRET not in with_packed_parts((tmp_path / "saved.html").read_text())
    lab.command("docmanager:save")
    saved = with_packed_parts("".join(each.read_text() for each in lab.server.root.glob("*.ipynb")))
    assert "prompt changed" in saved and SECRET not in saved
