// c = a @ b + bias, for batches of matrices with any strides. Nothing is kept between calls.

#define DEPTH_BLOCK 512  // floats along k
#define DEEP_BLOCK 768   // beside a narrow operand, so that the other is read in whole rows
#define NARROW 192
#define STRIPE_ROWS 48
#define STRIPE_COLUMNS 64
#define LONGEST_BLOCK 3072  // rows or columns that pass by in one task
#define MAX_SUMS (1 << 17)  // that wait in scratch for the next block of k
#define CACHED_SUMS (1 << 15)  // up to which they are not worth fetching
#define FEW_ROWS 4
#define SEVERAL_ROWS (3 * LANES / 4)  // up to which a long sum is bound by memory too
#define LONGEST_STREAM 32768  // a longer sum is taken in blocks, which rounds less
#define LONGEST_SHORT_ROW 8192
#define BATCH_DIMS 4
#define PER_FLOAT (PAIRS ? 2 : 1)

// Mirrors `Matmul.fields` in Python. Strides and offsets are in elements.
typedef struct {
    i64 a_type, b_type, bias_type, c_type, m, n, k;
    i64 a_offset, a_row, a_column, b_offset, b_row, b_column, c_row, c_column;
    i64 bias_offset, bias_row, bias_column;
    struct {
        i64 size, a, b, c;
    } batch[BATCH_DIMS];
    i64 is_exchanged;       // the second tensor is a, and the first is b
    EpiloguePlan epilogue;  // only the last matmul of a call may have one
} Matmul;

typedef struct {
    Matrix a, b, c, bias;
    i64 m, n, k;
    Epilogue epilogue;
} Piece;

// In a bf16 matmul, a tensor of f32 stands for its cast: it is rounded as it is read or written.
#ifdef IN_BF16
INLINE int is_cast(Matrix m) { return m.type == F32; }
#else
INLINE int is_cast(Matrix m) { return 0; }
#endif

INLINE vec load_operand(Matrix m, i64 i, i64 j, i64 count) {
    vec x = load_part(m, i, j, count);
    return is_cast(m) ? rounded_to_bf16(x) : x;
}

static void round_block(float *block, i64 row, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++, block += row)
        for (i64 j = 0; j < columns; j += LANES) store(block + j, rounded_to_bf16(load(block + j)));
}

static void read_operand(float *to, i64 to_row, Matrix m, i64 rows, i64 columns) {
    read_block(to, to_row, m, rows, columns);
    if (is_cast(m)) round_block(to, to_row, rows, columns);
}

// Whether tiles can read or write `m` where it is.
INLINE int is_plain(Matrix m) { return m.type == F32 && !is_cast(m) && m.column == 1; }

#if PAIRS
INLINE vec paired(vec even, vec odd) { return (vec)((words)even >> 16 | (words)odd); }

INLINE void interleave_panel(float *to, Matrix m, i64 rows, const int type) {
    m.type = type, m.column = 1;
    for (i64 i = 0; i < rows; i += 2, to += PANEL)
        UNROLLED for (int j = 0; j < PANEL; j += LANES)
            store(to + j, paired(load_operand(m, i, j, LANES), load_operand(m, i + 1, j, LANES)));
}

// Pairs up the rows of `m` into a panel.
static void interleave_rows(float *to, Matrix m, i64 rows, i64 columns) {
    i64 whole = m.column == 1 && columns == PANEL ? rows / 2 * 2 : 0;
    if (m.type == BF16) interleave_panel(to, m, whole, BF16);
    else interleave_panel(to, m, whole, F32);
    for (i64 i = whole; i < rows; i += 2)
        for (i64 j = 0; j < columns; j += LANES) {
            vec odd = i + 1 < rows ? load_operand(m, i + 1, j, columns - j) : splat(0);
            store(to + i / 2 * PANEL + j, paired(load_operand(m, i, j, columns - j), odd));
        }
}

// Whether the contiguous rows of `m` can be read as floats where they are.
INLINE int holds_pairs(Matrix m, i64 columns) {
    return m.type == BF16 && m.column == 1 && (m.row | columns) % 2 == 0 &&
           (uintptr_t)m.data % 4 == 0;
}

