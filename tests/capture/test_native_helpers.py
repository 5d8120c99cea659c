"""Helpers that capture runs natively: caches, paths, versions, imports, signatures and dispatch."""

import collections.abc
import functools
import inspect
import os
import pathlib
import sys
import types
import typing

import pytest
import torch
from packaging.version import Version

import thunderlab
from tests.support import assert_same
from thunderlab.runtime.compiled import FallbackError

X = torch.arange(3.0)


def jit(function, fallback=False):
    return thunderlab.jit(function, fallback=fallback, executors=["torch"])


def observe(scenario, compile):
    torch.manual_seed(0)
    return [*scenario(compile), torch.rand(1)]


def draws(compile):
    noise = functools.cache(lambda: torch.rand(3))
    fast = compile(lambda x: (torch.rand(3), noise(), torch.rand(3) + x))
    return [fast(X) for _ in range(3)]


def takes_a_written_tensor(compile):
    peak = functools.lru_cache(lambda t: t.max())
    fast = compile(lambda x: peak(x.mul_(2)))
    return [fast(X + at) for at in range(3)]


def writes_a_tensor(compile):
    count = torch.zeros(1)
    once = functools.cache(lambda: count.add_(1).clone())
    fast = compile(lambda x: x + count + once() + count)
    return [fast(X) for _ in range(3)]


def shares_a_list_with_the_call(compile):
    log = []
    note = functools.cache(lambda: log.append("cached"))
    fast = compile(lambda x: (x * len(log), note(), log.append("call")))
    return [*(fast(X) for _ in range(3)), log]


def evicts_its_own_entry(compile):
    runs = []
    scale = functools.lru_cache(1)(lambda n: runs.append(n) or n)
    fast = compile(lambda x: x * scale(1) + scale(2))
    return [*(fast(X) for _ in range(3)), runs]


def raises_until_it_is_ready(compile):
    table = {}
    get = functools.cache(lambda: table["scale"])

    def scaled(x):
        try:
            return x * get()
        except KeyError:
            return x

    fast = compile(scaled)
    first = fast(X)
    table["scale"] = 3
    return first, fast(X), fast(X)


@pytest.mark.parametrize(
    "scenario",
    [
        draws,
        takes_a_written_tensor,
        writes_a_tensor,
        shares_a_list_with_the_call,
        evicts_its_own_entry,
        raises_until_it_is_ready,
    ],
)
def test_a_cached_function_with_effects_has_them_once_and_in_order(scenario):
    expected = observe(scenario, lambda function: function)
    assert_same(observe(scenario, functools.partial(jit, fallback=True)), expected)
    if scenario in (takes_a_written_tensor, evicts_its_own_entry):
        with pytest.raises(FallbackError, match="cache"):
            observe(scenario, jit)
    else:
        assert_same(observe(scenario, jit), expected)


def test_the_call_that_fills_a_cache_is_compiled():
    noise = functools.cache(lambda: torch.rand(3))
    fast = jit(lambda x: x + noise())
    for _ in range(3):
        assert_same(fast(X), X + noise())
    assert thunderlab.cache_hits(fast) == 2


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 4}, {"typed": True}])
def test_a_cleared_cache_is_filled_again_once(options):
    settings, runs = {"scale": 2}, []

    @functools.lru_cache(**options)
    def table(size, *, offset):
        runs.append(size)
        return torch.arange(size) * settings["scale"] + offset

    fast = jit(lambda x: x + table(3, offset=1))
    for scale, clear, expected in [(2, False, 2), (3, False, 2), (3, True, 3), (4, False, 3)]:
        settings["scale"] = scale
        if clear:
            table.cache_clear()
        assert_same(fast(X), X + X * expected + 1)
    assert runs == [3, 3]
    assert thunderlab.cache_hits(fast) == 2


def test_a_recursive_cached_function():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert_same(jit(lambda x: x * fibonacci(30))(X), X * 832040)


def test_a_cached_function_prints_once_and_in_order(capsys):
    say_once = functools.cache(lambda text: print(text))
    fast = jit(lambda x: (print("before"), say_once("once"), print("after"), x + 1))
    fast(X), fast(X), say_once.cache_clear(), fast(X)
    first = ["before", "once", "after"]
    assert capsys.readouterr().out.split() == [*first, "before", "after", *first]
    assert thunderlab.cache_hits(fast) == 1


class Located:
    def __init__(self, where):
        self.where = where

    def __fspath__(self):
        return self.where


class Callable:
    def __init__(self, function):
        self.__wrapped__ = function

    def __call__(self): ...


def annotated(kind):
    def function(x: kind): ...

    return function


def count_parameters(function):
    return len(inspect.signature(function).parameters)


def two(a, b): ...


ARGUMENTS = {
    "path": (lambda p: len(os.fspath(p)), pathlib.Path("a"), pathlib.Path("a/b")),
    "path-like": (lambda p: len(os.path.basename(p)), Located("a"), Located("a/bc")),
    "version": (lambda v: v >= Version("2.0"), Version("1.9"), Version("2.1")),
    "version's part": (lambda v: v.major, Version("1.9"), Version("2.1")),
    "torch's version": (lambda v: torch.__version__ > v, (1, 0), "99"),
    "partial": (count_parameters, functools.partial(two), functools.partial(two, 1)),
    "wrapper": (count_parameters, Callable(two), Callable(annotated(int))),
    "hints": (lambda f: typing.get_type_hints(f)["x"] is int, annotated(int), annotated(str)),
    "cast": (lambda p: len(typing.cast(Located, p).where), Located("a"), Located("ab")),
    "literal": (lambda t: typing.get_args(t)[0], typing.Literal[1], typing.Literal[2]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_helpers_argument_is_guarded_by_value(name):
    read, one, other = ARGUMENTS[name]
    fast = jit(lambda x, value: x + read(value))
    for value in (one, other, one, other, one):
        assert_same(fast(X, value), X + read(value))
    assert read(one) != read(other)
    assert thunderlab.cache_hits(fast) >= 1


def test_an_import_follows_sys_modules_and_the_path(monkeypatch, tmp_path):
    def scaled(x):
        try:
            import optional_scales
        except ImportError:
            return x
        return x * optional_scales.SCALE

    fast = jit(scaled)
    assert_same([fast(X), fast(X)], [X, X])
    (tmp_path / "optional_scales.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    assert_same([fast(X), fast(X)], [X * 2, X * 2])
    del sys.modules["optional_scales"]
    monkeypatch.setitem(sys.modules, "optional_scales", types.SimpleNamespace(SCALE=5))
    assert_same(fast(X), X * 5)
    assert thunderlab.cache_hits(fast) == 2


def test_singledispatch_notices_later_registrations():
    @functools.singledispatch
    def weight(value):
        return 1

    class Scaler:
        @functools.singledispatchmethod
        def scale(self, value):
            return 10

    scaler = Scaler()

    def program(x):
        return x * weight([x]) + weight(x) + scaler.scale(x)

    fast = jit(program)
    for register in (
        lambda: None,
        lambda: weight.register(collections.abc.Sized, lambda value: len(value) + 1),
        lambda: weight.register(torch.Tensor, torch.sin),
        lambda: Scaler.scale.register(torch.Tensor, lambda self, value: value * 2),
    ):
        register()
        assert_same([fast(X), fast(X)], [program(X)] * 2)
    assert thunderlab.cache_hits(fast) == 4
