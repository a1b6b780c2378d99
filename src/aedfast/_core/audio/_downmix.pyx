"""Bindings for downmix.h. They run once per decoded frame, so they take plain buffers."""

include "binding.pxi"

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.math cimport fabs
from libc.stdlib cimport abs


cdef extern from "audio/downmix.h" nogil:
    enum:
        AED_U8
        AED_S16
        AED_S24
        AED_S32
        AED_F32
        AED_F64
        AED_MAX_CELL_SAMPLES

    ctypedef struct aed_downmix_kernels:
        int downmix_channels(...) nogil
        int check_samples(...) nogil
        float compute_coherence(...) nogil
        int find_lag(...) nogil
        void add_scaled(...) nogil

    const aed_downmix_kernels *select_aed_downmix_kernels(int)


cdef extern from * nogil:
    """
    #ifdef _WIN32
    #include <io.h>
    #else
    #include <unistd.h>
    #endif
    """
    Py_ssize_t read(int, void *, unsigned)


cdef enum:
    READ_BUFFER_BYTES = 262144
    CHANNEL_LIMIT = 256
    FADE_SAMPLES = 64  # also the minimum for estimating a polarity
    MIN_WIDE_SAMPLES = 8192  # more than a decoder's frame
    SKIPPED_CELLS = 7  # not measured, after a cell that supports the plain mean
    LAG_SEARCH_INTERVAL = 16  # measured cells between searches, while the level is steady
    MIN_NOGIL_SAMPLES = 65536  # with fewer, reacquiring the GIL costs more than the work

MAX_CHANNELS = CHANNEL_LIMIT
U8, S16, S24, S32, F32, F64 = AED_U8, AED_S16, AED_S24, AED_S32, AED_F32, AED_F64

cdef int[6] SAMPLE_BYTES = [1, 2, 3, 4, 4, 8]
# Wide vectors lower the CPU clock, which slows the decoder for longer than a short call saves.
cdef const aed_downmix_kernels *kernels = select_aed_downmix_kernels(min(TIER, 1))
cdef const aed_downmix_kernels *narrow_kernels = select_aed_downmix_kernels(0)


