// A 3 x 3 convolution of stride one by Winograd's F(2 x 2, 3 x 3): 16 products for four results
// instead of 36. Larger tiles would save more, but in this one a result depends only on its own
// window and the constants are exact, so it rounds much as the direct sum does.

#define POINTS 16
#define CHANNELS_AT_ONCE 64
#define FILTERS_AT_ONCE 48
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

// Writes [channel block][point][channel][tile].
static void transform_input(float *to, const Convolution *tiles, Patches patches, const float *input, i64 count) {
    float windows[POINTS * PANEL] __attribute__((aligned(64)));
    for (i64 channel = 0; channel < tiles->channels; channel++) {
        gather(windows, PANEL, tiles, patches, input, channel, 1);
        float *points = to + channel / CHANNELS_AT_ONCE * POINTS * INPUT_POINT + channel % CHANNELS_AT_ONCE * PANEL;
        for (i64 j = 0; j < count; j += LANES) {
            vec rows[4][4];
            UNROLLED for (int x = 0; x < 4; x++) {
                const float *d = windows + x * PANEL + j;
                vec d0 = load(d), d1 = load(d + 4 * PANEL), d2 = load(d + 8 * PANEL), d3 = load(d + 12 * PANEL);
                rows[0][x] = d0 - d2, rows[1][x] = d1 + d2, rows[2][x] = d2 - d1, rows[3][x] = d1 - d3;
            }
            UNROLLED for (int y = 0; y < 4; y++) {
                float *v = points + 4 * y * INPUT_POINT + j;
                store(v, rows[y][0] - rows[y][2]), store(v + INPUT_POINT, rows[y][1] + rows[y][2]);
                store(v + 2 * INPUT_POINT, rows[y][2] - rows[y][1]), store(v + 3 * INPUT_POINT, rows[y][1] - rows[y][3]);
            }
        }
    }
}

// Writes [point][filter][channel]. For an input's gradient, the weight is the forward one, and
// is read flipped and with its filters and channels exchanged.
static void transform_weight(float *to, const Convolution *p, const float *weight,
                             i64 filter, i64 filters, i64 channel, i64 channels) {
    const int reversed = p->dilation_down < 0;
    const i64 filter_step = reversed ? 9 : 9 * p->channels, channel_step = reversed ? 9 * p->filters : 9;
    const i64 whole = round_up(9, LANES), first_tap = reversed ? 8 : 0, tap_step = reversed ? -1 : 1;
    for (i64 f = 0; f < filters; f++)
        for (i64 c = 0; c < channels; c += LANES) {
            vec taps[16], rows[4][3];
            i64 start = (filter + f) * filter_step + (channel + c) * channel_step;
            // Whole squares are transposed faster, where the weight reaches that far.
            int has_room = start + (LANES - 1) * channel_step + whole <= 9 * p->filters * p->channels;
            read_block((float *)taps, LANES, transposed(floats(weight + start, channel_step)),
                       has_room ? whole : 9, least(LANES, channels - c));
            UNROLLED for (int x = 0; x < 3; x++) {
                const vec *g = taps + first_tap + x * tap_step;
                vec g0 = g[0], g1 = g[3 * tap_step], g2 = g[6 * tap_step];
                rows[0][x] = g0, rows[1][x] = (g0 + g2 + g1) * 0.5f, rows[2][x] = (g0 + g2 - g1) * 0.5f, rows[3][x] = g2;
            }
            UNROLLED for (int y = 0; y < 4; y++) {
                float *u = to + 4 * y * WEIGHT_POINT + f * CHANNELS_AT_ONCE + c;
                vec outer = rows[y][0] + rows[y][2];
                store(u, rows[y][0]), store(u + WEIGHT_POINT, (outer + rows[y][1]) * 0.5f);
                store(u + 2 * WEIGHT_POINT, (outer - rows[y][1]) * 0.5f), store(u + 3 * WEIGHT_POINT, rows[y][2]);
            }
        }
}

// Pixels that lie side by side in the output, and where they start among a panel's results.
typedef struct { i64 result, pixel, length; } Stretch;

