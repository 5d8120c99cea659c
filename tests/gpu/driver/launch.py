"""Builds, tunes and launches a CUDA region through Triton's real launcher and the pretend driver.

test_launching.py runs it. Memory is the CPU's, and each "kernel" takes a microsecond per program.
"""

import contextlib
import ctypes
import gc
from types import SimpleNamespace

import torch

from tests.gpu.pretend.device import library, variable
from thunderlab import _torch, ops
from thunderlab.executors.base import Context
from thunderlab.executors.triton import TritonExecutor
from thunderlab.ir import Builder, ShapeEnv, Sizes, TensorType, Trace, Value

STREAM, SHAPE = 0x5EA, (2048, 1024)

count, logged_arguments = variable("launches"), variable("logged_arguments")
log = (ctypes.c_uint64 * 11 * 256).in_dll(library, "launch_log")
logged_arguments.value = 2


def launch(back):
    """Its programs, threads, stream and arguments."""
    return log[(count.value - back) % 256][: 3 + logged_arguments.value]


class Event(SimpleNamespace):
    def record(self):
        self.programs = launch(1)[0]

    def elapsed_time(self, end):
        return end.programs / 1000


def on_the_cpu(*shape, device, **options):
    return torch.zeros(*shape, **options)


h100 = SimpleNamespace(multi_processor_count=132, L2_cache_size=64)
vars(torch.cuda).update(
    Event=Event,
    current_device=lambda: 0,
    current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    device=lambda _: contextlib.nullcontext(),
    get_device_capability=lambda _: (9, 0),
    get_device_name=lambda _: "Pretend H100",
    get_device_properties=lambda _: h100,
    is_available=lambda: True,
)
_torch.sleep = lambda cycles: None
_torch.cuda_getCurrentRawStream = lambda _: STREAM
_torch.empty_strided_cuda = lambda a, b, c: torch.empty_strided(a, b, dtype=c)
torch.empty = on_the_cpu


def candidate_for(function, shape):
    """With a new executor, so that only the disk remembers anything."""
    x, executor = (
        Value(TensorType.dense(shape, torch.float32, torch.device("cuda", 0))),
        TritonExecutor(),
    )
    with Builder() as builder:
        result = function(x)
    executor.claim(Trace("f", (x,), tuple(builder.nodes), (result,)), Context())
    (candidate,) = executor._candidates.values()
    assert not isinstance(candidate, str), candidate
    return candidate


def prepared(function, tensor):
    candidate = candidate_for(function, SHAPE).select()
    return candidate.prepare([tensor]), candidate.sources


def row_sums(x):
    return ops.sum(x, (1,), False)


x = torch.ones(SHAPE)
run, sources = prepared(row_sums, x)
assert count.value > 0, "nothing was timed"
timed = {launch(back)[0] for back in range(1, count.value + 1)}
(result,) = run(x)
programs, threads, *rest = launch(1)
assert rest == [STREAM, x.data_ptr(), result.data_ptr()]
assert len(timed) > 1 and programs == min(timed)
assert f"{programs} programs of {threads // 32} warps" in sources["triton"]
assert ".target sm_90" in sources["ptx"]

before = count.value
assert prepared(row_sums, x)[1] == sources and count.value == before, "it was timed again"

candidate = candidate_for(row_sums, SHAPE)
torch.use_deterministic_algorithms(True)
untuned = candidate.select()
untuned.prepare([x])
torch.use_deterministic_algorithms(False)
assert untuned is not candidate.select() and untuned.record is None and count.value == before

run, _ = prepared(lambda x: ops.sum(x, (0,), False), x)
(result,) = run(x)
(*_, first_input, parts), (*_, final_output, parts_again) = launch(2), launch(1)
assert (first_input, final_output, parts) == (x.data_ptr(), result.data_ptr(), parts_again)

shape_env = ShapeEnv()
shape = [shape_env.symbol(name, 5, low=1) for name in ("rows", "columns")]
shape_env.close()
bucketed, runs, before = candidate_for(row_sums, shape), {}, count.value
for rows, columns in ((5, 5), (1, 1), (32, 16), (777, 31), (300, 2000)):
    x = torch.ones(rows, columns)
    with Sizes(rows=rows, columns=columns):
        specialization = bucketed.select()
        if specialization not in runs:
            runs[specialization] = specialization.prepare([x])
        (kernel,) = specialization.configs[0].kernels
        logged_arguments.value = 2 + len(kernel.sizes)
        (result,) = runs[specialization](x)
    programs, _, *rest = launch(1)
    assert rest[:3] == [STREAM, x.data_ptr(), result.data_ptr()] and result.shape == (rows,)
    assert programs == (rows if columns > 32 else -(-rows // 64))
    given = {"size_rows": rows, "size_columns": columns}
    assert rest[3:] == [given[size.value] for size in kernel.sizes] != []
assert len(runs) == 2 and count.value == before + 5

del bucketed, candidate, run, runs, specialization, untuned
gc.collect()
assert variable("unloads").value == 0, "a graph may hold that kernel"
print("launched")
