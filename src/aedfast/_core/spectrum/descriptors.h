/* The frame descriptors of Bugalho et al. (2009), section 4, and their statistics over a context
 * window. aedfast.features.descriptors builds the tables and names the columns. */
#pragma once

#include "spectrum.h"

#define AED_MAX_CEPSTRA 24
#define AED_N_OCTAVES 10
#define AED_FLATNESS_BANDS 25
#define AED_MIN_POWER 1e-12f /* as a mean square: -120 dB */
#define AED_SILENCE_DB -119.99f

typedef struct {
    /* Outputs MFCCs or, for PLP, the autocorrelation from lag 0. */
    const aed_filter_bank *cepstral;
    const aed_filter_bank *envelope; /* same frames; its bands sum to the mean square */
    const aed_fft *low_fft;          /* a longer window with the same center */
    int n_cepstra, plp, mpeg7;
    /* The analysed bins. If they are a subset, energy and zero crossings are derived from them. */
    int first_bin, n_bins;
    const float *hertz, *octaves; /* (n_bins,) */
    float crossings_per_hertz;
    int n_low_bands;                 /* flatness bands computed with `low_fft` */
    const int32_t *flatness_spans;   /* (AED_FLATNESS_BANDS, 2) first bin and bin count */
    const float *rectangular_window; /* ones, with the layout of the window */
} aed_descriptors;

static inline int aed_count_descriptors(const aed_descriptors *tables) {
    return 2 * (1 + tables->n_cepstra) + 3 +
           tables->mpeg7 * (AED_N_OCTAVES + AED_FLATNESS_BANDS + 3);
}

typedef struct {
    /* Frame i starts at sample start + i * hop; samples outside the signal are zero. The first and
     * last frames are only context for the deltas of their neighbours. */
    int (*compute_descriptors)(const aed_descriptors *, const float *samples, int64_t n_samples,
                               int64_t start, int64_t n_frames, float *out, int n_threads);
    /* Row i of out (n_rows, 3 * width) is the middle frame, the mean and the standard deviation of
     * `length` frames from first + i * hop. Silent and out-of-range frames are excluded. */
    void (*compute_context_statistics)(const float *frames, int64_t n_frames, int width,
                                       int64_t first, int length, int hop, int64_t n_rows,
                                       float *out);
} aed_descriptor_kernels;

AED_DECLARE_TIERS(aed_descriptor_kernels)
