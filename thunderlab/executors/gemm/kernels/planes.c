// A depthwise convolution with a stride of one, from planes to planes. Vectors run along the rows,
// so they are full however few the channels, as in a blur.

#define ROW_VECTORS 4
#define PLANE_PATCH 4096  // pixels
#define WIDEST_ROW 1024

INLINE i64 reach_of(const Axis *axis) { return (axis->taps - 1) * axis->dilation; }

// Of the positions that `at` reads: the first, and how far from that `tap` lies.
INLINE i64 first_source(const Convolution *p, const Axis *axis, i64 at) {
    return source_of(p, axis, at, p->is_transposed ? axis->taps - 1 : 0);
}

INLINE i64 tap_offset(const Convolution *p, const Axis *axis, i64 tap) {
    return (p->is_transposed ? axis->taps - 1 - tap : tap) * axis->dilation;
}

// Copies what a patch reads of a plane, with its padding, to rows of `padded_row` floats.
static void pad_patch(float *padded, i64 padded_row, const Convolution *p, const float *plane,
                      Patch patch) {
    const i64 top = first_source(p, &p->down, patch.top);
    const i64 left = first_source(p, &p->across, patch.left), first = most(left, 0);
    const i64 length = least(left + padded_row, p->across.size) - first;
    const i64 rows = patch.rows + reach_of(&p->down);
    memset(padded, 0, F32 * rows * padded_row);
    for (i64 y = 0; length > 0 && y < rows; y++)
        if (is_inside(&p->down, top + y))
            memcpy(padded + y * padded_row + first - left,
                   plane + (top + y) * p->across.size + first, F32 * length);
}

static void filter_row(Matrix results, i64 columns, const Convolution *p, const float *padded,
                       i64 padded_row, const float *weight, float bias) {
    const i64 start = tap_offset(p, &p->across, 0), step = tap_offset(p, &p->across, 1) - start;
    for (i64 x = 0; x < columns; x += ROW_VECTORS * LANES) {
        vec sums[ROW_VECTORS];
        UNROLLED for (int i = 0; i < ROW_VECTORS; i++) sums[i] = splat(bias);
        for (i64 down = 0; down < p->down.taps; down++) {
            const float *pixels = padded + tap_offset(p, &p->down, down) * padded_row + start + x;
            const float *taps = weight + down * p->across.taps;
            for (i64 tap = 0; tap < p->across.taps; tap++, pixels += step)
                UNROLLED for (int i = 0; i < ROW_VECTORS; i++)
                    sums[i] += taps[tap] * load(pixels + i * LANES);
        }
        UNROLLED for (int i = 0; i < ROW_VECTORS; i++)
            if (x + i * LANES < columns)
                store_part(results, 0, x + i * LANES, columns - x - i * LANES, sums[i]);
    }
}

// The tensors are the input, the weight, the bias or NULL, the output, and the epilogue's.
static int filter_planes(Team *team, i64 worker) {
    Convolution plan = *(const Convolution *)team->plan, *p = &plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 planes = p->images * p->groups;
    p->images = 1;
    const Patching cut = patching_of(p, PLANE_PATCH, WIDEST_ROW, ROW_VECTORS * LANES);
    const i64 padded_row = round_up(cut.columns, ROW_VECTORS * LANES) + reach_of(&p->across);
    float *padded = scratch((cut.rows + reach_of(&p->down)) * padded_row);
    if (!padded) return OUT_OF_MEMORY;
    for (i64 task; (task = take_task(team, worker, 0, planes * cut.count)) >= 0;) {
        const i64 plane = task / cut.count, channel = plane % p->groups;
        Patch patch = patch_at(p, &cut, task % cut.count);
        pad_patch(padded, padded_row, p, tensors[0] + plane * input_plane(p), patch);
        patch.image = plane / p->groups;
        const Matrix results =
            floats((float *)output_at(p, tensors[3], patch, channel).data, p->across.out_size);
        for (i64 y = 0; y < patch.rows; y++)
            filter_row(from(results, y, 0), patch.columns, p, padded + y * padded_row, padded_row,
                       tensors[1] + channel * taps_of(p), tensors[2] ? tensors[2][channel] : 0);
        finish_patch(p, team->tensors + 3, patch, channel, 1, NULL, 0);
    }
    return DONE;
}

ENTRY_POINT(depthwise_planes, filter_planes)
