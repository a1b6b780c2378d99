/* Power spectra |DFT(window * frame)|^2 of LANES frames, one frame per lane.
 *
 * A real frame of n_fft samples is treated as n = n_fft / 2 complex samples, transformed in place
 * by decimation in frequency, and split into the real spectrum. Inputs are permuted as in the
 * Good-Thomas prime-factor algorithm, so passes of different primes need no twiddles between them.
 * The error in a bin's amplitude is about 2e-7 of the frame's largest amplitude. */
#pragma once

#include "signal_tile.h"
#include "spectrum.h"

#define L1_BLOCK_BYTES 16384
#define BIN_BATCH_SIZE 3 /* pairs of bins */

typedef struct {
    vf re, im;
} vc;

INLINE int get_sample_index(const aed_fft *fft, int t) {
    return 2 * fft->input_order[t / 2] + t % 2;
}

INLINE vc c_add(vc a, vc b) { return (vc){a.re + b.re, a.im + b.im}; }
INLINE vc c_sub(vc a, vc b) { return (vc){a.re - b.re, a.im - b.im}; }
INLINE vc c_add_i(vc a, vc b) { return (vc){a.re - b.im, a.im + b.re}; } /* a + ib */
INLINE vc c_sub_i(vc a, vc b) { return (vc){a.re + b.im, a.im - b.re}; } /* a - ib */
INLINE vc c_mul(vc a, const float *w) {
    return (vc){a.re * w[0] - a.im * w[1], a.re * w[1] + a.im * w[0]};
}

INLINE void compute_dft_4(vc *a, vc *b, vc *c, vc *d) {
    vc sum = c_add(*a, *c), difference = c_sub(*a, *c), odd_sum = c_add(*b, *d);
    vc odd_difference = c_sub(*b, *d);
    *a = c_add(sum, odd_sum);
    *b = c_sub_i(difference, odd_difference);
    *c = c_sub(sum, odd_sum);
    *d = c_add_i(difference, odd_difference);
}

INLINE void compute_dft_8(vc x[8]) {
    const float r = 0.70710678f, eighth[2] = {r, -r}, three_eighths[2] = {-r, -r};
    vc even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
    compute_dft_4(even, even + 1, even + 2, even + 3);
    compute_dft_4(odd, odd + 1, odd + 2, odd + 3);
    odd[1] = c_mul(odd[1], eighth);
    odd[2] = (vc){odd[2].im, -odd[2].re};
    odd[3] = c_mul(odd[3], three_eighths);
    UNROLL for (int k = 0; k < 4; k++) {
        x[k] = c_add(even[k], odd[k]);
        x[k + 4] = c_sub(even[k], odd[k]);
    }
}

/* The real or imaginary part of an odd-radix DFT. It depends on that part of the inputs' sums and
 * the other part of their differences. Outputs k and radix - k have equal cosine terms and opposite
 * sine terms. */
INLINE void compute_odd_dft_part(const vf *sums, const vf *differences, int radix, int is_imaginary,
                                 vf *out, int64_t step) {
    static const float roots[3][4][2] = {
        {{1, 0}, {-0.5f, 0.866025404f}},
        {{1, 0}, {0.309016994f, 0.951056516f}, {-0.809016994f, 0.587785252f}},
        {{1, 0},
         {0.623489802f, 0.781831482f},
         {-0.222520934f, 0.974927912f},
         {-0.900968868f, 0.433883739f}},
    };
    const int half = radix / 2;
    const vf first = out[0];
    vf total = first;
    UNROLL for (int j = 1; j <= half; j++) total += sums[j];
    out[0] = total;
    UNROLL for (int k = 1; k <= half; k++) {
        vf cosines = first, sines = -V_ZERO;
        UNROLL for (int j = 1; j <= half; j++) {
            const int root_index = j * k % radix;
            const float *root = roots[half - 1][MIN(root_index, radix - root_index)];
            cosines += sums[j] * root[0];
            sines = root_index > half ? sines - differences[j] * root[1]
                                      : sines + differences[j] * root[1];
        }
        out[(is_imaginary ? radix - k : k) * step] = cosines + sines;
        out[(is_imaginary ? k : radix - k) * step] = cosines - sines;
    }
}