static void copy_pairs(float *to, i64 to_row, Matrix m, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++, to += to_row) {
        to[(columns - 1) / 2] = 0;
        if (m.type == BF16) memcpy(to, address(m, i, 0), 2 * columns);
        else
            for (i64 j = 0; j < columns; j += LANES)
                store_as((char *)to + 2 * j, BF16, load_part(m, i, j, columns - j));
    }
}

static void pack_a(float *to, i64 to_row, Matrix a, i64 rows, i64 depth) {
    if (a.column == 1) {
        copy_pairs(to, to_row, a, rows, depth);
        return;
    }
    float staged[LANES * PANEL];
    for (i64 k = 0; k < depth; k += 2 * LANES)
        for (i64 i = 0; i < rows; i += PANEL) {
            i64 height = least(PANEL, rows - i), steps = least(2 * LANES, depth - k);
            interleave_rows(staged, transposed(from(a, i, k)), steps, height);
            read_block(to + i * to_row + k / 2, to_row, transposed(floats(staged, PANEL)), height,
                       divide_up(steps, 2));
        }
}

static void pack_panel(float *to, Matrix b, i64 depth, i64 columns) {
    if (b.row != 1) {
        interleave_rows(to, b, depth, columns);
    } else if (holds_pairs(transposed(b), depth)) {
        read_block(to, PANEL, transposed(floats((float *)b.data, b.column / 2)), depth / 2,
                   columns);
    } else {
        float staged[LANES * DEEP_BLOCK];
        for (i64 j = 0; j < columns; j += LANES) {
            i64 width = least(LANES, columns - j);
            copy_pairs(staged, DEEP_BLOCK, transposed(from(b, 0, j)), width, depth);
            read_block(to + j, PANEL, transposed(floats(staged, DEEP_BLOCK)), divide_up(depth, 2),
                       width);
        }
    }
}

INLINE int usable_in_place(Matrix a, i64 depth) { return holds_pairs(a, depth); }
#else
static void pack_a(float *to, i64 to_row, Matrix a, i64 rows, i64 depth) {
    read_operand(to, to_row, a, rows, depth);
}
static void pack_panel(float *to, Matrix b, i64 depth, i64 columns) {
    read_operand(to, PANEL, b, depth, columns);
}
INLINE int usable_in_place(Matrix a, i64 depth) { return is_plain(a); }
#endif

// Adds the bias to sums in scratch, and writes them to c.
static void finish(const Piece *p, i64 i, i64 j, float *sums, i64 sums_row, i64 rows, i64 columns) {
    for (i64 x = 0; p->bias.data && x < rows; x++) {
        vec bias = splat(element(p->bias, i + x, 0));
        if (is_cast(p->bias)) bias = rounded_to_bf16(bias);
        for (i64 y = 0; y < columns; y += LANES) {
            if (p->bias.column) bias = load_operand(p->bias, i + x, j + y, columns - y);
            store(sums + x * sums_row + y, load(sums + x * sums_row + y) + bias);
        }
    }
    if (is_cast(p->c)) round_block(sums, sums_row, rows, columns);
    write_block(from(p->c, i, j), sums, sums_row, rows, columns);
    if (p->c.column == 1) run_epilogue(p->epilogue, from(p->c, i, j), rows, columns);
    else run_epilogue(p->epilogue, transposed(from(p->c, i, j)), columns, rows);
}

// A block of A, or of the transpose of B, on its way into scratch. Its runs are its contiguous
// lines. Short ones, across k, are packed soon after they were fetched: lying a power of two
// apart, they would push each other out of the cache if they all had to wait there.
typedef struct {
    Matrix source;
    i64 count, depth;
    float *to;  // NULL if tiles read it where it is
    int is_b;
    i64 packed;  // runs
} Feed;

#define RUNS_AT_ONCE (LANES * PER_FLOAT)

INLINE i64 packed_row(i64 depth) { return round_up(divide_up(depth, PER_FLOAT), LANES) + LANES; }
INLINE int runs_along_k(const Feed *f) { return f->source.column == 1; }
INLINE i64 runs_of(const Feed *f) { return runs_along_k(f) ? f->count : f->depth; }

