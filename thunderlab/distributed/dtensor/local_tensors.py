"""Which local tensor stands for each DTensor, and how gradients pass between local tensors.

The program holds real DTensors, but the trace knows only local tensors, and differentiates those.
The gradient of a shard is a shard, and that of any other tensor is whole on every rank. Where a
rank reads a replicated tensor for its own part of a result, it finds only a part of the gradient,
so it reads an alias whose backward pass adds the parts up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from thunderlab._torch import AsyncCollectiveTensor, DTensorSpec
from thunderlab.capture.breaks.resume_points import ResumePoint
from thunderlab.capture.effects.earlier_state import EarlierState
from thunderlab.capture.effects.settling import WRAPPERS
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.distributed import checkpoints
from thunderlab.distributed.agreement import Plan
from thunderlab.distributed.capture.communication import (
    Collectives,
    begin,
    finish,
    group_of,
    require_no_checkpoint,
)
from thunderlab.distributed.capture.dtensor_gradients import DTensorGradients
from thunderlab.distributed.capture.functional_collectives import (
    attach_backward,
    with_real_backward,
)
from thunderlab.distributed.collectives import WAIT, Collective, Group
from thunderlab.distributed.dtensor.redistribution import (
    Placements,
    gradient_placements,
    placed,
    redistribution,
    require_linear,
    share,
)
from thunderlab.ir import TensorType, Trace, map_values

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@dataclass(eq=False)
class Part:
    """This rank's part of a DTensor. If it was redistributed, `source` is what it was before."""

    local: torch.Tensor
    spec: DTensorSpec
    source: Part | None = None
    versions: tuple[int, ...] = ()
    is_computed: bool = False  # An operator made it.
    is_read: bool = False  # By something that will give it a gradient.
    made_at: int | None = None  # If `from_local` made it: how many routes the trace had by then.


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return pending.trigger_wait().detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return grad


def local_of(tensor: Any, gradients: Placements | None) -> torch.Tensor:
    """What the prologue fetches. Without `gradients`, none flows back."""
    with torch.set_grad_enabled(gradients is not None):
        if type(tensor) is DTensor:
            tensor = tensor.to_local(grad_placements=gradients)
        if type(tensor) is AsyncCollectiveTensor:
            tensor = _Arrived.apply(tensor)
    return tensor  # type: ignore[no-any-return]


