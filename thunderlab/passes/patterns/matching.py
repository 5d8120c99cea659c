"""A pattern written in ordinary PyTorch, and the places where a trace computes it.

What a function traces to depends on shapes and dtypes. So it is traced once on small tensors, to
find likely places, and then again on the types found at each, which must give the very same nodes.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab.ir import Kind, Node, TensorType, Trace, Value, live_nodes, map_exprs, symbols_in
from thunderlab.ops.state import CHECK_SHAPE
from thunderlab.passes.patterns.inlining import (
    Traced,
    Untraceable,
    example_of,
    signature_of,
    traced,
)
from thunderlab.passes.patterns.unification import (
    ExactFit,
    Outline,
    earlier_forms,
    is_incidental,
    outlines,
)
from thunderlab.util.rng import drawing_from, generator_states

_MAX_PROBES, _MAX_OUTLINES, _MAX_BINDINGS, _MAX_FORMS = 60, 16, 256, 4


@dataclass(frozen=True)
class Match:
    """`traced` is the pattern, traced for `arguments`. The last of `nodes` makes a result."""

    nodes: tuple[Node, ...]
    arguments: tuple[Any, ...]
    results: tuple[Value, ...]
    traced: Traced

    @property
    def tensors(self) -> list[Value]:
        return [each for each in self.arguments if type(each) is Value]


@dataclass(frozen=True)
class Search:
    """Where a pattern was found in a trace, and why it nearly was elsewhere."""

    matches: list[Match]
    near_misses: dict[Node, str]


def positional_parameters(function: Any) -> list[inspect.Parameter] | None:
    """None if it does not say what they are."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _root_of(region: Trace) -> Value:
    """The result from which all the others can be reached."""
    for output in region.outputs:
        if output is not None and output.producer is not None:
            behind = {v for node in live_nodes(region.nodes, [output]) for v in node.outputs}
            if behind.issuperset(region.outputs):
                return output
    raise Untraceable("one of its results must be computed from all the others")


