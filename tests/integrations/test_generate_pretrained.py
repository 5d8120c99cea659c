"""64 tokens from real models, which are downloaded by name."""

import pytest
import torch
import transformers

import thunderlab
from tests.support import kernels

pytestmark = pytest.mark.slow

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ("The tide comes in twice a day, and", "A compiler is")
SETTINGS = {"max_new_tokens": 64, "eos_token_id": None}


def load(name, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    return model, thunderlab.jit(model, fallback=False), prompts


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_greedy_and_sampled_tokens_are_eagers(name, cache):
    model, fast, prompts = load(name, torch.float32)
    for prompt, do_sample in zip(prompts, (False, True), strict=True):
        tokens = []
        for each in (fast, model):
            torch.manual_seed(0)
            options = {"do_sample": do_sample, "cache_implementation": cache}
            tokens.append(each.generate(**prompt, **SETTINGS, **options))
        assert torch.equal(*tokens)
    assert thunderlab.cache_misses(fast) <= 4
    assert thunderlab.cache_hits(fast) + thunderlab.cache_misses(fast) == 128
    assert kernels(fast, "c") and kernels(fast, "gemm")


def test_bf16_is_as_near_to_float32_as_eager_is():
    """Its best two logits are often equal, so even eager's own two caches give different texts."""
    model, fast, (prompt, _) = load(LLAMA, torch.bfloat16)
    ours = fast.generate(
        **prompt, **SETTINGS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert thunderlab.cache_misses(fast) <= 4 and kernels(fast, "gemm")
    with torch.no_grad():
        eager = model(ours.sequences).logits[0, -65:-1].float()
        exact = model.float()(ours.sequences).logits[0, -65:-1]

    def distance(logits):
        return (logits.softmax(-1) - exact.softmax(-1)).abs().sum(-1).mean()

    assert distance(torch.cat(ours.logits)) < 1.25 * distance(eager)
