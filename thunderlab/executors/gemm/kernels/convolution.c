// Two-dimensional f32 convolution as a matmul: the weight, where it is, times panels of
// image patches that are gathered just before use. Pixels are numbered across the whole batch.

#define DEPTH_BLOCK 384
#define FILTER_BLOCK 512
#define PANELS_PER_SUM 4  // of pixels, between two updates of a weight's gradient

// Lanes of one vector of a panel that come from one row of an image, `stride_across` apart.
typedef struct {
    ints taken;
    i64 source;  // of lane 0, from the start of the channel in the first image
    i64 tap, column;
    int32_t kept;  // all ones if an earlier run filled other lanes of this vector
} Run;

typedef struct {
    Run *runs;
    i64 count, lowest, highest;  // and the range of their sources
} Patches;

#define MAX_RUNS(taps) ((taps) * PANEL)
#define FLOATS_IN(type) ((i64)(sizeof(type) / sizeof(float)))

static Patches find_patches(const Convolution *p, Run *runs, i64 first, i64 count) {
    struct {
        i64 image, y, x, lane, length;
    } rows[PANEL];
    i64 row_count = 0, x = first % p->out_width, y = first / p->out_width % p->out_height;
    for (i64 lane = 0, image = first / p->out_width / p->out_height; lane < count; row_count++) {
        i64 length = least(least(p->out_width - x, LANES - lane % LANES), count - lane);
        rows[row_count].image = image, rows[row_count].y = y, rows[row_count].x = x;
        rows[row_count].lane = lane, rows[row_count].length = length;
        lane += length, x += length;
        if (x == p->out_width) x = 0, y++;
        if (y == p->out_height) y = 0, image++;
    }
    Patches found = {runs, 0, INT64_MAX, INT64_MIN};
    const ints lanes = lane_numbers(), steps = lanes * (int32_t)p->stride_across;
    for (i64 down = 0, tap = 0; down < p->taps_down; down++)
        for (i64 across = 0; across < p->taps_across; across++, tap++)
            for (i64 r = 0; r < row_count; r++) {
                int32_t lane = rows[r].lane % LANES, end = lane + rows[r].length;
                i64 top = rows[r].y * p->stride_down - p->pad_down + down * p->dilation_down;
                i64 left = (rows[r].x - lane) * p->stride_across - p->pad_across +
                           across * p->dilation_across;
                ints at = steps + (int32_t)left;
                ints taken = (lanes >= lane) & (lanes < end) & (at >= 0) & (at < (int32_t)p->width);
                if (top < 0 || top >= p->height) taken = (ints){0};
                i64 source =
                    (rows[r].image * p->groups * p->channels * p->height + top) * p->width + left;
                if (lane && runs[found.count - 1].source == source) {
                    runs[found.count - 1].taken |= taken;
                    continue;
                }
                runs[found.count++] = (Run){taken, source, tap, rows[r].lane - lane, lane ? -1 : 0};
                found.lowest = least(found.lowest, source),
                found.highest = most(found.highest, source);
            }
    return found;
}

INLINE void gather_channel(float *to, i64 to_row, Patches patches, const float *channel, i64 stride,
                           const int whole) {
    vec filled = splat(0);
    for (const Run *run = patches.runs; run < patches.runs + patches.count; run++) {
        const float *source = channel + run->source;
        vec x = splat(0);
        if (whole == 1) {
            x = load(source);
        } else if (whole == 2) {
            x = SHUFFLE(load(source), load(source + LANES), EVEN_LANES);
        } else {
            float lanes[LANES];
            for (int i = 0; i < LANES; i++) lanes[i] = run->taken[i] ? source[i * stride] : 0;
            x = load(lanes);
        }
        filled = (vec)(((ints)x & run->taken) | ((ints)filled & run->kept));
        store(to + run->tap * to_row + run->column, filled);
    }
}

// Whether whole vectors can be read for all the patches of a channel without leaving the input.
INLINE int has_margins(const Convolution *p, Patches patches, i64 channel) {
    const i64 plane = p->height * p->width, size = p->images * p->groups * p->channels * plane;
    return channel * plane + patches.lowest >= 0 &&
           channel * plane + patches.highest + p->stride_across * LANES <= size;
}

