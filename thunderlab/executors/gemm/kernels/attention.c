// Scaled dot-product attention and its gradients, without ever holding all the scores.
//
// Scores are kept transposed: a row for each key and a vector lane for each query. So the softmax
// needs no sums across lanes, its result is already a panel, and any head size fills the vectors.

#define KEY_BLOCK 66

// A tensor of [batch, head, row, column]. Strides and the offset are in elements.
typedef struct {
    i64 type, offset, batch, head, row, column;
} Layout;

enum {
    QUERY,
    KEY,
    VALUE,
    BIAS,
    KEPT,  // a byte for each score: whether dropout keeps its weight
    OUT,
    LOGSUMEXP,
    OUT_GRAD,
    QUERY_GRAD,
    KEY_GRAD,
    VALUE_GRAD,
    SCORE_GRAD,
    PAST_KEY,  // In decoding, KEY and VALUE may follow these, and ALL_ receive both.
    PAST_VALUE,
    ALL_KEYS,
    ALL_VALUES,
    TENSORS
};

// Mirrors `AttentionJob._plan` in Python.
typedef struct {
    i64 workers, batches, heads, key_heads, queries, keys, depth, value_depth, causal;
    i64 past_keys;  // of `keys`
    double scale, keep;
    Layout layouts[TENSORS];
} Attention;

INLINE Matrix head_of(const Attention *p, char *const *tensors, int which, i64 batch, i64 head) {
    const Layout *l = p->layouts + which;
    i64 start = l->offset + batch * l->batch + head * l->head;
    return (Matrix){tensors[which] ? tensors[which] + start * l->type : NULL, l->row, l->column,
                    l->type};
}

// e^x for x up to a little over 0. What would be subnormal is 0, and NaN stays NaN.
INLINE vec exp_of_nonpositive(vec x) {
    const vec power = x * 1.44269504f;
#ifdef __AVX512DQ__
    vec f, result;  // f = power - floor(power), and the result is y * 2^floor(power)
    __asm__("vreduceps $9, %1, %0" : "=v"(f) : "v"(power));
    vec y = (0.00186713389f * f + 0.00901702233f) * f + 0.0557999201f;
    y = ((y * f + 0.240164444f) * f + 0.693151295f) * f + 1;
    uint16_t is_normal;
    __asm__("vcmpnltps %2, %1, %0" : "=k"(is_normal) : "v"(power), "v"(splat(-126)));
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(y), "v"(power), "Yk"(is_normal));
    return result;
#else
    const float rounder =
        12582912.0f + 127;  // adding it leaves the biased exponent in the low bits
    vec shifted = power + rounder, f = power - (shifted - rounder);
    vec y = (0.00132647271f * f + 0.00967151286f) * f + 0.0555073375f;
    y = ((y * f + 0.240222421f) * f + 0.693146978f) * f + 1;
    return (vec)((ints)(y * (vec)((words)shifted << 23)) & ~(power < -126));
#endif
}

INLINE vec larger(vec a, vec b) {
#ifdef __AVX512F__
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return choose(a > b, a, b);
#endif
}

// What the next task reads and this one writes. A head's rows lie too far apart for the CPU to
// fetch them by itself.
typedef struct {
    Lookahead ahead[TENSORS];
    i64 count;
} Fetching;

// Drops the lookaheads that have ended, which would only cost each tile time.
INLINE void drop_ended(Fetching *f) {
    for (i64 i = f->count - 1; i >= 0; i--)
        if (!f->ahead[i].lines) f->ahead[i] = f->ahead[--f->count];
}

OUTLINE void fetch_later(Fetching *f, Matrix m, i64 rows, i64 columns, i64 tiles) {
    f->ahead[f->count++] = look_ahead(m, rows, columns, tiles);
}

// c = a @ b + addend, where the addend may be NULL and is laid out like c.
static void multiply(Fetching *f, float *c, i64 c_row, const float *addend, Matrix a,
                     const float *b, i64 b_row, i64 rows, i64 columns, i64 depth) {
    drop_ended(f);
    const Tile t = {.a = (float *)a.data,
                    .a_row = a.row,
                    .a_column = a.column,
                    .b = b,
                    .b_row = b_row,
                    .c = c,
                    .c_row = c_row,
                    .addend = addend,
                    .addend_row = c_row,
                    .depth = depth,
                    .ahead = f->ahead,
                    .lookaheads = f->count};
    run_tiles(&t, rows, columns);
}