/* Computing the real parts first halves the number of live registers. */
INLINE void compute_odd_dft(vc *z, int64_t stride, int radix) {
    vf sums[4], real[4], imaginary[4];
    UNROLL for (int j = 1; j <= radix / 2; j++) {
        const vc a = z[j * stride], b = z[(radix - j) * stride];
        sums[j] = a.re + b.re, real[j] = a.re - b.re, imaginary[j] = a.im - b.im;
    }
    compute_odd_dft_part(sums, imaginary, radix, 0, (vf *)z, 2 * stride);
    UNROLL for (int j = 1; j <= radix / 2; j++)
        sums[j] = z[j * stride].im + z[(radix - j) * stride].im;
    compute_odd_dft_part(sums, real, radix, 1, (vf *)z + 1, 2 * stride);
}

INLINE void apply_butterfly(vc *z, int64_t stride, int radix, int has_twiddles,
                            const float *twiddles) {
    if (radix % 2 && !has_twiddles) {
        compute_odd_dft(z, stride, radix);
        return;
    }
    vc x[8];
    UNROLL for (int i = 0; i < radix; i++) x[i] = z[i * stride];
    if (radix == 2) {
        vc sum = c_add(x[0], x[1]);
        x[1] = c_sub(x[0], x[1]);
        x[0] = sum;
    } else if (radix == 4) {
        compute_dft_4(x, x + 1, x + 2, x + 3);
    } else if (radix == 8) {
        compute_dft_8(x);
    } else {
        compute_odd_dft(x, 1, radix);
    }
    z[0] = x[0];
    UNROLL for (int i = 1; i < radix; i++)
        z[i * stride] = has_twiddles ? c_mul(x[i], twiddles + 2 * (i - 1)) : x[i];
}

INLINE void apply_pass(vc *z, int n, const aed_pass *pass, int radix, const float *twiddles) {
    const int64_t stride = pass->stride, repeats = pass->repeats;
    vc *const end = z + n;
    if (stride == 1)
        for (; z < end; z += radix) apply_butterfly(z, 1, radix, 0, NULL);
    for (; z < end; z += (radix - 1) * stride) {
        vc *const stop = z + stride;
        for (vc *last = z + repeats; z < last; z++) apply_butterfly(z, stride, radix, 0, NULL);
        for (const float *row = twiddles + pass->twiddles; z < stop; row += 2 * (radix - 1))
            for (vc *last = z + repeats; z < last; z++) apply_butterfly(z, stride, radix, 1, row);
    }
}

/* Apply `pass` and all later passes, depth first until a block fits in the L1 cache. */
static void apply_passes(vc *z, int n, const aed_pass *pass, const float *twiddles) {
    for (; pass->radix; pass++) {
        switch (pass->radix) {
        case 2: apply_pass(z, n, pass, 2, twiddles); break;
        case 3: apply_pass(z, n, pass, 3, twiddles); break;
        case 4: apply_pass(z, n, pass, 4, twiddles); break;
        case 5: apply_pass(z, n, pass, 5, twiddles); break;
        case 7: apply_pass(z, n, pass, 7, twiddles); break;
        default: apply_pass(z, n, pass, 8, twiddles);
        }
        if (n * sizeof(vc) <= L1_BLOCK_BYTES) continue;
        for (int offset = 0; offset < n; offset += pass->stride)
            apply_passes(z + offset, pass->stride, pass + 1, twiddles);
        return;
    }
}

/* Load windowed frames into `frames` (n_fft + LANES vectors), in the order of get_sample_index.
 * Frame i starts at sample start + i * hop. Samples outside the signal are zero. */