// Packs the runs before `end`, or as many of them as make whole vectors.
static void pack_runs(Feed *f, i64 end) {
    if (end < runs_of(f)) end -= end % RUNS_AT_ONCE;
    if (!f->to || end <= f->packed) return;
    i64 first = 0, last = f->count, k = 0, depth = f->depth;
    if (runs_along_k(f)) first = f->packed, last = end;
    else k = f->packed, depth = end - k;
    f->packed = end;
    if (!f->is_b) {
        const i64 row = packed_row(f->depth);
        pack_a(f->to + first * row + k / PER_FLOAT, row, from(f->source, first, k), last - first,
               depth);
        return;
    }
    for (i64 j = first, width; j < last; j += width) {
        float *panel = f->to + (j - j % PANEL) * divide_up(f->depth, PER_FLOAT);
        width = least(PANEL - j % PANEL, last - j);
        pack_panel(panel + k / PER_FLOAT * PANEL + j % PANEL, transposed(from(f->source, j, k)),
                   depth, width);
    }
}

static void pack_rest(Feed *f) {
    const i64 step = runs_along_k(f) ? f->count : RUNS_AT_ONCE;
    while (f->to && f->packed < runs_of(f)) pack_runs(f, least(f->packed + step, runs_of(f)));
}

// The block that starts at row or column `first`, and at `k`. It is empty beyond the end of k.
static Feed feed_of(const Piece *p, int is_b, i64 first, i64 count, i64 k, i64 depth, float *to) {
    const Matrix source = from(is_b ? transposed(p->b) : p->a, first, k);
    count = least(count, (is_b ? p->n : p->m) - first), depth = least(depth, p->k - k);
    return (Feed){source, count, depth, depth > 0 ? to : NULL, is_b};
}

#define RUNS_AHEAD 12

// What the next `tiles` tiles do for `f`. A panel whose vectors are cache lines they copy
// themselves, as their loads and stores have time to spare.
static Lookahead look_ahead_at(Feed *f, i64 tiles) {
    Lookahead ahead = look_ahead(f->source, f->count, f->depth, tiles);
    const int is_panel = f->is_b && f->to && f->count == PANEL && is_plain(transposed(f->source));
    if (sizeof(vec) == LINE && is_panel && ahead.length == PANEL * F32 && !runs_along_k(f)) {
        ahead.copy = f->to, ahead.lead = RUNS_AHEAD * ahead.stride, f->packed = runs_of(f);
        for (i64 run = 0; run < RUNS_AHEAD; run++)
            for (i64 at = 0; at < ahead.length; at += LINE)
                __builtin_prefetch(ahead.at + run * ahead.stride + at, 0, 2);
    }
    return ahead;
}

// A tile at the right edge, whose last vector would reach beyond c or the bias.
static void run_ragged_tile(Tile t, i64 rows, i64 columns) {
    float staged[TILE_ROWS * PANEL] __attribute__((aligned(LINE)));
    const Matrix sums = floats(t.c, t.c_row);
    if (t.addend) read_block(staged, PANEL, floats(t.addend, t.addend_row), rows, columns);
    t.c = staged, t.addend = t.addend ? staged : NULL, t.c_row = t.addend_row = PANEL;
    run_tile(&t, rows, columns);
    write_block(sums, staged, PANEL, rows, columns);
}

// Else the sums are taken in scratch.
INLINE int sums_in_c(const Piece *p) {
    return is_plain(p->c) && (!p->bias.data || is_plain(p->bias));
}

