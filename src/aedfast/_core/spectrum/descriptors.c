/* One frame per lane, as in fft.h, which gives the error bound. A frame's result does not depend on
 * its lane. One FFT serves all descriptors except the lowest flatness bands. */
#include "descriptors.h"

#include "bands.h"

#define MAX_COLUMNS (2 * (1 + AED_MAX_CEPSTRA) + AED_N_OCTAVES + AED_FLATNESS_BANDS + 6)
#define DECIBELS_PER_OCTAVE 3.01029996f
#define ZERO_THRESHOLD 1e-10f /* as in librosa, a smaller magnitude counts as positive */

INLINE vf power_to_db(vf power) {
    return v_log2(v_max(power, v_splat(AED_MIN_POWER))) * DECIBELS_PER_OCTAVE;
}

/* Compute the mean square and zero-crossing rate of `frames`, then window them in place. */
static void measure_and_window_frames(const aed_fft *fft, vf *frames, vf *mean_square,
                                      vf *crossing_rate) {
    const int length = fft->window_length;
    vf even = V_ZERO, odd = V_ZERO;
    vi was_negative = frames[get_sample_index(fft, 0)] < -ZERO_THRESHOLD, n_crossings = {0};
    for (int t = 0; t < length; t++) {
        vf *sample = frames + get_sample_index(fft, t), x = *sample, next = odd + x * x;
        vi is_negative = x < -ZERO_THRESHOLD;
        odd = even, even = next;
        n_crossings -= is_negative ^ was_negative;
        was_negative = is_negative;
        *sample = x * fft->window[t];
    }
    *mean_square = (even + odd) / (float)length;
    *crossing_rate = __builtin_convertvector(n_crossings, vf) / (float)length;
}

/* Power-weighted mean and standard deviation of `axis`. Two passes avoid cancellation. */
static void compute_moments(const vf *power, const float *axis, int n, vf out[2]) {
    vf total = v_splat(1e-30f), sum = V_ZERO, squares = V_ZERO;
    for (int k = 0; k < n; k++) {
        total += power[k];
        sum += power[k] * axis[k];
    }
    const vf mean = sum / total, inverse_total = 1.0f / total;
    for (int k = 0; k < n; k++)
        squares += (axis[k] - mean) * (axis[k] - mean) * (power[k] * inverse_total);
    out[0] = mean;
    out[1] = v_sqrt(squares);
}

/* Geometric mean / arithmetic mean. Ratios to the mean are floored at 1e-9, so four can be
 * multiplied without underflow and share one logarithm. */
static vf compute_flatness(const vf *power, const int32_t span[2], float floor) {
    const vf *bins = power + span[0];
    const int n = span[1];
    if (n < 2) return v_splat(1);
    vf total = V_ZERO, logs = V_ZERO;
    for (int k = 0; k < n; k++) total += v_max(bins[k], v_splat(floor));
    const vf scale = (float)n / total, min_ratio = v_max(scale * floor, v_splat(1e-9f));
    for (int k = 0; k < n; k += 4) {
        vf product = v_max(bins[k] * scale, min_ratio);
        UNROLL for (int i = 1; i < 4; i++)
            if (k + i < n) product *= v_max(bins[k + i] * scale, min_ratio);
        logs += v_log2(product);
    }
    return v_min(v_exp2(logs / (float)n), v_splat(1));
}

/* Hermansky (1990): cube roots of the bands, their autocorrelation, Levinson's recursion for the
 * all-pole model 1 / A(z), and its cepstrum from coefficient 1. */
