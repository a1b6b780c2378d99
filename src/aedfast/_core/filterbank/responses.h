/* Response energies of learned filters, between the normalisation and the pooling of filters.h. */
#pragma once

#include "filters.h"

#define AED_MAX_WEIGHT_SUM 128 /* 255 times this fits in an int16 */

/* A bank's input is cells of cell_frames by cell_bands. A filter covers n_times by n_bands adjacent
 * cells. It is applied every `stride` frames at every second cell of the frequency axis, in a
 * checkerboard pattern. That axis is split into n_zones. A filter's support extends at most one
 * block to each side. */
typedef struct {
    int cell_frames, stride, cell_bands, n_times, n_bands, n_zones;
} aed_bank_shape;

/* `weights` has AED_N_FILTERS 32-bit words per row, with the banks concatenated.
 * If `weight_scales` is NULL, a word is a float and a row is a tap. Otherwise a row is two taps
 * that are adjacent in frequency, the second being zero past the filter's last band. A word then
 * holds both as int8, twice, in units of the bank's weight scale. A filter's int8 weights sum to
 * zero, and its positive ones to at most AED_MAX_WEIGHT_SUM. */
typedef struct {
    const aed_bank_shape *banks;
    int n_banks;
    const void *weights;
    const float *weight_scales;
    float inhibition;
} aed_filters;

typedef struct {
    /* With responses r and t = inhibition * mean |r| over the bank, a zone outputs the means of
     * max(r - t, 0)^2 and max(-r - t, 0)^2. If `out` has further columns, they receive the mean,
     * mean square and maximum of each pair of bands.
     * blocks (n_blocks, block_frames * n_mels); out (n, zones * 2 * AED_N_FILTERS [+ 3 * n_mels /
     * 2]), from block `first`. */
    int (*compute_responses)(aed_matrix blocks, int block_frames, int64_t first,
                             const aed_filters *, aed_matrix out);
} aed_response_kernels;

AED_DECLARE_TIERS(aed_response_kernels)
