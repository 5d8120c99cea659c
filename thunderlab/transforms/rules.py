"""Transforms that are made of one rewrite rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from thunderlab.ir import Decision, Node, Rewriter, Rule, Trace, Value, map_values, rewrite
from thunderlab.passes.patterns.matching import Match, Pattern, Search
from thunderlab.transforms.base import Transform


def _require_same_types(name: str, old: tuple[Value, ...], new: Any) -> list[Value]:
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
            return None if result is None else _require_same_types(self.name, node.outputs, result)

        checked.__name__ = self.name
        return rewrite(trace, checked, name=self.name)


class PatternRule(Transform):
    """Replaces each match with what `replace(match, *arguments)` emits.

    Its decisions list the matches and the near misses. Say `guarded=False` if the pattern's
    condition is asked again on each call with new sizes.
    """

    keeps_order = True

    def __init__(
        self,
        name: str,
        pattern: Pattern,
        replace: Callable[..., Any],
        description: str = "",
        *,
        guarded: bool = True,
    ) -> None:
        self.name, self.description, self.pattern = name, description, pattern
        self._replace, self._guarded = replace, guarded

    def __call__(self, trace: Trace) -> Trace:
        search = self.pattern.search(trace, guarded=self._guarded)
        matches = {node: match for match in search.matches for node in match.nodes}
        with Rewriter(trace, self.name) as rewriter:
            for node in trace.nodes:
                if node not in matches:
                    rewriter.keep(node)
                elif node is matches[node].nodes[-1]:
                    self._apply(matches[node], rewriter)
            rewriter.decisions += self._decisions(search)
            return rewriter.finish()

    def survey(self, trace: Trace) -> tuple[Decision, ...]:
        """The decisions alone."""
        return tuple(self._decisions(self.pattern.search(trace)))

    def _decisions(self, search: Search) -> Iterator[Decision]:
        for match in search.matches:
            reason = f"on {', '.join(str(value.type) for value in match.tensors)}"
            yield Decision(self.name, match.nodes[-1].id, "claimed", reason)
        for node, reason in search.near_misses.items():
            yield Decision(self.name, node.id, "declined", reason)

    def _apply(self, match: Match, rewriter: Rewriter) -> None:
        match.traced.assume()
        with rewriter.replacing(match.nodes, f"matches the pattern of {self.name}"):
            made = self._replace(match, *map_values(rewriter.lookup, match.arguments))
        values = _require_same_types(self.name, match.results, made)
        for before, after in zip(match.results, values, strict=True):
            rewriter.bind(before, after)
