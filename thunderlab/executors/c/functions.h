/* Scalar functions without branches or library calls, so that loops which use them vectorise.
   A kernel's source includes only the paragraphs that it needs. Polynomials are minimax fits. */

INLINE long smaller(long a, long b) { return a < b ? a : b; }

INLINE long larger(long a, long b) { return a > b ? a : b; }

INLINE long power_of_two_in(long a) { return 1L << (63 - __builtin_clzl(a)); }

/* Rounds down, as Python does. b is positive. */
INLINE long floor_divide(long a, long b) { return a / b - (a % b < 0); }

INLINE unsigned bits_of(float x) { union { float f; unsigned u; } v = {x}; return v.u; }

INLINE float float_of(unsigned bits) { union { unsigned u; float f; } v = {bits}; return v.f; }

/* condition ? a : b, in a form that no compiler turns back into a branch. */
INLINE float pick(int condition, float a, float b) {
    unsigned mask = -(unsigned)condition;
    return float_of((bits_of(a) & mask) | (bits_of(b) & ~mask));
}

INLINE float muladd(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* pair[which]. gcc vectorises a stride of two only if both elements are loaded. */
INLINE float one_of_pair(const float *pair, int which) {
    typedef unsigned long both __attribute__((aligned(4)));
    return float_of(*(const both *)pair >> 32 * (which ^ (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)));
}

INLINE float from_bfloat16(unsigned short x) { return float_of((unsigned)x << 16); }

/* Of a float that is already rounded. */
INLINE unsigned short to_bfloat16(float x) { return bits_of(x) >> 16; }

/* To nearest, ties to even. */
INLINE float round_bfloat16(float x) {
    unsigned bits = bits_of(x);
    unsigned rounded = x != x ? 0x7fc00000u : bits + 0x7fff + ((bits >> 16) & 1);
    return float_of(rounded & 0xffff0000u);
}

INLINE float from_float16(unsigned short half) {
    unsigned size = half & 0x7fffu, sign = (half & 0x8000u) << 16;
    float normal = float_of((size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u));
    return float_of(sign | bits_of(pick(size < 0x400, (int)size * 0x1p-24f, normal)));
}

/* Of a float that is already rounded. */
INLINE unsigned short to_float16(float x) {
    float size = __builtin_fabsf(x);
    unsigned small = bits_of(size + 0.5f) & 0x3ff, normal = (bits_of(size) - 0x38000000u) >> 13;
    unsigned half = size < 0x1p-14f ? small : normal;
    half = size > 65504.0f ? 0x7c00 : half;
    half = x != x ? 0x7e00 : half;
    return half | ((bits_of(x) >> 16) & 0x8000);
}

/* Adding a number 2^13 times as large makes the hardware drop the bits that a half lacks. */
INLINE float round_float16(float x) {
    float size = __builtin_fabsf(x);
    float large = float_of(bits_of(pick(size < 0x1p-14f, 0x1p-14f, size)) & 0x7f800000u) * 0x1p13f;
    return __builtin_copysignf(pick(size >= 65520.0f, __builtin_inff(), size + large - large), x);
}

/* e^x = 2^n * (1 + result). Adding 1.5 * 2^23 leaves n + bias in the low bits of `biased`. */
INLINE float exp_parts(float x, int bias, unsigned *biased) {
    float shifted = muladd(x, 1.44269504f, 0x1.8p23f + bias), n = shifted - (0x1.8p23f + bias);
    float r = muladd(n, -1.42860682e-6f, muladd(n, -0x1.62e4p-1f, x)), z = r * r;
    float high = muladd(0.00138825283f, z, muladd(0.00836654287f, r, 0.0416672006f));
    *biased = bits_of(shifted);
    return muladd(muladd(high, z, muladd(0.166665435f, r, 0.49999997f)), z, r);
}

INLINE float exp_float(float x) {
    unsigned biased;
    float fraction = exp_parts(x, 2 * 127, &biased);
    /* In two factors, as 2^n alone may not be a normal number. */
    unsigned first = biased >> 1 << 23, second = (biased << 23) - first;
    float y = muladd(fraction, float_of(first), float_of(first)) * float_of(second);
    return pick(x < -104.0f, 0.0f, pick(x > 89.0f, __builtin_inff(), y));
}

/* e^x - 1, for |x| up to 80. */
INLINE float expm1_moderate(float x) {
    unsigned biased;
    float fraction = exp_parts(x, 127, &biased), scale = float_of(biased << 23);
    return muladd(fraction, scale, scale - 1.0f);
}

INLINE float expm1_float(float x) {
    float moderate = pick(x < -20.0f, -1.0f, expm1_moderate(x));
    return __builtin_copysignf(pick(x > 20.0f, exp_float(x), moderate), x);
}

INLINE float tanh_float(float x) {
    float size = __builtin_fabsf(x), e = expm1_moderate(size + size);
    return __builtin_copysignf(pick(size > 10.0f, 1.0f, e / (e + 2.0f)), x);
}

INLINE float sigmoid_float(float x) { return 1.0f / (1.0f + exp_float(-x)); }

/* erf(a) = 1 - e^(-a p(a)), which has rounded to 1 by a = 4. */
INLINE float erf_float(float x) {
    float a = __builtin_fabsf(x), z = a * a;
    float high = muladd(4.06984364e-5f, a, -0.00038093605f);
    high = muladd(high, z, muladd(0.0012515767f, a, 0.000205935226f));
    high = muladd(high, z, muladd(-0.0193218607f, a, 0.102814458f));
    float p = muladd(high, z, muladd(0.636616468f, a, 1.12837923f));
    return __builtin_copysignf(pick(a > 4.0f, 1.0f, expm1_moderate(-a * p)), x);
}

/* x = 2^power * (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(f / (2 + f)). */
INLINE float log_float(float x) {
    int tiny = x < 0x1p-126f;
    unsigned bits = bits_of(pick(tiny, x * 0x1p23f, x));
    int power = (int)(bits - 0x3f3504f3u) >> 23;
    float f = float_of(bits - ((unsigned)power << 23)) - 1.0f, n = power - 23 * tiny;
    float s = f / (2.0f + f), z = s * s;
    float series = z * muladd(muladd(muladd(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    float y = muladd(n, 0x1.62e4p-1f, muladd(n, 1.42860682e-6f, muladd(s, series - f, f)));
    y = pick(x < __builtin_inff(), y, x);
    return pick(x < 0.0f, __builtin_nanf(""), pick(x == 0.0f, -__builtin_inff(), y));
}

/* The second term restores what rounding 1 + x lost. */
INLINE float log1p_float(float x) {
    float u = 1.0f + x, lost = pick((u > 0.0f) & (u < 0x1p30f), (x - (u - 1.0f)) / u, 0.0f);
    return pick(u == 1.0f, x, log_float(u) + lost);
}

/* As log_float, to the nine digits that a power needs. */
INLINE double precise_log(float x) {
    int tiny = x < 0x1p-126f;
    unsigned bits = bits_of(pick(tiny, x * 0x1p23f, x));
    int power = (int)(bits - 0x3f3504f3u) >> 23;
    double f = float_of(bits - ((unsigned)power << 23)) - 1.0f, s = f / (2.0 + f);
    float z = s * s;
    float series = z * muladd(muladd(muladd(2.0f / 11, z, 2.0f / 9), z, 2.0f / 7), z, 2.0f / 5);
    float n = pick(x == 0.0f, -__builtin_inff(), pick(x < __builtin_inff(), power - 23 * tiny, x));
    return (double)n * 0.6931471805599453 + s * (2.0 + s * s * (2.0 / 3 + series));
}

INLINE float pow_float(float x, float y) {
    float size = __builtin_fabsf(x);
    double exponent = y * precise_log(size);
    float high = exponent, low = pick(__builtin_fabsf(high) < 200.0f, exponent - high, 0.0f);
    float result = exp_float(high);
    result = pick(result < __builtin_inff(), muladd(result, low, result), result);
    result = pick((y == 0.0f) | (x == 1.0f) | ((size == 1.0f) & (y == y)), 1.0f, result);
    int whole = __builtin_truncf(y) == y, odd = whole & (__builtin_truncf(y / 2) != y / 2);
    result = pick(odd, __builtin_copysignf(result, x), result);
    return pick((x < 0.0f) & (size < __builtin_inff()) & !whole, __builtin_nanf(""), result);
}

/* sin(x + quarters * pi / 2), for |x| up to a million. Kernels check that. */
INLINE float shifted_sine(float x, int quarters) {
    float shifted = muladd(x, 0.636619772f, 0x1.8p23f);
    double n = shifted - 0x1.8p23f;
    float r = (x - n * 0x1.921fb544p0) - n * 0x1.0b4611a626331p-34, z = r * r;
    float sine = muladd(muladd(-0.000195147601f, z, 0.00833215658f), z, -0.166666552f);
    float cosine = muladd(muladd(2.43828999e-5f, z, -0.0013886675f), z, 0.0416666195f);
    sine = __builtin_copysignf(muladd(sine * z, r, r), r);
    cosine = muladd(muladd(cosine, z, -0.5f), z, 1.0f);
    unsigned quadrant = bits_of(shifted) + quarters;
    return float_of(bits_of(pick(quadrant & 1, cosine, sine)) ^ ((quadrant & 2) << 30));
}

INLINE float sin_float(float x) { return shifted_sine(x, 0); }

INLINE float cos_float(float x) { return shifted_sine(x, 1); }

/* In a fixed order, whatever the compiler and the CPU. */
INLINE float sum_of(const float *x, long count) {
    typedef float eight __attribute__((vector_size(32), aligned(4)));
    eight a = {0}, b = {0}, c = {0}, d = {0};
    long i = 0;
    for (; i + 32 <= count; i += 32) {
        const eight *v = (const eight *)(x + i);
        a += v[0], b += v[1], c += v[2], d += v[3];
    }
    for (; i + 8 <= count; i += 8) a += *(const eight *)(x + i);
    a = (a + b) + (c + d);
    float rest = 0.0f;
    for (long k = 0; k < count % 8; k++) rest += x[i + k];
    return ((a[0] + a[4]) + (a[2] + a[6])) + ((a[1] + a[5]) + (a[3] + a[7])) + rest;
}

/* In doubles, which hold the sum of equal floats exactly. The order is fixed too. */
INLINE double wide_sum_of(const float *x, long count) {
    double a[32] = {0}, rest = 0.0;
    long i = 0;
    for (; i + 32 <= count; i += 32) {
#pragma omp simd
        for (int k = 0; k < 32; k++) a[k] += x[i + k];
    }
    for (; i + 8 <= count; i += 8) {
#pragma omp simd
        for (int k = 0; k < 8; k++) a[k] += x[i + k];
    }
#pragma omp simd
    for (int k = 0; k < 8; k++) a[k] = (a[k] + a[k + 8]) + (a[k + 16] + a[k + 24]);
    for (; i < count; i++) rest += x[i];
    return ((a[0] + a[4]) + (a[2] + a[6])) + ((a[1] + a[5]) + (a[3] + a[7])) + rest;
}

/* Maps a float's bits to an int in the same order, and back. Compilers vectorise an int's maximum. */
INLINE int ordered(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

/* NaNs order beyond the infinities, at either end. */
INLINE float extreme_of(const float *x, long count, int greatest) {
    int low = 0x7fffffff, high = -low - 1;
#pragma GCC unroll 1 /* written out, a short loop would stay scalar */
    for (long i = 0; i < count; i++) {
        int key = ordered(bits_of(x[i]));
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    float least = float_of(ordered(low)), most = float_of(ordered(high));
    return least != least ? least : most != most ? most : greatest ? most : least;
}
