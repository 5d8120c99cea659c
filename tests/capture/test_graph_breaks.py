"""A step that cannot be traced runs natively, and the work on both sides of it is compiled."""

import contextlib
import gc
import io
import random
import time
import traceback
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same
from thunderlab.runtime.compiled import FallbackError, compiled_function, family


def jit(function, **options):
    return thunderlab.jit(function, executors=["torch"], **options)


def traced_operators(fast):
    entries = (each for member in family(compiled_function(fast)) for each in member.cache_entries)
    return {node.op.name for each in entries for node in each.program.forward_stages[0].nodes}


def results(function, count):
    found = []
    for step in range(count):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(step)
        x, log = torch.randn(4, 4, requires_grad=True), []
        y = function(x, log)
        gradient = torch.autograd.grad(y.sum(), x) if y.requires_grad else None
        found.append((y, gradient, log, torch.rand(()), random.random(), torch.is_grad_enabled()))
    return found


def a_clock_and_a_coin(x, log):
    started, h = time.time(), x.sin()
    log.append(time.time() >= started)
    return (h * random.random() + random.uniform(0, 1)).tanh()


def numpy_in_the_middle(x, log):
    order = torch.from_numpy(x.sin().detach().numpy().argsort(-1))
    return (x * order * numpy.random.beta(2, 2)).tanh()


def _noisy(t):
    return t.sin() * random.random()


def in_a_callee(x, log):
    log.append("before")
    return (x + _noisy(x) + _noisy(x * 2)).tanh()


def in_loops(x, log):
    for number, (a, b) in enumerate(zip([1.0, 2.0, 3.0], range(3), strict=True)):
        for _ in range(2):
            x = x.sin() * a + b + random.random()
        log.append(number)
    return x.tanh()


def in_a_comprehension(x, log):
    parts = [x.sin() * random.random() for _ in range(3)]
    return torch.stack([*parts, x * random.random(), *parts]).tanh()


def under_no_grad_and_autocast(x, log):
    with torch.no_grad(), torch.autocast("cpu"):
        h = x.sin() * random.random()
        h = h @ h
    log.append((h.dtype, h.requires_grad, torch.is_autocast_enabled("cpu")))
    return (x * h).tanh()


@torch.inference_mode()
def under_inference_mode(x, log):
    h = x.sin() * random.random()
    log.append(h.is_inference())
    return h.tanh()


@contextlib.contextmanager
def _bracket(log):
    log.append("in")
    try:
        yield 2.0
    finally:
        log.append("out")


def inside_a_generator_context(x, log):
    with _bracket(log) as scale:
        h = x.sin() * scale * random.random()
    return h.tanh()


def with_a_file(x, log):
    h = x.sin()
    with io.StringIO() as stream:
        stream.write(f"{h.sum().item():.2f}")
        log.append(stream.getvalue())
    return h.tanh()


def whose_native_step_raises(x, log):
    h = x.sin()
    try:
        numpy.zeros(2).reshape(3)
    except ValueError:
        log.append(traceback.format_exc().count("reshape(3)"))
    finally:
        log.append("finally")
    return h.tanh()


def with_a_closure(x, log):
    scale = 1.0

    def grow():
        nonlocal scale
        scale += random.random()

    h = x.sin()
    grow()
    grow()
    return (h * scale).tanh()


def with_eval(x, log):
    h, factor = x.sin(), 3  # noqa: F841
    return (h * eval("factor + 1")).tanh()


def with_vmap(x, log):
    return torch.vmap(torch.dot)(x.sin(), x).tanh()


@torch.compiler.disable
def _left_alone(t):
    return t.cos()


def with_a_disabled_helper(x, log):
    return _left_alone(x.sin()).tanh()


def with_a_sparse_tensor(x, log):
    h = x.sin()
    return torch.sparse.mm(torch.eye(4).to_sparse(), h).tanh()


class _Scaled:
    def __init__(self, t):
        self.t, self.scale = t, random.random()

    @property
    def value(self):
        return self.t * self.scale * random.random()


def in_a_constructor_and_a_property(x, log):
    log.append("before")
    return _Scaled(x.sin()).value.tanh()


def in_a_generator_that_c_code_drains(x, log):
    log.append("before")
    return (x.sin() * sum(random.random() for _ in range(3))).tanh()


