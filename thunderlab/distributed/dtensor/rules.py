"""The Python side of DTensor: its own methods, placements and meshes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import try_call_guarded
from thunderlab.capture.rules.builtin_rules import pure
from thunderlab.capture.tracing.numbers import plain
from thunderlab.capture.vm import protocols
from thunderlab.capture.vm.atoms import ATOMS, MISSING
from thunderlab.capture.vm.rule_tables import calls_of, instead_of
from thunderlab.distributed.dtensor.local_tensors import Part, is_differentiated
from thunderlab.distributed.dtensor.operators import DTensors
from thunderlab.distributed.dtensor.redistribution import (
    Placements,
    gradient_placements,
    placed,
    require_linear,
    share,
)

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_API = "torch.distributed.tensor._api"
_PLACEMENTS = (Shard, Replicate, Partial)


def _methods_in_c(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__[:-2] for each in vars(base).values())
    functions = (getattr(each, "fget", None) or each for each in members)
    found = (getattr(each, "__func__", each) for each in functions)
    return [each for each in found if type(each) is type(len) and each.__name__ != "__init__"]


ATOMS.update(_PLACEMENTS)
calls_of(*_PLACEMENTS, *(each for kind in _PLACEMENTS for each in _methods_in_c(kind)))(pure)


@instead_of(
    "torch.distributed.device_mesh",
    *(
        f"DeviceMesh.{name}"
        for name in ("size", "ndim", "shape", "get_group", "get_rank", "get_local_rank", "__eq__")
    ),
)
def ask_mesh(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (answer := try_call_guarded(capture, function, args, kwargs)) is MISSING:
        raise GraphBreak("the program uses a `DeviceMesh` that it has just made")
    return answer


def _dtensors(capture: Capture) -> DTensors:
    dtensors = cast(DTensors, capture.subclass_rules(DTensor))
    dtensors.before_step()
    return dtensors


def _mesh(capture: Capture, mesh: Any) -> DeviceMesh:
    source = capture.sources.source(mesh)
    if source is None or type(mesh) is not DeviceMesh:
        raise GraphBreak("the program makes a DTensor without a `DeviceMesh` from outside")
    capture.guards.is_object(source.name, capture.sources.constant(mesh), source.label, mesh)
    DTensors.require_member(mesh)
    return mesh


def _placements(capture: Capture, given: Any, mesh: DeviceMesh, ndim: int) -> Placements:
    found = protocols.collect(capture, given)
    if len(found) != mesh.ndim or not all(type(each) in _PLACEMENTS for each in found):
        raise GraphBreak(f"the program places a DTensor as {tuple(found)!r}")
    if any(type(each) is Shard and not -ndim <= each.dim < ndim for each in found):
        raise GraphBreak("the program shards a dimension that the tensor does not have")
    require_linear(found)
    return tuple(Shard(each.dim % ndim) if type(each) is Shard else each for each in found)


def _require_usual_gradient(placements: Placements) -> None:
    """Torch 2.10 takes the gradient of one rank's summand for a summand. Later ones do not."""
    if torch.__version__ < "2.11" and any(each.is_partial() for each in placements):
        raise GraphBreak("the program differentiates a `Partial`'s local tensor on torch 2.10")


@instead_of(_API, "DTensor.placements")
def placements_of(capture: Capture, _: Any, tensor: DTensor) -> Placements:
    return tensor._spec.placements


@instead_of(_API, "DTensor.device_mesh")
def mesh_of(capture: Capture, _: Any, tensor: DTensor) -> Any:
    mesh = tensor._spec.mesh
    return capture.sources.read(mesh, capture.sources.constant(mesh), "mesh")


