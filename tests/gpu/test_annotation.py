import pytest
import torch

import thunderlab
from tests.gpu.support import assert_matches, needs_gpu, with_gradients


def function(x):
    return (x @ x).sin()


def ranges(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    fast = thunderlab.jit(function, executors=["torch"], fallback=False)
    fast(x)
    with torch.profiler.profile() as profile:
        results = with_gradients(fast(x), [x])
    assert_matches(results, with_gradients(function(x), [x]))
    return {event.name for event in profile.events() if "test_annotation.py" in event.name}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_each_line_of_both_passes_gets_a_range_with_its_source(device, monkeypatch):
    monkeypatch.setenv("THUNDERLAB_ANNOTATE_TRACES", "1")
    line = function.__code__.co_firstlineno + 1
    assert ranges(device) >= {
        f"{op} (test_annotation.py:{line})" for op in ("matmul", "sin", "cos")
    }


def test_there_are_no_ranges_by_default():
    assert ranges("cpu") == set()
