"""Megatron's own GPT and LLaVA, tiny, with the patches that they need to run without a GPU."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist

VOCABULARY, LENGTH, IMAGE_TOKEN, TOKENS_OF_AN_IMAGE = 64, 8, -200, 4
_AUTOCAST_DECORATORS = torch.amp.custom_fwd, torch.amp.custom_bwd


def _for_the_cpu(decorator):
    return lambda *args, **kwargs: decorator(*args, **kwargs | {"device_type": "cpu"})


@functools.cache
def set_up():
    """It patches torch for good, so call it only in processes that serve nothing else."""
    # Megatron carries only CUDA's autocast into its backward passes.
    torch.amp.custom_fwd, torch.amp.custom_bwd = map(_for_the_cpu, _AUTOCAST_DECORATORS)
    with warnings.catch_warnings(action="ignore"):
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.models.vision.clip_vit_model import CLIPViTModel
        from megatron.core.transformer.torch_norm import WrappedTorchNorm

    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    # Without Apex, the vision tower's default norm rejects the arguments that it is given.
    defaults = CLIPViTModel.__init__.__defaults__
    CLIPViTModel.__init__.__defaults__ = (WrappedTorchNorm, WrappedTorchNorm, *defaults[2:])
    parallel_state.initialize_model_parallel(dist.get_world_size())


def _config(dtype, **options):
    from megatron.core.transformer.transformer_config import TransformerConfig

    return TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=dist.get_world_size(),
        params_dtype=dtype,
        bf16=dtype is torch.bfloat16,
        **options,
    )


def _spec():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec()


def _text(length, masked):
    ids, labels = torch.randint(VOCABULARY, (2, 2, length)).unbind()
    mask = torch.ones(1, 1, masked, masked).triu(1).bool()
    return ids.clone(), torch.arange(length).repeat(2, 1), mask, labels.clone()


class GPT:
    @staticmethod
    def build(dtype, **options):
        from megatron.core.models.gpt import GPTModel

        return GPTModel(_config(dtype, **options), _spec(), VOCABULARY, 4 * LENGTH).to(dtype)

    @staticmethod
    def batch(dtype):
        *args, labels = _text(LENGTH, LENGTH)
        return args, {"labels": labels}

    @staticmethod
    def loss(output):
        return output.mean()


class LLaVA:
    @staticmethod
    def build(dtype):
        from megatron.core.models.multimodal.llava_model import LLaVAModel
        from megatron.core.transformer.enums import AttnMaskType

        vision, vision_spec = _config(dtype), _spec()
        vision.vision_model_type = "clip"
        vision_spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        language = _config(dtype), _spec(), VOCABULARY, 4 * LENGTH
        projection = _config(dtype), _spec().submodules.mlp.submodules
        sizes = {"img_h": 16, "img_w": 16, "patch_dim": 8}
        return LLaVAModel(*language, vision, vision_spec, True, *projection, **sizes).to(dtype)

    @staticmethod
    def batch(dtype):
        ids, positions, mask, labels = _text(LENGTH, LENGTH + TOKENS_OF_AN_IMAGE - 1)
        ids[torch.arange(2), torch.randint(LENGTH - 1, (2,))] = IMAGE_TOKEN
        images, tiles = torch.randn(2, 3, 16, 16, dtype=dtype), torch.ones(2, dtype=torch.int)
        options = {"labels": labels, "loss_mask": torch.ones(2, LENGTH), "num_image_tiles": tiles}
        return (images, ids, positions, mask), options

    @staticmethod
    def loss(output):
        losses, mask = output
        return (losses * mask).sum() / mask.sum()
