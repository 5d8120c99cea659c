"""Turns each operator that torch dispatches into nodes, and runs it on the real tensors.

Autograd's dispatch keys are switched off above this mode and on again below it. So operators
arrive as the user wrote them (`linear`, not `t` and `addmm`), with autocast already applied, and
their results still get eager's `requires_grad`, views and errors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from thunderlab import _torch, ops
from thunderlab._torch import TorchDispatchMode
from thunderlab.capture.fallback import GraphBreak, is_program_error, native
from thunderlab.capture.guards.backend_flags import State, under_flags
from thunderlab.capture.tracing.schemas import Schema, decompose, schema_of
from thunderlab.capture.tracing.tensors import require_ordinary, view_chain
from thunderlab.capture.vm.frames import fault
from thunderlab.distributed.capture.functional_collectives import (
    record_collective,
    without_collectives,
)
from thunderlab.ir import TensorType, Value, dense_strides, emit, hinted, map_exprs, map_values
from thunderlab.ops import opaque
from thunderlab.ops.sdpa import is_math_on_cpu
from thunderlab.util.extents import span
from thunderlab.util.trees import leaves, tensors_in

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture

aten = torch.ops.aten
_PRIVATE_MEMORY = {"set_", "set_data", "record_stream", "_backward", "retain_grad", "_make_dual"}
_DEPEND_ON_LAYOUT = {"as_strided_copy", "as_strided_scatter"}
_PLAIN_SIZES = {aten.size, aten.stride, aten.numel, aten.storage_offset}
_COPY_IF_THEY_MUST = {"reshape", "reshape_as", "contiguous", "clone", "_to_copy", "to"}
_TAKE_SYMBOLIC_SCALARS = {
    "arange", "full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "where",
    "eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max",
}  # fmt: skip
# The shape of their result is their first argument's, so it needs no check.
_KEEP_THE_SHAPE = {
    "cumsum", "cumprod", "sort", "bernoulli", "native_dropout", "rand_like", "randn_like",
    "scatter", "scatter_add", "index_put", "index_add", "index_copy", "_to_copy",
}  # fmt: skip


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _note_storage(storages: set[int], tensor: torch.Tensor) -> None:
    if _torch.has_storage(tensor):
        storages.add(_storage(tensor))


class TracingMode(TorchDispatchMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self.capture = capture
        self.tensors = capture.tensors
        self.nodes = capture.tensors.builder.nodes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default wraps the handler in a decorator that imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.capture.symbolic.fake_tensors is not None and func.overloadpacket in _PLAIN_SIZES:
            raise NotImplementedError("this code of torch's needs plain sizes")
        self.capture.tensor_free_steps = 0
        self.capture.operators_seen += 1
        self.tensors.builder.origins = self.capture.origins()
        symbolic = self.capture.symbolic
        fake_tensors, symbolic.fake_tensors = symbolic.fake_tensors, None
        try:
            if fake_tensors is not None:
                args, kwargs = symbolic.revealed((args, kwargs))
            if (dtensors := self.capture.dtensors) and any(map(dtensors.is_its_class, types)):
                with self, self.tensors.dispatch_keys(with_autograd=False):
                    return dtensors.dispatch(func, args, kwargs or {})
            call = _Call(self, func, args, kwargs or {})
            result = _SPECIAL.get(func, _Call.record)(call)
            if "empty" in call.name and isinstance(result, torch.Tensor) and result.numel():
                self.tensors.blank.add(self.tensors.value(result))
            if self.capture.checkpoint:
                self.capture.saves.note_recomputed(call.operands)
            if call.saved:
                self.capture.saves.note(*map(call.saved_among, (call.operands, tensors_in(result))))
            symbolic.fake_tensors = fake_tensors
            return result if fake_tensors is None else symbolic.disguised(result)
        except GraphBreak as graph_break:
            raise self.capture.end(graph_break) from None
        except Exception as error:
            if is_program_error(error):
                raise
            raise self.capture.end(fault(error)) from error
        finally:
            symbolic.fake_tensors = fake_tensors


class _Call:
    """One dispatched operator."""

    def __init__(self, mode: TracingMode, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.mode, self.func, self.sizes = mode, func, mode.capture.sizes
        self.given = tuple(args), kwargs  # With formulas, where `args` and `kwargs` have numbers.
        self.args, self.kwargs = self.sizes.plain(self.given)
        self.capture, self.tensors, self.nodes = mode.capture, mode.tensors, mode.nodes
        self.schema: Schema = schema_of(func)
        self.name: str = func.overloadpacket.__name__
        self.operands = tensors_in((*args, *kwargs.values()))
        self.is_symbolic = self.sizes.are_in(self.given)
        if self.is_symbolic and self.name.rstrip("_") not in _TAKE_SYMBOLIC_SCALARS:
            self.sizes.specialize(
                [self.schema.argument(at, *self.given) for at in self.schema.scalars]
            )
        self.saved: set[int] = set()  # The storages that autograd keeps for the backward pass.
        self.own_flags: State | None = None  # The backend flags, if the call has set any it reads.

    def guard_settings(self) -> None:
        for each in (*self.args, *self.kwargs.values()):
            if type(each) is torch.device and each.type == "cuda" and each.index is None:
                self.capture.ask(torch.cuda.current_device, (), {})
        if not self.operands:
            return
        device = self.operands[0].device
        self.own_flags = self.capture.flags.before_operator(self.name, device)
        if self.name == "scaled_dot_product_attention" and is_math_on_cpu(device):
            self.own_flags = None  # Its parts are recorded, and each takes the flags that it reads.

    def saved_among(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [t for t in tensors if _torch.has_storage(t) and _storage(t) in self.saved]

    def convert(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.tensors.operand(item)
        if isinstance(item, list | tuple):
            return [self.convert(each) for each in item]
        if isinstance(item, torch.Generator):
            return self.capture.generators.value(item)
        if isinstance(item, torch.ScriptObject | torch.UntypedStorage):
            raise GraphBreak(f"`{self.func}` takes an object that a trace cannot hold")
        return item

    def convert_arguments(self) -> None:
        args, kwargs = self.sizes.simplified(self.given)
        self.values = tuple(map(self.convert, args))
        self.keywords = {key: self.convert(item) for key, item in kwargs.items()}
        self.start = len(self.nodes)

    def run(self, *, writes: bool = False) -> Any:
        if self.schema.is_random:
            self.capture.generators.before_draw()
        # Capture's autograd graph is never run. A checkpoint around the call must not count it.
        saved = self.saved
        hooks = saved_tensors_hooks(lambda each: _note_storage(saved, each), lambda _: _)
        try:
            alone = without_collectives(self.capture, self.func)
            with self.tensors.dispatch_keys(with_autograd=True), hooks, alone:
                result = self.run_on_shadows(writes=writes)
        except Exception as error:
            # The program may catch this, and other data may not raise it.
            del self.nodes[self.start :]
            if writes or self.schema.is_random:
                self.capture.break_at_return(f"the program catches an error from `{self.func}`")
            else:
                check = opaque.check_raises(self.func, type(error))  # type: ignore[arg-type]
                emit(check, self.values, None, self.keywords)
            raise
        for tensor in tensors_in(result):
            require_ordinary(tensor)
        return result

    def run_on_shadows(self, *, writes: bool) -> Any:
        if (shadows := self.capture.shadows) is None:
            return native(self.func, *self.args, **self.kwargs)
        kwargs = {key: shadows.substitute(each) for key, each in self.kwargs.items()}
        result = shadows.restore(native(self.func, *shadows.substitute(self.args), **kwargs))
        if writes:
            shadows.show_gradients()
        return result

    def decomposed(self) -> Any:
        del self.nodes[self.start :]
        blank_before = set(self.tensors.blank)
        with self.mode, self.tensors.dispatch_keys(with_autograd=False):
            may_specialize = bool(self.schema.written_in(self.args, self.kwargs))
            args = self.func, *self.given
            result = self.capture.symbolic.call(decompose, args, {}, may_specialize=may_specialize)
        if result is NotImplemented:  # Left whole, it keeps its symbols.
            self.record_opaque(result := self.run())
            return result
        if "empty" in self.name or self.tensors.blank <= blank_before:
            return result
        # It filled a tensor through a pointer, so its parts do not say what it does.
        if any(node.op.random for node in self.nodes[self.start :]) or self.schema.written:
            raise GraphBreak(f"`{self.func}` writes memory that the dispatcher does not see")
        del self.nodes[self.start :]
        self.schema = dataclasses.replace(self.schema, shape_depends_on_data=True)
        self.record_opaque(result := self.run())
        return result

    def recognise(self, func: Any, keywords: dict[str, Any]) -> list[Value] | None:
        try:
            result = ops.recognise(func, self.values, keywords)
        except Exception:  # Torch has not seen the arguments yet, and may refuse them.
            result = NotImplemented
        if result is NotImplemented:
            del self.nodes[self.start :]
            return None
        return leaves(result)

    def record(self) -> Any:
        schema = self.schema
        if "c10d" in self.func.namespace:
            map_exprs(int, self.given)  # Pins the numbers, but not the tensors' sizes.
            return record_collective(self.capture, self.func, self.args)
        if self.name in _PRIVATE_MEMORY:
            raise GraphBreak(f"the program calls `{self.func}`")
        self.guard_settings()
        for position in schema.read_directly:
            for tensor in tensors_in(schema.argument(position, self.args, self.kwargs)):
                self.tensors.check_contents(tensor)
        if schema.changes_metadata or self.name in _DEPEND_ON_LAYOUT:
            self.sizes.specialize(self.given)
        self.convert_arguments()
        if schema.changes_metadata:
            return self.change_metadata()
        written = schema.written_in(self.args, self.kwargs)
        is_left = (written and schema.written) or self.ignores_a_differentiable_input()
        values = None if is_left or self.own_flags else self.recognise(self.func, self.keywords)
        if values is None and written:
            return self.record_write(written)
        if values is None and schema.is_composite and not self.own_flags:
            return self.decomposed()
        for position in written:
            self.tensors.before_write(self.args[position], tracked=False)
        result = self.run(writes=bool(written))
        if values is not None and self.adopt(values, leaves(result)):
            return result
        del self.nodes[self.start :]
        if written:
            raise GraphBreak(f"`{self.func}` gave an unexpected result")
        if schema.is_composite and not self.own_flags:
            return self.decomposed()
        self.record_opaque(result)
        return result

    def aliased_operand(self, result: torch.Tensor) -> torch.Tensor | None:
        storage = _storage(result)
        return next((each for each in self.operands if _storage(each) == storage), None)

    def is_operand(self, result: Any) -> bool:
        return any(result is each for each in self.operands)

    def adopt(self, values: list[Value], results: list[Any]) -> bool:
        """Take the table's values for the real results, if they agree in type and in aliasing."""
        if len(values) != len(results):
            return False
        if len(results) == 1 and self.is_operand(results[0]):
            del self.nodes[self.start :]
            return True
        new = {output for node in self.nodes[self.start :] for output in node.outputs}
        pairs = []
        for value, result in zip(values, results, strict=True):
            if value is None and result is None:
                continue
            if type(value) is not Value or not isinstance(result, torch.Tensor):
                return False
            real, source = TensorType.of(result), self.aliased_operand(result)
            if not real.agrees_with(hinted(value.tensor_type)) or self.is_operand(result):
                return False
            if self.is_symbolic:
                real = self.sizes.fitted(value.tensor_type, result)
                if source is None and self.name in _COPY_IF_THEY_MUST:
                    self.sizes.copies.append((value, self.values[0]))
            if source is not None:
                if self.tensors.value(source) not in view_chain(value):
                    return False
                if value not in new:
                    value = emit(ops.reshape, (value, real.shape), real)
            elif value not in new or view_chain(value)[-1] is not value:
                value = ops.clone(value, dense_strides(real.shape, real.strides))
            new.discard(value)
            if source is None and self.loses_gradient([result]):
                value = ops.clone(ops.detach(value))
            value.type = real
            pairs.append((result, value))
        for result, value in pairs:
            self.tensors.bind(result, value)
        return True

    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.operands)

    def ignores_a_differentiable_input(self) -> bool:
        """The table's form would not read it at all, but eager gives it a gradient of zeros."""
        if self.name == "fill":
            return self.is_differentiated()
        is_unscaled = self.kwargs.get("beta") == 0 and self.args[0].requires_grad
        return is_unscaled and torch.is_grad_enabled()

    def loses_gradient(self, results: list[Any]) -> bool:
        """Whether autograd stops here, as it does at `zeros_like` and `bernoulli`."""
        tensors = tensors_in(results)
        inexact = any(each.is_floating_point() or each.is_complex() for each in tensors)
        return inexact and self.is_differentiated() and not any(t.requires_grad for t in tensors)

    def layout(self) -> tuple[int, ...] | None:
        matters = self.schema.is_random or self.name in _DEPEND_ON_LAYOUT
        if matters and self.args and isinstance(self.args[0], torch.Tensor):
            return self.args[0].stride()
        return None

    def record_opaque(self, result: Any) -> None:
        results = leaves(result)
        if isinstance(result, list | tuple) and self.schema.returns_a_list:
            self.sizes.specialize(self.given)  # Its length may depend on a size.
        if self.loses_gradient(results):
            self.values = map_values(lambda v: v if v.type is None else ops.detach(v), self.values)
        if any(
            isinstance(each, torch.Tensor) and self.aliased_operand(each) is not None
            for each in results
        ):
            self.record_views(results)
        elif isinstance(result, bool | int | float):
            with torch.no_grad():
                dtype = torch.float64 if isinstance(result, float) else torch.tensor(result).dtype
            answer = TensorType.dense((), dtype, torch.device("cpu"))
            value = emit(opaque.opaque_answer(self.func), self.values, answer, self.keywords)
            ops.state.check_value(value, result, f"the result of {self.name}")
        elif isinstance(result, torch.Tensor):
            op = opaque.opaque_call(
                self.func, None, layout=self.layout(), random=self.schema.is_random
            )
            op = under_flags(op, self.own_flags) if self.own_flags else op
            self.bind_fresh(result, emit(op, self.values, TensorType.of(result), self.keywords))
        else:
            if result is None and not self.schema.is_builtin:
                raise GraphBreak(f"`{self.func}` returns nothing, so it must have a side effect")
            self.emit_on_copies((), [], results)

    def emit_on_copies(
        self, written: tuple[int, ...], targets: list[torch.Tensor], results: list[Any]
    ) -> list[Value]:
        """Emit the operator, bind its results, and return the new contents of its targets."""
        if not all(each is None or isinstance(each, torch.Tensor) for each in results):
            raise GraphBreak(f"`{self.func}` returns Python objects")
        kept = tuple(
            at for at, each in enumerate(results) if each is not None and not self.is_operand(each)
        )
        if any(self.aliased_operand(results[at]) is not None for at in kept):
            raise GraphBreak(f"`{self.func}` both writes and returns a view")
        op = opaque.opaque_call(
            self.func,
            kept,
            tuple(self.schema.locate(position, self.args) for position in written),
            layout=self.layout(),
            random=self.schema.is_random,
            effect=not kept and not written,
        )
        op = under_flags(op, self.own_flags) if self.own_flags else op
        types = [
            dataclasses.replace(form, strides=dense_strides(form.shape, form.strides))
            for form in map(self.sizes.type_of, targets)
        ]
        types += [TensorType.of(results[at]) for at in kept]
        values = emit(op, self.values, types or None, self.keywords) or ()
        for at, value in zip(kept, values[len(targets) :], strict=True):
            self.bind_fresh(results[at], value)
        return list(values[: len(targets)])

    def bind_fresh(self, result: torch.Tensor, value: Value) -> None:
        masked = any(each.dtype in (torch.bool, torch.uint8) for each in self.operands[1:])
        unbacked = self.schema.shape_depends_on_data and (self.name != "index" or masked)
        if self.is_symbolic and self.name in _KEEP_THE_SHAPE:
            value.type = self.sizes.like(self.sizes.type_of(self.args[0]).shape, result)
        elif unbacked or self.is_symbolic:
            axis = self.axis_from_data() if unbacked and self.schema.is_builtin else None
            value = self.sizes.checked_result(value, result, self.name, self.given, axis)
        self.tensors.bind(result, value)

    def axis_from_data(self) -> int:
        indices = self.args[1] if self.name == "index" else ()
        return next((axis for axis, each in enumerate(indices) if each is not None), 0)

    def record_views(self, results: list[Any]) -> None:
        source = self.args[0]
        if any(each.numel() for each in tensors_in(results)):
            self.sizes.specialize(self.given)  # Nothing tells the strides of the result.
        for position, result in enumerate(results):
            if self.is_operand(result):
                continue
            if not isinstance(source, torch.Tensor) or _storage(result) != _storage(source):
                raise GraphBreak(f"`{self.func}` returns views together with other results")
            op = opaque.opaque_view(self.func, position, source.stride())
            view = emit(op, self.values, TensorType.of(result), self.keywords)
            if self.sizes.are_in(self.given):
                self.sizes.checked_result(view, result, self.name, self.given, None)
            self.tensors.bind(result, view)

    def record_write(self, written: tuple[int, ...]) -> Any:
        schema, tensors = self.schema, self.tensors
        targets = tensors_in([schema.argument(at, self.args, self.kwargs) for at in written])
        values = None
        if schema.functional is not None and len(targets) == 1 and not self.own_flags:
            keywords = {k: v for k, v in self.keywords.items() if k != schema.names[written[0]]}
            values = self.recognise(schema.functional, keywords)
        if values is None and schema.is_composite:
            return self.decomposed()
        shapes = [target.shape for target in targets]
        if self.is_symbolic and not schema.names[written[0]].startswith("self"):
            self.sizes.specialize(
                self.given
            )  # At other sizes, torch would resize an `out` argument.
        statistics = [schema.argument(at, self.args, self.kwargs) for at in schema.statistics]
        for target in targets:
            is_float = target.is_floating_point() or target.is_complex()
            tracked = (
                is_float and self.is_differentiated() and all(target is not s for s in statistics)
            )
            tensors.before_write(target, tracked=tracked)
        result = self.run(writes=True)
        shape = self.sizes.type_of(targets[0]).shape if targets else None
        if values is not None and len(values) == 1 and values[0].shape == shape:
            same_device = values[0].device == targets[0].device
            values = [ops.convert(values[0], targets[0].dtype)] if same_device else None
        else:
            values = None
        if values is None:
            del self.nodes[self.start :]
            values = self.emit_on_copies(written, targets, leaves(result))
        for target, shape, value in zip(targets, shapes, values, strict=True):
            if target.shape == shape:
                tensors.write(target, value)
            elif shape.numel() == 0 and not self.capture.sources.knows(target):
                tensors.bind(target, ops.clone(value, target.stride()))
            else:
                raise GraphBreak(f"`{self.func}` resizes its `out` argument")
        return result

    def change_metadata(self) -> Any:
        """`t_`, `unsqueeze_` and the like: the tensor now stands for a view of what it was."""
        tensor, tensors = self.args[0], self.tensors
        is_input = self.capture.sources.knows(tensor)
        if self.capture.shadows:
            self.capture.shadows.refuse(tensor, f"calls `{self.name}`")
        if self.name == "detach_" and not tensor.requires_grad:
            return self.run(writes=True)
        if self.name.startswith("resize") or self.schema.functional is None:
            raise GraphBreak(f"the program calls `{self.name}`")
        if is_input and (tensor.requires_grad or self.name == "as_strided_"):
            raise GraphBreak(f"the program calls `{self.name}` on a tensor from outside")
        with self.mode, self.tensors.dispatch_keys(with_autograd=False):
            view = native(self.schema.functional, *self.args, **self.kwargs)
        if is_input:
            tensors.before_write(tensor, tracked=False)
            self.capture.side_effects.defer(self.func, *self.args, **self.kwargs)
        result = self.run(writes=True)
        tensors.bind(tensor, tensors.value(view))
        return result

    def constant(self) -> Any:
        """`torch.tensor` has built this from Python data."""
        (tensor,) = self.args
        require_ordinary(tensor)
        if self.tensors.known_value(tensor) is None and not self.capture.sources.knows(tensor):
            self.tensors.bind(tensor, ops.constant(tensor.detach().clone()))
        return tensor

    def read_number(self) -> Any:
        (tensor,) = self.args
        self.convert_arguments()
        result = self.run()
        if self.func is aten.is_nonzero.default and tensor.dtype is not torch.bool:
            with self.mode, self.tensors.dispatch_keys(with_autograd=False):
                tensor = tensor != 0
        self.tensors.check_contents(tensor)
        return result

    def strided_window(self) -> Any:
        source, tensors = self.args[0], self.tensors
        self.sizes.specialize(self.given)
        self.convert_arguments()
        result = self.run()
        offset = result.storage_offset() - source.storage_offset()
        is_dense = span(source) == source.nbytes and _torch.debug_has_internal_overlap(source) == 0
        if (
            not is_dense
            or offset < 0
            or offset * source.element_size() + span(result) > source.nbytes
        ):
            raise GraphBreak("`as_strided` reaches memory outside the tensor that it is given")
        if self.schema.argument(3, self.args, self.kwargs) is not None:
            self.capture.guard_base_of(source, "storage_offset()")
        arguments = self.values[0], tuple(result.shape), result.stride(), offset
        window = opaque.strided_window(source.stride())
        tensors.bind(result, emit(window, arguments, TensorType.of(result)))
        return result


_SPECIAL: dict[Any, Callable[[_Call], Any]] = {
    aten.lift_fresh.default: _Call.constant,
    aten.item.default: _Call.read_number,
    aten._local_scalar_dense.default: _Call.read_number,
    aten.is_nonzero.default: _Call.read_number,
    aten.as_strided.default: _Call.strided_window,
}
