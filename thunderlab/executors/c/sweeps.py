"""Writes one innermost loop: the steps that some results need, with no branch inside.

The conditions of a cat or a pad are taken out of it, by an `if` around it or by cutting its range.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from thunderlab.executors.c import expressions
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
    Position,
    Step,
    Store,
)

_MOST_VERSIONS = 32
_MOST_STATEMENTS = 1200
_VECTOR_BYTES = 64


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") or not text else self._indent + text)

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
    """Part of the loop. `ranges` has the least and the greatest value of some indices in it."""

    ranges: Mapping[Index, tuple[int, int]]

    def decides(self, step: Step) -> bool | None:
        if isinstance(step, Below):
            low, high = self.ranges.get(step.index) or bounds(step.index)
            return True if high < step.limit else False if low >= step.limit else None
        if isinstance(step, Apply) and step.dtype is torch.bool and _is_condition(step):
            answers = [self.decides(operand) for operand in step.operands]
            if step.op == "bitwise_not":
                return None if answers[0] is None else not answers[0]
            return False if False in answers else True if all(answers) else None
        return None

    def split(self, test: Below) -> tuple[_Case, _Case]:
        low, high = self.ranges.get(test.index) or bounds(test.index)
        below, above = (low, test.limit - 1), (test.limit, high)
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


class Sweeps:
    """`held` maps the steps that an earlier loop left in a variable to the C that reads them."""

    def __init__(self, nest: LoopNest, code: Code, vector: Axis) -> None:
        self.code = code
        self.vector = vector
        self.held: dict[Step, str] = {}
        self.order = {step: number for number, step in enumerate(nest.steps)}
        self.names: dict[Step, str] = {step: f"t{number}" for step, number in self.order.items()}
        self.names |= {axis: f"i{n}" for n, axis in enumerate((*nest.outer, *nest.inner))}
        self.names.setdefault(vector, "i0")
        self.inputs, self.outputs = nest.inputs, nest.outputs
        self._versions_left = 0

    def index(self, index: Index) -> str:
        terms = sorted(index.terms, key=lambda term: -abs(term[1]))
        parts = [self.text(s) if f == 1 else f"{f} * {self.text(s)}" for s, f in terms]
        parts += [str(index.offset)] * (bool(index.offset) or not parts)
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
                head = f"for (long {name} = 0; {name} < {axis.size}; {name}++)"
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
            return f"(unsigned long){position} < {step.size} ? {position} : 0"
        if isinstance(step, Divide):
            return (
                f"(unsigned long)({self.index(step.index)}) {'/%'[step.remainder]} {step.divisor}"
            )
        if isinstance(step, Below):
            return f"{self.index(step.index)} < {step.limit}"
        assert isinstance(step, Position)
        return self.index(step.index)

    def _element(self, load: Load) -> str:
        index, name = load.index, f"in{load.input}"
        if load.dtype is torch.float32 and index.factor(self.vector) == 2:
            low, high = bounds(index)
            if high < last_offset(self.inputs[load.input]):
                return f"one_of_pair(&{name}[{self.index(index)}], 0)"
            if low > 0:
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

    def sweep(self, results: Sequence[Result], blocked: bool) -> None:
        """Run along the vector axis: all of it, or from `start` to `stop` if `blocked`."""
        if results:
            size = len(self.needed(_roots(results)))
            self._versions_left = min(_MOST_VERSIONS, _MOST_STATEMENTS // max(size, 1))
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
                self._loop(results, steps, case, blocked, case.ranges.get(along))
            return
        self._versions_left -= 1
        test = min(tests, key=lambda test: (test.index == along, test.limit))
        heads = f"if ({self.index(test.index)} < {test.limit})", "else"
        for part, head in zip(case.split(test), heads, strict=True):
            with contextlib.nullcontext() if test.index == along else self.code.block(head):
                self._specialise(results, part, blocked)

    def _loop(
        self,
        results: Sequence[Result],
        steps: Sequence[Step],
        case: _Case,
        blocked: bool,
        part: tuple[int, int] | None,
    ) -> None:
        code, counter = self.code, self.names[self.vector]
        for step in steps:
            if self.vector not in step.axes:
                self._define(step, case)
        steps = [step for step in steps if self.vector in step.axes]
        low, high = (0, self.vector.size) if part is None else (part[0], part[1] + 1)
        first, end = str(low), str(high)
        if blocked:
            first = f"start > {low} ? start : {low}" if low else "start"
            end = "stop" if high == self.vector.size else f"(stop < {high} ? stop : {high})"
        with contextlib.ExitStack() as loops:
            lanes = self._lanes(steps, high - low)
            if lanes and (high - low) % lanes and not never_overlaps(self.vector, blocked):
                # The last vector overlaps the one before it, so there is no scalar remainder.
                head = f"for (long next = {low}; next < {high}; next += {lanes})"
                code.line("#pragma GCC unroll 1")
                loops.enter_context(code.block(head))
                code.line(f"long from = next < {high - lanes} ? next : {high - lanes};")
                code.line("#pragma omp simd")
                loops.enter_context(code.block(f"for (long lane = 0; lane < {lanes}; lane++)"))
                code.line(f"long {counter} = from + lane;")
            else:
                code.line("#pragma omp simd")
                head = f"for (long {counter} = {first}; {counter} < {end}; {counter}++)"
                loops.enter_context(code.block(head))
            for step in steps:
                self._define(step, case)
            self._finish(results)

    def _lanes(self, steps: Sequence[Step], length: int) -> int:
        """How many points the compiler will do at once, or 0 if the loop is too short for that."""
        dtypes = [step.dtype for step in steps if isinstance(step, Load)]
        dtypes += [output.dtype for output in self.outputs]
        lanes = _VECTOR_BYTES // min(dtype.itemsize for dtype in (*dtypes, torch.float32))
        while lanes > length:
            lanes //= 2
        return lanes if lanes >= _VECTOR_BYTES // 8 else 0


def never_overlaps(vector: Axis, blocked: bool) -> bool:
    """Whether a sweep along `vector` visits each point only once."""
    return blocked or vector.size % 32 == 0


def _is_plain(test: Below, vector: Axis) -> bool:
    """Whether it can be asked outside the loop, of the counters alone."""
    return all(isinstance(step, Axis) and step is not vector for step in test.index.steps)


def _roots(results: Sequence[Result]) -> list[Step]:
    return [step for result in results for step in (result.value, *result.also_reads)]
