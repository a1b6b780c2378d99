/* Kernel machines: score[c] = bias[c] + sum_s coefficient[c, s] k(x, s), over support vectors s.
 * aedfast.mil builds the tables. A row's result does not depend on the other rows. */
#pragma once

#include "dispatch.h"

#define AED_PANEL_SIZE 8  /* support vectors whose features are interleaved */
#define AED_BLOCK_SIZE 64 /* support vectors whose terms are summed in float32 */

/* With x = row - center and t = x . vectors[s] + offsets[s], k is t^degree or, for degree 0, 2^(t -
 * gamma |x|^2). For degree 0, `gamma` therefore includes a factor of log2(e). */
typedef struct {
    int n_features, n_blocks, degree;
    float gamma;
    const float *center;  /* (n_features,) */
    const float *vectors; /* (n_support / AED_PANEL_SIZE, n_features, AED_PANEL_SIZE) */
    const float *offsets; /* (n_support,), where n_support = n_blocks * AED_BLOCK_SIZE */
} aed_support_vectors;

/* The nonzero coefficients in CSR layout, ordered by block and then by output. */
typedef struct {
    int n_outputs;
    const int64_t *starts;  /* (n_blocks * n_outputs + 1,) */
    const uint8_t *indices; /* of the support vector within its block */
    const float *values, *biases;
} aed_coefficients;

typedef struct {
    /* rows (N, n_features), out (N, n_outputs) */
    int (*compute_scores)(const aed_support_vectors *, const aed_coefficients *, const float *rows,
                          int64_t n_rows, float *out, int n_threads);
    /* out (n_vectors, N) receives the kernel values, as the doubles that LIBSVM requires. */
    int (*compute_gram)(const aed_support_vectors *, int64_t n_vectors, const float *rows,
                        int64_t n_rows, double *out, int n_threads);
} aed_machine_kernels;

AED_DECLARE_TIERS(aed_machine_kernels)