// Adds a @ b to the `sums` of the stripe of c at (i0, j0), and meanwhile brings in `next`.
static void multiply_stripe(const Piece *p, const Feed *a, const Feed *b, Feed *next, Matrix sums,
                            i64 i0, i64 j0, i64 k) {
    const i64 rows = a->count, columns = b->count, tiles = tiles_in(rows, columns);
    const i64 panels = divide_up(columns, PANEL);
    const int in_c = sums_in_c(p), is_last = k + a->depth == p->k;
    const Matrix c = from(p->c, i0, j0);
    const Matrix addend = k ? sums : in_c && p->bias.data ? from(p->bias, i0, j0) : (Matrix){0};
    const int are_cold = (in_c || a->depth < p->k) && p->m * p->n > CACHED_SUMS;
    const float *a_start = a->to ? a->to : (float *)a->source.data;
    Lookahead ahead[3 + MAX_EPILOGUE_STREAMS];
    Lookahead *const next_sums = ahead, *const operand = ahead + 1;
    *next_sums = (Lookahead){0}, *operand = look_ahead_at(next, tiles);
    Tile t = {.a_row = a->to ? packed_row(a->depth) : a->source.row / PER_FLOAT,
              .a_column = 1,
              .b_row = PANEL,
              .addend_row = addend.row,
              .c_row = sums.row,
              .depth = divide_up(a->depth, PER_FLOAT),
              .ahead = ahead,
              .lookaheads = 2};
    if (is_last && !in_c) {
        ahead[t.lookaheads++] = look_ahead(c, rows, columns, tiles);
        look_ahead_for(&t, p->epilogue, c, rows, columns, tiles);
    }
    // Each row of tiles fetches the sums of the next, and what the epilogue has beside them.
    const i64 below = least(rows, p->m - i0 - TILE_ROWS);
    const i64 fetching = divide_up(most(below, 1), TILE_ROWS) * panels;
    if (are_cold) *next_sums = look_ahead(from(sums, TILE_ROWS, 0), below, columns, fetching);
    if (is_last && in_c)
        look_ahead_for(&t, p->epilogue, from(c, TILE_ROWS, 0), below, columns, fetching);
    for (i64 i = 0, height; i < rows; i += height) {
        height = tile_height(rows - i);
        const i64 awaited = operand->lines;
        for (i64 j = 0; j < columns; j += PANEL) {
            const i64 width = least(PANEL, columns - j);
            t.a = a_start + i * t.a_row, t.b = b->to + j * t.depth;
            t.c = (float *)address(sums, i, j);
            t.addend = addend.data ? (float *)address(addend, i, j) : NULL;
            if (in_c && width % LANES) run_ragged_tile(t, height, width);
            else run_tile(&t, height, width);
        }
        if (is_last && in_c) run_epilogue(p->epilogue, from(c, i, 0), height, columns);
        if (awaited && next->to && !operand->copy && !runs_along_k(next))
            pack_runs(next, runs_of(next) - divide_up(awaited, operand->length / LINE));
    }
    if (is_last && !in_c) finish(p, i0, j0, (float *)sums.data, sums.row, rows, columns);
}

// How a piece of c is cut up. One operand's block is packed whole and held in the cache, while the
// other passes by in stripes.
typedef struct {
    i64 rows, columns, depth;
    int holds_b;
} Blocking;

static int multiply_packed(const Piece *p, Blocking blocking) {
    const int holds_b = blocking.holds_b, in_c = sums_in_c(p), sums_wait = p->k > blocking.depth;
    const i64 held_count = holds_b ? p->n : p->m, length = holds_b ? p->m : p->n;
    const i64 stripe = holds_b ? STRIPE_ROWS : STRIPE_COLUMNS, depth = blocking.depth;
    const i64 row = packed_row(depth), sums_length = sums_wait ? length : stripe;
    const i64 sums_row = round_up(holds_b ? p->n : sums_length, LANES) + LANES;
    float *room = scratch((round_up(held_count, PANEL) + 2 * stripe) * row +
                          (in_c ? 0 : (holds_b ? sums_length : p->m) * sums_row));
    if (!room) return OUT_OF_MEMORY;
    float *held_room = carve(&room, round_up(held_count, PANEL) * row), *rooms[2] = {0};
    const int a_in_place = usable_in_place(p->a, p->k) && (holds_b || length <= 2 * stripe);
    if (!holds_b || !a_in_place)
        rooms[0] = carve(&room, stripe * row), rooms[1] = carve(&room, stripe * row);
    if ((holds_b ? p->a.column : p->b.row) == 1) rooms[1] = rooms[0];  // it is packed when due
    if (!holds_b && a_in_place) held_room = NULL;
    const Matrix sums = in_c ? p->c : floats(room, sums_row);
    Feed next = feed_of(p, !holds_b, 0, stripe, 0, depth, rooms[0]);
    for (i64 k = 0, turn = 0; k < p->k; k += depth) {
        Feed held = feed_of(p, holds_b, 0, held_count, k, depth, held_room);
        pack_rest(&held);
        for (i64 at = 0; at < length; at += stripe) {
            pack_rest(&next);
            const Feed now = next;
            const int wraps = at + stripe >= length;
            next = feed_of(p, !holds_b, wraps ? 0 : at + stripe, stripe, k + wraps * depth, depth,
                           rooms[++turn % 2]);
            const i64 i = holds_b ? at : 0, j = holds_b ? 0 : at;
            multiply_stripe(p, holds_b ? &now : &held, holds_b ? &held : &now, &next,
                            in_c || sums_wait ? from(sums, i, j) : sums, i, j, k);
        }
    }
    return DONE;
}

