"""What the code of training frameworks does around a model, and must not compile it again for."""

import contextvars
import sysconfig
import threading

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_matches_eager, assert_same
from thunderlab.runtime.compiled import compiled_function, family

COLLECTOR = contextvars.ContextVar("collector", default=None)


def compilations(fast):
    entries = (entry for each in family(compiled_function(fast)) for entry in each.cache_entries)
    return sum(not entry.is_idle for entry in entries)


def jit(function, **options):
    return thunderlab.jit(function, executors=["torch"], **options)


class Marking(nn.Module):
    """Finds the last zero of each row in Python, between two matmuls."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, ids):
        hidden, places = self.first(x), torch.zeros(len(ids), dtype=torch.long)
        for row, tokens in enumerate(ids):
            found = torch.where(tokens == 0)[0]
            if len(found) > 3:
                continue
            if len(found):
                places[row] = found[-1]
        return self.second(hidden * places.view(-1, 1, 1)).sum()


@pytest.mark.parametrize("rows", [lambda step: 3, lambda step: 2 + step], ids=["fixed", "changing"])
def test_a_loop_that_only_reads_values_is_left_to_python(rows):
    model = Marking()
    fast = jit(model, fallback=False)
    for step in range(12):
        x, ids = torch.randn(rows(step), 7 + step, 6), torch.randint(5, (rows(step), 7 + step))
        losses = fast(x, ids), model(x, ids)
        assert_same(*losses)
        assert_same(*(torch.autograd.grad(each, [*model.parameters()]) for each in losses))
    assert compilations(fast) == 3  # The first call, and each side of the loop for any sizes.
    assert thunderlab.cache_hits(fast) >= 9


def test_a_loop_with_a_matmul_stays_in_the_trace():
    def route(x, weights, flags):
        for weight, flag in zip(weights, flags, strict=True):
            if flag:
                x = x @ weight
        return x

    x, weights = torch.randn(4, 4), torch.randn(2, 4, 4)
    calls = [(x, weights, torch.tensor(flags)) for flags in ([1, 0], [1, 1], [0, 1]) * 2]
    fast = assert_matches_eager(route, *calls, executors=["torch"])
    assert not compiled_function(fast).children


@pytest.mark.parametrize("in_order", [True, False])
def test_context_variables_stay_set_across_a_graph_break(in_order):
    seen = []
    note = torch.compiler.disable(lambda: seen.append(len(COLLECTOR.get())))

    def collect(x):
        outer = COLLECTOR.set([x.sin(), x])
        inner = COLLECTOR.set([x.cos()])
        note()
        y = COLLECTOR.get()[0] * 2
        COLLECTOR.reset(inner if in_order else outer)
        COLLECTOR.reset(outer if in_order else inner)
        return y + 1, len(COLLECTOR.get() or ())

    fast = jit(collect)
    for x in torch.randn(4, 3):
        ours, theirs = contextvars.copy_context(), contextvars.copy_context()
        assert_same(ours.run(fast, x), theirs.run(collect, x))
        assert_same(ours.get(COLLECTOR), theirs.get(COLLECTOR))
    assert seen == [1] * 8
    assert compilations(fast) == 2 and thunderlab.cache_hits(fast) == 3


def test_a_result_written_with_out_keeps_its_sizes_symbolic():
    def product(x, weight):
        buffer = torch.empty(len(x), 8)
        torch.mm(x, weight, out=buffer[:, :3])
        return buffer[:, :3] + 1

    calls = [(torch.randn(rows, 4), torch.randn(4, 3)) for rows in (5, 6, 7, 9)]
    assert compilations(assert_matches_eager(product, *calls, executors=["torch"])) == 2


def test_an_out_argument_of_another_size_is_still_resized():
    def add(x, like):
        return torch.add(x, 1, out=torch.empty(len(like) - 5))

    fast = jit(add)
    for size, other in ((2, 7), (3, 8), (4, 5), (6, 11)):
        x, like = torch.randn(size), torch.empty(other)
        assert_same(fast(x, like), add(x, like))


def test_an_unused_number_costs_no_compilation():
    calls = [(torch.randn(3), index) for index in range(3)]
    fast = assert_matches_eager(lambda x, batch_idx: x * 2, *calls, executors=["torch"])
    assert compilations(fast) == 1


def test_a_profiler_that_records_shapes_does_not_disturb_symbolic_capture(capfd):
    model = nn.Conv2d(2, 3, 3)
    fast = jit(model, dynamic=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        for x in (torch.randn(2, 2, size, size) for size in (5, 6)):
            assert_same(fast(x), model(x))
        torch.ones(2).erf()
    assert "Exception" not in capfd.readouterr().err and compilations(fast) == 1
    assert "aten::erf" in {each.name for each in profile.events()}


def test_a_librarys_lock_that_is_taken_once_leaves_no_graph_break():
    library = {"lock": threading.Lock(), "state": {}}
    text = "def set_up():\n    if not state:\n        with lock:\n            state['done'] = True"
    exec(compile(text, sysconfig.get_path("purelib") + "/library.py", "exec"), library)

    def step(x):
        y = x.sin()
        library["set_up"]()
        return y.cos()

    fast = jit(step)
    for x in torch.randn(4, 3):
        assert_same(fast(x), x.sin().cos())
    assert thunderlab.cache_hits(fast) == 2 and not compiled_function(fast).children
