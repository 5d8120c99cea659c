typedef union { double real; long whole; } slot;

/* `prepare` reads every single number into slots, and returns non-zero if a check fails. */
struct update_template {
    int (*prepare)(char *const *tensors, const long *at, slot *slots);
    void (*inner_loop)(char *const *tensors, const long *at, const slot *slots, long start,
                       long stop);
};

/* `offset` places its elements among those of all updates, which the threads divide. */
struct update { long template_at, first_operand, first_slot, offset, size; };
struct extent { long bytes, is_written; };
struct range { char *start, *end; long is_written; };

struct plan {
    long tensor_count, update_count, slot_count, elements;
    const struct extent *extents;
    const struct update *updates;
    const long *operands;
};

struct call {
    const struct plan *plan;
    const struct update_template *templates;
    char *const *tensors;
    slot *slots;
    long tasks;
};

void *malloc(unsigned long), free(void *);
void qsort(void *, unsigned long, unsigned long, int (*)(const void *, const void *));

static int by_start(const void *first, const void *second) {
    const struct range *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

/* Whether each tensor has memory, and shares none with one that is written. */
static int are_apart(const struct plan *plan, char *const *tensors, struct range *ranges) {
    for (long k = 0; k < plan->tensor_count; k++) {
        struct extent extent = plan->extents[k];
        if (!tensors[k]) return 0;
        ranges[k] = (struct range){tensors[k], tensors[k] + extent.bytes, extent.is_written};
    }
    qsort(ranges, plan->tensor_count, sizeof *ranges, by_start);
    char *end = ranges->start, *end_of_written = ranges->start;
    for (struct range *range = ranges; range < ranges + plan->tensor_count; range++) {
        if (range->start < (range->is_written ? end : end_of_written)) return 0;
        if (range->end > end) end = range->end;
        if (range->is_written) end_of_written = range->end;
    }
    return 1;
}

static void run_task(void *context, long task) {
    const struct call *call = context;
    const struct plan *plan = call->plan;
    long share = (plan->elements / call->tasks + 64) / 64 * 64;
    for (long k = 0; k < plan->update_count; k++) {
        struct update update = plan->updates[k];
        long start = share * task - update.offset, stop = start + share;
        if (start < 0) start = 0;
        if (stop > update.size) stop = update.size;
        if (start >= stop) continue;
        const long *at = plan->operands + update.first_operand;
        const slot *slots = call->slots + update.first_slot;
        call->templates[update.template_at].inner_loop(call->tensors, at, slots, start, stop);
    }
}

/* Returns non-zero, having written nothing, if torch has to run the updates. */
static int run_updates(const struct update_template *templates, const struct plan *plan,
                       char *const *tensors, int threads) {
    slot *slots = malloc(plan->slot_count * sizeof(slot) + plan->tensor_count * sizeof(struct range));
    int failed = !slots || !are_apart(plan, tensors, (struct range *)(slots + plan->slot_count));
    for (long k = 0; k < plan->update_count && !failed; k++) {
        struct update update = plan->updates[k];
        const long *at = plan->operands + update.first_operand;
        failed = templates[update.template_at].prepare(tensors, at, slots + update.first_slot);
    }
    struct call call = {plan, templates, tensors, slots, threads};
    if (!failed) parallel_for(run_task, &call, call.tasks, threads);
    free(slots);
    return failed;
}
