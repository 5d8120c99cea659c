"""The trace under construction, and which of its values each real tensor stands for."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.thread_modes import AUTOGRAD_KEYS, exclude_autograd
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.ir import (
    CAPTURED,
    Builder,
    Kind,
    Node,
    Trace,
    Value,
    emit,
    rewrite,
    symbols_in,
    text_of,
)
from thunderlab.ops.differentiation import takes_gradients
from thunderlab.util.extents import Overlaps, element_span, overlapping, span, windows_overlap
from thunderlab.util.generated_code import as_tuple

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture
    from thunderlab.capture.tracing.inference_blocks import OpenBlock

_MAX_POSITIONS = 4096
_SHARED_MEMORY = "the program writes differentiably to inputs that share memory"


def require_ordinary(tensor: torch.Tensor) -> None:
    kind = None
    if type(tensor) not in TENSORS:
        kind = f"`{type(tensor).__name__}`, a tensor subclass"
    elif tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "sparse, nested or quantized tensor"
    elif tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor():
        kind = "tensor whose memory does not hold its values"
    elif not _torch.has_storage(tensor):
        kind = "tensor without storage"
    if kind is not None:
        raise GraphBreak(f"the program uses a {kind}", "Only dense, plain tensors are compiled.")


def view_chain(value: Value) -> list[Value]:
    """The value, the one that it is a view of, and so on to the base."""
    chain = [value]
    while (node := chain[-1].producer) is not None and node.op.kind is Kind.VIEW:
        chain.append(node.args[0])
    return chain


class _Paused:
    """Not a generator, which an interrupt could leave to restore the tracer's state much later."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __enter__(self) -> None:
        self._tensors.nesting += 1
        self._excluded = _torch.dispatch_tls_local_exclude_set()
        count = _torch.len_torch_dispatch_stack()
        self._modes = [_torch.pop_torch_dispatch_stack(None) for _ in range(count)]
        exclude_autograd(self._tensors.excluded_in_eager)

    def __exit__(self, *error: object) -> None:
        exclude_autograd(self._excluded)
        for mode in reversed(self._modes):
            _torch.push_on_torch_dispatch_stack(mode)
        self._tensors.nesting -= 1


