import dataclasses
import logging
import os
import signal

import pytest
import torch

os.environ["THUNDERLAB_VALIDATE"] = "1"
os.environ["THUNDERLAB_STORE"] = "0"  # Else an earlier run's entry would hide a patched pass.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def forgetting_extensions():
    from thunderlab.executors.registry import EXECUTORS
    from thunderlab.transforms.registry import TRANSFORMS

    known = [(each, {*each.loaded, *each.built_in}) for each in (EXECUTORS, TRANSFORMS)]
    yield
    for registry, names in known:
        for name in registry.loaded.keys() - names:
            del registry.loaded[name]


@pytest.fixture(autouse=True)
def running_every_program(request, monkeypatch):
    """A call with effects gives capture's own result, which would test no pass and no kernel."""
    from thunderlab.runtime.compiled import CompiledFunction

    def rerunning(*args):
        return dataclasses.replace(options_for(*args), will_rerun=True)

    if request.path.parent.name in ("executors", "extend", "gpu", "ops", "passes"):
        options_for = CompiledFunction._capture_options
        monkeypatch.setattr(CompiledFunction, "_capture_options", rerunning)


@pytest.fixture(autouse=True)
def running_pickled_programs(request, monkeypatch):
    """In these tests each kind of kernel shows that it can be stored, and runs once loaded."""
    if {"gemm", "models", "test_in_place.py", "test_int8.py"} & {*request.path.parts[-2:]}:
        from tests.store.round_trips import run_pickled_copies

        run_pickled_copies(monkeypatch)


@pytest.fixture(autouse=True)
def logged_faults(request):
    """A call recovers from a fault, some without a warning, so its result would hide them."""
    log, handler, found = logging.getLogger("thunderlab.faults"), logging.Handler(), []
    handler.emit = lambda record: found.append(record.getMessage())
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    yield found
    log.removeHandler(handler)
    if found and "faults" not in request.fixturenames:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.fixture
def faults(logged_faults):
    """For a test that plants faults: those that were logged."""
    return logged_faults


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:(?s).*a fault in thunderlab:RuntimeWarning")
    # Torch answers for a dropped kernel, so a wrong one would otherwise pass every test.
    for executor in ("c", "gemm"):
        config.addinivalue_line("filterwarnings", f"error:thunderlab dropped {executor}_")


def pytest_collection_modifyitems(items):
    """Playwright keeps an event loop running until the end, which no other test may meet."""
    items.sort(key=lambda item: item.path.parent.name == "browser")
