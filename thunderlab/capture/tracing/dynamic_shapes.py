"""Which sizes are symbols, and the symbolic type of each real tensor.

A symbolic dimension is at least 1, or 0 if it comes from data. It is never taken to be 1: a
dimension that is 0 or 1 at capture stays a plain number.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import ops
from thunderlab.capture.automatic_dynamic import AutomaticDynamic
from thunderlab.capture.tracing.symbolic_calls import leaves_of, map_leaves, with_real_shapes
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.ir import (
    Kind,
    Node,
    ShapeEnv,
    SymExpr,
    TensorType,
    Unknown,
    Value,
    building_line,
    dense_strides,
    guard_equal,
    hint,
    hints,
    is_symbolic,
    map_exprs,
    symbols_in,
    text_of,
)
from thunderlab.util.generated_code import as_tuple

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

# It varies from the start, as a schedule may hold it for many steps and a step is slow to capture.
_LEARNING_RATE = re.compile(r"lr|.*param_groups\[\d+\]\['lr'\]")
_VARYING_SIZES = frozenset((SymExpr, VaryingShape))
_AXIS_NAMES = {
    1: ["size"],
    2: ["batch", "seq"],
    3: ["batch", "seq", "width"],
    4: ["batch", "heads", "length", "width"],
}
_IMAGE_AXES = ["batch", "channels", "height", "width"]


def _axis_name(tensor: torch.Tensor, axis: int, varying: set[int]) -> str:
    if tensor.ndim == 2 and axis == 1 and tensor.is_floating_point():
        return "width"
    names = _IMAGE_AXES if tensor.ndim == 4 and {2, 3} <= varying else _AXIS_NAMES.get(tensor.ndim)
    return names[axis] if names else f"size{axis}" if axis else "batch"


def _lifted_strides(
    shape: Sequence[int], strides: Sequence[int], unexplained: Callable[[int], int]
) -> tuple[int, ...]:
    """Real strides as expressions, where each is the extent of an axis that lies inside it."""
    extents, lifted = {0: 0, 1: 1}, list(strides)
    for axis in sorted(range(len(shape)), key=lambda at: (strides[at], hint(shape[at]) > 1)):
        stride = extents[strides[axis]] if strides[axis] in extents else unexplained(axis)
        lifted[axis] = extents[strides[axis]] = stride
        extents.setdefault(hint(stride * shape[axis]), stride * shape[axis])
    return tuple(lifted)


def depends_on_data(size: int) -> bool:
    return isinstance(size, SymExpr) and any(symbol.unbacked for symbol in size.symbols)


class SymbolicSizes:
    """Chooses which sizes are symbols, and keeps the shape environment of one capture."""

    def __init__(
        self, capture: Capture, automatic_dynamic: AutomaticDynamic, *, enabled: bool
    ) -> None:
        self.capture, self.automatic_dynamic = capture, automatic_dynamic
        self.enabled = enabled and automatic_dynamic.dynamic is not False
        self.shape_env = ShapeEnv(capture.stack.current_line)
        self.arguments: set[str] = set()  # The labels of the call's own arguments.
        self.carried: frozenset[int] = frozenset()  # See `breaks/carried_sizes.py`.
        self.copies: list[tuple[Value, Value]] = []  # Where eager might not copy at other sizes.
        self._inputs: dict[int, TensorType] = {}
        self._labels: Counter[str] = Counter()
        self._shared: dict[object, int] = {}
        # Equal layers ask the same. Each answer is kept with the shape environment's version.
        self._simplified: dict[tuple[TensorType, int], TensorType] = {}
        self._fitted: dict[tuple[TensorType, TensorType, bool, int], TensorType] = {}

    # Inputs

    def is_argument(self, label: str) -> bool:
        return re.split(r"[.\[]", label)[0] in self.arguments

    def number_varies(self, label: str) -> bool:
        if self.automatic_dynamic.dynamic is False:
            return False
        forecast = self.automatic_dynamic.forecast
        if _LEARNING_RATE.fullmatch(label) or label.endswith(forecast.attributes):
            return True
        return label in self.automatic_dynamic.numbers or bool(
            self.automatic_dynamic.dynamic and label in self.arguments
        )

    def symbol(self, name: str, value: int, expression: str, label: str, low: int | None) -> int:
        variable = self.capture.guards.fetch(expression, label, name)
        return self.shape_env.symbol(variable, value, label, low=low)

    def symbol_from_data(self, value: int, label: str, low: int | None) -> SymExpr:
        name = self.capture.guards.scope.names.fresh("count")
        return self.shape_env.symbol(name, value, label, low=low, unbacked=True)

    def admit(self, tensor: torch.Tensor, name: str, label: str) -> bool:
        """Whether an outside tensor gets symbolic sizes, which are then guarded here."""
        if not self.enabled or type(tensor) is not torch.Tensor or tensor.is_conj():
            return False
        self._labels[label] += 1
        key = label, self._labels[label]
        is_argument = self.is_argument(label)
        carried = self.carried if is_argument else frozenset()
        before = self.automatic_dynamic.compare(key, tensor, carried, is_argument=is_argument)
        self.automatic_dynamic.remember(key, tensor, before)
        if not tensor.numel() or not (before.varying_sizes or before.varying_strides):
            return False

        def size(axis: int) -> int:
            found = tensor.shape[axis]
            if found < 2 or axis not in before.varying_sizes:
                return found
            # Sizes that have moved in step, as those of a cache's layers do, share a symbol.
            if (alike := (axis, found, before.shape[axis])) not in self._shared:
                word, read = _axis_name(tensor, axis, before.varying_sizes), f".shape[{axis}]"
                self._shared[alike] = self.symbol(word, found, name + read, label + read, 1)
            return self._shared[alike]

        def stride(axis: int) -> int:
            found, read = tensor.stride(axis), f".stride({axis})"
            if axis not in before.varying_strides:
                return found
            if (alike := (found, before.strides[axis])) not in self._shared:
                self._shared[alike] = self.symbol("stride", found, name + read, label + read, 1)
            return self._shared[alike]

        shape = tuple(map(size, range(tensor.ndim)))
        strides = _lifted_strides(shape, tensor.stride(), stride)
        form = TensorType(shape, tensor.dtype, tensor.device, strides)
        if form.is_symbolic:
            self._inputs[id(tensor)] = form
            texts = (as_tuple([*map(text_of, each)]) for each in (shape, strides))
            condition = "{0}.shape != {1} or {0}.stride() != {2}".format(name, *texts)
            self.capture.guards.reject(condition, label, str(form), name)
        return form.is_symbolic

    # Types

    def simplified(self, tree: Any) -> Any:
        shape_env = self.shape_env
        if not shape_env.solved:
            return tree
        if type(tree) is not TensorType:
            return map_exprs(shape_env.simplified, tree)
        if (key := (tree, shape_env.version)) not in self._simplified:
            self._simplified[key] = map_exprs(shape_env.simplified, tree)
        return self._simplified[key]

    def symbolic_type(self, tensor: torch.Tensor) -> TensorType | None:
        if not self.shape_env.symbols:
            return None
        if (value := self.capture.tensors.known_value(tensor)) is not None:
            if (form := value.type) is not None and form.is_symbolic:
                form = value.type = self.simplified(form)
        else:
            form = self.simplified(self._inputs.get(id(tensor)))
        return form if form is not None and form.is_symbolic else None

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return self.symbolic_type(tensor) or TensorType.of(tensor)

    def _forms_in(self, trees: Any) -> list[Any]:
        found: list[Any] = []
        for item in leaves_of(trees) if self.shape_env.symbols else ():
            if type(item) in TENSORS:
                if (form := self.symbolic_type(item)) is not None:
                    found.append(form)
            elif type(item) is SymExpr and is_symbolic(size := self.shape_env.simplified(item)):
                found.append(size)
        return found

    def are_in(self, *trees: Any) -> bool:
        """Whether these tensors and numbers hold any symbol."""
        return bool(self._forms_in(trees))

    def plain(self, tree: Any) -> Any:
        """With the number that each expression is in this call."""
        if not self.shape_env.symbols or _VARYING_SIZES.isdisjoint(map(type, leaves_of(tree))):
            return tree
        return with_real_shapes(map_leaves(hint, tree))

    def specialize(self, *trees: Any) -> None:
        """Specialise on all the symbols in these tensors and numbers."""
        for symbol in symbols_in(self._forms_in(trees)):
            int(SymExpr({(symbol,): 1}))

    def exclude_one(self, shape: Iterable[int]) -> None:
        for size in shape:
            guard_equal(size, 1)

    def exclude_views(self, source: Value, copy: Value) -> None:
        """Keep to sizes at which eager has to copy too."""
        self.exclude_one(source.shape)
        steps = [pair for pair in zip(source.shape, source.strides, strict=True) if pair[0] != 1]
        for (_, outer), (size, inner) in itertools.pairwise([*steps, (1, 1)]):
            guard_equal(outer, size * inner)
        if source.shape != copy.shape:  # A view needs the dimensions to end at the same places.
            for old, new in itertools.product(range(1, source.ndim), range(1, copy.ndim)):
                guard_equal(math.prod(source.shape[old:]), math.prod(copy.shape[new:]))

    def fitted(self, expected: TensorType, real: torch.Tensor) -> TensorType:
        """The type of a result whose shape the table has worked out."""
        key = expected, TensorType.of(real), real.is_conj(), self.shape_env.version
        if key not in self._fitted:
            self._fitted[key] = self._fit(expected, real)
        return self._fitted[key]

    def _fit(self, expected: TensorType, real: torch.Tensor) -> TensorType:
        for size in expected.shape:
            if is_symbolic(size) and hint(size) < 2:
                int(size)
            elif is_symbolic(size):
                self.shape_env.is_not_negative(size - (not depends_on_data(size)))
        expected = self.simplified(expected)
        if not expected.is_symbolic:
            return TensorType.of(real)
        if real.is_conj():
            self.specialize(expected.shape, expected.strides)
        if hints(expected.strides) == real.stride() or not real.numel():
            return expected  # type: ignore[no-any-return]

        def unexplained(axis: int) -> int:
            stride = expected.strides[axis]
            if hint(stride) != real.stride(axis) and real.shape[axis] > 1:
                self.specialize(expected.shape, expected.strides)
            return stride if hint(stride) == real.stride(axis) else real.stride(axis)  # type: ignore[no-any-return]

        strides = _lifted_strides(expected.shape, real.stride(), unexplained)
        return self.simplified(TensorType(expected.shape, real.dtype, real.device, strides))  # type: ignore[no-any-return]

    def like(self, shape: Sequence[int], real: torch.Tensor) -> TensorType:
        dense = dense_strides(shape, real.stride())
        return self.fitted(TensorType(tuple(shape), real.dtype, real.device, dense), real)

    def checked_result(
        self, value: Value, real: torch.Tensor, name: str, arguments: Any, data_axis: int | None
    ) -> Value:
        """Guess the shape that an unknown operator gives, and have the trace check the guess.

        A size that depends on data, or that no argument explains, becomes a symbol of its own.
        """
        line = self.capture.stack.current_line()
        where = f" at {line.place}" if line else ""
        label = f"the shape of the result of {name}{where}"
        unknown = set(self.automatic_dynamic.results.get(label, ()))
        if data_axis is not None and self.automatic_dynamic.data_varies:
            unknown.add(data_axis)
        shapes, numbers = [], []

        def note(item: Any) -> Any:
            if type(item) in TENSORS:
                shapes.append(self.type_of(item).shape)
            elif type(item) in (int, SymExpr):
                numbers.append(self.simplified(item))
            return item

        map_leaves(note, arguments)
        others = sorted([n for shape in shapes for n in shape] + numbers, key=is_symbolic)[::-1]
        shape: list[int] = []
        expected: list[Any] = []
        for axis, size in enumerate(real.shape):
            aligned = [each[axis] for each in shapes if len(each) == real.ndim]
            guess = next((n for n in (*aligned, *others) if hint(n) == size), None)
            is_open = guess is None and axis != data_axis and any(map(is_symbolic, others))
            if self.enabled and size > 1 and (axis in unknown or is_open):
                shape.append(self.symbol_from_data(size, f"axis {axis} of {label}", 0))
                expected.append(Unknown(shape[-1]))
            else:
                shape.append(size if guess is None or axis == data_axis else guess)
                expected.append(shape[-1])
        value.type = self.like(shape, real)
        return ops.state.check_shape(value, tuple(expected), label)

    # The end

    def finish(self, nodes: Sequence[Node], inputs: Iterable[Value], outputs: list[Value]) -> None:
        """Put the solved symbols into the trace, which nothing else has seen yet."""

        def base(value: Value) -> Value:
            while value.producer is not None and value.producer.op.kind is Kind.VIEW:
                value = value.producer.args[0]
            return value

        for traced in [node.kwargs["traced"] for node in nodes if "traced" in node.kwargs]:
            nodes, inputs = (*nodes, *traced.nodes), (*inputs, *traced.inputs)
        written = {base(node.args[0]) for node in nodes if node.op is ops.state.WRITE}
        visible = {*inputs, *outputs}
        for copy, source in self.copies:
            pair = {base(copy), base(source)}
            if pair & written or pair <= visible:
                self.exclude_views(source, copy)
        for node in nodes if self.shape_env.solved else ():
            node.args, node.kwargs = self.simplified((node.args, node.kwargs))
        for value in (*inputs, *(value for node in nodes for value in node.outputs)):
            value.type = self.simplified(value.type)
        self.shape_env.close(building_line)
