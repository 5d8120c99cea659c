import pytest

from tests.tuning.planted import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch.setattr)
