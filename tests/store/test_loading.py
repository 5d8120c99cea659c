"""A program from disk behaves as one that the passes have just made."""

import collections
import copy
import gc
import struct

import pytest
import torch

import thunderlab
from tests.fuzz.tensor_programs import fuzz
from tests.store.round_trips import run_pickled_copies
from tests.support import assert_same, kernels
from thunderlab import ops
from thunderlab.executors.c import CExecutor
from thunderlab.executors.kernel import prebuilt
from thunderlab.executors.kernel.comparison import Mismatch, RegionCheck
from thunderlab.ir import CheckFailed
from thunderlab.runtime import stages
from thunderlab.runtime.compiled import compiled_function
from thunderlab.runtime.store import pickling


def jit(function, **options):
    return thunderlab.jit(function, **{"fallback": False, "executors": ["c"]} | options)


def program_of(fast):
    return compiled_function(fast).last.program


def gate(x, weight):
    hidden = (x @ weight).sigmoid()
    return hidden, (hidden * x).softmax(-1).square().sum()


def step(fast, seed, rows=4):
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(n, 8, generator=generator).requires_grad_() for n in (rows, 8))
    hidden, loss = fast(x, weight)
    return hidden, loss, *torch.autograd.grad(loss, (x, weight))


def assert_identical(ours, theirs):
    assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_no_pass_runs_again_and_the_bits_are_the_same(store, dynamic):
    sizes = [4, 9, 40] if dynamic else [4, 4]
    first, second = (jit(gate, dynamic=dynamic) for _ in range(2))
    expected = [step(first, seed, rows) for seed, rows in enumerate(sizes)]
    assert len(store.files()) == len(store.compiled) == 2
    for seed, rows in enumerate(sizes):
        assert_identical(step(second, seed, rows), expected[seed])
        assert_same(expected[seed], step(gate, seed, rows))
    assert len(store.compiled) == 2 and thunderlab.cache_misses(second) == 1


def test_another_set_of_cotangents_is_compiled_from_the_loaded_halves(store):
    step(jit(gate), 0)
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (4, 8))
    for compilations in (3, 3):
        fast = jit(gate)
        ours, theirs = (torch.autograd.grad(f(x, weight)[0].sum(), x) for f in (fast, gate))
        assert_same(ours, theirs)
        assert program_of(fast).is_from_disk and len(store.compiled) == compilations


@pytest.mark.parametrize("interrupted", ["forward", "backward"])
def test_an_interrupt_while_it_is_written_reaches_the_caller_and_the_next_call_works(
    store, monkeypatch, interrupted
):
    def interrupting(result, given):
        if store.compiled[-1] == ("backward" if interrupted == "backward" else "loss"):
            raise KeyboardInterrupt
        return dumps(result, given)

    def loss(x):
        return x.sin().sum()

    fast, x, dumps = jit(loss), torch.randn(5, requires_grad=True), pickling.dumps
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickling, "dumps", interrupting)
        fast(x).backward()
    assert_same(torch.autograd.grad(fast(x), x)[0], x.detach().cos())
    assert len(store.files()) == 2


