"""The kernel that updates inputs in place: eager's results, and nothing written on a failure."""

import random

import pytest
import torch

import thunderlab


def names(fast):
    return [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]


def compare(function, make_inputs, calls=3):
    """The final trace's operators, once results and inputs have matched eager's."""
    fast = thunderlab.jit(function, fallback=False)
    for seed in range(calls):
        outcomes = []
        for each in (fast, function):
            torch.manual_seed(seed)
            inputs = make_inputs()
            outcomes.append((each(*inputs), inputs))
        torch.testing.assert_close(*outcomes, equal_nan=True)
    assert thunderlab.cache_hits(fast)
    return names(fast)


def pair(*shape):
    return lambda: (torch.randn(shape), torch.randn(shape))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def exchange(a, b):
    first, second = a * 2 + b, a - b
    a.copy_(second)
    b.copy_(first)


@pytest.mark.parametrize("shape", [(), (1,), (37,), (301, 257)])
@pytest.mark.parametrize("function", [swap, exchange, lambda a, b: b.lerp_(a.mul_(3), 0.25)])
def test_each_element_is_read_before_it_is_written(function, shape):
    assert compare(function, pair(*shape)) == ["c_update"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16, torch.uint8])
def test_dtypes_layouts_and_sizes_share_a_kernel(dtype):
    def update(image, matrix, flags, count):
        image.mul_(3).add_(count)
        matrix.copy_(torch.where(flags, matrix + 1, 2))
        flags.logical_not_()
        count += 1

    def inputs():
        image = (torch.rand(2, 3, 4, 5) * 9).to(dtype, memory_format=torch.channels_last)
        return image, torch.randn(5, 7).T, (torch.rand(5, 7) < 0.5).T, torch.tensor(2)

    assert compare(update, inputs) == ["c_update"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.add_(a.T * 1),
        lambda a, b: (b.add_(a.T), a.mul_(2)),
        lambda a, b: (b.add_(a[1, 2]), a.mul_(2)),
        lambda a, b: (a.sub_(a.mean(0)), b.mul_(2)),
        lambda a, b: (a + b, a.mul_(2).sum(), b.add_(a)),
        lambda a, b: (a[1:].add_(1), b.add_(a)),
        lambda a, b: (a.mul_(1e7).sin_(), b.zero_()),
    ],
)
def test_other_readers_see_the_right_contents(function):
    compare(function, pair(9, 9))


def test_inputs_that_share_memory():
    def overlapping():
        base = torch.randn(100)
        return base[:90], base[10:], torch.randn(90)

    assert "c_update" in compare(lambda a, b, c: (c.add_(b), a.mul_(2)), overlapping)


def test_a_failed_check_has_written_nothing():
    def step(x, count):
        count += 1
        x.mul_(2)
        x.add_(1 if count.item() > 3 else -1)

    fast = thunderlab.jit(step, fallback=False)
    ours, theirs = ((torch.ones(5), torch.zeros(())) for _ in range(2))
    for _ in range(6):
        fast(*ours), step(*theirs)
        torch.testing.assert_close(ours, theirs)
        assert names(fast) == ["c_update"]
    assert thunderlab.cache_misses(fast) == 2


def test_an_error_leaves_eagers_writes():
    def step(x, y, index):
        x.add_(1)
        picked = x[index]
        y.mul_(2)
        return picked

    fast, x, y = thunderlab.jit(step), torch.zeros(4), torch.ones(4)
    fast(x, y, torch.tensor([1]))
    assert "c_update" in names(fast)
    with pytest.raises(IndexError):
        fast(x, y, torch.tensor([4]))
    assert (x.tolist(), y.tolist()) == ([2] * 4, [2] * 4)


def test_autograd_notices_the_write():
    weight = torch.ones(3, requires_grad=True)
    fast = thunderlab.jit(torch.no_grad()(lambda: weight.mul_(2)), fallback=False)
    for _ in range(2):
        loss = (weight * weight).sum()
        fast()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert names(fast) == ["c_update"]


def test_a_tensor_in_another_layout_is_not_misread():
    fast = thunderlab.jit(lambda a, b: a.add_(b), fallback=False)
    fast(*pair(4, 4)())
    (node,) = thunderlab.last_traces(fast)[-1].nodes
    for transposed in (None, 0, 1):
        a, b = (x.T if at == transposed else x for at, x in enumerate(pair(4, 4)()))
        expected = a + b
        node.op.run(a, b)
        assert torch.equal(a, expected)


STATEMENTS = [
    lambda a, b, c: a.add_(b * c),
    lambda a, b, c: a.copy_(b + 0),
    lambda a, b, c: a.mul_(0.5).sub_(b.T * 1),
    lambda a, b, c: a.add_(b.sum() * 0.1),
    lambda a, b, c: a.add_(b[0, 1] * 1),
    lambda a, b, c: a[0].add_(b[1] * c[2]),
    lambda a, b, c: a.copy_(torch.maximum(b, c).tanh()),
    lambda a, b, c: a.fill_(2),
    lambda a, b, c: a * b,
    lambda a, b, c: (a @ b).mul_(0.1),
]


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_sequences_of_writes(seeds):
    in_place = 0
    for seed in seeds:
        choose = random.Random(seed).choice
        steps = [(choose(STATEMENTS), [choose(range(4)) for _ in range(3)]) for _ in range(5)]

        def program(*tensors, steps=steps):
            return [statement(*(tensors[at] for at in picks)) for statement, picks in steps]

        in_place += "c_update" in compare(program, lambda: (*pair(5, 5)(), *pair(5, 5)()), calls=2)
    assert in_place > len(seeds) / 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch._foreach_add([a, b], [b, a], alpha=2),
        lambda a, b: torch._foreach_mul_([a, b], a.sum()),
        lambda a, b: torch._foreach_addcdiv_([a, b], [b, a], [a + 9, b + 9], [2.0, 3]),
        lambda a, b: torch._foreach_lerp((a, b), (b, a), [0.2, 0.7]),
        lambda a, b: torch._foreach_maximum_([a], [b / 0 * (a > 0)]),
        lambda a, b: torch._foreach_norm([a, b]),
        lambda a, b: torch._foreach_zero_([a, b]),
    ],
)
def test_foreach_functions_are_fused(function):
    assert not any("foreach" in name for name in compare(function, pair(3, 5)))


def test_foreach_functions_raise_as_in_eager():
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="same number of tensors"):
        thunderlab.jit(lambda x: torch._foreach_add_([x, x], [x]))(x)
    assert x.tolist() == [1, 1, 1]
