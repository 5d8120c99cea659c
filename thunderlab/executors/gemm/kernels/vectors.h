// Vectors as wide as the CPU's, and moving blocks between tensors and dense float scratch.

// Unlike fused kernels, matmuls fuse each multiplication with its addition, as torch's do.
#if defined(__clang__)
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("O2", "fp-contract=fast")  // The loops are vectorised and unrolled by hand.
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX__)
#define LANES 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (ints){order})
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return divide_up(a, b) * b; }

// The size, a multiple of `unit`, that cuts `total` into the fewest even blocks near `limit`.
INLINE i64 even_block(i64 total, i64 limit, i64 unit) {
    return round_up(divide_up(total, divide_up(total, limit)), unit);
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ints lane_numbers(void) { return (ints){EVEN_LANES} >> 1; }
INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }
INLINE void store(void *to, vec x) { *(unaligned_vec *)to = x; }
INLINE vec choose(ints mask, vec a, vec b) { return (vec)((mask & (ints)a) | (~mask & (ints)b)); }

INLINE float total(vec x) {
    float lanes[LANES];
    store(lanes, x);
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2)
        UNROLLED for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

// Lane i of the result is the total of `rows[i]`.
INLINE vec totals_of(vec rows[LANES]) {
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            rows[i] = SHUFFLE(rows[2 * i], rows[2 * i + 1], EVEN_LANES) +
                      SHUFFLE(rows[2 * i], rows[2 * i + 1], ODD_LANES);
    return rows[0];
}

INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// An element type is named by its size.
enum { BF16 = 2, F32 = 4 };

typedef struct {
    char *data;
    i64 row, column;  // strides, in elements
    i64 type;
} Matrix;

INLINE Matrix floats(const float *data, i64 row) { return (Matrix){(char *)data, row, 1, F32}; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column, m.row, m.type}; }
INLINE char *address(Matrix m, i64 i, i64 j) {
    return m.data + (i * m.row + j * m.column) * m.type;
}
INLINE Matrix from(Matrix m, i64 i, i64 j) {
    return (Matrix){address(m, i, j), m.row, m.column, m.type};
}

INLINE vec widened(halves x) {
#ifdef __AVX512F__
    words result;  // gcc would convert each half of the vector by itself
    __asm__("vpmovzxwd %1, %0" : "=v"(result) : "v"(x));
    return (vec)(result << 16);
#else
    return (vec)(__builtin_convertvector(x, words) << 16);
#endif
}

INLINE vec load_as(const char *from, i64 type) {
    return type == F32 ? load(from) : widened(*(const halves *)from);
}

// With PAIRS, a matmul is made of the CPU's own bf16 instructions. They take subnormals for zero.
#if defined(IN_BF16) && defined(__AVX512BF16__)
#define PAIRS 1
INLINE halves narrowed(vec x) {
    halves result;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(x));
    return result;
}
INLINE vec rounded_to_bf16(vec x) { return widened(narrowed(x)); }
#else
#define PAIRS 0
INLINE vec rounded_to_bf16(vec x) {
    words bits = (words)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
    return choose(x == x, (vec)nearest_even, splat(NAN));
}
INLINE halves narrowed(vec x) {
    return __builtin_convertvector((words)rounded_to_bf16(x) >> 16, halves);
}
#endif

INLINE void store_as(char *to, i64 type, vec x) {
    if (type == F32) store(to, x);
    else *(halves *)to = narrowed(x);
}

INLINE void copy_elements(char *to, i64 to_step, const char *from, i64 from_step, i64 count,
                          i64 type) {
    if (type == F32)
        for (i64 i = 0; i < count; i++) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    else
        for (i64 i = 0; i < count; i++) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
}

OUTLINE vec load_scattered(const char *from, i64 step, i64 count, i64 type) {
    char dense[sizeof(vec)] = {0};
    copy_elements(dense, 1, from, step, least(count, LANES), type);
    return load_as(dense, type);
}

OUTLINE void store_scattered(char *to, i64 step, i64 count, i64 type, vec x) {
    char dense[sizeof(vec)];
    store_as(dense, type, x);
    copy_elements(to, step, dense, 1, least(count, LANES), type);
}

