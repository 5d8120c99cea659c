"""PyTorch's operator samples, captured with symbolic sizes and then called at other sizes.

    python -m tests.fuzz.resized_operators [-k PATTERN] [--executors torch] [--samples 3]

Each call has to give eager's result and gradients, or raise if eager does. Needs expecttest.
"""

import argparse
import collections
import random
import re
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import thunderlab
from thunderlab.capture.fallback import GraphBreak
from thunderlab.runtime.compiled import FallbackError

# Their results are not a function of their arguments, or other sizes crash torch itself.
SKIPPED = re.compile(r"empty|as_strided|resize|unpool|segment|ldl_solve|lu_|_unsafe|ctc|jiterator")


def resized(tree, rng):
    """Equal sizes change alike, or else a single axis changes by itself."""
    alone, chosen = rng.random() < 0.4, {0: 0, 1: 1}

    def new_size(size):
        if alone:
            return size if rng.random() < 0.8 else rng.choice((1, size + 1))
        return chosen.setdefault(size, rng.choice((size, size, size + 1, size + 2, 1, 2)))

    def resize(item):
        if not isinstance(item, torch.Tensor) or item.layout is not torch.strided:
            return item
        made = item.detach()
        for axis, size in enumerate(item.shape):
            if size:
                made = made.index_select(axis, torch.arange(new_size(size)) % size)
        return made.clone().requires_grad_(item.requires_grad)

    return tree_map(resize, tree)


def outcome(function, arguments):
    def copied(item):
        is_tensor = isinstance(item, torch.Tensor)
        return item.detach().clone().requires_grad_(item.requires_grad) if is_tensor else item

    args, kwargs = tree_map(copied, arguments)
    torch.manual_seed(0)
    try:
        results = tree_leaves(function(*args, **kwargs))
    except FallbackError:
        raise
    except Exception as error:
        return error
    wanted = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    roots = [x for x in results if getattr(x, "requires_grad", False) and x.is_floating_point()]
    if roots and wanted:
        try:
            total = sum(root.sin().sum() for root in roots)
            results += torch.autograd.grad(total, wanted, materialize_grads=True)
        except Exception as error:
            results.append(type(error))
    return results


def problem_with(operator, sample, executors, tally):
    def function(*args, **kwargs):
        return operator(*args, **kwargs)

    fast = thunderlab.jit(function, executors=executors, fallback=False, dynamic=True)
    rng, original = random.Random(0), ((sample.input, *sample.args), sample.kwargs)
    for call in range(6):
        arguments = resized(original, rng) if call else original
        expected, hits = outcome(function, arguments), thunderlab.cache_hits(fast)
        shapes = [tuple(x.shape) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        try:
            actual = outcome(fast, arguments)
        except FallbackError as error:
            return None if error.__cause__ is None else f"at {shapes}: {error}"
        except GraphBreak as fault:
            return f"at {shapes}: {fault}"
        tally["calls"] += 1
        tally["hits"] += thunderlab.cache_hits(fast) - hits
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            if type(actual) is not type(expected):
                return f"at {shapes}: {actual!r:.150} instead of {expected!r:.150}"
            continue
        if len(actual) != len(expected):
            return f"at {shapes}: {len(actual)} results instead of {len(expected)}"
        for ours, theirs in zip(actual, expected, strict=True):
            try:
                if isinstance(theirs, torch.Tensor | float):
                    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-6, atol=1e-6)
                else:
                    assert ours == theirs, f"{ours} instead of {theirs}"
            except AssertionError as error:
                return f"at {shapes}: {' '.join(str(error).split())[:200]}"
    return None


def problems(pattern, executors, count, tally, first=0):
    from torch.testing._internal import common_methods_invocations as database

    for info in database.op_db[first:]:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        dtypes = info.supported_dtypes("cpu")
        if not re.search(pattern, name) or SKIPPED.search(name) or torch.float64 not in dtypes:
            continue
        if "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ()):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = [*info.sample_inputs("cpu", torch.float64, info.supports_autograd)]
            samples = [s for s in samples if max(getattr(s.input, "shape", [2]), default=0) > 1]
            for sample in random.Random(0).sample(samples, min(count, len(samples))):
                if problem := problem_with(info.op, sample, executors, tally):
                    yield f"{name} {problem}\n    captured with {sample.summary():.300}"
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a regular expression for the operators' names")
    parser.add_argument("--executors", help="names with commas between them")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="how many operators to skip")
    options, tally = parser.parse_args(), collections.Counter()
    executors = options.executors and options.executors.split(",")
    for problem in problems(options.k, executors, options.samples, tally, options.first):
        tally["problems"] += 1
        print(problem, flush=True)
    print(dict(tally))
    return bool(tally["problems"])


if __name__ == "__main__":
    sys.exit(main())
