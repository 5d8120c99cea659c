import torch
import torch.nn.functional as F
from nemo.collections.multimodal.models.text_to_image.stable_diffusion.ldm import autoencoder
from nemo.collections.multimodal.modules.stable_diffusion.diffusionmodules import openaimodel
from nemo.collections.multimodal.modules.stable_diffusion.encoders import modules

from tests.frameworks import samples


class LatentDiffusion(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text = modules.FrozenCLIPEmbedder("clip", device="cpu", max_length=12)
        sizes = {"ch": 32, "ch_mult": (1, 1), "num_res_blocks": 1, "attn_resolutions": ()}
        channels = {"in_channels": 3, "out_ch": 3, "z_channels": 4, "double_z": True}
        self.vae = autoencoder.AutoencoderKL({"resolution": 16, **sizes, **channels}, embed_dim=4)
        self.vae.requires_grad_(False)
        self.unet = openaimodel.UNetModel(
            image_size=8,
            in_channels=4,
            model_channels=32,
            out_channels=4,
            num_res_blocks=1,
            attention_resolutions=(),
            channel_mult=(1,),
            num_heads=2,
            resblock_gn_groups=4,
            use_spatial_transformer=True,
            context_dim=64,
        )
        self.register_buffer("signal", torch.linspace(0.99, 0.05, 1000))

    def forward(self, images, captions):
        latents = self.vae.encode(images).sample()
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),))
        signal = self.signal[times].view(-1, 1, 1, 1)
        noisy = signal.sqrt() * latents + (1 - signal).sqrt() * noise
        return F.mse_loss(self.unet(noisy, times, context=self.text.encode(captions)), noise)


for part in samples.clip_text():
    part.save_pretrained("clip")
model = LatentDiffusion()
# jit: model = thunderlab.jit(model)
optimizer = torch.optim.SGD(model.unet.parameters(), 0.05)
batches = [
    (torch.randn(2, 3, 12, 2 * (samples.length(step) // 3)), ["a " + "b" * step, "c" * (step + 1)])
    for step in range(samples.steps())
]
# %%
for images, captions in batches:
    loss = model(images, captions)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("result", loss.item())
