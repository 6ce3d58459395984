// The operations that take each token alone: the norm, and the rotation that also stores the KV.
#pragma once

#include <math.h>

#include "../model.h"

enum { TOKENS_PER_TASK = 8 };

typedef void TokenTask(const void *job, size_t token);

typedef struct {
    TokenTask *each;
    const void *job;
    int tokens;
} TokenLoop;

static void token_task(const void *job, int index) {
    const TokenLoop *loop = job;
    int end = min((index + 1) * TOKENS_PER_TASK, loop->tokens);
    for (int token = index * TOKENS_PER_TASK; token < end; token++) loop->each(loop->job, token);
}

static void for_tokens(ThreadPool *threads, TokenTask *each, const void *job, int tokens) {
    parallel(threads, token_task, &(TokenLoop){each, job, tokens}, ceil_div(tokens, TOKENS_PER_TASK));
}

INLINE float inverse_rms(const float *x, int size, float eps) {
    floats squares = {0};
    for (int i = 0; i < size; i += LANES) {
        floats some = load_some(x + i, size - i);
        squares += some * some;
    }
    return 1 / sqrtf(sum_of(squares) / size + eps);
}

typedef struct {
    const float *x, *gain;
    operand *normed;
    int size, stride;
    float eps;
    const float *residual;  // If this is not NULL, it is added to x first, and `summed` gets the sum.
    float *summed;
} Norm;

static void normalize(const void *job, size_t token) {
    const Norm *n = job;
    size_t row = token * n->stride;
    const float *x = n->x + row;
    if (n->residual) {
        for (int i = 0; i < n->size; i++) n->summed[row + i] = x[i] + n->residual[row + i];
        x = n->summed + row;
    }
    float scale = inverse_rms(x, n->size, n->eps);
    for (int i = 0, left = n->size; left > 0; i += LANES, left -= LANES)
        store_some(n->normed + row + i, load_some(x + i, left) * scale * load_some(n->gain + i, left), left);
}

typedef struct {
    const Rope *rope;
    const Kv *kv;
    const int32_t *positions, *slots;
    const float *qkv;
    float *queries;  // This may be `qkv` itself.
    size_t qkv_stride, query_stride;
    int heads;
} Rotation;

INLINE void rotate(const Rope *rope, const float *angles, const float *gain, const float *from,
                   float *to, int dim) {
    if (gain) {
        float scale = inverse_rms(from, dim, rope->eps);
        for (int i = 0; i < dim; i++) to[i] = from[i] * scale * gain[i];
        from = to;
    }
    int half = rope->width / 2;
#pragma GCC ivdep
    for (int i = 0; i < half; i++) {
        float a = from[i], b = from[half + i];
        to[i] = a * angles[i] - b * angles[half + i];
        to[half + i] = b * angles[i] + a * angles[half + i];
    }
    for (int i = rope->width; i < dim; i++) to[i] = from[i];
}

// Writes a key or a value into the pool.
INLINE void store_vector(const Kv *kv, char *to, const float *x, const float *scales, int head) {
    for (int i = 0, left = kv->dim; left > 0; i += LANES, left -= LANES) {
        floats some = load_some(x + i, left), spare;
        if (kv->coding != ELEMENTS) some /= load_some(scales + head * kv->dim + i, left);
        char *at = to + bytes_of(kv->coding, i);
        store(kv->coding, left >= LANES ? at : (char *)&spare, some);
        if (left < LANES) memcpy(at, &spare, bytes_of(kv->coding, left));
    }
}

static void rotate_and_store(const void *job, size_t token) {
    const Rotation *r = job;
    const Kv *kv = r->kv;
    int dim = kv->dim, slot = r->slots[token];
    const float *angles = r->rope->table + (size_t)r->positions[token] * r->rope->width;
    const float *x = r->qkv + token * r->qkv_stride;
    for (int head = 0; head < r->heads; head++, x += dim)
        rotate(r->rope, angles, r->rope->q_norm, x, r->queries + token * r->query_stride + head * dim, dim);
    for (int head = 0; head < kv->heads; head++, x += dim) {
        float rotated[dim];
        rotate(r->rope, angles, r->rope->k_norm, x, rotated, dim);
        char *key = key_at(kv, head, slot / kv->block_size, slot % kv->block_size);
        store_vector(kv, key, rotated, kv->key_scales, head);
        store_vector(kv, key + kv->value_offset, x + kv->heads * dim, kv->value_scales, head);
    }
}
