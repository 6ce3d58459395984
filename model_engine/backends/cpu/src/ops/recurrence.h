// The recurrence of a gated delta net or of Mamba 2. layers/kernels.py gives the maths.
// A task takes a few heads that share a key through a chain of segments, a chunk of tokens at a time.
// Each chunk reads a head's state twice: once to query it, and once to update it.
#pragma once

#include <math.h>
#include <string.h>

#include "../model.h"

enum { CHUNK = TILE_ROWS };  // A chunk's queries and keys then have one register of sums each.
enum { MAX_TASK_HEADS = 8 };

// What the heads of a task share in one chunk. Each matrix is [later token][earlier token].
typedef struct {
    int tokens;
    const float *x;
    float *q, *k;  // [token][key_dim]
    float key_key[CHUNK][CHUNK], query_key[CHUNK][CHUNK];
} Chunk;

// One head's scalars in a chunk.
typedef struct {
    float strength[CHUNK];
    float decay[CHUNK];           // since the chunk's start
    float between[CHUNK][CHUNK];  // the decay from the earlier token to the later
} Gates;

// The channels of a query, a key or a value, and their last inputs: [taps - 1 + CHUNK][size].
typedef struct {
    int first, size;
    float *inputs;
} Convolution;

// A decay this small is as good as zero, and zero keeps slow denormals out of what follows.
INLINE float flushed(float decay) { return decay < 0x1p-60f ? 0 : decay; }

INLINE float dot_product(const float *a, const float *b, int size) {
    floats sum = {0};
    for (int i = 0; i < size; i += LANES) sum += *(const floats *)(a + i) * *(const floats *)(b + i);
    return sum_of(sum);
}

INLINE void scale_to_length(float *x, int size, float length) {
    float scale = length / sqrtf(dot_product(x, x, size) + 1e-6f);
    for (int i = 0; i < size; i += LANES) *(floats *)(x + i) *= scale;
}

// A head's history has a row for each past token: its query's inputs, its key's, and its value's.
static void move_history(const Recurrence *r, const Convolution *c, float *history, bool is_saving) {
    for (int t = 0; t < r->taps - 1; t++, history += 2 * r->key_dim + r->value_dim) {
        float *own = c->inputs + t * c->size;
        memcpy(is_saving ? history : own, is_saving ? own : history, c->size * sizeof(float));
    }
}

// Gives the activated convolution of a chunk's tokens, and keeps their inputs for the next chunk.
static void convolve(const Recurrence *r, const Convolution *c, const Chunk *chunk, float *out) {
    int size = c->size, past = r->taps - 1;
    for (int t = 0; t < chunk->tokens; t++)
        memcpy(c->inputs + (past + t) * size, chunk->x + t * r->input_width + c->first, size * sizeof(float));
    for (int t = 0; t < chunk->tokens; t++)
        for (int i = 0; i < size; i += LANES) {
            floats sum = *(const floats *)(r->bias + c->first + i);
            for (int tap = 0; tap < r->taps; tap++)
                sum += *(const floats *)(r->conv + tap * r->channels + c->first + i) *
                       *(floats *)(c->inputs + (t + tap) * size + i);
            *(floats *)(out + t * size + i) = sum * sigmoid(sum, false);
        }
    memmove(c->inputs, c->inputs + chunk->tokens * size, past * size * sizeof(float));
}

static void find_products(const Recurrence *r, Chunk *c) {
    for (int t = 0, dim = r->key_dim; t < c->tokens; t++) {
        float *q = c->q + t * dim, *k = c->k + t * dim;
        if (r->is_delta) {
            scale_to_length(q, dim, 1 / sqrtf(dim));
            scale_to_length(k, dim, 1);
            for (int s = 0; s < t; s++) c->key_key[t][s] = dot_product(k, c->k + s * dim, dim);
        }
        for (int s = 0; s <= t; s++) c->query_key[t][s] = dot_product(q, c->k + s * dim, dim);
    }
}

static void find_gates(const Recurrence *r, const Chunk *c, int head, Gates *g) {
    for (int t = 0; t < c->tokens; t++) {
        const float *x = c->x + t * r->input_width + r->channels + head;
        float raw = *x + r->step_bias[head], step = raw > 20 ? raw : log1pf(expf(raw));
        float decay = expf(step * r->rates[head]);
        g->strength[t] = r->is_delta ? 1 / (1 + expf(-x[r->heads])) : step;
        g->decay[t] = flushed(decay * (t ? g->decay[t - 1] : 1));
        for (int s = 0; s < t; s++) g->between[t][s] = flushed(decay * g->between[t - 1][s]);
        g->between[t][t] = 1;
    }
}

