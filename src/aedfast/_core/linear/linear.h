/* Linear scores of instances, and log-mean-exp pooling over bags. Unlike with BLAS, a row's result
 * does not depend on the other rows, so it is bitwise identical for any block size. */
#pragma once

#include "dispatch.h"

/* If true, `weights` is laid out in panels: (ceil(C / AED_PAD), D, AED_PAD). */
#define AED_IS_WIDE(n_outputs) ((n_outputs) >= 9)

typedef struct {
    /* out = rows x weights^T + biases.
     * bags, each (size, D), with N rows in total; weights (C, D); biases (C,); out (N, C). */
    int (*apply_affine)(const float **bags, const int64_t *sizes, int64_t n_rows, int n_features,
                        const float *weights, const float *biases, int n_outputs, float *out,
                        int n_threads);
    /* out = log(mean(exp(sharpness * scores))) / sharpness over every bag of sizes[i] rows, or the
     * maximum if sharpness is infinite. If it is finite, `gradients` receives d out / d scores,
     * unless NULL. scores, gradients (N, C); out (n_bags, C). */
    void (*pool_scores)(const float *scores, const int64_t *sizes, int64_t n_bags, int n_columns,
                        float sharpness, float *out, float *gradients);
} aed_linear_kernels;

AED_DECLARE_TIERS(aed_linear_kernels)
