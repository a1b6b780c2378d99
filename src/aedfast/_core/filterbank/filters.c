/* Lanes run across bands or filters. The error is that of float32 sums of a few dozen terms. */
#include "filters.h"

#include <float.h>

#include "blocks.h"

#define FILTER_VECTORS (AED_N_FILTERS / LANES)
#define ZONE_WIDTH (2 * AED_N_FILTERS)
#define CACHE_LINE_FLOATS 16
#define WINDOW_BATCH_SIZE 8
#define VARIANCE_FLOOR 0.05f /* about the variance of stationary noise */

/* Map i into [0, n) by symmetric reflection. */
INLINE int64_t reflect_index(int64_t i, int64_t n) {
    if (i >= 0 && i < n) return i;
    i = (i < 0 ? -1 - i : i) % (2 * n);
    return i < n ? i : 2 * n - 1 - i;
}

static float compute_mean_energy(const float *frames, int64_t pitch, int n_frames, int n_mels,
                                 const float *tilt) {
    vf total = V_ZERO;
    for (int f = 0; f < n_mels; f += LANES) {
        int width = MIN(LANES, n_mels - f);
        vf weights = v_load_n(tilt + f, width) * (1.0f / (n_frames * n_mels)), band_sums = V_ZERO;
        for (int t = 0; t < n_frames; t++)
            band_sums += v_load_n(frames + t * pitch + f, width) * weights;
        total += band_sums;
    }
    return v_reduce_sum(total);
}

/* Mean of the positive values, clipped to `max_value`, under a triangular window at means[0]. */
static float compute_triangular_mean(const float *means, int n_before, int n_after,
                                     float max_value) {
    float total = 0, total_weight = 0;
    for (int i = -n_before; i <= n_after; i++) {
        float weight =
            i <= 0 ? (n_before + i + 1.0f) / (n_before + 1) : (n_after + 1 - i) / (n_after + 1.0f);
        if (means[i] > 0) total += weight * MIN(means[i], max_value), total_weight += weight;
    }
    return total > 0 ? total / total_weight : 0;
}

/* x = (x^power - 1) * scale. Two loops shorten the dependency chain, so iterations overlap.
 * `prefetch_distance` is in floats. */
static void apply_power_law(float power, float scale, float *x, int n, int64_t prefetch_distance) {
    const int n_full = n / LANES * LANES;
    for (int i = 0; i < n_full; i += LANES) {
        v_prefetch(x + i, prefetch_distance * sizeof(float));
        v_store(x + i, v_log2(v_load(x + i)) * power);
    }
    for (int i = 0; i < n_full; i += LANES) v_store(x + i, (v_exp2(v_load(x + i)) - 1.0f) * scale);
    if (n_full == n) return;
    const vf last = v_log2(v_max(v_load_n(x + n_full, n - n_full), v_splat(1))) * power;
    v_store_n(x + n_full, (v_exp2(last) - 1.0f) * scale, n - n_full);
}

static int normalize_gain(aed_matrix frames, int block_frames, int64_t first, const float *tilt,
                          aed_gain_options options, aed_matrix levels) {
    const int n_before = options.n_before, n_after = options.n_after;
    const float floor = options.floor, power = options.power;
    const int length = n_before + 1 + n_after, n_mels = frames.width;
    const int64_t n = levels.n_rows, pitch = frames.pitch;
    const float scale = powf(floor, power) / power;
    float *means = malloc((n + length) * sizeof(float));
    if (!means) return AED_NO_MEMORY;
    uint64_t fp_mode = v_flush_subnormals();
    for (int64_t b = 0; b < n + length - 1; b++) {
        int64_t start = first + (b - n_before) * block_frames;
        int64_t count = MIN(block_frames, frames.n_rows - start);
        for (int64_t offset = 0; start >= 0 && offset < count * pitch; offset += CACHE_LINE_FLOATS)
            v_prefetch(frames.values + start * pitch + offset,
                       2 * block_frames * pitch * sizeof(float));
        means[b] = start < 0 || count <= 0 ? 0
                                           : compute_mean_energy(frames.values + start * pitch,
                                                                 pitch, count, n_mels, tilt);
    }
    for (int64_t b = 0; b < n; b++) {
        const float *center = means + b + n_before;
        const float local_level =
            compute_triangular_mean(center, options.cap_radius, options.cap_radius, INFINITY);
        const float max_energy =
            local_level > 0 && options.cap_ratio > 0 ? options.cap_ratio * local_level : INFINITY;
        const float level = compute_triangular_mean(center, n_before, n_after, max_energy);
        const float gain = level > 0 ? 1 / MAX(floor * level, FLT_MIN) : 0;
        float *out = levels.values + b * levels.pitch;
        for (int t = 0; t < block_frames; t++) {
            const float *frame =
                frames.values + reflect_index(first + b * block_frames + t, frames.n_rows) * pitch;
            for (int f = 0; f < n_mels; f++) out[t * n_mels + f] = frame[f] * tilt[f] * gain + 1.0f;
        }
        apply_power_law(power, scale, out, block_frames * n_mels, levels.pitch);
    }
    v_restore_mode(fp_mode);
    free(means);
    return AED_OK;
}

