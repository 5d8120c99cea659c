"""What is stamped from a template is what the operator would have emitted."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlab
from thunderlab import ops
from thunderlab.ir import Builder, Origin, ShapeEnv, TensorType, Value, emit_once, surely_at_most
from thunderlab.ops import definition

CPU = torch.device("cpu")


def value(*shape, dtype=torch.float32):
    return Value(TensorType.dense(shape, dtype, CPU))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (6, 4)).transpose(1, 2).chunk(3, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        return x + F.gelu(self.out(mixed.reshape(x.shape))) * (x * x).softmax(-1)


def record_of(net):
    """Every stage with its origins, strides and edits, and with ids counted from 0."""
    fast, ids, record = thunderlab.jit(net, executors=["torch"], fallback=False), {None: None}, []

    def number(node_id):
        return ids.setdefault(node_id, len(ids))

    for length in (5, 7):
        fast(torch.randn(2, length, 8)).sum().backward()
        for trace in thunderlab.last_traces(fast) + thunderlab.last_backward_traces(fast):
            record.append(str(trace))
            for node in trace.nodes:
                origins = [o._replace(forward_node=number(o.forward_node)) for o in node.origins]
                strides = [x.type and repr(x.strides) for x in node.outputs]
                record.append((number(node.id), origins, strides))
            record += [
                (*map(number, e.removed), e.reason, *map(number, e.added)) for e in trace.edits
            ]
    return record


def test_every_stage_is_as_without_templates(monkeypatch):
    net = nn.Sequential(Block(), Block(), Block())
    net[0].qkv.weight.requires_grad_(False)
    stamped = record_of(net)
    monkeypatch.setattr(definition, "emit_once", lambda key, arguments, emit_nodes: emit_nodes())
    assert stamped == record_of(net)


@pytest.mark.parametrize("work", ["_spell", "_gradients", "_parts"])
def test_one_more_equal_layer_asks_no_operator(monkeypatch, work):
    calls, counts, original = [], [], getattr(definition, work)
    monkeypatch.setattr(definition, work, lambda *given: calls.append(1) or original(*given))
    for depth in (3, 4):
        net = nn.Sequential(*(Block() for _ in range(depth)))
        thunderlab.jit(net, executors=["c"], fallback=False)(torch.randn(2, 5, 8))
        counts.append(len(calls))
        calls.clear()
    assert counts[0] == counts[1] > 0


def test_what_python_finds_equal_is_told_apart():
    x, y, runs = value(3), value(3), []
    distinct = [
        (x, 1),
        (x, 1.0),
        (x, True),
        (x, 0.0),
        (x, -0.0),
        (x, x),
        (x, y),
        ((x,), 1),
        ([x], 1),
    ]
    distinct += [(x, {"a": 1}), (x, {"b": 1}), (value(3, dtype=torch.int8), 1)]
    with Builder():
        for arguments in distinct * 2:
            emit_once("key", arguments, lambda: runs.append(1))
    assert len(runs) == len(distinct)


def test_a_copy_has_its_own_values_ids_and_origins():
    with Builder() as builder:
        results = []
        for layer, x in enumerate((value(3), value(3))):
            builder.origins = (Origin(checkpoint=layer),)
            results.append(emit_once("key", (x,), lambda: [ops.exp(x) + x]))  # noqa: B023
            form, results[-1][0].type = results[-1][0].type, None
            results[-1].append(form)
    exp, add = builder.nodes[2:]
    assert exp.args == (x,) and add.args == (exp.output, x) and results[1] == [add.output, x.type]
    assert len({node.id for node in builder.nodes}) == 4
    assert [node.origins[0].checkpoint for node in builder.nodes] == [0, 0, 1, 1]


def test_a_new_constraint_or_default_dtype_is_noticed():
    size = ShapeEnv().symbol("size", 9, low=1)
    x, index = value(size), value(3, dtype=torch.int64)

    def answers():
        is_long = emit_once("long", (x,), lambda: surely_at_most(4, size))
        return is_long, ops.recognise(torch.ops.aten.exp.default, (index,), {}).dtype

    with Builder():
        assert answers() == (False, torch.float32)
        assert size >= 4
        torch.set_default_dtype(torch.float64)
        try:
            assert answers() == (True, torch.float64)
        finally:
            torch.set_default_dtype(torch.float32)


def test_no_operator_looks_behind_its_arguments():
    for path in set(Path(ops.__file__).parent.glob("*.py")) - {Path(definition.__file__)}:
        text = path.read_text(encoding="utf-8")
        assert ".producer" not in text and ".is_parameter" not in text, path


def test_equal_types_are_one_object_however_they_are_made():
    form = TensorType.of(torch.empty(3, 7))
    assert form is TensorType.dense([3, 7], torch.float32, CPU)
    assert form is pickle.loads(pickle.dumps(form)) is copy.deepcopy(form)
    for size in range(5000):  # More than the cache of recent ones holds.
        TensorType.dense((size,), torch.int8, CPU)
    assert form is TensorType(torch.Size((3, 7)), torch.float32, CPU, (7, 1))
