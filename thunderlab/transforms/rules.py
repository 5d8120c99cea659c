"""Transforms that are made of one rewrite rule."""

from __future__ import annotations

from thunderlab.ir import Node, Rule, Trace, Value, rewrite
from thunderlab.transforms.base import Transform


def require_same_types(name: str, old: tuple[Value, ...], new: object) -> list[Value]:
    values = list(new) if isinstance(new, tuple | list) else [new]
    if len(values) != len(old) or any(type(value) is not Value for value in values):
        raise TypeError(f"the transform {name} must return {len(old)} trace values, not {new!r}")
    for before, after in zip(old, values, strict=True):
        if before.type and not (after.type and before.type.agrees_with(after.type)):
            raise ValueError(f"the transform {name} replaces {before.type} with {after.type}")
    return values


class NodeRule(Transform):
    """Offers each node to `rule`, which returns what replaces its result, or None to keep it."""

    keeps_order = True

    def __init__(self, name: str, rule: Rule, description: str = "") -> None:
        self.name, self.description, self._rule = name, description, rule

    def __call__(self, trace: Trace) -> Trace:
        def checked(node: Node) -> list[Value] | None:
            result = None if node.op.effect and not node.op.random else self._rule(node)
            return None if result is None else require_same_types(self.name, node.outputs, result)

        checked.__name__ = self.name
        return rewrite(trace, checked, name=self.name)
