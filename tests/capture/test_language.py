"""The interpreter against CPython. CI runs this folder on every supported Python."""

import abc
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
import os
import re
import sys
import threading
import types
import typing
import warnings
import weakref

import numpy
import pytest
import torch

import thunderlab
from tests.fuzz import python_programs
from tests.support import assert_matches_eager

PROGRAMS = []
T = typing.TypeVar("T")
Colour = enum.IntEnum("Colour", "RED GREEN BLUE")
Mode = enum.Flag("Mode", "READ WRITE")
SETTING = contextvars.ContextVar("setting", default=2)
LOCAL, LOCK = threading.local(), threading.Lock()


def program(function):
    PROGRAMS.append(function)
    return function


class Point(typing.NamedTuple):
    x: int
    y: int = 0


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Frozen:
    key: int


class Holder(typing.Generic[T]):
    def __init__(self, item):
        self.item = item

    @functools.cached_property
    def doubled(self):
        return self.item * 2

    def __index__(self):
        return 1

    def __format__(self, specification):
        return f"<{specification}>"


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Failure(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


@functools.lru_cache
def table(size):
    return torch.arange(size)


@functools.singledispatch
def measure(value):
    return 0


measure.register(int, lambda value: value + 1)


@program
def formatting(x, n):
    held = Holder(n)
    return f"{n:03d} {n!r:>4} {held:ab} {'é'!a} {n=}", "%s-%d" % ("a", n), "{}".format([n])  # noqa: UP031, UP032


@program
def slices_and_stars(x, n):
    items = [*range(n + 3)]
    first, *middle, last = items
    items[1:3] = [9]
    del items[::2]
    return x[Holder(0).__index__() :] + first + last, middle, items, (7, 8)[Holder(0)]


@program
def enums(x, n):
    mode = Mode.READ | Mode.WRITE if n > 1 else Mode.READ
    return x * Colour(n), Colour(n).name, Mode.WRITE in mode, {Colour.RED: 1}.get(n)


@program
def records(x, n):
    keys = sorted({Frozen(n), Frozen(2), Frozen(n)})
    return x + Point(n).y, Point(n)._asdict(), keys, dataclasses.asdict(keys[0]), max(keys)


@program
def generics_and_cached_properties(x, n):
    held = Holder[int](x + n)
    return held.doubled + held.doubled, typing.cast(int, n), isinstance(n, int | None)


@program
def classes_defined_inside(x, n):
    class Square(Shape):
        side: int = n

        def area(self):
            return self.side**2

    return x * Square().area(), isinstance(Square(), Shape)


@program
def exception_details(x, n):
    try:
        try:
            raise Failure(n)
        except Failure:
            seen = sys.exc_info()[0]
            return {}["missing"]
    except KeyError as error:
        return x + error.__context__.code, str(error.__context__), seen, sys.exc_info()[0]


@program
def exception_groups(x, n):
    caught = []
    try:
        raise ExceptionGroup("both", [ValueError(n), KeyError(n)])
    except* ValueError as group:
        caught.append(len(group.exceptions))
    except* KeyError:
        caught.append("key")
    return x + n, caught


@program
def finally_overrides(x, n):
    def inner():
        for step in range(3):
            try:
                if step == n:
                    return step
            finally:
                log.append(step)
        return -1

    log = []
    return x + inner(), log


@program
def exit_stack(x, n):
    log = []
    with contextlib.ExitStack() as stack:
        stack.callback(log.append, n)
        stack.enter_context(torch.no_grad())
        stack.enter_context(contextlib.nullcontext())
    return x * 2, log


@program
def generator_turns_stop_into_error(x, n):
    def leaky():
        yield next(iter(()))

    try:
        list(leaky())
    except RuntimeError as error:
        return x + n, str(error)


@program
def iterator_tools(x, n):
    groups = [(key, list(run)) for key, run in itertools.groupby(range(n + 3), lambda v: v // 2)]
    pairs = list(itertools.starmap(operator.mul, itertools.product(range(n), repeat=2)))
    flat = list(itertools.chain.from_iterable(run for _, run in groups))
    ranked = sorted(flat, key=functools.cmp_to_key(lambda a, b: b - a))
    return sum(x * v for v in flat), groups, pairs, ranked, operator.itemgetter(0, -1)(flat)


@program
def collections_module(x, n):
    counts = collections.Counter("abca" * n)
    lists = collections.defaultdict(list)
    lists[n].append(x + 1)
    chained = collections.ChainMap({"a": n}, {"b": 2})
    return dict(counts), dict(lists), chained["b"], list(collections.deque(range(5), maxlen=n))


@program
def text_and_math(x, n):
    word = re.sub(r"\d", lambda match: match[0] * n, "a1b2").upper()
    return x / math.sqrt(n) + numpy.sqrt(n), word, math.prod(x.shape), max(n, -math.inf)


@program
def copies(x, n):
    original = types.SimpleNamespace(items=[n, {"k": (n, [n])}])
    twin = copy.deepcopy(original)
    twin.items[1]["k"][1].append(0)
    return x + n, original, twin, copy.copy(Holder(n)).item


@program
def ambient_state(x, n):
    token = SETTING.set(SETTING.get() + n)
    with LOCK:
        y = x * SETTING.get() * getattr(LOCAL, "scale", 1)
    SETTING.reset(token)
    return y, os.environ.get("NO_SUCH_VARIABLE", "unset")


@program
def caches_and_imports(x, n):
    import statistics
    from os import path

    return x + table(3) + measure(n), statistics.__name__, path.join("a", str(n))


@program
def heaps_and_warnings(x, n):
    heap = [3, n, 5]
    heapq.heapify(heap)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("hidden", stacklevel=1)
    return x * heapq.heappop(heap), bisect.bisect([1, 2], n)


@program
def namespaces(x, n):
    held = Holder(n)
    vars(held)["extra"] = 2
    reference = weakref.ref(held)
    return x * reference().extra, sorted(locals()), globals()["T"] is T


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_program_is_captured_whole_and_matches(function):
    calls = [(torch.randn(3), n) for n in (1, 2, 3, 2, 2)]
    fast = assert_matches_eager(function, *calls, executors=["torch"])
    assert thunderlab.cache_hits(fast) >= 1


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_programs(first):
    counts = sum(map(python_programs.check, range(first, first + 30)), collections.Counter())
    breaks = set(counts) - {"hits", "programs"}
    assert counts["hits"] and breaks
    drawn = re.compile(r"`(Random\.\w+|numpy\.array|numpy|eval)`")
    assert [each for each in breaks if not drawn.search(each)] == []


def test_recursion_needs_no_native_stack():
    def nest(x, depth):
        return x if depth == 0 else nest(x, depth - 1) + 1

    assert_matches_eager(nest, (torch.ones(2), 600), (torch.zeros(2), 600), executors=["torch"])


def test_an_interpreter_fault_is_not_caught_by_the_program(monkeypatch, faults):
    from thunderlab.capture.vm.frames import OPCODES

    def careful(x):
        try:
            return x + -1 * (-x)
        except Exception:
            return None

    monkeypatch.setitem(OPCODES, "UNARY_NEGATIVE", lambda frame, instruction: 1 / 0)
    with pytest.warns(RuntimeWarning, match="the interpreter failed"):
        assert thunderlab.jit(careful)(torch.ones(2)).tolist() == [2, 2]
