// A convolution with one filter for each channel, and its weight's gradient. A vector holds one
// pixel of LANES channels of a channels-last input, which is read where it is.
//
// Groups of 2, 4 or 8 channels with as many filters are that many such convolutions. In turn k,
// channel c gives its products to filter c ^ k.

#define PIXELS 8  // of a tile, side by side in a row of the output
#define WIDEST_WINDOW 7
#define PATCH_RESULTS 8192
#define WIDEST_PATCH 256

INLINE i64 channels_of(const Convolution *p) { return p->groups * p->channels; }

// A tile reads its input through a table of addresses, in which padding is a pixel of zeros. The
// table has a line for each `window` taps across, whose pixels are loaded once for all of them.
typedef struct {
    const float **table;
    i64 *taps;  // the offset of each line's first tap in the packed weight
    i64 lines, pixels;
    i64 tap_step;  // in the packed weight, along a line
    i64 channels, turns, filter_size;
    i64 first, end;  // of the channels that it takes
    float *packed;  // for each vector of filters and each turn, the bias and the taps
    float *results;  // or the output's gradient
    i64 results_row;
    Lookahead *ahead;
    i64 lookaheads;
} Tile;

// The last vector overlaps the one before it, unless there is only a part of one.
INLINE i64 first_channel(i64 channel, i64 channels) {
    return most(least(channel, channels - LANES), 0);
}

INLINE vec load_channels(const float *pixel, i64 channel, i64 channels, const int is_partial) {
    return is_partial ? load_part(floats(pixel, 0), 0, 0, channels) : load(pixel + channel);
}

// Lane i receives lane i ^ `turn`.
INLINE vec exchanged(vec x, i64 turn) {
    const ints order = (lane_numbers() ^ (int32_t)turn) & (LANES - 1);
#ifdef __clang__
    vec result;
    UNROLLED for (int i = 0; i < LANES; i++) result[i] = x[order[i]];
    return result;
#else
    return __builtin_shuffle(x, order);
#endif
}

INLINE void fetch_share(const Tile *t) {
    for (i64 fetches = take_shares(t->ahead, t->lookaheads); fetches > 0; fetches--)
        fetch_line(t->ahead);
}

// The first of the channels that a turn gives to the vector of filters from `filter` on.
INLINE i64 channel_for(i64 filter, i64 turn) { return filter ^ (turn & -LANES); }

INLINE void filter_tile(const Tile *t, const int window, const int is_partial) {
    const i64 pixels = t->pixels, channels = t->channels, results_row = t->results_row;
    const float *packed = t->packed;
    for (i64 next = t->first, turn = 0; next < t->end; packed += t->filter_size) {
        const i64 filter = first_channel(next, channels), channel = channel_for(filter, turn);
        if (!turn) fetch_share(t);
        vec sums[PIXELS];
        UNROLLED for (int i = 0; i < PIXELS; i++) sums[i] = load(packed);
        const float **table = t->table;
        for (i64 line = 0; line < t->lines; line++, table += PIXELS + window - 1) {
            vec weights[WIDEST_WINDOW];
            UNROLLED for (int j = 0; j < window; j++)
                weights[j] = load(packed + t->taps[line] + j * t->tap_step);
            UNROLLED for (int at = 0; at < PIXELS + window - 1; at++) {
                const vec x = load_channels(table[at], channel, channels, is_partial);
                UNROLLED for (int j = 0; j < window; j++)
                    if (at >= j && at - j < PIXELS) sums[at - j] += weights[j] * x;
            }
        }
        float *results = t->results + filter;
        if (turn) {
            UNROLLED for (int i = 0; i < PIXELS; i++)
                sums[i] = load(results + least(i, pixels - 1) * results_row) +
                          exchanged(sums[i], turn);
        }
        UNROLLED for (int i = 0; i < PIXELS; i++)
            if (i < pixels) store(results + i * results_row, sums[i]);
        if (++turn == t->turns) turn = 0, next += LANES;
    }
}

