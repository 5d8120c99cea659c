import pytest

from thunderlab.report.profile import timing


@pytest.fixture(autouse=True)
def shortest_measurement(monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
