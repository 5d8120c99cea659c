"""The capturing call is the real call: each effect happens once, and nobody else's is touched."""

import io
import os
import signal
import sys
import threading
import types

import pytest
import torch
from torch import nn

import thunderlab
from tests.fuzz.disturbances import on_another_thread
from tests.support import assert_same
from thunderlab.capture.vm.frames import OPCODES
from thunderlab.runtime import stages


def jit(function, **options):
    return thunderlab.jit(function, executors=["torch"], **options)


@pytest.fixture
def at_each_negation(monkeypatch):
    """Runs an action in the middle of a capture, wherever the program has a unary minus."""

    def plant(action):
        negate = OPCODES["UNARY_NEGATIVE"]
        monkeypatch.setitem(OPCODES, "UNARY_NEGATIVE", lambda *args: (action(), negate(*args))[1])

    return plant


def test_another_threads_writes_and_draws_survive_a_capture(at_each_negation):
    log, table, count, drawn = [], {"stale": 0}, torch.zeros(()), []

    def other():
        log.append("other")
        table["other"] = 1
        count.add_(10)
        drawn.append(torch.rand(()))

    def program(x):
        log.append("ours")
        del table["stale"]
        count.add_(1)
        return torch.rand(()), -x

    at_each_negation(lambda: on_another_thread(other))
    ours, _ = jit(program, fallback=False)(torch.ones(2))
    assert (log, table, count.item()) == (["ours", "other"], {"other": 1}, 11)
    later = torch.rand(())
    torch.manual_seed(0)
    assert_same([ours, *drawn, later], [torch.rand(()) for _ in range(3)])


