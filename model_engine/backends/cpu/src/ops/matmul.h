// Multiplies activations by a packed matrix, with a fused epilogue.
#pragma once

#include "../model.h"

enum { BLOCK_BYTES = 400 << 10 };  // A block of activations stays in L2 while weights stream by.
enum { NEAR_STEPS = 8 };           // a panel outgrows L1, so it is fetched from L2 this far ahead

typedef struct {
    Matrix matrix;
    const element *in;
    void *out;
    Epilogue epilogue;
    int rows, block_rows;
    int first_task;  // in a group of products
} Product;

// The activation of the gates, times the up projections. The constants are those of spec.py.
static floats activate(Epilogue activation, floats gate, floats up) {
    switch (activation) {
        case GELU_TANH:
            return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate), BFLOAT16) * up;
        case CLAMPED_SWIGLU:
            gate = smaller(splat(7), gate);
            return gate * sigmoid(1.702f * gate, BFLOAT16) * (smaller(splat(7), larger(splat(-7), up)) + 1);
        default:
            return gate * sigmoid(gate, BFLOAT16) * up;
    }
}

// Computes one tile. Meanwhile it prefetches from `ahead` on, `pace` bytes at each step.
INLINE void product_tile(const Product *p, int rows, int row, int panel, uintptr_t ahead, int pace) {
    const Matrix *m = &p->matrix;
    size_t depth = m->inputs / PACK;
    const word *a = (const word *)p->in + row * depth;
    const words *b = (const words *)m->weight + panel * depth * 2;
    floats sum[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++)
            sum[r][v] = m->bias ? ((const floats *)m->bias)[2 * panel + v] : splat(0);

    for (size_t k = 0; k < depth; k++, ahead += pace) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        if (rows == TILE_ROWS)
            UNROLL for (int v = 0; v < 2; v++) __builtin_prefetch(b + 2 * (k + NEAR_STEPS) + v);
        tile_step(sum, rows, a + k, depth, b + 2 * k);
    }

    UNROLL for (int r = 0; r < rows; r++) {
        size_t at = (size_t)(row + r) * m->outputs + panel * PANEL;
        if (p->epilogue >= SILU) {
            store((element *)p->out + at / 2, activate(p->epilogue, sum[r][0], sum[r][1]));
            continue;
        }
        floats *out = (floats *)((float *)p->out + at);
        UNROLL for (int v = 0; v < 2; v++) out[v] = p->epilogue == ADD ? out[v] + sum[r][v] : sum[r][v];
    }
}

// One panel times one block of rows. Meanwhile the next panel arrives from memory.
static void product_task(const void *job, int index) {
    const Product *p = job;
    int panels = p->matrix.outputs / PANEL, panel = index % panels;
    int row = index / panels * p->block_rows, end = min(row + p->block_rows, p->rows);
    size_t depth = p->matrix.inputs / PACK;
    int pace = ceil_div(PANEL * sizeof(word), ceil_div(end - row, TILE_ROWS));
    uintptr_t ahead = (uintptr_t)(p->matrix.weight + (panel + 1) * depth * PANEL);
    for (; row < end; row += TILE_ROWS, ahead += pace * depth) {
        // Unrolling makes a copy of the tile for each height, with its sums in registers.
        UNROLL for (int rows = 1; rows <= TILE_ROWS; rows++)
            if (rows == min(end - row, TILE_ROWS)) product_tile(p, rows, row, panel, ahead, pace);
    }
}

// `rows` must not be 0.
static Product plan_product(Matrix m, const element *in, int rows, Epilogue epilogue, void *out) {
    int max_rows = max(BLOCK_BYTES / (m.inputs * sizeof(element)), 8 * TILE_ROWS);
    int block_rows = round_up(ceil_div(rows, ceil_div(rows, max_rows)), TILE_ROWS);
    return (Product){m, in, out, epilogue, rows, block_rows};
}

INLINE int task_count(const Product *p) {
    return ceil_div(p->rows, p->block_rows) * (p->matrix.outputs / PANEL);
}

static void multiply(ThreadPool *threads, Matrix m, const element *in, int rows, Epilogue epilogue, void *out) {
    if (!rows) return;
    Product product = plan_product(m, in, rows, epilogue, out);
    parallel(threads, product_task, &product, task_count(&product));
}

typedef struct {
    const Product *products;
    int count;
} ProductGroup;

static void group_task(const void *job, int index) {
    const ProductGroup *group = job;
    const Product *p = group->products;
    for (int count = group->count; count > 1; count -= count / 2)  // a binary search
        if (p[count / 2].first_task <= index) p += count / 2;
    product_task(p, index - p->first_task);
}

// Runs many products as one job, so that the threads share them out and wait for each other once.
static void multiply_group(ThreadPool *threads, Product *products, int count) {
    int tasks = 0;
    for (Product *p = products; p < products + count; tasks += task_count(p++)) p->first_task = tasks;
    parallel(threads, group_task, &(ProductGroup){products, count}, tasks);
}
