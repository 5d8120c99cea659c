"""An operator on DTensors becomes redistributions and the same operator on local tensors.

Torch's sharding propagation chooses the placements, as it does in eager.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from thunderlab._torch import DTensorSpec, TensorMeta, is_rng_supported_mesh, pytree
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.tracing.schemas import decompose, schema_of
from thunderlab.capture.tracing.symbolic_calls import map_leaves
from thunderlab.distributed.dtensor.local_tensors import LocalTensors, Part, is_differentiated
from thunderlab.distributed.dtensor.redistribution import (
    Placements,
    chunk_size,
    gradient_placements,
    placed,
    require_linear,
)
from thunderlab.distributed.dtensor.whole_operators import WHOLE_OPERATORS, Plan
from thunderlab.ir import dense_strides
from thunderlab.util.trees import tensors_in

aten = torch.ops.aten


def _gradients(operand: Placements, results: Placements) -> Placements:
    """How the gradient of an operand is placed, when an operator's results are placed so."""
    require_linear(operand)
    return tuple(
        Partial() if own.is_replicate() and not result.is_replicate() else usual
        for own, usual, result in zip(operand, gradient_placements(operand), results, strict=True)
    )


def _require_writable(func: Any, operands: list[Any], wanted: Any, result: DTensorSpec) -> None:
    target = operands[0]
    if type(target) is not DTensor or not (
        target.placements == wanted.placements == result.placements
    ):
        raise GraphBreak(f"`{func}` changes how a DTensor is placed")
    if not target.requires_grad and any(map(is_differentiated, tensors_in(operands))):
        raise GraphBreak(f"`{func}` makes a DTensor require a gradient")


