from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from tests.frameworks import samples

model = samples.llama()
# jit: model = thunderlab.jit(model)
trainer = SFTTrainer(
    model,
    SFTConfig(**samples.trainer_options(), bf16=False),
    train_dataset=Dataset.from_dict({"text": samples.sentences(samples.steps())}),
    processing_class=samples.word_tokenizer(),
    callbacks=samples.printing_losses(),
)
# %%
trainer.train()
