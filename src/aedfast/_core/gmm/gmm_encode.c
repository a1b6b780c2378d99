/* Encoding of a bag's statistics as one vector. With n rows, moments S0, S1 and S2 about a
 * component's mean, and relevance factor r:
 *
 *   eq. 6   (S0 - n w) / (n sqrt(w))
 *   eq. 7   S1 / sigma / (n sqrt(w))
 *   eq. 8   (S2 / sigma^2 - S0) / (n sqrt(2 w))
 *   eq. 9   mean + shift, where shift = S1 / (S0 + r)
 *   eq. 10  (S2 + r sigma^2) / (S0 + r) - shift^2
 *
 * Whitened, eq. 9 and 10 become sqrt(w) shift / sigma and sqrt(w / 2) (variance / sigma^2 - 1), so
 * that squared distances between vectors approximate twice the KL divergence between bags. */
#include "gmm_tile.h"

#define LARGE_BAG_ROWS 8192 /* a larger bag is parallelised over its rows */

/* Convert one component's moments to its two blocks, in place. Return their L1 norm, which is their
 * squared L2 norm after the signed square root. */
static float encode_component(const aed_gmm *gmm, const aed_encoding encoding, int k, float count,
                              int64_t n_rows, float *moment_1, float *moment_2) {
    const float *means = get_parameter(gmm, k, AED_MEAN);
    const float *variances = get_parameter(gmm, k, AED_VARIANCE);
    const float *inverse_stds = get_parameter(gmm, k, AED_INVERSE_STD);
    const float sqrt_weight = sqrtf(gmm->weights[k]);
    const float normalizer =
        encoding.adapt ? 1 / (count + encoding.relevance) : 1 / (n_rows * sqrt_weight);
    const int n_features = gmm->n_features;
    vf l1_norm = V_ZERO;
    for (int d = 0; d < n_features; d += LANES) {
        vf s1 = v_load(moment_1 + d), s2 = v_load(moment_2 + d), a, b;
        if (encoding.adapt && !encoding.whiten) {
            vf shift = s1 * normalizer;
            a = v_load(means + d) + shift;
            b = (s2 + encoding.relevance * v_load(variances + d)) * normalizer - shift * shift;
            b = v_max(b, V_ZERO) + b * 0.0f; /* b * 0 propagates an overflow as NaN */
        } else {
            vf inverse_std = v_load(inverse_stds + d);
            a = s1 * inverse_std * normalizer;
            b = (s2 * inverse_std * inverse_std - count) * normalizer;
            if (encoding.adapt) {
                b = (b - a * a) * sqrt_weight;
                a *= sqrt_weight;
            }
            b *= 0.70710678f;
        }
        v_store(moment_1 + d, a);
        v_store(moment_2 + d, b);
        l1_norm +=
            v_mask(V_INDEX < n_features - d, v_abs(a) + v_abs(b) * (float)encoding.variances);
    }
    return v_reduce_sum(l1_norm);
}

/* Store sign(x) sqrt(|x|) * scale for n values, or copy them if `scale` is zero. */
static void store_block(float *out, const float *values, int n, float scale) {
    if (scale == 0) {
        memcpy(out, values, n * sizeof(float));
        return;
    }
    for (int i = 0; i < n; i += LANES) {
        vf x = v_load(values + i);
        v_store_n(out + i, v_copy_sign(v_approx_sqrt(v_abs(x)) * scale, x), MIN(LANES, n - i));
    }
}

