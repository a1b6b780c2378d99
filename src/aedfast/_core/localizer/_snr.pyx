"""Bindings for snr.h, which documents the layouts."""

include "binding.pxi"
include "filterbank/matrix.pxi"

import numpy as np


cdef extern from "localizer/snr.h" nogil:
    enum:
        AED_NOISE_BEFORE
        AED_NOISE_AFTER
        AED_PEAK_BEFORE
        AED_PEAK_AFTER
        AED_SPECTRUM_BEFORE
        AED_SCORE_AFTER
        AED_N_FRAME_FEATURES

    ctypedef struct aed_threshold_rule:
        float base, peak_weight, valley_weight, min_drop, max_drop, min_snr
        float closing_weight, smoothing_weight

    ctypedef struct aed_snr_kernels:
        int estimate_noise_floor(...) nogil
        void compute_block_snr(...) nogil
        int compute_frame_features(...) nogil
        void compute_pair_snr(...) nogil
        void pool_cells(...) nogil

    const aed_snr_kernels *select_aed_snr_kernels(int)


cdef const aed_snr_kernels *kernels = select_aed_snr_kernels(TIER)

NOISE_BEFORE = AED_NOISE_BEFORE
NOISE_AFTER = AED_NOISE_AFTER
PEAK_BEFORE = AED_PEAK_BEFORE
PEAK_AFTER = AED_PEAK_AFTER
SPECTRUM_BEFORE = AED_SPECTRUM_BEFORE
SCORE_AFTER = AED_SCORE_AFTER


def estimate_noise_floor(const float[:, :] frames, const unsigned char[::1] block_mask):
    """Return one row per block. Blocks that ``block_mask`` excludes hold ones."""
    out = np.ones((block_mask.shape[0], frames.shape[1]), np.float32)
    cdef aed_matrix inputs = get_matrix(frames), floors = get_matrix(out)
    check_range("len(frames)", inputs.n_rows, 1)
    check_range("frames.shape[1]", inputs.width, 1)
    with nogil:
        check_status(kernels.estimate_noise_floor(inputs, <const char *> &block_mask[0], floors))
    return out


def compute_block_snr(const float[:, :] frames, const float[:, :] noise_floor, float floor):
    out = np.empty((noise_floor.shape[0], noise_floor.shape[1]), np.float32)
    cdef aed_matrix inputs = get_matrix(frames), floors = get_matrix(noise_floor)
    cdef aed_matrix spectra = get_matrix(out)
    check_range("len(frames)", inputs.n_rows, 1)
    check_equal("noise_floor.shape[1]", floors.width, inputs.width)
    with nogil:
        kernels.compute_block_snr(inputs, floors, 0, floor, spectra)
    return out


def compute_frame_features(
    const float[:, :] frames,
    const float[:, :] noise_floor,
    const float[::1] scores,
    int64_t first,
    const float[::1] profile,
    int max_gap,
    float min_score,
    const float[::1] rule,
    float[:, :] out,
):
    """``rule`` holds the fields of aed_threshold_rule."""
    cdef aed_matrix inputs = get_matrix(frames), floors = get_matrix(noise_floor)
    cdef aed_matrix features = get_matrix(out)
    cdef int64_t n_steps = features.width // AED_BLOCK_FRAMES
    check_range("steps in out", n_steps, 1)
    check_shape("out", out.shape, AED_N_FRAME_FEATURES, n_steps * AED_BLOCK_FRAMES)
    check_range("max_gap", max_gap, 0)
    check_range("first", first, 0, scores.shape[0] - n_steps)
    check_range("len(noise_floor)", floors.n_rows, scores.shape[0])
    check_equal("len(rule)", rule.shape[0], sizeof(aed_threshold_rule) // sizeof(float))
    check_range("len(frames)", inputs.n_rows, 1)
    check_equal("noise_floor.shape[1]", floors.width, inputs.width)
    check_equal("len(profile)", profile.shape[0], inputs.width)
    with nogil:
        check_status(kernels.compute_frame_features(
            inputs, floors, &scores[0], scores.shape[0], first, &profile[0], max_gap, min_score,
            (<const aed_threshold_rule *> &rule[0])[0], features,
        ))


def compute_pair_snr(
    const float[:, :] frames, const float[:, :] noise_floor, const unsigned char[::1] block_mask
):
    """Rows of the blocks that ``block_mask`` excludes are uninitialised."""
    out = np.empty((block_mask.shape[0] * AED_BLOCK_FRAMES // 2, frames.shape[1]), np.float32)
    cdef aed_matrix inputs = get_matrix(frames), floors = get_matrix(noise_floor)
    cdef aed_matrix levels = get_matrix(out)
    check_range("len(frames)", inputs.n_rows, 1)
    check_shape("noise_floor", noise_floor.shape, block_mask.shape[0], inputs.width)
    with nogil:
        kernels.compute_pair_snr(inputs, floors, <const char *> &block_mask[0], levels)
    return out


def pool_cells(const float[:, :] pair_snr, const int64_t[::1] centers, const int64_t[::1] bounds):
    cdef int n_cells = bounds.shape[0] - 1
    check_range("len(bounds)", bounds.shape[0], 2)
    out = np.empty((centers.shape[0], n_cells * pair_snr.shape[1]), np.float32)
    cdef aed_matrix inputs = get_matrix(pair_snr), rows = get_matrix(out)
    with nogil:
        kernels.pool_cells(inputs, &centers[0], &bounds[0], n_cells, rows)
    return out
