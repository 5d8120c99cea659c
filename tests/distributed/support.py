"""Runs a test's scenario on several ranks, joined by gloo on the loopback interface.

Starting ranks costs more than most scenarios, so `on_ranks` keeps them for the next test.
"""

import atexit
import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import thunderlab
from tests.support import IS_TORCH_2_10
from thunderlab.distributed.collectives import WAIT, communication

# Generous, since ranks compile while others wait, and the machine may be busy.
SECONDS = 300

needs_functional_gradients = pytest.mark.skipif(
    IS_TORCH_2_10, reason="its functional collectives pass no gradient on"
)


def _serve(connection, rank, size, store, group_timeout, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=group_timeout)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            scenario, args, kwargs = pickle.loads(request)
            torch.manual_seed(0)
            answer = pickle.dumps((True, scenario(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(answer)


class Ranks:
    """Processes of its own, for a scenario that breaks the group or patches torch."""

    def __init__(self, size, group_timeout=SECONDS):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "thunderlab"])
        self._folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        store = os.path.join(self._folder.name, "store")
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, size, store, group_timeout, dict(os.environ)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def outcomes(self, scenario, *args, **kwargs):
        """Yields (rank, whether it succeeded, its result or traceback) as the ranks finish."""
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((scenario, args, kwargs)))
        pending = {connection: rank for rank, connection in enumerate(self.connections)}
        while pending:
            ready = wait(list(pending), SECONDS)
            assert ready, f"ranks {sorted(pending.values())} hang"
            for connection in ready:
                try:
                    outcome = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    outcome = False, "the process died"
                yield pending.pop(connection), *outcome

    def run(self, scenario, *args, **kwargs):
        """Each rank's result of calling `scenario`, a module-level function."""
        results = {}
        for rank, succeeded, result in self.outcomes(scenario, *args, **kwargs):
            assert succeeded, f"on rank {rank}:\n{result}"
            results[rank] = result
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


_shared = {}


def on_ranks(size, scenario, *args, **kwargs):
    """`Ranks.run` on shared processes, all seeded alike. After a failure they are replaced."""
    if size not in _shared:
        _shared[size] = Ranks(size)
    try:
        return _shared[size].run(scenario, *args, **kwargs)
    except BaseException:
        _shared.pop(size).close()
        raise


@atexit.register
def _close_shared():
    while _shared:
        _shared.popitem()[1].close()


def collectives_in(fast, backward=False):
    """The kinds of those that the final trace of the latest call starts, in order."""
    traces = thunderlab.last_backward_traces(fast) if backward else thunderlab.last_traces(fast)
    starts = (communication(node) for node in traces[-1].nodes if node.op is not WAIT)
    return [each.kind for each in starts if each]
