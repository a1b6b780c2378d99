/* Likelihoods, posteriors, soft counts and moments of rows. Sums are float32 within a chunk of
 * panels, and float64 across chunks. */
#include "gmm_tile.h"

#define LN_2 0.69314718055994531

/* Store, for each of n lanes, the lowest index of a component with the maximum density. */
static void store_argmax(const vf *densities, int n_components, int64_t *out, int n) {
    vf best = V_ZERO, index = V_ZERO;
    for (int k = 0; k < n_components; k++, densities += TILE_VECTORS) {
        index = v_select(*densities > best, v_splat(k), index);
        best = v_max(best, *densities);
    }
    for (int i = 0; i < n; i++) out[i] = index[i];
}

static int score_rows(const aed_gmm *gmm, const float *rows, int64_t n_rows, float *log_likelihood,
                      float *posteriors, int64_t *labels, int n_threads) {
    const int n_components = gmm->n_components;
    int status = AED_OK;
    n_threads = limit_threads(gmm, n_rows, n_threads);
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        tile_state t;
        status = init_tile(&t, gmm, 1);
#pragma omp for schedule(guided, 8)
        for (int64_t start = 0; start < n_rows; start += TILE_ROWS) {
            int n = MIN(TILE_ROWS, n_rows - start);
            if (status || (status = evaluate_tile(&t, gmm, rows + start * gmm->n_features, n)))
                continue;
            for (int v = 0; v * LANES < n; v++) {
                int64_t row = start + v * LANES;
                int n_valid = MIN(LANES, n - v * LANES);
                if (log_likelihood)
                    v_store_n(log_likelihood + row, t.log2_sum[v] * (float)LN_2, n_valid);
                if (labels) store_argmax(t.densities + v, n_components, labels + row, n_valid);
                if (!posteriors) continue;
                for (int k = 0; k < n_components; k++)
                    t.densities[k * TILE_VECTORS + v] *= t.scale[v];
                v_scatter_rows(t.densities + v, TILE_VECTORS, n_components,
                               posteriors + row * n_components, n_components, n_valid);
            }
        }
        free_tile(&t);
    }
    return status;
}

#define COUNT_SCALE (1 << 23)
#define MAX_COUNTED_ROWS 255 /* so that their fixed-point posteriors fit in an int32 */

/* Prefix sums of posteriors, in units of 1 / COUNT_SCALE. Integer addition is exact, so the result
 * does not depend on tile boundaries. A segment's sum is the difference of two prefix sums, so
 * every row is added once, however many segments contain it. */
typedef struct {
    vu *lanes;      /* (K',) per-lane sums since the last flush */
    double *totals; /* (K',) */
    double *starts; /* (n_open, K') ring buffer: the totals at the start of each open segment */
    int64_t n_open;
    uint32_t n_vectors; /* added since the last flush */
} soft_counter;

/* The mantissa of posterior + 1.0f is its fixed-point value. flush_lanes subtracts the ones. */
INLINE void count_vectors(soft_counter *c, const tile_state *t, int n_components, int from, int to,
                          int n_vectors) {
    const vf *densities = t->densities + from / LANES;
    vu *lanes = c->lanes;
    vf scale[TILE_VECTORS];
    UNROLL for (int v = 0; v < n_vectors; v++) {
        vi row = V_INDEX + (from / LANES + v) * LANES;
        scale[v] = v_mask((row >= from) & (row < to), t->scale[from / LANES + v]);
    }
    for (int k = 0; k < n_components; k += AED_GROUP_SIZE, lanes += AED_GROUP_SIZE) {
        UNROLL for (int i = 0; i < AED_GROUP_SIZE; i++, densities += TILE_VECTORS) {
            vu sum = lanes[i];
            UNROLL for (int v = 0; v < n_vectors; v++) sum += (vu)(densities[v] * scale[v] + 1.0f);
            lanes[i] = sum;
        }
    }
    c->n_vectors += n_vectors;
}

/* Add rows [from, to) of the tile. */
static void count_rows(soft_counter *c, const tile_state *t, int n_components, int from, int to) {
    switch (CEIL_DIV(to, LANES) - from / LANES) {
    case 1: count_vectors(c, t, n_components, from, to, 1); break;
    case 2: count_vectors(c, t, n_components, from, to, 2); break;
    case 3: count_vectors(c, t, n_components, from, to, 3); break;
    default: count_vectors(c, t, n_components, from, to, TILE_VECTORS);
    }
}

