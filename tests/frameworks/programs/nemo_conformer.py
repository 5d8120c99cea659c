import lightning.pytorch as lightning
import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from tests.frameworks import samples

LETTERS = list(" abcdefg")


def module(name, **options):
    return {"_target_": f"nemo.collections.asr.modules.{name}", **options}


def batch(step):
    frames, letters = 480 * samples.length(step), 5 + step % 4
    return (
        torch.randn(3, frames),
        torch.tensor([frames, frames - 500, frames // 2]),
        torch.randint(len(LETTERS), (3, letters)),
        torch.tensor([letters, letters - 1, 3]),
    )


class PrintingLosses(lightning.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        print("result", outputs["loss"].item())


config = {
    "preprocessor": module("AudioToMelSpectrogramPreprocessor", features=16),
    "spec_augment": module("SpectrogramAugmentation", freq_masks=1, time_masks=2, freq_width=3),
    "encoder": module("ConformerEncoder", feat_in=16, n_layers=1, d_model=32, conv_kernel_size=5),
    "decoder": module("ConvASRDecoder", feat_in=32, num_classes=len(LETTERS), vocabulary=LETTERS),
    "optim": {"name": "adamw", "lr": 1e-3},
}
trainer = lightning.Trainer(
    max_epochs=1,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    log_every_n_steps=10,
    callbacks=[PrintingLosses()],
)
model = EncDecCTCModel(OmegaConf.create(config), trainer)
# jit: model = thunderlab.jit(model)
loader = DataLoader([batch(step) for step in range(samples.steps())], None)
# %%
trainer.fit(model, loader)
