"""How compile time and memory grow with a model's depth: python benchmarks/scaling.py

Each depth is compiled in a process of its own, forward and backward, with an empty kernel cache.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def first_step(layers: int, warm_kernels: bool) -> tuple[dict[str, float], float]:
    """The first training step's seconds by phase, and the MiB that it adds to the peak memory."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["THUNDERLAB_CACHE_DIR"] = cache
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        import thunderlab

        def build(depth: int) -> LlamaForCausalLM:
            sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
            config = LlamaConfig(num_hidden_layers=depth, vocab_size=128, use_cache=False, **sizes)
            return LlamaForCausalLM(config)

        ids = torch.randint(128, (2, 16))
        warm_up = thunderlab.jit(build(3)) if warm_kernels else build(3)
        warm_up(input_ids=ids, labels=ids).loss.backward()
        fast = thunderlab.jit(build(layers), fallback=False)
        memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        loss = fast(input_ids=ids, labels=ids).loss
        forward = time.perf_counter()
        loss.backward()
        backward, entry = time.perf_counter() - forward, thunderlab._last_cache_entry(fast)
        assert entry is not None
        seconds = {
            "capture": entry.capture_seconds,
            "the forward pass": forward - start - entry.capture_seconds,
            "the backward pass": backward,
        }
        return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="the shallow model's depth")
    parser.add_argument("--warm-kernels", action="store_true", help="leave out the C compiler")
    options = parser.parse_args()
    results = []
    for layers in (options.layers, 10 * options.layers):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, memory = process.submit(first_step, layers, options.warm_kernels).result()
        results.append((seconds, memory))
        print(f"{layers:4} layers: {sum(seconds.values()):6.2f} s, {memory:6.0f} MiB")
    (shallow, memory_a), (deep, memory_b) = results
    slower = sum(deep.values()) / sum(shallow.values())
    print(f"ten times as deep: {slower:.1f}x the time, {memory_b / memory_a:.1f}x the memory")
    for phase, seconds_deep in deep.items():
        marginal = (seconds_deep - shallow[phase]) / (9 * options.layers)
        print(f"one more layer: {marginal * 1e3:5.1f} ms for {phase}")


if __name__ == "__main__":
    main()
