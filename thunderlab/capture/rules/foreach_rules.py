"""Torch's `_foreach_` functions as one call for each tensor, which is what they are on a CPU.

So is the kernel of Adam with `fused=True`.
"""

from __future__ import annotations

import math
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
    **dict.fromkeys(("sub", "clamp_min", "clamp_max"), ("TT", "Tn", "TN")),
    **dict.fromkeys(("addcmul", "addcdiv"), ("TTT", "TTTn", "TTTN")),
    **dict.fromkeys(("maximum", "minimum", "copy"), ("TT",)),
    "lerp": ("TTT", "TTn", "TTN"),
    "norm": ("T", "Tn"),
    "pow": ("TT", "Tn", "TN", "nT"),
}
_NUMBERS = (int, float, *VARYING)
_METHODS: dict[str, Any] = {
    "maximum": torch.Tensor.clamp_min,
    "minimum": torch.Tensor.clamp_max,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": torch.linalg.vector_norm,
    "pow": torch.pow,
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
        or not _is_worth_expanding(stem, [x for each in args for x in _items(each)], kwargs)
    ):
        return torch_calls.call(capture, function, args, kwargs)
    method = _METHODS.get(name) or getattr(_torch.TensorBase, name)
    results = []
    for position in range(len(lists[0])):
        operands = [each[position] if type(each) in (list, tuple) else each for each in args]
        keywords = {"value": operands.pop()} if len(operands) == 4 else kwargs
        results.append(torch_calls.call(capture, method, tuple(operands), keywords))
    return args[0] if name.endswith("_") else tuple(results)


@calls_of(_torch.fused_adam_, _torch.fused_adamw_)
def fused_adam(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Left whole, it would run on copies of its tensors, and compile for each learning rate."""
    scaling = [kwargs.get(key) for key in ("grad_scale", "found_inf")]
    options = {key: kwargs.get(key) for key in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    for each in args:
        capture.sources.touch(each)
    tensors = [tensor for each in args for tensor in _items(each)]
    if (
        any(each is not None for each in scaling)
        or any(type(each) not in _NUMBERS for key, each in options.items() if key != "lr")
        or len(args) != 6
        or not all(type(each) in TENSORS for each in tensors)
        or not _is_worth_expanding("adam", tensors, {})
    ):
        return torch_calls.call(capture, function, args, kwargs)
    options |= {"maximize": kwargs["maximize"], "is_decoupled": function is _torch.fused_adamw_}
    versions = [each._version for each in tensors]
    for at in range(len(args[0])):
        largest = args[4][at] if kwargs["amsgrad"] else None
        capture.call(_adam, (*(each[at] for each in args[:4]), largest, args[5][at]), options)
    # Torch's kernel counts as no write, so a backward pass that is still to run does not mind it.
    _torch.unsafe_set_version_counter(tensors, versions)
    return None


def _adam(
    param: torch.Tensor,
    grad: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    largest: torch.Tensor | None,
    step: torch.Tensor,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    is_decoupled: bool,
) -> None:
    """Capture interprets it. As in torch's kernel, only what is stored is rounded to a half."""
    dtype = torch.float64 if param.dtype is torch.float64 else torch.float32
    value, grad, step = param.to(dtype), grad.to(dtype), step.to(dtype)
    grad = -grad if maximize else grad
    if weight_decay and is_decoupled:
        value = value * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + value * weight_decay
    first = mean.to(dtype) * beta1 + grad * (1 - beta1)
    second = square.to(dtype) * beta2 + grad * grad * (1 - beta2)
    mean.copy_(first)
    square.copy_(second)
    if largest is not None:
        second = torch.maximum(largest.to(dtype), second)
        largest.copy_(second)
    spread = second.sqrt() / _bias_correction(beta2, step).sqrt() + eps
    param.copy_(value - first * lr / _bias_correction(beta1, step) / spread)


def _bias_correction(beta: float, step: torch.Tensor) -> torch.Tensor:
    """`1 - beta**step`, which would need float64."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


def _items(argument: Any) -> Any:
    return argument if type(argument) in (list, tuple) else (argument,)


def _letter(argument: Any) -> str:
    is_list, items = type(argument) in (list, tuple), _items(argument)
    if items and all(type(each) in TENSORS for each in items):
        return "T" if is_list else "?" if argument.ndim else "t"
    if items and all(type(each) in _NUMBERS for each in items):
        return "N" if is_list else "n"
    return "?"


def _is_worth_expanding(stem: str, items: list[Any], kwargs: dict[str, Any]) -> bool:
    """A GPU's own kernels take many tensors at once, but would specialize a varying number.

    On CUDA, elementwise work joins one kernel again. Norms would each be a kernel.
    """
    tensors = [each for each in items if type(each) in TENSORS]
    if not all(each.is_floating_point() and each.numel() for each in tensors):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    varies = any(
        type(each) in VARYING and not each.is_specialized for each in (*items, *kwargs.values())
    )
    return varies or all(each.is_cpu or (each.is_cuda and stem != "norm") for each in tensors)
