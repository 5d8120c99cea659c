"""Finds the pointwise nodes that a matmul or convolution can run on each block of its result.

An activation, a gate, a residual or an inference batch norm then costs no pass over memory.
"""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thunderlab import ops
from thunderlab.executors.c import expressions
from thunderlab.executors.fusion.groups import pads_outer_axes
from thunderlab.executors.gemm.operands import Neighbours, Operand, as_it_is, effects_up_to
from thunderlab.ir import Kind, Node, Trace, Value, dense_strides, surely_at_most, surely_equal

MAX_STREAMS = 4  # as in epilogue.h
_MAX_NODES = 48
_CHECKED = ("sin", "cos")  # Their C holds only for angles that a fused kernel checks.
_IN_ROW, _IN_COLUMN = "[row % channels]", "[column + j]"


class ResultMatrix(NamedTuple):
    """A dense result as rows of `width` elements, which hold one of its channels or all of them."""

    width: int
    channel_axis: int  # counted from the end, as operands broadcast
    channels_are_rows: bool = False
    has_tall_blocks: bool = False  # of whole rows, which repay computing a number for each column


class Read(NamedTuple):
    """`subscript` is the C that picks its element, or "" where that lies as in the result."""

    operand: Operand
    subscript: str


@dataclass
class Epilogue:
    """`nodes` compute `outputs` from `product`, the result or its reshape.

    The first output takes the result's memory.
    """

    matrix: ResultMatrix
    channels: int
    product: Value
    nodes: list[Node]
    reads: dict[Value, Read]
    outputs: list[Value]
    address: int = 0  # of its C function, once that is built

    @property
    def streams(self) -> list[Value]:
        """The other tensors that are laid out like the result."""
        read = [each.operand.source for each in self.reads.values() if not each.subscript]
        return list(dict.fromkeys([*self.outputs[1:], *read]))

    @property
    def tensors(self) -> list[Value]:
        read = [each.operand.source for each in self.reads.values()]
        return list(dict.fromkeys([*self.outputs[:1], *self.streams, *read]))


def fields_of(epilogue: Epilogue | None) -> list[int]:
    """The `EpiloguePlan` structure of epilogue.h."""
    if epilogue is None:
        return [0] * 5
    streams = epilogue.streams
    narrow = sum((each.dtype is torch.bfloat16) << at for at, each in enumerate(streams))
    return [epilogue.address, epilogue.matrix.width, epilogue.channels, len(streams), narrow]


class Varies(enum.IntFlag):
    """Along what of the result a value in an epilogue changes."""

    BY_ROW = 1
    BY_COLUMN = 2


def variation_of(read: Read) -> Varies:
    known = {"": Varies.BY_ROW | Varies.BY_COLUMN, "[0]": Varies(0), _IN_COLUMN: Varies.BY_COLUMN}
    return known.get(read.subscript, Varies.BY_ROW)


