# Conversion of a list of bags to row pointers and row counts.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

import numpy as np


cdef object NDARRAY = np.ndarray, FLOAT32 = np.dtype(np.float32)


cdef int64_t get_row_pointer(bag, Py_ssize_t n_features, const float **start) except -1:
    """Set ``start`` and return the row count of ``bag``.

    Return 0 unless it is an aligned, C-contiguous float32 matrix with ``n_features`` columns.
    """
    cdef Py_buffer view
    if not PyObject_TypeCheck(bag, <PyTypeObject *> NDARRAY):
        return 0
    dtype = bag.dtype
    if dtype is not FLOAT32 and dtype != FLOAT32:
        return 0
    PyObject_GetBuffer(bag, &view, PyBUF_STRIDES)
    cdef bint is_valid = (
        view.ndim == 2 and view.shape[1] == n_features and <size_t> view.buf % 4 == 0
        and PyBuffer_IsContiguous(&view, b"C")
    )
    cdef int64_t n_rows = view.shape[0] if is_valid else 0
    start[0] = <const float *> view.buf
    PyBuffer_Release(&view)
    return n_rows


cdef class BagPointers:
    """A pointer to the first row of every bag, and its row count. The bags are not copied."""

    cdef const float **rows
    cdef int64_t *sizes
    cdef int64_t n_bags, n_rows
    cdef tuple references

    def __cinit__(self, bags, Py_ssize_t n_features):
        cdef Py_ssize_t i
        self.references = tuple(bags)
        self.n_bags = len(self.references)
        self.rows = <const float **> PyMem_Malloc(self.n_bags * sizeof(float *))
        self.sizes = <int64_t *> PyMem_Malloc(self.n_bags * sizeof(int64_t))
        if self.rows == NULL or self.sizes == NULL:
            raise MemoryError
        for i in range(self.n_bags):
            self.sizes[i] = get_row_pointer(self.references[i], n_features, self.rows + i)
            self.n_rows += self.sizes[i]
            if self.sizes[i] == 0:
                raise ValueError(
                    f"bags[{i}] must be a non-empty, aligned, C-contiguous float32 matrix with "
                    f"{n_features} columns, got {self.references[i]!r}"
                )

    def __dealloc__(self):
        PyMem_Free(self.rows)
        PyMem_Free(self.sizes)
