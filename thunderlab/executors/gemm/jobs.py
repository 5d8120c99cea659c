"""What the executor needs to know of a node that it could run."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab.executors.gemm.epilogues import Epilogue, ResultMatrix
from thunderlab.executors.gemm.operands import Neighbours, Operand
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Node, TensorType, Value, dense_strides
from thunderlab.ops.definition import Defined


class Unsuitable(Exception):
    """The node is left to the next executor. The message says why."""


class Sample(NamedTuple):
    """A small problem that stands for a shape bucket. It has types in place of tensors."""

    op: Defined
    args: tuple[Any, ...]
    weight_at: int | None = None  # the argument that a model is unlikely to have in the cache
    results: tuple[TensorType, ...] = ()  # if their layouts are not those that torch would choose
    margin: float = 1.0  # what another provider has to win by, beyond the usual


class Job:
    """One node, with the views of its operands folded in. Making one may raise `Unsuitable`."""

    node: Node
    library: str
    operands: Sequence[Operand | None]
    work: int  # multiply-adds
    dimensions: tuple[int, ...]  # the sizes that `sample` takes
    limits: tuple[tuple[int, int], ...] = ()  # sizes, and the most that the kernel takes of each
    widening: Node | None = None  # a cast of the result, which the kernel does too
    taken_in: Sequence[Node] = ()  # earlier nodes whose results the kernel writes too
    matrix: ResultMatrix | None = None  # set if the kernel can run an epilogue
    epilogue: Epilogue | None = None

    def __init__(self, node: Node, around: Neighbours) -> None:
        raise NotImplementedError

    @property
    def nodes(self) -> list[Node]:
        """Those that a kernel replaces."""
        if self.epilogue is not None:
            return [self.node, *self.epilogue.nodes]
        return [self.node] if self.widening is None else [self.node, self.widening]

    @property
    def outputs(self) -> Sequence[Value]:
        return self.nodes[-1].outputs if self.epilogue is None else self.epilogue.outputs

    @property
    def result_tensors(self) -> list[Value]:
        """The tensor that receives the sums, and the others that an epilogue takes."""
        return list(self.outputs) if self.epilogue is None else self.epilogue.tensors

    @property
    def all_operands(self) -> list[Operand]:
        reads = self.epilogue.reads.values() if self.epilogue else ()
        return [*filter(None, self.operands), *(read.operand for read in reads)]

    def sample(self, dimensions: Sequence[int]) -> Sample:
        """`dimensions` are those of one call."""
        raise NotImplementedError

    def own_kernel(self, library: ctypes.CDLL, inputs: Sequence[Value]) -> Run:
        raise NotImplementedError

    def onednn_kernel(self, inputs: Sequence[Value]) -> Run | None:
        """None where oneDNN has nothing to offer beyond torch's own call."""
        return None


def sources_of(jobs: Sequence[Job]) -> list[Value]:
    return list(dict.fromkeys(each.source for job in jobs for each in job.all_operands))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsuitable(reason)


def require_dtype(value: Value, *dtypes: torch.dtype) -> None:
    name = str(value.dtype).removeprefix("torch.")
    require(value.dtype in dtypes, f"it has no kernel for this operation in {name}")


def cpu_type(
    shape: Sequence[int], dtype: torch.dtype, like: Sequence[int] | None = None
) -> TensorType:
    return TensorType(tuple(shape), dtype, torch.device("cpu"), dense_strides(shape, like))


def nearest_power_of_two(size: int) -> int:
    return 1 << ((2 * size * size).bit_length() - 1) // 2


def cut_down(sizes: Sequence[int], is_small: Callable[..., bool]) -> list[int]:
    """The nearest powers of two, with the largest halved until `is_small(*sizes)`.

    None is halved below four, so that a dimension which was there stays there.
    """
    rounded = list(map(nearest_power_of_two, sizes))
    while not is_small(*rounded) and max(rounded) > 4:
        rounded[rounded.index(max(rounded))] //= 2
    return rounded
