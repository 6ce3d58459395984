// The structs that Python passes in. library.py declares the same ones, field for field.
#pragma once

#include "element.h"
#include "thread_pool.h"

typedef enum { DONE, OUT_OF_RANGE, OUT_OF_MEMORY } Status;

// Packed as [panel][word of input][column of the panel], so a product reads it front to back.
// Both sizes are padded with zeros to a multiple of 64. Experts' matrices follow one another, so
// every array here may have more panels than `outputs` needs.
typedef struct {
    const word *weight;
    const float *bias;  // or NULL
    // A quantized weight is (level - zero) * scale * row_scale. `QuantizedMatrix` has the details.
    const void *scales;       // [panel][group][column of the panel]
    const uint8_t *zeros;     // like `scales`. If it is NULL, `zero` applies.
    const float *row_scales;  // or NULL
    int inputs, outputs;
    Coding coding;
    int group;  // inputs that share a scale
    int span;   // activations that share a scale. It divides both `group` and 64.
    int zero;
    int has_float_scales;  // They are bfloat16 otherwise.
    int is_rotated;
    uint8_t levels[16];  // of the NIBBLES, each under 128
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
    char *data;
    const float *key_scales, *value_scales;  // [KV head][dim], unless the pool holds ELEMENTS
    size_t block_stride, head_stride;        // These and the next are in bytes.
    size_t value_offset;  // from a key to its value. It is 0 for a latent, which is both.
    int blocks, heads, block_size, dim;
    Coding coding;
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

// Some of a paged row's keys. The batch's table begins with the block of `first`.
typedef struct {
    float *running;   // [token][head][dim sums, peak, total]: the softmax over the keys before
    int first, stop;  // positions, which are multiples of KEY_TILE unless they are past the row's end
} KeyTile;

typedef struct {
    Matrix gate_up, down;
    Epilogue activation;
    int count;
} Experts;

// A step's tokens with their chosen experts, and buffers that have a row for each choice.
typedef struct {
    const operand *in;
    const int64_t *chosen;  // [token][top_k]
    const float *weights;   // [token][top_k]
    float *out;
    operand *sorted, *gated;
    float *results;
    int tokens, top_k;
} Routed;

// `RecurrenceSpec` and `RecurrenceWeights`. Both dims are multiples of LANES.
typedef struct {
    const float *conv, *bias, *rates, *step_bias, *skips;
    int heads, key_heads, key_dim, value_dim, taps, channels, input_width, is_delta;
    int is_stepwise;  // It takes one token at a time, so the result does not depend on the segments.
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

enum { MAX_RANK = 512, RANK_STEP = 4, TILE_TOKENS = 4 };

// One module's update by one adapter. The rank is padded with zeros to a multiple of RANK_STEP.
typedef struct {
    const element *a;  // [RANK_STEP ranks][vector of inputs][rank of those][input]
    const element *b;  // [vector of outputs][word of ranks][output][rank of the word]
    int rank, vectors;
    int first, stride;  // Vector v is added to the product's outputs from `first + v * stride` on.
} LowRank;

typedef struct {
    const LowRank *parts;
    const int32_t *starts;  // A site has the parts from starts[site] up to starts[site + 1].
} Adapter;

// Some tokens that have the same adapter.
typedef struct {
    int slot, count, tokens[TILE_TOKENS];
} TokenTile;

// A step's adapters, and two buffers that have room for each of its tokens.
typedef struct {
    const Adapter *adapters;
    int32_t *slots;  // by token: an index into `adapters`, or -1
    TokenTile *tiles;
    float *gate_up;
    int count;
} Updates;

// The last three structs are for the whole pass.

typedef struct {
    const float *attention_norm, *mlp_norm, *key_scales, *value_scales;
    Rope rope;
    Softmax softmax;
    Matrix qkv, out, gate_up, down;
    Epilogue activation;
    int qkv_site, out_site, gate_up_site, down_site;  // or -1, where no adapter applies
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
    operand *normed, *attended, *gated;
    const bool *skipped;  // by layer, or NULL to run all. The last layer is never skipped.
    const Updates *updates;  // or NULL
} Step;

// Where one head's key for a slot lies.
INLINE char *key_at(const Kv *kv, int head, int block, int offset) {
    return kv->data + block * kv->block_stride + head * kv->head_stride + offset * bytes_of(kv->coding, kv->dim);
}

static bool all_below(const int32_t *values, size_t count, size_t limit) {
    bool below = true;
    for (size_t i = 0; i < count; i++) below &= values[i] >= 0 && (size_t)values[i] < limit;
    return below;
}
