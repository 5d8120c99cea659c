// A convolution with one filter for each channel, and its weight's gradient. A vector holds one
// pixel of LANES channels, so either memory format, and any stride or width, fills it.

#define CHAINS 4
#define BAND_PIXELS 768  // of the padded input, so that a band stays near the nearest cache
#define SIDE_BY_SIDE 8   // pixels of the output
#define TASK_CHANNELS 64

// A row for each pixel of an image, and a column for each channel from `channel` on.
INLINE Matrix pixels_of(const Convolution *p, const float *tensor, i64 plane, i64 image,
                        i64 channel) {
    const float *start = tensor + image * p->groups * plane;
    return from(p->channels_last ? floats(start, p->groups) : transposed(floats(start, plane)), 0,
                channel);
}

// Of the part of the padded input that is read.
INLINE i64 padded_width(const Convolution *p) {
    return (p->out_width - 1) * p->stride_across + (p->taps_across - 1) * p->dilation_across + 1;
}

INLINE i64 rows_read(const Convolution *p, i64 out_rows) {
    return (out_rows - 1) * p->stride_down + (p->taps_down - 1) * p->dilation_down + 1;
}

INLINE i64 band_height(const Convolution *p) {
    return even_block(p->out_height,
                      most(BAND_PIXELS / padded_width(p) / p->stride_down, p->taps_down), 1);
}

// The vectors that `load_band` needs. The last pixels side by side reach beyond the band.
INLINE i64 band_size(const Convolution *p, i64 out_rows) {
    return rows_read(p, out_rows) * (padded_width(p) + p->width) + SIDE_BY_SIDE * p->stride_across;
}

// Writes the padded rows that `out_rows` rows of results read, from row `out_top` on.
static void load_band(vec *band, const Convolution *p, Matrix image, i64 channels, i64 out_top,
                      i64 out_rows) {
    const i64 rows = rows_read(p, out_rows), top = out_top * p->stride_down - p->pad_down;
    const i64 width = padded_width(p), size = rows * width + SIDE_BY_SIDE * p->stride_across;
    const i64 first = most(top, 0), count = least(top + rows, p->height) - first;
    const i64 left = most(-p->pad_across, 0),
              length = least(p->width, width - p->pad_across) - left;
    memset(band, 0, size * sizeof(vec));
    if (count <= 0 || length <= 0) return;
    image = from(image, first * p->width, 0);
    if (!p->channels_last) {  // Row by row, a narrow image would fill few of a transpose's lanes.
        read_block((float *)(band + size), LANES, image, count * p->width, channels);
        image = floats((float *)(band + size), LANES), channels = LANES;
    }
    for (i64 y = 0; y < count; y++)
        read_block((float *)(band + (first + y - top) * width + left + p->pad_across), LANES,
                   from(image, y * p->width + left, 0), length, channels);
}

// The input of the band at `channel`, or of the next band if the channels have ended.
static Lookahead band_ahead(const Convolution *p, const float *input, i64 image, i64 out_top,
                            i64 channel, i64 turns) {
    if (channel >= p->groups) channel = 0, out_top += band_height(p);
    if (out_top >= p->out_height) out_top = 0, image++;
    const i64 top = most(out_top * p->stride_down - p->pad_down, 0);
    const i64 rows = image < p->images ? least(rows_read(p, band_height(p)), p->height - top) : 0;
    const Matrix pixels = pixels_of(p, input, p->height * p->width, image, channel);
    return look_ahead(from(pixels, top * p->width, 0), rows * p->width,
                      least(LANES, p->groups - channel), turns);
}

// Each row of `results` may spill into the next, which is written after it.
INLINE void filter_band(vec *results, const Convolution *p, const vec *band, const vec *weights,
                        vec bias, i64 out_rows, Lookahead *ahead, const i64 stride,
                        const int pixels) {
    const i64 width = padded_width(p), across = p->dilation_across, down = p->dilation_down * width;
    for (i64 y = 0; y < out_rows; y++, results += p->out_width, band += p->stride_down * width)
        for (i64 x = 0; x < p->out_width; x += pixels) {
            vec sums[SIDE_BY_SIDE];
            UNROLLED for (int i = 0; i < pixels; i++) sums[i] = bias;
            const vec *weight = weights, *row = band + x * stride;
            for (i64 rows = p->taps_down; rows > 0; rows--, row += down) {
                for (i64 fetches = ahead ? take_shares(ahead, 2) : 0; fetches > 0; fetches--)
                    fetch_line(ahead);
                for (const vec *pixel = row, *end = weight + p->taps_across; weight < end;
                     weight++, pixel += across)
                    UNROLLED for (int i = 0; i < pixels; i++) sums[i] +=
                        *weight * pixel[i * stride];
            }
            UNROLLED for (int i = 0; i < pixels; i++) results[x + i] = sums[i];
        }
}

// Negative dilations as positive ones, for taps in the opposite order.
static Convolution unflipped(Convolution p) {
    if (p.dilation_across > 0) return p;
    p.dilation_down = -p.dilation_down, p.dilation_across = -p.dilation_across;
    p.pad_down += (p.taps_down - 1) * p.dilation_down;
    p.pad_across += (p.taps_across - 1) * p.dilation_across;
    return p;
}

