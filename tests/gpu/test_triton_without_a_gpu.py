"""Triton's interpreter shows that the kernels are right, and its compiler that an H100 takes them.

Triton picks between the two when it is imported, so the interpreter runs in another process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thunderlab
from tests.gpu.programs import PRIMITIVES, TILINGS
from tests.gpu.support import check_model, check_program
from thunderlab.executors import triton as executor

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(executor.is_interpreted(), reason="Triton is interpreting")

H100_PROCESSORS = 132
slow = pytest.mark.slow


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=slow)])
def test_in_the_interpreter(marks):
    tests = Path(__file__).with_name("test_triton.py")
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, tests],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]
    assert "skipped" not in finished.stdout


@pytest.fixture
def regions(monkeypatch):
    """Gathers the regions that the executor claims on the CPU, and leaves them to torch."""
    gathered = []

    def gather(new):
        gathered.extend(new)
        return ["only gathered"] * len(new)

    monkeypatch.setattr(executor, "is_interpreted", lambda: True)
    monkeypatch.setattr(executor.EXECUTOR, "_candidates", type(executor.EXECUTOR._candidates)())
    monkeypatch.setattr(executor.EXECUTOR, "build", gather)
    return gathered


def compile_for_h100(regions, tilings=slice(1)):
    from triton.backends.compiler import GPUTarget

    from thunderlab.executors.triton.building import variants
    from thunderlab.executors.triton.compiling import compile_for

    assert regions
    found = [v for region in regions for v in variants(region, H100_PROCESSORS)[tilings]]
    kernels = dict.fromkeys(kernel for variant in found for kernel in variant.kernels)
    compiled = [compile_for(kernel, GPUTarget("cuda", 90, 32)) for kernel in kernels]
    assert all(".target sm_90" in each.asm["ptx"] and each.asm["cubin"] for each in compiled)
    return [each.asm["ptx"] for each in compiled]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models_compile(family, regions):
    check_model(family, "cpu", ["triton"], torch.bfloat16, calls=1)
    compile_for_h100(regions)


@slow
@pytest.mark.parametrize("name", PRIMITIVES | TILINGS)
def test_every_primitive_and_tiling_compiles(name, regions):
    check_program((PRIMITIVES | TILINGS)[name], "cpu", ["triton"], calls=1)
    compile_for_h100(regions, slice(None))


def test_loads_are_16_bytes_wide(regions):
    x = torch.ones(512, 1024, dtype=torch.bfloat16)
    thunderlab.jit(lambda x, bias: x + bias, executors=["triton"], fallback=False)(x, x[0].clone())
    (ptx,) = compile_for_h100(regions)
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") > 0


def test_more_than_2_to_the_31_elements_are_indexed_in_64_bits(regions):
    from thunderlab.executors.base import Context
    from thunderlab.executors.triton.building import variants
    from thunderlab.ir import Builder, TensorType, Trace, Value

    for rows in (2**14, 2**16):
        x = Value(TensorType.dense((rows, 2**16), torch.bfloat16, torch.device("cpu")))
        with Builder() as builder:
            total = thunderlab.ops.sum(x * 2, (1,), False)
        executor.EXECUTOR.claim(Trace("f", (x,), tuple(builder.nodes), (total,)), Context())
    texts = [variants(region, H100_PROCESSORS)[0].text for region in regions]
    assert ["tl.int64" in text for text in texts] == [False, True]
    compile_for_h100(regions)
