// Two-dimensional f32 convolution as a matmul: the weight, where it is, times panels of
// image patches that are gathered just before use. Pixels are numbered across the whole batch.

#define DEPTH_BLOCK 384
#define FILTER_BLOCK 512
#define PIXEL_BLOCK 192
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

// Writes rows `first` to `end` of one group's patches, from an input whose channels lie side by
// side. The rows are in the order of the weight's memory.
static void gather_channels_last(float *to, const Convolution *p, const float *input, i64 pixel,
                                 i64 count, i64 first, i64 end) {
    const i64 taps = p->taps_down * p->taps_across, step = p->groups * p->channels;
    const i64 tap_rows = p->weight_channels_last ? p->channels : 1;
    const i64 channel_rows = p->weight_channels_last ? 1 : taps;
    for (i64 lane = 0; lane < count; lane += LANES) {
        i64 image[LANES], top[LANES], left[LANES];
        for (uint64_t i = 0, at = pixel + lane; i < LANES; i++, at++) {
            left[i] = at % p->out_width * p->stride_across - p->pad_across;
            top[i] = at / p->out_width % p->out_height * p->stride_down - p->pad_down;
            image[i] = at / p->out_width / p->out_height;
        }
        for (i64 tap = 0; tap < taps; tap++) {
            const i64 row = tap * tap_rows - first;
            const i64 low = divide_up(most(-row, 0), channel_rows);
            const i64 high =
                least(divide_up(most(end - first - row, 0), channel_rows), p->channels);
            if (low >= high) continue;
            const i64 down = tap / p->taps_across * p->dilation_down;
            const i64 across = tap % p->taps_across * p->dilation_across;
            const float *sources[LANES];
            for (int i = 0; i < LANES; i++) {
                const i64 y = top[i] + down, x = left[i] + across;
                const int is_inside =
                    lane + i < count && y >= 0 && y < p->height && x >= 0 && x < p->width;
                sources[i] =
                    is_inside ? input + ((image[i] * p->height + y) * p->width + x) * step : NULL;
            }
            for (i64 c = low; c < high; c += LANES) {
                vec square[LANES];
                for (int i = 0; i < LANES; i++)
                    square[i] =
                        sources[i] ? load_part(floats(sources[i], 0), 0, c, high - c) : splat(0);
                float *corner = to + (row + c * channel_rows) * PANEL + lane;
                if (high - c >= LANES) {
                    transpose_square(corner, channel_rows * PANEL, (float *)square, LANES);
                    continue;
                }
                transpose_square((float *)square, LANES, (float *)square, LANES);
                for (i64 i = 0; i < high - c; i++)
                    store(corner + i * channel_rows * PANEL, square[i]);
            }
        }
    }
}

// The input that `gather` would read for `panels` of patches that lie `pixels` further on.
static Lookahead patches_ahead(const Convolution *p, const Patches *patches, i64 panels,
                               const float *channel, i64 channels, i64 pixels, i64 tiles) {
    const i64 plane = p->height * p->width, lowest = patches[0].lowest;
    const i64 length = patches[panels - 1].highest - lowest + p->stride_across * LANES;
    if (length > plane) return (Lookahead){0};
    const float *start = channel + lowest + pixels * p->stride_down * p->stride_across;
    return look_ahead(floats(start, plane), channels, length, tiles);
}

// The filters of `group` by the pixels from `pixel` to the end of its image.
INLINE Matrix output_from(const Convolution *p, const float *output, i64 group, i64 pixel) {
    i64 plane = p->out_height * p->out_width;
    return floats(output + (pixel / plane * p->groups + group) * p->filters * plane + pixel % plane,
                  plane);
}

// A task: some filters of one group, by some pixels.
typedef struct {
    i64 group, filter, filters, pixel, pixels;
    float *packed, *sums;  // a panel after another; a row of SUMS_ROW for each filter
} Block;

#define SUMS_ROW (PIXEL_BLOCK + LANES)

// Whether tiles can write the panel of `count` pixels from `pixel` on straight to the output.
INLINE int is_direct(const Convolution *p, i64 pixel, i64 count) {
    const i64 plane = p->out_height * p->out_width;
    return count % LANES == 0 && pixel % plane + count <= plane;
}

// The pixels of a block that lie in one image, and where its first filter's results go.
typedef struct {
    Matrix output;
    i64 first, count;
} Segment;

