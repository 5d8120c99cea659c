"""Whatever a call read may change before the next, and whatever it wrote is written once."""

import collections
import logging
import types
import warnings

import pytest
import torch

import thunderlab
from tests.support import assert_matches_eager, assert_same


def jit(function):
    return thunderlab.jit(function, fallback=False, executors=["torch"])


def make_world():
    class Base:
        gain = 2

    class Settings(Base):
        __slots__ = ("slot",)

    world = types.SimpleNamespace(Base=Base, settings=Settings(), items=[1, 2], table={}, tags={1})
    world.settings.slot, world.scale = 1, lambda x, by=2: x * by
    world.other = {}
    return world


READS = {
    "inherited attribute": (lambda w: w.settings.gain, "w.Base.gain = 5"),
    "shadowed attribute": (lambda w: w.settings.gain, "w.settings.gain = 5"),
    "added property": (lambda w: w.settings.gain, "type(w.settings).gain = property(lambda s: 7)"),
    "slot": (lambda w: getattr(w.settings, "slot", 9), "del w.settings.slot"),
    "default": (lambda w: w.scale(1), "w.scale.__defaults__ = (3,)"),
    "code": (lambda w: w.scale(1), "w.scale.__code__ = (lambda x, by: x - by).__code__"),
    "last item": (lambda w: w.items[-1], "w.items.append(8)"),
    "items read by C": (lambda w: len(str(w.items)), "w.items[0] = 1000"),
    "absent key": (lambda w: w.table.get("k", 1), "w.table['k'] = 4"),
    "truth": (lambda w: 2 if w.table else 1, "w.table[0] = 0"),
    "member": (lambda w: 2 in w.tags, "w.tags.add(2)"),
    "identity": (lambda w: w.table is w.other, "w.other = w.table"),
    "int to float": (lambda w: w.items[0], "w.items[0] = 1.0"),
    "container type": (lambda w: isinstance(w.items, list), "w.items = tuple(w.items)"),
}


@pytest.mark.parametrize("name", READS)
def test_a_change_is_noticed(name):
    read, change = READS[name]
    world, x = make_world(), torch.arange(3)
    fast = jit(lambda x: x * read(world))
    for _ in range(2):
        assert_same(fast(x), x * read(world))
    assert thunderlab.cache_hits(fast) == 1
    exec(change, {"w": world})
    assert_same(fast(x), x * read(world))
    assert thunderlab.cache_misses(fast) == 2


def test_a_miss_names_the_guard_and_both_values():
    config = types.SimpleNamespace(mode="sum")
    fast = jit(lambda x: getattr(x, config.mode)())
    fast(torch.ones(2))
    config.mode = "mean"
    fast(torch.ones(2))
    fast(torch.ones(3))
    first, second = fast._thunderlab.events
    assert (first.guard, first.old, first.new) == ("config.mode", "'sum'", "'mean'")
    assert "config.mode" in first.line.text
    assert (second.guard, second.old, second.new) == ("x", "f32[2]", "f32[3]")
    assert "lambda x" in second.line.text


def test_containers_that_become_one_object():
    def move(a, b):
        a["k"] = 1
        return b.get("k", 0)

    fast, shared = jit(move), {}
    assert [fast({}, {}), fast({}, {}), fast(shared, shared)] == [0, 0, 1]


def test_appending_does_not_recompile():
    history = collections.deque(maxlen=2)
    fast = jit(lambda x: history.append(x.sum().item()))
    for value in range(5):
        fast(torch.full((2,), float(value)))
    assert list(history) == [6.0, 8.0]
    assert thunderlab.cache_misses(fast) == 1


def test_a_list_iterator_is_advanced_once_a_call():
    batches = iter([torch.full((2,), float(value)) for value in range(3)])
    fast = jit(lambda: next(batches, torch.ones(2)).sum().item())
    assert [fast() for _ in range(5)] == [0, 2, 4, 2, 2]
    assert thunderlab.cache_misses(fast) == 2


