import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.closeness import assert_gradients_close
from tests.executors.gemm.support import force
from tests.support import kernels


class TiedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5501, 48, padding_idx=0)
        self.query, self.key, self.value = nn.Linear(48, 48), nn.Linear(48, 16), nn.Linear(48, 16)
        self.out = nn.Parameter(torch.randn(48, 48) / 50)

    def forward(self, tokens):
        x = self.table(tokens)
        projections = self.query(x), self.key(x), self.value(x)
        heads = [each.unflatten(-1, (-1, 8)).transpose(1, 2) for each in projections]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(1, 2).flatten(2) @ self.out, self.table.weight)


def assert_trains_like_eager(model, make_input, tolerance, autocast=False):
    """Returns the operators that gemm's kernels replaced, forward and backward."""

    def assert_close(ours, eager):
        assert (ours - eager).norm() <= tolerance * eager.norm()

    reference, fast = copy.deepcopy(model), thunderlab.jit(model, fallback=False)
    for _ in range(2):
        x = make_input()
        with torch.autocast("cpu", enabled=autocast):
            result, expected = fast(x), reference(x)
        grad = torch.randn_like(expected)
        grads = torch.autograd.grad(result, list(model.parameters()), grad)
        expected_grads = torch.autograd.grad(expected, list(reference.parameters()), grad)
        assert_close(result, expected)
        assert_gradients_close(grads, expected_grads, assert_close, noise=tolerance / 10)
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.data.mul_(0.9)
    ours = [*kernels(fast, "gemm"), *kernels(fast, "gemm", backward=True)]
    return {node.op.name for kernel in ours for node in kernel.region.nodes}


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


@pytest.mark.parametrize(
    "autocast, tolerance, folded", [(False, 1e-5, "embedding_backward"), (True, 2e-2, "cast")]
)
def test_a_decoder_with_a_tied_table(autocast, tolerance, folded):
    replaced = assert_trains_like_eager(
        TiedDecoder(), lambda: torch.randint(9, (2, 19)) * 600, tolerance, autocast
    )
    assert {"linear", "matmul", "attention_forward", "attention_backward", folded} <= replaced


def test_a_convolutional_net():
    model = nn.Sequential(
        nn.Conv2d(3, 12, 5, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(3, 1, 1),
        nn.Conv2d(12, 30, 3, padding=1),
        nn.Conv2d(30, 30, 7, padding=3, groups=30),
        nn.Flatten(2),
        nn.Conv1d(30, 5, 3, dilation=2),
    )
    replaced = assert_trains_like_eager(model, lambda: torch.randn(2, 3, 23, 27), 1e-5)
    assert {"convolution", "convolution_backward", "max_pool2d_forward"} <= replaced
