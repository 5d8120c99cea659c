"""Runs kernels on one thread while other processes keep OpenMP's threads from their cores.

A parallel region ends only once every thread has had a turn, so on a crowded machine each kernel
waits for the scheduler, and a model runs many times slower than on one thread. No kernel's result
depends on its threads.
"""

# `unless_crowded` stands in for `GOMP_parallel`.
SOURCE = """\
#define MILLISECOND 1000000L
#define SHORTEST_STALL (MILLISECOND / 2)  /* Waking a thread takes less. */
#define LONGEST_STALL (10 * MILLISECOND)  /* that counts, so that a few hiccups change nothing */
#define MAX_CREDIT (80 * MILLISECOND)
#define SHORTEST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (1600 * MILLISECOND)

typedef void share_function(void *data);
struct moment { long seconds, nanoseconds; };
int clock_gettime(int clock, struct moment *moment);

/* Filled in on loading. */
void (*parallel)(share_function *, void *, unsigned, unsigned);

/* Threads earn credit with the time that they save, and lose it with the time that they stall.
   Once it is spent they pause. Callers may race on these, which only shifts a pause. */
static long credit = MAX_CREDIT, paused_at, pause_length, next_pause = SHORTEST_PAUSE;

static long now(void) {
    struct moment moment;
    clock_gettime(0, &moment);
    return moment.seconds * 1000 * MILLISECOND + moment.nanoseconds;
}

static long least(long a, long b) { return a < b ? a : b; }

int is_paused(void) { return (unsigned long)(now() - paused_at) < (unsigned long)pause_length; }

struct region { share_function *run; void *data; long busy; };

static void run_timed(void *data) {
    struct region *region = data;
    const long start = now();
    region->run(region->data);
    __atomic_fetch_add(&region->busy, now() - start, __ATOMIC_RELAXED);
}

void unless_crowded(share_function *run, void *data, unsigned threads, unsigned flags) {
    if (pause_length && is_paused()) {
        parallel(run, data, 1, flags);  /* A plain call would see any team that its caller is in. */
        return;
    }
    struct region region = {run, data, 0};
    const long start = now();
    parallel(run_timed, &region, threads, flags);
    const long saved = region.busy - (now() - start);
    if (saved > 0) credit = least(credit + saved, MAX_CREDIT);
    else if (-saved > SHORTEST_STALL) credit -= least(-saved, LONGEST_STALL);
    if (credit == MAX_CREDIT) pause_length = 0, next_pause = SHORTEST_PAUSE;
    if (credit < 0) {
        paused_at = now(), pause_length = next_pause, credit = LONGEST_STALL;
        next_pause = least(2 * next_pause, LONGEST_PAUSE);
    }
}
"""
