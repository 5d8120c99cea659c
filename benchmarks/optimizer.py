"""Time a compiled optimizer step in turns with torch's own forms of it, on the CPU.

    python benchmarks/optimizer.py [-k 'gpt2 adamw'] [--clip] [--rounds 15]

A scheduler changes the learning rate at every step. `jit` compiles the whole function. `native` is
a step in code that is not traced, as in a loop under `%%thunder`, so that only the optimizer's
arithmetic is compiled. A speed-up is the median over rounds of the time of `fused=True` divided by
the contender's.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable

import torch
from cpu import machine

import thunderlab
from thunderlab.util.timer import time_calls

Shapes = list[tuple[int, ...]]


def gpt2(width: int, layers: int, words: int) -> Shapes:
    norm = [(width,), (width,)]
    sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    linears = [shape for size in sizes for shape in (size, size[1:])]
    return [(words, width), (1024, width), *(2 * norm + linears) * layers, *norm]


def llama(width: int, hidden: int, key_width: int, layers: int, words: int) -> Shapes:
    attention = 2 * [(width, width), (key_width, width)]
    feed_forward = [(hidden, width), (hidden, width), (width, hidden)]
    return [(words, width), *(attention + feed_forward + 2 * [(width,)]) * layers, (width,)]


PARAMETERS = {
    "small": gpt2(128, 4, 2000),
    "gpt2": gpt2(768, 12, 50257),
    "llama": llama(576, 1536, 192, 30, 49152),  # the shapes of SmolLM2-135M
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-3),
    "sgd": functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.9),
}
CONTENDERS = {
    "fused": {"fused": True},
    "eager": {},
    "jit": {},
    "jit-foreach": {"foreach": True},
    "native": {},
}
_FIRST_STEPS = 12


class Step:
    def __init__(self, contender: str, shapes: Shapes, optimizer: str, clip: bool) -> None:
        torch.manual_seed(0)
        self.params = [torch.nn.Parameter(torch.rand(shape)) for shape in shapes]
        for param in self.params:
            param.grad = torch.rand_like(param)
        self.optimizer = OPTIMIZERS[optimizer](self.params, **CONTENDERS[contender])
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10_000)
        self.clip, self.call = clip, self.update
        if contender.startswith("jit"):
            self.call = thunderlab.jit(self.update, fallback=False)
        elif contender == "native":
            self.call = thunderlab.jit(self.update_natively)

    def update(self) -> None:
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()
        self.scheduler.step()

    def update_natively(self) -> None:
        eval("update()", {"update": self.update})  # What `eval` runs is not traced.


def warmed_up(step: Step) -> float:
    started = time.perf_counter()
    for _ in range(_FIRST_STEPS):
        step.call()
    return time.perf_counter() - started


def measure(name: str, optimizer: str, contenders: list[str], clip: bool, rounds: int) -> None:
    """One contender at a time beside `fused=True`, as each holds gigabytes."""
    shapes = PARAMETERS[name]
    millions = sum(torch.Size(shape).numel() for shape in shapes) / 1e6
    print(f"{name} {optimizer}: {len(shapes)} tensors, {millions:.1f} M parameters", flush=True)
    peer = Step("fused", shapes, optimizer, clip)
    warmed_up(peer)
    expected = [param.detach().flatten()[:1000].clone() for param in peer.params]
    for contender in contenders:
        step = Step(contender, shapes, optimizer, clip)
        seconds = warmed_up(step)
        found = [param.detach().flatten()[:1000] for param in step.params]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        calls = {"peer": peer.call, "own": step.call}
        timings = time_calls(calls, min_rounds=rounds, max_rounds=rounds)
        pairs = zip(timings["peer"].samples, timings["own"].samples, strict=True)
        print(
            f"    {contender:12} {statistics.median(a / b for a, b in pairs):.2f}x "
            f"({1e3 * timings['own'].median:.2f} ms against {1e3 * timings['peer'].median:.2f}; "
            f"first {_FIRST_STEPS} steps {seconds:.1f} s)",
            flush=True,
        )
        del step, found, calls


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    others = [name for name in CONTENDERS if name != "fused"]
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--contenders", nargs="+", choices=others, default=others)
    parser.add_argument("--clip", action="store_true", help="clip the gradients' norm first")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    workloads = list(map(" ".join, itertools.product(PARAMETERS, OPTIMIZERS)))
    if not (chosen := [name for name in workloads if re.search(options.k, name)]):
        parser.error(f"no workload matches {options.k!r}; they are {', '.join(workloads)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(machine(), flush=True)
    for workload in chosen:
        name, optimizer = workload.split()
        measure(name, optimizer, options.contenders, options.clip, options.rounds)


if __name__ == "__main__":
    main()
