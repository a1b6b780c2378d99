/* Evaluation of one tile of rows, one row per lane, shared by all GMM kernels.
 *
 * The log-density is a sum of squares u^2, with u = x * scale - shift. This costs the same two FMAs
 * as the expanded square and has no cancellation. Its error is a few float32 roundings of the
 * log-density, which keeps the posteriors of real audio within 1e-4. */
#pragma once

#include "gmm.h"
#include "simd.h"

#define TILE_VECTORS 4
#define COMPONENT_BATCH_SIZE (N_REGISTERS / 8) /* their sums fill half of the registers */
#define TILE_ROWS (TILE_VECTORS * LANES)
#define STRIP_LINES (LANES * LANES / 16) /* cache lines in one vector of each of LANES rows */
#define MAX_PREFETCH_LINES CEIL_DIV(STRIP_LINES, 4) /* per step */
#define STRIP_FEATURES 256 /* LANES rows of this many features stay in the L1 cache */
#define ALL_LANES ((1u << LANES) - 1)
#define PANEL_ROWS 256 /* the maximum for a one-byte row index */
#define PANEL_TILES (PANEL_ROWS / TILE_ROWS)

/* A panel is a sequence of tiles whose results are retained, to sum their moments together. */
typedef struct {
    vf *columns;               /* (D', TILE_VECTORS) centered, transposed rows */
    vf *rows;                  /* (D' / LANES, pitch) centered rows, with features across lanes */
    vf *densities;             /* (K', TILE_VECTORS) w_k N(x; k), scaled to a maximum near 1 */
    vf scale[TILE_VECTORS];    /* converts `densities` to posteriors; zero in unused lanes */
    vf log2_sum[TILE_VECTORS]; /* log2 p(x); zero in unused lanes */
    int n_tiles;               /* in the panel */
    int64_t pitch;             /* odd, so that a row's vectors map to different cache sets */
    int64_t tile_stride;       /* between the `densities` of consecutive tiles; also odd */
    uint64_t fp_mode;
} tile_state;

/* Return the maximum tile count whose rows fit in the L1 cache and posteriors in L2. */
static inline int get_panel_tiles(const aed_gmm *gmm) {
    int64_t n_rows = MIN(6144 / ROUND_UP(gmm->n_features, LANES), 32768 / gmm->n_components);
    return MAX(1, MIN(PANEL_TILES, n_rows / TILE_ROWS));
}

/* `densities` is padded to K' components, so that whole groups can be evaluated. */
static inline int init_tile(tile_state *t, const aed_gmm *gmm, int n_tiles) {
    t->n_tiles = n_tiles;
    t->pitch = n_tiles * TILE_ROWS + 1;
    t->tile_stride = (ROUND_UP(gmm->n_components, AED_GROUP_SIZE) + 1) * TILE_VECTORS;
    size_t n_columns = aed_pad_length(gmm->n_features) * TILE_VECTORS;
    size_t n_rows = aed_pad_length(gmm->n_features) / LANES * t->pitch;
    t->fp_mode = v_flush_subnormals(); /* squares of small soft counts are often subnormal */
    t->columns = v_alloc(n_columns + n_rows + n_tiles * t->tile_stride);
    if (!t->columns) return AED_NO_MEMORY;
    t->rows = t->columns + n_columns;
    t->densities = t->rows + n_rows;
    memset(t->densities, 0, t->tile_stride * sizeof(vf));
    return AED_OK;
}

/* Advance by n tiles within the panel. n may be negative. */
INLINE void advance_tile(tile_state *t, int n) {
    t->rows += n * TILE_ROWS;
    t->densities += n * t->tile_stride;
}

static inline void free_tile(tile_state *t) {
    v_free(t->columns);
    v_restore_mode(t->fp_mode);
}

INLINE const float *get_parameter(const aed_gmm *gmm, int k, int parameter) {
    return gmm->parameters +
           ((int64_t)k * AED_N_PARAMETERS + parameter) * aed_pad_length(gmm->n_features);
}

/* Copy features [from, to) of LANES rows, starting at row `first`, to t->rows. Rows past n_rows
 * repeat the last row. */
