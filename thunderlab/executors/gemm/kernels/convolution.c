// Direct f32 convolution, transposed convolution and the weight's gradient. Vectors run along the
// filters. The weight is packed just before use, and the input is read where it is: pixels that
// have the same taps inside the image share a tile, so padding is neither stored nor multiplied.

#define ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4  // 32 vector registers
#else
#define VECTORS 2
#endif
#define DEPTH_BLOCK 1152    // taps of channels, whose sum is then added to that of the earlier ones
#define PATCH_FLOATS 24576  // that a patch reads and writes
#define GRADIENT_PATCH 128  // pixels
#define WORTH_PACKING 256   // pixels
#define TASKS_PER_WORKER 4
#define MIN_BURST 8  // lines

// `steps` consecutive terms of a sum: from offset `a` in each row of A, and from row `b` of B.
typedef struct {
    i64 a, b, steps;
} Run;

// Lines that tiles fetch while they compute: a `burst` at a time. All at once, they would take
// the CPU's fill buffers, and the tile's own loads would wait.
typedef struct {
    Lookahead *ahead;
    i64 lines, burst;
    i64 pace, due;  // in steps: for 256 lines; until the next burst
} Fetching;

// Spreads the next shares of `count` lookaheads over about `steps`.
static Fetching fetching_of(Lookahead *ahead, i64 count, i64 steps) {
    const i64 lines = take_shares(ahead, count), burst = most(divide_up(lines, steps), MIN_BURST);
    return (Fetching){ahead, lines, burst, 256 * steps / most(lines, 1), lines ? 1 : -1};
}

// Returns the steps until it is due again.
INLINE i64 fetch_burst(Fetching *f) {
    Lookahead *ahead = f->ahead;
    while (!ahead->share) f->ahead = ++ahead;
    const char *at = ahead->at;
    const i64 lines = least(least(f->burst, ahead->share), (size_t)(ahead->run_end - at) / LINE);
    for (const char *end = at + lines * LINE; at != end; at += LINE) __builtin_prefetch(at, 0, 2);
    if (at == ahead->run_end) at = (ahead->run_end += ahead->stride) - ahead->length;
    ahead->at = at, ahead->share -= lines, f->lines -= lines;
    return f->lines ? most(lines * f->pace >> 8, 1) : -1;
}

// c = a @ b + addend. Each row of A and c has an address of its own, and B is a packed panel.
typedef struct {
    const float *a[ROWS], *b;
    float *c[ROWS];
    i64 a_step, a_offset, c_offset;
    const float *bias;  // the addend of every row; if NULL, that is c itself
    const Run *runs;
    i64 run_count;
    Fetching fetching;
} Tile;

static const float ZEROS[VECTORS * LANES];

INLINE void tile_of_size(Tile *t, const int rows, const int vectors) {
    vec sums[ROWS][VECTORS];
    const float *a[ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        a[i] = t->a[i];
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    }
    const i64 a_step = t->a_step;
    i64 due = t->fetching.due;
    for (const Run *run = t->runs; run < t->runs + t->run_count; run++) {
        const float *b = t->b + run->b * vectors * LANES, *end = b + run->steps * vectors * LANES;
        i64 at = t->a_offset + run->a;
        do {
            if (__builtin_expect(!--due, 0)) due = fetch_burst(&t->fetching);
            vec across[VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) across[j] = load(b + j * LANES);
            UNROLLED for (int i = 0; i < rows; i++) {
                const vec down = splat(a[i][at]);
                UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += down * across[j];
            }
            at += a_step, b += vectors * LANES;
        } while (b != end);
    }
    t->fetching.due = due;
    const float *bias = t->bias;
    const i64 c_offset = t->c_offset;
    UNROLLED for (int i = 0; i < rows; i++) {
        float *c = t->c[i] + c_offset;
        const float *addend = bias ? bias : c;
        UNROLLED for (int j = 0; j < vectors; j++)
            store(c + j * LANES, sums[i][j] + load(addend + j * LANES));
    }
}

#define EACH_HEIGHT(X, vectors) \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if VECTORS == 4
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
    TILES[(divide_up(columns, LANES) - 1) * ROWS + rows - 1](t);
}

#define FEW_FILTERS 4
#define DOT_ROWS 3

