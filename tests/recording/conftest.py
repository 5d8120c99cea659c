import pytest

from thunderlab.report.profile import timing


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    monkeypatch.setattr(timing, "_BUDGET", 0.0)
