from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel

from tests.frameworks import samples

config = BertConfig(vocab_size=samples.VOCABULARY, **samples.transformer_sizes())
BertModel(config).save_pretrained("bert")
samples.word_tokenizer().save_pretrained("bert")
model = SentenceTransformer("bert", device="cpu")
# jit: model = thunderlab.jit(model)
questions = samples.sentences(samples.steps())
answers = [each.split(" ", 3)[-1] for each in questions]
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(**samples.trainer_options()),
    train_dataset=Dataset.from_dict({"question": questions, "answer": answers}),
    loss=MultipleNegativesRankingLoss(model),
    callbacks=samples.printing_losses(),
)
# %%
trainer.train()
print("result", *model.encode(questions[:4])[:, 0].tolist())
