"""Each collective, compiled, gives eager's result and is one node of the trace."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import thunderlab
from tests.distributed.support import collectives_in, needs_functional_gradients, on_ranks
from tests.support import IS_TORCH_2_10, assert_matches_eager, assert_same, kernels
from thunderlab.distributed.collectives import WAIT, communication


def all_reduce(x):
    y = x.sin() + 1
    dist.all_reduce(y)
    return y.cos() * 2


def all_reduce_of_a_slice_of_an_input(x):
    dist.all_reduce(x[1:3], op=dist.ReduceOp.MAX)
    return x * 2


def asynchronous(x):
    y = x * 2
    work = dist.all_reduce(y, async_op=True)
    z = x.exp()
    work.wait()
    return y + z


def reduce(x):
    y = x + 1
    dist.reduce(y, dst=1)
    return y * 2 if dist.get_rank() == 1 else x * 2


def broadcast(x):
    y = x + 1
    dist.broadcast(y, src=1)
    return y * 2


def all_gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x + 1)
    return parts[0] - 2 * parts[1]


def all_gather_into_tensor(x):
    whole = x.new_empty(8, 3)
    dist.all_gather_into_tensor(whole, x + 1)
    return whole * 2


def reduce_scatter(x):
    part = x.new_empty(2, 3)
    dist.reduce_scatter(part, list((x + 1).chunk(2)))
    return part * 2


def reduce_scatter_tensor(x):
    part = x.new_empty(2, 3)
    dist.reduce_scatter_tensor(part, x + 1)
    return part * 2


def all_to_all_single(x):
    rank = dist.get_rank()
    arrived = x.new_empty((2, 6)[rank], 3)
    dist.all_to_all_single(arrived, x + 1, [(1, 3)[rank]] * 2, [1, 3])
    return arrived * 2


def all_to_all(x):
    arrived = [x.new_empty(2, 3), x.new_empty(2, 3)]
    dist.all_to_all(arrived, list((x + 1).chunk(2)))
    return arrived[0] - 2 * arrived[1]


def gather(x):
    parts = [torch.empty_like(x), torch.empty_like(x)] if dist.get_rank() == 0 else None
    dist.gather(x + 1, parts, dst=0)
    return parts[0] - 2 * parts[1] if parts else x * 2


def scatter(x):
    part = x.new_empty(2, 3)
    dist.scatter(part, list((x + 1).chunk(2)) if dist.get_rank() == 0 else None, src=0)
    return part * 2


def send_and_recv(x):
    y = x + 1
    if dist.get_rank() == 0:
        dist.send(y, 1)
    else:
        assert dist.recv(y, 0) == 0
    return y * 2


def isend_and_irecv(x):
    other, arrived = 1 - dist.get_rank(), torch.empty_like(x)
    works = [dist.irecv(arrived, other, tag=3), dist.isend(x + 1, other, tag=3)]
    for work in works:
        work.wait()
    return arrived * 2


def batch_isend_irecv(x):
    other, arrived = 1 - dist.get_rank(), torch.empty_like(x)
    batch = [dist.P2POp(dist.irecv, arrived, other), dist.P2POp(dist.isend, x + 1, other)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return arrived * 2


def barrier(x):
    dist.barrier()
    return x * 2


PROGRAMS = {
    all_reduce: [["all_reduce"]] * 2,
    all_reduce_of_a_slice_of_an_input: [["all_reduce"]] * 2,
    asynchronous: [["all_reduce"]] * 2,
    reduce: [["reduce"]] * 2,
    broadcast: [["broadcast"]] * 2,
    all_gather: [["all_gather"]] * 2,
    all_gather_into_tensor: [["all_gather"]] * 2,
    reduce_scatter: [["reduce_scatter"]] * 2,
    reduce_scatter_tensor: [["reduce_scatter"]] * 2,
    all_to_all_single: [["all_to_all"]] * 2,
    all_to_all: [["all_to_all"]] * 2,
    gather: [["gather"]] * 2,
    scatter: [["scatter"]] * 2,
    send_and_recv: [["send"], ["recv"]],
    isend_and_irecv: [["recv", "send"]] * 2,
    batch_isend_irecv: [["recv", "send"]] * 2,
    barrier: [["barrier"]] * 2,
}
if IS_TORCH_2_10:
    del PROGRAMS[all_to_all]  # Its gloo has none.


def own_data(*shape, **options):
    return (
        torch.randn(dist.get_world_size(), *shape)[dist.get_rank()]
        .clone()
        .requires_grad_(**options)
    )


def compiled_like_eager(program):
    calls = [(own_data(4, 3, requires_grad=False),) for _ in range(3)]
    fast = assert_matches_eager(program, *calls)
    assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (1, 2)
    return collectives_in(fast)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_collective_is_a_node(program):
    assert on_ranks(2, compiled_like_eager, program) == PROGRAMS[program]


def then_a_break(program):
    """Only rank 0's trace ends after the collective."""

    def function(x):
        result = program(x)
        if dist.get_rank() == 0:
            x.detach().numpy()
        return result

    fast = thunderlab.jit(function, executors=["torch"])
    for _ in range(3):
        x = own_data(4, 3, requires_grad=False)
        assert_same(fast(x.clone()), function(x))
    assert all(each.communicates for each in fast._thunderlab.cache_entries)
    return thunderlab.cache_hits(fast), [event.kind for event in fast._thunderlab.events]


