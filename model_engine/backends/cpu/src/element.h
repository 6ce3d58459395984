// The type of the weights, the KV and every product's inputs: bfloat16 or float32. Products read
// 32-bit words, which hold PACK elements, and always sum in float32.
#pragma once

#include "simd.h"

typedef uint32_t word;

#if BFLOAT16
typedef uint16_t element;
enum { PACK = 2 };

INLINE words rounded(floats x) { return (words)x + 0x7fff + ((words)x >> 16 & 1); }
INLINE words widened(const element *from) {
    return __builtin_convertvector(*(const halves *)from, words);
}

// The i-th element of each word.
INLINE floats unpack(words w, int i) { return (floats)(i ? w & 0xffff0000 : w << 16); }
INLINE words pack(const floats x[PACK]) {
    return ((words)x[0] + 0x8000) >> 16 | (((words)x[1] + 0x8000) & 0xffff0000);
}
// Words made of the i-th elements of the rows' words.
INLINE words across(const words rows[PACK], int i) {
#if defined(__AVX512BF16__)
    __m512i a = (__m512i)(i ? rows[0] >> 16 : rows[0]), b = (__m512i)(i ? rows[1] : rows[1] << 16);
    return (words)_mm512_mask_blend_epi16(0xaaaaaaaa, a, b);
#else
    return i ? rows[0] >> 16 | (rows[1] & 0xffff0000) : (rows[0] & 0xffff) | rows[1] << 16;
#endif
}
INLINE words interleave(const element *const rows[PACK], int at) {
    return widened(rows[0] + at) | widened(rows[1] + at) << 16;
}

INLINE void store(element *to, floats x) {
#if defined(__AVX512BF16__)
    *(halves *)to = (halves)_mm512_cvtneps_pbh(x);
#else
    *(halves *)to = __builtin_convertvector(rounded(x) >> 16, halves);
#endif
}
#else
typedef float element;
enum { PACK = 1 };

INLINE floats unpack(words w, int i) { return (void)i, (floats)w; }
INLINE words pack(const floats x[PACK]) { return (words)x[0]; }
INLINE words across(const words rows[PACK], int i) { return rows[i]; }
INLINE words interleave(const element *const rows[PACK], int at) {
    return *(const words *)(rows[0] + at);
}

INLINE void store(element *to, floats x) { *(floats *)to = x; }
#endif

// These two take a whole vector, or only `count` values if that is fewer. The rest load as zeros.
INLINE floats load_some(const float *from, int count) {
    if (count >= LANES) return *(const floats *)from;
    floats some = {0};
    __builtin_memcpy(&some, from, count * sizeof(float));
    return some;
}
INLINE void store_some(element *to, floats x, int count) {
    element all[LANES];
    store(count >= LANES ? to : all, x);
    if (count < LANES) __builtin_memcpy(to, all, count * sizeof(element));
}

INLINE void store_all(element *to, const float *from, int count, float scale) {
    for (int i = 0; i < count; i += LANES) store_some(to + i, load_some(from + i, count - i) * scale, count - i);
}

// Adds, in each lane, the products of a's elements with b's.
INLINE floats dot(floats sum, words a, words b) {
#if BFLOAT16 && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    UNROLL for (int i = 0; i < PACK; i++) sum += unpack(a, i) * unpack(b, i);
    return sum;
#endif
}

// One step of a tile's product: sum[r] += a[r * stride] * b, for a PANEL of columns.
INLINE void tile_step(floats sum[][2], int rows, const word *a, size_t stride, const words b[2]) {
    words left = b[0], right = b[1];
    UNROLL for (int r = 0; r < rows; r++) {
        words each = a[r * stride] + (words){0};
        sum[r][0] = dot(sum[r][0], each, left);
        sum[r][1] = dot(sum[r][1], each, right);
    }
}
