import pytest

from thunderlab.report import timing


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
