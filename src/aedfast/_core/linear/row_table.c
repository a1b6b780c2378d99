/* Lanes run across features. All arithmetic is float64, because a Hessian takes thousands of
 * rank-one updates and downdates, and its condition number reaches 1e9 at large C. */
#include "row_table.h"

#include "simd.h"

#define DOUBLE_LANES (LANES / 2)
typedef double vd __attribute__((vector_size(8 * DOUBLE_LANES), aligned(8), may_alias));

#define ROW_BATCH_SIZE 4            /* rows per pass over the weights */
#define TILE_ROWS (N_REGISTERS / 4) /* by 2 * DOUBLE_LANES columns */
#define BLOCK_ROWS 48               /* rows converted to float64 together */
#define CHUNK_ROWS 4096             /* rows per partial sum; these are added in order */
#define STRIP_FEATURES 1024         /* features per task */
#define VALUES_PER_THREAD 2e5       /* below this, waking a thread costs more than it saves */

/* GCC compiles this loop to one instruction, but __builtin_convertvector to two. */
INLINE vd load_as_doubles(const float *p) {
    vd x;
    UNROLL for (int i = 0; i < DOUBLE_LANES; i++) x[i] = p[i];
    return x;
}

INLINE double sum_lanes(vd x) {
    UNROLL for (int half = DOUBLE_LANES / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) x[i] += x[i + half];
    }
    return x[0];
}

static int limit_threads(double n_values, int n_threads) {
    return MAX(1, MIN(n_threads, n_values / VALUES_PER_THREAD));
}

static int score_rows(const float *const *rows, int64_t n_rows, int n_features,
                      const double *weights, double *out64, float *out32, int n_threads) {
    int status = AED_OK;
    n_threads = limit_threads((double)n_rows * n_features, n_threads);
#pragma omp parallel for num_threads(n_threads) reduction(| : status)
    for (int64_t row = 0; row < n_rows; row += ROW_BATCH_SIZE) {
        const float *x[ROW_BATCH_SIZE], *prefetch_rows[ROW_BATCH_SIZE];
        vd sums[ROW_BATCH_SIZE] = {0};
        UNROLL for (int r = 0; r < ROW_BATCH_SIZE; r++) {
            x[r] = rows[MIN(row + r, n_rows - 1)];
            prefetch_rows[r] = rows[MIN(row + r + 2 * ROW_BATCH_SIZE, n_rows - 1)];
        }
        int d = 0;
        for (; d + LANES <= n_features; d += LANES) {
            vd low = *(const vd *)(weights + d), high = *(const vd *)(weights + d + DOUBLE_LANES);
            UNROLL for (int r = 0; r < ROW_BATCH_SIZE; r++) {
                v_prefetch(prefetch_rows[r] + d, 0);
                sums[r] += load_as_doubles(x[r] + d) * low;
                sums[r] += load_as_doubles(x[r] + d + DOUBLE_LANES) * high;
            }
        }
        UNROLL for (int r = 0; r < ROW_BATCH_SIZE; r++) {
            double sum = sum_lanes(sums[r]) + weights[n_features];
            for (int j = d; j < n_features; j++) sum += x[r][j] * weights[j];
            if (!isfinite(sum)) status = AED_NOT_FINITE;
            if (row + r >= n_rows) continue;
            if (out64) out64[row + r] = sum;
            else out32[row + r] = sum;
        }
    }
    return status;
}

static void add_rows(const float *const *rows, int64_t n_rows, int n_features,
                     const double *factors, double *restrict out, int n_threads) {
    n_threads = limit_threads((double)n_rows * n_features, n_threads);
#pragma omp parallel for num_threads(n_threads)
    for (int start = 0; start < n_features; start += STRIP_FEATURES) {
        int stop = MIN(start + STRIP_FEATURES, n_features);
        for (int64_t row = 0; row < n_rows; row++) {
            const float *x = rows[row];
            double factor = factors[row];
            for (int d = start; d < stop; d++) out[d] += factor * x[d];
        }
    }
    for (int64_t row = 0; row < n_rows; row++) out[n_features] += factors[row];
}

