import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.executors.gemm.support import (
    assert_near,
    claimed,
    force,
    kernels_of,
    laid_out,
    with_one_thread_and_three,
)
from tests.support import kernels
from thunderlab import ops
from thunderlab.executors.gemm import bernoulli


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


def labels(fast, backward=False):
    found = kernels(fast, "gemm", backward)
    assert not any(kernel.fault for kernel in found)
    return [kernel.name.split("_")[1] for kernel in found]


def step(function, tensors, seed):
    """The result, the gradients and the generator's state afterwards."""
    torch.manual_seed(seed)
    torch.rand(seed)
    result = function(*tensors)
    leaves = [each for each in tensors if each.requires_grad]
    grads = torch.autograd.grad(result, leaves, torch.randn_like(result)) if leaves else ()
    return [result, *grads], torch.get_rng_state()


def assert_same_step(fast, function, tensors, seed, tolerance=2e-5):
    (ours, our_state), (eager, state) = (step(each, tensors, seed) for each in (fast, function))
    assert torch.equal(our_state, state)
    for result, expected in zip(ours, eager, strict=True):
        assert result.dtype is expected.dtype
        assert_near(result, expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_the_draws_are_torchs_from_any_place_in_its_stream(dtype, p):
    def draw(x):
        return torch.empty_like(x).bernoulli_(p), torch.bernoulli(x, p)

    fast, x = thunderlab.jit(draw, fallback=False), torch.zeros(67, 78, dtype=dtype).T
    for drawn in (0, 1, 311, 622, 623, 624, 625):
        torch.manual_seed(drawn)
        torch.rand(drawn), torch.randn(drawn % 2)  # The latter leaves a number waiting.
        before = torch.get_rng_state()
        ours, our_state = fast(x), torch.get_rng_state()
        torch.set_rng_state(before)
        assert all(map(torch.equal, ours, draw(x)))
        assert torch.equal(our_state, torch.get_rng_state())
    assert labels(fast) == ["bernoulli"] * 2


def test_a_number_right_at_the_bound():
    def draw(x, p):
        return torch.empty_like(x).bernoulli_(p)

    x = torch.zeros(bernoulli.MIN_DRAWS)
    torch.manual_seed(5)
    first = torch.rand(1, dtype=torch.float64).item()
    for p, expected in [(first, 0), (first + 2**-53, 1)]:
        fast = thunderlab.jit(draw, fallback=False)
        fast(x, p)
        torch.manual_seed(5)
        assert fast(x, p)[0] == expected and labels(fast) == ["bernoulli"]


def test_dropout_in_training_at_changing_sizes():
    def function(x):
        return F.dropout(F.dropout(x.T, 0.2) * 2, 0.5)

    fast = thunderlab.jit(function, fallback=False)
    for seed, rows in enumerate([90, 90, 131, 3, 200]):
        assert_same_step(fast, function, [torch.randn(rows, 50, requires_grad=True)], seed)
    regions = [each.region for each in kernels(fast, "gemm")]
    assert [(each.inputs, each.outputs[0].dtype) for each in regions] == [((), torch.bool)] * 2


def test_a_generator_of_the_users_and_another_build_of_torch_are_left_to_torch(monkeypatch):
    generator, x = torch.Generator(), torch.zeros(5000)
    own = thunderlab.jit(lambda x: x.bernoulli(0.5, generator=generator), fallback=False)
    own(x)
    monkeypatch.setattr(bernoulli, "draws_as_torch", lambda library: False)
    other = thunderlab.jit(lambda x: x.bernoulli(0.5), fallback=False)
    other(x)
    assert not labels(own) and not labels(other)


def test_threads_that_draw_at_once_use_each_number_once():
    def draw(x):
        return x.bernoulli(0.5)

    fast, x, rounds = thunderlab.jit(draw, fallback=False), torch.zeros(50_000), 20
    fast(x), fast(x)
    torch.manual_seed(3)
    with ThreadPoolExecutor(3) as pool:
        calls = [fast, draw, fast] * rounds
        at_once = list(pool.map(lambda call: call(x).numpy().tobytes(), calls))
    torch.manual_seed(3)
    assert sorted(at_once) == sorted(draw(x).numpy().tobytes() for _ in calls)
    assert labels(fast) == ["bernoulli"]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@with_one_thread_and_three
def test_random_attention_with_dropout_or_a_learnt_bias(dtype, tolerance):
    choose = random.Random(4).choice
    for _ in range(25):
        batch, key_heads, group = choose([1, 2]), choose([1, 2]), choose([1, 3])
        queries, keys, depth = choose([1, 7, 65, 150]), choose([2, 9, 67, 200]), choose([5, 16, 80])
        scores = (batch, key_heads * group, queries, keys)
        shapes = [(*scores[:3], depth)] * 2 + [(batch, key_heads, keys, depth)] * 2
        shapes.append(tuple(choose([1, size, size]) for size in scores))
        tensors = [laid_out(each, choose(["padded", "transposed"]), dtype) for each in shapes]
        tensors[4].masked_fill_(torch.rand(shapes[4]) < 0.3, -torch.inf)
        causal, keep = choose([False, True]), choose([1.0, 0.8, 0.3])
        kept = torch.rand(scores) < keep

        def both(grad, q, k, v, mask, kept, causal=causal, keep=keep):
            settings = (mask, causal, 0.3, kept if keep < 1 else None, keep)
            result, totals = ops.attention_forward(q, k, v, *settings)
            return result, ops.attention_backward(grad, q, k, v, result, totals, *settings, True)

        trace = claimed(both, *tensors, kept)
        results = trace.to_callable()(*tensors, kept)
        assert [each.fault for each in kernels_of(trace)] == [None, None]
        grad, q, k, v, mask = (each.double().requires_grad_() for each in tensors)
        bias = mask + torch.full(scores, -torch.inf if causal else 0.0).triu(1)
        keys, values = (each.repeat_interleave(group, 1) for each in (k, v))
        weights = torch.ops.aten._safe_softmax(q @ keys.mT * 0.3 + bias, -1)
        exact = (weights * kept / keep) @ values
        expected = (exact, *torch.autograd.grad(exact, (q, k, v, bias), grad))
        size = max(each.abs().max().item() for each in expected)
        for result, each in zip(results, expected, strict=True):
            torch.testing.assert_close(result.double(), each, rtol=0, atol=tolerance * size)


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, 0.25, mask is None, enable_gqa=True)