def test_a_whole_step_updates_its_own_parameters(store):
    def train(model, optimizer, x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def trained(compile):
        own, fast = copy.deepcopy(model), compile(train)
        optimizer = torch.optim.SGD(own.parameters(), 0.1, momentum=0.5)
        for batch in batches:
            fast(own, optimizer, batch)
        return fast, list(own.parameters())

    model, batches = torch.nn.Linear(8, 3), torch.randn(4, 5, 8)
    built = trained(jit)[1]
    store.compiled.clear()
    gc.collect()  # The first program's tables must not be what the second one reads.
    fast, loaded = trained(jit)
    assert not store.compiled
    assert_identical(loaded, built)
    assert_same(loaded, trained(lambda function: function)[1])
    assert "c_update" in str(thunderlab.last_traces(fast)[-1])


def test_a_constraint_of_a_pass_comes_back_with_its_line(store, monkeypatch):
    def pinning(trace):
        with stages.Rewriter(trace, "pin") as rewriter:
            rewriter.origins = trace.nodes[0].origins
            bool(trace.inputs[0].shape[0] < 6)
        return trace

    def constraints(fast):
        env = compiled_function(fast).last.prologue.shape_env
        return [(str(each), each.line and each.line.text) for each in env]

    def double(x):
        return x.sin() * 2

    monkeypatch.setattr(stages, "gather_checks", pinning)
    first, second = (jit(double, dynamic=True) for _ in range(2))
    for fast in (first, second):
        fast(torch.ones(4))
    assert program_of(second).is_from_disk
    assert constraints(second) == constraints(first)
    assert constraints(second)[-1][0].endswith("<= 5")
    assert constraints(second)[-1][1] == "return x.sin() * 2"
    for size, misses in ((5, 1), (6, 2)):
        assert_same(second(torch.ones(size)), double(torch.ones(size)))
        assert thunderlab.cache_misses(second) == misses


def test_a_kernel_that_another_function_built_is_stored_without_that_function(store):
    def earlier_function(x):
        return x.cumsum(0).cos() * 0.3125

    def later(x):
        return x.cumprod(0).cos() * 0.3125

    jit(earlier_function, dynamic=True)(torch.ones(5))
    before = store.files()
    jit(later, dynamic=True)(torch.ones(7))
    (entry,) = set(store.files()) - set(before)
    assert b"earlier_function" not in entry.read_bytes() and b"cumsum" not in entry.read_bytes()
    fast = jit(later, dynamic=True)
    for size in (7, 200):
        assert_same(fast(x := torch.rand(size)), later(x))
    assert program_of(fast).is_from_disk


def test_moved_code_is_loaded_and_has_its_new_lines(store):
    def define(filename, blank_lines):
        scope = {}
        exec(compile("\n" * blank_lines + "def f(x): return x.exp() + 1", filename, "exec"), scope)
        return jit(scope["f"])

    define("/tmp/ipykernel_1/11.py", 0)(torch.ones(3))
    fast = define("/tmp/ipykernel_2/22.py", 5)
    fast(torch.ones(3))
    assert program_of(fast).is_from_disk
    lines = {each.line for node in program_of(fast).final.nodes for each in node.origins}
    assert lines == {("/tmp/ipykernel_2/22.py", 6, "f")}


def test_no_value_string_or_name_of_the_users_is_written(store):
    def function(batch, ids):
        hidden_salary = batch["patient 4711"].sin() * torch.tensor([1234.5678, 8765.4321])
        return hidden_salary + len(ids.tolist())

    arguments = {"patient 4711": torch.ones(2)}, torch.tensor([0x1A2B3C4D, 0x4D3C2B1A])
    for _ in range(2):
        assert_same((fast := jit(function))(*arguments), function(*arguments))
    assert program_of(fast).is_from_disk
    secrets = b"patient", b"salary", b"test_loading", struct.pack("i", 0x1A2B3C4D)
    for secret in (*secrets, struct.pack("f", 1234.5678), struct.pack(">d", 1234.5678)):
        assert secret not in store.contents()
    with pytest.raises(CheckFailed, match=str(0x1A2B3C4D)):
        program_of(fast).run(torch.ones(2), torch.tensor([1, 2]))


def test_constants_that_were_folded_from_the_users_data_are_not_written(store):
    def with_data(x):
        return x + torch.tensor([3.0, 4.0]).exp()

    def without(x):
        return x + torch.arange(2.0).exp()

    for function, entries in ((with_data, 0), (without, 1)):
        for _ in range(2):
            assert_same((fast := jit(function))(torch.ones(2)), function(torch.ones(2)))
        assert len(store.files()) == program_of(fast).is_from_disk == entries
    assert ops.constant in {node.op for node in program_of(fast).final.nodes}


def test_its_traces_and_switches_are_those_of_a_built_program(store):
    first, second = jit(gate), jit(gate)
    expected = step(first, 0)
    step(second, 0)
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (4, 8))
    pending = second(x, weight)[1]
    for traces in (thunderlab.last_backward_traces, thunderlab.last_traces):
        assert list(map(str, traces(second))) == list(map(str, traces(first)))
    assert program_of(second).final is thunderlab.last_traces(second)[-1]
    assert_identical(step(second, 0), expected)
    assert_same(*(torch.autograd.grad(loss, x) for loss in (pending, gate(x, weight)[1])))

    third = jit(gate)
    step(third, 0)
    compiled_function(third).set_executors(["torch"])
    assert_same(step(third, 0), expected)
    assert not kernels(third) and not program_of(third).is_from_disk


