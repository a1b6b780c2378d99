/* Lanes run across the groups of bands. The error is that of float32 sums of a few dozen terms. */
#include "texture.h"

#include "blocks.h"

#define GROUP_VECTORS (AED_N_GROUPS / LANES)
#define FRAME_BATCH_SIZE 4
#define CORRELATION_GAIN 3.0f /* matches the variance of the other features */
#define VARIANCE_FLOOR 0.05f  /* about the variance of stationary noise */
#define DIFFERENCE_FLOOR 0.02f

static void group_bands(const float *const *frames, int n_mels, const float *grouping,
                        vf x[][GROUP_VECTORS]) {
    for (int t = 0; t < AED_BLOCK_FRAMES; t += FRAME_BATCH_SIZE) {
        vf sums[FRAME_BATCH_SIZE][GROUP_VECTORS] = {0};
        for (int f = 0; f < n_mels; f++) {
            UNROLL for (int i = 0; i < FRAME_BATCH_SIZE; i++) {
                UNROLL for (int v = 0; v < GROUP_VECTORS; v++)
                    sums[i][v] +=
                        v_load(grouping + f * AED_N_GROUPS + v * LANES) * frames[t + i][f];
            }
        }
        memcpy(x + t, sums, sizeof sums);
    }
}

static void compute_products(vf x[][GROUP_VECTORS], float *out) {
    enum { N = AED_BLOCK_FRAMES / 2 };
    float y[N][AED_N_GROUPS];
    for (int v = 0; v < GROUP_VECTORS; v++) {
        vf pair_means[N], total = V_ZERO;
        UNROLL for (int t = 0; t < N; t++) {
            total += pair_means[t] = (x[2 * t][v] + x[2 * t + 1][v]) * 0.5f;
            v_store(y[t] + v * LANES, pair_means[t]);
        }
        v_store(out + v * LANES, total * (1.0f / N));
    }
    for (int g = 0; g < AED_N_GROUPS; g++)
        for (int v = 0; v < GROUP_VECTORS; v++) {
            vf total = V_ZERO;
            UNROLL for (int t = 0; t < N; t++) total += v_load(y[t] + v * LANES) * y[t][g];
            v_store(out + (1 + g) * AED_N_GROUPS + v * LANES, total * (1.0f / N));
        }
}

static void compute_squared_differences(vf x[][GROUP_VECTORS], int lag, float *out) {
    vf totals[2][GROUP_VECTORS] = {0};
    UNROLL for (int t = 0; t < AED_BLOCK_FRAMES; t++) {
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
            vf difference = x[t + (lag + 1) / 2][v] - x[t - lag / 2][v];
            totals[t % 2][v] += difference * difference;
        }
    }
    for (int v = 0; v < GROUP_VECTORS; v++)
        v_store(out + v * LANES, (totals[0][v] + totals[1][v]) * (1.0f / AED_BLOCK_FRAMES));
}

static void compute_texture_moments(aed_matrix blocks, int64_t first, const float *grouping,
                                    const int64_t *lags, int n_lags, aed_matrix out) {
    const int n_mels = blocks.width / AED_BLOCK_FRAMES;
    vf x[3 * AED_BLOCK_FRAMES][GROUP_VECTORS];
    uint64_t fp_mode = v_flush_subnormals();
    for (int64_t b = 0; b < out.n_rows; b++) {
        const float *frames[3 * AED_BLOCK_FRAMES];
        float *row = out.values + b * out.pitch;
        get_context_frames(blocks, AED_BLOCK_FRAMES, n_mels, first + b, frames);
        if (b) memmove(x, x + AED_BLOCK_FRAMES, 2 * AED_BLOCK_FRAMES * sizeof *x);
        for (int t = b ? 2 * AED_BLOCK_FRAMES : 0; t < 3 * AED_BLOCK_FRAMES; t += AED_BLOCK_FRAMES)
            group_bands(frames + t, n_mels, grouping, x + t);
        compute_products(x + AED_BLOCK_FRAMES, row);
        for (int k = 0; k < n_lags; k++)
            compute_squared_differences(x + AED_BLOCK_FRAMES, lags[k],
                                        row + AED_N_MOMENTS + k * AED_N_GROUPS);
    }
    v_restore_mode(fp_mode);
}

static void compute_correlations(const float *means, float *out) {
    const float *squares = means + AED_N_GROUPS;
    float scales[AED_N_GROUPS];
    for (int g = 0; g < AED_N_GROUPS; g++) {
        float variance = squares[g * AED_N_GROUPS + g] - means[g] * means[g];
        scales[g] = 1 / sqrtf(MAX(variance, 0) + VARIANCE_FLOOR);
    }
    for (int g = 1; g < AED_N_GROUPS; out += g++)
        for (int h = 0; h < g; h += LANES) {
            vf covariance = v_load(squares + g * AED_N_GROUPS + h) - v_load(means + h) * means[g];
            vf scale = v_load(scales + h) * (scales[g] * CORRELATION_GAIN);
            v_store_n(out + h, covariance * scale, MIN(LANES, g - h));
        }
}

static void pool_texture(aed_matrix rows, int64_t first, const float *window, int length,
                         aed_matrix pooled) {
    uint64_t fp_mode = v_flush_subnormals();
    for (int64_t i = 0; i < pooled.n_rows; i++) {
        float means[AED_N_MOMENTS], *out = pooled.values + i * pooled.pitch;
        clipped_window w;
        clip_window(rows, first + i, window, length, &w);
        for (int c = 0; c < rows.width; c += LANES) {
            vf mean = compute_weighted_sum(w.rows + c, rows.pitch, w.weights, w.count, LANES);
            if (c < AED_N_MOMENTS) v_store(means + c, mean);
            else
                v_store(out + AED_N_GROUP_PAIRS + c - AED_N_MOMENTS,
                        v_log2(mean + DIFFERENCE_FLOOR));
        }
        compute_correlations(means, out);
    }
    v_restore_mode(fp_mode);
}

static void compress_norms(aed_matrix rows, const float *mean, const float *scales,
                           aed_matrix projections) {
    const int width = rows.width, n_full = width / LANES * LANES, n_remaining = width - n_full;
    for (int64_t i = 0; i < rows.n_rows; i++) {
        float *row = rows.values + i * rows.pitch;
        const vf last = v_load_n(row + n_full, n_remaining) - v_load_n(mean + n_full, n_remaining);
        vf z = last * v_load_n(scales + n_full, n_remaining), squares = z * z;
        for (int c = 0; c < n_full; c += LANES) {
            z = (v_load(row + c) - v_load(mean + c)) * v_load(scales + c);
            squares += z * z;
        }
        for (int k = 0; k < projections.width; k += LANES) {
            z = v_load_n(projections.values + i * projections.pitch + k,
                         MIN(LANES, projections.width - k));
            squares -= z * z;
        }
        const float distance = v_reduce_sum(squares), gain = sqrtf(2 / (1 + MAX(distance, 0)));
        for (int c = 0; c < n_full; c += LANES)
            v_store(row + c, (v_load(row + c) - v_load(mean + c)) * gain);
        v_store_n(row + n_full, last * gain, n_remaining);
    }
}

const aed_texture_kernels AED_TIERED(aed_texture_kernels) = {compute_texture_moments, pool_texture,
                                                             compress_norms};
