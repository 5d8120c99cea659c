// y = x @ (levels * scales).T + bias, for f32 activations and weights of eight bits.
// The levels lie in strips of STRIP outputs: levels[output / STRIP][k][output % STRIP].

#define STRIP 16
#define STREAMS 4  // vectors of outputs that are summed side by side
#define FEW_ROWS 4
#define DEPTH_BLOCK 768
#define ROW_BLOCK 384
#define BLOCKS 256  // of a weight, each with a checksum

typedef struct {
    i64 workers, m, k, count, n[];
} Plan;

typedef struct {
    const float *x;
    const int8_t *levels;
    const float *scales, *bias;
    float *y;
    i64 m, n, k;
} Int8Matmul;

typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE vec load_levels(const int8_t *from) {
#ifdef __AVX2__
    ints wide;  // gcc would widen in several steps
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const bytes *)from));
#else
    ints wide = __builtin_convertvector(*(const bytes *)from, ints);
#endif
    return __builtin_convertvector(wide, vec);
}

INLINE const int8_t *levels_of(const Int8Matmul *p, i64 output) {
    return p->levels + output / STRIP * STRIP * p->k + output % STRIP;
}

// The scales fill whole strips.
static void store_sums(const Int8Matmul *p, i64 i, i64 j, vec sums) {
    sums *= load(p->scales + j);
    if (p->bias) sums += load_part(floats(p->bias, 0), 0, j, p->n - j);
    store_part(floats(p->y, p->n), i, j, p->n - j, sums);
}

// With so few rows the time goes into reading the levels, so they are read once, where they are.
INLINE void stream(const Int8Matmul *p, i64 first, i64 end, const int rows) {
    const i64 depth = p->k, apart = divide_up(end - first, STREAMS * LANES) * LANES;
    const float *x = p->x;
    for (i64 j = first; j < first + apart; j += LANES) {
        const int8_t *levels[STREAMS];
        vec sums[FEW_ROWS][STREAMS];
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            levels[s] = levels_of(p, j + s * apart < end ? j + s * apart : j);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][s] = splat(0);
        }
        for (i64 k = 0; k < depth; k++) {
            if (k % (64 / STRIP) == 0) {
                UNROLLED for (int s = 0; s < STREAMS; s++)
                    __builtin_prefetch(levels[s] + k * STRIP + 1024, 0, 3);
            }
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                vec weights = load_levels(levels[s] + k * STRIP);
                UNROLLED for (int i = 0; i < rows; i++) sums[i][s] += x[i * depth + k] * weights;
            }
        }
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int i = 0; i < rows; i++)
                if (j + s * apart < end) store_sums(p, i, j + s * apart, sums[i][s]);
    }
}

// More rows repay widening a panel of levels into scratch, for the tiles of any other matmul.
static void multiply_panel(const Int8Matmul *p, i64 i0, i64 rows, i64 j0, i64 columns,
                           float *panel, float *sums) {
    for (i64 k0 = 0; k0 < p->k; k0 += DEPTH_BLOCK) {
        const i64 depth = least(DEPTH_BLOCK, p->k - k0);
        for (i64 j = 0; j < columns; j += LANES) {
            const int8_t *levels = levels_of(p, j0 + j) + k0 * STRIP;
            for (i64 k = 0; k < depth; k++)
                store(panel + k * PANEL + j, load_levels(levels + k * STRIP));
        }
        Tile t = {.a = p->x + i0 * p->k + k0, .a_row = p->k, .a_column = 1, .depth = depth};
        t.b = panel, t.c = sums, t.addend = k0 ? sums : NULL;
        t.b_row = t.c_row = t.addend_row = PANEL;
        run_tiles(&t, rows, columns);
    }
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < columns; j += LANES)
            store_sums(p, i0 + i, j0 + j, load(sums + i * PANEL + j));
}

static int multiply_columns(const Int8Matmul *p, i64 first, i64 end) {
    if (first >= end) return DONE;
    if (p->m == 1) stream(p, first, end, 1);
    else if (p->m == 2) stream(p, first, end, 2);
    else if (p->m == 3) stream(p, first, end, 3);
    else if (p->m == 4) stream(p, first, end, 4);
    else {
        float *panel = scratch((DEPTH_BLOCK + ROW_BLOCK) * PANEL);
        if (!panel) return OUT_OF_MEMORY;
        for (i64 i = 0; i < p->m; i += ROW_BLOCK)
            for (i64 j = first; j < end; j += PANEL)
                multiply_panel(p, i, least(ROW_BLOCK, p->m - i), j, least(PANEL, end - j), panel,
                               panel + DEPTH_BLOCK * PANEL);
    }
    return DONE;
}

// Each term depends on its position, so exchanging elements changes the sum too.
static uint64_t checksum(const char *start, i64 size) {
    words sums = {0};
    for (i64 at = 0; at < size; at += sizeof(words)) {
        words bits = {0};
        if (at + (i64)sizeof(words) <= size) bits = (words)load(start + at);
        else memcpy(&bits, start + at, size - at);
        bits = (bits ^ bits >> 15) * ((words)lane_numbers() * 2 + (uint32_t)(at / 2 + 1));
        sums += (bits ^ bits >> 13) * 0x9e3779b1;
    }
    uint64_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

// The plan holds the workers and the weight's bytes. The tensors are the weight and the sums.
static int checksum_blocks(Team *team, i64 worker) {
    const i64 size = ((const i64 *)team->plan)[1], workers = team->workers;
    const i64 block = round_up(divide_up(size, BLOCKS), 4096), blocks = divide_up(size, block);
    uint64_t *sums = (uint64_t *)team->tensors[1];
    for (i64 i = blocks * worker / workers; i < blocks * (worker + 1) / workers; i++)
        sums[i] = checksum(team->tensors[0] + i * block, least(block, size - i * block));
    return DONE;
}

ENTRY_POINT(take_checksums, checksum_blocks)

// Each matmul has five tensors: x, the levels, the scales, the bias or NULL, and y.
static int multiply_all(Team *team, i64 worker) {
    const Plan *plan = team->plan;
    int status = DONE;
    for (i64 i = 0; i < plan->count; i++) {
        void *const *t = (void *const *)team->tensors + 5 * i;
        const i64 n = plan->n[i], strips = divide_up(n, STRIP), workers = team->workers;
        const Int8Matmul matmul = {t[0], t[1], t[2], t[3], t[4], plan->m, n, plan->k};
        status |= multiply_columns(&matmul, strips * worker / workers * STRIP,
                                   least(n, strips * (worker + 1) / workers * STRIP));
    }
    return status;
}

ENTRY_POINT(int8_matmuls, multiply_all)
