"""Finds the places in a cell that may be worth compiling, and puts a question before each.

The user's code stays where it is, so whatever is not compiled runs, and raises, as always:

    y = f(x)        becomes     if hook.plain[0] or hook.declines(0): y = f(x)
    print(g(y))     becomes     print(g(y) if hook.plain[1] or hook.declines(1) else hook.take())
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.AugAssign)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
# Their code runs in a scope of its own, perhaps long after the cell.
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_NEVER_COMPILED = (
    *_SCOPES, *_COMPREHENSIONS, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.JoinedStr,
)  # fmt: skip
_NOT_VALUES = ("annotation", "pattern", "type_params")
# They hand a tensor's values to Python, or act on autograd's graph.
_PLAIN_METHODS = frozenset({
    "item", "tolist", "numpy", "backward", "requires_grad_", "retain_grad", "register_hook",
    "format",
})  # fmt: skip


@dataclass
class Site:
    """An assignment or an expression. Sites are numbered in order, each before those inside it."""

    node: ast.stmt | ast.expr
    local_names: tuple[str, ...]  # Of the comprehensions around it.
    is_repeated: bool
    is_whole: bool  # Rather than an argument, a condition or the like.
    end: int = 0  # The first site after those inside it.
    is_followed: bool = False  # Whether the site at `end` is the very next statement.


def has_operation(node: ast.AST) -> bool:
    return any(isinstance(part, _OPERATIONS) for part in ast.walk(node))


def _may_compile(node: ast.AST) -> bool:
    return not any(
        isinstance(part, _NEVER_COMPILED)
        or (isinstance(part, ast.Attribute) and part.attr in _PLAIN_METHODS)
        or (isinstance(part, ast.keyword) and part.arg == "requires_grad")
        for part in ast.walk(node)
    )


def _is_candidate(node: ast.AST) -> bool:
    return isinstance(node, _OPERATIONS) and any(names_read(node)) and _may_compile(node)


def _is_names(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(_is_names, target.elts))
    return _is_names(target.value) if isinstance(target, ast.Starred) else type(target) is ast.Name


def _assigns_names(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return all(map(_is_names, node.targets))
    return isinstance(node, ast.AugAssign) and _is_names(node.target)


def names_read(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.AugAssign):
        yield from names_assigned(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
            yield part.id


def names_assigned(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            yield part.id


def placed(new: Any, original: ast.AST) -> Any:
    return ast.fix_missing_locations(ast.copy_location(new, original))


def rewrite(body: list[ast.stmt], hook: str) -> tuple[list[ast.stmt], list[Site]]:
    """The new statements, which find the run under the name `hook`, and their sites."""
    rewriter = _Rewriter(hook)
    return rewriter.block(copy.deepcopy(body)), rewriter.sites


class _Rewriter:
    def __init__(self, hook: str) -> None:
        self._hook_name = hook
        self.sites: list[Site] = []
        self._local_names: tuple[str, ...] = ()
        self._is_repeated = False

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        previous = None
        for node in statements:
            if _assigns_names(node) and _may_compile(node):
                if previous is not None:
                    previous.is_followed = True
                previous, question = self._site(node, is_whole=True)
                block.append(placed(ast.If(question, [node], []), node))
                continue
            previous = None
            if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign):
                self._descend(node, may_be_site=True, whole=node.value)
            elif not isinstance(node, _SCOPES) and type(node).__name__ != "TypeAlias":
                before = self._is_repeated
                self._is_repeated |= isinstance(node, ast.For | ast.AsyncFor | ast.While)
                self._descend(node, may_be_site=True)
                self._is_repeated = before
            block.append(node)
        return block

    def _hook(self, attribute: str) -> ast.expr:
        return ast.Attribute(ast.Name(self._hook_name, ast.Load()), attribute, ast.Load())

    def _site(self, node: ast.stmt | ast.expr, *, is_whole: bool) -> tuple[Site, ast.expr]:
        number = ast.Constant(len(self.sites))
        site = Site(copy.deepcopy(node), self._local_names, self._is_repeated, is_whole)
        self.sites.append(site)
        self._descend(node, may_be_site=False)
        site.end = len(self.sites)
        local_values = [ast.Name(name, ast.Load()) for name in site.local_names]
        is_plain = ast.Subscript(self._hook("plain"), number, ast.Load())
        declines = ast.Call(self._hook("declines"), [number, *local_values], [])
        return site, ast.BoolOp(ast.Or(), [is_plain, declines])

    def _descend(self, node: ast.AST, *, may_be_site: bool, whole: ast.AST | None = None) -> None:
        # If a call stays plain, its arguments and its receiver get a chance of their own.
        may_be_site |= isinstance(node, ast.Call)

        def visit(child: Any) -> Any:
            if not isinstance(child, ast.AST):
                return child
            return self._visit(child, may_be_site=may_be_site, is_whole=child is whole)

        for field, value in ast.iter_fields(node):
            if field in _NOT_VALUES:
                continue
            if not isinstance(value, list):
                setattr(node, field, visit(value))
            elif value and isinstance(value[0], ast.stmt):
                setattr(node, field, self.block(value))
            else:
                setattr(node, field, [visit(each) for each in value])

    def _visit(self, node: Any, *, may_be_site: bool, is_whole: bool) -> Any:
        if isinstance(node, _COMPREHENSIONS):
            self._comprehension(node)
        elif may_be_site and _is_candidate(node):
            _, question = self._site(node, is_whole=is_whole)
            taken = ast.Call(self._hook("take"), [], [])
            return placed(ast.IfExp(question, node, taken), node)
        elif not isinstance(node, _SCOPES):
            self._descend(node, may_be_site=may_be_site)
        return node

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> None:
        before = self._local_names, self._is_repeated
        targets = (name for each in node.generators for name in names_assigned(each.target))
        self._local_names = tuple(dict.fromkeys((*self._local_names, *targets)))
        self._is_repeated = True
        field = "value" if isinstance(node, ast.DictComp) else "elt"
        setattr(node, field, self._visit(getattr(node, field), may_be_site=True, is_whole=False))
        self._local_names, self._is_repeated = before
