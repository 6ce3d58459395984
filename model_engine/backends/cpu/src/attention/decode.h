// The decode kernel takes one token, and is memory-bound. It reads the pool once for all the query
// heads of a group. A piece is one tile of keys, so that threads can share a long row.
#pragma once

#include "softmax.h"

enum { MAX_QUERIES = 4 };  // the queries whose sums fit in registers together
enum { PIECES_PER_JOIN = 96 };

INLINE bool suits_decode(const Kv *kv) { return kv->dim % PANEL == 0 && kv->dim % (LANES * per_word(kv->coding)) == 0; }

// A piece's keys, in whole panels.
typedef struct {
    int first, count;
    const char *keys[KEY_TILE];
    size_t to_value;
} Tile;

// Prefetches the next piece's keys or values. It keeps pace with the reading of this piece's, because
// a burst would stall, but it goes in the order of the memory, which is faster than theirs.
typedef struct {
    const char *const *row;
    size_t start, at, end;  // from a key
} Prefetcher;

INLINE void prefetch_more(Prefetcher *p, size_t size) {
    UNROLL for (size_t line = 0; line < size; line += CACHE_LINE) __builtin_prefetch(*p->row + p->at + line);
    if ((p->at += size) == p->end) p->at = p->start, p->row++;
}

// Lays a PANEL of keys out as the columns of a matrix: [word of the head][half of the panel].
INLINE void transpose_keys(Coding coding, const char *const *keys, int dim, words (*columns)[2],
                           Prefetcher *next) {
    int spread = per_word(coding) / PACK;
    for (int v = 0; v < 2; v++, keys += LANES)
        for (int k = 0; k < dim / per_word(coding); k += LANES) {
            floats square[LANES];
            UNROLL for (int t = 0; t < LANES; t++) {
                square[t] = *(const floats *)(keys[t] + k * sizeof(word));
                prefetch_more(next, sizeof(floats));
            }
            transpose(square);
            UNROLL for (int n = 0; n < LANES; n++)
                UNROLL for (int i = 0; i < spread; i++)
                    columns[(k + n) * spread + i][v] = operands_in(coding, (words)square[n], i);
        }
}

INLINE void score_keys(int queries, const word *query, int dim, const words (*columns)[2], float *scores) {
    floats sum[MAX_QUERIES][2] = {0};
    for (int k = 0; k < dim / PACK; k++) tile_step(sum, queries, query + k, dim / PACK, columns[k]);
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < 2; v++) ((floats *)(scores + q * KEY_TILE))[v] = sum[q][v];
}

// Turns one query's scores into weights, and returns their peak.
static float weigh_keys(const Attention *a, const Piece *p, const Tile *tile, floats *scores, operand *weights) {
    floats peaks = splat(LOWEST);
    for (int n = 0; n < tile->count / LANES; n++) {
        ints position = lane_numbers() + tile->first + n * LANES;
        if (a->softmax.soft_cap) scores[n] = soft_capped(scores[n], a->softmax.soft_cap);
        scores[n] = choose((position < p->key) | (position >= p->key_end), splat(-INFINITY), scores[n]);
        peaks = larger(peaks, scores[n]);
    }
    float peak = largest_of(peaks);
    for (int n = 0; n < tile->count / LANES; n++) {
        words weight = key_weight(scores[n], splat(peak));
        store_operands(weights + n * LANES, (floats)(PACK == 2 ? weight & 0xffff0000 : weight));
    }
    return peak;
}

// Sums a PANEL of the values' dims, from `d`. The first panel also sums the weights.
INLINE void add_panel(Coding coding, int queries, const Tile *tile, const word *weights, int dim, int d,
                      bool is_first, float *partial, Prefetcher *next) {
    floats sum[MAX_QUERIES][2] = {0}, total[MAX_QUERIES] = {0};
    for (int t = 0; t < tile->count; t += PACK, weights++) {
        const char *values[PACK];
        UNROLL for (int i = 0; i < PACK; i++) {
            values[i] = tile->keys[t + i] + tile->to_value;
            prefetch_more(next, bytes_of(coding, PANEL));
        }
        words step[] = {interleave(coding, values, d), interleave(coding, values, d + LANES)};
        tile_step(sum, queries, weights, KEY_TILE / PACK, step);
        UNROLL for (int q = 0; q < queries * is_first; q++)
            total[q] = dot(total[q], weights[q * KEY_TILE / PACK] + (words){0}, ones());
    }
    UNROLL for (int q = 0; q < queries; q++, partial += dim + 2) {
        UNROLL for (int v = 0; v < 2; v++) ((floats *)(partial + d))[v] = sum[q][v];
        if (is_first) partial[dim + 1] = total[q][0];
    }
}

