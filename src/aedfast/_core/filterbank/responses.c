/* Lanes run across a bank's filters, so vectors are full even for a clip of one block. Responses
 * stay in the L1 cache.
 *
 * With float weights, the error is that of float32 sums of about 100 terms.
 *
 * With int8 weights, a bank's cells around a block are quantised to uint8 between their minimum and
 * maximum. Adjacent filter positions are two cells apart, so four consecutive bytes hold two taps
 * of both. Each lane then holds two int16 responses, and one instruction does four times the work.
 * The sums are exact until they are rounded by DROPPED_BITS, so that their squares cannot overflow.
 */
#include "responses.h"

#include "blocks.h"

#define FILTER_VECTORS (AED_N_FILTERS / LANES)
#define ZONE_WIDTH (2 * AED_N_FILTERS)
#define TILE_POSITIONS (N_REGISTERS / 4) /* each by two vectors of filters */
#define GROUP_POSITIONS MAX(TILE_POSITIONS, LANES)
#define PAIR_BATCH_SIZE (N_REGISTERS / 2 / FILTER_VECTORS) /* pairs of positions */
#define DROPPED_BITS 4        /* keeps a bank's sum of |response| below 2^16 */
#define MAX_THRESHOLD 2047    /* exceeds every |response| */
#define MAX_PAIRS_PER_SUM 256 /* keeps a sum of squares below 2^31 */
#define MIN_CELL_RANGE 1e-6f
#define BLOCK_BATCH_SIZE 16

/* Fill n_rows rows of `cells`, each `scale` times the sum of cell_frames frames, `step` apart. */
INLINE void average_frames(const float *const *frames, int n_mels, int n_rows, int step,
                           int cell_frames, float scale, float *cells) {
    const int n_full = n_mels / LANES * LANES;
    for (int row = 0; row < n_rows; row++, frames += step, cells += n_mels) {
        for (int f = 0; f < n_full; f += LANES) {
            vf total = v_load(frames[0] + f);
            for (int t = 1; t < cell_frames; t++) total += v_load(frames[t] + f);
            v_store(cells + f, total * scale);
        }
        if (n_full == n_mels) continue;
        vf total = V_ZERO;
        for (int t = 0; t < cell_frames; t++)
            total += v_load_n(frames[t] + n_full, n_mels - n_full);
        v_store(cells + n_full, total * scale);
    }
}

static void compute_cells(const float *const *frames, int n_mels, int n_rows, int step,
                          int cell_frames, int cell_bands, float *cells) {
    const float scale = 1.0f / (cell_frames * cell_bands);
#define AVERAGE_FRAMES(n) average_frames(frames, n_mels, n_rows, step, n, scale, cells)
    switch (cell_frames) { /* constant trip counts allow unrolling */
    case 1: AVERAGE_FRAMES(1); break;
    case 3: AVERAGE_FRAMES(3); break;
    case 8: AVERAGE_FRAMES(8); break;
    case 12: AVERAGE_FRAMES(12); break;
    default: AVERAGE_FRAMES(cell_frames);
    }
    if (cell_bands == 2)
        for (int i = 0; i < n_rows * n_mels / 2; i += LANES) {
            vf a = v_load(cells + 2 * i), b = v_load(cells + 2 * i + LANES);
#define EVEN(i, w) 2 * (i)
#define ODD(i, w) 2 * (i) + 1
            v_store(cells + i,
                    SHUFFLE(a, b, MAP_LANES(EVEN, 0)) + SHUFFLE(a, b, MAP_LANES(ODD, 0)));
        }
}

/* Cell offsets of a bank's taps and filter positions, the same for every block. With int8 weights
 * an entry represents two, and `disabled_mask` suppresses a second position outside the zone. */
typedef struct {
    int step, n_rows, n_cells, n_taps, n_positions;
    int *taps, *positions, *disabled_mask, *zone_ends, *zone_sizes;
} bank_layout;

