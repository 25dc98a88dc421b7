/* The blocks of a Llama-like model in float32, for a pass in which each row decodes one token.
 *
 * Between its products, such a pass has a thousand small operations, and launching them from Python takes as long as
 * the products do. The structures here are declared again in llama.py.
 */
#include <math.h>

#include "product.c"

typedef float unaligned __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
enum { MOST_DIM = 256, CHUNK = 32 }; /* of a head, and the tokens whose keys and values fit in the nearest cache */

typedef struct {
    Linear qkv, out, gate_up, down;
    const float *before_attention, *before_mlp, *query_norm, *key_norm; /* the last two may be null */
    int64_t heads, key_heads, dim, window;
    double scale, epsilon;
} Block;

typedef struct {
    int64_t token, prefix_row, prefix_length, cached;
} Tail;

/* For each block in turn, its keys and then its values, as [rows][key heads][tokens][dim]. */
typedef struct {
    float *const *tensors;
    int64_t tokens;
} Cache;

INLINE float total(vector x) {
#ifdef __AVX512F__
    return _mm512_reduce_add_ps(x);
#else
    return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
#endif
}

INLINE float most(vector x, float least) {
#ifdef __AVX512F__
    const float found = _mm512_reduce_max_ps(x);
    return found > least ? found : least;
#else
    for (int i = 0; i < LANES; i++) least = x[i] > least ? x[i] : least;
    return least;
#endif
}

/* Lane i of the result is the total of parts[i]. There must be room for as many parts again. */
INLINE vector totals(vector *parts) {
#ifdef __AVX512F__
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
#pragma GCC unroll 16
    for (int i = 0; i < LANES - 1; i++) /* the sums of neighbouring lanes of two parts become a further part */
        parts[LANES + i] = _mm512_permutex2var_ps(parts[2 * i], even, parts[2 * i + 1]) +
                           _mm512_permutex2var_ps(parts[2 * i], odd, parts[2 * i + 1]);
    return parts[2 * LANES - 2];
#else
    vector result;
    for (int i = 0; i < LANES; i++) result[i] = total(parts[i]);
    return result;
#endif
}

INLINE vector choose(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

/* exp(x) for x <= 0, as 2^n times the Taylor series of the rest. Below -80 it is 0, and NaN stays NaN. */
INLINE vector exponential(vector x) {
    const float rounder = 0x1.8p23f; /* a sum with this has the nearest integer in its lowest bits */
    vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vector rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = {0}; /* ln 2 in two parts, the first exact */
#pragma GCC unroll 8
    for (int term = 8; term > 0; term--) series = series * rest * (1.0f / term) + 1.0f;
    return choose(x < -80.0f, (vector){0}, series * (vector)(((integers)shifted + 127) << 23));
}

static void rms_norm(const vector *states, vector *out, const float *weight, int64_t bands, int64_t width, float epsilon) {
#pragma omp for schedule(static)
    for (int64_t band = 0; band < bands; band++) {
        const vector *own = states + band * width;
        vector factor = {0};
        for (int64_t k = 0; k < width; k++) factor += own[k] * own[k];
        for (int lane = 0; lane < LANES; lane++) factor[lane] = 1 / sqrtf(factor[lane] / width + epsilon);
        for (int64_t k = 0; k < width; k++) out[band * width + k] = own[k] * factor * weight[k];
    }
}

static void swiglu(const vector *gate_up, vector *out, int64_t bands, int64_t width) {
#pragma omp for collapse(2) schedule(static)
    for (int64_t band = 0; band < bands; band++)
        for (int64_t k = 0; k < width; k++) {
            vector gate = gate_up[2 * band * width + k], up = gate_up[(2 * band + 1) * width + k];
            vector small = exponential(choose(gate > 0, -gate, gate));
            out[band * width + k] = choose(gate > 0, gate, gate * small) / (1 + small) * up;
        }
}

/* One head of a row's queries, keys and values. With tables, it is normalised and rotated. */
static void read_head(const Block *block, vector *qkv, int64_t row, int64_t head, const float *norm, const float *cos,
                      const float *sin, float *out) {
    const int64_t dim = block->dim, half = dim / 2;
    const word *first = at(qkv, block->qkv.outputs, row, head * dim);
    for (int64_t i = 0; i < dim; i++) out[i] = first[i * LANES];
    if (norm) {
        float squares = 0;
        for (int64_t i = 0; i < dim; i++) squares += out[i] * out[i];
        const float factor = 1 / sqrtf(squares / dim + (float)block->epsilon);
        for (int64_t i = 0; i < dim; i++) out[i] = out[i] * factor * norm[i];
    }
    for (int64_t i = 0; cos && i < half; i++) {
        const float low = out[i], high = out[half + i];
        out[i] = low * cos[i] - high * sin[i];
        out[half + i] = high * cos[half + i] + low * sin[half + i];
    }
}

/* One query's softmax so far: its highest score, and its sums of shares and of values relative to that. */
typedef struct {
    vector query[MOST_DIM / LANES], values[MOST_DIM / LANES];
    float highest, shares;
} Softmax;

INLINE void read_chunk(Softmax *state, const unaligned *keys, const unaligned *values, int count, int width) {
    vector scores[CHUNK / LANES], sums[MOST_DIM / LANES] = {0}, shares = {0};
    word *score = (word *)scores;
    float highest = state->highest;
    for (int v = 0; v * LANES < count; v++) {
        vector parts[2 * LANES];
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) {
            const int t = v * LANES + lane < count ? v * LANES + lane : 0;
            parts[lane] = (vector){0};
#pragma GCC unroll 4
            for (int i = 0; i < width; i++) parts[lane] += state->query[i] * keys[t * width + i];
        }
        scores[v] = totals(parts);
        highest = most(scores[v], highest);
    }
    for (int t = count; t % LANES; t++) score[t] = -INFINITY;
    for (int v = 0; v * LANES < count; v++) shares += scores[v] = exponential(scores[v] - highest);
    const float shrink = state->highest == highest ? 1 : expf(state->highest - highest);
#pragma GCC unroll 16
    for (int i = 0; i < width; i++) sums[i] = state->values[i] * shrink;
    for (int t = 0; t < count; t++)
#pragma GCC unroll 16
        for (int i = 0; i < width; i++) sums[i] += values[t * width + i] * score[t];
#pragma GCC unroll 16
    for (int i = 0; i < width; i++) state->values[i] = sums[i];
    state->shares = state->shares * shrink + total(shares);
    state->highest = highest;
}

