/* Sound texture statistics: cross-band correlations and modulation power, after McDermott and
 * Simoncelli (2011). filters.h defines the blocks. */
#pragma once

#include "filters.h"

#define AED_N_GROUPS 16 /* of bands */
#define AED_N_MOMENTS (AED_N_GROUPS + AED_N_GROUPS * AED_N_GROUPS)
#define AED_N_GROUP_PAIRS (AED_N_GROUPS * (AED_N_GROUPS - 1) / 2)

typedef struct {
    /* Let x be a frame times `grouping`, and y the mean of x over two frames. A block outputs the
     * means of y and y y^T, and then, for each lag k of at most two blocks, the mean of
     *   (x[t + ceil(k / 2)] - x[t - floor(k / 2)])^2.
     * blocks (n_blocks, AED_BLOCK_FRAMES * n_mels); grouping (n_mels, AED_N_GROUPS);
     * out (n, AED_N_MOMENTS + n_lags * AED_N_GROUPS), from block `first`. */
    void (*compute_texture_moments)(aed_matrix blocks, int64_t first, const float *grouping,
                                    const int64_t *lags, int n_lags, aed_matrix out);
    /* Average rows of moments under `window`, which starts at row `first` and is clipped at both
     * ends. Each pair of groups outputs 3 cov / sqrt((var + 0.05) (var' + 0.05)), and then each
     * squared difference d outputs log2(d + 0.02).
     * out (n, AED_N_GROUP_PAIRS + n_lags * AED_N_GROUPS). */
    void (*pool_texture)(aed_matrix rows, int64_t first, const float *window, int length,
                         aed_matrix out);
    /* With y = rows[i] - mean and d = |y * scales|^2 - |projections[i]|^2, replace rows[i] with y /
     * sqrt((1 + d) / 2). */
    void (*compress_norms)(aed_matrix rows, const float *mean, const float *scales,
                           aed_matrix projections);
} aed_texture_kernels;

AED_DECLARE_TIERS(aed_texture_kernels)
