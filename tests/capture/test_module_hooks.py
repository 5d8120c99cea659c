"""A module's backward hooks see and change the gradients that they do in eager."""

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, scale, other):
        return self.linear(x) * scale + other, x.sin(), "text"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pair = nn.Linear(3, 3), Pair()

    def forward(self, x):
        return self.pair(self.first(x).tanh(), 2, torch.ones(3))[0].square().sum()


def train(compile, input_needs_grad):
    torch.manual_seed(0)
    model, seen = Model(), []

    def observe(module, *grads):
        seen.append((type(module).__name__, grads))

    def halve(module, grads, *_):
        return tuple(None if each is None else each / 2 for each in grads)

    for module in (model.first, model.pair, model.pair.linear):
        module.register_full_backward_pre_hook(observe)
        module.register_full_backward_pre_hook(halve)
        module.register_full_backward_hook(observe)
    handle = model.pair.register_full_backward_hook(halve)
    fast = compile(model)
    for step in range(4):
        if step == 2:
            handle.remove()
        x = torch.randn(2, 3, requires_grad=input_needs_grad)
        fast(x).backward()
        seen.append((x.grad, [each.grad.clone() for each in model.parameters()]))
    return fast, seen


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("input_needs_grad", [True, False])
def test_hooks_fire_as_in_eager(input_needs_grad):
    _, expected = train(lambda model: model, input_needs_grad)
    fast, seen = train(lambda model: thunderlab.jit(model, fallback=False), input_needs_grad)
    assert_same(seen, expected)
    assert thunderlab.cache_hits(fast) == 2


def test_a_hook_stays_silent_if_its_gradient_is_not_asked_for():
    model, fired = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), []
    model[1].register_full_backward_pre_hook(lambda *_: fired.append("outputs"))
    model[1].register_full_backward_hook(lambda *_: fired.append("inputs"))
    fast = thunderlab.jit(model, fallback=False, executors=["torch"])
    for each in (model, fast, fast):
        torch.autograd.grad(each(torch.randn(2, 3)).sum(), model[1].weight)
    assert fired == ["outputs"] * 3
