"""The smallest model of each common family, and its measured report, made once for all tests."""

import functools
from unittest import mock

import pytest
import torch

import thunderlab
from tests.models.architectures import (
    GROUPED,
    SEQ2SEQ,
    SIZE,
    TOKENS,
    diffuser,
    language,
    latents,
    pixels,
    tokens,
    transformer,
)
from thunderlab.report.profile import timing

ONE = SIZE | {"num_hidden_layers": 1}
VISION = ONE | {"image_size": 32, "patch_size": 16}


def captioned():
    ids, images = tokens()["input_ids"], pixels()["pixel_values"]
    return {"input_ids": ids, "pixel_values": images, "return_loss": True}


def illustrated():
    ids = tokens()["input_ids"].index_fill(1, torch.arange(4), 3)
    return {"input_ids": ids, "pixel_values": pixels()["pixel_values"], "labels": ids}


def speech():
    return {"input_features": torch.randn(2, 4, 12), "labels": tokens()["labels"]}


FAMILIES = {
    "vit": transformer("ViTForImageClassification", pixels, VISION, num_hidden_layers=2),
    "resnet": transformer(
        "ResNetForImageClassification", pixels, embedding_size=8, hidden_sizes=[16], depths=[2]
    ),
    "gpt2": language("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4),
    "llama": language("LlamaForCausalLM", GROUPED),
    "bert": language("BertForMaskedLM", ONE),
    "t5": language(
        "T5ForConditionalGeneration", d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4,
        decoder_start_token_id=0,
    ),
    "clip": transformer("CLIPModel", captioned, text_config=ONE | TOKENS, vision_config=VISION),
    "llava": transformer(
        "LlavaForConditionalGeneration", illustrated, image_token_index=3, vision_feature_layer=-1,
        text_config=GROUPED | ONE | TOKENS | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
    ),
    "whisper": transformer(
        "WhisperForConditionalGeneration", speech, SEQ2SEQ, TOKENS, num_mel_bins=4,
        max_source_positions=6, decoder_start_token_id=1,
    ),
    "mixtral": language("MixtralForCausalLM", GROUPED, ONE, num_local_experts=2),
    "unet": diffuser(
        "UNet2DConditionModel", latents(sample=(2, 4, 4, 4), encoder_hidden_states=(2, 3, 8)),
        block_out_channels=(8,), down_block_types=("CrossAttnDownBlock2D",), mid_block_type=None,
        up_block_types=("UpBlock2D",), layers_per_block=1, cross_attention_dim=8,
        attention_head_dim=2, norm_num_groups=4,
    ),
    "vae": diffuser(
        "AutoencoderKL", lambda: {"sample": torch.randn(2, 3, 4, 4)}, block_out_channels=(8,),
        norm_num_groups=4, mid_block_add_attention=False,
    ),
}  # fmt: skip
QUICK = ("vit", "resnet")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]


def loss_of(result):
    return result["loss"] if "loss" in result else result["sample"].square().mean()


@functools.cache
def trained(name):
    """The model, its batch, and the report of a forward and a backward pass."""
    torch.manual_seed(0)
    model, inputs = FAMILIES[name]()
    fast = thunderlab.jit(model, fallback=False)
    loss_of(fast(**(batch := inputs()))).backward()
    with mock.patch.object(timing, "_BUDGET", 0.0):
        return model, batch, thunderlab.explore(fast).report


def training_report(name):
    """It is shared, so copy it before changing it."""
    return trained(name)[-1]
