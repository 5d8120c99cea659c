"""What `cpu.py` times: fusible functions at odd sizes, and unmodified `transformers` models."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Workload:
    """A step calls `function(**inputs)`, and with `train` differentiates its first result."""

    function: Callable[..., Any]
    inputs: dict[str, Any]
    train: bool


def gated_residual(x: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    return residual + torch.sigmoid(gate) * torch.tanh(x)


def modulated_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def capped_log_softmax(logits: Tensor) -> Tensor:
    return (30 * torch.tanh(logits / 30)).log_softmax(-1)


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * F.gelu(gate)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 8, weight, bias))


def standardised_columns(x: Tensor) -> Tensor:
    return (x - x.mean(0)) * torch.rsqrt(x.var(0) + 1e-5)


_FUNCTIONS: dict[Callable[..., Tensor], dict[str, tuple[int, ...]]] = {
    gated_residual: {"x": (1021, 1999), "gate": (1999,), "residual": (1021, 1999)},
    modulated_layer_norm: {"x": (7, 333, 1151), "scale": (7, 1151), "shift": (7, 1151)},
    capped_log_softmax: {"logits": (251, 10007)},
    geglu: {"x": (3, 411, 2 * 1365)},
    group_norm_silu: {"x": (5, 96, 61, 67), "weight": (96,), "bias": (96,)},
    standardised_columns: {"x": (4099, 517)},
}


def _function_workload(function: Callable[..., Tensor], train: bool) -> Workload:
    shapes = _FUNCTIONS[function]
    inputs = {name: torch.randn(shape, requires_grad=train) for name, shape in shapes.items()}
    return Workload(function, inputs, train)


def _text(vocabulary: int, *shape: int) -> dict[str, Tensor]:
    tokens = torch.randint(3, vocabulary, shape)
    return {"input_ids": tokens, "labels": tokens}


def _images(count: int, side: int) -> dict[str, Tensor]:
    pixels = torch.randn(count, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(100, (count,))}


def gpt2(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.GPT2Config(
        n_layer=4, n_embd=640, n_head=10, use_cache=False, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    return library.GPT2LMHeadModel(config), _text(config.vocab_size, 2, 100)


def llama(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.LlamaConfig(
        vocab_size=6000, hidden_size=576, intermediate_size=1536, num_hidden_layers=4,
        num_attention_heads=9, num_key_value_heads=3, use_cache=False,
    )  # fmt: skip
    return library.LlamaForCausalLM(config), _text(config.vocab_size, 3, 300)


def vit(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.ViTConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=4, num_attention_heads=6,
        num_labels=100,
    )  # fmt: skip
    return library.ViTForImageClassification(config), _images(4, 224)


def t5(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.T5Config(
        vocab_size=8000, num_layers=3, dropout_rate=0.0, use_cache=False, decoder_start_token_id=0
    )
    source, target = torch.randint(3, 8000, (4, 120)), torch.randint(3, 8000, (4, 50))
    inputs = {"input_ids": source, "decoder_input_ids": target, "labels": target}
    return library.T5ForConditionalGeneration(config), inputs


def whisper(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.WhisperConfig(encoder_layers=2, decoder_layers=2, use_cache=False)
    target = torch.randint(3, config.vocab_size, (1, 40))
    audio = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    inputs = {"input_features": audio, "decoder_input_ids": target, "labels": target}
    return library.WhisperForConditionalGeneration(config), inputs


def resnet(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.ResNetConfig(
        layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], num_labels=100
    )
    return library.ResNetForImageClassification(config), _images(8, 160)


def convnext(library: Any) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    config = library.ConvNextConfig(depths=[1, 1, 2, 1], num_labels=100, layer_scale_init_value=0.1)
    return library.ConvNextForImageClassification(config), _images(4, 192)


def _model_workload(make: Callable[..., Any], train: bool) -> Workload:
    import transformers

    model, inputs = make(transformers)
    if not train:
        del inputs["labels"]
    return Workload(model.train(train), inputs, train)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    f"{group}_{each.__name__}_{mode}": functools.partial(make, each, mode == "train")
    for group, make, members in [
        ("function", _function_workload, list(_FUNCTIONS)),
        ("model", _model_workload, [gpt2, llama, vit, t5, whisper, resnet, convnext]),
    ]
    for each in members
    for mode in ("infer", "train")
}