// The same sums for so few filters that vectors had better run along the channels. Each square of
// the panel is transposed, and the steps of A are contiguous.
static void run_dots(const Tile *t, i64 rows) {
    for (i64 first = 0; first < rows; first += DOT_ROWS) {
        vec dots[16] = {0};
        const float *a[DOT_ROWS];
        for (int i = 0; i < DOT_ROWS; i++) a[i] = t->a[least(first + i, rows - 1)] + t->a_offset;
        for (const Run *run = t->runs; run < t->runs + t->run_count; run++)
            for (i64 k = 0; k < run->steps; k += LANES)
                UNROLLED for (int i = 0; i < DOT_ROWS; i++)
                    UNROLLED for (int j = 0; j < FEW_FILTERS; j++)
                        dots[i * FEW_FILTERS + j] +=
                            load(a[i] + run->a + k) * load(t->b + (run->b + k + j) * LANES);
        float totals[16 + LANES] = {0};
        UNROLLED for (int i = 0; i < DOT_ROWS * FEW_FILTERS; i += LANES)
            store(totals + i, totals_of(dots + i));
        for (i64 i = 0; i < least(DOT_ROWS, rows - first); i++) {
            float *c = t->c[first + i] + t->c_offset;
            const float *addend = t->bias ? t->bias : c;
            for (int j = 0; j < FEW_FILTERS; j++) c[j] = totals[i * FEW_FILTERS + j] + addend[j];
        }
    }
}

INLINE int takes_dots(const Convolution *p, i64 channel_block) {
    const int fills_vectors = p->channels % LANES == 0 && channel_block % LANES == 0;
    return p->filters <= FEW_FILTERS && p->input_is_last && fills_vectors && !p->has_zeros;
}

// The height of the next tile. The last few share their rows evenly, as low ones wait for loads.
INLINE i64 tile_height(i64 rows_left) {
    return rows_left >= ROWS * ROWS ? ROWS : even_block(rows_left, ROWS, 1);
}

// Filters of one group that a tile computes together. `filter` counts those of all groups.
typedef struct {
    i64 group, filter, filters;
} Panel;

#define MAX_PANELS 32

// Some panels by some channels of each one's group. In scratch, each panel takes `room` floats and
// has a row for each channel of each tap.
typedef struct {
    Panel panels[MAX_PANELS];
    i64 count, width, room, channel, channels;
} Block;

INLINE i64 panel_width(const Convolution *p) {
    return even_block(p->filters, VECTORS * LANES, LANES);
}

// One is spare, or the taps of a channel would all fall into one set of the cache.
INLINE i64 rows_per_tap(i64 channels) { return channels + 1; }

static void find_panels(Block *b, const Convolution *p, i64 first, i64 count) {
    const i64 in_group = divide_up(p->filters, b->width);
    b->count = least(count, p->groups * in_group - first);
    for (i64 i = 0; i < b->count; i++) {
        const i64 group = (first + i) / in_group, filter = (first + i) % in_group * b->width;
        b->panels[i] =
            (Panel){group, group * p->filters + filter, least(b->width, p->filters - filter)};
    }
}

INLINE i64 filters_in(const Block *b) {
    const Panel *last = b->panels + b->count - 1;
    return last->filter + last->filters - b->panels[0].filter;
}

// Of the input: the first channel that the block reads, and how many there are up to its last.
INLINE i64 first_channel(const Convolution *p, const Block *b) {
    return b->panels[0].group * p->channels + b->channel;
}

INLINE i64 channels_in(const Convolution *p, const Block *b) {
    return (b->panels[b->count - 1].group - b->panels[0].group) * p->channels + b->channels;
}

INLINE float *weight_at(const Convolution *p, const float *weight, Panel panel, i64 channel) {
    const i64 filter = panel.filter - panel.group * p->filters;
    return (float *)weight + panel.group * p->filters * p->channels * taps_of(p) +
           filter * p->weight.filter + channel * p->weight.channel;
}

// The part of the weight that the block's first group has.
static Lookahead weight_ahead(const Convolution *p, const float *weight, const Block *b,
                              i64 turns) {
    const i64 filters = least(filters_in(b), p->filters), taps = taps_of(p);
    const int by_filters = p->weight.filter >= p->weight.channel;
    const i64 slow = by_filters ? filters : b->channels, fast = by_filters ? b->channels : filters;
    weight = weight_at(p, weight, b->panels[0], b->channel);
    if (p->weight.tap != 1)
        return look_ahead(floats(weight, p->weight.tap), slow * taps, fast, turns);
    const i64 row = most(p->weight.filter, p->weight.channel);
    if (row == fast * taps) return look_ahead(floats(weight, 0), 1, slow * row, turns);
    return look_ahead(floats(weight, row), slow, fast * taps, turns);
}

