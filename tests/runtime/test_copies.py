"""A copy runs its own weights, compiled with the same options."""

import abc
import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import AveragedModel

import thunderlab

OPTIONS = {"executors": ["torch"], "fallback": False, "dynamic": False}
jit = functools.partial(thunderlab.jit, **OPTIONS)


def renaming(method):
    return lambda self, x: method(self, x)


def through(net, x):
    return net.layer(x)


class Caller:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net.layer(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)

    @torch.no_grad()
    def frozen(self, x):
        return self.layer(x)

    @renaming
    def renamed(self, x):
        return self.layer(x)

    @jit
    def decorated(self, x):
        return self.layer(x)

    def total(self, x):
        return self.layer(x).sum()

    def generate(self, x):
        return self(x)


@jit
def doubled(x):
    return x * 2


def reloaded(item):
    torch.save(item, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIERS = [copy.deepcopy, reloaded, lambda net: AveragedModel(net).module]
TARGETS = {
    "forward": lambda net: net.forward,
    "frozen": lambda net: net.frozen,
    "renamed": lambda net: net.renamed,
    "decorated": lambda net: net.decorated,
    "partial": lambda net: functools.partial(through, net),
    "object": Caller,
}


def assert_runs_its_own_weights(call, twin):
    for _ in range(2):
        twin.layer.bias.data += 1
        x = torch.randn(4, 3)
        torch.testing.assert_close(call(x), twin.layer(x))


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_module_with_a_compiled_attribute(copier, target):
    net = Net()
    net.forward = jit(TARGETS[target](net))
    net(torch.randn(4, 3))
    twin = copier(net)
    assert_runs_its_own_weights(twin, twin)
    assert (thunderlab.cache_hits(twin.forward), thunderlab.cache_hits(net.forward)) == (1, 0)
    assert twin.forward._thunderlab.options == net.forward._thunderlab.options


@pytest.mark.parametrize("copier", COPIERS[:2])
def test_the_wrapper_copied_before_its_owner(copier):
    net = Net()
    net.forward = jit(net.forward)
    forward, twin = copier((net.forward, net))
    assert forward is twin.forward
    assert_runs_its_own_weights(forward, twin)


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("name", ["forward", "generate", "decorated"])
def test_a_compiled_module_whose_method_was_put_back(copier, name):
    fast = jit(Net())
    setattr(fast, name, getattr(fast, name))
    twin = copier(fast)
    assert_runs_its_own_weights(getattr(twin, name), twin)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_gradient_function(copier):
    net = Net()
    net.slope = thunderlab.grad(net.total, **OPTIONS)
    twin = copier(net)
    twin.layer.weight.data += 1
    torch.testing.assert_close(twin.slope(torch.randn(3)), twin.layer.weight.sum(0))
    assert (thunderlab.cache_misses(twin.slope), thunderlab.cache_misses(net.slope)) == (1, 0)


def test_functions_are_copied_and_bound_as_plain_ones_are():
    fast = jit(through)
    assert copy.deepcopy(fast) is copy.copy(fast) is fast
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    slope = pickle.loads(pickle.dumps(thunderlab.grad(doubled, **OPTIONS)))
    assert slope(torch.ones(())).item() == 2
    assert inspect.signature(fast) == inspect.signature(through)
    holder = type("Holder", (), {"call": jit(functools.partial(torch.mul, 3))})
    assert holder().call(torch.ones(1)).item() == 3


class Decorated(nn.Module):
    @thunderlab.jit
    def forward(self, x):
        return x.sin() + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "convert",
    [
        torch.fx.symbolic_trace,
        torch.jit.script,
        pytest.param(
            lambda net: torch.export.export(net, (torch.ones(2),)).module(), marks=pytest.mark.slow
        ),
    ],
)
def test_torchs_tracers_take_a_decorated_forward(convert):
    assert inspect.isfunction(Decorated.forward)
    x = torch.randn(2)
    torch.testing.assert_close(convert(Decorated())(x), x.sin() + 1)


def test_a_compiled_method_or_object_has_the_originals_attributes():
    net = Net()
    assert jit(net.forward).__self__ is net and jit(net.forward).__func__ is Net.forward
    assert jit(Caller(net)).net is net and not hasattr(jit(Caller(net)), "__self__")


def test_a_decorator_around_a_compiled_function_is_not_dropped():
    outer = functools.wraps(doubled)(lambda x: doubled(x) + 1)
    assert jit(outer)(torch.ones(1)).item() == 3


def test_a_shallow_copy_and_a_replica_have_attributes_of_their_own():
    fast, x = jit(nn.Linear(3, 2)), torch.randn(4, 3)
    copy.copy(fast).eval()
    assert fast.training
    for scale in (2, 3):
        replica = fast._replicate_for_data_parallel()
        replica.weight, replica.bias = fast.weight * scale, fast.bias * scale
        torch.testing.assert_close(replica(x), nn.functional.linear(x, *fast.parameters()) * scale)
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (1, 1)


def test_no_registry_of_classes_hears_of_the_wrapper():
    heard = []

    class Registry(abc.ABCMeta):
        def __new__(cls, name, *rest, **options):
            heard.append(name)
            return super().__new__(cls, name, *rest, **options)

    class Base(Net, metaclass=Registry):
        def __init_subclass__(cls, *, key):
            heard.append(key)

    class Model(Base, key="model"):
        pass

    fast = jit(Model())
    assert_runs_its_own_weights(fast, fast)
    assert heard == ["Base", "Model", "model"]
    assert isinstance(fast, Model) and not isinstance(Model(), type(fast))


def test_lazy_and_parametrized_modules_stay_themselves():
    lazy, x = thunderlab.jit(nn.LazyLinear(2), executors=["torch"]), torch.randn(4, 3)
    lazy(x)
    normed = jit(parametrizations.weight_norm(nn.Linear(3, 2)))
    assert isinstance(lazy, nn.Linear) and parametrize.is_parametrized(normed)
    for fast in (lazy, normed):
        twin = copy.deepcopy(fast)
        twin.bias.data += 1
        assert list(twin.state_dict()) == list(fast.state_dict())
        torch.testing.assert_close(twin(x), fast(x) + 1)
