/* Lanes run across bands until the bands are summed, and across frames after that. The error is
 * that of float32 sums of up to 100 terms. */
#include "snr.h"

#include <float.h>

#include "simd.h"

#define QUARTER_FRAMES (AED_BLOCK_FRAMES / 4)
#define CELL_FRAMES 3
#define MAX_RANK ((AED_NOISE_BEFORE + AED_NOISE_AFTER) / 4)
#define MIN_RELATIVE_FLOOR 1e-6f /* of the mean noise floor over all bands */
#define MAX_RATIO 1e12f
#define DB_PER_OCTAVE 3.01029996f /* of energy */
#define MIN_ACTIVITY 1e-3f
#define SNR_OFFSET_DB 0.5f    /* at zero SNR, the weights reduce to the profile */
#define EDGE_RADIUS 30        /* frames */
#define MAX_CLOSING_RADIUS 25 /* frames */
#define MAX_VALLEY_RADIUS 200
#define PAST_FRAMES (AED_PEAK_BEFORE * AED_BLOCK_FRAMES)
#define FUTURE_FRAMES (AED_PEAK_AFTER * AED_BLOCK_FRAMES)
#define CONTEXT_FRAMES (PAST_FRAMES + AED_BLOCK_FRAMES + FUTURE_FRAMES)
#define PADDED_BLOCK_FRAMES ROUND_UP(AED_BLOCK_FRAMES, LANES)
#define FOR_EACH_VECTOR(f, width, n) \
    for (int f = 0, width; width = MIN(LANES, (n) - f), width > 0; f += LANES)

INLINE float *get_row(aed_matrix m, int64_t i) { return m.values + i * m.pitch; }
INLINE int64_t clamp_index(int64_t i, int64_t n) { return MAX(0, MIN(i, n - 1)); }
INLINE vf load_partial(const float *p, int width) {
    return width == LANES ? v_load(p) : v_load_n(p, width);
}

/* Average n frames from `first`. Indices past the end are clamped to the last frame. */
INLINE vf average_frames(aed_matrix frames, int64_t first, int n, int f, int width) {
    vf total = V_ZERO;
    UNROLL for (int t = 0; t < n; t++)
        total += load_partial(get_row(frames, MIN(first + t, frames.n_rows - 1)) + f, width) *
                 (1.0f / n);
    return total;
}

INLINE vf invert_noise_floor(aed_matrix noise_floor, int64_t block, int f, int width) {
    return 1.0f / v_max(load_partial(get_row(noise_floor, block) + f, width), v_splat(FLT_MIN));
}

/* Per band, the minimum energy over a block's quarters. Return 0 if all have digital silence. */
static int compute_block_minimum(aed_matrix frames, int64_t block, vf *out) {
    int found = 0;
    for (int64_t t = block * AED_BLOCK_FRAMES;
         t < MIN((block + 1) * AED_BLOCK_FRAMES, frames.n_rows); t += QUARTER_FRAMES) {
        const float *first_frame = get_row(frames, t);
        const float *last_frame = get_row(frames, MIN(t + QUARTER_FRAMES, frames.n_rows) - 1);
        const int middle = frames.width / 2;
        if (!(first_frame[0] + first_frame[middle] > 0 && last_frame[0] + last_frame[middle] > 0))
            continue;
        FOR_EACH_VECTOR (f, width, frames.width) {
            const vf mean = average_frames(frames, t, QUARTER_FRAMES, f, width);
            out[f / LANES] = found ? v_min(out[f / LANES], mean) : mean;
        }
        found = 1;
    }
    return found;
}

enum { NOISE_WINDOW = AED_NOISE_BEFORE + 1 + AED_NOISE_AFTER, BLOCK_BATCH_SIZE = 8 };

/* A ring buffer of block minima that covers the windows of one batch of blocks. */
typedef struct {
    vf *levels;
    int n_vectors;
    char is_non_silent[NOISE_WINDOW + BLOCK_BATCH_SIZE];
} minimum_ring;

