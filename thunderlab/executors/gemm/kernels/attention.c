// Scaled dot-product attention and its gradients, without ever holding all the scores.
//
// Scores are kept transposed: a row for each key and a vector lane for each query. So the softmax
// needs no sums across lanes, its result is already a panel, and any head size fills the vectors.

#define KEY_BLOCK 66
#define FEW_QUERIES (LANES / 2)

// A tensor of [batch, head, row, column]. Strides and the offset are in elements.
typedef struct {
    i64 type, offset, batch, head, row, column;
} Layout;

enum {
    QUERY,
    KEY,
    VALUE,
    BIAS,
    OUT,
    LOGSUMEXP,
    OUT_GRAD,
    QUERY_GRAD,
    KEY_GRAD,
    VALUE_GRAD,
    TENSORS
};

// Mirrors `AttentionJob._plan` in Python.
typedef struct {
    i64 workers, batches, heads, key_heads, queries, keys, depth, value_depth, causal;
    double scale;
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
    const float rounder =
        12582912.0f + 127;  // adding it leaves the biased exponent in the low bits
    vec power = x * 1.44269504f, shifted = power + rounder, f = power - (shifted - rounder);
    vec y = ((((0.00132647271f * f + 0.00967151286f) * f + 0.0555073375f) * f + 0.240222421f) * f +
             0.693146978f) *
                f +
            1;
    return (vec)((ints)(y * (vec)((words)shifted << 23)) & ~(power < -126));
}

INLINE vec larger(vec a, vec b) {
#ifdef __AVX512F__
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return choose(a > b, a, b);
#endif
}

INLINE void multiply(float *c, i64 c_row, int accumulate, Matrix a, const float *b, i64 b_row,
                     i64 rows, i64 columns, i64 depth) {
    run_tiles((Tile){.a = (float *)a.data,
                     .a_row = a.row,
                     .a_column = a.column,
                     .b = b,
                     .b_row = b_row,
                     .c = c,
                     .c_row = c_row,
                     .addend = accumulate ? c : NULL,
                     .addend_row = c_row,
                     .depth = depth},
              rows, columns);
}

// One panel of queries of one head.
typedef struct {
    i64 first, count, visible_keys;
    Matrix bias;
    float *scaled_queries;  // [depth][PANEL]
} Queries;

static Queries take_queries(const Attention *p, char *const *tensors, i64 batch, i64 head,
                            i64 first, float *room) {
    i64 count = least(PANEL, p->queries - first);
    read_block(room, PANEL, transposed(from(head_of(p, tensors, QUERY, batch, head), first, 0)),
               p->depth, count);
    for (i64 d = 0; d < p->depth; d++)
        for (i64 j = 0; j < count; j += LANES)
            store(room + d * PANEL + j, load(room + d * PANEL + j) * (float)p->scale);
    return (Queries){first, count, p->causal ? least(p->keys, first + count) : p->keys,
                     head_of(p, tensors, BIAS, batch, head), room};
}

// The scaled and masked scores of `count` keys, from `first` on.
static void score(const Attention *p, const Queries *q, float *scores, Matrix keys, i64 first,
                  i64 count) {
    if (q->bias.data)
        read_block(scores, PANEL, transposed(from(q->bias, q->first, first)), count, q->count);
    multiply(scores, PANEL, q->bias.data != NULL, from(keys, first, 0), q->scaled_queries, PANEL,
             count, q->count, p->depth);
    if (!p->causal) return;
    for (i64 i = most(0, q->first + 1 - first); i < count; i++)
        for (i64 j = 0, hidden = first + i - q->first; j < hidden; j += LANES) {
            float *x = scores + i * PANEL + j;
            store(x, choose(lane_numbers() < (int32_t)(hidden - j), splat(-INFINITY), load(x)));
        }
}

// A query that may see no key has zeros for its result and 0 for its logsumexp, as in torch.
INLINE vec finite_peak(vec peak) { return choose(peak == -INFINITY, splat(0), peak); }

