/* Block context and pooling windows, shared by the filter bank kernels. */
#pragma once

#include "filters.h"
#include "simd.h"

/* Point `frames` at the frames of blocks b - 1 to b + 1. A missing block mirrors block b. */
INLINE void get_context_frames(aed_matrix blocks, int block_frames, int n_mels, int64_t b,
                               const float **frames) {
    for (int64_t neighbor = b - 1; neighbor <= b + 1; neighbor++) {
        const int in_range = neighbor >= 0 && neighbor < blocks.n_rows;
        const float *start = blocks.values + (in_range ? neighbor : b) * blocks.pitch;
        for (int t = 0; t < block_frames; t++)
            *frames++ = start + (in_range ? t : block_frames - 1 - t) * n_mels;
    }
}

/* A pooling window, clipped to the available rows and renormalised. */
typedef struct {
    const float *rows;
    int count;
    float weights[AED_MAX_WINDOW];
} clipped_window;

INLINE void clip_window(aed_matrix rows, int64_t start, const float *window, int length,
                        clipped_window *w) {
    const int64_t from = MAX(start, 0);
    float total = 0;
    w->rows = rows.values + from * rows.pitch, w->count = MIN(start + length, rows.n_rows) - from;
    for (int t = 0; t < w->count; t++) total += window[from - start + t];
    for (int t = 0; t < w->count; t++) w->weights[t] = window[from - start + t] / total;
}

INLINE vf compute_weighted_sum(const float *rows, int64_t width, const float *weights, int length,
                               int n) {
    vf total = V_ZERO;
    for (int t = 0; t < length; t++) total += v_load_n(rows + t * width, n) * weights[t];
    return total;
}