// Transposes a square between the rows of `weight` and `rows`, or back if it `unpacks`.
INLINE void transpose_rows(float *const *rows, i64 column, float *weight, i64 weight_row,
                           const int unpacks) {
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
        square[i] = load(unpacks ? rows[i] + column : weight + i * weight_row);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++)
        store(unpacks ? weight + i * weight_row : rows[i] + column, square[i]);
}

// Transposes `length` consecutive floats of each filter to rows of a panel, or back if it
// `unpacks`. They go through `period` taps, `tap_size` apart in the panel, for each channel.
// `readable` of them may be read.
INLINE void transpose_weights(float *packed, i64 tap_size, i64 period, Matrix weight, i64 filters,
                              i64 length, i64 readable, const int unpacks) {
    const i64 width = round_up(filters, LANES);
    float spare[VECTORS * LANES] __attribute__((aligned(LINE))) = {0};
    float *channel = packed, *row = packed, *rows[LANES];
    for (i64 at = 0, tap = 0; at < length; at += LANES) {
        const i64 count = least(LANES, length - at);
        for (i64 i = 0; i < count; i++) {
            rows[i] = row, row += tap_size;
            if (++tap == period) tap = 0, row = channel += width;
        }
        for (i64 i = count; i < LANES; i++) rows[i] = spare;
        for (i64 j = 0; j < filters; j += LANES) {
            const Matrix part = from(weight, j, at);
            const i64 height = least(LANES, filters - j);
            const int is_whole = height == LANES && at + LANES <= (unpacks ? length : readable);
            float staged[LANES * LANES] __attribute__((aligned(LINE)));
            if (!is_whole && !unpacks) {
                memset(staged, 0, sizeof staged);
                read_block(staged, LANES, part, height, count);
            }
            transpose_rows(rows, j, is_whole ? (float *)part.data : staged,
                           is_whole ? part.row : LANES, unpacks);
            if (!is_whole && unpacks) write_block(part, staged, LANES, height, count);
        }
    }
}

// Copies a block of the weight to its panels, or back if it `unpacks`.
INLINE void move_weights(float *packed, const Convolution *p, float *weight, const Block *b,
                         const int unpacks) {
    const i64 taps = taps_of(p), channels = b->channels;
    for (const Panel *panel = b->panels; panel < b->panels + b->count; panel++, packed += b->room) {
        const i64 filters = panel->filters, width = round_up(filters, LANES);
        const i64 tap_size = rows_per_tap(channels) * width;
        float *start = weight_at(p, weight, *panel, b->channel);
        if (p->weight.tap == 1 && taps > 1) {
            const i64 lines = p->weight.channel == taps ? 1 : channels;
            const float *last = weight + weight_size(p) - (filters - 1) * p->weight.filter;
            for (i64 i = 0; i < lines; i++, start += p->weight.channel)
                transpose_weights(packed + i * width, tap_size, taps,
                                  floats(start, p->weight.filter), filters, channels / lines * taps,
                                  last - start, unpacks);
            continue;
        }
        for (i64 tap = 0; tap < taps; tap++, start += p->weight.tap) {
            const Matrix m = {(char *)start, p->weight.channel, p->weight.filter, F32};
            if (unpacks) write_block(m, packed + tap * tap_size, width, channels, filters);
            else read_block(packed + tap * tap_size, width, m, channels, filters);
        }
    }
}

static void transpose_for_dots(float *packed, const Convolution *p, const Block *b) {
    for (i64 i = 0; i < b->count * taps_of(p); i++) {
        float *tap = packed + i / taps_of(p) * b->room +
                     i % taps_of(p) * rows_per_tap(b->channels) * LANES;
        for (i64 c = 0; c < b->channels; c += LANES)
            transpose_square(tap + c * LANES, LANES, tap + c * LANES, LANES);
    }
}

// Along one axis, `count` positions of the output from `first` on, for which the same `taps` are
// inside the input. The first position finds tap number `tap` at `source`.
typedef struct {
    i64 first, count, taps, tap, tap_step, source, source_step;
} Span;

// The steps in the output and in the input from one position of a span to the next.
INLINE i64 output_step(const Convolution *p, const Axis *a) {
    return p->is_transposed ? a->stride : 1;
}

INLINE i64 input_step(const Convolution *p, const Axis *a) {
    return p->is_transposed ? 1 : a->stride;
}

