// A 3 x 3 convolution of stride one by Winograd's F(2 x 2, 3 x 3): 16 products for four results
// instead of 36. Larger tiles would save more, but in this one a result depends only on its own
// window and the constants are exact, so it rounds much as the direct sum does.

#define POINTS 16
#define CHANNELS_AT_ONCE 64
#define FILTERS_AT_ONCE 48
#define MOST_PANELS 2                // that share one transform of weights too large to keep
#define MOST_WEIGHTS_KEPT (1 << 19)  // floats of transformed weights that a worker reuses in a call

// Floats from one point to the next. The margins keep the points in different cache sets.
#define INPUT_POINT (CHANNELS_AT_ONCE * PANEL + LANES)
#define WEIGHT_POINT (FILTERS_AT_ONCE * CHANNELS_AT_ONCE + LANES)
#define SUM_POINT (FILTERS_AT_ONCE * PANEL + LANES)

// The convolution whose patches are the 4 x 4 windows of the tiles.
static Convolution tiling_of(const Convolution *p) {
    Convolution tiles = *p;
    if (p->dilation_down < 0) tiles.pad_down += 2, tiles.pad_across += 2;
    tiles.out_height = divide_up(p->out_height, 2), tiles.out_width = divide_up(p->out_width, 2);
    tiles.taps_down = tiles.taps_across = 4;
    tiles.stride_down = tiles.stride_across = 2;
    tiles.dilation_down = tiles.dilation_across = 1;
    return tiles;
}

INLINE void transform_window(float *to, const vec d[POINTS]) {
    vec rows[4][4];
    UNROLLED for (int x = 0; x < 4; x++) {
        rows[0][x] = d[x] - d[8 + x], rows[1][x] = d[4 + x] + d[8 + x];
        rows[2][x] = d[8 + x] - d[4 + x], rows[3][x] = d[4 + x] - d[12 + x];
    }
    UNROLLED for (int y = 0; y < 4; y++) {
        float *v = to + 4 * y * INPUT_POINT;
        store(v, rows[y][0] - rows[y][2]);
        store(v + INPUT_POINT, rows[y][1] + rows[y][2]);
        store(v + 2 * INPUT_POINT, rows[y][2] - rows[y][1]);
        store(v + 3 * INPUT_POINT, rows[y][1] - rows[y][3]);
    }
}

// `gather` and `transform_window` in registers. Neighbouring taps share their loads.
INLINE void transform_channel(float *to, Patches patches, const float *channel) {
    const i64 per_tap = patches.count / POINTS;
    for (const Run *run = patches.runs, *end = run + per_tap; run < end;) {
        vec d[POINTS];
        UNROLLED for (int tap = 0; tap < POINTS; tap++) d[tap] = splat(0);
        float *points = to + run->column;
        do {
            UNROLLED for (int tap = 0; tap < POINTS; tap += 2) {
                const Run *even = run + tap * per_tap, *odd = even + per_tap;
                vec low = load(channel + even->source), high = load(channel + even->source + LANES);
                d[tap] = (vec)((ints)d[tap] | ((ints)SHUFFLE(low, high, EVEN_LANES) & even->taken));
                d[tap + 1] =
                    (vec)((ints)d[tap + 1] | ((ints)SHUFFLE(low, high, ODD_LANES) & odd->taken));
            }
        } while (++run < end && run->kept);
        transform_window(points, d);
    }
}

// Writes [channel block][point][channel][tile].
static void transform_input(float *to, const Convolution *tiles, Patches patches,
                            const float *input, i64 first_channel, i64 channels, i64 count) {
    for (i64 c = 0, channel = first_channel; c < channels; c++, channel++) {
        float *points =
            to + c / CHANNELS_AT_ONCE * POINTS * INPUT_POINT + c % CHANNELS_AT_ONCE * PANEL;
        if (has_margins(tiles, patches, channel)) {
            transform_channel(points, patches, input + channel * tiles->height * tiles->width);
            continue;
        }
        vec windows[POINTS][TILE_VECTORS], d[POINTS];
        gather((float *)windows, PANEL, tiles, patches, input, channel, 1);
        for (i64 j = 0; j < count; j += LANES) {
            for (int tap = 0; tap < POINTS; tap++) d[tap] = windows[tap][j / LANES];
            transform_window(points + j, d);
        }
    }
}

