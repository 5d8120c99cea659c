"""Random Python against CPython. By hand: python -m tests.fuzz.python_programs --minutes 20

Each program is loaded twice. One copy is compiled, and both are called with the same arguments
while their globals are changed between calls. Results, errors and state must agree. Some steps
are native, so that tracing has to resume. Meanwhile another thread writes, and at the end a signal
interrupts a call.
"""

# ruff: noqa: E501  The grammar reads better with whole rules on a line.

import argparse
import collections
import functools
import random
import time
import warnings

import torch

import thunderlab
from tests.fuzz import disturbances

PRELUDE = """
import collections, contextlib, dataclasses, functools, itertools, operator, random, threading
import numpy, torch

class Base:
    scale = 2
    def __init__(self, v): self.v = v
    def get(self, k=1): return self.v * k + self.scale
    @property
    def twice(self): return self.v * 2
    @twice.setter
    def twice(self, v): self.v = v // 2
    @classmethod
    def make(cls, v): return cls(v + cls.scale)
    @staticmethod
    def clip(v): return max(-50, min(v, 50))
    def __add__(self, other): return type(self)(self.v + getattr(other, "v", other))
    def __radd__(self, other): return other - self.v
    def __eq__(self, other): return isinstance(other, Base) and self.v == other.v
    def __lt__(self, other): return self.v < other.v
    def __hash__(self): return hash(self.v)
    def __bool__(self): return self.v != 0
    def __iter__(self): yield from (self.v, self.scale)
    def __repr__(self): return f"{type(self).__name__}({sorted(vars(self).items())})"

class Child(Base):
    def get(self, k=1): return super().get(k) - 1
    def __getattr__(self, name):
        if name == "w": return 7
        raise AttributeError(name)

class Slotted:
    __slots__ = ("v", "w")
    def __init__(self, v): self.v = v
    def __repr__(self): return f"Slotted({self.v}, {getattr(self, 'w', None)})"

@dataclasses.dataclass
class Record:
    a: int
    b: list = dataclasses.field(default_factory=list)

Pair = collections.namedtuple("Pair", "a b")

class Noting:
    def __init__(self, swallow): self.swallow = swallow
    def __enter__(self): LOG.append("in"); return len(LOG) % 3
    def __exit__(self, kind, error, tb): LOG.append(kind and kind.__name__); return self.swallow

@contextlib.contextmanager
def shifted(by):
    global G
    G += by
    try: yield G
    finally: G -= by

def counter():
    n = 0
    def step(by=1):
        nonlocal n
        n += by
        return n
    return step

def echo(items):
    try:
        for item in items:
            try: got = yield item
            except KeyError: got = -1
            if got: yield got
    finally: LOG.append("closed")
    return len(items)

def relay(items):
    n = yield from echo(items)
    yield n

def flexible(a, b=2, /, c=3, *rest, d=4, **more): return a + b * c - d + sum(rest) + len(more)

@torch.compiler.disable
def meddle(by):
    global G
    G += by
    L.append(by)
    return G // by

COIN, LOCK, SHARED, W = random.Random(0), threading.RLock(), [], torch.ones(2, requires_grad=True)
G, LOG, L, D, S = 3, [], [1, 2, 3], {"a": 1, "b": 2}, {1, 2}
O, P, Z, STEP = Base(4), Child(5), Slotted(1), counter()
Q, DD, OD = collections.deque([1], maxlen=3), collections.defaultdict(int), collections.OrderedDict(a=1)
"""
STATE = ["G", "LOG", "L", "D", "S", "O", "P", "Z", "Q", "DD", "OD"]

