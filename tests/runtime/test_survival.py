"""Threads, interrupts and memory."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import assert_same


@pytest.mark.parametrize(("dynamic", "compilations"), [(False, 4), (True, 2)])
def test_calls_from_several_threads(dynamic, compilations):
    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.LayerNorm(16))
    fast = thunderlab.jit(model, fallback=False, dynamic=dynamic)

    def work(worker):
        for _ in range(20):
            x = torch.randn(2 + worker % 2, 16)
            with torch.set_grad_enabled(worker < 2):
                assert_same(fast(x), model(x))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert thunderlab.cache_misses(fast) == compilations


def interrupted(call, after):
    """Raise KeyboardInterrupt as the n-th function is entered. Whether the call got that far."""
    remaining = after

    def count(frame, event, argument):
        nonlocal remaining
        if event == "call" and "thunderlab" in frame.f_code.co_filename:
            remaining -= 1
            if remaining == 0:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_while_compiling_leaves_what_eager_could_have():
    def step(x, log):
        log.append(1)
        with torch.no_grad(), torch.autocast("cpu"):
            x.add_(1)
            return x + torch.rand(2)

    after, stopped = 1, True
    while stopped:
        fast, x, log = thunderlab.jit(step, executors=["torch"]), torch.zeros(2), []
        stopped = interrupted(lambda: fast(x, log), after)  # noqa: B023
        assert (log, x.tolist()) in [([], [0, 0]), ([1], [0, 0]), ([1], [1, 1])]
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert (torch.ones(1, requires_grad=True) * 2).requires_grad
        assert torch._C._len_torch_dispatch_stack() == 0
        before = x.clone()
        fast(x, log)
        assert_same(x, before + 1)
        after += 211
    assert after > 2000


@pytest.mark.parametrize("ends", [False, True], ids=["whole", "fallback"])
def test_no_tensor_or_module_is_kept_alive(ends):
    def function(model, x):
        y = model(x)
        return y.exp(), ends and y.data_ptr()

    fast = thunderlab.jit(function)
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            model, x = nn.Linear(4, 4), torch.randn(2, 4)
            y = fast(model, x)[0]
            references = [weakref.ref(each) for each in (x, y, model, model.weight)]
            del model, x, y
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_the_main_path_starts_no_thread_and_imports_no_other_compiler():
    script = """
import sys, threading, torch, thunderlab
assert threading.active_count() == 1
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Dropout())
thunderlab.jit(model, fallback=False)(torch.randn(64, 64)).sum().backward()
assert not {"torch._dynamo", "torch._inductor", "IPython", "plotly"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
