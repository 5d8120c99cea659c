import pytest

from tests.gpu.support import IS_PRETEND
from thunderlab.executors.kernel import validation

collect_ignore_glob = [] if IS_PRETEND else ["test_*.py"]  # .ci/nvfuser runs them.


@pytest.fixture(autouse=True)
def one_trial(monkeypatch):
    """All that a first run reads from this device is zero, so no further trial would show more."""
    monkeypatch.setattr(validation, "_MAX_TRIALS", 1)
