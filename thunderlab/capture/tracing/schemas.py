"""What a torch operator's schema and tags say about it, and what they leave out."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from thunderlab import _torch

Where = int | str

# Their own code reads these arguments from memory, unseen by the dispatcher.
_READ_DIRECTLY = {
    "tensor_indices_or_sections", "batch_sizes", "lengths", "input_lengths", "target_lengths",
}  # fmt: skip
# The normalisations write these without saying so in their schemas.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# What these decompose into depends on the grad mode, which a trace does not have.
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}  # The lengths decide their shapes.
# The parts of the others would hold only for the lengths and sizes of one batch.
_KEPT_WHOLE = {*_RECURRENT, *_PACKING, "ctc_loss", "stft", "istft"}
_COMPOSITE = _torch.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True)
class Schema:
    namespace: str
    name: str
    names: tuple[str, ...]
    written: tuple[int, ...]
    read_directly: tuple[int, ...]
    statistics: tuple[int, ...]
    scalars: tuple[int, ...]
    is_builtin: bool
    is_composite: bool
    calls_operators: bool  # As composites and recurrent layers do, and a custom one may.
    is_random: bool
    changes_metadata: bool
    shape_depends_on_data: bool
    returns_a_list: bool
    returns_a_number: bool
    functional: Any  # For an in-place or out= operator: the one that returns the result instead.

    def locate(self, position: int, args: tuple[Any, ...]) -> Where:
        return position if position < len(args) else self.names[position]

    def argument(self, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[position] if position < len(args) else kwargs.get(self.names[position])

    def written_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
        """The positions of the arguments that this call writes to."""
        positions = self.written
        if self.statistics:
            flags = (
                self.names.index(n) for n in ("training", "use_input_stats") if n in self.names
            )
            if all(self.argument(flag, args, kwargs) for flag in flags):
                positions = tuple(sorted({*positions, *self.statistics}))
        return tuple(at for at in positions if self.argument(at, args, kwargs) is not None)


def _inputs(overload: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]


def _has_composite(overload: Any) -> bool:
    """The overload's own method also counts decompositions in Python, which `_op_dk` cannot run."""
    return _torch.dispatch_has_kernel_for_dispatch_key(overload.name(), _COMPOSITE)


def _functional(overload: Any, name: str) -> Any:
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    for candidate in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        if not candidate._schema.is_mutable and _inputs(candidate) == _inputs(overload):
            return candidate
    return None


@functools.cache
def schema_of(overload: Any) -> Schema:
    arguments, tags, name = (
        overload._schema.arguments,
        overload.tags,
        overload.overloadpacket.__name__,
    )
    names = tuple(each.name for each in arguments)
    is_builtin = overload.namespace == "aten"
    written = tuple(
        at for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    )
    is_norm = is_builtin and "backward" not in name and "no_" not in name
    is_taken_apart = is_builtin and name not in _KEPT_WHOLE
    return Schema(
        overload.namespace,
        name,
        names,
        written,
        tuple(at for at, each in enumerate(names) if is_taken_apart and each in _READ_DIRECTLY),
        tuple(at for at, each in enumerate(names) if is_norm and each in _RUNNING_STATISTICS),
        tuple(at for at, each in enumerate(arguments) if "number" in str(each.type)),
        is_builtin,
        is_taken_apart and _has_composite(overload),
        not is_builtin or name in _RECURRENT or (is_taken_apart and _has_composite(overload)),
        # Nothing says whether a custom operator draws random numbers.
        torch.Tag.nondeterministic_seeded in tags or not is_builtin,
        torch.Tag.inplace_view in tags,
        torch.Tag.dynamic_output_shape in tags or not is_builtin or name in _PACKING,
        any("List" in str(each.type) for each in overload._schema.returns),
        torch.Tag.data_dependent_output in tags,
        _functional(overload, name) if is_builtin and len(written) == 1 else None,
    )


def decompose(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ composite, rather than any Python decomposition that an import has added."""
    return overload._op_dk(_COMPOSITE, *args, **kwargs)