cdef char *get_buffer_pointer(buffer, int64_t size, int flags) except? NULL:
    """Return the address of ``buffer``, of at least ``size`` bytes. The caller keeps it alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(buffer, &view, flags)
    cdef char *start = <char *> view.buf
    cdef int64_t n_bytes = view.len
    PyBuffer_Release(&view)
    check_range("buffer size in bytes", n_bytes, size)
    return start


cdef struct Channels:
    const char *starts[CHANNEL_LIMIT]
    int count
    int64_t stride


cdef int locate_channels(
    Channels *channels, tuple buffers, int sample_type, int n_channels, int channel, int64_t n
) except -1:
    cdef bint is_planar = len(buffers) > 1
    cdef int c
    check_range("n_channels", n_channels, 1, CHANNEL_LIMIT)
    check_range("channel", channel, 0, n_channels)
    check_range("n", n, 0)
    check_range("sample_type", sample_type, AED_U8, AED_F64)
    check_equal("len(buffers)", len(buffers), n_channels if is_planar else 1)
    channels.count = n_channels
    channels.stride = SAMPLE_BYTES[sample_type] * (1 if is_planar else n_channels)
    for c in range(n_channels):
        if is_planar or c == 0:
            channels.starts[c] = get_buffer_pointer(buffers[c], n * channels.stride, PyBUF_SIMPLE)
        else:
            channels.starts[c] = channels.starts[c - 1] + SAMPLE_BYTES[sample_type]
    if channel:
        channels.starts[0], channels.count = channels.starts[channel - 1], 1
    return 0


def downmix_channels(tuple buffers, int sample_type, int n_channels, out):
    """Write the channel mean to ``out``. ``buffers`` is interleaved, or one per channel."""
    cdef int64_t n = len(out)
    cdef float *destination = <float *> get_buffer_pointer(out, 4 * n, PyBUF_WRITABLE)
    cdef Channels channels
    locate_channels(&channels, buffers, sample_type, n_channels, 0, n)
    if n * n_channels < MIN_NOGIL_SAMPLES:
        narrow_kernels.downmix_channels(
            channels.starts, n_channels, channels.stride, sample_type, n, destination
        )
        return
    with nogil:
        kernels.downmix_channels(
            channels.starts, n_channels, channels.stride, sample_type, n, destination
        )


cdef struct ChannelState:
    float weight  # 1, -1 if inverted, or 0 if spaced
    float polarity_evidence, delay_evidence
    float reference_energy  # in the last measured cell
    int cells_until_search


cdef float measure_delay(const float *reference, const float *samples, int n) noexcept nogil:
    """Return the squared correlation of two channels at their best lag."""
    cdef float[2] energies
    cdef int lag = kernels.find_lag(reference, samples, n)
    reference, samples = reference + max(-lag, 0), samples + max(lag, 0)
    return fabs(kernels.compute_coherence(reference, samples, n - abs(lag), energies))


cdef bint update_state(
    ChannelState *state, const float *reference, int n_summed, const float *samples, int n
) noexcept nogil:
    """Choose a channel's weight from one cell. ``reference`` is the sum of the earlier channels.

    Return whether the cell supports the plain mean, so that the next cells can be skipped.
    """
    cdef float[2] energies
    cdef float coherence = kernels.compute_coherence(reference, samples, n, energies)
    cdef float unexplained, gain
    cdef bint is_onset = energies[0] > 2 * state.reference_energy
    # A delayed sound ends later, so the reference's previous cell counts too.
    cdef float reference_energy = max(energies[0], state.reference_energy) / (n_summed * n_summed)
    cdef bint is_spaced = state.delay_evidence > 0.5
    state.reference_energy = energies[0]
    state.polarity_evidence = min(max(state.polarity_evidence * 63 / 64 + coherence, -1.5), 1.5)
    if not is_spaced:
        state.cells_until_search = max(state.cells_until_search - 1, 0)
        # A much louder channel makes only a shallow comb filter, and is worth keeping.
        if not (-0.98 < coherence < 0.9 and 0 < energies[1] < 4 * reference_energy):
            state.delay_evidence = 0
        elif n >= 2 * FADE_SAMPLES and (
            is_onset or state.delay_evidence or not state.cells_until_search
        ):
            # The gain is the fraction of the residual at lag 0 that a lag explains. Unrelated
            # channels reach 0.25 only by chance.
            unexplained = 1 - fabs(coherence)
            gain = (measure_delay(reference, samples, n) - fabs(coherence)) / unexplained
            state.delay_evidence = max(state.delay_evidence + max(gain, 0) - 0.25, 0)
            state.cells_until_search = LAG_SEARCH_INTERVAL
            is_spaced = state.delay_evidence > 0.5
    # Microphones stay spaced, but a channel counts while it has a sound that the others lack.
    if is_spaced:
        state.weight = energies[1] > 10 * reference_energy
    elif fabs(state.polarity_evidence) > 0.5:
        state.weight = -1 if state.polarity_evidence < 0 else 1
    return state.weight == 1 and coherence > -0.02 and coherence != 0 and not state.delay_evidence


cdef class Downmixer:
    """A streaming downmix: one ``channel``, from 1, or for 0 a mean without cancellation.

    In each cell of ``cell_size`` samples, a channel is compared with the sum of the earlier
    channels. If their coherence stays negative, its polarity is inverted, and it is subtracted. If
    they are coherent only at a lag, the microphones are spaced and the sum would be a comb filter,
    so the mean of the earlier channels replaces it. Other channels give the plain mean.

    The ``n_buffered`` samples of an incomplete cell are written by a later call, so ``out`` needs
    capacity for them too. Each method returns the number of samples written.
    """

    cdef int cell_size, channel, n_channels, status, n_to_skip
    cdef readonly int n_buffered
    cdef bytearray cell_buffer
    cdef float *cells
    cdef ChannelState states[CHANNEL_LIMIT]

    def __init__(self, int cell_size, int channel):
        check_range("cell_size", cell_size, FADE_SAMPLES, AED_MAX_CELL_SAMPLES)
        self.cell_size, self.channel = cell_size, channel

    @property
    def is_valid_audio(self):
        """Whether every sample so far passes ``is_valid_audio``."""
        return not self.status

    cdef int64_t finish_cell(self, float *out) noexcept nogil:
        cdef int c, i, n = self.n_buffered
        cdef ChannelState *state
        cdef float *samples
        cdef float *destination
        cdef float previous_weight, weight, scale
        cdef bint is_first, is_mean = n == self.cell_size
        for c in range(1, self.n_channels if n else 0):
            state, samples = &self.states[c], self.cells + c * self.cell_size
            previous_weight, is_first = state.weight, state.polarity_evidence == 0
            if n >= FADE_SAMPLES:
                is_mean &= update_state(state, self.cells, c, samples, n)
            destination, scale = self.cells, 1
            if c + 1 == self.n_channels:
                destination, scale = out, 1.0 / self.n_channels
            if state.weight != previous_weight and not is_first:  # crossfade, to avoid a click
                for i in range(n):
                    weight = state.weight
                    weight += (previous_weight - weight) * max(FADE_SAMPLES - i, 0) / FADE_SAMPLES
                    samples[i] = weight * samples[i] + (1 - fabs(weight)) * self.cells[i] / c
                kernels.add_scaled(self.cells, samples, 1, scale, n, destination)
            elif state.weight:
                kernels.add_scaled(self.cells, samples, state.weight, scale, n, destination)
            else:
                kernels.add_scaled(self.cells, self.cells, 1.0 / c, scale, n, destination)
        self.n_buffered, self.n_to_skip = 0, SKIPPED_CELLS * self.cell_size * is_mean
        return n

    cdef int64_t set_channel_count(self, int n_channels, float *out) except -1:
        """Flush and reset the state if ``n_channels`` has changed."""
        if n_channels == self.n_channels:
            return 0
        cdef int64_t c, n_written = self.finish_cell(out)
        self.n_channels, self.cell_buffer = n_channels, bytearray(4 * n_channels * self.cell_size)
        self.cells = <float *> <char *> self.cell_buffer
        for c in range(n_channels):
            self.states[c] = ChannelState(1, 0, 0, 0, 0)
        return n_written

    cdef int64_t process_samples(
        self, Channels *channels, int sample_type, int64_t n, float *out
    ) noexcept nogil:
        cdef const aed_downmix_kernels *selected = (
            narrow_kernels if n < MIN_WIDE_SAMPLES else kernels
        )
        cdef int64_t c, count, n_read = 0, n_written = 0
        cdef const char *starts[CHANNEL_LIMIT]
        if channels.count == 1:
            self.status |= selected.downmix_channels(
                channels.starts, 1, channels.stride, sample_type, n, out
            )
            return n
        while n_read < n:
            for c in range(channels.count):
                starts[c] = channels.starts[c] + n_read * channels.stride
            if self.n_to_skip:
                count = min(n - n_read, self.n_to_skip)
                self.status |= selected.downmix_channels(
                    starts, channels.count, channels.stride, sample_type, count, out + n_written
                )
                n_read, n_written = n_read + count, n_written + count
                self.n_to_skip -= count
                continue
            count = min(n - n_read, self.cell_size - self.n_buffered)
            for c in range(channels.count):
                self.status |= kernels.downmix_channels(
                    starts + c, 1, channels.stride, sample_type, count,
                    self.cells + c * self.cell_size + self.n_buffered,
                )
            n_read, self.n_buffered = n_read + count, self.n_buffered + count
            if self.n_buffered == self.cell_size:
                n_written += self.finish_cell(out + n_written)
        return n_written

    cdef int64_t process_buffers(
        self, tuple buffers, int sample_type, int n_channels, int64_t n, float *out
    ) except -1:
        cdef Channels channels
        locate_channels(&channels, buffers, sample_type, n_channels, self.channel, n)
        cdef int64_t n_written = self.set_channel_count(channels.count, out)
        if n * channels.count < MIN_NOGIL_SAMPLES:
            return n_written + self.process_samples(&channels, sample_type, n, out + n_written)
        with nogil:
            return n_written + self.process_samples(&channels, sample_type, n, out + n_written)

    def push(self, tuple buffers, int sample_type, int n_channels, int64_t n, out):
        """Process ``n`` samples per channel, laid out as for ``downmix_channels``."""
        cdef float *destination = <float *> get_buffer_pointer(
            out, 4 * (n + self.n_buffered), PyBUF_WRITABLE
        )
        return self.process_buffers(buffers, sample_type, n_channels, n, destination)

    def flush(self, out):
        """Write the buffered samples, at the end of the stream or before a gap."""
        return self.finish_cell(
            <float *> get_buffer_pointer(out, 4 * self.n_buffered, PyBUF_WRITABLE)
        )

    def push_frames(
        self, frame, next_frames, int sample_type, out, double start_time, double tolerance
    ):
        """Process a decoded ``frame``, and then ``next_frames`` while they are contiguous with it.

        A contiguous frame fits in ``out``, has the same rate and channels, and has a timestamp
        within ``tolerance`` of the time counted from ``start_time``. Return the first other frame,
        or False at the end of the stream, and the numbers of samples read and written.
        """
        cdef int64_t capacity = len(out) - self.n_buffered
        cdef int64_t n = frame.samples, rate = frame.sample_rate
        cdef int64_t n_read = 0, n_written = 0
        cdef int n_channels = frame.layout.nb_channels
        cdef float *destination = <float *> get_buffer_pointer(out, 4 * len(out), PyBUF_WRITABLE)
        cdef tuple planes = frame.planes
        cdef int n_planes = len(planes)
        # Reading frame.layout is slow. A layout change alters the planes' count or size.
        interleaved = None if frame.format.is_planar else (frame.format.name, n_channels)
        last_size = n, planes[0].buffer_size
        check_range("frame.samples", n, 0, capacity)
        check_range("frame.sample_rate", rate, 1)
        while True:
            n_written += self.process_buffers(
                planes, sample_type, n_channels, n, destination + n_written
            )
            n_read += n
            frame = next(next_frames, False)
            if frame is None or frame is False:
                break
            n, timestamp, planes = frame.samples, frame.time, frame.planes
            if not 0 < n <= capacity - n_read:
                break
            if len(planes) != n_planes or frame.sample_rate != rate:
                break
            if interleaved and (size := (n, planes[0].buffer_size)) != last_size:
                if (frame.format.name, frame.layout.nb_channels) != interleaved:
                    break
                last_size = size
            if timestamp is not None:
                if not fabs(<double> timestamp - start_time - <double> n_read / rate) <= tolerance:
                    break
        return frame, n_read, n_written

    def read_samples(
        self, int descriptor, int sample_type, int n_channels, int64_t n_requested, out
    ):
        """Process a file's interleaved samples. Return the numbers of samples read and written.

        They pass through a cache-sized buffer, since one large read would bypass the cache.
        """
        cdef Channels channels
        cdef bytes buffer = PyBytes_FromStringAndSize(NULL, READ_BUFFER_BYTES)
        cdef char *start = buffer
        cdef int64_t n_read = 0, size, n_filled, n = 1
        cdef float *destination = <float *> get_buffer_pointer(
            out, 4 * (n_requested + self.n_buffered), PyBUF_WRITABLE
        )
        locate_channels(&channels, (buffer,), sample_type, n_channels, self.channel, 1)
        cdef int64_t n_written = self.set_channel_count(channels.count, destination)
        cdef bint is_direct_read = n_channels == 1 and sample_type == AED_F32  # needs no conversion
        with nogil:
            while n_read < n_requested and n > 0:
                start = <char *> (destination + n_written) if is_direct_read else start
                size = min(n_requested - n_read, READ_BUFFER_BYTES // channels.stride)
                size, n_filled = size * channels.stride, 0
                while n_filled < size and (n > 0 or (n < 0 and errno == EINTR)):
                    n = read(descriptor, start + n_filled, size - n_filled)
                    n_filled += max(n, 0)
                size = n_filled // channels.stride
                if is_direct_read:
                    self.status |= kernels.check_samples(destination + n_written, size)
                    n_written += size
                else:
                    n_written += self.process_samples(
                        &channels, sample_type, size, destination + n_written
                    )
                n_read += size
        if n < 0:
            PyErr_SetFromErrno(OSError)
        return n_read, n_written


def is_valid_audio(const float[::1] samples):
    """Return whether all samples are finite, and small enough that their power cannot overflow."""
    cdef int status = 0
    if samples.shape[0]:
        with nogil:
            status = kernels.check_samples(&samples[0], samples.shape[0])
    return not status