INLINE void add_tile(const double *unscaled, const double *scaled, int n_rows, int64_t stride,
                     double *out) {
    vd sums[TILE_ROWS][2];
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        UNROLL for (int j = 0; j < 2; j++) sums[i][j] = ((vd *)(out + i * stride))[j];
    }
    for (int r = 0; r < n_rows; r++, unscaled += stride, scaled += stride) {
        vd low = ((const vd *)scaled)[0], high = ((const vd *)scaled)[1];
        UNROLL for (int i = 0; i < TILE_ROWS; i++) {
            sums[i][0] += unscaled[i] * low;
            sums[i][1] += unscaled[i] * high;
        }
    }
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        UNROLL for (int j = 0; j < 2; j++) ((vd *)(out + i * stride))[j] = sums[i][j];
    }
}

/* `sums` has `width` rows of products, followed by one row for the implicit bias feature. */
static void add_block(const float *const *rows, const float *const *end, int n_rows, int n_features,
                      const float *factors, int width, int64_t stride, double *restrict unscaled,
                      double *restrict scaled, double *restrict sums) {
    double *bias_row = sums + width * stride;
    for (int r = 0; r < n_rows; r++) {
        const float *x = rows[r], *prefetch_row = rows[MIN(r + 8, end - rows - 1)];
        double factor = factors[r];
        int d = 0;
        for (; d + DOUBLE_LANES <= n_features; d += DOUBLE_LANES) {
            vd value = load_as_doubles(x + d);
            v_prefetch(prefetch_row + d, 0);
            *(vd *)(unscaled + r * stride + d) = value;
            *(vd *)(bias_row + d) += *(vd *)(scaled + r * stride + d) = value * factor;
        }
        for (; d < n_features; d++)
            bias_row[d] += scaled[r * stride + d] = (unscaled[r * stride + d] = x[d]) * factor;
        bias_row[width] += factor;
    }
    for (int j = 0; j < width; j += 2 * DOUBLE_LANES)
        for (int i = j; i < n_features; i += TILE_ROWS)
            add_tile(unscaled + i, scaled + j, n_rows, stride, sums + i * stride + j);
}

static int add_outer_products(const float *const *rows, int64_t n_rows, int n_features,
                              const float *factors, double *out, int n_threads) {
    int status = AED_OK, width = ROUND_UP(n_features, 2 * DOUBLE_LANES);
    int64_t stride = width + 8; /* a power of two would map every row to the same cache sets */
    size_t n_sums = (width + 1) * stride, n_block = BLOCK_ROWS * stride;
    /* Limit the threads so that their private sums total under 1/8 of the input's size. */
    n_threads = MAX(1, MIN(n_threads, n_rows / MAX(CHUNK_ROWS, 16 * n_features)));
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        double *sums = (double *)v_alloc((n_sums + 2 * n_block) / DOUBLE_LANES);
        if (!sums) status = AED_NO_MEMORY;
#pragma omp for ordered schedule(static, 1)
        for (int64_t start = 0; start < n_rows; start += CHUNK_ROWS) {
            if (!sums) continue;
            memset(sums, 0, (n_sums + 2 * n_block) * sizeof(double));
            int64_t stop = MIN(start + CHUNK_ROWS, n_rows);
            for (int64_t row = start; row < stop; row += BLOCK_ROWS)
                add_block(rows + row, rows + n_rows, MIN(BLOCK_ROWS, stop - row), n_features,
                          factors + row, width, stride, sums + n_sums, sums + n_sums + n_block,
                          sums);
#pragma omp ordered
            for (int64_t i = 0; i <= n_features; i++) {
                int64_t from = i < n_features ? i : width;
                double *to = out + i * (n_features + 1);
                for (int j = 0; j < i; j++) to[j] += sums[from * stride + j];
                to[i] += sums[from * stride + from];
            }
        }
        v_free(sums);
    }
    return status;
}

const aed_row_table_kernels AED_TIERED(aed_row_table_kernels) = {score_rows, add_rows,
                                                                 add_outer_products};
