// The weight's gradient by the transposes of the transforms in winograd.c.

#define GRADIENT_POINT (PANEL * PANEL + LANES)
#define WEIGHT_SUM_POINT (CHANNELS_AT_ONCE * PANEL + LANES)

// The transpose of `transform_output`, for up to PANEL filters. Writes [point][tile][filter].
static void transform_gradient(float *to, float *staged, const Convolution *p, const float *grad,
                               i64 filters, const Stretch *stretches, i64 stretch_count,
                               i64 count) {
    if (p->out_height % 2 || p->out_width % 2) memset(staged, 0, 4 * 4 * PANEL * PANEL);
    for (const Stretch *s = stretches; s < stretches + stretch_count; s++)
        read_block(staged + s->result * PANEL, PANEL,
                   transposed(floats(grad + s->pixel, p->out_height * p->out_width)), s->length,
                   filters);
    for (i64 tile = 0; tile < count; tile++)
        for (i64 f = 0; f < filters; f += LANES) {
            vec rows[4][2];
            UNROLLED for (int x = 0; x < 2; x++) {
                const float *pixel = staged + (2 * tile + x) * PANEL + f;
                vec upper = load(pixel), lower = load(pixel + 2 * PANEL * PANEL);
                rows[0][x] = upper, rows[1][x] = upper + lower, rows[2][x] = upper - lower,
                rows[3][x] = -lower;
            }
            UNROLLED for (int y = 0; y < 4; y++) {
                float *m = to + 4 * y * GRADIENT_POINT + tile * PANEL + f;
                store(m, rows[y][0]);
                store(m + GRADIENT_POINT, rows[y][0] + rows[y][1]);
                store(m + 2 * GRADIENT_POINT, rows[y][0] - rows[y][1]);
                store(m + 3 * GRADIENT_POINT, -rows[y][1]);
            }
        }
}

// The transpose of `transform_weight`. Writes [channel][tap][filter], and returns as
// `transform_output`.
static vec transform_weight_sums(float *to, const float *sums, i64 channels, i64 filters) {
    vec poison = splat(0);
    for (i64 c = 0; c < channels; c++)
        for (i64 f = 0; f < filters; f += LANES) {
            vec rows[3][4];
            UNROLLED for (int x = 0; x < 4; x++) {
                const float *u = sums + x * WEIGHT_SUM_POINT + c * PANEL + f;
                vec u1 = load(u + 4 * WEIGHT_SUM_POINT) * 0.5f,
                    u2 = load(u + 8 * WEIGHT_SUM_POINT) * 0.5f;
                rows[0][x] = load(u) + (u1 + u2), rows[1][x] = u1 - u2,
                rows[2][x] = load(u + 12 * WEIGHT_SUM_POINT) + (u1 + u2);
            }
            UNROLLED for (int y = 0; y < 3; y++) {
                float *g = to + (9 * c + 3 * y) * PANEL + f;
                vec inner = (rows[y][1] + rows[y][2]) * 0.5f, left = rows[y][0] + inner,
                    right = rows[y][3] + inner;
                store(g, left);
                store(g + PANEL, (rows[y][1] - rows[y][2]) * 0.5f);
                store(g + 2 * PANEL, right);
                poison += (left + right) * 0;
            }
        }
    return poison;
}

// Takes the tensors of `sum_all_weight_gradients`, and ends as `convolve_by_tiles` does.
static int sum_weight_gradients_by_tiles(Team *team, i64 worker) {
    const Convolution *p = team->plan, tiles = tiling_of(p);
    float *const *tensors = (float *const *)team->tensors;
    const i64 tile_count = p->images * tiles.out_height * tiles.out_width,
              plane = p->out_height * p->out_width;
    const i64 filter_blocks = divide_up(p->filters, PANEL);
    const i64 parts =
        divide_up(round_up(divide_up(p->channels, CHANNELS_AT_ONCE) * filter_blocks, team->workers),
                  filter_blocks);
    const i64 share = divide_up(p->channels, parts);
    float *room = scratch(POINTS * (INPUT_POINT + GRADIENT_POINT + WEIGHT_SUM_POINT) +
                          4 * PANEL * PANEL + MOST_RUNS(POINTS) * FLOATS_IN(Run));
    if (!room) return OUT_OF_MEMORY;
    float *inputs = carve(&room, POINTS * INPUT_POINT),
          *grads = carve(&room, POINTS * GRADIENT_POINT);
    float *sums = carve(&room, POINTS * WEIGHT_SUM_POINT),
          *staged = carve(&room, 4 * PANEL * PANEL);
    vec poison = splat(0);
    for (i64 task; (task = take_tasks(team, 1)) < divide_up(p->channels, share) * filter_blocks;) {
        i64 channel = task / filter_blocks * share, channels = least(share, p->channels - channel);
        i64 filter = task % filter_blocks * PANEL, filters = least(PANEL, p->filters - filter);
        for (i64 first = 0; first < tile_count; first += PANEL) {
            i64 count = least(PANEL, tile_count - first),
                steps = POINTS * divide_up(channels, TILE_ROWS) * count;
            Stretch stretches[2 * PANEL];
            i64 stretch_count = find_stretches(stretches, p, &tiles, first, count);
            transform_gradient(grads, staged, p, tensors[1] + filter * plane, filters, stretches,
                               stretch_count, count);
            Patches patches = find_patches(&tiles, (Run *)room, first, count);
            transform_input(inputs, &tiles, patches, tensors[0], channel, channels, count);
            Lookahead ahead =
                patches_ahead(&tiles, patches, tensors[0], channel, channels, PANEL, steps / 2);
            for (i64 point = 0; point < POINTS; point++) {
                float *sum = sums + point * WEIGHT_SUM_POINT;
                if (point == POINTS / 2)
                    ahead = look_ahead(
                        floats(tensors[1] + filter * plane + stretches[stretch_count - 1].pixel,
                               plane),
                        filters, least(plane, 5 * PANEL), steps / 2);
                ahead = run_tiles((Tile){.a = inputs + point * INPUT_POINT,
                                         .a_row = PANEL,
                                         .a_column = 1,
                                         .b = grads + point * GRADIENT_POINT,
                                         .b_row = PANEL,
                                         .addend = first ? sum : NULL,
                                         .addend_row = PANEL,
                                         .c = sum,
                                         .c_row = PANEL,
                                         .depth = count,
                                         .ahead = ahead},
                                  channels, filters);
            }
        }
        poison += transform_weight_sums(inputs, sums, channels, filters);
        write_block(transposed(from(floats(tensors[2], 9 * p->channels), filter, 9 * channel)),
                    inputs, PANEL, 9 * channels, filters);
    }
    return total(poison) == 0 ? DONE : NOT_FINITE;
}

ENTRY_POINT(winograd_weight_gradient, sum_weight_gradients_by_tiles)