def operands(length, dtype=torch.float32):
    return [torch.randn(2, n, length, 16, dtype=dtype, requires_grad=True) for n in (4, 2, 2)]


@pytest.mark.parametrize("executors", [("gemm", "c"), ()])
@pytest.mark.parametrize("mask", ["causal", "bool", "learnt", "finite"])
def test_attention_with_dropout_follows_eager(mask, executors):
    fast = thunderlab.jit(attend, executors=executors, fallback=False)
    for seed, length in enumerate([70, 70, 33, 101]):
        hidden = torch.rand(length, length) < 0.3
        hidden[2] = True
        masks = {
            "causal": [],
            "bool": [~hidden],
            "learnt": [torch.randn(4, length, length, requires_grad=True)],
            "finite": [hidden * -1e9],
        }
        assert_same_step(fast, attend, operands(length) + masks[mask], seed)
    if executors:
        assert labels(fast) == ["bernoulli", "attention"] and labels(fast, True) == ["attention"]


@pytest.mark.parametrize("executors", [("gemm", "c"), ()])
@pytest.mark.parametrize("reason", ["a mask for each head", "transposed keys"])
def test_a_row_under_a_finite_mask_where_eager_takes_matmuls(reason, executors):
    def masked(q, k, v, mask):
        if reason == "transposed keys":
            k, mask = k.mT.contiguous().mT, mask[0]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    fast = thunderlab.jit(masked, executors=executors, fallback=False)
    for seed, length in enumerate([30, 30, 71]):
        mask = torch.randn(4, length, length)
        mask[:, 2] = torch.finfo(mask.dtype).min
        assert_same_step(fast, masked, [*operands(length), mask], seed)
    if executors:
        assert labels(fast) == labels(fast, True) == ["attention"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_attention_with_dropout_in_other_types(dtype):
    fast = thunderlab.jit(attend, fallback=False)
    for seed in range(2):
        assert_same_step(fast, attend, operands(40, dtype), seed, max(torch.finfo(dtype).eps, 1e-9))
    assert ("attention" in labels(fast)) == (dtype is not torch.float64)


def penalised(function):
    def with_penalty(*tensors):
        result = function(*tensors)
        (grad,) = torch.autograd.grad(result.square().sum(), tensors[0], create_graph=True)
        return result + grad

    return with_penalty


def test_second_derivatives_and_checkpoints_meet_the_same_mask():
    def checkpointed(*tensors):
        return checkpoint(attend, *tensors, use_reentrant=False)

    for fast, function in [
        (penalised(thunderlab.jit(attend, fallback=False)), penalised(attend)),
        (thunderlab.jit(penalised(attend), fallback=False), penalised(attend)),
        (thunderlab.jit(checkpointed, fallback=False), checkpointed),
    ]:
        for seed in range(2):
            assert_same_step(fast, function, operands(30), seed, 1e-4)
