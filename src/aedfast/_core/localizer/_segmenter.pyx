"""Viterbi segmentation of one class's frame features into time-frequency boxes.

The feature rows are those of snr.h, followed by the frame network's logit. A frame's evidence is a
weighted sum of its evidence terms, and its edge is the weighted EDGE feature.

An interval [a, b) has gain ``sum(evidence[a:b]) + edges[a] - edges[b] - event_penalty``. The set of
intervals with the maximum gain is the two-state Viterbi path. In terms of the running value
``sum(evidence[:t]) - edges[t]``, every interval runs from a trough to a peak that is more than
``event_penalty`` higher, so one pass finds them all. Two rules bound latency and memory: an
interval ends ``end_timeout`` frames after its peak, and a trough expires after HISTORY_FRAMES.
"""

include "binding.pxi"
include "filterbank/matrix.pxi"

from libc.math cimport INFINITY, log, sqrt

import numpy as np


cdef enum:
    HISTORY_FRAMES = 512
    N_TERMS = 4
    N_POOLED = 3  # the last features, which are pooled over a box


cdef enum:
    LEVEL, EDGE, LOGIT, RECENT_MAX, NETWORK, N_FEATURES

# Clipping limits of one frame's evidence terms.
cdef float MAX_PENALTY = 4, MAX_LEVEL = 1.5, MAX_LOGIT = 6, SILENT_EVIDENCE = -1000

# A band belongs to a box if it passes all three thresholds.
cdef double MIN_SNR = 2.0, SNR_MARGIN = 6.0  # energy ratio: MIN_SNR + SNR_MARGIN / sqrt(n_frames)
cdef double MIN_PROFILE_FRACTION = 0.01  # of the profile's maximum
cdef double MIN_ENERGY_FRACTION = 0.01  # of the anchor band's energy
cdef double MERGE_FRACTION = 0.25  # a rise of this fraction of event_penalty keeps a box open


cdef inline void fill_terms(
    const float *features, int64_t pitch, float sustain_logit, float *out
) noexcept:
    out[1] = min(max(features[LEVEL * pitch], -MAX_PENALTY), MAX_LEVEL)
    out[0] = min(out[1], max(features[LOGIT * pitch] - sustain_logit, -MAX_PENALTY))
    out[2] = min(max(features[LOGIT * pitch], -MAX_LOGIT), MAX_LOGIT)
    out[3] = min(max(features[NETWORK * pitch], -MAX_LOGIT), MAX_LOGIT)


def compute_evidence_terms(const float[:, ::1] features, float sustain_logit):
    """Return the clipped evidence terms of every frame, with shape (n_frames, N_TERMS).

    They are min(level, logit - sustain_logit), the level, the logit and the network's logit.
    """
    check_equal("len(features)", features.shape[0], N_FEATURES)
    cdef float[:, ::1] out = np.empty((features.shape[1], N_TERMS), np.float32)
    cdef int64_t t
    for t in range(features.shape[1]):
        fill_terms(&features[0, t], features.shape[1], sustain_logit, &out[t, 0])
    return np.asarray(out)