#define STREAMS 4  // runs of B that are read side by side
#define STREAM_AHEAD 2048  // bytes

// Fills STREAMS `columns` of the sums: rows of a, in scratch, times those contiguous rows of `b`.
INLINE void dot_rows(float *sums, i64 sums_row, const float *a, i64 a_row, Matrix b,
                     const i64 *columns, i64 depth, const int rows) {
    vec dots[FEW_ROWS * STREAMS];
    UNROLLED for (int i = 0; i < FEW_ROWS * STREAMS; i++) dots[i] = splat(0);
    i64 k = 0;
    for (; k + LANES <= depth; k += LANES)
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            __builtin_prefetch(address(b, columns[s], k) + STREAM_AHEAD, 0, 3);
            vec x = load_operand(b, columns[s], k, LANES);
            UNROLLED for (int i = 0; i < rows; i++)
                dots[i * STREAMS + s] += load(a + i * a_row + k) * x;
        }
    if (k < depth) {
        vec rest[STREAMS];
        for (int s = 0; s < STREAMS; s++) rest[s] = load_operand(b, columns[s], k, depth - k);
        UNROLLED for (int i = 0; i < rows * STREAMS; i++)
            dots[i] += load(a + i / STREAMS * a_row + k) * rest[i % STREAMS];
    }
    float totals[FEW_ROWS * STREAMS];
    UNROLLED for (int i = 0; i < rows * STREAMS; i += LANES) store(totals + i, totals_of(dots + i));
    for (int i = 0; i < rows * STREAMS; i++)
        sums[i / STREAMS * sums_row + columns[i % STREAMS]] = totals[i];
}

// sums[i][j] = row i of a, in scratch, times column j of b, which is contiguous.
static void dot_columns(float *sums, i64 sums_row, const float *a, i64 a_row, const Piece *p) {
    const Matrix b = {p->b.data, p->b.column, 1, p->b.type};
    const i64 apart = divide_up(p->n, STREAMS);
    for (i64 j = 0; j < apart; j++) {
        i64 columns[STREAMS];
        for (int s = 0; s < STREAMS; s++) columns[s] = least(j + s * apart, p->n - 1);
        for (i64 i = 0; i < p->m; i += FEW_ROWS) {
            float *to = sums + i * sums_row;
            const float *rows = a + i * a_row;
            if (p->m - i == 1) dot_rows(to, sums_row, rows, a_row, b, columns, p->k, 1);
            else if (p->m - i == 2) dot_rows(to, sums_row, rows, a_row, b, columns, p->k, 2);
            else if (p->m - i == 3) dot_rows(to, sums_row, rows, a_row, b, columns, p->k, 3);
            else dot_rows(to, sums_row, rows, a_row, b, columns, p->k, 4);
        }
    }
}

