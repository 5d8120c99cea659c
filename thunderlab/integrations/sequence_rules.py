"""Packed sequences and `istft`, whose lengths change with each batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.guards.native_calls import call_untraced
from thunderlab.capture.rules import torch_calls
from thunderlab.capture.tracing.dispatch_mode import TracingMode
from thunderlab.capture.tracing.numbers import VaryingInt
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import calls_of, instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_aten = torch.ops.aten
_OVERLOADS = {
    torch.istft: _aten.istft.default,
    _torch.pad_packed_sequence: _aten._pad_packed_sequence.default,
}


@calls_of(*_OVERLOADS)
def with_symbolic_length(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Their schemas take a length as a plain int, so torch's own parser would specialize it."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        with capture.tensors.paused(), capture.tensors.dispatch_keys(with_autograd=False):
            return TracingMode(capture).__torch_dispatch__(_OVERLOADS[function], (), args, kwargs)

    varies = VaryingInt in map(type, (*args, *kwargs.values()))
    is_plain = bool(args) and type(args[0]) is torch.Tensor
    return torch_calls.call(capture, dispatch if varies and is_plain else function, args, kwargs)


def lengths_of(numbers: Any) -> torch.Tensor:
    return torch.as_tensor(numbers, dtype=torch.int64, device="cpu")


@instead_of("torch.nn.utils.rnn", "pack_padded_sequence")
def pack(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A list of lengths from outside becomes an input. Each of its numbers would be a guard."""
    lengths = args[1] if args[1:] else kwargs.get("lengths")
    sources, source = capture.sources, capture.sources.source(lengths)
    is_list = type(lengths) is list and set(map(type, lengths)) == {int}
    if is_list and source is not None and not sources.has_changed(lengths):
        made = call_untraced(capture, lengths_of, lengths)
        tensor = sources.read(made, f"{sources.constant(lengths_of)}({source.name})", source.label)
        if args[1:]:
            args = (args[0], tensor, *args[2:])
        else:
            kwargs["lengths"] = tensor
    return enter(capture, function, args, kwargs)
