"""Cuts long segments, so that the later layers' gradients are sent while backward goes on.

Autograd calls a parameter's hooks when the node that makes its gradient returns, and runs them
before any other node. The cuts do not depend on the sizes of activations, so ranks agree on them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from thunderlab.autodiff.segments import gradient_sources
from thunderlab.distributed.capture.wrapper_rules import gradient_bucket_bytes
from thunderlab.ir import Node, Value

# Each piece is an autograd node, and no kernel spans two.
_MAX_PIECES = 32


def cut_into_buckets(nodes: list[Node], inputs: set[Value]) -> list[list[Node]]:
    """Consecutive runs of `nodes`, each of which finishes about a bucket of gradients."""
    if (bucket_bytes := gradient_bucket_bytes()) is None:
        return [nodes]
    weights = _finished_bytes(nodes, {value for value in inputs if value.is_parameter})
    least = max(bucket_bytes, sum(weights) // _MAX_PIECES, 1)
    crossing = _crossing_counts(nodes)
    before = [0, *itertools.accumulate(weights)]
    cuts = [len(nodes)]
    while True:
        full = [at for at in range(cuts[-1] - 1, 0, -1) if before[cuts[-1]] - before[at] >= least]
        if not full or not before[full[0]]:
            break
        # Few values cross between layers, where a cut also parts the fewest fused operations.
        limit = before[cuts[-1]] - 2 * (before[cuts[-1]] - before[full[0]])
        near = [at for at in full if before[at] >= max(limit, 1)]
        cuts.append(min(near, key=crossing.__getitem__))
    return [list(nodes[start:stop]) for start, stop in itertools.pairwise([0, *cuts[::-1]])]


def _finished_bytes(nodes: Sequence[Node], parameters: set[Value]) -> list[int]:
    """For each node, the size of the parameters that it is the first to read."""
    unread = set(parameters)
    sizes = []
    for node in nodes:
        new = unread.intersection(gradient_sources(node))
        unread -= new
        sizes.append(sum(value.tensor_type.nbytes for value in new))
    return sizes


def _crossing_counts(nodes: Sequence[Node]) -> list[int]:
    """For each position, how many values are made before it and read from it on."""
    last_read = {value: at for at, node in enumerate(nodes) for value in gradient_sources(node)}
    steps = [0] * (len(nodes) + 1)
    for at, node in enumerate(nodes):
        for value in node.outputs:
            if value in last_read:
                steps[at + 1] += 1
                steps[last_read[value] + 1] -= 1
    return list(itertools.accumulate(steps))
