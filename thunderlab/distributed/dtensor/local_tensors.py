"""Which local tensor stands for each DTensor, and how gradients pass between local tensors.

The program holds real DTensors, but the trace knows only local tensors, and differentiates those.
The gradient of a shard is a shard, and that of any other tensor is whole on every rank. Where a
rank reads a replicated tensor for its own part of a result, it finds only a part of the gradient,
so it reads an alias whose backward pass adds the parts up.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from thunderlab._torch import AsyncCollectiveTensor, DTensorSpec
from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.distributed.capture.collective_rules import begin, finish, group_of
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


@dataclass
class Part:
    """This rank's part of a DTensor. If it was redistributed, `source` is what it was before."""

    local: torch.Tensor
    spec: DTensorSpec
    source: Part | None = None
    versions: tuple[int, ...] = ()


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
        self._parts[tensor] = part
        return tensor

    def rebuilding(self, tensor: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The call by which the epilogue makes it again."""
        part = self.part(tensor)
        return functools.partial(distributed, spec=part.spec), (part.local,), {}

    @staticmethod
    def require_member(mesh: Any) -> None:
        if mesh.get_coordinate() is None:
            raise GraphBreak("the program uses a DTensor on a mesh without this rank")

    # Changing placements

    def read(self, tensor: Any, spec: DTensorSpec, gradients: Placements) -> torch.Tensor:
        """The local tensor placed as `spec`, whose gradient will be placed as `gradients`."""
        is_placed = spec.placements == tensor._spec.placements
        is_source = self.capture.sources.knows(tensor)
        is_averaged = share(spec.mesh, spec.placements) != 1
        if is_placed and is_source and is_differentiated(tensor) and not is_averaged:
            self.require_member(spec.mesh)
            return self._input(tensor, gradients)  # As in eager, it may stay partial.
        part = self.part(tensor)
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
        self, local: torch.Tensor, source: DTensorSpec, target: DTensorSpec, scale: float = 1.0
    ) -> Trace:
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
                result: Any = begin(capture, node.op, sent, received, group, **node.kwargs)
            elif node.op is WAIT:
                (value,), (arrived,) = finish(capture, *args[0])
                with capture.tensors.paused():
                    result = arrived.clone()  # The first compiled run is handed the original.
                capture.tensors.bind(result, value)
            else:
                result = node.op.run(*args)
            known[node.output] = result
        return known[trace.outputs[0]] if trace.nodes else local.detach().clone()  # type: ignore[no-any-return]
