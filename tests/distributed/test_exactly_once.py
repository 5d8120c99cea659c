"""Whatever one rank's call meets, the others see each collective once.

Rank 1 runs eagerly throughout. Gloo numbers a group's collectives, which shows a repeat at once.
"""

import contextlib
import datetime
import functools
import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist

import thunderlab
from tests.distributed.support import Ranks, collectives_in, on_ranks
from tests.distributed.test_collectives import Copied, Summed, own_data, tensor_parallel
from tests.support import assert_same, kernels
from thunderlab import ops
from thunderlab.ir import Kind, rewrite
from thunderlab.runtime.compiled import family
from thunderlab.util.replay import MAX_BYTES


def issued():
    return dist.group.WORLD._get_sequence_number_for_group()


def counted(function, *args):
    before = issued()
    try:
        outcome = function(*args)
    except IndexError:  # A program words it as `index_select` does.
        outcome = IndexError
    except ValueError as error:
        outcome = type(error), str(error)
    return outcome, issued() - before


def beside_an_eager_rank(program, settings, **options):
    """Returns rank 0's hits and misses."""
    fast = thunderlab.jit(program, **options)
    for setting in settings:
        x = own_data(4, requires_grad=False)
        expected = counted(program, x, setting)
        assert_same(counted(program if dist.get_rank() else fast, x, setting), expected)
    for function in family(fast._thunderlab):
        for cache_entry in function.cache_entries:
            nodes = cache_entry.program.forward_stages[-1].nodes
            later = itertools.dropwhile(lambda node: not node.op.communicates, nodes)
            assert all(node.op.kind is not Kind.CHECK for node in later)
    return thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)


def summed(x):
    y = x.sin() + 1
    dist.all_reduce(y)
    return y


def guarded(x, name):
    return summed(getattr(summed(x), name)())


def checked(x, flag):
    y = summed(x)
    return summed(y * 2 if (y.sum() < 99) & flag else y.cos())


def checked_late(x, flag):
    """The check needs nothing that arrives, so it moves ahead of the collective."""
    y = summed(x)
    return summed(y * 2 if flag.clone() else y.cos())


def checked_after_a_write(x, flag):
    total = flag.float() * dist.get_rank()
    view = total[None]
    dist.all_reduce(total)
    return summed(x * 2 if view > 0 else x.cos())


def checked_first(x, flag):
    return summed(x * 2) if flag else summed(summed(x))


def checked_under_way(x, flag):
    y = x + 1
    work = dist.all_reduce(y, async_op=True)
    z = x * 2 if (summed(x).sum() < 99) & flag else x.cos()
    work.wait()
    return y + z


def indexed(x, index):
    return summed(summed(x)[index])


def catching(x, index):
    y = summed(x)
    try:
        y = y[index]
    except IndexError:
        y = y[:1]
    return summed(y * 2)  # Python 3.12 would copy a shorter ending into the handler.


def suppressing(x, index):
    y = summed(x)
    with contextlib.suppress(IndexError):
        y = y[index]
    return summed(y.sum())


def raising_after_a_handler(x, index):
    """The last trace begins inside the `try`, whose handler must not get that trace's error."""
    y = summed(x)
    try:
        y = y.sin().cos()
    except IndexError:
        y = x
    return summed(y)[index]


def masked(x, flag):
    y = summed(x)
    return summed(y[torch.arange(4) < 2 + flag].sum())


def raising(x, fails):
    y = summed(x)
    if fails:
        raise ValueError("after a collective")
    return summed(y)


def ending(x, _):
    y = summed(x)
    return summed(y + torch.from_numpy(y.numpy()))


def ending_under_way(x, _):
    """Each receive is pending when rank 0's capture ends, and neither send has started."""
    other, arrived = 1 - dist.get_rank(), torch.empty_like(x)
    work = dist.irecv(arrived, other)
    y = torch.from_numpy(x.numpy()) * 2
    if dist.get_rank():
        work.wait()
        dist.send(y + arrived, other)
    else:
        dist.send(y, other)
        work.wait()
    return arrived


def waiting_after_a_break(x, _):
    y = x + 1
    work = dist.all_reduce(y, async_op=True)
    z = torch.from_numpy(x.numpy()) * 2
    work.wait()
    return y + z


def using_the_handle(x, _):
    y = summed(x)
    dist.all_reduce(y, async_op=True).get_future().wait()
    return y * 2


class Strided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        """Tracing stops inside a rule, when torch has already made the second one's options."""
        y = summed(x).view(2, 2).t()
        dist.all_reduce(y, dist.ReduceOp.MAX)
        return y


def calling_the_group_natively(x, _):
    return summed(Strided.apply(x).flatten())


def with_options_of_its_own(x, _):
    y, options = summed(x), dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MIN
    y = torch.from_numpy(y.numpy()) * x
    dist.group.WORLD.allreduce([y], options).wait()
    return y


class Summing(torch.nn.Module):
    def forward(self, x):
        return summed(x)


def ending_after_a_module(x, _, module=Summing()):  # noqa: B008
    return module(torch.from_numpy(module(x).numpy()))


