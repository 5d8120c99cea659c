"""Runs torch's C++ on symbolic sizes.

Indexing and composite operators work out sizes and pick paths before anything is dispatched. So
they are given fake tensors whose sizes are `torch.SymInt`s over our own expressions: what they
compute stays symbolic, and what they branch on becomes a constraint.
"""

from __future__ import annotations

import math
import operator
import types
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak, is_program_error, native
from thunderlab.capture.tracing.torch_size import VaryingShape
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.ir import (
    Kind,
    SymExpr,
    TensorType,
    dense_strides,
    guard_equal,
    hint,
    hints,
    surely_at_most,
    surely_equal,
)
from thunderlab.ops.layout import channels_last_strides
from thunderlab.util.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


_BASIC_INDICES = {int, SymExpr, slice, type(None), type(...)}
# These read no size of their tensor before they dispatch, so only their numbers are disguised.
_PASS_SIZES_ON = {"view", "reshape", "expand"}
_C_FUNCTIONS = types.BuiltinFunctionType, types.MethodDescriptorType


class _Node:
    """What torch's `SymNode` protocol asks of a number. A float is always a plain one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return type(self.value) in (int, SymExpr)

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return False

    is_nested_int = is_bool

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *where: Any) -> int:
        return int(self.value)

    def guard_float(self, *where: Any) -> float:
        return float(self.value)

    int_ = guard_int

    def wrap_int(self, value: Any) -> _Node:
        return _Node(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> _Truth:
        return _Truth(lambda _: value, value)

    def clone(self) -> _Node:
        return self

    def _graph_repr(self) -> Any:
        return repr(hint(self.value))

    str = _graph_repr

    def eq(self, other: _Node) -> _Truth:
        a, b = self.value, other.value
        if self.is_float() or other.is_float():
            return self.wrap_bool(float(a) == float(b))
        is_apart = surely_at_most(a + 1, b) or surely_at_most(b + 1, a)
        known = True if surely_equal(a, b) else False if is_apart else None
        return _Truth(lambda loosely: a == b if loosely else guard_equal(a, b), known)

    def ne(self, other: _Node) -> _Truth:
        return self.eq(other).sym_not()

    def le(self, other: _Node) -> _Truth:
        a, b = self.value, other.value
        if self.is_float() or other.is_float():
            return self.wrap_bool(a <= b)
        known = True if surely_at_most(a, b) else False if surely_at_most(b + 1, a) else None
        return _Truth(lambda _: a <= b, known)

    def ge(self, other: _Node) -> _Truth:
        return other.le(self)

    def lt(self, other: _Node) -> _Truth:
        return other.le(self).sym_not()

    def gt(self, other: _Node) -> _Truth:
        return self.le(other).sym_not()


def _arithmetic(function: Callable[..., Any]) -> Callable[..., _Node]:
    return lambda *nodes: _Node(function(*(node.value for node in nodes)))


def _larger(a: int, b: int) -> int:
    """Torch takes `max(size, 1)` for strides, which do not matter in an empty tensor."""
    return a if b == 1 and hint(a) > 1 and surely_at_most(0, a) else max(a, b)


def _layout_test(strides_for: Callable[..., Any], ndim: int | None = None) -> Callable[..., _Truth]:
    def test(node: _Node, sizes: list[_Node], strides: list[_Node]) -> _Truth:
        shape, steps = (hints(each.value for each in nodes) for nodes in (sizes, strides))
        holds = ndim in (None, len(shape)) and all(
            size == 1 or step == wanted
            for size, step, wanted in zip(shape, steps, strides_for(shape, steps), strict=True)
        )
        return node.wrap_bool(holds)

    return test


_METHODS = {
    **{
        n: _arithmetic(getattr(operator, n))
        for n in ["add", "sub", "mul", "mod", "neg", "floordiv", "pow"]
    },
    **dict.fromkeys(("truediv", "float_truediv", "int_truediv"), _arithmetic(operator.truediv)),
    **dict.fromkeys(("float_pow", "pow_by_natural"), _arithmetic(operator.pow)),
    "int_floordiv": _arithmetic(operator.floordiv),
    "sym_float": _arithmetic(float),
    "ceil": _arithmetic(math.ceil),
    "floor": _arithmetic(math.floor),
    "sym_min": _arithmetic(min),
    "sym_max": _arithmetic(_larger),
    "is_contiguous": _layout_test(lambda shape, _: dense_strides(shape)),
    "is_non_overlapping_and_dense": _layout_test(dense_strides),
    **{
        f"is_channels_last_{kind}_{ndim - 2}d": _layout_test(
            lambda shape, _: channels_last_strides(shape), ndim
        )
        for kind in ("contiguous", "strides")
        for ndim in (4, 5)
    },
}
for _name, _method in _METHODS.items():
    setattr(_Node, _name, _method)


class _Truth(_Node):
    """A question that is answered only when torch branches on it. `known` needs no constraint.

    `answer(loosely=True)` is for torch's branches that take "unequal" as the general case.
    """

    def __init__(self, answer: Callable[[bool], bool], known: bool | None) -> None:
        self.value, self.known = None, known
        self.answer: Callable[[bool], bool] = answer if known is None else lambda _: known

    def is_bool(self) -> bool:
        return True

    def guard_bool(self, *where: Any) -> bool:
        return self.answer(False)

    def guard_size_oblivious(self, *where: Any) -> bool:
        return self.answer(True)

    bool_ = expect_true = guard_bool
    guard_or_false = guard_or_true = guard_size_oblivious

    def statically_known_true(self, *where: Any) -> bool:
        return self.known is True

    def sym_not(self) -> _Truth:
        known = None if self.known is None else not self.known
        return _Truth(lambda loosely: not self.answer(loosely), known)

    def sym_and(self, other: _Truth) -> _Truth:
        both = self.known, other.known
        known = False if False in both else True if all(both) else None
        return _Truth(lambda loosely: self.answer(loosely) and other.answer(loosely), known)

    def sym_or(self, other: _Truth) -> _Truth:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    def sym_ite(self, chosen: _Node, other: _Node) -> _Node:
        return chosen if self.answer(False) else other


class _FakeTensor(torch.Tensor):
    original: torch.Tensor
    kind: tuple[TensorType, bool]  # Its type, and whether it requires a gradient.
    __torch_function__ = _torch.disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a tensor that only stands for its sizes")


_LEAVES = frozenset((*TENSORS, int, float, bool, type(None), SymExpr))


def leaves_of(tree: Any) -> list[Any]:
    """What `map_leaves` would visit, in no set order, and the sequences on the way."""
    found, pending = [], [tree]
    for item in pending:
        kind = type(item)
        if kind in _LEAVES:
            found.append(item)
        elif kind is dict:
            pending += item.values()
        elif kind is slice:
            pending += item.start, item.stop, item.step
        else:
            if isinstance(item, (tuple, list)):
                pending += item
            found.append(item)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied inside its containers. One that is unchanged is kept."""
    kind = type(tree)
    if kind is slice:
        parts = tree.start, tree.stop, tree.step
        return tree if (new := map_leaves(function, parts)) is parts else slice(*new)
    if kind is dict:
        if not tree:
            return tree
        old = list(tree.values())
        return (
            tree if (new := map_leaves(function, old)) is old else dict(zip(tree, new, strict=True))
        )
    if not isinstance(tree, (tuple, list)):
        return function(tree)
    new = [function(x) if type(x) in _LEAVES else map_leaves(function, x) for x in tree]
    if all(map(operator.is_, new, tree)):
        return tree
    if kind.__module__ == "torch.return_types" or kind is list:
        return kind(new)
    return VaryingShape(new) if isinstance(tree, torch.Size) else tuple(new)


