"""Bindings for filters.h, responses.h and texture.h, which document the layouts."""

include "binding.pxi"
include "matrix.pxi"


cdef extern from "filterbank/filters.h" nogil:
    enum:
        AED_N_FILTERS
        AED_MAX_WINDOW

    ctypedef struct aed_gain_options:
        int n_before, n_after, cap_radius
        float floor, power, cap_ratio

    ctypedef struct aed_filter_kernels:
        int normalize_gain(...) nogil
        void pool_responses(...) nogil

    const aed_filter_kernels *select_aed_filter_kernels(int)


cdef extern from "filterbank/responses.h" nogil:
    enum:
        AED_MAX_WEIGHT_SUM

    ctypedef struct aed_bank_shape:
        int cell_frames, stride, cell_bands, n_times, n_bands, n_zones

    ctypedef struct aed_filters:
        const aed_bank_shape *banks
        int n_banks
        const void *weights
        const float *weight_scales
        float inhibition

    ctypedef struct aed_response_kernels:
        int compute_responses(...) nogil

    const aed_response_kernels *select_aed_response_kernels(int)


cdef extern from "filterbank/texture.h" nogil:
    enum:
        AED_N_GROUPS
        AED_N_MOMENTS
        AED_N_GROUP_PAIRS

    ctypedef struct aed_texture_kernels:
        void compute_texture_moments(...) nogil
        void pool_texture(...) nogil
        void compress_norms(...) nogil

    const aed_texture_kernels *select_aed_texture_kernels(int)


cdef const aed_filter_kernels *filter_kernels = select_aed_filter_kernels(TIER)
cdef const aed_response_kernels *response_kernels = select_aed_response_kernels(TIER)
cdef const aed_texture_kernels *texture_kernels = select_aed_texture_kernels(TIER)

BLOCK_FRAMES = AED_BLOCK_FRAMES
N_FILTERS = AED_N_FILTERS
MAX_WEIGHT_SUM = AED_MAX_WEIGHT_SUM
MAX_WINDOW = AED_MAX_WINDOW
N_GROUPS = AED_N_GROUPS
N_MOMENTS = AED_N_MOMENTS
N_GROUP_PAIRS = AED_N_GROUP_PAIRS


def normalize_gain(
    const float[:, :] frames,
    int64_t first,
    const float[::1] tilt,
    int n_before,
    int n_after,
    float floor,
    float power,
    float[:, :] out,
    int cap_radius=0,
    float cap_ratio=0,
):
    cdef aed_matrix inputs = get_matrix(frames), levels = get_matrix(out)
    check_range("len(frames)", inputs.n_rows, 1)
    check_range("frames.shape[1]", inputs.width, 1)
    check_equal("len(tilt)", tilt.shape[0], inputs.width)
    cdef int block_frames = levels.width // inputs.width
    check_range("frames per row of out", block_frames, 1, AED_BLOCK_FRAMES)
    check_range("first", first, 0)
    check_range("cap_radius", cap_radius, 0, min(n_before, n_after))
    cdef aed_gain_options options = aed_gain_options(
        n_before, n_after, cap_radius, floor, power, cap_ratio
    )
    with nogil:
        check_status(filter_kernels.normalize_gain(
            inputs, block_frames, first, &tilt[0], options, levels
        ))