/* The moments of components with a zero count are not read. `sums` is zeroed for reuse. */
int AED_TIERED(aed_encode_statistics)(const aed_gmm *gmm, const aed_encoding *encoding, float *sums,
                                      int64_t n_rows, float *out) {
    const int64_t n_components = gmm->n_components, n_features = gmm->n_features;
    const int64_t width = aed_pad_length(n_features);
    float *counts = sums + aed_get_counts_offset(gmm);
    float *blocks = out + encoding->weights * n_components;
    double l1_norm = 0;
    for (int k = 0; k < n_components; k++) {
        float *moment_1 = sums + 2 * k * width;
        if (counts[k] != 0)
            l1_norm +=
                encode_component(gmm, *encoding, k, counts[k], n_rows, moment_1, moment_1 + width);
        if (encoding->weights) {
            double w = gmm->weights[k];
            l1_norm += fabsf(out[k] = ((double)counts[k] / n_rows - w) / sqrt(w));
        }
    }
    const float scale = encoding->improved && l1_norm > 0 ? 1 / sqrt(l1_norm) : 0;
    for (int k = 0; k < n_components; k++) {
        float *moment_1 = sums + 2 * k * width;
        if (encoding->weights && scale != 0)
            out[k] = copysignf(sqrtf(fabsf(out[k])) * scale, out[k]);
        for (int part = 0; part <= encoding->variances; part++) {
            float *block = blocks + (part * n_components + k) * n_features;
            if (counts[k] != 0) store_block(block, moment_1 + part * width, n_features, scale);
            else if (encoding->adapt && !encoding->whiten)
                store_block(block, get_parameter(gmm, k, AED_MEAN + part), n_features, 0);
            else memset(block, 0, n_features * sizeof(float));
        }
        if (counts[k] != 0) memset(moment_1, 0, 2 * width * sizeof(float));
        counts[k] = 0;
    }
    return isfinite(l1_norm) ? AED_OK : AED_NOT_FINITE;
}

static int encode_large_bag(const aed_gmm *gmm, const aed_encoding *encoding, const float *rows,
                            int64_t n_rows, float min_posterior, float *out, int n_threads) {
    const int64_t size = aed_get_statistics_size(gmm);
    double *statistics = calloc(size, sizeof(double));
    float *sums = allocate_sums(gmm);
    int status = AED_NO_MEMORY;
    if (statistics && sums) {
        status = AED_TIERED(aed_accumulate_statistics)(gmm, rows, n_rows, min_posterior, statistics,
                                                       n_threads);
        for (int64_t i = 0; i < size; i++) sums[i] = statistics[i];
        status |= AED_TIERED(aed_encode_statistics)(gmm, encoding, sums, n_rows, out);
    }
    free(statistics);
    v_free(sums);
    return status;
}

int AED_TIERED(aed_encode_bags)(const aed_gmm *gmm, const aed_encoding *encoding,
                                const float **bags, const int64_t *sizes, int64_t n_bags,
                                float min_posterior, float *out, int n_threads) {
    const int64_t size = aed_get_vector_size(gmm, encoding);
    int64_t total_rows = 0;
    int status = AED_OK;
    for (int64_t i = 0; i < n_bags && !status; i++) {
        if (sizes[i] > LARGE_BAG_ROWS)
            status = encode_large_bag(gmm, encoding, bags[i], sizes[i], min_posterior,
                                      out + i * size, n_threads);
        else total_rows += sizes[i] + LANES;
    }
    if (status) return status;
    n_threads = limit_threads(gmm, total_rows, MIN(n_threads, n_bags));
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        tile_state t;
        float *sums = allocate_sums(gmm);
        status = init_tile(&t, gmm, get_panel_tiles(gmm)) | (sums ? AED_OK : AED_NO_MEMORY);
#pragma omp for schedule(guided)
        for (int64_t i = 0; i < n_bags; i++) {
            if (status || sizes[i] > LARGE_BAG_ROWS) continue;
            status = AED_TIERED(aed_accumulate_rows)(&t, gmm, bags[i], sizes[i], min_posterior,
                                                     sums, NULL);
            status |=
                AED_TIERED(aed_encode_statistics)(gmm, encoding, sums, sizes[i], out + i * size);
        }
        v_free(sums);
        free_tile(&t);
    }
    return status;
}
