import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

from tests.frameworks.samples import VOCABULARY, steps, token_batches


class Tagger(lightning.LightningModule):
    def __init__(self, width=64, rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)
        self.accuracy = Accuracy("multiclass", num_classes=VOCABULARY)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids)))

    def training_step(self, ids, index):
        logits, targets = self.forward(ids).flatten(0, 1), ids.flatten()
        loss = F.cross_entropy(logits, targets)
        self.accuracy(logits, targets)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log("accuracy", self.accuracy)
        return loss

    def validation_step(self, ids, index):
        self.log("validation", (self(ids).argmax(-1) == ids).float().mean())

    def on_train_batch_end(self, outputs, ids, index):
        print("result", outputs["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


model = Tagger()
# jit: model = thunderlab.jit(model)
batches = token_batches(steps())
training, validation = DataLoader(batches, None), DataLoader(batches[:1], None)
trainer = lightning.Trainer(
    max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, logger=False, enable_checkpointing=False
)
# %%
trainer.fit(model, training, validation)