static inline void copy_strip(tile_state *t, const aed_gmm *gmm, const float *rows, int n_rows,
                              int first, int from, int to) {
    const float *center = gmm->center;
    const int64_t n_features = gmm->n_features;
    const int64_t pitch = t->pitch;
    vf *out = t->rows + from / LANES * pitch + first;
    for (int d = from; d < to; d += LANES, out += pitch) {
        const float *row = rows + first * n_features + d;
        const vf center_vector = v_load(center + d);
        const int width = MIN(LANES, to - d);
        if (width == LANES && first + LANES <= n_rows) {
            UNROLL for (int i = 0; i < LANES; i++, row += n_features)
                out[i] = v_load(row) - center_vector;
        } else {
            UNROLL for (int i = 0; i < LANES; i++) {
                out[i] = v_load_n(row, width) - center_vector;
                if (first + i + 1 < n_rows) row += n_features;
            }
        }
    }
}

INLINE void pack_block(const float *rows, int n_features, int n_rows, int width,
                       const float *center, vf *columns) {
    vf block[LANES];
    v_gather_block(rows, n_features, n_rows, width, block);
    UNROLL for (int i = 0; i < LANES; i++) columns[i * TILE_VECTORS] = block[i] - center[i];
}

/* Fill columns (D', TILE_VECTORS) from n_rows <= TILE_ROWS rows. */
static void pack_rows(const float *rows, int n_rows, int n_features, const float *center,
                      vf *columns) {
    for (int v = 0; v * LANES < n_rows; v++) {
        const float *block_rows = rows + (int64_t)v * LANES * n_features;
        int n_remaining = n_rows - v * LANES, d = 0;
        for (; n_remaining >= LANES && n_features >= LANES && d < n_features; d += LANES) {
            d = MIN(d, n_features - LANES); /* the last block overlaps the previous one */
            pack_block(block_rows + d, n_features, LANES, LANES, center + d,
                       columns + d * TILE_VECTORS + v);
        }
        for (; d < n_features; d += LANES)
            pack_block(block_rows + d, n_features, n_remaining, MIN(LANES, n_features - d),
                       center + d, columns + d * TILE_VECTORS + v);
    }
}

/* sums[c][v] -= u^2 over the features, for COMPONENT_BATCH_SIZE components of a group. If
 * `prefetch` is 1, also prefetch one tile of rows from `prefetch_address`. */
INLINE void subtract_squares(const vf *columns, const float *table, int n_features, int n_vectors,
                             int prefetch, const float *prefetch_address,
                             vf sums[COMPONENT_BATCH_SIZE][TILE_VECTORS]) {
    const vf *end = columns + n_features * TILE_VECTORS;
    size_t prefetch_offset = 0;
    NO_UNROLL do {
        UNROLL for (int line = 0; line < prefetch * TILE_ROWS / 16; line++, prefetch_offset += 64)
            v_prefetch(prefetch_address, prefetch_offset);
        UNROLL for (int c = 0; c < COMPONENT_BATCH_SIZE; c++) {
            vf scale = v_splat(table[c]), shift = v_splat(table[AED_GROUP_SIZE + c]);
            UNROLL for (int v = 0; v < n_vectors; v++) {
                vf u = columns[v] * scale - shift;
                sums[c][v] -= u * u;
            }
        }
        table += 2 * AED_GROUP_SIZE;
    } while ((columns += TILE_VECTORS) < end);
}

/* Write the log-densities of COMPONENT_BATCH_SIZE components from k to t->densities. */
INLINE void evaluate_components(tile_state *t, const aed_gmm *gmm, size_t k, int n_vectors,
                                int prefetch, const float *prefetch_address,
                                vf maxima[TILE_VECTORS]) {
    const float *group = gmm->table + (k - k % AED_GROUP_SIZE) * 2 * gmm->n_features;
    vf sums[COMPONENT_BATCH_SIZE][TILE_VECTORS], *densities = t->densities + k * TILE_VECTORS;
    UNROLL for (int c = 0; c < COMPONENT_BATCH_SIZE; c++) {
        UNROLL for (int v = 0; v < n_vectors; v++) sums[c][v] = v_splat(gmm->log_priors[k + c]);
    }
    subtract_squares(t->columns, group + k % AED_GROUP_SIZE, gmm->n_features, n_vectors, prefetch,
                     prefetch_address, sums);
    UNROLL for (int c = 0; c < COMPONENT_BATCH_SIZE; c++) {
        UNROLL for (int v = 0; v < n_vectors; v++) {
            densities[c * TILE_VECTORS + v] = sums[c][v];
            maxima[v] = v_max(maxima[v], sums[c][v]);
        }
    }
}

