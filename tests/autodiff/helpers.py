import torch

import thunderlab


def matches_eager(make, scenario, *, fallback=False, rounds=3, **options):
    """Run `scenario(function, round)` on what `make()` returns, plain and compiled, and compare."""
    plain, fast = make(), thunderlab.jit(make(), fallback=fallback, **options)
    for round in range(rounds):
        seen = []
        for function in (fast, plain):
            torch.manual_seed(round)
            seen.append((scenario(function, round), torch.rand(1)))
        torch.testing.assert_close(*seen)
    return fast
