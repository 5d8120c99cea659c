"""`einops` keeps two caches that would cost a compilation: of its back ends, and of shapes."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@instead_of("einops._backends", "get_backend")
def torch_backend(capture: Capture, function: Any, tensor: Any) -> Any:
    """Its first call searches the loaded frameworks. For a tensor the answer never changes."""
    if type(tensor) not in TENSORS:
        return enter(capture, function, (tensor,), {})
    backend = call_untraced(capture, function, tensor)
    return capture.sources.read(backend, capture.sources.constant(backend), "einops_backend")


@functools.cache
def _without_shape_cache(function: types.FunctionType) -> types.FunctionType:
    names = function.__globals__
    uncached = {"_reconstruct_from_shape": names["_reconstruct_from_shape_uncached"]}
    return types.FunctionType(function.__code__, names | uncached)


@instead_of("einops.einops", "_apply_recipe")
def apply_recipe(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A shape that is the key of a cache would be specialized, so the sizes are worked out anew."""
    return enter(capture, _without_shape_cache(function), args, kwargs)
