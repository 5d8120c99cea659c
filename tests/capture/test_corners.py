"""Each scenario yields what a user would see, once eagerly and once compiled."""

import abc
import collections
import copy
import inspect
import itertools
import json
import math
import time
import types
import typing
import warnings
import weakref
from functools import wraps

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same

WHOLE, WITH_FALLBACK = [], []


def whole(scenario):
    WHOLE.append(scenario)
    return scenario


def with_fallback(scenario):
    WITH_FALLBACK.append(scenario)
    return scenario


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@whole
def tensors_from_data_given_in_other_ways(jit):
    def function(x):
        items = [x[0], x[1]]
        queue = collections.deque(items)
        return torch.tensor(data=items), x.new_tensor(data=items), torch.tensor(queue)

    fast = jit(function)
    yield from (fast(torch.randn(2)) for _ in range(2))


@whole
def an_id_kept_from_earlier(jit):
    one, other = torch.randn(2), torch.randn(2)
    state = types.SimpleNamespace(seen=id(one))
    for order in ((one, other), (other, one)):
        yield from map(jit(lambda x: x * (2 if id(x) == state.seen else 3)), order)


@whole
def format_fields(jit):
    state = type("State", (), {"size": 1})()
    fast = jit(lambda x: "{0.size} {k:.1f}".format(state, k=x.sum()))  # noqa: UP032
    for size in (1, 2):
        state.size = size
        yield fast(torch.ones(2))


@whole
def a_runtime_protocol(jit):
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: int

    state = types.SimpleNamespace()
    fast = jit(lambda: isinstance(state, Scaled))
    yield fast()
    state.scale = 2
    yield fast()


@whole
def a_class_registered_later(jit):
    abstract, thing = abc.ABCMeta("Abstract", (), {}), type("Thing", (), {})()
    fast = jit(lambda: isinstance(thing, abstract))
    yield fast()
    abstract.register(type(thing))
    yield fast()


@whole
def keywords_named_like_the_interpreters_own(jit):
    yield jit(lambda: dict(method=1, mapping=2, capture=3))()  # noqa: C408
    yield jit(lambda: list(itertools.accumulate(iterable=[1, 2])))()


@whole
def older_idioms(jit):
    def function(x):
        copied = copy.deepcopy({"given": x, "again": x, "made": x * 2})
        copied["given"].add_(1)
        text = "%.1f" % x[0] + " %d%% %.1f" % (x[1], x[0])  # noqa: UP031
        return copied, torch.autograd.Variable(x) + 1, text

    fast = jit(function)
    yield from (fast(torch.randn(2)) for _ in range(2))


@with_fallback
def deep_copies_that_share_memory(jit):
    def function(x):
        whole, part = copy.deepcopy([x, x[1:]])
        return whole.add_(1), part

    yield jit(function)(torch.randn(3))


@whole
def signatures_of_decorated_functions(jit):
    fast = jit(lambda function: list(inspect.signature(function).parameters))
    for function in (lambda a: a, lambda b: b):
        yield fast(wraps(function)(lambda *args: None))


@whole
def the_bound_of_a_deque(jit):
    fast = jit(lambda queue: (queue.append(3), len(queue)))
    yield from (fast(collections.deque([1, 2], bound)) for bound in (2, 3))


@whole
def counters_that_never_repeat(jit):
    calls, history, ticks = [0, "label"], [], itertools.count(3, 2)

    def function(x):
        calls[0] += 1
        history.append(x * math.cos(calls[0] / 10))
        return history[-1] + next(ticks), calls[-2], round(calls[0] / 4)

    fast = jit(function)
    yield from (fast(torch.randn(2)) for _ in range(70))
    yield calls, history, next(ticks)


@whole
def json_text(jit):
    options = {"sizes": [1]}
    fast = jit(lambda: json.loads(json.dumps(options)))
    yield fast()
    options["sizes"].append(2)
    yield fast()


@whole
def differentiable_writes_into_inputs(jit):
    def function(hidden, cache, weight):
        before = hidden.sin().detach() + hidden * 2
        hidden.add_(weight).relu_()
        cache[1] = hidden * weight
        cache[0] += weight
        return before, hidden, cache[1:], cache.exp(), cache.requires_grad

    fast = jit(function)
    for _ in range(2):
        x, weight, cache = leaf(3), leaf(3), torch.randn(2, 3)
        hidden = x * 2
        results = fast(hidden, cache, weight)
        yield results, cache, results[1] is hidden, results[2]._base is cache
        sum(each.square().sum() for each in (*results[:4], cache)).backward()
        yield x.grad, weight.grad


