/* Lanes run across rows, so all outputs share a support vector's kernel value, and a nonzero
 * coefficient costs one FMA. A chunk of rows stays in the L2 cache during one pass over the support
 * vectors.
 *
 * The RBF's squared distance is expanded, which halves the work. Rows are centered first, so the
 * error of a kernel value is about 2e-7 (1 + gamma |x|^2). */
#include "kernel_machine.h"

#include "simd.h"

#define TILE_VECTORS 3 /* vectors of rows */
#define SUPPORT_BATCH_SIZE (N_REGISTERS == 32 ? 8 : 4)
#define TILE_ROWS (TILE_VECTORS * LANES)
#define CHUNK_TILES 8

typedef vf tile_row[TILE_VECTORS];

/* x[d] is feature d of every row, and x[n_features] is the RBF's term -gamma |x|^2. */
static int load_tile(const aed_support_vectors *support, const float *rows, int64_t n_rows,
                     tile_row *x) {
    const int n_features = support->n_features;
    int status = AED_OK;
    for (int v = 0; v < TILE_VECTORS && v * LANES < n_rows; v++) {
        vf squares = V_ZERO;
        for (int d = 0; d < n_features; d += LANES) {
            const int width = MIN(LANES, n_features - d);
            vf block[LANES], partial_sum = V_ZERO;
            v_gather_block(rows + (int64_t)v * LANES * n_features + d, n_features,
                           MIN(LANES, n_rows - v * LANES), width, block);
            for (int i = 0; i < width; i++) {
                vf centered = x[d + i][v] = block[i] - support->center[d + i];
                partial_sum += centered * centered;
            }
            squares += partial_sum;
        }
        x[n_features][v] = squares * -support->gamma;
        if (v_compare_greater(v_splat(INFINITY), squares) != (1u << LANES) - 1)
            status = AED_NOT_FINITE;
    }
    return status;
}

INLINE void evaluate_block(const aed_support_vectors *support, int block, const tile_row *x,
                           int n_vectors, tile_row *values) {
    const int n_features = support->n_features, degree = support->degree;
    for (int s = 0; s < AED_BLOCK_SIZE; s += SUPPORT_BATCH_SIZE) {
        const int64_t first = (int64_t)block * AED_BLOCK_SIZE + s;
        const float *panel = support->vectors +
                             first / AED_PANEL_SIZE * AED_PANEL_SIZE * n_features +
                             first % AED_PANEL_SIZE;
        vf sums[SUPPORT_BATCH_SIZE][TILE_VECTORS] = {0};
        for (int d = 0; d < n_features; d++, panel += AED_PANEL_SIZE) {
            UNROLL for (int j = 0; j < SUPPORT_BATCH_SIZE; j++) {
                UNROLL for (int v = 0; v < n_vectors; v++) sums[j][v] += x[d][v] * panel[j];
            }
        }
        UNROLL for (int j = 0; j < SUPPORT_BATCH_SIZE; j++) {
            UNROLL for (int v = 0; v < n_vectors; v++)
                values[s + j][v] = sums[j][v] + support->offsets[first + j];
        }
    }
    for (int s = 0; s < AED_BLOCK_SIZE; s++) {
        UNROLL for (int v = 0; v < n_vectors; v++) {
            vf t = values[s][v], k = t;
            if (!degree) k = v_exp2(v_min(t + x[n_features][v], V_ZERO));
            for (int power = 1; power < degree; power++) k *= t;
            values[s][v] = k;
        }
    }
}

INLINE void add_weighted_values(const aed_coefficients *coefficients, int block,
                                const tile_row *values, int n_vectors, double *totals) {
    const int64_t *starts = coefficients->starts + (int64_t)block * coefficients->n_outputs;
    for (int c = 0; c < coefficients->n_outputs; c++, totals += TILE_ROWS) {
        if (starts[c] == starts[c + 1]) continue;
        vf sums[TILE_VECTORS] = {0};
        for (int64_t i = starts[c]; i < starts[c + 1]; i++) {
            UNROLL for (int v = 0; v < n_vectors; v++)
                sums[v] += values[coefficients->indices[i]][v] * coefficients->values[i];
        }
        UNROLL for (int v = 0; v < n_vectors; v++) v_add_to_doubles(totals + v * LANES, sums[v]);
    }
}

