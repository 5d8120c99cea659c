"""The base of the executors that take their regions from the fusion planner."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from thunderlab.executors.base import Context, Executor
from thunderlab.executors.fusion import Built, Policy, Region, fuse
from thunderlab.executors.kernel.validation import Candidate, validated
from thunderlab.ir import Kind, Node, Trace
from thunderlab.util.dependencies import forbid_storing
from thunderlab.util.locks import reentrant_lock

_MAX_CACHED = 4096


class FusingExecutor(Executor):
    """Builds equal regions once, and validates each new kernel on its first run."""

    def __init__(self) -> None:
        self._candidates: OrderedDict[Hashable, Candidate | str] = OrderedDict()
        self._lock = reentrant_lock()

    def tensors_refusal(self, node: Node) -> str | None:
        """Why it cannot work on the node's device or dtypes."""
        raise NotImplementedError

    def operator_refusal(self, node: Node) -> str | None:
        """Why it has no translation of this primitive."""
        return None

    def build(self, regions: Sequence[Region]) -> Sequence[Candidate | str]:
        """For each of the distinct `regions`, its candidate or why there is none."""
        raise NotImplementedError

    def toolchain(self) -> Hashable:
        """What a candidate depends on, apart from its region."""
        return None

    def wants_parts(self, node: Node) -> bool:
        if any(value.type is None for value in (*node.inputs, *node.outputs)):
            return False
        if node.op.kind is Kind.COMPOSITE:
            return self.tensors_refusal(node) is None
        return self._refusal(node) is None

    def _refusal(self, node: Node) -> str | None:
        return self.tensors_refusal(node) or self.operator_refusal(node)

    def _candidates_for(self, regions: list[Region]) -> list[Candidate | str]:
        toolchain = self.toolchain()
        keys = [(toolchain, region.key) for region in regions]
        with self._lock:
            cache = self._candidates
            new = {key: each for key, each in zip(keys, regions, strict=True) if key not in cache}
            cache.update(zip(new, self.build(list(new.values())), strict=True))
            found = [cache[key] for key in keys]
            while len(cache) > _MAX_CACHED:
                cache.popitem(last=False)
        if str in map(type, found):
            forbid_storing()
        return found

    def claim(self, trace: Trace, context: Context) -> Trace:
        def built(candidate: Candidate) -> Built:
            run_for = functools.partial(validated, candidate, following=context.following)
            return Built(run_for, candidate.sources)

        def build(regions: list[Region]) -> list[Built | str]:
            return [c if isinstance(c, str) else built(c) for c in self._candidates_for(regions)]

        return fuse(trace, context, Policy(self.name, self._refusal), build)


def device_refusal(node: Node, *device_types: str) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.device.type not in device_types:
            return f"it runs on {value.device.type}"
    return None
