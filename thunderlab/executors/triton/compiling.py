"""Turns a kernel's text into something that can be launched."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from thunderlab.executors.native import cache
from thunderlab.executors.triton.writer import HEADER, KernelSource
from thunderlab.util.generated_code import define, file_name

_MAX_THREADS = 1024


@functools.lru_cache(maxsize=1024)
def load(source: KernelSource) -> Any:
    """The `triton.jit` function. Triton reads its text back through `linecache`."""
    text = f"{HEADER}\n\n{source.text}"
    filename = file_name(label := f"triton {cache.digest(text)}")
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    return define(source.name, text, {"__name__": __name__}, label)


def compile_for(source: KernelSource, target: GPUTarget) -> Any:
    """Needs no device. Triton keeps the result on disk."""
    alignments = {
        (position,): [["tt.divisibility", 16]]
        for position, (tensor, _) in enumerate(source.signature)
        if tensor in source.aligned
    }
    # Only what holds in every call: Triton's own launcher would compile for 1 and for each 16.
    for position, size in enumerate(source.sizes, len(source.signature)):
        if size.multiple > 1:
            alignments[position,] = [["tt.divisibility", size.multiple]]
    signature = dict(source.signature) | {size.name: size.type for size in source.sizes}
    options = {
        "num_warps": min(source.warps, _MAX_THREADS // target.warp_size),  # AMD's warps are wider.
        "num_stages": 1,
        # Only in debug mode does a bad index stop the kernel, as it stops torch's.
        "debug": "check_index(" in source.text,
        "sanitize_overflow": False,
        # With `x * s` fused into `x * s - max(x * s)`, a row's maximum would not give zero.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
    }
    program = ASTSource(load(source), signature, attrs=alignments)
    return triton.compile(program, target=target, options=options)


@functools.cache
def loaded(source: KernelSource, device: torch.device) -> Any:
    """The kernel, compiled and on the device for good.

    Triton 3.8 and later unload one that is collected. That spoils a stream capture under way, and
    any graph of the user's that holds the kernel.
    """
    with torch.cuda.device(device):
        compiled = compile_for(source, triton.runtime.driver.active.get_current_target())
        compiled._init_handles()
    return compiled


def assembly(kernels: Sequence[Any]) -> dict[str, str]:
    """The compiled kernels' text, under the name of their device's language."""
    language = "ptx" if "ptx" in kernels[0].asm else "amdgcn"
    return {language: "\n".join(kernel.asm[language] for kernel in kernels)}
