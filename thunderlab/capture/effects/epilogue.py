"""The epilogue: it rebuilds the objects that the call made, and replays its writes."""

from __future__ import annotations

import contextvars
import functools
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.effects.abandoned_generators import AbandonedGenerators
from thunderlab.capture.effects.side_effects import Effect, put_cell, put_contents, put_slot
from thunderlab.capture.fallback import GraphBreak, Outlives, visible_attributes
from thunderlab.capture.guards.raw_reads import attribute_or_missing, cell_contents, contents
from thunderlab.capture.guards.torch_modes import Modes
from thunderlab.capture.rules.autograd_rules import HookHandle
from thunderlab.capture.rules.thread_rules import ThreadState
from thunderlab.capture.tracing.inference_blocks import as_inference_tensor
from thunderlab.capture.tracing.numbers import VARYING, plain
from thunderlab.capture.tracing.ranges import VaryingRange
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.training.backward_passes import BackwardPasses
from thunderlab.capture.training.freed_graphs import add_freed_graph, with_freed_graph
from thunderlab.capture.vm.atoms import (
    ATOMS,
    MISSING,
    c_base,
    declared_slots,
    has_stable_identity,
    is_constant,
)
from thunderlab.capture.vm.calls import FILLED_LATER
from thunderlab.capture.vm.frames import Unread
from thunderlab.ir import SymExpr, Value, text_of
from thunderlab.util.generated_code import GeneratedFunction, Scope, as_tuple
from thunderlab.util.trees import leaves

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_GRAD = vars(_torch.TensorBase)["grad"]
_set_grad = _GRAD.__set__
_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
)  # fmt: skip


