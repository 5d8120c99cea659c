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


OWN_LOOP = """
    class Tiny(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 9)

        def forward(self, tokens):
            return self.head(self.table(tokens).cumsum(1).tanh() * 2)

        @torch.no_grad()
        def generate(self, tokens, count):
            for _ in range(count):
                tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], 1)
            return tokens

    def greedy(model, tokens, count):
        while tokens.shape[1] < count + 2:
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
        return tokens

    def answer(tokens):
        return model.generate(tokens, 12)

    model, prompt = Tiny(), torch.tensor([[1, 2]])
"""


@pytest.mark.parametrize(
    "call", ["model.generate(prompt, 12)", "greedy(model, prompt, 12)", "answer(prompt)"]
)
def test_the_users_own_loop_is_not_unrolled(session, call):
    session.run(OWN_LOOP)
    eager, ours = session.both(f"tokens = {call}", "--strict")
    assert torch.equal(ours["tokens"], eager["tokens"])
    (shown,) = session.shown
    assert (thunderlab.cache_hits(shown), thunderlab.cache_misses(shown)) == (10, 2)