def functional_all_reduce(x):
    return functional.all_reduce(x.sin(), "sum", dist.group.WORLD).cos()


def functional_all_gather(x):
    return functional.all_gather_tensor(x.sin(), 1, dist.group.WORLD).cos()


def functional_reduce_scatter(x):
    return functional.reduce_scatter_tensor(x.sin(), "sum", 0, dist.group.WORLD).cos()


def functional_all_to_all(x):
    incoming = [(1, 3)[dist.get_rank()]] * 2
    return functional.all_to_all_single(x.sin(), incoming, [1, 3], dist.group.WORLD).cos()


def functional_broadcast(x):
    return functional.broadcast(x.detach().sin(), 1, dist.group.WORLD).cos() * x


FUNCTIONAL = {
    functional_all_reduce: (["all_reduce"], ["all_reduce"]),
    functional_all_gather: (["all_gather"], ["reduce_scatter"]),
    functional_reduce_scatter: (["reduce_scatter"], ["all_gather"]),
    functional_all_to_all: (["all_to_all"], ["all_to_all"]),
    functional_broadcast: (["broadcast"], []),
}


@pytest.mark.parametrize("program", [*PROGRAMS, *FUNCTIONAL], ids=lambda program: program.__name__)
def test_a_break_on_one_rank_repeats_no_collective(program):
    assert on_ranks(2, then_a_break, program) == [(2, ["break"]), (2, [])]


def trains_like_eager(program, **options):
    fast = thunderlab.jit(program, fallback=False, **options)
    for _ in range(3):
        x = own_data(4, 3)
        weights = None
        results = []
        for function in (program, fast):
            y = function(x)
            weights = torch.rand_like(y) + dist.get_rank() if weights is None else weights
            results.append((y * 1, torch.autograd.grad(y, x, weights)))
        assert_same(results[1], results[0])
    assert thunderlab.cache_misses(fast) == 1
    assert kernels(fast) and kernels(fast, backward=True)
    return collectives_in(fast), collectives_in(fast, backward=True)


@needs_functional_gradients
@pytest.mark.parametrize("program", FUNCTIONAL, ids=lambda program: program.__name__)
def test_functional_collectives_and_their_gradients(program):
    assert on_ranks(2, trains_like_eager, program) == [FUNCTIONAL[program]] * 2


def gradients_beside_a_collective():
    def function(x):
        return (functional_all_reduce(x) * x).sum()

    fast = thunderlab.jit(function, executors=["torch"])
    for _ in range(3):
        x = own_data(4, 3)
        assert_same(*(torch.autograd.grad(each(x), x) for each in (fast, function)))
    return thunderlab.cache_hits(fast)


def test_a_functional_collective_has_a_gradient_only_where_eager_gives_it_one():
    assert on_ranks(2, gradients_beside_a_collective) == [2, 2]


UNSEEN_BY_AUTOGRAD = [all_reduce, asynchronous, broadcast, all_gather]


