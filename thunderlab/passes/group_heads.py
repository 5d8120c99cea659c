"""Lets attention share key heads, where the program copies each for all of its query heads.

`transformers` does so whenever there is a mask, and so copies the whole cache for each token.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from thunderlab import ops
from thunderlab.ir import Kind, Node, Operator, Rewriter, Trace, Value, emit, hint, surely_equal
from thunderlab.ops.repetition import repeat_interleave
from thunderlab.passes.aliasing import private_users

# One thread sums all the gradients of a key head, so training needs enough of them.
_FEWEST_KEY_HEADS_IN_TRAINING = 8


def group_heads(trace: Trace, *, trains: bool) -> Trace:
    """`trace` itself if no attention on a CPU reads such copies."""
    attentions = [n for n in trace.nodes if n.op is ops.attention or n.op is ops.attention_forward]
    if not attentions:
        return trace
    users = private_users(trace)
    # A copy keeps what its original held before a write.
    counts = itertools.accumulate(node.op.kind is Kind.WRITE for node in trace.nodes)
    writes = dict(zip(trace.nodes, counts, strict=True))
    found = {
        node: pair
        for node in attentions
        if (pair := _repeating_both(node, users, trains))
        and all(writes[each] == writes[node] for each in pair)
    }
    if not found:
        return trace
    with Rewriter(trace, "group heads") as rewriter:
        for node in trace.nodes:
            if node not in found:
                rewriter.keep(node)
                continue
            args = [rewriter.lookup(each) if type(each) is Value else each for each in node.args]
            with rewriter.replacing([node], "its query heads share their key heads"):
                for at, original in enumerate((rewriter.lookup(n.args[0]) for n in found[node]), 1):
                    args[at] = ops.reshaped(original, (*original.shape[:2], *original.shape[-2:]))
                types = [each.type for each in node.outputs]
                emit(node.op, tuple(args), types if node.unpacks else types[0])
            results = rewriter.nodes[-1].outputs
            for before, after in zip(node.outputs, results, strict=True):
                rewriter.bind(before, after)
        return rewriter.finish()


def _repeating_both(node: Node, users: Mapping[Value, Sequence[Node]], trains: bool) -> list[Node]:
    """For its keys and its values. Empty unless both are repeated alike."""
    query = node.args[0]
    if query.ndim != 4 or query.device.type != "cpu":
        return []
    found = [maker for each in node.args[1:3] if (maker := _repeating(each, users))]
    if len(found) != 2:
        return []
    key, value = (maker.args[0] for maker in found)
    is_few = trains and hint(key.shape[0] * key.shape[1]) < _FEWEST_KEY_HEADS_IN_TRAINING
    return found if surely_equal(key.shape[1], value.shape[1]) and not is_few else []


def _repeating(heads: Value, users: Mapping[Value, Sequence[Node]]) -> Node | None:
    """The `repeat_interleave` or `expand` from which `heads` comes, by values that nobody sees."""

    def maker(value: Value, op: Operator) -> Node | None:
        while (node := value.producer) is not None and len(users.get(value, ())) == 1:
            if node.op is not ops.clone:
                return node if node.op is op else None
            value = node.args[0]
        return None

    if node := maker(heads, repeat_interleave):
        return node if node.args[2] == 1 else None
    reshape = maker(heads, ops.reshape)
    expand = maker(reshape.args[0], ops.expand) if reshape else None
    if expand is None or expand.args[0].ndim != 5 or expand.output.ndim != 5:
        return None
    batch, count, _, rows, depth = expand.output.shape
    found = (*expand.args[0].shape, heads.shape[0], *heads.shape[2:])
    wanted = (batch, count, 1, rows, depth, batch, rows, depth)
    return expand if all(map(surely_equal, found, wanted)) else None
