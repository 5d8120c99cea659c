import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thunderlab
from thunderlab.ir import hint
from thunderlab.passes import chunk_logits

CLASSES, DEPTH = 50, 8


@pytest.fixture(autouse=True)
def at_small_sizes(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(chunk_logits, "MIN_LOGITS_BYTES", 0)
    monkeypatch.setattr(chunk_logits, "MIN_ROWS", 12)


def loss_of(x, weight, bias, labels, reduction="mean"):
    logits = F.linear(x, weight, bias)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), labels[:, 1:].flatten(), reduction=reduction)


def arguments(length=14):
    shapes = [(3, length, DEPTH), (CLASSES, DEPTH), (CLASSES,)]
    labels = torch.randint(CLASSES, (3, length)).masked_fill_(torch.rand(3, length) < 0.2, -100)
    return [*(torch.randn(shape, requires_grad=True) for shape in shapes), labels]


def with_gradients(function):
    def step(*args):
        loss, leaves = function(*args), [each for each in args if each.requires_grad]
        return loss.detach(), *torch.autograd.grad((loss * 3).sum(), leaves)

    return step


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5, equal_nan=True)


def most_rows_of_logits(fast):
    values = [value for node in thunderlab.last_traces(fast)[-1].nodes for value in node.outputs]
    shapes = [value.shape for value in values if value.type and value.ndim > 1]
    return max(hint(math.prod(shape[:-1])) for shape in shapes if shape[-1] == CLASSES)


def is_chunked(fast):
    return "chunk logits" in [trace.stage for trace in thunderlab.last_traces(fast)]


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_a_loss_and_its_gradients_at_changing_lengths(is_whole_step):
    fast = thunderlab.jit(with_gradients(loss_of) if is_whole_step else loss_of, fallback=False)
    step = fast if is_whole_step else with_gradients(fast)
    for length in (14, 14, 15, 13):
        args = arguments(length)
        assert_same(step(*args), with_gradients(loss_of)(*args))
        assert is_chunked(fast) and most_rows_of_logits(fast) <= 14
    for edge in (arguments(2), [*args[:3], torch.full_like(args[3], -100)]):
        assert_same(step(*edge), with_gradients(loss_of)(*edge))


def test_a_step_that_holds_its_logits_while_it_calls_backward():
    def step(x, weight, bias, labels):
        logits = F.linear(x, weight, bias)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        grad, weight.grad = weight.grad, None
        x.grad = bias.grad = None
        return loss, grad

    fast = thunderlab.jit(step, fallback=False)
    for args in (arguments(), arguments()):
        assert_same(fast(*args), step(*args))
    assert is_chunked(fast) and most_rows_of_logits(fast) == 14


def test_a_frozen_layer_gets_no_matmul_for_its_gradient():
    fast, (x, weight, _, labels) = thunderlab.jit(loss_of, fallback=False), arguments()
    args = x, weight.detach(), torch.zeros(CLASSES), labels
    assert_same(with_gradients(fast)(*args), with_gradients(loss_of)(*args))
    (stage,) = (each for each in thunderlab.last_traces(fast) if each.stage == "chunk logits")
    assert [n.op.name for n in stage.nodes if n.op.name in ("linear", "matmul")] == ["linear"] * 6


def test_each_rows_loss_is_chunked_only_without_gradients():
    def weighted(*args):
        return loss_of(*args, "none") * torch.arange(39)

    fast, args = thunderlab.jit(weighted, fallback=False), arguments()
    assert_same(with_gradients(fast)(*args), with_gradients(weighted)(*args))
    assert not is_chunked(fast)
    with torch.no_grad():
        assert_same(fast(*args), weighted(*args))
    assert is_chunked(fast)


def test_logits_that_are_returned_stay_whole():
    def both(x, weight, bias, labels):
        logits = F.linear(x, weight, bias).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten()), logits

    fast, args = thunderlab.jit(both, fallback=False), arguments()
    assert_same(fast(*args), both(*args))
    assert not is_chunked(fast)


def test_second_derivatives_and_checkpoints():
    def penalty(function):
        def of(*args):
            (grad,) = torch.autograd.grad(function(*args), args[0], create_graph=True)
            return grad.square().sum()

        return of

    def checkpointed(*args):
        return checkpoint(loss_of, *args, use_reentrant=False)

    args = arguments()
    for ours, eager in [
        (penalty(thunderlab.jit(loss_of, fallback=False)), penalty(loss_of)),
        (thunderlab.jit(penalty(loss_of), fallback=False), penalty(loss_of)),
        (thunderlab.jit(checkpointed, fallback=False), checkpointed),
    ]:
        assert_same(with_gradients(ours)(*args), with_gradients(eager)(*args))


def test_a_label_out_of_range_raises_as_in_eager():
    fast, args = thunderlab.jit(loss_of), arguments()
    fast(*args)
    args[3][2, 5] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        fast(*args)
