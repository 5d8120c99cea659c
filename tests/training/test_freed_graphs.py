"""What is left of the graph after a backward pass inside the call."""

import pytest
import torch
from torch.autograd import grad

from tests.training.steps import follows_eager


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)[:30]


def freed(x, w):
    loss = x.sin().sum()
    loss.backward()
    return loss


def computed_afterwards(x, w):
    return (freed(x, w) / 2).view(1)


def retained(x, w):
    loss = (x.sin() * w).cumsum(0).sum()
    loss.backward(retain_graph=True)
    return loss


def saves_nothing(x, w):
    loss = (x + w).sum()
    loss.backward()
    return loss


def beside_a_live_graph(x, w):
    return freed(x, w) + w.exp().sum()


def only_the_other_is_freed(x, w):
    freed(x, w)
    return w.exp().sum()


def freed_part_way(x, w):
    hidden = x.exp()
    grad((hidden * w).sum(), hidden)
    return hidden.sum()


@pytest.mark.parametrize(
    "function",
    [
        *(freed, computed_afterwards, retained, saves_nothing, beside_a_live_graph),
        *(only_the_other_is_freed, freed_part_way),
    ],
)
def test_a_second_backward_pass_raises_where_eagers_does(function):
    def make(jit):
        fast = jit(function)

        def step():
            x, w = (torch.randn(3, requires_grad=True) for _ in range(2))
            result = fast(x, w)
            options = {"allow_unused": True, "retain_graph": True}
            again = [outcome(grad, result.sum(), leaf, **options) for leaf in (x, w)]
            return result, again, outcome(result.sum().backward)

        return step

    follows_eager(make)


def test_a_running_total_of_losses_holds_no_activations():
    def make(jit):
        weight, total = torch.randn(3, requires_grad=True), torch.zeros(())

        @jit
        def train(x):
            loss = (x * weight).sin().sum()
            loss.backward()
            total.add_(loss)

        def step():
            train(torch.randn(3))
            return total, weight, outcome(grad, total, weight)

        return step

    fast = follows_eager(make, calls=5)
    program = fast._thunderlab.last.program
    assert program.backward is None or not program.saved


def test_an_error_of_the_engine_is_eagers():
    def twice(x):
        loss = x.sin().sum()
        loss.backward()
        loss.backward()

    def overwritten(x):
        y = x.exp()
        y.add_(1).sum().backward()

    def caught(x):
        try:
            twice(x)
        except RuntimeError:
            return x.grad * 2

    for function in (twice, overwritten, caught, lambda x: x.backward(), lambda x: grad(x, [])):

        def make(jit, function=function):
            fast = jit(function)
            return lambda: (outcome(fast, x := torch.randn(3, requires_grad=True)), x)

        follows_eager(make, whole=False)