class Tensors:
    """Holds the trace's builder and inputs, and maps each real tensor to its value."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.builder = Builder()
        self.operators_seen = 0
        self.grad_mode_uses = 0  # How often the program has read or set the gradient mode.
        self.inference_blocks: list[OpenBlock] = []  # Those that the call has open.
        self.nesting = 0  # Dispatches and pauses under way. Tracing is switched off outside them.
        self.have_changed = False  # An input has been written to, or a generator drawn from.
        self.has_draws = self.has_custom_operators = False
        self.has_communicated = False  # From then on, the program cannot be run a second time.
        self.inputs: dict[Value, Any] = {}  # The real tensor, generator or None for a box.
        self.input_names: list[str] = []
        self.outside_nodes: dict[Any, Value] = {}  # Where the inputs' own autograd graphs begin.
        self.differentiable: set[Value] = set()  # The bases that require a gradient.
        self.frozen: set[Value] = set()  # Aliased in a way that the trace does not show.
        self.blank: set[Value] = set()  # Made by `empty`, and not yet written.
        self.new_leaves: set[Value] = set()
        self.toggled: set[Value] = set()  # The leaves whose `requires_grad` the call has changed.
        self.inference: set[Value] = set()  # Made inside the call's own `inference_mode` block.
        self.stands_for: dict[Value, Value] = {}  # A custom function's result, and what it aliases.
        self.implicit_detaches: set[Value] = set()
        self.rewritten: dict[Value, None] = {}  # The inputs that get a differentiable write.
        self.through_data: set[Value] = set()  # What `.data` gave.
        self.kept_for_backward: set[Value] = set()  # The bases that eager's autograd saves.
        self.versions: dict[Value, int | None] = {}  # Of the written inputs, before the call.
        self.unversioned: list[tuple[str, str]] = []  # The prologue's names: tensor and version.
        # Weak, so that capture needs no more memory than eager does.
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._unused: dict[int, tuple[str, str]] = {}
        # Small written integer inputs as they were. A replay needs a cache's earlier position.
        self.positions: dict[Value, torch.Tensor] = {}
        self._twins: dict[int, torch.Tensor] = {}
        self.excluded_in_eager = _torch.dispatch_tls_local_exclude_set() & AUTOGRAD_KEYS

    def admit(self, tensor: torch.Tensor, name: str, label: str) -> None:
        """A tensor from outside. It becomes an input when an operation first uses it."""
        if subclass := self.capture.subclass_rules(type(tensor)):
            subclass.admit(tensor, name, label)
            return
        require_ordinary(tensor)
        if self.rewritten and any(tensor._base is self.inputs[each] for each in self.rewritten):
            raise GraphBreak(_SHARED_MEMORY)
        if self.capture.sizes.admit(tensor, name, label):
            self.capture.guards.is_of_kind(name, tensor)
        else:
            self.capture.guards.is_like(name, tensor, label)
        self._unused[id(tensor)] = name, label

    def rename(self, tensor: torch.Tensor, label: str) -> None:
        """Unless it is an input already."""
        if id(tensor) in self._unused:
            self._unused[id(tensor)] = self._unused[id(tensor)][0], label

    def add_input(self, real: Any, name: str, label: str) -> Value:
        is_tensor = isinstance(real, torch.Tensor)
        form = self.capture.sizes.type_of(real) if is_tensor else None
        value = Value(form, self.capture.guards.keys.without(label).removeprefix("self."))
        value.is_parameter = type(real) is torch.nn.Parameter
        self.inputs[value] = real
        for each in (real, real._base) if is_tensor else ():
            if each is not None and each.grad_fn is not None:
                self.outside_nodes[each.grad_fn] = value
        self.input_names.append(name)
        return value

    def add_box(self, function: Callable[..., Any], *args: Any) -> Value:
        """A trace input that the epilogue fills with `function`, bound to the rebuilt `args`."""
        guards = self.capture.guards
        name = guards.fetch(f"{guards.scope.constant(ops.state.Box)}()", "box")
        self.capture.side_effects.boxes.append((name, (function, *args)))
        return self.add_input(None, name, "box")

    def guard_base_of(self, tensor: torch.Tensor, fact: str) -> None:
        """Guard a fact about the outside tensor, if any, that this one is or is a view of."""
        value = self.known_value(tensor)
        real = tensor if value is None else self.inputs.get(view_chain(value)[-1])
        if real is not None and (source := self.capture.sources.source(real)):
            base = None if value is None else view_chain(value)[-1]
            if base in (self.versions if fact == "_version" else self.rewritten):
                raise GraphBreak(f"the program reads `{fact}` of a tensor that it has written to")
            found = getattr(real, fact.removesuffix("()"))
            found = found() if fact.endswith("()") else found
            self.capture.sources.read(found, f"{source.name}.{fact}", f"{source.label}.{fact}")

    def known_value(self, tensor: Any) -> Value | None:
        reference, value = self._values.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def alive(self) -> list[torch.Tensor]:
        """The real tensors that stand for a value and still exist."""
        found = (reference() for reference, _ in self._values.values())
        return [tensor for tensor in found if tensor is not None]

    def value(self, tensor: torch.Tensor) -> Value:
        value = self.known_value(tensor)
        if value is None:
            if id(tensor) not in self._unused:
                raise GraphBreak("a tensor comes from C code that the dispatcher does not see")
            value = self.add_input(tensor, *self._unused[id(tensor)])
            self.bind(tensor, value)
        return value

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        if len(self.builder.nodes) > (most := self.capture.max_nodes):
            reason = f"the trace is longer than {most:,} operations"
            self.capture.breaks.stop(GraphBreak(reason, kind="limit"))
        self._values[id(tensor)] = weakref.ref(tensor), value
        if tensor.requires_grad and view_chain(value)[-1] is value:
            self.differentiable.add(value)
        if self.inference_blocks and tensor.is_inference():
            self.inference.add(value)

    def real_tensors(self, values: list[Value]) -> list[torch.Tensor | None]:
        """The tensor that stands for each value, if one is still alive."""
        alive = {value: reference() for reference, value in self._values.values()}
        alive |= dict.fromkeys(self.rewritten)  # The program's results for these are copies.
        return list(map(alive.get, values))

    def operand(self, tensor: torch.Tensor) -> Value:
        """The tensor as an operation sees it. A trace has no grad mode, so `no_grad` detaches."""
        value = self.value(tensor)
        value.type = self.capture.sizes.simplified(value.type)
        is_cut_off = not torch.is_grad_enabled() if tensor.requires_grad else value in self.toggled
        if not is_cut_off:
            return value
        detached: Value = emit(ops.detach, (value,), value.type)
        self.implicit_detaches.add(detached)
        return detached

    def dispatch_keys(self, *, with_autograd: bool) -> Any:
        """A guard under which operators do, or do not, pass through autograd."""
        excluded = _torch.dispatch_tls_local_exclude_set() - AUTOGRAD_KEYS
        excluded = excluded | (self.excluded_in_eager if with_autograd else AUTOGRAD_KEYS)
        included = _torch.dispatch_tls_local_include_set()
        return _torch.ForceDispatchKeyGuard(included, excluded)

    def paused(self) -> _Paused:
        """Inside it, torch runs as eager does, unrecorded."""
        return _Paused(self)

    def close_inference_blocks(self, keep: int = 0) -> None:
        while len(self.inference_blocks) > keep:
            block = self.inference_blocks.pop()
            self.excluded_in_eager = block.excluded_in_eager
            block.guard.__exit__(None, None, None)

    def note_draw(self, *, is_custom: bool = False) -> None:
        """Nothing says what a custom operator does, so it counts as a draw too."""
        self.have_changed = self.has_draws = True
        self.has_custom_operators |= is_custom

    def check_contents(self, tensor: torch.Tensor) -> Any:
        """`tensor.tolist()`, which the compiled program will check."""
        self.capture.breaks.before_check([tensor])
        self.capture.origins.update()
        with self.paused():
            found = tensor.tolist()
        value = self.value(tensor)
        self.capture.guards.keys.has_read_numbers |= tensor.dtype is not torch.bool
        ops.state.check_value(value, found, self.capture.origins.describe_read(value))
        return found

    def before_write(self, tensor: torch.Tensor, *, tracked: bool) -> None:
        chain = view_chain(self.value(tensor))
        base = chain[-1]
        if base in self.frozen:
            raise GraphBreak("the program writes to a tensor that autograd treats specially")
        if tracked and any(v.producer and v.producer.op is ops.detach for v in chain):
            raise GraphBreak("the program writes a differentiable value to a detached tensor")
        if base in self.kept_for_backward and not self.through_data.isdisjoint(chain):
            raise GraphBreak("the program writes through `.data` to what backward will read")
        with self.paused():
            has_overlapping_windows = windows_overlap(tensor)
        if has_overlapping_windows:
            raise GraphBreak("the program writes to a view whose windows overlap")
        if base not in self.inputs:
            return
        real, effects = self.inputs[base], self.capture.side_effects
        # Torch refuses to track a write to a leaf.
        if is_rewritten := tracked and not (real.is_leaf and real.requires_grad):
            if span(real) != real.nbytes or real.is_inference():
                raise GraphBreak(
                    f"the program writes a differentiable value into `{base.name}`, "
                    "a strided or inference tensor from outside",
                    "Use the out-of-place form of the operation, or clone the tensor first.",
                )
            if self.capture.sources.c_attribute(real, "retains_grad"):
                raise GraphBreak(f"the program writes to `{base.name}`, whose gradient is kept")
            if any(each.args[:1] and each.args[0] is real for each in effects.deferred):
                raise GraphBreak(f"the program writes to `{base.name}`, which it has given a hook")
        if base not in self.versions and _torch.debug_has_internal_overlap(real) == 1:
            raise GraphBreak(f"the program writes to `{base.name}`, which overlaps itself")
        effects.permit()
        if is_rewritten:
            self.keep_as_given(real)
            self.rewritten[base] = None
        if base not in self.versions:
            self.versions[base] = None if real.is_inference() else real._version
            self.have_changed = True
            with self.paused():
                if self.capture.earlier is not None:
                    self.capture.earlier.keep_tensor(real)
                if real.dtype in (torch.int32, torch.int64) and real.numel() <= _MAX_POSITIONS:
                    self.positions[base] = real.clone()

    def keep_as_given(self, tensor: torch.Tensor) -> None:
        """The call is about to change an input's layout or its place in autograd's graph."""
        if id(tensor) not in self._twins:
            with self.paused():
                twin = _torch.make_subclass(type(tensor), tensor.detach(), tensor.requires_grad)
            self._twins[id(tensor)] = twin
            self.capture.guards.keep_as_it_is(tensor, twin)

    def as_given(self) -> dict[Value, Any]:
        """The inputs, each with the layout and `requires_grad` that it came with."""
        return {value: self._twins.get(id(real), real) for value, real in self.inputs.items()}

    def write(self, tensor: torch.Tensor, source: Value) -> None:
        target = self.value(tensor)
        tracked = torch.is_grad_enabled() and tensor.requires_grad
        ops.state.write(target, source, tracked)
        self.blank.discard(view_chain(target)[-1])
        if tracked:
            self.differentiable.add(view_chain(target)[-1])

    def name_of(self, value: Value) -> str:
        """An input's name in the prologue."""
        return self.input_names[list(self.inputs).index(value)]

    def keep_versions(self) -> None:
        """Autograd does not count a write through `.data`, or to a normalisation's statistics."""
        self.unversioned.clear()
        names = dict(zip(self.inputs, self.input_names, strict=True))
        for value, version in self.versions.items():
            if version is not None and self.inputs[value]._version == version:
                counter = self.capture.guards.fetch(f"{names[value]}._version", "version")
                self.unversioned.append((names[value], counter))

    def input_expressions(self) -> list[str]:
        """The backward pass may read what a rewritten input held, so the trace gets a copy."""
        pairs = zip(self.inputs, self.input_names, strict=True)
        return [f"{name}.clone()" if value in self.rewritten else name for value, name in pairs]

    def finish_sizes(self, outputs: list[Value]) -> None:
        self.capture.sizes.finish(self.builder.nodes, self.inputs, outputs)
        has_symbols = self.capture.sizes.shape_env.symbols
        if has_symbols and symbols_in(list(self.inputs), self.builder.nodes):
            self.add_input(None, self.capture.guards.sizes, "sizes")

    def finish(self, name: str, outputs: list[Value]) -> Trace:
        given = {value: Value(value.type, value.name) for value in self.rewritten}
        copies = [Node(ops.clone, (old,), {}, [new]) for new, old in given.items()]
        inputs = tuple(given.get(value, value) for value in self.inputs)
        trace = Trace(name, inputs, (*copies, *self.builder.nodes), tuple(outputs), CAPTURED)
        is_inference = self.differentiable.isdisjoint(outputs) and not takes_gradients(trace)
        return self.without_implicit_detaches(trace) if is_inference else trace

    def without_implicit_detaches(self, trace: Trace) -> Trace:
        if not self.implicit_detaches:
            return trace
        unneeded = {value.producer.id for value in self.implicit_detaches}  # type: ignore[union-attr]
        rule = lambda node: node.args[0] if node.id in unneeded else None  # noqa: E731
        bare = rewrite(trace, {ops.detach: rule}, name=CAPTURED, drop_dead=False)
        return Trace(trace.name, bare.inputs, bare.nodes, bare.outputs, CAPTURED)

    def guard_overlaps(self) -> Overlaps:
        """Which inputs share memory matters once one is written. Offsets come back in elements."""
        writes = (node for node in self.builder.nodes if node.op is ops.state.WRITE)
        bases = {view_chain(node.args[0])[-1] for node in writes}
        positions = [at for at, value in enumerate(self.inputs) if value.type is not None]
        values = [value for value in self.inputs if value.type is not None]
        written = frozenset(at for at, value in enumerate(values) if value in bases)
        if not written or len(values) < 2:
            return ()
        given, guards = self.as_given(), self.capture.guards
        tensors = [given[value] for value in values]
        spans = tuple(map(span, tensors))
        groups = overlapping(tensors, spans, written)
        self.capture.sizes.specialize([tensors[at] for group in groups for at, _ in group])
        find, *facts = map(guards.scope.constant, (overlapping, spans, written))
        if self.capture.sizes.are_in(tensors):
            lengths = [
                element_span(value.shape, value.strides) * value.dtype.itemsize
                if value.tensor_type.is_symbolic
                else known
                for value, known in zip(values, spans, strict=True)
            ]
            facts[0] = as_tuple(list(map(text_of, lengths)))
        names = as_tuple([self.input_names[at] for at in positions])
        guards.equals(
            f"{find}({names}, {', '.join(facts)})", groups, "the inputs that share memory"
        )
        overlaps = []
        for group in groups:
            if any(values[at] in self.rewritten for at, _ in group):
                raise GraphBreak(_SHARED_MEMORY)
            dtype, *others = {values[at].dtype for at, _ in group}
            if others or any(offset % dtype.itemsize for _, offset in group):
                raise GraphBreak("the program writes to memory that it also views as another dtype")
            overlaps.append(
                tuple((positions[at], offset // dtype.itemsize) for at, offset in group)
            )
        return tuple(overlaps)