// Adds to the sums in `packed`.
INLINE void gradient_tile(const Tile *t, const int window, const int is_partial) {
    const i64 pixels = t->pixels, channels = t->channels;
    float *packed = t->packed;
    for (i64 next = t->first, turn = 0; next < t->end; packed += t->filter_size) {
        const i64 filter = first_channel(next, channels), channel = channel_for(filter, turn);
        if (!turn) fetch_share(t);
        vec grads[PIXELS];
        UNROLLED for (int i = 0; i < PIXELS; i++) {
            grads[i] = load(t->results + least(i, pixels - 1) * t->results_row + filter);
            if (turn) grads[i] = exchanged(grads[i], turn);
        }
        const float **table = t->table;
        for (i64 line = 0; line < t->lines; line++, table += PIXELS + window - 1) {
            vec sums[WIDEST_WINDOW], x[PIXELS + WIDEST_WINDOW - 1];
            UNROLLED for (int j = 0; j < window; j++) sums[j] = splat(0);
            UNROLLED for (int at = 0; at < PIXELS + window - 1; at++) {
                const int i = at - (window - 1);
                if (i >= pixels) break;
                x[at] = load_channels(table[at], channel, channels, is_partial);
                UNROLLED for (int j = 0; j < window; j++)
                    if (i >= 0) sums[j] += grads[i] * x[i + j];
            }
            float *total = packed + t->taps[line];
            UNROLLED for (int j = 0; j < window; j++)
                store(total + j * LANES, load(total + j * LANES) + sums[j]);
        }
        if (++turn == t->turns) turn = 0, next += LANES;
    }
}

// The number of taps across that share their pixels. 0 stands for 1, with a part of a vector.
static i64 window_of(const Convolution *p) {
    const Axis *a = &p->across;
    if (channels_of(p) < LANES) return 0;
    const int slides = a->dilation == 1 && (a->stride == 1 || p->is_transposed);
    return slides && a->taps % 2 && a->taps <= WIDEST_WINDOW ? a->taps : 1;
}

#define DEFINE_TILES(name)                                    \
    static void run_##name(const Tile *t, i64 window) {       \
        if (window == 7) name(t, 7, 0);                       \
        else if (window == 5) name(t, 5, 0);                  \
        else if (window == 3) name(t, 3, 0);                  \
        else if (window == 1) name(t, 1, 0);                  \
        else name(t, 1, 1);                                   \
    }
DEFINE_TILES(filter_tile)
DEFINE_TILES(gradient_tile)

typedef struct {
    const Convolution *plan;
    const float *input, *zeros;
    Patching cut;
    Tile tile;
    Lookahead ahead[MAX_LOOKAHEADS];
    i64 window, across;  // the lines for each tap down
    // For each of those, the offsets in a row of the input that the patch at `left` reads, or -1.
    i64 *columns, columns_row, left;
    float *staged;  // room for a patch of results, with rows of whole vectors
} Worker;

// `stages` says that results do not go straight to the output.
static int set_up(Worker *w, const Convolution *p, const float *input, int stages) {
    const i64 row = round_up(channels_of(p), LANES), taps = taps_of(p), window = window_of(p);
    const i64 size = most(PATCH_RESULTS / channels_of(p), (stages ? 8 : 4) * PIXELS);
    const Patching cut = patching_of(p, size, WIDEST_PATCH, PIXELS);
    const i64 across = window > 1 ? 1 : p->across.taps, lines = p->down.taps * across;
    const i64 columns_row = cut.columns + PIXELS + WIDEST_WINDOW;
    const i64 columns = FLOATS_FOR(i64, across * columns_row), offsets = FLOATS_FOR(i64, lines);
    const i64 table = FLOATS_FOR(float *, lines * (PIXELS + WIDEST_WINDOW));
    const i64 staged = stages * cut.images * cut.rows * cut.columns * row;
    const i64 packed = (1 + taps) * p->channels * row;
    float *room = scratch(row + packed + columns + offsets + table + staged);
    if (!room) return OUT_OF_MEMORY;
    *w = (Worker){p, input, memset(carve(&room, row), 0, F32 * row), cut};
    w->window = window, w->across = across, w->columns_row = columns_row, w->left = -1;
    w->columns = (i64 *)carve(&room, columns);
    Tile *t = &w->tile;
    t->end = t->channels = channels_of(p), t->turns = p->channels;
    t->filter_size = (1 + taps) * LANES, t->ahead = w->ahead;
    t->tap_step = p->is_transposed ? -LANES : LANES;
    t->results_row = stages ? row : channels_of(p);
    t->packed = carve(&room, packed), t->taps = (i64 *)carve(&room, offsets);
    t->table = (const float **)carve(&room, table), w->staged = stages ? room : NULL;
    return DONE;
}

