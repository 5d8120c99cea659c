"""nvFuser's own library reads our definitions, and its reference evaluator checks them.

That tests the translation, not a kernel. It needs the pretend device that .ci/nvfuser preloads.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import thunderlab
from tests.gpu.programs import PRIMITIVES, SYMBOLIC, TILINGS
from tests.gpu.support import (
    IS_PRETEND,
    assert_ran_on,
    check_model,
    check_model_sizes,
    check_program,
    check_selections,
    check_sizes,
    kernels_of,
)
from thunderlab import ops
from thunderlab.executors import nvfuser as executor
from thunderlab.executors.kernel.reference import STEPWISE
from thunderlab.executors.nvfuser import definition
from thunderlab.ir import Builder, Kind, TensorType, Trace, Value, concrete, map_values

if not IS_PRETEND:
    pytest.skip("run by .ci/nvfuser", allow_module_level=True)

import nvfuser_direct

GPU = torch.device("cuda", 0)
# The evaluator lacks these. Each is given with the CUDA function that it has to become.
NOT_EVALUATED = {
    ops.expm1: "expm1f",
    ops.log: "logf",
    ops.log1p: "log1pf",
    ops.sqrt: "sqrtf",
    ops.floor: "floorf",
    ops.trunc: "truncf",
    ops.round: "nearbyintf",
}


class OnPretendDevice(torch.Tensor):
    """Says that it is on the GPU, as nvFuser demands, and holds CPU data."""

    def __new__(cls, data):
        layout = {"strides": data.stride(), "dtype": data.dtype, "device": GPU}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, data.shape, **layout)
        wrapper.cpu_data = data
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return on_the_cpu(op, args, kwargs or {})


class Redirected(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return on_the_cpu(op, args, kwargs or {})


def on_the_cpu(op, args, kwargs):
    moved = []

    def unwrap(item):
        if isinstance(item, OnPretendDevice) or (
            isinstance(item, torch.device) and item.type == "cuda"
        ):
            moved.append(item)
            return getattr(item, "cpu_data", torch.device("cpu"))
        return item

    result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    return tree_map(lambda x: OnPretendDevice(x) if moved and torch.is_tensor(x) else x, result)


def validate(fusion, expected, inputs, numbers=()):
    expected, inputs = ([OnPretendDevice(t.detach()) for t in each] for each in (expected, inputs))
    with Redirected():
        nvfuser_direct.validate_with_auto_inferred_outputs(fusion, expected, [*inputs, *numbers])


def precise_results(region, inputs):
    """Computed in the next wider dtype, and rounded only where a fused kernel has to round."""
    wider = {torch.half: torch.float, torch.bfloat16: torch.float, torch.float: torch.double}

    def widened(tensor):
        return tensor.to(wider.get(tensor.dtype, tensor.dtype))

    values = dict(zip(region.inputs, map(widened, inputs), strict=True))

    def rounded(value):
        return widened(values[value].to(value.dtype))

    for node in region.nodes:
        read = rounded if node.op is ops.cast or node.op.name in STEPWISE else values.__getitem__
        result = node.op.run(*map_values(read, concrete(node.args)), **concrete(node.kwargs))
        is_exact = node.op is ops.cast or node.op.kind is Kind.FACTORY
        values[node.output] = widened(result) if is_exact else result
    return [values[value].to(value.dtype) for value in region.outputs]


def validate_region(region, inputs, ones=frozenset()):
    """Where the evaluator lacks an operator, its operand is checked and its result is given."""
    cuts = [node for node in region.nodes if node.op in NOT_EVALUATED]
    given = tuple(node.output for node in cuts)
    inputs = [*inputs, *Trace("given", region.inputs, region.nodes, given).to_callable()(*inputs)]
    nodes = tuple(node for node in region.nodes if node not in cuts)
    wanted = {*region.outputs, *(node.args[0] for node in cuts)}
    outputs = tuple(node.output for node in nodes if node.output in wanted)
    if outputs:
        rest = Trace("rest", region.inputs + given, nodes, outputs)
        # Its tolerances allow for one rounding at the end, not for one after each operation.
        defined, numbers = definition.translate(rest, ones)
        validate(defined.fusion, precise_results(rest, inputs), inputs, concrete(numbers))


def assert_gets_scheduled(candidate, inputs):
    """nvFuser resolves the symbolic shapes and picks its schedulers. Compiling would be slow."""
    fusion = definition.translate(candidate.region, candidate.ones).definition.fusion
    given = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        if torch.is_tensor(x)
        else x
        for x in candidate.arguments(inputs)
    ]
    cache = nvfuser_direct.FusionExecutorCache(fusion)
    with pytest.raises(RuntimeError, match="Fusion is not compiled"):
        cache.get_scheduled_ir(given, device=0)


@pytest.fixture
def evaluated(monkeypatch):
    """The executor claims CPU tensors, and each launch goes to the evaluator. Lists the regions."""
    regions = []

    def prepare(candidate, _):
        assert "fd.add_output" in candidate.sources["nvfuser"]

        def run(*inputs):
            validate_region(candidate.region, inputs, candidate.ones)
            if candidate.may_fail_later:
                assert_gets_scheduled(candidate, inputs)
            regions.append(candidate.region)
            return candidate.reference(*inputs)

        return run

    monkeypatch.setattr(executor, "device_refusal", lambda *_: None)
    monkeypatch.setattr(executor._Fusion, "prepare", prepare)
    monkeypatch.setattr(executor.EXECUTOR, "_candidates", type(executor.EXECUTOR._candidates)())
    return regions


PROGRAMS = {name: program for name, program in (PRIMITIVES | TILINGS).items() if "int8" not in name}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, evaluated):
    fast = check_program(PROGRAMS[name], "cpu", ["nvfuser"])
    assert_ran_on(fast, "nvfuser")
    assert evaluated


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_region_of_a_language_model(family, dtype, evaluated):
    fast = check_model(family, "cpu", ["nvfuser"], dtype)
    assert_ran_on(fast, "nvfuser")
    assert len(evaluated) >= 2 * len(kernels_of(fast, "nvfuser"))


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_programs(name, evaluated):
    fast = check_sizes(SYMBOLIC[name], "cpu", ["nvfuser"], slice(4))
    assert_ran_on(fast, "nvfuser")
    assert evaluated and thunderlab.cache_misses(fast) == 1


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models_with_symbolic_sizes(family, evaluated):
    fast = check_model_sizes(family, "cpu", ["nvfuser"], [(3, 7), (2, 16)])
    assert_ran_on(fast, "nvfuser")
    assert thunderlab.cache_misses(fast) == 1


def test_selections_of_one_element_and_of_none(evaluated):
    check_selections("cpu", "nvfuser")
    assert evaluated


def region_of(function, *tensors):
    inputs = tuple(Value(TensorType.of(tensor)) for tensor in tensors)
    with Builder() as builder:
        output = function(*inputs)
    return Trace("region", inputs, tuple(builder.nodes), (output,))


def cuda_source(region):
    """Scheduled by nvFuser's own heuristics for an H100."""
    fusion = definition.translate(region).definition.fusion
    types = [value.type for value in region.inputs]
    inputs = [torch.empty_strided(t.shape, t.strides, dtype=t.dtype, device="meta") for t in types]
    kind = nvfuser_direct.schedule.find_compatible_schedulers(fusion, inputs)[0]
    guard = nvfuser_direct.FusionGuard(fusion)
    source = fusion.print_kernel(nvfuser_direct.schedule.schedule(fusion, kind, inputs).cparams)
    del guard
    return source


