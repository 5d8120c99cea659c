"""One rank of a large job, on torch's fake process group, which moves no data."""

import contextlib

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import thunderlab
from tests.support import kernels
from thunderlab.distributed.collectives import WAIT, communication

WIDTH, ROWS = 8, 2
_BEFORE_CHOICES = ("captured", "gradients", "decompose")


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gathered(x)

    @staticmethod
    def backward(ctx, grad):
        return scattered(grad)


class Scattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scattered(x)

    @staticmethod
    def backward(ctx, grad):
        return gathered(grad)


def gathered(x):
    whole = x.new_empty(x.shape[0] * dist.get_world_size(), x.shape[1])
    dist.all_gather_into_tensor(whole, x.contiguous())
    return whole


def scattered(x):
    part = x.new_empty(x.shape[0] // dist.get_world_size(), x.shape[1])
    dist.reduce_scatter_tensor(part, x.contiguous())
    return part


def sequence_parallel(x, up, down):
    loss = (Scattered.apply((Gathered.apply(x.sin()) @ up).tanh() @ down) + x).square().sum()
    total = loss.detach() * dist.get_rank()
    dist.all_reduce(total)
    return loss, total


@contextlib.contextmanager
def one_rank_of(size):
    dist.init_process_group("fake", store=FakeStore(), rank=size - 3, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def compiled_in_a_world_of(size):
    with one_rank_of(size):
        fast = thunderlab.jit(sequence_parallel, fallback=False)
        shapes = (ROWS, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)
        for _ in range(2):
            inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
            fast(*inputs)[0].backward()
        assert [each.grad.shape for each in inputs] == list(shapes)
    assert thunderlab.cache_hits(fast) == 1 and kernels(fast) and kernels(fast, backward=True)
    return fast


def waits(trace):
    found = [(communication(node), node) for node in trace.nodes if node.op is WAIT]
    return [(c.kind, c.group.size, c.bytes_sent, node.output.shape) for c, node in found]


def amount_of_work(fast):
    """What compile time goes on: guards and nodes. Later stages choose by the tensors' sizes."""
    stages = [each for each in thunderlab.last_traces(fast) if each.stage in _BEFORE_CHOICES]
    assert len(stages) == len(_BEFORE_CHOICES)
    prologue = str(thunderlab.last_prologue_traces(fast)[-1])
    return prologue.count("\n"), [len(stage.nodes) for stage in stages]


def test_the_trace_of_one_rank_in_1024_is_right_and_no_larger_than_in_8():
    fast, part = compiled_in_a_world_of(1024), ROWS * WIDTH * 4
    exchanges = [
        ("all_gather", 1024, part, (1024 * ROWS, WIDTH)),
        ("reduce_scatter", 1024, 1024 * part, (ROWS, WIDTH)),
    ]
    assert waits(thunderlab.last_traces(fast)[-1]) == [*exchanges, ("all_reduce", 1024, 4, ())]
    assert waits(thunderlab.last_backward_traces(fast)[-1]) == exchanges
    assert amount_of_work(fast) == amount_of_work(compiled_in_a_world_of(8))


def test_a_new_group_with_the_old_name_is_noticed():
    fast = thunderlab.jit(gathered, fallback=False)
    for size in (8, 8, 16):
        with one_rank_of(size):
            assert fast(torch.ones(ROWS, WIDTH)).shape == (size * ROWS, WIDTH)
    assert thunderlab.cache_misses(fast) == 3
