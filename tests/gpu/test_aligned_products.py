import functools

import pytest
import torch
import torch.nn.functional as F

import thunderlab
from tests.gpu.programs import BF16, F32, normal
from tests.gpu.support import check_program, check_sizes, needs_gpu
from thunderlab import ops
from thunderlab.passes import pad_matmuls as alignment
from thunderlab.runtime import stages


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    on_device = functools.partial(alignment.pad_matmuls, device_type=request.param)
    monkeypatch.setattr(stages, "pad_matmuls", on_device)
    monkeypatch.setattr(alignment, "_SHORTEST_SIDE", 16)
    return request.param


def sides_of_products(rows, inputs, outputs, dtype, device):
    shapes = (2, rows // 2, inputs), (outputs, inputs), (outputs,)
    program = (F.linear, *(normal(*shape, dtype=dtype) for shape in shapes))
    fast = check_program(program, device, ["triton"])
    traces = thunderlab.last_traces(fast)[-1], thunderlab.last_backward_traces(fast)[-1]
    products = [n for trace in traces for n in trace.nodes if n.op in (ops.linear, ops.matmul)]
    assert len(products) == 3
    return {side for node in products for side in node.args[1].shape} - {rows}


@pytest.mark.parametrize(("inputs", "outputs"), [(24, 37), (21, 40), (21, 37)])
def test_both_passes_multiply_aligned_matrices(inputs, outputs, device):
    assert sides_of_products(32, inputs, outputs, BF16, device) == {24, 40}


@pytest.mark.parametrize(("rows", "dtype"), [(2, BF16), (32, F32)])
def test_few_rows_and_float32_are_left_alone(rows, dtype, device):
    assert sides_of_products(rows, 21, 37, dtype, device) == {21, 37}


def test_symbolic_rows_are_padded_beside_and_symbolic_weights_pin_nothing(device):
    layer = torch.nn.Linear(21, 37).to(device, BF16).requires_grad_(False)

    def makers(rows, outputs):
        return normal(rows, 21, dtype=BF16), normal(outputs, 37, dtype=BF16)

    program = (lambda x, w: F.linear(layer(x), w), makers, [(32, 19), (5, 8), (40, 3), (17, 20)])
    fast = check_sizes(program, device, ["triton"])
    products = [n for n in thunderlab.last_traces(fast)[-1].nodes if n.op is ops.linear]
    assert [node.args[1].shape[1] for node in products] == [24, 37]
    assert thunderlab.cache_misses(fast) == 1