/* Partial insertion sort that keeps the MAX_RANK + 1 smallest. Return the non-silent count. */
INLINE int insert_blocks(const minimum_ring *ring, int64_t from, int64_t to, int v, vf *smallest) {
    int n = 0;
    for (int64_t i = MAX(0, from), slot = i % sizeof ring->is_non_silent; i < to; i++) {
        if (ring->is_non_silent[slot]) {
            const vf x = ring->levels[slot * ring->n_vectors + v];
            UNROLL for (int k = MAX_RANK; k > 0; k--)
                smallest[k] = v_min(smallest[k], v_max(smallest[k - 1], x));
            smallest[0] = v_min(smallest[0], x), n++;
        }
        slot = slot + 1 == sizeof ring->is_non_silent ? 0 : slot + 1;
    }
    return n;
}

/* Lower quartiles for blocks first to last. The intersection of their windows is sorted once. */
static void compute_quartiles(const minimum_ring *ring, int64_t first, int64_t last,
                              aed_matrix out) {
    const int64_t from = last - AED_NOISE_BEFORE, to = first + AED_NOISE_AFTER + 1;
    FOR_EACH_VECTOR (f, width, out.width) {
        vf shared[MAX_RANK + 1], smallest[MAX_RANK + 1];
        UNROLL for (int k = 0; k <= MAX_RANK; k++) shared[k] = v_splat(INFINITY);
        const int n_shared = insert_blocks(ring, from, to, f / LANES, shared);
        for (int64_t b = first; b <= last; b++) {
            UNROLL for (int k = 0; k <= MAX_RANK; k++) smallest[k] = shared[k];
            int n = n_shared + insert_blocks(ring, b - AED_NOISE_BEFORE, from, f / LANES, smallest);
            n += insert_blocks(ring, to, b + AED_NOISE_AFTER + 1, f / LANES, smallest);
            vf quartile = V_ZERO;
            UNROLL for (int k = 0; k <= MAX_RANK; k++)
                if (n && k == (n - 1) / 4) quartile = smallest[k];
            v_store_n(get_row(out, b) + f, quartile, width);
        }
    }
}

static void add_minimum_floor(float *bands, int n_bands) {
    vf total = V_ZERO;
    FOR_EACH_VECTOR (f, width, n_bands)
        total += load_partial(bands + f, width) * (MIN_RELATIVE_FLOOR / n_bands);
    const float floor = MAX(v_reduce_sum(total), FLT_MIN);
    FOR_EACH_VECTOR (f, width, n_bands)
        v_store_n(bands + f, load_partial(bands + f, width) + floor, width);
}

static int estimate_noise_floor(aed_matrix frames, const char *block_mask, aed_matrix out) {
    minimum_ring ring = {.n_vectors = CEIL_DIV(frames.width, LANES)};
    if (!(ring.levels = v_alloc(sizeof ring.is_non_silent * ring.n_vectors))) return AED_NO_MEMORY;
    uint64_t fp_mode = v_flush_subnormals();
    for (int64_t b = 0, next_block = 0; b < out.n_rows; b++) {
        if (!block_mask[b]) continue;
        const int64_t first = b;
        while (b + 1 < MIN(out.n_rows, first + BLOCK_BATCH_SIZE) && block_mask[b + 1]) b++;
        for (next_block = MAX(next_block, first - AED_NOISE_BEFORE);
             next_block <= b + AED_NOISE_AFTER; next_block++) {
            const int slot = next_block % sizeof ring.is_non_silent;
            ring.is_non_silent[slot] =
                compute_block_minimum(frames, next_block, ring.levels + slot * ring.n_vectors);
        }
        compute_quartiles(&ring, first, b, out);
        for (int64_t i = first; i <= b; i++) add_minimum_floor(get_row(out, i), out.width);
    }
    v_restore_mode(fp_mode);
    v_free(ring.levels);
    return AED_OK;
}

static void compute_block_snr(aed_matrix frames, aed_matrix noise_floor, int64_t first, float floor,
                              aed_matrix out) {
    for (int64_t b = first; b < first + out.n_rows; b++)
        FOR_EACH_VECTOR (f, width, frames.width) {
            const vf gain = invert_noise_floor(noise_floor, b, f, width);
            vf total = V_ZERO;
            for (int t = 0; t < AED_BLOCK_FRAMES; t += CELL_FRAMES) {
                const vf ratio =
                    average_frames(frames, b * AED_BLOCK_FRAMES + t, CELL_FRAMES, f, width) * gain;
                const vf log_ratio = v_log2(v_min(v_max(ratio, v_splat(1)), v_splat(MAX_RATIO)));
                total += v_max(log_ratio * DB_PER_OCTAVE - floor, V_ZERO);
            }
            v_store_n(get_row(out, b - first) + f, total * ((float)CELL_FRAMES / AED_BLOCK_FRAMES),
                      width);
        }
}