class _SharingMemory(torch.autograd.Function):
    """A custom function's result that is a view of its input, as eager's is."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, aliased: torch.Tensor) -> torch.Tensor:
        return aliased.view_as(aliased)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


def view_without_grad(view: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return view(*args, **kwargs)


def _shortened(effects: list[Effect]) -> Iterator[Effect]:
    """A step clears each gradient and then sets it. Only the last store is made, and directly."""
    stores = {
        at: id(args[0])
        for at, (function, args, _) in enumerate(effects)
        if function is put_slot and args[1] is _GRAD
    }
    last = {store: at for at, store in stores.items()}
    for at, effect in enumerate(effects):
        if at not in stores or effect.args[2] is MISSING:
            yield effect
        elif last[stores[at]] == at:
            yield Effect(_set_grad, effect.args[::2], {})


class EpilogueWriter:
    """`epilogue(outputs, held)` takes the trace's outputs and what the prologue kept for it."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.scope = Scope()
        self.outputs: dict[Value, str] = {}
        self.held: dict[str, str] = {}
        self.rewritten: list[tuple[int, int]] = []  # Pairs of positions in those two.
        self.bases: dict[int, Value] = {}  # By the address of each tensor that is made again.
        self._lines: list[str] = []
        self._has_graph = False  # Whether a tensor that they make has a `grad_fn`.
        self._built: dict[int, tuple[Any, str]] = {}
        self._views: dict[tuple[Value, bool], str] = {}
        self._passes = capture.state(BackwardPasses)
        self._with_graphs: set[Value] = set()  # The outputs that can still be differentiated.
        self._with_freed_graphs: set[Value] = set()
        self._finish_writes()

    def finish(self, result: Any, convert: Callable[[Any], Any] | None = None) -> GeneratedFunction:
        """The epilogue returns `result`, or what `convert` makes of it."""
        returned = self.build(result)
        if convert is not None:
            returned = f"{self.scope.constant(convert, 'suspend')}({returned})"
        effects = []
        for box, (function, *args) in self.capture.side_effects.boxes:
            parts = [
                *map(self.scope.constant, (functools.partial, function)),
                *map(self.build, args),
            ]
            effects.append(f"{self.hold(box)}.content = {parts[0]}({', '.join(parts[1:])})")
        effects += [
            self._call(*effect) for effect in _shortened(self.capture.side_effects.deferred)
        ]
        if self._passes.count:  # A result that is only seen detached, or freed, needs no graph.
            self.capture.tensors.differentiable -= self.outputs.keys() - self._with_graphs
        groups = (self.outputs, "outputs"), (self.held, "held")
        unpack = [f"{as_tuple(list(names.values()))} = {whole}" for names, whole in groups if names]
        lines, had_gradients = self._lines, self.capture.state(Modes).had_gradients
        # It runs in the modes in which the trace began, and the program may have left `no_grad`.
        if lines and not had_gradients and (self._has_graph or self.rewritten):
            lines = [
                f"with {self.scope.constant(torch.enable_grad)}():",
                *(f"    {x}" for x in lines),
            ]
        body = "".join(f"    {line}\n" for line in (*unpack, *lines, *effects))
        text = f"def epilogue(outputs, held):\n{body}    return {returned}\n"
        self.capture.state(AbandonedGenerators).refuse()
        return GeneratedFunction("epilogue", text, self.scope.namespace)

    def _finish_writes(self) -> None:
        tensors = self.capture.tensors
        for value in tensors.rewritten:
            new = self.outputs[value] = self.scope.names.fresh(value.name)
            target = self.hold(tensors.name_of(value))
            self.rewritten.append((len(self.outputs) - 1, list(self.held.values()).index(target)))
            # A program with a backward pass makes the copy itself, among its autograd nodes.
            self._lines.append(f"if {new} is not {target}: {target}.copy_({new})")
            if leaves := self._freed_leaves(tensors.inputs[value], value):
                self._lines.append(f"{self.scope.constant(add_freed_graph)}({target}{leaves})")
        if tensors.unversioned:
            columns = zip(*tensors.unversioned, strict=True)
            arguments = ", ".join(as_tuple(list(map(self.hold, names))) for names in columns)
            put_back = _torch.unsafe_set_version_counter
            self._lines.append(f"{self.scope.constant(put_back, 'set_versions')}({arguments})")

    def hold(self, prologue_name: str) -> str:
        if prologue_name not in self.held:
            self.held[prologue_name] = self.scope.names.fresh(prologue_name)
        return self.held[prologue_name]

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> str:
        arguments = [self.build(each) for each in args]
        arguments += [f"**{{{key!r}: {self.build(each)}}}" for key, each in kwargs.items()]
        return f"{self.scope.constant(function)}({', '.join(arguments)})"

    def _assign(self, value: Any, expression: str) -> str:
        name = self.scope.names.fresh(type(value).__name__.lower())
        self._lines.append(f"{name} = {expression}")
        self._built[id(value)] = value, name
        return name

    def build(self, value: Any) -> str:
        """An expression for the object as it stands at the end of the call."""
        kind, sources = type(value), self.capture.sources
        if self._is_address(value):
            return self._address(value)
        if kind in ATOMS:
            return self.scope.constant(value)
        if kind is Unread:
            return self.hold(self.capture.guards.fetch(value.expression, "variable"))
        if kind is Value:
            return self._view(value, with_grad=True)
        if kind is SymExpr:
            return self._size(value)
        if kind is VaryingShape:
            return self._call(torch.Size, (list(value),), {})
        if kind is VaryingRange:
            return self._call(range, (value.start, value.stop, value.step), {})
        if source := sources.source(value):
            return self.hold(source.name)
        if id(value) in self._built:
            return self._built[id(value)][1]
        if kind in VARYING:
            if value.is_specialized:
                return self.scope.constant(plain(value))
            if value.size is not None:
                return self._size(value.size)
            return self.hold(value.name) if value.name else f"{self.build(value.tensor)}.item()"
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if sources.is_local_class(value) or sources.is_local_class(kind):
            raise GraphBreak("a class that the call defines outlives the call")
        if has_stable_identity(value):
            return self.scope.constant(value)
        return self._object(value)

    def _size(self, size: SymExpr) -> str:
        sizes = self.hold(self.capture.guards.sizes)
        return f"({text_of(size, {each: f'{sizes}[{each.name!r}]' for each in size.symbols})})"

    def _is_address(self, value: Any) -> bool:
        return type(value) is int and value in self.capture.sources.identity.addresses

    def _address(self, number: int) -> str:
        owner = self.capture.sources.identity.addresses[number]
        if number != id(owner):
            raise GraphBreak("the hash of an object outlives the call")
        return f"id({self.build(owner)})"

    def _tensor(self, tensor: torch.Tensor) -> str:
        tensors = self.capture.tensors
        if subclass := self.capture.subclass_rules(type(tensor)):
            return self._assign(tensor, self._call(*subclass.rebuilding(tensor)))
        base = view_chain(tensors.value(tensor))[-1]
        expression = self._new_leaf(tensor) if base in tensors.new_leaves else self._result(tensor)
        name = self._assign(tensor, expression)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._lines.append(f"{name}.grad = {self.build(tensor.grad)}")
        self._fill_attributes(tensor, name)
        return name

    def _result(self, tensor: torch.Tensor) -> str:
        tensors = self.capture.tensors
        value = tensors.value(tensor)
        self.bases[id(tensor)] = base = view_chain(value)[-1]
        self._has_graph |= tensor.grad_fn is not None
        # A view made under `no_grad` claims to require a gradient, but passes none on.
        implicit = tensor.requires_grad and not set(view_chain(value)).isdisjoint(
            tensors.implicit_detaches
        )
        if base not in tensors.inputs and (leaves := self._freed_leaves(tensor, base)):
            own, attach = self._view(base, with_grad=True), self.scope.constant(with_freed_graph)
            self._lines.append(f"{own} = {attach}({own}{leaves})")
        return self._view(value, with_grad=not implicit)

    def _new_leaf(self, tensor: torch.Tensor) -> str:
        """No result's graph can lead to it, so it outlives the call only once all are freed."""
        tensors = self.capture.tensors
        value = tensors.value(tensor)
        if value not in tensors.new_leaves or not self._passes.have_freed_all():
            reason = "a tensor that the call makes require a gradient outlives the call"
            raise Outlives(reason, view_chain(value)[-1])
        if value in tensors.frozen:  # It shares the memory of the tensor that it was made from.
            value = value.producer.args[0]  # type: ignore[union-attr]
        return f"{self._view(value, with_grad=True)}.detach().requires_grad_()"

    def _freed_leaves(self, tensor: torch.Tensor, base: Value) -> str | None:
        """The further arguments for `with_freed_graph`, if `base` has yet to be given one."""
        freed = self._passes.freed.of(tensor)
        if tensor.grad_fn is not None and not (freed and freed.is_whole):
            self._with_graphs.add(base)
        if freed is None or base in self._with_freed_graphs:
            return None
        self._with_freed_graphs.add(base)
        return ", " + ", ".join(map(self.build, self._passes.outside_tensors(freed.ends)))

    def _view(self, value: Value, *, with_grad: bool) -> str:
        """Only bases leave the trace. Views are made again here, so that they really alias."""
        tensors, node = self.capture.tensors, value.producer
        if value in tensors.inputs:
            return self.hold(tensors.name_of(value))
        if (value, with_grad) in self._views:
            return self._views[value, with_grad]
        assert node is not None
        if view_chain(value)[-1] is value:
            name = self.outputs.setdefault(value, self.scope.names.fresh(value.name))
            if value in tensors.inference:
                expression = f"{self.scope.constant(as_inference_tensor)}({name})"
            elif value in tensors.stands_for:
                share = self.scope.constant(_SharingMemory.apply, "sharing_memory")
                expression = f"{share}({name}, {self.build(tensors.stands_for[value])})"
            else:
                return name
        elif value in tensors.through_data:  # It has a version counter of its own.
            expression = f"{self._view(node.args[0], with_grad=with_grad)}.data"
        elif node.op is ops.detach and not with_grad:
            return self._view(node.args[0], with_grad=False)
        else:
            arguments = [self._view(node.args[0], with_grad=with_grad)]
            arguments += [self.build(each) for each in node.args[1:]]
            arguments += [f"{key}={self.build(each)}" for key, each in node.kwargs.items()]
            function = self.scope.constant(node.op.run, node.op.name)
            if not with_grad:
                function, arguments = self.scope.constant(view_without_grad), [function, *arguments]
            expression = f"{function}({', '.join(arguments)})"
        name = self._views[value, with_grad] = self.scope.names.fresh(value.name or "view")
        self._lines.append(f"{name} = {expression}")
        return name

    def _object(self, value: Any) -> str:
        kind = type(value)
        if is_constant(value) and kind is tuple and not any(map(self._is_address, leaves(value))):
            return (
                repr(value)
                if all(type(item) is int for item in value)
                else self.scope.constant(value)
            )
        if kind is tuple:
            return self._assign(value, as_tuple([self.build(item) for item in value]))
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            name = self._assign(value, self._call(types.CellType, (), {}))
            self._lines.append(self._call(put_cell, (value, cell_contents(value)), {}))
            return name
        if kind is contextvars.Token and (
            sets := self.capture.state(ThreadState).sets_up_to(value)
        ):
            for token, content in (pair for pair in sets if id(pair[0]) not in self._built):
                self._assign(token, self._call(type(token.var).set, (token.var, content), {}))
            return self._built[id(value)][1]
        if kind is set and (rebuild := self.capture.sets.rebuilder(value)):
            return self._assign(value, f"{self.scope.constant(rebuild, 'rebuild_set')}()")
        if (parts := self._constructor_arguments(value)) is not None:
            name = self._assign(value, self._call(*parts))
        else:
            name = self._empty_then_filled(value)
        self._fill_attributes(value, name)
        return name

    def _constructor_arguments(self, value: Any) -> tuple[Any, Any, dict[str, Any]] | None:
        """How to make an immutable object."""
        kind, base = type(value), c_base(type(value))
        if kind is slice:
            return slice, (value.start, value.stop, value.step), {}
        if kind is types.MethodType:
            return kind, (value.__func__, value.__self__), {}
        if kind is types.BuiltinFunctionType and is_constant(value.__self__):
            return getattr, (value.__self__, value.__name__), {}
        if kind is functools.partial:
            return kind, (value.func, *value.args), value.keywords
        if kind is weakref.ref:
            if value() is None:
                raise GraphBreak("a dead weak reference outlives the call")
            return kind, (value(),), {}
        if issubclass(base, tuple | frozenset):
            return base.__new__, (kind, contents(value)), {}
        if base in (int, float, str, bytes):
            return base.__new__, (kind, *base.__getnewargs__(value)), {}  # type: ignore[attr-defined]
        return None

    def _empty_then_filled(self, value: Any) -> str:
        kind, base = type(value), c_base(type(value))
        if kind is HookHandle or not (base in FILLED_LATER or issubclass(base, BaseException)):
            raise Outlives(f"a `{kind.__name__}` object that the call makes outlives it", value)
        literal = "[]" if kind is list else "{}" if kind is dict else None
        name = self._assign(value, literal or self._call(base.__new__, (kind,), {}))
        if base is defaultdict:
            self._lines.append(f"{name}.default_factory = {self.build(value.default_factory)}")
        elif base is deque:
            self._lines.append(self._call(deque.__init__, (value, (), value.maxlen), {}))
        elif issubclass(base, BaseException):
            self._lines.append(self._call(base.__init__, (value, *value.args), {}))
            self._lines.append(f"{name}.__cause__ = {self.build(value.__cause__)}")
        if not isinstance(value, dict | list | set | deque) or not (items := contents(value)):
            return name
        if kind is dict:
            pairs = ", ".join(f"{self.build(key)}: {self.build(item)}" for key, item in items)
            self._lines.append(f"{name}.update({{{pairs}}})")
        elif kind is list:
            self._lines.append(f"{name} += [{', '.join(map(self.build, items))}]")
        else:
            self._lines.append(self._call(put_contents, (value, items), {}))
        return name

    def _function(self, function: types.FunctionType) -> str:
        # The cells come first and are filled last, since one may hold the function itself.
        cells = function.__closure__ or ()
        sources = self.capture.sources
        new = [cell for cell in cells if not sources.knows(cell) and id(cell) not in self._built]
        for cell in new:
            self._assign(cell, self._call(types.CellType, (), {}))
        code, names = map(self.scope.constant, (function.__code__, function.__globals__))
        make = self.scope.constant(types.FunctionType)
        name = self._assign(function, f"{make}({code}, {names}, None, None, {self.build(cells)})")
        for cell in new:
            self._lines.append(self._call(put_cell, (cell, cell_contents(cell)), {}))
        for attribute in _FUNCTION_ATTRIBUTES:
            self._lines.append(f"{name}.{attribute} = {self.build(getattr(function, attribute))}")
        self._fill_attributes(function, name)
        return name

    def _fill_attributes(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind.__dictoffset__ and (state := visible_attributes(value)):
            pairs = ", ".join(f"{self.build(k)}: {self.build(v)}" for k, v in state.items())
            self._lines.append(f"object.__getattribute__({name}, '__dict__').update({{{pairs}}})")
        for slot in declared_slots(kind):
            if (item := attribute_or_missing(slot, value)) is not MISSING:
                setter = self.scope.constant(slot, f"{slot.__name__}_slot")
                self._lines.append(f"{setter}.__set__({name}, {self.build(item)})")
