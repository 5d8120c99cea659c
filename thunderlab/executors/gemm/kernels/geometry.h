// What all convolutions share: their sizes, and cutting their pixels into patches.

// One dimension of space. The padding is that before the first pixel, and `out_size` says how much
// follows the last.
typedef struct {
    i64 size, out_size, taps, stride, padding, dilation;
} Axis;

// Mirrors `Geometry.plan` in Python. Tensors are dense; channels and filters are counted per group.
// The gradient of a convolution's input is the transposed convolution, and the other way round.
typedef struct {
    i64 workers, images, groups, channels, filters;
    Axis down, across;
    i64 is_transposed, input_is_last, output_is_last;  // channels-last
    i64 input_is_cached, output_is_cached;             // so it is not fetched ahead
    i64 has_zeros;  // The padding stands for a pad's zeros, which make NaN of an infinite weight.
    struct {
        i64 filter, channel, tap;
    } weight;  // its strides
    EpiloguePlan epilogue;
} Convolution;

INLINE i64 taps_of(const Convolution *p) { return p->down.taps * p->across.taps; }
INLINE i64 input_plane(const Convolution *p) { return p->down.size * p->across.size; }
INLINE i64 output_plane(const Convolution *p) { return p->down.out_size * p->across.out_size; }

// A row for each pixel of `image`, and a column for each of all the channels.
INLINE Matrix pixels_of(const float *tensor, i64 image, i64 plane, i64 channels, i64 is_last) {
    tensor += image * plane * channels;
    return is_last ? floats(tensor, channels) : transposed(floats(tensor, plane));
}

INLINE Matrix input_of(const Convolution *p, const float *input, i64 image) {
    return pixels_of(input, image, input_plane(p), p->groups * p->channels, p->input_is_last);
}

INLINE Matrix output_of(const Convolution *p, const float *output, i64 image) {
    return pixels_of(output, image, output_plane(p), p->groups * p->filters, p->output_is_last);
}

#define FLOATS_FOR(type, count) round_up((count) * sizeof(type) / F32, LANES)
#define NO_SOURCE INT64_MIN

// Where in the input, or in its padding, `tap` finds its factor for position `at` of the output.
// Some taps of a strided transposed convolution have NO_SOURCE.
INLINE i64 source_of(const Convolution *p, const Axis *axis, i64 at, i64 tap) {
    if (!p->is_transposed) return at * axis->stride - axis->padding + tap * axis->dilation;
    const i64 spread = at + axis->padding - tap * axis->dilation;
    if (axis->stride == 1) return spread;
    return spread % axis->stride ? NO_SOURCE : spread / axis->stride;
}

INLINE int is_inside(const Axis *axis, i64 source) { return source >= 0 && source < axis->size; }

// Consecutive pixels of the output: whole images, whole rows of one, or a part of one row.
typedef struct {
    i64 image, images, top, rows, left, columns;
} Patch;

// The size of a patch, and how many of them lie along each dimension.
typedef struct {
    i64 images, rows, columns, down, across, count;
} Patching;

INLINE i64 pixels_in(Patch patch) { return patch.images * patch.rows * patch.columns; }

// Patches of about `pixels`. A row is cut only if it is longer than `widest`.
static Patching patching_of(const Convolution *p, i64 pixels, i64 widest, i64 unit) {
    const i64 height = p->down.out_size, width = p->across.out_size;
    Patching cut = {1, 1, width};
    if (width > widest) cut.columns = even_block(width, widest, unit);
    else if (height * width > pixels) cut.rows = even_block(height, most(pixels / width, 1), 1);
    else cut.rows = height, cut.images = even_block(p->images, pixels / (height * width), 1);
    cut.down = divide_up(height, cut.rows), cut.across = divide_up(width, cut.columns);
    cut.count = divide_up(p->images, cut.images) * cut.down * cut.across;
    return cut;
}

