import copy

import pytest
import torch
import transformers

import thunderlab
from tests.closeness import assert_close_at_own_scale
from tests.support import kernels

NAME = "distilbert/distilgpt2"


@pytest.mark.slow
def test_distilgpt2_logits_loss_and_gradients():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    fast = thunderlab.jit(copy.deepcopy(model), fallback=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    for text in ("The tide comes in twice a day", "A compiler turns code into other code"):
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :6]
        results = []
        for each in (fast, model):
            output = each(input_ids=ids, labels=ids)
            grads = torch.autograd.grad(output.loss, list(each.parameters()))
            results.append((output.logits, output.loss, grads))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
        for ours, eager in zip(results[0][2], results[1][2], strict=True):
            assert_close_at_own_scale(ours, eager, 1e-3)
    assert thunderlab.cache_hits(fast) == 1
    assert kernels(fast) and kernels(fast, backward=True)
