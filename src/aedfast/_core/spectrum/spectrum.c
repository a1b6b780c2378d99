/* One frame per lane. A frame's result does not depend on its lane, so every partition of a signal
 * gives bitwise identical results. */
#include "bands.h"

static int apply_filter_bank(const aed_filter_bank *bank, aed_signal signal, int64_t start,
                             int64_t n_frames, float *out, int64_t pitch, int n_threads) {
    const aed_fft *fft = &bank->fft;
    const int n_out = bank->n_cepstra ? bank->n_cepstra : bank->n_bands;
    /* Bands and cepstra reuse the frame buffer, so that a tile stays in the L1 cache. */
    const int buffer_size = MAX(fft->n_fft, bank->n_bands + bank->n_cepstra) + AED_PAD;
    const int n_bins = fft->n_fft / 2 + 1, padded_length = ROUND_UP(fft->window_length, AED_PAD);
    int status = AED_OK;
    n_threads = MAX(1, MIN(n_threads, n_frames * fft->n_fft / 32768));
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        vf *frames = v_alloc(buffer_size + n_bins + padded_length / LANES);
        float *window = frames ? (float *)(frames + buffer_size + n_bins) : NULL;
        for (int t = 0; window && t < padded_length; t++)
            window[t] = fft->window[t] * get_sample_scale(signal);
        status = frames ? AED_OK : AED_NO_MEMORY;
#pragma omp for schedule(guided, 4)
        for (int64_t frame = 0; frame < n_frames; frame += LANES) {
            if (status) continue;
            vf *power = frames + buffer_size, *result = frames;
            const int64_t first = start + frame * fft->hop;
            for (int i = 0; i < MIN(LANES, n_frames - frame); i++)
                for (int column = 0; column < n_out; column += 16)
                    v_prefetch(out + (frame + i) * pitch + column, 0);
            load_signal(fft, signal, window, first, frames);
            compute_power_and_prefetch(
                fft, frames, power,
                get_prefetch_range(fft, signal.samples, signal.sample_bytes, first));
            status = compute_band_energies(bank, power, frames);
            if (bank->n_cepstra) compute_cepstra(bank, frames, result = frames + bank->n_bands);
            v_scatter_rows(result, 1, n_out, out + frame * pitch, pitch,
                           MIN(LANES, n_frames - frame));
        }
        v_free(frames);
    }
    return status;
}

const aed_spectrum_kernels AED_TIERED(aed_spectrum_kernels) = {apply_filter_bank};
