// The chunk kernel takes many queries at once, and is compute-bound. Each query has a vector lane
// of its own, so both products run as matrix tiles and the softmax never crosses lanes.
#pragma once

#include "softmax.h"

enum { CHUNK_QUERIES = 192 };  // in a piece

// A PANEL of queries, and their softmax so far.
typedef struct {
    ints position[2];
    floats peak[2], total[2];
    words (*query)[2];  // [word of the head]
    floats (*sum)[2];   // [dim]
    int first, last;    // positions
} Queries;

// Copies keys into rows of `width` operands, and values into words that run across tokens.
INLINE void gather(Coding coding, const char **from, int count, size_t to_value, int dim, int width,
                   operand *keys, word *values) {
    size_t size = bytes_of(coding, dim);
    for (int t = 0; t < count; t += PACK) {
        element spare[2][PACK][width];
        const char *rows[2][PACK];  // keys, then values
        UNROLL for (int part = 0; part < 2; part++)
            UNROLL for (int i = 0; i < PACK; i++) {
                rows[part][i] = from[t + i] + part * to_value;
                if (dim == width) continue;
                memset(spare[part][i], 0, sizeof spare[part][i]);
                rows[part][i] = memcpy(spare[part][i], rows[part][i], size);
            }
        UNROLL for (int i = 0; i < PACK; i++) {
            operand *key = keys + (t + i) * width;
            if (coding == ELEMENTS && sizeof(element) == sizeof(operand)) memcpy(key, rows[0][i], dim * sizeof *key);
            else for (int d = 0; d < width; d += LANES) store_operands(key + d, load(coding, rows[0][i], d));
        }
        for (int d = 0; d < width; d += LANES)
            *(words *)(values + t / PACK * width + d) = interleave(coding, rows[1], d);
    }
    memset(values + count / PACK * width, 0, TILE_ROWS * sizeof(word));  // The last tile of dims may read this far.
}

// Folds a tile of `count` gathered keys, from position `first`, into the queries' softmax.
INLINE void fold_keys(const Softmax *s, Queries *q, int first, int count, int dim, int width,
                      const operand *keys, const word *values) {
    _Alignas(CACHE_LINE) floats scores[KEY_TILE][2];
    _Alignas(CACHE_LINE) words weights[KEY_TILE / PACK][2];
    floats peak[2] = {splat(LOWEST), splat(LOWEST)};
    for (int t = 0; t < count; t += TILE_ROWS) {
        floats sum[TILE_ROWS][2] = {0};
        for (int k = 0; k < dim / PACK; k++)
            tile_step(sum, TILE_ROWS, (const word *)(keys + t * width) + k, width / PACK, q->query[k]);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) scores[t + r][v] = sum[r][v];
    }
    for (int t = 0; s->soft_cap && t < count; t++)
        for (int v = 0; v < 2; v++) scores[t][v] = soft_capped(scores[t][v], s->soft_cap);
    if (first + count - 1 > q->first || q->last - first >= s->window)
        for (int t = 0; t < count; t++)
            UNROLL for (int v = 0; v < 2; v++) {
                ints age = q->position[v] - (first + t);
                scores[t][v] = choose((age < 0) | (age >= s->window), splat(-INFINITY), scores[t][v]);
            }
    for (int t = 0; t < count; t += 2)
        UNROLL for (int v = 0; v < 2; v++) peak[v] = larger(peak[v], larger(scores[t][v], scores[t + 1][v]));

    floats total[2] = {0};
    for (int t = 0; t < count; t += PACK)
        UNROLL for (int v = 0; v < 2; v++) {
            words weight = key_weight(scores[t][v], peak[v]);
            if (PACK == 2) weight = paired(weight, key_weight(scores[t + 1][v], peak[v]));
            total[v] = dot(total[v], weights[t / PACK][v] = weight, ones());
        }
    Merge factors[2];
    UNROLL for (int v = 0; v < 2; v++) {
        factors[v] = start_merge(&q->peak[v], peak[v]);
        q->total[v] = merge(factors[v], q->total[v], total[v]);
    }

    for (int d = 0; d < dim; d += TILE_ROWS) {
        floats sum[TILE_ROWS][2] = {0};
        for (int k = 0; k < count / PACK; k++) tile_step(sum, TILE_ROWS, values + k * width + d, 1, weights[k]);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) q->sum[d + r][v] = merge(factors[v], q->sum[d + r][v], sum[r][v]);
    }
}