/* The queries of one key head take each chunk in turn, while it is in the cache. */
static void read_tokens(Softmax *states, int64_t queries, const float *keys, const float *values, int64_t start,
                        int64_t stop, int dim) {
    for (start = start < 0 ? 0 : start; start < stop; start += CHUNK)
        for (Softmax *state = states; state < states + queries; state++) {
            const unaligned *k = (const unaligned *)(keys + start * dim), *v = (const unaligned *)(values + start * dim);
            const int count = stop - start < CHUNK ? stop - start : CHUNK;
            if (dim == 64) read_chunk(state, k, v, count, 64 / LANES); /* a known width keeps the sums in registers */
            else if (dim == 128) read_chunk(state, k, v, count, 128 / LANES);
            else read_chunk(state, k, v, count, dim / LANES);
        }
}

/* Adds each row's key and value to its tail, and attends to its prefix and its tail. */
static void attend(const Block *block, vector *qkv, vector *out, const Tail *rows, int64_t count, const float *cosines,
                   const float *sines, Cache prefixes, Cache tails) {
    const int64_t dim = block->dim, heads = block->heads, key_heads = block->key_heads, queries = heads / key_heads;
#pragma omp for collapse(2) schedule(static)
    for (int64_t head = 0; head < key_heads; head++)
        for (int64_t row = 0; row < count; row++) {
            const Tail tail = rows[row];
            const float *cos = cosines + row * dim, *sin = sines + row * dim;
            const int64_t own = (row * key_heads + head) * tails.tokens * dim;
            const int64_t shared = (tail.prefix_row * key_heads + head) * prefixes.tokens * dim;
            float *keys = tails.tensors[0] + own, *values = tails.tensors[1] + own;
            read_head(block, qkv, row, heads + head, block->key_norm, cos, sin, keys + tail.cached * dim);
            read_head(block, qkv, row, heads + key_heads + head, 0, 0, 0, values + tail.cached * dim);

            Softmax states[queries];
            for (int64_t q = 0; q < queries; q++) {
                states[q] = (Softmax){.highest = -INFINITY};
                read_head(block, qkv, row, head * queries + q, block->query_norm, cos, sin, (word *)states[q].query);
                for (int i = 0; i < dim / LANES; i++) states[q].query[i] *= (float)block->scale;
            }
            const int64_t first = block->window ? tail.prefix_length + tail.cached + 1 - block->window : 0;
            read_tokens(states, queries, prefixes.tensors[0] + shared, prefixes.tensors[1] + shared, first, tail.prefix_length, dim);
            read_tokens(states, queries, keys, values, first - tail.prefix_length, tail.cached + 1, dim);
            for (int64_t q = 0; q < queries; q++) {
                word *target = at(out, heads * dim, row, (head * queries + q) * dim);
                for (int64_t i = 0; i < dim; i++) target[i * LANES] = ((word *)states[q].values)[i] / states[q].shares;
            }
        }
}

/* Takes `states` [count][width] through the blocks, in place. Returns 0 if there was no memory. */
int run_blocks(const Block *blocks, int64_t depth, float *states, const Tail *rows, int64_t count, const float *cosines,
               const float *sines, const Cache *prefixes, const Cache *tails, int64_t threads) {
    const int64_t bands = bands_for(count), width = blocks->qkv.words;
    const int64_t room = bands * (width + blocks->qkv.outputs + blocks->gate_up.outputs);
    vector *residual = zeros(3 * room);
    if (!residual) return 0;
    vector *inputs = residual + room, *outputs = inputs + room;
#pragma omp parallel num_threads(threads)
    {
        into_bands(states, residual, count, width);
        for (int64_t i = 0; i < depth; i++) {
            const Block *block = blocks + i;
            const Cache own_prefixes = {prefixes->tensors + 2 * i, prefixes->tokens};
            const Cache own_tails = {tails->tensors + 2 * i, tails->tokens};
            rms_norm(residual, inputs, block->before_attention, bands, width, block->epsilon);
            multiply(&block->qkv, inputs, outputs, bands, 0, 0);
            attend(block, outputs, inputs, rows, count, cosines, sines, own_prefixes, own_tails);
            multiply(&block->out, inputs, residual, bands, 1, 0);
            rms_norm(residual, inputs, block->before_mlp, bands, width, block->epsilon);
            multiply(&block->gate_up, inputs, outputs, bands, 0, 0);
            swiglu(outputs, inputs, bands, block->down.words);
            multiply(&block->down, inputs, residual, bands, 1, 0);
        }
        out_of_bands(residual, states, count, width);
    }
    free(residual);
    return 1;
}