// Writes a row for each tap of each channel.
static void gather(float *to, i64 to_row, const Convolution *p, Patches patches, const float *input,
                   i64 first_channel, i64 channels) {
    const i64 stride = p->stride_across, taps = p->taps_down * p->taps_across;
    for (i64 channel = first_channel; channel < first_channel + channels;
         channel++, to += taps * to_row) {
        const float *start = input + channel * p->height * p->width;
        int whole = has_margins(p, patches, channel);
        if (whole && stride == 1) gather_channel(to, to_row, patches, start, 1, 1);
        else if (whole && stride == 2) gather_channel(to, to_row, patches, start, 2, 2);
        else gather_channel(to, to_row, patches, start, stride, 0);
    }
}

// The input that `gather` would read for patches that lie `pixels` further on.
static Lookahead patches_ahead(const Convolution *p, Patches patches, const float *input,
                               i64 first_channel, i64 channels, i64 pixels, i64 steps) {
    const i64 plane = p->height * p->width,
              length = patches.highest - patches.lowest + p->stride_across * LANES;
    const float *start =
        input + first_channel * plane + patches.lowest + pixels * p->stride_down * p->stride_across;
    if (length > plane) return (Lookahead){0};
    return look_ahead(floats(start, plane), channels, length, steps);
}

// The filters of `group` by the pixels from `pixel` to the end of its image.
INLINE Matrix output_from(const Convolution *p, const float *output, i64 group, i64 pixel) {
    i64 plane = p->out_height * p->out_width;
    return floats(output + (pixel / plane * p->groups + group) * p->filters * plane + pixel % plane,
                  plane);
}

// The tensors are the input, the weight, the bias or NULL, and the output.
static int convolve(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    float *const *tensors = (float *const *)team->tensors;
    const float *input = tensors[0], *weight = tensors[1], *bias = tensors[2], *output = tensors[3];
    const i64 taps = p->taps_down * p->taps_across, plane = p->out_height * p->out_width;
    const i64 pixels = p->images * plane, panels = divide_up(pixels, PANEL),
              workers = team->workers;
    const i64 channel_block = even_block(p->channels, most(1, DEPTH_BLOCK / taps), 1);
    // With too few panels to share out evenly, the workers share the filters too.
    const i64 shares =
        p->groups * panels >= 8 * workers ? 1 : least(workers, divide_up(p->filters, 48));
    const i64 filter_block =
        even_block(p->filters, least(FILTER_BLOCK, divide_up(p->filters, shares)), 1);
    const i64 parts = divide_up(p->filters, filter_block), tasks = p->groups * parts * panels;
    float *room = scratch((channel_block * taps + 2 * filter_block) * PANEL +
                          MAX_RUNS(taps) * FLOATS_IN(Run));
    if (!room) return OUT_OF_MEMORY;
    float *packed = carve(&room, channel_block * taps * PANEL);
    float *sums = carve(&room, filter_block * PANEL), *biases = carve(&room, filter_block * PANEL);
    for (i64 task = tasks * worker / workers, spread = -1; task < tasks * (worker + 1) / workers;
         task++) {
        i64 group = task / panels / parts, filter = task / panels % parts * filter_block;
        i64 filters = least(filter_block, p->filters - filter);
        if (bias && spread != task / panels) {
            spread = task / panels;
            for (i64 i = 0; i < filters * PANEL; i += LANES)
                store(biases + i, splat(bias[group * p->filters + filter + i / PANEL]));
        }
        i64 first = task % panels * PANEL, count = least(PANEL, pixels - first);
        Patches patches = find_patches(p, (Run *)room, first, count);
        int direct = count % LANES == 0 && first % plane + count <= plane;
        for (i64 channel = 0; channel < p->channels; channel += channel_block) {
            i64 channels = least(channel_block, p->channels - channel);
            gather(packed, PANEL, p, patches, input, group * p->channels + channel, channels);
            Tile t = {.a = weight + ((group * p->filters + filter) * p->channels + channel) * taps,
                      .a_row = p->channels * taps,
                      .a_column = 1,
                      .b = packed,
                      .b_row = PANEL,
                      .addend = channel ? sums
                                : bias  ? biases
                                        : NULL,
                      .addend_row = PANEL,
                      .c = sums,
                      .c_row = PANEL,
                      .depth = channels * taps};
            i64 next = (channel + channels) % p->channels;
            t.ahead = patches_ahead(p, patches, input, group * p->channels + next,
                                    least(channel_block, p->channels - next), next ? 0 : PANEL,
                                    divide_up(filters, TILE_ROWS) * t.depth);
            if (direct && !next) {
                t.c = (float *)address(output_from(p, output, group, first), filter, 0);
                t.c_row = plane, t.c_is_cold = 1;
            }
            run_tiles(t, filters, count);
        }
        for (i64 done = 0, length; !direct && done < count; done += length) {
            length = least(count - done, plane - (first + done) % plane);
            write_block(from(output_from(p, output, group, first + done), filter, 0), sums + done,
                        PANEL, filters, length);
        }
    }
    return DONE;
}