static void compute_plp(const aed_filter_bank *bank, int order, vf *bands, vf *out) {
    const int width = ROUND_UP(bank->n_cepstra, AED_PAD);
    vf autocorrelation[AED_MAX_CEPSTRA + 1] = {0}, a[AED_MAX_CEPSTRA + 1];
    vf previous_a[AED_MAX_CEPSTRA + 1];
    for (int b = 0; b < bank->n_bands; b++) {
        vf loudness = v_exp2(v_log2(v_max(bands[b], v_splat(bank->floor))) * (1.0f / 3));
        for (int i = 0; i <= order; i++) autocorrelation[i] += loudness * bank->dct[b * width + i];
    }
    vf error = autocorrelation[0];
    for (int m = 1; m <= order; m++) {
        vf sum = autocorrelation[m];
        for (int i = 1; i < m; i++) sum += (previous_a[i] = a[i]) * autocorrelation[m - i];
        /* Rounding must not make the model unstable. */
        a[m] = v_min(v_max(-sum / error, v_splat(-0.99999f)), v_splat(0.99999f));
        for (int i = 1; i < m; i++) a[i] += a[m] * previous_a[m - i];
        error = v_max(error * (1.0f - a[m] * a[m]), autocorrelation[0] * 1e-12f);
    }
    for (int m = 1; m <= order; m++) {
        vf sum = V_ZERO;
        for (int i = 1; i < m; i++) sum += out[i - 1] * a[m - i] * (float)i;
        out[m - 1] = -a[m] - sum / (float)m;
    }
}

/* Compute all columns except the deltas, for LANES frames. */
static int compute_tile(const aed_descriptors *tables, const float *samples, int64_t n_samples,
                        int64_t start, vf *frames, vf *power, vf *columns) {
    const aed_filter_bank *bank = tables->cepstral;
    const aed_fft *fft = &bank->fft;
    vf *spectral_shape = columns + 2 * (1 + tables->n_cepstra), *envelope = spectral_shape + 3;
    vf *centroid = envelope + AED_N_OCTAVES, *flatness = centroid + 2, energy;
    aed_fft unwindowed_fft = *fft;
    unwindowed_fft.window = tables->rectangular_window;
    load_frames(&unwindowed_fft, samples, n_samples, start, frames);
    measure_and_window_frames(fft, frames, &energy, &spectral_shape[2]);
    compute_power_and_prefetch(fft, frames, power,
                               get_prefetch_range(tables->low_fft, samples, sizeof(float), start));

    int status = compute_band_energies(bank, power, frames);
    if (tables->plp) compute_plp(bank, tables->n_cepstra, frames, columns + 1);
    else compute_cepstra(bank, frames, columns + 1);
    for (int c = 1 + tables->n_cepstra; c < 2 * (1 + tables->n_cepstra); c++) columns[c] = V_ZERO;
    compute_moments(power + tables->first_bin, tables->hertz, tables->n_bins, spectral_shape);
    status |= compute_band_energies(tables->envelope, power, envelope);
    if (tables->n_bins <= fft->n_fft / 2) {
        energy = V_ZERO;
        for (int b = 0; b < AED_N_OCTAVES; b++) energy += envelope[b];
        /* Rice's formula for the crossings of a Gaussian signal with this spectrum. */
        spectral_shape[2] =
            v_sqrt(spectral_shape[0] * spectral_shape[0] + spectral_shape[1] * spectral_shape[1]) *
            tables->crossings_per_hertz;
    }
    columns[0] = power_to_db(energy);
    if (v_compare_greater(v_splat(INFINITY), energy + spectral_shape[0]) != (1u << LANES) - 1)
        return AED_NOT_FINITE;
    if (!tables->mpeg7) return status;

    vf squares = V_ZERO;
    for (int b = 0; b < AED_N_OCTAVES; b++) {
        envelope[b] = power_to_db(envelope[b]);
        squares += envelope[b] * envelope[b];
    }
    flatness[AED_FLATNESS_BANDS] = v_sqrt(squares);
    compute_moments(power + tables->first_bin, tables->octaves, tables->n_bins, centroid);
    for (int b = AED_FLATNESS_BANDS - 1; b >= 0; b--) {
        if (b + 1 == tables->n_low_bands) {
            const int padding = (tables->low_fft->window_length - fft->window_length) / 2;
            load_frames(tables->low_fft, samples, n_samples, start - padding, frames);
            compute_power(tables->low_fft, frames, power);
        }
        flatness[b] = compute_flatness(power, tables->flatness_spans + 2 * b, bank->floor);
    }
    return status;
}