static Span span_from(const Convolution *p, const Axis *axis, i64 first, i64 end) {
    const i64 step = input_step(p, axis);
    Span span = {first, divide_up(end - first, output_step(p, axis))};
    const i64 gap = axis->dilation == 1 ? output_step(p, axis) : 1;  // between taps with a source
    for (i64 tap = ((first + axis->padding) % gap + gap) % gap; tap < axis->taps; tap += gap) {
        const i64 source = source_of(p, axis, first, tap);
        if (source == NO_SOURCE || source >= axis->size) continue;
        const i64 room = source < 0 ? -source : axis->size - source;  // until it enters or leaves
        if (room < span.count * step) span.count = divide_up(room, step);
        if (source < 0) continue;
        if (!span.taps) span.tap = tap, span.source = source;
        if (++span.taps == 2)
            span.tap_step = tap - span.tap, span.source_step = source - span.source;
    }
    return span;
}

// Fills `spans` for `count` positions from `first` on, and returns how many there are.
static i64 find_spans(Span *spans, const Convolution *p, const Axis *axis, i64 first, i64 count) {
    const i64 step = output_step(p, axis);
    i64 found = 0;
    for (i64 phase = 0; phase < least(step, count); phase++)
        for (i64 at = first + phase; at < first + count; at += spans[found++].count * step)
            spans[found] = span_from(p, axis, at, first + count);
    return found;
}

// What a worker needs to add a block of channels to the sums of a patch.
typedef struct {
    const Convolution *plan;
    Block block;
    Tile tile;
    const float *input;
    float *packed, *biases;
    Run *runs;
    Span *spans;
    float *sums;  // of the patch
    i64 sums_row;
    int takes_dots;
} Worker;

INLINE int has_tap(const Span *span, i64 tap) {
    return tap >= span->tap && tap < span->tap + span->taps;
}

// A tile that multiplies zeros by the taps that the spans lack. It fills `runs`.
static Tile tile_of_zeros(const Worker *w, const Span *down, const Span *across, Run *runs) {
    const i64 channels = w->block.channels, width = w->plan->across.taps;
    Tile t = {.runs = runs, .fetching.due = -1};
    for (i64 i = 0; i < ROWS; i++) t.a[i] = ZEROS;
    for (i64 tap = 0; tap < taps_of(w->plan); tap++)
        if (!has_tap(down, tap / width) || !has_tap(across, tap % width))
            runs[t.run_count++] = (Run){0, tap * rows_per_tap(channels), channels};
    return t;
}

static void multiply_spans(Worker *w, Patch patch, const Span *down, const Span *across) {
    const Convolution *p = w->plan;
    const Block *b = &w->block;
    const Matrix input = from(input_of(p, w->input, patch.image), 0, b->channel);
    const i64 input_row = p->across.size * input.row;
    Tile *t = &w->tile;
    Run *run = w->runs;
    for (i64 i = 0; i < down->taps; i++)
        for (i64 j = 0; j < across->taps; j++) {
            const i64 tap = (down->tap + i * down->tap_step) * p->across.taps + across->tap +
                            j * across->tap_step;
            *run++ = (Run){i * down->source_step * input_row + j * across->source_step * input.row,
                           tap * rows_per_tap(b->channels), b->channels};
        }
    t->run_count = run - w->runs, t->a_step = input.column;
    const int adds_zeros = p->has_zeros && t->run_count < taps_of(p);
    Tile zeros;
    if (adds_zeros) zeros = tile_of_zeros(w, down, across, run);

    const i64 sums_line = patch.columns * w->sums_row;
    const i64 a_across = input_step(p, &p->across) * input.row;
    const i64 a_down = input_step(p, &p->down) * input_row;
    const i64 c_across = output_step(p, &p->across) * w->sums_row;
    const i64 c_down = output_step(p, &p->down) * sums_line;
    const float *a = (float *)input.data + down->source * input_row + across->source * input.row;
    float *c = w->sums + (down->first - patch.top) * sums_line +
               (across->first - patch.left) * w->sums_row;
    i64 x = 0, y = 0;
    for (i64 left = patch.images * down->count * across->count, height; left; left -= height) {
        height = tile_height(left);
        for (i64 i = 0; i < height; i++) {
            t->a[i] = a + y * a_down + x * a_across, t->c[i] = c + y * c_down + x * c_across;
            if (++x < across->count) continue;
            if (x = 0, ++y < down->count) continue;
            y = 0, a += p->groups * p->channels * input_plane(p), c += patch.rows * sums_line;
        }
        for (i64 i = 0; i < b->count; i++) {
            t->a_offset = b->panels[i].group * p->channels * input.column;
            t->b = w->packed + i * b->room;
            t->bias = b->channel ? NULL : w->biases + i * b->width;
            t->c_offset = i ? t->c_offset + round_up(b->panels[i - 1].filters, LANES) : 0;
            if (w->takes_dots) run_dots(t, height);
            else run_tile(t, height, b->panels[i].filters);
            if (!adds_zeros) continue;
            memcpy(zeros.c, t->c, sizeof t->c);
            zeros.b = t->b, zeros.c_offset = t->c_offset;
            run_tile(&zeros, height, b->panels[i].filters);
        }
    }
}

