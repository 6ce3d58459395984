// The functions that Python calls. Each is built once for each type of element.
#pragma once

#include "ops/experts.h"
#include "ops/recurrence.h"
#include "forward.h"

EXPORT Status NAMED(linear)(ThreadPool *threads, const Matrix *m, const element *in, int rows,
                            Epilogue epilogue, void *out) {
    multiply(threads, *m, in, rows, epilogue, out);
    return DONE;
}

// Each head has a matrix, which follows the last one's, and its own rows of `in` and `out`.
EXPORT Status NAMED(head_linear)(ThreadPool *threads, const Matrix *first, const element *in, int rows,
                                 int heads, float *out) {
    Product products[heads];
    for (size_t head = 0; head < (size_t)heads; head++) {
        Matrix m = *first;
        m.weight += head * m.inputs / PACK * m.outputs;
        products[head] = plan_product(m, in + head * rows * m.inputs, rows, WRITE, out + head * rows * m.outputs);
    }
    multiply_group(threads, products, heads);
    return DONE;
}

EXPORT Status NAMED(experts)(ThreadPool *threads, const Experts *experts, const Routed *routed) {
    return run_experts(threads, experts, routed);
}

EXPORT Status NAMED(add_norm)(ThreadPool *threads, const float *x, const float *residual,
                              const float *gain, element *normed, float *summed, int tokens,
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
                               const Softmax *softmax, const float *queries, element *results,
                               int heads) {
    if (!has_valid_tables(batch, kv)) return OUT_OF_RANGE;
    size_t width = heads * kv->dim;
    Attention a = {batch, *kv, *softmax, queries, results, width, width, heads / kv->heads};
    return attend(threads, &a, false) ? DONE : OUT_OF_MEMORY;
}

EXPORT Status NAMED(recurrence)(ThreadPool *threads, const Recurrence *recurrence, const Scan *scan) {
    return run_recurrence(threads, recurrence, scan);
}

EXPORT Status NAMED(forward)(ThreadPool *threads, const Model *model, const Step *step) {
    return run_model(threads, model, step);
}
