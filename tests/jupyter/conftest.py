import atexit
import sys
import textwrap

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from thunderlab.jupyter import display


class Session:
    """An IPython shell, which notes what each `%%thunder` cell shows instead of measuring it."""

    def __init__(self, shell):
        self.shell, self.shown = shell, []

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def attempt(self, text):
        self.shown = []
        return self.shell.run_cell(textwrap.dedent(text).lstrip("\n"), store_history=True)

    def run(self, text):
        result = self.attempt(text)
        result.raise_error()
        return result.result

    def thunder(self, text, options=""):
        return self.run(f"%%thunder {options}\n{textwrap.dedent(text).lstrip()}")

    def both(self, text, options=""):
        """The variables after the cell without the magic, and after it with the magic."""
        before, outcomes = dict(self.shell.user_ns), []
        for run in (self.run, lambda text: self.thunder(text, options)):
            self.shell.user_ns.clear()
            self.shell.user_ns.update(before)
            self["torch"].manual_seed(1)
            run(text)
            outcomes.append({k: v for k, v in self.shell.user_ns.items() if not k.startswith("_")})
        return outcomes


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    shell = InteractiveShell.instance(config=config)
    shell.run_cell(
        "%load_ext thunderlab\n"
        "import torch, thunderlab, torch.nn.functional as F\n"
        "from torch import nn\n"
        "x, w, b = torch.randn(16, 8), torch.randn(8, 8), torch.randn(8)"
    ).raise_error()
    yield shell
    InteractiveShell.clear_instance()
    # At exit each shell would collect the whole heap, which adds up to minutes.
    atexit.unregister(shell.atexit_operations)


@pytest.fixture
def session(shell, monkeypatch):
    session = Session(shell)

    def show(view, measure):
        session.shown += dict.fromkeys(call.function for call in view.subject.calls())

    monkeypatch.setattr(display, "show", show)
    return session
