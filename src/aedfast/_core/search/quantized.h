/* Exact dot products with 4-bit quantised vectors: 256 integers in [-7, 7] per 128-byte row.
 *
 * Byte i holds 8 + value[i] in its low nibble, and 8 + value[128 + i] in its high nibble. No byte
 * of a vector is zero, so a row of zeros represents a silent step.
 *
 *   score(row) = sum_i query[i] * value[i], or minus infinity for a silent row */
#pragma once

#include "dispatch.h"

enum { AED_ROW_BYTES = 128, AED_BLOCK_ROWS = 64 /* rows */ };

typedef struct {
    /* Write the maximum score of every block. The last block may be partial. */
    void (*compute_block_maxima)(const uint8_t *rows, int64_t n_rows, const int8_t *query,
                                 float *maxima, int n_threads);
    /* Write scores (n_blocks, AED_BLOCK_ROWS). Entries past the last row are minus infinity. */
    void (*score_blocks)(const uint8_t *rows, int64_t n_rows, const int8_t *query,
                         const int64_t *block_indices, int64_t n_blocks, float *scores,
                         int n_threads);
    /* Write values (n_rows, 256), multiplied by `scale`. A silent row gives zeros. */
    void (*dequantize_rows)(const uint8_t *rows, int64_t n_rows, float scale, float *values);
} aed_quantized_kernels;

AED_DECLARE_TIERS(aed_quantized_kernels)
