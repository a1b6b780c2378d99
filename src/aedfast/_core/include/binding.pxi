# Declarations shared by all bindings: the SIMD tier, status codes and argument checks.
#
# Bindings declare kernels as f(...). The C compiler checks each call against the header.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport INT64_MAX, int64_t

from aedfast._core._runtime import TIER


cdef extern from "dispatch.h":
    enum:
        AED_NOT_FINITE
        AED_NO_MEMORY
        AED_PAD


cdef inline int check_status(int status) except -1 nogil:
    """Raise for a failed kernel. Callers add the input's location to a FloatingPointError."""
    if status & AED_NO_MEMORY:
        with gil:
            raise MemoryError
    if status & AED_NOT_FINITE:
        with gil:
            raise FloatingPointError
    return 0


# These checks protect the C code's memory accesses. Python validates user input before them.

cdef inline int check_equal(const char *name, int64_t value, int64_t expected) except -1 nogil:
    if value != expected:
        with gil:
            raise ValueError(f"{name.decode()} must be {expected}, got {value}")
    return 0


cdef inline int check_range(
    const char *name, int64_t value, int64_t low, int64_t high=INT64_MAX
) except -1 nogil:
    if not low <= value <= high:
        with gil:
            bound = f"at least {low}" if value < low else f"at most {high}"
            raise ValueError(f"{name.decode()} must be {bound}, got {value}")
    return 0


cdef inline int check_shape(
    const char *name, const Py_ssize_t *shape, int64_t n_rows, int64_t n_columns
) except -1:
    if shape[0] != n_rows or shape[1] != n_columns:
        raise ValueError(
            f"{name.decode()}.shape must be {(n_rows, n_columns)}, got {(shape[0], shape[1])}"
        )
    return 0
