"""No optimisation may hold much more than eager. The limits are scaled down for small tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.support import assert_matches_eager, assert_same, kernels
from thunderlab.executors.c.in_place import blocks
from thunderlab.ir import Kind
from thunderlab.passes import liveness
from thunderlab.passes.functionalization import partial_writes


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(liveness, "_SPARE_BYTES", 1024)
    monkeypatch.setattr(blocks, "_LARGE", 4096)
    monkeypatch.setattr(partial_writes, "_LARGE_INPUT", 4096)
    monkeypatch.setattr(partial_writes, "_LARGE_BUFFER", 4096)


def peak(trace):
    """The most bytes that a final trace has made and not freed."""
    live, most = {}, 0
    owners = liveness.Liveness(trace).owners
    for node in trace.nodes:
        if node.op.kind is Kind.FREE:
            for value in node.inputs:
                live.pop(value, None)
        elif node.op.name != "laid_out":
            live.update((x, owners[x]) for x in node.outputs if owners[x] not in trace.inputs)
        most = max(most, sum(map(liveness.bytes_of, set(live.values()))))
    return most


def names(fast):
    return [node.op.name for node in thunderlab.last_traces(fast)[-1].nodes]


CHUNKS, PRODUCT = 12, 16 * 128 * 4


def chunked_loss(x, w):
    labels = torch.arange(x.shape[1])
    return sum(F.cross_entropy(part @ w, labels) for part in x.unbind())


def running_total(x, w):
    return sum(part @ w for part in x.unbind())


def stacked_maxima(x, w):
    return torch.stack([(part @ w).amax(-1) for part in x.unbind()])


def scaled_copies(x, w):
    wide = x[0] @ w
    return sum(((wide * step) @ w.T).sum() for step in range(2, CHUNKS))


def two_passes(x, w):
    top = torch.stack([(part @ w).max() for part in x.unbind()]).max()
    return sum(((part @ w) - top).exp().sum() for part in x.unbind())


@pytest.mark.parametrize(
    "loop", [chunked_loss, running_total, stacked_maxima, scaled_copies, two_passes]
)
def test_a_loop_keeps_few_of_its_products_alive(loop):
    calls = [(torch.randn(CHUNKS, 16, 4), torch.randn(4, 128)) for _ in range(2)]
    fast = thunderlab.jit(loop, fallback=False)
    for call in calls:
        assert_same(fast(*call), loop(*call), rtol=1e-4, atol=1e-3)
    assert kernels(fast)
    assert peak(thunderlab.last_traces(fast)[-1]) < 4.5 * PRODUCT


def test_so_does_one_whose_sizes_are_symbols():
    calls = [(torch.randn(CHUNKS, rows, 4), torch.randn(4, 128)) for rows in (8, 16, 21)]
    fast = assert_matches_eager(chunked_loss, *calls)
    assert thunderlab.cache_misses(fast) == 2
    assert peak(thunderlab.last_traces(fast)[-1]) < 4.5 * PRODUCT


def test_so_does_the_backward_pass_of_checkpointed_chunks():
    def chunk(part, w, b):
        return F.cross_entropy(F.linear(part, w, b), torch.arange(16))

    def loss(x, w, b):
        return sum(checkpoint(chunk, part, w, b, use_reentrant=False) for part in x.unbind())

    fast = thunderlab.jit(loss, fallback=False)
    for _ in range(2):
        inputs = [torch.randn(size).requires_grad_() for size in ((CHUNKS, 16, 16), (128, 16), 128)]
        ours, theirs = (torch.autograd.grad(each(*inputs), inputs) for each in (fast, loss))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    assert peak(thunderlab.last_traces(fast)[-1]) < 4.5 * PRODUCT
    assert peak(thunderlab.last_backward_traces(fast)[-1]) < 10 * PRODUCT


def test_a_gated_unit_is_still_one_kernel():
    def gated(x, w, v):
        return F.silu(x @ w) * (x @ v)

    fast = assert_matches_eager(gated, (torch.randn(16, 4), *torch.randn(2, 4, 128)))
    assert len(kernels(fast)) == 1


def normalise(x, row):
    x.sub_(x.mean(0)).div_(x.std(0))


def rescale_and_measure(x, row):
    return x.mul_(2).sum()


def subtract_the_first_row(x, row):
    x -= x[0].clone()


def track_and_centre(x, row):
    x.sub_(row).sin_()
    row.mul_(0.5)


def scale_most_columns(x, row):
    x[:, 2:] *= row[2:]


@pytest.mark.parametrize(
    "update",
    [normalise, rescale_and_measure, subtract_the_first_row, track_and_centre, scale_most_columns],
)
def test_an_elementwise_update_makes_no_whole_copy(update):
    calls = [(torch.rand(rows, 32) + 1, torch.randn(32)) for rows in (203, 203, 260, 7)]
    fast = thunderlab.jit(update, fallback=False)
    for x, row in calls:
        expected = x.clone(), row.clone()
        assert_same((fast(x, row), x, row), (update(*expected), *expected), rtol=1e-4, atol=1e-4)
        assert "c_block_update_0" in names(fast)
        assert peak(thunderlab.last_traces(fast)[-1]) < 203 * 32
    assert thunderlab.cache_misses(fast) == 2


def test_an_operand_that_overlaps_the_target_is_read_first():
    def centre(x, first):
        x.sub_(first.clone())

    fast = thunderlab.jit(centre, fallback=False)
    for x in torch.randn(2, 200, 32):
        expected = x - x[0]
        fast(x, x[0])
        assert_same(x, expected)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.normal_(2.0),
        lambda x: x.T.uniform_(),
        lambda x: x.cumsum_(0),
        torch.Tensor.erfinv_,
    ],
)
def test_an_opaque_update_that_ends_the_call_is_in_place(update):
    def step(x):
        before = x.sum(0)
        update(x)
        return before

    fast = assert_matches_eager(step, *[(torch.rand(64, 32),) for _ in range(3)])
    assert peak(thunderlab.last_traces(fast)[-1]) < 64 * 32 and "write" not in names(fast)


AT = torch.tensor([5, 1, 5])
PARTIAL_WRITES = {
    "accumulate": lambda x, new: x[3].add_(new[0]),
    "index_add": lambda x, new: x.index_add_(0, AT, new, alpha=2),
    "index_put in a layer": lambda x, new: x.view(2, -1, 32)[1].index_put_((AT[:2],), new[:2]),
    "index_fill": lambda x, new: x.index_fill_(-1, AT, 7.0),
    "scatter_add": lambda x, new: x.scatter_add_(0, AT[:, None].expand(3, 32), new),
    "shift": lambda x, new: (x[1:4].copy_(x[:3] + 0), x[0].copy_(new[0])),
    "renorm": lambda x, new: F.embedding(AT, x, max_norm=1.0),
}


@pytest.mark.parametrize("name", PARTIAL_WRITES)
def test_a_write_to_a_part_is_in_place_and_happens_once_if_a_check_fails(name):
    def step(x, new, flag):
        before = x.sum(0)
        PARTIAL_WRITES[name](x, new)
        after = x.sum(0) + before
        return after * 2 if flag else after

    flags = map(torch.tensor, (True, True, False, True, False))
    calls = [(torch.rand(64, 32), torch.rand(3, 32), flag) for flag in flags]
    fast = assert_matches_eager(step, *calls[:2])
    assert "update_input" in names(fast)
    assert peak(thunderlab.last_traces(fast)[-1]) < 64 * 32
    assert_matches_eager(step, *calls)


def test_an_error_after_a_partial_write_does_not_repeat_it():
    def count(totals, at, table, row):
        totals.index_add_(0, at, torch.ones(len(at)))
        return table[row] + totals.sum()

    fast, totals, table = thunderlab.jit(count), torch.zeros(2048), torch.ones(4)
    for _ in range(2):
        fast(totals, AT, table, torch.tensor([1]))
    assert "update_input" in names(fast)
    with pytest.raises(IndexError):
        fast(totals, AT, table, torch.tensor([9]))
    assert totals[:6].tolist() == [0, 3, 0, 0, 0, 6]


def test_what_was_read_before_a_partial_write_keeps_its_value():
    def swap(x, average, new):
        average.copy_(x[0] * 1)
        x[0] = new
        x[1] += 1
        return x.sum()

    assert_matches_eager(swap, *[(torch.rand(64, 32), *torch.rand(2, 32)) for _ in range(3)])


def test_an_embedding_with_a_largest_norm_trains_without_a_copy():
    plain, twin = (torch.nn.Embedding(256, 8, max_norm=1.0) for _ in range(2))
    twin.load_state_dict(plain.state_dict())
    fast = thunderlab.jit(twin, fallback=False)
    for tokens in torch.randint(256, (3, 5)):
        for each in (plain, fast):
            each(tokens).square().sum().backward()
        assert_same((twin.weight, twin.weight.grad), (plain.weight, plain.weight.grad))
    assert peak(thunderlab.last_traces(fast)[-1]) < 256 * 8


@pytest.mark.parametrize("is_given", [False, True])
def test_a_buffer_is_filled_piece_by_piece(is_given):
    def fill(x, w, given):
        out = given if is_given else torch.empty_like(given)
        for at in range(CHUNKS):
            out[at] = x[at] @ w
        return out

    shapes = (CHUNKS, 16, 4), (4, 128), (CHUNKS, 16, 128)
    fast = assert_matches_eager(fill, *[tuple(map(torch.randn, shapes)) for _ in range(2)])
    assert peak(thunderlab.last_traces(fast)[-1]) <= (2 if is_given else CHUNKS + 2) * PRODUCT


def test_large_moments_are_updated_by_the_kernel_that_reads_them():
    def update(weight, moment, grad):
        moment.lerp_(grad, 0.1)
        weight.sub_(moment, alpha=0.5)

    fast = assert_matches_eager(
        update, *([torch.randn(64, 64) for _ in range(3)] for _ in range(2))
    )
    assert len(kernels(fast)) == 1
    assert peak(thunderlab.last_traces(fast)[-1]) == 0