/* A step's normalised band weights, divided by the square root of its noise floor. */
static void compute_band_weights(aed_matrix spectra, const float *scores, const float *noise_floor,
                                 const float *profile, vf *out) {
    float best = -INFINITY, step_weights[AED_SPECTRUM_BEFORE + 1 + AED_SCORE_AFTER];
    for (int i = 0; i < spectra.n_rows; i++) best = MAX(best, scores[i]);
    for (int i = 0; i < spectra.n_rows; i++) step_weights[i] = expf(scores[i] - best);
    vf total = V_ZERO;
    FOR_EACH_VECTOR (f, width, spectra.width) {
        vf snr = v_splat(SNR_OFFSET_DB);
        for (int i = 0; i < spectra.n_rows; i++)
            snr += load_partial(get_row(spectra, i) + f, width) * step_weights[i];
        total += out[f / LANES] = snr * load_partial(profile + f, width);
    }
    const float sum = v_reduce_sum(total);
    FOR_EACH_VECTOR (f, width, spectra.width)
        out[f / LANES] /=
            sum * v_sqrt(v_max(load_partial(noise_floor + f, width), v_splat(FLT_MIN)));
}

INLINE vf amplitude_to_db(vf activity) {
    const vf clipped = v_min(v_max(activity, v_splat(MIN_ACTIVITY)), v_splat(MAX_RATIO));
    return v_log2(clipped) * (2 * DB_PER_OCTAVE);
}

INLINE vf compute_window_max(const float *x, int from, int to) {
    vf best = v_load(x + from);
    for (int i = from + 1; i <= to; i++) best = v_max(best, v_load(x + i));
    return best;
}

INLINE vf compute_window_min(const float *x, int from, int to) {
    vf best = v_load(x + from);
    for (int i = from + 1; i <= to; i++) best = v_min(best, v_load(x + i));
    return best;
}

/* `activity` has CONTEXT_FRAMES frames, padded by one before and LANES after. */
static void compute_level_and_edge(const float *activity, int max_gap, aed_threshold_rule rule,
                                   float *levels, float *edges) {
    float smoothed[CONTEXT_FRAMES + LANES] = {0};
    float dilated[PADDED_BLOCK_FRAMES + 2 * MAX_CLOSING_RADIUS + LANES];
    vf peaks = V_ZERO;
    for (int t = 0; t < CONTEXT_FRAMES; t += LANES) {
        const vf neighbors = v_load(activity + t - 1) + v_load(activity + t + 1);
        const vf x = v_load(activity + t) * (1 - 2 * rule.smoothing_weight) +
                     neighbors * rule.smoothing_weight;
        v_store(smoothed + t, x);
        peaks = v_max(peaks, x);
    }
    const vf peak = amplitude_to_db(v_splat(v_reduce_max(peaks)));
    const int closing_radius = MIN(max_gap / 2, MAX_CLOSING_RADIUS);
    const int valley_radius = MIN(4 * (int64_t)max_gap + 9, MAX_VALLEY_RADIUS);
    for (int t = 0; t < PADDED_BLOCK_FRAMES + 2 * closing_radius; t += LANES)
        v_store(dilated + t, compute_window_max(smoothed + PAST_FRAMES - closing_radius + t,
                                                -closing_radius, closing_radius));
    FOR_EACH_VECTOR (t, width, AED_BLOCK_FRAMES) {
        const vf level = amplitude_to_db(v_load(smoothed + PAST_FRAMES + t));
        const vf closed = amplitude_to_db(compute_window_min(dilated + t, 0, 2 * closing_radius));
        const vf valley = amplitude_to_db(compute_window_min(
            smoothed + PAST_FRAMES + t, -valley_radius, MIN(valley_radius, FUTURE_FRAMES)));
        vf threshold = rule.base + rule.peak_weight * (peak - rule.base);
        threshold += rule.valley_weight * (v_max(valley, V_ZERO) - rule.base);
        threshold = v_min(v_max(threshold, peak - rule.max_drop), peak - rule.min_drop);
        v_store_n(levels + t, level + rule.closing_weight * (closed - level) - threshold, width);
        vf before = V_ZERO, after = V_ZERO;
        for (int i = 0; i < EDGE_RADIUS; i++) {
            before += v_load(activity + PAST_FRAMES + t - 1 - i);
            after += v_load(activity + PAST_FRAMES + t + i);
        }
        v_store_n(edges + t, (after - before) / (after + before + EDGE_RADIUS), width);
    }
}

