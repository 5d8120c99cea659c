"""The methods of a jitted module other than `forward`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same, kernels
from thunderlab.runtime.compiled import CompiledFunction


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)
        self.register_buffer("average", torch.zeros(4))
        self.seen = []

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, z):
        return self.decoder(z).tanh() * 2

    def training_step(self, batch, weight=1.0):
        return (self.forward(batch["x"]) - batch["x"]).square().mean() * weight

    def sample(self, count):
        return self.decoder(torch.randn(count, 4)).sigmoid() * 2

    def penalty(self):
        return sum(each.abs().sum() for each in self.parameters())

    @torch.no_grad()
    def track(self):
        self.average.mul_(0.5).add_(self.encoder.bias)

    def remember(self, x):
        self.seen.append(x.shape)
        return self

    def part(self):
        return self.encoder

    def save(self, path):
        torch.save(self.encoder.state_dict(), path)

    @torch.no_grad()
    def continue_from(self, x, steps):
        for _ in range(steps):
            x = torch.cat([x, torch.eye(8)[self(x)[-1:].argmax(-1)]])
        return x


def counts(fast):
    return thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)


def test_each_method_is_compiled_and_counted():
    model = Codec()
    fast = thunderlab.jit(model, fallback=False)
    for _ in range(3):
        z, batch = torch.randn(5, 4), {"x": torch.randn(5, 8)}
        assert_same(fast.decode(z), model.decode(z))
        assert kernels(fast) and thunderlab.last_traces(fast)[0].name == "Codec.decode"
        losses = [each.training_step(batch, weight=2.0) for each in (fast, model)]
        assert_same(*(torch.autograd.grad(loss, model.encoder.weight) for loss in losses))
        assert kernels(fast, backward=True)
        assert_same(fast.forward(batch["x"]), model(batch["x"]))
    assert counts(fast) == (6, 3)


@pytest.mark.parametrize(
    ("name", "args", "hits"), [("sample", (3,), 3), ("penalty", (), 2), ("track", (), 2)]
)
def test_so_is_one_that_is_given_no_tensor(name, args, hits):
    model = Codec()
    fast = thunderlab.jit(copy.deepcopy(model))
    for seed in range(4):
        results = []
        for each in (fast, model):
            torch.manual_seed(seed)
            results.append((getattr(each, name)(*args), each.average))
        assert_same(*results)
    assert counts(fast) == (hits, 1)


def test_methods_without_tensor_work_are_left_alone(tmp_path, monkeypatch):
    model = Codec()
    fast = thunderlab.jit(model, fallback=False)
    for size in range(1, 9):
        assert fast.remember(torch.ones(size)) is fast
    assert model.seen == [(size,) for size in range(1, 9)]
    monkeypatch.delattr(CompiledFunction, "call")
    for _ in range(3):
        fast.remember(torch.ones(1))
        fast.save(tmp_path / "encoder.pt")
        assert fast.part() is model.encoder and fast.eval() is fast
        fast.load_state_dict(fast.state_dict())
    assert counts(fast) == (0, 0)


def test_a_method_looks_and_is_copied_like_the_original():
    fast, z = thunderlab.jit(Codec()), torch.randn(2, 4)
    assert inspect.signature(fast.training_step) == inspect.signature(Codec().training_step)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        nn.init.zeros_(twin.decoder.weight)
        assert_same(twin.decode(z), twin.decoder.bias.tanh().expand(2, 8) * 2)
        assert counts(twin) == (0, 1)


def test_a_switch_reaches_the_methods():
    fast, z = thunderlab.jit(Codec()), torch.randn(2, 4)
    expected = fast.decode(z)
    thunderlab.set_executors(fast, ["torch"])
    assert_same(fast.decode(z), expected)
    assert not kernels(fast) and counts(fast) == (1, 1)


def test_a_method_is_part_of_a_jitted_function_that_calls_it():
    model = Codec()
    fast = thunderlab.jit(model)
    outer = thunderlab.jit(lambda z: fast.part()(fast.decode(z)), fallback=False)
    for z in torch.randn(3, 2, 4):
        assert_same(outer(z), model.encoder(model.decode(z)))
    assert (counts(outer), counts(fast)) == ((2, 1), (0, 0))


def test_a_loop_over_tokens_is_not_unrolled():
    model, x = Codec(), torch.randn(2, 8)
    fast = thunderlab.jit(model, fallback=False)
    for steps in (3, 5, 4):
        assert_same(fast.continue_from(x, steps), model.continue_from(x, steps))
    assert counts(fast) == (10, 2)


def test_jit_takes_options_as_a_decorator():
    @thunderlab.jit(dynamic=True, fallback=False)
    def double(x):
        return x * 2

    for x in map(torch.randn, (3, 4, 5)):
        assert_same(double(x), x * 2)
    assert counts(double) == (2, 1)
    with pytest.raises(TypeError, match="not a NoneType"):
        thunderlab.jit(None)
