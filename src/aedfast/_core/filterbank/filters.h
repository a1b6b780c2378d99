/* Learned time-frequency filters: gain normalisation, responses (responses.h) and pooling.
 *
 * Time is divided into blocks of block_frames <= AED_BLOCK_FRAMES frames. A block's result does not
 * depend on which other blocks are in the call. A matrix's rows are `pitch` floats apart. */
#pragma once

#include "dispatch.h"

#define AED_BLOCK_FRAMES 24
#define AED_N_FILTERS 32   /* per bank */
#define AED_MAX_WINDOW 256 /* blocks */

typedef struct {
    float *values;
    int64_t n_rows, width, pitch;
} aed_matrix;

typedef struct {
    int n_before, n_after, cap_radius;
    float floor, power, cap_ratio;
} aed_gain_options;

typedef struct {
    /* out = ((tilt * energy / level + floor)^power - floor^power) / power.
     * `level` is the mean tilted energy of the non-silent blocks, under a triangular window from
     * n_before blocks back to n_after ahead. If cap_ratio > 0, a block's energy is first clipped to
     * cap_ratio times the same mean over cap_radius <= min(n_before, n_after) blocks on each side.
     * frames (n_frames, n_mels); tilt (n_mels,); out (n, block_frames * n_mels), from frame
     * `first`. */
    int (*normalize_gain)(aed_matrix frames, int block_frames, int64_t first, const float *tilt,
                          aed_gain_options options, aed_matrix out);
    /* Average the rows of compute_responses under `window`, which starts at row `first` and is
     * clipped at both ends, and over each group of adjacent zones. A group's energies e, with mean
     * m, become log2(1 + e / (mean_weight * m + floor)). They are followed by the mean, log
     * variance and maximum of each pair of bands, and by log2(m + floor) of each group.
     * sizes, floors (n_groups,); out (n, n_groups * (2 * AED_N_FILTERS + 1) + 3 * n_pairs). */
    void (*pool_responses)(aed_matrix rows, int n_pairs, int64_t first, const float *window,
                           int length, const int64_t *sizes, const float *floors, int n_groups,
                           float mean_weight, aed_matrix out);
} aed_filter_kernels;

AED_DECLARE_TIERS(aed_filter_kernels)
