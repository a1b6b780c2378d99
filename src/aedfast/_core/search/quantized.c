#include "quantized.h"

#include "simd.h"

#define ROW_VECTORS (AED_ROW_BYTES / (int)sizeof(vu))
#define VECTORS_PER_SUM MIN(ROW_VECTORS, 4) /* 16 products of at most 15 * 127 fit in 16 bits */
#define PREFETCH_BYTES 2048                 /* the hardware prefetcher stops at page boundaries */
#define BLOCKS_PER_TASK 512

typedef struct {
    vu low[ROW_VECTORS], high[ROW_VECTORS];
    float offset; /* contribution of the zero point, 8, to a raw score */
} prepared_query;

static prepared_query prepare_query(const int8_t *query) {
    prepared_query prepared = {.offset = 0};
    memcpy(prepared.low, query, AED_ROW_BYTES);
    memcpy(prepared.high, query + AED_ROW_BYTES, AED_ROW_BYTES);
    for (int i = 0; i < 2 * AED_ROW_BYTES; i++) prepared.offset += 8 * query[i];
    return prepared;
}

INLINE vu compute_partial_sums(const uint8_t *row, const prepared_query *query) {
    vu total = {0};
    UNROLL for (int first = 0; first < ROW_VECTORS; first += VECTORS_PER_SUM) {
        vs sums = {0};
        UNROLL for (int v = first; v < first + VECTORS_PER_SUM; v++) {
            vu bytes = (vu)v_load((const float *)row + v * LANES);
            sums += v_madd_u8_i8(bytes & 0x0f0f0f0f, query->low[v]);
            sums += v_madd_u8_i8(bytes >> 4 & 0x0f0f0f0f, query->high[v]);
        }
        total += (vu)v_add_pairs(sums);
    }
    return total;
}

/* Score LANES rows. */
INLINE vf score_rows(const uint8_t *rows, const prepared_query *query) {
    vu sums[LANES];
    NO_UNROLL for (int i = 0; i < LANES; i++) { /* unrolling would issue the prefetches in bursts */
        const uint8_t *row = rows + i * AED_ROW_BYTES;
        v_prefetch(row, PREFETCH_BYTES);
        v_prefetch(row, PREFETCH_BYTES + 64);
        sums[i] = compute_partial_sums(row, query);
    }
    vf raw = __builtin_convertvector((vi)v_sum_rows_u32(sums), vf);
    vf scores = raw - query->offset;
    if (v_compare_greater(v_splat(0.5f), v_abs(raw))) /* rare, except in silence */
        for (int i = 0; i < LANES; i++)
            if (!rows[i * AED_ROW_BYTES]) scores[i] = -INFINITY;
    return scores;
}

/* Return the rows of `block`. A partial block is copied to `scratch` and padded with zeros. */
INLINE const uint8_t *get_padded_block(const uint8_t *rows, int64_t n_rows, int64_t block,
                                       uint8_t *scratch) {
    int64_t n = n_rows - block * AED_BLOCK_ROWS;
    rows += block * AED_BLOCK_ROWS * AED_ROW_BYTES;
    if (n >= AED_BLOCK_ROWS) return rows;
    memset(scratch, 0, AED_BLOCK_ROWS * AED_ROW_BYTES);
    return memcpy(scratch, rows, n * AED_ROW_BYTES);
}

static void compute_block_maxima(const uint8_t *rows, int64_t n_rows, const int8_t *query,
                                 float *maxima, int n_threads) {
    const prepared_query prepared = prepare_query(query);
    const int64_t n_blocks = CEIL_DIV(n_rows, AED_BLOCK_ROWS);
    (void)n_threads;
#pragma omp parallel for num_threads(n_threads) if (n_blocks > BLOCKS_PER_TASK) \
    schedule(dynamic, BLOCKS_PER_TASK) firstprivate(prepared)
    for (int64_t block = 0; block < n_blocks; block++) {
        _Alignas(64) uint8_t scratch[AED_BLOCK_ROWS * AED_ROW_BYTES];
        const uint8_t *block_rows = get_padded_block(rows, n_rows, block, scratch);
        vf best = v_splat(-INFINITY);
        NO_UNROLL for (int i = 0; i < AED_BLOCK_ROWS; i += LANES)
            best = v_max(best, score_rows(block_rows + i * AED_ROW_BYTES, &prepared));
        maxima[block] = v_reduce_max(best);
    }
}

static void score_blocks(const uint8_t *rows, int64_t n_rows, const int8_t *query,
                         const int64_t *block_indices, int64_t n_blocks, float *scores,
                         int n_threads) {
    const prepared_query prepared = prepare_query(query);
    (void)n_threads;
#pragma omp parallel for num_threads(n_threads) if (n_blocks > BLOCKS_PER_TASK) \
    firstprivate(prepared)
    for (int64_t k = 0; k < n_blocks; k++) {
        _Alignas(64) uint8_t scratch[AED_BLOCK_ROWS * AED_ROW_BYTES];
        const uint8_t *block_rows = get_padded_block(rows, n_rows, block_indices[k], scratch);
        NO_UNROLL for (int i = 0; i < AED_BLOCK_ROWS; i += LANES)
            v_store(scores + k * AED_BLOCK_ROWS + i,
                    score_rows(block_rows + i * AED_ROW_BYTES, &prepared));
    }
}

static void dequantize_rows(const uint8_t *restrict rows, int64_t n_rows, float scale,
                            float *restrict values) {
    for (; n_rows > 0; n_rows--, rows += AED_ROW_BYTES, values += 2 * AED_ROW_BYTES) {
        const int zero_point = rows[0] ? 8 : 0;
        for (int i = 0; i < AED_ROW_BYTES; i++) {
            values[i] = (float)((rows[i] & 15) - zero_point) * scale;
            values[AED_ROW_BYTES + i] = (float)((rows[i] >> 4) - zero_point) * scale;
        }
    }
}

const aed_quantized_kernels AED_TIERED(aed_quantized_kernels) = {compute_block_maxima, score_blocks,
                                                                 dequantize_rows};
