"""Bindings for kernel_machine.h, which documents the layouts."""

include "binding.pxi"

from libc.stdint cimport uint8_t


cdef extern from "linear/kernel_machine.h" nogil:
    enum:
        AED_PANEL_SIZE
        AED_BLOCK_SIZE

    ctypedef struct aed_support_vectors:
        int n_features, n_blocks, degree
        float gamma
        const float *center
        const float *vectors
        const float *offsets

    ctypedef struct aed_coefficients:
        int n_outputs
        const int64_t *starts
        const uint8_t *indices
        const float *values
        const float *biases

    ctypedef struct aed_machine_kernels:
        int compute_scores(...) nogil
        int compute_gram(...) nogil

    const aed_machine_kernels *select_aed_machine_kernels(int)


PANEL_SIZE, BLOCK_SIZE = AED_PANEL_SIZE, AED_BLOCK_SIZE

cdef const aed_machine_kernels *kernels = select_aed_machine_kernels(TIER)


cdef class SupportVectors:
    """The kernel machine, bound to one set of support vectors."""

    cdef aed_support_vectors support
    cdef tuple references

    def __cinit__(
        self,
        const float[::1] center,
        const float[:, :, ::1] vectors,
        const float[::1] offsets,
        int degree,
        float gamma,
    ):
        check_equal("vectors.shape[1]", vectors.shape[1], center.shape[0])
        check_equal("vectors.shape[2]", vectors.shape[2], AED_PANEL_SIZE)
        check_equal("len(offsets)", offsets.shape[0], vectors.shape[0] * AED_PANEL_SIZE)
        check_equal("len(offsets) % BLOCK_SIZE", offsets.shape[0] % AED_BLOCK_SIZE, 0)
        self.references = (center, vectors, offsets)
        self.support = aed_support_vectors(
            center.shape[0], offsets.shape[0] // AED_BLOCK_SIZE, degree, gamma, &center[0],
            &vectors[0, 0, 0], &offsets[0],
        )

    def compute_scores(
        self,
        const int64_t[::1] starts,
        const uint8_t[::1] indices,
        const float[::1] values,
        const float[::1] biases,
        const float[:, ::1] rows,
        float[:, ::1] out,
        int n_threads,
    ):
        cdef aed_coefficients coefficients = aed_coefficients(
            biases.shape[0], &starts[0], &indices[0], &values[0], &biases[0]
        )
        check_equal("rows.shape[1]", rows.shape[1], self.support.n_features)
        check_shape("out", out.shape, rows.shape[0], biases.shape[0])
        check_equal("len(starts)", starts.shape[0], self.support.n_blocks * biases.shape[0] + 1)
        check_equal("len(indices)", indices.shape[0], starts[starts.shape[0] - 1])
        check_equal("len(values)", values.shape[0], indices.shape[0])
        with nogil:
            check_status(kernels.compute_scores(
                &self.support, &coefficients, &rows[0, 0], rows.shape[0], &out[0, 0], n_threads
            ))

    def compute_gram(self, const float[:, ::1] rows, double[:, ::1] out, int n_threads):
        check_shape("rows", rows.shape, out.shape[1], self.support.n_features)
        with nogil:
            check_status(kernels.compute_gram(
                &self.support, out.shape[0], &rows[0, 0], rows.shape[0], &out[0, 0], n_threads
            ))
