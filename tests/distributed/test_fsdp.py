from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import thunderlab
from tests.distributed.support import on_ranks
from tests.distributed.training import (
    functions,
    fused_calls,
    gradients,
    language_loss,
    llama,
    sharded,
    train,
)


def jit(module):
    return thunderlab.jit(module, fallback=False)


def jit_after():
    fast = jit(sharded(llama()))
    return fast, [fast]


def jit_before():
    fast = sharded(jit(llama()))
    return fast, [fast]


def root_only():
    fast = jit(fully_shard(llama()))
    return fast, [fast]


def layers_before():
    model = llama()
    layers = model.model.layers
    for at, layer in enumerate(layers):
        layers[at] = jit(layer)
    return sharded(model), list(layers)


def layers_after():
    model = llama()
    layers = model.model.layers
    for at, layer in enumerate(layers):
        layers[at] = jit(fully_shard(layer))
    return fully_shard(model), list(layers)


def layers_in_a_group():
    model = llama()
    layers = model.model.layers
    for at, layer in enumerate(layers):
        layers[at] = jit(layer)
    fully_shard(list(layers))
    return fully_shard(model), list(layers)


def follows_eager(arrange):
    model, jitted = arrange()
    assert_close(train(model, 20), train(sharded(llama()), 20))
    for fast in jitted:
        assert fused_calls(fast) >= 20
        assert (thunderlab.cache_misses(fast), thunderlab.cache_hits(fast)) == (1, 19)


@pytest.mark.parametrize(
    ("arrange", "size"),
    [
        (jit_after, 2),
        (layers_before, 2),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (jit_before, 2),
                (root_only, 2),
                (layers_after, 2),
                (layers_in_a_group, 2),
                (jit_after, 4),
            ]
        ),
    ],
)
def test_a_llama_follows_eager(arrange, size):
    on_ranks(size, follows_eager, arrange)


def different_lengths():
    def loss_of(model, step):
        return language_loss(model, step, length=8 + step * torch.distributed.get_rank())

    fast = jit(sharded(llama()))
    assert_close(train(fast, 4, loss_of), train(sharded(llama()), 4, loss_of))
    (layers,) = (each for each in functions(fast) if "Layer" in each.name)
    assert fused_calls(layers) == 8


@pytest.mark.slow
def test_one_rank_recompiles_alone():
    on_ranks(2, different_lengths)


def layer_compilations(**options):
    fast = jit(sharded(llama(num_hidden_layers=3, **options)))
    assert_close(train(fast, 2), train(sharded(llama(num_hidden_layers=3, **options)), 2))
    layers = [each for each in functions(fast) if "Layer" in each.name]
    cache_entries = [cache_entry for each in layers for cache_entry in each.cache_entries]
    assert len({cache_entry.program for cache_entry in cache_entries}) == 1
    return [cache_entry.calls for cache_entry in cache_entries]


def test_identical_layers_share_a_compilation():
    assert on_ranks(2, layer_compilations) == [[6], [6]]


@pytest.mark.slow
def test_layers_that_read_their_index_share_all_but_their_guards():
    assert on_ranks(2, layer_compilations, use_cache=True) == [[2, 2, 2], [2, 2, 2]]


def layers_that_differ():
    def build():
        model = llama(num_hidden_layers=3)
        model.model.layers[1].self_attn.scaling = 3.0
        return sharded(model)

    fast = jit(build())
    assert_close(train(fast, 2), train(build(), 2))
    layers = [each for each in functions(fast) if "Layer" in each.name]
    assert len({each.last.program for each in layers}) == 2


@pytest.mark.slow
def test_a_layer_that_differs_has_a_compilation_of_its_own():
    on_ranks(2, layers_that_differ)


def accumulates(arrange):
    def run(model):
        for step in range(3):
            model.set_requires_gradient_sync(step == 2)
            language_loss(model, step).backward()
        return gradients(model)

    assert_close(run(arrange()[0]), run(sharded(llama())))


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [jit_before, jit_after])
def test_the_methods_of_a_sharded_module_work(arrange):
    on_ranks(2, accumulates, arrange)


def checkpointed(how):
    def build():
        model = llama()
        layers = model.model.layers
        if how == "around the hooks":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            for at, layer in enumerate(layers):
                layers[at] = checkpoint_wrapper(layer)
        return sharded(model)

    fast = jit(build())
    assert_close(train(fast, 3), train(build(), 3))
    (layers,) = (each for each in functions(fast) if each.name.endswith(("Layer", "Wrapper")))
    assert fused_calls(layers) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("how", ["around the hooks", "inside the hooks"])
def test_checkpointed_layers_are_compiled(how):
    on_ranks(2, checkpointed, how)


def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fast = jit(sharded(llama(), mp_policy=policy))
    ours, eager = train(fast, 2), train(sharded(llama(), mp_policy=policy), 2)
    exact = train(sharded(llama()), 2)

    def error(history):
        pairs = zip(history[-1][1], exact[-1][1], strict=True)
        return torch.cat([(one - other).flatten() for one, other in pairs]).norm()

    assert 0 < error(ours) < 1.5 * error(eager)
    assert fused_calls(fast) >= 4


@pytest.mark.slow
def test_mixed_precision_is_as_close_to_exact_as_eager():
    on_ranks(2, mixed_precision)


def order_of_reductions():
    fast = jit(sharded(llama()))
    events = []
    for at, layer in enumerate(fast.model.layers):
        layer.set_all_reduce_hook(lambda _, at=at: events.append(f"reduced {at}"))
    train(fast, 1)
    (layers,) = (each for each in functions(fast) if "Layer" in each.name)
    (known,) = layers.last.program.backward._functions
    noting = {
        pattern: lambda saved, run=function: events.append("compute") or run(saved)
        for pattern, function in known.items()
    }
    events.clear()
    with mock.patch.dict(known, noting):
        train(fast, 1)
    return events


def test_a_layer_is_reduced_before_the_next_one_runs_backward():
    for events in on_ranks(2, order_of_reductions):
        assert events == ["compute", "reduced 1", "compute", "reduced 0"]


def measures_a_resharded_layer():
    fast = jit(sharded(llama()))
    train(fast, 1)
    (layers,) = (each for each in functions(fast) if "Layer" in each.name)
    assert layers.last.example_inputs.inputs() is None


def test_freed_parameters_are_not_replayed():
    on_ranks(2, measures_a_resharded_layer)
