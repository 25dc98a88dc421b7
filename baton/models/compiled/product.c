/* rows @ weight.T for the few rows of a decoding pass.
 *
 * Such a product reads each weight once, so a general library spends its time repacking and waiting for memory. Here
 * the rows lie across a vector's lanes, as [bands of LANES rows][features]. Weights are read where they lie, a tile of
 * outputs at a time, while the next tile's are fetched. A row's result depends neither on other rows nor on threads.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16, TILE = 12 }; /* two vectors of sums for each output must fit in the registers */
#else
enum { LANES = 8, TILE = 6 };
#endif

/* A word is one float32, or two bfloat16 of neighbouring inputs. */
typedef float word __attribute__((may_alias));
typedef float vector __attribute__((vector_size(4 * LANES), may_alias));
#define INLINE static inline __attribute__((always_inline))

typedef struct {
    const word *weight; /* [outputs][words], with at least TILE outputs */
    const float *bias;  /* or null */
    int64_t words, outputs;
} Linear;

INLINE int64_t bands_for(int64_t rows) { return (rows + LANES - 1) / LANES; }

INLINE word *at(vector *banded, int64_t features, int64_t row, int64_t feature) {
    return (word *)&banded[row / LANES * features + feature] + row % LANES;
}

static vector *zeros(int64_t count) {
    vector *memory = aligned_alloc(sizeof(vector), count * sizeof(vector));
    return memory ? memset(memory, 0, count * sizeof(vector)) : 0;
}

INLINE vector multiply_add(vector sum, vector inputs, word weight, int is_bfloat16) {
#ifdef __AVX512BF16__
    if (is_bfloat16) return _mm512_dpbf16_ps(sum, (__m512bh)inputs, (__m512bh)_mm512_set1_ps(weight));
#endif
    return sum + inputs * weight;
}

INLINE void add_words(vector sums[TILE][2], const vector *inputs, const word *weight, int64_t words, int count, int bands,
                      int is_bfloat16) {
#pragma GCC unroll 16
    for (int n = 0; n < TILE; n++, weight += words) {
        __asm__("" : "+r"(weight)); /* keeps one pointer, where the compiler would keep more than there are registers */
#pragma GCC unroll 4
        for (int k = 0; k < count; k++)
#pragma GCC unroll 2
            for (int b = 0; b < bands; b++) sums[n][b] = multiply_add(sums[n][b], inputs[b * words + k], weight[k], is_bfloat16);
    }
}

/* The tile of outputs from `next` on, for one or two bands. The last tile starts early, and drops what it repeats. */
INLINE void tile(const Linear *layer, const vector *inputs, vector *out, int64_t next, int bands, int adds, int is_bfloat16) {
    const int64_t words = layer->words, first = next + TILE > layer->outputs ? layer->outputs - TILE : next;
    const word *weight = layer->weight + first * words;
    vector sums[TILE][2] = {0};
    const int stride = bands == 1 ? 4 : 2;
    int64_t k = 0;
    for (; k + stride <= words; k += stride) {
#pragma GCC unroll 4
        for (int ahead = 0; ahead < stride * TILE; ahead += 16) __builtin_prefetch(weight + (words + k) * TILE + ahead, 0, 2);
        add_words(sums, inputs + k, weight + k, words, stride, bands, is_bfloat16);
    }
    for (; k < words; k++) add_words(sums, inputs + k, weight + k, words, 1, bands, is_bfloat16);
#pragma GCC unroll 16
    for (int n = 0; n < TILE; n++)
#pragma GCC unroll 2
        for (int b = 0; b < bands; b++) {
            vector *target = &out[b * layer->outputs + first + n];
            if (layer->bias) sums[n][b] += layer->bias[first + n];
            if (first + n < next) continue;
            if (adds) *target += sums[n][b];
            else *target = sums[n][b];
        }
}

INLINE void tiles(const Linear *layer, const vector *inputs, vector *out, int64_t next, int64_t bands, int adds, int is_bfloat16) {
    for (; bands > 1; bands -= 2, inputs += 2 * layer->words, out += 2 * layer->outputs)
        tile(layer, inputs, out, next, 2, adds, is_bfloat16);
    if (bands) tile(layer, inputs, out, next, 1, adds, is_bfloat16);
}

/* Every thread of a parallel region calls this. With `adds`, the product is added to `out`. */
static void multiply(const Linear *layer, const vector *inputs, vector *out, int64_t bands, int adds, int is_bfloat16) {
#pragma omp for schedule(static)
    for (int64_t next = 0; next < layer->outputs; next += TILE) {
        if (is_bfloat16) tiles(layer, inputs, out, next, bands, adds, 1);
        else tiles(layer, inputs, out, next, bands, adds, 0);
    }
}

static void into_bands(const word *rows, vector *banded, int64_t count, int64_t features) {
#pragma omp for schedule(static)
    for (int64_t k = 0; k < features; k++)
        for (int64_t row = 0; row < count; row++) *at(banded, features, row, k) = rows[row * features + k];
}

static void out_of_bands(vector *banded, float *rows, int64_t count, int64_t features) {
#pragma omp for schedule(static)
    for (int64_t first = 0; first < features; first += 64) /* so that a stretch stays in the cache for all rows */
        for (int64_t row = 0; row < count; row++)
            for (int64_t k = first; k < first + 64 && k < features; k++) rows[row * features + k] = *at(banded, features, row, k);
}

/* The matrix units of newer Xeons are faster than this. */
int suits_bfloat16(void) {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
    return 1;
#endif
    return 0;
}

/* All three are contiguous. Returns 0 if there was no memory. */
int product(const word *rows, const word *weight, float *out, int64_t count, int64_t words, int64_t outputs,
            int64_t is_bfloat16, int64_t threads) {
    const Linear layer = {weight, 0, words, outputs};
    const int64_t bands = bands_for(count);
    vector *inputs = zeros(bands * (words + outputs));
    if (!inputs) return 0;
#pragma omp parallel num_threads(threads)
    {
        into_bands(rows, inputs, count, words);
        multiply(&layer, inputs, inputs + bands * words, bands, 0, is_bfloat16);
        out_of_bands(inputs + bands * words, out, count, outputs);
    }
    free(inputs);
    return 1;
}
