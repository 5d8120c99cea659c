"""Writes a made-up GPU profile for a tutorial, in the format that torch.profiler exports.

No GPU runs and nothing is measured: every duration here is invented. Times are microseconds.
"""

import gzip
import json
from contextlib import contextmanager

STEPS, LAYERS = 8, 6
# The operator, its kernel and that kernel's duration, for each module of a layer.
LAYER = {
    "LayerNorm": ("aten::native_layer_norm", "made_up_norm", 90),
    "Linear": ("aten::addmm", "made_up_gemm", 700),
    "GELU": ("aten::gelu", "made_up_gelu", 140),
}
HOST, GPU = {"pid": 1, "tid": 1}, {"pid": 0, "tid": 7}


class Simulation:
    """A host that queues kernels, and a GPU that runs them in order."""

    def __init__(self):
        self.events = []
        self.now = self.gpu_is_free_at = 1_000_000

    def add(self, category, name, start, end, where=HOST, **args):
        span = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start}
        self.events.append(span | where | {"args": args})

    @contextmanager
    def span(self, category, name, **args):
        start = self.now
        self.now += 2
        yield
        self.now += 2
        self.add(category, name, start, self.now, **args)

    def launch(self, operator, kernel, duration):
        link = len(self.events)
        with self.span("cpu_op", operator):
            self.now += 20
            with self.span("cuda_runtime", "cudaLaunchKernel", correlation=link):
                self.now += 4
        start = max(self.now, self.gpu_is_free_at + 1)
        self.gpu_is_free_at = start + duration
        self.add("kernel", kernel, start, self.gpu_is_free_at, GPU, correlation=link)

    def gradient_arrow(self, phase, number):
        """Its two ends tie an operator's gradient to the operator, and so to its module."""
        arrow = {"ph": phase, "cat": "fwdbwd", "name": "fwdbwd", "id": number, "ts": self.now}
        self.events.append(arrow | HOST)

    def step(self, loading, logs_loss):
        loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        with self.span("user_annotation", loader):
            self.now += loading
        forward = []
        for layer in range(LAYERS):
            for module, work in LAYER.items():
                with self.span("python_function", f"nn.Module: {module}_{layer}"):
                    forward.append((self.now, *work))
                    self.gradient_arrow("s", self.now)
                    self.launch(*work)
        for number, operator, kernel, duration in reversed(forward):
            function = f"{operator.removeprefix('aten::').title().replace('_', '')}Backward0"
            with self.span("cpu_op", f"autograd::engine::evaluate_function: {function}"):
                self.gradient_arrow("f", number)
                self.launch(function, f"{kernel}_backward", 2 * duration)
        with self.span("user_annotation", "Optimizer.step#AdamW.step"):
            self.launch("aten::_fused_adamw_", "made_up_adamw", 1200)
        if logs_loss:
            sync = self.span("cuda_runtime", "cudaStreamSynchronize")
            with self.span("cpu_op", "aten::item"), sync:
                self.now = max(self.now, self.gpu_is_free_at)


def write(path, *, loading_ms, logs_loss):
    """A training loop whose loader takes `loading_ms`, and that may call `loss.item()`."""
    simulation = Simulation()
    for step in range(STEPS):
        with simulation.span("user_annotation", f"ProfilerStep#{step}"):
            simulation.step(1000 * loading_ms, logs_loss)
    devices = [{"id": 0, "name": "Made-up GPU"}]
    document = {"schemaVersion": 1, "deviceProperties": devices, "traceEvents": simulation.events}
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    return path
