// Max pooling of contiguous f32 planes that also says where each maximum lies, for the gradient.

// Mirrors `MaxPoolJob.own_kernel` in Python.
typedef struct {
    i64 workers, planes, height, width, out_height, out_width;
    i64 taps_down, taps_across, stride_down, stride_across, pad_down, pad_across;
} Pooling;

typedef i64 positions __attribute__((vector_size(8 * LANES)));

// `padded` starts at the corner of the first of LANES windows, which is at (top, left) of the
// plane.
INLINE void pool_windows(const Pooling *p, const float *padded, i64 row, i64 top, i64 left,
                         vec *maxima, ints *places) {
    const ints columns = lane_numbers() * (int32_t)p->stride_across + (int32_t)left;
    vec best = splat(-INFINITY);
    ints place = (columns & (columns > 0)) + (int32_t)(most(top, 0) * p->width);
    for (i64 down = 0; down < p->taps_down; down++)
        for (i64 across = 0; across < p->taps_across; across++) {
            const float *start = padded + down * row + across;
            vec x = p->stride_across == 2
                        ? SHUFFLE(load(start), load(start + LANES), EVEN_LANES)
                        : load_part((Matrix){(char *)start, 0, p->stride_across, F32}, 0, 0, LANES);
            ints wins = (x > best) | (x != x);  // as in torch: the first maximum, but the last NaN
            best = choose(wins, x, best);
            place = (ints)choose(wins, (vec)(columns + (int32_t)((top + down) * p->width + across)),
                                 (vec)place);
        }
    *maxima = best, *places = place;
}

// The tensors are the input, the maxima and their places.
static int pool_planes(Team *team, i64 worker) {
    const Pooling *p = team->plan;
    const i64 row = p->width + 2 * p->pad_across,
              size = (p->height + 2 * p->pad_down) * row + (p->stride_across + 1) * LANES;
    float *padded = scratch(size);
    if (!padded) return OUT_OF_MEMORY;
    for (i64 i = 0; i < size; i++) padded[i] = -INFINITY;
    for (i64 plane = p->planes * worker / team->workers;
         plane < p->planes * (worker + 1) / team->workers; plane++) {
        for (i64 y = 0; y < p->height; y++)
            memcpy(padded + (y + p->pad_down) * row + p->pad_across,
                   (float *)team->tensors[0] + (plane * p->height + y) * p->width, 4 * p->width);
        for (i64 y = 0; y < p->out_height; y++)
            for (i64 x = 0; x < p->out_width; x += LANES) {
                i64 top = y * p->stride_down, left = x * p->stride_across,
                    count = least(LANES, p->out_width - x);
                i64 result = (plane * p->out_height + y) * p->out_width + x;
                vec maxima;
                ints places;
                pool_windows(p, padded + top * row + left, row, top - p->pad_down,
                             left - p->pad_across, &maxima, &places);
                positions wide = __builtin_convertvector(places, positions);
                store_part(floats((float *)team->tensors[1], 0), 0, result, count, maxima);
                memcpy((i64 *)team->tensors[2] + result, &wide, 8 * count);
            }
    }
    return DONE;
}

ENTRY_POINT(max_pool, pool_planes)
