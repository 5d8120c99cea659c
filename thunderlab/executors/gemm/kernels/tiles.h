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

// Memory to fetch while tiles are computed: `lines` runs of `length` bytes, `stride` bytes apart.
typedef struct {
    const char *line;
    i64 offset, length, stride, lines;
    i64 pace;  // cache lines for each FETCH_EVERY steps of a tile
} Lookahead;

#define FETCH_EVERY 16

// A block of `m` to fetch in the course of `steps` steps of tiles.
OUTLINE Lookahead look_ahead(Matrix m, i64 rows, i64 columns, i64 steps) {
    if (m.column != 1) {
        i64 former_rows = rows;
        m = transposed(m), rows = columns, columns = former_rows;
    }
    if (m.column != 1 || rows <= 0 || columns <= 0) return (Lookahead){0};
    i64 length = columns * m.type, cache_lines = rows * divide_up(length, 64);
    return (Lookahead){m.data,         0,    length,
                       m.row * m.type, rows, divide_up(cache_lines * FETCH_EVERY, steps)};
}

INLINE void fetch_for_writing(Matrix m, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++)
        for (i64 at = 0; at < columns * m.type; at += 64)
            __builtin_prefetch(address(m, i, 0) + at, 1, 2);
}

INLINE void fetch_some(Lookahead *ahead) {
    for (i64 i = 0; i < ahead->pace && ahead->lines > 0; i++) {
        __builtin_prefetch(ahead->line + ahead->offset, 0, 2);
        ahead->offset += 64;
        if (ahead->offset >= ahead->length)
            ahead->offset = 0, ahead->line += ahead->stride, ahead->lines--;
    }
}

// c = a @ b + addend. Rows of b, c and the addend are contiguous whole vectors.
typedef struct {
    const float *a, *b, *addend;  // the addend may be NULL, or c itself
    float *c;
    i64 a_row, a_column, b_row, addend_row, c_row, depth;
    Lookahead ahead;
    int c_is_cold;  // for run_tiles: c is not likely to be in the cache
} Tile;

INLINE void tile_of_size(Tile *t, const int rows, const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    const float *a = t->a, *b = t->b;
    const i64 a_row = t->a_row, a_column = t->a_column, b_row = t->b_row;
    for (i64 left = t->depth; left > 0; left -= FETCH_EVERY) {
        fetch_some(&t->ahead);
        for (i64 k = least(left, FETCH_EVERY); k > 0; k--, a += a_column, b += b_row) {
            vec across[TILE_VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) across[j] = load(b + j * LANES);
            UNROLLED for (int i = 0; i < rows; i++) {
                vec down = splat(a[i * a_row]);
                UNROLLED for (int j = 0; j < vectors; j++)
                    sums[i][j] = multiply_add(down, across[j], sums[i][j]);
            }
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
#define DEFINE_TILE(rows, vectors) \
    static void tile_##rows##_##vectors(Tile *t) { tile_of_size(t, rows, vectors); }
#define NAME_TILE(rows, vectors) tile_##rows##_##vectors,

EACH_SIZE(DEFINE_TILE)
static void (*const TILES[])(Tile *) = {EACH_SIZE(NAME_TILE)};

INLINE void run_tile(Tile *t, i64 rows, i64 columns) {
    TILES[(divide_up(columns, LANES) - 1) * TILE_ROWS + rows - 1](t);
}

// The same matmul for any number of rows and columns. Returns what is left to fetch.
OUTLINE Lookahead run_tiles(Tile whole, i64 rows, i64 columns) {
    Tile t = whole;
    for (i64 j = 0; j < columns; j += PANEL)
        for (i64 i = 0; i < rows; i += TILE_ROWS) {
            t.a = whole.a + i * t.a_row;
            t.b = whole.b + j;
            t.c = whole.c + i * t.c_row + j;
            t.addend = whole.addend ? whole.addend + i * t.addend_row + j : NULL;
            i64 height = least(TILE_ROWS, rows - i), width = least(PANEL, columns - j);
            if (t.c_is_cold) fetch_for_writing(floats(t.c, t.c_row), height, width);
            run_tile(&t, height, width);
        }
    return t.ahead;
}
