// The threads that share a call, and their scratch memory.

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_SCRATCH_KEPT (8 << 20)

// Each thread keeps one scratch area until it ends, since fresh pages cost more than small kernels.
static pthread_key_t scratch_key;
static __thread size_t scratch_size;

__attribute__((constructor)) static void make_scratch_key(void) {
    pthread_key_create(&scratch_key, free);
}

// Room for `count` floats, or NULL. What an earlier call gave this thread is no longer valid.
OUTLINE float *scratch(i64 count) {
    const size_t huge_page = 2 << 20, size = round_up(most(4 * count, 1), huge_page);
    void *area = pthread_getspecific(scratch_key);
    if (area && size <= scratch_size) return area;
    free(area);
    if (posix_memalign(&area, huge_page, size)) area = NULL;
#ifdef MADV_HUGEPAGE
    if (area) madvise(area, size, MADV_HUGEPAGE);
#endif
    pthread_setspecific(scratch_key, area);
    scratch_size = size;
    return area;
}

// The floats that a core's second cache holds. Not every C library knows it.
OUTLINE i64 cache_floats(void) {
    static i64 known;
    i64 bytes = __atomic_load_n(&known, __ATOMIC_RELAXED);
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (!bytes) bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    bytes = bytes > 0 ? least(bytes, 2 << 20) : 1 << 20;
    __atomic_store_n(&known, bytes, __ATOMIC_RELAXED);
    return bytes / 4;
}

INLINE float *carve(float **room, i64 count) { return (*room += count) - count; }

// How a call ended.
enum { DONE, OUT_OF_MEMORY };

#define ROUNDS 8

typedef struct Team {
    int (*work)(struct Team *, i64 worker);
    const void *plan;
    char *const *tensors;
    i64 workers, *taken, status;  // `taken` has ROUNDS counts for each worker
} Team;

// The number of a task, or -1 once all of the `round` are taken. A worker starts on its own run of
// them, which is the same in each call and so may be in its cache. Then it helps the others, whose
// cores may be busy with something else. Who runs a task never changes its result.
OUTLINE i64 take_task(Team *team, i64 worker, i64 round, i64 tasks) {
    for (i64 i = 0, workers = team->workers; i < workers; i++) {
        const i64 owner = (worker + i) % workers, first = tasks * owner / workers;
        const i64 count = tasks * (owner + 1) / workers - first;
        i64 *taken = team->taken + owner * ROUNDS + round;
        if (__atomic_load_n(taken, __ATOMIC_RELAXED) >= count) continue;
        const i64 task = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
        if (task < count) return first + task;
    }
    return -1;
}

static void run_worker(void *context, long worker) {
    Team *team = context;
    __atomic_fetch_or(&team->status, team->work(team, worker), __ATOMIC_RELAXED);
    if (scratch_size > MAX_SCRATCH_KEPT) {
        free(pthread_getspecific(scratch_key));
        pthread_setspecific(scratch_key, NULL);
        scratch_size = 0;
    }
}

// Every plan starts with the most workers that it can keep busy. OpenMP is still asked for all
// its threads, as it would end the spare ones and start them again for the next call.
#define ENTRY_POINT(name, work)                                    \
    int name(const i64 *plan, char *const *tensors, int threads) { \
        const i64 workers = most(1, least(plan[0], threads));      \
        i64 taken[workers * ROUNDS] __attribute__((aligned(64)));  \
        memset(taken, 0, sizeof taken);                            \
        Team team = {work, plan, tensors, workers, taken};         \
        parallel_for(run_worker, &team, workers, threads);         \
        return team.status;                                        \
    }
