import pytest
import torch

import thunderlab
from tests.autodiff.helpers import matches_eager
from tests.passes.helpers import agree, leaf
from tests.support import IS_TORCH_2_10

TORCH = {"executors": ["torch"]}


@pytest.mark.parametrize("product", [torch.addmm, torch.baddbmm, torch.addmv, torch.addr])
def test_an_addend_scaled_by_zero_gets_zeros(product):
    shapes = {torch.baddbmm: [(2, 3, 3)] * 2, torch.addmv: [(3, 3), (3,)], torch.addr: [(3,)] * 2}
    operands = shapes.get(product, [(3, 3)] * 2)

    def inputs():
        return leaf(3), *(leaf(*shape) for shape in operands)

    agree(lambda *each: product(*each, beta=0), inputs, **TORCH)


def test_gradients_add_up_in_the_leafs_grad_dtype():
    def scenario(function, round):
        weight = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
        if round:
            weight.grad_dtype = torch.float32
        function(weight, torch.randn(6, 8, dtype=torch.bfloat16)).backward()
        return weight.grad

    def function(weight, rows):
        return sum((weight * row).sum() for row in rows)

    assert thunderlab.cache_misses(matches_eager(lambda: function, scenario, **TORCH)) == 2


@pytest.mark.skipif(IS_TORCH_2_10, reason="it has no `boxed_grads_call`")
@pytest.mark.parametrize("count", [1, 2], ids=["traced", "run as Python"])
def test_a_function_that_takes_its_gradients_in_a_list(count):
    class Scale(torch.autograd.Function):
        boxed_grads_call = True

        @staticmethod
        def forward(ctx, x):
            return tuple(x * 3 for _ in range(count))

        @staticmethod
        def backward(ctx, grads):
            return sum(grads.pop() for _ in range(count)) * 5

    agree(lambda x: Scale.apply(x)[0].sin(), lambda: (leaf(2, 3),), **TORCH)