static i64 find_segments(Segment *segments, const Convolution *p, const float *output,
                         const Block *b) {
    const i64 plane = p->out_height * p->out_width;
    i64 count = 0;
    for (i64 done = 0; done < b->pixels; done += segments[count++].count) {
        const Matrix start = from(output_from(p, output, b->group, b->pixel + done), b->filter, 0);
        segments[count] =
            (Segment){start, done, least(b->pixels - done, plane - (b->pixel + done) % plane)};
    }
    return count;
}

// Adds the products of `channels` packed channels to the sums, a band of filters at a time. After
// the last channel they go to the output, unless that is channels-last.
static void multiply_patches(const Convolution *p, float *const *tensors, const Block *b,
                             i64 channel, i64 channels, Lookahead input) {
    const i64 taps = p->taps_down * p->taps_across, panels = divide_up(b->pixels, PANEL);
    const i64 first_filter = b->group * p->filters + b->filter;
    const Matrix weight =
        from(floats(tensors[1], p->channels * taps), first_filter, channel * taps);
    const Epilogue epilogue = {&p->epilogue, (char *const *)tensors + 3};
    const int is_last = channel + channels == p->channels && !p->channels_last;
    Segment segments[PIXEL_BLOCK];
    const i64 images = is_last ? find_segments(segments, p, tensors[3], b) : 0;
    Matrix direct[PIXEL_BLOCK / PANEL] = {0};
    int all_direct = 1;
    for (i64 j = 0; is_last && j < b->pixels; j += PANEL)
        if (is_direct(p, b->pixel + j, least(PANEL, b->pixels - j)))
            direct[j / PANEL] =
                from(output_from(p, tensors[3], b->group, b->pixel + j), b->filter, 0);
        else all_direct = 0;
    float biases[TILE_ROWS * PANEL] __attribute__((aligned(LINE)));
    Lookahead ahead[3 + MAX_EPILOGUE_STREAMS] = {input};
    Tile t = {.a_row = weight.row,
              .a_column = 1,
              .b_row = PANEL,
              .depth = channels * taps,
              .ahead = ahead};
    for (i64 i = 0, height; i < b->filters; i += height) {
        height = tile_height(b->filters - i);
        const i64 next = i + height, next_height = tile_height(b->filters - next);
        ahead[1] = look_ahead(from(weight, next, 0), next_height, t.depth, panels),
        t.lookaheads = 2;
        if (is_last) {
            const Matrix output = from(segments[0].output, next, 0);
            ahead[t.lookaheads++] = look_ahead(output, next_height, segments[0].count, panels);
            look_ahead_for(&t, epilogue, output, next_height, segments[0].count, panels);
        }
        const int starts_with_bias = !channel && tensors[2];
        for (i64 at = 0; starts_with_bias && at < height * PANEL; at += LANES)
            store(biases + at, splat(tensors[2][first_filter + i + at / PANEL]));
        float *const sums = b->sums + (channel || !is_last ? i * SUMS_ROW : 0);
        t.a = (float *)address(weight, i, 0);
        for (i64 j = 0; j < b->pixels; j += PANEL) {
            const Matrix c =
                is_last && all_direct ? from(direct[j / PANEL], i, 0) : floats(sums + j, SUMS_ROW);
            t.b = b->packed + j * t.depth, t.c = (float *)c.data, t.c_row = c.row;
            t.addend = channel ? sums + j : starts_with_bias ? biases : NULL;
            t.addend_row = channel ? SUMS_ROW : PANEL;
            run_tile(&t, height, least(PANEL, b->pixels - j));
        }
        for (const Segment *s = segments; s < segments + images; s++) {
            const Matrix output = from(s->output, i, 0);
            if (!all_direct) write_block(output, sums + s->first, SUMS_ROW, height, s->count);
            run_epilogue(epilogue, output, height, s->count);
        }
    }
}

static void convolve_channels_last(const Convolution *p, float *const *tensors, const Block *b,
                                   i64 channel_block) {
    const i64 taps = p->taps_down * p->taps_across;
    const Matrix output = from(floats(tensors[3], p->groups * p->filters), b->pixel,
                               b->group * p->filters + b->filter);
    for (i64 channel = 0; channel < p->channels; channel += channel_block) {
        const i64 channels = least(channel_block, p->channels - channel);
        for (i64 j = 0; j < b->pixels; j += PANEL)
            gather_channels_last(b->packed + j * channels * taps, p,
                                 tensors[0] + b->group * p->channels, b->pixel + j,
                                 least(PANEL, b->pixels - j), channel * taps,
                                 (channel + channels) * taps);
        const i64 filters = channel + channels == p->channels ? b->filters : 0;
        multiply_patches(p, tensors, b, channel, channels,
                         look_ahead(output, b->pixels, filters, tiles_in(b->filters, b->pixels)));
    }
    const Epilogue epilogue = {&p->epilogue, (char *const *)tensors + 3};
    for (i64 j = 0; j < b->pixels; j += LANES) {
        const i64 pixels = least(LANES, b->pixels - j);
        write_block(transposed(from(output, j, 0)), b->sums + j, SUMS_ROW, b->filters, pixels);
        run_epilogue(epilogue, from(output, j, 0), pixels, b->filters);
    }
}