// Up to `count` elements of row i, from column j on. The other lanes hold zero bytes.
INLINE vec load_part(Matrix m, i64 i, i64 j, i64 count) {
    const char *start = address(m, i, j);
    if (m.column == 1 && count >= LANES) return load_as(start, m.type);
#ifdef __AVX512F__
    if (m.column == 1 && m.type == F32)
        return __builtin_ia32_loadups512_mask((const void *)start, splat(0), (1 << count) - 1);
#endif
    return load_scattered(start, m.column, count, m.type);
}

INLINE void store_part(Matrix m, i64 i, i64 j, i64 count, vec x) {
    char *start = address(m, i, j);
    if (m.column == 1 && count >= LANES) store_as(start, m.type, x);
#ifdef __AVX512F__
    else if (m.column == 1 && m.type == F32)
        __builtin_ia32_storeups512_mask((void *)start, x, (1 << count) - 1);
#endif
    else store_scattered(start, m.column, count, m.type, x);
}

OUTLINE void transpose_square(float *to, i64 to_row, const float *from, i64 from_row) {
    vec rows[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = load(from + i * from_row);
    transpose(rows);
    UNROLLED for (int i = 0; i < LANES; i++) store(to + i * to_row, rows[i]);
}

INLINE float element(Matrix m, i64 i, i64 j) {
    if (m.type == F32) return *(const float *)address(m, i, j);
    union {
        uint32_t bits;
        float number;
    } wide = {(uint32_t)(*(const uint16_t *)address(m, i, j)) << 16};
    return wide.number;
}

// Copies a block of `m` to scratch, filling each row up to a whole vector.
OUTLINE void read_block(float *to, i64 to_row, Matrix m, i64 rows, i64 columns) {
    if (m.column == 1 || m.row != 1) {
        i64 whole = m.column == 1 ? columns / LANES * LANES : 0;
        for (i64 i = 0; i < rows; i++, to += to_row) {
            const char *row = address(m, i, 0);
            if (m.type == F32)
                for (i64 j = 0; j < whole; j += LANES) store(to + j, load(row + F32 * j));
            else
                for (i64 j = 0; j < whole; j += LANES) store(to + j, load_as(row + BF16 * j, BF16));
            for (i64 j = whole; j < columns; j += LANES)
                store(to + j, load_part(m, i, j, columns - j));
        }
        return;
    }
    for (i64 j = 0; j < columns; j += LANES)
        for (i64 i = 0; i < rows; i += LANES) {
            float *corner = to + i * to_row + j;
            if (m.type == F32 && i + LANES <= rows && j + LANES <= columns) {
                transpose_square(corner, to_row, (const float *)address(m, i, j), m.column);
                continue;
            }
            vec square[LANES];
            for (i64 x = 0; x < LANES; x++)
                square[x] =
                    j + x < columns ? load_part(transposed(m), j + x, i, rows - i) : splat(0);
            transpose_square((float *)square, LANES, (float *)square, LANES);
            for (i64 x = 0; x < least(LANES, rows - i); x++) store(corner + x * to_row, square[x]);
        }
}

// Copies a block of scratch, whose rows are whole vectors, to `m`.
OUTLINE void write_block(Matrix m, const float *from, i64 from_row, i64 rows, i64 columns) {
    if (m.column == 1 || m.row != 1) {
        i64 whole = m.column == 1 ? columns / LANES * LANES : 0;
        for (i64 i = 0; i < rows; i++, from += from_row) {
            char *row = address(m, i, 0);
            for (i64 j = 0; j < whole; j += LANES)
                store_as(row + j * m.type, m.type, load(from + j));
            for (i64 j = whole; j < columns; j += LANES)
                store_part(m, i, j, columns - j, load(from + j));
        }
        return;
    }
    for (i64 j = 0; j < columns; j += LANES)
        for (i64 i = 0; i < rows; i += LANES) {
            if (m.type == F32 && i + LANES <= rows && j + LANES <= columns) {
                transpose_square((float *)address(m, i, j), m.column, from + i * from_row + j,
                                 from_row);
                continue;
            }
            vec square[LANES];
            for (i64 x = 0; x < LANES; x++)
                square[x] = i + x < rows ? load(from + (i + x) * from_row + j) : splat(0);
            transpose_square((float *)square, LANES, (float *)square, LANES);
            for (i64 x = 0; x < least(LANES, columns - j); x++)
                store_part(transposed(m), j + x, i, rows - i, square[x]);
        }
}
