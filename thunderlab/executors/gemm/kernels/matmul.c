// c = a @ b + bias, for batches of matrices with any strides. Nothing is kept between calls.

#define DEPTH_BLOCK 768      // floats along k
#define PACKED_FLOATS 49152  // of B at a time: with the next block on its way, it fits an L2 cache
#define ROW_BLOCK 768
#define WIDEST_BLOCK 512
#define FEW_ROWS 4
#define LONGEST_STREAM 32768  // a longer sum is taken in blocks, which rounds less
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
} Matmul;

typedef struct {
    Matrix a, b, c, bias;
    i64 m, n, k;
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
        float staged[LANES * DEPTH_BLOCK];
        for (i64 j = 0; j < columns; j += LANES) {
            i64 width = least(LANES, columns - j);
            copy_pairs(staged, DEPTH_BLOCK, transposed(from(b, 0, j)), width, depth);
            read_block(to + j, PANEL, transposed(floats(staged, DEPTH_BLOCK)), divide_up(depth, 2),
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
    if (p->bias.data)
        for (i64 y = 0; y < columns; y += LANES)
            for (i64 x = 0; x < rows; x++) {
                float *sum = sums + x * sums_row + y;
                store(sum,
                      load(sum) + (p->bias.column ? load_operand(p->bias, i + x, j + y, columns - y)
                                                  : splat(load_operand(p->bias, i + x, 0, 1)[0])));
            }
    if (is_cast(p->c)) round_block(sums, sums_row, rows, columns);
    write_block(from(p->c, i, j), sums, sums_row, rows, columns);
}

// Multiplies one block of A by one packed block of B, a few rows at a time. Sums over earlier
// blocks of k wait in `partial`; after the `last` one they go to c.
static void multiply_block(const Piece *p, Tile *t, const float *a, const float *packed,
                           Matrix partial, i64 j0, i64 columns, int first, int last) {
    int in_c = is_plain(p->c);
    int bias_in_tile = !p->bias.data || is_plain(p->bias);
    float staged[TILE_ROWS * PANEL] __attribute__((aligned(64)));
    for (i64 i = 0; i < p->m; i += TILE_ROWS)
        for (i64 j = 0; j < columns; j += PANEL) {
            i64 rows = least(TILE_ROWS, p->m - i), width = least(PANEL, columns - j);
            Matrix sums = from(partial, i, j0 + j);
            t->a = a + i * t->a_row;
            t->b = packed + j * t->depth;
            if (p->c.column == 1) fetch_for_writing(from(p->c, i, j0 + j), rows, width);
            if (width % LANES == 0 && ((in_c && bias_in_tile) || !last)) {
                t->c = (float *)sums.data, t->c_row = sums.row;
                t->addend = t->c, t->addend_row = t->c_row;
                if (first) {
                    int biased = p->bias.data && in_c && bias_in_tile;
                    t->addend = biased ? (float *)address(p->bias, i, j0 + j) : NULL;
                    t->addend_row = p->bias.row;
                }
                run_tile(t, rows, width);
                continue;
            }
            if (!first) read_block(staged, PANEL, sums, rows, width);
            t->c = staged, t->addend = first ? NULL : staged, t->c_row = t->addend_row = PANEL;
            run_tile(t, rows, width);
            if (last) finish(p, i, j0 + j, staged, PANEL, rows, width);
            else write_block(sums, staged, PANEL, rows, width);
        }
}

static int multiply_packed(const Piece *p) {
    const i64 depth_block = even_block(p->k, DEPTH_BLOCK * PER_FLOAT, LANES * PER_FLOAT);
    const i64 depth_floats = depth_block / PER_FLOAT, a_row = depth_floats + LANES;
    const i64 width_block = least(WIDEST_BLOCK, PACKED_FLOATS / depth_floats / PANEL * PANEL);
    const int sums_apart = p->k > depth_block && !is_plain(p->c);
    const i64 sums_row = round_up(p->n, LANES) + LANES;
    float *packed = scratch(PACKED_FLOATS + p->m * (a_row + (sums_apart ? sums_row : 0)));
    if (!packed) return OUT_OF_MEMORY;
    float *packed_a = packed + PACKED_FLOATS;
    Matrix partial = sums_apart ? floats(packed_a + p->m * a_row, sums_row) : p->c;
    for (i64 k = 0; k < p->k; k += depth_block) {
        i64 depth = least(depth_block, p->k - k);
        Matrix a = from(p->a, 0, k);
        int in_place = usable_in_place(a, depth);
        if (!in_place) pack_a(packed_a, a_row, a, p->m, depth);
        Tile t = {.a_row = in_place ? a.row / PER_FLOAT : a_row,
                  .a_column = 1,
                  .b_row = PANEL,
                  .depth = divide_up(depth, PER_FLOAT)};
        for (i64 j = 0; j < p->n; j += width_block) {
            i64 columns = least(width_block, p->n - j);
            for (i64 x = 0; x < columns; x += PANEL)
                pack_panel(packed + x * t.depth, from(p->b, k, j + x), depth,
                           least(PANEL, columns - x));
            i64 next_j = j + columns < p->n ? j + columns : 0, next_k = next_j ? k : k + depth;
            t.ahead = look_ahead(from(p->b, next_k, next_j), least(depth_block, p->k - next_k),
                                 least(width_block, p->n - next_j),
                                 divide_up(p->m, TILE_ROWS) * divide_up(columns, PANEL) * t.depth);
            multiply_block(p, &t, in_place ? (float *)a.data : packed_a, packed, partial, j,
                           columns, k == 0, k + depth == p->k);
        }
    }
    return DONE;
}

#define STREAMS 4  // runs of B that are read side by side
#define STREAM_AHEAD 2048  // bytes

// sums[i][j] = row i of a, in scratch, times column j of b, which is contiguous.
INLINE void dot_columns(float *sums, i64 sums_row, const float *a, i64 a_row, const Piece *p,
                        const int rows) {
    const Matrix b = {p->b.data, p->b.column, 1, p->b.type};
    const i64 apart = divide_up(p->n, STREAMS), depth = p->k;
    for (i64 j = 0; j < apart; j++) {
        vec dots[FEW_ROWS][STREAMS];
        i64 column[STREAMS];
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            column[s] = least(j + s * apart, p->n - 1);
            UNROLLED for (int i = 0; i < rows; i++) dots[i][s] = splat(0);
        }
        i64 k = 0;
        for (; k + LANES <= depth; k += LANES)
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(address(b, column[s], k) + STREAM_AHEAD, 0, 3);
                vec x = load_operand(b, column[s], k, LANES);
                UNROLLED for (int i = 0; i < rows; i++) dots[i][s] += load(a + i * a_row + k) * x;
            }
        vec spilled[FEW_ROWS][STREAMS];
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int i = 0; i < rows; i++) spilled[i][s] = dots[i][s];
        for (int s = 0; s < STREAMS; s++) {
            vec rest = k < depth ? load_operand(b, column[s], k, depth - k) : splat(0);
            for (int i = 0; i < rows; i++)
                sums[i * sums_row + column[s]] =
                    total(spilled[i][s] + load(a + i * a_row + k) * rest);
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
    else if (p->m == 1) dot_columns(sums, sums_row, a, a_row, p, 1);
    else if (p->m == 2) dot_columns(sums, sums_row, a, a_row, p, 2);
    else if (p->m == 3) dot_columns(sums, sums_row, a, a_row, p, 3);
    else dot_columns(sums, sums_row, a, a_row, p, 4);
    finish(p, 0, 0, sums, sums_row, p->m, p->n);
    return DONE;
}

static Piece part_of(Piece p, i64 i, i64 j, i64 rows, i64 columns) {
    p.a = from(p.a, i, 0), p.b = from(p.b, 0, j), p.c = from(p.c, i, j);
    if (p.bias.data) p.bias = from(p.bias, i, j);
    p.m = least(rows, p.m - i), p.n = least(columns, p.n - j);
    return p;
}

static int multiply_piece(Piece p, int streaming) {
    if (streaming) return multiply_streaming(&p);
    i64 rows = even_block(p.m, ROW_BLOCK, TILE_ROWS);
    // Sums that cannot wait in c wait in scratch, which must stay small.
    int in_c = is_plain(p.c) || p.k <= DEPTH_BLOCK * PER_FLOAT;
    i64 columns = in_c ? p.n : even_block(p.n, WIDEST_BLOCK, PANEL);
    for (i64 i = 0; i < p.m; i += rows)
        for (i64 j = 0; j < p.n; j += columns) {
            Piece block = part_of(p, i, j, rows, columns);
            if (multiply_packed(&block)) return OUT_OF_MEMORY;
        }
    return DONE;
}

// The size of the pieces of c that leave the busiest thread least to do.
static void split(const Matmul *p, i64 matrices, i64 threads, i64 *rows, i64 *columns) {
    const double packing_b = 24, reading_a = p->a_column == 1 ? 8 : 24;  // in rows and columns of c
    double best = INFINITY;
    for (i64 down = 1; down <= (p->m <= FEW_ROWS ? 1 : threads); down++)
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
        {tensors[0] + a * p->a_type, p->a_row, p->a_column, p->a_type},
        {tensors[1] + b * p->b_type, p->b_row, p->b_column, p->b_type},
        {tensors[3] + c * p->c_type, p->c_row, p->c_column, p->c_type},
        {tensors[2] ? tensors[2] + p->bias_offset * p->bias_type : NULL, p->bias_row,
         p->bias_column, p->bias_type},
        p->m,
        p->n,
        p->k,
    };
}

