from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel

from tests.frameworks import samples

tokenizer, encoder = samples.clip_text()
unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(32,),
    layers_per_block=1,
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
    cross_attention_dim=encoder.config.hidden_size,
    attention_head_dim=2,
    norm_num_groups=4,
)
vae = AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, mid_block_add_attention=False)
scheduler = PNDMScheduler(steps_offset=1, skip_prk_steps=True)
pipe = StableDiffusionPipeline(
    vae.eval(), encoder.eval(), tokenizer, unet.eval(), scheduler, None, None, None, False
)
# jit: pipe.unet, pipe.vae, pipe.text_encoder = map(thunderlab.jit, (unet, vae, encoder))
prompts = ["a " + "big " * (step % 2) + "cat"[: 1 + step % 3] for step in range(samples.steps())]
# %%
for prompt in prompts:
    images = pipe(prompt, num_inference_steps=4, output_type="pt").images
    print("result", *images.flatten()[::16].tolist())