INLINE void load_signal(const aed_fft *fft, aed_signal signal, const float *window, int64_t start,
                        vf *frames) {
    const int32_t *input_order = fft->input_order;
    if (!window || !input_order) __builtin_unreachable();
    load_samples(signal, start, fft->hop, fft->window_length, window, input_order, frames, 2);
    for (int t = fft->window_length; t < fft->n_fft; t++) frames[get_sample_index(fft, t)] = V_ZERO;
}

static inline void load_frames(const aed_fft *fft, const float *samples, int64_t n_samples,
                               int64_t start, vf *frames) {
    load_signal(fft, (aed_signal){samples, n_samples, sizeof(float)}, fft->window, start, frames);
}

/* An address range to prefetch incrementally during computation. */
typedef struct {
    uintptr_t address, end;
} prefetch_range;

/* X[k] = E - i w^k O and X[n - k] = conj(E + i w^k O), where 2E = Z[k] + conj(Z[n - k]) and 2O =
 * Z[k] - conj(Z[n - k]). The window includes the factor 1/2. Several values of k are interleaved,
 * because each one is a long dependency chain. */
INLINE void split_real_bins(const vc *z, const int32_t *low_order, const int32_t *high_order,
                            const float *twiddles, int count, vf *low_power, vf *high_power) {
    vc even[BIN_BATCH_SIZE], odd[BIN_BATCH_SIZE];
    UNROLL for (int i = 0; i < count; i++) {
        const vc a = z[low_order[i]], b = z[high_order[-i]];
        even[i] = (vc){a.re + b.re, a.im - b.im};
        odd[i] = c_mul((vc){a.re - b.re, a.im + b.im}, twiddles + 2 * i);
    }
    UNROLL for (int i = 0; i < count; i++) {
        const vc low = c_sub_i(even[i], odd[i]), high = c_add_i(even[i], odd[i]);
        low_power[i] = low.re * low.re + low.im * low.im;
        high_power[-i] = high.re * high.re + high.im * high.im;
    }
}

/* Compute power (n_fft / 2 + 1,) from `frames`, which is overwritten. */
static inline void compute_power_and_prefetch(const aed_fft *fft, vf *frames, vf *power,
                                              prefetch_range prefetch) {
    const int n = fft->n_fft / 2;
    const aed_pass *last = fft->passes;
    while (last->radix) last++;
    const float *twiddles = fft->twiddles + last->twiddles;
    const int32_t *output_order = fft->output_order;
    vc *z = (vc *)frames;
    apply_passes(z, n, fft->passes, fft->twiddles);
    int64_t k = 0;
    for (; k + BIN_BATCH_SIZE <= n / 2 + 1; k += BIN_BATCH_SIZE) {
        if (prefetch.address < prefetch.end) {
            UNROLL for (int line = 0; line < LANES; line++)
                v_prefetch((void *)prefetch.address, 64 * line);
            prefetch.address += 64 * LANES;
        }
        split_real_bins(z, output_order + k, output_order + n - k, twiddles + 2 * k, BIN_BATCH_SIZE,
                        power + k, power + n - k);
    }
    for (; k <= n / 2; k++)
        split_real_bins(z, output_order + k, output_order + n - k, twiddles + 2 * k, 1, power + k,
                        power + n - k);
}

static inline void compute_power(const aed_fft *fft, vf *frames, vf *power) {
    compute_power_and_prefetch(fft, frames, power, (prefetch_range){0, 0});
}

/* Return the samples that the next LANES frames need beyond those of the frames at `start`. */
static inline prefetch_range get_prefetch_range(const aed_fft *fft, const void *samples,
                                                int sample_bytes, int64_t start) {
    const int64_t end = start + (LANES - 1) * (int64_t)fft->hop + fft->window_length;
    const uintptr_t address = (uintptr_t)samples + end * sample_bytes;
    return (prefetch_range){address, address + (uintptr_t)fft->hop * LANES * sample_bytes};
}
