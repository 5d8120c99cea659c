"""The public functions, the stand-in module, errors, limits and the fallback."""

import copy
import io
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlab
from tests.support import assert_same, kernels
from thunderlab import ops
from thunderlab.ir import rewrite
from thunderlab.runtime import compiled
from thunderlab.runtime.miss import budget


def chain(x):
    return (x.sin() * 2 + 1).tanh()


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))


def test_traces_counters_and_switching_executors():
    fast = thunderlab.jit(chain, fallback=False)
    assert thunderlab.last_traces(fast) == []
    for _ in range(3):
        x = torch.randn(64, 64, requires_grad=True)
        assert_same(fast(x), chain(x))
    assert (thunderlab.cache_hits(fast), thunderlab.cache_misses(fast)) == (2, 1)
    traces = thunderlab.last_traces(fast)
    assert "c_fusion" in str(traces[-1]) and "x.sin() * 2" in str(traces[0])
    assert kernels(fast, backward=True)
    assert "def prologue" in str(thunderlab.last_prologue_traces(fast)[-1])
    assert_same(traces[0].to_callable()(x)[0], chain(x))

    thunderlab.set_executors(fast, ["torch"])
    assert_same(fast(x), chain(x))
    assert not kernels(fast) and thunderlab.cache_misses(fast) == 1
    thunderlab.set_executors(fast, None)
    assert_same(fast(x), chain(x))
    assert thunderlab.last_traces(fast)[-1] is traces[-1]


def test_measuring_replays_the_latest_arguments_that_are_still_alive():
    fast = thunderlab.jit(chain)
    fast(torch.zeros(2))
    fast(torch.ones(2))
    replay = fast._thunderlab.last.example_inputs
    assert replay.inputs()[0].tolist() == [0, 0]
    fast(batch := torch.full((2,), 2.0))
    assert replay.inputs()[0].tolist() == [2, 2] and replay.inputs()[0] is not batch


def test_bad_arguments_name_their_cause(monkeypatch):
    with pytest.raises(ValueError, match=r"(?s)'cuda'.*triton"):
        thunderlab.jit(chain, executors=["cuda"])
    with pytest.raises(TypeError, match="not a int"):
        thunderlab.jit(3)
    with pytest.raises(TypeError, match=r"thunderlab\.jit"):
        thunderlab.last_traces(chain)
    monkeypatch.setenv("THUNDERLAB_EXECUTORS", "c,torch")
    assert thunderlab.jit(chain)._thunderlab.executors == ("c", "torch")


def test_an_error_is_eagers_with_the_users_line():
    def broken(x, log):
        log.append(1)
        return x @ x

    fast, log = thunderlab.jit(broken, fallback=False), []
    fast(torch.ones(2, 2), log)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        fast(torch.ones(2, 3), log)
    assert traceback.extract_tb(caught.tb)[-1].line == "return x @ x"
    assert caught.value.__context__ is None
    assert log == [1, 1]


def test_check_catches_a_wrong_compilation():
    def sine_to_cosine(trace):
        return rewrite(trace, {ops.sin: lambda node: ops.cos(*node.args)}, name="wrong")

    x = torch.randn(8)
    assert_same(thunderlab.jit(chain, check=True)(x), chain(x))
    with pytest.raises(RuntimeError, match="differs from eager"):
        thunderlab.jit(chain, transforms=[sine_to_cosine], check=True)(x)


def test_a_method_and_a_nested_jit_are_captured_whole():
    inner = thunderlab.jit(mlp())

    class Scaled:
        scale = 3

        @thunderlab.jit
        def apply(self, x):
            return inner(x) * self.scale

    outer = thunderlab.jit(lambda x: Scaled().apply(x), fallback=False)
    for _ in range(2):
        x = torch.randn(4, 8)
        assert_same(outer(x), inner._original(x) * 3)
    assert thunderlab.cache_misses(inner) == 0 and thunderlab.cache_hits(outer) == 1


def test_the_module_stands_in_for_the_original():
    model = mlp()
    fast = thunderlab.jit(model, fallback=False)
    assert isinstance(fast, nn.Sequential) and type(fast[:2]) is nn.Sequential
    assert list(fast.state_dict()) == list(model.state_dict())
    fast.eval().note = "shared"
    assert not model.training and model.note == "shared"
    stream = io.BytesIO()
    torch.save(fast, stream)
    stream.seek(0)
    x = torch.randn(4, 8)
    for twin in (copy.deepcopy(fast), torch.load(stream, weights_only=False)):
        assert_same(twin.forward(x), model(x))
        assert kernels(twin) and twin[0].weight is not model[0].weight


