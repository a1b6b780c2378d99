"""Bindings for quantized.h, which documents the layouts."""

from libc.stdint cimport int8_t, uint8_t

include "binding.pxi"


cdef extern from "search/quantized.h" nogil:
    enum:
        AED_ROW_BYTES
        AED_BLOCK_ROWS

    ctypedef struct aed_quantized_kernels:
        void compute_block_maxima(...) nogil
        void score_blocks(...) nogil
        void dequantize_rows(...) nogil

    const aed_quantized_kernels *select_aed_quantized_kernels(int)


cdef const aed_quantized_kernels *kernels = select_aed_quantized_kernels(TIER)

ROW_BYTES = AED_ROW_BYTES
BLOCK_ROWS = AED_BLOCK_ROWS


def compute_block_maxima(
    const uint8_t[:, ::1] rows, const int8_t[::1] query, float[::1] out, int n_threads
):
    check_equal("rows.shape[1]", rows.shape[1], AED_ROW_BYTES)
    check_equal("len(query)", query.shape[0], 2 * AED_ROW_BYTES)
    check_equal("len(out)", out.shape[0], (rows.shape[0] + AED_BLOCK_ROWS - 1) // AED_BLOCK_ROWS)
    with nogil:
        kernels.compute_block_maxima(&rows[0, 0], rows.shape[0], &query[0], &out[0], n_threads)


def score_blocks(
    const uint8_t[:, ::1] rows,
    const int8_t[::1] query,
    const int64_t[::1] block_indices,
    float[:, ::1] out,
    int n_threads,
):
    cdef int64_t i, n_blocks = block_indices.shape[0]
    check_equal("rows.shape[1]", rows.shape[1], AED_ROW_BYTES)
    check_equal("len(query)", query.shape[0], 2 * AED_ROW_BYTES)
    check_shape("out", out.shape, n_blocks, AED_BLOCK_ROWS)
    with nogil:
        for i in range(n_blocks):
            check_range("block start", block_indices[i] * AED_BLOCK_ROWS, 0, rows.shape[0] - 1)
        kernels.score_blocks(
            &rows[0, 0], rows.shape[0], &query[0], &block_indices[0], n_blocks, &out[0, 0],
            n_threads
        )


def dequantize_rows(const uint8_t[:, ::1] rows, float scale, float[:, ::1] out):
    check_equal("rows.shape[1]", rows.shape[1], AED_ROW_BYTES)
    check_shape("out", out.shape, rows.shape[0], 2 * AED_ROW_BYTES)
    with nogil:
        kernels.dequantize_rows(&rows[0, 0], rows.shape[0], scale, &out[0, 0])
