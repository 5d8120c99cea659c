"""Turns a kernel's text into something that can be launched."""

from __future__ import annotations

import functools
import linecache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from thunderlab.executors.native import cache
from thunderlab.executors.triton.writer import HEADER, KernelSource
from thunderlab.util.generated_code import define, file_name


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
        "num_warps": source.warps,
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
