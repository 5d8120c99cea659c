"""Seeded property tests: kernels agree with their regions, and fused traces with the originals."""

import shutil
import subprocess

import pytest
import torch

from tests.executors.random_regions import RandomTrace
from thunderlab.executors.base import Context
from thunderlab.executors.c import EXECUTOR
from thunderlab.executors.kernel.prebuilt import CountedReference
from thunderlab.ir import Kernel, map_values, validate


def assert_same(found, expected, exact):
    tolerance = 0 if exact else 1e-5 * max(1, expected.abs().max().item())
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def check_seed(seed, steps=14):
    program = RandomTrace(seed, steps)
    fused = EXECUTOR.claim(program.trace, Context())
    validate(fused)
    assert not [d for d in fused.decisions if "failed to build" in d.reason]
    tensors = {x: program.tensors[x] for x in fused.inputs}
    kernels = 0
    for node in fused.nodes:
        arguments = map_values(tensors.get, node.args)
        results = node.op.run(*arguments, **node.kwargs)
        tensors.update(zip(node.outputs, results if node.unpacks else [results], strict=True))
        if isinstance(node.op, Kernel):
            kernels += 1
            region = node.op.region
            validate(region)
            expected = region.to_callable()(*arguments)
            for value, found, wanted in zip(region.outputs, results, expected, strict=True):
                assert_same(found, wanted, exact=value not in program.inexact)
    for old, new in zip(program.trace.outputs, fused.outputs, strict=True):
        assert_same(tensors[new], program.tensors[old], exact=old not in program.inexact)
    return kernels


@pytest.fixture(autouse=True)
def no_help_from_torch(monkeypatch):
    """A kernel that handed its region back to torch would agree with it too easily."""
    monkeypatch.setattr(CountedReference, "__call__", None)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_regions_agree_with_torch(first):
    assert sum(check_seed(seed) for seed in range(first, first + 10)) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 700, 50))
def test_many_random_regions(first):
    assert sum(check_seed(seed, 8 + seed % 25) for seed in range(first, first + 50)) >= 50


@pytest.mark.parametrize("compiler", ["clang", "gcc -march=x86-64-v3", "gcc -march=x86-64"])
def test_other_compilers_and_instruction_sets(compiler, monkeypatch):
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not shutil.which(compiler.split()[0]) or ("x86" in compiler and not has_avx2):
        pytest.skip(f"{compiler} cannot be tried here")
    monkeypatch.setenv("CC", compiler)
    assert sum(check_seed(seed) for seed in range(50, 56)) >= 6


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_kernels_compile_for_arm():
    fused = [EXECUTOR.claim(RandomTrace(seed).trace, Context()) for seed in range(2)]
    texts = [n.op.sources for t in fused for n in t.nodes if isinstance(n.op, Kernel)]
    sources = [text.get("c helpers", "") + text["c"] for text in texts]
    assert sources
    command = "clang --target=aarch64-linux-gnu -O2 -fopenmp-simd -S -x c - -o -"
    for source in sources:
        subprocess.run(command.split(), input=source, text=True, capture_output=True, check=True)
