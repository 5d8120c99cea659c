import ctypes
import uuid

import pytest

from thunderlab.executors import native
from thunderlab.executors.native import contention

# A clock that only the test moves, and two threads of which the second comes late.
_MACHINE = """
static long clock_now = 1, lateness, work, regions;
int pretend_clock(int clock, struct moment *moment) {
    *moment = (struct moment){0, clock_now};
    return 0;
}
static void share(void *is_shared) { clock_now += *(int *)is_shared ? work / 2 : work; }
static int is_shared;
static void pretend_parallel(share_function *run, void *data, unsigned threads, unsigned flags) {
    if (threads == 1) {
        run(data);
        return;
    }
    const long start = clock_now;
    regions++, is_shared = 1;
    run(data), clock_now = start + lateness, run(data);
    is_shared = 0;
}
/* The calls that used threads. Times are in microseconds. */
int run_calls(int count, int each, int late) {
    parallel = pretend_parallel, regions = 0, work = each * 1000L, lateness = late * 1000L;
    while (count--) unless_crowded(share, &is_shared, 2, 0);
    return regions;
}
"""


@pytest.fixture
def gate():
    source = f"#define clock_gettime pretend_clock\n{contention.SOURCE}{_MACHINE}"
    return native.build(f"{source}/* {uuid.uuid4()} */")


def test_threads_stay_in_use_through_slow_wake_ups_and_a_few_hiccups(gate):
    assert gate.run_calls(5000, 10, 200) == 5000
    for _ in range(20):
        assert gate.run_calls(3, 1000, 500_000) == 3
        assert gate.run_calls(100, 1000, 20) == 100


def test_threads_pause_on_a_crowded_machine_and_come_back(gate):
    assert gate.run_calls(50_000, 200, 4000) < 100
    assert gate.is_paused()
    gate.run_calls(10_000, 200, 5)
    assert gate.run_calls(1000, 200, 5) == 1000 and not gate.is_paused()


def test_kernels_start_their_threads_through_it():
    library = native.build(native.PARALLEL_FOR)
    gate = ctypes.cast(native.threads._gate.unless_crowded, ctypes.c_void_p)
    assert ctypes.c_void_p.in_dll(library, "openmp").value == gate.value
