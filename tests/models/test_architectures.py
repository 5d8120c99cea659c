import copy

import pytest
import torch

import thunderlab
from tests.models.architectures import ARCHITECTURES
from tests.support import kernels
from thunderlab.report.coverage import coverage

QUICK = ("gpt2", "llama")
NAMES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]


def step(model, inputs, seed):
    """Dropout is on, so the compiled model has to draw eager's numbers too."""
    torch.manual_seed(seed)
    model.zero_grad()
    first = model(**inputs)[0]
    if first.requires_grad:
        first.square().mean().backward()
    grads = {name: p.grad for name, p in model.named_parameters()}
    return first, grads, dict(model.named_buffers())


def assert_close_at_scale(actual, expected, scale):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * scale)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", NAMES)
def test_whole_model_matches_eager(name, training):
    model, make_inputs = ARCHITECTURES[name]()
    model.train(training)
    fast = thunderlab.jit(copy.deepcopy(model), fallback=False)
    for call in range(3):
        inputs = make_inputs()
        with torch.set_grad_enabled(training):
            ours, theirs = step(fast, inputs, call), step(model, inputs, call)
        assert_close_at_scale(ours[0], theirs[0], theirs[0].abs().max().item())
        largest = max(
            (g.abs().max().item() for g in theirs[1].values() if g is not None), default=0
        )
        assert_close_at_scale(ours[1], theirs[1], largest)
        assert_close_at_scale(ours[2], theirs[2], 1)
    assert thunderlab.cache_hits(fast) >= 1
    assert coverage(thunderlab.last_traces(fast)).fused_share >= (0.9 if name in QUICK else 0.5)
    assert not training or kernels(fast, backward=True)
