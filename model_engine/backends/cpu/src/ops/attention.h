// Paged attention. A step is cut into pieces, and each runs on the chunk kernel or the decode
// kernel. Both scale the queries so that softmax weights are 2^score.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../model.h"

// The work of one task: some of a row's tokens, over some of its keys, for one KV head.
typedef struct {
    int row, head;
    int token, tokens;   // in the batch
    int key, key_end;    // positions
    int spans;           // how many decode pieces its row and head have, if this is their first
    float *partial;      // a decode piece's result: [query head][dim sums, peak, total]
} Piece;

typedef struct {
    const Batch *batch;
    Kv kv;
    Softmax softmax;
    const float *queries;
    element *results;
    size_t query_stride, result_stride;
    int group;  // query heads for each KV head
    // `attend` fills in the rest.
    Piece *chunks, *decodes;
    int chunk_count, decode_count;
} Attention;

// The piece's i-th query and its result, counting the heads of a token first.
INLINE int head_of(const Attention *a, const Piece *p, int i) { return p->head * a->group + i % a->group; }
INLINE size_t query_offset(const Attention *a, const Piece *p, int i, size_t stride) {
    return (p->token + i / a->group) * stride + head_of(a, p, i) * a->kv.dim;
}
INLINE void load_query(const Attention *a, const Piece *p, int i, int dim, void *to) {
    store_all(to, a->queries + query_offset(a, p, i, a->query_stride), dim, a->softmax.scale * LOG2_E);
}
INLINE element *result_of(const Attention *a, const Piece *p, int i) {
    return a->results + query_offset(a, p, i, a->result_stride);
}

// A softmax starts with one score that has no value. Without sinks, it is too low to count.
INLINE float sink_of(const Attention *a, const Piece *p, int i) {
    return a->softmax.sinks ? a->softmax.sinks[head_of(a, p, i)] * LOG2_E : -1e30f;
}

// cap * tanh(score / cap), for scores in base 2.
static floats soft_capped(floats scores, float cap) {
    return cap * LOG2_E * (2 * sigmoid(scores * (2 / (cap * LOG2_E)), false) - 1);
}

// Lists where `count` keys lie, from position `first`, and repeats the last up to `padded`.
// So no kernel reads past a row's length, where the pool holds anything, NaN included.
INLINE void find_keys(const Attention *a, const Piece *p, int first, int count, int padded,
                      const element **keys) {
    int size = a->kv.block_size;
    const int32_t *block = a->batch->tables + (size_t)p->row * a->batch->table_width + first / size;
    for (int i = 0, offset = first % size; i < count; offset = 0) {
        const element *key = key_at(&a->kv, p->head, *block++, offset);
        for (int end = min(count, i + size - offset); i < end; key += a->kv.dim) keys[i++] = key;
    }
    for (int i = count; i < padded; i++) keys[i] = keys[count - 1];
}

// The chunk kernel takes many queries at once, and is compute-bound. Each query has a vector lane
// of its own, so both products run as matrix tiles and the running softmax never crosses lanes.

enum { CHUNK_QUERIES = 192, KEY_TILE = 96 };  // queries in a piece, and keys in a tile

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
INLINE void fold_keys(const Softmax *s, Queries *q, int first, int count, int dim, int width,
                      const element *keys, const word *values) {
    _Alignas(CACHE_LINE) floats scores[KEY_TILE][2];
    _Alignas(CACHE_LINE) words weights[KEY_TILE / PACK][2];
    floats peak[2] = {q->peak[0], q->peak[1]}, rescale[2];
    for (int t = 0; t < count; t += TILE_ROWS) {
        floats sum[TILE_ROWS][2] = {0};
        for (int k = 0; k < dim / PACK; k++)
            tile_step(sum, TILE_ROWS, (const word *)(keys + t * width) + k, width / PACK, q->query[k]);
        if (s->soft_cap)
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                UNROLL for (int v = 0; v < 2; v++) sum[r][v] = soft_capped(sum[r][v], s->soft_cap);
        if (first + t + TILE_ROWS - 1 > q->first || q->last - (first + t) >= s->window)
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                UNROLL for (int v = 0; v < 2; v++) {
                    ints age = q->position[v] - (first + t + r);
                    sum[r][v] = choose((age < 0) | (age >= s->window), splat(-INFINITY), sum[r][v]);
                }
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) peak[v] = larger(peak[v], scores[t + r][v] = sum[r][v]);
    }

    UNROLL for (int v = 0; v < 2; v++) {
        rescale[v] = power_of_two(q->peak[v] - peak[v], false);
        floats total = q->total[v] * rescale[v];
        for (int t = 0; t < count; t += PACK) {
            floats weight[PACK];
            UNROLL for (int i = 0; i < PACK; i++)
                total += weight[i] = power_of_two(scores[t + i][v] - peak[v], BFLOAT16);
            weights[t / PACK][v] = pack(weight);
        }
        q->peak[v] = peak[v];
        q->total[v] = total;
    }

    for (int d = 0; d < dim; d += TILE_ROWS) {
        floats sum[TILE_ROWS][2];
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) sum[r][v] = q->sum[d + r][v] * rescale[v];
        for (int k = 0; k < count / PACK; k++)
            tile_step(sum, TILE_ROWS, values + k * width + d, 1, weights[k]);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < 2; v++) q->sum[d + r][v] = sum[r][v];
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

