"""Measures what each primitive costs inside a fused C kernel, for `report/profile/charging.py`.

Prints the time per element in units of one addition, and the same for one byte read or written.
"""

import time

import torch

import thunderlab

ELEMENTS = 1 << 16  # in the cache, so that the arithmetic shows
COPIES = 6
UNARY = "sqrt rsqrt exp expm1 log log1p tanh erf sigmoid sin cos"
OPERATIONS = {
    "div": lambda x: 1.5 / x,
    "pow": lambda x: x**1.37,
    "maximum": lambda x: x.clamp_min(2.0),
    **{name: getattr(torch, name) for name in UNARY.split()},
}


def seconds_per_element(function, elements=ELEMENTS, runs=300):
    """The fastest of many runs of its one kernel, which other load on the machine cannot lower."""
    x = torch.rand(elements) + 0.5
    fast = thunderlab.jit(function, executors=["c"], fallback=False)
    fast(x)
    (kernel,) = (n.op for n in thunderlab.last_traces(fast)[-1].nodes if n.op.name != "free")
    samples = []
    for _ in range(runs):
        started = time.perf_counter()
        kernel.run(x)
        samples.append(time.perf_counter() - started)
    return min(samples) / elements


def side_by_side(operation, copies):
    return lambda x: sum(operation(x + (1 + at / 8)) for at in range(copies))


def main():
    torch.set_num_threads(1)
    few, many = (seconds_per_element(side_by_side(lambda x: x, n)) for n in (COPIES, 5 * COPIES))
    addition = (many - few) / (2 * 4 * COPIES)
    print(f"add      {addition * 1e12:.1f} ps")
    for name, operation in OPERATIONS.items():
        cost = (seconds_per_element(side_by_side(operation, COPIES)) - few) / COPIES
        print(f"{name:<8} {cost / addition:.1f}")
    for elements in (ELEMENTS, 1 << 22):
        copy = seconds_per_element(lambda x: x + 1, elements, runs=20)
        print(f"a byte, of {elements} elements: {copy / 8 / addition:.1f}")
    left, right = torch.randn(2, 256, 256)
    samples = []
    for _ in range(20):
        started = time.perf_counter()
        left @ right
        samples.append(time.perf_counter() - started)
    print(f"a matmul's flop: {min(samples) / (2 * 256**3) / addition:.2f}")


if __name__ == "__main__":
    main()
