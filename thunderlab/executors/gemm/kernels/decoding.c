// Attention for a few queries, as in decoding, where a lane for each would leave vectors empty.
//
// A task is one chunk of one key head, for all the queries that share it. So keys and values are
// read from memory once. On that way they are also copied, if the cache grows by a `cat`.

#define FEW_QUERIES (LANES / 2)
#define KEY_CHUNK 256
#define KEYS_AHEAD 16
#define MIN_STREAMED (1 << 15)  // elements of a cache that will not be in the CPU's at the next token

// The products of `query` with LANES keys. Beyond `count`, the last key is repeated.
INLINE vec dot_keys(const float *query, i64 depth, Matrix keys, i64 count, const int type) {
    keys.type = type, keys.column = 1;
    vec dots[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) dots[i] = splat(0);
    for (i64 d = 0; d < depth; d += LANES)
        UNROLLED for (int i = 0; i < LANES; i++)
            dots[i] += load(query + d) * load_part(keys, least(i, count - 1), d, LANES);
    return totals_of(dots);
}

// The weighted sum of the values, in `vectors` whole vectors of columns.
INLINE void weigh_values(float *to, const float *weights, Matrix values, i64 count,
                         const int vectors, const int type) {
    values.type = type, values.column = 1;
    vec sums[TILE_VECTORS] = {0};
    for (i64 first = 0; first < count; first += KEY_BLOCK) {
        vec block[TILE_VECTORS] = {0};
        for (i64 i = first; i < least(count, first + KEY_BLOCK); i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                block[v] += weights[i] * load_part(values, i, v * LANES, LANES);
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += block[v];
    }
    UNROLLED for (int v = 0; v < vectors; v++) store(to + v * LANES, sums[v]);
}

// Fetches row `i + KEYS_AHEAD` of `m`, and copies row `i` if there is a `copy`. A streaming store
// spares the CPU reading the line that it overwrites.
INLINE void pass_row(Matrix m, Matrix copy, i64 i, i64 columns, int streams) {
    const i64 length = columns * m.type;
    const char *row = address(m, i, 0), *ahead = address(m, i + KEYS_AHEAD, 0);
    for (i64 at = 0; at < length; at += LINE) __builtin_prefetch(ahead + at, 0, 2);
    if (!copy.data) return;
    char *to = address(copy, i, 0);
#ifdef __AVX__
    if (streams && ((uintptr_t)to | length) % LINE == 0) {
        for (i64 at = 0; at < length; at += sizeof(vec))
            __asm__("vmovntps %1, %0" : "=m"(*(vec *)(to + at)) : "v"(load(row + at)));
        return;
    }
#endif
    memcpy(to, row, length);
}

// The past keys' chunks come first.
INLINE i64 chunks_of(const Attention *p) {
    return divide_up(p->past_keys, KEY_CHUNK) + divide_up(p->keys - p->past_keys, KEY_CHUNK);
}

// What a chunk gives a query: weights are relative to `peak`, and `sums` are of weighted values.
typedef struct {
    float peak, total, sums[];
} Partial;

typedef struct {
    i64 workers;
    const Attention *attention;
    float *partials;
} Decoding;

// Queries are numbered through all batches and heads.
INLINE Partial *partial_of(const Decoding *d, i64 query, i64 chunk) {
    const Attention *p = d->attention;
    return (Partial *)(d->partials + (query * chunks_of(p) + chunk) * (2 + p->value_depth));
}

// Turns `count` scores, which -inf fills up to whole vectors, into weights.
static void soften_row(Partial *partial, float *scores, i64 count) {
    vec peaks = splat(-INFINITY), sums = splat(0);
    for (i64 i = 0; i < count; i += LANES) peaks = larger(load(scores + i), peaks);
    float peak = -INFINITY;
    for (int i = 0; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (i64 i = 0; i < count; i += LANES) {
        const vec weights = exp_of_nonpositive(load(scores + i) - finite_peak(splat(peak)));
        store(scores + i, weights), sums += weights;
    }
    partial->peak = peak, partial->total = total(sums);
}

INLINE void attend_to_chunk(const Decoding *d, char *const *tensors, i64 batch, i64 key_head,
                            i64 chunk, float *queries, const int type) {
    const Attention *p = d->attention;
    const i64 sharing = p->heads / p->key_heads, rows = sharing * p->queries;
    const i64 past_chunks = divide_up(p->past_keys, KEY_CHUNK), is_past = chunk < past_chunks;
    const i64 start = (is_past ? chunk : chunk - past_chunks) * KEY_CHUNK;
    const i64 first = is_past ? start : p->past_keys + start;
    const i64 count = least(KEY_CHUNK, (is_past ? p->past_keys : p->keys) - first);
    Matrix keys = from(head_of(p, tensors, is_past ? PAST_KEY : KEY, batch, key_head), start, 0);
    Matrix values = head_of(p, tensors, is_past ? PAST_VALUE : VALUE, batch, key_head);
    Matrix all_keys = head_of(p, tensors, ALL_KEYS, batch, key_head);
    Matrix all_values = head_of(p, tensors, ALL_VALUES, batch, key_head);
    values = from(values, start, 0), keys.type = values.type = type;
    if (all_keys.data) all_keys = from(all_keys, first, 0), all_values = from(all_values, first, 0);
    const int streams = p->batches * p->key_heads * p->keys * p->depth >= MIN_STREAMED;

    float *scores = queries + rows * p->depth;
    Matrix biases[rows];
    i64 visible[rows];
    for (i64 r = 0; r < rows; r++) {
        const i64 head = key_head * sharing + r / p->queries, row = r % p->queries;
        const Matrix query = from(head_of(p, tensors, QUERY, batch, head), row, 0);
        read_block(queries + r * p->depth, 0, query, 1, p->depth);
        biases[r] = head_of(p, tensors, BIAS, batch, head);
        if (biases[r].data) biases[r] = from(biases[r], row, first);
        visible[r] = p->causal ? least(count, row + 1 - first) : count;
    }
    for (i64 i = 0; i < count; i += LANES) {
        for (i64 key = i; key < least(i + LANES, count); key++) {
            pass_row(keys, all_keys, key, p->depth, streams);
            pass_row(values, all_values, key, p->value_depth, streams);
        }
        for (i64 r = 0; r < rows; r++) {
            vec x = dot_keys(queries + r * p->depth, p->depth, from(keys, i, 0), count - i, type);
            x *= (float)p->scale;
            if (biases[r].data) x += load_part(biases[r], 0, i, count - i);
            const ints is_seen = lane_numbers() < (int32_t)most(visible[r] - i, 0);
            store(scores + r * KEY_CHUNK + i, choose(is_seen, x, splat(-INFINITY)));
        }
    }
    for (i64 r = 0; r < rows; r++) {
        Partial *partial = partial_of(d, (batch * p->key_heads + key_head) * rows + r, chunk);
        float *weights = scores + r * KEY_CHUNK;
        soften_row(partial, weights, count);
        i64 j = 0;
        for (; j + PANEL <= p->value_depth; j += PANEL)
            weigh_values(partial->sums + j, weights, from(values, 0, j), visible[r], TILE_VECTORS,
                         type);
        for (; j < p->value_depth; j += LANES)
            weigh_values(partial->sums + j, weights, from(values, 0, j), visible[r], 1, type);
    }
}

static int attend_to_chunks(Team *team, i64 worker) {
    const Decoding *d = team->plan;
    const Attention *p = d->attention;
    const i64 chunks = chunks_of(p), tasks = p->batches * p->key_heads * chunks;
    float *room = scratch(p->heads / p->key_heads * p->queries * (p->depth + KEY_CHUNK));
    if (!room) return OUT_OF_MEMORY;
    for (i64 task; (task = take_task(team, worker, 0, tasks)) >= 0;) {
        const i64 batch = task / chunks / p->key_heads, key_head = task / chunks % p->key_heads;
        if (p->layouts[KEY].type == F32)
            attend_to_chunk(d, team->tensors, batch, key_head, task % chunks, room, F32);
        else attend_to_chunk(d, team->tensors, batch, key_head, task % chunks, room, BF16);
    }
#ifdef __AVX__
    __asm__ volatile("sfence" ::: "memory");  // Only now are streaming stores seen by others.
#endif
    return DONE;
}

static ENTRY_POINT(attend_in_chunks, attend_to_chunks)

static void join_chunks(const Decoding *d, char *const *tensors, i64 query) {
    const Attention *p = d->attention;
    const i64 row = query % p->queries, head = query / p->queries % p->heads;
    const i64 batch = query / p->queries / p->heads, chunks = chunks_of(p);
    vec peak = splat(-INFINITY), total = splat(0);
    for (i64 chunk = 0; chunk < chunks; chunk++)
        peak = larger(splat(partial_of(d, query, chunk)->peak), peak);
    const vec shift = finite_peak(peak);
    float *sums = partial_of(d, query, 0)->sums;
    for (i64 chunk = 0; chunk < chunks; chunk++) {
        const Partial *partial = partial_of(d, query, chunk);
        const vec factor = exp_of_nonpositive(partial->peak - shift);
        total += partial->total * factor;
        for (i64 j = 0; j < p->value_depth; j += LANES)
            store(sums + j, load(partial->sums + j) * factor + (chunk ? load(sums + j) : splat(0)));
    }
    const float divisor = total[0] == 0 ? 1 : total[0];
    const Matrix out = head_of(p, tensors, OUT, batch, head);
    const Matrix logsumexp = head_of(p, tensors, LOGSUMEXP, batch, head);
    for (i64 j = 0; j < p->value_depth; j += LANES)
        store_part(out, row, j, LANES, load(sums + j) / divisor);
    if (logsumexp.data) *(float *)address(logsumexp, row, 0) = shift[0] + logf(divisor);
}

static int is_decoding(const Attention *p, char *const *tensors) {
    if (tensors[PAST_KEY]) return 1;  // `AttentionJob` has checked the layouts.
    const Layout *key = p->layouts + KEY, *value = p->layouts + VALUE;
    const int in_whole_vectors = (p->depth | p->value_depth) % LANES == 0;
    return p->queries <= FEW_QUERIES && in_whole_vectors && key->column == 1 &&
           value->column == 1 && !tensors[KEPT];
}

int attention(const Attention *p, char *const *tensors, int threads) {
    if (!is_decoding(p, tensors)) return attend_in_panels(&p->workers, tensors, threads);
    const i64 queries = p->batches * p->heads * p->queries;
    const Decoding d = {p->workers, p, malloc(4 * queries * chunks_of(p) * (2 + p->value_depth))};
    if (!d.partials) return OUT_OF_MEMORY;
    const int status = attend_in_chunks(&d.workers, tensors, threads);
    for (i64 query = 0; status == DONE && query < queries; query++) join_chunks(&d, tensors, query);
    free(d.partials);
    return status;
}
