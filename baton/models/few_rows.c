/* out = rows @ weight.T for the few rows of a decoding pass.
 *
 * Such a product reads each weight once, so a general library spends its time repacking and waiting for memory. Here
 * the rows are transposed to lie across a vector's lanes. Weights are read where they lie, a tile of outputs at a time,
 * while the next tile's are fetched. A row's result does not depend on the other rows or on the number of threads.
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

INLINE vector multiply_add(vector sum, vector inputs, word weight, int is_bfloat16) {
#ifdef __AVX512BF16__
    if (is_bfloat16) return _mm512_dpbf16_ps(sum, (__m512bh)inputs, (__m512bh)_mm512_set1_ps(weight));
#endif
    return sum + inputs * weight;
}

/* TILE outputs for `count` rows, which lie in `vectors` vectors. */
INLINE void tile(const vector *inputs, const word *weight, float *out, int64_t count, int64_t words, int64_t outputs,
                 int vectors, int is_bfloat16) {
    vector sums[TILE][2] = {0};
    for (int64_t k = 0; k < words; k++) {
        __builtin_prefetch(weight + (words + k) * TILE);
#pragma GCC unroll 16
        for (int n = 0; n < TILE; n++)
#pragma GCC unroll 2
            for (int v = 0; v < vectors; v++)
                sums[n][v] = multiply_add(sums[n][v], inputs[v * words + k], weight[n * words + k], is_bfloat16);
    }
    vector held[TILE][2]; /* a copy that can be indexed, so that the sums stay in registers above */
#pragma GCC unroll 16
    for (int n = 0; n < TILE; n++)
        for (int v = 0; v < vectors; v++) held[n][v] = sums[n][v];
    for (int64_t row = 0; row < count; row++)
        for (int n = 0; n < TILE; n++) out[row * outputs + n] = ((word *)held[n])[row];
}

INLINE void tile_for_all_rows(const vector *inputs, const word *weight, float *out, int64_t count, int64_t words,
                              int64_t outputs, int is_bfloat16) {
    for (; count > 0; count -= 2 * LANES, inputs += 2 * words, out += 2 * LANES * outputs) {
        if (count > LANES) tile(inputs, weight, out, count < 2 * LANES ? count : 2 * LANES, words, outputs, 2, is_bfloat16);
        else tile(inputs, weight, out, count, words, outputs, 1, is_bfloat16);
    }
}

/* The matrix units of newer Xeons are faster than this. */
int suits_bfloat16(void) {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
    return 1;
#endif
    return 0;
}

/* All three are contiguous, and there are at least TILE outputs. Returns 0 if there was no memory. */
int product(const word *rows, const word *weight, float *out, int64_t count, int64_t words, int64_t outputs,
            int64_t is_bfloat16, int64_t threads) {
    size_t bytes = (count + LANES - 1) / LANES * words * sizeof(vector);
    vector *inputs = aligned_alloc(sizeof(vector), bytes);
    if (!inputs) return 0;
    memset(inputs, 0, bytes);
    for (int64_t row = 0; row < count; row++)
        for (int64_t k = 0; k < words; k++) ((word *)&inputs[row / LANES * words + k])[row % LANES] = rows[row * words + k];
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t next = 0; next < outputs; next += TILE) {
        int64_t first = next + TILE > outputs ? outputs - TILE : next; /* the last tile overlaps the one before */
        if (is_bfloat16) tile_for_all_rows(inputs, weight + first * words, out + first, count, words, outputs, 1);
        else tile_for_all_rows(inputs, weight + first * words, out + first, count, words, outputs, 0);
    }
    free(inputs);
    return 1;
}
