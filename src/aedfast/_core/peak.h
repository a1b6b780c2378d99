/* Microbenchmarks of peak arithmetic throughput and memory bandwidth. */
#pragma once

#include "dispatch.h"

typedef struct {
    /* Run only multiply-adds; returns the number of floating-point operations. */
    double (*multiply_add)(int64_t n_iterations, int n_threads);
    /* Read n floats once; returns their sum. */
    double (*sum_values)(const float *values, int64_t n, int n_threads);
} aed_peak_kernels;

AED_DECLARE_TIERS(aed_peak_kernels)
