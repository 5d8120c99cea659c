"""The only part of the executor that needs a device: recording one CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all recordings, since cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


class GraphRecorder:
    """Records the same region again whenever asked, in the same pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def is_usable(self) -> bool:
        """A graph's buffers are safe on one stream only, and graphs do not nest."""
        same_stream = torch.cuda.current_stream(self._device) == self._stream
        return same_stream and not torch.cuda.is_current_stream_capturing()

    def record(
        self, run: Callable[[], Sequence[torch.Tensor]]
    ) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        """The function that replays `run`, and the tensors that each replay fills."""
        side, graph = _side_stream(self._device), torch.cuda.CUDAGraph()
        side.wait_stream(self._stream)
        # `torch.cuda.graph` would also empty the allocator's cache, which the user pays for.
        with torch.cuda.device(self._device), torch.cuda.stream(side):
            run()
            side.synchronize()
            pool = None if self._graph is None else self._graph.pool()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                graph.capture_end()
        self._graph = graph
        return graph.replay, outputs
