import torch
import torch.nn.functional as F
from nemo.collections.common.parts.utils import extend_instance
from nemo.collections.multimodal.models.multimodal_llm.neva import neva_model
from nemo.collections.nlp.modules.common.megatron.adapters import parallel_adapters
from transformers import CLIPVisionConfig, CLIPVisionModel

from tests.frameworks import samples

START, END, PATCHES = 1, 2, 4


class Neva(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.language = samples.llama()
        self.words = words = self.language.get_input_embeddings()
        tower = CLIPVisionConfig(image_size=16, patch_size=8, **samples.transformer_sizes())
        extend_instance(words, neva_model.NevaWordEmbeddingMixin)
        words.init_vision(CLIPVisionModel(tower), START, END, use_im_start_end=True)
        words.add_adapter(
            parallel_adapters.AdapterName.MULTIMODAL_PROJECTOR_ADAPTER,
            parallel_adapters.MultimodalProjectorAdapterConfig("mlp2x_gelu", 64, 64, True),
        )

    def forward(self, ids, media):
        self.words.set_media(media)
        logits = self.language(ids, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def batch(step):
    """Each row has its own number of images, and the media are padded to the most."""
    counts = torch.randint(4, (2 + step % 4,)).tolist()
    ids = torch.randint(3, samples.VOCABULARY, (len(counts), samples.length(step)))
    for row, count in zip(ids, counts, strict=True):
        starts = torch.arange(count) * (PATCHES + 2) + step % 2
        row[starts], row[starts + PATCHES + 1] = START, END
    return ids, torch.randn(len(counts), max(*counts, 1), 1, 3, 16, 16)


model = Neva()
# jit: model = thunderlab.jit(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
batches = [batch(step) for step in range(samples.steps())]
# %%
for ids, media in batches:
    loss = model(ids, media)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("result", loss.item())
