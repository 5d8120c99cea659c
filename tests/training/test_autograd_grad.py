"""`autograd.grad` inside a compiled function, to any order."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from tests.training.steps import follows_eager, follows_eager_on, mlp


def fourth_derivative(x):
    y = (x * x).sin()
    for _ in range(4):
        (y,) = grad(y.sum(), x, create_graph=True)
    return y


def with_seeds(x):
    outputs = x.exp(), x.sum(0).double()
    return grad(outputs, x, (x.detach().flip(0), torch.ones(4)))


def seeds_that_require_a_gradient(x):
    seed = torch.zeros_like(x, requires_grad=True)
    (pulled,) = grad(x.sin().cumsum(0), x, seed, create_graph=True)
    return grad(pulled, seed, x.detach())


def a_seed_that_passes_through(x):
    seed = x.detach() * 2
    (found,) = grad(x + 1, x, seed)
    return found is seed, grad(x.sin(), x, found)


def one_tensor_for_two_inputs(x):
    a, b = x * 2, x * 3
    first, second = grad((a + b).sin().sum(), (a, b))
    return first is second, first


def unused(x):
    other, again = x * 2, x * 3
    return grad(x.sin().sum(), [x, other], allow_unused=True), grad(
        x.cos().sum(), (each for each in (again, x)), materialize_grads=True
    )


def retained(x):
    y = x.exp()
    return grad(y[0].sum(), x, retain_graph=True), grad(y[1].sum(), x)


def by_inner_tensors_and_itself(x):
    hidden = x.sin()
    part = hidden[1:]
    total = (part * part).sum() + hidden.exp().sum()
    return grad(total, (total, part, hidden, x))


def after_writes(x):
    hidden = x * 2
    hidden[0] = x[1].exp()
    hidden.mul_(3)
    (found,) = grad(hidden.sin().sum(), x)
    return found.add_(1)


def of_a_new_leaf(x):
    leaf = x.detach().cos().requires_grad_()
    leaf.exp().sum().backward()
    return leaf


def kept_by_an_inner_tensor(x):
    hidden = x.sin()
    hidden.retain_grad()
    hidden.exp().sum().backward(retain_graph=True)
    hidden.square().sum().backward()
    return hidden, hidden.grad * 2


def backward_that_makes_a_graph(x):
    x.sin().sum().backward(create_graph=True)
    x.grad.square().sum().backward()


def of_complex_numbers(x):
    return grad(torch.fft.fft(x).abs().sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "function",
    [
        *(fourth_derivative, with_seeds, seeds_that_require_a_gradient, a_seed_that_passes_through),
        *(one_tensor_for_two_inputs, unused, retained, by_inner_tensors_and_itself, after_writes),
        *(of_a_new_leaf, kept_by_an_inner_tensor, backward_that_makes_a_graph, of_complex_numbers),
    ],
)
def test_ways_to_ask_for_gradients(function):
    follows_eager_on(function, (3, 4))


LAYERS = {
    "gelu and layer norm": lambda x, w: F.layer_norm(F.gelu(x * w.sum()), (4,)),
    "cross entropy": lambda x, w: F.cross_entropy(x * w.mean(), x.detach().argmax(1)),
    "convolution and pooling": lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1), 2),
    # Narrower values rule out eager's flash kernel, which has no second derivative.
    "attention": lambda x, w: F.scaled_dot_product_attention(x[0], x[1] * w.sum(), x[0, ..., :3]),
    "indexing": lambda x, w: x[:, [1, 1, 0]].gather(1, (x[:, :2] > 0).long()) * w.sum(),
    "no formula": lambda x, w: (x * w.sum()).cumsum(1).sort(2).values.diagonal(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_third_derivatives_of_layers(name):
    def penalty(x, weight):
        y = LAYERS[name](x.double(), weight.double() / 4).tanh()
        for _ in range(2):
            (y,) = grad(y.square().sum(), x, create_graph=True)
        y.sin().mean().backward()

    follows_eager_on(penalty, (2, 2, 4, 4), (2, 2, 3, 3), calls=2, rtol=1e-3)


def test_a_physics_informed_step_on_points_that_the_call_makes_require_a_gradient():
    def make(jit):
        net = mlp(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        @jit
        def train(points):
            points.requires_grad = True
            u = net(points)
            (slope,) = grad(u, points, torch.ones_like(u), create_graph=True)
            (curve,) = grad(slope[:, 0].sum(), points, create_graph=True)
            loss = (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.1 * curve[:, 0]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return lambda: (train(points := torch.rand(16, 2)), points, net)

    follows_eager(make, executors=["c"])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_caller_differentiates_a_gradient_penalty(activation, create_graph):
    """Behind a ReLU, a bias gets zeros and not None, which an optimizer tells apart."""

    def make(jit):
        net = mlp(activation=activation)

        @jit
        def penalty(x):
            x.requires_grad_()
            return grad(net(x.cumsum(1)).sum(), x, create_graph=True)[0].square().sum()

        def step():
            loss = penalty(x := torch.randn(5, 4))
            wanted = [x, *net.parameters()]
            found = grad(loss, wanted, allow_unused=True, create_graph=create_graph)
            return loss, [None if each is None else each.detach() for each in found]

        return step

    follows_eager(make)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        cubed = x**3
        ctx.save_for_backward(x, cubed)
        return cubed

    @staticmethod
    def backward(ctx, seed):
        x, cubed = ctx.saved_tensors
        return seed * (x * x + cubed / 2)  # Wrong on purpose.


def test_a_custom_function_keeps_its_own_backward_to_any_order():
    def twice(x):
        (slope,) = grad(Cube.apply(x.sin()).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    follows_eager_on(twice, (5,))


def test_a_graph_from_before_the_call_does_not_matter_to_a_new_leaf():
    def make(jit):
        @jit
        def slope(scale):
            x = torch.linspace(0, 1, 3, requires_grad=True)
            return grad((x * scale).sin().sum(), x, create_graph=True)[0]

        def step():
            weight = torch.randn(3, requires_grad=True)
            slope(weight.exp()).sum().backward()
            return weight

        return step

    follows_eager(make)


def test_a_second_derivative_passes_a_write_that_autograd_does_not_see():
    def overwritten(x):
        total = x.sum()
        with torch.no_grad():
            total.zero_()
        return total.sigmoid().square(), total

    def make(jit):
        fast = jit(overwritten)

        def step():
            x = torch.randn(2, requires_grad=True)
            return grad(grad(fast(x)[0], x, create_graph=True)[0].sum(), x)

        return step

    follows_eager(make, whole=False)
