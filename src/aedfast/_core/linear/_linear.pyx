"""Bindings for linear.h, which documents the layouts."""

include "binding.pxi"
include "bags.pxi"


cdef extern from "linear/linear.h" nogil:
    ctypedef struct aed_linear_kernels:
        int apply_affine(...) nogil
        void pool_scores(...) nogil

    const aed_linear_kernels *select_aed_linear_kernels(int)
    bint AED_IS_WIDE(int64_t)


cdef const aed_linear_kernels *kernels = select_aed_linear_kernels(TIER)
cdef object empty = np.empty


cdef object allocate_matrix(int64_t n_rows, int n_columns, float **start):
    """Return a float32 matrix and set ``start``. A memoryview's overhead would slow small calls."""
    cdef Py_buffer view
    matrix = empty((n_rows, n_columns), FLOAT32)
    PyObject_GetBuffer(matrix, &view, PyBUF_C_CONTIGUOUS)
    start[0] = <float *> view.buf
    PyBuffer_Release(&view)
    return matrix


cdef class Affine:
    cdef const float[:, ::1] weights
    cdef const float[::1] biases

    def __cinit__(self, weights, biases):
        check_equal("len(biases)", len(biases), len(weights))
        if AED_IS_WIDE(len(weights)):
            weights = np.pad(weights, ((0, -len(weights) % <object> AED_PAD), (0, 0)))
            panels = weights.reshape(len(weights) // AED_PAD, AED_PAD, -1).transpose(0, 2, 1)
            weights = np.ascontiguousarray(panels).reshape(weights.shape)
        self.weights, self.biases = weights, biases

    def score_bags(self, bags, sharpness, int n_threads):
        """Return the scores of every row or, if ``sharpness`` is not None, of every bag."""
        cdef int status, n_features = self.weights.shape[1], n_outputs = self.biases.shape[0]
        cdef BagPointers pointers = BagPointers(bags, n_features)
        cdef bint is_pooled = sharpness is not None
        cdef float pool_sharpness = sharpness if is_pooled else 0
        cdef float *scores
        cdef float *bag_scores = NULL
        rows = allocate_matrix(pointers.n_rows, n_outputs, &scores)
        out = allocate_matrix(pointers.n_bags, n_outputs, &bag_scores) if is_pooled else rows
        with nogil:
            status = kernels.apply_affine(
                pointers.rows, pointers.sizes, pointers.n_rows, n_features, &self.weights[0, 0],
                &self.biases[0], n_outputs, scores, n_threads,
            )
            if is_pooled:
                kernels.pool_scores(
                    scores, pointers.sizes, pointers.n_bags, n_outputs, pool_sharpness, bag_scores,
                    NULL
                )
        check_status(status)
        return out


def pool_scores(
    const float[:, ::1] scores, const int64_t[::1] sizes, float sharpness, float[:, ::1] gradients
):
    cdef int64_t i, n_rows = 0, n_columns = scores.shape[1]
    cdef float *bag_scores
    cdef float *gradient_data = NULL
    for i in range(sizes.shape[0]):
        check_range("sizes[i]", sizes[i], 1)
        n_rows += sizes[i]
    check_equal("len(scores)", scores.shape[0], n_rows)
    if gradients is not None:
        check_shape("gradients", gradients.shape, n_rows, n_columns)
        gradient_data = &gradients[0, 0]
    out = allocate_matrix(sizes.shape[0], n_columns, &bag_scores)
    with nogil:
        kernels.pool_scores(
            &scores[0, 0], &sizes[0], sizes.shape[0], n_columns, sharpness, bag_scores,
            gradient_data
        )
    return out