// Writes [point][filter][channel]. For an input's gradient, the weight is the forward one, and
// is read flipped and with its filters and channels exchanged.
static void transform_weight(float *to, const Convolution *p, const float *weight, i64 filter,
                             i64 filters, i64 channel, i64 channels) {
    enum { TAPS_READ = (9 + LANES - 1) / LANES * LANES };
    const int reversed = p->dilation_down < 0;
    const i64 filter_step = reversed ? 9 : 9 * p->channels,
              channel_step = reversed ? 9 * p->filters : 9;
    const float *end = weight + 9 * p->filters * p->channels;
    const i64 place[4] = {reversed ? 3 : 0, 1, 2,
                          reversed ? 0 : 3};  // a flip exchanges the outer points
    for (i64 f = 0; f < filters; f++)
        for (i64 c = 0; c < channels; c += LANES) {
            const float *start = weight + (filter + f) * filter_step + (channel + c) * channel_step;
            float last_ones[LANES * 9 + TAPS_READ];
            i64 step = channel_step;
            if (end - start < (LANES - 1) * step + TAPS_READ) {
                memset(last_ones, 0, sizeof last_ones);
                for (i64 i = 0; i < least(LANES, channels - c); i++)
                    memcpy(last_ones + 9 * i, start + i * step, 36);
                start = last_ones, step = 9;
            }
            vec g[TAPS_READ], rows[4][3];
            UNROLLED for (int tap = 0; tap < TAPS_READ; tap += LANES) {
                UNROLLED for (int i = 0; i < LANES; i++) g[tap + i] = load(start + i * step + tap);
                transpose(g + tap);
            }
            UNROLLED for (int x = 0; x < 3; x++) {
                vec outer = (g[x] + g[6 + x]) * 0.5f;
                rows[0][x] = g[x], rows[1][x] = outer + g[3 + x] * 0.5f;
                rows[2][x] = outer - g[3 + x] * 0.5f, rows[3][x] = g[6 + x];
            }
            UNROLLED for (int y = 0; y < 4; y++) {
                float *u = to + 4 * place[y] * WEIGHT_POINT + f * CHANNELS_AT_ONCE + c;
                vec outer = (rows[y][0] + rows[y][2]) * 0.5f;
                store(u + place[0] * WEIGHT_POINT, rows[y][0]);
                store(u + WEIGHT_POINT, outer + rows[y][1] * 0.5f);
                store(u + 2 * WEIGHT_POINT, outer - rows[y][1] * 0.5f);
                store(u + place[3] * WEIGHT_POINT, rows[y][2]);
            }
        }
}

static Lookahead weights_ahead(const Convolution *p, const float *weight, i64 filter, i64 filters,
                               i64 channel, i64 steps) {
    i64 channels = least(CHANNELS_AT_ONCE, p->channels - channel);
    filters = least(filters, p->filters - filter);
    if (p->dilation_down < 0)
        return look_ahead(from(floats(weight, 9 * p->filters), channel, 9 * filter), channels,
                          9 * filters, steps);
    return look_ahead(from(floats(weight, 9 * p->channels), filter, 9 * channel), filters,
                      9 * channels, steps);
}

// Pixels that lie side by side in the output, and where they start among a panel's results.
typedef struct {
    i64 result, pixel, length;
} Stretch;

static i64 find_stretches(Stretch *found, const Convolution *p, const Convolution *tiles, i64 first,
                          i64 count) {
    i64 stretches = 0;
    for (i64 done = 0, length; done < count; done += length) {
        i64 x = (first + done) % tiles->out_width, row = (first + done) / tiles->out_width;
        i64 image = row / tiles->out_height, top = 2 * (row % tiles->out_height);
        length = least(count - done, tiles->out_width - x);
        for (i64 y = top; y < least(top + 2, p->out_height); y++)
            found[stretches++] =
                (Stretch){(y - top) * 2 * PANEL + 2 * done,
                          (image * p->filters * p->out_height + y) * p->out_width + 2 * x,
                          least(2 * length, p->out_width - 2 * x)};
    }
    return stretches;
}

