import functools

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import kernels


def energy(x, weights, scale=1.0):
    return (torch.tanh(x @ weights["w"] + weights["b"]) * scale).square().sum()


def arguments():
    weights = {"w": torch.randn(8, 5), "b": torch.randn(5), "unused": torch.randn(2)}
    return torch.randn(3, 8), weights


@pytest.mark.parametrize("argnums", [0, -1, (1,), (1, 0)])
def test_it_agrees_with_torch_func_and_is_compiled(argnums):
    fast = thunderlab.grad(energy, argnums, fallback=False)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        given = arguments()
        expected = torch.func.grad(energy, argnums)(*given, scale=2.0)
        with mode():
            torch.testing.assert_close(fast(*given, scale=2.0), expected)
        assert not given[0].requires_grad
    assert thunderlab.cache_hits(fast) == 2
    assert kernels(fast) and kernels(fast, backward=True)


def test_the_viewer_shows_both_passes():
    fast = thunderlab.grad(energy, fallback=False)
    fast(*arguments())
    assert "tanh" in thunderlab.explore(fast).graph(0).source
    assert "backward" in thunderlab.explore(fast).graph(phase="backward").source


def test_a_module_gives_its_parameters_gradients_by_name_and_keeps_its_own():
    def loss(model, x):
        return (y := model(x)).sin().sum(), {"prediction": y}

    model, fast = nn.Linear(4, 3), thunderlab.grad(loss, has_aux=True, fallback=False)
    model.bias.requires_grad_(False)
    for _ in range(2):
        gradients, aux = fast(model, x := torch.randn(2, 4))
        (expected,) = torch.autograd.grad(loss(model, x)[0], model.weight)
        torch.testing.assert_close(gradients, {"weight": expected})
        torch.testing.assert_close(aux, {"prediction": model(x)})
        assert not aux["prediction"].requires_grad and model.weight.grad is None


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_given_twice_counts_only_where_it_is_named(create_graph):
    x = torch.tensor(3.0, requires_grad=True)
    found = thunderlab.grad(lambda a, b: a * a * b, create_graph=create_graph)(x, x)
    assert (found.item(), found.requires_grad) == (18, create_graph)


def test_higher_derivatives():
    second = thunderlab.grad(thunderlab.grad(torch.sin))
    curvature = thunderlab.grad(lambda x: thunderlab.grad(torch.sin)(x) * 2)
    for x in torch.randn(2):
        torch.testing.assert_close((second(x), curvature(x)), (-x.sin(), -2 * x.sin()))


@pytest.mark.filterwarnings("ignore:thunderlab")
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_inside_a_transform_of_torch_func_it_runs_natively(transform):
    (x, weights), fast = arguments(), thunderlab.grad(energy)
    ours, theirs = (
        transform(functools.partial(each, weights=weights))(x)
        for each in (fast, torch.func.grad(energy))
    )
    torch.testing.assert_close(ours, theirs)


def test_a_jitted_function_keeps_its_settings():
    fast = thunderlab.grad(thunderlab.jit(energy, executors=["torch"]))
    given = arguments()
    torch.testing.assert_close(fast(*given), torch.func.grad(energy)(*given))
    assert not kernels(fast, backward=True)


@pytest.mark.parametrize(
    ("function", "options", "argument", "message"),
    [
        (torch.sin, {}, torch.ones(2), "scalar output"),
        (lambda x: 1.0, {}, torch.ones(2), "returns a tensor"),
        (torch.sum, {}, torch.arange(2), "argument 0 has torch.int64"),
        (torch.sum, {"argnums": 1}, torch.ones(2), "names argument 1"),
        (torch.sum, {"argnums": (0, -1)}, torch.ones(2), "twice"),
        (torch.sum, {"argnums": "x"}, torch.ones(2), "must be an int"),
        (torch.sum, {"has_aux": True}, torch.ones(2), "must return a pair"),
    ],
)
def test_misuse_is_named(function, options, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        thunderlab.grad(function, **options)(argument)