/* A transpose costs as much as evaluating a few components. With many features and few components,
 * lanes therefore run across features, at the cost of one horizontal sum per component. */
static inline int is_wide(const aed_gmm *gmm) {
    return gmm->n_features >= 32 && gmm->n_components <= MIN(32, gmm->n_features / 4);
}

/* Sum u^2 over features [from, to) for LANES rows, one row per lane. Every step prefetches n_lines
 * cache lines from *prefetch_address, and adds `prefetch_step` bytes to that address. */
INLINE vf sum_strip_squares(const vf *rows, int64_t pitch, const float *scales, const float *shifts,
                            int from, int to, int n_lines, int prefetch_step,
                            uintptr_t *prefetch_address) {
    vf sums[LANES] = {0};
    for (int d = from; d < to; d += LANES, rows += pitch, *prefetch_address += prefetch_step) {
        vf scale = v_load(scales + d), shift = v_load(shifts + d);
        UNROLL for (int line = 0; line < n_lines; line++)
            v_prefetch((void *)*prefetch_address, 64 * line);
        UNROLL for (int i = 0; i < LANES; i++) {
            vf u = rows[i] * scale - shift;
            sums[i] += u * u;
        }
    }
    return v_sum_rows(sums);
}

/* Write log-densities to t->densities, and centered rows to t->rows. */
static inline void evaluate_strips(tile_state *t, const aed_gmm *gmm, const float *rows,
                                   int n_rows) {
    const int n_features = gmm->n_features, n_components = gmm->n_components;
    const int prefetch_step =
        MIN(64 * MAX_PREFETCH_LINES, CEIL_DIV(64 * STRIP_LINES, n_components));
    for (int v = 0; v * LANES < n_rows; v++) {
        uintptr_t prefetch_address = (uintptr_t)rows + (v + 1) * sizeof(vf) * n_features;
        for (int from = 0; from < n_features; from += STRIP_FEATURES) {
            const int to = MIN(n_features, from + STRIP_FEATURES);
            const vf *strip = t->rows + from / LANES * t->pitch + v * LANES;
            copy_strip(t, gmm, rows, n_rows, v * LANES, from, to);
            for (int k = 0; k < n_components; k++) {
                const float *scales = get_parameter(gmm, k, AED_SCALE);
                const float *shifts = get_parameter(gmm, k, AED_SHIFT);
                vf *sum = t->densities + k * TILE_VECTORS + v;
                /* Prefetches of the next strip are spread evenly over the components. */
#define SUM_SQUARES(n_lines)                                                             \
    sum_strip_squares(strip, t->pitch, scales, shifts, from, to, n_lines, prefetch_step, \
                      &prefetch_address)
                vf squares;
                if (MAX_PREFETCH_LINES == 1 || prefetch_step <= 64) squares = SUM_SQUARES(1);
                else squares = SUM_SQUARES(MAX_PREFETCH_LINES);
                *sum = (from ? *sum : v_splat(gmm->log_priors[k])) - squares;
            }
        }
    }
}

