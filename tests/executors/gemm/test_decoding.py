import random

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.executors.gemm.support import (
    assert_near,
    check,
    claimed,
    force,
    kernels_of,
    laid_out,
    with_one_thread_and_three,
)
from tests.support import kernels
from thunderlab import ops


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    torch.manual_seed(0)
    force(monkeypatch)


def grown(query, past_keys, past_values, key, value, mask=None, causal=False):
    keys, values = ops.cat([past_keys, key], 2), ops.cat([past_values, value], 2)
    return ops.attention(query, keys, values, mask, causal, 0.2), keys, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@with_one_thread_and_three
def test_random_steps_write_the_longer_cache(dtype):
    choose = random.Random(6).choice
    for _ in range(20):
        batch, key_heads, sharing, queries = (choose([1, each]) for each in (2, 3, 4, 11))
        past, new = choose([1, 15, 256, 257, 700]), choose([1, 2, 260])
        depth, value_depth = choose([16, 64]), choose([16, 80])
        shapes = [(batch, key_heads * sharing, queries, depth)]
        shapes += [
            (batch, key_heads, n, size) for n in (past, new) for size in (depth, value_depth)
        ]
        tensors = [laid_out(shape, choose(["contiguous", "padded"]), dtype) for shape in shapes]
        if not (causal := choose([False, False, True])) and choose([False, True]):
            tensors.append(torch.randn(batch, 1, queries, past + new).to(dtype))
            tensors[-1][0, ..., : choose([1, 256, past + new])] = -torch.inf
        trace = check(lambda *values, causal=causal: grown(*values, causal=causal), *tensors)
        _, keys, values = trace.to_callable()(*tensors)
        assert torch.equal(keys, torch.cat(tensors[1:4:2], 2))
        assert torch.equal(values, torch.cat(tensors[2:5:2], 2))
        assert kernels_of(trace)[0].fault is None


def test_a_cache_that_is_read_or_overwritten_in_between_is_made_first():
    def read_between(query, past, new):
        keys, values = ops.cat([past, new], 2), ops.cat([new, past], 2)
        return keys * 2, ops.attention(query, keys, values, None, False, 0.2)

    def written_between(query, past, new):
        keys, values = ops.cat([past, new], 2), ops.cat([past, new], 2)
        ops.state.write(past, past * 2, False)
        return ops.attention(query, keys, values, None, False, 0.2)

    for function in (read_between, written_between):
        (kernel,) = kernels_of(claimed(function, *(torch.randn(1, 2, n, 16) for n in (1, 9, 1))))
        assert len(kernel.region.nodes) == 1


def repeated(x, times=3):
    batch, heads, rows, depth = x.shape
    return x[:, :, None].expand(batch, heads, times, rows, depth).reshape(batch, -1, rows, depth)


@pytest.mark.parametrize("repeat", [repeated, lambda x: x.repeat_interleave(3, 1)])
def test_one_kernel_makes_a_step_and_every_older_cache_stays_the_users(repeat):
    def step(query, new, cache):
        cache = [torch.cat([past, each], -2) for past, each in zip(cache, new, strict=True)]
        return F.scaled_dot_product_attention(query, *map(repeat, cache)), cache

    fast = thunderlab.jit(step, fallback=False)
    history = [[torch.randn(2, 2, 254, 32) for _ in range(2)]]
    for _ in range(5):
        inputs = torch.randn(2, 6, 1, 32), [torch.randn(2, 2, 1, 32) for _ in range(2)], history[-1]
        (result, cache), (expected, eager) = fast(*inputs), step(*inputs)
        assert_near(result, expected)
        for older in (each for pair in history for each in pair):
            older.add_(1)
        assert all(map(torch.equal, cache, eager)) and all(each.is_contiguous() for each in cache)
        assert len(kernels(fast, "gemm")) == 1 and not kernels(fast, "c")
        history.append(cache)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_repeated_heads_are_shared_in_training_unless_the_copy_is_seen(dropout):
    def attend(query, key, value, returns_copy):
        keys = repeated(key)
        result = F.scaled_dot_product_attention(query, keys, repeated(value), dropout_p=dropout)
        return result + keys if returns_copy else result

    for returns_copy in (False, True):
        fast, results = thunderlab.jit(attend, fallback=False), []
        tensors = [torch.randn(4, heads, 20, 8, requires_grad=True) for heads in (6, 2, 2)]
        for function in (fast, fast, attend):
            torch.manual_seed(1)
            result = function(*tensors, returns_copy)
            results.append([result, *torch.autograd.grad(result.square().sum(), tensors)])
        for ours, expected in zip(*results[1:], strict=True):
            assert_near(ours, expected, 2e-5)
        stages = [trace.stage for trace in thunderlab.last_traces(fast)]
        assert ("group heads" in stages) != returns_copy


def test_heads_that_are_tiled_are_not_grouped():
    def attend(query, key):
        keys, values = (key[:, None].expand(1, 3, 2, 9, 8).reshape(1, 6, 9, 8) for _ in range(2))
        return F.scaled_dot_product_attention(query, keys, values)

    tensors = torch.randn(1, 6, 9, 8), torch.randn(1, 2, 9, 8)
    assert_near(thunderlab.jit(attend, fallback=False)(*tensors), attend(*tensors))
