"""What a front end's further commands do to a tuning that is under way."""

import pytest
import torch

from tests.tuning.planted import Clock, kernels, viewed, wave
from thunderlab.jupyter.comm.hub import Hub
from thunderlab.jupyter.comm.worker import Worker


@pytest.mark.parametrize(("action", "kept"), [("cancel", []), ("measure", ["fast_sin"])])
def test_cancel_ends_a_tuning_and_a_measurement_waits_for_it(shell, monkeypatch, action, kept):
    monkeypatch.setattr(Worker, "submit", lambda *_: None)
    hub, requests = Hub(shell), [action]

    def cost(_):
        if requests:
            hub.handle({"action": requests.pop(), "id": entry.id})
        return -0.5

    Clock(monkeypatch.setattr).executor("fast", sin=cost)
    fast, view = viewed(wave, torch.randn(8))
    (entry,) = hub.output_to_display(view).entries
    hub.perform(entry, {"action": "tune", "budget": 60})
    assert (requests, entry.error, kernels(fast)) == ([], "", kept)
    assert ("tuning" in view.current()) == bool(kept)