# In a template, a capital letter after $ stands for a random piece of that kind.
GRAMMAR = {
    "v": ["a", "b", "c"],
    "l": ["xs", "ys", "L"],
    "d": ["m", "D", "OD", "DD"],
    "o": ["o", "O", "P"],
    "K": ["'a'", "'b'", "'c'", "'zz'"],
    "i": ["a", "b", "c", "G", "0", "1", "2", "-1", "3"],
    "I": [
        "$i", "$i", "($I + $I)", "($I - $I)", "($I * $I % 17)", "($I // $I)", "($I & $I)", "(-$I)",
        "($I if $B else $I)", "($I or $I)", "($I and $I)", "len($L)", "$L[$I]", "$d[$K]", "sum($L)",
        "$d.get($K, $I)", "$d.setdefault($K, $I)", "$d.pop($K, $I)", "len($d)", "$O.v", "$O.twice",
        "$O.get($I)", "$O.get(k=$I)", "$O.clip($I)", "getattr($O, 'w', $I)", "($I + $O)", "Z.v",
        "Z.w", "STEP()", "STEP($I)", "max($L, default=$I)", "min($I, $I, key=abs)", "abs($I)",
        "flexible(*$L)", "flexible($I, **$D)", "flexible($I, $I, d=$I, e=1)", "int($B)", "len($T)",
        "(lambda x, y=$I: x - y + a)($I)", "next(iter($L), $I)", "Pair($I, b=$I)[$I]", "$l.pop()",
        "functools.reduce(operator.sub, $L, $I)", "functools.partial(flexible, $I)(c=$I)", "len(S)",
        "$L.index($I)", "$L.count($I)", "Record($I, $L).a", "round($I / 3)", "int($I * 0.5)",
        "int(t.sum())", "(t + $I).max().item()", "Q[$I]", "divmod($I, 3)[1]", "Base.scale",
        "$N", "$N", "$N",
    ],
    "N": [
        "COIN.getrandbits(2)", "COIN.randint(-1, 2)", "int(numpy.array($L).sum())", "meddle($I)",
        "int(t.numpy()[$I])", "int(COIN.random() * 3)", "eval('a + c')",
    ],
    "B": [
        "a", "($I < $I)", "($I == $I)", "($I <= $I < $I)", "($I in $L)", "($K in $d)", "(not $B)",
        "($I in S)", "($B and $B)", "($B or $B)", "($l is $l)", "($o is $o)", "($L == $L)", "$L",
        "($O == $O)", "($O != $O)", "$O", "isinstance($O, Child)", "hasattr($O, 'w')", "$d",
        "any(x > $I for x in $L)", "all($L)", "(t.sum() > $I)", "($D == $D)", "($O in [$O, $O])",
    ],
    "L": [
        "$l", "$l", "[$I, $I]", "[*$L, $I]", "($L + $L)[:5]", "$L[$I:]", "$L[::-1]", "sorted($L)",
        "[x + $I for x in $L if $B]", "[x * y for x in $L[:2] for y in (a, b)]", "list($O)",
        "list(map(lambda x: x - $I, $L))", "list(filter(None, $L))", "list($d.values())",
        "[x + y for x, y in zip($L, reversed($L))]", "[n * x for n, x in enumerate($L)]", "list(Q)",
        "sorted({x % 3 for x in $L} | S)", "list(relay($L))", "list(range($I % 4))", "$l.copy()",
        "list(itertools.accumulate(itertools.chain($L, $O)))", "[f() for f in [lambda: x for x in $L]]",
        "[p.v for p in sorted([$O, $O, $O])]", "sorted($L, key=lambda x: x % 3, reverse=bool($B))",
    ],
    "D": ["$d", "{$K: $I}", "{**$d, $K: $I}", "dict($d, c=$I)", "{k: v + $I for k, v in $d.items()}"],
    "O": ["$o", "$o", "Base($I)", "Child($I)", "$O.make($I)", "($O + $I)"],
    "T": ["f'{$i}:{$i:>3}|{$l!r}'", "str($I)", "'%d' % $I", "repr($O)", "','.join($d)", "'{}'.format($L)"],
    "E": ["KeyError", "IndexError", "ZeroDivisionError", "ValueError", "AttributeError", "Exception"],
    "S": [
        "$v = $I", "$v += $I", "G = $I", "G += 1", "a, b = $I, $I", "a, *ys = $L", "b, c = $L",
        "xs = $L", "ys = $l", "o = $O", "m = $D", "$l.append($I)", "$l.extend($L[:2])", "$l.sort()",
        "$l[$I] = $I", "$l[:1] = $L[:2]", "del $l[$I]", "$l.insert($I, $I)", "$l.reverse()",
        "$d[$K] = $I", "$d[$K] += 1", "del $d[$K]", "$d.update($D)", "$d.clear()", "S.add($I)",
        "OD.move_to_end($K)", "S.discard($I)", "Q.append($I)", "Q.rotate()", "$o.v = $I", "$o.w = $I",
        "del $o.w", "$o.twice = $I", "Z.w = $I", "del Z.w", "Base.scale = $I", "Child.scale = $I",
        "LOG.append($T)", "LOG.append($L)", "LOG.append($O)", "t = t * 2 - $I", "t += $I", "t[0] = $I",
        "assert $B, $T", "if $B: raise $E($I)", "if $B: return $R", "if (c := $I) > 1: b = c",
        "if $B:\n$>", "if $B:\n$>\nelif $B:\n$>\nelse:\n$>", "for $v in $L[:4]:\n$>",
        "for x in list($L)[:4]:\n$>\n    if $B: break\n    if $B: continue\n$>\nelse:\n$>",
        "for k in list($d):\n    $v += len(k)\n$>",
        "n = iter(range(2))\nwhile next(n, None) is not None:\n$>",
        "try:\n$>\nexcept $E:\n$>", "try:\n$>\nfinally:\n$>", "try:\n$>\nexcept Exception:\n$>",
        "try:\n$>\nexcept ($E, $E) as e:\n    LOG.append((type(e), type(e.__context__)))\n$>\nelse:\n$>",
        "try:\n$>\nexcept $E as e:\n    if $B: raise\n    raise $E() from e",
        "with Noting(bool($B)) as $v:\n$>", "with shifted($I) as $v, contextlib.suppress($E):\n$>",
        "def inner(x, *, y=$I):\n    nonlocal b\n    b += x\n    return y + $I\nc = inner($I)",
        "g = relay($L[:])\ntry:\n    a = next(g)\n    b = g.send($I)\n    c = g.throw($E())\n"
        "except StopIteration:\n    pass\nfinally:\n    g.close()",
        "$v = $N", "LOG.append($N)", "SHARED.append($I)", "with LOCK:\n$>", "with torch.no_grad():\n$>",
        "W.grad = None", "with torch.enable_grad():\n    (W * t * $I).square().sum().backward()",
        "match $L:\n    case [x]: a = x\n    case [0, *rest]: ys = rest\n    case [_, _, *_] if $B: b = 9",
        "match $D:\n    case {'a': 1 | 2, **rest}: m = rest\n    case {'b': int(x)}: c = x",
        "match [Record($I), $O][$I % 2]:\n    case Record(1, []): a = 8\n    case Child(v=x): b = x",
        "class Local(Base):\n    scale = $i\n    def get(self): return super().get() + b\na = Local(c).get()",
    ],
    "R": ["($I, $L)", "($l, $o, m)", "{'t': t, 'o': $O}", "Pair($T, t + $I)", "Record($I, $l)"],
}  # fmt: skip


