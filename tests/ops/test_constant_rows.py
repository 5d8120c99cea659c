"""A row of one repeated value has no variance, however its sum rounds."""

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.support import assert_matches_eager, kernels


def by_hand(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)


NORMS = {
    "by hand": by_hand,
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "layer of planes": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x, 2),
    "instance": lambda x: F.instance_norm(x),
    "batch": lambda x: F.batch_norm(x.transpose(0, 1), None, None, training=True),
}


def constant_samples(width, dtype=torch.float32):
    values = torch.cat([torch.randn(13) * 1e4, torch.tensor([-9999.9, -1e9, 1e15])])
    return values.to(dtype)[:, None, None].expand(16, 4, width).contiguous()


@pytest.mark.parametrize("width", [7, 768])
@pytest.mark.parametrize("name", NORMS)
def test_it_normalises_to_zero(name, width):
    fast = thunderlab.jit(NORMS[name], fallback=False)
    for _ in range(2):
        assert not fast(constant_samples(width)).any()
    assert kernels(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_its_gradient_is_eagers_at_symbolic_widths_too(dtype):
    fast = thunderlab.jit(NORMS["layer"], fallback=False)
    for width in (100, 333, 5001):
        x = constant_samples(width, dtype).requires_grad_()
        seed = torch.randn_like(x)
        result = fast(x)
        assert not result.any()
        # Far from zero, eager's own gradient is noise. A shift changes no true gradient.
        zeros = torch.zeros_like(x, dtype=torch.float64, requires_grad=True)
        (expected,) = torch.autograd.grad(NORMS["layer"](zeros), zeros, seed.double())
        (actual,) = torch.autograd.grad(result, x, seed)
        torch.testing.assert_close(actual, expected.to(dtype))
    assert kernels(fast, backward=True)


def test_its_spread_is_zero_and_its_mean_is_its_value():
    def statistics(x):
        return (
            x.var(-1),
            x.std((1, 2)),
            *torch.var_mean(x, -1),
            *torch.std_mean(x, -1, keepdim=True),
        )

    fast = thunderlab.jit(statistics, fallback=False)
    for _ in range(2):
        x = constant_samples(100)
        x[0], x[1] = torch.finfo().min, 1e30
        torch.testing.assert_close(fast(x), statistics(x), rtol=0, atol=0)
    assert kernels(fast)


def test_the_variance_far_from_zero_and_its_gradient_are_as_in_float64():
    fast = thunderlab.jit(lambda x: x.var(-1), fallback=False)
    for _ in range(2):
        x = (torch.randn(30, 64) + 1000).requires_grad_()
        ours, exact = fast(x), x.double().var(-1).float()
        torch.testing.assert_close(ours, exact)
        gradients = (torch.autograd.grad(each.sum(), x) for each in (ours, exact))
        torch.testing.assert_close(*gradients, rtol=0, atol=1.1e-6)  # half a unit of the mean


def test_a_row_far_from_zero_normalises_as_in_float64():
    fast = thunderlab.jit(NORMS["layer"], fallback=False)
    for _ in range(2):
        x = torch.randn(8, 768) + 1000
        # The mean itself is a float32, whose last place at 1000 is 6e-5.
        torch.testing.assert_close(fast(x), NORMS["layer"](x.double()).float(), rtol=0, atol=4e-5)


def test_a_mean_taken_before_a_write_is_not_the_rows_own():
    def shifted(x):
        mean = x.mean(-1, keepdim=True)
        return x.fill_(3) - mean

    assert kernels(assert_matches_eager(shifted, (torch.randn(4, 9),), (torch.randn(4, 9),)))


def test_a_norm_written_by_hand_keeps_eagers_gradient():
    fast = thunderlab.jit(by_hand, fallback=False)
    for _ in range(2):
        x, seed = torch.randn(4, 33, requires_grad=True), torch.randn(4, 33)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x, seed) for f in (fast, by_hand)))
    assert len(kernels(fast)) == len(kernels(fast, backward=True)) == 1


CENTRED = {
    "unsqueezed": lambda x: x - x.mean(-1).unsqueeze(-1),
    "indexed": lambda x: x - x.mean(-1)[..., None],
    "expanded": lambda x: x - x.mean(-1, keepdim=True).expand_as(x),
    "repeated": lambda x: x - x.mean(-1, keepdim=True).repeat(1, 1, x.shape[-1]),
    "through a view": lambda x: x - x.view(16, -1).mean(1).view(16, 1, 1),
    "in place": lambda x: x.clone().sub_(x.mean(-1, keepdim=True)),
    "cast twice": lambda x: x.double().float() - x.double().float().mean(-1, keepdim=True),
    "negated": lambda x: -x.mean(-1, keepdim=True).detach() + x,
    "reversed": lambda x: x.mean(-1, keepdim=True).clone() - x,
    "mean of means": lambda x: x - x.mean(2, keepdim=True).mean(1, keepdim=True),
    "ratio": lambda x: x / x.mean(-1, keepdim=True) - 1,
    "compared": lambda x: x != x.mean(-1, keepdim=True),
    "across rows": lambda x: (y := x.permute(2, 0, 1).contiguous()) - y.mean(0),
    "in a composite": lambda x: torch.addcmul(x, x.mean(-1, True), x.new_ones(1), value=-1),
}


@pytest.mark.parametrize("name", CENTRED)
def test_it_is_its_own_mean_however_that_is_spelled(name):
    fast = thunderlab.jit(CENTRED[name], fallback=False)
    for _ in range(2):
        assert not fast(constant_samples(768)).any()
    assert kernels(fast)
    x = torch.randn(16, 4, 768) + 3
    torch.testing.assert_close(fast(x), CENTRED[name](x))


@pytest.mark.parametrize("keepdim", [True, False])
def test_a_divided_sum_is_exact_wherever_eagers_is(keepdim):
    def centred(x):
        return x - x.sum(-1, keepdim).view(16, 4, 1) / x.shape[-1]

    fast = thunderlab.jit(centred, fallback=False)
    for width in (768, 7, 100, 333):
        x = constant_samples(width)
        is_exact = centred(x) == 0
        assert is_exact.any() and not fast(x)[is_exact].any()
    assert kernels(fast)


def test_scales_losses_and_gradients_keep_the_cheaper_sum():
    def loss(x, weight):
        scaled = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) + x
        scaled = scaled * (x.pow(2).mean(-1, keepdim=True) + 1e-5).pow(-0.5) + x
        scaled = scaled / (x * x).mean(-1, keepdim=True).sqrt() + x
        return (scaled / scaled.sum(-1, keepdim=True)).softmax(-1).mul(weight).mean() + x.mean()

    fast = thunderlab.jit(loss, fallback=False)
    fast(torch.rand(4, 9, requires_grad=True), torch.randn(9)).backward()
    assert kernels(fast)
    assert "centre exactly" not in [trace.stage for trace in thunderlab.last_traces(fast)]
