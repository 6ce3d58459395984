// Attention for one token, which memory limits. It reads the pool in place, once for all the
// query heads of a group. A long row is cut into spans, so that threads can share it.
#pragma once

#include "attention.h"

enum { SPAN = 256, LOOKAHEAD = 32 };  // keys a piece, and how many of them prefetching leads by

INLINE bool suits_decode(int dim) { return dim % (LANES * PACK) == 0; }

INLINE void prefetch_row(const element *row, int dim) {
    for (int d = 0; d < dim; d += CACHE_LINE / sizeof(element)) __builtin_prefetch(row + d);
}

// One query's scores against LANES keys.
INLINE floats score_keys(const words *query, const element *const *keys, int vectors) {
    floats sum[LANES] = {0};
    for (int k = 0; k < vectors; k++)
        UNROLL for (int t = 0; t < LANES; t++)
            sum[t] = dot(sum[t], query[k], ((const words *)keys[t])[k]);
    UNROLL for (int n = LANES / 2; n >= 1; n /= 2)
        UNROLL for (int t = 0; t < n; t++) sum[t] = add_pairs(sum[2 * t], sum[2 * t + 1]);
    return sum[0];
}

// Adds LANES weighted values to one query's sums, which stay in the order that unpack() gives.
INLINE void add_values(floats (*sums)[PACK], const float *weights, const element *const *values,
                       int vectors) {
    for (int k = 0; k < vectors; k++) {
        floats sum[PACK] = {0};
        UNROLL for (int t = 0; t < LANES; t++)
            UNROLL for (int i = 0; i < PACK; i++)
                sum[i] += weights[t] * unpack(((const words *)values[t])[k], i);
        UNROLL for (int i = 0; i < PACK; i++) sums[k][i] += sum[i];
    }
}

INLINE void attend_decode(const Attention *a, const Piece *p, int dim) {
    int group = group_size(a->model), vectors = dim / (LANES * PACK);
    int count = p->key_end - p->key, padded = round_up(count, LANES);
    // Every row in the order read: the keys, the values, then the next piece's first keys.
    const element *rows[2 * SPAN + LOOKAHEAD], **values = rows + padded;
    find_keys(a, p, p->key, count, padded, rows);
    for (int t = 0; t < padded; t++) values[t] = rows[t] + a->step->block_size * dim;
    const Piece *next = p + 1 < a->decodes + a->decode_count ? p + 1 : p;
    find_keys(a, next, next->key, min(LOOKAHEAD, next->key_end - next->key), LOOKAHEAD, values + padded);

    _Alignas(CACHE_LINE) words queries[group][vectors];
    _Alignas(CACHE_LINE) floats scores[group][SPAN / LANES];
    _Alignas(CACHE_LINE) floats sums[group][vectors][PACK];
    for (int g = 0; g < group; g++) store_all((element *)queries[g], query_of(a, p, g), dim);
    for (int t = 0; t < padded; t += LANES)
        for (int g = 0; g < group; g++) {
            for (int i = g; i < LANES; i += group) prefetch_row(rows[t + i + LOOKAHEAD], dim);
            scores[g][t / LANES] = score_keys(queries[g], rows + t, vectors);
        }

    for (int g = 0; g < group; g++) {
        floats *score = scores[g], *last = &score[padded / LANES - 1], total = {0};
        *last = choose(lane_numbers() + padded - LANES < count, *last, splat(-INFINITY));
        floats peaks = *last;
        for (floats *s = score; s < last; s++) peaks = larger(peaks, *s);
        float peak = largest_of(peaks);
        for (floats *s = score; s <= last; s++) total += *s = power_of_two(*s - peak, HALF);
        p->partial[g * (dim + 2) + dim] = peak;
        p->partial[g * (dim + 2) + dim + 1] = sum_of(total);
    }

    memset(sums, 0, sizeof sums);
    for (int t = 0; t < padded; t += LANES)
        for (int g = 0; g < group; g++) {
            for (int i = g; i < LANES; i += group) prefetch_row(values[t + i + LOOKAHEAD], dim);
            add_values(sums[g], (const float *)scores[g] + t, values + t, vectors);
        }
    for (int g = 0; g < group; g++) memcpy(p->partial + g * (dim + 2), sums[g], sizeof sums[g]);
}

// Combines the spans of one row and KV head, given the first.
static void join_spans(const Attention *a, const Piece *p) {
    int dim = a->model->head_dim, group = group_size(a->model);
    int spans = ceil_div(a->step->lengths[p->row], SPAN);
    for (int g = 0; g < group; g++) {
        float peak = -INFINITY, total = 0, sums[dim], result[dim];
        memset(sums, 0, sizeof sums);
        for (int s = 0; s < spans; s++) peak = fmaxf(peak, p[s].partial[g * (dim + 2) + dim]);
        for (int s = 0; s < spans; s++) {
            const float *partial = p[s].partial + g * (dim + 2);
            float fade = exp2f(partial[dim] - peak);
            total += fade * partial[dim + 1];
            for (int d = 0; d < dim; d++) sums[d] += fade * partial[d];
        }
        for (int d = 0; d < dim; d += LANES * PACK)
            for (int lane = 0; lane < LANES; lane++)
                UNROLL for (int i = 0; i < PACK; i++)
                    result[d + lane * PACK + i] = sums[d + i * LANES + lane] / total;
        store_all(result_of(a, p, g), result, dim);
    }
}