ENTRY_POINT(convolution, convolve)

// The gradient of the weights that read `channels` channels of a group, from `channel` on.
static int sum_weight_gradient(const Convolution *p, float *const *tensors, i64 group, i64 channel,
                               i64 channels) {
    const i64 taps = p->taps_down * p->taps_across, plane = p->out_height * p->out_width,
              pixels = p->images * plane;
    const i64 block = PANELS_PER_SUM * PANEL, patch_row = block + LANES,
              row = round_up(p->filters, LANES) + LANES;
    const i64 channel_block = even_block(channels, most(1, DEPTH_BLOCK / 2 / taps), 1);
    float *sums = scratch((channels * taps + block) * row + channel_block * taps * patch_row +
                          PANELS_PER_SUM * MAX_RUNS(taps) * FLOATS_IN(Run));
    if (!sums) return OUT_OF_MEMORY;
    float *grads = sums + channels * taps * row, *packed = grads + block * row;
    Run *runs = (Run *)(packed + channel_block * taps * patch_row);
    for (i64 first = 0; first < pixels; first += block) {
        i64 count = least(block, pixels - first);
        for (i64 done = 0, length; done < count; done += length) {
            length = least(count - done, plane - (first + done) % plane);
            read_block(grads + done * row, row,
                       transposed(output_from(p, tensors[1], group, first + done)), length,
                       p->filters);
        }
        Patches patches[PANELS_PER_SUM];
        for (i64 i = 0; i * PANEL < count; i++)
            patches[i] = find_patches(p, runs + i * MAX_RUNS(taps), first + i * PANEL,
                                      least(PANEL, count - i * PANEL));
        for (i64 c = 0; c < channels; c += channel_block) {
            i64 now = least(channel_block, channels - c);
            for (i64 i = 0; i * PANEL < count; i++)
                gather(packed + i * PANEL, patch_row, p, patches[i], tensors[0],
                       group * p->channels + channel + c, now);
            float *these = sums + c * taps * row;
            run_tiles((Tile){.a = packed,
                             .a_row = patch_row,
                             .a_column = 1,
                             .b = grads,
                             .b_row = row,
                             .addend = first ? these : NULL,
                             .addend_row = row,
                             .c = these,
                             .c_row = row,
                             .depth = count},
                      now * taps, p->filters);
        }
    }
    Matrix weight = floats(tensors[2] + (group * p->filters * p->channels + channel) * taps,
                           p->channels * taps);
    write_block(transposed(weight), sums, row, channels * taps, p->filters);
    return DONE;
}

// The tensors are the input, the output's gradient and the weight's. Workers share out channels.
static int sum_all_weight_gradients(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    const i64 sums = p->channels * p->taps_down * p->taps_across * p->filters;
    // Enough parts for every worker, and for each part's sums to stay near the L2 cache's size.
    const i64 wanted =
        most(divide_up(team->workers, p->groups), round_up(sums >> 18, team->workers));
    const i64 share = divide_up(p->channels, wanted), parts = divide_up(p->channels, share);
    for (i64 task; (task = take_tasks(team, 1)) < p->groups * parts;) {
        i64 channel = task % parts * share, channels = least(share, p->channels - channel);
        if (sum_weight_gradient(p, (float *const *)team->tensors, task / parts, channel, channels))
            return OUT_OF_MEMORY;
    }
    return DONE;
}

ENTRY_POINT(convolution_weight_gradient, sum_all_weight_gradients)
