"""`generate` runs natively, and the model's calls in it are compiled: prefill apart from decode.

The two differ in their arguments and in which sizes vary, so each has a cache of its own.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thunderlab.capture import is_capturing
from thunderlab.capture.automatic_dynamic import Forecast
from thunderlab.integrations import generation_rules  # noqa: F401
from thunderlab.runtime import fallback, hooks
from thunderlab.runtime.nesting import before_inlining

_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids", "inputs_embeds")


# Among a call's arguments and a cache's layers: each tensor's rank, and its axis of tokens.
_LENGTHS = {
    **dict.fromkeys(("input_ids", "attention_mask", "position_ids", "token_type_ids"), (2, 1)),
    **dict.fromkeys(("keys", "values"), (4, 2)),
    "inputs_embeds": (3, 1),
    "cache_position": (1, 0),
}
_PICKING = frozenset(("argmax", "multinomial", "topk", "Categorical"))
_GROWING = frozenset(("cat", "concat", "concatenate", "hstack", "append"))


def is_generation_loop(function: types.FunctionType) -> bool:
    """Whether it has a loop that picks tokens, by its name or by the names that the loop uses.

    Unrolled, that would be one trace for each length of text. A wrong answer costs only time.
    """
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    if code.co_name == "forward":  # Routing to experts has the same names.
        return False
    is_named = code.co_name.lstrip("_").startswith("generate")
    if not is_named and _PICKING.isdisjoint(code.co_names):
        return False
    steps = list(dis.get_instructions(code))
    for jump in (each for each in steps if "BACKWARD" in each.opname):
        body = (each for each in steps if jump.argval <= each.offset < jump.offset)
        names = {each.argval for each in body if each.opcode in dis.hasname}
        if is_named or (names & _PICKING and names & _GROWING):
            return True
    return False


def phase_of(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Prefill, decode, "" for any other module call inside a jitted `generate`, or None.

    Outside it only the arguments tell: one token for each sequence, or a key-value cache to fill.
    """
    is_in_generate = fallback.in_method_of.get() is not None
    otherwise = "" if is_in_generate else None
    if not hasattr(type(module), "generate") or (torch.is_grad_enabled() and not is_in_generate):
        return otherwise
    for tokens in (*map(kwargs.get, _TOKEN_ARGUMENTS), *args[:1]):
        if isinstance(tokens, torch.Tensor) and tokens.ndim > 1:
            has_cache = kwargs.get("use_cache") is True or kwargs.get("past_key_values") is not None
            if is_in_generate or has_cache:
                return "decode" if tokens.shape[1] == 1 else "prefill"
            return "decode" if tokens.shape[1:] == (1,) and not tokens.is_floating_point() else None
    return otherwise


def forecast_lengths(phase: str, kwargs: Mapping[str, Any]) -> Forecast | None:
    """With the growing cache of `transformers`, each length is a symbol from the first call on."""
    growing = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", ())
    if not (caches := [each for each in kwargs.values() if issubclass(type(each), growing)]):
        return None
    layers = [layer for cache in caches for layer in vars(cache).get("layers", ())]
    axes = {
        id(tensor): axis
        for named in (kwargs, *map(vars, layers))
        for name, (rank, axis) in _LENGTHS.items()
        if type(tensor := named.get(name)) is torch.Tensor and tensor.ndim == rank
    }
    return Forecast(axes, (".cumulative_length",) if phase == "decode" else ())


def methods_for(module: torch.nn.Module) -> dict[str, Any]:
    """What the class of the jitted `module` overrides."""
    methods = {
        "generate": _Generate(),
        # With a static cache on a GPU, transformers would hand decoding to torch.compile.
        "get_compiled_call": lambda self, *args, **kwargs: self.__call__,
    }
    return {name: method for name, method in methods.items() if hasattr(module, name)}


class _Generate:
    """`fast.generate`. Not a property: the name stays assignable."""

    def __get__(self, module: Any, owner: Any) -> Any:
        if module is None:
            return owner.__mro__[2].generate
        if is_capturing():
            before_inlining(module._original, module._thunderlab)
            return module._original.generate
        if not inspect.ismethod(method := module._original.generate):
            return method
        if method.__self__ is module._original:  # `self.forward` should be compiled too
            method = method.__func__.__get__(module)
        # Unlike a closure, a partial is copied with a module that it has been assigned to.
        return functools.update_wrapper(functools.partial(_generate, module, method), method)


def _generate(module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fallback.run_method(module._thunderlab, method, args, kwargs)


hooks.call_phases.append(phase_of)
hooks.forecasts.append(forecast_lengths)
hooks.module_methods.append(methods_for)
