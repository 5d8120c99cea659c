"""Captures `kernel[grid](...)`: the launch becomes a node, and what it stores to becomes writes."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import ops
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.tracing.numbers import VARYING, plain
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.vm import protocols
from thunderlab.capture.vm.atoms import TENSORS, is_constant
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.integrations.triton_kernels.launch_operator import grid_of, launch_of
from thunderlab.integrations.triton_kernels.written_arguments import (
    python_function,
    written_parameters,
)
from thunderlab.ir import Value, emit, hint
from thunderlab.passes.aliasing import fresh_type, same_layout

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@instead_of("triton.runtime.jit", "JITFunction.run")
@instead_of("triton.runtime.interpreter", "InterpretedFunction.run")
@instead_of("triton.runtime.autotuner", "Autotuner.run", "Heuristics.run")
def launch(
    capture: Capture, _: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    function = python_function(kernel)
    name, given = function.__name__, dict(zip(kernel.arg_names, args, strict=False))
    is_well_formed = len(given) == len(args) and given.keys().isdisjoint(kwargs)
    if warmup or not is_well_formed or not capture.sources.knows(kernel):
        raise GraphBreak(f"the Triton kernel `{name}` is new, or is not simply launched")
    if "pointer_type" in function.__code__.co_names:
        raise GraphBreak(f"the Triton kernel `{name}` makes pointers of numbers")
    _guard_identity(capture, kernel)
    given |= kwargs
    tensors = {key: each for key, each in given.items() if type(each) in TENSORS}
    numbers = {key: _operand(capture, name, v) for key, v in given.items() if key not in tensors}
    grids = _grids(capture, kernel, grid, given)
    written = [tensors[key] for key in written_parameters(function) if key in tensors]

    capture.origins.update()
    capture.stack.tensor_free_steps = 0
    trace = capture.tensors
    targets = {view_chain(trace.value(tensor))[-1] for tensor in written}
    bases: dict[Value, int] = {}
    pointers = {}
    for key, tensor in tensors.items():
        *views, base = view_chain(trace.value(tensor))
        nodes = [view.producer for view in reversed(views) if view.producer is not None]
        steps = tuple((node.op.run, node.args[1:]) for node in nodes if node.op is not ops.detach)
        pointers[key] = bases.setdefault(base, len(bases)), steps
    for tensor in written:
        trace.before_write(tensor, tracked=False)

    real_grids = [(chosen, tuple(map(hint, each))) for chosen, each in grids]
    real = {key: plain(each) for key, each in given.items()}
    trace.note_draw(is_custom=True)  # So neither capture nor a failed check runs it again.
    trace.operators_seen += 1
    capture.stack.progress += 1
    try:
        result = call_untraced(capture, kernel.run, grid=grid_of(real_grids), warmup=False, **real)
    except Exception:
        capture.breaks.at_return(f"the program catches an error from the Triton kernel `{name}`")
        raise

    memories = tuple(_memory(capture, base, base in targets) for base in bases)
    changed = [base for base in bases if base in targets]
    arguments = memories, pointers, numbers, grids
    results = emit(launch_of(kernel), arguments, [base.type for base in changed])
    for base, contents in zip(changed, results, strict=True):
        dense = fresh_type(base).strides
        if not same_layout(base.shape, base.strides, dense):
            contents = ops.clone(contents, dense)
        ops.state.write(base, contents, False)
        trace.blank.discard(base)
    return capture.sources.read(result, capture.sources.constant(result), f"{name}[]()")


def _guard_identity(capture: Capture, value: Any) -> None:
    if source := capture.sources.source(value):
        capture.guards.is_object(source.name, capture.sources.constant(value), source.label, value)


def _memory(capture: Capture, base: Value, is_written: bool) -> tuple[Any, ...]:
    """The arguments of the operator's `_memory`. What `empty` made need not be copied."""
    form = base.type = capture.sizes.simplified(base.type)
    layout = form.shape, form.strides, form.dtype, form.device
    is_blank = is_written and base in capture.tensors.blank
    return None if is_blank else ops.detach(base), layout, is_written


def _operand(capture: Capture, name: str, argument: Any) -> Any:
    """What the node holds for an argument that is no tensor."""
    if type(argument := capture.numbers.size_of(argument)) in VARYING:
        dtype = torch.int64 if isinstance(argument, int) else torch.float64
        held = capture.numbers.as_tensor(argument, dtype, torch.device("cpu"))
        return capture.tensors.value(held)
    kind = type(argument)
    is_tritons = kind.__module__.startswith(("triton.language", "triton.runtime"))
    if not (is_constant(hint(argument)) or is_tritons):
        raise GraphBreak(f"the Triton kernel `{name}` is given a `{kind.__name__}`")
    _guard_identity(capture, argument)
    return argument


def _grids(capture: Capture, kernel: Any, grid: Any, given: dict[str, Any]) -> tuple[Any, ...]:
    """Pairs of an autotuner's choice and its grid. A function for it is called now, for each."""

    def sizes(found: Any) -> tuple[int, ...]:
        items = map(capture.numbers.size_of, protocols.collect(capture, found))
        return tuple(map(capture.numbers.specialize, items))

    if not callable(grid):
        return (({}, sizes(grid)),)
    parameters = inspect.signature(python_function(kernel)).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    cases: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, defaults | given)]
    while kernel is not python_function(kernel):
        if configs := getattr(kernel, "configs", None):
            cases = [(c | new.kwargs, m | new.all_kwargs()) for c, m in cases for new in configs]
        for key in getattr(kernel, "values", ()):
            heuristics = capture.optional_attribute(kernel, "values")
            for _, meta in cases:
                meta[key] = capture.call(protocols.get_item(capture, heuristics, key), (meta,))
        kernel = capture.optional_attribute(kernel, "fn")
    return tuple((chosen, sizes(capture.call(grid, (meta,)))) for chosen, meta in cases)


@instead_of("triton", "next_power_of_2")
def next_power_of_2(capture: Capture, function: Any, n: Any) -> Any:
    """Its shifts would specialize on `n`. This way only the result is, which is a block's size."""
    if type(n) not in VARYING:
        return enter(capture, function, (n,), {})
    return capture.numbers.specialize(capture.numbers.apply(function, n))
