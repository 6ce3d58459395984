// What the two attention kernels share. They give the same bits, because both follow these rules:
//
// - Keys are taken in tiles that start at multiples of KEY_TILE, wherever a step begins or ends.
// - A score is summed over the dims in order. A tile's weights and values are summed over its keys
//   in order, and a key that a query does not see has a weight of exactly zero.
// - Each tile has a softmax of its own, and `merge` adds the tiles in order.
//
// Queries are scaled so that weights are 2^score.
#pragma once

#include <math.h>

#include "../model.h"

enum { KEY_TILE = 96 };
#define LOWEST -1e30f  // This is finite, so that it can be subtracted from itself.

// The work of one task: some of a row's tokens, over some of its keys, for one KV head.
typedef struct {
    int row, head;
    int token, tokens;  // in the batch
    int key, key_end;   // positions
    int tiles;          // how many decode pieces its row and head have, if this is their first
    float *partial;     // a decode piece's result: [query head][dim sums, peak, total]
} Piece;

typedef struct {
    const Batch *batch;
    Kv kv;
    Softmax softmax;
    const float *queries;
    operand *results;
    size_t query_stride, result_stride;
    int group;            // query heads for each KV head
    const KeyTile *tile;  // NULL means all of each row's keys.
    // `attend` fills in the rest.
    Piece *chunks, *decodes;
    int chunk_count, decode_count;
} Attention;

// Calls a function whose first argument is the pool's coding, with that coding as a constant.
#define FOR_CODING(a, function, ...)                            \
    switch ((a)->kv.coding) {                                   \
        case INT8: function(INT8, __VA_ARGS__); break;          \
        case FP8: function(FP8, __VA_ARGS__); break;            \
        default: function(ELEMENTS, __VA_ARGS__);               \
    }

// The piece's i-th query counts the heads of a token first.
INLINE int head_of(const Attention *a, const Piece *p, int i) { return p->head * a->group + i % a->group; }
INLINE size_t query_offset(const Attention *a, const Piece *p, int i, size_t stride) {
    return (p->token + i / a->group) * stride + head_of(a, p, i) * a->kv.dim;
}

INLINE int first_key(const Attention *a) { return a->tile ? a->tile->first : 0; }
INLINE int key_limit(const Attention *a, int end) { return a->tile ? min(end, a->tile->stop) : end; }
INLINE bool ends_softmax(const Attention *a) { return !a->tile || a->tile->stop >= a->batch->lengths[0]; }

// Where a query's softmax waits for the next of a paged row's tiles.
INLINE float *running_of(const Attention *a, const Piece *p, int i) {
    size_t query = (size_t)(p->token + i / a->group) * a->kv.heads * a->group + head_of(a, p, i);
    return a->tile->running + query * (a->kv.dim + 2);
}

// Stores x * factor. For an 8-bit pool it applies the head's `scales` too, which spares every key or value.
INLINE void store_scaled(const Attention *a, const Piece *p, int dim, operand *to, const float *x, float factor,
                         const float *scales) {
    for (int i = 0, left = dim; left > 0; i += LANES, left -= LANES) {
        floats some = load_some(x + i, left) * factor;
        if (a->kv.coding != ELEMENTS) some *= load_some(scales + p->head * dim + i, left);
        store_some(to + i, some, left);
    }
}

INLINE void load_query(const Attention *a, const Piece *p, int i, int dim, void *to) {
    const float *query = a->queries + query_offset(a, p, i, a->query_stride);
    store_scaled(a, p, dim, to, query, a->softmax.scale * LOG2_E, a->kv.key_scales);
}

INLINE void store_result(const Attention *a, const Piece *p, int i, int dim, const float *sums, float total) {
    operand *result = a->results + query_offset(a, p, i, a->result_stride);
    store_scaled(a, p, dim, result, sums, 1 / total, a->kv.value_scales);
}

// A softmax starts with one score that has no value. Without sinks, it is too low to count.
INLINE float sink_of(const Attention *a, const Piece *p, int i) {
    return a->softmax.sinks ? a->softmax.sinks[head_of(a, p, i)] * LOG2_E : LOWEST;
}

// cap * tanh(score / cap), for scores in base 2.
static __attribute__((noinline)) floats soft_capped(floats scores, float cap) {
    return cap * LOG2_E * (2 * sigmoid(scores * (2 / (cap * LOG2_E)), false) - 1);
}

INLINE floats weight_of(floats score, floats peak, bool rough) {
    return choose(score - peak <= -100, splat(0), power_of_two(score - peak, rough));
}

// A key's weight. Where it will be a bfloat16 operand, its upper half is correctly rounded.
INLINE words key_weight(floats score, floats peak) {
    return (words)weight_of(score, peak, BFLOAT16) + (PACK == 2 ? 0x8000 : 0);
}

// The factors on a softmax so far and on its next tile.
typedef struct {
    floats old, tile;
} Merge;

INLINE Merge start_merge(floats *peak, floats tile_peak) {
    floats old = *peak;
    *peak = larger(old, tile_peak);
    return (Merge){weight_of(old, *peak, false), weight_of(tile_peak, *peak, false)};
}

INLINE floats merge(Merge m, floats old, floats tile) { return fused(old, m.old, tile * m.tile); }

// Lists where `count` keys lie, from position `first`. A position outside the piece gets the
// nearest one inside, so no kernel reads a slot that may hold anything, NaN included.
INLINE void find_keys(const Attention *a, const Piece *p, int first, int count, const char **keys) {
    int size = a->kv.block_size, start = max(first, p->key), stop = min(count, p->key_end - first);
    size_t key_bytes = bytes_of(a->kv.coding, a->kv.dim);
    const int32_t *block = a->batch->tables + (size_t)p->row * a->batch->table_width + (start - first_key(a)) / size;
    for (int i = start - first, offset = start % size; i < stop; offset = 0) {
        const char *key = key_at(&a->kv, p->head, *block++, offset);
        for (int end = min(stop, i + size - offset); i < end; key += key_bytes) keys[i++] = key;
    }
    for (int i = 0; i < start - first; i++) keys[i] = keys[start - first];
    for (int i = stop; i < count; i++) keys[i] = keys[stop - 1];
}
