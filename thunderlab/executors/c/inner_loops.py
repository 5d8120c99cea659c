"""Writes one innermost loop: the steps that some results need, with no branch inside.

The conditions of a cat or a pad are taken out of it, by an `if` around it or by cutting its range.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from thunderlab.executors.c import expressions
from thunderlab.executors.c.size_expressions import SizeVariables
from thunderlab.executors.fusion.indices import bounds, last_offset
from thunderlab.executors.fusion.loops import (
    Apply,
    Axis,
    Below,
    Clamp,
    Constant,
    Divide,
    Index,
    Load,
    LoopNest,
    Parameter,
    Position,
    Step,
    Store,
)
from thunderlab.executors.fusion.size_symbols import typical
from thunderlab.ir import divides, is_symbolic, surely_at_most

_MAX_VERSIONS = 32
_MAX_STATEMENTS = 1200
_VECTOR_BYTES = 64


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") or not text else self._indent + text)

    def insert(self, position: int, texts: Sequence[str]) -> None:
        self.lines[position:position] = [self._indent + text for text in texts]

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]
        self.line("}")


@dataclass(frozen=True)
class Result:
    """`statement` uses the C for `value`. It may run twice for a point, unless `never_overlaps`."""

    value: Step
    statement: Callable[[str], str]
    also_reads: tuple[Step, ...] = ()


@dataclass(frozen=True)
class _Case:
    """Part of the loop. In it, some indices are at least all `starts` and below all `ends`."""

    ranges: Mapping[Index, tuple[tuple[int, ...], tuple[int, ...]]]

    def range_of(self, index: Index) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if index in self.ranges:
            return self.ranges[index]
        low, high = bounds(index)
        return (low,), (high + 1,)

    def decides(self, step: Step) -> bool | None:
        if isinstance(step, Below):
            starts, ends = self.range_of(step.index)
            if any(surely_at_most(end, step.limit) for end in ends):
                return True
            return False if any(surely_at_most(step.limit, start) for start in starts) else None
        if isinstance(step, Apply) and step.dtype is torch.bool and _is_condition(step):
            answers = [self.decides(operand) for operand in step.operands]
            if step.op == "bitwise_not":
                return None if answers[0] is None else not answers[0]
            return False if False in answers else True if all(answers) else None
        return None

    def split(self, test: Below) -> tuple[_Case, _Case]:
        starts, ends = self.range_of(test.index)
        below, above = (starts, (*ends, test.limit)), ((*starts, test.limit), ends)
        return _Case({**self.ranges, test.index: below}), _Case({**self.ranges, test.index: above})


def _is_condition(step: Step) -> bool:
    """Whether it is made of `Below` tests alone."""
    pending, seen = [step], {step}
    while pending:
        step = pending.pop()
        if isinstance(step, Apply) and step.op in ("bitwise_not", "bitwise_and"):
            pending += set(step.operands) - seen
            seen.update(step.operands)
        elif not isinstance(step, Below):
            return False
    return True


class InnerLoops:
    """`held` maps the steps that an earlier loop left in a variable to the C that reads them."""

    def __init__(self, nest: LoopNest, code: Code, vector: Axis, sizes: SizeVariables) -> None:
        self.code, self.sizes, self.size = code, sizes, sizes.text
        self.has_rows = len(nest.outer + nest.inner) > 1
        self.vector = vector
        self.held: dict[Step, str] = {}
        self.order = {step: number for number, step in enumerate(nest.steps)}
        self.names: dict[Step, str] = {step: f"t{number}" for step, number in self.order.items()}
        self.names |= {axis: f"i{n}" for n, axis in enumerate((*nest.outer, *nest.inner))}
        self.names.setdefault(vector, "i0")
        self.inputs, self.outputs, self.starts = nest.inputs, nest.outputs, nest.starts
        self._versions_left = 0

    def index(self, index: Index) -> str:
        terms = sorted(index.terms, key=lambda term: -typical(term[1]))
        parts = [self.text(s) if f == 1 else f"{self.size(f)} * {self.text(s)}" for s, f in terms]
        parts += [self.size(index.offset)] * (bool(index.offset) or not parts)
        return " + ".join(parts).replace("+ -", "- ")

    def text(self, step: Step) -> str:
        if isinstance(step, Constant):
            return expressions.literal(step.value, step.dtype)
        return self.held.get(step) or self.names[step]

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                name = self.names[axis]
                head = f"for (long {name} = 0; {name} < {self.size(axis.size)}; {name}++)"
                stack.enter_context(self.code.block(head))
            yield

    def storing(self, store: Store) -> Result:
        target = f"out{store.output}[{self.index(store.index)}]"
        dtype = self.outputs[store.output].dtype
        return Result(
            store.value, lambda x: f"{target} = {expressions.stored(x, dtype)};", store.index.steps
        )

    def needed(self, roots: Sequence[Step], case: _Case | None = None) -> list[Step]:
        """The steps to compute for `roots`, in order."""
        case = case or _Case({})
        found, pending = set(), list(roots)
        while pending:
            step = pending.pop()
            if step in found or step in self.held or isinstance(step, Axis | Constant):
                continue
            found.add(step)
            if (chosen := self._chosen(step, case)) is not None:
                pending.append(chosen)
            elif isinstance(step, Load) and step.guard and case.decides(step.guard):
                pending += step.index.steps
            elif case.decides(step) is None:
                pending += step.reads
        return sorted(found, key=self.order.__getitem__)

    @staticmethod
    def _chosen(step: Step, case: _Case) -> Step | None:
        if not isinstance(step, Apply) or step.op != "where":
            return None
        answer = case.decides(step.operands[0])
        return None if answer is None else step.operands[1 if answer else 2]

    def _define(self, step: Step, case: _Case) -> None:
        kind = expressions.VALUE_TYPES[step.dtype]
        self.code.line(f"{kind} {self.names[step]} = {self._expression(step, case)};")

    def _expression(self, step: Step, case: _Case) -> str:
        if (chosen := self._chosen(step, case)) is not None:
            return self.text(chosen)
        if (answer := case.decides(step)) is not None:
            return str(int(answer))
        if isinstance(step, Apply):
            return expressions.applied(step, [self.text(operand) for operand in step.operands])
        if isinstance(step, Load):
            value = self._element(step)
            if step.guard is None or case.decides(step.guard):
                return value
            return f"{self.text(step.guard)} ? {value} : 0"
        if isinstance(step, Clamp):
            position = self.text(step.operand)
            return f"(unsigned long){position} < {self.size(step.size)} ? {position} : 0"
        if isinstance(step, Divide):
            top, bottom = self.index(step.index), self.size(step.divisor)
            return f"(unsigned long)({top}) {'/%'[step.remainder]} {bottom}"
        if isinstance(step, Below):
            return f"{self.index(step.index)} < {self.size(step.limit)}"
        if isinstance(step, Parameter):
            return f"number{step.number}"
        assert isinstance(step, Position)
        return self.index(step.index)

    def _element(self, load: Load) -> str:
        index, name = load.index, f"in{load.input}"
        if load.dtype is torch.float32 and index.factor(self.vector) == 2:
            low, high = bounds(index)
            last = last_offset(self.inputs[load.input]) - self.starts.get(load.input, 0)
            if surely_at_most(high + 1, last):
                return f"one_of_pair(&{name}[{self.index(index)}], 0)"
            if surely_at_most(1, low):
                return f"one_of_pair(&{name}[{self.index(index)} - 1], 1)"
        return expressions.loaded(f"{name}[{self.index(index)}]", load.dtype)

    def once(self, results: Sequence[Result]) -> None:
        """For results that do not vary along the vector axis."""
        if results:
            case = _Case({})
            with self.code.block():
                for step in self.needed(_roots(results), case):
                    self._define(step, case)
                self._finish(results)

    def _finish(self, results: Sequence[Result]) -> None:
        for result in results:
            self.code.line(result.statement(self.text(result.value)))

    def inner_loop(self, results: Sequence[Result], blocked: bool) -> None:
        """Run along the vector axis: all of it, or from `start` to `stop` if `blocked`."""
        if results:
            size = len(self.needed(_roots(results)))
            self._versions_left = min(_MAX_VERSIONS, _MAX_STATEMENTS // max(size, 1))
            self._specialise(results, _Case({}), blocked)

    def _specialise(self, results: Sequence[Result], case: _Case, blocked: bool) -> None:
        steps = self.needed(_roots(results), case)
        along = Index(((self.vector, 1),))
        tests = [
            step
            for step in steps
            if isinstance(step, Below)
            and case.decides(step) is None
            and (step.index == along or _is_plain(step, self.vector))
        ]
        if not tests or self._versions_left <= 1:
            has_locals = any(self.vector not in step.axes for step in steps)
            with self.code.block() if has_locals else contextlib.nullcontext():
                self._loop(results, steps, case, blocked)
            return
        self._versions_left -= 1
        test = min(tests, key=lambda test: (test.index == along, _rank(test.limit)))
        heads = f"if ({self.index(test.index)} < {self.size(test.limit)})", "else"
        for part, head in zip(case.split(test), heads, strict=True):
            with contextlib.nullcontext() if test.index == along else self.code.block(head):
                self._specialise(results, part, blocked)

    def _loop(
        self,
        results: Sequence[Result],
        steps: Sequence[Step],
        case: _Case,
        blocked: bool,
    ) -> None:
        for step in steps:
            if self.vector not in step.axes:
                self._define(step, case)
        steps = [step for step in steps if self.vector in step.axes]

        def body() -> None:
            for step in steps:
                self._define(step, case)
            self._finish(results)

        starts, ends = case.range_of(Index(((self.vector, 1),)))
        first, end = self.sizes.greatest(starts), self.sizes.least(ends)
        is_static = not any(map(is_symbolic, starts + ends))
        length = min(ends) - max(starts) if is_static else _VECTOR_BYTES
        lanes = 0 if never_overlaps(self.vector, blocked) else self._lanes(steps, length)
        if blocked:
            first = "start" if first == "0" else f"start > {first} ? start : {first}"
            end = "stop" if end == self.size(self.vector.size) else f"(stop < {end} ? stop : {end})"
        if is_static and lanes and length % lanes:
            self._overlapping_loop(body, first, end, str(min(ends) - lanes), lanes)
        elif lanes and not is_static and self.has_rows:
            count = f"({end} - ({first}))"
            with self.code.block(f"if ({count} > {lanes} && {count} % {lanes})"):
                self._overlapping_loop(body, first, end, f"{end} - {lanes}", lanes)
            with self.code.block("else"):
                self._plain_loop(body, first, end)
        else:
            self._plain_loop(body, first, end)

    def _plain_loop(self, body: Callable[[], None], first: str, end: str) -> None:
        counter = self.names[self.vector]
        self.code.line("#pragma omp simd")
        with self.code.block(f"for (long {counter} = {first}; {counter} < {end}; {counter}++)"):
            body()

    def _overlapping_loop(
        self, body: Callable[[], None], first: str, end: str, last: str, lanes: int
    ) -> None:
        """The `last` vector overlaps the one before it, so there is no scalar remainder."""
        code = self.code
        code.line("#pragma GCC unroll 1")
        with code.block(f"for (long next = {first}; next < {end}; next += {lanes})"):
            code.line(f"long from = next < {last} ? next : {last};")
            code.line("#pragma omp simd")
            with code.block(f"for (long lane = 0; lane < {lanes}; lane++)"):
                code.line(f"long {self.names[self.vector]} = from + lane;")
                body()

    def _lanes(self, steps: Sequence[Step], length: int) -> int:
        """How many points the compiler will do at once, or 0 if the loop is too short for that."""
        dtypes = [step.dtype for step in steps if isinstance(step, Load)]
        dtypes += [output.dtype for output in self.outputs]
        lanes = _VECTOR_BYTES // min(dtype.itemsize for dtype in (*dtypes, torch.float32))
        while lanes > length:
            lanes //= 2
        return lanes if lanes >= _VECTOR_BYTES // 8 else 0


def never_overlaps(vector: Axis, blocked: bool) -> bool:
    """Whether an inner loop along `vector` visits each point only once."""
    return divides(32, vector.size) or (blocked and not is_symbolic(vector.size))


def _rank(limit: int) -> int:
    return typical(limit) if is_symbolic(limit) else limit


def _is_plain(test: Below, vector: Axis) -> bool:
    """Whether it can be asked outside the loop, of the counters alone."""
    return all(isinstance(step, Axis) and step is not vector for step in test.index.steps)


def _roots(results: Sequence[Result]) -> list[Step]:
    return [step for result in results for step in (result.value, *result.also_reads)]
