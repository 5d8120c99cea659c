import functools

import pytest
import torch

import thunderlab
from tests.gpu.support import assert_matches, needs_gpu
from thunderlab.ir import Kind
from thunderlab.passes.gather_checks import gather_checks
from thunderlab.runtime import stages


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    on_device = functools.partial(gather_checks, device_type=request.param)
    monkeypatch.setattr(stages, "gather_checks", on_device)
    return request.param


def checks_of(fast):
    nodes = thunderlab.last_traces(fast)[-1].nodes
    return [node.op.name for node in nodes if node.op.kind is Kind.CHECK]


def branches(x):
    y = x + 1 if x[0] > 0 else x - 1
    y = y * 2 if y.sum() > 0 else y * 3
    return y.sin() if y[1] > 0 else y.cos()


def test_three_branches_make_one_check_and_each_can_fail(device):
    fast = thunderlab.jit(branches, fallback=False)
    for values in [(1, 2, 3), (-1, 5, 3), (1, 2, -9), (1, -4, 9), (2, 3, 4), (-2, 6, 3)]:
        x = torch.tensor(values, dtype=torch.float32, device=device)
        assert_matches(fast(x), branches(x))
        assert checks_of(fast) == ["check_values"]
    assert thunderlab.cache_misses(fast) == 4


def test_a_lookup_waits_for_the_check_that_protects_it(device):
    def guarded(table, index):
        if index.max() >= len(table):
            return table.sum()
        found = table[index].sum()
        return found if found > 0 else -found

    fast, table = thunderlab.jit(guarded, fallback=False), torch.rand(4, device=device)
    fast(table, torch.tensor([0, 3], device=device))
    assert checks_of(fast) == ["check_value", "check_value"]
    assert_matches(fast(table, torch.tensor([0, 9], device=device)), table.sum())


def test_nothing_moves_above_the_check_that_gives_it_a_size(device):
    def selecting(x):
        chosen = x[x > 0] if x[0] > 0 and x[1] > 0 else x
        count = torch.ones(len(chosen), device=x.device).sum()
        return chosen * 2 if count > 1 and chosen.sum() > 0 else chosen

    fast = thunderlab.jit(selecting, dynamic=True, fallback=False)
    for values in [(1, 2, -3, 4), (1, 2, 3, 4, 5, -6), (3, 1, -1)]:
        x = torch.tensor(values, dtype=torch.float32, device=device)
        assert_matches(fast(x), selecting(x))
    assert checks_of(fast) == ["check_values", "check_shape", "check_values"]
    assert thunderlab.cache_misses(fast) == 1


@needs_gpu
def test_the_device_is_waited_for_once():
    fast, x = thunderlab.jit(branches, fallback=False), torch.ones(3, device="cuda")
    fast(x), fast(x)
    with torch.profiler.profile() as profile:
        fast(x)
    assert [event.name for event in profile.events()].count("cudaStreamSynchronize") == 1
