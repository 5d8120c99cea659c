"""Dropout's masks. torch draws them a number at a time, which is a fifth of a transformer's step.

The kernel draws the same numbers from torch's own generator, and leaves it as torch would.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.gemm.launching import launcher
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, TensorType, Trace, Value, surely_at_most, surely_equal
from thunderlab.util.locks import reentrant_lock

MIN_DRAWS = 1 << 12  # For fewer, copying the generator's state costs more than it saves.
_OVERLOADS = (torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float)
_BITS_OF_ONE = {
    torch.bool: 1,
    torch.float16: 0x3C00,
    torch.bfloat16: 0x3F80,
    torch.float32: 0x3F800000,
}
_lock = reentrant_lock()  # Two calls that began from one state would draw the same mask.


class Draw(NamedTuple):
    """`nodes` are a `bernoulli`, and the comparison that makes it bool if that alone reads it."""

    nodes: list[Node]
    template: list[
        Node
    ]  # the `full` and any copies of it that give it its shape; they need not run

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


def _advancing(library: ctypes.CDLL, mask: Value, p: float) -> Run:
    """A function from a generator's state, which it changes, to the mask."""
    state = Value(TensorType.of(torch.default_generator.get_state()))
    plan = (mask.numel, math.ceil(p * 2**53), mask.dtype.itemsize, _BITS_OF_ONE[mask.dtype])
    return launcher(library.bernoulli, plan, [state, mask], [state], [mask])


@functools.cache
def draws_as_torch(library: ctypes.CDLL) -> bool:
    """Some builds of torch leave `bernoulli_` to MKL, which has a generator of its own."""
    generator = torch.Generator("cpu")
    expected = torch.empty(MIN_DRAWS + 1, dtype=torch.float32, device="cpu")
    expected[:1].uniform_(generator=generator)  # Now pairs of words straddle the state's end.
    state = generator.get_state()
    (mask,) = _advancing(library, Value(TensorType.of(expected)), 0.7)(state)
    expected.bernoulli_(0.7, generator=generator)
    return torch.equal(mask, expected) and torch.equal(state, generator.get_state())


def draw_kernel(draw: Draw, library: ctypes.CDLL) -> Run:
    p = _probability(draw.nodes[0])
    return functools.partial(_draw, _advancing(library, draw.nodes[-1].output, p), p)


def _draw(advance: Run, p: float, *template: torch.Tensor) -> Sequence[torch.Tensor]:
    generator = torch.default_generator
    with _lock:
        before = generator.get_state()
        (mask,) = advance(state := before.clone())
        if torch.equal(generator.get_state(), before):
            generator.set_state(state)
        else:  # Another thread has drawn from it meanwhile, or has seeded it.
            mask.bernoulli_(p)
    return [mask]