INLINE int evaluate_vectors(tile_state *t, const aed_gmm *gmm, const float *rows, int n_rows,
                            int n_vectors) {
    const int n_components = gmm->n_components;
    vf maxima[TILE_VECTORS], total[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        maxima[v] = v_splat(-INFINITY);
        total[v] = t->scale[v] = t->log2_sum[v] = V_ZERO;
    }
    if (is_wide(gmm)) {
        evaluate_strips(t, gmm, rows, n_rows);
        NO_UNROLL for (int k = 0; k < n_components; k++) {
            UNROLL for (int v = 0; v < n_vectors; v++)
                maxima[v] = v_max(maxima[v], t->densities[k * TILE_VECTORS + v]);
        }
    } else {
        pack_rows(rows, n_rows, gmm->n_features, gmm->center, t->columns);
        evaluate_components(t, gmm, 0, n_vectors, 1, rows + (int64_t)n_rows * gmm->n_features,
                            maxima);
        NO_UNROLL for (int k = COMPONENT_BATCH_SIZE; k < n_components; k += COMPONENT_BATCH_SIZE)
            evaluate_components(t, gmm, k, n_vectors, 0, NULL, maxima);
    }
    vf offsets[TILE_VECTORS];
    UNROLL for (int v = 0; v < n_vectors; v++) {
        offsets[v] = maxima[v];
        if (v_compare_greater(maxima[v], v_splat(-1e30f)) == ALL_LANES) continue;
        offsets[v] = V_ZERO; /* outside v_approx_exp2's range; subtracting here is equivalent */
        NO_UNROLL for (int k = 0; k < n_components; k++)
            t->densities[k * TILE_VECTORS + v] -= maxima[v];
    }
    /* Iterate backwards: start with data still in L1, and end where the next pass starts. */
    vf *densities = t->densities + n_components * TILE_VECTORS;
    NO_UNROLL for (int k = 0; k < n_components; k++) {
        densities -= TILE_VECTORS;
        UNROLL for (int v = 0; v < n_vectors; v++)
            total[v] += densities[v] = v_approx_exp2(densities[v], offsets[v]);
    }
    const vf exp2_zero = v_approx_exp2(V_ZERO, V_ZERO);
    int status = AED_OK;
    UNROLL for (int v = 0; v < n_vectors; v++) {
        /* The best component adds exactly `exp2_zero`, unless the row has NaN or overflowed. */
        if (v_compare_greater(total[v], v_splat(0.5f)) != ALL_LANES) status = AED_NOT_FINITE;
        vi is_valid = V_INDEX < n_rows - v * LANES;
        t->scale[v] = v_mask(is_valid, 1.0f / total[v]);
        t->log2_sum[v] =
            v_mask(is_valid, maxima[v] + v_log2(total[v] / exp2_zero) + gmm->log_offset);
    }
    return status;
}

/* Eq. 1 and 5 for n_rows <= TILE_ROWS rows. */
static inline int evaluate_tile(tile_state *t, const aed_gmm *gmm, const float *rows, int n_rows) {
    switch (CEIL_DIV(n_rows, LANES)) {
    case 1: return evaluate_vectors(t, gmm, rows, n_rows, 1);
    case 2: return evaluate_vectors(t, gmm, rows, n_rows, 2);
    case 3: return evaluate_vectors(t, gmm, rows, n_rows, 3);
    default: return evaluate_vectors(t, gmm, rows, n_rows, TILE_VECTORS);
    }
}

/* Limit n_threads by the amount of work, since waking a thread costs a few microseconds. */
static inline int limit_threads(const aed_gmm *gmm, int64_t n_rows, int n_threads) {
    double cost = (double)n_rows * (gmm->n_components + 8) * (gmm->n_features + 8);
    return (int)MAX(1, MIN(n_threads, cost / 4e5));
}

/* Rows per task: small enough to balance the load, large enough to amortise merging sums. */
static inline int64_t get_chunk_rows(int64_t n_rows) {
    return ROUND_UP(MAX(512, MIN(8192, n_rows / 32)), PANEL_ROWS);
}

/* Allocate zeroed float32 statistics for a chunk or a bag, or return NULL. */
static inline float *allocate_sums(const aed_gmm *gmm) {
    const size_t n = CEIL_DIV(aed_get_statistics_size(gmm), LANES);
    vf *sums = v_alloc(n);
    return sums ? memset(sums, 0, n * sizeof(vf)) : NULL;
}

/* Functions shared between translation units. */
int AED_TIERED(aed_accumulate_rows)(tile_state *, const aed_gmm *, const float *, int64_t, float,
                                    float *, double *);
int AED_TIERED(aed_accumulate_statistics)(const aed_gmm *, const float *, int64_t, float, double *,
                                          int);
int AED_TIERED(aed_encode_statistics)(const aed_gmm *, const aed_encoding *, float *, int64_t,
                                      float *);
int AED_TIERED(aed_encode_bags)(const aed_gmm *, const aed_encoding *, const float **,
                                const int64_t *, int64_t, float, float *, int);
int AED_TIERED(aed_select_seeds)(const float *, int64_t, int, int, const double *, int64_t *);