// Writes one filter's results. What it returns is zero in every lane unless one is not finite.
static vec transform_output(float *output, const float *sums, float bias, const Stretch *stretches,
                            i64 stretch_count, i64 count) {
    float results[4 * PANEL + LANES] __attribute__((aligned(64)));
    vec poison = splat(0);
    for (i64 j = 0; j < count; j += LANES) {
        vec rows[2][4];
        UNROLLED for (int x = 0; x < 4; x++) {
            const float *m = sums + x * SUM_POINT + j;
            vec m1 = load(m + 4 * SUM_POINT), m2 = load(m + 8 * SUM_POINT);
            rows[0][x] = load(m) + m1 + m2, rows[1][x] = m1 - m2 - load(m + 12 * SUM_POINT);
        }
        UNROLLED for (int y = 0; y < 2; y++) {
            vec left = rows[y][0] + rows[y][1] + rows[y][2] + bias,
                right = rows[y][1] - rows[y][2] - rows[y][3] + bias;
            poison += (left + right) * 0;
            store(results + y * 2 * PANEL + 2 * j, SHUFFLE(left, right, ZIP_LOW));
            store(results + y * 2 * PANEL + 2 * j + LANES, SHUFFLE(left, right, ZIP_HIGH));
        }
    }
    for (const Stretch *s = stretches; s < stretches + stretch_count; s++)
        for (i64 x = 0; x < s->length; x += LANES)
            store_part(floats(output + s->pixel, 0), 0, x, s->length - x,
                       load(results + s->result + x));
    return poison;
}

// The tiles and filters of one worker, and its scratch.
typedef struct {
    const Convolution *p;
    float *const *tensors;
    Convolution tiles;
    i64 lowest_filter, highest_filter, filter_block, blocks, input_floats;
    int keeps_weights, has_weights;
    float *inputs, *sums, *weights;
    Run *runs;
} Share;

// Computes `count` tiles from `first` on. The result is as that of `transform_output`.
static vec convolve_panels(Share *s, i64 first, i64 count) {
    const Convolution *p = s->p;
    const float *input = s->tensors[0], *weight = s->tensors[1], *bias = s->tensors[2];
    const i64 panels = divide_up(count, PANEL);
    const i64 steps = panels * POINTS * divide_up(s->filter_block, TILE_ROWS) *
                      least(p->channels, CHANNELS_AT_ONCE);
    Stretch stretches[MOST_PANELS][2 * PANEL];
    i64 widths[MOST_PANELS], stretch_counts[MOST_PANELS];
    // While tiles run, the next weights are fetched, or the next input if all weights are at hand.
    Lookahead ahead = {0};
    for (i64 i = 0; i < panels; i++) {
        widths[i] = least(PANEL, count - i * PANEL);
        Patches patches = find_patches(&s->tiles, s->runs, first + i * PANEL, widths[i]);
        transform_input(s->inputs + i * s->input_floats, &s->tiles, patches, input, 0, p->channels,
                        widths[i]);
        stretch_counts[i] =
            find_stretches(stretches[i], p, &s->tiles, first + i * PANEL, widths[i]);
        ahead = patches_ahead(&s->tiles, patches, input, 0, p->channels, PANEL, steps * s->blocks);
    }
    float *weights = s->weights;
    vec poison = splat(0);
    for (i64 filter = s->lowest_filter; filter < s->highest_filter; filter += s->filter_block) {
        i64 filters = least(s->filter_block, s->highest_filter - filter);
        for (i64 channel = 0; channel < p->channels; channel += CHANNELS_AT_ONCE) {
            i64 channels = least(CHANNELS_AT_ONCE, p->channels - channel),
                next = (channel + channels) % p->channels;
            if (!s->has_weights) {
                transform_weight(weights, p, weight, filter, filters, channel, channels);
                ahead = weights_ahead(p, weight, next ? filter : filter + filters, s->filter_block,
                                      next, steps);
            }
            for (i64 point = 0; point < POINTS; point++)
                for (i64 i = 0; i < panels; i++) {
                    float *sum = s->sums + (i * POINTS + point) * SUM_POINT;
                    float *b = s->inputs + i * s->input_floats +
                               (channel / CHANNELS_AT_ONCE * POINTS + point) * INPUT_POINT;
                    ahead = run_tiles((Tile){.a = weights + point * WEIGHT_POINT,
                                             .a_row = CHANNELS_AT_ONCE,
                                             .a_column = 1,
                                             .b = b,
                                             .b_row = PANEL,
                                             .addend = channel ? sum : NULL,
                                             .addend_row = PANEL,
                                             .c = sum,
                                             .c_row = PANEL,
                                             .depth = channels,
                                             .ahead = ahead},
                                      filters, widths[i]);
                }
            if (s->keeps_weights) weights += POINTS * WEIGHT_POINT;
        }
        for (i64 f = 0; f < filters; f++)
            for (i64 i = 0; i < panels; i++)
                poison += transform_output(
                    s->tensors[3] + (filter + f) * p->out_height * p->out_width,
                    s->sums + i * POINTS * SUM_POINT + f * PANEL, bias ? bias[filter + f] : 0,
                    stretches[i], stretch_counts[i], widths[i]);
    }
    s->has_weights = s->keeps_weights;
    return poison;
}

