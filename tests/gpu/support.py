"""Runs a program eagerly and compiled, forward and backward, and says which kernels ran."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import thunderlab
from tests.closeness import assert_close_at_own_scale
from tests.gpu.programs import language_model
from thunderlab.ir import Kernel

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

HAS_CUDA = torch.cuda.is_available()
IS_PRETEND = HAS_CUDA and torch.cuda.get_device_name() == "Pretend H100"  # see pretend/cuda.c
needs_gpu = pytest.mark.skipif(IS_PRETEND or not HAS_CUDA, reason="needs a CUDA GPU")


def python_instructions(call):
    """How many bytecode instructions it runs, those of its backward pass included."""
    count, tracer = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends these events only after this.
    with torch.autograd.set_multithreading_enabled(False):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(tracer)
    return count


def kernels_in(trace):
    found = [node.op for node in trace.nodes if isinstance(node.op, Kernel)]
    return found + [inner for kernel in found for inner in kernels_in(kernel.region)]


def kernels_of(fast, executor):
    """The executor's kernels in the forward and the backward pass."""
    traces = thunderlab.last_traces(fast)[-1:] + thunderlab.last_backward_traces(fast)[-1:]
    return [
        kernel for trace in traces for kernel in kernels_in(trace) if kernel.executor == executor
    ]


def assert_ran_on(fast, executor):
    """It has kernels, and none failed to build or was dropped."""
    kernels = kernels_of(fast, executor)
    assert kernels
    assert [kernel.fault for kernel in kernels if kernel.fault] == []
    stages = thunderlab.last_traces(fast) + thunderlab.last_backward_traces(fast)
    reasons = {decision.reason for stage in stages for decision in stage.decisions}
    assert [reason for reason in reasons if "its region (" in reason] == []


def with_gradients(results, sources):
    results = tree_leaves(results)
    roots = [result for result in results if result.requires_grad]
    if not roots:
        return results
    seeded = torch.Generator().manual_seed(1000)
    seeds = [torch.randn(root.shape, generator=seeded).to(root) for root in roots]
    sources = [source for source in sources if source.requires_grad]
    return [*results, *torch.autograd.grad(roots, sources, seeds, allow_unused=True)]


def assert_matches(actual, expected, precision=torch.float64):
    """`precision` is the narrowest dtype on the way, if the results are wider."""
    for ours, eager in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        tolerance = max(TOLERANCES.get(getattr(eager, "dtype", None), 0), TOLERANCES[precision])
        assert_close_at_own_scale(ours, eager, tolerance)


def check_program(program, device, executors, calls=2):
    function, *makers = program
    fast = thunderlab.jit(function, executors=executors, fallback=False)
    for call in range(calls):
        torch.manual_seed(call)
        inputs = [make(device) for make in makers]
        expected = with_gradients(function(*inputs), inputs)
        assert_matches(with_gradients(fast(*inputs), inputs), expected)
    return fast


def check_sizes(program, device, executors, calls=slice(None)):
    """A program of `SYMBOLIC`, at each of its sizes."""
    function, makers, sizes = program
    fast = thunderlab.jit(function, executors=executors, dynamic=True, fallback=False)
    for each in sizes[calls]:
        inputs = [make(device) for make in makers(*each)]
        tensors = [x for x in inputs if torch.is_tensor(x)]
        expected = with_gradients(function(*inputs), tensors)
        assert_matches(with_gradients(fast(*inputs), tensors), expected)
    return fast


def check_selections(device, executor):
    """A size that depends on data may be 1 or 0 without a new compilation."""

    def function(x):
        chosen = x[x > 0]
        return chosen.exp() * 2, (chosen + 1).sum()

    fast = thunderlab.jit(function, executors=[executor], dynamic=True, fallback=False)
    for positives in (3, 1, 0, 6):
        x = torch.arange(positives, positives - 8, -1.0, device=device)
        assert_matches(fast(x), function(x))
    assert_ran_on(fast, executor)
    assert thunderlab.cache_misses(fast) == 1


def check_model_sizes(family, device, executors, shapes):
    model, _ = language_model(family, device)
    fast = thunderlab.jit(model, executors=executors, dynamic=True, fallback=False)
    parameters = list(model.parameters())
    for shape in shapes:
        ids = torch.randint(4, 96, shape).to(device)
        ours, eager = fast(input_ids=ids, labels=ids), model(input_ids=ids, labels=ids)
        assert_matches((ours.loss, ours.logits), (eager.loss, eager.logits))
        expected = torch.autograd.grad(eager.loss, parameters)
        assert_matches(torch.autograd.grad(ours.loss, parameters), expected)
    return fast


def check_model(family, device, executors, dtype=torch.float32, calls=2):
    model, arguments = language_model(family, device, dtype)
    fast = thunderlab.jit(model, executors=executors, fallback=False)
    parameters = list(model.parameters())
    for _ in range(calls):
        given = arguments()
        ours, eager = fast(**given), model(**given)
        assert_matches((ours.loss, ours.logits), (eager.loss, eager.logits), precision=dtype)
        expected = torch.autograd.grad(eager.loss, parameters)
        assert_matches(torch.autograd.grad(ours.loss, parameters), expected)
    return fast