@pytest.mark.parametrize("op", NOT_EVALUATED, ids=lambda op: op.name)
def test_what_the_evaluator_lacks_becomes_the_right_cuda_function(op):
    assert f"{NOT_EVALUATED[op]}(" in cuda_source(region_of(op, torch.ones(64, 64)))


def test_the_programs_use_every_translated_primitive(evaluated):
    for program in PRIMITIVES.values():
        check_program(program, "cpu", ["nvfuser"], calls=1)

    def folded_away_in_programs(x):
        filled = ops.full((3, 1), 2.5, x.dtype, x.device)
        return ops.clone(ops.detach(x) * filled + ops.iota(4, x.dtype, x.device))

    evaluated.append(region_of(folded_away_in_programs, x := torch.randn(3, 4)))
    validate_region(evaluated[-1], [x])
    assert {node.op for region in evaluated for node in region.nodes} == definition.TRANSLATED


def test_the_evaluator_notices_a_wrong_constant():
    x = torch.randn(8, 8)
    with pytest.raises(RuntimeError, match="Validation error"):
        validate(
            definition.translate(region_of(lambda x: x * 2.001, x)).definition.fusion, [x * 2], [x]
        )


def test_an_output_is_defined_in_its_expected_layout():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    fusion = definition.translate(region_of(ops.exp, x)).definition
    _, order = nvfuser_direct.compute_tensor_descriptor(x.shape, x.stride())
    assert f"stride_order={order}" in repr(fusion).rpartition("fd.ops.exp")[2]


def test_the_absolute_value_of_zero_is_positive():
    """The evaluator uses torch's `abs`, so only the source can show it."""
    assert "? 0.000000000e+00f :" in cuda_source(region_of(ops.abs, torch.ones(64, 64)))


def test_a_rejected_region_prints_nothing(capfd, monkeypatch):
    def reject(*_):
        raise RuntimeError("no such reshape")

    monkeypatch.setitem(definition._RULES, ops.exp, reject)
    with pytest.raises(RuntimeError, match="no such reshape"):
        definition.translate(region_of(ops.exp, torch.ones(3)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["numbers", "softmax"])
def test_kernels_compile_and_launch_without_fused_multiply_adds(name, monkeypatch):
    execute, options = nvfuser_direct.FusionDefinition.execute, []

    def noting(*args, **kwargs):
        options.append(kwargs["_disable_options"])
        return execute(*args, **kwargs)

    monkeypatch.setattr(nvfuser_direct.FusionDefinition, "execute", noting)
    function, makers, sizes = SYMBOLIC[name]
    fast = thunderlab.jit(function, executors=["nvfuser"], dynamic=True, fallback=False)
    with torch.no_grad():
        fast(*(make("cuda") for make in makers(*sizes[0])))
    assert_ran_on(fast, "nvfuser")
    assert all("__global__" in each.sources["cuda"] for each in kernels_of(fast, "nvfuser"))
    assert options and all(each == ["fma"] for each in options)


def test_views_alone_make_no_region(evaluated):
    fast = thunderlab.jit(lambda x: x.T[1:].unsqueeze(0), executors=["nvfuser"], fallback=False)
    fast(torch.randn(3, 4))
    assert kernels_of(fast, "nvfuser") == []


def test_a_launch_that_fails_falls_to_torch(monkeypatch):
    """The real `execute` runs here, and refuses CPU tensors."""
    monkeypatch.setattr(executor, "device_refusal", lambda *_: None)
    monkeypatch.setattr(executor.EXECUTOR, "_candidates", type(executor.EXECUTOR._candidates)())
    with pytest.warns(RuntimeWarning, match="dropped nvfuser_fusion"):
        fast = check_program(TILINGS["softmax"], "cpu", ["nvfuser"])
    assert all("torch runs it" in kernel.fault for kernel in kernels_of(fast, "nvfuser"))
