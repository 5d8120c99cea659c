"""A tiny Stable Diffusion pipeline and LLaVA, whole, and trained in reduced precision."""

import copy
import string

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers

import thunderlab
from tests.models.architectures import GROUPED, SIZE, TOKENS
from tests.support import kernels

pytestmark = pytest.mark.slow


def pipeline():
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {
        word: at for at, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])
    }
    text = transformers.CLIPTextConfig(**SIZE, vocab_size=64, bos_token_id=0, eos_token_id=1)
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **blocks,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        **blocks,
    )
    return diffusers.StableDiffusionPipeline(
        vae,
        transformers.CLIPTextModel(text),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    )


def test_the_pipeline_gives_eagers_image():
    pipe = pipeline()
    fast = thunderlab.jit(pipe)
    for seed, prompt in enumerate(("a red cat", "fog on water")):
        images = []
        for each in (fast, pipe):
            torch.manual_seed(seed)
            images.append(each(prompt, num_inference_steps=3, output_type="pt").images)
        torch.testing.assert_close(*images, rtol=1e-3, atol=1e-3)
    children = {child.name: child for child in fast._thunderlab.children}
    for name in ("CLIPTextModel", "UNet2DConditionModel", "Decoder"):
        assert kernels(children[name]) and children[name].hits and not children[name].events


class Denoising(torch.nn.Module):
    def __init__(self):
        super().__init__()
        pipe = pipeline()
        self.vae, self.encoder = (
            pipe.vae.requires_grad_(False),
            pipe.text_encoder.requires_grad_(False),
        )
        self.unet, self.scheduler = pipe.unet, pipe.scheduler

    def forward(self, pixels, ids):
        latents = self.vae.encode(pixels).latent_dist.sample() * self.vae.config.scaling_factor
        noise, steps = torch.randn_like(latents), torch.randint(1000, (len(ids),))
        noisy = self.scheduler.add_noise(latents, noise, steps)
        return F.mse_loss(
            self.unet(noisy, steps, self.encoder(ids)[0]).sample.float(), noise.float()
        )


class Captioning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlavaConfig(
            text_config=GROUPED | TOKENS | {"model_type": "llama"},
            vision_config=SIZE
            | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
            image_token_index=3,
            image_seq_length=4,
        )
        self.model = transformers.LlavaForConditionalGeneration(config)

    def forward(self, pixels, ids):
        ids = F.pad(ids, (4, 0), value=3)
        return self.model(input_ids=ids, pixel_values=pixels, labels=ids).loss


def losses(model, dtype):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype is torch.float16)
    curve = []
    for _ in range(20):
        with torch.autocast("cpu", dtype):
            loss = model(torch.randn(2, 3, 16, 16), torch.randint(4, 12, (2, 8)))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("task", [Denoising, Captioning])
def test_training_follows_eagers_loss(task, dtype):
    model = task()
    fast = thunderlab.jit(copy.deepcopy(model), fallback=False)
    torch.testing.assert_close(losses(fast, dtype), losses(model, dtype), rtol=2e-2, atol=0)
    assert thunderlab.cache_misses(fast) <= 2
    assert kernels(fast) and kernels(fast, backward=True)