class DTensors(LocalTensors):
    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(self._waited, (tuple(args), kwargs))
        self.capture.sizes.specialize(args, kwargs)
        args, kwargs = self.capture.sizes.plain((args, kwargs))
        operands = [t for t in tensors_in((*args, *kwargs.values())) if type(t) is DTensor]
        if not operands:
            return func(*args, **kwargs)
        self.before_step()
        schema, dispatcher = schema_of(func), DTensor._op_dispatcher
        if (rule := WHOLE_OPERATORS.get(func)) and (plan := rule(*args, **kwargs)):
            return self._whole(func, args, kwargs, plan)
        if schema.is_composite:
            return native(decompose, func, args, kwargs)
        if (
            func in dispatcher._custom_op_handlers
            or not any("Tensor" in str(each.type) for each in func._schema.returns)
            or any(type(each) is DTensor for each in tensors_in(tuple(kwargs.values())))
            or (schema.is_random and self._has_own_generator(operands[0].device_mesh))
            or schema.changes_metadata
        ):
            raise GraphBreak(f"the program calls `{func}` on a DTensor")
        if schema.written and self.capture.sources.knows(args[0]):
            raise GraphBreak("the program writes to a DTensor from outside")
        return self._propagated(func, args, kwargs)

    def _waited(self, tensor: Any) -> Any:
        is_pending = self.holds(tensor) and type(tensor) is not DTensor
        return self.arrived(tensor) if is_pending else tensor

    def _has_own_generator(self, mesh: Any) -> bool:
        return mesh.device_type != "cpu" and is_rng_supported_mesh(mesh)

    def _operands(
        self,
        func: Any,
        wanted: Sequence[tuple[Any, DTensorSpec]],
        results: Placements,
        *,
        is_like_eager: bool = False,
    ) -> list[torch.Tensor]:
        """The local tensors, each placed as wanted, for an operator whose results are placed so."""
        require_linear(results)
        reads = [(tensor, spec, _gradients(spec.placements, results)) for tensor, spec in wanted]
        for read in reads:
            self.require_readable(*read)
        found = [self.read(*read) for read in reads]
        if any(is_differentiated(tensor) for tensor, _ in wanted):
            step = f"{func} {[spec.placements for _, spec in wanted]}"
            self.note_step(wanted[0][1].mesh, step, is_like_eager=is_like_eager)
        return found

    def _whole(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], plan: Plan) -> Any:
        given = [each for each in args if type(each) is DTensor]
        wanted = [(t, placed(t._spec, own)) for t, own in zip(given, plan.operands, strict=False)]
        is_like_eager = plan.is_like_eager and not any(map(self.is_computed, given))
        found = iter(self._operands(func, wanted, plan.result, is_like_eager=is_like_eager))
        local = func(*(next(found) if type(each) is DTensor else each for each in args), **kwargs)
        return self._result(local, args[0].device_mesh, plan.result, plan.shape)

    def _result(self, local: Any, mesh: Any, placements: Placements, shape: Any) -> DTensor:
        meta = TensorMeta(torch.Size(shape), dense_strides(shape, local.stride()), local.dtype)
        return self.wrap(
            Part(local, DTensorSpec(mesh, placements, tensor_meta=meta), is_computed=True)
        )

    def _propagated(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher = DTensor._op_dispatcher
        try:
            with self.capture.tensors.paused():
                info: Any = dispatcher.unwrap_to_op_info(func, args, kwargs)
                dispatcher.sharding_propagator.propagate(info)
        except Exception as error:
            raise GraphBreak(f"DTensor cannot shard `{func}`: {error!r}") from None
        sharding, tree = info.output_sharding, info.args_tree_spec
        flat = pytree.tree_leaves(args) if tree else list(args)
        wanted, local_func = list(info.flat_args_schema), func
        if sharding.needs_redistribute:
            suggested = sharding.redistribute_schema
            local_func = suggested.op
            wanted = pytree.tree_leaves(suggested.args_schema) if tree else suggested.args_schema
            if sharding.use_val_from_redistribute_schema:
                kept = [old if isinstance(old, torch.Tensor) else None for old in flat]
                kept += [None] * (len(wanted) - len(kept))
                flat = [new if old is None else old for old, new in zip(kept, wanted, strict=True)]
        specs = [each for each in pytree.tree_leaves(sharding.output_spec) if each is not None]
        if func is aten.embedding.default and Shard(0) in wanted[0].placements:
            return self._lookup(wanted, specs[0], *args, **kwargs)
        replicated = {tuple(each.is_replicate() for each in spec.placements) for spec in specs}
        if not specs or (len(replicated) > 1 and any(map(is_differentiated, tensors_in(flat)))):
            raise GraphBreak(f"the results of `{func}` are sharded in several ways")

        for spec in specs:
            require_linear(spec.placements)
        if is_write := bool(schema_of(func).written):
            _require_writable(func, flat, wanted[0], specs[0])
        reads = {}
        for at, (each, spec) in enumerate(zip(flat, wanted, strict=False)):
            if isinstance(each, torch.Tensor):
                if type(each) is not DTensor:  # Torch has taken it as replicated.
                    each = self.wrap(Part(each, info.flat_args_schema[at]))
                reads[at] = each, spec
        found = self._operands(func, list(reads.values()), specs[0].placements)
        for at, local in zip(reads, found, strict=True):
            flat[at] = local
        local_args = pytree.tree_unflatten(flat, tree) if tree else flat
        results = local_func(*local_args, **kwargs)
        if is_write:
            return args[0]
        if isinstance(results, torch.Tensor):
            return self.wrap(Part(results, specs[0], is_computed=True))
        return type(results)(
            None if local is None else self.wrap(Part(local, spec, is_computed=True))
            for local, spec in zip(results, sharding.output_spec, strict=True)
        )

    def _lookup(
        self,
        wanted: Sequence[Any],
        result: DTensorSpec,
        table: Any,
        index: Any,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> DTensor:
        """An embedding whose rows are sharded: each rank gives zeros for the others' rows."""
        mesh, rows = result.mesh, wanted[0].placements
        if rows.count(Shard(0)) > 1 or scale_grad_by_freq or sparse or type(index) is not DTensor:
            raise GraphBreak("the program uses a sharded embedding with unusual options")
        dim = rows.index(Shard(0))
        first = mesh.get_local_rank(dim) * chunk_size(table.shape[0], mesh.size(dim))

        def on_dim(placements: Placements, placement: Any) -> Placements:
            return (*placements[:dim], placement, *placements[dim + 1 :])

        placements = on_dim(result.placements, Partial())
        everywhere = placed(index._spec, on_dim(wanted[1].placements, Replicate()))
        reads = (table, wanted[0]), (index, everywhere)
        own, shifted = self._operands(aten.embedding.default, reads, placements)
        shifted = shifted - first
        foreign = (shifted < 0) | (shifted >= len(own))
        padding = padding_idx - first if 0 <= padding_idx - first < len(own) else -1
        found = aten.embedding.default(own, shifted.masked_fill(foreign, 0), padding)
        return self._result(
            found.masked_fill(foreign[..., None], 0), mesh, placements, result.shape
        )