// The tensors are the input, the weight, the bias or NULL, the output, and the epilogue's.
static int convolve(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 taps = p->taps_down * p->taps_across, workers = team->workers;
    const i64 pixels = p->images * p->out_height * p->out_width;
    const i64 channel_block = even_block(p->channels, most(1, DEPTH_BLOCK / taps), 1);
    // A large weight is read again for each block of pixels. Else the blocks may be as small as it
    // takes to share them out evenly. With too few of them, the workers share the filters too.
    i64 limit = least(PIXEL_BLOCK, cache_floats() / 4 / (channel_block * taps));
    if (p->filters * p->channels * taps < cache_floats() / 4)
        limit = least(limit, p->groups * pixels / (8 * workers));
    const i64 pixel_block = even_block(pixels, most(limit / PANEL, 1) * PANEL, PANEL);
    const i64 blocks = divide_up(pixels, pixel_block), panels = pixel_block / PANEL;
    const i64 shares =
        p->groups * blocks >= 8 * workers ? 1 : least(workers, divide_up(p->filters, 48));
    const i64 parts = round_up(divide_up(p->filters, FILTER_BLOCK), shares);
    const i64 filter_block = divide_up(p->filters, parts);
    float *room = scratch(channel_block * taps * pixel_block + (filter_block + 1) * SUMS_ROW +
                          panels * MAX_RUNS(taps) * FLOATS_IN(Run));
    if (!room) return OUT_OF_MEMORY;
    Block b = {.packed = carve(&room, channel_block * taps * pixel_block)};
    b.sums = carve(&room, (filter_block + 1) * SUMS_ROW);
    for (i64 task; (task = take_task(team, worker, 0, p->groups * parts * blocks)) >= 0;) {
        b.group = task / blocks / parts;
        b.filter = task / blocks % parts * filter_block, b.pixel = task % blocks * pixel_block;
        b.filters = least(filter_block, p->filters - b.filter);
        b.pixels = least(pixel_block, pixels - b.pixel);
        if (b.filters <= 0) continue;
        if (p->channels_last) {
            convolve_channels_last(p, tensors, &b, channel_block);
            continue;
        }
        Patches patches[PIXEL_BLOCK / PANEL];
        i64 count = 0;
        for (Run *runs = (Run *)room; count * PANEL < b.pixels; runs += patches[count++].count)
            patches[count] = find_patches(p, runs, b.pixel + count * PANEL,
                                          least(PANEL, b.pixels - count * PANEL));
        for (i64 channel = 0; channel < p->channels; channel += channel_block) {
            const i64 channels = least(channel_block, p->channels - channel);
            const i64 first = b.group * p->channels, next = (channel + channels) % p->channels;
            for (i64 i = 0; i < count; i++)
                gather(b.packed + i * channels * taps * PANEL, PANEL, p, patches[i], tensors[0],
                       first + channel, channels);
            const Lookahead input = patches_ahead(
                p, patches, count, tensors[0] + (first + next) * p->height * p->width,
                least(channel_block, p->channels - next), next ? 0 : pixel_block,
                tiles_in(b.filters, b.pixels));
            multiply_patches(p, tensors, &b, channel, channels, input);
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
            const Tile t = {.a = packed,
                            .a_row = patch_row,
                            .a_column = 1,
                            .b = grads,
                            .b_row = row,
                            .addend = first ? these : NULL,
                            .addend_row = row,
                            .c = these,
                            .c_row = row,
                            .depth = count};
            run_tiles(&t, now * taps, p->filters);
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
    for (i64 task; (task = take_task(team, worker, 0, p->groups * parts)) >= 0;) {
        i64 channel = task % parts * share, channels = least(share, p->channels - channel);
        if (sum_weight_gradient(p, (float *const *)team->tensors, task / parts, channel, channels))
            return OUT_OF_MEMORY;
    }
    return DONE;
}

ENTRY_POINT(convolution_weight_gradient, sum_all_weight_gradients)
