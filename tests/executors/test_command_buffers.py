"""Small kernels and matmuls in one C call: the same bits as one by one, and eager's errors."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from tests.fuzz.surroundings import early_command_buffers
from tests.store.round_trips import run_pickled_copies
from tests.support import assert_same, kernels
from tests.training.steps import follows_eager, mlp
from thunderlab import ops
from thunderlab.executors.command_buffers import buffer, commands
from thunderlab.executors.gemm import executor, tuning


@pytest.fixture(autouse=True)
def made():
    with early_command_buffers() as found:
        yield found


def names(made):
    return [node.op.name for each in made if each.agrees for node in each.region.nodes]


def compare(function, *shapes):
    fast = thunderlab.jit(function, fallback=False)
    for _ in range(4):
        inputs = [torch.randn(shape) for shape in shapes]
        ours, theirs = fast(*inputs), function(*inputs)
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    return fast


@pytest.mark.parametrize("sizes", [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1)])
def test_matmuls_read_through_views(made, sizes):
    def products(x, flipped, w, b):
        wide = torch.stack([b, -b], 1)
        return (
            F.linear(x[0], w, wide[:, 1]),
            F.linear(x, w, b),
            flipped.T @ w.T,
            F.linear(x[1, -1:], w),
        )

    rows, depth, columns = sizes
    compare(products, (2, rows, depth), (depth, rows), (columns, depth), (columns,))
    assert len(made) == 1 and names(made).count("linear") >= 3


def test_what_blas_cannot_read_is_left_to_torch(made):
    def products(x, w):
        strided = (x.tanh() @ w)[::2, ::2] @ w[:3]
        return (strided.exp() @ w).double() @ w.double()

    compare(products, (6, 6), (6, 6))
    assert names(made).count("matmul") == 2


def test_results_keep_their_bits_and_their_own_memory(made):
    def layer(x, w):
        hidden = (x @ w).tanh()
        return hidden, hidden.T[1:], (hidden @ w).softmax(-1)

    x, w = torch.randn(2, 8, 8)
    fast = thunderlab.jit(layer, fallback=False)
    first, *later = (fast(x, w) for _ in range(4))
    fast(-x, w)
    assert names(made)
    for results in later:
        assert_same(results, first, rtol=0, atol=0)
        assert results[1]._base is results[0]
        assert results[2].untyped_storage().nbytes() == results[2].nbytes


def test_kernels_that_differ_in_their_numbers_get_their_own(made):
    def steps(x, w):
        for step in range(2, 6):
            x = ((x @ w) * (0.1 * step) + (x > 0) * step).tanh() - 1 / step
        return x

    compare(steps, (4, 4), (4, 4))
    assert len(made) == 1 and len(names(made)) == 8


@pytest.mark.parametrize("is_stored", [False, True])
def test_gemm_kernels_join(made, monkeypatch, is_stored):
    if is_stored:
        run_pickled_copies(monkeypatch)
    monkeypatch.setattr(tuning, "fastest", lambda *_: tuning.Provider.OWN)
    monkeypatch.setitem(executor.MIN_FOR_EPILOGUE, ops.linear, 1)
    shapes = (48, 64), (64, 64), (64,)
    fast = compare(lambda x, w, b: F.linear(F.linear(x, w, b).tanh(), w.T), *shapes)
    assert {each.name for each in kernels(fast, "gemm")} <= set(names(made))
    assert kernels(fast, "gemm")


def test_a_bad_index_raises_eagers_error_and_changes_nothing(made):
    def lookup(table, at, w, count):
        result = (table[at] * 2) @ w
        count += 1
        return result

    fast, table, count = thunderlab.jit(lookup), torch.randn(4, 4), torch.zeros(())
    for at in range(4):
        fast(table, torch.tensor([at, 0]), table, count)
    assert names(made)
    with pytest.raises(IndexError):
        fast(table, torch.tensor([4, 0]), table, count)
    assert count == 4


def test_a_buffer_with_other_bits_is_not_used(made, monkeypatch):
    def transposing(matrix, for_blas=commands._Matrix.for_blas):
        return for_blas(matrix.transposed())

    monkeypatch.setattr(commands._Matrix, "for_blas", transposing)
    compare(lambda x, w: (x @ w).tanh(), (4, 4), (4, 4))
    assert [each.agrees for each in made] == [False]


@pytest.mark.parametrize(
    "seed", [torch.ones_like, lambda y: y.new_ones(()).expand_as(y), lambda y: y.T.contiguous().T]
)
def test_a_backward_pass_takes_gradients_in_any_layout(made, seed):
    model = mlp()
    fast = thunderlab.jit(model, fallback=False)
    for call in range(5):
        x = torch.randn(6, 4)
        ours, theirs = fast(x), model(x)
        given = seed(theirs.detach()) if call > 2 else torch.randn(6, 3)
        gradients = [torch.autograd.grad(y, [*model.parameters()], given) for y in (ours, theirs)]
        assert_same(*gradients)
    assert [each.agrees for each in made] == [True, True]


def test_a_step_with_second_derivatives(made):
    def make(jit):
        model = mlp(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        @jit
        def train(points):
            optimizer.zero_grad()
            points = points.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
            (loss := (slope.square().sum(1) + model(points)[:, 0]).mean()).backward()
            optimizer.step()
            return loss

        return lambda: (train(torch.rand(9, 2)), model, optimizer)

    follows_eager(make, calls=6, executors=None)
    assert made and all(each.agrees for each in made)


def test_threads_share_no_scratch_memory(made):
    model = nn.Sequential(mlp(4, 8), mlp(8, 3)).requires_grad_(False)
    fast, inputs, wrong = thunderlab.jit(copy.deepcopy(model)), torch.randn(3, 512, 4), []
    expected = [fast(x) for x in inputs]

    def work(at):
        wrong.extend(at for _ in range(50) if not torch.equal(fast(inputs[at]), expected[at]))

    threads = [threading.Thread(target=work, args=(at,)) for at in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert names(made) and not wrong


def test_scratch_memory_is_reused(made, monkeypatch):
    sizes, program_for = [], buffer._program_for

    def noting(*args):
        sizes.append((found := program_for(*args))[1])
        return found

    def deep(x, w):
        for _ in range(8):
            x = (x @ w).tanh()
        return x

    monkeypatch.setattr(buffer, "_program_for", noting)
    compare(deep, (16, 4), (4, 4))
    assert len(names(made)) == 16 and sizes == [2 * 16 * 4 * 4]


STATEMENTS = [
    lambda a, b: a @ b,
    lambda a, b: a.T @ b.T,
    lambda a, b: F.linear(a, b, a[2]),
    lambda a, b: (a * b).tanh(),
    lambda a, b: a.T,
    lambda a, b: a[:, 1:] @ b[:-1],
    lambda a, b: a.T.reshape(2, 8).reshape(4, 4) @ b,
    lambda a, b: a.cumsum(0),
    lambda a, b: torch.ones(4, 4) @ a,
    lambda a, b: a[1].expand(4, 4) @ b,
]


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_programs(made, seeds):
    for seed in seeds:
        choose = random.Random(seed).choice
        steps = [
            (choose(STATEMENTS), choose(range(1, 3)), choose(range(at + 2))) for at in range(8)
        ]
        results = [choose(range(2, 9)), -1]

        def program(*values, steps=steps, results=results):
            values = [each * 0.3 for each in values]
            for statement, back, other in steps:
                values.append(statement(values[-back], values[other]))
            return [values[at] for at in results]

        compare(program, (4, 4), (4, 4))
    assert len(made) >= len(seeds) and all(each.agrees for each in made)