class Pattern:
    """A parameter without a default is a tensor. One with a default takes what the trace has.

    A torch operator borrows its parameters from `partner`, the function that stands in for it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        partner: Callable[..., Any],
        when: Callable[..., Any] | None = None,
        example: Sequence[Any] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"a pattern is a function, not {function!r}")
        is_operator = (getattr(function, "__module__", "") or "").partition(".")[0] == "torch"
        own = None if is_operator else positional_parameters(function)
        parameters = own or positional_parameters(partner)
        if not parameters:
            raise TypeError("a pattern needs named parameters, as in `lambda a, b: a * b`")
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.tensor_count, self.arity = len(parameters) - len(self.defaults), len(parameters)
        self._function = (
            function if own else _by_keyword(function, self.tensor_count, self.defaults)
        )
        self._when = when
        self._region = functools.lru_cache(maxsize=512, typed=True)(self._trace)
        self._outline = self._probe(example)

    def _trace(self, *signature: Any) -> Traced | str:
        """The pattern for these types, or why there is none."""
        try:
            region = (found := traced(self._function, signature)).trace
            effects = [n.op for n in region.nodes if n.op.effect and n.op is not CHECK_SHAPE]
            # Capture takes every custom operator for random, so running it has to tell.
            if effects and (not all(op.random for op in effects) or self._draws(signature)):
                return "it draws random numbers or has another effect"
            if all(node.op.kind is Kind.VIEW for node in region.nodes):
                return "it computes nothing"
            _root_of(region)
        except Untraceable as error:
            return str(error)
        return found

    def _draws(self, signature: Sequence[Any]) -> bool:
        arguments = [example_of(a).zero_() if type(a) is TensorType else a for a in signature]
        with drawing_from(states := generator_states()):
            self._function(*arguments)
            return not all(torch.equal(each.get_state(), state) for each, state in states)

    def _probe(self, example: Sequence[Any] | None) -> Trace:
        probes: Iterator[tuple[TensorType, ...]]
        if example is None:
            probes = itertools.islice(_small_signatures(self.tensor_count), _MAX_PROBES)
        elif len(example) == self.tensor_count and all(map(torch.is_tensor, example)):
            probes = iter([tuple(map(TensorType.of, example))])
        else:
            raise TypeError(f"`example` must hold the pattern's {self.tensor_count} tensors")
        problems = []
        for probe in probes:
            found = self._trace(*probe, *self.defaults.values())
            if isinstance(found, Traced):
                region = found.trace
                if not set(region.inputs) <= {v for node in region.nodes for v in node.inputs}:
                    raise ValueError("the pattern does not compute with all of its tensors")
                return region
            problems.append(found)
        # An error may only mean that the shapes were wrong.
        problem = next((each for each in problems if not each.startswith("it raises")), None)
        advice = "" if problem or example else ". If it needs certain shapes, pass `example=`"
        raise ValueError(f"the pattern cannot be traced: {problem or problems[0]}{advice}")

    def accepts(self, arguments: Sequence[Any]) -> bool:
        return self._when is None or bool(self._when(*arguments))

    def search(self, trace: Trace, *, guarded: bool = False) -> Search:
        """Matches share no node. Of two that would, the one that ends later wins.

        If `guarded`, what the condition asks of symbolic sizes constrains the compilation.
        """
        surroundings, found = _Surroundings(trace), Search([], {})
        taken: set[Node] = set()
        for node in reversed(trace.nodes):
            outcome = None if node in taken else self._at(node, surroundings)
            if isinstance(outcome, Match) and not self._holds(outcome, guarded):
                types = ", ".join(str(value.type) for value in outcome.tensors)
                found.near_misses[node] = f"the condition is false for {types}"
            elif isinstance(outcome, Match) and taken.isdisjoint(outcome.nodes):
                found.matches.append(outcome)
                taken.update(outcome.nodes)
            elif isinstance(outcome, str) and not is_incidental(node):
                found.near_misses[node] = outcome
        return Search(found.matches[::-1], dict(reversed(found.near_misses.items())))

    def _at(self, node: Node, surroundings: _Surroundings) -> Match | str | None:
        """The match that ends at `node`, or why there nearly is one."""
        root, exact, difference = _root_of_outline(self._outline), ExactFit(), None
        position = 0 if root.producer is None else root.producer.outputs.index(root)
        if position >= len(node.outputs) or node.outputs[position].type is None:
            return None
        result = node.outputs[position]
        for fit in itertools.islice(outlines([(root, result)], Outline()), _MAX_OUTLINES):
            if fit.difference:
                difference = difference or fit.difference
                continue
            for arguments in itertools.islice(self._bindings(fit), _MAX_BINDINGS):
                if match := self._exactly(arguments, result, exact, surroundings):
                    return surroundings.obstacle(match) or match
        # Any other operator would be one step from a pattern of one.
        is_single = sum(not is_incidental(each) for each in self._outline.nodes) < 2
        is_other = root.producer is None or root.producer.op is not node.op
        return exact.obstacle or (None if is_single and is_other else difference)

    def _bindings(self, fit: Outline) -> Iterator[tuple[Any, ...]]:
        if not all(value in fit.values for value in self._outline.inputs):
            return iter(())
        tensors = [earlier_forms(fit.values[v])[:_MAX_FORMS] for v in self._outline.inputs]
        others = [_candidates(default, fit.spare) for default in self.defaults.values()]
        return itertools.product(*tensors, *others)

    def _exactly(
        self, arguments: tuple[Any, ...], result: Value, fit: ExactFit, around: _Surroundings
    ) -> Match | None:
        pattern = self._region(*signature_of(arguments))
        if isinstance(pattern, str):
            fit.obstacle = fit.obstacle or f"the pattern fails on these tensors: {pattern}"
            return None
        region = pattern.trace
        tensors = [each for each in arguments if type(each) is Value]
        given = dict(zip(region.inputs, tensors, strict=True))
        values = fit.find([(_root_of(region), result, "result")], given)
        if values is None:
            return None
        results = tuple(values[output] for output in region.outputs if output is not None)
        nodes = {found.producer for wanted, found in values.items() if wanted not in given}
        return Match(around.private(nodes, results), arguments, results, pattern)

    def _holds(self, match: Match, guarded: bool) -> bool:
        when, signature = self._when, signature_of(match.arguments)
        if when is None:
            return True
        if guarded and symbols_in(signature):
            _guard(when, signature)
        return self.accepts([example_of(a) if type(a) is TensorType else a for a in signature])


def _guard(condition: Callable[..., Any], signature: Sequence[Any]) -> None:
    def ask(*arguments: Any) -> list[torch.Tensor]:
        bool(condition(*arguments))
        return [each for each in arguments if isinstance(each, torch.Tensor)]

    try:
        traced(ask, signature).assume()
    except Untraceable:
        map_exprs(int, tuple(signature))


def _root_of_outline(outline: Trace) -> Value:
    return earlier_forms(_root_of(outline))[-1]


def _by_keyword(operator: Any, count: int, names: Sequence[str] | dict[str, Any]) -> Any:
    keywords = tuple(names)
    return lambda *given: operator(
        *given[:count], **dict(zip(keywords, given[count:], strict=True))
    )


def _small_signatures(count: int) -> Iterator[tuple[TensorType, ...]]:
    """Guesses at what a pattern takes: all alike at first, then with one or two exceptions."""

    def small(rank: int, dtype: torch.dtype = torch.float32) -> TensorType:
        return TensorType.dense((4,) * rank, dtype, torch.device("cpu"))

    odd = small(1), small(1, torch.int64), small(2, torch.bool)
    for exceptions in range(3):
        for kinds in itertools.product(odd, repeat=exceptions):
            for rank in (4, 2, 3):
                for places in itertools.combinations(reversed(range(count)), exceptions):
                    chosen = dict(zip(places, kinds, strict=True))
                    yield tuple(chosen.get(at, small(rank)) for at in range(count))


def _candidates(default: Any, spare: Sequence[Any]) -> list[Any]:
    """What a parameter might be: its default, or one of the trace's arguments of that kind."""
    if type(default) is bool:
        return [default, not default]
    kinds: tuple[type, ...] = (int, float) if type(default) is float else (type(default),)
    if default is None:
        kinds = (Value, float, int, tuple, torch.dtype)
    found = [default]
    for item in (tuple(each) if type(each) is list else each for each in spare):
        is_usable = type(item) in kinds and (type(item) is not Value or item.type is not None)
        if is_usable and item not in found:
            found.append(item)
    return found