// It is empty beyond the last one.
static Patch patch_at(const Convolution *p, const Patching *cut, i64 index) {
    if (index >= cut->count) return (Patch){0};
    const i64 band = index / cut->across, left = index % cut->across * cut->columns;
    const i64 image = band / cut->down * cut->images, top = band % cut->down * cut->rows;
    return (Patch){image, least(cut->images, p->images - image),
                   top,   least(cut->rows, p->down.out_size - top),
                   left,  least(cut->columns, p->across.out_size - left)};
}

// The output from the patch's first pixel on. Unless it is channels-last, it ends with that image.
INLINE Matrix output_at(const Convolution *p, const float *output, Patch patch, i64 filter) {
    return from(output_of(p, output, patch.image), patch.top * p->across.out_size + patch.left,
                filter);
}

// Runs the epilogue on `filters` of a patch, after writing them from `sums` unless that is NULL.
// The tensors are the output and the epilogue's.
static void finish_patch(const Convolution *p, char *const *tensors, Patch patch, i64 filter,
                         i64 filters, const float *sums, i64 sums_row) {
    const Epilogue epilogue = {&p->epilogue, tensors};
    const i64 pieces = p->output_is_last ? 1 : patch.images, pixels = pixels_in(patch) / pieces;
    for (i64 i = 0; i < pieces; i++, patch.image++) {
        const Matrix output = output_at(p, (float *)tensors[0], patch, filter);
        if (sums) write_block(output, sums + i * pixels * sums_row, sums_row, pixels, filters);
        if (p->output_is_last) run_epilogue(epilogue, output, pixels, filters);
        else run_epilogue(epilogue, transposed(output), filters, pixels);
    }
}

// About how many pixels of the input, counted across the batch, the output reads up to the end of
// `patch`.
static i64 input_reach(const Convolution *p, Patch patch) {
    const Axis *axes[] = {&p->down, &p->across};
    const i64 ends[] = {patch.top + patch.rows, patch.left + patch.columns};
    i64 reach = patch.image + patch.images - 1;
    for (int i = 0; i < 2; i++) {
        const Axis *a = axes[i];
        const i64 last = p->is_transposed ? (ends[i] - 1 + a->padding) / a->stride
                                          : source_of(p, a, ends[i] - 1, a->taps - 1);
        reach = reach * a->size + most(least(last, a->size - 1), 0);
    }
    return reach + 1;
}

#define ROWS_AHEAD 4
#define MAX_LOOKAHEADS (2 + ROWS_AHEAD + MAX_EPILOGUE_STREAMS)

// Adds the pixels of a channels-last input that `next` reads, and `patch` has not, to `ahead`.
// Returns how many it has added.
static i64 input_ahead(Lookahead *ahead, const Convolution *p, const float *input, Patch patch,
                       Patch next, i64 channel, i64 channels, i64 turns) {
    if (!p->input_is_last || p->input_is_cached || !next.images) return 0;
    const Axis *down = &p->down, *across = &p->across;
    if (!p->is_transposed && across->taps == 1 && across->stride > 1) {  // It skips pixels.
        const i64 rows = least(next.rows, ROWS_AHEAD), left = source_of(p, across, next.left, 0);
        for (i64 y = 0; y < rows; y++) {
            const i64 first = source_of(p, down, next.top + y, 0) * across->size + left;
            Matrix row = from(input_of(p, input, next.image), first, channel);
            row.row *= across->stride;
            ahead[y] = look_ahead(row, next.columns, channels, turns);
        }
        return rows;
    }
    const i64 start = input_reach(p, patch), pixels = input_reach(p, next) - start;
    const Matrix block = from(input_of(p, input, 0), start, channel);
    *ahead = channels == block.row ? look_ahead(block, 1, pixels * channels, turns)
                                   : look_ahead(block, pixels, channels, turns);
    return 1;
}

