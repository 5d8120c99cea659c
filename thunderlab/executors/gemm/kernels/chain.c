// Runs convolutions one after another on a band of rows at a time, so that the images between them
// never leave the cache. Rows that two bands read are computed for each.

#define MAX_STAGES 4  // as in chains.py
#define BANDS_PER_WORKER 2

// Mirrors `ChainJob.own_kernel` in Python. Only the first input may be other than channels-last.
typedef struct {
    i64 workers, count;
    struct {
        i64 entry, tensors;  // a convolution's entry point, and how many tensors it takes
        Convolution plan;
    } stages[];
} Chain;

typedef int entry_point(const i64 *plan, char *const *tensors, int threads);

INLINE i64 output_row(const Convolution *p) { return p->across.out_size * p->groups * p->filters; }

INLINE i64 rows_read(const Axis *down, i64 rows) {
    return (rows - 1) * down->stride + (down->taps - 1) * down->dilation + 1;
}

// The floats that each stage but the last writes for a band of `rows`, and their sum.
static i64 room_for(const Chain *chain, i64 rows, i64 *sizes) {
    i64 sum = 0;
    for (i64 i = chain->count - 1; i > 0; i--) {
        const Axis *down = &chain->stages[i].plan.down;
        rows = least(rows_read(down, rows), down->size);
        sum += sizes[i - 1] = round_up(rows * output_row(&chain->stages[i - 1].plan), LANES);
    }
    return sum;
}

// The tensors are those of each stage in turn, with NULL for the images between them.
static int run_band(const Chain *chain, char *const *tensors, float *const *rooms, i64 image,
                    i64 top, i64 rows) {
    i64 tops[MAX_STAGES + 1], ends[MAX_STAGES + 1];  // of each stage's input, and of the result
    tops[chain->count] = top, ends[chain->count] = top + rows;
    for (i64 i = chain->count - 1; i >= 0; i--) {
        const Axis *down = &chain->stages[i].plan.down;
        const i64 start = tops[i + 1] * down->stride - down->padding;
        const i64 count = ends[i + 1] - tops[i + 1];
        tops[i] = least(most(start, 0), down->size);
        ends[i] = most(least(start + (count ? rows_read(down, count) : 0), down->size), tops[i]);
    }
    for (i64 i = 0; i < chain->count; tensors += chain->stages[i++].tensors) {
        const Convolution *whole = &chain->stages[i].plan;
        const int is_last = i == chain->count - 1;
        if (!whole->input_is_last) tops[i] = 0, ends[i] = whole->down.size;
        Convolution band = *whole;
        band.images = 1, band.input_is_cached = i > 0, band.output_is_cached = !is_last;
        band.down.size = ends[i] - tops[i], band.down.out_size = ends[i + 1] - tops[i + 1];
        band.down.padding += tops[i] - tops[i + 1] * band.down.stride;
        char *parts[chain->stages[i].tensors];
        memcpy(parts, tensors, sizeof parts);
        parts[0] = i ? (char *)rooms[i - 1]
                     : address(input_of(whole, (float *)tensors[0], image),
                               tops[0] * whole->across.size, 0);
        const i64 skipped = (image * whole->down.out_size + tops[i + 1]) * output_row(whole);
        parts[3] = is_last ? parts[3] + F32 * skipped : (char *)rooms[i];
        for (i64 stream = 0; stream < whole->epilogue.streams; stream++)
            parts[4 + stream] += F32 * skipped;
        if (band.down.out_size && ((entry_point *)chain->stages[i].entry)(&band.workers, parts, 1))
            return OUT_OF_MEMORY;
    }
    return DONE;
}

static int run_bands(Team *team, i64 worker) {
    const Chain *chain = team->plan;
    const Convolution *last = &chain->stages[chain->count - 1].plan;
    const i64 height = last->down.out_size;
    i64 sizes[MAX_STAGES], rows = 1;
    while (rows < height && room_for(chain, rows + 1, sizes) <= cache_floats() / 2) rows++;
    i64 bands = divide_up(height, rows);
    if (team->workers > 1)
        bands = most(bands, divide_up(BANDS_PER_WORKER * team->workers, last->images));
    rows = divide_up(height, bands), bands = divide_up(height, rows);
    float *room = scratch(room_for(chain, rows, sizes)), *rooms[MAX_STAGES];
    if (!room) return OUT_OF_MEMORY;
    for (i64 i = 0; i < chain->count - 1; i++) rooms[i] = carve(&room, sizes[i]);
    for (i64 task; (task = take_task(team, worker, 0, last->images * bands)) >= 0;) {
        const i64 top = task % bands * rows;
        if (run_band(chain, team->tensors, rooms, task / bands, top, least(rows, height - top)))
            return OUT_OF_MEMORY;
    }
    return DONE;
}

ENTRY_POINT(chain, run_bands)
