"""Bindings for flac.h, which documents the layouts."""

from libc.stdint cimport uint8_t, uint16_t

include "binding.pxi"


cdef extern from "audio/flac.h" nogil:
    enum:
        AED_FLAC_PADDING
        AED_FLAC_MAX_CHANNELS

    ctypedef struct aed_flac_stream:
        int block_size, n_channels, bits
        int64_t n_samples

    ctypedef struct aed_flac_kernels:
        int find_frames(...) nogil
        int decode_frames(...) nogil

    const aed_flac_kernels *select_aed_flac_kernels(int)


cdef const aed_flac_kernels *kernels = select_aed_flac_kernels(TIER)

PADDING_BYTES = AED_FLAC_PADDING


cdef class FrameDecoder:
    """The decoder of one stream. ``data`` must end in ``PADDING_BYTES`` bytes of padding."""

    cdef aed_flac_stream stream

    def __cinit__(self, int block_size, int n_channels, int bits, int64_t n_samples):
        check_range("block_size", block_size, 1, 65535)
        check_range("n_channels", n_channels, 1, AED_FLAC_MAX_CHANNELS)
        if bits not in (8, 16, 24):
            raise ValueError(f"bits must be 8, 16 or 24, got {bits}")
        self.stream = aed_flac_stream(block_size, n_channels, bits, n_samples)

    def find_frames(self, const uint8_t[::1] data, int64_t first, int64_t[::1] starts):
        cdef int64_t size = data.shape[0] - AED_FLAC_PADDING
        cdef int n = 0
        if size > 0:
            with nogil:
                n = kernels.find_frames(
                    &self.stream, &data[0], size, first, starts.shape[0], &starts[0]
                )
        return n

    def decode_frames(
        self,
        const uint8_t[::1] data,
        int64_t first,
        const int64_t[::1] starts,
        const uint16_t[:, ::1] crc_table,
        uint8_t[::1] out,
    ):
        cdef int i, n = starts.shape[0] - 1
        cdef int64_t block_size = self.stream.block_size
        cdef int64_t n_remaining = self.stream.n_samples - first * block_size
        cdef int width = self.stream.n_channels * (4 if self.stream.bits > 16 else 2)
        check_range("first", first, 0)
        check_range("len(starts) - 1", n, 1, (n_remaining + block_size - 1) // block_size)
        check_equal("len(out)", out.shape[0], min(n * block_size, n_remaining) * width)
        check_shape("crc_table", crc_table.shape, 8, 256)
        check_range("starts[0]", starts[0], 0)
        check_range("starts[-1]", starts[n], 0, data.shape[0] - AED_FLAC_PADDING)
        for i in range(n):
            check_range("starts[i + 1]", starts[i + 1], starts[i] + 1)
        with nogil:
            n = kernels.decode_frames(
                &self.stream, &data[0], &starts[0], n, first, &crc_table[0, 0], &out[0]
            )
        return n
