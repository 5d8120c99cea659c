"""`jit(model).generate` against eager's, on small random models."""

import gc
import threading
import weakref

import pytest
import torch
import transformers

import thunderlab
from tests.integrations.tiny_models import prompts, tiny_model
from tests.support import kernels
from thunderlab.runtime.compiled import live_functions

TOKENS = 12
STATIC = {"cache_implementation": "static"}
BOTH_CACHES = pytest.mark.parametrize("cache", [{}, STATIC], ids=["growing", "static"])


def assert_generates_as_eager(fast, model, inputs, **settings):
    settings = {"max_new_tokens": TOKENS, **settings}
    results, states = [], []
    for each in (fast, model):
        torch.manual_seed(3)
        results.append(
            each.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
        )
        states.append(torch.get_rng_state())
    ours, eager = results
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-3, atol=1e-3)
    assert torch.equal(*states)


def calls(fast):
    return thunderlab.cache_hits(fast) + thunderlab.cache_misses(fast)


@BOTH_CACHES
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_greedy_and_sampled_tokens_from_prompts_of_any_length(family, cache):
    model = tiny_model(family)
    fast = thunderlab.jit(model, fallback=False)
    for length, do_sample in [(5, False), (9, True), (3, False), (20, True)]:
        assert_generates_as_eager(fast, model, prompts(length), do_sample=do_sample, **cache)
    assert calls(fast) == 4 * TOKENS
    assert thunderlab.cache_misses(fast) <= 4
    assert kernels(fast)


@pytest.mark.parametrize("cache", [{}, pytest.param(STATIC, marks=pytest.mark.slow)])
def test_padded_batches(cache):
    model = tiny_model("llama")
    fast = thunderlab.jit(model, fallback=False)
    for lengths in [(3, 7), (9, 2, 5), (4, 6, 8, 5)]:
        assert_generates_as_eager(fast, model, prompts(*lengths), **cache)
    assert thunderlab.cache_misses(fast) <= 5


@pytest.mark.parametrize("cache", [{}, pytest.param(STATIC, marks=pytest.mark.slow)])
def test_beam_search(cache):
    model = tiny_model("gpt2")
    fast = thunderlab.jit(model, fallback=False)
    for _ in range(2):
        inputs = prompts(4, 6)
        assert_generates_as_eager(fast, model, inputs, num_beams=3, num_return_sequences=2, **cache)
    assert thunderlab.cache_misses(fast) <= 4 < thunderlab.cache_hits(fast)


def test_a_static_cache_is_updated_in_place():
    model, inputs = tiny_model("llama"), prompts(5)
    fast, caches = thunderlab.jit(model, fallback=False), []
    for each in (fast, model):
        caches.append(cache := transformers.StaticCache(config=model.config, max_cache_len=500))
        cache.early_initialization(1, 2, 16, torch.float32, torch.device("cpu"))
        before = [(layer.keys, layer.keys.data_ptr()) for layer in cache.layers]
        each.generate(**inputs, cache=cache, max_new_tokens=TOKENS)
        for layer, (keys, address) in zip(cache.layers, before, strict=True):
            assert layer.keys is keys and keys.data_ptr() == address
    for ours, eager in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(
            (ours.keys, ours.values), (eager.keys, eager.values), rtol=1e-4, atol=1e-4
        )
    nodes = thunderlab.last_traces(fast)[-1].nodes
    whole_caches = [node for node in nodes for v in node.outputs if v.shape == keys.shape]
    assert [node.op.name for node in whole_caches] == ["update_in_place"] * 4


def test_prefill_and_decode_are_two_entries():
    model, inputs = tiny_model("gpt2"), prompts(5)
    before = set(live_functions())
    fast = thunderlab.jit(model, fallback=False)
    fast.generate(**inputs, max_new_tokens=4)
    view, names = thunderlab.explore(fast), ["GPT2LMHeadModel decode", "GPT2LMHeadModel prefill"]
    assert sorted({each.call.function.name for each in view.calls}) == names
    assert sorted(each.name for each in set(live_functions()) - before) == names
    assert view.current()["name"] == names[0]
    assert thunderlab.last_traces(fast)[0].outputs[0].shape[1] == 1
    thunderlab.set_executors(fast, ["torch"])
    assert_generates_as_eager(fast, model, inputs)
    assert not kernels(fast)

    with torch.no_grad():
        fast(**inputs)
    assert {each.call.function.name for each in view.calls} == {"GPT2LMHeadModel", *names}
    assert 5 in thunderlab.last_traces(fast)[0].outputs[0].shape


