// The recurrence of a gated delta net or of Mamba 2. layers/kernels.py gives the maths.
// A task takes one head through a chain of segments, a chunk of tokens at a time. Each chunk reads
// the state twice: once to query it, and once to update it.
#pragma once

#include <math.h>
#include <string.h>

#include "../model.h"

enum { CHUNK = TILE_ROWS };  // A chunk's queries and keys then have one register of sums each.

// The scalars of one chunk. Each matrix is [later token][earlier token].
typedef struct {
    float strength[CHUNK], decay[CHUNK];  // The decay counts from the chunk's start.
    float to_end[CHUNK];                  // the decay from a token to the chunk's end
    float key_key[CHUNK][CHUNK], query_key[CHUNK][CHUNK];  // products, decayed
} Gates;

// Where a head's query, key and value begin among the channels. A head keeps them in that order.
typedef struct {
    int start[3], size[3], width;
} HeadChannels;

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

// Appends tokens to `inputs`, after the history that it begins with, and activates their convolution.
static void convolve(const Recurrence *r, const HeadChannels *c, const float *x, int tokens,
                     float inputs[][c->width], float qkv[][c->width]) {
    for (int t = 0; t < tokens; t++, x += r->input_width)
        for (int part = 0, at = 0; part < 3; part++)
            for (int from = c->start[part]; from < c->start[part] + c->size[part]; from += LANES, at += LANES) {
                *(floats *)&inputs[t + r->taps - 1][at] = *(const floats *)(x + from);
                floats sum = *(const floats *)(r->bias + from);
                for (int tap = 0; tap < r->taps; tap++)
                    sum += *(const floats *)(r->conv + tap * r->channels + from) * *(floats *)&inputs[t + tap][at];
                *(floats *)&qkv[t][at] = sum * sigmoid(sum, false);
            }
}

static void find_gates(const Recurrence *r, int head, const float *x, int tokens, int width,
                       float qkv[][width], Gates *g) {
    int dim = r->key_dim;
    for (int t = 0; t < tokens; t++, x += r->input_width) {
        float raw = x[r->channels + head] + r->step_bias[head];
        float step = g->strength[t] = raw > 20 ? raw : log1pf(expf(raw));
        if (r->is_delta) {
            g->strength[t] = 1 / (1 + expf(-x[r->channels + r->heads + head]));
            scale_to_length(qkv[t], dim, 1 / sqrtf(dim));
            scale_to_length(qkv[t] + dim, dim, 1);
        }
        float decay = expf(step * r->rates[head]);
        g->decay[t] = flushed(decay * (t ? g->decay[t - 1] : 1));
        for (int s = 0; s <= t; s++) {
            float between = g->to_end[s] = s == t ? 1 : flushed(g->to_end[s] * decay);
            g->query_key[t][s] = between * dot_product(qkv[t], qkv[s] + dim, dim);
            if (r->is_delta && s < t) g->key_key[t][s] = between * dot_product(qkv[t] + dim, qkv[s] + dim, dim);
        }
    }
}

// Takes LANES columns of the state through a chunk. Columns never affect each other.
INLINE void scan_columns(const Recurrence *r, const Gates *g, int tokens, bool is_delta, int width,
                         float qkv[][width], int column, float skip, const float *from, float *to,
                         float *out) {
    int dim = r->key_dim, stride = r->value_dim;
    floats read[CHUNK] = {0}, known[CHUNK] = {0}, update[CHUNK];
    for (int i = 0; i < dim; i++) {
        floats row = *(const floats *)(from + i * stride + column);
        UNROLL for (int t = 0; t < tokens; t++) {
            read[t] += qkv[t][i] * row;
            if (is_delta) known[t] += qkv[t][dim + i] * row;
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        floats value = *(floats *)&qkv[t][2 * dim + column], news = value;
        if (is_delta) {
            news -= g->decay[t] * known[t];
            UNROLL for (int s = 0; s < t; s++) news -= g->key_key[t][s] * update[s];
        }
        update[t] = g->strength[t] * news;
        floats result = g->decay[t] * read[t] + skip * value;
        UNROLL for (int s = 0; s <= t; s++) result += g->query_key[t][s] * update[s];
        *(floats *)(out + t * r->heads * stride + column) = result;
    }
    UNROLL for (int t = 0; t < tokens; t++) update[t] *= g->to_end[t];
    for (int i = 0; i < dim; i++) {
        floats row = g->decay[tokens - 1] * *(const floats *)(from + i * stride + column);
        UNROLL for (int t = 0; t < tokens; t++) row += qkv[t][dim + i] * update[t];
        *(floats *)(to + i * stride + column) = row;
    }
}

static void run_segment(const Recurrence *r, const Scan *s, const Segment *segment, int head) {
    int dim = r->key_dim, keys = r->key_heads * dim, key = head / (r->heads / r->key_heads) * dim;
    HeadChannels c = {{key, keys + key, 2 * keys + head * r->value_dim}, {dim, dim, r->value_dim}, 2 * dim + r->value_dim};
    size_t matrix = dim * r->value_dim, history = (r->taps - 1) * c.width * sizeof(float);
    float *states = s->states + head * s->head_stride, *to = states + segment->destination * s->slot_stride;
    const float *from = segment->source < 0 ? memset(to, 0, matrix * sizeof(float) + history)
                                            : states + segment->source * s->slot_stride;
    // The state is read column by column, which the hardware's prefetcher would not follow.
    for (size_t i = 0; i < matrix; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(from + i, 0, 2);

    _Alignas(CACHE_LINE) float inputs[r->taps - 1 + CHUNK][c.width], qkv[CHUNK][c.width];
    memcpy(inputs, from + matrix, history);
    for (int first = segment->first, end = first + segment->tokens; first < end; first += CHUNK, from = to) {
        int tokens = min(CHUNK, end - first);
        const float *x = s->in + (size_t)first * r->input_width;
        float *out = s->out + ((size_t)first * r->heads + head) * r->value_dim, skip = r->skips[head];
        Gates gates;
        convolve(r, &c, x, tokens, inputs, qkv);
        memmove(inputs, inputs[tokens], history);
        find_gates(r, head, x, tokens, c.width, qkv, &gates);
        // Unrolling makes a copy of the scan for each length and rule, with its sums in registers.
        for (int column = 0; column < r->value_dim; column += LANES)
            UNROLL for (int copy = 0; copy < 2 * CHUNK; copy++)
                if (copy == 2 * (tokens - 1) + r->is_delta)
                    scan_columns(r, &gates, copy / 2 + 1, copy % 2, c.width, qkv, column, skip, from, to, out);
    }
    memcpy(to + matrix, inputs, history);
}

typedef struct {
    const Recurrence *recurrence;
    const Scan *scan;
} ScanJob;

static void chain_task(const void *job, int index) {
    const Recurrence *r = ((const ScanJob *)job)->recurrence;
    const Scan *s = ((const ScanJob *)job)->scan;
    int first = index / r->heads;
    for (int at = s->segments[first].follows ? -1 : first; at >= 0; at = s->segments[at].next)
        run_segment(r, s, &s->segments[at], index % r->heads);
}

static Status run_recurrence(ThreadPool *threads, const Recurrence *r, const Scan *s) {
    for (const Segment *each = s->segments; each < s->segments + s->segment_count; each++)
        if (each->source >= s->slots || !all_below(&each->destination, 1, s->slots)) return OUT_OF_RANGE;
    parallel(threads, chain_task, &(ScanJob){r, s}, s->segment_count * r->heads);
    return DONE;
}