/* Add the per-lane sums to `totals`, and zero them. */
static void flush_lanes(soft_counter *c, int n_components) {
    const vu ones = (vu)v_splat(1) * (c->n_vectors * LANES);
    vu *lanes = c->lanes;
    double *totals = c->totals;
    for (int k = 0; k < n_components; k += LANES, lanes += LANES) {
        vu sums[LANES];
        UNROLL for (int i = 0; i < LANES; i++) sums[i] = lanes[i], lanes[i] = (vu){0};
        const vi counts = (vi)(v_sum_rows_u32(sums) - ones);
        /* GCC vectorises this loop only if it is not unrolled. */
        NO_UNROLL for (int i = 0; i < LANES; i++) totals[k + i] += counts[i];
    }
    c->n_vectors = 0;
}

/* Eq. 2 for segments that start at row 0. Rows are split at every segment boundary. */
static int count_segments(soft_counter *c, tile_state *t, const aed_gmm *gmm, const float *rows,
                          int64_t n_rows, int64_t length, int64_t hop, int64_t n_segments,
                          float *out) {
    const int n_components = gmm->n_components;
    const int64_t width = aed_pad_length(n_components);
    const double *totals = memset(c->totals, 0, width * sizeof(double));
    int64_t n_ended = 0, n_started = 0;
    n_rows = MIN(n_rows, (n_segments - 1) * hop + length);
    for (int64_t start = 0; start < n_rows; start += TILE_ROWS) {
        int64_t stop = MIN(start + TILE_ROWS, n_rows);
        if (evaluate_tile(t, gmm, rows + start * gmm->n_features, stop - start))
            return AED_NOT_FINITE;
        for (int64_t from = start, to; from < stop; from = to) {
            if (n_started < n_segments && from == n_started * hop)
                memcpy(c->starts + n_started++ % c->n_open * width, totals, width * sizeof(double));
            const int64_t end = MIN(n_rows, n_ended * hop + length);
            const int64_t boundary = n_started < n_segments ? MIN(end, n_started * hop) : end;
            to = MIN(stop, boundary);
            count_rows(c, t, n_components, from - start, to - start);
            if (to == boundary || c->n_vectors * LANES + TILE_ROWS > MAX_COUNTED_ROWS)
                flush_lanes(c, n_components);
            for (; n_ended < n_started && to == MIN(n_rows, n_ended * hop + length); n_ended++) {
                const double *start_totals = c->starts + n_ended % c->n_open * width;
                const float normalizer = 1.0 / COUNT_SCALE / (to - n_ended * hop);
                for (int k = 0; k < n_components; k++)
                    *out++ = (float)(totals[k] - start_totals[k]) * normalizer;
            }
        }
    }
    return AED_OK;
}

static int compute_soft_counts(const aed_gmm *gmm, const float *rows, int64_t n_rows,
                               int64_t length, int64_t hop, int64_t n_segments, float *out,
                               int n_threads) {
    const int64_t n_overlaps = (length - 1) / hop, width = aed_pad_length(gmm->n_components);
    int64_t next_segment = 0;
    int status = AED_OK;
    n_threads = limit_threads(gmm, n_rows, n_threads);
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        tile_state t;
        soft_counter c = {.n_open = MIN(n_segments, n_overlaps + 1)};
        c.lanes = (vu *)v_alloc(width + 2 * (1 + c.n_open) * width / LANES);
        status = init_tile(&t, gmm, 1) | (c.lanes ? AED_OK : AED_NO_MEMORY);
        if (!status) {
            memset(c.lanes, 0, width * sizeof(vu));
            c.totals = (double *)(c.lanes + width);
            c.starts = c.totals + width;
        }
        /* Guided scheduling. Adjacent chunks both evaluate the rows that they share, so the minimum
         * chunk size is several times the overlap. */
        while (!status) {
            int64_t s, chunk_size = n_segments;
#pragma omp atomic read
            s = next_segment;
            if (n_threads > 1)
                chunk_size = MAX(8 * n_overlaps + 1, (n_segments - s) / (2 * n_threads));
#pragma omp atomic capture
            {
                s = next_segment;
                next_segment += chunk_size;
            }
            if (s >= n_segments) break;
            status = count_segments(&c, &t, gmm, rows + s * hop * gmm->n_features, n_rows - s * hop,
                                    length, hop, MIN(chunk_size, n_segments - s),
                                    out + s * gmm->n_components);
        }
        v_free(c.lanes);
        free_tile(&t);
    }
    return status;
}

/* For every byte value, the indices of its set bits, packed one per byte in ascending order. */
#define PUSH_BIT_INDEX(m, bit, higher) \
    ((higher) << 8 * ((m) >> (bit) & 1) | (bit) * ((m) >> (bit) & 1))
#define PUSH_BIT_INDICES_4(m, bit, higher)    \
    PUSH_BIT_INDEX(m, bit,                    \
                   PUSH_BIT_INDEX(m, bit + 1, \
                                  PUSH_BIT_INDEX(m, bit + 2, PUSH_BIT_INDEX(m, bit + 3, higher))))
