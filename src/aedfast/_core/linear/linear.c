/* Lanes run across features. A tile is LANES dot products, reduced together by one transpose. The
 * error is that of LANES interleaved float32 sums, and does not depend on the tile's shape. */
#include "linear.h"

#include "simd.h"

#define TILE_OUTPUTS 4 /* outputs in a tile, of TILE_ROWS rows */
#define TILE_ROWS (LANES / TILE_OUTPUTS)
#define PREFETCH_BYTES 2048
#define LOG2_E 1.44269504f
#define MIN_EXPONENT -43.0f /* smaller terms are negligible, and lead to subnormals */
#define POOL_CHUNK_SIZE 256 /* terms per partial sum, which bounds rounding error */

/* Finds rows by ascending index in the concatenation of the bags. */
typedef struct {
    const float **bag;
    const int64_t *size;
    int64_t first;
} row_cursor;

INLINE const float *find_row(row_cursor *cursor, int64_t row, int n_features) {
    while (row >= cursor->first + *cursor->size) cursor->first += *cursor->size++, cursor->bag++;
    return *cursor->bag + (row - cursor->first) * n_features;
}

/* Accumulate features [d, d + width) of all n_rows x n_outputs dot products. */
INLINE void add_products(const float **rows, int n_rows, const float **weights, int n_outputs,
                         int d, int width, vf *sums) {
    vf w[TILE_OUTPUTS];
    UNROLL for (int c = 0; c < n_outputs; c++)
        w[c] = width == LANES ? v_load(weights[c] + d) : v_load_n(weights[c] + d, width);
    UNROLL for (int r = 0; r < n_rows; r++) {
        const vf x = width == LANES ? v_load(rows[r] + d) : v_load_n(rows[r] + d, width);
        v_prefetch(rows[r] + d, PREFETCH_BYTES);
        UNROLL for (int c = 0; c < n_outputs; c++) sums[r * n_outputs + c] += x * w[c];
    }
}

INLINE void compute_dot_products(const float **rows, int n_rows, const float **weights,
                                 int n_outputs, int n_features, vf *sums) {
    int d = 0;
    for (; d + LANES <= n_features; d += LANES)
        add_products(rows, n_rows, weights, n_outputs, d, LANES, sums);
    if (d < n_features) add_products(rows, n_rows, weights, n_outputs, d, n_features - d, sums);
}

INLINE int check_finite(vf totals) {
    return v_compare_greater(v_splat(INFINITY), v_abs(totals)) == (1u << LANES) - 1
               ? AED_OK
               : AED_NOT_FINITE;
}

/* A single output is memory-bound, so rows are read sequentially, one at a time. */
static int apply_single_output(row_cursor cursor, int64_t from, int64_t to, int n_features,
                               const float *weights, float bias, float *out) {
    int status = AED_OK;
    for (int64_t row = from; row < to; row += LANES) {
        const int n_rows = MIN(LANES, to - row);
        vf sums[LANES];
        for (int r = 0; r < LANES; r++) {
            vf sum = V_ZERO;
            if (r < n_rows) {
                const float *x = find_row(&cursor, row + r, n_features);
                compute_dot_products(&x, 1, &weights, 1, n_features, &sum);
            }
            sums[r] = sum;
        }
        const vf totals = v_sum_rows(sums);
        status |= check_finite(totals);
        v_store_n(out + row, totals + bias, n_rows);
    }
    return status;
}

#define PANEL_VECTORS (AED_PAD / LANES)
#define PANEL_ROWS MIN(12, N_REGISTERS * 3 / 4 / PANEL_VECTORS)
#define CACHED_ROWS 48        /* reused for every panel of weights */
#define FEATURE_CHUNK_SIZE 64 /* terms per partial sum, which bounds rounding error */

INLINE void add_feature_chunk(const float **rows, const float *panel, int64_t from, int64_t to,
                              vf totals[PANEL_ROWS][PANEL_VECTORS]) {
    vf sums[PANEL_ROWS][PANEL_VECTORS] = {0};
    for (int64_t d = from; d < to; d++) {
        UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                sums[r][v] += rows[r][d] * v_load(panel + d * AED_PAD + v * LANES);
        }
    }
    UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) totals[r][v] += sums[r][v];
    }
}

/* With many outputs, lanes run across outputs, and every weight load serves many rows. */
static int apply_many_outputs(row_cursor cursor, int64_t from, int64_t to, int n_features,
                              const float *panels, const float *biases, int n_outputs, float *out) {
    int status = AED_OK;
    for (; from < to; from += CACHED_ROWS) {
        const float *rows[CACHED_ROWS];
        const int n_rows = MIN(CACHED_ROWS, to - from);
        for (int r = 0; r < CACHED_ROWS; r++)
            rows[r] = find_row(&cursor, from + MIN(r, n_rows - 1), n_features);
        for (int64_t column = 0; column < n_outputs; column += AED_PAD)
            for (int first = 0; first < n_rows; first += PANEL_ROWS) {
                const float *panel = panels + column * n_features;
                vf sums[PANEL_ROWS][PANEL_VECTORS] = {0};
                for (int64_t d = 0; d < n_features; d += FEATURE_CHUNK_SIZE)
                    add_feature_chunk(rows + first, panel, d,
                                      MIN(d + FEATURE_CHUNK_SIZE, n_features), sums);
                UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
                    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                        const int64_t offset = column + v * LANES, row = from + first + r;
                        status |= check_finite(sums[r][v]);
                        const int width = MIN(LANES, n_outputs - offset);
                        if (row < to && width > 0)
                            v_store_n(out + row * n_outputs + offset,
                                      sums[r][v] + v_load_n(biases + offset, width), width);
                    }
                }
            }
    }
    return status;
}