static void multiply_patch(Worker *w, Patch patch) {
    const Convolution *p = w->plan;
    Span *downs = w->spans;
    Span *acrosses = downs + find_spans(downs, p, &p->down, patch.top, patch.rows);
    const Span *end = acrosses + find_spans(acrosses, p, &p->across, patch.left, patch.columns);
    for (const Span *down = downs; down < acrosses; down++)
        for (const Span *across = acrosses; across < end; across++)
            multiply_spans(w, patch, down, across);
}

// Each group's sums start at a whole vector.
static void finish_block(const Worker *w, char *const *tensors, Patch patch, int is_staged) {
    const Convolution *p = w->plan;
    const Block *b = &w->block;
    const float *sums = is_staged ? w->sums : NULL;
    for (i64 i = 0, first = 0; i < b->count; i++) {
        const Panel *panel = b->panels + i;
        if (i + 1 < b->count && panel->filters % LANES == 0) continue;
        const i64 filter = b->panels[first].filter;
        const i64 filters = panel->filter + panel->filters - filter;
        finish_patch(p, tensors, patch, filter, filters, sums, w->sums_row);
        if (is_staged) sums += round_up(filters, LANES);
        first = i + 1;
    }
}

INLINE int keeps_positions(const Axis *a) {
    return a->taps == 1 && a->stride == 1 && a->padding == 0 && a->size == a->out_size;
}

// Where each pixel is computed by itself, rows and images join up.
static Convolution flattened(Convolution p) {
    if (!keeps_positions(&p.down) || !keeps_positions(&p.across)) return p;
    p.across.size *= p.down.size, p.down.size = p.down.out_size = 1;
    if (p.input_is_last && p.output_is_last) p.across.size *= p.images, p.images = 1;
    p.across.out_size = p.across.size;
    return p;
}

// How a convolution is cut up. A task is a block of panels by a range of patches.
typedef struct {
    i64 channel_block, panel_room, panel_block, blocks;
    Patching cut;
    i64 patch_size, range, ranges;
} Blocking;

INLINE i64 phases_of(const Convolution *p) {
    return output_step(p, &p->down) * output_step(p, &p->across);
}

// The block of channels, which decides how sums round, depends neither on the workers nor on the
// cache.
static Blocking blocking_of(const Convolution *p, i64 workers) {
    const i64 taps = taps_of(p), phases = phases_of(p), pixels = p->images * output_plane(p);
    const i64 width = panel_width(p), panels = p->groups * divide_up(p->filters, width);
    // A pixel has only its phase's taps, so a narrow panel has room for more channels.
    const i64 deepest = most(DEPTH_BLOCK * least(phases, VECTORS * LANES / width) / taps, 1);
    const i64 unit = deepest < LANES ? 1 : LANES;
    Blocking b = {least(p->channels, even_block(p->channels, deepest / unit * unit, unit))};
    b.panel_room = taps * rows_per_tap(b.channel_block) * width;
    // The workers share the pixels as long as each has enough of them to repay packing the weight.
    const i64 tasks = workers == 1 ? 1 : TASKS_PER_WORKER * workers;
    const i64 shares = divide_up(tasks, most(pixels / phases / WORTH_PACKING, 1));
    const i64 fitting = least(cache_floats() / 4 / b.panel_room, MAX_PANELS);
    b.panel_block = even_block(panels, most(least(fitting, panels / shares), 1), 1);
    b.blocks = divide_up(panels, b.panel_block);

    const i64 columns = b.panel_block * width;
    const i64 read = least(taps, input_step(p, &p->down) * input_step(p, &p->across));
    i64 size = PATCH_FLOATS / (b.channel_block * read / phases + columns);
    size = most(least(size, pixels * b.blocks / tasks), 4 * ROWS * phases);
    const i64 widest = p->down.out_size > 1 ? most(size, 256) : size;
    b.cut = patching_of(p, size, widest, ROWS * output_step(p, &p->across));
    b.patch_size = b.cut.images * b.cut.rows * b.cut.columns;

    i64 range = divide_up(b.cut.count, divide_up(tasks, b.blocks));
    if (b.channel_block < p->channels) {
        // Each range packs the weight again, and its sums wait in the cache for the next channels.
        const i64 fewest = b.blocks % workers ? workers : 1;
        const i64 worthwhile = most(pixels / phases / (2 * WORTH_PACKING), fewest);
        range = most(range, divide_up(b.cut.count, worthwhile));
        range = least(range, most(cache_floats() / 4 / columns / b.patch_size, 1));
    }
    b.range = even_block(b.cut.count, range, 1), b.ranges = divide_up(b.cut.count, b.range);
    return b;
}

