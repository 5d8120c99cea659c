"""Run models on many (batch, length) pairs: count compilations, and time against fixed shapes.

    python benchmarks/shapes.py [-k gpt2_train] [--pairs 50] [--dynamic]

Every pair is checked against eager. The program that served them all is then timed in turns with
`dynamic=False` programs. A ratio is the median over rounds of its time divided by theirs.
"""

from __future__ import annotations

import argparse
import itertools
import random
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from cpu import machine, relative_error

import thunderlab
from thunderlab.util.timer import time_calls

_VOCABULARY = 4000
_BATCHES, _LENGTHS = range(1, 7), range(2, 200)
_TIMED_PAIRS = ((1, 16), (2, 37), (4, 128), (3, 301))
_LARGEST_ERROR = 1e-4
_MAX_COMPILATIONS = 4
_SLOWEST_RATIO = 1.15

Inputs = dict[str, torch.Tensor]


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(
        vocab_size=_VOCABULARY, n_layer=2, n_embd=384, n_head=6, use_cache=False,
        attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


def llama() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY, hidden_size=384, intermediate_size=1024, num_hidden_layers=2,
        num_attention_heads=6, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def bert() -> torch.nn.Module:
    config = transformers.BertConfig(
        vocab_size=_VOCABULARY, hidden_size=384, intermediate_size=1536, num_hidden_layers=2,
        num_attention_heads=6, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    return transformers.BertForMaskedLM(config)


WORKLOADS = {
    f"{make.__name__}_{mode}": (make, mode == "train")
    for make, mode in itertools.product((gpt2, llama, bert), ("infer", "train"))
}


def text(batch: int, length: int, train: bool) -> Inputs:
    tokens = torch.randint(3, _VOCABULARY, (batch, length))
    return {"input_ids": tokens} | ({"labels": tokens.clone()} if train else {})


def step(call: Callable[..., Any], model: torch.nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    """The logits, or the loss and then the gradients."""
    with torch.set_grad_enabled(model.training):
        result = call(**inputs)
    if not model.training:
        return [result.logits]
    return [result.loss.detach(), *torch.autograd.grad(result.loss, list(model.parameters()))]


def largest_error(fast: Callable[..., Any], model: torch.nn.Module, pairs: int) -> float:
    errors = []
    for pair in random.Random(0).sample(list(itertools.product(_BATCHES, _LENGTHS)), pairs):
        inputs = text(*pair, model.training)
        found, expected = step(fast, model, inputs), step(model, model, inputs)
        errors += [
            relative_error(found[part], expected[part]) for part in (slice(1), slice(1, None))
        ]
    return torch.tensor(errors).max().item()  # unlike Python's, it does not drop a NaN


def ratio(fast: Callable[..., Any], model: torch.nn.Module, inputs: Inputs, rounds: int) -> float:
    fixed = thunderlab.jit(model, dynamic=False, fallback=False)
    calls = {
        "symbolic": lambda: step(fast, model, inputs),
        "fixed": lambda: step(fixed, model, inputs),
    }
    timings = time_calls(calls, warmup=3, min_rounds=rounds, budget=1)
    turns = zip(timings["symbolic"].samples, timings["fixed"].samples, strict=True)
    return statistics.median(symbolic / specialised for symbolic, specialised in turns)


def measure(name: str, options: argparse.Namespace) -> bool:
    """Whether the workload meets all three targets."""
    make, train = WORKLOADS[name]
    torch.manual_seed(0)
    model = make().train(train)
    fast = thunderlab.jit(model, dynamic=options.dynamic or None, fallback=False)
    error = largest_error(fast, model, options.pairs)
    ratios = {pair: ratio(fast, model, text(*pair, train), options.rounds) for pair in _TIMED_PAIRS}
    compilations = thunderlab.cache_misses(fast)
    times = "  ".join(f"{pair}: {each:.2f}" for pair, each in ratios.items())
    print(f"{name:12} {compilations} compilations, error {error:.0e} | {times}", flush=True)
    is_quick = max(ratios.values()) <= _SLOWEST_RATIO
    return error < _LARGEST_ERROR and compilations <= _MAX_COMPILATIONS and is_quick


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--pairs", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--dynamic", action="store_true", help="symbolic from the first call")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(options.k, name)]
    if not names:
        parser.error(f"no workload matches {options.k!r}; they are {', '.join(WORKLOADS)}")
    if not (1 <= options.pairs <= len(_BATCHES) * len(_LENGTHS) and options.rounds >= 1):
        parser.error("--pairs and --rounds must be at least 1, and there are only so many pairs")
    print(machine(), flush=True)
    verdicts = [measure(name, options) for name in names]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
