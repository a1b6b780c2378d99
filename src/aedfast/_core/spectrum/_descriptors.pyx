"""Bindings for descriptors.h, which documents the layouts."""

include "binding.pxi"
include "bank.pxi"


cdef extern from "spectrum/descriptors.h" nogil:
    enum:
        AED_MAX_CEPSTRA
        AED_N_OCTAVES
        AED_FLATNESS_BANDS
    const float AED_SILENCE_DB

    ctypedef struct aed_descriptors:
        const aed_filter_bank *cepstral
        const aed_filter_bank *envelope
        const aed_fft *low_fft
        int n_cepstra, plp, mpeg7, first_bin, n_bins
        const float *hertz
        const float *octaves
        float crossings_per_hertz
        int n_low_bands
        const int32_t *flatness_spans
        const float *rectangular_window

    ctypedef struct aed_descriptor_kernels:
        int compute_descriptors(...) nogil
        void compute_context_statistics(...) nogil

    int aed_count_descriptors(const aed_descriptors *)
    const aed_descriptor_kernels *select_aed_descriptor_kernels(int)


MAX_CEPSTRA, SILENCE_DB = AED_MAX_CEPSTRA, AED_SILENCE_DB

cdef const aed_descriptor_kernels *kernels = select_aed_descriptor_kernels(TIER)


cdef class Descriptors:
    """The descriptor kernel, bound to one set of tables."""

    cdef aed_descriptors tables
    cdef tuple references

    def __cinit__(
        self,
        Bank cepstral not None,
        Bank envelope not None,
        Bank low_fft not None,
        int n_cepstra,
        bint plp,
        bint mpeg7,
        int first_bin,
        const float[:, ::1] axes,
        float crossings_per_hertz,
        int n_low_bands,
        const int32_t[:, ::1] spans,
        const float[::1] rectangular_window,
    ):
        cdef const aed_fft *fft = &cepstral.bank.fft
        check_range("n_cepstra", n_cepstra, 0, AED_MAX_CEPSTRA)
        check_equal("cepstral.n_cepstra", cepstral.bank.n_cepstra, n_cepstra + plp)
        check_equal("envelope.n_bands", envelope.bank.n_bands, AED_N_OCTAVES)
        check_equal("len(spans)", spans.shape[0], AED_FLATNESS_BANDS)
        check_equal("len(axes)", axes.shape[0], 2)
        check_range("first_bin", first_bin, 0, fft.n_fft // 2 + 1 - axes.shape[1])
        check_range(
            "len(rectangular_window)", rectangular_window.shape[0], fft.window_length + AED_PAD
        )
        self.references = (cepstral, envelope, low_fft, axes, spans, rectangular_window)
        self.tables = aed_descriptors(
            &cepstral.bank, &envelope.bank, &low_fft.bank.fft, n_cepstra, plp, mpeg7, first_bin,
            axes.shape[1], &axes[0, 0], &axes[1, 0], crossings_per_hertz, n_low_bands, &spans[0, 0],
            &rectangular_window[0],
        )

    def compute_descriptors(
        self, const float[::1] samples, int64_t start, float[:, ::1] out, int n_threads
    ):
        check_equal("out.shape[1]", out.shape[1], aed_count_descriptors(&self.tables))
        with nogil:
            check_status(kernels.compute_descriptors(
                &self.tables, &samples[0], samples.shape[0], start, out.shape[0], &out[0, 0],
                n_threads,
            ))


def compute_context_statistics(
    const float[:, ::1] frames, int64_t first, int length, int hop, float[:, ::1] out
):
    check_equal("out.shape[1]", out.shape[1], 3 * frames.shape[1])
    with nogil:
        kernels.compute_context_statistics(
            &frames[0, 0], frames.shape[0], frames.shape[1], first, length, hop, out.shape[0],
            &out[0, 0],
        )
