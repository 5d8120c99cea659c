"""Regions that differ only in numbers and offsets are lowered, written and built once."""

import contextlib
import runpy

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.executors.fusing import assert_identical
from tests.support import assert_same, kernels
from thunderlab.executors.c import families

STEPS = range(2, 10)
FUNCTIONS = {
    "factor and addend": lambda x, t: x[t] * (t / 7) + 0.01 * t,
    "on the left": lambda x, t: (t + 0.3) - x[t],
    "one of two numbers": lambda x, t: x[t] * 0.3 - t,
    "compared": lambda x, t: torch.where(x[t] * 9 > t, x[t], -0.1 * t),
    "filled": lambda x, t: torch.full_like(x[t], t / 3) * x[t],
    "two places": lambda x, t: x[t - 1] * x[t + 1] * t,
    "another axis": lambda x, t: x[:, t] * x[:, t] + t,
    "integers": lambda x, t: (x[t] * 9).to(torch.int8) * (11 * t) - t,
    "in a cat": lambda x, t: torch.cat([x[t], x[t + 1] * t], -1) * 3,
    "padded": lambda x, t: F.pad(x[t], (1, 2)) * t,
}


def loop_of(function):
    # A sort is opaque, so each step is a region of its own.
    return lambda x: [function(x, t).sort().values for t in STEPS]


def sources(fast, backward=False):
    return {kernel.sources["c"] for kernel in kernels(fast, backward=backward)}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in FUNCTIONS]
    + [(name, torch.bfloat16) for name in ("factor and addend", "filled")]
    + [("compared", torch.float64)],
)
def test_each_step_gets_its_own_numbers_and_offsets(name, dtype):
    loop = loop_of(FUNCTIONS[name])
    fast = thunderlab.jit(loop, executors=["c"], fallback=False)
    for _ in range(2):
        x = torch.randn(12, 11, 5).to(dtype)
        for ours, theirs in zip(fast(x), loop(x), strict=True):
            assert_identical(ours, theirs)
    assert not any(kernel.fault for kernel in kernels(fast))
    assert len(kernels(fast)) >= len(STEPS) and len(sources(fast)) <= 2


def test_a_family_is_lowered_once_forward_and_backward(monkeypatch):
    lowered, lower = [], families.lower
    monkeypatch.setattr(families, "lower", lambda *given: lowered.append(1) or lower(*given))
    weight = (torch.randn(13, 13) / 4).requires_grad_()

    def loop(x):
        state = x[0]
        for t in range(2, 40):
            state = torch.tanh(x[t] * (t / 41) + (state @ weight) * (1 - 1 / t))
        return state.square().sum()

    fast = thunderlab.jit(loop, executors=["c"], fallback=False)
    for _ in range(2):
        x = torch.randn(40, 3, 13)
        ours, theirs = ((y, *torch.autograd.grad(y, weight)) for y in (fast(x), loop(x)))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert len(kernels(fast)) + len(kernels(fast, backward=True)) > 70 and len(lowered) <= 8


def test_numbers_vary_beside_symbolic_sizes():
    loop = loop_of(FUNCTIONS["factor and addend"])
    fast = thunderlab.jit(loop, executors=["c"], fallback=False)
    for width in (3, 6, 4):
        x = torch.randn(12, 5, width)
        assert_same(fast(x), loop(x))
    assert thunderlab.cache_misses(fast) == 2 and len(sources(fast)) <= 2


def test_no_member_reads_a_pair_past_the_end_of_its_input():
    def loop(x):
        return [(x[64 * t + 1 : 64 * t + 64 : 2] * 3).sort().values for t in range(5)]

    fast, x = thunderlab.jit(loop, executors=["c"], fallback=False), torch.randn(320)
    assert_same(fast(x), loop(x))
    (source,) = sources(fast)
    assert "one_of_pair" not in source


def test_a_few_regions_keep_their_numbers_in_their_source():
    fast = thunderlab.jit(lambda x: [(x[t] * (t + 0.625)).sort() for t in range(2)])
    fast(torch.randn(2, 19))
    assert sorted("1.625f" in source for source in sources(fast)) == [False, True]


def test_a_saved_script_passes_a_members_numbers(tmp_path, capsys):
    fast = thunderlab.jit(loop_of(FUNCTIONS["factor and addend"]), executors=["c"], fallback=False)
    fast(x := torch.randn(12, 11, 5))
    fast(x)
    name, path = kernels(fast)[-1].name, tmp_path / "member.py"
    thunderlab.save_script(fast, path, name)
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(path), run_name="__main__")
    assert "double number0" in path.read_text()
    assert f"{name}: C agrees with torch" in capsys.readouterr().out
