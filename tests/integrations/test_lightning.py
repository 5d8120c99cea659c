"""A miniature of Lightning and torchmetrics. `tests/frameworks` has the real ones."""

import copy
import importlib
import sys
import textwrap
import types

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same

FILES = {
    "pytorch_lightning/strategies/strategy.py": """
        class Strategy:
            def __init__(self, module):
                self.model = self.lightning_module = module

            def training_step(self, *args):
                return self.lightning_module.training_step(*args)

            validation_step = test_step = predict_step = training_step
    """,
    "pytorch_lightning/core/module.py": """
        import torch

        class LightningModule(torch.nn.Module):
            automatic_optimization = True

            def log(self, value):
                self.logged = [*getattr(self, "logged", ()), value.item()]
    """,
    "torchmetrics/metric.py": """
        import torch

        class Metric(torch.nn.Module):
            def forward(self, x):
                self.seen = [*getattr(self, "seen", ()), x.argmax(-1).tolist()]
    """,
}


@pytest.fixture
def new_model(tmp_path, monkeypatch):
    """Its call imports the miniature."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        for folder in list((tmp_path / name).relative_to(tmp_path).parents)[:-1]:
            (tmp_path / folder / "__init__.py").touch()

    def take_modules():
        names = [each for each in sys.modules if each.startswith(("pytorch_lightning", "torchmet"))]
        return {name: sys.modules.pop(name) for name in names}

    def make():
        strategy, module, metric = (
            importlib.import_module(name.removesuffix(".py").replace("/", ".")) for name in FILES
        )

        class Model(module.LightningModule):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
                self.metric = metric.Metric()

            def training_step(self, x, index):
                y = self.second(self.first(x))
                self.log(loss := y.square().mean())
                self.metric(y)
                return loss

        return Model(), strategy.Strategy

    monkeypatch.syspath_prepend(tmp_path)
    real = take_modules()
    yield make
    take_modules()
    sys.modules.update(real)


def train(strategy, batches):
    for index, x in enumerate(batches):
        strategy.training_step(x, index).backward()
    model = strategy.model
    return model.logged, model.metric.seen, model.first.weight.grad


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_recorded_step_is_one_compilation(new_model, is_imported_first):
    batches, finders = torch.randn(5, 3, 4), [*sys.meta_path]
    made = is_imported_first and new_model()
    with thunderlab.record(executors=["torch"]) as view:
        model, strategy = made or new_model()
        twin = copy.deepcopy(model)
        found = train(strategy(model), batches)
    assert_same(found, train(strategy(twin), batches))
    calls = [(each["name"], each["mode"], each["calls"]) for each in view.current()["calls"]]
    assert calls == [("Model.training_step", "train", 5)]
    assert "training_step" not in vars(model) and sys.meta_path == finders
    assert not hasattr(strategy.training_step, "__wrapped__")


@pytest.mark.parametrize(("is_automatic", "fallback"), [(False, True), (True, False)])
def test_a_manual_or_strict_step_has_its_modules_compiled(new_model, is_automatic, fallback):
    model, strategy = new_model()
    model.automatic_optimization = is_automatic
    with thunderlab.record(executors=["torch"], fallback=fallback) as view:
        train(strategy(model), torch.randn(1, 3, 4).expand(3, 3, 4))
    names = [each["name"] for each in view.current()["calls"]]
    assert sum(name.startswith("Linear") for name in names) == 2


def test_a_step_that_the_model_has_wrapped_for_itself_is_compiled(new_model):
    model, strategy = new_model()
    twin, batches = copy.deepcopy(model), torch.randn(5, 3, 4)
    for each in (model, twin):
        step = type(each).training_step
        each.training_step = types.MethodType(lambda *args, step=step: step(*args) * 2, each)
    fast = thunderlab.jit(model, executors=["torch"], fallback=False)
    assert_same(train(strategy(fast), batches), train(strategy(twin), batches))
    assert thunderlab.cache_hits(fast) >= 3
    fast.training_step = len
    assert fast.training_step is model.training_step is len
    del fast.training_step
    assert_same(fast.training_step(batches[0], 0), model.training_step(batches[0], 0))


def test_a_hook_that_notes_the_loss_is_no_tensor_work():
    class Model(nn.Linear):
        def on_train_batch_end(self, loss):
            self.latest = loss.item() * 2

    fast = thunderlab.jit(Model(2, 2))
    for loss in torch.arange(4.0):
        fast.on_train_batch_end(loss)
    assert fast.latest == 6 and thunderlab.cache_hits(fast) == thunderlab.cache_misses(fast) == 0