def with_a_gradient(program):
    return trains_like_eager(lambda x: program(x.tanh()).sum(0) * x)


@pytest.mark.parametrize("program", UNSEEN_BY_AUTOGRAD, ids=lambda program: program.__name__)
def test_gradients_pass_an_in_place_collective_as_in_eager(program):
    assert on_ranks(2, with_a_gradient, program) == [(PROGRAMS[program][0], [])] * 2


def with_varying_sizes():
    def function(x):
        whole = x.new_empty(2 * x.shape[0], 3)
        dist.all_gather_into_tensor(whole, x + 1)
        return functional_reduce_scatter(whole) + all_reduce(x)

    calls = [(own_data(rows, 3, requires_grad=False),) for rows in (4, 5, 7, 2)]
    return thunderlab.cache_misses(assert_matches_eager(function, *calls))


def gradients_with_varying_sizes():
    fast = thunderlab.jit(functional_reduce_scatter, fallback=False, executors=["torch"])
    for rows in (4, 6, 8):
        x = own_data(rows, 3)
        ours, theirs = (f(x).sum() for f in (fast, functional_reduce_scatter))
        assert_same(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))
    return thunderlab.cache_misses(fast)


@needs_functional_gradients
def test_the_gradients_of_collectives_follow_varying_sizes():
    assert on_ranks(2, gradients_with_varying_sizes) == [2, 2]


def test_collectives_follow_varying_sizes():
    assert on_ranks(2, with_varying_sizes) == [2, 2]


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        dist.all_reduce(grad)
        return grad


def tensor_parallel(x):
    return Summed.apply(Copied.apply(x.sin()).cos() * 2).tanh()


@pytest.mark.parametrize("check", [False, True])
def test_collectives_in_a_function_and_in_its_backward(check):
    found = on_ranks(2, trains_like_eager, tensor_parallel, check=check)
    assert found == [(["all_reduce"], ["all_reduce"])] * 2


def facts_about_a_subgroup():
    group = dist.new_group([0, 1])

    def function(x):
        whole = x.new_empty(8, 3)
        dist.all_gather_into_tensor(whole, x, group=group)
        return whole + dist.get_rank(group)

    fast = assert_matches_eager(function, (own_data(4, 3, requires_grad=False),))
    start, wait = filter(communication, thunderlab.last_traces(fast)[-1].nodes)
    facts = communication(wait)
    assert wait.op is WAIT and facts.start is start and facts.group.name == group.group_name
    return facts.kind, facts.group.size, facts.group.ranks, facts.bytes_sent, facts.bytes_received


def test_a_node_knows_its_group_and_its_bytes():
    assert on_ranks(2, facts_about_a_subgroup) == [("all_gather", 2, (0, 1), 48, 96)] * 2


def other_groups_and_operations():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def function(x, group, op):
        y = x * dist.get_world_size(group) + dist.get_rank(group)
        dist.all_reduce(y, op, group)
        return y

    fast = thunderlab.jit(function, fallback=False)
    world, ops = dist.group.WORLD, dist.ReduceOp
    for group, op in [(world, ops.SUM), (alone, ops.SUM), (world, ops.MIN)] * 2:
        x = own_data(4, requires_grad=False)
        assert_same(fast(x, group, op), function(x, group, op))
    return thunderlab.cache_misses(fast)


def test_the_group_and_the_operation_are_guarded():
    assert on_ranks(2, other_groups_and_operations) == [3, 3]


def order_of_work():
    def function(x, w):
        first, second = x @ w, x.T @ w
        other = first @ second
        dist.all_reduce(first)
        dist.all_reduce(second)
        return (first @ x), second @ x, other @ w

    calls = [(own_data(4, 4, requires_grad=False), torch.randn(4, 4)) for _ in range(2)]
    fast = assert_matches_eager(function, *calls, executors=["torch"])
    names = (node.op.name for node in thunderlab.last_traces(fast)[-1].nodes)
    return " ".join(name for name in names if name in ("matmul", "all_reduce", "wait"))


def test_collectives_start_early_and_wait_late():
    expected = "matmul all_reduce matmul all_reduce matmul matmul wait matmul wait matmul"
    assert on_ranks(2, order_of_work) == [expected] * 2