// Fills half `v` of a panel with the piece's queries from `first`. Spare lanes repeat the last.
INLINE void load_queries(const Attention *a, const Piece *p, int dim, int first, Queries *q, int v) {
    int vectors = ceil_div(dim, LANES * PACK);
    _Alignas(CACHE_LINE) floats rows[LANES][vectors];
    for (int lane = 0; lane < LANES; lane++) {
        int i = min(first + lane, p->tokens * a->group - 1);
        load_query(a, p, i, dim, rows[lane]);
        q->position[v][lane] = q->last = a->batch->positions[p->token] + i / a->group;
        q->peak[v][lane] = sink_of(a, p, i);
    }
    for (int k = 0; k < vectors; k++) {
        floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = rows[i][k];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) q->query[k * LANES + i][v] = (words)square[i];
    }
}

INLINE void store_results(const Attention *a, const Piece *p, int dim, int first, const Queries *q, int v) {
    int vectors = ceil_div(dim, LANES);
    _Alignas(CACHE_LINE) floats rows[LANES][vectors];
    for (int k = 0; k < vectors; k++) {
        floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = q->sum[k * LANES + i][v];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) rows[i][k] = square[i];
    }
    for (int lane = 0; lane < min(LANES, p->tokens * a->group - first); lane++)
        store_result(a, p, first + lane, dim, (const float *)rows[lane], q->total[v][lane]);
}

// Copies half `v` of a panel's softmax from the tiles before this one, or for those after it.
static void carry_softmax(const Attention *a, const Piece *p, int first, Queries *q, int v, bool is_saving) {
    int dim = a->kv.dim;
    for (int lane = 0; lane < min(LANES, p->tokens * a->group - first); lane++) {
        float *running = running_of(a, p, first + lane);
        for (int d = 0; d < dim + 2; d++) {
            floats *own = d < dim ? &q->sum[d][v] : d == dim ? &q->peak[v] : &q->total[v];
            if (is_saving) running[d] = (*own)[lane];
            else (*own)[lane] = running[d];
        }
    }
}

INLINE void attend_chunk(const Attention *a, const Piece *p, int dim) {
    int width = round_up(dim, LANES), panels = ceil_div(p->tokens * a->group, PANEL);
    Queries queries[panels];
    _Alignas(CACHE_LINE) words packed[panels][round_up(dim / PACK, LANES)][2];
    _Alignas(CACHE_LINE) floats sums[panels][round_up(width, TILE_ROWS)][2];
    memset(sums, 0, sizeof sums);
    for (int n = 0; n < panels; n++) {
        Queries *q = &queries[n];
        *q = (Queries){.total = {splat(1), splat(1)}, .query = packed[n], .sum = sums[n]};
        for (int v = 0; v < 2; v++) load_queries(a, p, dim, n * PANEL + v * LANES, q, v);
        for (int v = 0; v < 2 && first_key(a); v++) carry_softmax(a, p, n * PANEL + v * LANES, q, v, false);
        q->first = q->position[0][0];
    }

    _Alignas(CACHE_LINE) operand keys[KEY_TILE * width];
    _Alignas(CACHE_LINE) word values[KEY_TILE / PACK * width + TILE_ROWS];
    for (int first = p->key / KEY_TILE * KEY_TILE; first < p->key_end; first += KEY_TILE) {
        const char *from[KEY_TILE];
        int present = min(KEY_TILE, p->key_end - first), padded = round_up(present, TILE_ROWS);
        find_keys(a, p, first, padded, from);
        FOR_CODING(a, gather, from, padded, a->kv.value_offset, dim, width, keys, values)
        for (Queries *q = queries; q < queries + panels; q++) {
            if (q->last < first || q->first - (first + present - 1) >= a->softmax.window) continue;
            int visible = min(padded, round_up(q->last + 1 - first, TILE_ROWS));
            fold_keys(&a->softmax, q, first, visible, dim, width, keys, values);
        }
    }

    for (int n = 0; n < panels; n++)
        for (int v = 0; v < 2; v++)
            if (ends_softmax(a)) store_results(a, p, dim, n * PANEL + v * LANES, &queries[n], v);
            else carry_softmax(a, p, n * PANEL + v * LANES, &queries[n], v, true);
}

// The usual head sizes get copies of the kernel with their loops unrolled.
static void chunk_task(const void *job, int index) {
    const Attention *a = job;
    switch (a->kv.dim) {
        case 64: attend_chunk(a, &a->chunks[index], 64); break;
        case 128: attend_chunk(a, &a->chunks[index], 128); break;
        default: attend_chunk(a, &a->chunks[index], a->kv.dim);
    }
}