static void compute_layout(const aed_bank_shape *bank, int block_frames, int n_mels,
                           int taps_per_word, bank_layout *layout) {
    const int width = n_mels / bank->cell_bands, n_bands = width - bank->n_bands + 1;
    layout->step = MIN(bank->cell_frames, bank->stride);
    layout->n_rows =
        (block_frames - bank->stride + (bank->n_times - 1) * bank->cell_frames) / layout->step + 1;
    layout->n_cells = layout->n_rows * width, layout->n_taps = layout->n_positions = 0;
    for (int t = 0; t < bank->n_times; t++)
        for (int f = 0; f < bank->n_bands; f += taps_per_word)
            layout->taps[layout->n_taps++] = t * (bank->cell_frames / layout->step) * width + f;
    for (int z = 0; z < bank->n_zones; z++) {
        const int from = z * n_bands / bank->n_zones, to = (z + 1) * n_bands / bank->n_zones;
        layout->zone_sizes[z] = 0;
        for (int t = 0; t < block_frames; t += bank->stride)
            for (int f = from + (from + t / bank->stride) % 2; f < to; f += 2 * taps_per_word) {
                const int has_second = taps_per_word == 2 && f + 2 < to;
                layout->disabled_mask[layout->n_positions] = has_second ? 0 : MAX_THRESHOLD << 16;
                layout->positions[layout->n_positions++] = t / layout->step * width + f;
                layout->zone_sizes[z] += 1 + has_second;
            }
        layout->zone_ends[z] = layout->n_positions;
    }
    for (int p = layout->n_positions; p < layout->n_positions + GROUP_POSITIONS; p++)
        layout->positions[p] = layout->disabled_mask[p] = 0;
}

/* Compute the responses at TILE_POSITIONS positions, and their absolute sums. */
INLINE void filter_tile(const float *cells, const int *positions, const int *taps, int n_taps,
                        const vf *weights, vf responses[][FILTER_VECTORS], vf *abs_sums) {
    const float *origins[TILE_POSITIONS];
    UNROLL for (int p = 0; p < TILE_POSITIONS; p++) {
        origins[p] = cells + positions[p];
        HIDE_FROM_OPTIMIZER(origins[p]);
    }
    for (int v = 0; v < FILTER_VECTORS; v += 2) {
        vf low[TILE_POSITIONS] = {0}, high[TILE_POSITIONS] = {0};
        const vf *w = weights + v;
        for (int t = 0; t < n_taps; t++, w += FILTER_VECTORS) {
            int64_t tap = taps[t];
            UNROLL for (int p = 0; p < TILE_POSITIONS; p++) {
                low[p] += w[0] * origins[p][tap];
                high[p] += w[1] * origins[p][tap];
            }
        }
        UNROLL for (int p = 0; p < TILE_POSITIONS; p++) {
            responses[p][v] = low[p], responses[p][v + 1] = high[p];
            vf abs_sum = v_abs(low[p]) + v_abs(high[p]);
            if (v) abs_sum += abs_sums[p];
            abs_sums[p] = abs_sum;
        }
    }
}

static void filter_zone(const float *cells, const int *positions, int n_positions,
                        const bank_layout *layout, const vf *weights, float inhibition,
                        float *out) {
    vf positive_energy[FILTER_VECTORS] = {0}, negative_energy[FILTER_VECTORS] = {0};
    for (int first = 0; first < n_positions; first += GROUP_POSITIONS) {
        const int n = MIN(GROUP_POSITIONS, n_positions - first);
        vf responses[GROUP_POSITIONS][FILTER_VECTORS], abs_sums[GROUP_POSITIONS];
        float thresholds[GROUP_POSITIONS];
        for (int p = 0; p < GROUP_POSITIONS; p += TILE_POSITIONS)
            if (p < n)
                filter_tile(cells, positions + first + p, layout->taps, layout->n_taps, weights,
                            responses + p, abs_sums + p);
            else
                UNROLL for (int i = 0; i < TILE_POSITIONS; i++) abs_sums[p + i] = V_ZERO;
        UNROLL for (int p = 0; p < GROUP_POSITIONS; p += LANES)
            v_store(thresholds + p, v_sum_rows(abs_sums + p) * (inhibition / AED_N_FILTERS));
        for (int p = 0; p < n; p++) {
            vf threshold = v_splat(thresholds[p]);
            UNROLL for (int v = 0; v < FILTER_VECTORS; v++) {
                vf positive = v_max(responses[p][v] - threshold, V_ZERO);
                vf negative = v_min(responses[p][v] + threshold, V_ZERO);
                positive_energy[v] += positive * positive,
                    negative_energy[v] += negative * negative;
            }
        }
    }
    UNROLL for (int v = 0; v < FILTER_VECTORS; v++) {
        v_store(out + v * LANES, positive_energy[v] * (1.0f / n_positions));
        v_store(out + AED_N_FILTERS + v * LANES, negative_energy[v] * (1.0f / n_positions));
    }
}