// Turns scores into weights relative to the highest score so far, and rescales what was summed.
static void soften(float *scores, i64 keys, vec *peak, vec *total, float *sums, i64 value_depth) {
    vec even = *peak, odd = load(scores + (keys - 1) * PANEL), total_here = splat(0);
    for (i64 i = 0; i + 1 < keys; i += 2) {
        even = larger(load(scores + i * PANEL), even);
        odd = larger(load(scores + (i + 1) * PANEL), odd);
    }
    vec highest = larger(odd, even), shift = finite_peak(highest);
    for (i64 i = 0; i < keys; i++) {
        vec weight = exp_of_nonpositive(load(scores + i * PANEL) - shift);
        store(scores + i * PANEL, weight);
        total_here += weight;
    }
    vec shrink = exp_of_nonpositive(*peak - shift);
    for (i64 d = 0; d < value_depth; d++) store(sums + d * PANEL, load(sums + d * PANEL) * shrink);
    *peak = highest, *total = *total * shrink + total_here;
}

static void attend(const Attention *p, const Queries *q, Matrix keys, Matrix values, float *scores,
                   float *sums, Matrix out, Matrix logsumexp) {
    vec peak[TILE_VECTORS], total[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) peak[v] = splat(-INFINITY), total[v] = splat(0);
    for (i64 first = 0; first < q->visible_keys; first += KEY_BLOCK) {
        i64 count = least(KEY_BLOCK, q->visible_keys - first);
        score(p, q, scores, keys, first, count);
        for (i64 j = 0; j < q->count; j += LANES)
            soften(scores + j, count, peak + j / LANES, total + j / LANES, sums + j,
                   first ? p->value_depth : 0);
        multiply(sums, PANEL, first > 0, transposed(from(values, first, 0)), scores, PANEL,
                 p->value_depth, q->count, count);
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

// Lane i of the result is the total of `rows[i]`.
INLINE vec totals_of(vec rows[LANES]) {
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            rows[i] = SHUFFLE(rows[2 * i], rows[2 * i + 1], EVEN_LANES) +
                      SHUFFLE(rows[2 * i], rows[2 * i + 1], ODD_LANES);
    return rows[0];
}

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
INLINE void weigh_values(Matrix out, const float *weights, float divisor, Matrix values, i64 count,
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
    for (int v = 0; v < vectors; v++) store_part(out, 0, v * LANES, LANES, sums[v] / divisor);
}

// One query, with a lane for each key. Keys and values are read once, where they are.
INLINE void attend_one(const Attention *p, char *const *tensors, i64 batch, i64 head, i64 row,
                       float *query, float *scores, const int type) {
    const i64 key_head = head / (p->heads / p->key_heads);
    const i64 count = p->causal ? least(p->keys, row + 1) : p->keys;
    Matrix keys = head_of(p, tensors, KEY, batch, key_head),
           values = head_of(p, tensors, VALUE, batch, key_head),
           bias = head_of(p, tensors, BIAS, batch, head),
           logsumexp = head_of(p, tensors, LOGSUMEXP, batch, head),
           out = from(head_of(p, tensors, OUT, batch, head), row, 0);
    read_block(query, 0, from(head_of(p, tensors, QUERY, batch, head), row, 0), 1, p->depth);
    vec peaks = splat(-INFINITY), sums = splat(0);
    for (i64 i = 0; i < count; i += LANES) {
        vec x = dot_keys(query, p->depth, from(keys, i, 0), count - i, type) * (float)p->scale;
        if (bias.data) x += load_part(bias, row, i, count - i);
        x = choose(lane_numbers() < (int32_t)least(count - i, LANES), x, splat(-INFINITY));
        store(scores + i, x);
        peaks = larger(x, peaks);
    }
    float peak = -INFINITY;
    for (int i = 0; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    vec shift = finite_peak(splat(peak));
    for (i64 i = 0; i < count; i += LANES) {
        vec weights = exp_of_nonpositive(load(scores + i) - shift);
        store(scores + i, weights);
        sums += weights;
    }
    float divisor = total(sums) == 0 ? 1 : total(sums);
    if (logsumexp.data) *(float *)address(logsumexp, row, 0) = shift[0] + logf(divisor);
    i64 d = 0;
    for (; d + PANEL <= p->value_depth; d += PANEL)
        weigh_values(from(out, 0, d), scores, divisor, from(values, 0, d), count, TILE_VECTORS, type);
    for (; d < p->value_depth; d += LANES)
        weigh_values(from(out, 0, d), scores, divisor, from(values, 0, d), count, 1, type);
}

// In decoding, a lane for each query would leave the vectors nearly empty.
INLINE int is_decoding(const Attention *p) {
    const Layout *key = p->layouts + KEY, *value = p->layouts + VALUE;
    int in_whole_vectors = (p->depth | p->value_depth) % LANES == 0;
    return p->queries <= FEW_QUERIES && in_whole_vectors && key->column == 1 && value->column == 1;
}

static int attend_one_by_one(Team *team, i64 worker) {
    const Attention *p = team->plan;
    float *query = scratch(p->depth + round_up(p->keys, LANES));
    if (!query) return OUT_OF_MEMORY;
    const i64 tasks = p->batches * p->heads * p->queries;
    for (i64 task = tasks * worker / team->workers; task < tasks * (worker + 1) / team->workers;
         task++) {
        i64 row = task % p->queries, head = task / p->queries % p->heads,
            batch = task / p->queries / p->heads;
        if (p->layouts[KEY].type == F32)
            attend_one(p, team->tensors, batch, head, row, query, query + p->depth, F32);
        else attend_one(p, team->tensors, batch, head, row, query, query + p->depth, BF16);
    }
    return DONE;
}

// The bias and the logsumexp may be NULL.
static int attend_all(Team *team, i64 worker) {
    const Attention *p = team->plan;
    if (is_decoding(p)) return attend_one_by_one(team, worker);
    char *const *tensors = team->tensors;
    const i64 key_row = round_up(p->depth, LANES), value_row = round_up(p->value_depth, LANES);
    const i64 panels = divide_up(p->queries, PANEL), heads = p->batches * p->heads;
    const i64 chunk = heads >= 8 * team->workers ? panels : 1;
    float *room =
        scratch(p->keys * (key_row + value_row) + (key_row + value_row + KEY_BLOCK) * PANEL);
    if (!room) return OUT_OF_MEMORY;
    float *keys = carve(&room, p->keys * key_row), *values = carve(&room, p->keys * value_row);
    float *queries = carve(&room, key_row * PANEL), *sums = carve(&room, value_row * PANEL),
          *scores = room;
    for (i64 start, loaded = -1; (start = take_tasks(team, chunk)) < heads * panels;)
        for (i64 task = start; task < start + chunk; task++) {
            i64 batch = task / panels / p->heads, head = task / panels % p->heads;
            i64 key_head = head / (p->heads / p->key_heads);
            if (loaded != batch * p->key_heads + key_head) {
                loaded = batch * p->key_heads + key_head;
                read_block(keys, key_row, head_of(p, tensors, KEY, batch, key_head), p->keys,
                           p->depth);
                read_block(values, value_row, head_of(p, tensors, VALUE, batch, key_head), p->keys,
                           p->value_depth);
            }
            // Last panel first: under a causal mask it is the longest task.
            Queries q = take_queries(p, tensors, batch, head, (panels - 1 - task % panels) * PANEL,
                                     queries);
            attend(p, &q, floats(keys, key_row), floats(values, value_row), scores, sums,
                   head_of(p, tensors, OUT, batch, head),
                   head_of(p, tensors, LOGSUMEXP, batch, head));
        }
    return DONE;
}

ENTRY_POINT(attention, attend_all)

// What the backward pass holds of one key head, and of one panel of its queries.
typedef struct {
    i64 key_row, value_row;
    float *keys, *values, *key_grads, *value_grads;     // a row for each key
    float *queries, *out_grads;                         // a row for each query
    float *scaled_queries, *out_grads_across, *across;  // a column for each query
    float *weights, *score_grads;                       // KEY_BLOCK rows, a column for each query
} Workspace;

static void add_panel_gradients(const Attention *p, char *const *tensors, const Workspace *w,
                                i64 batch, i64 head, i64 first_query) {
    Queries q = take_queries(p, tensors, batch, head, first_query, w->scaled_queries);
    Matrix out = from(head_of(p, tensors, OUT, batch, head), q.first, 0);
    Matrix out_grad = from(head_of(p, tensors, OUT_GRAD, batch, head), q.first, 0);
    Matrix logsumexp = transposed(from(head_of(p, tensors, LOGSUMEXP, batch, head), q.first, 0));
    read_block(w->queries, w->key_row, from(head_of(p, tensors, QUERY, batch, head), q.first, 0),
               q.count, p->depth);
    read_block(w->out_grads, w->value_row, out_grad, q.count, p->value_depth);
    read_block(w->out_grads_across, PANEL, transposed(floats(w->out_grads, w->value_row)),
               p->value_depth, q.count);
    read_block(w->across, PANEL, transposed(out), p->value_depth, q.count);
    vec shift[TILE_VECTORS], mean[TILE_VECTORS];
    for (i64 j = 0; j < q.count; j += LANES) {
        vec sum = splat(0);
        for (i64 d = 0; d < p->value_depth; d++)
            sum += load(w->across + d * PANEL + j) * load(w->out_grads_across + d * PANEL + j);
        mean[j / LANES] = sum, shift[j / LANES] = load_part(logsumexp, 0, j, q.count - j);
    }
    float *query_grads = w->across;
    const float scale = p->scale;
    Matrix keys = floats(w->keys, w->key_row), values = floats(w->values, w->value_row);
    for (i64 first = 0; first < q.visible_keys; first += KEY_BLOCK) {
        i64 count = least(KEY_BLOCK, q.visible_keys - first);
        float *weights = w->weights, *score_grads = w->score_grads;
        score(p, &q, weights, keys, first, count);
        multiply(score_grads, PANEL, 0, from(values, first, 0), w->out_grads_across, PANEL, count,
                 q.count, p->value_depth);
        for (i64 j = 0; j < q.count; j += LANES)
            for (i64 at = j; at < count * PANEL; at += PANEL) {
                vec weight = exp_of_nonpositive(load(weights + at) - shift[j / LANES]);
                store(weights + at, weight);
                store(score_grads + at,
                      weight * (load(score_grads + at) - mean[j / LANES]) * scale);
            }
        multiply(w->value_grads + first * w->value_row, w->value_row, 1, floats(weights, PANEL),
                 w->out_grads, w->value_row, count, p->value_depth, q.count);
        multiply(w->key_grads + first * w->key_row, w->key_row, 1, floats(score_grads, PANEL),
                 w->queries, w->key_row, count, p->depth, q.count);
        multiply(query_grads, PANEL, first > 0, transposed(from(keys, first, 0)), score_grads,
                 PANEL, p->depth, q.count, count);
    }
    write_block(transposed(from(head_of(p, tensors, QUERY_GRAD, batch, head), q.first, 0)),
                query_grads, PANEL, p->depth, q.count);
}

// One thread sums all of a key head's gradients, so the result does not depend on the threads.
static int sum_all_gradients(Team *team, i64 worker) {
    const Attention *p = team->plan;
    char *const *tensors = team->tensors;
    const i64 key_row = round_up(p->depth, LANES), value_row = round_up(p->value_depth, LANES);
    const i64 both = key_row + value_row, group = p->heads / p->key_heads;
    float *room = scratch(2 * p->keys * both + (3 * both + 2 * KEY_BLOCK) * PANEL);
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
    for (i64 task; (task = take_tasks(team, 1)) < p->batches * p->key_heads;) {
        i64 batch = task / p->key_heads, key_head = task % p->key_heads;
        read_block(w.keys, key_row, head_of(p, tensors, KEY, batch, key_head), p->keys, p->depth);
        read_block(w.values, value_row, head_of(p, tensors, VALUE, batch, key_head), p->keys,
                   p->value_depth);
        memset(w.key_grads, 0, 4 * p->keys * both);
        for (i64 head = key_head * group; head < (key_head + 1) * group; head++)
            for (i64 first = 0; first < p->queries; first += PANEL)
                add_panel_gradients(p, tensors, &w, batch, head, first);
        write_block(head_of(p, tensors, KEY_GRAD, batch, key_head), w.key_grads, key_row, p->keys,
                    p->depth);
        write_block(head_of(p, tensors, VALUE_GRAD, batch, key_head), w.value_grads, value_row,
                    p->keys, p->value_depth);
    }
    return DONE;
}

ENTRY_POINT(attention_backward, sum_all_gradients)
