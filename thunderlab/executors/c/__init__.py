"""The `c` executor: fused regions as vectorised, threaded C. See docs/fusion.md."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable

import torch

from thunderlab.executors import native
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.c import expressions
from thunderlab.executors.c.in_place.claiming import as_one_stage, claim_updates
from thunderlab.executors.c.launcher import make_launcher
from thunderlab.executors.c.writer import write
from thunderlab.executors.fusion import Built, Policy, Region, fuse, lower
from thunderlab.executors.fusion.sizes import may_exceed
from thunderlab.ir import Kind, Node, Trace

_MOST_SCALAR_CALLS = 2048
_MOST_REMEMBERED = 4096

_kernels: dict[Hashable, Built] = {}


def _declines(node: Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.type is None or value.device.type != "cpu":
            return "it is not on the CPU"
        if value.dtype not in expressions.VALUE_TYPES:
            return f"there are no C kernels for {value.dtype}"
    if node.op.kind is not Kind.POINTWISE:
        return None
    name, dtype = node.op.name, node.inputs[-1].dtype
    if not expressions.supports(name, dtype):
        return f"there is no C for {name} on {dtype}"
    calls_libm = name in expressions.POLYNOMIALS and dtype is torch.float64
    if calls_libm and may_exceed(node.output.numel, _MOST_SCALAR_CALLS):
        return f"torch has a vectorised {name} on {dtype}, and C's is not"
    return None


def _build(regions: list[Region]) -> list[Built | str]:
    """Repeated layers have equal regions, which are lowered, written and built once."""
    machine = native.machine_key()
    results: dict[Hashable, Built | str | None] = {
        region.key: _kernels.get((machine, region.key)) for region in regions
    }
    new = list({region.key: region for region in regions if not results[region.key]}.values())
    nests = [lower(region) for region in new]
    sources = [write(nest) for nest in nests]
    libraries = native.build_all([source.helpers + source.text for source in sources])
    if len(_kernels) > _MOST_REMEMBERED:
        _kernels.clear()
    for region, nest, source, library in zip(new, nests, sources, libraries, strict=True):
        if isinstance(library, native.BuildError):
            results[region.key] = f"its C kernel failed to build: {library}"
        else:
            run = make_launcher(library, nest, source.scratch_bytes, region.trace)
            texts = {"c": source.text} | ({"c helpers": source.helpers} if source.helpers else {})
            results[region.key] = _kernels[machine, region.key] = Built(run, texts)
    return [results[region.key] or "" for region in regions]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"thunderlab fuses nothing on the CPU: {reason}", stacklevel=2)


class CExecutor(Executor):
    name = "c"
    description = "Fuses pointwise, view and reduction chains into vectorised, threaded C"

    def unavailable_reason(self) -> str | None:
        if reason := native.unavailable_reason():
            _warn_once(reason)
        return reason

    def wants_parts(self, node: Node) -> bool:
        if _declines(node) is not None:
            return False
        # The parts of a large float64 composite would be split by the functions declined above.
        is_large_double = any(
            x.dtype is torch.float64 and may_exceed(x.numel, _MOST_SCALAR_CALLS)
            for x in node.inputs
        )
        return node.op.kind is not Kind.COMPOSITE or not is_large_double

    def claim(self, trace: Trace, context: Context) -> Trace:
        updating = claim_updates(trace, context, _declines)
        fused = fuse(updating, context, Policy(self.name, _declines), _build)
        return fused if updating is trace else as_one_stage(updating, fused)


EXECUTOR = CExecutor()