def compute_responses(
    const float[:, :] blocks,
    int64_t first,
    int block_frames,
    const int[:, ::1] banks,
    const int[:, ::1] weights,
    const float[::1] weight_scales,
    float inhibition,
    float[:, :] out,
):
    """A row of ``banks`` holds the fields of aed_bank_shape, which the caller has validated.

    ``weights`` are 32-bit words. ``weight_scales`` is None for float weights.
    """
    check_range("block_frames", block_frames, 2, AED_BLOCK_FRAMES)
    cdef aed_matrix inputs = get_matrix(blocks), energies = get_matrix(out)
    cdef int k, n_taps = 0, n_zones = 0, n_mels = inputs.width // block_frames
    cdef int taps_per_word = 1 if weight_scales is None else 2
    cdef const aed_bank_shape *shapes = <const aed_bank_shape *> &banks[0, 0]
    check_equal("banks.shape[1]", banks.shape[1], sizeof(aed_bank_shape) // sizeof(int))
    check_equal("n_mels % 2", n_mels % 2, 0)
    for k in range(banks.shape[0]):
        min_cells = shapes[k].n_bands + shapes[k].n_zones - 1
        check_range("n_mels // cell_bands", n_mels // shapes[k].cell_bands, min_cells)
        n_taps += shapes[k].n_times * ((shapes[k].n_bands + taps_per_word - 1) // taps_per_word)
        n_zones += shapes[k].n_zones
    check_shape("weights", weights.shape, n_taps, AED_N_FILTERS)
    cdef int zone_columns = n_zones * 2 * AED_N_FILTERS
    if energies.width != zone_columns:
        check_equal("out.shape[1]", energies.width, zone_columns + 3 * n_mels // 2)
    check_range("first", first, 0, inputs.n_rows - energies.n_rows)
    cdef aed_filters filters = aed_filters(shapes, banks.shape[0], &weights[0, 0], NULL, inhibition)
    if weight_scales is not None:
        check_equal("len(weight_scales)", weight_scales.shape[0], banks.shape[0])
        filters.weight_scales = &weight_scales[0]
    with nogil:
        check_status(response_kernels.compute_responses(
            inputs, block_frames, first, &filters, energies
        ))


def pool_responses(
    const float[:, :] rows,
    int64_t first,
    const float[::1] window,
    const int64_t[::1] sizes,
    const float[::1] floors,
    float mean_weight,
    float[:, :] out,
):
    cdef aed_matrix inputs = get_matrix(rows), pooled = get_matrix(out)
    cdef int g, n_groups = sizes.shape[0], n_band_columns = inputs.width
    for g in range(n_groups):
        n_band_columns -= sizes[g] * 2 * AED_N_FILTERS
    check_range("band columns of rows", n_band_columns, 0)
    check_equal("band columns of rows % 3", n_band_columns % 3, 0)
    check_equal("len(floors)", floors.shape[0], n_groups)
    check_equal("out.shape[1]", pooled.width, n_groups * (2 * AED_N_FILTERS + 1) + n_band_columns)
    check_range("len(window)", window.shape[0], 0, AED_MAX_WINDOW)
    check_range("first", first, 1 - window.shape[0], inputs.n_rows - pooled.n_rows)
    with nogil:
        filter_kernels.pool_responses(
            inputs, n_band_columns // 3, first, &window[0], window.shape[0], &sizes[0], &floors[0],
            n_groups, mean_weight, pooled,
        )


def compute_texture_moments(
    const float[:, :] blocks,
    int64_t first,
    const float[:, ::1] grouping,
    const int64_t[::1] lags,
    float[:, :] out,
):
    cdef aed_matrix inputs = get_matrix(blocks), rows = get_matrix(out)
    cdef int k, n_lags = lags.shape[0]
    check_equal("blocks.shape[1]", inputs.width, grouping.shape[0] * AED_BLOCK_FRAMES)
    check_equal("grouping.shape[1]", grouping.shape[1], AED_N_GROUPS)
    check_equal("out.shape[1]", rows.width, AED_N_MOMENTS + n_lags * AED_N_GROUPS)
    check_range("first", first, 0, inputs.n_rows - rows.n_rows)
    for k in range(n_lags):
        check_range("lags[k]", lags[k], 1, 2 * AED_BLOCK_FRAMES)
    with nogil:
        texture_kernels.compute_texture_moments(
            inputs, first, &grouping[0, 0], &lags[0], n_lags, rows
        )


def pool_texture(const float[:, :] rows, int64_t first, const float[::1] window, float[:, :] out):
    cdef aed_matrix inputs = get_matrix(rows), pooled = get_matrix(out)
    check_range("rows.shape[1]", inputs.width, AED_N_MOMENTS)
    check_equal("rows.shape[1] % N_GROUPS", inputs.width % AED_N_GROUPS, 0)
    check_equal("out.shape[1]", pooled.width, inputs.width - AED_N_MOMENTS + AED_N_GROUP_PAIRS)
    check_range("len(window)", window.shape[0], 0, AED_MAX_WINDOW)
    check_range("first", first, 1 - window.shape[0], inputs.n_rows - pooled.n_rows)
    with nogil:
        texture_kernels.pool_texture(inputs, first, &window[0], window.shape[0], pooled)


def compress_norms(
    float[:, :] rows, const float[::1] mean, const float[::1] scales, const float[:, :] projections
):
    cdef aed_matrix inputs = get_matrix(rows), projected = get_matrix(projections)
    check_equal("len(mean)", mean.shape[0], inputs.width)
    check_equal("len(scales)", scales.shape[0], inputs.width)
    check_equal("len(projections)", projected.n_rows, inputs.n_rows)
    with nogil:
        texture_kernels.compress_norms(inputs, &mean[0], &scales[0], projected)