class SymbolicCalls:
    """Runs torch's code on fake tensors whose sizes are `SymInt`s, so that symbols survive it."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        # While torch's code runs on fake tensors: those made so far, by the real tensor's id.
        self.fake_tensors: dict[int, torch.Tensor] | None = None
        self.is_disguised = False  # Torch's code is running on those, or on `SymInt`s alone.
        # Making one is slow. Indexing does nothing to them, so those that it has used serve again.
        self._spare: dict[tuple[TensorType, bool], list[Any]] = defaultdict(list)

    def call(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        may_specialize: bool = True,
    ) -> Any:
        """Symbolic expressions may stand for ints, in the arguments and in the result.

        If the function needs plain sizes, they are specialized, or else it gives NotImplemented.
        """
        sizes, nodes = self.capture.sizes, self.capture.tensors.builder.nodes
        if not sizes.are_in(args, kwargs):
            return native(function, *sizes.plain(args), **sizes.plain(kwargs))
        name, fake_tensors = getattr(function, "__name__", ""), dict[int, Any]()
        only_sizes = name in _PASS_SIZES_ON and type(function) in _C_FUNCTIONS
        outer, start = (self.fake_tensors, self.is_disguised), len(nodes)
        self.fake_tensors, self.is_disguised = None if only_sizes else fake_tensors, True
        # A profiler that records shapes would ask the fake tensors for plain ones.
        if is_profiled := not outer[1] and _torch.profiler_enabled():
            _torch.enable_record_function(False)
        try:
            given, keywords = self.disguised((args, kwargs))
            return self.revealed(function(*given, **keywords))
        except GraphBreak:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            # The code needs plain sizes, or the program is wrong. Either way torch decides anew.
            if any(node.op.effect and node.op.kind is not Kind.CHECK for node in nodes[start:]):
                if is_program_error(error):
                    raise
                raise GraphBreak(f"`{function}` fails on symbolic sizes", kind="fault") from error
        finally:
            self.fake_tensors, self.is_disguised = outer
            while name == "__getitem__" and fake_tensors:
                _, used = fake_tensors.popitem()
                del used.original
                self._spare[used.kind].append(used)
            if is_profiled:
                _torch.enable_record_function(True)
        del nodes[start:]
        if not may_specialize:
            return NotImplemented
        sizes.specialize(args, kwargs)
        return native(function, *sizes.plain(args), **sizes.plain(kwargs))

    def selected(self, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        """`tensor[index]` with its symbolic positions selected, which torch would specialize."""
        parts = list(index) if type(index) is tuple else [index]
        kinds = set(map(type, parts))
        if SymExpr not in kinds or not kinds <= _BASIC_INDICES or type(tensor) not in TENSORS:
            return tensor, index
        taking = [at for at, part in enumerate(parts) if part is not None and part is not ...]
        gaps = [at for at, part in enumerate(parts) if part is ...]
        if gaps[1:] or len(taking) > tensor.ndim:
            return tensor, index
        skipped = tensor.ndim - len(taking)
        axes = {at: dim + skipped * any(gap < at for gap in gaps) for dim, at in enumerate(taking)}
        symbolic = [at for at in reversed(taking) if type(parts[at]) is SymExpr]
        if any(not -(n := tensor.shape[axes[at]]) <= hint(parts[at]) < n for at in symbolic):
            return tensor, index  # Torch words the error.
        for at in symbolic:
            tensor = self.call(torch.select, (tensor, axes[at], parts.pop(at)), {})
        return tensor, tuple(parts)

    def disguised(self, tree: Any) -> Any:
        def sym_int(size: int) -> Any:
            size = self.capture.sizes.shape_env.simplified(size)
            return torch.SymInt(_Node(size)) if type(size) is SymExpr else size

        def fake(form: TensorType, requires_grad: bool) -> Any:
            shape, strides = ([*map(sym_int, each)] for each in (form.shape, form.strides))
            made: Any = _torch.make_wrapper_subclass(
                _FakeTensor, shape, strides, 0, dtype=form.dtype, device=form.device,
                requires_grad=requires_grad,
            )  # fmt: skip
            made.kind = form, requires_grad
            return made

        def disguise(item: Any) -> Any:
            if type(item) is SymExpr:
                return sym_int(item)
            if self.fake_tensors is None or type(item) not in TENSORS:
                return item
            if not (form := self.capture.sizes.symbolic_type(item)):
                return item
            if id(item) not in self.fake_tensors:
                spare = self._spare[kind := (form, item.requires_grad)]
                made = spare.pop() if spare else fake(*kind)
                made.original, self.fake_tensors[id(item)] = item, made
            return self.fake_tensors[id(item)]

        return with_real_shapes(map_leaves(disguise, tree))

    def revealed(self, tree: Any) -> Any:
        def reveal(item: Any) -> Any:
            if type(item) is _FakeTensor:
                return item.original
            if type(item) is torch.SymBool:
                return item.node.guard_bool()
            return item.node.value if type(item) in (torch.SymInt, torch.SymFloat) else item

        return map_leaves(reveal, tree)


def with_real_shapes(tree: Any) -> Any:
    kind = type(tree)
    if kind is dict:
        return {key: with_real_shapes(item) for key, item in tree.items()}
    if kind is tuple or kind is list:
        return kind(map(with_real_shapes, tree))
    return torch.Size(tree) if kind is VaryingShape else tree