@instead_of(_API, "DTensor.from_local")
def from_local(
    capture: Capture,
    function: Any,
    local_tensor: Any,
    device_mesh: Any = None,
    placements: Any = None,
    *,
    run_check: bool = False,
    shape: Any = None,
    stride: Any = None,
    grad_placements: Any = None,
) -> Any:
    dtensors, mesh = _dtensors(capture), _mesh(capture, device_mesh)
    if run_check or grad_placements is not None or type(local_tensor) is DTensor:
        raise GraphBreak("the program calls `from_local` with `run_check` or `grad_placements`")
    local = dtensors.arrived(local_tensor) if dtensors.holds(local_tensor) else local_tensor
    if local.device.type != mesh.device_type:
        local = local.to(mesh.device_type)
    given = [Replicate()] * mesh.ndim if placements is None else placements
    placements = _placements(capture, given, mesh, local.ndim)
    if local.requires_grad and torch.is_grad_enabled():
        _require_usual_gradient(placements)
    guard_deeply(capture, (shape, stride), "data")
    shape = None if shape is None else torch.Size(map(plain, shape))
    stride = None if stride is None else tuple(map(plain, stride))
    with capture.tensors.paused():
        spec = native(function, local.detach(), mesh, placements, shape=shape, stride=stride)._spec
    if local.requires_grad and not torch.is_grad_enabled():
        local = local.detach()
    local = dtensors.scaled(local, spec, 1 / share(mesh, placements))
    return dtensors.wrap(Part(local, spec, made_at=dtensors.routes))


def _local_gradients(
    capture: Capture, tensor: DTensor, usual: Placements, given: Any
) -> Placements:
    if given is None:
        return usual
    gradients = _placements(capture, given, tensor._spec.mesh, tensor.ndim)
    if any(a != b and (a.is_shard() or b.is_shard()) for a, b in zip(gradients, usual)):  # noqa: B905
        raise GraphBreak("the program gives a local tensor's gradient another shape")
    return gradients


@instead_of(_API, "DTensor.to_local")
def to_local(capture: Capture, _: Any, tensor: DTensor, *, grad_placements: Any = None) -> Any:
    dtensors, spec = _dtensors(capture), tensor._spec
    if not is_differentiated(tensor):
        local = dtensors.part(tensor).local
        return local.detach() if local.requires_grad else local
    _require_usual_gradient(spec.placements)
    usual = gradient_placements(spec.placements)
    gradients = _local_gradients(capture, tensor, usual, grad_placements)
    local = dtensors.read(tensor, spec, usual)
    if gradients != usual:
        local = dtensors.exposed(dtensors.read(tensor, spec, gradients), local)
    if not tensor.is_leaf:
        dtensors.plan.entered.add(spec.mesh)
    return dtensors.scaled(local, spec, share(spec.mesh, spec.placements))


@instead_of(_API, "DTensor.redistribute")
def redistribute(
    capture: Capture,
    _: Any,
    tensor: DTensor,
    device_mesh: Any = None,
    placements: Any = None,
    *,
    async_op: bool = False,
    forward_dtype: Any = None,
    backward_dtype: Any = None,
) -> Any:
    dtensors, before = _dtensors(capture), tensor._spec
    if device_mesh is not None and _mesh(capture, device_mesh) != before.mesh:
        raise GraphBreak("the program moves a DTensor to another mesh")
    if placements is None or not {forward_dtype, backward_dtype} <= {None, tensor.dtype}:
        raise GraphBreak("the program calls `redistribute` with a dtype, or without placements")
    after = placed(before, _placements(capture, placements, before.mesh, tensor.ndim))
    pairs = zip(before.placements, after.placements, strict=True)
    if any(new.is_partial() and new != old for old, new in pairs):
        raise GraphBreak("the program redistributes a DTensor to `Partial`")
    read = tensor, after, gradient_placements(after.placements)
    dtensors.require_readable(*read)
    local = dtensors.read(*read)
    if local.requires_grad and not torch.is_grad_enabled():
        local = local.detach()
    return dtensors.wrap(Part(local, after, None if after is before else dtensors.part(tensor)))


@instead_of(_API, "DTensor.full_tensor")
def full_tensor(capture: Capture, _: Any, tensor: DTensor, *, grad_placements: Any = None) -> Any:
    everywhere = (Replicate(),) * tensor._spec.mesh.ndim
    gradients = _local_gradients(capture, tensor, everywhere, grad_placements)  # It may break.
    whole = redistribute(capture, _, tensor, placements=everywhere)
    return to_local(capture, _, whole, grad_placements=gradients)