// Adds the part of the output that `patch` writes to `ahead`, and what the epilogue uses beside it.
// Returns how many it has added.
static i64 output_ahead(Lookahead *ahead, const Convolution *p, char *const *tensors, Patch patch,
                        i64 filter, i64 filters, i64 turns) {
    i64 pixels = p->output_is_last ? pixels_in(patch) : patch.rows * patch.columns;
    if (p->output_is_last && filters == p->groups * p->filters) filters *= pixels, pixels = 1;
    for (i64 i = p->output_is_cached; i <= p->epilogue.streams; i++) {
        const Matrix block = output_at(p, (float *)tensors[i], patch, filter);
        *ahead++ = look_ahead(block, pixels, filters, turns);
    }
    return !p->output_is_cached + p->epilogue.streams;
}

#define MAX_PARTS 16
#define MAX_PARTIAL_SUMS (1 << 18)
#define PIXELS_PER_PART 512

INLINE i64 weight_size(const Convolution *p) {
    return p->groups * p->filters * p->channels * taps_of(p);
}

// A small weight's gradient is too little to share out, so workers sum parts of the pixels.
// Those are the same for any number of threads.
static i64 gradient_parts(const Convolution *p) {
    const i64 limit = least(p->images * output_plane(p) / PIXELS_PER_PART,
                            least(MAX_PARTIAL_SUMS / weight_size(p), MAX_PARTS));
    return limit > 1 ? 1 << (63 - __builtin_clzll(limit)) : 1;
}

// The tensors are the input, the output's gradient and the weight's. `sum_parts` is given room for
// one gradient after another in place of the last.
static int add_up_parts(int (*sum_parts)(const i64 *, char *const *, int), const Convolution *p,
                        char *const *tensors, int threads) {
    const i64 parts = gradient_parts(p), size = weight_size(p);
    if (parts == 1) return sum_parts(&p->workers, tensors, threads);
    float *sums = malloc(F32 * parts * size);
    if (!sums) return OUT_OF_MEMORY;
    const int status =
        sum_parts(&p->workers, (char *[]){tensors[0], tensors[1], (char *)sums}, threads);
    for (i64 at = 0; at < size; at += LANES) {
        vec sum = splat(0);
        for (i64 i = 0; i < parts; i++) sum += load_part(floats(sums, size), i, at, size - at);
        store_part(floats((float *)tensors[2], 0), 0, at, size - at, sum);
    }
    free(sums);
    return status;
}

#define COPIED_FLOATS (1 << 15)

// Transposes up to LANES planes. The CPU fetches those by itself, but not the scattered lines of
// the copy, so this fetches as much from `ahead` on, for a later block.
static void transpose_planes(Matrix copy, Matrix planes, i64 pixels, i64 channels,
                             const float *ahead) {
    for (i64 at = 0; at < pixels; at += LANES) {
        for (i64 i = 0; i < LANES * LANES; i += LINE / F32)
            __builtin_prefetch(ahead + at * LANES + i, 0, 2);
        if (channels == LANES && at + LANES <= pixels) {
            transpose_square((float *)address(copy, at, 0), copy.row,
                             (float *)address(planes, at, 0), planes.column);
            continue;
        }
        float staged[LANES * LANES];
        read_block(staged, LANES, from(planes, at, 0), least(LANES, pixels - at), channels);
        write_block(from(copy, at, 0), staged, LANES, least(LANES, pixels - at), channels);
    }
}

// Copies the input, which is the first tensor, to the channels-last second.
static int transpose_input(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    const i64 plane = input_plane(p), channels = p->groups * p->channels;
    const i64 block = even_block(plane, most(COPIED_FLOATS / channels, 4 * LANES), LANES);
    const i64 blocks = divide_up(plane, block);
    for (i64 task; (task = take_task(team, worker, 0, p->images * blocks)) >= 0;) {
        const i64 image = task / blocks, first = task % blocks * block;
        const Matrix planes = pixels_of((float *)team->tensors[0], image, plane, channels, 0);
        const Matrix copy = pixels_of((float *)team->tensors[1], image, plane, channels, 1);
        for (i64 c = 0; c < channels; c += LANES)
            transpose_planes(from(copy, first, c), from(planes, first, c),
                             least(block, plane - first), least(LANES, channels - c),
                             (float *)address(copy, first + block, 0) + c * block);
    }
    return DONE;
}

ENTRY_POINT(to_channels_last, transpose_input)