// The transposed panels of a bias that heads share, so that each is transposed once.
#define MAX_SHARED_BIAS (1 << 16)

typedef struct {
    float *panels;        // NULL if the bias is not shared, or is too large
    const char **source;  // of each panel
} SharedBias;

INLINE i64 shared_bias_floats(const Attention *p, char *const *tensors) {
    const i64 panels = divide_up(p->queries, PANEL), size = panels * PANEL * p->keys;
    const int is_shared = tensors[BIAS] && p->heads > 1 && p->layouts[BIAS].head == 0;
    return is_shared && size <= MAX_SHARED_BIAS ? size + round_up(2 * panels, LANES) : 0;
}

static SharedBias carve_shared_bias(const Attention *p, char *const *tensors, float **room) {
    const i64 size = shared_bias_floats(p, tensors), panels = divide_up(p->queries, PANEL);
    if (!size) return (SharedBias){0};
    float *start = carve(room, size);
    const char **source = (const char **)(start + panels * PANEL * p->keys);
    return (SharedBias){start, memset(source, 0, panels * sizeof *source)};
}

// One panel of queries of one head.
typedef struct {
    i64 first, count, visible_keys;
    Matrix bias;
    const float *bias_panel;  // [keys][PANEL], or NULL
    float *scaled_queries;    // [depth][PANEL]
    const float *kept;        // [keys / 4][PANEL], with four keys' bytes in a word; or NULL
} Queries;

// A row for each of `keys` keys from `first` on.
static void read_bias(float *to, const Queries *q, i64 first, i64 keys) {
    const Matrix bias = from(q->bias, q->first, first);
    if (bias.row) read_block(to, PANEL, transposed(bias), keys, q->count);
    else
        for (i64 i = 0; i < keys; i++)
            for (i64 j = 0; j < q->count; j += LANES)
                store(to + i * PANEL + j, splat(element(bias, 0, i)));
}

INLINE i64 words_of_keys(i64 keys) { return round_up(divide_up(keys, 4), LANES); }

// For a panel of KEPT, and for the rows on their way there.
INLINE i64 kept_floats(const Attention *p, char *const *tensors) {
    return tensors[KEPT] ? (PANEL + LANES) * words_of_keys(p->keys) : 0;
}

static void read_kept(float *to, Matrix kept, i64 queries, i64 keys) {
    const i64 length = words_of_keys(keys);
    float *staged = to + PANEL * length;
    for (i64 j = 0; j < queries; j += LANES) {
        for (i64 x = 0; x < least(LANES, queries - j); x++)
            memcpy(staged + x * length, address(kept, j + x, 0), keys);
        read_block(to + j, PANEL, transposed(floats(staged, length)), length, LANES);
    }
}

// Dropout, on a row for each of `count` keys from `first` on. A NaN stays, as it does in torch.
static void drop(const Attention *p, const Queries *q, float *weights, i64 first, i64 count) {
    const vec factor = splat(1 / (float)p->keep);
    for (i64 key = first; key < first + count; key++, weights += PANEL) {
        const float *kept = q->kept + key / 4 * PANEL;
        const int32_t byte = 0xffu << key % 4 * 8;
        for (i64 j = 0; j < q->count; j += LANES) {
            const vec factors = choose(((ints)load(kept + j) & byte) != 0, factor, splat(0));
            store(weights + j, load(weights + j) * factors);
        }
    }
}

static void scale_panel(float *panel, i64 rows, i64 columns, float scale) {
    for (i64 i = 0; i < rows; i++, panel += PANEL)
        for (i64 j = 0; j < columns; j += LANES) store(panel + j, load(panel + j) * scale);
}

INLINE int any(ints mask) { return total((vec)(mask & (ints)splat(1))) > 0; }

static int is_finite(Matrix m, i64 rows, i64 columns) {
    ints is_not = {0};
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < columns; j += LANES)
            is_not |= ((ints)load_part(m, i, j, columns - j) & 0x7f800000) == 0x7f800000;
    return !any(is_not);
}

