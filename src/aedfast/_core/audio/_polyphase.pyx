"""Bindings for polyphase.h, which documents the layouts."""

include "binding.pxi"
include "signal.pxi"

from libc.stdint cimport int32_t


cdef extern from "audio/polyphase.h" nogil:
    enum:
        AED_GROUP_OUTPUTS
        AED_HALF_BAND_OUTPUTS
        AED_MAX_HALF_BANDS

    ctypedef struct aed_half_band:
        int n_outputs, n_pairs
        const float *coefficients

    ctypedef struct aed_polyphase:
        int hop, length, n_half_bands, n_groups, n_taps
        aed_half_band *half_bands
        const int32_t *input_offsets
        const float *taps

    ctypedef struct aed_polyphase_kernels:
        int resample_signal(...) nogil

    const aed_polyphase_kernels *select_aed_polyphase_kernels(int)


GROUP_OUTPUTS, MAX_HALF_BANDS = AED_GROUP_OUTPUTS, AED_MAX_HALF_BANDS

cdef const aed_polyphase_kernels *kernels = select_aed_polyphase_kernels(TIER)


cdef class PolyphaseFilter:
    """The polyphase kernel, bound to one table of taps."""

    cdef aed_polyphase filter
    cdef tuple references
    cdef readonly int hop, length, width

    def __cinit__(
        self, int hop, tuple half_bands, const int32_t[::1] input_offsets,
        const float[:, :, ::1] taps
    ):
        cdef const float[::1] coefficients
        cdef int h, n_outputs
        check_range("len(taps)", taps.shape[0], 1)
        check_equal("taps.shape[2]", taps.shape[2], AED_GROUP_OUTPUTS)
        check_equal("len(input_offsets)", input_offsets.shape[0], taps.shape[0])
        check_range("min(input_offsets)", min(input_offsets), 0)
        check_range("hop", hop, 1)
        check_range("len(half_bands)", len(half_bands), 0, AED_MAX_HALF_BANDS)
        self.references = (half_bands, input_offsets, taps)
        self.hop, self.length = hop, max(input_offsets) + taps.shape[1]
        self.width = taps.shape[0] * AED_GROUP_OUTPUTS
        for h in reversed(range(len(half_bands))):
            coefficients = half_bands[h]
            n_outputs = (self.length - 1) // AED_HALF_BAND_OUTPUTS + 1
            n_outputs *= AED_HALF_BAND_OUTPUTS
            check_range("len(half_bands[h])", coefficients.shape[0], 1)
            self.filter.half_bands[h] = aed_half_band(
                n_outputs, coefficients.shape[0], &coefficients[0]
            )
            self.length = 2 * n_outputs + 4 * coefficients.shape[0] - 3
        self.filter.hop, self.filter.length = hop, self.length
        self.filter.n_half_bands = len(half_bands)
        self.filter.n_groups, self.filter.n_taps = taps.shape[0], taps.shape[1]
        self.filter.input_offsets, self.filter.taps = &input_offsets[0], &taps[0, 0, 0]

    def resample_signal(self, samples, int64_t start, float[:, ::1] out):
        cdef aed_signal signal = get_signal(samples)
        check_equal("out.shape[1]", out.shape[1], self.width)
        with nogil:
            check_status(kernels.resample_signal(
                &self.filter, signal, start, out.shape[0], &out[0, 0]
            ))
