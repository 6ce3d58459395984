// A mixture of experts. The tokens' choices are sorted by expert, and each projection of all the
// experts then runs as one grouped product.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "matmul.h"
#include "pointwise.h"

typedef struct {
    const Experts *experts;
    const Routed *routed;
    int *starts;  // [expert + 1]: where each expert's rows begin among the sorted choices
    int *rows;    // [token][top_k]: each choice's row
} Sorting;

// A counting sort. `starts` must be zeros.
static void sort_choices(const Sorting *s) {
    int choices = s->routed->tokens * s->routed->top_k;
    const int64_t *chosen = s->routed->chosen;
    for (int i = 0; i < choices; i++) s->rows[i] = s->starts[chosen[i] + 1]++;
    for (int e = 0; e < s->experts->count; e++) s->starts[e + 1] += s->starts[e];
    for (int i = 0; i < choices; i++) s->rows[i] += s->starts[chosen[i]];
}

static void dispatch(const void *job, size_t token) {
    const Sorting *s = job;
    const Routed *r = s->routed;
    size_t width = s->experts->gate_up.inputs;
    for (size_t i = token * r->top_k; i < (token + 1) * r->top_k; i++)
        memcpy(r->sorted + s->rows[i] * width, r->in + token * width, width * sizeof(operand));
}

// A token's results are added in the order of its choices, whatever else is in the batch.
static void combine(const void *job, size_t token) {
    const Sorting *s = job;
    const Routed *r = s->routed;
    size_t width = s->experts->down.outputs;
    for (size_t at = 0; at < width; at += LANES) {
        floats sum = {0};
        for (size_t i = token * r->top_k; i < (token + 1) * r->top_k; i++)
            sum += r->weights[i] * *(const floats *)(r->results + s->rows[i] * width + at);
        *(floats *)(r->out + token * width + at) = sum;
    }
}

// Multiplies each expert's rows of `x` by its matrix. Returns false if memory ran out.
static bool multiply_experts(ThreadPool *threads, const Sorting *s, Product *products, const Matrix *m,
                             const operand *x, Epilogue epilogue, void *out) {
    Inputs in;
    if (!prepare_inputs(threads, &in, m, x, s->starts[s->experts->count])) return false;
    int count = 0;
    for (int e = 0; e < s->experts->count; e++) {
        int first = s->starts[e], rows = s->starts[e + 1] - first;
        if (rows) products[count++] = plan_product(&in, e, first, rows, epilogue, out);
    }
    multiply_group(threads, products, count);
    return true;
}

static Status run_experts(ThreadPool *threads, const Experts *e, const Routed *r) {
    size_t choices = (size_t)r->tokens * r->top_k;
    for (size_t i = 0; i < choices; i++)
        if (r->chosen[i] < 0 || r->chosen[i] >= e->count) return OUT_OF_RANGE;
    Product *products = calloc(1, e->count * sizeof(Product) + (e->count + 1 + choices) * sizeof(int));
    if (!products) return OUT_OF_MEMORY;
    int *starts = (int *)(products + e->count);
    Sorting s = {e, r, starts, starts + e->count + 1};

    sort_choices(&s);
    for_tokens(threads, dispatch, &s, r->tokens);
    bool fits = multiply_experts(threads, &s, products, &e->gate_up, r->sorted, e->activation, r->gated) &&
                multiply_experts(threads, &s, products, &e->down, r->gated, WRITE, r->results);
    if (fits) for_tokens(threads, combine, &s, r->tokens);
    free(products);
    return fits ? DONE : OUT_OF_MEMORY;
}