def test_after_a_graph_break_the_rest_is_compiled():
    model, stream = mlp(), io.StringIO()

    def logged(x):
        stream.write("call;")
        return model(x) + 1

    fast = thunderlab.jit(logged)
    for _ in range(3):
        x = torch.randn(4, 8)
        assert_same(fast(x), model(x) + 1)
    assert stream.getvalue() == "call;" * 3
    (event,), (child,) = fast._thunderlab.events, fast._thunderlab.children
    assert event.line.text == 'stream.write("call;")'
    assert (child.hits, child.misses) == (2, 1) and kernels(fast)
    assert nn.Module._compiled_call_impl is None
    with pytest.raises(RuntimeError, match=r"(?s)StringIO.write.*stream.write"):
        thunderlab.jit(logged, fallback=False)(x)
    assert stream.getvalue() == "call;" * 3


def test_a_checkpoint_in_native_code_recomputes_what_it_ran():
    model = mlp()

    def function(x):
        x.data_ptr()
        return checkpoint(model, x, use_reentrant=False).square().sum()

    x = torch.randn(4, 8, requires_grad=True)
    assert_same(*(torch.autograd.grad(f(x), x) for f in (thunderlab.jit(function), function)))


def test_past_the_recompile_limit_it_runs_natively_with_one_warning(monkeypatch):
    monkeypatch.setattr(budget, "MAX_CACHE_ENTRIES", 3)
    fast = thunderlab.jit(chain, executors=["torch"], dynamic=False)
    with pytest.warns(RuntimeWarning, match="compiled 3 times, last because x changed") as caught:
        for size in (1, 2, 3, 4, 5, 1):
            assert_same(fast(torch.ones(size)), chain(torch.ones(size)))
    assert len(caught) == 1 and thunderlab.cache_hits(fast) == 1


def test_past_the_trace_limit_it_runs_natively_with_one_warning(monkeypatch):
    monkeypatch.setattr(compiled.CompiledFunction, "max_nodes", 2)
    fast = thunderlab.jit(chain)
    with pytest.warns(RuntimeWarning, match="longer than 2 operations") as caught:
        for _ in range(3):
            assert_same(fast(torch.ones(2)), chain(torch.ones(2)))
    assert len(caught) == 1


def test_on_a_newer_python_it_runs_natively_with_one_warning(monkeypatch):
    monkeypatch.setattr("thunderlab.capture.NEWEST_PYTHON", (3, sys.version_info.minor - 1))
    fast, model = thunderlab.jit(mlp()), mlp()
    fast.load_state_dict(model.state_dict())
    with pytest.warns(RuntimeWarning, match="knows Python up to") as caught:
        for _ in range(2):
            assert_same(fast(torch.ones(8)), model(torch.ones(8)))
    assert len(caught) == 1 and thunderlab.last_traces(fast) == []


def test_a_fault_in_the_compiler_costs_only_a_warning(monkeypatch):
    monkeypatch.setattr(compiled, "Program", None)
    fast, x = thunderlab.jit(lambda x: x.add_(1)), torch.zeros(1)
    with pytest.warns(RuntimeWarning, match="fault in thunderlab") as caught:
        fast(x), fast(x)
    assert len(caught) == 1 and x.item() == 2


def test_the_dynamo_backend_feeds_the_same_pipeline():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            return checkpoint(nn.functional.dropout, self.layers(x), use_reentrant=False).exp()

    model = Block()
    fast = torch.compile(model, backend="thunderlab")
    for seed in range(3):
        x, results = torch.randn(4, 8, requires_grad=True), []
        for each in (fast, model):
            torch.manual_seed(seed)
            y = each(x)
            results.append((y, torch.autograd.grad(y.sum(), x)))
        assert_same(*results, rtol=1e-4, atol=1e-4)
    assert kernels(fast) and thunderlab.cache_hits(fast) == 2
    origins = [node.origins[0] for node in thunderlab.last_traces(fast)[0].nodes]
    assert origins[0].module == "layers.0" and origins[-1].line.filename == __file__
    assert thunderlab.explore(fast).report["stages"]
