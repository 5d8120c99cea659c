"""The only part of the executor that needs a device: recording one CUDA graph."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from thunderlab import _torch

Run = Callable[[], Sequence[torch.Tensor]]

# Recordings share a stream, so a second thread's kernels would land in the first one's graph.
_lock = threading.Lock()


class _CaptureStream:
    """Where the graphs of one stream are recorded, with the memory of its cuBLAS workspaces.

    A graph holds a workspace's address. But torch frees the workspace when any graph of the stream
    is destroyed, and Inductor whenever it records. In a pool of its own, nothing else can take it.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.MemPool()

    def make_workspaces(self) -> None:
        """Call it on `stream`. A bias makes torch use cuBLASLt, which has a workspace too."""
        matrix = torch.zeros(16, 16, dtype=torch.float16, device=self.stream.device)
        with torch.cuda.use_mem_pool(self._pool):
            torch.mm(matrix, matrix)
            torch.addmm(matrix[0], matrix, matrix)


@functools.cache
def _capture_stream_for(stream: torch.cuda.Stream) -> _CaptureStream:
    return _CaptureStream(stream.device)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying a graph or unloading a kernel, as a collection may, spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphRecorder:
    """Records the same region again whenever asked, in the same pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._handle = self._stream.cuda_stream
        self._graph: torch.cuda.CUDAGraph | None = None

    def is_usable(self) -> bool:
        """A graph's buffers are safe on one stream only, and graphs do not nest."""
        same_stream = _torch.cuda_getCurrentRawStream(self._device.index) == self._handle
        return same_stream and not torch.cuda.is_current_stream_capturing()

    def record(self, run: Run, warm_up: Run) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        """The function that replays `run`, and the tensors that each replay fills.

        `run` is not executed. `warm_up` is, so that its libraries are set up for the stream.
        """
        with _lock, _without_garbage_collection(), torch.cuda.device(self._device):
            side = _capture_stream_for(self._stream)
            side.stream.wait_stream(self._stream)
            # A backward pass inside stays on this thread, whose cuBLAS handle has the workspaces.
            with torch.cuda.stream(side.stream), torch.autograd.set_multithreading_enabled(False):
                try:
                    side.make_workspaces()
                    warm_up()
                finally:
                    side.stream.synchronize()
                with suppress(torch.OutOfMemoryError):
                    return self._capture(run)
                # During a capture the allocator gives no cached block back to the device. Emptying
                # its cache every time, as `torch.cuda.graph` does, would slow the user's next step.
                torch.cuda.empty_cache()
                side.make_workspaces()
                return self._capture(run)

    def _capture(self, run: Run) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._graph is None else self._graph.pool()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = run()
        finally:
            graph.capture_end()
        self._graph = graph
        return graph.replay, outputs
