// Attention for many queries at once, which arithmetic limits. Each query has a vector lane of
// its own, so both products run as matrix tiles and the running softmax never crosses lanes.
#pragma once

#include "attention.h"

enum { CHUNK_QUERIES = 192, STRETCH = 96 };  // queries a piece, and keys visited at a time

// A PANEL of queries, and their softmax so far.
typedef struct {
    ints position[2];
    floats peak[2], total[2];
    words (*query)[2];  // [word of the head]
    floats (*sum)[2];   // [dim]
    int first, last;    // positions
} Queries;

// Copies keys into rows of `width` elements, and values into words that run across tokens.
INLINE void gather(const element **from, int count, size_t to_value, int dim, int width,
                   element *keys, word *values) {
    for (int t = 0; t < count; t += PACK) {
        element spare[PACK][width];
        const element *rows[PACK];
        UNROLL for (int i = 0; i < PACK; i++) {
            memcpy(keys + (t + i) * width, from[t + i], dim * sizeof(element));
            rows[i] = from[t + i] + to_value;
            if (dim == width) continue;
            memset(spare[i], 0, sizeof spare[i]);
            rows[i] = memcpy(spare[i], rows[i], dim * sizeof(element));
        }
        for (int d = 0; d < width; d += LANES)
            *(words *)(values + t / PACK * width + d) = interleave(rows, d);
    }
}

// Folds `count` gathered keys, from position `first`, into the queries' softmax.
INLINE void visit(Queries *q, int first, int count, int dim, int width, const element *keys,
                  const word *values) {
    _Alignas(CACHE_LINE) floats scores[STRETCH][2];
    _Alignas(CACHE_LINE) words weights[STRETCH / PACK][2];
    floats peak[2] = {q->peak[0], q->peak[1]}, fade[2];
    for (int t = 0; t < count; t += TILE_ROWS) {
        floats sum[TILE_ROWS][2] = {0};
        for (int k = 0; k < dim / PACK; k++)
            tile_step(sum, TILE_ROWS, (const word *)(keys + t * width) + k, width / PACK, q->query[k]);
        if (first + t + TILE_ROWS - 1 > q->first)
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                UNROLL for (int v = 0; v < 2; v++)
                    sum[r][v] = choose(q->position[v] < first + t + r, splat(-INFINITY), sum[r][v]);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) peak[v] = larger(peak[v], scores[t + r][v] = sum[r][v]);
    }

    UNROLL for (int v = 0; v < 2; v++) {
        fade[v] = power_of_two(q->peak[v] - peak[v], false);
        floats total = q->total[v] * fade[v];
        for (int t = 0; t < count; t += PACK) {
            floats weight[PACK];
            UNROLL for (int i = 0; i < PACK; i++)
                total += weight[i] = power_of_two(scores[t + i][v] - peak[v], HALF);
            weights[t / PACK][v] = pack(weight);
        }
        q->peak[v] = peak[v];
        q->total[v] = total;
    }

    for (int d = 0; d < dim; d += TILE_ROWS) {
        floats sum[TILE_ROWS][2];
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) sum[r][v] = q->sum[d + r][v] * fade[v];
        for (int k = 0; k < count / PACK; k++)
            tile_step(sum, TILE_ROWS, values + k * width + d, 1, weights[k]);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) q->sum[d + r][v] = sum[r][v];
    }
}

INLINE void attend_chunk(const Attention *a, const Piece *p, int dim) {
    int group = group_size(a->model), width = round_up(dim, LANES);
    int count = p->tokens * group, panels = ceil_div(count, PANEL);
    int start = a->step->positions[p->token];
    Queries queries[panels];
    _Alignas(CACHE_LINE) words packed[panels][width / PACK][2];
    _Alignas(CACHE_LINE) floats sums[panels][width][2];
    memset(sums, 0, sizeof sums);
    for (int n = 0; n < panels; n++) {
        Queries *q = &queries[n];
        *q = (Queries){.peak = {splat(-INFINITY), splat(-INFINITY)}, .query = packed[n],
                       .sum = sums[n], .first = start + n * PANEL / group};
        for (int lane = 0; lane < PANEL; lane++) {
            int i = min(n * PANEL + lane, count - 1);  // spare lanes repeat the last query
            word query[width / PACK];
            store_all((element *)query, query_of(a, p, i), dim);
            for (int k = 0; k < dim / PACK; k++) ((word *)q->query[k])[lane] = query[k];
            ((int32_t *)q->position)[lane] = q->last = start + i / group;
        }
    }

    _Alignas(CACHE_LINE) element keys[STRETCH * width];
    _Alignas(CACHE_LINE) word values[STRETCH / PACK * width];
    for (int first = 0; first < p->key_end; first += STRETCH) {
        const element *from[STRETCH];
        int present = min(STRETCH, p->key_end - first), padded = round_up(present, TILE_ROWS);
        find_keys(a, p, first, present, padded, from);
        gather(from, padded, (size_t)a->step->block_size * dim, dim, width, keys, values);
        for (Queries *q = queries; q < queries + panels; q++) {
            if (q->last < first) continue;
            int visible = min(padded, round_up(q->last + 1 - first, TILE_ROWS));
            visit(q, first, visible, dim, width, keys, values);
        }
    }

    for (int n = 0; n < panels; n++) {
        for (int v = 0; v < 2; v++) {
            floats scale = 1 / queries[n].total[v];
            for (int d = 0; d < width; d++) sums[n][d][v] *= scale;
        }
        for (int lane = 0; lane < min(PANEL, count - n * PANEL); lane++) {
            float result[width];
            for (int d = 0; d < width; d++) result[d] = ((float *)sums[n][d])[lane];
            store_all(result_of(a, p, n * PANEL + lane), result, dim);
        }
    }
}
