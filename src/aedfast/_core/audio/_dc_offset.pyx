"""Streaming DC offset removal, with bitwise identical results for any block size.

The estimate is the median of the means of the latest non-silent cells. The applied offset starts at
zero, and changes only when that median differs from it significantly. A recording without an offset
is therefore neither modified nor copied. Digital silence, at zero or at the offset, is output as
zeros.
"""

include "binding.pxi"
include "signal.pxi"

from libc.math cimport fabs

import numpy as np

ctypedef fused sample:
    short
    float

cdef enum:
    MAX_CELL_SAMPLES = 4096  # keeps the float32 partial sums of int16 samples exact
    N_PARTIAL_SUMS = 32
    WINDOW_CELLS = 32
    INITIAL_CELLS = 4
    SKIPPED_CELLS = 11  # between spot checks, once a whole window agrees with the offset
    MIN_SILENT_RUN = 32  # equal samples
    CLIPPING_STRIDE = 251  # samples; a prime, so that few tones are periodic in it

MAX_BUFFERED_CELLS = INITIAL_CELLS


cdef inline float get_sample_scale(const sample *x) noexcept nogil:
    return 1.0 / 32768 if sample is short else 1.0


cdef void convert_samples(const sample *x, int64_t n, float *out) noexcept nogil:
    cdef int64_t i
    for i in range(n):
        out[i] = x[i] * get_sample_scale(x)


