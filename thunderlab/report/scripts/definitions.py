"""Python source that rebuilds an object with only torch and the standard library.

Our own functions are copied from their source files, with all that they refer to. So a script runs
the very code that the trace ran, and an operator needs no second definition for it.
"""

from __future__ import annotations

import ast
import copy
import dis
import functools
import inspect
import linecache
import math
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from thunderlab import _torch
from thunderlab.ir import Operator, Sizes, TensorType, Unknown, Value, concrete, current_sizes
from thunderlab.ir.symbolic.expressions import SymExpr
from thunderlab.util.generated_code import Names

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_TORCH_HOMES = ("torch", "torch.nn.functional", "torch.Tensor", "torch.autograd")
# A script holds no instance of these that matters, but copied code tests for them.
_TESTED_FOR = (Value, SymExpr, Unknown)


class NotPortable(ValueError):
    """No source can be written for something."""


class Definitions:
    """`expression` gives source for an object, which needs `imports` and `blocks` before it.

    The names that it defines begin with an underscore, so no local variable hides them.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.imports: set[str] = set()
        self.blocks: list[str] = []
        self._names = Names()
        self._known: dict[int, tuple[object, str]] = {}
        # Every size in a script is a plain number.
        self.stand_in(concrete, "(lambda tree: tree)")
        self.stand_in(current_sizes, "dict")

    def fresh(self, hint: str) -> str:
        return f"_{self._names.fresh(hint).lstrip('_')}"

    def stand_in(self, item: object, text: str) -> None:
        self._known[id(item)] = item, text

    def expression(self, item: Any, hint: str = "") -> str:
        if id(item) in self._known:
            return self._known[id(item)][1]
        return self._data(item) or self._imported(item) or self._copied(item, hint)

    def _data(self, item: Any) -> str | None:
        kind = type(item)
        if item is None or item is ... or kind in (bool, int, bytes, *_TORCH_CONSTANTS):
            return repr(item)
        if kind is SymExpr:
            return repr(concrete(item, self.sizes))
        if kind is Unknown:
            return repr(item.symbol.hint)
        if isinstance(item, str):
            return str.__repr__(item)
        if kind is float:
            return repr(item) if math.isfinite(item) else f'float("{item}")'
        if kind is complex:
            return f"complex{self.expression((item.real, item.imag))}"
        if kind in (tuple, torch.Size):
            return f"({', '.join(map(self.expression, item))}{',' * (len(item) == 1)})"
        if kind is list:
            return f"[{', '.join(map(self.expression, item))}]"
        if kind is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in item.items())
            return f"{{{', '.join(pairs)}}}"
        if kind in (set, frozenset):
            return f"{kind.__name__}({self.expression(list(item))})"
        if kind is slice:
            return f"slice{self.expression((item.start, item.stop, item.step))}"
        if kind is torch.device:
            return f"torch.device({str(item)!r})"
        if kind is torch.Tensor:
            form = f"dtype={item.dtype}, device={str(item.device)!r}"
            numbers = self.expression(item.flatten().tolist())
            return f"torch.tensor({numbers}, {form}).reshape({tuple(item.shape)})"
        if kind is TensorType:
            self.imports.add("types")
            names = kind.__dataclass_fields__
            fields = (f"{name}={self.expression(getattr(item, name))}" for name in names)
            return f"types.SimpleNamespace({', '.join(fields)})"
        if kind is functools.partial:
            self.imports.add("functools")
            parts = map(self.expression, (item.func, item.args, item.keywords))
            return "functools.partial({}, *{}, **{})".format(*parts)
        return f"{self.expression(Value)}()" if kind is Value else None

    def _imported(self, item: Any) -> str | None:
        if isinstance(item, _torch.OpOverload | _torch.OpOverloadPacket):
            return f"torch.ops.{item}"
        if isinstance(item, _torch.OpNamespace):
            return f"torch.ops.{item.name}"
        if isinstance(item, types.ModuleType):
            return self._module(item.__name__)
        name = getattr(item, "__name__", "")
        paths = [(home, name) for home in _TORCH_HOMES]
        if module := getattr(item, "__module__", None):
            paths.append((module, getattr(item, "__qualname__", name)))
        if owner := getattr(item, "__objclass__", None):
            paths.append((owner.__module__, f"{owner.__qualname__}.{name}"))
        paths += [tuple(path.rsplit(".", 1)) for path in _torch.PATHS.values()]  # type: ignore[misc]
        for home, path in paths:
            root, *steps = f"{home}.{path}".split(".")
            found: Any = sys.modules.get(root)
            for step in steps:
                found = getattr(found, step, None)
            if found is item and root == "builtins":
                return str(path)
            if found is item and self._module(root):
                return f"{home}.{path}"
        return None

    def _module(self, name: str) -> str | None:
        root = name.partition(".")[0]
        if root != "torch" and root not in sys.stdlib_module_names:
            return None
        self.imports.add(root if root == "torch" else name)
        return name

    def _copied(self, item: Any, hint: str) -> str:
        if isinstance(item, functools._lru_cache_wrapper):
            return self.expression(item.__wrapped__)
        if any(item is kind for kind in _TESTED_FOR):
            self.stand_in(item, name := self.fresh(item.__name__))
            self.blocks.append(f"class {name}:\n    pass")
            return name
        if not isinstance(item, type | types.FunctionType | types.MethodType):
            raise NotPortable(f"a script cannot rebuild a `{type(item).__name__}`")
        self.stand_in(item, name := self.fresh(hint or item.__name__))
        if isinstance(item, type):
            text = ast.unparse(self._class(item, name))
        elif isinstance(tree := self._function(item), ast.Lambda):
            text = f"{name} = {ast.unparse(tree)}"
        else:
            tree.name = name
            text = ast.unparse(tree)
        self.blocks.append(text)
        return name

    def _class(self, kind: type, name: str) -> ast.ClassDef:
        tree = ast.parse(f"class {name}({', '.join(map(self.expression, kind.__bases__))}): pass")
        (definition,) = tree.body
        assert isinstance(definition, ast.ClassDef)
        for member in vars(kind).values():
            if isinstance(function := getattr(member, "__func__", member), types.FunctionType):
                method = self._function(function)
                assert isinstance(method, ast.FunctionDef)
                if function is not member:
                    method.decorator_list = [ast.Name(type(member).__name__)]
                definition.body.append(method)
        definition.body = definition.body[1:] or definition.body
        return definition

    def _function(self, item: Any) -> ast.Lambda | ast.FunctionDef:
        function = getattr(item, "__func__", item)
        code, tree = function.__code__, copy.deepcopy(_syntax_of(function))
        outside = {name: function.__globals__[name] for name in _globals_of(code, function)}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        outside |= {name: cell.cell_contents for name, cell in cells if name != "__class__"}
        if function is not item:
            outside[tree.args.args.pop(0).arg] = item.__self__
        _Resolver(self, outside).visit(tree)
        tree.args.defaults = [self.syntax(each) for each in function.__defaults__ or ()]
        keywords = function.__kwdefaults__ or {}
        tree.args.kw_defaults = [
            self.syntax(keywords[each.arg]) if each.arg in keywords else None
            for each in tree.args.kwonlyargs
        ]
        if isinstance(tree, ast.FunctionDef):
            tree.decorator_list = []
        return tree

    def syntax(self, item: object) -> ast.expr:
        return ast.parse(self.expression(item), mode="eval").body


class _Resolver(ast.NodeTransformer):
    """Puts expressions in place of what a function reads from outside, and drops annotations."""

    def __init__(self, definitions: Definitions, outside: dict[str, Any]) -> None:
        self._definitions, self._outside = definitions, outside

    def _target(self, node: ast.expr) -> list[Any]:
        """The object that `node` always stands for, if there is one."""
        if isinstance(node, ast.Name) and node.id in self._outside:
            return [self._outside[node.id]]
        if isinstance(node, ast.Attribute):
            for owner in self._target(node.value):
                is_ours = inspect.ismodule(owner) and owner.__name__.startswith("thunderlab")
                if is_ours or isinstance(owner, Operator):
                    return [getattr(owner, node.attr)]
        return []

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
        elif isinstance(getattr(node, "ctx", None), ast.Load):
            for target in self._target(node):
                return self._definitions.syntax(target)
        return self.generic_visit(node)


def _globals_of(code: types.CodeType, function: types.FunctionType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_of(constant, function)


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> list[ast.Lambda | ast.FunctionDef]:
    nodes = ast.walk(ast.parse(text))
    return [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef)]


def _syntax_of(function: types.FunctionType) -> ast.Lambda | ast.FunctionDef:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    ends = {(end_line, end) for _, end_line, _, end in code.co_positions()}
    for node in _functions_in(text):
        if isinstance(node, ast.Lambda):
            # Several may share a line.
            first, end = node.lineno, (node.body.end_lineno, node.body.end_col_offset)
            is_it = code.co_name == "<lambda>" and end in ends
        else:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            is_it = code.co_name == node.name
        if is_it and first == code.co_firstlineno:
            return node
    raise NotPortable(f"the source of `{function.__qualname__}` cannot be found")
