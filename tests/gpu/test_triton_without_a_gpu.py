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
from tests.gpu.programs import PRIMITIVES, SYMBOLIC, TILINGS
from tests.gpu.support import check_model, check_program, check_sizes
from thunderlab.executors import triton as executor
from thunderlab.executors.triton.bucketing import ShapeBucket

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(executor.is_interpreted(), reason="Triton is interpreting")

H100_PROCESSORS = 132
slow = pytest.mark.slow


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=slow)])
def test_in_the_interpreter(marks):
    names = "test_triton.py", "test_triton_sizes.py", "test_triton_updates.py"
    tests = [Path(__file__).with_name(name) for name in names]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, *tests],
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
    from thunderlab.executors.triton.building import configs

    return compiled_ptx([v for r in regions for v in configs(r, H100_PROCESSORS)[tilings]])


def compile_buckets(regions, buckets):
    from thunderlab.executors.fusion import lower
    from thunderlab.executors.triton.building import configs_of

    assert all(region.symbols for region in regions)
    pairs = [(region, bucket) for region in regions for bucket in buckets]
    return compiled_ptx([configs_of(r.trace, lower(r), H100_PROCESSORS, f)[0] for r, f in pairs])


def compiled_ptx(found):
    from triton.backends.compiler import GPUTarget

    from thunderlab.executors.triton.compiling import compile_for

    assert found
    kernels = dict.fromkeys(kernel for config in found for kernel in config.kernels)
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


def test_a_wide_kernel_compiles_for_amd(regions):
    from triton.backends.compiler import GPUTarget

    from thunderlab.executors.triton.building import configs
    from thunderlab.executors.triton.compiling import assembly, compile_for

    thunderlab.jit(lambda x: x.exp().sum(1), executors=["triton"])(torch.ones(132, 17000))
    kernels = [each for config in configs(regions[0], H100_PROCESSORS) for each in config.kernels]
    widest = max(kernels, key=lambda kernel: kernel.warps)
    compiled = compile_for(widest, GPUTarget("hip", "gfx942", 64))
    assert (widest.warps, compiled.metadata.num_warps) == (32, 16)
    assert "gfx942" in assembly([compiled])["amdgcn"]


def test_loads_are_16_bytes_wide(regions):
    x = torch.ones(512, 1024, dtype=torch.bfloat16)
    thunderlab.jit(lambda x, bias: x + bias, executors=["triton"], fallback=False)(x, x[0].clone())
    (ptx,) = compile_for_h100(regions)
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") > 0


def test_symbolic_rows_of_a_fixed_width_are_loaded_16_bytes_at_a_time(regions):
    norm = torch.nn.RMSNorm(1024, dtype=torch.bfloat16).requires_grad_(False)
    fast = thunderlab.jit(norm, executors=["triton"], dynamic=True, fallback=False)
    fast(torch.ones(3, 5, 1024, dtype=torch.bfloat16))
    (ptx,) = compile_buckets(regions, [ShapeBucket()])
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") > 0


@pytest.mark.parametrize(
    "name", [n if n == "numbers" else pytest.param(n, marks=slow) for n in SYMBOLIC]
)
def test_every_form_of_a_symbolic_kernel_compiles(name, regions):
    check_sizes(SYMBOLIC[name], "cpu", ["triton"], slice(1))
    buckets = (
        ShapeBucket(32),
        ShapeBucket(2048, is_wide=True),
        ShapeBucket(),
        ShapeBucket(splits_rows=True),
        ShapeBucket(None, True, True),
    )
    compile_buckets([region for region in regions if region.symbols], buckets)


def test_more_than_2_to_the_31_elements_are_indexed_in_64_bits(regions):
    from thunderlab.executors.base import Context
    from thunderlab.executors.triton.building import configs
    from thunderlab.ir import Builder, TensorType, Trace, Value

    for rows in (2**14, 2**16):
        x = Value(TensorType.dense((rows, 2**16), torch.bfloat16, torch.device("cpu")))
        with Builder() as builder:
            total = thunderlab.ops.sum(x * 2, (1,), False)
        executor.EXECUTOR.claim(Trace("f", (x,), tuple(builder.nodes), (total,)), Context())
    texts = [configs(region, H100_PROCESSORS)[0].text for region in regions]
    assert ["tl.int64" in text for text in texts] == [False, True]
    compile_for_h100(regions)