// The tensors are the input, the weight, the bias or NULL, the output, and the epilogue's.
static int filter_channels(Team *team, i64 worker) {
    const Convolution plan = unflipped(*(const Convolution *)team->plan), *p = &plan;
    const int is_flipped = ((const Convolution *)team->plan)->dilation_across < 0;
    float *const *tensors = (float *const *)team->tensors;
    const Epilogue epilogue = {&p->epilogue, team->tensors + 3};
    const i64 taps = p->taps_down * p->taps_across, plane = p->out_height * p->out_width;
    const i64 band_rows = band_height(p), bands = divide_up(p->out_height, band_rows);
    const i64 parts = divide_up(p->groups, TASK_CHANNELS),
              results_size = band_rows * p->out_width + SIDE_BY_SIDE;
    const int by_sevens = round_up(p->out_width, 7) < round_up(p->out_width, SIDE_BY_SIDE);
    // The CPU fetches planes by itself, but not one line of each pixel of a large image.
    const int is_scattered =
        p->channels_last && p->height * p->width * p->groups > cache_floats() / 4;
    vec *weights = (vec *)scratch((taps + results_size + band_size(p, band_rows)) * LANES);
    if (!weights) return OUT_OF_MEMORY;
    vec *results = weights + taps, *band = results + results_size;
    for (i64 task; (task = take_task(team, worker, 0, p->images * bands * parts)) >= 0;) {
        const i64 image = task / parts / bands, top = task / parts % bands * band_rows;
        const i64 first = task % parts * TASK_CHANNELS,
                  end = least(first + TASK_CHANNELS, p->groups);
        const i64 rows = least(band_rows, p->out_height - top), pixels = rows * p->out_width;
        const Matrix output =
            from(pixels_of(p, tensors[3], plane, image, 0), top * p->out_width, 0);
        for (i64 channel = first; channel < end; channel += LANES) {
            const i64 channels = least(LANES, end - channel);
            read_block((float *)(is_flipped ? weights + taps - 1 : weights),
                       is_flipped ? -LANES : LANES,
                       transposed(floats(tensors[1] + channel * taps, taps)), taps, channels);
            const vec bias =
                tensors[2] ? load_part(floats(tensors[2], 0), 0, channel, channels) : splat(0);
            load_band(band, p, pixels_of(p, tensors[0], p->height * p->width, image, channel),
                      channels, top, rows);
            const i64 turns = rows * divide_up(p->out_width, SIDE_BY_SIDE) * p->taps_down;
            Lookahead both[] = {look_ahead(from(output, 0, channel), pixels, channels, turns),
                                band_ahead(p, tensors[0], image, top, channel + LANES, turns)};
            Lookahead *ahead = is_scattered ? both : NULL;
            if (p->stride_across != 1)
                filter_band(results, p, band, weights, bias, rows, ahead, p->stride_across, 7);
            else if (by_sevens) filter_band(results, p, band, weights, bias, rows, ahead, 1, 7);
            else filter_band(results, p, band, weights, bias, rows, ahead, 1, SIDE_BY_SIDE);
            write_block(from(output, 0, channel), (float *)results, LANES, pixels, channels);
            if (!p->channels_last)
                run_epilogue(epilogue, transposed(from(output, 0, channel)), channels, pixels);
        }
        if (p->channels_last) run_epilogue(epilogue, from(output, 0, first), pixels, end - first);
    }
    return DONE;
}

ENTRY_POINT(depthwise, filter_channels)

static void add_band(vec *sums, const Convolution *p, const vec *band, const vec *grads,
                     i64 out_rows) {
    const i64 stride = p->stride_across, width = p->out_width,
              row_step = p->stride_down * padded_width(p);
    for (i64 down = 0; down < p->taps_down; down++)
        for (i64 across = 0; across < p->taps_across; across++, sums++) {
            const vec *pixel =
                band + down * p->dilation_down * padded_width(p) + across * p->dilation_across;
            vec chains[CHAINS], rest = splat(0);
            UNROLLED for (int i = 0; i < CHAINS; i++) chains[i] = splat(0);
            for (const vec *grad = grads; grad < grads + out_rows * width;
                 grad += width, pixel += row_step) {
                i64 x = 0;
                for (; x + CHAINS <= width; x += CHAINS)
                    UNROLLED for (int i = 0; i < CHAINS; i++)
                        chains[i] += grad[x + i] * pixel[(x + i) * stride];
                for (; x < width; x++) rest += grad[x] * pixel[x * stride];
            }
            UNROLLED for (int i = 0; i < CHAINS; i++) rest += chains[i];
            *sums += rest;
        }
}

// The tensors are the input, the output's gradient and the weight's.
static int sum_channel_gradients(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 taps = p->taps_down * p->taps_across;
    const i64 band_rows = band_height(p);
    vec *sums = (vec *)scratch((taps + band_rows * p->out_width + band_size(p, band_rows)) * LANES);
    if (!sums) return OUT_OF_MEMORY;
    vec *grads = sums + taps, *band = grads + band_rows * p->out_width;
    for (i64 task; (task = take_task(team, worker, 0, divide_up(p->groups, LANES))) >= 0;) {
        const i64 channel = task * LANES, channels = least(LANES, p->groups - channel);
        memset(sums, 0, taps * sizeof(vec));
        for (i64 image = 0; image < p->images; image++)
            for (i64 top = 0; top < p->out_height; top += band_rows) {
                i64 rows = least(band_rows, p->out_height - top);
                Matrix grad =
                    pixels_of(p, tensors[1], p->out_height * p->out_width, image, channel);
                load_band(band, p, pixels_of(p, tensors[0], p->height * p->width, image, channel),
                          channels, top, rows);
                read_block((float *)grads, LANES, from(grad, top * p->out_width, 0),
                           rows * p->out_width, channels);
                add_band(sums, p, band, grads, rows);
            }
        write_block(transposed(floats(tensors[2] + channel * taps, taps)), (float *)sums, LANES,
                    taps, channels);
    }
    return DONE;
}

ENTRY_POINT(depthwise_weight_gradient, sum_channel_gradients)