INLINE void store_results(const Attention *a, const Piece *p, int dim, int first, const Queries *q,
                          int v) {
    int vectors = ceil_div(dim, LANES);
    _Alignas(CACHE_LINE) floats rows[LANES][vectors];
    floats scale = 1 / q->total[v];
    for (int k = 0; k < vectors; k++) {
        floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = q->sum[k * LANES + i][v] * scale;
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) rows[i][k] = square[i];
    }
    for (int lane = 0; lane < min(LANES, p->tokens * a->group - first); lane++)
        store_all(result_of(a, p, first + lane), (const float *)rows[lane], dim, 1);
}

INLINE void attend_chunk(const Attention *a, const Piece *p, int dim) {
    int width = round_up(dim, LANES), panels = ceil_div(p->tokens * a->group, PANEL);
    Queries queries[panels];
    _Alignas(CACHE_LINE) words packed[panels][round_up(dim / PACK, LANES)][2];
    _Alignas(CACHE_LINE) floats sums[panels][width][2];
    memset(sums, 0, sizeof sums);
    for (int n = 0; n < panels; n++) {
        Queries *q = &queries[n];
        *q = (Queries){.total = {splat(1), splat(1)}, .query = packed[n], .sum = sums[n]};
        for (int v = 0; v < 2; v++) load_queries(a, p, dim, n * PANEL + v * LANES, q, v);
        q->first = q->position[0][0];
    }

    _Alignas(CACHE_LINE) element keys[KEY_TILE * width];
    _Alignas(CACHE_LINE) word values[KEY_TILE / PACK * width];
    for (int first = p->key; first < p->key_end; first += KEY_TILE) {
        const element *from[KEY_TILE];
        int present = min(KEY_TILE, p->key_end - first), padded = round_up(present, TILE_ROWS);
        find_keys(a, p, first, present, padded, from);
        gather(from, padded, a->kv.value_offset, dim, width, keys, values);
        for (Queries *q = queries; q < queries + panels; q++) {
            if (q->last < first || q->first - (first + present - 1) >= a->softmax.window) continue;
            int visible = min(padded, round_up(q->last + 1 - first, TILE_ROWS));
            fold_keys(&a->softmax, q, first, visible, dim, width, keys, values);
        }
    }

    for (int n = 0; n < panels; n++)
        for (int v = 0; v < 2; v++) store_results(a, p, dim, n * PANEL + v * LANES, &queries[n], v);
}

// The decode kernel takes one token, and is memory-bound. It reads the KV pool in place, once for
// all the query heads of a group. A long row is cut into spans, so that threads can share it.

enum { SPAN = 256, LOOKAHEAD = 64 };  // keys in a piece, and the prefetch distance in keys
enum { MAX_QUERIES = 4 };            // the queries whose sums fit in registers together

INLINE bool suits_decode(int dim) { return dim % (LANES * PACK) == 0; }

// Loads the k-th vector of a row, and prefetches the same vector of a later row.
INLINE words read_row(const element *const *row, int k) {
    __builtin_prefetch((const words *)row[LOOKAHEAD] + k, 0, 2);
    return ((const words *)*row)[k];
}

// Lane t of scores[q] becomes query q times key t.
INLINE void score_keys(floats *scores, int count, int vectors, const words queries[][vectors],
                       const element *const *keys) {
    floats fours[MAX_QUERIES][LANES / 4];
    for (int n = 0; n < LANES / 4; n++) {
        floats sum[MAX_QUERIES][4] = {0};
        for (int k = 0; k < vectors; k++)
            UNROLL for (int t = 0; t < 4; t++) {
                words key = read_row(keys + 4 * n + t, k);
                UNROLL for (int q = 0; q < count; q++) sum[q][t] = dot(sum[q][t], queries[q][k], key);
            }
        UNROLL for (int q = 0; q < count; q++)
            fours[q][n] = add_pairs(add_pairs(sum[q][0], sum[q][1]), add_pairs(sum[q][2], sum[q][3]));
    }
    UNROLL for (int q = 0; q < count; q++) {
        floats *x = fours[q];
        UNROLL for (int n = LANES / 8; n >= 1; n /= 2)
            UNROLL for (int i = 0; i < n; i++) x[i] = add_pairs(x[2 * i], x[2 * i + 1]);
        scores[q] = x[0];
    }
}

