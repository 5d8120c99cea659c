"""Torch's own graphs and allocator, on a device that refuses what a stream capture forbids."""

import gc
import threading

import pytest
import torch

import thunderlab
from tests.gpu.pretend.device import is_allocated, variable, work_of
from tests.gpu.support import assert_ran_on
from thunderlab.executors.cudagraphs.recording import GraphRecorder

GPU = torch.device("cuda", 0)


def record(run):
    return GraphRecorder(GPU).record(run, run)[0]


@pytest.mark.parametrize("is_cache_emptied", [False, True])
def test_a_graph_keeps_its_cublas_workspace_when_torch_frees_that(is_cache_emptied):
    x = torch.ones(64, 64, device=GPU)
    replay, workspace = record(lambda: [x @ x]), variable("blas_workspace").value
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does, and a graph's destructor from 2.13
    if is_cache_emptied:
        torch.cuda.empty_cache()
    assert is_allocated(workspace)

    def allocate():
        made = [torch.empty(size << 20, dtype=torch.uint8, device=GPU) for size in (32, 8, 8, 4)]
        assert not any(0 <= workspace - each.data_ptr() < each.nbytes for each in made)
        return made

    record(allocate)
    assert work_of(replay).graph_launches == 1


def test_threads_record_one_at_a_time():
    x, is_capturing, replays = torch.ones(3, device=GPU), threading.Event(), []
    second = threading.Thread(target=lambda: replays.append(record(lambda: [x + 1])))

    def first():
        if torch.cuda.is_current_stream_capturing():
            is_capturing.set()
            second.start()
            second.join(0.2)  # It has to wait for this capture, so it cannot end.
        return [x * 2]

    replays.append(record(first))
    second.join()
    assert is_capturing.is_set() and len(replays) == 2


def test_a_graph_is_recorded_on_a_gpu_that_the_allocators_cache_fills(monkeypatch):
    def run():
        return [torch.empty(1 << 30, dtype=torch.uint8, device=GPU).zero_()]

    record(lambda: [torch.ones(1, device=GPU)])
    gc.collect()
    torch.cuda.empty_cache()
    monkeypatch.setattr(variable("capacity"), "value", variable("allocated").value + (3 << 29))
    assert work_of(record(run)).graph_launches == 1


def test_no_collection_destroys_another_graph_during_a_capture():
    x, held = torch.ones(3, device=GPU), []
    held.append(record(lambda: [x + 1]))

    def run():
        if torch.cuda.is_current_stream_capturing():
            cycle = [held.pop()]
            cycle.append(cycle)
            del cycle
            assert len([[] for _ in range(200_000)])  # enough to start any collection
        return [x * 2]

    gc.collect()
    assert work_of(record(run)).graph_launches == 1 and gc.isenabled()


def test_a_backward_pass_is_recorded_again_under_another_precision():
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).to(GPU)
    fast = thunderlab.jit(layers, executors=["cudagraphs"], fallback=False)
    x = torch.ones(4, 8, device=GPU)

    def step(precision):
        loss = fast(x).sum()
        with torch.backends.flags(fp32_precision=precision):
            return work_of(torch.autograd.grad, loss, list(layers.parameters()))

    assert [step("ieee") for _ in range(8)][-1].graph_launches == 1
    later = [step("tf32") for _ in range(8)]
    assert (later[0].graph_launches, later[-1].graph_launches) == (0, 1)
    assert_ran_on(fast, "cudagraphs")
