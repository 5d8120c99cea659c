import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

from tests.frameworks import samples

tokenizer = samples.word_tokenizer()


def collate(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = samples.llama()
# jit: model = thunderlab.jit(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = get_linear_schedule_with_warmup(optimizer, 2, 100)
loader = DataLoader(samples.sentences(2 * samples.steps()), 4, collate_fn=collate)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
# %%
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        print("result", loss.item())
