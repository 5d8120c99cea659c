"""Which pointers a Triton kernel may write through, read from its source.

A parameter is written unless each use of it, and of all that is computed from it, is known not to.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Callable, Iterable
from typing import Any

# Their result is data, through which nothing is written.
_READING = frozenset(("load", "load_tensor_descriptor"))
# Their result may be a pointer again.
_DERIVING = frozenset((
    "advance", "broadcast_to", "cast", "expand_dims", "make_block_ptr", "make_tensor_descriptor",
    "max_constancy", "max_contiguous", "multiple_of", "permute", "reshape", "to", "trans", "where",
))  # fmt: skip
_METADATA = frozenset(("dtype", "shape", "type"))


def python_function(kernel: Any) -> Any:
    """What `triton.jit`, and any `autotune` or `heuristics` around it, was given."""
    while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def written_parameters(function: types.FunctionType, callers: tuple[Any, ...] = ()) -> set[str]:
    parameters = set(inspect.signature(function).parameters)
    if function in callers:
        return parameters
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError):
        return parameters
    flow = _Flow(function, {name: {name} for name in parameters}, (*callers, function))
    known = -1
    while known < (known := sum(map(len, flow.sources.values()))):  # A loop carries pointers back.
        for statement in definition.body:  # type: ignore[attr-defined]
            flow.of(statement)
    return flow.written


class _Flow:
    """`sources` holds, for each variable, the parameters that it may point into."""

    def __init__(
        self, function: types.FunctionType, sources: dict[str, set[str]], callers: tuple[Any, ...]
    ) -> None:
        self.sources, self.callers = sources, callers
        self.written: set[str] = set()
        self.outside = function.__globals__ | inspect.getclosurevars(function).nonlocals  # type: ignore[operator]

    def of_all(self, nodes: Iterable[ast.AST]) -> set[str]:
        return set().union(*map(self.of, nodes))

    def of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return self.sources.get(node.id, set())
        if isinstance(node, ast.Attribute) and node.attr in _METADATA:
            return set()
        if isinstance(node, ast.Call):
            return self.of_call(node)
        if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For):
            return self.of_all(ast.iter_child_nodes(node))
        value = node.iter if isinstance(node, ast.For) else node.value
        found = set() if value is None else self.of(value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                self.sources[name] = self.sources.get(name, set()) | found
        self.of_all(getattr(node, "body", ()))
        return set()

    def of_call(self, call: ast.Call) -> set[str]:
        receiver = self.of(call.func)
        args = [self.of(each) for each in call.args]
        kwargs = {str(each.arg): self.of(each.value) for each in call.keywords}
        given = receiver.union(*args, *kwargs.values())
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        callee = self.resolve(call.func)
        if type(callee) is types.FunctionType and not callee.__module__.startswith("triton."):
            self.written |= self.written_by(callee, call, args, kwargs) if given else set()
        elif name in _READING:
            return set()
        elif name == "store" or name.startswith("atomic_"):
            self.written |= receiver or (args[0] if args else given)
            return set()
        elif name not in _DERIVING:
            self.written |= given
        return given

    def written_by(
        self, callee: Callable[..., Any], call: ast.Call, args: list[Any], kwargs: dict[str, Any]
    ) -> set[str]:
        if any(isinstance(each, ast.Starred) for each in call.args):
            return set().union(*args, *kwargs.values())
        given = dict(zip(inspect.signature(callee).parameters, args, strict=False)) | kwargs
        written = written_parameters(callee, self.callers)  # type: ignore[arg-type]
        return set().union(*(given.get(name, ()) for name in written))

    def resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            is_module = isinstance(owner, types.ModuleType)
            return python_function(vars(owner).get(node.attr)) if is_module else None
        return python_function(self.outside.get(node.id)) if isinstance(node, ast.Name) else None
