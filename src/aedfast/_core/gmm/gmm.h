/* Kernels for Gaussian mixtures with diagonal covariances. Equation numbers refer to Kumar and Raj
 * (2016). gmm_tile.h gives the error bound.
 *
 * Rows are C-contiguous float32 with D features. Every kernel returns a status from dispatch.h.
 * Results do not depend on n_threads: work is partitioned by data size and summed in a fixed order.
 */
#pragma once

#include "dispatch.h"

#define AED_GROUP_SIZE 4 /* components evaluated together */

/* log2(w_k N(x; k)) = log_offset + log_priors[k] - sum_d u_kd^2,
 *   where u_kd = (x_d - center_d) * scale_kd - shift_kd.
 * K' is K rounded up to AED_GROUP_SIZE, and D' is D rounded up to AED_PAD. */
typedef struct {
    int n_components, n_features;
    float log_offset;        /* keeps typical sums near zero, where float32 is most precise */
    const float *center;     /* (D',) the mixture's mean, subtracted to avoid cancellation */
    const float *table;      /* (K' / AED_GROUP_SIZE, D, 2, AED_GROUP_SIZE) scales, shifts */
    const float *log_priors; /* (K',) minus infinity in the padding */
    const float *weights;    /* (K,) */
    const float *parameters; /* (K, AED_N_PARAMETERS, D') zero in the padding */
} aed_gmm;

/* Rows of a component's `parameters`. Its origin is its mean minus `center`. */
enum {
    AED_SCALE,
    AED_SHIFT,
    AED_ORIGIN,
    AED_MEAN,
    AED_VARIANCE,
    AED_INVERSE_STD,
    AED_N_PARAMETERS
};

/* Sufficient statistics are one array, so they merge by addition:
 *   (K, 2, D')  sum_j gamma_jk (x_j - center - origin_k)^p, for p = 1 and 2
 *   (K,)        sum_j gamma_jk, padded to AED_PAD
 *   (1,)        sum_j log p(x_j) */
static inline int64_t aed_pad_length(int64_t n) { return (n + AED_PAD - 1) / AED_PAD * AED_PAD; }
static inline int64_t aed_get_counts_offset(const aed_gmm *gmm) {
    return 2 * gmm->n_components * aed_pad_length(gmm->n_features);
}
static inline int64_t aed_get_statistics_size(const aed_gmm *gmm) {
    return aed_get_counts_offset(gmm) + aed_pad_length(gmm->n_components) + 1;
}

/* Encoding options. The vector's layout is [eq. 6], mean blocks, [variance blocks]. */
typedef struct {
    int adapt;     /* MAP adaptation (eq. 9-10) instead of Fisher gradients (eq. 7-8) */
    int weights;   /* include eq. 6 */
    int variances; /* include eq. 8 or 10 */
    int whiten;    /* express adapted values as standardised offsets from the mixture */
    int improved;  /* signed square root, then L2 normalisation */
    float relevance;
} aed_encoding;

static inline int64_t aed_get_vector_size(const aed_gmm *gmm, const aed_encoding *encoding) {
    return gmm->n_components *
           (encoding->weights + (int64_t)gmm->n_features * (1 + encoding->variances));
}

typedef struct {
    /* Eq. 1 and 5. Any output may be NULL: log_likelihood (N,), posteriors (N, K), and labels (N,),
     * the index of the most probable component. */
    int (*score_rows)(const aed_gmm *, const float *rows, int64_t n_rows, float *log_likelihood,
                      float *posteriors, int64_t *labels, int n_threads);
    /* Eq. 2 into out (n_segments, K). A segment that extends past n_rows is truncated. */
    int (*compute_soft_counts)(const aed_gmm *, const float *rows, int64_t n_rows, int64_t length,
                               int64_t hop, int64_t n_segments, float *out, int n_threads);
    /* Add to `statistics`. Posteriors below `min_posterior` count as zero. */
    int (*accumulate_statistics)(const aed_gmm *, const float *rows, int64_t n_rows,
                                 float min_posterior, double *statistics, int n_threads);
    /* Encode one bag's statistics, rounded to float32. `statistics` is overwritten. */
    int (*encode_statistics)(const aed_gmm *, const aed_encoding *, float *statistics,
                             int64_t n_rows, float *out);
    /* Accumulate and encode every bag, into out (n_bags, aed_get_vector_size). */
    int (*encode_bags)(const aed_gmm *, const aed_encoding *, const float **bags,
                       const int64_t *sizes, int64_t n_bags, float min_posterior, float *out,
                       int n_threads);
    /* Greedy k-means++: select K row indices, using uniforms (K, AED_GROUP_SIZE). */
    int (*select_seeds)(const float *rows, int64_t n_rows, int n_features, int n_components,
                        const double *uniforms, int64_t *seed_indices);
} aed_gmm_kernels;

AED_DECLARE_TIERS(aed_gmm_kernels)
