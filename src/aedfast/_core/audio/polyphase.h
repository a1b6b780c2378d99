/* Polyphase resampling by a ratio of small integers. The phases are periodic, so a period's outputs
 * are one banded matrix times its inputs and their neighbours. The bandwidth of that matrix grows
 * with the ratio, so half-band filters first decimate a high rate by powers of two. An output does
 * not depend on which other periods are in the call. */
#pragma once

#include "dispatch.h"
#include "signal_type.h"

#define AED_GROUP_OUTPUTS 10    /* adjacent outputs computed in one pass over the inputs */
#define AED_HALF_BAND_OUTPUTS 8 /* the same, in a half-band stage */
#define AED_MAX_HALF_BANDS 4

/* y[i] = x[c] / 2 + sum_k coefficients[k] (x[c - 2k - 1] + x[c + 2k + 1]),
 * where c = 2 (i + n_pairs) - 1. */
typedef struct {
    int n_outputs, n_pairs; /* n_outputs is a multiple of AED_HALF_BAND_OUTPUTS */
    const float *coefficients;
} aed_half_band;

typedef struct {
    int hop, length; /* input samples between periods, and read by one period */
    int n_half_bands;
    aed_half_band half_bands[AED_MAX_HALF_BANDS];
    int n_groups, n_taps;         /* a period has n_groups * AED_GROUP_OUTPUTS outputs */
    const int32_t *input_offsets; /* (n_groups,) a group's first input, after decimation */
    const float *taps;            /* (n_groups, n_taps, AED_GROUP_OUTPUTS) */
} aed_polyphase;

typedef struct {
    /* Period i reads from sample start + i * hop. Samples outside the signal are zero. */
    int (*resample_signal)(const aed_polyphase *, aed_signal, int64_t start, int64_t n_periods,
                           float *out);
} aed_polyphase_kernels;

AED_DECLARE_TIERS(aed_polyphase_kernels)
