from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from tests.frameworks import samples

tokenizer = samples.word_tokenizer()
model = get_peft_model(samples.llama(), LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
# jit: model = thunderlab.jit(model)
trainer = Trainer(
    model,
    TrainingArguments(**samples.trainer_options()),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(each) for each in samples.sentences(samples.steps())],
    callbacks=samples.printing_losses(),
)
# %%
trainer.train()
