import inspect
import random

import pytest
import torch
import torch.nn.functional as F

from tests.ops.harness import Unrecognised, backward_of, in_primitives, record
from thunderlab import ops
from thunderlab.ir import Builder, Kind, TensorType, Value, live_nodes
from thunderlab.ops.definition import SPELLINGS
from thunderlab.ops.layout import pointwise_layout, view_strides

NO_ROWS = torch.ones(0, 2)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_takes_every_form_of_its_overloads_arguments(name):
    _, packet, overload = name.split(".")
    arguments = getattr(getattr(torch.ops.aten, packet), overload)._schema.arguments
    signature = inspect.signature(SPELLINGS[name])
    for given in (arguments, [each for each in arguments if not each.has_default_value()]):
        positional = [None for each in given if not each.kwarg_only]
        signature.bind(*positional, **{each.name: None for each in given if each.kwarg_only})


@pytest.mark.parametrize(
    ("function", "tensor"),
    [
        (torch.exp, torch.ones(2, dtype=torch.complex64)),
        (lambda x: x * 1j, torch.ones(2)),
        (lambda x: x.to(torch.float8_e4m3fn), torch.ones(2)),
        (torch.sum, torch.ones(0, 2)),
        (lambda x: torch.cat([x, NO_ROWS]), torch.ones(1, 2)),
        (lambda x: x == 300, torch.ones(2, dtype=torch.uint8)),
        (lambda x: x.div(2, rounding_mode="floor"), torch.ones(2)),
        (lambda x: x[x > 0], torch.ones(2)),
        (lambda x: F.interpolate(x, scale_factor=1.5), torch.ones(1, 1, 4)),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), torch.ones(1, 2, 2)),
    ],
)
def test_what_cannot_be_done_exactly_is_left_to_torch(function, tensor):
    with pytest.raises(Unrecognised):
        record(function, [tensor])


def test_mixed_devices_are_left_to_torch():
    on_gpu = Value(TensorType.dense((2,), torch.float32, torch.device("cuda", 0)))
    number = Value(TensorType.of(torch.tensor(2.0)))
    with Builder():
        assert ops.recognise(torch.ops.aten.mul.Tensor, (on_gpu, number), {}) is NotImplemented


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[torch.ones_like(i), i],
        lambda x, i: x[i, torch.ones_like(i)],
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.gather(0, i[None]),
        F.cross_entropy,
        F.nll_loss,
        lambda x, i: F.one_hot(i, 3),
    ],
)
def test_an_index_out_of_range_raises_even_if_the_result_is_unused(function, bad):
    x = torch.randn(3, 3)
    trace, _ = record(function, [x, torch.tensor([0, 1, 2])])
    for form in (trace, in_primitives(trace)):
        assert live_nodes(form.nodes, ())
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            form.to_callable()(x, torch.tensor([0, bad, 2]))


def test_batch_norm_moves_its_running_statistics():
    def normalise(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3)

    ours = [torch.randn(4, 3, 5), torch.randn(3), torch.rand(3)]
    eagers = [tensor.clone() for tensor in ours]
    trace, _ = record(normalise, ours)
    for form in (trace, in_primitives(trace)):
        torch.testing.assert_close(form.to_callable()(*ours)[0], normalise(*eagers))
        torch.testing.assert_close(ours, eagers)


def test_the_gradient_of_cross_entropy_has_nothing_that_a_kernel_cannot_fuse():
    trace, _ = record(F.cross_entropy, [torch.randn(4, 5), torch.tensor([0, 1, 2, 3])])
    backward = in_primitives(backward_of(trace, [True, False]))
    kinds = {n.op.kind for n in live_nodes(backward.nodes, backward.outputs, keep_raising=False)}
    assert kinds <= {Kind.POINTWISE, Kind.REDUCTION, Kind.VIEW, Kind.FACTORY}


def test_a_weights_gradient_has_the_weights_layout():
    trace, _ = record(torch.addmm, [torch.randn(4), torch.randn(3, 5), torch.randn(5, 4)])
    (gradient,) = backward_of(trace, [False, False, True]).outputs
    assert gradient.strides == (4, 1)


def test_primitives_refuse_operands_of_different_dtypes():
    a, b = (Value(TensorType.of(torch.ones(2, dtype=d))) for d in (torch.float32, torch.int64))
    with Builder(), pytest.raises(TypeError, match="differ in dtype"):
        ops.add(a, b)


def strided(shape, draw):
    order = draw.sample(range(len(shape)), len(shape))
    step = draw.choice((1, 1, 2))
    sizes = [draw.choice((shape[axis], shape[axis], 1)) * step for axis in order]
    tensor = torch.empty(sizes)[(slice(None, None, step),) * len(shape)]
    tensor = tensor.permute([order.index(axis) for axis in range(len(shape))])
    return tensor.expand(shape) if draw.random() < 0.3 else tensor


def steps(shape, strides):
    return [stride for size, stride in zip(shape, strides, strict=True) if size != 1]


def test_layouts_of_random_tensors_are_torchs():
    draw = random.Random(0)
    for _ in range(2000):
        shape = [draw.choice((1, 2, 3, 4)) for _ in range(draw.randint(1, 4))]
        a, b = strided(shape, draw), strided(shape, draw)
        found = pointwise_layout(*((tuple(t.shape), t.stride()) for t in (a, b)))
        assert steps(*found) == steps((a + b).shape, (a + b).stride())

        target = (*draw.sample(a.shape[:-2], max(a.ndim - 2, 0)), a.shape[-2:].numel())
        reshaped, strides = a.reshape(target), view_strides(tuple(a.shape), a.stride(), target)
        assert (strides is not None) == (reshaped.data_ptr() == a.data_ptr())
        assert strides is None or steps(target, strides) == steps(target, reshaped.stride())
