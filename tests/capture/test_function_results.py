"""An `autograd.Function` that returns its inputs as they are."""

import torch

from tests.support import assert_matches_eager


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.mark_non_differentiable(mask)
        return x, mask

    @staticmethod
    def backward(ctx, grad, _):
        return grad, None


def test_a_returned_input_that_is_marked_needs_no_gradient():
    def program(x, mask):
        y, mask = Passing.apply(x, mask)
        return y * 2, mask * 2, mask.requires_grad

    calls = [(torch.randn(3, requires_grad=True), torch.rand(3)) for _ in range(2)]
    assert_matches_eager(program, *calls, executors=["torch"])
