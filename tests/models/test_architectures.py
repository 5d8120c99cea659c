import copy

import pytest
import torch

import thunderlab
from tests.closeness import assert_gradients_close, peak_of
from tests.models.architectures import ARCHITECTURES
from tests.support import kernels
from thunderlab.report.document.coverage import coverage

QUICK = ("gpt2", "llama")
NAMES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]


def step(model, inputs, seed):
    """Dropout is on, so the compiled model has to draw eager's numbers too."""
    torch.manual_seed(seed)
    model.zero_grad()
    first = model(**inputs)[0]
    if first.requires_grad:
        # The mean square of a normalised output is constant, and would have no gradient.
        first.backward(torch.randn_like(first, memory_format=torch.contiguous_format))
    grads = {name: p.grad for name, p in model.named_parameters()}
    return first, grads, dict(model.named_buffers())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * peak_of(expected))


def assert_same_step(fast, model, inputs, seed):
    with torch.set_grad_enabled(model.training):
        ours, theirs = step(fast, inputs, seed), step(model, inputs, seed)
    assert_close(ours[0], theirs[0])
    assert ours[1].keys() == theirs[1].keys()
    assert_gradients_close(ours[1].values(), theirs[1].values(), assert_close)
    torch.testing.assert_close(ours[2], theirs[2], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", NAMES)
def test_whole_model_matches_eager(name, training):
    model, make_inputs = ARCHITECTURES[name]()
    model.train(training)
    fast = thunderlab.jit(copy.deepcopy(model), fallback=False)
    for call in range(3):
        assert_same_step(fast, model, make_inputs(), call)
    assert thunderlab.cache_hits(fast) >= 1
    assert coverage(thunderlab.last_traces(fast)).fused_share >= (0.9 if name in QUICK else 0.5)
    assert not training or kernels(fast, backward=True)


def resized(inputs, batch, length):
    """Tokens get a new length too."""
    rows = {key: x[torch.arange(batch) % len(x)] for key, x in inputs.items()}
    if "input_ids" not in inputs:
        return rows
    columns = torch.arange(length) * 10 // length
    return {key: x[:, columns].contiguous() for key, x in rows.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in ARCHITECTURES if n not in ("mamba", "wav2vec2")])
def test_one_compilation_serves_other_shapes(name):
    """Mamba loops over its tokens, and wav2vec2 skips layers at random."""
    model, make_inputs = ARCHITECTURES[name]()
    model.train()(**make_inputs())  # A classifier's first call changes its configuration.
    fast = thunderlab.jit(copy.deepcopy(model), fallback=False, dynamic=True)
    for call, (batch, length) in enumerate([(3, 13), (2, 11), (5, 18), (4, 12)]):
        assert_same_step(fast, model, resized(make_inputs(), batch, length), call)
    assert thunderlab.cache_misses(fast) == 1 and kernels(fast, backward=True)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt2", "bert"))]
)
def test_fifty_shapes_take_at_most_four_compilations(name, training):
    model, make_inputs = ARCHITECTURES[name]()
    fast = thunderlab.jit(copy.deepcopy(model.train(training)), fallback=False)
    pairs = [(batch, length) for batch in (1, 2, 3, 4, 8) for length in range(3, 43, 4)]
    for call, position in enumerate(torch.randperm(50).tolist()):
        inputs = make_inputs()
        inputs["attention_mask"][0, -3:] = 0
        assert_same_step(fast, model, resized(inputs, *pairs[position]), call)
    assert thunderlab.cache_misses(fast) <= 4 and kernels(fast, backward=training)
