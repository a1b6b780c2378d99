/* Band energies or cepstra of a signal, in one pass:
 *   energies = weights x |FFT(window * frame)|^2
 *   cepstra  = dct x log2(max(energies, floor))
 * aedfast.features builds the tables. fft.h gives the error bound. */
#pragma once

#include "dispatch.h"
#include "signal_type.h"

/* A pass splits every block of radix * stride values into `radix` blocks. Butterfly j uses row j /
 * repeats - 1 of the complex twiddles (rows, radix - 1) at float offset `twiddles`. Row -1 is all
 * ones, so a pass with repeats == stride has no twiddle multiplications. */
typedef struct {
    int32_t radix; /* 2, 3, 4, 5, 7 or 8 */
    int32_t stride, repeats, twiddles;
} aed_pass;

typedef struct {
    int n_fft, window_length, hop;
    const float *window; /* halved, and padded with zeros to a multiple of AED_PAD */
    /* The product of the radices is n = n_fft / 2. A sentinel pass of radix 0 follows, whose
     * twiddles are exp(-2 pi i k / n_fft) for k <= n / 2. */
    const aed_pass *passes;
    const float *twiddles;
    const int32_t *output_order; /* (n + 1,) index of bin k mod n after the passes */
    const int32_t *input_order;  /* (n + AED_PAD,) index of samples 2k and 2k + 1 before them */
} aed_fft;

typedef struct {
    aed_fft fft;
    int n_bands, n_cepstra; /* if n_cepstra is 0, the output is the band energies */
    const int32_t *spans;   /* (n_bands, 2) first bin and bin count */
    const float *weights;   /* the bands' weights, concatenated */
    const float *dct;       /* (n_bands, n_cepstra padded to AED_PAD), applied to log2 energies */
    float floor;            /* minimum energy before the logarithm */
} aed_filter_bank;

typedef struct {
    /* Frame i starts at sample start + i * hop; samples outside the signal are zero. The rows of
     * `out` lie `pitch` floats apart. */
    int (*apply_filter_bank)(const aed_filter_bank *, aed_signal, int64_t start, int64_t n_frames,
                             float *out, int64_t pitch, int n_threads);
} aed_spectrum_kernels;

AED_DECLARE_TIERS(aed_spectrum_kernels)