static int multiply_share(const Matmul *p, char *const *tensors, i64 thread, i64 threads) {
    i64 matrices = 1, rows = 0, columns = 0;
    for (int d = 0; d < BATCH_DIMS; d++) matrices *= p->batch[d].size;
    split(p, matrices, threads, &rows, &columns);
    i64 across = divide_up(p->n, columns), each = divide_up(p->m, rows) * across,
        pieces = matrices * each;
    for (i64 piece = pieces * thread / threads; piece < pieces * (thread + 1) / threads; piece++) {
        Piece whole = piece_of(p, tensors, piece / each);
        Piece part =
            part_of(whole, piece % each / across * rows, piece % across * columns, rows, columns);
        int streams =
            p->m <= FEW_ROWS && p->k <= LONGEST_STREAM && (p->b_row == 1 || p->b_column == 1);
        if (multiply_piece(part, streams)) return OUT_OF_MEMORY;
    }
    return DONE;
}

typedef struct {
    i64 workers, count;
    Matmul matmuls[];
} Matmuls;

#define EXCHANGE(x, y) ({ __typeof__(x) former = x; x = y, y = former; })

// The same sums in the form that suits the kernel, whose vectors run along n.
static void orient(Matmul *p, char **tensors) {
    for (int d = 0; d < BATCH_DIMS; d++)
        if (p->batch[d].b == 0 && p->batch[d].size > p->m) {
            EXCHANGE(p->m, p->batch[d].size);
            EXCHANGE(p->a_row, p->batch[d].a), EXCHANGE(p->c_row, p->batch[d].c);
        }
    int is_narrow = p->n < p->m && p->n <= FEW_ROWS;
    if (is_narrow || (p->c_row == 1 && p->m > FEW_ROWS)) {  // c.T = b.T @ a.T
        EXCHANGE(tensors[0], tensors[1]), EXCHANGE(p->a_type, p->b_type);
        EXCHANGE(p->a_offset, p->b_offset), EXCHANGE(p->m, p->n);
        EXCHANGE(p->a_row, p->b_column), EXCHANGE(p->a_column, p->b_row);
        EXCHANGE(p->c_row, p->c_column), EXCHANGE(p->bias_row, p->bias_column);
        for (int d = 0; d < BATCH_DIMS; d++) EXCHANGE(p->batch[d].a, p->batch[d].b);
    }
    // A stride along a size of one means nothing, so it is given the most convenient value.
    if (p->n == 1) p->b_column = p->c_column = p->bias_column = 1;
    if (p->k == 1) p->a_column = 1, p->b_row = 0;
}

