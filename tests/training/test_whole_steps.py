"""A training step is one program."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.support import kernels
from tests.training.steps import follows_eager, mlp


def plain_sgd(parameters):
    return optim.SGD(parameters, lr=0.1)


def trains(body, model=mlp, optimizer=plain_sgd, **options):
    """`body(model, optimizer, x, y)` is the step."""

    def make(jit):
        net = model()
        steps = optimizer(net.parameters())
        fast = jit(lambda x, y: body(net, steps, x, y))
        return lambda: (fast(torch.randn(6, 4), torch.randint(3, (6,))), net, steps)

    return follows_eager(make, **options)


def plain_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def test_a_step_with_clipping_and_a_schedule_runs_no_engine_and_is_fused():
    def make(jit):
        model = mlp()
        optimizer = optim.AdamW(model.parameters(), 0.01)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

        @jit
        def train(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            return loss, norm

        steps.append(lambda: (train(torch.randn(6, 4), torch.randint(3, (6,))), model, optimizer))
        return steps[-1]

    steps = []
    fast = follows_eager(make, calls=6, executors=["c"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        steps[-1]()
    ran = {event.key for event in profile.key_averages()}
    assert not {name for name in ran if "Backward" in name or "tanh" in name or "_norm" in name}
    assert thunderlab.cache_misses(fast) <= 3
    assert any(kernel.name.startswith("c_update") for kernel in kernels(fast))
    assert thunderlab.last_backward_traces(fast) == []


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, 0.01, amsgrad=True),
    "adamw foreach": lambda p: optim.AdamW(p, 0.01, foreach=True),
    "adamw fused": lambda p: optim.AdamW(p, 0.01, fused=True),
    **{
        kind.__name__: kind
        for kind in (optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adamax, optim.ASGD)
    },
    **{kind.__name__: kind for kind in (optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop)},
    "muon": lambda p: optim.Muon([each for each in p if each.ndim == 2]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_from_its_first_step(name):
    model = functools.partial(nn.Linear, 4, 3, bias=False)
    trains(plain_step, model, OPTIMIZERS[name], calls=5, rtol=3e-2 if name == "muon" else 1e-4)


def clears_last(model, optimizer, x, y):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    model.zero_grad()
    return loss.detach()


def keeps_zeros(model, optimizer, x, y):
    optimizer.zero_grad(set_to_none=False)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def only_accumulates(model, optimizer, x, y):
    loss = F.cross_entropy(model(x), y)
    (loss / 4).backward()
    return loss.item()


def in_micro_batches(model, optimizer, x, y):
    optimizer.zero_grad()
    for part, labels in zip(x.chunk(3), y.chunk(3), strict=True):
        F.cross_entropy(model(part), labels).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)
    optimizer.step()


def several_steps(model, optimizer, x, y):
    return [plain_step(model, optimizer, x, y) for _ in range(3)]


def by_hand(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad.data
        parameter.grad.zero_()


def with_a_closure(model, optimizer, x, y):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure)


def in_autocast(model, optimizer, x, y):
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def only_some_inputs(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward(inputs=list(model[0].parameters()))
    optimizer.step()


def with_frozen_layers_in_turn(model, optimizer, x, y):
    optimizer.zero_grad()
    for frozen in (model[0], model[2]):
        frozen.requires_grad_(False)
        F.cross_entropy(model(x), y).backward()
        frozen.requires_grad_(True)
    optimizer.step()


def adversarially(model, optimizer, x, y):
    shift = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        F.cross_entropy(model(x + shift), y).backward()
        with torch.no_grad():
            shift += 0.1 * shift.grad.tanh()
        shift.grad = None
    return plain_step(model, optimizer, x + shift.detach(), y)


@pytest.mark.parametrize(
    "body",
    [
        *(clears_last, keeps_zeros, only_accumulates, in_micro_batches, several_steps, by_hand),
        *(with_a_closure, in_autocast, only_some_inputs, with_frozen_layers_in_turn, adversarially),
    ],
)
def test_ways_to_write_a_step(body):
    trains(body, rtol=3e-2 if body is in_autocast else 1e-4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6, 4))
        self.lstm = nn.LSTM(4, 3)

    def forward(self, x):
        return self.lstm((x * self.scale).cumsum(0))[0]


MODELS = {
    "dropout and batch norm": lambda: nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)
    ),
    "tied and unused weights": Tied,
    "operators without a formula": Recurrent,
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    trains(plain_step, MODELS[name], executors=["c"] if "dropout" in name else ["torch"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_step_is_recomputed(reentrant):
    def body(model, optimizer, x, y):
        optimizer.zero_grad()
        hidden = checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        F.cross_entropy(hidden, y).backward()
        optimizer.step()

    fast = trains(body, lambda: nn.Sequential(nn.Linear(4, 4), mlp()))
    names = [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]
    assert names.count("tanh") == 2


def test_a_scaler_skips_the_step_that_overflows():
    def make(jit):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = optim.SGD(model.parameters(), 0.1)
        sizes = iter([1, 1, 1, float("inf"), 1, float("inf"), 1, 1])

        @jit
        def train(x, size):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * size).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        def step():
            train(torch.randn(6, 4), torch.tensor(float(next(sizes))))
            return [each.detach() for each in model.parameters()], scaler.get_scale()

        return step

    follows_eager(make, calls=8)


def test_a_batch_of_changing_size():
    def make(jit):
        model, sizes = mlp(), iter([4, 5, 6, 9, 3, 12])
        optimizer = optim.SGD(model.parameters(), 0.1)
        fast = jit(lambda x: plain_step(model, optimizer, x, x.argmax(1) % 3))
        return lambda: (fast(torch.randn(next(sizes), 4, requires_grad=True)), model)

    assert thunderlab.cache_misses(follows_eager(make, calls=6)) == 2


def test_a_gradient_of_another_dtype_and_layout():
    def model():
        layer = nn.Linear(4, 3)
        layer.weight.data = layer.weight.data.T.contiguous().T
        layer.bias.grad_dtype = torch.float64
        return layer

    def body(model, optimizer, x, y):
        only_accumulates(model, optimizer, x, y)
        return model.weight.grad.stride()

    trains(body, model)


def test_a_transform_rounds_the_backward_pass_too():
    def wide():
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))

    fast = trains(only_accumulates, wide, transforms=["autocast"], rtol=0.1)
    last = thunderlab.last_traces(fast)[-1]
    assert [n for n in last.nodes if n.op.name == "matmul" and n.output.dtype is torch.bfloat16]


def test_a_method_that_is_shadowed_on_the_state_is_noticed():
    def make(jit):
        weight, calls = torch.ones(3, requires_grad=True), iter(range(6))
        optimizer = optim.Adam([weight])

        @jit
        def train(x):
            optimizer.zero_grad()
            (weight * x).sin().sum().backward()
            optimizer.step()

        def step():
            if next(calls) == 4:
                optimizer.state[weight]["exp_avg"].lerp_ = lambda *args: None
            return train(torch.randn(3)), weight, optimizer

        return step

    follows_eager(make, calls=6)
