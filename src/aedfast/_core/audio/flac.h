/* Frame decoder for FLAC streams (RFC 9639) with a fixed block size and 8, 16 or 24 bits.
 *
 * A subframe is sample[t] = residual[t] + (sum_j coefficient[j] * sample[t - 1 - j] >> shift). This
 * is serial in t, so eight subframes are restored in parallel. The result is exact. The input is
 * untrusted: every read is bounded, and a frame is accepted only if its CRC-16 matches. */
#pragma once

#include "dispatch.h"

#define AED_FLAC_PADDING 8 /* readable bytes that must follow the data */
#define AED_FLAC_MAX_CHANNELS 8

typedef struct {
    int block_size, n_channels, bits;
    int64_t n_samples; /* per channel */
} aed_flac_stream;

typedef struct {
    /* `data` starts with frame `first`. Write the byte offsets of up to max_frames consecutive
     * frames to `starts`, and return their count. */
    int (*find_frames)(const aed_flac_stream *stream, const uint8_t *data, int64_t size,
                       int64_t first, int max_frames, int64_t *starts);
    /* Frame first + i spans bytes [starts[i], starts[i + 1]). Write out (samples, channels) at full
     * scale, as int32 for 24 bits and int16 otherwise. crc_table[k][b] is the CRC-16 of byte b
     * followed by k zeros. Return the number of frames decoded before the first invalid one. */
    int (*decode_frames)(const aed_flac_stream *stream, const uint8_t *data, const int64_t *starts,
                         int n, int64_t first, const uint16_t *crc_table, void *out);
} aed_flac_kernels;

AED_DECLARE_TIERS(aed_flac_kernels)
