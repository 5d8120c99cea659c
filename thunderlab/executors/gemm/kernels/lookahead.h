// Fetching memory a little at a time, in the shadow of arithmetic that does not need it yet.

#define LINE 64  // bytes, of a cache

// Memory to fetch while tiles are computed: runs of `length` bytes, `stride` bytes apart.
// With `copy`, the lines are written there one after another, and fetched `lead` bytes earlier.
typedef struct {
    const char *at, *run_end;
    i64 length, stride, lead;
    i64 lines, pace, share;  // in all that are left; for each tile; left for this tile
    float *copy;
} Lookahead;

// A block of `m` to fetch in the course of `tiles` tiles.
INLINE Lookahead look_ahead(Matrix m, i64 rows, i64 columns, i64 tiles) {
    if (m.column != 1) {
        i64 former_rows = rows;
        m = transposed(m), rows = columns, columns = former_rows;
    }
    if (m.column != 1 || rows <= 0 || columns <= 0) return (Lookahead){0};
    const i64 stride = m.row * m.type, is_ragged = ((uintptr_t)m.data | stride) % LINE != 0;
    const i64 length = round_up(columns * m.type, LINE) + is_ragged * LINE;
    const i64 lines = rows * (length / LINE);
    return (Lookahead){m.data, m.data + length, length, stride, 0, lines, divide_up(lines, tiles)};
}

// Gives each of `count` lookaheads its share of lines for the next tile, and returns their sum.
INLINE i64 take_shares(Lookahead *ahead, i64 count) {
    i64 fetches = 0;
    for (i64 i = 0; i < count; i++) {
        fetches += ahead[i].share = least(ahead[i].pace, ahead[i].lines);
        ahead[i].lines -= ahead[i].share;
    }
    return fetches;
}

// Fetches one line for the first of `ahead` that has a share left, and returns that one.
INLINE Lookahead *fetch_line(Lookahead *ahead) {
    while (!ahead->share) ahead++;
    const char *at = ahead->at;
    __builtin_prefetch(at + ahead->lead, 0, 2);
    if (sizeof(vec) == LINE && ahead->copy) store(ahead->copy, load(at)), ahead->copy += LANES;
    if ((at += LINE) == ahead->run_end) at = (ahead->run_end += ahead->stride) - ahead->length;
    ahead->at = at, ahead->share--;
    return ahead;
}

// Drops memory from every cache, where the CPU has a quick way, so that autotuning meets it cold.
void evict(const char *start, i64 size) {
#ifdef __CLFLUSHOPT__
    for (i64 at = 0; at < size; at += LINE) __builtin_ia32_clflushopt((void *)(start + at));
    __builtin_ia32_mfence();
#endif
}