// Whether the keys from `seen` on would add only zeros. A NaN or an infinity has to spread, from
// them or, through the queries, to their gradients.
static int adds_only_zeros(const Attention *p, char *const *tensors, const Queries *q, i64 batch,
                           i64 head, i64 seen) {
    const i64 key_head = head * p->key_heads / p->heads, hidden = q->visible_keys - seen;
    const Matrix keys = from(head_of(p, tensors, KEY, batch, key_head), seen, 0);
    const Matrix values = from(head_of(p, tensors, VALUE, batch, key_head), seen, 0);
    const Matrix queries = from(head_of(p, tensors, QUERY, batch, head), q->first, 0);
    if (!is_finite(keys, hidden, p->depth) || !is_finite(values, hidden, p->value_depth) ||
        !is_finite(queries, q->count, p->depth))
        return 0;
    if (!tensors[OUT_GRAD]) return 1;
    const Matrix out = from(head_of(p, tensors, OUT, batch, head), q->first, 0);
    const Matrix out_grad = from(head_of(p, tensors, OUT_GRAD, batch, head), q->first, 0);
    return is_finite(out, q->count, p->value_depth) &&
           is_finite(out_grad, q->count, p->value_depth);
}

// How many keys are left without the last ones, if a bias of -inf hides those from all of `q`, as
// it does padding.
static i64 keys_before_hidden(const Queries *q) {
    i64 seen = 1;
    for (i64 i = q->bias.row ? q->count - 1 : 0; i >= 0 && seen < q->visible_keys; i--) {
        for (i64 end = q->visible_keys; end > seen; end -= LANES) {
            const i64 start = most(end - LANES, 0);
            const vec bias = load_part(q->bias, q->first + i, start, end - start);
            if (any((bias != -INFINITY) & (lane_numbers() < (int32_t)(end - start)))) seen = end;
        }
    }
    return seen;
}

static Queries take_queries(const Attention *p, char *const *tensors, i64 batch, i64 head,
                            i64 first, float *room, float *kept, SharedBias shared) {
    i64 count = least(PANEL, p->queries - first);
    read_block(room, PANEL, transposed(from(head_of(p, tensors, QUERY, batch, head), first, 0)),
               p->depth, count);
    scale_panel(room, p->depth, count, p->scale);
    const int skips_future = p->causal && !tensors[SCORE_GRAD];
    Queries q = {first, count, skips_future ? least(p->keys, first + count) : p->keys,
                 head_of(p, tensors, BIAS, batch, head), NULL, room, tensors[KEPT] ? kept : NULL};
    if (shared.panels) {
        float *panel = shared.panels + first * p->keys;
        if (shared.source[first / PANEL] != q.bias.data) read_bias(panel, &q, 0, q.visible_keys);
        shared.source[first / PANEL] = q.bias.data, q.bias_panel = panel;
    }
    const i64 seen = q.bias.data && !tensors[SCORE_GRAD] ? keys_before_hidden(&q) : q.visible_keys;
    if (seen < q.visible_keys && adds_only_zeros(p, tensors, &q, batch, head, seen))
        q.visible_keys = seen;
    if (q.kept)
        read_kept(kept, from(head_of(p, tensors, KEPT, batch, head), first, 0), count,
                  q.visible_keys);
    return q;
}

// The scaled and masked scores of `count` keys, from `first` on.
static void score(const Attention *p, const Queries *q, Fetching *f, float *scores, Matrix keys,
                  i64 first, i64 count) {
    const float *bias = q->bias_panel ? q->bias_panel + first * PANEL : NULL;
    if (q->bias.data && !bias) read_bias(scores, q, first, count), bias = scores;
    multiply(f, scores, PANEL, bias, from(keys, first, 0), q->scaled_queries, PANEL, count,
             q->count, p->depth);
    if (!p->causal) return;
    for (i64 i = most(0, q->first + 1 - first); i < count; i++)
        for (i64 j = 0, hidden = least(first + i - q->first, PANEL); j < hidden; j += LANES) {
            float *x = scores + i * PANEL + j;
            store(x, choose(lane_numbers() < (int32_t)(hidden - j), splat(-INFINITY), load(x)));
        }
}

// A query that may see no key has zeros for its result and 0 for its logsumexp, as in torch.
INLINE vec finite_peak(vec peak) { return choose(peak == -INFINITY, splat(0), peak); }

