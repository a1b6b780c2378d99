"""Bindings for spectrum.h, which documents the layouts."""

include "binding.pxi"
include "signal.pxi"
include "bank.pxi"


cdef extern from "spectrum/spectrum.h" nogil:
    ctypedef struct aed_spectrum_kernels:
        int apply_filter_bank(...) nogil

    const aed_spectrum_kernels *select_aed_spectrum_kernels(int)


PAD = AED_PAD

cdef const aed_spectrum_kernels *kernels = select_aed_spectrum_kernels(TIER)


cdef class FilterBank(Bank):
    """The spectrum kernel, bound to one set of tables."""

    def compute_frames(
        self, clips, int64_t start, const int64_t[::1] n_frames, float[:, :] out, int n_threads
    ):
        """Write the frames of all float32 or int16 ``clips`` consecutively to ``out``."""
        cdef tuple references = tuple(clips)
        cdef int64_t i, n_written = 0, n_clips = len(references)
        cdef bytearray signal_buffer = bytearray(n_clips * sizeof(aed_signal))
        cdef aed_signal *signals = <aed_signal *> <char *> signal_buffer
        check_equal("len(n_frames)", n_frames.shape[0], n_clips)
        check_equal("out.shape[1]", out.shape[1], self.n_outputs)
        if out.shape[1] != 1:
            check_equal("out.strides[1]", out.strides[1], 4)
        for i in range(n_clips):
            signals[i] = get_signal(references[i])
        with nogil:
            for i in range(n_clips):
                check_range("n_frames[i]", n_frames[i], 0, out.shape[0] - n_written)
                check_status(kernels.apply_filter_bank(
                    &self.bank, signals[i], start, n_frames[i], &out[n_written, 0],
                    out.strides[0] // 4, n_threads,
                ))
                n_written += n_frames[i]
