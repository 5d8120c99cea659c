"""`thunderlab.grad`: gradients as the results of a function."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

from thunderlab import _torch
from thunderlab._torch import tree_flatten, tree_unflatten
from thunderlab.runtime.compiled import compiled_function
from thunderlab.runtime.function_wrappers import FunctionWrapper

_is_nested = contextvars.ContextVar("is_nested", default=False)


class GradientFunction(FunctionWrapper):
    """What `grad` returns. `fast` is compiled."""

    __slots__ = ("_settings",)

    def __init__(
        self, fast: Any, argnums: int | tuple[int, ...], has_aux: bool, create_graph: bool
    ) -> None:
        positions = argnums if isinstance(argnums, tuple) else (argnums,)
        if not positions or any(type(position) is not int for position in positions):
            raise TypeError(f"`argnums` must be an int or a tuple of ints, not {argnums!r}")
        super().__init__(fast, compiled_function(fast))
        self._settings = argnums, has_aux, create_graph

    def _recipe(self) -> tuple[Any, ...]:
        return GradientFunction, *self._settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fast, (argnums, has_aux, create_graph) = self._function, self._settings
        positions = argnums if isinstance(argnums, tuple) else (argnums,)
        if _torch.are_functorch_transforms_active():  # Those allow no `requires_grad_`.
            return torch.func.grad(fast, argnums, has_aux)(*args, **kwargs)
        keeps_graph = (create_graph or _is_nested.get()) and torch.is_grad_enabled()
        arguments, sources = list(args), []
        with torch.inference_mode(False), torch.enable_grad():
            for position in _checked(positions, len(args)):
                arguments[position], source = _tracked(args[position], position, keeps_graph)
                sources.append(source)
            token = _is_nested.set(True)
            try:
                result = fast(*arguments, **kwargs)
            finally:
                _is_nested.reset(token)
            output, aux = _output_and_aux(result, has_aux)
            gradients = _differentiate(output, tuple(sources), keeps_graph)
        found = gradients if isinstance(argnums, tuple) else gradients[0]
        return (found, aux if keeps_graph else _detached(aux)) if has_aux else found


def _checked(positions: tuple[int, ...], count: int) -> list[int]:
    for position in positions:
        if not -count <= position < count:
            raise ValueError(f"`argnums` names argument {position}, but {count} came by position")
    if len({position % count for position in positions}) < len(positions):
        raise ValueError(f"`argnums` names an argument twice: {positions}")
    return [position % count for position in positions]


def _tracked(argument: Any, position: int, keeps_graph: bool) -> tuple[Any, Any]:
    """What the function is given, and the tensors to differentiate by, in the gradients' form."""
    if isinstance(argument, torch.nn.Module):
        return argument, {name: p for name, p in argument.named_parameters() if p.requires_grad}

    def track(leaf: Any) -> torch.Tensor:
        if not isinstance(leaf, torch.Tensor) or not (
            leaf.is_floating_point() or leaf.is_complex()
        ):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise TypeError(
                f"grad needs floating-point tensors, but argument {position} has {kind}"
            )
        if keeps_graph and leaf.requires_grad:
            return leaf.view_as(leaf)  # so that its uses as another argument do not count
        return (leaf.clone() if leaf.is_inference() else leaf.detach()).requires_grad_()

    leaves, form = tree_flatten(argument)
    tracked = list(map(track, leaves))
    return tree_unflatten(tracked, form), tree_unflatten(tracked, form)


def _output_and_aux(result: Any, has_aux: bool) -> tuple[torch.Tensor, Any]:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("with `has_aux`, the function must return a pair: (output, aux)")
    output, aux = result if has_aux else (result, None)
    if not isinstance(output, torch.Tensor):
        raise TypeError(
            f"grad needs a function that returns a tensor, not a {type(output).__name__}"
        )
    if output.ndim:
        raise ValueError(f"grad needs a scalar output, not one of shape {tuple(output.shape)}")
    return output, aux


def _differentiate(output: torch.Tensor, sources: tuple[Any, ...], keeps_graph: bool) -> Any:
    leaves, form = tree_flatten(sources)
    found: Any = [None] * len(leaves)
    if output.requires_grad and leaves:
        found = torch.autograd.grad(output, leaves, create_graph=keeps_graph, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return tree_unflatten([torch.zeros_like(x) if g is None else g for g, x in pairs], form)


def _detached(tree: Any) -> Any:
    leaves, form = tree_flatten(tree)
    return tree_unflatten([x.detach() if isinstance(x, torch.Tensor) else x for x in leaves], form)
