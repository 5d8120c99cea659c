"""Your own executors and transforms. docs/extending.md shows each of these at work."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from thunderlab.executors.base import Executor
from thunderlab.passes.patterns import matching as _patterns
from thunderlab.passes.patterns.inlining import inline
from thunderlab.runtime import registration as _registration
from thunderlab.transforms import rules as _rules
from thunderlab.transforms.autocast import Autocast
from thunderlab.transforms.base import Transform
from thunderlab.transforms.fp8 import Fp8
from thunderlab.transforms.int8 import Int8
from thunderlab.transforms.recompute import Recompute

if TYPE_CHECKING:
    import torch

    from thunderlab.ir import Rule

__all__ = [
    "Autocast",
    "Executor",
    "Fp8",
    "Int8",
    "Recompute",
    "Transform",
    "c_elementwise",
    "c_library",
    "executor",
    "inline",
    "register",
    "rule",
    "transform",
]

_Function = Callable[..., Any]
_Extension = TypeVar("_Extension", bound=Executor | Transform)


def executor(
    pattern: _Function,
    kernel: _Function | None = None,
    *,
    name: str | None = None,
    backward: _Function | None = None,
    when: _Function | None = None,
    example: Sequence[torch.Tensor] | None = None,
    contiguous: bool = True,
    tolerance: float | None = None,
) -> Any:
    """Register `kernel` to run `pattern`, a torch operator or a function in ordinary PyTorch.

    Without `kernel` it is a decorator. `backward(grad, *arguments)` returns their gradients.
    `when(*arguments)` says, from shapes, dtypes and devices, where the kernel applies.
    `example` holds tensors that the pattern accepts, if small square ones will not do.
    With `contiguous=False`, tensors arrive in any layout. `tolerance` is a relative error.
    """
    if kernel is None:
        options: Any = {"name": name, "backward": backward, "when": when, "example": example}
        return functools.partial(
            executor, pattern, **options, contiguous=contiguous, tolerance=tolerance
        )
    from thunderlab.executors.custom import FunctionExecutor

    _require_functions(kernel=kernel, backward=backward, when=when)
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"`tolerance` is a relative error from 0 to 1, not {tolerance!r}")
    matcher = _patterns.Pattern(pattern, kernel, when, example)
    _require_arity("kernel", kernel, matcher.arity)
    settings: dict[str, Any] = {"contiguous": contiguous, "tolerance": tolerance}
    return register(FunctionExecutor(*_label(kernel, name), matcher, kernel, backward, **settings))


def transform(
    pattern: _Function,
    replacement: _Function | None = None,
    *,
    name: str | None = None,
    when: _Function | None = None,
    example: Sequence[torch.Tensor] | None = None,
) -> Any:
    """Register a transform that puts `replacement` wherever the program computes `pattern`.

    Both are ordinary PyTorch. Without `replacement` it is a decorator.
    """
    if replacement is None:
        return functools.partial(transform, pattern, name=name, when=when, example=example)
    _require_functions(replacement=replacement, when=when)
    matcher = _patterns.Pattern(pattern, replacement, when, example)
    _require_arity("replacement", replacement, matcher.arity)
    name, description = _label(replacement, name)

    def replace(match: object, *arguments: Any) -> Any:
        return inline(replacement, *arguments)

    return register(_rules.PatternRule(name, matcher, replace, description))


def rule(function: Rule, *, name: str | None = None) -> Transform:
    """Register a transform that offers each node to `function`.

    That returns what replaces the node's result, made with `inline`, or None to keep the node.
    """
    _require_functions(function=function)
    name, description = _label(function, name)
    return register(_rules.NodeRule(name, function, description))


def register(extension: _Extension) -> _Extension:
    """Make an `Executor` or a `Transform` known by its name. It replaces an earlier one of that
    name, also in the functions that are already compiled.
    """
    _registration.register(extension)
    return extension


def c_elementwise(signature: str, body: str) -> _Function:
    """A threaded, vectorised function on CPU tensors, from C statements for one element.

    `signature` names its floats, as in "a, b -> y". Arguments are broadcast.
    """
    from thunderlab.executors.custom import c_kernels

    return c_kernels.Elementwise(signature, body)


def c_library(source: str) -> Any:
    """Build C source. Its `void` functions become attributes that take tensors for pointers."""
    from thunderlab.executors.custom import c_kernels

    return c_kernels.library(source)


def _label(function: _Function, name: str | None) -> tuple[str, str]:
    """The name, and the first line of the docstring."""
    text = inspect.getdoc(function) if inspect.isfunction(function) else None
    return name or getattr(function, "__name__", "<lambda>"), (text or "").partition("\n")[0]


def _require_functions(**given: object) -> None:
    for role, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{role}` must be a function, not {function!r}")


def _require_arity(role: str, function: _Function, count: int) -> None:
    if _patterns.positional_parameters(function) is not None:
        try:
            inspect.signature(function).bind(*range(count))
        except TypeError as error:
            message = f"the {role} must take the pattern's {count} arguments: {error}"
            raise TypeError(message) from None