/* Return the quantisation step. Both arrays need 4 * LANES elements of padding. */
static float quantize_cells(float *restrict cells, int n, uint8_t *restrict bytes) {
    vf minimum[4], maximum[4];
    const vf first = v_splat(cells[0]);
    UNROLL for (int v = 0; v < 4; v++)
        v_store(cells + n + v * LANES, minimum[v] = maximum[v] = first);
    n = ROUND_UP(n, 4 * LANES);
    for (int i = 0; i < n; i += 4 * LANES) {
        UNROLL for (int v = 0; v < 4; v++) {
            const vf x = v_load(cells + i + v * LANES);
            minimum[v] = v_min(minimum[v], x), maximum[v] = v_max(maximum[v], x);
        }
    }
    const float low =
        -v_reduce_max(-v_min(v_min(minimum[0], minimum[1]), v_min(minimum[2], minimum[3])));
    const float high =
        v_reduce_max(v_max(v_max(maximum[0], maximum[1]), v_max(maximum[2], maximum[3])));
    const float scale = 255 / MAX(high - low, MIN_CELL_RANGE);
    for (int i = 0; i < n; i++) bytes[i] = (int)((cells[i] - low) * scale + 0.5f);
    return 1 / scale;
}

/* Compute the responses at PAIR_BATCH_SIZE pairs of positions, and their absolute sums. */
INLINE void filter_quantized_pairs(const uint8_t *bytes, const int *positions, const int *taps,
                                   int n_taps, const vu *weights, vs responses[][FILTER_VECTORS],
                                   vu *abs_sums) {
    const uint8_t *origins[PAIR_BATCH_SIZE];
    vs sums[PAIR_BATCH_SIZE][FILTER_VECTORS];
    UNROLL for (int p = 0; p < PAIR_BATCH_SIZE; p++) {
        origins[p] = bytes + positions[p];
        HIDE_FROM_OPTIMIZER(origins[p]);
        UNROLL for (int v = 0; v < FILTER_VECTORS; v++)
            sums[p][v] = (vs){0} + (1 << DROPPED_BITS) / 2;
    }
    for (const int *tap = taps; tap < taps + n_taps; tap++, weights += FILTER_VECTORS) {
        vu cells[PAIR_BATCH_SIZE];
        UNROLL for (int p = 0; p < PAIR_BATCH_SIZE; p++)
            cells[p] = v_splat_bytes(origins[p] + *tap);
        UNROLL for (int v = 0; v < FILTER_VECTORS; v++) {
            vu weight = weights[v];
            PIN_TO_REGISTER(weight);
            UNROLL for (int p = 0; p < PAIR_BATCH_SIZE; p++)
                sums[p][v] += v_madd_u8_i8(cells[p], weight);
        }
    }
    UNROLL for (int p = 0; p < PAIR_BATCH_SIZE; p++) {
        vs abs_sum = {0};
        UNROLL for (int v = 0; v < FILTER_VECTORS; v++)
            abs_sum += v_abs_i16(responses[p][v] = sums[p][v] >> DROPPED_BITS);
        abs_sums[p] = (vu)abs_sum;
    }
}

/* Convert two 16-bit absolute sums per lane to two 16-bit inhibition thresholds. */
INLINE vi compute_thresholds(vu abs_sums, float inhibition) {
    vi halves[2] = {(vi)(abs_sums & 0xffff), (vi)(abs_sums >> 16)};
    UNROLL for (int h = 0; h < 2; h++) {
        vf threshold = __builtin_convertvector(halves[h], vf) * (inhibition / AED_N_FILTERS) + 0.5f;
        halves[h] = __builtin_convertvector(v_min(threshold, v_splat(MAX_THRESHOLD)), vi);
    }
    return halves[0] | halves[1] << 16;
}

