/* Band energies and cepstra of LANES power spectra, one frame per lane. */
#pragma once

#include "fft.h"

#define CEPSTRUM_BATCH_SIZE 8

static inline int compute_band_energies(const aed_filter_bank *bank, const vf *power, vf *bands) {
    const float *weights = bank->weights;
    vf total = V_ZERO;
    for (int b = 0; b < bank->n_bands; b++) {
        const vf *bins = power + bank->spans[2 * b];
        int n = bank->spans[2 * b + 1], i = 0;
        vf even = V_ZERO, odd = V_ZERO;
        for (; i + 1 < n; i += 2) {
            even += bins[i] * weights[i];
            odd += bins[i + 1] * weights[i + 1];
        }
        if (i < n) even += bins[i] * weights[i];
        total += bands[b] = even + odd;
        weights += n;
    }
    return v_compare_greater(v_splat(INFINITY), total) == (1u << LANES) - 1 ? AED_OK
                                                                            : AED_NOT_FINITE;
}

static inline void compute_cepstra(const aed_filter_bank *bank, vf *bands, vf *out) {
    const int n_bands = bank->n_bands, width = ROUND_UP(bank->n_cepstra, AED_PAD);
    for (int b = 0; b < n_bands; b++) bands[b] = v_log2(v_max(bands[b], v_splat(bank->floor)));
    for (int c = 0; c < bank->n_cepstra; c += CEPSTRUM_BATCH_SIZE) {
        vf sums[CEPSTRUM_BATCH_SIZE] = {0};
        const float *row = bank->dct + c;
        for (int b = 0; b < n_bands; b++, row += width) {
            UNROLL for (int i = 0; i < CEPSTRUM_BATCH_SIZE; i++) sums[i] += bands[b] * row[i];
        }
        UNROLL for (int i = 0; i < CEPSTRUM_BATCH_SIZE; i++) out[c + i] = sums[i];
    }
}