def expand(rng, kind, depth):
    options = GRAMMAR[kind]
    if depth <= 0:
        shallow = [each for each in options if "$>" not in each] if kind == "S" else options[:1]
        options = shallow if kind.isupper() and kind not in "KE" else options
    head, *pieces = rng.choice(options).split("$")
    for piece in pieces:
        if piece[0] == ">":
            head += block(rng, depth - 1, rng.randint(1, 2))
        else:
            head += expand(rng, piece[0], rng.randint(0, 2) if kind == "S" else depth - 1)
        head += piece[1:]
    return head


def block(rng, depth, length):
    lines = (line for _ in range(length) for line in expand(rng, "S", depth).splitlines())
    return "\n".join(f"    {line}" for line in lines)


def program(rng):
    head = "def f(a, b, xs, m, o, t):\n    global G\n    c, ys = 1, [2, 0]\n"
    return f"{head}{block(rng, 2, rng.randint(2, 6))}\n    return a, b, c, xs, ys, {expand(rng, 'R', 1)}\n"


def observe(names, function, arguments, change):
    exec(change, names)
    arguments = eval(arguments, names)
    try:
        outcome = function(*arguments)
        flat = outcome if isinstance(outcome, tuple) else (outcome,)
        known = [*arguments[2:], *(names[name] for name in STATE[1:])]
        outcome = outcome, [[item is other for other in known] for item in flat]
    except Exception as error:
        outcome = type(error).__name__, type(error.__cause__).__name__
    scales = names["Base"].scale, names["Child"].scale, names["STEP"](0)
    scales += names["COIN"].random(), names["W"].grad, [x for x in names["SHARED"] if x is not None]
    # Python leaves a set's order open, and it depends on the set's history.
    state = [sorted(names[name]) if name == "S" else names[name] for name in STATE]
    return repr((outcome, arguments, state, scales))


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")
CHANGES = [
    "", "", "", "", "G = 1", "L.append(2)", "L[:1] = [5]", "D['c'] = 0", "D.pop('a', 0)", "O.v = 0",
    "O.w = 1", "Base.scale = 3", "S.add(3)", "P = O", "Z.w = 2", "Base.get.__defaults__ = (2,)",
    "LOG.clear()", "OD['b'] = 3", "DD['a'] = 1", "Child.get = lambda self, k=0: k",
]  # fmt: skip
RESET = "G, L, D, S, O, P, Z, LOG = 3, [1, 2, 3], {'a': 1, 'b': 2}, {1, 2}, Base(4), Child(5), Slotted(1), []"


