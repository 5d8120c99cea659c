// The register tile that every matmul is made of: a few rows of A times one panel of B.

#define TILE_ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4  // 32 vector registers
#else
#define TILE_VECTORS 2
#endif
#define PANEL (TILE_VECTORS * LANES)

// With PAIRS, each float of A and B stands for two bf16 neighbours along the summed dimension.
#if PAIRS
INLINE vec multiply_add(vec a, vec b, vec sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
INLINE vec multiply_add(vec a, vec b, vec sum) { return sum + a * b; }
#endif

// c = a @ b + addend. Rows of b, c and the addend are contiguous whole vectors.
typedef struct {
    const float *a, *b, *addend;  // the addend may be NULL, or c itself
    float *c;
    i64 a_row, a_column, b_row, addend_row, c_row, depth;
    Lookahead *ahead;
    i64 lookaheads;
} Tile;

// The tile spaces its `fetches` evenly, with at most one in a step. In a burst they would take all
// the CPU's fill buffers, and its own loads would wait.
INLINE void tile_of_size(const Tile *t, i64 fetches, const int rows, const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    const float *a = t->a, *b = t->b;
    const i64 a_row = t->a_row, a_column = t->a_column, b_row = t->b_row;
    const i64 gap = fetches ? (uint32_t)t->depth / (uint32_t)fetches : 0;
    Lookahead *ahead = t->ahead;
    for (i64 left = t->depth, due = gap * fetches; left > 0; left--, a += a_column, b += b_row) {
        if (__builtin_expect(left == due, 0)) ahead = fetch_line(ahead), due -= gap;
        vec across[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) across[j] = load(b + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            vec down = splat(a[i * a_row]);
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(down, across[j], sums[i][j]);
        }
    }
    const float *addend = t->addend;
    float *c = t->c;
    const i64 addend_row = t->addend_row, c_row = t->c_row;
    if (addend) {
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] += load(addend + i * addend_row + j * LANES);
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) store(c + i * c_row + j * LANES, sums[i][j]);
}

#define EACH_HEIGHT(X, vectors) \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if TILE_VECTORS == 4
#define EACH_SIZE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#else
#define EACH_SIZE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2)
#endif
#define DEFINE_TILE(rows, vectors)                                    \
    static void tile_##rows##_##vectors(const Tile *t, i64 fetches) { \
        tile_of_size(t, fetches, rows, vectors);                      \
    }
#define NAME_TILE(rows, vectors) tile_##rows##_##vectors,

EACH_SIZE(DEFINE_TILE)
static void (*const TILES[])(const Tile *, i64) = {EACH_SIZE(NAME_TILE)};

OUTLINE void run_tile(const Tile *t, i64 rows, i64 columns) {
    i64 fetches = take_shares(t->ahead, t->lookaheads);
    for (; fetches > t->depth; fetches--) fetch_line(t->ahead);
    TILES[(divide_up(columns, LANES) - 1) * TILE_ROWS + rows - 1](t, fetches);
}

// The height of the next tile. One of one or two rows would wait for its loads.
INLINE i64 tile_height(i64 rows_left) {
    return rows_left <= TILE_ROWS ? rows_left : rows_left < TILE_ROWS + 3 ? 4 : TILE_ROWS;
}

INLINE i64 tiles_in(i64 rows, i64 columns) {
    return divide_up(rows, TILE_ROWS) * divide_up(columns, PANEL);
}

// The same matmul for any number of rows and columns.
OUTLINE void run_tiles(const Tile *whole, i64 rows, i64 columns) {
    Tile t = *whole;
    for (i64 j = 0; j < columns; j += PANEL)
        for (i64 i = 0, height; i < rows; i += height) {
            t.a = whole->a + i * t.a_row;
            t.b = whole->b + j;
            t.c = whole->c + i * t.c_row + j;
            t.addend = whole->addend ? whole->addend + i * t.addend_row + j : NULL;
            height = tile_height(rows - i);
            run_tile(&t, height, least(PANEL, columns - j));
        }
}

// Adds what the epilogue will read and write beside `block` to the tile's lookaheads.
OUTLINE void look_ahead_for(Tile *t, Epilogue e, Matrix block, i64 rows, i64 columns, i64 tiles) {
    for (i64 i = 1; i <= e.plan->streams; i++) {
        Matrix beside = block;
        beside.type = e.plan->narrow >> (i - 1) & 1 ? BF16 : F32;
        beside.data = e.tensors[i] + (block.data - e.tensors[0]) / block.type * beside.type;
        t->ahead[t->lookaheads++] = look_ahead(beside, rows, columns, tiles);
    }
}