// The tensors are a, b, the bias or NULL, and c of each matmul.
static int multiply_all(Team *team, i64 worker) {
    const Matmuls *plan = team->plan;
    for (i64 i = 0; i < plan->count; i++) {
        Matmul matmul = plan->matmuls[i];
        char *tensors[4];
        memcpy(tensors, team->tensors + 4 * i, sizeof tensors);
        orient(&matmul, tensors);
        if (multiply_share(&matmul, tensors, worker, team->workers)) return OUT_OF_MEMORY;
    }
    return DONE;
}

static ENTRY_POINT(multiply_whole, multiply_all)

#define DEPTH_PARTS 4
#define LONGEST_SHORT_ROW 8192

// Threads that stream halves of short rows of B make the CPU fetch each other's halves too.
static int suits_parts(const Matmul *p) {
    for (int d = 0; d < BATCH_DIMS; d++)
        if (p->batch[d].size > 1) return 0;
    int streams_rows = p->m <= FEW_ROWS && p->b_column == 1 && p->b_row != 1;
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
    char *operands[] = {tensors[0], tensors[1], NULL, (char *)sums};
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
    char *operands[] = {tensors[0], tensors[1], tensors[2], tensors[3]};
    orient(&first, operands);
    if (plan->count == 1 && suits_parts(&first))
        return multiply_in_parts(&first, operands, plan->workers, threads);
    return multiply_whole(&plan->workers, tensors, threads);
}