def test_a_function_that_calls_generate_has_its_phases_compiled():
    model = tiny_model("gpt2")

    def answer(inputs):
        return model.generate(**inputs, max_new_tokens=TOKENS)[:, -TOKENS:]

    fast = thunderlab.jit(answer, fallback=False)
    for _ in range(2):
        inputs = prompts(5)
        assert torch.equal(fast(inputs), answer(inputs))
    assert {each["mode"] for each in thunderlab.explore(fast).current()["calls"]} == {
        "prefill",
        "decode",
    }
    assert thunderlab.cache_hits(fast) >= 2 * TOKENS - 3 and kernels(fast)


def test_transformers_does_not_hand_decoding_to_torch_compile(monkeypatch):
    model, config = tiny_model("gpt2"), transformers.CompileConfig()
    config._compile_all_devices = True  # as on a GPU
    monkeypatch.setattr(torch, "compile", None)
    fast, inputs = thunderlab.jit(model, fallback=False), prompts(5)
    tokens = fast.generate(**inputs, max_new_tokens=4, compile_config=config, **STATIC)
    assert torch.equal(tokens, model.generate(**inputs, max_new_tokens=4))
    assert calls(fast) == 4


@pytest.mark.slow
def test_an_encoder_is_compiled_too():
    config = transformers.T5Config(
        vocab_size=211, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2,
        decoder_start_token_id=0, eos_token_id=None,
    )  # fmt: skip
    model = transformers.T5ForConditionalGeneration(config).eval()
    fast = thunderlab.jit(model, fallback=False)
    for lengths in [(6, 4), (6, 3)]:
        assert_generates_as_eager(fast, model, prompts(*lengths))
    assert calls(fast) == 2 * (TOKENS + 1) and thunderlab.cache_misses(fast) <= 4


class Counting(torch.nn.Module):
    """No cache and no library: it feeds its whole text back."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 10)

    def forward(self, text):
        return self.table(text).cumsum(1).sin()

    @torch.no_grad()
    def generate(self, text, count):
        """Extends the text."""
        for _ in range(count):
            text = torch.cat([text, self(text)[:, -1:].argmax(-1)], 1)
        return text


class Wrapping(torch.nn.Module):
    """As adapters do, it passes `generate` on to the model inside."""

    def __init__(self):
        super().__init__()
        self.inner = Counting()

    def generate(self, *args):
        return self.inner.generate(*args)


@pytest.mark.parametrize("kind", [Counting, Wrapping])
def test_a_generate_of_the_users_own_on_another_thread(kind):
    model, text, results = kind(), torch.tensor([[1, 2, 3]]), []
    fast = thunderlab.jit(model, fallback=False)
    thread = threading.Thread(target=lambda: results.append(fast.generate(text, 20)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], model.generate(text, 20))
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (18, 2)


def test_generate_leaves_nothing_behind():
    model = Counting()
    fast = thunderlab.jit(model)
    assert fast.generate.__doc__ == "Extends the text."
    assert not hasattr(thunderlab.jit(model.table), "generate")
    with pytest.raises(IndexError, match="index out of range"):
        fast.generate(torch.tensor([[1, 20]]), 2)
    assert torch.nn.Module._compiled_call_impl is None
    fast.generate(torch.tensor([[1, 2]]), 2)
    before = calls(fast)
    model(torch.tensor([[1, 2]]))
    assert calls(fast) == before
    reference = weakref.ref(model)
    del model, fast
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_growing_cache_compiles_nothing_for_one_length(family):
    model = tiny_model(family)
    fast = thunderlab.jit(model, executors=["torch"])
    for length in (5, 9, 3):
        assert_generates_as_eager(fast, model, prompts(length), max_new_tokens=4)
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (10, 2)