#define BIT_INDICES(m) PUSH_BIT_INDICES_4(m, 0, PUSH_BIT_INDICES_4(m, 4, UINT64_C(0)))
#define MAP_4(F, m) F(m), F(m + 1), F(m + 2), F(m + 3)
#define MAP_16(F, m) MAP_4(F, m), MAP_4(F, m + 4), MAP_4(F, m + 8), MAP_4(F, m + 12)
#define MAP_64(F, m) MAP_16(F, m), MAP_16(F, m + 16), MAP_16(F, m + 32), MAP_16(F, m + 48)
#define MAP_256(F) MAP_64(F, 0), MAP_64(F, 64), MAP_64(F, 128), MAP_64(F, 192)
static const uint64_t set_bit_indices[256] = {MAP_256(BIT_INDICES)};

/* The rows of a panel with a significant posterior for one component. Their count is small and
 * variable, so one list per panel causes fewer branch mispredictions than one per tile. */
typedef struct {
    vf gammas[PANEL_ROWS / LANES]; /* posteriors of all rows */
    uint8_t rows[PANEL_ROWS + 8];
    int64_t n_rows;
} member_list;

/* List the rows whose posterior exceeds `min_posterior`, without branches, and return the sum of
 * those posteriors. Masks are computed first, so loads do not stall on the list's store addresses.
 */
INLINE vf list_members(member_list *m, const vf *densities, int64_t tile_stride, const vf *scales,
                       int n_tiles, float min_posterior) {
    uint64_t masks[PANEL_TILES], row_offsets = 0, n = 0;
    vf count = V_ZERO, *gammas = m->gammas;
    for (int i = 0; i < n_tiles; i++, densities += tile_stride) {
        uint64_t mask = 0;
        vf masked[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const vf gamma = *gammas++ = densities[v] * *scales++;
            masked[v] = v_mask(gamma > min_posterior, gamma);
            mask |= (uint64_t)v_compare_greater(gamma, v_splat(min_posterior)) << v * LANES;
        }
        masks[i] = mask;
        count += (masked[0] + masked[1]) + (masked[2] + masked[3]);
    }
    for (int i = 0; i < n_tiles; i++) {
        const uint64_t mask = masks[i];
        UNROLL for (int row = 0; row < TILE_ROWS; row += 8, row_offsets += 0x0808080808080808) {
            const uint8_t byte = mask >> row;
            memcpy(m->rows + n, &(uint64_t){set_bit_indices[byte] + row_offsets}, 8);
            n += __builtin_popcount(byte);
        }
    }
    m->n_rows = n;
    return count;
}

#define MOMENT_VECTORS (N_REGISTERS / 4) /* each takes three registers */

/* Add the members' moments over n_vectors of features. */
INLINE void add_moments(const member_list *m, const vf *rows, int64_t pitch, const float *origin,
                        int n_vectors, vf *moment_1, vf *moment_2) {
    vf center[MOMENT_VECTORS], sum[MOMENT_VECTORS], sum_of_squares[MOMENT_VECTORS];
    UNROLL for (int v = 0; v < n_vectors; v++) {
        center[v] = v_load(origin + v * LANES);
        sum[v] = sum_of_squares[v] = V_ZERO;
    }
    const uint8_t *member = m->rows, *end = member + m->n_rows;
    do {
        const vf *row = rows + *member, gamma = v_splat(((const float *)m->gammas)[*member]);
        HIDE_FROM_OPTIMIZER(row);
        UNROLL for (int v = 0; v < n_vectors; v++) {
            vf negated = center[v] - row[v * pitch], weighted = negated * gamma;
            sum[v] -= weighted;
            sum_of_squares[v] += weighted * negated;
        }
    } while (++member < end);
    UNROLL for (int v = 0; v < n_vectors; v++) {
        moment_1[v] += sum[v];
        moment_2[v] += sum_of_squares[v];
    }
}

/* Add the counts and moments of the panel's first n_tiles. `scales` normalises densities. */
static void add_panel(const tile_state *t, const aed_gmm *gmm, const vf *scales, int n_tiles,
                      float min_posterior, float *sums) {
    const int64_t width = aed_pad_length(gmm->n_features), pitch = t->pitch;
    for (int k = 0; k < gmm->n_components; k++) {
        member_list m;
        const vf *densities = t->densities + k * TILE_VECTORS;
        const vf count =
            list_members(&m, densities, t->tile_stride, scales, n_tiles, min_posterior);
        if (!m.n_rows) continue;
        sums[aed_get_counts_offset(gmm) + k] += v_reduce_sum(count);
        for (int d = 0, n_remaining; (n_remaining = CEIL_DIV(gmm->n_features - d, LANES)) > 0;) {
            const vf *rows = t->rows + d / LANES * pitch;
            const float *origin = get_parameter(gmm, k, AED_ORIGIN) + d;
            vf *moment_1 = (vf *)(sums + 2 * k * width + d), *moment_2 = moment_1 + width / LANES;
#define ADD_MOMENTS(n) add_moments(&m, rows, pitch, origin, n, moment_1, moment_2), d += (n) * LANES
            if (n_remaining >= MOMENT_VECTORS) ADD_MOMENTS(MOMENT_VECTORS);
            else if (n_remaining >= 4) ADD_MOMENTS(4);
            else if (n_remaining == 3) ADD_MOMENTS(3);
            else if (n_remaining == 2) ADD_MOMENTS(2);
            else ADD_MOMENTS(1);
        }
    }
}

