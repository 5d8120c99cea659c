"""Short runs with their compiling, beside eager: python benchmarks/startup.py [CASE ...]

Each run is a process of its own: eager, thunderlab with an empty cache, and thunderlab again with
the cache that this left. The clock starts once the imports are done and the model is loaded.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from cpu import machine

import thunderlab

PROMPTS = (
    "The lighthouse keeper climbed the stairs and saw",
    "Three things that every gardener should know before the first frost of the year are",
    "Once upon a time",
)
RUNS = ("eager", "empty cache", "second process")
# What is compiled, and the run that uses it, which returns its results.
Case = tuple[Any, Callable[[Any], list[torch.Tensor]]]


def generate(options: argparse.Namespace) -> Case:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    for weight in model.parameters():
        weight.sum()  # It may be mapped from a file, and not yet read.
    prompts = [tokenizer(text, return_tensors="pt") for text in PROMPTS]
    settings = {"max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": None}
    return model, lambda each: [
        each.generate(**prompt, **settings)[0, -options.tokens :] for prompt in prompts
    ]


def rnn(options: argparse.Namespace) -> Case:
    """One step of training, forward and backward."""
    inputs, weight = torch.randn(options.steps, 8, 32), torch.randn(32, 32) / 8
    weight.requires_grad_()

    def loss(inputs: torch.Tensor) -> torch.Tensor:
        state = torch.zeros_like(inputs[0])
        for step in range(len(inputs)):
            state = torch.tanh(inputs[step] + state @ weight)
        return state.square().sum()

    return loss, lambda each: list(torch.autograd.grad(each(inputs), weight))


def recursion(options: argparse.Namespace) -> Case:
    sys.setrecursionlimit(sys.getrecursionlimit() + options.steps)

    def nest(x: torch.Tensor, depth: int) -> torch.Tensor:
        return nest(x, depth - 1).sin() + 1 if depth else x

    x = torch.randn(64)
    return nest, lambda each: [each(x, options.steps)]


CASES = {case.__name__: case for case in (generate, rnn, recursion)}


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run(name: str, compiles: bool, cache: str, options: argparse.Namespace) -> tuple[Any, ...]:
    """The seconds, the CPU's seconds with the C compiler's, and the results."""
    os.environ["THUNDERLAB_CACHE_DIR"] = cache
    torch.manual_seed(0)
    function, use = CASES[name](options)
    started, cpu = time.perf_counter(), cpu_seconds()
    function = thunderlab.jit(function) if compiles else function
    results = use(function)
    seconds = time.perf_counter() - started, cpu_seconds() - cpu
    return *seconds, torch.cat([each.flatten() for each in results]).tolist()


def measure(name: str, options: argparse.Namespace) -> None:
    rounds: dict[str, list[tuple[Any, ...]]] = {label: [] for label in RUNS}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for label in RUNS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    running = process.submit(run, name, label != "eager", cache, options)
                    rounds[label].append(running.result())
    eager = statistics.median(each[0] for each in rounds["eager"])
    expected = torch.tensor(rounds["eager"][0][2], dtype=torch.float64)
    print(name)
    for label, found in rounds.items():
        seconds, cpu = (statistics.median(each[at] for each in found) for at in (0, 1))
        results = torch.tensor(found[0][2], dtype=torch.float64)
        agreeing = int(torch.isclose(results, expected, rtol=1e-5, atol=1e-4).sum())
        print(
            f"  {label:15}{seconds:7.2f} s  {seconds / eager:8.2f}x eager's time  "
            f"({cpu:.2f} s of CPU; {agreeing} of {len(expected)} results are eager's)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--tokens", type=int, default=32, help="for each of three prompts")
    parser.add_argument("--steps", type=int, default=1000, help="of the RNN and the recursion")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    if min(options.rounds, options.tokens, options.steps) < 1:
        parser.error("--rounds, --tokens and --steps must be at least 1")
    print(machine(), flush=True)
    for name in options.cases:
        measure(name, options)


if __name__ == "__main__":
    main()
