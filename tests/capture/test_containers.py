"""What built-in containers hide: the special methods that they call, and a set's order."""

import dataclasses
import pathlib
import types

import pytest
import torch

import thunderlab
from tests.support import assert_same
from thunderlab.runtime.compiled import FallbackError

X = torch.ones(2)
SETTINGS = types.SimpleNamespace(modulus=2)


def jit(function, fallback=False):
    return thunderlab.jit(function, fallback=fallback, executors=["torch"])


class Residue:
    def __init__(self, number):
        self.number = number

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self.number == other.number or (self.number - other.number) % SETTINGS.modulus == 0

    def __repr__(self):
        return "r" * SETTINGS.modulus


@dataclasses.dataclass(frozen=True)
class Wrapped:
    inner: object


READS = {
    "set": lambda: len({Residue(1), Residue(3)}),
    "dict": lambda: {Residue(1): 5}.get(Residue(3), 7),
    "count": lambda: [Residue(1), Residue(5)].count(Residue(3)),
    "equal": lambda: (Residue(1),) == (Residue(3),),
    "field": lambda: [Wrapped(Residue(1))] == [Wrapped(Residue(3))],
    "repr": lambda: len(str([Wrapped(Residue(1))])),
    "percent": lambda: len("%s" % Residue(1)),  # noqa: UP031
}


@pytest.mark.parametrize("name", READS)
def test_what_a_special_method_reads_is_guarded(name, monkeypatch):
    fast, answers = jit(lambda x: x * READS[name]()), set()
    for modulus in (2, 2, 3):
        monkeypatch.setattr(SETTINGS, "modulus", modulus)
        assert_same(fast(X), X * READS[name]())
        answers.add(READS[name]())
    assert len(answers) == 2 and thunderlab.cache_hits(fast) == 1


def test_a_special_method_with_effects_runs_natively():
    calls = []

    class Counted:
        def __hash__(self):
            calls.append(1)
            return 0

    def program(x):
        return x * len({Counted(): 1})

    fast = jit(program, fallback=True)
    fast(X), fast(X)
    assert len(calls) == 2
    with pytest.raises(FallbackError, match=r"`Counted\.__hash__`, which has effects"):
        jit(program)(X)


def test_a_special_method_may_fill_a_cache():
    fast = jit(lambda x, path: x * len({path, pathlib.PurePath("a")}))
    assert_same([fast(X, pathlib.PurePath(name)) for name in "aba"], [X, X * 2, X])


CHANGES = {
    "add": lambda s, n: s.add(n),
    "add and remove": lambda s, n: (s.add(n), s.remove(n), n in s, len(s)),
    "discard": lambda s, n: (s.discard(n - 8), 0 in s),
    "update": lambda s, n: (s.update({n, n + 32}, [n + 64]), sorted(s)),
    "operators": lambda s, n: s.__ixor__({n, 0}) >= {n},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_set_keeps_eagers_order(name):
    ours, theirs = (set(range(0, 320, 8)) for _ in range(2))
    for each in (ours, theirs):
        for member in range(24, 320, 8):
            each.discard(member)
    fast = jit(lambda s, n: CHANGES[name](s, n))
    for n in (24, 135, 7, 16, 263):
        assert fast(ours, n) == CHANGES[name](theirs, n)
        assert list(ours) == list(theirs)


def test_iterating_a_changed_set():
    def grown(members):
        members.add(len(members) * 8 + 7)
        return list(members)

    fast, ours, theirs = jit(grown, fallback=True), set(), set()
    for _ in range(7):
        assert fast(ours) == grown(theirs)


def test_growing_a_set_while_iterating_over_it_raises():
    def grown(members):
        for each in members:
            members.add(each + 100)

    with pytest.raises(RuntimeError, match="changed size during iteration"):
        jit(grown, fallback=True)({1, 2})


def test_a_new_set_has_eagers_order():
    def made():
        members = set(range(100))
        members -= set(range(90))
        members.add(3)
        first = set()
        first.add(7)
        first.add(15)
        shared = dict.fromkeys((15, 7, 1)).keys() & {7, 15}
        shared.add(23)
        return members, first, first | {23}, shared

    fast = jit(made)
    for _ in range(2):
        assert list(map(list, fast())) == list(map(list, made()))
