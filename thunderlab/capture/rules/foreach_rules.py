"""Torch's `_foreach_` functions as one call for each tensor, which is what they are on a CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.rules import torch_calls
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.rule_tables import calls_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_UNARY = (
    "abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "neg", "reciprocal",
    "rsqrt", "sigmoid", "sign", "sin", "sqrt", "tanh", "zero",
)  # fmt: skip
# The forms that both spellings accept. An argument is a list of tensors (T), a number (n), a list
# of numbers (N), or one tensor of no dimensions (t).
_FORMS = {
    **dict.fromkeys(_UNARY, ("T",)),
    **dict.fromkeys(("add", "mul", "div"), ("TT", "Tn", "TN", "Tt")),
    **dict.fromkeys(("sub", "pow", "clamp_min", "clamp_max"), ("TT", "Tn", "TN")),
    **dict.fromkeys(("addcmul", "addcdiv"), ("TTT", "TTTn", "TTTN")),
    **dict.fromkeys(("maximum", "minimum", "copy"), ("TT",)),
    "lerp": ("TTT", "TTn", "TTN"),
    "norm": ("T", "Tn"),
}
_NUMBERS = (int, float, *VARYING)
_METHODS: dict[str, Any] = {
    "maximum": torch.Tensor.clamp_min,
    "minimum": torch.Tensor.clamp_max,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": torch.linalg.vector_norm,
}
_FUNCTIONS = [
    function
    for name in _FORMS
    for suffix in ("", "_")
    if (function := getattr(torch, f"_foreach_{name}{suffix}", None)) is not None
]


@calls_of(*_FUNCTIONS)
def for_each(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__.removeprefix("_foreach_")
    stem, lists = name.removesuffix("_"), [each for each in args if type(each) in (list, tuple)]
    for each in lists:
        capture.sources.touch(each)
    form = "".join(map(_letter, args))
    takes = {("add", "TT"): "alpha", ("add", "Tt"): "alpha", ("sub", "TT"): "alpha"}
    keyword = "value" if form == "TTT" and stem.startswith("addc") else takes.get((stem, form))
    if (
        form not in _FORMS[stem]
        or any(key != keyword or type(each) not in _NUMBERS for key, each in kwargs.items())
        or len(set(map(len, lists))) != 1
        or not _is_worth_expanding([x for each in args for x in _items(each)], kwargs)
    ):
        return torch_calls.call(capture, function, args, kwargs)
    method = _METHODS.get(name) or getattr(_torch.TensorBase, name)
    results = []
    for position in range(len(args[0])):
        operands = [each[position] if type(each) in (list, tuple) else each for each in args]
        keywords = {"value": operands.pop()} if len(operands) == 4 else kwargs
        results.append(torch_calls.call(capture, method, tuple(operands), keywords))
    return args[0] if name.endswith("_") else tuple(results)


def _items(argument: Any) -> Any:
    return argument if type(argument) in (list, tuple) else (argument,)


def _letter(argument: Any) -> str:
    is_list, items = type(argument) in (list, tuple), _items(argument)
    if items and all(type(each) in TENSORS for each in items):
        return "T" if is_list else "?" if argument.ndim else "t"
    if items and all(type(each) in _NUMBERS for each in items):
        return "N" if is_list else "n"
    return "?"


def _is_worth_expanding(items: list[Any], kwargs: dict[str, Any]) -> bool:
    """A GPU's own kernels take many tensors at once, but would specialize a varying number."""
    tensors = [each for each in items if type(each) in TENSORS]
    if not all(each.is_floating_point() and each.numel() for each in tensors):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    varies = any(
        type(each) in VARYING and not each.is_specialized for each in (*items, *kwargs.values())
    )
    return varies or all(each.is_cpu for each in tensors)
