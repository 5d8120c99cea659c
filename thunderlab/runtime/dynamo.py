"""`torch.compile(model, backend="thunderlab")`: each of Dynamo's graphs goes through `jit`."""

from __future__ import annotations

from typing import Any

from thunderlab.runtime.compiled import CompiledFunction


def compiled_graph(fast: Any) -> CompiledFunction | None:
    return None
