#include "peak.h"

#include "simd.h"

#define N_CHAINS 12 /* enough independent sums to hide the latency of two FMA units */

static double multiply_add(int64_t n_iterations, int n_threads) {
    double n_operations = 0;
    (void)n_threads;
#pragma omp parallel num_threads(n_threads) reduction(+ : n_operations)
    {
        vf a = v_splat(1.0f / (n_iterations + 1)), chains[N_CHAINS];
        UNROLL for (int i = 0; i < N_CHAINS; i++) chains[i] = a + (float)i;
        for (int64_t r = 0; r < n_iterations; r++) {
            UNROLL for (int i = 0; i < N_CHAINS; i++) chains[i] = chains[i] * a + a;
        }
        /* The sums are always positive. The test prevents dead-code elimination. */
        UNROLL for (int i = 0; i < N_CHAINS; i++)
            if (v_reduce_sum(chains[i]) > 0) n_operations += 2.0 * LANES * n_iterations;
    }
    return n_operations;
}

static double sum_values(const float *values, int64_t n, int n_threads) {
    const int64_t chunk_size = 1 << 18;
    double total = 0;
    (void)n_threads;
#pragma omp parallel for num_threads(n_threads) reduction(+ : total)
    for (int64_t start = 0; start < n; start += chunk_size) {
        int64_t i = start, stop = MIN(n, start + chunk_size);
        vf sums[4] = {0};
        for (; i + 4 * LANES <= stop; i += 4 * LANES) {
            UNROLL for (int v = 0; v < 4; v++) sums[v] += v_load(values + i + v * LANES);
        }
        total += v_reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
        for (; i < stop; i++) total += values[i];
    }
    return total;
}

const aed_peak_kernels AED_TIERED(aed_peak_kernels) = {multiply_add, sum_values};
