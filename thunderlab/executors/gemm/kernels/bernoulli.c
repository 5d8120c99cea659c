// torch's `bernoulli_(p)`, draw for draw, with its Mersenne Twister advanced a vector at a time.

#define STATE_WORDS 624
#define MIDDLE_WORD 397
#define BLOCKS_AT_ONCE 6  // of STATE_WORDS, which stay in the first cache

// torch's `CPUGeneratorImpl`, up to the end of its engine, which has `left - 1` words to hand out.
typedef struct {
    void *methods;
    uint64_t references;
    pthread_mutex_t mutex;
    int8_t device_type, device_index;
    uint64_t dispatch_keys;
    void *python_object;
    uint64_t seed;
    int32_t left, is_seeded;
    uint32_t next, words[STATE_WORDS];
} Generator;

// For a generator that has just been given `seed`. It only reads.
int is_laid_out_as_expected(const Generator *generator, uint64_t seed) {
    const pthread_mutex_t unlocked = PTHREAD_MUTEX_INITIALIZER;
    return !memcmp(&generator->mutex, &unlocked, sizeof unlocked) &&
           generator->device_index == -1 && generator->seed == seed && generator->left == 1 &&
           generator->words[0] == (uint32_t)seed;
}

// Appends a block to the STATE_WORDS words before `end`.
static void twist(uint32_t *end) {
    for (uint32_t *x = end - STATE_WORDS; x < end; x += LANES) {
        const words mixed = ((words)load(x) & 0x80000000) | ((words)load(x + 1) & 0x7fffffff);
        const words odd = -(mixed & 1) & 0x9908b0df;
        store(x + STATE_WORDS, (vec)((words)load(x + MIDDLE_WORD) ^ mixed >> 1 ^ odd));
    }
}

INLINE words tempered(words y) {
    y ^= y >> 11, y ^= y << 7 & 0x9d2c5680, y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
}

// Whether each of LANES numbers is below `bound`. A number is the low 53 bits of two words.
INLINE ints are_below(const uint32_t *pairs, i64 bound) {
    const vec first = load(pairs), second = load(pairs + LANES);
    const words high = tempered((words)SHUFFLE(first, second, EVEN_LANES)) & 0x1fffff;
    const words low = tempered((words)SHUFFLE(first, second, ODD_LANES));
    return (ints)high + (low < (uint32_t)bound) < (int32_t)(bound >> 32);
}

typedef struct {
    i64 count, bound;  // `bound` is p times 2^53
    i64 type, one;     // the size of an element, and the bits of a 1
} Bernoulli;

INLINE void store_low_bytes(char *to, i64 type, words x) {
    typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    if (type == 1) *(bytes *)to = __builtin_convertvector(x, bytes);
    else if (type == 2) *(halves *)to = __builtin_convertvector(x, halves);
    else store(to, (vec)x);
}

// It holds the generator's own lock, as torch's draws do, so no other thread's are disturbed.
void bernoulli(Generator *generator, char *mask, const Bernoulli *plan) {
    const Bernoulli p = *plan;
    uint32_t stream[(BLOCKS_AT_ONCE + 1) * STATE_WORDS + 2 * LANES] __attribute__((aligned(LINE)));
    memset(stream, 0, sizeof stream);
    pthread_mutex_lock(&generator->mutex);
    memcpy(stream, generator->words, sizeof generator->words);
    i64 at = STATE_WORDS + 1 - generator->left;
    for (i64 done = 0, count; done < p.count; done += count) {
        count = least(p.count - done, BLOCKS_AT_ONCE * STATE_WORDS / 2);
        i64 end = STATE_WORDS;
        for (; end < at + 2 * count; end += STATE_WORDS) twist(stream + end);
        for (i64 i = 0; i < count; i += LANES) {
            char *to = mask + (done + i) * p.type, rest[sizeof(vec)];
            const words ones = (words)are_below(stream + at + 2 * i, p.bound) & (uint32_t)p.one;
            store_low_bytes(count - i < LANES ? rest : to, p.type, ones);
            if (count - i < LANES) memcpy(to, rest, (count - i) * p.type);
        }
        memmove(stream, stream + end - STATE_WORDS, 4 * STATE_WORDS);
        at += 2 * count - (end - STATE_WORDS);
    }
    memcpy(generator->words, stream, sizeof generator->words);
    generator->next = at, generator->left = STATE_WORDS + 1 - at;
    pthread_mutex_unlock(&generator->mutex);
}