// sums[i] = row i of a, in scratch, times b, whose rows are contiguous.
static void add_rows(float *sums, i64 sums_row, const float *a, i64 a_row, const Piece *p) {
    const Matrix b = {p->b.data, p->b.row, 1, p->b.type};
    const i64 apart = divide_up(p->k, STREAMS), rows = p->m, columns = p->n;
    const int runs_on = columns == b.row || columns * b.type >= 4 * STREAM_AHEAD;
    const i64 ahead = runs_on ? STREAM_AHEAD : b.row * b.type;
    memset(sums, 0, 4 * rows * sums_row);
    for (i64 k = 0; k < apart; k++)
        for (i64 j = 0; j < columns; j += LANES) {
            vec x[STREAMS];
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(address(b, k + s * apart, j) + ahead, 0, 3);
                x[s] = k + s * apart < p->k ? load_operand(b, k + s * apart, j, columns - j)
                                            : splat(0);
            }
            for (i64 i = 0; i < rows; i++) {
                vec sum = splat(0);
                UNROLLED for (int s = 0; s < STREAMS; s++)
                    sum += a[i * a_row + k + s * apart] * x[s];
                store(sums + i * sums_row + j, load(sums + i * sums_row + j) + sum);
            }
        }
}

// With so few rows the time goes into reading B, so it is read once, where it is.
static int multiply_streaming(const Piece *p) {
    const i64 a_row = round_up(p->k, LANES) + LANES, sums_row = round_up(p->n, LANES);
    float *a = scratch(p->m * (a_row + sums_row));
    if (!a) return OUT_OF_MEMORY;
    float *sums = a + p->m * a_row;
    for (i64 i = 1; i <= p->m; i++) store(a + i * a_row - LANES, splat(0));
    read_operand(a, a_row, p->a, p->m, p->k);
    if (p->b.row != 1) add_rows(sums, sums_row, a, a_row, p);
    else dot_columns(sums, sums_row, a, a_row, p);
    finish(p, 0, 0, sums, sums_row, p->m, p->n);
    return DONE;
}

static Piece part_of(Piece p, i64 i, i64 j, i64 rows, i64 columns) {
    p.a = from(p.a, i, 0), p.b = from(p.b, 0, j), p.c = from(p.c, i, j);
    if (p.bias.data) p.bias = from(p.bias, i, j);
    p.m = least(rows, p.m - i), p.n = least(columns, p.n - j);
    return p;
}

// Whether B is read once, where it is.
INLINE int streams(const Matmul *p) {
    if (p->b_row != 1 && p->b_column != 1) return 0;
    if (p->m <= FEW_ROWS) return p->k <= LONGEST_STREAM;
    // Along rows of B, all the sums are updated for every few of them, and must stay in the cache.
    const int sums_fit = p->b_row == 1 || p->n <= LONGEST_SHORT_ROW;
    return p->m <= SEVERAL_ROWS && least(p->n, p->k) >= 256 && p->k <= LONGEST_STREAM / 4 &&
           sums_fit;
}

// For pieces of `rows` by `columns`. The depth, which decides how sums round, depends neither on
// those nor on the cache.
static Blocking blocking_for(const Piece *whole, i64 rows, i64 columns) {
    const int is_narrow = whole->n <= NARROW || (whole->m <= NARROW && whole->b.row == 1);
    const i64 limit = (is_narrow ? DEEP_BLOCK : DEPTH_BLOCK) * PER_FLOAT;
    const i64 depth = even_block(whole->k, limit, RUNS_AT_ONCE);
    const i64 capacity = most(cache_floats() / 2 / (depth / PER_FLOAT) / PANEL, 1) * PANEL;
    // Packing A's transpose again for each block of B would cost more than copying B's rows.
    const int transposes_a = whole->a.column != 1 && whole->b.column == 1;
    const int holds_b = rows > columns || (rows > capacity && !transposes_a);
    const i64 held = holds_b ? even_block(columns, capacity, PANEL)
                             : even_block(rows, capacity, TILE_ROWS);
    const int sums_wait = !sums_in_c(whole) && whole->k > depth;
    const i64 longest = sums_wait ? least(divide_up(MAX_SUMS, held), LONGEST_BLOCK) : LONGEST_BLOCK;
    if (holds_b) return (Blocking){even_block(rows, longest, STRIPE_ROWS), held, depth, 1};
    return (Blocking){held, even_block(columns, longest, STRIPE_COLUMNS), depth, 0};
}