def with_a_kept_hook(x, log):
    h = x.sin()
    handle = h.register_hook(lambda grad: grad * 2)
    log.append(random.random())
    return h.tanh() if handle else h


def with_a_new_leaf(x, log):
    leaf = x.sin().detach().requires_grad_()
    y = (leaf * random.random()).square().sum()
    return (x * torch.autograd.grad(y, leaf)[0]).tanh()


PROGRAMS = [
    a_clock_and_a_coin, numpy_in_the_middle, in_a_callee, in_loops, in_a_comprehension,
    under_no_grad_and_autocast, under_inference_mode, inside_a_generator_context, with_a_file,
    whose_native_step_raises, with_a_closure, with_eval, with_vmap, with_a_disabled_helper,
    with_a_sparse_tensor, in_a_constructor_and_a_property, in_a_generator_that_c_code_drains,
    with_a_kept_hook, with_a_new_leaf,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.__name__)
def test_both_sides_of_a_break_are_compiled(program):
    fast = jit(program)
    assert_same(results(fast, 8), results(program, 8))
    misses = thunderlab.cache_misses(fast)
    assert_same(results(fast, 3), results(program, 3))
    assert thunderlab.cache_misses(fast) == misses < 8
    assert {"sin", "tanh"} <= traced_operators(fast)
    with pytest.raises(FallbackError):
        results(jit(program, fallback=False), 1)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_disabled_helper_is_not_traced():
    results(fast := jit(with_a_disabled_helper), 2)
    assert "cos" not in traced_operators(fast)


@pytest.mark.parametrize(
    ("program", "feature", "text"),
    [
        (a_clock_and_a_coin, "random's `Random.uniform`", "random.uniform(0, 1)"),
        (with_vmap, "vmap", "torch.vmap"),
        (with_a_disabled_helper, "torch.compiler.disable", "_left_alone(x"),
    ],
)
def test_a_break_names_the_feature_on_the_users_line(program, feature, text):
    results(fast := jit(program), 3)
    events = compiled_function(fast).events
    assert {event.kind for event in events} <= {"break", "recompile"}
    assert any(feature in event.message and text in event.line.text for event in events)


def test_a_break_inside_a_model_keeps_its_modules_paths():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.second(self.first(x) * random.random())

    model = nn.ModuleDict({"block": Block()})
    model.forward = lambda x, log: model["block"](x)
    assert_same(results(fast := jit(model), 3), results(model, 3))
    entries = (each for member in family(compiled_function(fast)) for each in member.cache_entries)
    nodes = (node for each in entries for node in each.program.forward_stages[0].nodes)
    paths = {node.origins[0].module for node in nodes if node.op.name == "linear"}
    assert {path.rpartition("block")[2] for path in paths} == {".first", ".second"}


def test_a_dead_tensor_does_not_outlive_its_trace():
    def program(x):
        dead = x.sin()
        h = dead.cos()
        return h * random.random()

    fast = jit(program)
    for _ in range(2):
        fast(torch.ones(3))
    assert len(thunderlab.last_traces(fast)[0].outputs) == 1


def test_an_object_with_a_finaliser_lives_as_long_as_in_eager():
    def program(x):
        resource = io.StringIO()
        reference = weakref.ref(resource)
        return x.sin() * random.random(), reference() is not None

    fast = jit(program)
    assert [fast(torch.ones(2))[1] for _ in range(3)] == [True] * 3


def test_native_code_sees_the_users_frame():
    def program(x):
        numpy.log(-x.sin().numpy())

    fast = jit(program)
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fast(torch.ones(1))
        assert [(each.filename, each.lineno) for each in caught] == [
            (__file__, program.__code__.co_firstlineno + 1)
        ]


@pytest.mark.parametrize("failing", [lambda t: t @ t[:1], lambda t: numpy.zeros(2).reshape(3)])
def test_an_error_after_effects_has_eagers_traceback_and_variables(failing):
    def inner(x):
        doubled = x * 2
        return failing(doubled) + doubled

    def program(x, log):
        log.append("once")
        return inner(x)

    def frames(function):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            function(torch.ones(2, 2), log := [])
        assert log == ["once"] and not vars(caught.value)
        walked = [
            (f, n) for f, n in traceback.walk_tb(caught.tb) if f.f_code.co_filename == __file__
        ]
        assert "doubled" in walked[-2][0].f_locals
        return [(frame.f_code.co_name, line) for frame, line in walked]

    fast = jit(program)
    assert frames(fast) == frames(fast) == frames(program)


