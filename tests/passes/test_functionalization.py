import pytest
import torch

import thunderlab
from tests.passes.helpers import agree, leaf, operators, stage

VIEWS = {
    "reshape": lambda x: x.view(-1),
    "column": lambda x: x.T[1],
    "stepped": lambda x: x[1:, ::2],
    "diagonal": lambda x: x.diagonal(1),
    "row of an expansion": lambda x: x.expand(2, 4, 4)[1, 2],
    "one of overlapping windows": lambda x: x.unfold(1, 2, 1)[:, 1],
    "window": lambda x: x.as_strided((2, 2), (1, 5), 2),
}


@pytest.mark.parametrize("executors", [None, ["torch"]])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_reaches_the_base_and_its_other_views(view, executors):
    def function(x, y):
        base = x * 2
        earlier, target = base[:, 1:], view(base)
        before = earlier + 0
        target.add_(y)
        base.mul_(3)
        return base, before, earlier.sin(), target.cos()

    fast = agree(function, lambda: (leaf(4, 4), leaf()), executors=executors)
    assert "write" in operators(stage(fast, "captured"))
    assert "write" not in operators(stage(fast, "pure values"))


def test_what_is_overwritten_gets_zeros_rather_than_no_gradient():
    def function(x, y, z):
        return (x * 2).fill_(1), (y * 2).copy_(z)

    agree(function, lambda: (leaf(3), leaf(3), leaf(3)))


@pytest.mark.parametrize("rows", [(0, 1, 2, 3), (3, 1), (2, 0, 2)], ids=str)
def test_writes_to_separate_rows_become_one_cat(rows):
    def function(x, y):
        out = x * 2
        for step, row in enumerate(rows):
            out[row] = y.sin() + step
        return out

    fast = agree(function, lambda: (leaf(4, 3), leaf(3)))
    stages = [trace.stage for trace in thunderlab.last_traces(fast)]
    assert ("join slice writes" in stages) == (len(set(rows)) == len(rows))


def test_a_write_through_another_dtype():
    def function(x):
        y = x + 1
        y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y

    agree(function, lambda: (torch.randn(5),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("part", [lambda v: v[1], lambda v: v[:, ::2], torch.diagonal])
def test_a_write_to_part_of_a_dtype_view(dtype, part):
    def function(x):
        y = x + 1
        part(y.view(dtype)).zero_()
        return y[1:] * 2

    agree(function, lambda: (torch.randn(4, 4),), executors=["torch"])


def test_a_write_that_autograd_does_not_see_keeps_the_gradient_path():
    def function(x, y):
        hidden = x * 3
        with torch.no_grad():
            hidden[1:].mul_(y[1:])
        return hidden.square()

    agree(function, lambda: (leaf(4), leaf(4)))


def test_writes_to_inputs_do_not_clobber_each_other_or_the_results():
    def swap(x, y):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        return old, x * 1

    fast = agree(swap, lambda: (torch.randn(3), torch.randn(3)))
    assert operators(stage(fast, "separate outputs"))[-2:] == ["write", "write"]


@pytest.mark.parametrize("use", [torch.mul, torch.atan2], ids=["known", "opaque"])
def test_the_backward_pass_sees_an_input_as_it_was_before_the_write(use):
    def function(x, state):
        result = use(x, state.clone())
        state.add_(1)
        return result

    agree(function, lambda: (leaf(3), torch.randn(3)))


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: (x, x[1:3]),
        lambda x: (x[:3], x[2:]),
        lambda x: (x, x.T),
        lambda x: (x[::2], x[1::2]),
        lambda x: (x[:, 0], x[0]),
    ],
)
def test_overlapping_inputs(parts):
    def function(a, b):
        a.add_(1)
        middle = b.sum()
        b.mul_(2)
        return middle, a + 0

    agree(function, lambda: parts(torch.randn(4, 4)))


def test_a_failed_check_has_written_nothing():
    def function(x, cache):
        cache[:1] = x.sum()
        x.add_(1)
        return x * 2 if x.sum() > 0 else x * 3

    fast = thunderlab.jit(function, fallback=False)
    for start in (5.0, -5.0, 5.0, -5.0):
        ours, theirs = ((torch.full((2,), start), torch.zeros(3)) for _ in range(2))
        torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs))
    assert "update_in_place" not in operators(thunderlab.last_traces(fast)[-1])


@pytest.mark.parametrize(
    "store",
    [
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda cache, at, new: cache.__setitem__((slice(None), at), new),
        lambda cache, at, new: cache[:, 2:4].copy_(new),
        lambda cache, at, new: cache[1, 2:4].copy_(new[0]),
    ],
)
def test_a_cache_is_updated_in_place(store):
    def step(cache, at, new):
        row = cache[1]
        store(cache, at, new * 2)
        return cache.sum(1), row + 1, cache.clone()

    fast = agree(step, lambda: (torch.randn(2, 8), torch.randperm(8)[:2], torch.randn(2, 2)))
    names = operators(thunderlab.last_traces(fast)[-1])
    assert "update_in_place" in names
    assert "write" not in names


def test_a_write_waits_if_the_old_contents_are_read():
    def step(cache, new):
        before = cache.sin()
        cache[:2] = new
        return before + cache

    fast = agree(step, lambda: (torch.randn(8), torch.randn(2)))
    assert "update_in_place" not in operators(thunderlab.last_traces(fast)[-1])


@pytest.mark.parametrize("executors", [None, ["torch"]])
@pytest.mark.parametrize("grad", [False, True])
def test_results_are_fresh_and_distinct(executors, grad):
    def function(x):
        y = x.sin()
        same = x.clone(), x * 1, y, y.clone(), x.sin(), y.T.clone(), y[1:].clone()
        return (*same, torch.ones(2, 3), torch.ones(2, 3), x @ x.T)

    fast = thunderlab.jit(function, executors=executors, fallback=False)
    held = []
    for _ in range(3):
        x = torch.randn(2, 3, requires_grad=grad)
        results, expected = fast(x), function(x)
        held += [x, *results]
        for result, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(result, wanted, check_stride=True)
            assert result._base is None
            result.add_(1)
    assert len({tensor.untyped_storage().data_ptr() for tensor in held}) == len(held)


@pytest.mark.parametrize(
    "windows", [lambda x: x.unfold(-1, 2, 1), lambda x: x.as_strided((3, 3), (1, 1))]
)
@pytest.mark.parametrize("is_input", [True, False])
def test_a_write_to_overlapping_windows_is_left_to_eager(windows, is_input):
    def function(x):
        y = x if is_input else x * 2
        windows(y).add_(1)
        return y

    fast = thunderlab.jit(function)
    for width in (2, 5, 6):
        x = torch.randn(4, width)
        assert torch.equal(fast(x.clone()), function(x.clone()))
    with pytest.raises(RuntimeError, match="windows overlap"):
        thunderlab.jit(function, fallback=False)(x)
