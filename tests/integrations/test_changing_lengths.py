"""Library code whose sizes change with each batch is not compiled for each."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import thunderlab
from tests.support import assert_same

einops = pytest.importorskip("einops")
Reduce = pytest.importorskip("einops.layers.torch").Reduce

LENGTHS = (10, 13, 17, 21, 8, 30, 11, 26)


def misses_over_lengths(function, make):
    """Results and gradients are eager's, and the last batches compile nothing."""
    fast, misses = thunderlab.jit(function, fallback=False, executors=["torch"]), []
    for length in LENGTHS:
        x, *others = make(length)
        x.requires_grad_()
        ours, theirs = fast(x, *others), function(x, *others)
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
        gradients = (torch.autograd.grad(each.square().sum(), x) for each in (ours, theirs))
        assert_same(*gradients, rtol=1e-3, atol=1e-3)
        misses.append(thunderlab.cache_misses(fast))
    assert misses[-1] == misses[-4], misses
    return misses[-1]


def heads(x):
    split = einops.rearrange(x, "b n (h d) -> b h n d", h=2)
    scores = einops.einsum(split, split, "b h i d, b h j d -> b h i j")
    return einops.rearrange(scores @ split, "b h n d -> (b n) (h d)")


def with_a_class_token(x):
    token = einops.repeat(x[0, 0], "d -> b d", b=einops.parse_shape(x, "b _ _")["b"])
    joined, shapes = einops.pack([token, x], "b * d")
    return einops.unpack(joined.cumsum(1), shapes, "b * d")[1]


def flat_and_back(x):
    flat = einops.rearrange(x, "b n d -> (b n) d").tanh()
    return einops.reduce(flat, "(b n) d -> b d", "mean", n=x.shape[1])


@pytest.mark.parametrize(
    "function", [heads, with_a_class_token, flat_and_back, Reduce("b n (d 2) -> b n d", "max")]
)
def test_einops(function):
    assert misses_over_lengths(function, lambda n: [torch.randn(2, n, 8)]) == 2


def test_einops_on_its_first_call(monkeypatch):
    monkeypatch.setattr(einops._backends, "_type2backend", {})
    monkeypatch.setattr(einops._backends, "_loaded_backends", {})
    einops.einops._prepare_transformation_recipe.cache_clear()
    fast = thunderlab.jit(heads, fallback=False, executors=["torch"])
    for x in torch.randn(3, 2, 5, 8):
        assert_same(fast(x), heads(x))
    assert thunderlab.cache_misses(fast) == 1


def spectrum(x):
    return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True)


def filtered(x):
    masked = torch.view_as_complex(torch.view_as_real(spectrum(x)).tanh())
    return torch.istft(masked, 16, 4, window=torch.hann_window(16), length=x.shape[-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (torch.ones(3, 9) @ spectrum(x)[..., :-1].abs() ** 2).log10(),
        lambda x: spectrum(x[0]).real + spectrum(x[1]).imag,
        lambda x: torch.fft.rfft(x.unfold(1, 16, 4)).abs(),
        filtered,
    ],
)
def test_spectrograms(function):
    assert misses_over_lengths(function, lambda n: [torch.randn(2, 21 * n)]) == 2


def batch(length):
    return torch.randn(4, length, 3), torch.randint(2, length + 1, (4,))


@pytest.mark.parametrize(
    ("kind", "as_list", "whole"), [(nn.LSTM, 0, 0), (nn.GRU, 1, 0), (nn.RNN, 0, 1)]
)
def test_packed_sequences(kind, as_list, whole):
    layer = kind(3, 5, batch_first=True, bidirectional=True)

    def encode(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        total = x.shape[1] if whole else None
        y, lengths = rnn.pad_packed_sequence(layer(packed)[0], True, total_length=total)
        return y.tanh() / lengths[:, None, None]

    def make(length):
        x, lengths = batch(length)
        return x, lengths.tolist() if as_list else lengths

    assert misses_over_lengths(encode, make) <= 3


def test_the_ctc_loss():
    def loss(x, lengths):
        targets = torch.ones(4, 1, dtype=torch.long)
        return F.ctc_loss(x.log_softmax(-1).transpose(0, 1), targets, lengths, targets[:, 0])

    assert misses_over_lengths(loss, batch) == 2