/* A partial tile is padded by repeating the last row and the last output. */
static int apply_rows(const float **bags, const int64_t *sizes, int64_t from, int64_t to,
                      int n_features, const float *weights, const float *biases, int n_outputs,
                      float *out) {
    row_cursor cursor = {bags, sizes, 0};
    if (n_outputs == 1)
        return apply_single_output(cursor, from, to, n_features, weights, biases[0], out);
    if (AED_IS_WIDE(n_outputs))
        return apply_many_outputs(cursor, from, to, n_features, weights, biases, n_outputs, out);
    int status = AED_OK;
    for (int64_t row = from; row < to; row += TILE_ROWS) {
        const float *x[TILE_ROWS], *w[TILE_OUTPUTS];
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            x[r] = find_row(&cursor, MIN(row + r, to - 1), n_features);
        for (int64_t column = 0; column < n_outputs; column += TILE_OUTPUTS) {
            vf sums[LANES] = {0};
            UNROLL for (int c = 0; c < TILE_OUTPUTS; c++)
                w[c] = weights + MIN(column + c, n_outputs - 1) * n_features;
            compute_dot_products(x, TILE_ROWS, w, TILE_OUTPUTS, n_features, sums);
            const vf totals = v_sum_rows(sums);
            status |= check_finite(totals);
            for (int c = 0; c < MIN(TILE_OUTPUTS, n_outputs - column); c++)
                for (int64_t r = 0, offset = column + c; r < MIN(TILE_ROWS, to - row); r++)
                    out[(row + r) * n_outputs + offset] =
                        totals[r * TILE_OUTPUTS + c] + biases[offset];
        }
    }
    return status;
}

static int apply_affine(const float **bags, const int64_t *sizes, int64_t n_rows, int n_features,
                        const float *weights, const float *biases, int n_outputs, float *out,
                        int n_threads) {
    int status = AED_OK;
    n_threads = MIN(n_threads, (double)n_rows * n_features * (n_outputs + 8) / 1e6);
    if (n_threads < 2) /* even a one-thread parallel region costs microseconds */
        return apply_rows(bags, sizes, 0, n_rows, n_features, weights, biases, n_outputs, out);
    const int64_t n_chunks = 8 * n_threads;
#pragma omp parallel for schedule(dynamic) num_threads(n_threads) reduction(| : status)
    for (int64_t i = 0; i < n_chunks; i++)
        status |= apply_rows(bags, sizes, n_rows * i / n_chunks, n_rows * (i + 1) / n_chunks,
                             n_features, weights, biases, n_outputs, out);
    return status;
}

/* Pool `width` columns of one bag, whose rows are `step` floats apart. For a single column, lanes
 * run across rows instead. */
INLINE vf pool_columns(const float *scores, int64_t size, int64_t step, int width,
                       int is_single_column, float sharpness, float *gradients) {
    const int64_t n = is_single_column ? CEIL_DIV(size, LANES) : size;
#define GET_WIDTH(i) (is_single_column ? (int)MIN(LANES, size - (i) * LANES) : width)
#define LOAD_SCORES(i)                                                            \
    v_select(V_INDEX < GET_WIDTH(i), v_load_n(scores + (i) * step, GET_WIDTH(i)), \
             v_splat(-INFINITY))
    vf peak = v_splat(-INFINITY), total = V_ZERO;
    for (int64_t i = 0; i < n; i++) peak = v_max(peak, LOAD_SCORES(i));
    if (is_single_column) peak = v_splat(v_reduce_max(peak));
    if (sharpness == INFINITY) return peak;
    for (int64_t start = 0; start < n; start += POOL_CHUNK_SIZE) {
        vf chunk_total = V_ZERO;
        for (int64_t i = start; i < MIN(n, start + POOL_CHUNK_SIZE); i++) {
            const vf exponents = (LOAD_SCORES(i) - peak) * sharpness * LOG2_E;
            const vf terms = v_mask(exponents > MIN_EXPONENT, v_exp2(exponents));
            if (gradients) v_store_n(gradients + i * step, terms, GET_WIDTH(i));
            chunk_total += terms;
        }
        total += chunk_total;
    }
    if (is_single_column) total = v_splat(v_reduce_sum(total));
    const vf inverse_total = 1.0f / total;
    for (int64_t i = 0; gradients && i < n; i++)
        v_store_n(gradients + i * step,
                  v_load_n(gradients + i * step, GET_WIDTH(i)) * inverse_total, GET_WIDTH(i));
    return peak + v_log2(total / (float)size) / (sharpness * LOG2_E);
}

static void pool_scores(const float *scores, const int64_t *sizes, int64_t n_bags, int n_columns,
                        float sharpness, float *out, float *gradients) {
    for (int64_t bag = 0, offset = 0; bag < n_bags;
         offset += sizes[bag++] * n_columns, out += n_columns)
        for (int c = 0; c < n_columns; c += LANES) {
            const int width = MIN(LANES, n_columns - c);
            if (sizes[bag] == 1 && !gradients) {
                v_store_n(out + c, v_load_n(scores + offset + c, width), width);
                continue;
            }
            float *bag_gradients = gradients ? gradients + offset + c : NULL;
            const vf pooled = n_columns == 1
                                  ? pool_columns(scores + offset, sizes[bag], LANES, LANES, 1,
                                                 sharpness, bag_gradients)
                                  : pool_columns(scores + offset + c, sizes[bag], n_columns, width,
                                                 0, sharpness, bag_gradients);
            v_store_n(out + c, pooled, width);
        }
}

const aed_linear_kernels AED_TIERED(aed_linear_kernels) = {apply_affine, pool_scores};
