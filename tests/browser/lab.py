"""A real JupyterLab and a browser to drive it, for the tests and for benchmarks/viewer.py."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS / 2)

_PANEL = "jupyterapp.shell.currentWidget"
_FOLDERS = (
    "JUPYTER_CONFIG_DIR",
    "JUPYTER_DATA_DIR",
    "JUPYTER_RUNTIME_DIR",
    "JUPYTERLAB_SETTINGS_DIR",
    "JUPYTERLAB_WORKSPACES_DIR",
    "IPYTHONDIR",
)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Server:
    url: str
    token: str
    root: Path


@contextmanager
def jupyterlab(folder, launcher=None):
    """A server on a free local port, with all its state inside `folder`.

    A `launcher` script, which chooses the server's root itself, starts it in place of Python.
    """
    root = folder / "root"
    root.mkdir(exist_ok=True)
    environment = os.environ | {name: str(folder / name) for name in _FOLDERS}
    for plugin, values in _SETTINGS.items():
        path = folder / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", secrets.token_hex(16), root)
    options = {
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": port,
        "ServerApp.port_retries": 0,
        "ServerApp.allow_root": True,
        "IdentityProvider.token": server.token,
        "LabApp.open_browser": False,
        "LabApp.expose_app_in_browser": True,
        "JupyterNotebookApp.expose_app_in_browser": True,
        "LabApp.news_url": None,
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    plain = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}"]
    command = [*([launcher] if launcher else plain), *(f"--{k}={v}" for k, v in options.items())]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        _wait_until_up(server, process, log)
        yield server
    finally:
        process.terminate()
        process.wait()


def _wait_until_up(server, process, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return direct.open(f"{server.url}/api/status?token={server.token}", timeout=5).close()
        except OSError:
            time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")


@contextmanager
def chromium():
    """The one on the PATH, or else the one from `playwright install chromium`."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        yield browser
        browser.close()


class Lab:
    """One browser window on a new notebook. `errors` gathers the page's uncaught exceptions."""

    def __init__(self, browser, server, *, with_extension=True, in_notebook_7=False):
        self.server = server
        self.context = browser.new_context(
            viewport={"width": 1400, "height": 1000},
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = self.context.new_page()
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        self.page.on("dialog", lambda dialog: dialog.accept())
        if not with_extension:
            self.page.route("**/lab/extensions/thunderlab/**", lambda route: route.abort())
        self.name = self.write_notebook()
        workspace = Path(self.name).stem
        place = f"notebooks/{self.name}" if in_notebook_7 else f"lab/workspaces/{workspace}"
        self.page.goto(f"{server.url}/{place}?token={server.token}")
        self._wait_for_app()
        if in_notebook_7:
            self.wait_until_idle()
        else:
            self.open_notebook(self.name)

    def close(self):
        stop = "path => jupyterapp.serviceManager.sessions.stopIfNeeded(path)"
        self.page.evaluate(stop, self.name)
        self.context.close()

    def write_notebook(self):
        name = f"notebook-{secrets.token_hex(3)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(
            nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), self.server.root / name
        )
        return name

    def _wait_for_app(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => 0)")

    def command(self, name, **arguments):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => 0)"
        self.page.evaluate(script, [name, arguments])

    def open_notebook(self, name):
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(f"name => {_PANEL}?.context?.path === name", arg=name)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    def reload(self):
        self.command("docmanager:save")
        # The layout is saved a moment after it changes.
        self.page.wait_for_timeout(1500)
        self.page.reload()
        self._wait_for_app()
        self.open_notebook(self.name)

    def restart_kernel(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")
        self.wait_until_idle()

    def start(self, code):
        """Add a cell and start it."""
        index = self.page.evaluate(
            f"""source => {{
                const notebook = {_PANEL}.content;
                const metadata = {{trusted: true}};
                notebook.model.sharedModel.addCell({{cell_type: "code", source, metadata}});
                notebook.activeCellIndex = notebook.widgets.length - 1;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
                return notebook.activeCellIndex;
            }}""",
            textwrap.dedent(code).strip(),
        )
        return self.cell(index)

    def rerun(self, cell, old="", new=""):
        """Run a cell again, after replacing a text in it."""
        cell.evaluate(
            f"""(node, [old, replacement]) => {{
                const notebook = {_PANEL}.content;
                notebook.activeCellIndex = notebook.widgets.findIndex(cell => cell.node === node);
                const cell = notebook.activeCell.model.sharedModel;
                if (!cell.source.includes(old)) throw new Error(`The cell lacks ${{old}}`);
                if (old) cell.source = cell.source.replace(old, replacement);
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            [old, new],
        )
        return self.finish(cell)

    def saved(self):
        self.command("docmanager:save")
        return nbformat.read(self.server.root / self.name, as_version=4)

    def wait_for_cell(self):
        self.page.evaluate("running.then(() => 0)")

    def finish(self, cell):
        self.wait_for_cell()
        tracebacks = cell.locator(".jp-OutputArea-output", has_text="Traceback (most recent call")
        assert not tracebacks.count(), tracebacks.first.inner_text()
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def printed(self, code):
        output = self.run(code).locator(".jp-OutputArea-output").last
        return output.inner_text().strip()

    def cell(self, index):
        return self.main_area().locator(".jp-Cell").nth(index)

    def view(self, code):
        return Viewer(self.run(code))

    def sidebar(self):
        self.command("thunderlab:sidebar")
        return self.page.locator("#thunderlab-sidebar")

    def main_area(self):
        # JupyterLab 4.6 hides the tabs behind with a class, 4.7 with a style.
        behind = '.lm-mod-hidden, [style*="content-visibility: hidden"]'
        return self.page.locator(f".jp-MainAreaWidget:not({behind})")


class Viewer:
    def __init__(self, container):
        self.root = container.locator(".tl-viewer")
        self.main = self.root.locator(".tl-main")
        self.inspector = self.root.locator(".tl-inspector")
        self.regions = self.root.locator(".tl-viewport .tl-kernel-box")
        self.steps = self.root.get_by_role("listbox", name="Steps").get_by_role("option")
        self.call_bar = self.root.locator(".tl-call-bar")
        expect(self.main).to_be_visible()

    def tab(self, *names):
        for name in names:
            self.root.get_by_role("tab", name=name).first.click()
        return self.main

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def switch(self, name):
        return self.root.get_by_role("switch", name=name, exact=True).first

    def fact(self, label):
        return self.root.locator(".tl-fact", has=self.root.page.get_by_text(label, exact=True))

    def call(self, mode):
        return self.main.locator(
            ".tl-call-list tr", has=self.root.page.get_by_text(mode, exact=True)
        )

    def seconds(self, part):
        """Of the whole run, as its legend gives them."""
        figure = self.main.locator(f'[data-part="{part}"] .tl-part-time').first
        number, unit = figure.inner_text().split()
        return float(number) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit]

    def line(self, text):
        return self.main.locator(".tl-line", has_text=text).first

    def search(self, query):
        box = self.root.get_by_role("searchbox", name="Search")
        box.fill(query)
        box.press("Enter")

    def settle(self):
        expect(self.root.locator(".tl-progress")).to_be_hidden()
        assert self.root.locator(".tl-error").all_inner_texts() == []

    def export(self, label, path):
        self.root.locator(".tl-export summary").click()
        with self.root.page.expect_download() as download:
            self.root.locator(".tl-export").get_by_role("button", name=label).click()
        download.value.save_as(path)
        return path