// In a transposed convolution the last tap lies furthest left, so a window starts with that.
INLINE i64 first_tap(const Worker *w, i64 line) {
    return w->plan->is_transposed && w->window > 1 ? w->window - 1 : line;
}

static void find_columns(Worker *w, i64 left) {
    const Convolution *p = w->plan;
    for (i64 line = 0; left != w->left && line < w->across; line++)
        for (i64 x = 0; x < w->columns_row; x++) {
            const i64 source = source_of(p, &p->across, left + x, first_tap(w, line));
            w->columns[line * w->columns_row + x] =
                is_inside(&p->across, source) ? source * channels_of(p) : -1;
        }
    w->left = left;
}

// Runs the tiles of a patch, whose results or gradients start at `results`.
INLINE void walk_patch(Worker *w, Patch patch, float *results, void run(const Tile *, i64)) {
    const Convolution *p = w->plan;
    const i64 length = PIXELS + most(w->window, 1) - 1, input_row = p->across.size * channels_of(p);
    const float *zeros = w->zeros;
    Tile *t = &w->tile;
    find_columns(w, patch.left);
    for (i64 image = patch.image; image < patch.image + patch.images; image++)
        for (i64 y = patch.top; y < patch.top + patch.rows; y++)
            for (i64 x = 0; x < patch.columns; x += PIXELS) {
                t->lines = 0, t->pixels = least(PIXELS, patch.columns - x), t->results = results;
                for (i64 down = 0; down < p->down.taps; down++) {
                    const i64 source = source_of(p, &p->down, y, down);
                    const int is_padding = !is_inside(&p->down, source);
                    if (is_padding && !p->has_zeros) continue;
                    const float *row = w->input + (image * p->down.size + source) * input_row;
                    for (i64 line = 0; line < w->across; line++, t->lines++) {
                        const i64 *columns = w->columns + line * w->columns_row + x;
                        const float **table = t->table + t->lines * length;
                        for (i64 i = 0; i < length; i++)
                            table[i] = is_padding || columns[i] < 0 ? zeros : row + columns[i];
                        t->taps[t->lines] =
                            (1 + down * p->across.taps + first_tap(w, line)) * LANES;
                    }
                }
                run(t, w->window);
                results += t->pixels * t->results_row;
            }
}

// Aims the lookaheads at the patch after `at`. The tensors are the output and the epilogue's.
static void look_ahead_from(Worker *w, char *const *tensors, Patch patch, i64 at) {
    const Convolution *p = w->plan;
    if (p->images * most(input_plane(p), output_plane(p)) * channels_of(p) < cache_floats()) return;
    const Patch next = patch_at(p, &w->cut, at + 1);
    const i64 turns = patch.images * patch.rows * divide_up(patch.columns, PIXELS) *
                      divide_up(channels_of(p), LANES);
    const i64 count = input_ahead(w->ahead, p, w->input, patch, next, 0, channels_of(p), turns);
    w->tile.lookaheads =
        count + output_ahead(w->ahead + count, p, tensors, next, 0, channels_of(p), turns);
}

