"""The trace under construction, and which of its values each real tensor stands for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab._torch import disable_current_modes
from thunderlab.capture.effects.shadows import SHARED_MEMORY, NeedsShadows
from thunderlab.capture.fallback import GraphBreak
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
from thunderlab.util.extents import Overlaps, element_span, overlapping, span, windows_overlap
from thunderlab.util.generated_code import as_tuple

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_Key, _Keys = _torch.DispatchKey, _torch.DispatchKeySet
AUTOGRAD_KEYS = (
    _Keys(_Key.AutogradFunctionality)  # type: ignore[attr-defined]
    | _Keys(_Key.AutogradOther)
    | _Keys(_Key.AutogradNestedTensor)
    | _Keys(_Key.ADInplaceOrView)  # type: ignore[attr-defined]
)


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


def _restore(tensor: torch.Tensor, saved: torch.Tensor, layout: Any, version: int | None) -> None:
    with torch.no_grad():
        if (tensor.shape, tensor.stride(), tensor.storage_offset()) != layout:
            tensor.as_strided_(*layout)
        tensor.detach().copy_(saved)
    if version is not None:
        _torch.unsafe_set_version_counter((tensor,), (version,))


class Tensors:
    """Holds the trace's builder and inputs, and maps each real tensor to its value."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.builder = Builder()
        self.operators_seen = 0
        self.inference_blocks: list[tuple[Any, Any]] = []  # Those that the call has open.
        self.inputs: dict[Value, Any] = {}  # The real tensor, generator or None for a box.
        self.input_names: list[str] = []
        self.differentiable: set[Value] = set()  # The bases that require a gradient.
        self.frozen: set[Value] = set()  # Aliased in a way that the trace does not show.
        self.blank: set[Value] = set()  # Made by `empty`, and not yet written.
        self.new_leaves: set[Value] = set()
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
        self.excluded_in_eager = _torch.dispatch_tls_local_exclude_set() & AUTOGRAD_KEYS

    def admit(self, tensor: torch.Tensor, name: str, label: str) -> None:
        """A tensor from outside. It becomes an input when an operation first uses it."""
        if subclass := self.capture.subclass_rules(type(tensor)):
            subclass.admit(tensor, name, label)
            return
        require_ordinary(tensor)
        if self.capture.shadows:
            self.capture.shadows.admit(tensor)
        if self.capture.sizes.admit(tensor, name, label):
            self.capture.guards.is_of_kind(name, tensor)
        else:
            self.capture.guards.is_like(name, tensor, label)
        self._unused[id(tensor)] = name, label

    def add_input(self, real: Any, name: str, label: str) -> Value:
        is_tensor = isinstance(real, torch.Tensor)
        form = self.capture.sizes.type_of(real) if is_tensor else None
        value = Value(form, self.capture.guards.keys.without(label).removeprefix("self."))
        value.is_parameter = type(real) is torch.nn.Parameter
        self.inputs[value] = real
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
            if self.capture.shadows and not fact.endswith("()"):
                self.capture.shadows.refuse(real, f"reads `{fact}` of a tensor")
            found = getattr(real, fact.removesuffix("()"))
            found = found() if fact.endswith("()") else found
            self.capture.sources.read(found, f"{source.name}.{fact}", f"{source.label}.{fact}")

    def known_value(self, tensor: Any) -> Value | None:
        reference, value = self._values.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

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
            raise GraphBreak(f"the trace is longer than {most:,} operations", kind="limit")
        self._values[id(tensor)] = weakref.ref(tensor), value
        if tensor.requires_grad and view_chain(value)[-1] is value:
            self.differentiable.add(value)
        if self.inference_blocks and tensor.is_inference():
            self.inference.add(value)

    def real_tensors(self, values: list[Value]) -> list[torch.Tensor | None]:
        """The tensor that stands for each value, if one is still alive."""
        alive = {value: reference() for reference, value in self._values.values()}
        alive |= dict.fromkeys(self.rewritten)  # These are about to be put back.
        return [None if (real := alive.get(value)) is None else real.detach() for value in values]

    def operand(self, tensor: torch.Tensor) -> Value:
        """The tensor as an operation sees it. A trace has no grad mode, so `no_grad` detaches."""
        value = self.value(tensor)
        value.type = self.capture.sizes.simplified(value.type)
        if torch.is_grad_enabled() or not tensor.requires_grad:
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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run torch as eager does, unrecorded."""
        with disable_current_modes(), self.dispatch_keys(with_autograd=True):
            yield

    def check_contents(self, tensor: torch.Tensor) -> Any:
        """`tensor.tolist()`, which the compiled program will check."""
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
        real = self.inputs[base]
        if tracked and not (real.is_leaf and real.requires_grad):  # Torch refuses the other case.
            if span(real) != real.nbytes or real.is_inference():
                raise GraphBreak(
                    f"the program writes a differentiable value into `{base.name}`, "
                    "a strided or inference tensor from outside",
                    "Use the out-of-place form of the operation, or clone the tensor first.",
                )
            if self.capture.shadows is None:
                raise self.capture.breaks.note(NeedsShadows())
            if self.capture.sources.c_attribute(real, "retains_grad"):
                raise GraphBreak(f"the program writes to `{base.name}`, whose gradient is kept")
            self.rewritten[base] = None
        if base not in self.versions:
            if _torch.debug_has_internal_overlap(real) == 1:
                raise GraphBreak(f"the program writes to `{base.name}`, which overlaps itself")
            layout = real.shape, real.stride(), real.storage_offset()
            version = self.versions[base] = None if real.is_inference() else real._version
            with self.dispatch_keys(with_autograd=True):
                saved = real.detach().clone()
            self.capture.side_effects.on_undo(_restore, real, saved, layout, version)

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
        if self.capture.shadows:  # They count for themselves.
            return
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
        if self.implicit_detaches and self.differentiable.isdisjoint(outputs):
            unneeded = {value.producer.id for value in self.implicit_detaches}  # type: ignore[union-attr]
            rule = lambda node: node.args[0] if node.id in unneeded else None  # noqa: E731
            bare = rewrite(trace, {ops.detach: rule}, name=CAPTURED, drop_dead=False)
            trace = Trace(name, bare.inputs, bare.nodes, bare.outputs, CAPTURED)
        return trace

    def guard_overlaps(self) -> Overlaps:
        """Which inputs share memory matters once one is written. Offsets come back in elements."""
        writes = (node for node in self.builder.nodes if node.op is ops.state.WRITE)
        bases = {view_chain(node.args[0])[-1] for node in writes}
        positions = [at for at, value in enumerate(self.inputs) if value.type is not None]
        values = [value for value in self.inputs if value.type is not None]
        written = frozenset(at for at, value in enumerate(values) if value in bases)
        if not written or len(values) < 2:
            return ()
        tensors, guards = [self.inputs[value] for value in values], self.capture.guards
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
                raise GraphBreak(SHARED_MEMORY)
            dtype, *others = {values[at].dtype for at, _ in group}
            if others or any(offset % dtype.itemsize for _, offset in group):
                raise GraphBreak("the program writes to memory that it also views as another dtype")
            overlaps.append(
                tuple((positions[at], offset // dtype.itemsize) for at, offset in group)
            )
        return tuple(overlaps)
