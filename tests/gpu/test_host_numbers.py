"""The CPU stands in for the device that the numbers are sent to."""

import pytest
import torch

from thunderlab import ops
from thunderlab.ir import Builder, CheckFailed, Kind, TensorType, Trace, Value, emit
from thunderlab.ops.opaque import opaque_call
from thunderlab.ops.state import check_value
from thunderlab.passes.batch_host_numbers import batch_host_numbers

CPU = torch.device("cpu")


def sent(number):
    copy, form = opaque_call(torch.ops.aten._to_copy.default, None), TensorType.of(torch.ones(()))
    return emit(copy, (number,), form, {"dtype": torch.float32, "device": CPU})


def schedule(count):
    """Each of `count` steps gives two factors, by one of two bases."""
    x, rate = Value(TensorType.of(torch.ones(3))), Value(TensorType.of(torch.ones(()).double()))
    steps, results = [Value(TensorType.of(torch.ones(()))) for _ in range(count)], []
    with Builder() as builder:
        bases = [ops.full((), base, torch.float64, CPU) for base in (0.9, 0.5)]
        for at, step in enumerate(steps):
            power = ops.pow(bases[at % 2], ops.cast(ops.clone(step + 1), torch.float64))
            check_value(power < 1, True, "a power")
            results.append(x * sent(rate / (1 - power)) + sent(power) * sent(rate * 2))
    return Trace("schedule", (x, rate, *steps), tuple(builder.nodes), tuple(results))


def work_in(trace):
    return [node.op.name for node in trace.nodes if node.op.kind in (Kind.OPAQUE, Kind.CHECK)]


@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_use_gets_its_own_number(count):
    trace = schedule(count)
    batched = batch_host_numbers(trace, "cpu")
    for _ in range(2):
        inputs = torch.randn(3), torch.rand(()).double(), *torch.rand(count) * 9
        torch.testing.assert_close(batched.to_callable()(*inputs), trace.to_callable()(*inputs))
    assert work_in(batched).count("aten__to_copy") == 1


def test_more_steps_add_no_copy_and_no_check():
    few, many = (work_in(batch_host_numbers(schedule(count), "cpu")) for count in (4, 40))
    assert few == many and few.count("check_value") == 2


def test_one_number_can_fail_its_check():
    run = batch_host_numbers(schedule(4), "cpu").to_callable()
    with pytest.raises(CheckFailed, match="a power"):
        run(torch.ones(3), torch.ones(()).double(), *torch.tensor([1.0, 1.0, -5.0, 1.0]))


def test_a_number_that_is_returned_keeps_a_tensor_of_its_own():
    step = Value(TensorType.of(torch.ones(())))
    with Builder() as builder:
        result = sent(step + 1)
    trace = Trace("f", (step,), tuple(builder.nodes), (result,))
    assert batch_host_numbers(trace, "cpu") is trace