cdef class Segmenter:
    """Intervals at most ``max_gap`` frames apart merge into a box. ``weights[-1]`` is a bias."""

    cdef const float[::1] profile, weights
    cdef float sustain_logit, edge_weight
    cdef double event_penalty, total, trough, peak
    cdef int64_t max_gap, end_timeout, trough_frame
    cdef int64_t onset, offset, n_summed  # of the open box, if n_summed > 0
    cdef int64_t min_onset  # of the next box
    cdef bint is_running, is_active
    cdef double sums[N_POOLED]
    cdef double maxima[N_POOLED]
    cdef float history[HISTORY_FRAMES][N_POOLED]
    cdef double[:, ::1] spectra  # the box's summed energy, and its noise floor
    cdef aed_matrix frames, noise_floor
    cdef int64_t origin
    cdef list boxes

    def __cinit__(
        self,
        const float[::1] profile,
        const float[::1] weights,
        float sustain_logit,
        float edge_weight,
        double event_penalty,
        int64_t max_gap,
        int64_t end_timeout,
    ):
        check_equal("len(weights)", weights.shape[0], N_TERMS + 1)
        check_range("max_gap", max_gap, 0)
        check_range("end_timeout", end_timeout, 1, HISTORY_FRAMES - 1)
        if not event_penalty > 0:
            raise ValueError(f"event_penalty must be positive, got {event_penalty}")
        self.profile, self.weights, self.sustain_logit = profile, weights, sustain_logit
        self.edge_weight, self.event_penalty = edge_weight, event_penalty
        self.max_gap, self.end_timeout = max_gap, end_timeout
        self.spectra = np.zeros((2, profile.shape[0]))

    @property
    def pending_onset(self):
        """The earliest onset of any box that this run may yet emit, or None between runs."""
        if not self.is_running:
            return None
        return self.onset if self.n_summed else self.trough_frame

    def push(
        self,
        int64_t first,
        const float[:, :] features,
        const float[:, :] frames,
        const float[:, :] noise_floor,
        int64_t origin,
        bint is_run_end,
        bint is_recording_end,
    ):
        """Process the frames from ``first``, and return the boxes that have ended.

        ``frames`` and the blocks of ``noise_floor`` start at frame ``origin``, which is zero or at
        most ``first - HISTORY_FRAMES``. An event has no edge penalty at either end of the
        recording. A box is (onset, offset, lowest band, highest band, features). Its features are
        the means and maxima of the last N_POOLED frame features, and its log length.
        """
        cdef aed_matrix inputs = get_matrix(features)
        cdef int64_t i, k, n = inputs.width
        cdef float feature, evidence, edge = 0
        cdef float frame_terms[N_TERMS]
        self.frames, self.noise_floor = get_matrix(frames), get_matrix(noise_floor)
        self.origin = origin
        check_equal("len(features)", inputs.n_rows, N_FEATURES)
        check_range("features.shape[1]", n, 1)
        check_range("len(frames)", self.frames.n_rows, 1)
        check_equal("frames.shape[1]", self.frames.width, self.profile.shape[0])
        check_equal("noise_floor.shape[1]", self.noise_floor.width, self.profile.shape[0])
        check_range("origin", origin, 0, max(0, first - HISTORY_FRAMES))
        check_range("first", first, 0, origin + self.noise_floor.n_rows * AED_BLOCK_FRAMES - n)
        self.boxes = []
        if not self.is_running:
            self.is_running, self.is_active, self.total = True, False, 0
            self.trough = INFINITY
        for i in range(n):
            edge = self.edge_weight * inputs.values[EDGE * inputs.pitch + i]
            if first + i == 0:
                self.advance_state(0, -max(edge, self.event_penalty / 2))
            else:
                self.advance_state(first + i, self.total - edge)
            for k in range(N_POOLED):
                feature = inputs.values[(LOGIT + k) * inputs.pitch + i]
                self.history[(first + i) % HISTORY_FRAMES][k] = feature
            fill_terms(inputs.values + i, inputs.pitch, self.sustain_logit, frame_terms)
            evidence = self.weights[N_TERMS]
            for k in range(N_TERMS):
                evidence += self.weights[k] * frame_terms[k]
            if inputs.values[LOGIT * inputs.pitch + i] == -INFINITY:
                self.total += SILENT_EVIDENCE
            elif inputs.values[LEVEL * inputs.pitch + i] == -INFINITY:  # a skipped step
                self.total -= MAX_PENALTY
            else:
                self.total += min(max(evidence, -MAX_PENALTY), MAX_PENALTY)
        if is_run_end or is_recording_end:
            self.advance_state(
                first + n, self.total - (-self.event_penalty / 2 if is_recording_end else edge)
            )
            self.finish_box()
            self.is_running = False
        return self.boxes

    cdef inline int advance_state(self, int64_t t, double value) except -1:
        if (
            value <= self.trough
            or t - self.trough_frame >= HISTORY_FRAMES
            or t <= self.min_onset > 0
        ):
            self.trough, self.trough_frame = value, t
        if not self.is_active and value - self.trough > self.event_penalty:
            if self.n_summed and self.trough_frame - self.offset > self.max_gap:
                self.finish_box()
            self.begin_interval(t)
        if self.is_active and value > self.peak:
            self.extend_box(t)
            self.peak, self.trough, self.trough_frame = value, value, t
        elif self.is_active:
            self.is_active = (
                self.peak - value <= self.event_penalty and t - self.offset < self.end_timeout
            )
        elif self.n_summed and t - self.offset > self.max_gap:
            if (
                self.trough_frame - self.offset > self.max_gap
                or value - self.trough < MERGE_FRACTION * self.event_penalty
            ):
                self.finish_box()
                if self.trough_frame < self.min_onset:
                    self.trough, self.trough_frame = value, t
        return 0

    cdef void begin_interval(self, int64_t t) noexcept:
        cdef int k
        cdef const float *floor = self.noise_floor.values
        floor += (t - 1 - self.origin) // AED_BLOCK_FRAMES * self.noise_floor.pitch
        if not self.n_summed:
            self.onset = self.trough_frame
            for k in range(N_POOLED):
                self.sums[k], self.maxima[k] = 0, -INFINITY
            for k in range(self.frames.width):
                self.spectra[0, k], self.spectra[1, k] = 0, floor[k]
        self.is_active, self.offset, self.peak = True, self.trough_frame, -INFINITY

    cdef inline void extend_box(self, int64_t offset) noexcept:
        cdef int64_t t, k
        cdef const float *frame
        cdef double *energies = &self.spectra[0, 0]
        for t in range(self.offset, offset):
            for k in range(N_POOLED):
                self.sums[k] += self.history[t % HISTORY_FRAMES][k]
                self.maxima[k] = max(self.maxima[k], self.history[t % HISTORY_FRAMES][k])
            frame = self.frames.values
            frame += min(t - self.origin, self.frames.n_rows - 1) * self.frames.pitch
            for k in range(self.frames.width):
                energies[k] += frame[k]
        self.n_summed += offset - self.offset
        self.offset = offset

    cdef int finish_box(self) except -1:
        cdef int k, low, high
        if self.n_summed:
            low, high = self.select_bands()
            box_features = [self.sums[k] / self.n_summed for k in range(N_POOLED)]
            box_features += [self.maxima[k] for k in range(N_POOLED)]
            box_features.append(log(self.offset - self.onset))
            self.boxes.append((self.onset, self.offset, low, high, box_features))
            self.n_summed, self.min_onset = 0, self.offset + self.max_gap + 1
        return 0

    cdef (int, int) select_bands(self) noexcept:
        """Return the box's band range. If no band exceeds min_snr, ignore the noise floor."""
        cdef int k, n = self.profile.shape[0], anchor = -1, low, high
        cdef double n_frames = self.n_summed, min_snr = MIN_SNR + SNR_MARGIN / sqrt(n_frames)
        cdef double score, best_score = 0, max_profile = 0
        cdef double *energies = &self.spectra[0, 0]
        cdef const double *floors = &self.spectra[1, 0]
        for k in range(n):
            energies[k] /= n_frames
            max_profile = max(max_profile, self.profile[k])
            if energies[k] > min_snr * floors[k]:
                score = self.profile[k] * log(energies[k] / (min_snr * floors[k]))
                if score > best_score:
                    anchor, best_score = k, score
        if anchor < 0:
            anchor, min_snr = 0, 0
            for k in range(n):
                if self.profile[k] * energies[k] > self.profile[anchor] * energies[anchor]:
                    anchor = k
        low = high = anchor
        for k in range(n):
            if (
                energies[k] > min_snr * floors[k]
                and self.profile[k] >= MIN_PROFILE_FRACTION * max_profile
                and energies[k] >= MIN_ENERGY_FRACTION * energies[anchor]
            ):
                low, high = min(low, k), max(high, k)
        return low, high