INLINE void add_values(Coding coding, int queries, const Tile *tile, const word *weights, int dim, float *partial,
                       Prefetcher next) {
    add_panel(coding, queries, tile, weights, dim, 0, true, partial, &next);
    for (int d = PANEL; d < dim; d += PANEL) add_panel(coding, queries, tile, weights, dim, d, false, partial, &next);
}

// Runs `body` for each run of at most MAX_QUERIES heads, with `queries` as a constant.
#define FOR_QUERIES(a, first, queries, body)                                  \
    for (int first = 0; first < (a)->group; first += MAX_QUERIES)             \
        UNROLL for (int queries = 1; queries <= MAX_QUERIES; queries++)       \
            if (queries == min((a)->group - first, MAX_QUERIES)) { body; }

static void decode_task(const void *job, int index) {
    const Attention *a = job;
    const Piece *p = &a->decodes[index], *next = p + (index + 1 < a->decode_count);
    int dim = a->kv.dim;
    Tile tile;
    tile.first = p->key / PANEL * PANEL, tile.count = round_up(p->key_end - tile.first, PANEL);
    tile.to_value = a->kv.value_offset;
    const char *upcoming[KEY_TILE];
    find_keys(a, p, tile.first, tile.count, tile.keys);
    find_keys(a, next, next->key / PANEL * PANEL, tile.count, upcoming);
    size_t size = bytes_of(a->kv.coding, dim);
    Prefetcher keys = {upcoming, 0, 0, size}, values = {upcoming, tile.to_value, tile.to_value, tile.to_value + size};

    _Alignas(CACHE_LINE) word query[a->group][dim / PACK], weights[a->group][KEY_TILE / PACK];
    _Alignas(CACHE_LINE) float scores[a->group][KEY_TILE];
    _Alignas(CACHE_LINE) words columns[dim / PACK][2];
    for (int q = 0; q < a->group; q++) load_query(a, p, q, dim, query[q]);
    for (int t = 0; t < tile.count; t += PANEL) {
        FOR_CODING(a, transpose_keys, tile.keys + t, dim, columns, &keys)
        FOR_QUERIES(a, q, queries, score_keys(queries, query[q], dim, columns, scores[q] + t))
    }
    for (int q = 0; q < a->group; q++)
        p->partial[q * (dim + 2) + dim] = weigh_keys(a, p, &tile, (floats *)scores[q], (operand *)weights[q]);
    FOR_QUERIES(a, q, queries,
                FOR_CODING(a, add_values, queries, &tile, weights[q], dim, p->partial + q * (dim + 2), values))
}

// Merges the tiles of one row and KV head, given the first.
static void join_tiles(const Attention *a, const Piece *p) {
    int dim = a->kv.dim;
    for (int q = 0; q < a->group; q++) {
        floats peak = splat(sink_of(a, p, q)), total = splat(1), sums[dim / LANES];
        float *running = a->tile ? running_of(a, p, q) : NULL;
        memset(sums, 0, sizeof sums);
        if (first_key(a)) {
            memcpy(sums, running, sizeof sums);
            peak = splat(running[dim]), total = splat(running[dim + 1]);
        }
        for (int t = 0; t < p->tiles; t++) {
            const float *partial = p[t].partial + q * (dim + 2);
            Merge factors = start_merge(&peak, splat(partial[dim]));
            total = merge(factors, total, splat(partial[dim + 1]));
            for (int n = 0; n < dim / LANES; n++) sums[n] = merge(factors, sums[n], ((const floats *)partial)[n]);
        }
        if (ends_softmax(a)) {
            store_result(a, p, q, dim, (const float *)sums, total[0]);
        } else {
            memcpy(running, sums, sizeof sums);
            running[dim] = peak[0], running[dim + 1] = total[0];
        }
    }
}

static void join_task(const void *job, int index) {
    const Attention *a = job;
    for (int i = index * PIECES_PER_JOIN; i < min((index + 1) * PIECES_PER_JOIN, a->decode_count); i++)
        if (a->decodes[i].tiles) join_tiles(a, &a->decodes[i]);
}
