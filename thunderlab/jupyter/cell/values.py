"""Tells from a statement's real values whether it looks like tensor work, running none of it.

A wrong answer costs time only: capture decides what is really compiled.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.integrations.generation import is_generation_loop
from thunderlab.runtime.wrappers import is_jitted
from thunderlab.util.paths import LIBRARY_FOLDERS

_UNKNOWN = object()
_BUILTINS = (abs, divmod, enumerate, len, list, max, min, pow, range, slice, sum, tuple, zip)
# The modules whose functions compute on tensors, by the start of their names.
_ARITHMETIC = (
    "torch._C.", "torch._tensor.", "torch.functional.", "torch.nn.functional.", "torch._ops.",
    "torch.nn.attention.", "torch.utils.checkpoint.", "torch._jit_internal.", "math.", "einops.",
)  # fmt: skip
_COMPUTING = (
    torch.Tensor, torch.nn.Module,
    _torch.OpOverloadPacket, _torch.OpOverload, torch.library.CustomOpDef,
)  # fmt: skip
_NOT_LOOKED_INTO = (type, types.ModuleType, types.FunctionType, torch.Tensor, torch.nn.Module)
_ITEMS_SAMPLED, _DEPTH = 8, 3


def dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`, or none if the node is anything else."""
    if isinstance(node, ast.Attribute):
        return [*owner, node.attr] if (owner := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _attribute(owner: Any, name: str) -> Any:
    if _is(owner, torch.nn.Module):
        for table in ("_modules", "_parameters", "_buffers"):
            if name in (members := vars(owner).get(table, {})):
                return members[name]
    found = inspect.getattr_static(owner, name, _UNKNOWN)
    return found.__func__ if _is(found, staticmethod | classmethod) else found


def _follow(parts: list[str], scope: Mapping[str, Any]) -> list[Any]:
    """The value of each part, up to the first that is a tensor or takes running code to find."""
    values = [scope.get(parts[0], _UNKNOWN)]
    for name in parts[1:]:
        if values[-1] is _UNKNOWN or _is(values[-1], torch.Tensor):
            break
        values.append(_attribute(values[-1], name))
    return values


def is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    if not value.__code__.co_filename.startswith(LIBRARY_FOLDERS):
        return True
    wrapped = vars(value).get("__wrapped__")
    return wrapped is not value and is_users_function(wrapped)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _reachable(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The value, and a sample of what it holds or, if it is the user's function, refers to."""
    yield value
    parts: Any = ()
    if _is(value, dict):
        parts = itertools.islice(dict.values(value), _ITEMS_SAMPLED)
    elif _is(value, list | tuple):
        parts = (list if _is(value, list) else tuple).__getitem__(value, slice(_ITEMS_SAMPLED))
    elif type(value) is types.MethodType:
        parts = value.__self__, value.__func__
    elif is_users_function(value):
        parts = [value.__globals__.get(name) for name in set(_names_in(value.__code__))]
        parts += [_attribute(value, "__wrapped__"), value.__defaults__, *_enclosed(value)]
    elif type(value).__dictoffset__ and not _is(value, _NOT_LOOKED_INTO):
        parts = object.__getattribute__(value, "__dict__").values()
    for part in list(parts) if depth else ():
        yield from _reachable(part, depth - 1)


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents


def _is_tensor_code(path: list[Any]) -> bool:
    """Whether calling the last of these values, reached through the others, may be compiled."""
    callee, owner = path[-1], path[-2] if len(path) > 1 else None
    if type(callee) is functools.partial:
        return _is_tensor_code([callee.func])
    if _is(callee, _COMPUTING) or any(callee is each for each in _BUILTINS):
        return True
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    if type(callee) is types.MethodType:
        owner, callee = callee.__self__, callee.__func__
    if _is(callee, type) or not callable(callee):
        return callee is _UNKNOWN and any(each is torch.ops for each in path)
    if is_users_function(callee) or is_users_function(_attribute(type(callee), "__call__")):
        return not is_jitted(callee)
    if owner is not None and not _is(owner, types.ModuleType):
        return _is(owner, torch.nn.Module) and _attribute(owner, "forward") is callee
    return _is(callee, types.FunctionType | types.BuiltinFunctionType) and _computes(callee)


def _computes(function: Any) -> bool:
    """Whether a library's function is likely to do nothing but compute on tensors."""
    module = f"{function.__module__}."
    if module.startswith("torch.") and type(function) is types.BuiltinFunctionType:
        return True
    if module.startswith(("torch.", "thunderlab.")):
        return module.startswith(_ARITHMETIC)
    return (
        module.startswith(_ARITHMETIC) or getattr(function, "__globals__", {}).get("torch") is torch
    )


def _paths(node: ast.AST) -> Iterator[list[str]]:
    if parts := dotted(node):
        yield parts
    else:
        for child in ast.iter_child_nodes(node):
            yield from _paths(child)


def callees(node: ast.AST, scope: Mapping[str, Any]) -> Iterator[tuple[list[str], list[Any]]]:
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and (parts := dotted(call.func)):
            yield parts, _follow(parts, scope)


def _hands_over_a_new_tensor(node: ast.AST, scope: Mapping[str, Any]) -> bool:
    """As in `activate(torch.randn(4))`."""
    return any(
        is_users_function(_follow(parts, scope)[-1])
        and any(path[0] is torch for _, path in callees(call, scope))
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and (parts := dotted(call.func))
    )


def _generates(value: Any) -> bool:
    """Whether it is the user's loop over tokens, or calls one. Its module calls are compiled."""
    if not is_users_function(value):
        return False
    names = getattr(inspect.unwrap(value), "__code__", value.__code__).co_names
    return any(name.lstrip("_") == "generate" for name in names) or is_generation_loop(value)


def is_tensor_work(node: ast.AST, scope: Mapping[str, Any], pending: Collection[str]) -> bool:
    """`pending` names the results of the statements before it, which have no value yet."""
    if not all(
        parts[0] in pending or _is_tensor_code(path) for parts, path in callees(node, scope)
    ):
        return False
    found = _hands_over_a_new_tensor(node, scope)
    for parts in _paths(node if isinstance(node, ast.AugAssign | ast.expr) else node.value):  # type: ignore[attr-defined]
        if parts[0] in pending:
            found = True
            continue
        path = _follow(parts, scope)
        needs_owner = path[-1] is _UNKNOWN or _is(path[-1], types.FunctionType | property)
        for value in (v for each in path[-1 - needs_owner :] for v in _reachable(each)):
            # What the user jitted keeps its own cache, and a loader's loop is too long to unroll.
            if is_jitted(value) or _is(value, torch.utils.data.DataLoader) or _generates(value):
                return False
            found |= _is(value, torch.Tensor | torch.nn.Module)
    return found
