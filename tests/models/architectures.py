"""Tiny, unmodified library models. Each entry gives the module and a maker of keyword arguments."""

import diffusers
import torch
import transformers

SIZE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZE | {"num_key_value_heads": 2, "head_dim": 8}
SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}


def tokens():
    ids, mask = torch.randint(4, 64, (2, 10)), torch.ones(2, 10, dtype=torch.long)
    mask[1, torch.randint(6, 9, ()) :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


def latents(**shapes):
    def inputs():
        return {name: torch.randn(shape) for name, shape in shapes.items()} | {
            "timestep": torch.randint(1000, (2,))
        }

    return inputs


def transformer(name, inputs, *options, **more):
    def build():
        kind = getattr(transformers, name)
        settings = {key: value for each in (*options, more) for key, value in each.items()}
        return kind(kind.config_class(**settings)), inputs

    return build


def language(name, *options, **more):
    return transformer(name, tokens, TOKENS, *options, **more)


def diffuser(name, inputs, **options):
    return lambda: (getattr(diffusers, name)(**options), inputs)


ARCHITECTURES = {
    "gpt2": language("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4),
    "llama": language("LlamaForCausalLM", GROUPED),
    "mistral": language("MistralForCausalLM", GROUPED, sliding_window=4),
    "qwen2": language("Qwen2ForCausalLM", GROUPED),
    "qwen3": language("Qwen3ForCausalLM", GROUPED),
    "gemma2": language("Gemma2ForCausalLM", GROUPED, sliding_window=4),
    "phi3": language("Phi3ForCausalLM", SIZE),
    "neox": language("GPTNeoXForCausalLM", SIZE),
    "gptj": language("GPTJForCausalLM", n_embd=32, n_layer=2, n_head=4, rotary_dim=4),
    "opt": language("OPTForCausalLM", SIZE, ffn_dim=48, word_embed_proj_dim=32),
    "bloom": language("BloomForCausalLM", hidden_size=32, n_layer=2, n_head=4),
    "falcon": language("FalconForCausalLM", SIZE),
    "mamba": language("MambaForCausalLM", hidden_size=16, num_hidden_layers=1, state_size=4),
    "bert": language("BertForMaskedLM", SIZE),
    "roberta": language("RobertaForMaskedLM", SIZE),
    "distilbert": language("DistilBertForMaskedLM", dim=32, hidden_dim=48, n_layers=2, n_heads=4),
    "albert": language("AlbertForMaskedLM", SIZE, embedding_size=16),
    "deberta": language("DebertaV2ForMaskedLM", SIZE, relative_attention=True),
    "bart": language("BartForConditionalGeneration", SEQ2SEQ),
    "swin": transformer(
        "SwinForImageClassification", pixels, image_size=32, embed_dim=8, depths=[2, 1],
        num_heads=[2, 2], window_size=4,
    ),
    "convnext": transformer(
        "ConvNextForImageClassification", pixels, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "mobilenet": transformer("MobileNetV1ForImageClassification", pixels, depth_multiplier=0.05),
    "dinov2": transformer(
        "Dinov2ForImageClassification", pixels, SIZE, image_size=16, patch_size=8
    ),
    "wav2vec2": transformer(
        "Wav2Vec2Model", lambda: {"input_values": torch.randn(2, 200)}, SIZE, conv_dim=(8, 8),
        conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embeddings=8, mask_time_prob=0.0,
        num_conv_pos_embedding_groups=2,
    ),
    "unet2d": diffuser(
        "UNet2DModel", latents(sample=(2, 3, 8, 8)), block_out_channels=(8, 16), norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), layers_per_block=1,
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "sd3": diffuser(
        "SD3Transformer2DModel",
        latents(hidden_states=(2, 4, 8, 8), encoder_hidden_states=(2, 5, 16),
                pooled_projections=(2, 8)),
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=16, caption_projection_dim=16,
        pooled_projection_dim=8, pos_embed_max_size=8,
    ),
}  # fmt: skip
