import pytest
import torch

import thunderlab
from tests.support import kernels

SETUP = """
    from tests.integrations.tiny_models import prompts, tiny_model
    model, inputs = tiny_model("gpt2"), prompts(5, 3)

    def answer(inputs, **settings):
        return model.generate(**inputs, **settings)
"""


@pytest.mark.parametrize(
    "call",
    [
        "model.generate(**inputs, max_new_tokens=12, do_sample=True)",
        "answer(inputs, max_new_tokens=12, cache_implementation='static')",
    ],
)
def test_prefill_and_decode_are_shown_and_kept_for_the_next_run(session, call):
    session.run(SETUP)
    for run in (1, 2):
        eager, ours = session.both(f"tokens = {call}", "--strict")
        assert torch.equal(ours["tokens"], eager["tokens"])
        shown = session.shown
        assert [each.name for each in shown] == [
            "GPT2LMHeadModel decode",
            "GPT2LMHeadModel prefill",
        ]
        hits, misses = (
            sum(map(f, shown)) for f in (thunderlab.cache_hits, thunderlab.cache_misses)
        )
        assert hits + misses == 12 * run and misses <= 3
        assert all(map(kernels, shown))
