// The weight's gradient in a convolution with one filter for each channel. A vector holds one
// pixel of LANES channels, so either memory format, and any stride or width, fills it.

#define CHAINS 4
#define BAND_PIXELS 512  // of the padded input, so that a band stays in the nearest cache

// A row for each pixel of an image, and a column for each channel from `channel` on.
INLINE Matrix pixels_of(const Convolution *p, const float *tensor, i64 plane, i64 image,
                        i64 channel) {
    const float *start = tensor + image * p->groups * plane;
    return from(p->channels_last ? floats(start, p->groups) : transposed(floats(start, plane)), 0,
                channel);
}

INLINE i64 padded_width(const Convolution *p) { return p->width + 2 * p->pad_across; }

INLINE i64 rows_read(const Convolution *p, i64 out_rows) {
    return (out_rows - 1) * p->stride_down + (p->taps_down - 1) * p->dilation_down + 1;
}

// Writes the padded rows that `out_rows` rows of results read, from row `out_top` on.
static void load_band(vec *band, const Convolution *p, Matrix image, i64 channels, i64 out_top,
                      i64 out_rows) {
    const i64 rows = rows_read(p, out_rows), top = out_top * p->stride_down - p->pad_down;
    memset(band, 0, rows * padded_width(p) * sizeof(vec));
    for (i64 y = most(top, 0); y < least(top + rows, p->height); y++)
        read_block((float *)(band + (y - top) * padded_width(p) + p->pad_across), LANES,
                   from(image, y * p->width, 0), p->width, channels);
}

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
    const i64 band_rows =
        even_block(p->out_height, most(BAND_PIXELS / padded_width(p), p->taps_down), 1);
    vec *sums = (vec *)scratch(
        (taps + band_rows * p->out_width + rows_read(p, band_rows) * padded_width(p)) * LANES);
    if (!sums) return OUT_OF_MEMORY;
    vec *grads = sums + taps, *band = grads + band_rows * p->out_width;
    for (i64 channel; (channel = take_tasks(team, LANES)) < p->groups;) {
        i64 channels = least(LANES, p->groups - channel);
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
