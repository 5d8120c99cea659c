"""Tokens per second of `generate` on the CPU: eager, torch.compile and thunderlab in turns.

    python benchmarks/generate.py [MODEL ...] [--cache static] [--dtype float32] [--json FILE]

A turn is one whole greedy `generate`, prefill included. Each token reads every weight once, so the
limit is the memory's bandwidth, the best seen in the same rounds, over the bytes of the weights.
Inductor's first build takes minutes; later runs find it in its cache.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from cpu import machine

import thunderlab
from thunderlab.executors import native
from thunderlab.util.timer import time_calls

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONTENDERS = ("thunderlab", "torch.compile")
PROMPT = "The lighthouse keeper climbed the stairs and saw"
_READS_IN_A_TURN = 8

# torch's own reductions read memory more slowly than this, which would flatter every contender.
_READER = """
typedef long line __attribute__((vector_size(64), aligned(8)));
struct memory { const line *lines; long each; line seen[1024]; };

static void read_share(void *context, long task) {
    struct memory *m = context;
    const long apart = m->each / 4;
    const line *at = m->lines + task * m->each, *end = at + apart;
    line seen = {0};
    for (; at < end; at++) seen |= at[0] | at[apart] | at[2 * apart] | at[3 * apart];
    m->seen[task % 1024] = seen;
}

long read_all(const line *lines, long bytes, int threads) {
    struct memory m = {lines, bytes / 64 / threads};
    parallel_for(read_share, &m, threads, threads);
    return m.seen[0][0];
}
"""


def memory_reader(nbytes: int, seconds: list[float]) -> Callable[[], None]:
    """Reads `nbytes` several times, on all threads, and notes how long each read took."""
    read_all = native.build(native.PARALLEL_FOR + _READER).read_all
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_int]
    memory = native.buffers.allocator((nbytes,), (1,), torch.uint8)().fill_(1)

    def read() -> None:
        for _ in range(_READS_IN_A_TURN):
            started = time.perf_counter()
            read_all(memory.data_ptr(), nbytes, torch.get_num_threads())
            seconds.append(time.perf_counter() - started)

    return read


def weight_bytes(model: Any) -> int:
    """Without the embedding tables of which a token reads one row."""
    tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    tables.discard(model.get_output_embeddings().weight)
    return sum(weight.nbytes for weight in model.parameters() if weight not in tables)


def prepared(contender: str, model: Any) -> Any:
    if contender == "thunderlab":
        return thunderlab.jit(model, fallback=False)
    if contender == "torch.compile":
        torch.compiler.reset()
        model.forward = torch.compile(model.forward)
    return model


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    settings = {"max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": None}
    settings |= {"cache_implementation": "static"} if options.cache == "static" else {}
    turns: dict[str, Callable[[], Any]] = {}
    rows: dict[str, dict[str, Any]] = {}
    for contender in ("eager", *options.contenders):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype)
        model = prepared(contender, model)
        turns[contender] = functools.partial(model.generate, **prompt, **settings)
        started = time.perf_counter()
        tokens = turns[contender]()[0, -options.tokens :]
        rows[contender] = {"first_s": time.perf_counter() - started}
        if contender == "eager":
            expected, nbytes, dtype = tokens, weight_bytes(model), model.dtype
        rows[contender]["tokens_as_eager"] = int((tokens == expected).cumprod(0).sum())
        turns[contender]()
        if contender == "thunderlab":
            rows[contender]["compilations"] = thunderlab.cache_misses(model)
    reads: list[float] = []
    turns["memory"] = memory_reader(nbytes, reads)
    timings = time_calls(turns, warmup=0, min_rounds=options.rounds, max_rounds=options.rounds)
    limit = 1 / min(reads)
    for contender, row in rows.items():
        pairs = zip(timings["eager"].samples, timings[contender].samples, strict=True)
        row["speed_up"] = statistics.median(eager / own for eager, own in pairs)
        row["tokens_per_s"] = options.tokens / timings[contender].median
        row["share_of_limit"] = row["tokens_per_s"] / limit
    return {"dtype": str(dtype), "weight_bytes": nbytes, "limit": limit, "contenders": rows}


def report(name: str, result: dict[str, Any], tokens: int) -> None:
    nbytes, limit = result["weight_bytes"], result["limit"]
    print(
        f"{name}, {result['dtype']}: {nbytes / 1e6:.0f} MB of weights at "
        f"{nbytes * limit / 1e9:.1f} GB/s make a limit of {limit:.1f} tokens/s"
    )
    for contender, row in result["contenders"].items():
        compilations = f", {row['compilations']} compilations" if "compilations" in row else ""
        print(
            f"  {contender:14}{row['tokens_per_s']:6.1f} tokens/s  {row['speed_up']:.2f}x eager  "
            f"{row['share_of_limit']:.0%} of the limit  (first call {row['first_s']:.1f} s"
            f"{compilations}; the first {row['tokens_as_eager']} of {tokens} tokens are eager's)",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the hub, or folders")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--cache", choices=("growing", "static"), default="growing")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if min(options.rounds, options.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{machine()}, {options.cache} cache", flush=True)
    results = {}
    for name in options.models:
        results[name] = measure(name, options)
        report(name, results[name], options.tokens)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