// The part of the weight that will be packed after block `b` of `task`, if that is another.
static Lookahead next_weight(const Convolution *p, const float *weight, const Blocking *blocking,
                             const Block *b, i64 task, i64 turns) {
    const i64 channel = (b->channel + b->channels) % p->channels;
    const i64 block = (task + !channel) / blocking->ranges;
    const int is_held = b->channels == p->channels && block == task / blocking->ranges;
    if (is_held || block == blocking->blocks) return (Lookahead){0};
    Block next = {.width = b->width, .channel = channel};
    next.channels = least(blocking->channel_block, p->channels - channel);
    find_panels(&next, p, block * blocking->panel_block, blocking->panel_block);
    return weight_ahead(p, weight, &next, turns);
}

// The tensors are the input, the weight, the bias or NULL, the output, and the epilogue's.
static int convolve(Team *team, i64 worker) {
    const Convolution plan = flattened(*(const Convolution *)team->plan), *p = &plan;
    float *const *tensors = (float *const *)team->tensors;
    const Blocking blocking = blocking_of(p, team->workers);
    const Patching *cut = &blocking.cut;
    const i64 width = panel_width(p), columns = blocking.panel_block * width;
    const int is_deep = blocking.channel_block < p->channels;
    const int is_staged = !p->output_is_last || p->filters % LANES;
    const i64 staged_row = columns + LANES * !p->output_is_last;
    const i64 staged_patch = blocking.patch_size * staged_row;
    const i64 packed = blocking.panel_block * blocking.panel_room;
    const i64 runs = FLOATS_FOR(Run, taps_of(p));
    const i64 spans = FLOATS_FOR(Span, cut->rows + cut->columns);
    float *room = scratch(packed + columns + runs + spans +
                          is_staged * (is_deep ? blocking.range : 1) * staged_patch);
    if (!room) return OUT_OF_MEMORY;
    Worker w = {p, {.width = width, .room = blocking.panel_room}, .input = tensors[0]};
    w.packed = carve(&room, packed), w.biases = carve(&room, columns);
    w.tile.runs = w.runs = (Run *)carve(&room, runs), w.spans = (Span *)carve(&room, spans);
    w.sums_row = is_staged ? staged_row : p->groups * p->filters;
    w.takes_dots = takes_dots(p, blocking.channel_block);
    Block *b = &w.block;
    Lookahead ahead[MAX_LOOKAHEADS];

    const i64 tasks = blocking.blocks * blocking.ranges;
    for (i64 task, held = -1; (task = take_task(team, worker, 0, tasks)) >= 0;) {
        const i64 block = task / blocking.ranges, first = task % blocking.ranges * blocking.range;
        const i64 end = least(first + blocking.range, cut->count);
        find_panels(b, p, block * blocking.panel_block, blocking.panel_block);
        for (i64 i = 0; i < b->count; i++)
            read_block(w.biases + i * width, 0,
                       floats(tensors[2] ? tensors[2] + b->panels[i].filter : ZEROS, 0), 1,
                       b->panels[i].filters);
        for (b->channel = 0; b->channel < p->channels; b->channel += b->channels) {
            b->channels = least(blocking.channel_block, p->channels - b->channel);
            if (is_deep || block != held) {
                move_weights(w.packed, p, tensors[1], b, 0);
                if (w.takes_dots) transpose_for_dots(w.packed, p, b);
                held = block;
            }
            const int is_last = b->channel + b->channels == p->channels;
            ahead[0] = next_weight(p, tensors[1], &blocking, b, task, end - first);
            Patch patch = patch_at(p, cut, first), next;
            for (i64 at = first; at < end; at++, patch = next) {
                next = patch_at(p, cut, at + 1);
                i64 count = 1 + input_ahead(ahead + 1, p, w.input, patch, next,
                                            first_channel(p, b), channels_in(p, b), 1);
                if (is_staged ? is_last : !b->channel)
                    count += output_ahead(ahead + count, p, team->tensors + 3,
                                          is_staged ? patch : next, b->panels[0].filter,
                                          filters_in(b), 1);
                const i64 tiles = divide_up(pixels_in(patch), ROWS) * b->count;
                const i64 depth = b->channels * divide_up(taps_of(p), phases_of(p));
                w.tile.fetching = fetching_of(ahead, count, tiles * depth);
                w.sums = is_staged
                             ? room + is_deep * (at - first) * staged_patch
                             : (float *)output_at(p, tensors[3], patch, b->panels[0].filter).data;
                multiply_patch(&w, patch);
                if (is_last) finish_block(&w, team->tensors + 3, patch, is_staged);
            }
        }
    }
    return DONE;
}