// Takes the tensors of `convolve`. The transforms would turn an infinity into NaN, so it reports
// any result that is not finite, and the caller then sums directly.
static int convolve_by_tiles(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    Share s = {p, (float *const *)team->tensors, tiling_of(p), 0, p->filters};
    const i64 workers = team->workers, channel_blocks = divide_up(p->channels, CHANNELS_AT_ONCE);
    i64 begin = 0, end = p->images * s.tiles.out_height * s.tiles.out_width;
    if (end >= workers * 2 * PANEL || p->filters < workers * 64) {
        const i64 vectors = divide_up(end, LANES);
        begin = vectors * worker / workers * LANES,
        end = least(end, vectors * (worker + 1) / workers * LANES);
    } else {
        s.lowest_filter = p->filters * worker / workers,
        s.highest_filter = p->filters * (worker + 1) / workers;
    }
    if (begin >= end) return DONE;
    s.filter_block = even_block(s.highest_filter - s.lowest_filter, FILTERS_AT_ONCE, TILE_ROWS);
    s.blocks = divide_up(s.highest_filter - s.lowest_filter, s.filter_block) * channel_blocks;
    s.keeps_weights =
        end - begin > MOST_PANELS * PANEL && s.blocks * POINTS * WEIGHT_POINT <= MOST_WEIGHTS_KEPT;
    s.input_floats = POINTS * channel_blocks * INPUT_POINT;
    const i64 panels = s.keeps_weights ? 1 : MOST_PANELS,
              step = even_block(end - begin, panels * PANEL, LANES);
    const i64 weight_floats = (s.keeps_weights ? s.blocks : 1) * POINTS * WEIGHT_POINT;
    float *room = scratch(panels * (s.input_floats + POINTS * SUM_POINT) + weight_floats +
                          MOST_RUNS(POINTS) * FLOATS_IN(Run));
    if (!room) return OUT_OF_MEMORY;
    s.inputs = carve(&room, panels * s.input_floats),
    s.sums = carve(&room, panels * POINTS * SUM_POINT);
    s.weights = carve(&room, weight_floats), s.runs = (Run *)room;
    vec poison = splat(0);
    for (i64 first = begin; first < end; first += step)
        poison += convolve_panels(&s, first, least(step, end - first));
    return total(poison) == 0 ? DONE : NOT_FINITE;
}

ENTRY_POINT(winograd, convolve_by_tiles)
