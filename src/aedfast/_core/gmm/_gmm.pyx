"""Bindings for gmm.h, which documents the layouts."""

include "binding.pxi"
include "bags.pxi"

from libc.math cimport M_PI, log, log2, rint, sqrt

import numpy as np


cdef extern from "gmm/gmm.h" nogil:
    enum:
        AED_GROUP_SIZE
        AED_SCALE
        AED_SHIFT
        AED_ORIGIN
        AED_MEAN
        AED_VARIANCE
        AED_INVERSE_STD
        AED_N_PARAMETERS

    ctypedef struct aed_gmm:
        int n_components, n_features
        float log_offset
        const float *center
        const float *table
        const float *log_priors
        const float *weights
        const float *parameters

    ctypedef struct aed_encoding:
        int adapt, weights, variances, whiten, improved
        float relevance

    ctypedef struct aed_gmm_kernels:
        int score_rows(...) nogil
        int compute_soft_counts(...) nogil
        int accumulate_statistics(...) nogil
        int encode_statistics(...) nogil
        int encode_bags(...) nogil
        int select_seeds(...) nogil

    const aed_gmm_kernels *select_aed_gmm_kernels(int)
    int64_t aed_pad_length(int64_t)
    int64_t aed_get_statistics_size(const aed_gmm *)
    int64_t aed_get_vector_size(const aed_gmm *, const aed_encoding *)


GROUP_SIZE = AED_GROUP_SIZE
PAD = AED_PAD

cdef const aed_gmm_kernels *kernels = select_aed_gmm_kernels(TIER)


cdef aed_encoding convert_encoding(options):
    return aed_encoding(
        bool(options.adapt), bool(options.weights), bool(options.variances), bool(options.whiten),
        bool(options.improved), options.relevance,
    )


