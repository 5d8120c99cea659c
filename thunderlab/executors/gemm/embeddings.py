"""Gradients of embedding tables.

torch fills a fresh table with zeros for each lookup, and then adds up the tables of a shared
weight. Here one reused table receives everything: the matmul for a tied output layer, if there
is one, and then the few rows that were looked up.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from thunderlab import ops
from thunderlab.executors.gemm.jobs import sources_of
from thunderlab.executors.gemm.launching import allocator_of, launcher, workers_for
from thunderlab.executors.gemm.matmul import MatmulJob
from thunderlab.executors.kernel.reference import Run
from thunderlab.ir import Kind, Node, Trace, Value, surely_at_most
from thunderlab.ops.layout import is_contiguous

# A smaller table costs no page faults, so there is nothing to gain.
MIN_TABLE_BYTES = 1 << 20


@dataclass
class TableSum:
    """`embedding_backward` nodes and at most one matmul, and the additions that join them."""

    last: Node
    lookups: list[Node] = field(default_factory=list)
    additions: list[Node] = field(default_factory=list)
    matmuls: list[MatmulJob] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [*self.lookups, *self.additions, *(job.node for job in self.matmuls)]

    @property
    def inputs(self) -> list[Value]:
        read = [value for node in self.lookups for value in node.inputs]
        return list(dict.fromkeys([*sources_of(self.matmuls), *read]))


def is_large_table_gradient(node: Node) -> bool:
    if node.op is not ops.embedding_backward:
        return False
    table = node.output.tensor_type
    is_plain = table.device.type == "cpu" and table.dtype is torch.float32
    is_small = surely_at_most(table.nbytes + 1, MIN_TABLE_BYTES)
    return is_plain and is_contiguous(table.shape, table.strides) and not is_small


def find_table_sums(
    trace: Trace, matmuls: Mapping[Node, MatmulJob], unfused: Container[int]
) -> Iterator[TableSum]:
    users, returned = trace.users(), set(trace.outputs)
    sums: dict[Value, TableSum] = {}
    for node in trace.nodes:
        if node.op.kind is Kind.WRITE:  # no term may be put off until its operands have changed
            yield from (each for each in sums.values() if each.lookups)
            sums.clear()
        if node.id in unfused:
            continue
        if is_large_table_gradient(node):
            sums[node.output] = TableSum(node, lookups=[node])
        elif node in matmuls and node.output.dtype is torch.float32:
            sums[node.output] = TableSum(node, matmuls=[matmuls[node]])
        elif node.op is ops.add and len(set(node.inputs) & sums.keys()) == 2:
            left, right = (sums[term] for term in node.inputs)
            total = TableSum(
                node,
                left.lookups + right.lookups,
                [*left.additions, *right.additions, node],
                left.matmuls + right.matmuls,
            )
            table = node.output
            is_private = all(users[term] == [node] and term not in returned for term in node.inputs)
            is_alike = all(term.type == table.type for term in node.inputs)
            if len(total.matmuls) <= 1 and is_private and is_alike:
                del sums[node.inputs[0]], sums[node.inputs[1]]
                sums[table] = total
    yield from (each for each in sums.values() if each.lookups)


def table_kernel(total: TableSum, library: ctypes.CDLL) -> Run:
    inputs, allocate = total.inputs, allocator_of(total.last.output)
    matmul = total.matmuls[0].own_kernel(library, inputs) if total.matmuls else None
    scatters = [
        _scatter_kernel(node, library, inputs, clears=matmul is None and position == 0)
        for position, node in enumerate(total.lookups)
    ]

    def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
        table = allocate() if matmul is None else matmul(*arguments)[0]
        for scatter in scatters:
            scatter(arguments, table)
        return [table]

    return run


def _scatter_kernel(
    node: Node, library: ctypes.CDLL, inputs: Sequence[Value], *, clears: bool
) -> Callable[[Sequence[torch.Tensor], torch.Tensor], None]:
    grad, index, rows, padding_index = node.args
    grad_at, index_at = inputs.index(grad), inputs.index(index)
    workers = workers_for(grad.numel + clears * node.output.numel)
    plan = (workers, rows, grad.shape[-1], index.numel, padding_index, int(clears))
    tensors = [grad, index, node.output]
    launch = launcher(library.embedding_gradient, plan, tensors, tensors, [])

    def scatter(arguments: Sequence[torch.Tensor], table: torch.Tensor) -> None:
        launch(arguments[grad_at].contiguous(), arguments[index_at].long().contiguous(), table)

    return scatter
