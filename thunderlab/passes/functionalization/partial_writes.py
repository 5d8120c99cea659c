"""Writes to part of a large tensor, in a pure form that `reinplace.py` can make in place again.

As `slice_scatter`, such a write would be fused into a copy of the whole tensor.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Trace, Value, emit
from thunderlab.ops.state import WRITE
from thunderlab.passes.aliasing import Owners, fresh_type
from thunderlab.passes.functionalization.in_place_writes import WINDOW_VIEWS, updates
from thunderlab.passes.liveness import bytes_of

_aten = torch.ops.aten
# Each view is a function and its arguments after the tensor.
Views = Sequence[tuple[Callable[..., torch.Tensor], tuple[Any, ...]]]

_LARGE_INPUT = 1 << 20
# A tensor of the call's own that is filled piece by piece. A few pieces are faster as one kernel.
_LARGE_BUFFER, _MANY_PIECES = 16 << 20, 4

# The operators that write at indices, by how they take them.
AT_INDICES = (_aten.index_put_.default,)
AT_ROWS = (_aten.embedding_renorm_.default,)
AT_SLICES = (
    _aten.index_copy_.default, _aten.index_add_.default, _aten.index_reduce_.default,
    _aten.index_fill_.int_Scalar, _aten.index_fill_.int_Tensor,
)  # fmt: skip
AT_ELEMENTS = (
    _aten.scatter_.src, _aten.scatter_.value, _aten.scatter_add_.default, _aten.scatter_reduce_.two,
)  # fmt: skip
_INDEXED = frozenset((*AT_INDICES, *AT_ROWS, *AT_SLICES, *AT_ELEMENTS))
# These cannot fail halfway, and neither can those that torch calls pointwise, on floats.
_FILLING = frozenset((
    "addbmm_", "addmm_", "addmv_", "addr_", "baddbmm_", "bernoulli_", "cauchy_", "cumprod_",
    "cumsum_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "renorm_",
    "tril_", "triu_", "uniform_",
))  # fmt: skip


def window_of(tensor: torch.Tensor, views: Views) -> torch.Tensor:
    for view, args in views:
        tensor = view(tensor, *args)
    return tensor


def _updated(
    base: torch.Tensor, strides: tuple[int, ...], views: Views, update: Any, *args: Any, **kw: Any
) -> torch.Tensor:
    result = base.new_empty_strided(base.shape, strides).copy_(base)
    update(window_of(result, views), *args, **kw)
    return result


UPDATED = Operator("updated", Kind.OPAQUE, _updated, may_raise=True)


def updated(
    old: Value, window: Value, update: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Value:
    """A copy of `old` after `update(window, *args)`. `window` is a view in the captured trace."""
    base, views = _views_behind(window)
    form = fresh_type(base)
    arguments = (old, form.strides, views, update, *args)
    return emit(UPDATED, arguments, form, kwargs)  # type: ignore[no-any-return]


class PartialWrites:
    """Sorts such writes of a captured trace, but for those that are `settled` already.

    `updates` maps those that become `updated` to the indexing node that each absorbs, if any.
    `last` holds the writes to a window of an input that nothing reads afterwards, which can wait.
    """

    def __init__(
        self,
        trace: Trace,
        shared: Container[Value],
        settled: Container[Node],
        *,
        is_inference: bool,
    ) -> None:
        self.updates: dict[Node, Node | None] = {}
        self.last: set[Node] = set()
        writes = [node for node in trace.nodes if node.op is WRITE]
        if not writes:
            return
        owners, users, inputs = Owners(trace.nodes), trace.users(), set(trace.inputs)
        counts = Counter(owners[node.args[0]] for node in writes)
        last_readers: dict[Value, Node | None] = {
            owners[x]: n for n in trace.nodes if n.op.kind is not Kind.VIEW for x in n.inputs
        }
        last_readers.update((owners[x], None) for x in trace.outputs if x is not None)
        for node in writes:
            target, source, tracked = node.args
            base = owners[target]
            if base in inputs:
                is_large = bytes_of(base) >= _LARGE_INPUT
            else:
                is_filled = counts[base] >= _MANY_PIECES and is_inference
                is_large = is_filled and bytes_of(base) >= _LARGE_BUFFER
            if tracked or not is_large or base in shared or node in settled:
                continue
            if _views_behind(target)[0] is not base:
                continue
            update = source.producer
            if (
                update is not None
                and getattr(update.op, "overload", None) in _INDEXED
                and users[source] == [node]
                and source not in trace.outputs
                and updates(update, target, owners)
            ):
                self.updates[node] = update
            elif bytes_of(target) == bytes_of(base):
                continue
            elif counts[base] == 1 and last_readers[base] is node and is_inference:
                self.last.add(node)
            elif 2 * bytes_of(target) <= bytes_of(base):
                self.updates[node] = None


def closing_writes(trace: Trace, shared: Container[Value]) -> dict[Node, Node | None]:
    """Writes by opaque operators stay in place if the trace ends in them, and has no others."""
    steps = [node for node in trace.nodes if node.op.kind is not Kind.VIEW]
    writes = [node for node in steps if node.op is WRITE]
    last = steps[-2 * len(writes) :]
    if not writes or last[1::2] != writes:
        return {}
    bases = {_views_behind(write.args[0])[0] for write in writes}
    are_apart = len(bases) == len(writes) and not any(base in shared for base in bases)
    if not (are_apart and bases <= set(trace.inputs)) or sum(map(bytes_of, bases)) < _LARGE_INPUT:
        return {}
    found, owners = dict(zip(writes, last[::2], strict=True)), Owners(trace.nodes)
    return dict(found) if all(_cannot_fail(*each, owners) for each in found.items()) else {}


def _cannot_fail(write: Node, update: Node, owners: Owners) -> bool:
    """Whether `update` can write to the target itself, and never stops halfway."""
    target, source, tracked = write.args
    overload = getattr(update.op, "overload", None)
    if tracked or overload is None or update.outputs != (source,) or overload.namespace != "aten":
        return False
    is_pointwise = torch.Tag.pointwise in overload.tags and target.dtype.is_floating_point
    name = overload.overloadpacket.__name__
    is_safe = name in _FILLING or (is_pointwise and name.endswith("_"))
    is_plain = not any(isinstance(each, Value) for each in update.kwargs.values())
    return is_safe and is_plain and updates(update, target, owners)


def without_copies_back(trace: Trace) -> Trace:
    """Python ends `x[i] += y` by copying `x[i]` onto itself. That is dropped, for large tensors."""
    owners, written, users = Owners(trace.nodes), set(), trace.users()
    dropped: set[Node] = set()
    for copy, node in itertools.pairwise(trace.nodes):
        if node.op is WRITE:
            target, source, tracked = node.args
            base = owners[target]
            is_copy = copy.op is ops.clone and copy.output is source and not tracked
            is_copy = is_copy and users[source] == [node] and source not in trace.outputs
            if is_copy and base in written and _are_one_window(copy.args[0], target):
                dropped.update((copy, node) if bytes_of(base) >= _LARGE_INPUT else ())
            written.add(base)
    return dataclasses.replace(trace, nodes=tuple(n for n in trace.nodes if n not in dropped))


def _are_one_window(first: Value, second: Value) -> bool:
    (base, views), (other, others) = _views_behind(first), _views_behind(second)
    return base is other and repr(views) == repr(others)  # `==` would constrain their symbols.


def _views_behind(window: Value) -> tuple[Value, Views]:
    views = []
    while (node := window.producer) is not None and node.op in WINDOW_VIEWS:
        if node.op is not ops.detach:
            views.append((node.op.run, node.args[1:]))
        window = node.args[0]
    return window, tuple(reversed(views))