// The size of the pieces of c that leave the busiest thread least to do.
static void split(const Matmul *p, i64 matrices, i64 threads, i64 *rows, i64 *columns) {
    const double packing_b = 24, reading_a = p->a_column == 1 ? 8 : 24;  // in rows and columns of c
    double best = INFINITY;
    for (i64 down = 1; down <= (streams(p) ? 1 : threads); down++)
        for (i64 across = 1; down * across <= threads; across++) {
            i64 m = round_up(divide_up(p->m, down), TILE_ROWS),
                n = round_up(divide_up(p->n, across), LANES);
            i64 pieces = matrices * divide_up(p->m, m) * divide_up(p->n, n);
            double cost = divide_up(pieces, threads) * (m + packing_b) * (n + reading_a);
            if (cost < best) best = cost, *rows = m, *columns = n;
        }
}

// One matrix of the batch.
static Piece piece_of(const Matmul *p, char *const *tensors, i64 index) {
    i64 a = p->a_offset, b = p->b_offset, c = 0;
    for (int d = BATCH_DIMS - 1; d >= 0; index /= p->batch[d--].size) {
        i64 i = index % p->batch[d].size;
        a += i * p->batch[d].a, b += i * p->batch[d].b, c += i * p->batch[d].c;
    }
    return (Piece){
        {tensors[p->is_exchanged] + a * p->a_type, p->a_row, p->a_column, p->a_type},
        {tensors[!p->is_exchanged] + b * p->b_type, p->b_row, p->b_column, p->b_type},
        {tensors[3] + c * p->c_type, p->c_row, p->c_column, p->c_type},
        {tensors[2] ? tensors[2] + p->bias_offset * p->bias_type : NULL, p->bias_row,
         p->bias_column, p->bias_type},
        p->m,
        p->n,
        p->k,
        {&p->epilogue, tensors + 3},
    };
}

// Each worker's own tasks are the blocks of one piece, or of several matrices of a batch.
static int multiply_share(const Matmul *p, char *const *tensors, Team *team, i64 worker,
                          i64 round) {
    i64 matrices = 1, rows = 0, columns = 0;
    for (int d = 0; d < BATCH_DIMS; d++) matrices *= p->batch[d].size;
    split(p, matrices, team->workers, &rows, &columns);
    const Piece first = piece_of(p, tensors, 0);
    const Blocking blocking =
        streams(p) ? (Blocking){rows, columns} : blocking_for(&first, rows, columns);
    const i64 across = divide_up(p->n, columns), pieces = divide_up(p->m, rows) * across;
    const i64 blocks_across = divide_up(columns, blocking.columns);
    const i64 blocks = divide_up(rows, blocking.rows) * blocks_across;
    for (i64 task; (task = take_task(team, worker, round, matrices * pieces * blocks)) >= 0;) {
        const i64 piece = task / blocks % pieces, block = task % blocks;
        Piece part = piece_of(p, tensors, task / blocks / pieces);
        part = part_of(part, piece / across * rows, piece % across * columns, rows, columns);
        part = part_of(part, block / blocks_across * blocking.rows,
                       block % blocks_across * blocking.columns, blocking.rows, blocking.columns);
        if (part.m <= 0 || part.n <= 0) continue;
        if (streams(p) ? multiply_streaming(&part) : multiply_packed(&part, blocking))
            return OUT_OF_MEMORY;
    }
    return DONE;
}

typedef struct {
    i64 workers, count;
    Matmul matmuls[];
} Matmuls;

#define EXCHANGE(x, y) ({ __typeof__(x) former = x; x = y, y = former; })

// Whether transposing A and c costs less than transposing B, which then is read where it is.
// That is so for a layer's weight and a few hundred rows. The costs are in rows of c.
static int is_cheaper_transposed(const Matmul *p) {
    if (PAIRS || p->b_row != 1 || p->m > 256 || p->n < 4 * p->m || streams(p)) return 0;
    const i64 lanes = round_up(p->m, LANES), thin_panel = lanes % PANEL == LANES ? LANES / 2 : 0;
    return (lanes + thin_panel) * (p->k + 24) < (p->m + 12) * p->k;
}

