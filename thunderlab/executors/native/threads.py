"""Lends generated code the OpenMP threads that torch already has.

Kernels are built without `-fopenmp`: clang would link a second runtime, whose threads would fight
torch's for the cores. They are handed three entry points of torch's runtime instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os

from thunderlab import _torch

PARALLEL_FOR = """\
/* Filled in on loading, from the OpenMP runtime that torch uses. */
struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread)(void), (*threads)(void);
} openmp;

typedef void task_function(void *context, long task);
struct job { task_function *run; void *context; long tasks; };

static void run_share(void *data) {
    const struct job *job = data;
    long thread = openmp.thread(), threads = openmp.threads();
    long first = job->tasks * thread / threads, last = job->tasks * (thread + 1) / threads;
    for (long task = first; task < last; task++) job->run(job->context, task);
}

/* Each thread takes one run of consecutive tasks. */
static void parallel_for(task_function *run, void *context, long tasks, int threads) {
    struct job job = {run, context, tasks};
    if (threads > 1 && tasks > 1 && openmp.parallel) openmp.parallel(run_share, &job, threads, 0);
    else for (long task = 0; task < tasks; task++) run(context, task);
}
"""

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_Table = ctypes.c_void_p * len(_ENTRY_POINTS)
_tables: list[ctypes.Array[ctypes.c_void_p]] = []
_threads_were_lost = False
_gate: ctypes.CDLL | None = None  # `contention.SOURCE`, once it is built


@functools.cache
def _addresses() -> list[int | None]:
    """Empty where torch has no such runtime. Kernels then run on one thread."""
    # In the order in which the loader binds torch's own calls: a preloaded runtime comes first.
    # A lookup in a library also searches those that it links.
    for scope in (None, _torch.C.__file__):
        with contextlib.suppress(OSError, AttributeError):
            found = ctypes.CDLL(scope)
            return [ctypes.cast(found[name], ctypes.c_void_p).value for name in _ENTRY_POINTS]
    return []


def connect(library: ctypes.CDLL) -> None:
    """Let `library` use threads, if its source includes `PARALLEL_FOR`."""
    global _gate
    if not _addresses() or _threads_were_lost:
        return
    if hasattr(library, "unless_crowded") and _gate is None:
        ctypes.c_void_p.in_dll(library, "parallel").value = _addresses()[0]
        _gate = library
    elif hasattr(library, "openmp"):
        table = _Table.in_dll(library, "openmp")
        table[:] = list(_addresses())
        if _gate is not None:
            table[0] = ctypes.cast(_gate.unless_crowded, ctypes.c_void_p).value
        _tables.append(table)


def are_paused() -> bool:
    """Whether kernels run on one thread just now, as the machine is crowded."""
    return _gate is not None and bool(_gate.is_paused())


def _after_fork() -> None:
    # OpenMP would wait forever for the parent's threads, which a child does not inherit.
    global _threads_were_lost
    _threads_were_lost |= bool(_tables)
    for table in _tables:
        table[0] = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
