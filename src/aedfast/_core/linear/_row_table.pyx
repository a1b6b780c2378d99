"""Bindings for row_table.h, which documents the layouts."""

include "binding.pxi"
include "bags.pxi"

from cython cimport floating


cdef extern from "linear/row_table.h" nogil:
    ctypedef struct aed_row_table_kernels:
        int score_rows(...) nogil
        void add_rows(...) nogil
        int add_outer_products(...) nogil

    const aed_row_table_kernels *select_aed_row_table_kernels(int)


cdef const aed_row_table_kernels *kernels = select_aed_row_table_kernels(TIER)


cdef class RowTable:
    """A table of pointers to the rows of some bags. The bags are not copied."""

    cdef const float **rows
    cdef Py_ssize_t n_rows
    cdef readonly int n_features
    cdef BagPointers bags

    def __init__(self, bags, int n_features):
        cdef Py_ssize_t bag, row, index = 0
        cdef BagPointers pointers = BagPointers(bags, n_features)
        self.allocate_table(pointers, pointers.n_rows, n_features)
        for bag in range(pointers.n_bags):
            for row in range(pointers.sizes[bag]):
                self.rows[index] = pointers.rows[bag] + row * n_features
                index += 1

    cdef int allocate_table(self, BagPointers bags, Py_ssize_t n_rows, int n_features) except -1:
        if self.rows != NULL:
            raise ValueError("the row table is already initialised")
        self.rows = <const float **> PyMem_Malloc(n_rows * sizeof(float *))
        if self.rows == NULL:
            raise MemoryError
        self.bags, self.n_rows, self.n_features = bags, n_rows, n_features
        return 0

    def __dealloc__(self):
        PyMem_Free(self.rows)

    def __len__(self):
        return self.n_rows

    def take(self, const int64_t[::1] indices):
        cdef Py_ssize_t i
        cdef RowTable subset = RowTable.__new__(RowTable)
        subset.allocate_table(self.bags, indices.shape[0], self.n_features)
        for i in range(indices.shape[0]):
            check_range("indices[i]", indices[i], 0, self.n_rows - 1)
            subset.rows[i] = self.rows[indices[i]]
        return subset

    def copy_to(self, floating[:, :] out):
        cdef Py_ssize_t i, d
        check_shape("out", out.shape, self.n_rows, self.n_features)
        with nogil:
            for i in range(self.n_rows):
                for d in range(self.n_features):
                    out[i, d] = self.rows[i][d]

    def score_rows(self, const double[::1] weights, floating[::1] out, int n_threads):
        cdef double *out64 = NULL
        cdef float *out32 = NULL
        check_equal("len(weights)", weights.shape[0], self.n_features + 1)
        check_equal("len(out)", out.shape[0], self.n_rows)
        if floating is double:
            out64 = &out[0]
        else:
            out32 = &out[0]
        with nogil:
            check_status(kernels.score_rows(
                self.rows, self.n_rows, self.n_features, &weights[0], out64, out32, n_threads
            ))

    def add_rows(self, const double[::1] factors, double[::1] out, int n_threads):
        check_equal("len(factors)", factors.shape[0], self.n_rows)
        check_equal("len(out)", out.shape[0], self.n_features + 1)
        with nogil:
            kernels.add_rows(
                self.rows, self.n_rows, self.n_features, &factors[0], &out[0], n_threads
            )

    def add_outer_products(self, const float[::1] factors, double[:, ::1] out, int n_threads):
        check_equal("len(factors)", factors.shape[0], self.n_rows)
        check_shape("out", out.shape, self.n_features + 1, self.n_features + 1)
        with nogil:
            check_status(kernels.add_outer_products(
                self.rows, self.n_rows, self.n_features, &factors[0], &out[0, 0], n_threads
            ))


def find_unconverted_bags(list bags, Py_ssize_t n_features):
    """Return the indices of the bags that need conversion before a kernel can read them.

    In Python, this check would take longer than scoring the bags.
    """
    cdef const float *start
    return [
        i
        for i, bag in enumerate(bags)
        if type(bag) is not NDARRAY or not get_row_pointer(bag, n_features, &start)
    ]