static i64 find_stretches(Stretch *found, const Convolution *p, const Convolution *tiles, i64 first, i64 count) {
    i64 stretches = 0;
    for (i64 done = 0, length; done < count; done += length) {
        i64 x = (first + done) % tiles->out_width, row = (first + done) / tiles->out_width;
        i64 image = row / tiles->out_height, top = 2 * (row % tiles->out_height);
        length = least(count - done, tiles->out_width - x);
        for (i64 y = top; y < least(top + 2, p->out_height); y++)
            found[stretches++] = (Stretch){(y - top) * 2 * PANEL + 2 * done,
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
            vec left = rows[y][0] + rows[y][1] + rows[y][2] + bias, right = rows[y][1] - rows[y][2] - rows[y][3] + bias;
            poison += (left + right) * 0;
            store(results + y * 2 * PANEL + 2 * j, SHUFFLE(left, right, ZIP_LOW));
            store(results + y * 2 * PANEL + 2 * j + LANES, SHUFFLE(left, right, ZIP_HIGH));
        }
    }
    for (const Stretch *s = stretches; s < stretches + stretch_count; s++)
        for (i64 x = 0; x < s->length; x += LANES)
            store_part(floats(output + s->pixel, 0), 0, x, s->length - x, load(results + s->result + x));
    return poison;
}

// Takes the tensors of `convolve`. The transforms would turn an infinity into NaN, so it reports
// any result that is not finite, and the caller then sums directly.
static int convolve_by_tiles(Team *team, i64 worker) {
    const Convolution *p = team->plan, tiles = tiling_of(p);
    float *const *tensors = (float *const *)team->tensors;
    const i64 tile_count = p->images * tiles.out_height * tiles.out_width, plane = p->out_height * p->out_width;
    const i64 channel_blocks = divide_up(p->channels, CHANNELS_AT_ONCE), workers = team->workers;
    // Workers share out the tiles if there are enough, and else the filters.
    const int shares_tiles = tile_count >= workers * 2 * PANEL || p->filters < workers * 64;
    const i64 vectors = divide_up(tile_count, LANES);
    const i64 begin = shares_tiles ? vectors * worker / workers * LANES : 0;
    const i64 end = shares_tiles ? least(tile_count, vectors * (worker + 1) / workers * LANES) : tile_count;
    const i64 lowest = shares_tiles ? 0 : p->filters * worker / workers;
    const i64 highest = shares_tiles ? p->filters : p->filters * (worker + 1) / workers;
    if (begin >= end) return DONE;
    const i64 filter_block = even_block(highest - lowest, FILTERS_AT_ONCE, TILE_ROWS);
    const i64 blocks = divide_up(highest - lowest, filter_block) * channel_blocks;
    const int keeps_weights = end - begin > PANEL && blocks * POINTS * WEIGHT_POINT <= MOST_WEIGHTS_KEPT;
    const i64 weight_floats = (keeps_weights ? blocks : 1) * POINTS * WEIGHT_POINT;
    float *room = scratch(POINTS * (channel_blocks * INPUT_POINT + SUM_POINT) + weight_floats
                          + MOST_RUNS(POINTS) * FLOATS_IN(Run));
    if (!room) return OUT_OF_MEMORY;
    float *inputs = carve(&room, POINTS * channel_blocks * INPUT_POINT);
    float *sums = carve(&room, POINTS * SUM_POINT), *all_weights = carve(&room, weight_floats);
    const i64 panel = even_block(end - begin, PANEL, LANES);
    vec poison = splat(0);
    for (i64 first = begin; first < end; first += panel) {
        i64 count = least(panel, end - first);
        transform_input(inputs, &tiles, find_patches(&tiles, (Run *)room, first, count), tensors[0], count);
        Stretch stretches[2 * PANEL];
        i64 stretch_count = find_stretches(stretches, p, &tiles, first, count);
        float *weights = all_weights;
        for (i64 filter = lowest; filter < highest; filter += filter_block) {
            i64 filters = least(filter_block, highest - filter);
            for (i64 channel = 0; channel < p->channels; channel += CHANNELS_AT_ONCE) {
                i64 channels = least(CHANNELS_AT_ONCE, p->channels - channel);
                if (!keeps_weights || first == begin)
                    transform_weight(weights, p, tensors[1], filter, filters, channel, channels);
                for (i64 point = 0; point < POINTS; point++) {
                    float *sum = sums + point * SUM_POINT;
                    run_tiles((Tile){.a = weights + point * WEIGHT_POINT, .a_row = CHANNELS_AT_ONCE, .a_column = 1,
                                     .b = inputs + (channel / CHANNELS_AT_ONCE * POINTS + point) * INPUT_POINT,
                                     .b_row = PANEL, .addend = channel ? sum : NULL, .addend_row = PANEL,
                                     .c = sum, .c_row = PANEL, .depth = channels}, filters, count);
                }
                if (keeps_weights) weights += POINTS * WEIGHT_POINT;
            }
            for (i64 f = 0; f < filters; f++)
                poison += transform_output(tensors[3] + (filter + f) * plane, sums + f * PANEL,
                                           tensors[2] ? tensors[2][filter + f] : 0, stretches, stretch_count, count);
        }
    }
    return total(poison) == 0 ? DONE : NOT_FINITE;
}

ENTRY_POINT(winograd, convolve_by_tiles)
