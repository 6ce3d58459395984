// Paged attention. A step is cut into pieces, and each runs on the chunk kernel or the decode kernel.
#pragma once

#include "chunk.h"
#include "decode.h"

// The first key that a query at this position sees.
INLINE int window_start(const Attention *a, int position) {
    return max(first_key(a), position - a->softmax.window + 1);
}

static void list_decodes(Attention *a, int row, int head, int token) {
    int length = a->batch->lengths[row], end = key_limit(a, length);
    int start = window_start(a, length - 1), first = start / KEY_TILE * KEY_TILE;
    for (int key = first; key < end; key += KEY_TILE, a->decode_count++) {
        int tiles = key == first ? ceil_div(end - first, KEY_TILE) : 0;
        Piece piece = {row, head, token, 1, max(key, start), min(key + KEY_TILE, end), tiles};
        if (a->decodes) a->decodes[a->decode_count] = piece;
    }
}

static void list_chunks(Attention *a, int row, int head, int first, int end) {
    int max_tokens = max(1, CHUNK_QUERIES / a->group);
    for (int token = first; token < end; token += max_tokens, a->chunk_count++) {
        int tokens = min(max_tokens, end - token), position = a->batch->positions[token];
        Piece piece = {row, head, token, tokens, window_start(a, position), key_limit(a, position + tokens)};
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
            if (end - first == 1 && suits_decode(&a->kv))
                list_decodes(a, row, head, first);
            else
                list_chunks(a, row, head, first, end);
    }
}

INLINE bool has_valid_tables(const Batch *b, const Kv *kv) {
    return all_below(b->tables, (size_t)b->row_count * b->table_width, kv->blocks);
}

// Returns false if memory ran out.
static bool attend(ThreadPool *threads, Attention *a, bool wanted_only) {
    list_pieces(a, wanted_only);
    size_t pieces = a->chunk_count + a->decode_count, partial = a->group * (a->kv.dim + 2);
    a->chunks = scratch(threads, (pieces + 1) * sizeof(Piece) + a->decode_count * partial * sizeof(float));
    if (!a->chunks) return false;
    a->decodes = a->chunks + a->chunk_count;
    list_pieces(a, wanted_only);
    for (int i = 0; i < a->decode_count; i++)
        a->decodes[i].partial = (float *)(a->chunks + pieces) + i * partial;

    parallel(threads, chunk_task, a, a->chunk_count);
    parallel(threads, decode_task, a, a->decode_count);
    parallel(threads, join_task, a, ceil_div(a->decode_count, PIECES_PER_JOIN));
    return true;
}