static void filter_quantized_cells(const uint8_t *bytes, const bank_layout *layout,
                                   const vu *weights, float inhibition,
                                   vs responses[][FILTER_VECTORS], vi *thresholds) {
    vu abs_sums[LANES];
    for (int first = 0; first < layout->n_positions; first += LANES) {
        for (int p = 0; p < MIN(LANES, layout->n_positions - first); p += PAIR_BATCH_SIZE)
            filter_quantized_pairs(bytes, layout->positions + first + p, layout->taps,
                                   layout->n_taps, weights, responses + first + p, abs_sums + p);
        vu sums[LANES];
        UNROLL for (int p = 0; p < LANES; p++)
            sums[p] = first + p < layout->n_positions ? abs_sums[p] : (vu){0};
        const vi disabled_mask = (vi)v_load((const float *)(layout->disabled_mask + first));
        *thresholds++ = compute_thresholds(v_sum_rows_u32(sums), inhibition) | disabled_mask;
    }
}

static void sum_squares(vs responses[][FILTER_VECTORS], const uint32_t *thresholds, int from,
                        int to, float scale, float *out) {
    for (int first = from; first < to; first += MAX_PAIRS_PER_SUM) {
        vi positive_energy[FILTER_VECTORS] = {0}, negative_energy[FILTER_VECTORS] = {0};
        for (int p = first; p < MIN(to, first + MAX_PAIRS_PER_SUM); p++) {
            const vs threshold = (vs)v_splat_bytes(thresholds + p), zero = {0};
            UNROLL for (int v = 0; v < FILTER_VECTORS; v++) {
                const vs positive = v_max_i16(responses[p][v] - threshold, zero);
                const vs negative = v_min_i16(responses[p][v] + threshold, zero);
                positive_energy[v] += v_madd_i16(positive, positive),
                    negative_energy[v] += v_madd_i16(negative, negative);
            }
        }
        UNROLL for (int v = 0; v < 2 * FILTER_VECTORS; v++) {
            const vf sum = __builtin_convertvector(
                v < FILTER_VECTORS ? positive_energy[v] : negative_energy[v - FILTER_VECTORS], vf);
            v_store(out + v * LANES,
                    first == from ? sum * scale : v_load(out + v * LANES) + sum * scale);
        }
    }
}

static void compute_band_statistics(const float *cells, int block_frames, int n_pairs, float *out) {
    for (int f = 0; f < n_pairs; f += LANES) {
        int n = MIN(LANES, n_pairs - f);
        vf total = V_ZERO, squares = V_ZERO, maximum = V_ZERO;
        for (int t = 0; t < block_frames; t++) {
            vf x = v_load(cells + t * n_pairs + f);
            total += x, squares += x * x, maximum = v_max(maximum, x);
        }
        v_store_n(out + f, total / (float)block_frames, n);
        v_store_n(out + n_pairs + f, squares / (float)block_frames, n);
        v_store_n(out + 2 * n_pairs + f, maximum, n);
    }
}

/* Scratch memory, sized for the largest bank. */
typedef struct {
    vf *weights;
    vs (*responses)[FILTER_VECTORS];
    vi *thresholds;
    float *cells;
    uint8_t *bytes;
    bank_layout layout;
} workspace;

/* The workspace is one allocation, owned by `weights`, which is NULL on failure. */
static workspace allocate_workspace(const aed_filters *filters, int block_width) {
    size_t n_taps = 0;
    for (const aed_bank_shape *bank = filters->banks; bank < filters->banks + filters->n_banks;
         bank++)
        n_taps = MAX(n_taps, (size_t)bank->n_times * bank->n_bands);
    const size_t position_vectors = CEIL_DIV(block_width / 2 + GROUP_POSITIONS, LANES);
    const size_t cell_vectors = 6 * position_vectors + 4;
    const size_t n = (n_taps + position_vectors * LANES) * FILTER_VECTORS + 5 * position_vectors +
                     2 * cell_vectors + n_taps;
    workspace scratch = {.weights = v_alloc(n)};
    if (!scratch.weights) return scratch;
    vf *next = scratch.weights + n_taps * FILTER_VECTORS;
#define RESERVE(count) (void *)((next += (count)) - (count))
    scratch.responses = RESERVE(position_vectors * LANES * FILTER_VECTORS),
    scratch.thresholds = RESERVE(position_vectors);
    scratch.cells = memset(RESERVE(cell_vectors), 0, cell_vectors * sizeof(vf)),
    scratch.bytes = RESERVE(cell_vectors);
    scratch.layout.positions = RESERVE(position_vectors),
    scratch.layout.disabled_mask = RESERVE(position_vectors);
    scratch.layout.zone_ends = RESERVE(position_vectors),
    scratch.layout.zone_sizes = RESERVE(position_vectors);
    scratch.layout.taps = (int *)next;
    return scratch;
}

