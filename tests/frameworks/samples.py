"""Data and tiny models with random weights, for the programs."""

import os
import string

import torch

VOCABULARY = 64


def steps():
    return int(os.environ.get("STEPS", "20"))


def length(step):
    """Another for each of 23 steps, in no order."""
    return 20 + step * 7 % 23


def token_batches(count, rows=4):
    return [torch.randint(3, VOCABULARY, (rows, length(step))) for step in range(count)]


def sentences(count, rows=4):
    """A word is a token. Each batch of `rows` has one of the step's length, and shorter ones."""
    lengths = [length(step) - 2 * row for step in range(count) for row in range(rows)]
    return [" ".join(f"w{n}" for n in torch.randint(3, VOCABULARY, (size,))) for size in lengths]


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unknown>"}
    words = [*special.values(), *(f"w{n}" for n in range(3, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def transformer_sizes():
    return {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **special, **transformer_sizes()))


def clip_text():
    """A tokenizer that knows single letters, and its model."""
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [each + end for each in string.ascii_lowercase for end in ("", "</w>")]
    words = {word: n for n, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    special = {"bos_token_id": 0, "eos_token_id": 1}
    config = CLIPTextConfig(vocab_size=len(words), **special, **transformer_sizes())
    return CLIPTokenizer(vocab=words, merges=[], model_max_length=12), CLIPTextModel(config)


def trainer_options():
    """For Hugging Face's trainers. The rest are their defaults."""
    return {
        "output_dir": "output",
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
    }


def printing_losses():
    from transformers import TrainerCallback

    class PrintingLosses(TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            if "loss" in logs:
                print("result", logs["loss"], logs["grad_norm"])

    return [PrintingLosses()]