// Adds LANES weighted values to each query's sums, which stay in the order that unpack() gives.
INLINE void add_values(int count, int vectors, floats sums[][vectors][PACK],
                       const element weights[][LANES], const element *const *values) {
    for (int k = 0; k < vectors; k++) {
        floats sum[MAX_QUERIES][PACK];
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int i = 0; i < PACK; i++) sum[q][i] = sums[q][k][i];
        for (int t = 0; t < LANES; t += PACK) {
            words rows[PACK];
            UNROLL for (int i = 0; i < PACK; i++) rows[i] = read_row(values + t + i, k);
            UNROLL for (int q = 0; q < count; q++) {
                words weight = *(const word *)&weights[q][t] + (words){0};
                UNROLL for (int i = 0; i < PACK; i++) sum[q][i] = dot(sum[q][i], weight, across(rows, i));
            }
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int i = 0; i < PACK; i++) sums[q][k][i] = sum[q][i];
    }
}

// Runs `count` query heads from `first`. `rows` lists the keys, then the values, in whole vectors.
INLINE void attend_heads(const Attention *a, const Piece *p, int dim, int first, int count,
                         const element *const *rows) {
    int vectors = dim / (LANES * PACK), keys = p->key_end - p->key, runs = ceil_div(keys, LANES);
    if (runs < 1) __builtin_unreachable();  // a piece has keys
    float *partial = p->partial + first * (dim + 2);
    _Alignas(CACHE_LINE) words queries[MAX_QUERIES][vectors];
    _Alignas(CACHE_LINE) floats scores[SPAN / LANES][MAX_QUERIES];
    _Alignas(CACHE_LINE) element weights[SPAN / LANES][MAX_QUERIES][LANES];
    _Alignas(CACHE_LINE) floats sums[MAX_QUERIES][vectors][PACK];
    for (int q = 0; q < count; q++) load_query(a, p, first + q, dim, queries[q]);
    for (int n = 0; n < runs; n++) score_keys(scores[n], count, vectors, queries, rows + n * LANES);

    for (int q = 0; q < count; q++) {
        if (a->softmax.soft_cap)
            for (int n = 0; n < runs; n++) scores[n][q] = soft_capped(scores[n][q], a->softmax.soft_cap);
        floats *last = &scores[runs - 1][q], total = {0};
        *last = choose(lane_numbers() + (runs - 1) * LANES < keys, *last, splat(-INFINITY));
        floats peaks = *last;
        for (int n = 0; n < runs; n++) peaks = larger(peaks, scores[n][q]);
        float peak = largest_of(peaks);
        for (int n = 0; n < runs; n++) {
            floats weight = power_of_two(scores[n][q] - peak, BFLOAT16);
            store(weights[n][q], weight);
            total += weight;
        }
        partial[q * (dim + 2) + dim] = peak;
        partial[q * (dim + 2) + dim + 1] = sum_of(total);
    }

    memset(sums, 0, count * sizeof sums[0]);
    for (int n = 0; n < runs; n++)
        add_values(count, vectors, sums, weights[n], rows + (runs + n) * LANES);
    for (int q = 0; q < count; q++) memcpy(partial + q * (dim + 2), sums[q], sizeof sums[q]);
}

INLINE void attend_decode(const Attention *a, const Piece *p, int dim) {
    // Every row in the order read: the keys, the values, then the next piece's first keys.
    const element *rows[2 * SPAN + LOOKAHEAD];
    int keys = p->key_end - p->key, padded = round_up(keys, LANES);
    find_keys(a, p, p->key, keys, padded, rows);
    for (int t = 0; t < padded; t++) rows[padded + t] = rows[t] + a->kv.value_offset;
    const Piece *next = p + 1 < a->decodes + a->decode_count ? p + 1 : p;
    keys = min(LOOKAHEAD, next->key_end - next->key);
    find_keys(a, next, next->key, keys, LOOKAHEAD, rows + 2 * padded);

    for (int first = 0; first < a->group; first += MAX_QUERIES)
        UNROLL for (int count = 1; count <= MAX_QUERIES; count++)
            if (count == min(a->group - first, MAX_QUERIES)) attend_heads(a, p, dim, first, count, rows);
}

