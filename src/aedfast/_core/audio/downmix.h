/* Conversion of stored samples to mono float32 in one pass: the channel mean, with integers scaled
 * to [-1, 1]. Channels are summed in order in float32 and scaled once, so all sample layouts give
 * bitwise identical results. */
#pragma once

#include "dispatch.h"

#define AED_MAX_CELL_SAMPLES 4096 /* the maximum n of find_lag */

/* Native byte order, except that AED_S24 is little-endian. Alignment is not required. */
enum { AED_U8, AED_S16, AED_S24, AED_S32, AED_F32, AED_F64 };

typedef struct {
    /* channels[c] points to the first sample of channel c, and samples are `stride` bytes apart.
     * Return the status of check_samples for the n values written to `out`. */
    int (*downmix_channels)(const char *const *channels, int n_channels, int64_t stride, int type,
                            int64_t n, float *out);
    /* AED_NOT_FINITE if a value is NaN, or so large that its power could overflow. */
    int (*check_samples)(const float *values, int64_t n);
    /* r |r|, where r is the correlation of two channels' first differences. These have no DC
     * offset, and little wind noise. `energies` receives their two sums of squares. */
    float (*compute_coherence)(const float *a, const float *b, int n, float *energies);
    /* The lag, within about n / 4 samples, that maximises |sum_i da[i] db[i + lag]| for the first
     * differences da and db. The sum is subsampled, so confirm the lag with `compute_coherence`. */
    int (*find_lag)(const float *a, const float *b, int n);
    /* out = (a + sign * b) * scale. `out` may alias `a`. */
    void (*add_scaled)(const float *a, const float *b, float sign, float scale, int n, float *out);
} aed_downmix_kernels;

AED_DECLARE_TIERS(aed_downmix_kernels)