def test_many_experts_share_a_few_compilations():
    gate, experts = nn.Linear(8, 12), [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12)]

    def route(x):
        choice, out = gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(experts):
            (rows,) = torch.where(choice == number)
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]))
        return out

    fast = jit(route, fallback=False)
    for _ in range(60):
        x = torch.randn(16, 8, requires_grad=True)
        assert_same(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fast, route)))
    assert thunderlab.cache_hits(fast) > 40
    assert {event.kind for event in compiled_function(fast).events} == {"recompile"}


def test_a_loop_of_breaks_without_tensor_work_is_left_to_python():
    def program(x):
        total = 0.0
        for _ in range(500):
            total += random.random()
        return x * total

    fast = jit(program)
    for _ in range(2):
        found = [(random.seed(0), function(torch.ones(2)))[1] for function in (fast, program)]
        assert_same(*found)
    assert "far more often" in compiled_function(fast).events[-1].message


def test_transforms_apply_on_both_sides_from_the_first_call():
    layer, kept = nn.Linear(32, 4), []

    def program(x):
        kept.append(layer(x))
        return layer(x * random.random())

    fast = jit(program, transforms=["autocast"])
    x, found = torch.randn(2, 32), []
    for function in (fast, fast, program):
        random.seed(0)
        found.append((function(x), kept.pop()))
    assert_same(found[0], found[1], rtol=0, atol=0)
    assert not any(map(torch.equal, found[0], found[2]))


def test_del_after_a_break_runs_a_finaliser_in_its_place():
    log = []

    class Resource:
        def __del__(self):
            log.append("freed")

    @torch.compiler.disable
    def acquire():
        return Resource()

    def program(x):
        resource = acquire()
        y = x.sin()
        log.append("before")
        del resource
        log.append("after")
        return y.cos()

    fast = jit(program)
    for _ in range(4):
        assert_same(fast(x := torch.randn(3)), x.sin().cos())
        assert log == ["before", "freed", "after"]
        log.clear()
    assert thunderlab.cache_hits(fast) == 3


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: {"logits": t}], ids=["tensor", "dict"])
def test_del_after_a_break_frees_a_large_tensor_before_the_next_work(hold):
    references, alive = [], []

    class Log(io.StringIO):  # The next trace's epilogue prints, while its arguments are alive.
        def flush(self):
            alive.append(references[-1]() is not None)

    log = Log()

    @torch.compiler.disable
    def watch(tensor):
        references.append(weakref.ref(tensor))

    def program(x):
        large = x + 1
        watch(large)
        held = hold(large)
        del large
        time.time()
        y = x.sum()
        del held
        print(file=log, flush=True)
        return y * 2

    fast = jit(program)
    for _ in range(4):
        assert_same(fast(x := torch.rand(2**19)), x.sum() * 2)
    assert alive == [False] * 4 and thunderlab.cache_hits(fast) == 3


def _closing(log):
    try:
        yield 2.0
    finally:
        log.append("closed")


def _plainly(log):
    yield from (2.0, 3.0)


@pytest.mark.parametrize("numbers", [_closing, _plainly])
def test_a_generator_left_in_a_cycle_is_closed_for_each_call(numbers):
    def function(x, log):
        box = [numbers(log)]
        box.append(box)
        return x.sin() * next(box[0])

    fast, logs = jit(function, fallback=numbers is _closing), ([], [])
    for _ in range(3):
        x = torch.randn(3)
        gc.disable()
        try:
            assert_same(fast(x, logs[0]), function(x, logs[1]))
        finally:
            gc.enable()
        gc.collect()
        assert logs[0] == logs[1]
    assert "sin" in traced_operators(fast)


def test_an_argument_may_hold_itself():
    def function(node):
        return node["child"]["parent"]["x"].sin()

    fast = jit(function, fallback=False)
    for _ in range(3):
        node = {"x": torch.randn(3)}
        node["child"] = {"parent": node}
        assert_same(fast(node), function(node))
    assert thunderlab.cache_hits(fast) == 2
