"""A trace that begins without gradients, as one does after a graph break inside `no_grad`."""

import time

import pytest
import torch

import thunderlab
from tests.support import assert_same


def view_of_a_result(x, weight):
    return (x @ weight).view(-1)[1:], (x + weight).t()


def views_of_an_input(x, weight):
    with torch.no_grad():
        frozen, product = weight[0], (x @ weight).t()
    return weight.t(), frozen, product, weight.detach()[1]


def write_to_an_input(x, weight):
    x.mul_(weight)
    return (x[0],)


def after_a_break(block, body):
    def function(x, weight):
        with block():
            before = weight[1]
            time.time()
            inside = weight[2]
        return (*body(x, weight), before, inside)

    return function


@pytest.mark.parametrize("body", [view_of_a_result, views_of_an_input, write_to_an_input])
@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode, None])
def test_its_results_keep_their_gradients(body, block):
    function = after_a_break(block, body) if block else torch.enable_grad()(body)
    fast, weight = thunderlab.jit(function, executors=["torch"]), torch.randn(3, 3).requires_grad_()

    def outcome(call, x):
        with torch.set_grad_enabled(block is not None):
            results = (*call(x, weight), x)
        with_graphs = [each for each in results if each.grad_fn is not None]
        gradient = torch.autograd.grad(sum(each.square().sum() for each in with_graphs), weight)
        return results, [each.grad_fn is None for each in results], gradient

    for x in torch.randn(3, 3, 3):
        assert_same(outcome(fast, x.clone()), outcome(function, x.clone()))
    assert thunderlab.cache_hits(fast)
