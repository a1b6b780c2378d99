"""The selected SIMD tier, the OpenMP thread count, and peak-throughput microbenchmarks."""

import os

from libc.stdint cimport int64_t
from libc.stdlib cimport getenv, strtol


cdef extern from "peak.h" nogil:
    ctypedef struct aed_peak_kernels:
        double multiply_add(int64_t, int) nogil
        double sum_values(const float *, int64_t, int) nogil

    const aed_peak_kernels *select_aed_peak_kernels(int)
    int aed_detect_best_tier()
    int aed_get_openmp_threads()


TIERS = ("baseline", "avx2", "avx512")
BEST_TIER = aed_detect_best_tier()

_requested_tier = os.environ.get("AEDFAST_SIMD", "").lower() or TIERS[BEST_TIER]
if _requested_tier not in TIERS:
    raise ValueError(f"AEDFAST_SIMD must be one of {', '.join(TIERS)}, got {_requested_tier!r}")
TIER = min(BEST_TIER, TIERS.index(_requested_tier))

cdef const aed_peak_kernels *kernels = select_aed_peak_kernels(TIER)


def get_openmp_threads():
    return aed_get_openmp_threads()


def get_omp_num_threads():
    """Return the first integer in OMP_NUM_THREADS, or 0. ``os.environ`` is slower than getenv."""
    cdef const char *value = getenv("OMP_NUM_THREADS")
    return strtol(value, NULL, 10) if value else 0


def run_multiply_adds(int64_t n_iterations, int n_threads):
    return kernels.multiply_add(n_iterations, n_threads)


def sum_values(const float[::1] values, int n_threads):
    return kernels.sum_values(&values[0], values.shape[0], n_threads)
