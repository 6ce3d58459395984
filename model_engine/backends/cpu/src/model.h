// The structs that Python passes in. library.py declares the same ones, field for field.
#pragma once

#include "element.h"
#include "thread_pool.h"

typedef enum { DONE, OUT_OF_RANGE, OUT_OF_MEMORY } Status;

// Packed as [panel][word of input][column of the panel], so a product reads it front to back.
// Both sizes are padded with zeros to whole panels.
typedef struct {
    const word *weight;
    const float *bias;  // or NULL
    int inputs, outputs;
} Matrix;

// What a product does with its sums. An activation takes panels of LANES gates, then their LANES
// up projections, and stores half as many elements.
typedef enum {
    WRITE,  // store as float32
    ADD,    // add to float32
    SILU,
    GELU_TANH,
    CLAMPED_SWIGLU,
} Epilogue;

typedef struct {
    const int32_t *tokens, *positions, *slots, *offsets, *lengths, *tables, *wanted;
    int token_count, row_count, wanted_count, table_width;
} Batch;

// One layer's view of the pool: [block][KV head][K or V][token][dim].
typedef struct {
    element *data;
    size_t block_stride, head_stride;
    size_t value_offset;  // from a key to its value. It is 0 for a latent, which is both.
    int blocks, heads, block_size, dim;
} Kv;

typedef struct {
    const float *q_norm, *k_norm;  // or NULL
    const float *table;            // [position][cosines, then sines]
    int context, width;            // the table's shape
    float eps;
} Rope;

typedef struct {
    const float *sinks;  // by head, or NULL
    float scale;
    float soft_cap;  // or 0
    int window;      // INT_MAX if there is none
} Softmax;

// The first expert's matrices. The others' weights and biases follow theirs.
typedef struct {
    Matrix gate_up, down;
    Epilogue activation;
    int count;
} Experts;

// A step's tokens with their chosen experts, and buffers that have a row for each choice.
typedef struct {
    const element *in;
    const int64_t *chosen;  // [token][top_k]
    const float *weights;   // [token][top_k]
    float *out;
    element *sorted, *gated;
    float *results;
    int tokens, top_k;
} Routed;

// `RecurrenceSpec` and `RecurrenceWeights`. Both dims are multiples of LANES.
typedef struct {
    const float *conv, *bias, *rates, *step_bias, *skips;
    int heads, key_heads, key_dim, value_dim, taps, channels, input_width, is_delta;
} Recurrence;

typedef struct {
    int32_t first, tokens, source, destination, next, follows;
} Segment;

// A step's tokens, and one layer's view of the states: [slot][head][matrix, then history].
typedef struct {
    const float *in;
    float *out, *states;
    const Segment *segments;
    size_t slot_stride, head_stride;
    int slots, segment_count;
} Scan;

// The last three structs are for the whole pass.

typedef struct {
    const float *attention_norm, *mlp_norm;
    Rope rope;
    Softmax softmax;
    Matrix qkv, out, gate_up, down;
    Epilogue activation;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    Matrix embedding;
    int layer_count, hidden_size, heads, vocab_size;
    float norm_eps;
} Model;

// A batch, the pool, and a buffer for each intermediate value, with a row for each token.
typedef struct {
    Batch batch;
    Kv kv;  // the first layer's. Each next layer's K and V follow.
    float *residual, *qkv;
    element *normed, *attended, *gated;
    const bool *skipped;  // by layer, or NULL to run all. The last layer is never skipped.
} Step;

// Where one head's key for a slot lies.
INLINE element *key_at(const Kv *kv, int head, int block, int offset) {
    return kv->data + block * kv->block_stride + head * kv->head_stride + (size_t)offset * kv->dim;
}

static bool all_below(const int32_t *values, size_t count, size_t limit) {
    bool below = true;
    for (size_t i = 0; i < count; i++) below &= values[i] >= 0 && (size_t)values[i] < limit;
    return below;
}