/* delta = (next - previous) / 2. A silent neighbour is replaced by the frame itself. */
static void compute_deltas(float *row, int width, int n_columns) {
    if (row[0] < AED_SILENCE_DB) return;
    const float *previous_row = row[-width] < AED_SILENCE_DB ? row : row - width;
    const float *next_row = row[width] < AED_SILENCE_DB ? row : row + width;
    for (int c = 0; c < n_columns; c += LANES) {
        const int n = MIN(LANES, n_columns - c);
        v_store_n(row + n_columns + c,
                  (v_load_n(next_row + c, n) - v_load_n(previous_row + c, n)) * 0.5f, n);
    }
}

static int compute_descriptors(const aed_descriptors *tables, const float *samples,
                               int64_t n_samples, int64_t start, int64_t n_frames, float *out,
                               int n_threads) {
    const int width = aed_count_descriptors(tables), hop = tables->cepstral->fft.hop;
    const int n_fft = MAX(tables->cepstral->fft.n_fft, tables->low_fft->n_fft);
    const int buffer_size = MAX(n_fft, tables->cepstral->n_bands) + AED_PAD;
    int status = AED_OK;
    n_threads = MAX(1, MIN(n_threads, n_frames * n_fft >> 19)); /* about 1 ms per thread */
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        const uint64_t fp_mode = v_flush_subnormals();
        vf *scratch = v_alloc(buffer_size + n_fft / 2 + 1), columns[MAX_COLUMNS];
        status = scratch ? AED_OK : AED_NO_MEMORY;
#pragma omp for schedule(guided, 2)
        for (int64_t frame = 0; frame < n_frames; frame += LANES) {
            if (status) continue;
            status = compute_tile(tables, samples, n_samples, start + frame * hop, scratch,
                                  scratch + buffer_size, columns);
            if (status) continue;
            v_scatter_rows(columns, 1, width, out + frame * width, width,
                           MIN(LANES, n_frames - frame));
        }
        v_free(scratch);
        v_restore_mode(fp_mode);
    }
    for (int64_t frame = 1; frame + 1 < n_frames && !status; frame++)
        compute_deltas(out + frame * width, width, 1 + tables->n_cepstra);
    return status;
}

/* Lanes run across descriptors. Values are shifted by one of the frames, which avoids cancellation
 * in the variance of a stationary signal. */
static void compute_context_statistics(const float *frames, int64_t n_frames, int width,
                                       int64_t first, int length, int hop, int64_t n_rows,
                                       float *out) {
    for (int64_t row = 0; row < n_rows; row++, first += hop, out += 3 * width) {
        const int64_t to = MIN(first + length, n_frames), middle = first + length / 2;
        int64_t from = MAX(first, 0);
        while (from < to && frames[from * width] < AED_SILENCE_DB) from++;
        if (from >= to) {
            memset(out, 0, 3 * width * sizeof(float));
            continue;
        }
        const int is_middle_active =
            from <= middle && middle < to && frames[middle * width] >= AED_SILENCE_DB;
        for (int c = 0; c < width; c += LANES) {
            const int n = MIN(LANES, width - c);
            const vf origin = v_load_n(frames + (is_middle_active ? middle : from) * width + c, n);
            vf sum = V_ZERO, squares = V_ZERO;
            int count = 0;
            for (int64_t t = from; t < to; t++) {
                if (frames[t * width] < AED_SILENCE_DB) continue;
                const vf x = v_load_n(frames + t * width + c, n) - origin;
                sum += x;
                squares += x * x;
                count++;
            }
            const vf mean = sum / (float)count, variance = squares / (float)count - mean * mean;
            v_store_n(out + c, origin + mean * (float)!is_middle_active, n);
            v_store_n(out + width + c, origin + mean, n);
            v_store_n(out + 2 * width + c, v_sqrt(v_max(variance, V_ZERO)), n);
        }
    }
}

const aed_descriptor_kernels AED_TIERED(aed_descriptor_kernels) = {compute_descriptors,
                                                                   compute_context_statistics};
