/* Float64 linear algebra on float32 rows, without copying them, for training linear SVMs.
 *
 * `rows` holds one pointer per row. A row x has D features and an implicit bias feature of 1, so
 * vectors have D + 1 entries. Results do not depend on n_threads. */
#pragma once

#include "dispatch.h"

typedef struct {
    /* out[i] = x_i . weights, into out64 or, if that is NULL, out32 */
    int (*score_rows)(const float *const *rows, int64_t n_rows, int n_features,
                      const double *weights, double *out64, float *out32, int n_threads);
    /* out += sum of factors[i] x_i */
    void (*add_rows)(const float *const *rows, int64_t n_rows, int n_features,
                     const double *factors, double *out, int n_threads);
    /* The lower triangle of out (D + 1, D + 1) += sum of factors[i] x_i x_i^T */
    int (*add_outer_products)(const float *const *rows, int64_t n_rows, int n_features,
                              const float *factors, double *out, int n_threads);
} aed_row_table_kernels;

AED_DECLARE_TIERS(aed_row_table_kernels)