// Turns scores into weights relative to the highest score so far, and rescales what was summed.
INLINE void soften(float *scores, i64 keys, vec *peak, vec *total, float *sums, i64 value_depth,
                   const int vectors) {
    vec even[TILE_VECTORS], odd[TILE_VECTORS], shift[TILE_VECTORS], here[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++)
        even[v] = peak[v], odd[v] = load(scores + (keys - 1) * PANEL + v * LANES);
    for (const float *row = scores; row < scores + (keys - 1) * PANEL; row += 2 * PANEL)
        UNROLLED for (int v = 0; v < vectors; v++) {
            even[v] = larger(load(row + v * LANES), even[v]);
            odd[v] = larger(load(row + PANEL + v * LANES), odd[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++)
        even[v] = larger(odd[v], even[v]), shift[v] = finite_peak(even[v]), here[v] = splat(0);
    for (float *row = scores; row < scores + keys * PANEL; row += PANEL)
        UNROLLED for (int v = 0; v < vectors; v++) {
            const vec weight = exp_of_nonpositive(load(row + v * LANES) - shift[v]);
            store(row + v * LANES, weight);
            here[v] += weight;
        }
    UNROLLED for (int v = 0; v < vectors; v++) {
        const vec shrink = exp_of_nonpositive(peak[v] - shift[v]);
        for (float *sum = sums + v * LANES; sum < sums + value_depth * PANEL; sum += PANEL)
            store(sum, load(sum) * shrink);
        peak[v] = even[v], total[v] = total[v] * shrink + here[v];
    }
}

static void attend(const Attention *p, const Queries *q, Fetching *f, Matrix keys, Matrix values,
                   float *scores, float *sums, Matrix out, Matrix logsumexp) {
    vec peak[TILE_VECTORS], total[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) peak[v] = splat(-INFINITY), total[v] = splat(0);
    const i64 block = even_block(q->visible_keys, KEY_BLOCK, TILE_ROWS);
    for (i64 first = 0; first < q->visible_keys; first += block) {
        const i64 count = least(block, q->visible_keys - first),
                  summed = first ? p->value_depth : 0;
        score(p, q, f, scores, keys, first, count);
        if (q->count > PANEL - LANES)
            soften(scores, count, peak, total, sums, summed, TILE_VECTORS);
        else
            for (i64 j = 0; j < q->count; j += LANES)
                soften(scores + j, count, peak + j / LANES, total + j / LANES, sums + j, summed, 1);
        if (q->kept) drop(p, q, scores, first, count);
        multiply(f, sums, PANEL, first ? sums : NULL, transposed(from(values, first, 0)), scores,
                 PANEL, p->value_depth, q->count, count);
    }
    for (i64 j = 0; j < q->count; j += LANES) {
        vec divisor = choose(total[j / LANES] == 0, splat(1), total[j / LANES]),
            share = 1 / divisor;
        for (i64 d = 0; d < p->value_depth; d++)
            store(sums + d * PANEL + j, load(sums + d * PANEL + j) * share);
        vec shift = finite_peak(peak[j / LANES]);
        for (i64 x = 0; logsumexp.data && x < least(LANES, q->count - j); x++)
            *(float *)address(logsumexp, q->first + j + x, 0) = shift[x] + logf(divisor[x]);
    }
    write_block(transposed(from(out, q->first, 0)), sums, PANEL, p->value_depth, q->count);
}

// The length of a row in scratch. Rows a power of two apart would share a few sets of the cache.
INLINE i64 padded(i64 depth) { return round_up(depth, LANES) + (depth % 64 ? 0 : LANES); }

// A task is one panel of one head's queries.
typedef struct {
    i64 batch, head, key_head, first;
} Task;

// The last panel comes first: under a causal mask it is the longest.
INLINE Task task_at(const Attention *p, i64 number) {
    const i64 panels = divide_up(p->queries, PANEL), head = number / panels % p->heads;
    return (Task){number / panels / p->heads, head, head / (p->heads / p->key_heads),
                  (panels - 1 - number % panels) * PANEL};
}

// The next key head, which the worker is likely to take too, if it is small enough to wait in the
// cache. Each of this head's `panels` fetches a share.
static void fetch_next_keys(const Attention *p, char *const *tensors, Fetching *f, i64 batch,
                            i64 key_head, i64 panel, i64 panels, i64 tiles) {
    if (++key_head == p->key_heads) key_head = 0, batch++;
    if (batch == p->batches || p->keys * (p->depth + p->value_depth) > cache_floats() / 4) return;
    const i64 first = p->keys * panel / panels, count = p->keys * (panel + 1) / panels - first;
    fetch_later(f, from(head_of(p, tensors, KEY, batch, key_head), first, 0), count, p->depth,
                tiles);
    fetch_later(f, from(head_of(p, tensors, VALUE, batch, key_head), first, 0), count,
                p->value_depth, tiles);
}

static void fetch_panel(const Attention *p, char *const *tensors, Fetching *f, int which, Task task,
                        i64 tiles) {
    const i64 depth = which == QUERY || which == QUERY_GRAD ? p->depth : p->value_depth;
    if (task.batch < p->batches)
        fetch_later(f, from(head_of(p, tensors, which, task.batch, task.head), task.first, 0),
                    least(PANEL, p->queries - task.first), depth, tiles);
}

// The bias and the logsumexp may be NULL.
static int attend_all(Team *team, i64 worker) {
    const Attention *p = team->plan;
    char *const *tensors = team->tensors;
    const i64 key_row = padded(p->depth), value_row = padded(p->value_depth);
    const i64 panels = divide_up(p->queries, PANEL), sharing = p->heads / p->key_heads * panels;
    float *room =
        scratch(p->keys * (key_row + value_row) + (key_row + value_row + KEY_BLOCK) * PANEL +
                kept_floats(p, tensors) + shared_bias_floats(p, tensors));
    if (!room) return OUT_OF_MEMORY;
    float *keys = carve(&room, p->keys * key_row), *values = carve(&room, p->keys * value_row);
    float *queries = carve(&room, key_row * PANEL), *sums = carve(&room, value_row * PANEL);
    float *scores = carve(&room, KEY_BLOCK * PANEL), *kept = carve(&room, kept_floats(p, tensors));
    const SharedBias shared = carve_shared_bias(p, tensors, &room);
    const i64 tasks = p->batches * p->heads * panels;
    for (i64 number, loaded = -1; (number = take_task(team, worker, 0, tasks)) >= 0;) {
        const Task task = task_at(p, number);
        const i64 batch = task.batch, head = task.head, key_head = task.key_head;
        if (loaded != number / sharing) {
            loaded = number / sharing;
            read_block(keys, key_row, head_of(p, tensors, KEY, batch, key_head), p->keys, p->depth);
            read_block(values, value_row, head_of(p, tensors, VALUE, batch, key_head), p->keys,
                       p->value_depth);
        }
        const Queries q = take_queries(p, tensors, batch, head, task.first, queries, kept, shared);
        const i64 tiles = tiles_in(q.visible_keys, 1) +
                          divide_up(q.visible_keys, KEY_BLOCK) * tiles_in(p->value_depth, 1);
        Fetching f;
        f.count = 0;
        fetch_panel(p, tensors, &f, OUT, task, tiles);
        fetch_panel(p, tensors, &f, QUERY, task_at(p, number + 1), tiles);
        fetch_next_keys(p, tensors, &f, batch, key_head, number % sharing, sharing, tiles);
        attend(p, &q, &f, floats(keys, key_row), floats(values, value_row), scores, sums,
               head_of(p, tensors, OUT, batch, head), head_of(p, tensors, LOGSUMEXP, batch, head));
    }
    return DONE;
}

static ENTRY_POINT(attend_in_panels, attend_all)

// What the backward pass holds of one key head, and of one panel of its queries.
typedef struct {
    i64 key_row, value_row;
    float *keys, *values, *key_grads, *value_grads;     // a row for each key
    float *queries, *out_grads;                         // a row for each query
    float *scaled_queries, *out_grads_across, *across;  // a column for each query
    float *weights, *score_grads;                       // KEY_BLOCK rows, a column for each query
    float *kept;
    SharedBias bias;
} Workspace;

// What the backward pass needs of each query's whole row of scores.
typedef struct {
    vec shift[TILE_VECTORS], share[TILE_VECTORS];  // A weight is e^(score - shift) * share.
    vec mean[TILE_VECTORS];                        // of the weights' gradients, by weight
} RowSums;

// The scores of `count` keys from `first` on, and the gradients of their weights before dropout.
static void score_with_grads(const Attention *p, const Workspace *w, const Queries *q, Fetching *f,
                             i64 first, i64 count) {
    score(p, q, f, w->weights, floats(w->keys, w->key_row), first, count);
    multiply(f, w->score_grads, PANEL, NULL, from(floats(w->values, w->value_row), first, 0),
             w->out_grads_across, PANEL, count, q->count, p->value_depth);
    if (q->kept) drop(p, q, w->score_grads, first, count);
}

#define LARGEST_EXACT_LOGSUMEXP 64

// With dropout or a gradient of the scores, torch keeps its weights. What is saved here has to be
// as exact, which a bf16 result is not, nor the logsumexp of a row under a mask such as -1e9.
static int needs_summing_again(char *const *tensors, const RowSums *r, Matrix out, i64 queries) {
    if (!tensors[KEPT] && !tensors[SCORE_GRAD]) return 0;
    for (i64 j = 0; j < queries; j++)
        if (fabsf(r->shift[j / LANES][j % LANES]) > LARGEST_EXACT_LOGSUMEXP) return 1;
    return out.type != F32;
}

static void sum_again(const Attention *p, const Workspace *w, const Queries *q, Fetching *f,
                      RowSums *r) {
    vec totals[TILE_VECTORS] = {0}, products[TILE_VECTORS] = {0};
    for (i64 first = 0; first < q->visible_keys; first += KEY_BLOCK) {
        const i64 count = least(KEY_BLOCK, q->visible_keys - first);
        score_with_grads(p, w, q, f, first, count);
        for (i64 v = 0; v * LANES < q->count; v++)
            for (i64 at = v * LANES; at < count * PANEL; at += PANEL) {
                const vec weight = exp_of_nonpositive(load(w->weights + at) - r->shift[v]);
                totals[v] += weight, products[v] += weight * load(w->score_grads + at);
            }
    }
    for (i64 v = 0; v * LANES < q->count; v++) {
        r->share[v] = 1 / choose(totals[v] == 0, splat(1), totals[v]);
        r->mean[v] = products[v] * r->share[v];
    }
}

static void add_panel_gradients(const Attention *p, char *const *tensors, const Workspace *w,
                                i64 number) {
    const Task task = task_at(p, number), next = task_at(p, number + 1);
    const i64 batch = task.batch, head = task.head;
    Queries q =
        take_queries(p, tensors, batch, head, task.first, w->scaled_queries, w->kept, w->bias);
    const i64 tiles = 4 * tiles_in(q.visible_keys, 1);
    const i64 sharing = p->heads / p->key_heads * divide_up(p->queries, PANEL);
    Fetching fetching, *f = &fetching;
    f->count = 0;
    fetch_panel(p, tensors, f, QUERY_GRAD, task, tiles);
    fetch_panel(p, tensors, f, QUERY, next, tiles);
    fetch_panel(p, tensors, f, OUT, next, tiles);
    fetch_panel(p, tensors, f, OUT_GRAD, next, tiles);
    fetch_next_keys(p, tensors, f, batch, task.key_head, number % sharing, sharing, tiles);
    Matrix out = from(head_of(p, tensors, OUT, batch, head), q.first, 0);
    Matrix out_grad = from(head_of(p, tensors, OUT_GRAD, batch, head), q.first, 0);
    Matrix logsumexp = transposed(from(head_of(p, tensors, LOGSUMEXP, batch, head), q.first, 0));
    read_block(w->queries, w->key_row, from(head_of(p, tensors, QUERY, batch, head), q.first, 0),
               q.count, p->depth);
    read_block(w->out_grads, w->value_row, out_grad, q.count, p->value_depth);
    read_block(w->out_grads_across, PANEL, transposed(floats(w->out_grads, w->value_row)),
               p->value_depth, q.count);
    read_block(w->across, PANEL, transposed(out), p->value_depth, q.count);
    RowSums r;
    for (i64 j = 0; j < q.count; j += LANES) {
        vec sum = splat(0);
        for (i64 d = 0; d < p->value_depth; d++)
            sum += load(w->across + d * PANEL + j) * load(w->out_grads_across + d * PANEL + j);
        r.mean[j / LANES] = sum, r.share[j / LANES] = splat(1);
        r.shift[j / LANES] = load_part(logsumexp, 0, j, q.count - j);
    }
    if (needs_summing_again(tensors, &r, out, q.count)) sum_again(p, w, &q, f, &r);
    float *query_grads = w->across;
    const Matrix keys = floats(w->keys, w->key_row);
    const Matrix of_scores = head_of(p, tensors, SCORE_GRAD, batch, head);
    const float scale = of_scores.data ? 1 : p->scale;
    const i64 block = even_block(q.visible_keys, KEY_BLOCK, TILE_ROWS);
    for (i64 first = 0; first < q.visible_keys; first += block) {
        i64 count = least(block, q.visible_keys - first);
        float *weights = w->weights, *score_grads = w->score_grads;
        float *key_grads = w->key_grads + first * w->key_row;
        float *value_grads = w->value_grads + first * w->value_row;
        score_with_grads(p, w, &q, f, first, count);
        for (i64 v = 0; v * LANES < q.count; v++) {
            const vec shift = r.shift[v], share = r.share[v], mean = r.mean[v];
            for (i64 at = v * LANES; at < count * PANEL; at += PANEL) {
                vec weight = exp_of_nonpositive(load(weights + at) - shift) * share;
                store(weights + at, weight);
                store(score_grads + at, weight * (load(score_grads + at) - mean) * scale);
            }
        }
        if (q.kept) drop(p, &q, weights, first, count);
        if (of_scores.data) {
            write_block(transposed(from(of_scores, q.first, first)), score_grads, PANEL, count,
                        q.count);
            scale_panel(score_grads, count, q.count, p->scale);
        }
        multiply(f, value_grads, w->value_row, value_grads, floats(weights, PANEL), w->out_grads,
                 w->value_row, count, p->value_depth, q.count);
        multiply(f, key_grads, w->key_row, key_grads, floats(score_grads, PANEL), w->queries,
                 w->key_row, count, p->depth, q.count);
        multiply(f, query_grads, PANEL, first ? query_grads : NULL,
                 transposed(from(keys, first, 0)), score_grads, PANEL, p->depth, q.count, count);
    }
    write_block(transposed(from(head_of(p, tensors, QUERY_GRAD, batch, head), q.first, 0)),
                query_grads, PANEL, p->depth, q.count);
}

// One thread sums all of a key head's gradients, so the result does not depend on the threads.
static int sum_all_gradients(Team *team, i64 worker) {
    const Attention *p = team->plan;
    char *const *tensors = team->tensors;
    const i64 key_row = padded(p->depth), value_row = padded(p->value_depth);
    const i64 both = key_row + value_row;
    const i64 sharing = p->heads / p->key_heads * divide_up(p->queries, PANEL);
    float *room = scratch(2 * p->keys * both + (3 * both + 2 * KEY_BLOCK) * PANEL +
                          kept_floats(p, tensors) + shared_bias_floats(p, tensors));
    if (!room) return OUT_OF_MEMORY;
    Workspace w = {key_row, value_row};
    w.keys = carve(&room, p->keys * key_row), w.values = carve(&room, p->keys * value_row);
    w.key_grads = carve(&room, p->keys * key_row),
    w.value_grads = carve(&room, p->keys * value_row);
    w.queries = carve(&room, PANEL * key_row), w.out_grads = carve(&room, PANEL * value_row);
    w.scaled_queries = carve(&room, PANEL * key_row),
    w.out_grads_across = carve(&room, PANEL * value_row);
    w.across = carve(&room, PANEL * both);
    w.weights = carve(&room, PANEL * KEY_BLOCK), w.score_grads = carve(&room, PANEL * KEY_BLOCK);
    w.kept = carve(&room, kept_floats(p, tensors));
    w.bias = carve_shared_bias(p, tensors, &room);
    for (i64 task; (task = take_task(team, worker, 0, p->batches * p->key_heads)) >= 0;) {
        i64 batch = task / p->key_heads, key_head = task % p->key_heads;
        read_block(w.keys, key_row, head_of(p, tensors, KEY, batch, key_head), p->keys, p->depth);
        read_block(w.values, value_row, head_of(p, tensors, VALUE, batch, key_head), p->keys,
                   p->value_depth);
        memset(w.key_grads, 0, 4 * p->keys * both);
        for (i64 panel = 0; panel < sharing; panel++)
            add_panel_gradients(p, tensors, &w, task * sharing + panel);
        write_block(head_of(p, tensors, KEY_GRAD, batch, key_head), w.key_grads, key_row, p->keys,
                    p->depth);
        write_block(head_of(p, tensors, VALUE_GRAD, batch, key_head), w.value_grads, value_row,
                    p->keys, p->value_depth);
    }
    return DONE;
}

ENTRY_POINT(attention_backward, sum_all_gradients)