// The same sums in the form that suits the kernel, whose vectors run along n.
static void orient(Matmul *p) {
    for (int d = 0; d < BATCH_DIMS; d++)
        if (p->batch[d].b == 0 && p->batch[d].size > p->m) {
            EXCHANGE(p->m, p->batch[d].size);
            EXCHANGE(p->a_row, p->batch[d].a), EXCHANGE(p->c_row, p->batch[d].c);
        }
    int is_narrow = p->n < p->m && p->n <= FEW_ROWS;
    if (is_narrow || (p->c_row == 1 && p->m > FEW_ROWS) || is_cheaper_transposed(p)) {
        p->is_exchanged = 1;  // c.T = b.T @ a.T
        EXCHANGE(p->a_type, p->b_type), EXCHANGE(p->a_offset, p->b_offset), EXCHANGE(p->m, p->n);
        EXCHANGE(p->a_row, p->b_column), EXCHANGE(p->a_column, p->b_row);
        EXCHANGE(p->c_row, p->c_column), EXCHANGE(p->bias_row, p->bias_column);
        for (int d = 0; d < BATCH_DIMS; d++) EXCHANGE(p->batch[d].a, p->batch[d].b);
    }
    // A stride along a size of one means nothing, so it is given the most convenient value.
    if (p->n == 1) p->b_column = p->c_column = p->bias_column = 1;
    if (p->k == 1) p->a_column = 1, p->b_row = 0;
}

// The tensors are a, b, the bias or NULL, and c of each matmul, and then the epilogue's.
static int multiply_all(Team *team, i64 worker) {
    const Matmuls *plan = team->plan;
    for (i64 i = 0; i < plan->count; i++) {
        Matmul matmul = plan->matmuls[i];
        orient(&matmul);
        if (multiply_share(&matmul, team->tensors + 4 * i, team, worker, i)) return OUT_OF_MEMORY;
    }
    return DONE;
}

static ENTRY_POINT(multiply_whole, multiply_all)

#define DEPTH_PARTS 4

// Threads that stream halves of short rows of B make the CPU fetch each other's halves too.
static int suits_parts(const Matmul *p) {
    for (int d = 0; d < BATCH_DIMS; d++)
        if (p->batch[d].size > 1) return 0;
    int streams_rows = streams(p) && p->b_column == 1 && p->b_row != 1;
    int has_short_rows = p->n >= PANEL && p->n <= LONGEST_SHORT_ROW;
    return streams_rows && has_short_rows && p->k >= 256 && p->k % DEPTH_PARTS == 0 &&
           !is_cast((Matrix){.type = F32});  // the parts must not be rounded
}

// So they take runs of whole rows, as a batch. The parts are the same for any number of threads.
static int multiply_in_parts(const Matmul *p, char *const *tensors, i64 workers, int threads) {
    const i64 depth = p->k / DEPTH_PARTS, row = round_up(p->n, LANES), each = p->m * row;
    float *sums = calloc(DEPTH_PARTS * each, 4);
    if (!sums) return OUT_OF_MEMORY;
    struct {
        i64 workers, count;
        Matmul matmul;
    } plan = {workers, 1, *p};
    Matmul *parts = &plan.matmul;
    parts->k = depth, parts->c_row = row, parts->c_column = 1;
    parts->batch[0].size = DEPTH_PARTS, parts->batch[0].c = each;
    parts->batch[0].a = depth * p->a_column, parts->batch[0].b = depth * p->b_row;
    parts->is_exchanged = 0, parts->epilogue = (EpiloguePlan){0};
    char *operands[] = {tensors[p->is_exchanged], tensors[!p->is_exchanged], NULL, (char *)sums};
    int status = multiply_whole(&plan.workers, operands, threads);
    for (i64 at = 0; at < each; at += LANES)
        for (int part = 1; part < DEPTH_PARTS; part++)
            store(sums + at, load(sums + at) + load(sums + part * each + at));
    Piece whole = piece_of(p, tensors, 0);
    finish(&whole, 0, 0, sums, row, p->m, p->n);
    free(sums);
    return status;
}

int matmul(const Matmuls *plan, char *const *tensors, int threads) {
    Matmul first = plan->matmuls[0];
    orient(&first);
    if (plan->count == 1 && suits_parts(&first))
        return multiply_in_parts(&first, tensors, plan->workers, threads);
    return multiply_whole(&plan->workers, tensors, threads);
}