class EpilogueFinder:
    """Ask for the last job first: of two results that meet, the later one has both at hand.

    `taken` holds the nodes that other kernels replace or read through.
    """

    def __init__(self, trace: Trace, unfused: Container[int], taken: Iterable[Node]) -> None:
        self._nodes, self._unfused, self._taken = trace.nodes, unfused, set(taken)
        self._around = Neighbours(trace, unfused)
        self._users, self._returned = trace.users(), set(trace.outputs)
        self._position = {node: at for at, node in enumerate(trace.nodes)}
        self._effects = effects_up_to(trace)

    def find(self, job: Node, matrix: ResultMatrix) -> Epilogue | None:
        """None unless it saves a kernel: one that runs anyway computes these nodes at no cost."""
        product, nodes = job.output, []
        if (reshape := self._reshape_of(product, matrix)) is not None:
            product, nodes = reshape.output, [reshape]
        chain = self._readers_of(product, job, matrix)
        if not chain:
            return None
        nodes += chain
        self._add_operands(nodes, job, product, matrix)
        nodes.sort(key=self._position.__getitem__)
        values = [job.output, *(node.output for node in nodes)]
        reads = {
            value: read
            for node in nodes
            for value in node.inputs
            if value not in values and (read := self._read(value, product, matrix))
        }
        outputs = [value for value in values if self._is_needed_outside(value, nodes)]
        channels = product.shape[matrix.channel_axis]
        found = Epilogue(matrix, channels, product, nodes, reads, outputs)
        if not outputs or len(found.streams) > MAX_STREAMS or len(nodes) > _MAX_NODES:
            return None
        if any(each.dtype not in (torch.float32, product.dtype) for each in outputs):
            return None
        for each in outputs:
            users = list(self._others(each, nodes))
            is_stored_anyway = matrix.has_tall_blocks and len(users) > 1
            if not is_stored_anyway and any(map(self._would_fuse, users)):
                return None
        self._taken.update(nodes, *(each.operand.views for each in reads.values()))
        return found

    def _reshape_of(self, product: Value, matrix: ResultMatrix) -> Node | None:
        """Its only reader, if that leaves the rows as they are."""
        users = self._users.get(product, [])
        if len(users) != 1 or matrix.channel_axis != -1:
            return None
        (node,) = users
        is_reshape = node.op is ops.reshape and node not in self._taken and node.output.ndim
        return node if is_reshape and surely_equal(node.output.shape[-1], matrix.width) else None

    def _readers_of(self, product: Value, job: Node, matrix: ResultMatrix) -> list[Node]:
        """In order, up to the first that has to run apart: the kernel stands at the last one."""
        chain: list[Node] = []
        computed = {product}
        waiting = [self._position[user] for user in self._users.get(product, [])]
        while waiting:
            node = self._nodes[heapq.heappop(waiting)]
            if chain and node is chain[-1]:
                continue
            if not (
                self._can_run(node, job, computed, product, matrix)
                and self._subscript(as_it_is(node.output), product, matrix) == ""
                and node.output.ndim == product.ndim
            ):
                break
            chain.append(node)
            computed.add(node.output)
            for user in self._users.get(node.output, []):
                heapq.heappush(waiting, self._position[user])
        return chain

    def _add_operands(
        self, nodes: list[Node], job: Node, product: Value, matrix: ResultMatrix
    ) -> None:
        """Adds what only `nodes` read, unless it would be computed again for every few rows."""
        waiting = list(nodes)
        while waiting and len(nodes) <= _MAX_NODES:
            for value in waiting.pop().inputs:
                node = value.producer
                if node is None or node in nodes or self._is_needed_outside(value, nodes):
                    continue
                if _adds_a_product(node):  # That one's epilogue keeps one term alive, not all.
                    continue
                subscript = self._subscript(as_it_is(value), product, matrix)
                is_cheap = subscript != _IN_COLUMN or matrix.has_tall_blocks
                if (
                    subscript is not None
                    and is_cheap
                    and self._can_run(node, job, (), product, matrix)
                ):
                    nodes.append(node)
                    waiting.append(node)

    def _can_run(
        self,
        node: Node,
        job: Node,
        computed: Container[Value],
        product: Value,
        matrix: ResultMatrix,
    ) -> bool:
        if node not in self._position or node in self._taken or node.id in self._unfused:
            return False
        return (
            _has_c(node, product.dtype)
            and self._effects[node] == self._effects[job]
            and all(each in computed or self._read(each, product, matrix) for each in node.inputs)
        )

    def _read(self, value: Value, product: Value, matrix: ResultMatrix) -> Read | None:
        if value.dtype not in (torch.float32, product.dtype) or value.device.type != "cpu":
            return None
        operand = self._around.operand(value)
        subscript = (
            self._subscript(operand, product, matrix) if surely_equal(operand.offset, 0) else None
        )
        return None if subscript is None else Read(operand, subscript)

    @staticmethod
    def _subscript(operand: Operand, product: Value, matrix: ResultMatrix) -> str | None:
        shape, added = product.shape, product.ndim - len(operand.shape)
        if added < 0:
            return None
        sizes, steps = (1,) * added + operand.shape, (0,) * added + operand.strides
        if not all(
            surely_equal(a, 1) or surely_equal(a, b) for a, b in zip(sizes, shape, strict=True)
        ):
            return None

        def has(strides: Sequence[int]) -> bool:
            return all(
                surely_equal(whole, 1) or surely_equal(0 if surely_equal(size, 1) else step, wanted)
                for whole, size, step, wanted in zip(shape, sizes, steps, strides, strict=True)
            )

        along_channels = [0] * len(shape)
        if has(product.strides):
            return ""
        if has(along_channels):
            return "[0]"
        along_channels[matrix.channel_axis] = 1
        if not matrix.channels_are_rows:
            return _IN_COLUMN if has(along_channels) and surely_at_most(2, matrix.width) else None
        if has(along_channels):
            return _IN_ROW
        return "[row]" if has([*dense_strides(shape[:2]), *along_channels[2:]]) else None

    def _others(self, value: Value, nodes: Container[Node]) -> Iterator[Node]:
        return (user for user in self._users.get(value, []) if user not in nodes)

    def _is_needed_outside(self, value: Value, nodes: Container[Node]) -> bool:
        return value in self._returned or any(self._others(value, nodes))

    def _would_fuse(self, node: Node) -> bool:
        if node in self._taken and node.op.kind is not Kind.VIEW:
            return False
        if node.op.kind is Kind.VIEW:
            return any(map(self._would_fuse, self._users.get(node.output, [])))
        if pads_outer_axes(node) and len(self._users.get(node.output, [])) > 2:
            return False  # Pooling reads each element so often that it is stored first.
        return node.op.kind not in (Kind.LIBRARY, Kind.OPAQUE, Kind.KERNEL)


def _adds_a_product(node: Node) -> bool:
    makers = [value.producer for value in node.inputs] if node.op is ops.add else []
    return len(makers) == 2 and any(each and each.op is ops.matmul for each in makers)


def _has_c(node: Node, dtype: torch.dtype) -> bool:
    """After a product in `dtype`."""
    if node.op.kind is not Kind.POINTWISE or node.op.name in (*_CHECKED, "clone"):
        return False
    if any(
        each.dtype not in (torch.float32, dtype, torch.bool) for each in (*node.inputs, node.output)
    ):
        return False
    if node.op is ops.cast:
        return True
    numbers = [argument for argument in node.args if type(argument) is not Value]
    return (
        all(type(number) in (bool, int, float) for number in numbers)
        and (operand_dtype(node) is not torch.bfloat16 or all(map(_is_exact_in_bf16, numbers)))
        and expressions.supports(node.op.name, operand_dtype(node))
    )


def _is_exact_in_bf16(number: float) -> bool:
    """Eager rounds some numbers beside a bf16 tensor, and not others."""
    return number == 0 or (2**-100 < abs(number) < 2**60 and math.frexp(number)[0] * 256 % 1 == 0)


def operand_dtype(node: Node) -> torch.dtype:
    """Of its numbers too. The condition of `where` aside, all operands have one type."""
    return node.output.dtype if node.op is ops.where else node.inputs[0].dtype
