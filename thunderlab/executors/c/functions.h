/* Scalar functions without branches or library calls, so that loops which use them vectorise.
   A kernel's source includes only the paragraphs that it needs. Polynomials are minimax fits. */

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

/* e^x = 2^power * (1 + result). Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
INLINE float exp_parts(float x, int *power) {
    float shifted = muladd(x, 1.44269504f, 0x1.8p23f), n = shifted - 0x1.8p23f;
    float r = muladd(n, -1.42860682e-6f, muladd(n, -0x1.62e4p-1f, x));
    float p = muladd(0.00138825283f, r, 0.00836654287f);
    p = muladd(muladd(muladd(p, r, 0.0416672006f), r, 0.166665435f), r, 0.49999997f);
    *power = (int)(bits_of(shifted) - 0x4b400000u);
    return muladd(p, r * r, r);
}

INLINE float two_to(int power) { return float_of((unsigned)(power + 127) << 23); }

INLINE float exp_float(float x) {
    int power, vanishes = x < -104.0f;
    float fraction = exp_parts(pick(vanishes, 0.0f, pick(x > 89.0f, 89.0f, x)), &power);
    /* In two factors, as 2^power alone may not be a normal number. */
    float first = two_to(power >> 1), second = two_to(power - (power >> 1));
    return pick(vanishes, 0.0f, muladd(fraction, first, first) * second);
}

/* e^x - 1, for |x| up to 80. */
INLINE float expm1_moderate(float x) {
    int power;
    float fraction = exp_parts(x, &power), scale = two_to(power);
    return muladd(fraction, scale, scale - 1.0f);
}

INLINE float expm1_float(float x) {
    float moderate = expm1_moderate(pick(x < -20.0f, -20.0f, x));
    return __builtin_copysignf(pick(x > 20.0f, exp_float(x), moderate), x);
}

INLINE float tanh_float(float x) {
    float size = __builtin_fabsf(x), e = expm1_moderate(2.0f * pick(size > 10.0f, 10.0f, size));
    return __builtin_copysignf(e / (e + 2.0f), x);
}

INLINE float sigmoid_float(float x) { return 1.0f / (1.0f + exp_float(-x)); }

/* erf(a) = 1 - e^(-a p(a)), which has rounded to 1 by a = 4. */
INLINE float erf_float(float x) {
    float size = __builtin_fabsf(x), a = pick(size > 4.0f, 4.0f, size);
    float p = muladd(muladd(4.06984364e-5f, a, -0.00038093605f), a, 0.0012515767f);
    p = muladd(muladd(muladd(p, a, 0.000205935226f), a, -0.0193218607f), a, 0.102814458f);
    p = muladd(muladd(p, a, 0.636616468f), a, 1.12837923f);
    return __builtin_copysignf(expm1_moderate(-a * p), x);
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

/* Maps a float's bits to an int in the same order, and back. Compilers vectorise an int's maximum. */
INLINE int ordered(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

/* NaNs order beyond the infinities, at either end. */
INLINE float extreme_of(const float *x, long count, int greatest) {
    int low = 0x7fffffff, high = -low - 1;
    for (long i = 0; i < count; i++) {
        int key = ordered(bits_of(x[i]));
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    float least = float_of(ordered(low)), most = float_of(ordered(high));
    return least != least ? least : most != most ? most : greatest ? most : least;
}