static void interpolate_scores(const float *scores, int64_t n_steps, int64_t step,
                               float *interpolated, float *recent_max) {
    float best = -INFINITY;
    for (int64_t i = step - AED_PEAK_BEFORE; i <= step + AED_SCORE_AFTER; i++)
        best = MAX(best, scores[clamp_index(i, n_steps)]);
    for (int t = 0; t < AED_BLOCK_FRAMES; t++) {
        const float score = scores[step], distance = (t + 0.5f) / AED_BLOCK_FRAMES - 0.5f;
        const float neighbor = scores[clamp_index(step + (distance < 0 ? -1 : 1), n_steps)];
        interpolated[t] =
            neighbor == -INFINITY ? score : score + fabsf(distance) * (neighbor - score);
        recent_max[t] = best;
    }
}

static int compute_frame_features(aed_matrix frames, aed_matrix noise_floor, const float *scores,
                                  int64_t n_steps, int64_t first, const float *profile, int max_gap,
                                  float min_score, aed_threshold_rule rule, aed_matrix out) {
    enum { RING_BLOCKS = AED_PEAK_BEFORE + 1 + AED_PEAK_AFTER };
    const int n_vectors = CEIL_DIV(frames.width, LANES), pitch = n_vectors * LANES;
    const int64_t stop = first + out.width / AED_BLOCK_FRAMES;
    const int64_t first_spectrum = MAX(0, first - AED_SPECTRUM_BEFORE);
    const int64_t n_spectra = MIN(stop + AED_SCORE_AFTER, n_steps) - first_spectrum;
    vf *weights = v_alloc((1 + CONTEXT_FRAMES + n_spectra) * n_vectors);
    if (!weights) return AED_NO_MEMORY;
    vf *amplitudes = weights + n_vectors; /* ring buffer of a step's context frames */
    const aed_matrix spectra = {(float *)(amplitudes + CONTEXT_FRAMES * n_vectors), n_spectra,
                                frames.width, pitch};
    uint64_t fp_mode = v_flush_subnormals();
    for (int64_t step = first, next_block = first - AED_PEAK_BEFORE, next_spectrum = 0; step < stop;
         step++) {
        float *step_out = out.values + (step - first) * AED_BLOCK_FRAMES;
        const int is_silent = scores[step] == -INFINITY;
        const int is_skipped = is_silent || scores[step] < min_score;
        for (int feature = 0; is_skipped && feature < AED_N_FRAME_FEATURES; feature++)
            for (int t = 0; t < AED_BLOCK_FRAMES; t++)
                step_out[feature * out.pitch + t] = feature == AED_EDGE ? 0 : -INFINITY;
        if (!is_silent)
            interpolate_scores(scores, n_steps, step, step_out + AED_SCORE * out.pitch,
                               step_out + AED_RECENT_MAX * out.pitch);
        if (is_skipped) continue;
        for (next_block = MAX(next_block, step - AED_PEAK_BEFORE);
             next_block <= step + AED_PEAK_AFTER; next_block++)
            for (int t = 0; t < AED_BLOCK_FRAMES; t++) {
                const float *frame =
                    get_row(frames, clamp_index(next_block * AED_BLOCK_FRAMES + t, frames.n_rows));
                vf *amplitude =
                    amplitudes +
                    ((next_block + RING_BLOCKS) % RING_BLOCKS * AED_BLOCK_FRAMES + t) * n_vectors;
                FOR_EACH_VECTOR (f, width, frames.width)
                    amplitude[f / LANES] = v_sqrt(load_partial(frame + f, width));
            }
        const int64_t from = MAX(0, step - AED_SPECTRUM_BEFORE);
        const int64_t n_context = MIN(step + AED_SCORE_AFTER + 1, n_steps) - from;
        const aed_matrix context_spectra = {get_row(spectra, from - first_spectrum), n_context,
                                            frames.width, pitch};
        next_spectrum = MAX(next_spectrum, from);
        const aed_matrix new_spectra = {get_row(spectra, next_spectrum - first_spectrum),
                                        from + n_context - next_spectrum, frames.width, pitch};
        compute_block_snr(frames, noise_floor, next_spectrum, rule.min_snr, new_spectra);
        next_spectrum = from + n_context;
        compute_band_weights(context_spectra, scores + from, get_row(noise_floor, step), profile,
                             weights);

        float ring_activity[CONTEXT_FRAMES], activity[1 + CONTEXT_FRAMES + LANES];
        for (int t = 0; t < CONTEXT_FRAMES; t += LANES) {
            vf sums[LANES] = {0};
            for (int v = 0; v < n_vectors; v++)
                UNROLL for (int i = 0; i < LANES; i++)
                    sums[i] += amplitudes[(t + i) * n_vectors + v] * weights[v];
            v_store(ring_activity + t, v_sum_rows(sums));
        }
        const int ring_offset =
            (step - AED_PEAK_BEFORE + RING_BLOCKS) % RING_BLOCKS * AED_BLOCK_FRAMES;
        memcpy(activity + 1, ring_activity + ring_offset,
               (CONTEXT_FRAMES - ring_offset) * sizeof(float));
        memcpy(activity + 1 + CONTEXT_FRAMES - ring_offset, ring_activity,
               ring_offset * sizeof(float));
        activity[0] = activity[1];
        v_store(activity + 1 + CONTEXT_FRAMES, v_splat(activity[CONTEXT_FRAMES]));
        compute_level_and_edge(activity + 1, max_gap, rule, step_out + AED_LEVEL * out.pitch,
                               step_out + AED_EDGE * out.pitch);
    }
    v_restore_mode(fp_mode);
    v_free(weights);
    return AED_OK;
}