ENTRY_POINT(convolution, convolve)

// Mirrors `Upsampling.merge_taps` in Python.
typedef struct {
    Convolution plain;
    i64 down, across;  // the copies of each pixel
} Upsampling;

// The first tensor is a weight for the upsampled image, and the second receives the transposed
// convolution's for the small one: for each group, channel and tap, a row of filters.
static int add_up_taps(Team *team, i64 worker) {
    const Upsampling *u = team->plan;
    const Convolution *p = &u->plain;
    const i64 height = p->down.taps, width = p->across.taps;
    const i64 rows = height + u->down - 1, columns = width + u->across - 1;
    vec taps[height * width];
    for (i64 task; (task = take_task(team, worker, 0, p->groups * p->channels)) >= 0;) {
        const i64 group = task / p->channels;
        const Matrix merged =
            floats((float *)team->tensors[1] + task * rows * columns * p->filters, p->filters);
        for (i64 filter = 0; filter < p->filters; filter += LANES) {
            const i64 filters = least(LANES, p->filters - filter);
            const Panel panel = {group, group * p->filters + filter, filters};
            const float *start = weight_at(p, (float *)team->tensors[0], panel, task % p->channels);
            const Matrix weight = {(char *)start, p->weight.tap, p->weight.filter, F32};
            read_block((float *)taps, LANES, weight, height * width, filters);
            for (i64 y = 0; y < rows; y++)
                for (i64 x = 0; x < columns; x++) {
                    const i64 top = height - 1 - y, left = width - 1 - x;
                    vec sum = splat(0);
                    for (i64 i = most(top, 0); i < least(top + u->down, height); i++)
                        for (i64 j = most(left, 0); j < least(left + u->across, width); j++)
                            sum += taps[i * width + j];
                    store_part(merged, y * columns + x, filter, filters, sum);
                }
        }
    }
    return DONE;
}

ENTRY_POINT(merge_taps, add_up_taps)

// For each tap, the stretches of a patch's rows that it finds inside the input. A run's `b` counts
// the patch's pixels. Tap i has those from `firsts[i]` to `firsts[i + 1]`.
typedef struct {
    Run *runs;
    i64 *firsts;
} TapRuns;

static void find_runs(TapRuns found, const Convolution *p, Patch patch, i64 pixel_step) {
    const Axis *down = &p->down, *across = &p->across;
    const i64 image_size = p->groups * p->channels * input_plane(p);
    Run *run = found.runs;
    for (i64 i = 0, tap = 0; i < down->taps; i++)
        for (i64 j = 0; j < across->taps; j++, tap++) {
            const i64 start = source_of(p, across, patch.left, j);
            const i64 skipped = divide_up(most(-start, 0), across->stride);
            const i64 end = divide_up(most(across->size - start, 0), across->stride);
            const i64 steps = least(end, patch.columns) - skipped;
            found.firsts[tap] = run - found.runs;
            for (i64 image = 0; steps > 0 && image < patch.images; image++)
                for (i64 y = 0; y < patch.rows; y++) {
                    const i64 row = source_of(p, down, patch.top + y, i);
                    if (!is_inside(down, row)) continue;
                    const i64 pixel = row * across->size + start + skipped * across->stride;
                    *run++ = (Run){image * image_size + pixel * pixel_step,
                                   (image * patch.rows + y) * patch.columns + skipped, steps};
                }
            found.firsts[tap + 1] = run - found.runs;
        }
}

