// The threads that share a call, and their scratch memory.

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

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

INLINE float *carve(float **room, i64 count) { return (*room += count) - count; }

// How a call ended.
enum { DONE, OUT_OF_MEMORY };

typedef struct Team {
    int (*work)(struct Team *, i64 worker);
    const void *plan;
    char *const *tensors;
    i64 workers, taken, status;
} Team;

// The first of the next `count` tasks. Who runs a task never changes its result.
INLINE i64 take_tasks(Team *team, i64 count) {
    return __atomic_fetch_add(&team->taken, count, __ATOMIC_RELAXED);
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
#define ENTRY_POINT(name, work)                                              \
    int name(const i64 *plan, char *const *tensors, int threads) {           \
        Team team = {work, plan, tensors, most(1, least(plan[0], threads))}; \
        parallel_for(run_worker, &team, team.workers, threads);              \
        return team.status;                                                  \
    }