// Combines the spans of one row and KV head, given the first.
static void join_spans(const Attention *a, const Piece *p) {
    int dim = a->kv.dim, spans = p->spans;
    for (int g = 0; g < a->group; g++) {
        float sink = sink_of(a, p, g), peak = sink, sums[dim];
        memset(sums, 0, sizeof sums);
        for (int s = 0; s < spans; s++) peak = fmaxf(peak, p[s].partial[g * (dim + 2) + dim]);
        float total = a->softmax.sinks ? exp2f(sink - peak) : 0;
        for (int s = 0; s < spans; s++) {
            const float *partial = p[s].partial + g * (dim + 2);
            float rescale = exp2f(partial[dim] - peak);
            total += rescale * partial[dim + 1];
            for (int d = 0; d < dim; d++) sums[d] += rescale * partial[d];
        }
        for (int d = 0; d < dim; d += LANES) *(floats *)(sums + d) *= 1 / total;
        for (int d = 0; d < dim; d += LANES * PACK)
            *(words *)(result_of(a, p, g) + d) = pack((const floats *)(sums + d));
    }
}

// The rest of this file plans a step's pieces, and runs them on the thread pool.

enum { JOINS_PER_TASK = 32 };

// The first key that a query at this position sees.
INLINE int window_start(const Attention *a, int position) { return max(0, position - a->softmax.window + 1); }

static void list_decodes(Attention *a, int row, int head, int token) {
    int end = a->batch->lengths[row], start = window_start(a, end - 1);
    for (int key = start; key < end; key += SPAN, a->decode_count++) {
        int spans = key == start ? ceil_div(end - start, SPAN) : 0;
        if (a->decodes) a->decodes[a->decode_count] = (Piece){row, head, token, 1, key, min(key + SPAN, end), spans};
    }
}

static void list_chunks(Attention *a, int row, int head, int first, int end) {
    int max_tokens = max(1, CHUNK_QUERIES / a->group);
    for (int token = first; token < end; token += max_tokens, a->chunk_count++) {
        int tokens = min(max_tokens, end - token), position = a->batch->positions[token];
        Piece piece = {row, head, token, tokens, window_start(a, position), position + tokens};
        if (a->chunks) a->chunks[a->chunk_count] = piece;
    }
}

// Lists the pieces of every token, or of the wanted ones only. If the lists are NULL, it only
// counts.
static void list_pieces(Attention *a, bool wanted_only) {
    const Batch *b = a->batch;
    a->chunk_count = a->decode_count = 0;
    for (int row = 0, seen = 0; row < b->row_count; row++) {
        int end = b->offsets[row + 1], first = wanted_only ? end : b->offsets[row];
        for (; wanted_only && seen < b->wanted_count && b->wanted[seen] < end; seen++)
            first = min(first, b->wanted[seen]);
        for (int head = 0; head < a->kv.heads; head++)
            if (end - first == 1 && suits_decode(a->kv.dim))
                list_decodes(a, row, head, first);
            else
                list_chunks(a, row, head, first, end);
    }
}

// The usual head sizes get copies of the kernels with their loops unrolled.
#define FOR_HEAD_DIM(kernel, a, piece)                    \
    switch ((a)->kv.dim) {                                \
        case 64: kernel(a, piece, 64); break;             \
        case 128: kernel(a, piece, 128); break;           \
        default: kernel(a, piece, (a)->kv.dim);           \
    }

static void chunk_task(const void *job, int index) {
    const Attention *a = job;
    FOR_HEAD_DIM(attend_chunk, a, &a->chunks[index])
}

static void decode_task(const void *job, int index) {
    const Attention *a = job;
    FOR_HEAD_DIM(attend_decode, a, &a->decodes[index])
}

static void join_task(const void *job, int index) {
    const Attention *a = job;
    for (int i = index * JOINS_PER_TASK; i < min((index + 1) * JOINS_PER_TASK, a->decode_count); i++)
        if (a->decodes[i].spans) join_spans(a, &a->decodes[i]);
}

INLINE bool has_valid_tables(const Batch *b, const Kv *kv) {
    return all_below(b->tables, (size_t)b->row_count * b->table_width, kv->blocks);
}

// Returns false if memory ran out.
static bool attend(ThreadPool *threads, Attention *a, bool wanted_only) {
    list_pieces(a, wanted_only);
    size_t pieces = a->chunk_count + a->decode_count, partial = a->group * (a->kv.dim + 2);
    a->chunks = malloc((pieces + 1) * sizeof(Piece) + a->decode_count * partial * sizeof(float));
    if (!a->chunks) return false;
    a->decodes = a->chunks + a->chunk_count;
    list_pieces(a, wanted_only);
    for (int i = 0; i < a->decode_count; i++)
        a->decodes[i].partial = (float *)(a->chunks + pieces) + i * partial;

    parallel(threads, chunk_task, a, a->chunk_count);
    parallel(threads, decode_task, a, a->decode_count);
    parallel(threads, join_task, a, ceil_div(a->decode_count, JOINS_PER_TASK));
    free(a->chunks);
    return true;
}