cdef class Kernels:
    """The GMM kernels, bound to the tables of one mixture."""

    cdef aed_gmm gmm
    cdef tuple references
    cdef readonly int64_t statistics_size

    def __cinit__(
        self,
        const double[:] weights,
        const double[:, :] means,
        const double[:, :] variances,
        const float[:] center,
    ):
        """Build the tables. For small inputs, NumPy would take longer than an EM step."""
        cdef int k, d, n_components = means.shape[0], n_features = means.shape[1]
        check_range("means.shape[0]", n_components, 1)
        check_range("means.shape[1]", n_features, 1)
        check_equal("len(center)", center.shape[0], n_features)
        check_equal("len(weights)", weights.shape[0], n_components)
        check_shape("variances", variances.shape, n_components, n_features)
        cdef int64_t width = aed_pad_length(n_features)
        cdef int64_t n_groups = (n_components - 1) // AED_GROUP_SIZE + 1
        cdef float[::1] padded_center = np.zeros(width, "f")
        cdef float[::1] float_weights = np.empty(n_components, "f")
        cdef float[::1] log_priors = np.full(n_groups * AED_GROUP_SIZE, -np.inf, "f")
        cdef float[:, :, :, ::1] table = np.zeros((n_groups, n_features, 2, AED_GROUP_SIZE), "f")
        cdef float[:, :, ::1] parameters = np.zeros((n_components, AED_N_PARAMETERS, width), "f")
        cdef double[::1] log_peaks = np.empty(n_components)
        cdef double offset, inverse_std, log_offset = -n_features / log(2) / 4
        cdef float scale
        padded_center[:n_features] = center
        for k in range(n_components):
            float_weights[k], log_peaks[k] = weights[k], log2(weights[k])
            for d in range(n_features):
                offset, inverse_std = means[k, d] - center[d], 1 / sqrt(variances[k, d])
                scale = inverse_std * sqrt(0.5 / log(2))
                parameters[k, AED_SCALE, d] = scale
                parameters[k, AED_SHIFT, d] = offset * scale
                table[k // AED_GROUP_SIZE, d, 0, k % AED_GROUP_SIZE] = scale
                table[k // AED_GROUP_SIZE, d, 1, k % AED_GROUP_SIZE] = parameters[k, AED_SHIFT, d]
                parameters[k, AED_ORIGIN, d] = offset
                parameters[k, AED_MEAN, d] = means[k, d]
                parameters[k, AED_VARIANCE, d] = variances[k, d]
                parameters[k, AED_INVERSE_STD, d] = inverse_std
                log_peaks[k] -= log2(2 * M_PI * variances[k, d]) / 2
            log_offset += weights[k] * log_peaks[k]
        log_offset = rint(log_offset)
        for k in range(n_components):
            log_priors[k] = log_peaks[k] - log_offset
        self.references = (padded_center, table, log_priors, float_weights, parameters)
        self.gmm = aed_gmm(
            n_components, n_features, log_offset, &padded_center[0], &table[0, 0, 0, 0],
            &log_priors[0], &float_weights[0], &parameters[0, 0, 0],
        )
        self.statistics_size = aed_get_statistics_size(&self.gmm)

    def get_vector_size(self, options):
        cdef aed_encoding encoding = convert_encoding(options)
        return aed_get_vector_size(&self.gmm, &encoding)

    def score_rows(
        self,
        const float[:, ::1] rows,
        float[::1] log_likelihood,
        float[:, ::1] posteriors,
        int64_t[::1] labels,
        int n_threads,
    ):
        cdef float *log_likelihood_data = NULL
        cdef float *posterior_data = NULL
        cdef int64_t *label_data = NULL
        check_equal("rows.shape[1]", rows.shape[1], self.gmm.n_features)
        if log_likelihood is not None:
            check_equal("len(log_likelihood)", log_likelihood.shape[0], rows.shape[0])
            log_likelihood_data = &log_likelihood[0]
        if posteriors is not None:
            check_shape("posteriors", posteriors.shape, rows.shape[0], self.gmm.n_components)
            posterior_data = &posteriors[0, 0]
        if labels is not None:
            check_equal("len(labels)", labels.shape[0], rows.shape[0])
            label_data = &labels[0]
        with nogil:
            check_status(kernels.score_rows(
                &self.gmm, &rows[0, 0], rows.shape[0], log_likelihood_data, posterior_data,
                label_data, n_threads
            ))

    def compute_soft_counts(
        self, clips, int64_t length, int64_t hop, const int64_t[::1] n_segments, float[:, ::1] out,
        int n_threads,
    ):
        cdef BagPointers pointers = BagPointers(clips, self.gmm.n_features)
        cdef int64_t i, n_written = 0
        check_equal("len(n_segments)", n_segments.shape[0], pointers.n_bags)
        check_equal("out.shape[1]", out.shape[1], self.gmm.n_components)
        check_range("length", length, 1)
        check_range("hop", hop, 1)
        with nogil:
            for i in range(pointers.n_bags):
                check_range("n_segments[i]", n_segments[i], 1, (pointers.sizes[i] - 1) // hop + 1)
                check_range("len(out)", out.shape[0], n_written + n_segments[i])
                check_status(kernels.compute_soft_counts(
                    &self.gmm, pointers.rows[i], pointers.sizes[i], length, hop, n_segments[i],
                    &out[n_written, 0], n_threads,
                ))
                n_written += n_segments[i]

    def accumulate_statistics(
        self, const float[:, ::1] rows, float min_posterior, double[::1] statistics, int n_threads
    ):
        check_equal("rows.shape[1]", rows.shape[1], self.gmm.n_features)
        check_equal("len(statistics)", statistics.shape[0], self.statistics_size)
        with nogil:
            check_status(kernels.accumulate_statistics(
                &self.gmm, &rows[0, 0], rows.shape[0], min_posterior, &statistics[0], n_threads
            ))

    def encode_statistics(self, options, float[::1] statistics, int64_t n_rows, float[::1] out):
        cdef aed_encoding encoding = convert_encoding(options)
        check_equal("len(statistics)", statistics.shape[0], self.statistics_size)
        check_range("n_rows", n_rows, 1)
        check_equal("len(out)", out.shape[0], aed_get_vector_size(&self.gmm, &encoding))
        check_status(
            kernels.encode_statistics(&self.gmm, &encoding, &statistics[0], n_rows, &out[0])
        )

    def encode_bags(self, options, bags, float min_posterior, float[:, ::1] out, int n_threads):
        cdef aed_encoding encoding = convert_encoding(options)
        cdef BagPointers pointers = BagPointers(bags, self.gmm.n_features)
        check_shape("out", out.shape, pointers.n_bags, aed_get_vector_size(&self.gmm, &encoding))
        with nogil:
            check_status(kernels.encode_bags(
                &self.gmm, &encoding, pointers.rows, pointers.sizes, pointers.n_bags, min_posterior,
                &out[0, 0], n_threads,
            ))


def select_seeds(
    const float[:, ::1] rows, const double[:, ::1] uniforms, int64_t[::1] seed_indices
):
    check_range("len(rows)", rows.shape[0], 1)
    check_shape("uniforms", uniforms.shape, seed_indices.shape[0], AED_GROUP_SIZE)
    with nogil:
        check_status(kernels.select_seeds(
            &rows[0, 0], rows.shape[0], rows.shape[1], seed_indices.shape[0], &uniforms[0, 0],
            &seed_indices[0]
        ))
