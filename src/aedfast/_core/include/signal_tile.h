/* Transposing loads of a signal. int16 and float32 samples give bitwise identical results. */
#pragma once

#include "signal_type.h"
#include "simd.h"

/* Lane i of block[w] is 32-bit word w, counted from sample position + i * hop. */
INLINE void gather_words(aed_signal signal, int sample_bytes, int64_t position, int64_t hop,
                         vf block[LANES]) {
    const char *bytes = signal.samples;
    const int samples_per_vector = sizeof(vf) / sample_bytes;
    if (position >= 0 && position + (LANES - 1) * hop + samples_per_vector <= signal.n_samples) {
        v_load_columns(bytes + position * sample_bytes, hop * sample_bytes, block);
        return;
    }
    char padded[LANES][sizeof(vf)] = {0};
    for (int i = 0; i < LANES; i++, position += hop) {
        int64_t from = MAX(position, 0), to = MIN(position + samples_per_vector, signal.n_samples);
        if (from < to)
            memcpy(padded[i] + (from - position) * sample_bytes, bytes + from * sample_bytes,
                   (to - from) * sample_bytes);
    }
    v_load_columns((const char *)padded, sizeof(vf), block);
}

/* int16 samples are converted from the high half of a 32-bit word. */
INLINE float get_sample_scale(aed_signal signal) { return signal.sample_bytes == 2 ? 0x1p-31f : 1; }

/* Lane i of out[t * step] is sample start + i * hop + t, times window[t] unless `window` is NULL,
 * for t below `length` rounded up to LANES. Samples outside the signal are zero. With
 * `input_order`, samples 2k and 2k + 1 are stored adjacently at out[input_order[k] * step].
 * `window` must be premultiplied by get_sample_scale. */
INLINE void load_samples(aed_signal signal, int64_t start, int64_t hop, int length,
                         const float *window, const int32_t *input_order, vf *out, int step) {
    const float scale = get_sample_scale(signal);
    vf block[LANES];
#define STORE_PAIR(t, first, second)                                                         \
    do {                                                                                     \
        vf *destination = out + (int64_t)(input_order ? input_order[(t) >> 1] : (t)) * step; \
        const vf a = (first) * (window ? window[t] : scale);                                 \
        const vf b = (second) * (window ? window[(t) + 1] : scale);                          \
        destination[0] = a, destination[input_order ? 1 : step] = b;                         \
    } while (0)
    if (signal.sample_bytes == 4) {
        for (int64_t t = 0; t < length; t += LANES) {
            gather_words(signal, 4, start + t, hop, block);
            UNROLL for (int i = 0; i < LANES; i += 2) STORE_PAIR(t + i, block[i], block[i + 1]);
        }
        return;
    }
    for (int64_t t = 0; t < length; t += 2 * LANES) {
        gather_words(signal, 2, start + t, hop, block);
        UNROLL for (int i = 0; i < LANES; i++) {
            if (i == LANES / 2 && t + LANES >= length) break;
            vi first = (vi)((vu)block[i] << 16), second = (vi)block[i] & ~0xffff;
            STORE_PAIR(t + 2 * i, __builtin_convertvector(first, vf),
                       __builtin_convertvector(second, vf));
        }
    }
#undef STORE_PAIR
}