@whole
def an_in_place_first_layer(jit):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))
    fast = jit(model)
    for _ in range(2):
        x = leaf(2, 3)
        (fast(hidden := x + 0.5).sum() + hidden.square().sum()).backward()
        yield hidden, x.grad, model[1].weight.grad.clone()
    with pytest.raises(RuntimeError, match="leaf"):
        fast(leaf(2, 3))


@whole
def a_memory_that_carries_gradients_across_calls(jit):
    memory, weight = torch.zeros(3), leaf(3)
    fast = jit(lambda x: memory.add_(x * weight).sum())
    sum(fast(torch.randn(3)) ** 2 for _ in range(3)).backward()
    yield memory, weight.grad


@whole
def hooks_and_retained_gradients(jit):
    def function(x):
        x.register_hook(lambda grad: grad * 3)
        x.register_hook(lambda grad: grad * 5).remove()
        hidden = x.sin()
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    fast = jit(function)
    for _ in range(2):
        hidden, loss = fast(x := leaf(3))
        loss.backward()
        yield x.grad, hidden.grad


@whole
def writes_that_autograd_does_not_count(jit):
    norm, x = nn.BatchNorm1d(2), leaf(3, 2)
    loss = norm(x).pow(3).sum()
    jit(norm)(torch.randn(3, 2))
    jit(lambda: norm.weight.data.mul_(2))()
    loss.backward()
    yield x.grad, norm.running_mean


@whole
def a_parametrization_added_later(jit):
    fast = jit(nn.Linear(2, 2))
    yield fast(torch.ones(2))
    nn.utils.parametrize.register_parametrization(fast, "weight", nn.Tanh())
    yield fast(torch.ones(2))


@with_fallback
def data_written_after_backward_has_saved_it(jit):
    layer, x = nn.Linear(2, 2), leaf(2)
    jit(lambda x: (layer(x), layer.weight.data.mul_(0.5))[0])(x).sum().backward()
    yield x.grad


@with_fallback
def a_differentiable_write_into_inputs_that_start_to_overlap(jit):
    fast = jit(lambda one, other, weight: one.add_(weight) * other)
    for shared in (False, True):
        one, weight = torch.randn(3), leaf(3)
        fast(one, one[:] if shared else torch.randn(3), weight).sum().backward()
        yield one, weight.grad


@with_fallback
def a_differentiable_write_into_an_input_that_keeps_its_gradient(jit):
    fast = jit(lambda hidden: hidden.relu_().exp().sum())
    fast(leaf(3) * 2)
    (hidden := leaf(3) * 2).retain_grad()
    fast(hidden).backward()
    yield hidden.grad


@with_fallback
def recorded_warnings(jit):
    def function():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.warn("careful", stacklevel=1)
            return len(caught)

    yield jit(function)()


@with_fallback
def printing_to_an_object(jit):
    lines = []
    sink = types.SimpleNamespace(write=lines.append)
    yield jit(lambda: (print("a", file=sink), len(lines)))()


@with_fallback
def a_dead_reference(jit):
    kind = type("Thing", (), {})
    yield jit(lambda: weakref.ref(kind()))()()


@with_fallback
def an_ending_under_a_default_device(jit):
    def function():
        with torch.device("meta"):
            time.time()

    jit(function)()
    yield torch.ones(1).device.type


@pytest.mark.parametrize("scenario", WHOLE + WITH_FALLBACK, ids=lambda each: each.__name__)
def test_matches_eager(scenario):
    def jit(function):
        return thunderlab.jit(function, fallback=scenario in WITH_FALLBACK, executors=["torch"])

    expected = list(scenario(lambda function: function))
    torch.manual_seed(0)
    assert_same(list(scenario(jit)), expected)


def test_a_printed_tensor_shows_what_it_held_then(capsys):
    def function(x):
        print(x)
        return x.add_(1)

    fast = thunderlab.jit(function, fallback=False, executors=["torch"])
    for value in (1, 5):
        fast(torch.tensor([value]))
    assert capsys.readouterr().out == "tensor([1])\ntensor([5])\n"
    assert thunderlab.cache_hits(fast) == 1
