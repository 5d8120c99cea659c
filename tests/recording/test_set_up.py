"""Time before the loop is not taken for time in it."""

from torch.utils.data import DataLoader

import thunderlab
from tests.recording.loops import Net, Rows
from thunderlab.util import phases


def test_a_slow_loader_comes_before_a_longer_set_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(phases, "perf_counter", lambda: now[0])

    class Slow(Rows):
        def __getitem__(self, at):
            now[0] += 1
            return super().__getitem__(at)

    with thunderlab.record(executors=["torch"]) as view:
        now[0] += 1000
        model = Net()
        for x, _ in DataLoader(Slow(20), batch_size=4):
            model(x)
    loading, setting_up = view.current()["findings"][:2]
    assert loading["message"].startswith("Data loading takes 20 s")
    assert setting_up["message"].startswith("Other Python") and "once" in setting_up["next_step"]
