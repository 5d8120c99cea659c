"""Traces and differentiates a function with the operators alone, without capture or any pass."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from thunderlab import ops
from thunderlab.ir import Builder, Kind, TensorType, Trace, Value, rewrite

TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Unrecognised(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.values = {tensor: Value(TensorType.of(tensor)) for tensor in tensors}
        self.nodes = []
        self.predictions = []

    def value_of(self, item):
        if not isinstance(item, torch.Tensor):
            return item
        if item not in self.values:
            with Builder() as builder:
                self.values[item] = ops.constant(item)
            self.nodes += builder.nodes
        return self.values[item]

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if overload._schema.is_mutable:
            raise Unrecognised(overload)
        real = overload(*args, **kwargs)
        if args and real is args[0]:
            return real
        traced_args, traced_kwargs = tree_map(self.value_of, (args, kwargs))
        with Builder() as builder:
            result = ops.recognise(overload, traced_args, traced_kwargs)
        if result is NotImplemented:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), COMPOSITE):
                raise Unrecognised(overload)
            with self:
                return overload._op_dk(COMPOSITE, *args, **kwargs)
        self.nodes += builder.nodes
        for tensor, value in zip(tree_leaves(real), tree_leaves(result), strict=True):
            assert value.type.agrees_with(TensorType.of(tensor)), (overload, value, tensor.dtype)
            self.predictions.append((overload, value.type, tensor.stride()))
            self.values[tensor] = value
        return real


def record(function, tensors):
    """The trace, and for each operator call its predicted type beside the strides it had."""
    with torch.inference_mode():  # where composite operators arrive whole
        copies = [t.new_empty_strided(t.shape, t.stride()) for t in tensors]
        copies = [copy.copy_(tensor) for copy, tensor in zip(copies, tensors, strict=True)]
        recorder = _Recorder(copies)
        inputs = tuple(recorder.values.values())
        with recorder:
            results = tree_leaves(function(*copies))
        outputs = tuple(map(recorder.value_of, results))
    return Trace("sample", inputs, tuple(recorder.nodes), outputs), recorder.predictions


def _expanded(trace, rule):
    while True:
        after = rewrite(trace, rule, name="expand", drop_dead=False)
        if not after.edits:
            return trace
        trace = after


def in_primitives(trace):
    return _expanded(trace, lambda n: ops.decompose(n) if n.op.kind is Kind.COMPOSITE else None)


def _differentiable_form(node):
    result = ops.for_training(node)
    if result is None and node.op.kind is Kind.COMPOSITE and not ops.has_gradient(node.op):
        return ops.decompose(node)
    return result


def backward_of(trace, differentiable):
    """Takes the inputs and a gradient for each float output, and gives the inputs' gradients."""
    trace = _expanded(trace, _differentiable_form)
    sources = [x for x, wanted in zip(trace.inputs, differentiable, strict=True) if wanted]
    wanted = set(sources)
    for node in trace.nodes:
        if not wanted.isdisjoint(node.inputs):
            wanted.update(node.outputs)
    floats = [y for y in trace.outputs if y.dtype.is_floating_point]
    seeds = [Value(y.type) for y in floats]
    grads = {}

    def accumulate(pairs):
        for x, grad in pairs:
            assert grad.type.agrees_with(x.type)
            grads[x] = grads[x] + grad if x in grads else grad

    with Builder() as builder:
        accumulate(zip(floats, seeds, strict=True))
        for node in reversed(trace.nodes):
            if any(y in grads for y in node.outputs) and not wanted.isdisjoint(node.inputs):
                accumulate(ops.gradients(node, [grads.get(y) for y in node.outputs], wanted))
        outputs = tuple(grads[x] if x in grads else ops.zeros_like(x) for x in sources)
    return Trace("backward", (*trace.inputs, *seeds), (*trace.nodes, *builder.nodes), outputs)


def run_checking_types(trace, tensors):
    """Runs the trace, and asserts that every node gave the shape and dtype it promised."""
    values = tuple(value for node in trace.nodes for value in node.outputs)
    everything = Trace("run", trace.inputs, trace.nodes, trace.outputs + values)
    results = everything.to_callable()(*tensors)
    for value, result in zip(everything.outputs, results, strict=True):
        assert value.type.agrees_with(TensorType.of(result)), (value.producer, value, result.dtype)
    return results[: len(trace.outputs)]


def assert_close(results, expected, inputs):
    """Within the rounding of the least precise tensor involved, at each result's typical size."""
    lowest = max(TOLERANCES.get(t.dtype, 0) for t in (*inputs, *expected))
    for actual, wanted in zip(results, expected, strict=True):
        rtol = lowest if wanted.is_floating_point() else 0
        sizes = wanted.double().nan_to_num(0, 0, 0).abs()
        # Sparse results have no median to speak of, and a few large elements would swamp a mean.
        scale = min(sizes.square().mean().sqrt().item(), max(sizes.median().item(), 1))
        torch.testing.assert_close(actual, wanted, rtol=rtol, atol=rtol * scale, equal_nan=True)
