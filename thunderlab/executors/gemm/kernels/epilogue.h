// Pointwise work on a block of a result, done while that is still in the cache.

// `epilogue_writer.py` writes these. To them the result is a dense matrix of `width` columns. The
// block starts at element `first`, and its rows lie `stride` apart.
typedef void epilogue_function(char *const *tensors, long width, long channels, long first,
                               long stride, long rows, long columns);

#define MAX_EPILOGUE_STREAMS 4

// Mirrors `fields_of` in epilogues.py. The function is NULL if there is nothing to do.
typedef struct {
    i64 function, width, channels;
    i64 streams;  // how many tensors are laid out like the result, and follow it in the list
    i64 narrow;   // a bit for each of those, from the lowest, that is set if it holds bf16
} EpiloguePlan;

typedef struct {
    const EpiloguePlan *plan;
    char *const *tensors;  // the result comes first
} Epilogue;

// `block` is a part of the result whose rows are contiguous.
INLINE void run_epilogue(Epilogue e, Matrix block, i64 rows, i64 columns) {
    if (!e.plan->function) return;
    ((epilogue_function *)e.plan->function)(e.tensors, e.plan->width, e.plan->channels,
                                            (block.data - e.tensors[0]) / block.type, block.row,
                                            rows, columns);
}
