# FFT and filter bank tables, shared by the spectral bindings. Include binding.pxi first.

from libc.stdint cimport int32_t


cdef extern from "spectrum/spectrum.h" nogil:
    ctypedef struct aed_pass:
        pass

    ctypedef struct aed_fft:
        int n_fft, window_length, hop
        const float *window
        const aed_pass *passes
        const float *twiddles
        const int32_t *output_order
        const int32_t *input_order

    ctypedef struct aed_filter_bank:
        aed_fft fft
        int n_bands, n_cepstra
        const int32_t *spans
        const float *weights
        const float *dct
        float floor


cdef class Bank:
    """An aed_filter_bank, with references to the arrays that it points to."""

    cdef aed_filter_bank bank
    cdef tuple references
    cdef int n_outputs

    def __cinit__(
        self,
        const float[::1] window,
        int window_length,
        int hop,
        const int32_t[:, ::1] passes,
        const float[::1] twiddles,
        const int32_t[::1] output_order,
        const int32_t[::1] input_order,
        const int32_t[:, ::1] spans,
        const float[::1] weights,
        const float[:, ::1] dct,
        int n_cepstra,
        float floor,
    ):
        cdef int n_fft = 2 * (output_order.shape[0] - 1)
        check_range("window_length", window_length, 1, min(n_fft, window.shape[0]))
        check_equal("len(window) % PAD", window.shape[0] % AED_PAD, 0)
        check_equal("len(dct)", dct.shape[0], spans.shape[0])
        check_range("dct.shape[1]", dct.shape[1], n_cepstra, n_cepstra + AED_PAD - 1)
        check_equal("passes.shape[1]", passes.shape[1], 4)
        check_range("len(input_order)", input_order.shape[0], n_fft // 2 + AED_PAD)
        self.references = (window, passes, twiddles, output_order, input_order, spans, weights, dct)
        self.n_outputs = n_cepstra or spans.shape[0]
        self.bank = aed_filter_bank(
            aed_fft(
                n_fft, window_length, hop, &window[0], <const aed_pass *> &passes[0, 0],
                &twiddles[0], &output_order[0], &input_order[0],
            ),
            spans.shape[0], n_cepstra, &spans[0, 0], &weights[0], &dct[0, 0], floor,
        )
