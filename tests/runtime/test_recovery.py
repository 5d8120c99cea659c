"""A fault is planted in each stage, and the call still gives eager's result."""

import pytest
import torch

import thunderlab
from thunderlab.capture.vm.frames import OPCODES
from thunderlab.ir import symbols_in
from thunderlab.runtime import stages


def program(x, calls):
    calls.append(1)
    return (-x).sin()


def pure_program(x, calls):
    return (-x).sin()


def planted(*args, **kwargs):
    raise ZeroDivisionError("planted")


def call(fast, times=2):
    calls = []
    for x in torch.randn(times, 5):
        torch.testing.assert_close(fast(x, calls), (-x).sin())
    assert len(calls) == times * (fast.__wrapped__ is program)


# A call that has had an effect cannot start again, so the next one is the first that is compiled.
BOTH = pytest.mark.parametrize(("function", "hits"), [(pure_program, 2), (program, 1)])


def test_a_fault_of_the_interpreter(monkeypatch, faults):
    monkeypatch.setitem(OPCODES, "UNARY_NEGATIVE", planted)
    with pytest.warns(RuntimeWarning, match="failed with ZeroDivisionError") as caught:
        call(thunderlab.jit(program))
    assert len(caught) == 1 and "in planted" in faults[0]
    with pytest.raises(RuntimeError, match="planted"):
        call(thunderlab.jit(program, fallback=False))


def test_a_fault_of_a_pass(monkeypatch):
    monkeypatch.setattr(stages, "free_values", planted)
    with pytest.warns(RuntimeWarning, match="compiling it raised ZeroDivisionError") as caught:
        call(thunderlab.jit(program))
    assert len(caught) == 1


def test_a_faults_warning_fails_a_test_that_does_not_expect_it(monkeypatch):
    monkeypatch.setattr(stages, "free_values", planted)
    with pytest.raises(RuntimeWarning, match="fault in thunderlab"):
        call(thunderlab.jit(program))


@BOTH
def test_a_capture_that_fails_on_symbols_is_made_without(monkeypatch, faults, function, hits):
    negate = OPCODES["UNARY_NEGATIVE"]

    def fragile(frame, instruction):
        return (planted if frame.capture.sizes.enabled else negate)(frame, instruction)

    monkeypatch.setitem(OPCODES, "UNARY_NEGATIVE", fragile)
    call(fast := thunderlab.jit(function, dynamic=True, fallback=False), 3)
    assert thunderlab.cache_hits(fast) == hits and len(faults) == 1


@BOTH
def test_a_compilation_that_fails_on_symbols_is_made_without(monkeypatch, faults, function, hits):
    free = stages.free_values

    def fragile(trace, **options):
        return (planted if symbols_in(trace.inputs, trace.nodes) else free)(trace, **options)

    monkeypatch.setattr(stages, "free_values", fragile)
    call(fast := thunderlab.jit(function, dynamic=True, fallback=False), 3)
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast), len(faults)) == (
        hits,
        3 - hits,
        1,
    )


def test_a_capture_that_raises_where_eager_does_not(monkeypatch):
    from thunderlab.capture.fallback import native

    monkeypatch.setitem(OPCODES, "UNARY_NEGATIVE", lambda *_: native(planted))
    with pytest.warns(RuntimeWarning, match="capture raised ZeroDivisionError"):
        call(thunderlab.jit(pure_program))


def test_a_fault_in_compiling_the_backward_pass(monkeypatch):
    claim = stages._claimed_stages

    def fragile(trace, context):
        fails = context.is_backward and len(context.executors) > 1
        return (planted if fails else claim)(trace, context)

    monkeypatch.setattr(stages, "_claimed_stages", fragile)
    x = torch.randn(5, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="so torch runs it"):
        thunderlab.jit(pure_program)(x, []).sum().backward()
    torch.testing.assert_close(x.grad, -x.detach().cos())