/* Write one group's normalised log energies. Return its mean energy plus `floor`. */
INLINE float pool_group(const clipped_window *w, int64_t pitch, int64_t column, int64_t size,
                        float floor, float mean_weight, float *out) {
    vf energies[2 * FILTER_VECTORS] = {0}, sum = V_ZERO;
    for (const float *row = w->rows + column, *end = row + size * ZONE_WIDTH; row < end;
         row += ZONE_WIDTH)
        for (int t = 0; t < w->count; t++) {
            UNROLL for (int v = 0; v < 2 * FILTER_VECTORS; v++)
                energies[v] += v_load(row + t * pitch + v * LANES) * w->weights[t];
        }
    UNROLL for (int v = 0; v < 2 * FILTER_VECTORS; v++) sum += energies[v];
    const float mean = v_reduce_sum(sum) / (ZONE_WIDTH * size);
    const float gain = 1 / (size * (mean_weight * mean + floor));
    UNROLL for (int v = 0; v < 2 * FILTER_VECTORS; v++)
        v_store(out + v * LANES, v_log2(energies[v] * gain + 1.0f));
    return mean + floor;
}

static void pool_bands(const clipped_window *w, int64_t pitch, int64_t column, int n_pairs,
                       float *out) {
    const float *row = w->rows + column;
    for (int f = 0; f < n_pairs; f += LANES) {
        const int m = MIN(LANES, n_pairs - f);
        vf mean = compute_weighted_sum(row + f, pitch, w->weights, w->count, m), maximum = V_ZERO;
        vf variance =
            compute_weighted_sum(row + n_pairs + f, pitch, w->weights, w->count, m) - mean * mean;
        for (int t = 0; t < w->count; t++)
            maximum = v_max(maximum, v_load_n(row + t * pitch + 2 * n_pairs + f, m));
        v_store_n(out + f, mean, m);
        v_store_n(out + n_pairs + f, v_log2(v_max(variance, V_ZERO) + VARIANCE_FLOOR), m);
        v_store_n(out + 2 * n_pairs + f, maximum, m);
    }
}

static void pool_responses(aed_matrix rows, int n_pairs, int64_t first, const float *window,
                           int length, const int64_t *sizes, const float *floors, int n_groups,
                           float mean_weight, aed_matrix pooled) {
    const int64_t bands_offset = n_groups * ZONE_WIDTH, means_offset = bands_offset + 3 * n_pairs;
    uint64_t fp_mode = v_flush_subnormals();
    /* A batch of adjacent windows is pooled group by group, while their shared rows are in L1. */
    for (int64_t batch = 0; batch < pooled.n_rows; batch += WINDOW_BATCH_SIZE) {
        const int n = MIN(WINDOW_BATCH_SIZE, pooled.n_rows - batch);
        float *const batch_out = pooled.values + batch * pooled.pitch;
        clipped_window windows[WINDOW_BATCH_SIZE];
        int64_t column = 0;
        for (int i = 0; i < n; i++)
            clip_window(rows, first + batch + i, window, length, windows + i);
        for (int g = 0; g < n_groups; column += sizes[g++] * ZONE_WIDTH)
            for (int i = 0; i < n; i++) {
                float *out = batch_out + i * pooled.pitch;
                /* The hardware prefetcher does not detect these strides. */
                const float *last = windows[i].rows + (windows[i].count - 1) * rows.pitch;
                UNROLL for (int offset = 2 * ZONE_WIDTH; offset < 3 * ZONE_WIDTH;
                            offset += CACHE_LINE_FLOATS) {
                    v_prefetch(last + column, offset * sizeof(float));
                    v_prefetch(out + g * ZONE_WIDTH, offset * sizeof(float));
                }
                out[means_offset + g] = pool_group(windows + i, rows.pitch, column, sizes[g],
                                                   floors[g], mean_weight, out + g * ZONE_WIDTH);
            }
        for (int i = 0; i < n; i++) {
            float *out = batch_out + i * pooled.pitch;
            for (int g = 0; g < n_groups; g += LANES) {
                const int m = MIN(LANES, n_groups - g);
                v_store_n(out + means_offset + g, v_log2(v_load_n(out + means_offset + g, m)), m);
            }
            pool_bands(windows + i, rows.pitch, column, n_pairs, out + bands_offset);
        }
    }
    v_restore_mode(fp_mode);
}

const aed_filter_kernels AED_TIERED(aed_filter_kernels) = {normalize_gain, pool_responses};
