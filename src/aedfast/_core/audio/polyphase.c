/* Lanes run across periods, so every tap is one broadcast. Sums are float32, with an error of about
 * 1e-6 of full scale. */
#include "polyphase.h"
#include "signal_tile.h"

#define TILE_VECTORS (N_REGISTERS / 16)

/* Compute one group's outputs, and prefetch part of the next tile from `prefetch_start`. */
static void filter_group(const vf *inputs, const float *taps, int n_taps, vf *outputs,
                         const void *prefetch_start, size_t bytes_per_tap) {
    vf sums[AED_GROUP_OUTPUTS][TILE_VECTORS] = {0};
    NO_UNROLL for (int t = 0; t < n_taps; t++, taps += AED_GROUP_OUTPUTS, inputs += TILE_VECTORS) {
        v_prefetch(prefetch_start, bytes_per_tap * t);
        UNROLL for (int j = 0; j < AED_GROUP_OUTPUTS; j++) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[j][v] += inputs[v] * taps[j];
        }
    }
    UNROLL for (int j = 0; j < AED_GROUP_OUTPUTS; j++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) outputs[j * TILE_VECTORS + v] = sums[j][v];
    }
}

/* `out` may alias `inputs` if `step` is 1. */
static void decimate_by_two(const aed_half_band *stage, const vf *inputs, vf *out, int step) {
    const vf *center = inputs + 2 * stage->n_pairs - 1;
    for (int i = 0; i < stage->n_outputs;
         i += AED_HALF_BAND_OUTPUTS, center += 2 * AED_HALF_BAND_OUTPUTS) {
        vf sums[AED_HALF_BAND_OUTPUTS];
        UNROLL for (int j = 0; j < AED_HALF_BAND_OUTPUTS; j++) sums[j] = center[2 * j] * 0.5f;
        const vf *left = center - 1, *right = center + 1;
        NO_UNROLL for (int k = 0; k < stage->n_pairs; k++, left -= 2, right += 2) {
            HIDE_FROM_OPTIMIZER(left);
            HIDE_FROM_OPTIMIZER(right);
            UNROLL for (int j = 0; j < AED_HALF_BAND_OUTPUTS; j++)
                sums[j] += (left[2 * j] + right[2 * j]) * stage->coefficients[k];
        }
        UNROLL for (int j = 0; j < AED_HALF_BAND_OUTPUTS; j++) out[(i + j) * step] = sums[j];
    }
}

/* Load and decimate the inputs of LANES periods into `out`, with stride TILE_VECTORS. */
static void load_periods(const aed_polyphase *filter, aed_signal signal, int64_t start, vf *scratch,
                         vf *out) {
    const int n = filter->n_half_bands;
    if (!n) {
        load_samples(signal, start, filter->hop, filter->length, NULL, NULL, out, TILE_VECTORS);
        return;
    }
    load_samples(signal, start, filter->hop, filter->length, NULL, NULL, scratch, 1);
    for (int h = 0; h < n - 1; h++) decimate_by_two(filter->half_bands + h, scratch, scratch, 1);
    decimate_by_two(filter->half_bands + n - 1, scratch, out, TILE_VECTORS);
}

static int resample_signal(const aed_polyphase *filter, aed_signal signal, int64_t start,
                           int64_t n_periods, float *out) {
    const int width = filter->n_groups * AED_GROUP_OUTPUTS;
    const int padded_length = ROUND_UP(filter->length, LANES);
    const int64_t hop = filter->hop, step = TILE_VECTORS * LANES;
    vf *inputs = v_alloc((padded_length + width) * TILE_VECTORS + padded_length);
    if (!inputs) return AED_NO_MEMORY;
    vf *outputs = inputs + padded_length * TILE_VECTORS, *scratch = outputs + width * TILE_VECTORS;
    const size_t bytes_per_tap =
        CEIL_DIV(step * hop * signal.sample_bytes, filter->n_groups * filter->n_taps);
    const uint64_t fp_mode = v_flush_subnormals();
    for (int64_t period = 0; period < n_periods; period += step) {
        for (int v = 0; v < TILE_VECTORS; v++)
            load_periods(filter, signal, start + (period + v * LANES) * hop, scratch, inputs + v);
        for (int g = 0; g < filter->n_groups; g++) {
            int64_t prefetch_start =
                start + (period + step) * hop + g * step * hop / filter->n_groups;
            filter_group(
                inputs + filter->input_offsets[g] * TILE_VECTORS,
                filter->taps + (int64_t)g * filter->n_taps * AED_GROUP_OUTPUTS, filter->n_taps,
                outputs + g * AED_GROUP_OUTPUTS * TILE_VECTORS,
                (const void *)((uintptr_t)signal.samples + prefetch_start * signal.sample_bytes),
                bytes_per_tap);
        }
        for (int64_t v = 0, row = period; v < TILE_VECTORS && row < n_periods; v++, row += LANES)
            v_scatter_rows(outputs + v, TILE_VECTORS, width, out + row * width, width,
                           MIN(LANES, n_periods - row));
    }
    v_restore_mode(fp_mode);
    v_free(inputs);
    return AED_OK;
}

const aed_polyphase_kernels AED_TIERED(aed_polyphase_kernels) = {resample_signal};