def distributed(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """What the epilogue returns."""
    if local.requires_grad and (weight := share(spec.mesh, spec.placements)) != 1:
        local = local.view_as(local)
        local.register_hook(lambda grad: None if grad is None else grad * weight)
    shape, stride = spec.shape, spec.stride
    return DTensor.from_local(local, spec.mesh, spec.placements, shape=shape, stride=stride)


class _Held:
    """The DTensors that one capture has given to the program, as eager would have them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.leaving: dict[Part, DTensor | None] = {}  # In the order of the epilogue.

    def settled(self, tensor: DTensor, part: Part, version: int, settle: Any) -> DTensor:
        """Its node knows nothing of later writes to its part, nor of a program that runs again.

        And a node may redistribute a gradient, so they are made in the order of later calls.
        """
        if part.local.requires_grad:
            self._plan.unlike_eager.add(part.spec.mesh)
        if part not in self.leaving:
            return tensor if _version_of(part) == version else _remade(part, settle)
        if self.leaving[part] is None:
            self.leaving = {each: _remade(each, settle) for each in self.leaving}
        return self.leaving[part]  # type: ignore[return-value]


def _version_of(part: Part) -> int:
    return part.local._version if part.local.requires_grad else 0


def _remade(part: Part, settle: Callable[[Any], Any]) -> DTensor:
    with torch.enable_grad():
        return distributed(settle(part.local), part.spec)


_settlers = WeakIdKeyDictionary()  # By DTensor, until the capture that made it has settled it.


def _settled(tensor: DTensor, settle: Callable[[Any], Any]) -> DTensor:
    return _settlers.pop(tensor)(tensor, settle=settle) if tensor in _settlers else tensor


WRAPPERS[DTensor] = _settled


def is_differentiated(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class LocalTensors:
    """All methods expect the tracing mode to be on."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._parts = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()
        self._inputs: dict[tuple[int, Placements | None], torch.Tensor] = {}
        self._groups: dict[tuple[int, int], Group] = {}
        self.plan = capture.state(DTensorGradients).plan
        self._held = _Held(self.plan)
        self.routes = 0  # How many gradients it has sent through a backward of its own.

    @staticmethod
    def is_its_class(kind: type) -> bool:
        return kind in (DTensor, AsyncCollectiveTensor)

    def holds(self, tensor: Any) -> bool:
        return self.is_its_class(type(tensor))

    # Coming in and going out

    def admit(self, tensor: Any, name: str, label: str) -> None:
        guards = self.capture.guards
        guards.has_type(name, type(tensor), label)
        guards.equals(f"{name}.requires_grad", tensor.requires_grad, f"{label}.requires_grad")
        if type(tensor) is AsyncCollectiveTensor:
            self._input(tensor, () if tensor.requires_grad else None)  # This guards its shape.
            return
        spec = tensor._spec
        require_linear(spec.placements)
        if tensor.requires_grad:
            guards.equals(f"{name}.is_leaf", tensor.is_leaf, f"{label}.is_leaf")
        expected, mesh = guards.scope.constant(spec, "spec"), guards.scope.constant(spec.mesh)
        differs = f"(found := {name}._spec) is not {expected}"
        differs += f" and (found.mesh is not {mesh} or found != {expected})"
        guards.reject(differs, f"the sharding of {label}", str(spec), "str(found)")

    def _input(self, tensor: Any, gradients: Placements | None) -> torch.Tensor:
        if (key := (id(tensor), gradients)) not in self._inputs:
            sources = self.capture.sources
            source = sources.by_id[id(tensor)]
            with self.capture.tensors.paused():
                local = self._inputs[key] = local_of(tensor, gradients)
            call = f"{sources.constant(local_of)}({source.name}, {sources.constant(gradients)})"
            sources.read(local, call, source.label)
        return self._inputs[key]

    def arrived(self, tensor: Any) -> torch.Tensor:
        """The result that an `AsyncCollectiveTensor` from outside stands for."""
        return self._input(tensor, () if tensor.requires_grad else None)

    def part(self, tensor: Any) -> Part:
        if tensor in self._parts:
            return self._parts[tensor]  # type: ignore[no-any-return]
        if not self.capture.sources.knows(tensor):
            raise GraphBreak("a DTensor comes from code that capture does not see")
        spec = tensor._spec
        self.require_member(spec.mesh)
        if not is_differentiated(tensor):
            return Part(self._input(tensor, None), spec)
        gradients = gradient_placements(spec.placements)
        local = self._input(tensor, gradients)
        return Part(self.scaled(local, spec, 1 / share(spec.mesh, spec.placements)), spec)

    def wrap(self, part: Part) -> DTensor:
        """A DTensor for the program to hold."""
        require_linear(part.spec.placements)
        self.capture.sizes.specialize(part.local)  # A spec holds plain numbers.
        with self.capture.tensors.paused():
            if part.local.requires_grad:
                with torch.enable_grad():
                    tensor = distributed(part.local, part.spec)
            else:
                tensor = DTensor(part.local.detach(), part.spec, requires_grad=False)
        if part.source is not None and part.local.requires_grad:
            part.versions = part.local._version, part.source.local._version
        self._parts[tensor], version = part, _version_of(part)
        _settlers[tensor] = functools.partial(self._held.settled, part=part, version=version)
        return tensor

    def rebuilding(self, tensor: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The call by which the epilogue makes it again."""
        part = self.part(tensor)
        self._held.leaving.setdefault(part)
        if part.local.requires_grad:  # Its gradient may come placed in any way.
            self.plan.unlike_eager.add(part.spec.mesh)
        return functools.partial(distributed, spec=part.spec), (part.local,), {}

    @staticmethod
    def require_member(mesh: Any) -> None:
        if mesh.get_coordinate() is None:
            raise GraphBreak("the program uses a DTensor on a mesh without this rank")

    def before_step(self) -> None:
        """The real graph saves local tensors, but a checkpoint's recomputation saves DTensors."""
        capture, tensors = self.capture, self.capture.tensors
        require_no_checkpoint(capture, "DTensors")
        capture.state(Collectives).has_dtensors = True
        if (forward := checkpoints.thread.forward) is not None and torch.is_grad_enabled():
            forward.has_traced_dtensors = capture.saves.are_private = True
            if capture.earlier is None and not (tensors.have_changed or tensors.has_communicated):
                capture.earlier = EarlierState()  # The program then runs too, and they are freed.

    def note_step(self, mesh: Any, step: str, *, is_like_eager: bool) -> None:
        """Ranks compare their steps, so the text must not depend on the rank."""
        self.plan.steps[mesh].append(step)
        if not is_like_eager:
            self.plan.unlike_eager.add(mesh)

    def is_computed(self, tensor: Any) -> bool:
        return tensor in self._parts and self._parts[tensor].is_computed

    # Changing placements

    def require_readable(self, tensor: Any, spec: DTensorSpec, gradients: Placements) -> None:
        """Raise any graph break that `read` would, while its operator has yet to communicate."""
        if type(tensor) is not DTensor:
            return
        if tensor not in self._parts and not self.capture.sources.knows(tensor):
            raise GraphBreak("a DTensor comes from code that capture does not see")
        own = tensor._spec
        self.require_member(own.mesh)
        if spec.placements != own.placements:
            result = self._redistribution(tensor._local_tensor, own, spec).outputs[0]
            if is_differentiated(tensor):
                wanted = placed(own, gradient_placements(own.placements))
                self._redistribution(result, placed(spec, gradients), wanted)

    def read(self, tensor: Any, spec: DTensorSpec, gradients: Placements) -> torch.Tensor:
        """The local tensor placed as `spec`, whose gradient will be placed as `gradients`."""
        is_placed = spec.placements == tensor._spec.placements
        is_source = self.capture.sources.knows(tensor)
        # One that has crossed a graph break is read as it would be on a rank that met none.
        is_source &= tensor.is_leaf or type(self.capture.function) is not ResumePoint
        is_averaged = share(spec.mesh, spec.placements) != 1
        if is_placed and is_source and is_differentiated(tensor) and not is_averaged:
            self.require_member(spec.mesh)
            return self._input(tensor, gradients)  # As in eager, it may stay partial.
        part = self.part(tensor)
        if is_differentiated(part.local):
            if part.is_read or is_averaged:  # Eager adds the readers' gradients in its own way.
                self.plan.unlike_eager.add(spec.mesh)
            part.is_read = True
        if not is_placed:
            trace = self._redistribution(part.local, part.spec, spec)
            return self._routed(self._run(trace, part.local), spec, gradients, part)
        if not is_differentiated(part.local) or gradients == gradient_placements(spec.placements):
            return part.local
        # Readers share the alias, so their parts are added on this rank before they are sent.
        source = part.source
        if source is None or part.versions != (part.local._version, source.local._version):
            source = part
        aliases = self._aliases.setdefault(part.local, {})
        key = id(spec.mesh), spec.placements, gradients, part.local._version, source is part
        if key in aliases or part.made_at != self.routes:  # Eager adds them up in `from_local`.
            self.plan.unlike_eager.add(spec.mesh)
        if key not in aliases:
            aliases[key] = self._routed(part.local, spec, gradients, source)
        return aliases[key]  # type: ignore[no-any-return]

    def scaled(self, local: torch.Tensor, spec: DTensorSpec, scale: float) -> torch.Tensor:
        """The same elements, whose gradient is multiplied by `scale` on its way back."""
        if scale == 1 or not is_differentiated(local):
            return local
        backward = self._redistribution(local, spec, spec, scale)
        return self.exposed(self._with_backward(local, local, backward), local)

    def exposed(self, alias: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
        """The trace does not show that the two share memory, so neither may be written."""
        if alias is not local:
            tensors = self.capture.tensors
            tensors.frozen.update(view_chain(tensors.value(each))[-1] for each in (alias, local))
        return alias

    def _routed(
        self, result: torch.Tensor, spec: DTensorSpec, gradients: Placements, source: Part
    ) -> torch.Tensor:
        if not is_differentiated(source.local):
            return result
        before, mesh = source.spec, spec.mesh
        wanted = placed(before, gradient_placements(before.placements))
        scale = share(mesh, before.placements) / share(mesh, spec.placements)
        backward = self._redistribution(result, placed(spec, gradients), wanted, scale)
        self.routes += 1
        step = f"{spec.placements} {gradients} to {wanted.placements}"
        self.note_step(mesh, step, is_like_eager=scale == 1)
        return self._with_backward(result, source.local, backward)

    def _with_backward(
        self, result: torch.Tensor, source: torch.Tensor, backward: Trace
    ) -> torch.Tensor:
        tensors = self.capture.tensors
        with torch.no_grad():
            value = tensors.operand(result)
        tied = with_real_backward(self.capture, result, source, backward)
        self.capture.origins.update()
        tensors.bind(tied, attach_backward(self.capture, tensors.value(source), value, backward))
        return tied  # type: ignore[no-any-return]

    def _redistribution(
        self, local: Any, source: DTensorSpec, target: DTensorSpec, scale: float = 1.0
    ) -> Trace:
        """`local` is a tensor, or a value of an earlier redistribution."""
        self.capture.sizes.specialize(local)
        dense = TensorType.dense(local.shape, local.dtype, local.device)
        with self.capture.tensors.paused():
            return redistribution(
                dense, source, target, lambda dim: self._group(source.mesh, dim), scale
            )

    def _group(self, mesh: Any, dim: int) -> Group:
        if (key := (id(mesh), dim)) not in self._groups:
            sources, group = self.capture.sources, mesh.get_group(dim)
            sources.read(group, f"{sources.constant(mesh)}.get_group({dim})", f"mesh[{dim}]")
            self._groups[key] = group_of(self.capture, group)
        return self._groups[key]

    def _run(self, trace: Trace, local: torch.Tensor) -> torch.Tensor:
        """Run a redistribution for real, which records it. The result has memory of its own."""
        capture, known = self.capture, dict[Any, Any]()
        known[trace.inputs[0]] = local.detach().contiguous()
        for node in trace.nodes:
            args = map_values(known.__getitem__, node.args)
            if isinstance(node.op, Collective):
                sent, (shape,), dtype, device, group = args
                received = [TensorType.dense(shape, dtype, device)]
                result: Any = begin(capture, node.op, sent, received, group, node.kwargs)
            elif node.op is WAIT:
                (value,), (arrived,) = finish(capture, *args[0]), args[0][1].results
                with capture.tensors.paused():
                    result = arrived.clone()  # A replay is handed the original.
                capture.tensors.bind(result, value)
            else:
                result = node.op.run(*args)
            known[node.output] = result
        return known[trace.outputs[0]] if trace.nodes else local.detach().clone()  # type: ignore[no-any-return]
