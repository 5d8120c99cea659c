"""What the built-in transforms gain and cost. Contenders take turns. It needs `transformers`.

python benchmarks/transforms.py [decoding] [perplexity] [recompute] [autocast]
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from cpu_workloads import WORKLOADS

import thunderlab
from thunderlab.extend import Autocast, Recompute, Transform
from thunderlab.util.timer import time_calls

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Chapters of the language reference that ships with Python.
CHAPTERS = ("execmodel", "objects", "exceptions", "comparisons", "import", "calls", "assignment")


def pretrained(name: str) -> tuple[Any, torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(word for chapter in CHAPTERS for word in topics[chapter].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return model.eval(), torch.tensor(tokens)


def race(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    timings = time_calls(calls, budget=seconds, warmup=2, min_rounds=7)
    return {name: timing.median for name, timing in timings.items()}


@torch.no_grad()
def decoding(options: argparse.Namespace) -> None:
    """One token after a prompt of 64, through a cache of fixed size."""
    model, tokens = pretrained(options.model)

    def step_of(function: Any) -> Callable[[], object]:
        cache = model(tokens[None, :64]).past_key_values

        def step() -> None:
            function(tokens[None, 64:65], past_key_values=cache)
            for layer in cache.layers:
                layer.keys = layer.keys[..., :64, :].contiguous()
                layer.values = layer.values[..., :64, :].contiguous()

        return step

    contenders = {
        "eager": model,
        "fp32": thunderlab.jit(model, fallback=False),
        "int8": thunderlab.jit(model, transforms=["int8"], fallback=False),
    }
    times = race({name: step_of(each) for name, each in contenders.items()}, options.seconds)
    for name, seconds in times.items():
        print(f"decoding  {name:6} {seconds * 1e3:6.1f} ms  {times['fp32'] / seconds:.2f}x fp32")


@torch.no_grad()
def perplexity(options: argparse.Namespace) -> None:
    model, tokens = pretrained(options.model)
    windows = tokens[: min(len(tokens) // 512, 8) * 512].view(-1, 1, 512)

    def measured(function: Any) -> float:
        losses = [function(ids, labels=ids, use_cache=False).loss.item() for ids in windows]
        return math.exp(sum(losses) / len(losses))

    exact = measured(model)
    print(f"perplexity  eager    {exact:.3f} over {windows.numel()} tokens")
    for name in ("int8", "autocast"):
        found = measured(thunderlab.jit(model, transforms=[name], fallback=False))
        print(f"perplexity  {name:8} {found:.3f}  {found / exact - 1:+.2%}")


def training_step(function: Any, inputs: dict[str, Any]) -> Callable[[], None]:
    def step() -> None:
        function.zero_grad()
        function(**inputs).loss.backward()

    return step


def saved_bytes(function: Any, inputs: dict[str, Any]) -> int:
    """What autograd is handed to keep, apart from the parameters."""
    training_step(function, inputs)()  # A first call also keeps copies of its small inputs.
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(**inputs).loss.backward()
    for parameter in function.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def training(transform: Transform, options: argparse.Namespace) -> None:
    for name in options.workloads.split(","):
        work = WORKLOADS[f"model_{name}_train"]()
        contenders = {
            "without": thunderlab.jit(work.function, fallback=False),
            "with": thunderlab.jit(work.function, transforms=[transform], fallback=False),
        }
        saved = {key: saved_bytes(each, work.inputs) for key, each in contenders.items()}
        steps = {key: training_step(each, work.inputs) for key, each in contenders.items()}
        times = race(steps, options.seconds)
        print(
            f"{transform.name}  {name:6} saves {saved['without'] / 2**20:.1f} -> "
            f"{saved['with'] / 2**20:.1f} MiB ({saved['with'] / saved['without']:.1%}), "
            f"a step takes {times['without'] * 1e3:.0f} -> {times['with'] * 1e3:.0f} ms "
            f"({times['with'] / times['without'] - 1:+.0%})"
        )


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "decoding": decoding,
    "perplexity": perplexity,
    "recompute": lambda options: training(Recompute(options.share), options),
    "autocast": lambda options: training(Autocast(), options),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--model", default=PRETRAINED, help="for decoding and perplexity")
    parser.add_argument("--workloads", default="llama,gpt2,vit", help="for training")
    parser.add_argument("--share", type=float, default=1 / 3, help="the budget of recomputation")
    parser.add_argument("--seconds", type=float, default=4, help="for each race")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
