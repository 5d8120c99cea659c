"""Lightning, and the libraries of Hugging Face."""

from tests.frameworks.checking import assert_follows_eager, cases
from tests.frameworks.running import command_line, jit, magic, record

# A cell names a call after its variable.
MAIN_CALLS = {
    "lightning_fit": "Tagger.training_step",
    "peft_trainer": "PeftModelForCausalLM",
    "accelerate_loop": ("LlamaForCausalLM", "model"),
    "trl_sft": "LlamaForCausalLM",
    "sentence_embeddings": ("MultipleNegativesRankingLoss", "SentenceTransformer"),
}


@cases(dict(zip(MAIN_CALLS, (command_line, jit, magic, record, record), strict=True)))
def test_training(program, way, steps):
    assert_follows_eager(program, way, steps, opens_on=MAIN_CALLS[program])


@cases({"diffusers_pipeline": magic})
def test_sampling(program, way, steps):
    assert_follows_eager(program, way, steps, opens_on="UNet2DConditionModel", mode="eval")
