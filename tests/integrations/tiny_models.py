import torch
import transformers

VOCABULARY = 211
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
# Weights larger than the default make the next token depend on the whole context.
_CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(
        n_layer=2, n_embd=64, n_head=2, initializer_range=0.2, **_COMMON
    ),
    "llama": lambda: transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        **_COMMON,
    ),
}


def tiny_model(family):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(_CONFIGS[family]()).eval()


def prompts(*lengths):
    """Random tokens, padded on the left."""
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(2, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