def writing_differentiably(x, _, weight=torch.ones(4, requires_grad=True)):  # noqa: B008
    y = summed(x)
    STATE.add_(weight * 0)
    return y


@functools.cache
def custom_operator():
    library = torch.library.Library("exactly_once", "DEF")
    library.define("summed(Tensor x) -> Tensor")
    library.impl("summed", summed, "CPU")
    return library, torch.ops.exactly_once.summed


def in_a_custom_operator(x, _):
    return custom_operator()[1](summed(x))


def only_in_a_custom_operator(x, flag):
    y = custom_operator()[1](x * 2)
    return y + 1 if flag else y


STATE = torch.zeros(4)
FLAGS = [torch.tensor(flag) for flag in (True, False, True, True, False)]
INDICES = [torch.tensor([index]) for index in (1, 9, 2, 9)]
CASES = {
    guarded: (["cos", "cos", "tanh", "cos"], (2, 2)),
    checked: (FLAGS, (3, 2)),
    checked_late: (FLAGS, (3, 2)),
    checked_after_a_write: (FLAGS, (3, 2)),
    checked_first: (FLAGS, (3, 2)),
    checked_under_way: (FLAGS, (3, 2)),
    masked: (FLAGS, (3, 2)),
    indexed: (INDICES, (1, 1)),
    catching: (INDICES, (3, 1)),
    suppressing: (INDICES, (2, 2)),
    raising_after_a_handler: (INDICES, (3, 1)),
    raising: ([True, False, True, False], (1, 3)),
    ending: ([None] * 3, (2, 1)),
    ending_under_way: ([None] * 4, (2, 2)),
    waiting_after_a_break: ([None] * 4, (2, 2)),
    using_the_handle: ([None] * 4, (2, 2)),
    calling_the_group_natively: ([None] * 4, (2, 2)),
    with_options_of_its_own: ([None] * 4, (2, 2)),
    ending_after_a_module: ([None] * 3, (2, 1)),
    in_a_custom_operator: ([None] * 3, (2, 1)),
    only_in_a_custom_operator: (FLAGS, (3, 2)),
    writing_differentiably: ([None], (0, 1)),
}


@pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)
def test_each_collective_runs_once(program):
    settings, hits_and_misses = CASES[program]
    found = on_ranks(2, beside_an_eager_rank, program, settings, executors=["torch"])
    assert found[0] == hits_and_misses


@pytest.mark.parametrize("program", [checked, checked_under_way], ids=lambda each: each.__name__)
def test_a_value_check_after_a_collective_is_no_fallback(program):
    assert on_ranks(2, beside_an_eager_rank, program, FLAGS, fallback=False)[0] == (3, 2)


def traces_of(program):
    fast = thunderlab.jit(program, fallback=False, executors=["torch"])
    for _ in range(3):
        fast(torch.ones(4), FLAGS[0])
    return len(family(fast._thunderlab))


def test_only_a_check_of_what_has_arrived_ends_the_trace():
    assert [on_ranks(2, traces_of, program)[0] for program in (checked_late, checked)] == [1, 2]


def transformed_from_the_first_call():
    def exp_for_cos(trace):
        return rewrite(trace, {ops.cos: lambda node: ops.exp(*node.args)}, name="exp for cos")

    fast = thunderlab.jit(lambda x: summed(x).cos(), transforms=[exp_for_cos], fallback=False)
    for _ in range(2):
        x = own_data(4, requires_grad=False)
        expected = counted(lambda: summed(x).exp())  # noqa: B023
        found = counted(lambda: summed(x).exp() if dist.get_rank() else fast(x))  # noqa: B023
        assert_same(found, expected)


def test_the_first_call_under_a_transform_gives_its_result_and_communicates_once():
    on_ranks(2, transformed_from_the_first_call)


def handle_outlives_the_call():
    def function(x):
        y = x + 1
        return y, dist.all_reduce(y, async_op=True)

    fast = thunderlab.jit(function)
    for _ in range(2):
        x, before = own_data(4, requires_grad=False), issued()
        (ours, our_work), (theirs, their_work) = fast(x), function(x)
        assert our_work.wait() and their_work.wait() and issued() == before + 2
        assert_same(ours, theirs)
    return [event.message for event in fast._thunderlab.events if event.kind == "break"]


def test_a_collective_that_is_not_waited_for_runs_natively():
    reasons = on_ranks(2, handle_outlives_the_call)
    assert reasons == [["the call returns with a collective under way"]] * 2


def refused_call_leaves_nothing_behind():
    x = own_data(4, requires_grad=False)
    with pytest.raises(RuntimeError, match="numpy"):
        thunderlab.jit(ending, fallback=False)(x, None)
    assert_same(thunderlab.jit(summed, fallback=False)(x * 2), summed(x * 2))


def test_ranks_stay_in_step_after_a_refused_call():
    on_ranks(2, refused_call_leaves_nothing_behind)


