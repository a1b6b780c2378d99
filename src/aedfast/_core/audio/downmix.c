#include "downmix.h"

#include "simd.h"

/* Floats on the scale of int32 are valid audio. Far above that, their power overflows. */
#define MAX_MAGNITUDE 0x1p40f
#define MAX_MAGNITUDE_BITS ((127 + 40) << 23)
#define PREFETCH_BYTES 2048
#define TILE_SAMPLES 2048 /* stays in the L1 cache while channels are added to it */

#define LAG_TERMS 128 /* of the subsampled cross-correlation */
#define LAG_VECTORS 8 /* independent accumulators, which hide the latency of a multiply-add */
#define LAG_TILE (LAG_VECTORS * LANES)

static const int SAMPLE_BYTES[] = {1, 2, 3, 4, 4, 8};
static const double FULL_SCALE[] = {0x1p7, 0x1p15, 0x1p23, 0x1p31, 1, 1};

#define LOAD(ctype, address)                   \
    {                                          \
        ctype value;                           \
        memcpy(&value, address, sizeof value); \
        return (float)value;                   \
    }

INLINE float load_sample(const char *address, int type) {
    const unsigned char *bytes = (const unsigned char *)address;
    switch (type) {
    case AED_U8: return (float)(bytes[0] - 128);
    case AED_S16: LOAD(int16_t, address)
    case AED_S24: return (float)(bytes[0] + 256 * bytes[1] + 65536 * (signed char)bytes[2]);
    case AED_S32: LOAD(int32_t, address)
    case AED_F32: LOAD(float, address)
    default: LOAD(double, address)
    }
}

/* `out` may be NULL. */
INLINE int check_and_copy(const float *values, int64_t n, float *out) {
    /* Magnitudes are ordered as their bit patterns, with NaN last. The integer sum below sets the
     * sign bit for any above MAX_MAGNITUDE. */
    vi overflow_bits[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        UNROLL for (int v = 0; v < 4; v++) {
            const vf x = v_load(values + i + v * LANES);
            overflow_bits[v] |= (vi)((vu)v_abs(x) + (INT32_MAX - MAX_MAGNITUDE_BITS));
            if (out) v_prefetch(out + i + v * LANES, PREFETCH_BYTES);
            if (out) v_store(out + i + v * LANES, x);
        }
    }
    int is_invalid = v_compare_greater(
        V_ZERO, v_copy_sign(v_splat(1), (vf)(overflow_bits[0] | overflow_bits[1] |
                                             overflow_bits[2] | overflow_bits[3])));
    if (out) memcpy(out + i, values + i, (n - i) * sizeof(float));
    for (; i < n; i++) is_invalid |= !(fabsf(values[i]) <= MAX_MAGNITUDE);
    return is_invalid ? AED_NOT_FINITE : AED_OK;
}

static int check_samples(const float *values, int64_t n) { return check_and_copy(values, n, NULL); }

/* Fast path for interleaved int16 stereo, one sample pair per lane. Return the count written. */
static int64_t downmix_s16_stereo(const char *pairs, int64_t n, float *out) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        vi packed;
        memcpy(&packed, pairs + 4 * i, sizeof packed);
        v_prefetch(out + i, PREFETCH_BYTES);
        const vi sums = ((vi)((vu)packed << 16) >> 16) + (packed >> 16);
        v_store(out + i, __builtin_convertvector(sums, vf) * 0x1p-16f);
    }
    return i;
}

/* The compiler vectorises these loops wherever the type and the stride are constants. */
INLINE void downmix_tile(const char *const *channels, int n_channels, int64_t stride, int type,
                         int64_t first, int n, float *restrict out) {
    const float scale = (float)(1 / (FULL_SCALE[type] * n_channels));
    const char *address = channels[0] + first * stride;
    if (n_channels == 1) {
        for (int i = 0; i < n; i++) out[i] = load_sample(address + i * stride, type) * scale;
        return;
    }
    const char *second = channels[1] + first * stride;
    for (int i = 0; i < n; i++)
        out[i] =
            (load_sample(address + i * stride, type) + load_sample(second + i * stride, type)) *
            (n_channels == 2 ? scale : 1);
    for (int c = 2; c < n_channels; c++) {
        const float factor = c + 1 == n_channels ? scale : 1;
        address = channels[c] + first * stride;
        for (int i = 0; i < n; i++)
            out[i] = (out[i] + load_sample(address + i * stride, type)) * factor;
    }
}

