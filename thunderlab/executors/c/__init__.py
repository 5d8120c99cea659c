"""The `c` executor: fused regions as vectorised, threaded C. See docs/fusion.md."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from thunderlab.executors import native
from thunderlab.executors.base import Context
from thunderlab.executors.c import expressions
from thunderlab.executors.c.families import write_all
from thunderlab.executors.c.in_place.blocks import claim_block_updates, find_block_updates
from thunderlab.executors.c.in_place.claiming import claim_updates
from thunderlab.executors.c.launcher import make_launcher
from thunderlab.executors.fusion import Region
from thunderlab.executors.fusion.size_symbols import may_exceed
from thunderlab.executors.kernel.executor import FusingExecutor
from thunderlab.executors.kernel.prebuilt import CountedReference, prebuilt
from thunderlab.executors.kernel.validation import Candidate
from thunderlab.executors.updates.replacing import as_one_stage
from thunderlab.ir import Kind, Node, SymExpr, TensorType, Trace

_MAX_SCALAR_CALLS = 2048


def _declines(node: Node) -> str | None:
    name = node.op.name if node.op.kind is Kind.POINTWISE else None
    return _refusal(name, *[value.type for value in node.inputs + node.outputs])


@functools.lru_cache(maxsize=4096)
def _refusal(name: str | None, *types: TensorType) -> str | None:
    """`name` is that of a pointwise primitive. The result's type comes last."""
    for form in types:
        if form is None or form.device.type != "cpu":
            return "it is not on the CPU"
        if form.dtype not in expressions.VALUE_TYPES:
            return f"there are no C kernels for {form.dtype}"
    if name is None:
        return None
    dtype = types[-2].dtype
    if not expressions.supports(name, dtype):
        return f"there is no C for {name} on {dtype}"
    calls_libm = name in expressions.POLYNOMIALS and dtype is torch.float64
    if calls_libm and may_exceed(types[-1].numel, _MAX_SCALAR_CALLS):
        return f"torch has a vectorised {name} on {dtype}, and C's is not"
    return None


def _build(regions: Sequence[Region]) -> list[Candidate | str]:
    written = write_all(regions)
    sources = list(dict.fromkeys(each.source for each in written))
    texts = [source.helpers + source.text for source in sources]
    libraries = dict(zip(sources, native.build_all(texts), strict=True))
    built: list[Candidate | str] = []
    for region, (nest, source) in zip(regions, written, strict=True):
        library = libraries[source]
        if isinstance(library, native.BuildError):
            built.append(f"its C kernel failed to build: {library}")
            continue
        fallback = CountedReference(region.trace)
        run = make_launcher(library, nest, source.scratch_bytes, fallback)
        candidate = prebuilt(region.trace, run, fallback, native.identity_of(library))
        candidate.sources["c"] = source.text
        if source.helpers:
            candidate.sources["c helpers"] = source.helpers
        sizes = [nest.sizes.original(SymExpr({(symbol,): 1})) for symbol in nest.sizes.names]
        sizes += map(nest.sizes.original, nest.starts.values())
        candidate.c_arguments = source.scratch_bytes, (*sizes, *nest.numbers)
        built.append(candidate)
    return built


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"thunderlab fuses nothing on the CPU: {reason}", stacklevel=2)


class CExecutor(FusingExecutor):
    name = "c"
    description = "Fuses pointwise, view and reduction chains into vectorised, threaded C"

    def unavailable_reason(self) -> str | None:
        if reason := native.unavailable_reason():
            _warn_once(reason)
        return reason

    def tensors_refusal(self, node: Node) -> str | None:
        return _declines(node)

    def toolchain(self) -> Hashable:
        return native.machine_key()

    def build(self, regions: Sequence[Region]) -> list[Candidate | str]:
        return _build(regions)

    def wants_parts(self, node: Node) -> bool:
        if _declines(node) is not None:
            return False
        if node.op.kind is not Kind.COMPOSITE:
            return True
        # The parts of a large float64 composite would be split by the functions declined above.
        return not any(
            x.dtype is torch.float64 and may_exceed(x.numel, _MAX_SCALAR_CALLS) for x in node.inputs
        )

    def claim(self, trace: Trace, context: Context) -> Trace:
        fuse = functools.partial(super().claim, context=context)
        # The kernel for all updates would store a result that other nodes read too.
        candidates = find_block_updates(trace, context, _declines)
        shared = {each.write.id for each in candidates if each.is_needed_elsewhere}
        others = replace(context, unfused=context.unfused | shared)
        updating = claim_updates(trace, others, _declines)
        large = find_block_updates(updating, context, _declines)
        in_blocks = claim_block_updates(updating, large, fuse)
        stages = dict.fromkeys((updating, in_blocks, fuse(in_blocks)))
        return functools.reduce(as_one_stage, [each for each in stages if each is not trace])


EXECUTOR = CExecutor()