int AED_TIERED(aed_accumulate_rows)(tile_state *t, const aed_gmm *gmm, const float *rows,
                                    int64_t n_rows, float min_posterior, float *sums,
                                    double *log_likelihood) {
    vf scales[PANEL_TILES][TILE_VECTORS];
    int n_tiles = 0;
    for (int64_t start = 0; start < n_rows; start += TILE_ROWS) {
        const float *tile_rows = rows + start * gmm->n_features;
        const int n = MIN(TILE_ROWS, n_rows - start);
        if (evaluate_tile(t, gmm, tile_rows, n)) return AED_NOT_FINITE;
        for (int v = 0; v * LANES < n; v++) {
            if (log_likelihood) *log_likelihood += LN_2 * v_reduce_sum(t->log2_sum[v]);
            if (!is_wide(gmm)) copy_strip(t, gmm, tile_rows, n, v * LANES, 0, gmm->n_features);
        }
        memcpy(scales[n_tiles++], t->scale, sizeof t->scale);
        advance_tile(t, 1);
        if (n_tiles == t->n_tiles || start + n == n_rows) {
            advance_tile(t, -n_tiles);
            add_panel(t, gmm, *scales, n_tiles, min_posterior, sums);
            n_tiles = 0;
        }
    }
    return AED_OK;
}

/* Chunks are scheduled dynamically and summed into slots, which are then added in order. The result
 * therefore depends on neither the schedule nor the number of slots. */
int AED_TIERED(aed_accumulate_statistics)(const aed_gmm *gmm, const float *rows, int64_t n_rows,
                                          float min_posterior, double *statistics, int n_threads) {
    const int64_t n_sums = aed_get_statistics_size(gmm) - 1, chunk_size = get_chunk_rows(n_rows);
    const int64_t n_chunks = CEIL_DIV(n_rows, chunk_size), pitch = n_sums + AED_PAD;
    n_threads = MIN(limit_threads(gmm, n_rows, n_threads), MAX(n_chunks, 1));
    const int64_t max_slots = n_threads * MAX(1, MIN(16, (1 << 19) / pitch));
    const int64_t n_slots = n_threads == 1 ? 1 : MIN(n_chunks, max_slots);
    float *slots = (float *)v_alloc(n_slots * pitch / LANES);
    int status = AED_OK;
    if (!slots) return AED_NO_MEMORY;
#pragma omp parallel num_threads(n_threads) reduction(| : status)
    {
        tile_state t;
        status = init_tile(&t, gmm, get_panel_tiles(gmm));
        for (int64_t first_chunk = 0; first_chunk < n_chunks; first_chunk += n_slots) {
            const int64_t n = MIN(n_slots, n_chunks - first_chunk);
#pragma omp for schedule(dynamic)
            for (int64_t s = 0; s < n; s++) {
                const int64_t start = (first_chunk + s) * chunk_size;
                float *sums = memset(slots + s * pitch, 0, n_sums * sizeof(float));
                double log_likelihood = 0;
                if (!status)
                    status = AED_TIERED(aed_accumulate_rows)(
                        &t, gmm, rows + start * gmm->n_features, MIN(chunk_size, n_rows - start),
                        min_posterior, sums, &log_likelihood);
                *(double *)(sums + n_sums) = log_likelihood;
            }
#pragma omp for
            for (int64_t i = 0; i <= n_sums; i += LANES) {
                for (int64_t s = 0; s < n; s++) {
                    if (i < n_sums) v_add_to_doubles(statistics + i, v_load(slots + s * pitch + i));
                    else statistics[i] += *(const double *)(slots + s * pitch + i);
                }
            }
        }
        free_tile(&t);
    }
    v_free(slots);
    return status;
}

const aed_gmm_kernels AED_TIERED(aed_gmm_kernels) = {
    score_rows,
    compute_soft_counts,
    AED_TIERED(aed_accumulate_statistics),
    AED_TIERED(aed_encode_statistics),
    AED_TIERED(aed_encode_bags),
    AED_TIERED(aed_select_seeds),
};