// Adds a patch to the `sums` of one panel, whose rows are channels. `grads` is room for its part of
// the output's gradient.
static void add_patch(float *sums, Tile *t, const Convolution *p, float *const *tensors,
                      const Block *b, Panel panel, Patch patch, TapRuns found, float *grads) {
    const i64 width = round_up(panel.filters, LANES), pixels = patch.rows * patch.columns;
    const Matrix input =
        from(input_of(p, tensors[0], patch.image), 0, panel.group * p->channels + b->channel);
    for (i64 i = 0; i < patch.images; i++, patch.image++)
        read_block(grads + i * pixels * width, width, output_at(p, tensors[1], patch, panel.filter),
                   pixels, panel.filters);
    t->b = grads, t->a_step = p->across.stride * input.row;
    for (i64 channel = 0, height; channel < b->channels; channel += height) {
        height = tile_height(b->channels - channel);
        for (i64 i = 0; i < height; i++) {
            t->a[i] = (float *)address(input, 0, channel + i);
            t->c[i] = sums + (channel + i) * width;
        }
        for (i64 tap = 0; tap < taps_of(p); tap++) {
            t->runs = found.runs + found.firsts[tap];
            t->run_count = found.firsts[tap + 1] - found.firsts[tap];
            t->c_offset = tap * rows_per_tap(b->channels) * width;
            run_tile(t, height, panel.filters);
        }
    }
}

// A task is a block of the weight by a part of the pixels.
static int sum_weight_gradient(Team *team, i64 worker) {
    const Convolution plan = flattened(*(const Convolution *)team->plan), *p = &plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 taps = taps_of(p), parts = gradient_parts(p), width = panel_width(p);
    const i64 panels = p->groups * divide_up(p->filters, width);
    const i64 shares = team->workers == 1 ? 1 : divide_up(2 * team->workers, parts);
    const i64 most_channels =
        least(DEPTH_BLOCK / taps, divide_up(p->channels, divide_up(shares, panels)));
    const i64 channel_block = even_block(p->channels, most(most_channels, ROWS), 1);
    const i64 channel_blocks = divide_up(p->channels, channel_block);
    const i64 panel_room = taps * rows_per_tap(channel_block) * width;
    const i64 fitting = least(least(cache_floats() / 4 / panel_room, MAX_PANELS),
                              panels / divide_up(shares, channel_blocks));
    const i64 panel_block = even_block(panels, most(fitting, 1), 1);
    const i64 blocks = divide_up(panels, panel_block) * channel_blocks;
    const Patching cut = patching_of(p, GRADIENT_PATCH, GRADIENT_PATCH, 1);

    const i64 runs = FLOATS_FOR(Run, taps * cut.images * cut.rows);
    float *room = scratch(panel_block * panel_room + GRADIENT_PATCH * width + runs +
                          FLOATS_FOR(i64, taps + 1));
    if (!room) return OUT_OF_MEMORY;
    float *sums = carve(&room, panel_block * panel_room);
    float *grads = carve(&room, GRADIENT_PATCH * width);
    const TapRuns found = {(Run *)room, (i64 *)(room + runs)};
    Lookahead ahead[MAX_LOOKAHEADS];
    Tile t = {0};
    Block b = {.width = width, .room = panel_room};

    for (i64 task; (task = take_task(team, worker, 0, parts * blocks)) >= 0;) {
        const i64 part = task / blocks, block = task % blocks;
        const i64 first = cut.count * part / parts, end = cut.count * (part + 1) / parts;
        float *result = tensors[2] + part * weight_size(p);
        find_panels(&b, p, block / channel_blocks * panel_block, panel_block);
        b.channel = block % channel_blocks * channel_block;
        b.channels = least(channel_block, p->channels - b.channel);
        const i64 tiles = b.count * divide_up(b.channels, ROWS) * taps;
        ahead[0] = weight_ahead(p, result, &b, most(end - first, 1));
        if (first == end) memset(sums, 0, F32 * b.count * panel_room);
        Patch patch = patch_at(p, &cut, first), next;
        for (i64 at = first; at < end; at++, patch = next) {
            next = patch_at(p, &cut, at + 1);
            i64 count = 1 + input_ahead(ahead + 1, p, tensors[0], patch, next, first_channel(p, &b),
                                        channels_in(p, &b), 1);
            count += output_ahead(ahead + count, p, team->tensors + 1, next, b.panels[0].filter,
                                  filters_in(&b), 1);
            t.fetching = fetching_of(ahead, count, tiles * pixels_in(patch));
            find_runs(found, p, patch, input_of(p, tensors[0], 0).row);
            t.bias = at == first ? ZEROS : NULL;
            for (i64 i = 0; i < b.count; i++)
                add_patch(sums + i * panel_room, &t, p, tensors, &b, b.panels[i], patch, found,
                          grads);
        }
        move_weights(sums, p, result, &b, 1);
    }
    return DONE;
}

static ENTRY_POINT(sum_parts, sum_weight_gradient)

int convolution_weight_gradient(const Convolution *p, char *const *tensors, int threads) {
    return add_up_parts(sum_parts, p, tensors, threads);
}
