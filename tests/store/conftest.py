import math

import pytest

from thunderlab.runtime import stages
from thunderlab.runtime.store import entries, environment


class Store:
    """`compiled` gets the name of each trace that reaches the executors."""

    def __init__(self, root):
        self.root, self.compiled = root, []

    def files(self):
        return sorted(self.root.glob("programs/*"))

    def contents(self):
        return b"".join(each.read_bytes() for each in self.files())


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty one, which takes programs of any size. Each new `jit` stands for a new process."""
    store, run = Store(tmp_path / "cache"), stages.PassContext.run

    def noting(context, trace, *groups):
        store.compiled += [trace.name] * ("claiming" in groups)
        return run(context, trace, *groups)

    monkeypatch.setattr(stages.PassContext, "run", noting)
    monkeypatch.setenv("THUNDERLAB_STORE", "1")
    monkeypatch.setenv("THUNDERLAB_CACHE_DIR", str(store.root))
    monkeypatch.setattr(entries, "MIN_NODES", 0)
    monkeypatch.setattr(environment, "_IMPORT_STARTED", math.inf)  # The checkout may be new.
    environment.source_digest.cache_clear()
    yield store
    environment.source_digest.cache_clear()