def looking_at_it_alone():
    fast = thunderlab.jit(tensor_parallel, fallback=False)
    fast(own_data(4)).sum().backward()
    backward_only = thunderlab.jit(lambda x: Copied.apply(x.sin()).cos(), fallback=False)
    backward_only(own_data(4)).sum().backward()
    before = issued()
    if dist.get_rank() == 0:
        for each in (fast, backward_only):
            thunderlab.set_executors(each, ["torch"])
            view = thunderlab.explore(each)
            for measure in (view.measure, view.diagnose):
                with contextlib.suppress(ValueError):  # It may refuse to replay a collective.
                    measure()
    return issued() - before


def test_the_viewer_does_not_communicate():
    assert on_ranks(2, looking_at_it_alone) == [0, 0]


def different_lengths():
    weight = torch.randn(8, 8, requires_grad=True)

    def loss(x):
        hidden = (x @ Copied.apply(weight)).tanh().square()
        count = torch.full((), x.shape[0], dtype=x.dtype)
        dist.all_reduce(count)
        return hidden.sum() / count

    fast = thunderlab.jit(loss, fallback=False)
    for lengths in [(3, 5), (3, 7), (4, 7), (3, 5), (9, 2)]:
        x = own_data(9, 8, requires_grad=False)[: lengths[dist.get_rank()]]
        ours, theirs = fast(x), loss(x)
        assert_same(ours, theirs)
        assert_same(torch.autograd.grad(ours, weight), torch.autograd.grad(theirs, weight))
        assert kernels(fast) and collectives_in(fast, backward=True) == ["all_reduce"]


def test_ranks_with_different_sequence_lengths():
    on_ranks(2, different_lengths)


def other_outputs_on_one_rank():
    def function(x, w):
        first, second = Copied.apply(x).sin(), Copied.apply(w).cos()
        total = (first * 2 + second * 3).sum()
        return (total, second) if dist.get_rank() else (total, first)

    fast = thunderlab.jit(function, fallback=False)
    for _ in range(2):
        inputs = own_data(4), own_data(4)
        ours = torch.autograd.grad(fast(*inputs)[0], inputs)
        assert_same(ours, torch.autograd.grad(function(*inputs)[0], inputs))


def test_backward_keeps_the_order_when_ranks_return_different_things():
    on_ranks(2, other_outputs_on_one_rank)


def one_rank_fails(how, calls_before):
    """Returns how many collectives, each with its own timeout, the surviving rank tried."""
    fast = thunderlab.jit(summed_over, executors=["torch"])
    x, group = own_data(4, requires_grad=False), dist.new_group()
    for _ in range(calls_before):
        fast(x, group)
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=1))
    if dist.get_rank() == 0:
        before = group._get_sequence_number_for_group()
        with pytest.raises(RuntimeError, match=r"(?i)timed out|connection"):
            fast(x, group)
        return group._get_sequence_number_for_group() - before
    if how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    fast(None, group)


def summed_over(x, group):
    y = x + 1
    dist.all_reduce(y, group=group)
    return y


@pytest.mark.parametrize("calls_before", [0, 1], ids=["in capture", "compiled"])
@pytest.mark.parametrize("how", ["raises", "is killed"])
def test_when_one_rank_fails_the_other_raises_after_one_timeout(how, calls_before):
    with Ranks(2) as ranks:
        outcomes = {rank: rest for rank, *rest in ranks.outcomes(one_rank_fails, how, calls_before)}
    assert outcomes[0] == [True, 1]
    assert not outcomes[1][0]


def second_derivative(size):
    def function(x):
        return Summed.apply(x.sin()).tanh() * x

    def penalised(function, x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    fast = thunderlab.jit(function, fallback=False, executors=["torch"])
    for _ in range(2):
        x = own_data(size)
        try:
            ours = counted(penalised, fast, x)
        except RuntimeError as error:
            return str(error)
        assert_same(ours, counted(penalised, function, x))
    return ours[1]


def test_create_graph_reuses_what_the_forward_pass_received():
    assert on_ranks(2, second_derivative, 4) == [1, 1]


def test_create_graph_raises_if_that_was_too_large_to_keep():
    messages = on_ranks(2, second_derivative, MAX_BYTES // 4 + 1)
    assert all("were too large to keep" in message for message in messages)


class WithAnUnneededCollective(torch.autograd.Function):
    """No gradient depends on it, but the other rank waits for it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        summed(ctx.saved_tensors[0])
        return summed(grad)


class WithTwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return summed(first) + 2 * summed(second)


def training_beside_an_eager_rank():
    def function(x):
        first, unused = WithTwoResults.apply(x.sin())
        second, third = Copied.apply(x.cos()), WithAnUnneededCollective.apply(x.tanh())
        return (tensor_parallel(first) + second * 3 + third * 5).sum(), second, unused

    def step(function, x):
        return torch.autograd.grad(function(x)[0], x)

    fast = function if dist.get_rank() else thunderlab.jit(function, fallback=False)
    for _ in range(2):
        x = own_data(4)
        assert_same(counted(step, fast, x), counted(step, function, x))
    return dist.get_rank() or collectives_in(fast, backward=True)


def test_traced_and_untraced_backward_passes_keep_eagers_order():
    assert on_ranks(2, training_beside_an_eager_rank)[0] == ["all_reduce"] * 2