// Takes LANES columns of a state through a chunk. The last four pointers are to the first of those.
INLINE void scan_columns(const Recurrence *r, const Chunk *c, const Gates *g, int tokens, bool is_delta,
                         float skip, const float *values, const float *from, float *to, float *out) {
    int dim = r->key_dim, width = r->value_dim;
    floats read[CHUNK] = {0}, known[CHUNK] = {0}, update[CHUNK];
    for (int i = 0; i < dim; i++) {
        floats row = *(const floats *)(from + i * width);
        UNROLL for (int t = 0; t < tokens; t++) {
            read[t] += c->q[t * dim + i] * row;
            if (is_delta) known[t] += c->k[t * dim + i] * row;
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        floats value = *(const floats *)(values + t * width), news = value;
        if (is_delta) {
            news -= g->decay[t] * known[t];
            UNROLL for (int s = 0; s < t; s++) news -= g->between[t][s] * c->key_key[t][s] * update[s];
        }
        update[t] = g->strength[t] * news;
        floats result = g->decay[t] * read[t] + skip * value;
        UNROLL for (int s = 0; s <= t; s++) result += g->between[t][s] * c->query_key[t][s] * update[s];
        *(floats *)(out + t * r->heads * width) = result;
    }
    UNROLL for (int t = 0; t < tokens; t++) update[t] *= g->between[tokens - 1][t];
    const float *k = c->k, decay = g->decay[tokens - 1];
    for (int i = 0; i < dim; i++) {
        floats row = decay * *(const floats *)(from + i * width);
        UNROLL for (int t = 0; t < tokens; t++) row += k[t * dim + i] * update[t];
        *(floats *)(to + i * width) = row;
    }
}

static void scan_head(const Recurrence *r, const Chunk *c, int head, const Convolution *value,
                      const float *from, float *to, float *out) {
    _Alignas(CACHE_LINE) float values[CHUNK * r->value_dim];
    Gates gates;
    convolve(r, value, c, values);
    find_gates(r, c, head, &gates);
    // Unrolling makes a copy of the scan for each length and rule, with its sums in registers.
    for (int at = 0; at < r->value_dim; at += LANES)
        UNROLL for (int copy = 0; copy < 2 * CHUNK; copy++)
            if (copy == 2 * (c->tokens - 1) + r->is_delta)
                scan_columns(r, c, &gates, copy / 2 + 1, copy % 2, r->skips[head], values + at, from + at,
                             to + at, out + at);
}

static void run_segment(const Recurrence *r, const Scan *s, const Segment *segment, int head, int heads) {
    int dim = r->key_dim, width = r->value_dim, rows = r->taps - 1 + CHUNK;
    int keys = r->key_heads * dim, key = head / (r->heads / r->key_heads) * dim, matrix = dim * width;
    float *states = s->states + head * s->head_stride, *to = states + segment->destination * s->slot_stride;
    float *from = segment->source < 0 ? to : states + segment->source * s->slot_stride;
    _Alignas(CACHE_LINE) float key_inputs[2][rows * dim], value_inputs[heads][rows * width], qk[2][CHUNK * dim];
    Convolution shared[] = {{key, dim, key_inputs[0]}, {keys + key, dim, key_inputs[1]}}, values[heads];
    for (int h = 0; h < heads; h++) {
        float *state = from + h * s->head_stride;
        if (segment->source < 0) memset(state, 0, (matrix + (r->taps - 1) * (2 * dim + width)) * sizeof(float));
        values[h] = (Convolution){2 * keys + (head + h) * width, width, value_inputs[h]};
        move_history(r, &values[h], state + matrix + 2 * dim, false);
    }
    for (int i = 0; i < 2; i++) move_history(r, &shared[i], from + matrix + i * dim, false);

    int size = r->is_stepwise ? 1 : CHUNK;
    for (int first = segment->first, end = first + segment->tokens; first < end; first += size, from = to) {
        Chunk chunk = {min(size, end - first), s->in + (size_t)first * r->input_width, qk[0], qk[1]};
        for (int i = 0; i < 2; i++) convolve(r, &shared[i], &chunk, qk[i]);
        find_products(r, &chunk);
        for (int h = 0; h < heads; h++) {
            const float *state = from + h * s->head_stride;
            // A state is read column by column, which the hardware's prefetcher would not follow.
            for (int i = 0; i < matrix && first == segment->first; i += CACHE_LINE / sizeof(float))
                __builtin_prefetch(state + i, 0, 2);
            float *out = s->out + ((size_t)first * r->heads + head + h) * width;
            scan_head(r, &chunk, head + h, &values[h], state, to + h * s->head_stride, out);
        }
    }

    for (int h = 0; h < heads; h++)
        for (int i = 0; i < 3; i++)
            move_history(r, i < 2 ? &shared[i] : &values[h], to + h * s->head_stride + matrix + i * dim, true);
}

typedef struct {
    const Recurrence *recurrence;
    const Scan *scan;
    int heads;  // in a task
} ScanJob;

static void chain_task(const void *job, int index) {
    const ScanJob *j = job;
    const Segment *segments = j->scan->segments;
    int tasks = j->recurrence->heads / j->heads, first = index / tasks;
    for (int at = segments[first].follows ? -1 : first; at >= 0; at = segments[at].next)
        run_segment(j->recurrence, j->scan, &segments[at], index % tasks * j->heads, j->heads);
}

static Status run_recurrence(ThreadPool *threads, const Recurrence *r, const Scan *s) {
    for (const Segment *each = s->segments; each < s->segments + s->segment_count; each++)
        if (each->source >= s->slots || !all_below(&each->destination, 1, s->slots)) return OUT_OF_RANGE;
    // Larger tasks repeat less work on the queries and keys, but every thread should get a few.
    int heads = min(MAX_TASK_HEADS, max(1, s->segment_count * r->heads / (2 * thread_count(threads))));
    while (r->heads / r->key_heads % heads) heads--;
    parallel(threads, chain_task, &(ScanJob){r, s, heads}, s->segment_count * r->heads / heads);
    return DONE;
}
