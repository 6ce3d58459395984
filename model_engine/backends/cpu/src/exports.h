// The functions that Python calls. Each is built once for each type of element.
#pragma once

#include "ops/experts.h"
#include "ops/recurrence.h"
#include "forward.h"

EXPORT int NAMED(operand_bytes)(void) { return sizeof(operand); }

EXPORT Status NAMED(linear)(ThreadPool *threads, const Matrix *m, const operand *x, int rows,
                            Epilogue epilogue, void *out, const Updates *updates, int site) {
    return multiply_adapted(threads, m, x, rows, epilogue, out, updates, site) ? DONE : OUT_OF_MEMORY;
}

// Each head has a matrix in the stack, and its own rows of `x` and `out`.
EXPORT Status NAMED(head_linear)(ThreadPool *threads, const Matrix *stack, const operand *x, int rows,
                                 int heads, float *out) {
    Inputs in;
    if (!prepare_inputs(threads, &in, stack, x, (size_t)heads * rows)) return OUT_OF_MEMORY;
    Product products[heads];
    for (int head = 0; head < heads; head++) products[head] = plan_product(&in, head, head * rows, rows, WRITE, out);
    multiply_group(threads, products, heads);
    return DONE;
}

// The table's first `size` rows are real.
EXPORT Status NAMED(embed)(ThreadPool *threads, const Matrix *table, int size, const int32_t *tokens,
                           int count, float *out) {
    if (!all_below(tokens, count, size)) return OUT_OF_RANGE;
    embed(threads, table, tokens, count, out);
    return DONE;
}

// Torch's own rounds the last few numbers of a tensor in another way than the rest.
EXPORT Status NAMED(sigmoid)(ThreadPool *threads, const float *x, size_t count, float *out) {
    for (size_t i = 0; i < count; i += LANES) {
        int size = count - i < LANES ? count - i : LANES;
        floats y = sigmoid(load_some(x + i, size), false);
        if (size == LANES) *(floats *)(out + i) = y;
        else memcpy(out + i, &y, size * sizeof(float));
    }
    return (void)threads, DONE;
}

EXPORT Status NAMED(experts)(ThreadPool *threads, const Experts *experts, const Routed *routed) {
    return run_experts(threads, experts, routed);
}

EXPORT Status NAMED(add_norm)(ThreadPool *threads, const float *x, const float *residual,
                              const float *gain, operand *normed, float *summed, int tokens,
                              int size, float eps) {
    for_tokens(threads, normalize, &(Norm){x, gain, normed, size, size, eps, residual, summed}, tokens);
    return DONE;
}

EXPORT Status NAMED(rope_store)(ThreadPool *threads, const Rope *rope, const Kv *kv,
                                const int32_t *positions, const int32_t *slots, const float *qkv,
                                float *queries, int tokens, int heads) {
    if (!all_below(positions, tokens, rope->context) ||
        !all_below(slots, tokens, (size_t)kv->blocks * kv->block_size))
        return OUT_OF_RANGE;
    size_t qkv_width = (heads + 2 * kv->heads) * kv->dim;
    Rotation rotation = {rope, kv, positions, slots, qkv, queries, qkv_width, heads * kv->dim, heads};
    for_tokens(threads, rotate_and_store, &rotation, tokens);
    return DONE;
}

EXPORT Status NAMED(attention)(ThreadPool *threads, const Batch *batch, const Kv *kv,
                               const Softmax *softmax, const float *queries, operand *results,
                               int heads, const KeyTile *tile) {
    if (!has_valid_tables(batch, kv)) return OUT_OF_RANGE;
    if (tile && (tile->first % KEY_TILE || tile->stop - tile->first > batch->table_width * kv->block_size))
        return OUT_OF_RANGE;
    size_t width = heads * kv->dim;
    Attention a = {batch, *kv, *softmax, queries, results, width, width, heads / kv->heads, tile};
    return attend(threads, &a, false) ? DONE : OUT_OF_MEMORY;
}

EXPORT Status NAMED(recurrence)(ThreadPool *threads, const Recurrence *recurrence, const Scan *scan) {
    return run_recurrence(threads, recurrence, scan);
}

EXPORT Status NAMED(forward)(ThreadPool *threads, const Model *model, const Step *step) {
    return run_model(threads, model, step);
}