/* Fill `values` for one tile and block. Add them to `totals` unless `coefficients` is NULL. */
static void process_tile(const aed_support_vectors *support, const aed_coefficients *coefficients,
                         int block, const tile_row *x, int64_t n_rows, tile_row *values,
                         double *totals) {
#define PROCESS_VECTORS(n_vectors)                                                         \
    evaluate_block(support, block, x, n_vectors, values);                                  \
    if (coefficients) add_weighted_values(coefficients, block, values, n_vectors, totals); \
    break
    switch (MIN(TILE_VECTORS, CEIL_DIV(n_rows, LANES))) {
    case 1: PROCESS_VECTORS(1);
    case 2: PROCESS_VECTORS(2);
    default: PROCESS_VECTORS(TILE_VECTORS);
    }
}

/* Write scores to `out` or, if `coefficients` is NULL, kernel values to `gram`. */
static int evaluate_rows(const aed_support_vectors *support, const aed_coefficients *coefficients,
                         int64_t n_vectors, const float *rows, int64_t n_rows, float *out,
                         double *gram, int n_threads) {
    const int n_features = support->n_features;
    const int n_outputs = coefficients ? coefficients->n_outputs : 0;
    const int64_t n_tiles = CEIL_DIV(n_rows, TILE_ROWS), height = n_features + 1;
    n_threads = MAX(1, MIN(MIN(n_threads, n_tiles), (double)n_rows * n_vectors * height / 2e7));
    const int64_t n_chunks = ROUND_UP(CEIL_DIV(n_tiles, CHUNK_TILES), n_threads);
    const int64_t max_tiles = CEIL_DIV(n_tiles, n_chunks);
    const int64_t tile_totals = (int64_t)n_outputs * TILE_ROWS;
    int status = AED_OK;
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        const uint64_t fp_mode = v_flush_subnormals();
        tile_row *x = (tile_row *)v_alloc(TILE_VECTORS * max_tiles * height),
                 values[AED_BLOCK_SIZE];
        double *totals = (double *)v_alloc(2 * TILE_VECTORS * max_tiles * n_outputs);
        status = x && totals ? AED_OK : AED_NO_MEMORY;
#pragma omp for schedule(dynamic)
        for (int64_t chunk = 0; chunk < n_chunks; chunk++) {
            const int64_t first = n_tiles * chunk / n_chunks * TILE_ROWS;
            const int64_t n = MIN(n_rows, n_tiles * (chunk + 1) / n_chunks * TILE_ROWS) - first;
            for (int64_t row = 0; row < n && !status; row += TILE_ROWS)
                status = load_tile(support, rows + (first + row) * n_features, n - row,
                                   x + row / TILE_ROWS * height);
            if (status) continue;
            memset(totals, 0, max_tiles * tile_totals * sizeof(double));
            for (int block = 0; block < support->n_blocks; block++) {
                for (int64_t row = 0; row < n; row += TILE_ROWS) {
                    process_tile(support, coefficients, block, x + row / TILE_ROWS * height,
                                 n - row, values, totals + row * n_outputs);
                    const int64_t vector = (int64_t)block * AED_BLOCK_SIZE;
                    for (int s = 0; gram && s < MIN(AED_BLOCK_SIZE, n_vectors - vector); s++) {
                        double *gram_row = gram + (vector + s) * n_rows + first + row;
                        const float *k = (const float *)values[s];
                        for (int i = 0; i < MIN(TILE_ROWS, n - row); i++) {
                            gram_row[i] = k[i];
                            status |= fabsf(k[i]) < INFINITY ? AED_OK : AED_NOT_FINITE;
                        }
                    }
                }
            }
            for (int64_t i = 0; i < n; i++) {
                const double *row_totals = totals + i / TILE_ROWS * tile_totals + i % TILE_ROWS;
                for (int c = 0; c < n_outputs; c++) {
                    float score = row_totals[c * TILE_ROWS] + coefficients->biases[c];
                    if (!isfinite(score)) status = AED_NOT_FINITE;
                    out[(first + i) * n_outputs + c] = score;
                }
            }
        }
        v_free(x);
        v_free(totals);
        v_restore_mode(fp_mode);
    }
    return status;
}

static int compute_scores(const aed_support_vectors *support, const aed_coefficients *coefficients,
                          const float *rows, int64_t n_rows, float *out, int n_threads) {
    const int64_t n_vectors = (int64_t)support->n_blocks * AED_BLOCK_SIZE;
    return evaluate_rows(support, coefficients, n_vectors, rows, n_rows, out, NULL, n_threads);
}

static int compute_gram(const aed_support_vectors *support, int64_t n_vectors, const float *rows,
                        int64_t n_rows, double *out, int n_threads) {
    return evaluate_rows(support, NULL, n_vectors, rows, n_rows, NULL, out, n_threads);
}

const aed_machine_kernels AED_TIERED(aed_machine_kernels) = {compute_scores, compute_gram};