def test_changing_numbers_compile_twice():
    state = types.SimpleNamespace(step=0)

    def update(x, rate):
        state.step += 1
        return x.add(x, alpha=-rate) / (1 - 0.9**state.step) if state.step < 100 else x

    fast = jit(update)
    for step in range(1, 12):
        x, rate = torch.randn(3), 0.1 * step
        assert_same(fast(x, rate), x.add(x, alpha=-rate) / (1 - 0.9**step))
        assert type(state.step) is int and state.step == step
    assert thunderlab.cache_misses(fast) == 2
    state.step = 100
    assert fast(x, 1.0) is x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_a_changing_number_promotes_as_a_constant_does(dtype):
    def mix(x, number):
        return x * number, number + x[0], x > number, torch.tensor([number, 1])

    x = torch.tensor([3, 0]).to(dtype)
    assert_matches_eager(mix, *((x, number) for number in (2, 3, 4, 0.5, 1.5, 2.5)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_changing_factor_on_the_left_is_not_rounded_to_a_half_dtype(dtype):
    def scale(x, number):
        product = number
        product *= x
        return number * x, product, number / x

    x = torch.tensor([1e-3, 0.3, 2, 257, 1000], dtype=dtype)
    fast = jit(scale)
    for number in (1.5, 2.5, 0.1, 65536.0, 1e-8):
        assert_same(fast(x, number), scale(x, number), rtol=0, atol=0)
    assert thunderlab.cache_misses(fast) == 2


def test_a_changing_factor_keeps_the_precision_of_a_wider_sum():
    def accumulate(total, x, rate):
        return total.add(x, alpha=rate), total.clone().addcmul_(x, x, value=rate)

    fast, given = jit(accumulate), (torch.randn(5, dtype=torch.float64), torch.randn(5))
    for rate in (0.1, 0.3, 0.7):
        assert_same(fast(*given, rate), accumulate(*given, rate), rtol=0, atol=1e-13)
    assert thunderlab.cache_misses(fast) == 2


def test_a_number_from_a_tensor_still_raises_on_zero():
    fast = jit(lambda x: 1 / x.item())
    assert [fast(torch.tensor(2.0)), fast(torch.tensor(4.0))] == [0.5, 0.25]
    assert thunderlab.cache_misses(fast) == 1
    with pytest.raises(ZeroDivisionError):
        fast(torch.tensor(0.0))


def test_output_happens_once_a_call(capsys, caplog):
    def noisy(x):
        print("loss", x.sum().item(), [1], sep="|")
        logging.getLogger("noisy").warning("size %d", len(x))
        warnings.warn("careful", stacklevel=1)
        return x + 1

    fast = jit(noisy)
    with pytest.warns(UserWarning, match="careful") as caught:
        for value in (1.0, 2.0):
            fast(torch.tensor([value]))
    assert capsys.readouterr().out == "loss|1.0|[1]\nloss|2.0|[1]\n"
    assert caplog.messages == ["size 1", "size 1"]
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert thunderlab.cache_hits(fast) == 1


def test_results_keep_their_sharing_and_cycles():
    def build(x):
        inner = [x + 1]
        inner.append(inner)
        return inner, {"again": inner}, lambda: inner[0]

    fast = jit(build)
    results = [fast(torch.full((1,), float(value))) for value in range(3)]
    for value, (inner, outer, get) in enumerate(results):
        assert inner[1] is inner and outer["again"] is inner and get() is inner[0]
        assert inner[0].item() == value + 1


def test_hostile_text_stays_text():
    text = "'\"\n); raise SystemExit #\\"
    table = {text: 2}
    fast = jit(lambda x, **options: (x * table[text], text, options))
    for _ in range(2):
        assert fast(torch.ones(1), **{text: 1})[1:] == (text, {text: 1})
    assert thunderlab.cache_hits(fast) == 1
