"""An executor that leaves some of its regions to the next one, as `tune` chooses.

Among the executors' names, "c-3f9a1c08" says that `c` skips the regions with that signature. A
signature is the same in every process, so a magic line can carry it.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable

from thunderlab.executors.base import Context, Executor
from thunderlab.executors.registry import skip_of
from thunderlab.ir import Kernel, Kind, Node, Trace


def signature(region: Trace) -> str:
    """Of the operations and their types, so equal layers share it."""
    parts = [
        (node.op.name, [str(value.type) for value in (*node.inputs, *node.outputs)])
        for node in region.nodes
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def skip_name(kernel: Kernel) -> str:
    return f"{kernel.executor}-{signature(kernel.region)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Skipping(Executor):
    """`inner`, without the regions that `skips` name."""

    inner: Executor
    skips: frozenset[str]

    def __post_init__(self) -> None:
        vars(self).update(name=self.inner.name, marking=self.inner.marking)

    @property
    def fuses(self) -> bool:
        return self.inner.fuses

    def wants_parts(self, node: Node) -> bool:
        return self.inner.wants_parts(node)

    def claim(self, trace: Trace, context: Context) -> Trace:
        claimed = self.inner.claim(trace, context)
        skipped = {
            part.id
            for node in claimed.nodes
            if isinstance(node.op, Kernel) and skip_name(node.op) in self.skips
            for part in node.op.region.nodes
            if part.op.kind not in (Kind.VIEW, Kind.FACTORY)  # Other regions may hold these too.
        }
        if not skipped:
            return claimed
        return self.inner.claim(
            trace, dataclasses.replace(context, unfused=context.unfused | skipped)
        )


def with_skips(executor: Executor, names: Iterable[str]) -> Executor:
    skips = frozenset(name for name in names if skip_of(name) == executor.name)
    return Skipping(executor, skips) if skips else executor
