"""Pasted into each script, so it imports only torch, the standard library and `C_FLAGS`."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlab.executors.native import C_FLAGS

MISMATCHES: list[str] = []

Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, str]  # shape, strides, dtype, device


def made_up(form: Form) -> torch.Tensor:
    """Floats are random. Whole numbers are zero, which is a valid index."""
    shape, strides, dtype, device = form
    size = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1
    size = 0 if 0 in shape else size
    if dtype.is_floating_point or dtype.is_complex:
        # Weights of a usual size keep the numbers of a deep model in range.
        memory = torch.randn(size, device=device) / max(shape[-1:] or (1,)) ** 0.5
    else:
        memory = torch.full((size,), dtype is torch.bool, device=device)
    return memory.to(dtype).as_strided(shape, strides)


def blank(form: Form) -> torch.Tensor:
    return torch.empty_strided(form[0], form[1], dtype=form[2], device=form[3])


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference over the largest finite value. NaN and infinities must agree."""
    found, expected = found.double(), expected.double()
    same = (found == expected) | (found.isnan() & expected.isnan())
    if same.all():
        return 0.0
    worst = (found - expected)[~same].abs().nan_to_num(torch.inf, torch.inf).max()
    return float(worst / expected.nan_to_num(0, 0, 0).abs().max())


class CKernel:
    """Runs generated C, and compares what it gives with the same region in torch."""

    def __init__(
        self,
        name: str,
        in_torch: Callable[..., Sequence[torch.Tensor]],
        source: str,
        forms: tuple[Sequence[Form], Sequence[Form]],
        scratch_bytes: int,
        sizes: Sequence[Any],
        tolerance: float,
    ) -> None:
        self.name, self.in_torch, self.source, self.forms = name, in_torch, source, forms
        self.scratch_bytes, self.sizes, self.tolerance = scratch_bytes, sizes, tolerance
        self.library: Any = None

    def build(self) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "kernel.so")
            compiler, *options = shlex.split(os.environ.get("CC") or "cc")
            command = [compiler, *C_FLAGS, "-march=native", *options, "-xc", "-", "-o", path, "-lm"]
            subprocess.run(command, input=self.source.encode(), check=True, timeout=600)
            library = ctypes.CDLL(path)
        linked = ctypes.CDLL(None)  # A preloaded OpenMP is the one that torch uses.
        if not hasattr(linked, "GOMP_parallel"):
            linked = ctypes.CDLL(torch._C.__file__)
        if hasattr(library, "openmp") and hasattr(linked, "GOMP_parallel"):  # torch's threads
            names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
            table = (ctypes.c_void_p * 3).in_dll(library, "openmp")
            table[:] = [ctypes.cast(linked[name], ctypes.c_void_p).value for name in names]
        return library

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        expected = self.in_torch(*inputs)
        try:
            self.library = self.library or self.build()
        except FileNotFoundError:
            print(f"{self.name}: there is no C compiler, so only torch ran it")
            return expected
        tensors = list(map(self.laid_out, inputs, self.forms[0]))
        outputs = list(map(blank, self.forms[1]))
        scratch = [torch.empty(self.scratch_bytes, dtype=torch.uint8)] * bool(self.scratch_bytes)
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (*tensors, *outputs, *scratch)]
        numbers = [(ctypes.c_double if type(n) is float else ctypes.c_long)(n) for n in self.sizes]
        if self.library.kernel(*pointers, *numbers, torch.get_num_threads()):
            print(f"{self.name}: the kernel handed these inputs back to torch")
            return expected
        error = max(map(relative_error, outputs, expected))
        verdict = "agrees with" if error <= self.tolerance else "DIFFERS from"
        print(f"{self.name}: C {verdict} torch (relative error {error:.1e})")
        if error > self.tolerance:
            MISMATCHES.append(self.name)
        return outputs

    @staticmethod
    def laid_out(tensor: torch.Tensor, form: Form) -> torch.Tensor:
        if tuple(tensor.shape) != form[0] or tensor.dtype is not form[2]:
            raise ValueError(f"the kernel was built for {form}, not {tensor.dtype} {tensor.shape}")
        if tensor.stride() == form[1]:
            return tensor.resolve_neg()
        copy, once = blank(form), tuple(slice(None if step else 1) for step in form[1])
        copy[once] = tensor[once]
        return copy


def finish(outputs: Sequence[Any]) -> None:
    for position, item in enumerate(outputs):
        if isinstance(item, torch.Tensor):
            odd = int((~item.isfinite()).sum())
            note = f", {odd} not finite" * bool(odd)
            print(f"output {position}: {item.dtype} {list(item.shape)}{note}")
    if MISMATCHES:
        raise SystemExit(f"these kernels differ from torch: {', '.join(MISMATCHES)}")


def pattern_gradients(pattern: Any, results: int, arguments: int, wanted: list[int]) -> Any:
    """A function from the results' gradients and the arguments to the wanted ones' gradients."""

    @torch.enable_grad()
    def backward(*inputs: Any) -> Any:
        tensors = inputs[results : results + arguments]
        leaves = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(tensors)]
        pairs = zip(pattern(*leaves), inputs, strict=False)
        roots, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        sources = [leaves[at] for at in wanted]
        return torch.autograd.grad(roots, sources, seeds, materialize_grads=True)

    return backward
