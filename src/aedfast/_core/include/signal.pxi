# Conversion of an array of mono samples to an aed_signal.

from cpython.buffer cimport PyBUF_FORMAT
from libc.string cimport strlen


cdef extern from "signal_type.h":
    ctypedef struct aed_signal:
        const void *samples
        int64_t n_samples
        int sample_bytes


cdef aed_signal get_signal(samples) except *:
    """Return a view of a C-contiguous float32 or int16 array, which the caller keeps alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(samples, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef aed_signal signal = aed_signal(view.buf, view.len // view.itemsize, view.itemsize)
    cdef bint is_valid = view.ndim == 1 and view.format[strlen(view.format) - 1] in b"fh"
    PyBuffer_Release(&view)
    if not is_valid:
        raise ValueError(f"samples must be a 1-D float32 or int16 array, got {samples!r}")
    return signal
