"""Runs the GPU tests, then times eager, torch.compile and thunderlab on Llama-sized work in bf16.

Needs torch, Triton and transformers, a GPU with 40 GB, and pytest for the tests. A time is wall
time for one step in a run of steps, so it is the larger of the host's and the device's.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import thunderlab  # noqa: E402
from thunderlab.executors.registry import default_executors  # noqa: E402
from thunderlab.util.closeness import compare  # noqa: E402

# Llama 2 7B's sizes, on a batch of 4 sequences of 2,048 tokens.
BATCH, LENGTH, HIDDEN, INTERMEDIATE, HEADS, VOCABULARY = 4, 2048, 4096, 11008, 32, 32000
TOKENS = BATCH * LENGTH
ROUNDS, ROUND_SECONDS = 7, 0.04

SYSTEMS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda f: f,
    "compile": lambda f: torch.compile(f, dynamic=False),
    "compile+graphs": lambda f: torch.compile(f, dynamic=False, mode="reduce-overhead"),
    "thunderlab": lambda f: thunderlab.jit(f, fallback=False),
    "thunderlab+graphs": lambda f: thunderlab.jit(
        f, executors=[*default_executors(), "cudagraphs"], fallback=False
    ),
}


@dataclass
class Workload:
    """With `weights`, a step also takes their gradients."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...] = ()


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def tokens(*shape: int) -> Tensor:
    return torch.randint(VOCABULARY, shape, device="cuda")


def trained(function: Callable[..., Tensor], *inputs: Tensor) -> Workload:
    return Workload(
        function, inputs, tuple(x.requires_grad_() for x in inputs if x.is_floating_point())
    )


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    y = (x + residual).float()
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def masked_softmax(scores: Tensor, hidden: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(hidden, float("-inf")).softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


class LanguageModel(torch.nn.Module):
    def __init__(self, family: str, layers: int, train: bool) -> None:
        import transformers

        super().__init__()
        if family == "llama":
            config = transformers.LlamaConfig(num_hidden_layers=layers)
        else:
            config = transformers.GPT2Config(
                n_layer=layers, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
            )
        config.use_cache = False
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
        self.train(train).requires_grad_(train)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, labels=ids).loss if self.training else self.model(ids).logits


def language_model(family: str, layers: int, shape: tuple[int, int], train: bool) -> Workload:
    model = LanguageModel(family, layers, train)
    return Workload(model, (tokens(*shape),), tuple(model.parameters()) if train else ())


def norm_inputs() -> tuple[Tensor, ...]:
    return normal(TOKENS, HIDDEN), normal(TOKENS, HIDDEN), normal(HIDDEN)


def rope_inputs() -> tuple[Tensor, ...]:
    width = HIDDEN // HEADS
    return normal(BATCH, LENGTH, HEADS, width), normal(LENGTH, width), normal(LENGTH, width)


def causal_scores() -> tuple[Tensor, ...]:
    hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    return normal(1, HEADS, LENGTH, LENGTH), hidden


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "rms_norm": lambda: Workload(rms_norm, norm_inputs()),
    "rope": lambda: Workload(rope, rope_inputs()),
    "masked_softmax": lambda: Workload(masked_softmax, causal_scores()),
    "rms_norm_train": lambda: trained(rms_norm, *norm_inputs()),
    "layer_norm_train": lambda: trained(
        layer_norm, normal(TOKENS, HIDDEN), normal(HIDDEN), normal(HIDDEN)
    ),
    "swiglu_train": lambda: trained(
        swiglu, normal(TOKENS, INTERMEDIATE), normal(TOKENS, INTERMEDIATE)
    ),
    "bias_gelu_train": lambda: trained(
        bias_gelu, normal(TOKENS, INTERMEDIATE), normal(INTERMEDIATE)
    ),
    "cross_entropy_train": lambda: trained(
        cross_entropy, normal(TOKENS, VOCABULARY), tokens(TOKENS)
    ),
    "llama_prefill": lambda: language_model("llama", 4, (1, LENGTH), train=False),
    "llama_one_token": lambda: language_model("llama", 4, (1, 1), train=False),
    "llama_train": lambda: language_model("llama", 2, (2, LENGTH), train=True),
    "gpt2_train": lambda: language_model("gpt2", 4, (8, 1024), train=True),
}


def make_step(
    workload: Workload, function: Callable[..., Tensor], seed: Tensor
) -> Callable[[], Any]:
    def step() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        result = function(*workload.inputs)
        if not workload.weights:
            return result
        return result, torch.autograd.grad(result, workload.weights, seed)

    return step


def seconds_per_step(step: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def measure(workload: Workload, systems: list[str]) -> dict[str, dict[str, float]]:
    """The systems take turns, and each is first compared with eager."""
    seed = torch.randn_like(workload.function(*workload.inputs))
    expected = make_step(workload, workload.function, seed)()
    steps, first_step, counts = {}, {}, {}
    for name in systems:
        step = steps[name] = make_step(workload, SYSTEMS[name](workload.function), seed)
        first_step[name] = seconds_per_step(step, 1)
        seconds_per_step(step, 10)
        found = compare(step(), expected, precision=torch.bfloat16)
        if not found:
            print(f"  {name} differs from eager: {found.description}")
        counts[name] = max(3, round(ROUND_SECONDS / seconds_per_step(step, 3)))
    samples: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(ROUNDS):
        for name in systems[:: 1 if turn % 2 else -1]:
            steps[name]()
            samples[name].append(seconds_per_step(steps[name], counts[name]))
    return {
        name: {"step": statistics.median(samples[name]), "first_step": first_step[name]}
        for name in systems
    }


def run_tests() -> bool:
    if importlib.util.find_spec("pytest") is None:
        print("pytest is not installed, so the GPU tests did not run")
        return True
    workers = ["-n", "8"] if importlib.util.find_spec("xdist") else []
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *workers,
        "-k",
        "not without_a_gpu and not driver",
        "tests/gpu",
    ]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:24}" + "".join(f"{cell:>19}" for cell in cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the times, in seconds, to this file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    passed = options.no_tests or run_tests()

    systems, results = list(dict.fromkeys(["eager", *options.systems])), {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print_row("ms a step (first, s)", systems)
    for name in options.workloads or WORKLOADS:
        torch.manual_seed(0)
        row = results[name] = measure(WORKLOADS[name](), systems)
        print_row(name, [f"{t['step'] * 1e3:.3f} ({t['first_step']:.1f})" for t in row.values()])
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    speedups = [
        [r["eager"]["step"] / r[name]["step"] for r in results.values()] for name in systems
    ]
    print_row("speed-up, geometric mean", [f"{statistics.geometric_mean(s):.2f}" for s in speedups])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