def test_a_custom_operator_runs_once_even_before_a_branch_on_its_result():
    calls = []

    @torch.library.custom_op("exactly_once::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 2

    def program(x):
        y = doubled(x)
        return y.sin() if y.sum() > 0 else y.cos()

    fast = jit(program, fallback=False)
    for number, sign in enumerate([1, 1, -1, 1, -1], 1):
        x = torch.rand(3) * sign
        assert_same(fast(x), (x * 2).sin() if sign > 0 else (x * 2).cos())
        assert len(calls) == number
    assert thunderlab.cache_hits(fast) == 2


def counted_operator(name):
    calls = []

    @torch.library.custom_op(f"exactly_once::{name}", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 3

    tripled.register_autograd(lambda ctx, grad: grad * 3)
    return tripled, calls


def test_a_custom_operator_runs_once_before_an_error():
    tripled, calls = counted_operator("before_an_error")
    fast = jit(lambda x, at: tripled(x.sin())[at], fallback=False)
    for number, at in enumerate([0, 1, 2, 9, 1, 9], 1):
        x, at = torch.rand(3), torch.tensor([at])
        if at < 3:
            assert_same(fast(x, at), (x.sin() * 3)[at])
        else:
            with pytest.raises(IndexError):
                fast(x, at)
        assert len(calls) == number
    assert thunderlab.cache_hits(fast) >= 2


def test_a_custom_operator_runs_once_for_create_graph():
    tripled, calls = counted_operator("for_create_graph")
    fast = jit(lambda x: tripled(x.sin()).square().sum(), fallback=False)
    for number in range(1, 5):
        x = torch.rand(3, requires_grad=True)
        (slope,) = torch.autograd.grad(fast(x), x, create_graph=True)
        assert_same(slope.detach(), (18 * x.sin() * x.cos()).detach())
        assert len(calls) == number
    assert thunderlab.cache_hits(fast) == 2


def test_a_custom_operator_prints_in_its_place(capsys):
    @torch.library.custom_op("exactly_once::chatty", mutates_args=())
    def chatty(x: torch.Tensor) -> torch.Tensor:
        print("during")
        return x * 2

    def program(x):
        print("before")
        y = chatty(x.sin())
        print("after")
        return y

    fast = jit(program, fallback=False)
    for _ in range(4):
        assert_same(fast(x := torch.rand(3)), x.sin() * 2)
        assert capsys.readouterr().out.split() == ["before", "during", "after"]
    assert thunderlab.cache_hits(fast) == 2


def test_an_error_from_print_reaches_the_programs_handler():
    stream, total = io.StringIO(), torch.zeros(())

    def program(x):
        try:
            total.add_(1)
            print("step", file=stream)
            total.add_(10)
        except ValueError:
            return x.cos()
        return x.sin()

    fast = jit(program, fallback=False)
    for _ in range(3):
        assert_same(fast(x := torch.rand(3)), x.sin())
    assert thunderlab.cache_hits(fast) == 2
    stream.close()
    assert_same(fast(x), x.cos())
    assert total == 34


def test_the_first_call_leaves_only_plain_numbers():
    state = types.SimpleNamespace(steps=0, shapes=[], last={})

    def program(x):
        state.steps += 1
        state.shapes.append((x.shape, [len(x)]))
        state.last["loss"] = x.sum().item()
        length = len(x)
        return slice(length), lambda size=length: size

    fast = jit(program, fallback=False, dynamic=True)
    for size in (3, 4, 5):
        window, default = fast(torch.ones(size))
        shape, (length,) = state.shapes[-1]
        found = state.steps, shape, length, state.last["loss"], window.stop, default()
        assert list(map(type, found)) == [int, torch.Size, int, float, int, int]
    assert (state.steps, thunderlab.cache_hits(fast)) == (3, 1)


def test_the_first_calls_graph_notices_an_overwritten_tensor():
    log, x = [], torch.ones(3, requires_grad=True)
    y = jit(lambda x: (log.append(1), x.exp())[1])(x)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_transform_gives_the_first_result_of_a_call_with_effects():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout())

    def second_call(model, fast):
        fast(x)
        model.load_state_dict(make().state_dict())
        return first_call(model, fast)

    def first_call(model, fast):
        torch.manual_seed(1)
        y = fast(x)
        return y, torch.autograd.grad(y.sum(), model[0].weight), model.state_dict(), torch.rand(1)

    x, found = torch.randn(4, 32), []
    for call in (first_call, second_call):
        model = make()
        found.append(call(model, jit(model, transforms=["autocast"], fallback=False)))
    assert_same(*found, rtol=0, atol=0)


@pytest.fixture
def raising():
    """Gives a function that sends a signal, whose handler raises the given class."""
    before = signal.getsignal(signal.SIGUSR1)

    def arm(error):
        def handler(*_):
            raise error

        signal.signal(signal.SIGUSR1, handler)
        return lambda *_, **__: signal.raise_signal(signal.SIGUSR1)

    yield arm
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("error", [SystemExit, TimeoutError, KeyboardInterrupt])
def test_a_handlers_error_in_capture_runs_the_finally_blocks(raising, at_each_negation, error):
    def program(x, log):
        try:
            with torch.no_grad():
                return -x
        finally:
            log.append("finally")

    at_each_negation(raising(error))
    with pytest.raises(error):
        jit(program)(torch.ones(2), log := [])
    assert log == ["finally"] and torch.is_grad_enabled()


def test_the_program_may_catch_a_handlers_error(raising, at_each_negation):
    def program(x):
        try:
            return -x
        except TimeoutError:
            return x.sin()

    at_each_negation(raising(TimeoutError))
    assert_same((fast := jit(program))(torch.ones(2)), torch.ones(2).sin())
    assert not fast._thunderlab.cache_entries


def test_a_handlers_error_in_a_pass_is_no_fault(raising, monkeypatch):
    monkeypatch.setattr(stages, "free_values", raising(TimeoutError))
    with pytest.raises(TimeoutError):
        jit(torch.sin)(torch.ones(2))


def test_a_signal_waits_until_a_program_has_had_all_its_effects(raising):
    state, total, send = types.SimpleNamespace(steps=0.0), torch.zeros(()), raising(TimeoutError)

    def program():
        state.steps += 1
        total.add_(1)

    fast, handler = jit(program), signal.getsignal(signal.SIGUSR1)
    for _ in range(3):
        fast()

    def before_the_epilogue(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "epilogue":
            send()

    sys.setprofile(before_the_epilogue)
    try:
        with pytest.raises(TimeoutError):
            fast()
    finally:
        sys.setprofile(None)
    assert state.steps == total.item() == 4 and signal.getsignal(signal.SIGUSR1) is handler


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_forked_during_a_capture_can_compile(at_each_negation):
    def fork():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(fast(torch.ones(2), False).sum() != 2))
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    fast, codes = jit(lambda x, negates: -x if negates else x * 1), []
    at_each_negation(lambda: on_another_thread(fork))
    fast(torch.ones(2), True)
    assert codes == [0]


def test_a_call_may_wait_for_a_lock_whose_holder_calls_it_too():
    lock, is_held = threading.Lock(), threading.Event()

    def program(x, waits):
        if waits:
            with lock:
                x = x + 1
        return x.sin()

    def holder():
        with lock:
            is_held.set()
            while not fast._thunderlab.misses:
                pass
            fast(torch.ones(2), False)

    fast, thread = jit(program), threading.Thread(target=holder)
    thread.start()
    is_held.wait()
    assert_same(fast(torch.ones(2), True), torch.full((2,), 2.0).sin())
    thread.join()