static void compute_pair_snr(aed_matrix frames, aed_matrix noise_floor, const char *block_mask,
                             aed_matrix out) {
    for (int64_t b = 0; b < noise_floor.n_rows; b++) {
        if (!block_mask[b]) continue;
        FOR_EACH_VECTOR (f, width, frames.width) {
            const vf gain = invert_noise_floor(noise_floor, b, f, width);
            for (int64_t t = b * AED_BLOCK_FRAMES; t < (b + 1) * AED_BLOCK_FRAMES; t += 2) {
                const vf ratio =
                    v_min(average_frames(frames, t, 2, f, width) * gain, v_splat(MAX_RATIO));
                v_store_n(get_row(out, t / 2) + f,
                          t < frames.n_rows ? v_log2(ratio + 1.0f) : v_splat(1), width);
            }
        }
    }
}

static void pool_cells(aed_matrix pair_snr, const int64_t *centers, const int64_t *bounds,
                       int n_cells, aed_matrix out) {
    for (int64_t i = 0; i < out.n_rows; i++)
        for (int c = 0; c < n_cells; c++) {
            const int64_t from = MAX(0, centers[i] + bounds[c]);
            const int64_t to = MIN(pair_snr.n_rows, centers[i] + bounds[c + 1]);
            const float inverse_length = 1.0f / (bounds[c + 1] - bounds[c]);
            FOR_EACH_VECTOR (f, width, pair_snr.width) {
                vf total = v_splat(MIN(0, from - to));
                for (int64_t t = from; t < to; t++)
                    total += load_partial(get_row(pair_snr, t) + f, width);
                v_store_n(get_row(out, i) + c * pair_snr.width + f, total * inverse_length, width);
            }
        }
}

const aed_snr_kernels AED_TIERED(aed_snr_kernels) = {
    estimate_noise_floor, compute_block_snr, compute_frame_features, compute_pair_snr, pool_cells};