// Copies the weight to where tiles read it, or back if it `unpacks`.
INLINE void move_weights(const Worker *w, float *weight, const int unpacks) {
    const Convolution *p = w->plan;
    const i64 taps = taps_of(p), size = p->channels, lanes = least(LANES, channels_of(p));
    float *packed = w->tile.packed + LANES;
    for (i64 next = w->tile.first; next < w->tile.end; next += LANES) {
        const i64 first = first_channel(next, channels_of(p));
        if (size == 1) {
            const Matrix all = transposed(floats(weight + first * taps, taps));
            if (unpacks) write_block(all, packed, LANES, taps, lanes);
            else read_block(packed, LANES, all, taps, lanes);
            packed += w->tile.filter_size;
            continue;
        }
        for (i64 turn = 0; turn < size; turn++, packed += w->tile.filter_size)
            for (i64 lane = 0; lane < lanes; lane++) {
                const i64 channel = channel_for(first, turn) + lane, inside = channel & (size - 1);
                float *own = weight + (channel - inside) * size * taps +
                             (inside ^ turn) * p->weight.filter + inside * p->weight.channel;
                for (i64 tap = 0; tap < taps; tap++)
                    if (unpacks) own[tap * p->weight.tap] = packed[tap * LANES + lane];
                    else packed[tap * LANES + lane] = own[tap * p->weight.tap];
            }
    }
}

INLINE void clear_packed(const Tile *t) {
    memset(t->packed, 0, F32 * divide_up(t->end - t->first, LANES) * t->turns * t->filter_size);
}

// The tensors are the input, the weight, the bias or NULL, the output, and the epilogue's.
static int filter_channels(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 lanes = least(LANES, channels_of(p));
    Worker w;
    if (set_up(&w, p, tensors[0], !p->output_is_last || lanes < LANES)) return OUT_OF_MEMORY;
    clear_packed(&w.tile);
    move_weights(&w, tensors[1], 0);
    for (i64 next = 0; tensors[2] && next < channels_of(p); next += LANES)
        store(w.tile.packed + next / LANES * p->channels * w.tile.filter_size,
              load_part(floats(tensors[2], 0), 0, first_channel(next, channels_of(p)), lanes));
    for (i64 at; (at = take_task(team, worker, 0, w.cut.count)) >= 0;) {
        const Patch patch = patch_at(p, &w.cut, at);
        look_ahead_from(&w, team->tensors + 3, patch, at);
        float *output = (float *)output_at(p, tensors[3], patch, 0).data;
        walk_patch(&w, patch, w.staged ? w.staged : output, run_filter_tile);
        finish_patch(p, team->tensors + 3, patch, 0, channels_of(p), w.staged, w.tile.results_row);
    }
    return DONE;
}

ENTRY_POINT(depthwise, filter_channels)

// A task is a part of the pixels. With too few of those, the workers share the channels too.
static int sum_channel_gradients(Team *team, i64 worker) {
    const Convolution *p = team->plan;
    float *const *tensors = (float *const *)team->tensors;
    const i64 parts = gradient_parts(p), lanes = least(LANES, channels_of(p));
    Worker w;
    if (set_up(&w, p, tensors[0], !p->output_is_last || lanes < LANES)) return OUT_OF_MEMORY;
    Tile *t = &w.tile;
    const i64 share = round_up(divide_up(t->channels, divide_up(team->workers, parts)), 2 * LANES);
    const i64 shares = divide_up(t->channels, share);
    for (i64 task; (task = take_task(team, worker, 0, parts * shares)) >= 0;) {
        const i64 part = task / shares;
        t->first = task % shares * share, t->end = least(t->first + share, t->channels);
        clear_packed(t);
        for (i64 at = w.cut.count * part / parts; at < w.cut.count * (part + 1) / parts; at++) {
            const Patch patch = patch_at(p, &w.cut, at);
            const i64 pixels = patch.rows * patch.columns;
            if (shares == 1) look_ahead_from(&w, team->tensors + 1, patch, at);
            Patch image = patch;
            for (i64 i = 0; w.staged && i < patch.images; i++, image.image++)
                read_block(w.staged + i * pixels * t->results_row, t->results_row,
                           output_at(p, tensors[1], image, 0), pixels, channels_of(p));
            float *grads = (float *)output_at(p, tensors[1], patch, 0).data;
            walk_patch(&w, patch, w.staged ? w.staged : grads, run_gradient_tile);
        }
        move_weights(&w, tensors[2] + part * weight_size(p), 1);
    }
    return DONE;
}

static ENTRY_POINT(sum_parts, sum_channel_gradients)

int depthwise_weight_gradient(const Convolution *p, char *const *tensors, int threads) {
    return add_up_parts(sum_parts, p, tensors, threads);
}