INLINE int downmix_typed(const char *const *channels, int n_channels, int64_t stride, int type,
                         int64_t n, float *out) {
    const int size = SAMPLE_BYTES[type];
    int status = AED_OK;
    for (int64_t first = 0; first < n; first += TILE_SAMPLES, out += TILE_SAMPLES) {
        const int count = (int)(n - first < TILE_SAMPLES ? n - first : TILE_SAMPLES);
        if (stride == size) downmix_tile(channels, n_channels, size, type, first, count, out);
        else if (stride == 2 * size)
            downmix_tile(channels, n_channels, 2 * size, type, first, count, out);
        else downmix_tile(channels, n_channels, stride, type, first, count, out);
        if (type >= AED_F32) status |= check_samples(out, count);
    }
    return status;
}

static int downmix_channels(const char *const *channels, int n_channels, int64_t stride, int type,
                            int64_t n, float *out) {
    if (type == AED_F32 && n_channels == 1 && stride == 4 && (uintptr_t)channels[0] % 4 == 0)
        return check_and_copy((const float *)channels[0], n, out);
    if (type == AED_S16 && n_channels == 2 && stride == 4 && channels[1] == channels[0] + 2) {
        const int64_t n_done = downmix_s16_stereo(channels[0], n, out);
        downmix_tile(channels, 2, 4, AED_S16, n_done, n - n_done, out + n_done);
        return AED_OK;
    }
    switch (type) {
    case AED_U8: return downmix_typed(channels, n_channels, stride, AED_U8, n, out);
    case AED_S16: return downmix_typed(channels, n_channels, stride, AED_S16, n, out);
    case AED_S24: return downmix_typed(channels, n_channels, stride, AED_S24, n, out);
    case AED_S32: return downmix_typed(channels, n_channels, stride, AED_S32, n, out);
    case AED_F32: return downmix_typed(channels, n_channels, stride, AED_F32, n, out);
    default: return downmix_typed(channels, n_channels, stride, AED_F64, n, out);
    }
}

static float compute_coherence(const float *a, const float *b, int n, float *energies) {
    vf aa = V_ZERO, bb = V_ZERO, ab = V_ZERO;
    for (int i = 0; i + LANES < n; i += LANES) {
        const vf x = v_load(a + i + 1) - v_load(a + i), y = v_load(b + i + 1) - v_load(b + i);
        aa += x * x, bb += y * y, ab += x * y;
    }
    energies[0] = v_reduce_sum(aa), energies[1] = v_reduce_sum(bb);
    const double covariance = v_reduce_sum(ab), energy_product = (double)energies[0] * energies[1];
    return energy_product > 0 ? (float)(covariance * fabs(covariance) / energy_product) : 0;
}

static int find_lag(const float *a, const float *b, int n) {
    const int max_lag = ROUND_UP(n / 4, 32), step = n / LAG_TERMS | 1;
    float padded[AED_MAX_CELL_SAMPLES * 3 / 2 + LAG_TILE], peak = 0;
    memset(padded, 0, (n + 2 * max_lag + LAG_TILE) * sizeof(float));
    for (int i = 0; i + 1 < n; i++) padded[max_lag + i] = b[i + 1] - b[i];
    int peak_lag = 0;
    for (int first = 0; first < 2 * max_lag; first += LAG_TILE) {
        vf sums[LAG_VECTORS] = {0};
        for (int i = 0; i + 1 < n; i += step) {
            const float difference = a[i + 1] - a[i], *shifted = padded + first + i;
            UNROLL for (int v = 0; v < LAG_VECTORS; v++)
                sums[v] += v_load(shifted + v * LANES) * difference;
        }
        for (int v = 0; v < LAG_VECTORS; v++) {
            if (!v_compare_greater(v_abs(sums[v]), v_splat(peak))) continue;
            for (int lane = 0; lane < LANES; lane++)
                if (fabsf(sums[v][lane]) > peak)
                    peak = fabsf(sums[v][lane]), peak_lag = first + v * LANES + lane - max_lag;
        }
    }
    return peak_lag;
}

static void add_scaled(const float *a, const float *b, float sign, float scale, int n, float *out) {
    int i = 0;
    for (; i + LANES <= n; i += LANES) {
        v_prefetch(out + i, PREFETCH_BYTES);
        v_store(out + i, (v_load(a + i) + v_load(b + i) * sign) * scale);
    }
    for (; i < n; i++) out[i] = (a[i] + b[i] * sign) * scale;
}

const aed_downmix_kernels AED_TIERED(aed_downmix_kernels) = {
    downmix_channels, check_samples, compute_coherence, find_lag, add_scaled};
