"""A real kernel, driven with the messages of front ends that lack the extension.

`.ci/full` runs this folder on Colab's versions of IPython, ipykernel and ipywidgets too.
"""

import gzip
import json
import os
from importlib.metadata import version

import pytest
from jupyter_client.manager import start_new_kernel
from packaging.version import Version

pytestmark = pytest.mark.slow

PATIENCE = 120
WIDGET = "application/vnd.jupyter.widget-view+json"
REPORT = "application/vnd.thunderlab.report+json"
UPDATES = "thunderlab.updates"
# As much of Colab's own module as anywidget uses.
SETUP = """
import sys, types, torch
colab = sys.modules["google.colab.output"] = types.ModuleType("google.colab.output")
colab._widgets = types.SimpleNamespace(_installed_url=None)
colab.enable_custom_widget_manager = lambda: setattr(colab._widgets, "_installed_url", "manager.js")
x = torch.randn(64, 64)
%load_ext thunderlab
sys.modules["thunderlab.util.progress"]._QUIET_SECONDS = 1e6  # or a busy machine adds an output
"""
CELL = "%%thunder\ny = x.sin() * 2 + 1"


class FrontEnd:
    """Like VS Code, it closes each comm whose target it does not know."""

    def __init__(self, client):
        self.client, self.refused = client, []

    def send(self, kind, **content):
        """Returns what the kernel publishes until it is idle again."""
        request, published = self.client.session.msg(kind, content), []
        self.client.shell_channel.send(request)
        while True:
            published.append(message := self.client.get_iopub_msg(timeout=PATIENCE))
            assert message["msg_type"] != "error", message["content"]
            is_own = message["parent_header"].get("msg_id") == request["header"]["msg_id"]
            if is_own and message["content"].get("execution_state") == "idle":
                return published

    def run(self, code):
        published = self.send("execute_request", code=code, silent=False, store_history=True)
        for opened in of_kind(published, "comm_open"):
            if opened["content"]["target_name"] != "jupyter.widget":
                self.refused.append(opened["content"]["comm_id"])
                self.send("comm_close", comm_id=self.refused[-1], data={})
        return published

    def comms(self, target):
        reply = self.client.comm_info(target, reply=True, timeout=PATIENCE)
        return list(reply["content"]["comms"])


def of_kind(messages, *kinds):
    return [each for each in messages if each["msg_type"] in kinds]


def sent_on(messages, comm_id):
    return [each for each in of_kind(messages, "comm_msg") if each["content"]["comm_id"] == comm_id]


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("kernel"))
    manager, client = start_new_kernel(PATIENCE, env=os.environ | {"IPYTHONDIR": folder})
    try:
        front_end = FrontEnd(client)
        front_end.run(SETUP)
        yield front_end
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def first_cell(front_end):
    return front_end.run(CELL)


def test_each_form_of_the_output_has_colabs_metadata(first_cell):
    outputs = of_kind(first_cell, "display_data", "update_display_data")
    assert len(outputs) == 2
    for each in outputs:
        metadata = each["content"]["metadata"]
        assert metadata == {WIDGET: {"colab": {"custom_widget_manager": {"url": "manager.js"}}}}
    assert "match eager" in outputs[-1]["content"]["data"]["text/plain"]


def test_the_widget_alone_serves_the_viewer_and_the_report(front_end, first_cell):
    data = of_kind(first_cell, "display_data")[0]["content"]["data"]
    widget, summary = data[WIDGET]["model_id"], data[REPORT]["runs"][0]["summary"]

    def ask(**request):
        message = {"method": "custom", "content": request}
        (answer,) = sent_on(front_end.send("comm_msg", comm_id=widget, data=message), widget)
        return gzip.decompress(answer["buffers"][0])

    assert b"mountComparison" in ask(action="bundle")
    report = json.loads(ask(action="report", id=summary["id"]))
    assert report["timings"] and summary["execution_count"] == 2
    assert {source["file"] for source in report["sources"]} == {"Cell [2]"}


@pytest.mark.skipif(Version(version("ipykernel")) < Version("6.19"), reason="it has its own comms")
def test_a_jupyterlab_can_still_join_a_kernel_whose_comm_was_closed(front_end, first_cell):
    (updates,) = front_end.refused
    assert not sent_on(first_cell, updates)
    assert front_end.comms(UPDATES) == [updates]
    front_end.send("comm_open", comm_id="lab", target_name="thunderlab.commands", data={})
    (answer,) = sent_on(front_end.send("comm_msg", comm_id="lab", data={"action": "runs"}), updates)
    assert [run["name"] for run in answer["content"]["data"]["runs"]] == ["y (line 2)"]


def test_a_long_wait_shows_a_line_that_is_then_emptied(front_end):
    published = front_end.run(
        "import thunderlab, unittest.mock\n"
        "with unittest.mock.patch('thunderlab.util.progress._QUIET_SECONDS', 0):\n"
        "    thunderlab.jit(lambda x: x + 1, executors=['torch'])(x)"
    )
    _, first, *_, last = of_kind(published, "display_data", "update_display_data")
    assert first["content"]["data"]["text/plain"].startswith("thunderlab is compiling")
    assert last["content"]["data"] == {}
    assert first["content"]["transient"] == last["content"]["transient"]
