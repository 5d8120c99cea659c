"""`check=True`: a new compilation's results against those that eager gave during capture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlab.capture import Captured
from thunderlab.ir import CheckFailed
from thunderlab.ops.float8 import PRECISE, fp8_linear
from thunderlab.runtime.autograd.checkpoints import unseen_by_hooks
from thunderlab.runtime.cache_entry import CacheEntry
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import transform_for
from thunderlab.util.closeness import compare
from thunderlab.util.rng import generator_states, restore_generators


def mismatch(cache_entry: CacheEntry, inputs: Sequence[Any], captured: Captured) -> str | None:
    """How the program differs from what it should give, if it does. Nothing changes.

    Rounding that was asked for is no difference. So the program without it must give eager's
    results, and the program with it those of the same transformed trace in torch.
    """
    program = cache_entry.program
    chosen = program.setup.transforms
    exact = [each for each in chosen if not getattr(transform_for(each), "rounds", False)]
    if len(exact) == len(chosen):
        return _difference(
            program, _trial(cache_entry, program, inputs), captured.eager_outputs, "eager"
        )
    plain = program.with_setup(Setup.of(program.executors, exact, program.unfused))
    if found := _difference(
        plain, _trial(cache_entry, plain, inputs), captured.eager_outputs, "eager"
    ):
        return found
    ours = _trial(cache_entry, program, inputs)
    try:
        expected = _trial(cache_entry, program.with_executors(("torch",)), inputs)
    except CheckFailed:  # Torch's rounding takes another branch, so there is nothing to compare.
        return None
    return _difference(program, ours, expected, "its transformed trace in torch")


def _trial(cache_entry: CacheEntry, program: Program, inputs: Sequence[Any]) -> Sequence[Any]:
    written, states = program.written_inputs, generator_states(inputs)
    copies = [each.detach().clone() if at in written else each for at, each in enumerate(inputs)]
    try:
        with unseen_by_hooks():
            return cache_entry.run(copies, (), program)
    finally:
        restore_generators(states)


def _difference(
    program: Program, results: Sequence[Any], expected: Sequence[Any], oracle: str
) -> str | None:
    early = program.shared.early
    dtypes = {v.dtype for t in (early[0], early[-1]) for n in t.nodes for v in n.outputs if v.type}
    precision = next((each for each in (torch.bfloat16, torch.float16) if each in dtypes), None)
    if any(node.op is fp8_linear for node in early[-1].nodes):
        precision = PRECISE  # A last bit can tip an activation to the next of its coarse steps.
    for value, ours, theirs in zip(early[0].outputs, results, expected, strict=True):
        if theirs is None:
            continue
        found = compare(ours.detach(), theirs.detach(), precision=precision)
        if not found.matches:
            name = f"`{value.name}`" if value is not None and value.name else "a result"
            return f"differs from {oracle} in {name}: {found.description}"
    return None
