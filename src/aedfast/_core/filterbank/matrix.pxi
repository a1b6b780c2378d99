# Conversion of a memoryview to the aed_matrix of filters.h.

cdef extern from "filterbank/filters.h" nogil:
    enum:
        AED_BLOCK_FRAMES

    ctypedef struct aed_matrix:
        float *values
        int64_t n_rows, width, pitch


cdef aed_matrix get_matrix(const float[:, :] rows) except *:
    """Return a view of ``rows``, which may be a column slice of a wider array."""
    check_equal("column stride in bytes", rows.strides[1], 4)
    check_equal("row stride in bytes % 4", rows.strides[0] % 4, 0)
    return aed_matrix(<float *> &rows[0, 0], rows.shape[0], rows.shape[1], rows.strides[0] // 4)