class _Surroundings:
    """Whether a match can run as one step, in the place of its last node."""

    def __init__(self, trace: Trace) -> None:
        self._users, self._outputs = trace.users(), set(trace.outputs)
        self._places = {node: at for at, node in enumerate(trace.nodes)}
        self._writes = [at for node, at in self._places.items() if node.op.kind is Kind.WRITE]

    def private(self, nodes: set[Any], results: Sequence[Value]) -> tuple[Node, ...]:
        """In order, without the casts and views of arguments that others read too."""
        kept = set(nodes)
        ordered = sorted(nodes, key=self._places.__getitem__)
        for node in reversed(ordered):
            if is_incidental(node) and node.output not in results:
                is_shared = not kept.issuperset(self._users.get(node.output, ()))
                if is_shared and earlier_forms(node.output)[-1].producer not in nodes:
                    kept.remove(node)
        return tuple(filter(kept.__contains__, ordered))

    def obstacle(self, match: Match) -> str | None:
        first, last = (self._places[match.nodes[at]] for at in (0, -1))
        if any(first < at < last for at in self._writes):
            return "the program writes to a tensor in the middle of it"
        for node in match.nodes:
            for value in node.outputs:
                others = [user for user in self._users.get(value, ()) if user not in match.nodes]
                if value in match.tensors:
                    return f"the result of its {node.op.name} is also one of its arguments"
                if value in match.results:
                    others = [user for user in others if self._places[user] < last]
                elif value in self._outputs:
                    return f"the result of its {node.op.name} is also returned"
                if others:
                    return f"the result of its {node.op.name} is also read by {others[0].op.name}"
        return None