def test_the_viewer_gives_the_time_that_the_calls_waited(store):
    def compile_time(fast):
        (fact,) = (f for f in thunderlab.explore(fast).report["verdict"] if "Compile" in f["label"])
        return fact["value"], fact["detail"].split(",")[0]

    first, second = jit(gate), jit(gate)
    for fast in (first, second):
        step(fast, 0)
    entry = compiled_function(second).last
    assert entry.program.backward.seconds > 0
    entry.capture_seconds, entry.program.seconds = 20.0, 0.0
    entry.program.backward.seconds = 3.0
    assert compile_time(first)[1] == "capture and passes"
    assert compile_time(second) == ("23 s", "capture and loading from disk")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_kernel_has_its_first_run_and_a_view_knows_the_verdict(
    store, monkeypatch, dynamic
):
    def function(x):
        return x.cos() * 0.40625

    def differing(*arguments):
        raise Mismatch("it differs")

    monkeypatch.setattr(thunderlab.executors.c.EXECUTOR, "_candidates", collections.OrderedDict())
    monkeypatch.setattr(RegionCheck, "in_samples", differing)
    for is_from_disk in (False, True):
        monkeypatch.setattr(prebuilt, "_faults", {})
        fast, x = jit(function, dynamic=dynamic), torch.randn(9)
        with pytest.warns(RuntimeWarning, match="dropped c_fusion_0: it differs"):
            assert_same(fast(x), function(x))
        assert program_of(fast).is_from_disk == is_from_disk
        assert kernels(fast)[0].fault.startswith("it differs")
    assert_same(jit(lambda x: function(x), dynamic=dynamic)(x), function(x))
    assert len(store.files()) == 1 and b"it differs" not in store.contents()


def test_a_view_runs_the_passes_of_no_program_that_it_only_lists(store):
    def recorded():
        functions = jit(lambda x: x.sin() * 2), jit(lambda x: x.cos() * 2)
        with thunderlab.record() as run:
            for function in functions * 2:
                function(torch.ones(3))
        return run.report

    recorded()
    store.compiled.clear()
    assert len(recorded()["calls"]) == 2 and len(store.compiled) == 1


def test_a_kernel_that_cannot_be_pickled_costs_only_the_entry(store, monkeypatch, faults):
    def build(executor, regions, build=CExecutor.build):
        candidates = build(executor, regions)
        for each in candidates:
            each.table = collections.deque()
        return candidates

    def function(x):
        return x.tanh() * 0.15625

    monkeypatch.setattr(CExecutor, "build", build)
    monkeypatch.setattr(thunderlab.executors.c.EXECUTOR, "_candidates", collections.OrderedDict())
    assert_same(jit(function)(torch.ones(3)), function(torch.ones(3)))
    assert not store.files() and "collections.deque cannot be stored" in faults[0]


@pytest.mark.parametrize(("resize", "seeds"), [(False, range(150, 162)), (True, range(50, 56))])
def test_random_programs_run_from_their_pickles(monkeypatch, resize, seeds):
    refusals = run_pickled_copies(monkeypatch)
    assert "\n".join(fuzz(seeds, None, tally=collections.Counter(), resize=resize)) == ""
    assert refusals.count(None) > len(seeds)
    assert all(each is None or "the user's data" in each for each in refusals)
