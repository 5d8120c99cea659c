"""`backward()` and `autograd.grad`: torch's engine runs, and the trace gets one node for it.

The real graph tells which leaves are reached and which gradients exist, and gives eager's errors.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch, ops
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.rules.tensor_attributes import set_requires_grad
from thunderlab.capture.tracing.saved_tensors import storage_id
from thunderlab.capture.training import engine_needs
from thunderlab.capture.training.backward_passes import BackwardPasses
from thunderlab.capture.training.eager_graph import (
    GraphNode,
    can_run_only_once,
    graph_behind,
    leaf_of,
    node_of,
    nodes_run,
)
from thunderlab.capture.training.engine_needs import leave_to_engine
from thunderlab.capture.training.leaf_guards import is_hooked
from thunderlab.capture.vm.atoms import TENSORS
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.ir import Value, guard_equal
from thunderlab.ops.differentiation import gradients
from thunderlab.util.extents import span

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

Tensor = torch.Tensor
# What each of the three functions calls its roots and their seeds.
_ROOTS = ("self", "tensors", "outputs")
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")
_GRAD = vars(_torch.TensorBase)["grad"]


def _with_tuples(function: Any, arguments: dict[str, Any], names: list[str]) -> Any:
    """Interpreted, since going through `model.parameters()` runs Python."""
    for name in names:
        arguments[name] = tuple(arguments[name])
    return function(**arguments)


def _is_listed(argument: Any) -> bool:
    return argument is None or isinstance(argument, Tensor | tuple | list | dict)


def _items(arguments: dict[str, Any], names: Sequence[str]) -> list[Any]:
    given = next((arguments[name] for name in names if name in arguments), None)
    if given is None or isinstance(given, Tensor):
        return [given] * (given is not None)
    return list(given.values() if isinstance(given, dict) else given)


@instead_of("torch._tensor", "Tensor.backward")
@instead_of("torch.autograd", "backward", "grad")
def differentiate(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = dict(native(inspect.signature(function).bind, *args, **kwargs).arguments)
    lists = (*_ROOTS, *_SEEDS, "inputs")
    if names := [name for name in lists if not _is_listed(arguments.get(name))]:
        return capture.call(_with_tuples, (function, arguments, names))
    if arguments.get("is_grads_batched"):
        leave_to_engine("`is_grads_batched` uses `vmap`")
    if "grad_variables" in arguments or not arguments.get("only_inputs", True):
        leave_to_engine("it is given a deprecated argument")
    call = _BackwardPass(capture, arguments, accumulates=function.__name__ == "backward")
    guard_deeply(capture, (args, kwargs), "data")
    call.prepare()
    capture.stack.progress += 1
    if any(capture.sources.knows(holder) for holder, _ in call.holders):
        capture.side_effects.note_effect()
    try:
        with capture.tensors.paused():
            result = native(function, *args, **kwargs)
    except Exception:
        # It may have freed some nodes, and added to some gradients.
        capture.breaks.at_return(f"the program catches an error from `{function.__name__}`")
        raise
    try:
        return call.record(result)
    except GraphBreak as graph_break:
        capture.breaks.stop(graph_break)
    return result


class _BackwardPass:
    """One call of the engine. `prepare` may break the graph, and `record` follows the real run."""

    def __init__(self, capture: Capture, arguments: dict[str, Any], *, accumulates: bool) -> None:
        self.capture, self.tensors = capture, capture.tensors
        self.passes, self.accumulates = capture.state(BackwardPasses), accumulates
        self.roots, self.inputs = _items(arguments, _ROOTS), _items(arguments, ("inputs",))
        self.seeds = _items(arguments, _SEEDS) or [None] * len(self.roots)
        given = (*self.roots, *self.inputs, *(each for each in self.seeds if each is not None))
        if any(type(each) not in TENSORS for each in given):
            leave_to_engine("it is given something other than plain tensors")
        self.create_graph = bool(capture.numbers.specialize(arguments.get("create_graph")))
        retains = capture.numbers.specialize(arguments.get("retain_graph"))
        self.frees = not (self.create_graph if retains is None else retains)
        # Each tensor whose `.grad` may change, with the gradient that it had.
        self.holders: list[tuple[Tensor, Tensor | None]] = []
        self.released: list[GraphNode] = []

    def prepare(self) -> None:
        capture, tensors = self.capture, self.tensors
        engine_needs.require_real_graph(capture)
        engine_needs.require_unwatched(capture)
        for root, seed in zip(self.roots, self.seeds, strict=False):
            if root.grad_fn is not None and tensors.known_value(root) is None:
                leave_to_engine("its graph was made before this part of the call")
            if seed is not None and seed.device != root.device:
                leave_to_engine("a gradient is on another device than its tensor")
        for each in (*self.roots, *self.inputs):
            tensors.value(each)
        with tensors.paused():
            roots = [node_of(each) for each in self.roots if each.requires_grad]
            wanted = {node_of(each) for each in self.inputs if each.requires_grad}
        graph = graph_behind(roots, tensors.outside_nodes)
        leaves = [leaf for leaf in map(leaf_of, graph) if leaf is not None]
        self._require_inside(graph, leaves)
        run = nodes_run(graph, wanted) if self.inputs else graph.keys()
        engine_needs.require_dense_gradients(run)
        engine_needs.require_formulas(capture, 0, create_graph=self.create_graph)
        targets = self.inputs or leaves
        with tensors.paused():
            if any(map(is_hooked, targets)):
                leave_to_engine("a tensor or its autograd node has a hook")
        retaining = (t for t in tensors.alive() if t.retains_grad and t.grad_fn in graph)
        holders = [*(targets if self.accumulates else ()), *retaining]
        for holder in {id(each): each for each in holders}.values():
            self._before_accumulating(holder)
        self.passes.note_leaves(self._inputs_among(leaves), are_targets=False)
        self.passes.note_leaves(self._inputs_among(targets), are_targets=True)
        self.released = list(filter(can_run_only_once, run)) if self.frees else []

    def _inputs_among(self, tensors: Sequence[Tensor]) -> list[Value]:
        values = (self.tensors.value(each) for each in tensors if each.is_leaf)
        return [value for value in values if value in self.tensors.inputs]

    def _require_inside(self, graph: dict[GraphNode, Any], leaves: list[Tensor]) -> None:
        """A graph from before the call leads to no tensor that the call has made."""
        is_known = self.capture.sources.knows
        ends_outside = not graph.keys().isdisjoint(self.tensors.outside_nodes)
        if (
            any(self.tensors.known_value(leaf) is None for leaf in leaves)
            or any(is_known(each) and not each.is_leaf for each in self.inputs)
            or (ends_outside and (not self.inputs or any(map(is_known, self.inputs))))
        ):
            leave_to_engine("its graph reaches back before this part of the call")

    def _before_accumulating(self, holder: Tensor) -> None:
        is_outside = self.capture.sources.knows(holder)
        if is_outside and not holder.is_leaf:
            return  # The engine does not get there.
        if not holder.is_leaf and not holder.retains_grad:  # `inputs` makes it retain.
            self.holders.append((holder, None))
            return
        old = self.capture.sources.c_attribute(holder, "grad")
        if old is not None and not self.create_graph and holder.is_leaf:
            self.tensors.before_write(old, tracked=False)
        self.holders.append((holder, old))

    def record(self, result: Any) -> Any:
        tensors = self.tensors
        self.passes.count += 1
        self.passes.freed.release(self.released)
        self.capture.origins.update()
        self._memory = {storage_id(each) for each in self.seeds if each is not None}
        found = [] if result is None else list(result.values() if type(result) is dict else result)
        # A gradient may be a tensor that the trace has, such as a seed that passes through a sum.
        returned: dict[int, tuple[Tensor, Tensor]] = {}
        for target, grad in zip(self.inputs, found, strict=False):
            is_new = grad is not None and not any(grad is seed for seed in self.seeds)
            if is_new and id(grad) not in returned:
                returned[id(grad)] = target, self._on_its_own(grad)
        changed = [
            (holder, old, holder.grad if holder.grad is old else self._on_its_own(holder.grad))
            for holder, old in self.holders
            if holder.grad is not None and (holder.grad is not old or self._added_in_place(holder))
        ]
        pairs = [*returned.values(), *((holder, new) for holder, _, new in changed)]
        values = self._emit(pairs)
        for (_, grad), value in zip(returned.values(), values, strict=False):
            self._bind(grad, value)
        for (holder, old, new), value in zip(changed, values[len(returned) :], strict=True):
            self._accumulate(holder, old, new, value)
        if self.frees:
            tensors.kept_for_backward &= self.passes.behind_live_graphs()
        own = [returned[id(each)][1] if id(each) in returned else each for each in found]
        if type(result) is dict:
            return dict(zip(result, own, strict=True))
        return None if result is None else tuple(own)

    def _added_in_place(self, holder: Tensor) -> bool:
        return holder.is_leaf and holder.requires_grad and not self.create_graph

    def _on_its_own(self, grad: Tensor) -> Tensor:
        """The trace gives each gradient memory of its own, where eager's may share or expand."""
        if type(grad) not in TENSORS or grad.layout is not torch.strided:
            leave_to_engine("a gradient is not a dense, plain tensor")
        with self.tensors.paused(), torch.enable_grad():
            is_plain = not (grad.is_conj() or grad.is_neg() or grad._is_zerotensor())
            is_dense = is_plain and span(grad) == grad.nbytes and 0 not in grad.stride()
            is_known = self.tensors.known_value(grad) is not None
            if not is_dense or is_known or storage_id(grad) in self._memory:
                copy = grad.clone()
                # A view of a seed claims to require a gradient, but leads nowhere.
                grad = (
                    copy if self.create_graph else copy.detach().requires_grad_(grad.requires_grad)
                )
        self._memory.add(storage_id(grad))
        return grad

    def _emit(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Sequence[Value]:
        """For each target with its real gradient, the value of that gradient."""
        tensors, sizes = self.tensors, self.capture.sizes
        roots = [tensors.value(root) for root in self.roots]
        if not pairs:
            return ()
        # All from the seeds to the sums in `.grad` belongs to the backward pass of the first root.
        last = roots[0].producer or ops.detach(roots[0]).producer
        builder = tensors.builder
        builder.origins = tuple(each._replace(forward_node=last.id) for each in builder.origins)
        seeds = [self._seed(*each) for each in zip(roots, self.seeds, strict=False)]
        held = self.passes.with_graphs() if self.frees else ()
        frees = filter(self.passes.freed.is_wholly_freed, held)
        return gradients(
            roots,
            seeds,
            [tensors.value(target) for target, _ in pairs],
            [sizes.like(sizes.type_of(target).shape, grad) for target, grad in pairs],
            retain_graph=not self.frees,
            create_graph=self.create_graph,
            reaches=[self._reached_by(grad) for _, grad in pairs] if self.create_graph else (),
            frees=[tensors.value(each) for each in frees],
        )

    def _seed(self, root: Value, seed: Tensor | None) -> Value:
        if seed is None:
            return ops.full(root.shape, 1.0, root.dtype, root.device)  # type: ignore[no-any-return]
        value = self.tensors.value(seed)
        for own, wanted in zip(value.shape, root.shape, strict=True):
            guard_equal(own, wanted)
        return ops.convert(value, root.dtype)

    def _reached_by(self, grad: Tensor) -> list[Value]:
        tensors = self.tensors
        graph = graph_behind([grad.grad_fn], tensors.outside_nodes)
        leaves = (tensors.known_value(leaf) for leaf in map(leaf_of, graph) if leaf is not None)
        ends = (*leaves, *map(tensors.outside_nodes.get, graph))
        return [value for value in ends if value is not None]

    def _bind(self, grad: Tensor, value: Value) -> None:
        is_new_leaf = grad.requires_grad and grad.is_leaf  # As `materialize_grads` makes them.
        if is_new_leaf:
            with self.tensors.paused():
                grad.requires_grad_(False)
        self.tensors.bind(grad, value)
        if is_new_leaf:
            set_requires_grad(self.capture, grad)

    def _accumulate(self, holder: Tensor, old: Tensor | None, new: Tensor, value: Value) -> None:
        if old is not None:
            before = self.tensors.value(old)
            value = ops.add(before if self.create_graph else ops.detach(before), value)
            if new is old:
                ops.state.write(before, value, False)
                return
            value.type = self.capture.sizes.like(value.shape, new)
        self.tensors.bind(new, value)
        self.capture.side_effects.set_slot(holder, _GRAD, new)