def check_interrupt(rng, source, call, context):
    """It reaches the caller, unless the program or a generator's finaliser may swallow it."""
    may_swallow = any(word in source for word in ("Noting", "finally", "relay", "shifted", " for "))
    has_arrived, points = False, disturbances.random_points(rng, 1)
    try:
        with disturbances.at_points(points, disturbances.interrupt) as sent:
            call()
    except disturbances.Interrupt:
        has_arrived = True
    assert has_arrived or may_swallow or not sent, f"{context}\nan interrupt at {points} was lost"
    disturbances.assert_torch_works()


def check(seed):
    """Run one program, and return counts of how its calls went."""
    rng = random.Random(seed)
    source = program(rng)
    code, ours, theirs = compile(source, "<fuzz>", "exec"), {"__name__": "f"}, {"__name__": "f"}
    for names in (ours, theirs):
        exec(_PRELUDE, names)
        exec(code, names)
    fast = thunderlab.jit(ours["f"], executors=["torch"])
    choices = [
        ["1", "2", "0"], ["3", "-1"], ["[1, 0, 2]", "[4]", "L"], ["{'a': 2}", "D"],
        ["Base(1)", "Child(2)", "O"], ["torch.tensor([1, 2])", "torch.tensor([0, -3])"],
    ]  # fmt: skip
    chosen = [rng.choice(options) for options in choices]
    shared, others = ours["SHARED"], 0
    for call in range(7):
        if rng.random() < 0.5:
            at = rng.randrange(len(choices))
            chosen[at] = rng.choice(choices[at])
        arguments = f"({', '.join(chosen)})"
        change = (RESET if rng.random() < 0.6 else "") + "\n" + rng.choice(CHANGES)
        expected = observe(theirs, theirs["f"], arguments, change)
        other = functools.partial(disturbances.on_another_thread, lambda: shared.append(None))
        points = disturbances.random_points(rng, 6) if seed % 3 == 0 else ()
        with warnings.catch_warnings(), disturbances.at_points(points, other) as appended:
            warnings.filterwarnings("error", "thunderlab")
            found = observe(ours, fast, arguments, change)
        others += len(appended)
        events = fast._thunderlab.events
        context = f"seed {seed}, call {call}: f{arguments} after {change!r}\n{source}\n{events}"
        assert found == expected, f"{context}\nexpected {expected}\nfound    {found}"
        assert shared.count(None) == others, f"{context}\nanother thread's appends were lost"
    check_interrupt(rng, source, functools.partial(observe, ours, fast, arguments, RESET), context)
    counts = collections.Counter(event.message for event in events if event.kind != "recompile")
    return counts + collections.Counter(hits=thunderlab.cache_hits(fast), programs=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    deadline, counts = time.monotonic() + 60 * options.minutes, collections.Counter()
    while time.monotonic() < deadline and counts["failures"] < 3:
        try:
            counts += check(options.seed)
        except AssertionError as failure:
            print(failure, flush=True)
            counts["failures"] += 1
        options.seed += 1
    print(dict(counts))
    return counts["failures"]


if __name__ == "__main__":
    raise SystemExit(main())
