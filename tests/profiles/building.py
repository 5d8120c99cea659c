"""Profiles in the form that torch.profiler exports, with planted answers. Times are µs."""

import gzip
import itertools
import json

import torch
from torch import nn
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader, TensorDataset

MAIN, AUTOGRAD = 100, 101
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


class Built:
    def __init__(self, zero=1_700_000_000_000_000, **header):
        self.zero, self.header, self.events = zero, header, []
        self._ids = itertools.count(1)

    def add(self, category, name, start, length, thread=MAIN, process=MAIN, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": process, "tid": thread}
        self.events.append(event | {"ts": self.zero + start, "dur": length, "args": args})

    def range(self, name, start, length, thread=MAIN, **args):
        self.add("user_annotation", name, start, length, thread, **args)

    def op(self, name, start, length, thread=MAIN, **args):
        self.add("cpu_op", name, start, length, thread, **args)

    def python(self, name, start, length):
        self.add("python_function", name, start, length)

    def call(self, name, start, length, thread=MAIN):
        self.add("cuda_runtime", name, start, length, thread, correlation=next(self._ids))

    def kernel(self, name, launched, start, length, *, op=None, thread=MAIN, stream=7, **options):
        """The launch takes 4 µs, and `op` begins and ends 1 µs outside it."""
        api, category = options.pop("api", "cuda_runtime"), options.pop("category", "kernel")
        device, link = options.pop("device", 0), {"correlation": next(self._ids)}
        if op:
            self.op(op, launched - 1, 6, thread)
        if launched is not None:
            self.add(api, "cudaLaunchKernel", launched, 4, thread, **link)
        where = {"device": device, "stream": stream}
        self.add(category, name, start, length, stream, device, **link, **where, **options)

    def all_reduce(self, launched, start, length, elements=1000):
        shapes = {"Input Dims": [[elements]], "Input type": ["float"]}
        self.range("nccl:all_reduce", launched - 1, 6, **shapes)
        self.kernel(
            "ncclKernel_SendRecv_RING_SIMPLE(ncclDevComm*)", launched, start, length, stream=9
        )

    def gradient_arrow(self, forward, backward):
        arrow = {"cat": "fwdbwd", "name": "fwdbwd", "id": next(self._ids), "pid": MAIN}
        self.events.append(arrow | {"ph": "s", "tid": MAIN, "ts": self.zero + forward})
        self.events.append(arrow | {"ph": "f", "tid": AUTOGRAD, "ts": self.zero + backward})

    def text(self):
        return json.dumps({"schemaVersion": 1, **self.header, "traceEvents": self.events})

    def save(self, path):
        content = self.text().encode()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
        return path


def launch_bound(steps=4, kernels=50, pace=20, kernel="void at::native::tiny<float>(float*, int)"):
    """Each step launches a kernel of 2 µs at every `pace`."""
    built = Built(deviceProperties=[{"id": 0, "name": "Pretend GPU"}])
    for step in range(steps):
        start = step * kernels * pace
        built.range(f"ProfilerStep#{step + 10}", start, kernels * pace)
        for at in range(start, start + kernels * pace, pace):
            built.kernel(kernel, at + 1, at + 8, 2, op="aten::add")
    return built


def rank_of(rank, arrivals, *, clock=0, skipped=(), **header):
    """A step of 10 ms ends with an all-reduce, which this rank enters at its `arrivals`."""
    world = {"backend": "nccl", "rank": rank, "world_size": 4}
    built = Built(1_700_000_000_000_000 + clock, distributedInfo=world, **header)
    for step, arrival in enumerate(arrivals):
        start = 10_000 * step
        built.range(f"ProfilerStep#{step}", start, 10_000)
        built.kernel("gemm", start + 2, start + 10, arrival - 10, op="aten::mm")
        if step not in skipped:
            built.all_reduce(start + 20, start + arrival, 10_000 - arrival)
    return built


def record(path, wrap=lambda model: model, steps=3, **options):
    """A real profile of a small training loop on the CPU."""
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer, run = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
    data = TensorDataset(torch.randn(4 * steps + 4, 16), torch.randn(4 * steps + 4, 1))
    run(torch.randn(4, 16)).sum().backward()
    plan = schedule(wait=0, warmup=1, active=steps, repeat=1)

    def export(profiler):
        profiler.export_chrome_trace(str(path))

    with profile(schedule=plan, on_trace_ready=export, acc_events=True, **options) as profiler:
        for x, y in DataLoader(data, batch_size=4):
            nn.functional.mse_loss(run(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    return profiler
