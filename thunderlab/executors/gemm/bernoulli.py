"""Dropout's masks. torch draws them a number at a time, which is a fifth of a transformer's step.

The kernel draws the same numbers from torch's own generator, and leaves it as torch would.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.gemm.launching import allocator_of
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, Trace, Value, surely_at_most, surely_equal

MIN_DRAWS = 1 << 12  # Fewer would not repay the building of a kernel.
_TRIAL_SEED, _TRIAL_DRAWS = 0x123456789ABCDEF, 4099
_OVERLOADS = (torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float)
_BITS_OF_ONE = {
    torch.bool: 1,
    torch.float16: 0x3C00,
    torch.bfloat16: 0x3F80,
    torch.float32: 0x3F800000,
}
_pack = struct.Struct("4q").pack  # the `Bernoulli` structure of bernoulli.c


class Draw(NamedTuple):
    """`nodes` are a `bernoulli`, and the comparison that makes it bool if that alone reads it."""

    nodes: list[Node]
    template: list[Node]  # the `full`, and any copies, that give its shape and need not run

    @property
    def inputs(self) -> Sequence[Value]:
        return () if self.template else self.nodes[0].inputs


def _probability(node: Node) -> Any:
    return node.args[1] if len(node.args) > 1 else 0.5  # The dispatcher leaves out a default.


def is_large_draw(node: Node) -> bool:
    """With a number for `p`, from the default generator."""
    if getattr(node.op, "overload", None) not in _OVERLOADS:
        return False
    mask = node.output
    return (
        all(each is None for each in node.kwargs.values())
        and type(_probability(node)) is float
        and mask.device.type == "cpu"
        and mask.dtype in _BITS_OF_ONE
        and not surely_at_most(mask.numel + 1, MIN_DRAWS)
    )


def find_draws(trace: Trace, unfused: Container[int]) -> Iterator[Draw]:
    users, returned, nodes = trace.users(), set(trace.outputs), set(trace.nodes)
    for node in filter(is_large_draw, trace.nodes):
        if node.id in unfused:
            continue
        mask = node.output
        readers = [] if mask in returned else users.get(mask, [])
        is_narrowed = len(readers) == 1 and _narrows(readers[0], mask, unfused)
        yield Draw([node, *readers] if is_narrowed else [node], _template(node.args[0], nodes))


def _template(value: Value, nodes: Container[Node]) -> list[Node]:
    chain: list[Node] = []
    while (node := value.producer) is not None and node in nodes:
        chain.append(node)
        if node.op is not ops.clone:
            return chain if node.op is ops.full and not node.inputs else []
        value = node.args[0]
    return []


def _narrows(node: Node, mask: Value, unfused: Container[int]) -> bool:
    if node.op is not ops.ne or node.id in unfused or type(node.args[1]) not in (int, float):
        return False
    return node.args[1] == 0 and all(map(surely_equal, node.output.strides, mask.strides))


def _address(generator: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(generator._cdata)


def _fill(library: ctypes.CDLL, mask: torch.Tensor, p: float, generator: torch.Generator) -> None:
    """`mask` has no gaps, and is drawn in the order of its memory."""
    plan = _pack(mask.numel(), math.ceil(p * 2**53), mask.itemsize, _BITS_OF_ONE[mask.dtype])
    library.bernoulli(_address(generator), ctypes.c_void_p(mask.data_ptr()), plan)


@functools.cache
def draws_as_torch(library: ctypes.CDLL) -> bool:
    """The generator's layout is private, and some builds of torch leave `bernoulli_` to MKL."""
    ours, theirs = generators = [torch.Generator("cpu").manual_seed(_TRIAL_SEED) for _ in range(2)]
    address, seed = _address(ours), ctypes.c_uint64(_TRIAL_SEED)
    if not library.is_laid_out_as_expected(address, seed):
        return False
    mask, expected = torch.empty(2, _TRIAL_DRAWS, dtype=torch.float32, device="cpu")
    for generator in generators:  # Now pairs of words straddle the state's end.
        mask[:1].uniform_(generator=generator)
    _fill(library, mask, 0.7, ours)
    expected.bernoulli_(0.7, generator=theirs)
    return torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state())


def draw_kernel(draw: Draw, library: ctypes.CDLL) -> Run:
    allocate = allocator_of(draw.nodes[-1].output)
    return functools.partial(_draw, library, allocate, _probability(draw.nodes[0]))


def _draw(
    library: ctypes.CDLL, allocate: Callable[[], torch.Tensor], p: float, *template: torch.Tensor
) -> list[torch.Tensor]:
    _fill(library, mask := allocate(), p, torch.default_generator)
    return [mask]