cdef double compute_mean(const sample *x, int n) noexcept nogil:
    cdef float[N_PARTIAL_SUMS] sums
    cdef Py_ssize_t i, j
    cdef double total = 0
    for j in range(N_PARTIAL_SUMS):
        sums[j] = 0
    for i in range(n // N_PARTIAL_SUMS):
        for j in range(N_PARTIAL_SUMS):
            sums[j] += x[i * N_PARTIAL_SUMS + j]
    for j in range(N_PARTIAL_SUMS):
        total += sums[j]
    for i in range(n - n % N_PARTIAL_SUMS, n):
        total += x[i]
    return total * get_sample_scale(x) / n


cdef double compute_range(const sample *x, int n) noexcept nogil:
    cdef sample low = x[0], high = x[0]
    cdef int i
    for i in range(n):
        low, high = min(low, x[i]), max(high, x[i])
    return (<double> high - low) * get_sample_scale(x)


cdef int64_t find_run_end(const sample *x, int64_t index, int64_t stop) noexcept nogil:
    cdef int64_t end = index + 1
    while end < stop and x[end] == x[index]:
        end += 1
    return end


cdef struct Tracker:
    int cell_size, n_filled, n_to_skip, n_agreeing
    int64_t n_means
    double iqr  # interquartile range of the means
    float previous_offset, offset  # the current cell ramps linearly between them
    float run_value  # of the run of equal samples that ends the previous block
    int run_length
    double means[WINDOW_CELLS]
    double sorted_means[WINDOW_CELLS]
    float partial_cell[MAX_CELL_SAMPLES]


cdef int insert_mean(Tracker *t, double mean) noexcept nogil:
    """Insert a cell's mean into the sorted window, and return the window's length."""
    cdef int n = min(t.n_means + 1, WINDOW_CELLS), i = n - 1
    if t.n_means >= WINDOW_CELLS:
        i = 0
        while i < n - 1 and t.sorted_means[i] != t.means[t.n_means % WINDOW_CELLS]:
            i += 1
    while i > 0 and t.sorted_means[i - 1] > mean:
        t.sorted_means[i] = t.sorted_means[i - 1]
        i -= 1
    while i < n - 1 and t.sorted_means[i + 1] < mean:
        t.sorted_means[i] = t.sorted_means[i + 1]
        i += 1
    t.sorted_means[i] = t.means[t.n_means % WINDOW_CELLS] = mean
    t.n_means += 1
    return n


cdef void update_offset(Tracker *t, const sample *x, int length, bint may_update) noexcept nogil:
    cdef float first = x[0] * get_sample_scale(x)
    if length < MIN_SILENT_RUN:
        return
    if find_run_end(x, 0, length) == length:
        if 0 < fabs(first) < 0.99:  # silence equals the offset, but clipping does not
            t.offset = first
        return
    cdef double mean = compute_mean(x, length)
    if t.n_agreeing >= WINDOW_CELLS:
        # Spot checks are not added to the window, since hum can alias to DC at their rate.
        if fabs(mean - t.offset) <= 3 * t.iqr:
            t.n_to_skip = SKIPPED_CELLS
            return
        t.n_agreeing = 0
    cdef int n = insert_mean(t, mean)
    cdef double median = (t.sorted_means[(n - 1) // 2] + t.sorted_means[n // 2]) / 2
    t.iqr = t.sorted_means[n - 1 - n // 4] - t.sorted_means[n // 4]
    t.n_agreeing += 1
    cdef double margin = fabs(median - t.offset) - 1.5 * t.iqr
    # The IQR of a few cells may be small by chance, so the signal's range is a second test.
    if may_update and margin > 0 and margin * 4 * n * n > compute_range(x, length):
        t.offset, t.n_agreeing = median, 0
    elif may_update and t.offset and t.n_means <= WINDOW_CELLS:
        t.offset = median  # an early estimate improves while the window fills


cdef void initialize_offset(Tracker *t, const sample *x, int64_t n) noexcept nogil:
    """Estimate the offset from the first cells, so that it applies from the first sample."""
    cdef int i, length = min(t.cell_size, n)
    cdef int n_cells = min(INITIAL_CELLS, n // length)
    for i in range(n_cells):
        update_offset(t, x + i * length, length, i + 1 == n_cells)
    t.previous_offset, t.n_to_skip = t.offset, n_cells


cdef int64_t find_run_start(Tracker *t, const sample *x, int64_t index) noexcept nogil:
    """Return the start of the run of samples equal to x[index], at most MIN_SILENT_RUN back."""
    cdef int64_t start = index
    while start > max(0, index - MIN_SILENT_RUN) and x[start - 1] == x[index]:
        start -= 1
    if start == 0 and x[index] * get_sample_scale(x) == t.run_value:
        return -t.run_length
    return start


cdef void subtract_offset(
    Tracker *t, const sample *x, int64_t n, int64_t start, int64_t stop, float *out
) noexcept nogil:
    cdef float scale = get_sample_scale(x), offset = t.offset
    cdef float slope = (t.previous_offset - offset) / t.cell_size
    cdef int64_t i, first, end, index = start
    for i in range(start, stop):
        out[i] = x[i] * scale - offset
    if slope:
        for i in range(start, stop):
            out[i] += slope * (t.cell_size - t.n_filled - (i - start))
    while index < stop:
        first = find_run_start(t, x, index)
        end = find_run_end(x, index, min(n, stop + MIN_SILENT_RUN))
        if end - first >= MIN_SILENT_RUN and fabs(x[index] * scale - offset) <= fabs(offset):
            for i in range(max(first, start), min(end, stop)):
                out[i] = 0
        index = max(end, min(index + MIN_SILENT_RUN, stop - 1))


cdef int64_t process_samples(
    Tracker *t, const sample *x, int64_t n, int64_t index, bint is_last, float *out
) noexcept nogil:
    """Process samples from ``index``, and return the index of the first unprocessed one.

    If ``out`` is NULL, stop at the first sample with a nonzero offset.
    """
    cdef int64_t stop, n_decided = n, tail = find_run_start(t, x, n - 1)
    if out and not is_last and n - tail < MIN_SILENT_RUN:
        n_decided = tail  # the trailing run may be the start of a silence
    while index < n:
        stop = min(n, index + t.cell_size - t.n_filled)
        if t.previous_offset or t.offset:
            stop = min(stop, n_decided)
            if not out or stop <= index:
                break
            subtract_offset(t, x, n, index, stop, out)
        elif out:
            convert_samples(x + index, stop - index, out + index)
        if stop - index < t.cell_size and not t.n_to_skip:
            convert_samples(x + index, stop - index, t.partial_cell + t.n_filled)
        t.n_filled += stop - index
        if t.n_filled == t.cell_size:
            t.previous_offset, t.n_filled = t.offset, 0
            if t.n_to_skip:
                t.n_to_skip -= 1
            elif stop - index == t.cell_size:
                update_offset(t, x + index, t.cell_size, True)
            else:
                update_offset(t, <const float *> t.partial_cell, t.cell_size, True)
        index = stop
    return index


cdef class OffsetRemover:
    """A stream of float32 or int16 blocks. Modified blocks are output as float32.

    It buffers up to ``MAX_BUFFERED_CELLS`` cells of ``cell_size`` samples.
    ``join(blocks)`` concatenates blocks.
    Since it sees every input block, it also estimates the ``clipped_fraction``.
    """

    cdef Tracker tracker
    cdef bint is_initialized
    cdef object pending, join
    cdef int64_t next_probe, n_nonzero, n_clipped

    def __init__(self, int cell_size, join):
        check_range("cell_size", cell_size, MIN_SILENT_RUN, MAX_CELL_SAMPLES)
        self.join = join
        self.tracker.cell_size = cell_size

    @property
    def clipped_fraction(self):
        """The fraction of the non-zero input samples that are at full scale, from a subsample."""
        return self.n_clipped / <double> max(self.n_nonzero, 1)

    def push(self, block, bint is_last):
        cdef int64_t n_pending = 0
        if self.pending is not None:
            n_pending = len(self.pending)
            block = self.join([self.pending, block]) if len(block) else self.pending
            self.pending = None
        if not len(block):
            return block
        cdef aed_signal signal = get_signal(block)
        if signal.sample_bytes == 2:
            return remove_offset(self, <const short *> signal.samples, block, n_pending, is_last)
        return remove_offset(self, <const float *> signal.samples, block, n_pending, is_last)


cdef void count_clipped(OffsetRemover stream, const sample *x, int64_t n) noexcept:
    cdef int64_t i = stream.next_probe, n_nonzero = 0, n_clipped = 0
    cdef float magnitude
    while i < n:
        magnitude = fabs(x[i] * get_sample_scale(x))
        n_nonzero += magnitude > 0
        n_clipped += 0.99 < magnitude < 1.05  # codecs overshoot; larger floats are on another scale
        i += CLIPPING_STRIDE
    stream.next_probe = i - n
    stream.n_nonzero += n_nonzero
    stream.n_clipped += n_clipped


cdef remove_offset(OffsetRemover stream, const sample *x, block, int64_t n_pending, bint is_last):
    cdef Tracker *t = &stream.tracker
    cdef int64_t n = len(block), index = 0
    cdef float[::1] out
    count_clipped(stream, x + n_pending, n - n_pending)
    if not stream.is_initialized:
        index = 0 if x[0] else find_run_end(x, 0, n)
        if index == n or (n - index < INITIAL_CELLS * t.cell_size and not is_last):
            stream.pending = block[index:].copy() if index < n else None
            return block[:index]
        stream.is_initialized = True
        initialize_offset(t, x + index, n - index)
    if n < 65536:  # reacquiring the GIL would cost more than the work
        index = process_samples(t, x, n, index, is_last, NULL)
    else:
        with nogil:
            index = process_samples(t, x, n, index, is_last, NULL)
    result = block
    if index < n:
        out = result = np.empty(n, np.float32)
        with nogil:
            convert_samples(x, index, &out[0])
            index = process_samples(t, x, n, index, is_last, &out[0])
        result, stream.pending = result[:index], block[index:].copy() if index < n else None
    if index:
        t.run_length = min(index - find_run_start(t, x, index - 1), MIN_SILENT_RUN)
        t.run_value = x[index - 1] * get_sample_scale(x)
    return result
