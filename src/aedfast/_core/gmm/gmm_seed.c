/* Greedy k-means++ (Arthur and Vassilvitskii, 2007). Every iteration samples AED_GROUP_SIZE
 * candidates with probability proportional to the squared distance from the nearest seed, and keeps
 * the one that minimises the total distance. The tile code evaluates the candidates as one group of
 * unit Gaussians. Rows must be centered, and scaled so that squared distances fit in float32. */
#include "gmm_tile.h"

/* Return the first row at which the cumulative sum of `min_distances` exceeds `target`. */
static int64_t sample_row(const vf *min_distances, int64_t n_rows, double target) {
    int64_t row = 0;
    for (float sum;
         row + LANES < n_rows && (sum = v_reduce_sum(min_distances[row / LANES])) <= target;
         row += LANES)
        target -= sum;
    for (const float *distances = (const float *)min_distances;
         row + 1 < n_rows && distances[row] <= target; row++)
        target -= distances[row];
    return row;
}

int AED_TIERED(aed_select_seeds)(const float *rows, int64_t n_rows, int n_features,
                                 int n_components, const double *uniforms, int64_t *seed_indices) {
    const int64_t width = aed_pad_length(n_features), n_tiles = CEIL_DIV(n_rows, TILE_ROWS);
    const int64_t n_vectors = n_tiles * TILE_VECTORS;
    const size_t size =
        n_vectors * (width + 1 + AED_GROUP_SIZE) + width * 2 * AED_GROUP_SIZE / LANES;
    vf *columns = v_alloc(size);
    if (!columns) return AED_NO_MEMORY;
    memset(columns, 0, size * sizeof(vf));
    vf *min_distances = columns + n_vectors * width;
    vf *candidate_distances = min_distances + n_vectors;
    float *table = (float *)(candidate_distances + AED_GROUP_SIZE * n_vectors);
    /* `table` is still all zeros, and serves as the center. */
    for (int64_t i = 0; i < n_tiles; i++)
        pack_rows(rows + i * TILE_ROWS * n_features, MIN(TILE_ROWS, n_rows - i * TILE_ROWS),
                  n_features, table, columns + i * width * TILE_VECTORS);
    for (int64_t row = 0; row < n_rows; row++) ((float *)min_distances)[row] = INFINITY;

    double total = 0;
    for (int k = 0; k < n_components; k++, uniforms += AED_GROUP_SIZE) {
        int64_t candidates[AED_GROUP_SIZE];
        double totals[AED_GROUP_SIZE] = {0};
        for (int c = 0; c < AED_GROUP_SIZE; c++) {
            candidates[c] = total > 0 ? sample_row(min_distances, n_rows, uniforms[c] * total)
                                      : MIN(n_rows - 1, (int64_t)(uniforms[0] * n_rows));
            for (int d = 0; d < n_features; d++) {
                table[2 * AED_GROUP_SIZE * d + c] = 1;
                table[2 * AED_GROUP_SIZE * d + AED_GROUP_SIZE + c] =
                    rows[candidates[c] * n_features + d];
            }
        }
        for (int64_t i = 0; i < n_tiles; i++) {
            vf sums[AED_GROUP_SIZE][TILE_VECTORS] = {0};
            UNROLL for (int c = 0; c < AED_GROUP_SIZE; c += COMPONENT_BATCH_SIZE)
                subtract_squares(columns + i * width * TILE_VECTORS, table + c, n_features,
                                 TILE_VECTORS, 0, NULL, sums + c);
            UNROLL for (int c = 0; c < AED_GROUP_SIZE; c++) {
                vf sum = V_ZERO;
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sum += candidate_distances[c * n_vectors + i * TILE_VECTORS + v] =
                        v_min(min_distances[i * TILE_VECTORS + v], -sums[c][v]);
                totals[c] += v_reduce_sum(sum);
            }
        }
        int best = 0;
        for (int c = 1; c < AED_GROUP_SIZE; c++)
            if (totals[c] < totals[best]) best = c;
        memcpy(min_distances, candidate_distances + best * n_vectors, n_vectors * sizeof(vf));
        seed_indices[k] = candidates[best];
        total = totals[best];
    }
    v_free(columns);
    return AED_OK;
}