/* Compute one bank's zones for the block in scratch->cells. */
static void filter_block(const workspace *scratch, int n_zones, const float *weight_scale,
                         float inhibition, float *out) {
    const bank_layout *layout = &scratch->layout;
    float response_scale = 0; /* value of a quantised response of 1 */
    if (weight_scale) {
        response_scale = quantize_cells(scratch->cells, layout->n_cells, scratch->bytes) *
                         *weight_scale * (1 << DROPPED_BITS);
        filter_quantized_cells(scratch->bytes, layout, (vu *)scratch->weights, inhibition,
                               scratch->responses, scratch->thresholds);
    }
    for (int z = 0, from = 0; z < n_zones; from = layout->zone_ends[z++], out += ZONE_WIDTH)
        if (weight_scale)
            sum_squares(scratch->responses, (uint32_t *)scratch->thresholds, from,
                        layout->zone_ends[z],
                        response_scale * response_scale / layout->zone_sizes[z], out);
        else
            filter_zone(scratch->cells, layout->positions + from, layout->zone_sizes[z], layout,
                        scratch->weights, inhibition, out);
}

static void filter_batch(aed_matrix blocks, int block_frames, int64_t first,
                         const aed_filters *filters, workspace *scratch, aed_matrix out) {
    const int n_mels = blocks.width / block_frames;
    const float *weights = filters->weights;
    bank_layout *layout = &scratch->layout;
    int64_t column = 0;
    const float *frames[BLOCK_BATCH_SIZE][3 * AED_BLOCK_FRAMES];
    for (int b = 0; b < out.n_rows; b++)
        get_context_frames(blocks, block_frames, n_mels, first + b, frames[b]);
    for (int k = 0; k < filters->n_banks; k++) {
        const aed_bank_shape *bank = filters->banks + k;
        const float *weight_scale = filters->weight_scales ? filters->weight_scales + k : NULL;
        compute_layout(bank, block_frames, n_mels, weight_scale ? 2 : 1, layout);
        memcpy(scratch->weights, weights, layout->n_taps * AED_N_FILTERS * sizeof(float));
        for (int b = 0; b < out.n_rows; b++) {
            /* Each bank prefetches a part of the next batch. */
            for (int offset = 16 * k; offset < blocks.width; offset += 16 * filters->n_banks)
                v_prefetch(frames[b][block_frames],
                           (BLOCK_BATCH_SIZE * blocks.pitch + offset) * sizeof(float));
            compute_cells(frames[b] + block_frames - bank->n_times / 2 * bank->cell_frames, n_mels,
                          layout->n_rows, layout->step, bank->cell_frames, bank->cell_bands,
                          scratch->cells);
            filter_block(scratch, bank->n_zones, weight_scale, filters->inhibition,
                         out.values + b * out.pitch + column);
        }
        weights += layout->n_taps * AED_N_FILTERS, column += bank->n_zones * ZONE_WIDTH;
    }
    for (int b = 0; column < out.width && b < out.n_rows; b++) {
        compute_cells(frames[b] + block_frames, block_frames * n_mels, 1, 1, 1, 2, scratch->cells);
        compute_band_statistics(scratch->cells, block_frames, n_mels / 2,
                                out.values + b * out.pitch + column);
    }
}

static int compute_responses(aed_matrix blocks, int block_frames, int64_t first,
                             const aed_filters *filters, aed_matrix out) {
    workspace scratch = allocate_workspace(filters, blocks.width);
    if (!scratch.weights) return AED_NO_MEMORY;
    uint64_t fp_mode = v_flush_subnormals();
    /* A batch of blocks stays in the L2 cache, while one bank at a time is in L1. */
    for (int64_t batch = 0; batch < out.n_rows; batch += BLOCK_BATCH_SIZE) {
        aed_matrix batch_out = out;
        batch_out.values += batch * out.pitch,
            batch_out.n_rows = MIN(BLOCK_BATCH_SIZE, out.n_rows - batch);
        filter_batch(blocks, block_frames, first + batch, filters, &scratch, batch_out);
    }
    v_restore_mode(fp_mode);
    v_free(scratch.weights);
    return AED_OK;
}

const aed_response_kernels AED_TIERED(aed_response_kernels) = {compute_responses};
