/* Signal-to-noise features of 10 ms frames, for event localization. `frames` holds mel energies, in
 * the blocks of filters.h, counted from its first row. A block's result does not depend on which
 * other blocks are in the call. Windows are clipped at both ends of `frames`. */
#pragma once

#include "filterbank/filters.h"

/* Context sizes, in blocks before and after the current block. */
enum {
    AED_NOISE_BEFORE = 48,
    AED_NOISE_AFTER = 4,
    AED_PEAK_BEFORE = 12,
    AED_PEAK_AFTER = 3,
    AED_SPECTRUM_BEFORE = 4,
    AED_SCORE_AFTER = 1,
};

enum { AED_LEVEL, AED_EDGE, AED_SCORE, AED_RECENT_MAX, AED_N_FRAME_FEATURES };

/* An adaptive threshold, in dB above the noise floor:
 *   threshold = base + peak_weight * (peak - base) + valley_weight * (valley - base)
 * where peak and valley are the local maximum and minimum level. Reverberation raises the valley.
 * The threshold is clipped to [peak - max_drop, peak - min_drop], so a stationary sound with no
 * quiet frame nearby is entirely above it. `min_snr` is the floor of compute_block_snr.
 * `closing_weight` blends in the morphological closing of the level, which fills short gaps.
 * `smoothing_weight` is the weight of each of a frame's two neighbours. */
typedef struct {
    float base, peak_weight, valley_weight, min_drop, max_drop, min_snr, closing_weight,
        smoothing_weight;
} aed_threshold_rule;

typedef struct {
    /* Per band, the lower quartile of the minimum quarter-block energies in a window of blocks,
     * excluding digital silence. block_mask (out.n_rows,); out (n_blocks, n_mels). */
    int (*estimate_noise_floor)(aed_matrix frames, const char *block_mask, aed_matrix out);
    /* A block's mean of max(SNR in dB - floor, 0), over cells of three frames.
     * out (n, n_mels), from block `first`. */
    void (*compute_block_snr)(aed_matrix frames, aed_matrix noise_floor, int64_t first, float floor,
                              aed_matrix out);
    /* One class's features for the frames of n steps from `first`. A step's band weights are
     * `profile` times the block SNR of its context, averaged with weights exp(score). Activity is
     * the weighted mean of sqrt(energy / noise_floor), using the step's weights and noise floor for
     * all of its context frames.
     *   AED_LEVEL       activity in dB above the threshold, with gaps of max_gap frames closed
     *   AED_EDGE        (after - before) / (after + before + 1), of mean activity over 0.3 s
     *   AED_SCORE       the scores, linearly interpolated
     *   AED_RECENT_MAX  the maximum score from AED_PEAK_BEFORE back to AED_SCORE_AFTER ahead
     * A step with a score of minus infinity is silent: all features but AED_EDGE are minus
     * infinity. A step below `min_score` is skipped: only its level is, and its noise floor is not
     * read.
     * scores (n_steps,); profile (n_mels,); out (AED_N_FRAME_FEATURES, n * AED_BLOCK_FRAMES). */
    int (*compute_frame_features)(aed_matrix frames, aed_matrix noise_floor, const float *scores,
                                  int64_t n_steps, int64_t first, const float *profile, int max_gap,
                                  float min_score, aed_threshold_rule rule, aed_matrix out);
    /* log2(1 + energy / noise_floor), with energy averaged over pairs of frames; 1 past the end.
     * block_mask (noise_floor.n_rows,); out (n_blocks * AED_BLOCK_FRAMES / 2, n_mels). */
    void (*compute_pair_snr)(aed_matrix frames, aed_matrix noise_floor, const char *block_mask,
                             aed_matrix out);
    /* Means of pair_snr - 1 over rows [center + bounds[i], center + bounds[i + 1]), with zero
     * padding. centers (n,); bounds (n_cells + 1,); out (n, n_cells * n_mels). */
    void (*pool_cells)(aed_matrix pair_snr, const int64_t *centers, const int64_t *bounds,
                       int n_cells, aed_matrix out);
} aed_snr_kernels;

AED_DECLARE_TIERS(aed_snr_kernels)
