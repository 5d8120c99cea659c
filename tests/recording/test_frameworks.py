"""Unedited Hugging Face and Lightning training, with evaluation, beside timers put in by hand."""

import time
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import thunderlab
from tests.recording.loops import Net, Rows
from thunderlab.util import phases

pytestmark = pytest.mark.slow


class Timers(Counter):
    """Seconds by phase. Compiling is taken out, as a person would by skipping the first steps."""

    def start(self, phase):
        self[phase] -= time.perf_counter() - phases.thread.compile_seconds

    def stop(self, phase):
        self[phase] += time.perf_counter() - phases.thread.compile_seconds

    @contextmanager
    def around(self, phase):
        self.start(phase)
        yield
        self.stop(phase)


class Delayed(Dataset):
    def __init__(self, items, timers):
        self.items, self.timers = items, timers

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        with self.timers.around("data"):
            time.sleep(0.02)
            return self.items[at]


def slow_optimizer(parameters, timers):
    class Slow(torch.optim.RMSprop):
        def step(self, closure=None):
            loss = closure and closure()
            with timers.around("optimizer"):
                time.sleep(0.1)
                super().step()
            return loss

    return Slow(parameters, lr=1e-4)


def assert_agrees(view, wall, timers, steps):
    report = view.current()
    run = report["run"]
    assert run["steps"] == steps and run["first_nan_step"] is None
    assert sum(run["seconds"].values()) == pytest.approx(wall, rel=0.05)
    for phase, seconds in timers.items():
        assert run["seconds"][phase] == pytest.approx(seconds, abs=0.05 * wall), phase
    modes = [each["mode"] for each in report["calls"]]
    assert modes[0] == "train" and "eval" in modes
    assert any(stage["phase"] == "backward" for stage in report["stages"])
    assert run["seconds"]["compile"] == pytest.approx(timers.compiling, rel=0.05)
    assert all(each["matches"] for each in view.report["numerics"])


@contextmanager
def recorded(timers):
    compiled, started = phases.thread.compile_seconds, time.perf_counter()
    with thunderlab.record() as view:
        yield view
    timers.wall = time.perf_counter() - started
    timers.compiling = phases.thread.compile_seconds - compiled


def test_trainer(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    timers = Timers()
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=512))
    items = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (62, 64))]

    class Timed(Trainer):
        def compute_loss(self, *args, **kwargs):
            with timers.around("forward"):
                return super().compute_loss(*args, **kwargs)

    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Timed(
        model,
        arguments,
        train_dataset=Delayed(items, timers),
        eval_dataset=Delayed(items[:6], timers),
        optimizers=(slow_optimizer(model.parameters(), timers), None),
    )
    trainer.accelerator.backward = timers.around("backward")(trainer.accelerator.backward)
    with recorded(timers) as view:
        trainer.train()
    assert_agrees(view, timers.wall, timers, steps=16)
    assert "i64[4, 64]" in view.report["calls"][0]["sizes"]


def test_lightning():
    import lightning

    timers = Timers()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def on_before_zero_grad(self, optimizer):
            time.sleep(0.1)  # Inside the optimizer's closure, and no part of the optimizer.

        def validation_step(self, batch):
            self.log("loss", F.mse_loss(self.net(batch[0]), batch[1]))

        def backward(self, loss):
            with timers.around("backward"):
                super().backward(loss)

        def configure_optimizers(self):
            return slow_optimizer(self.parameters(), timers)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    precision = trainer.precision_plugin
    precision.train_step_context = precision.val_step_context = lambda: timers.around("forward")
    loaders = [DataLoader(Delayed(Rows(count), timers), batch_size=4) for count in (30, 6)]
    with recorded(timers) as view:
        trainer.fit(Module(), *loaders)
    assert_agrees(view, timers.wall, timers, steps=16)
    assert view.report["run"]["seconds"]["other"] >= 1.6
