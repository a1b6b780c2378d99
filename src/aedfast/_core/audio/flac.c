#include "flac.h"

#include "simd.h"

#define N_COLUMNS AED_FLAC_MAX_CHANNELS /* subframes restored in parallel, on every tier */
#define MAX_ORDER 32
#define MIN_VALID_BITS 57 /* in a word loaded at any bit offset */
#define MAX_HEADER_BYTES 16

enum { LEFT_SIDE = 8, SIDE_RIGHT, MID_SIDE };

typedef uint32_t sample_row __attribute__((vector_size(4 * N_COLUMNS), may_alias));
typedef int32_t signed_row __attribute__((vector_size(4 * N_COLUMNS), may_alias));

typedef struct {
    sample_row taps[MAX_ORDER], orders, shifts, wasted_bits;
} predictors;

typedef struct {
    const uint8_t *data;
    uint64_t position,
        end; /* in bits. A read past the end returns garbage and sets position > end. */
} bit_reader;

INLINE uint64_t load_word(const uint8_t *data, uint64_t bit) {
    uint64_t word;
    memcpy(&word, data + (bit >> 3), 8);
    return __builtin_bswap64(word) << (bit & 7);
}

INLINE uint32_t read_bits(bit_reader *reader, int n) {
    const uint64_t word = load_word(reader->data, MIN(reader->position, reader->end));
    reader->position += n;
    return word >> 1 >> (63 - n);
}

INLINE uint32_t read_signed(bit_reader *reader, int n) {
    const uint32_t sign = (uint32_t)((1ull << n) >> 1);
    return (read_bits(reader, n) ^ sign) - sign;
}

INLINE uint32_t read_unary(bit_reader *reader) {
    const uint64_t from = reader->position;
    uint64_t word = 0;
    while (reader->position <= reader->end && !(word = load_word(reader->data, reader->position)))
        reader->position += MIN_VALID_BITS;
    reader->position += __builtin_clzll(word | 1) + 1;
    return reader->position - from - 1;
}

INLINE uint32_t decode_zigzag(uint32_t zigzag) { return zigzag >> 1 ^ -(zigzag & 1); }

INLINE int count_frame_samples(const aed_flac_stream *stream, int64_t frame_index) {
    return MIN(stream->block_size, stream->n_samples - frame_index * stream->block_size);
}

/* Return the header's size in bytes, or 0 if `data` is not the header of frame `frame_index`. */
static int parse_header(const aed_flac_stream *stream, const uint8_t *data, int64_t size,
                        int64_t frame_index) {
    static const int depths[] = {0, 8, 12, -1, 16, 20, 24, 32};
    uint8_t header[MAX_HEADER_BYTES] = {0}, crc = 0;
    if (size < 2 || data[0] != 0xff || data[1] != 0xf8) return 0;
    memcpy(header, data, MIN(size, MAX_HEADER_BYTES));
    const int size_code = header[2] >> 4, rate_code = header[2] & 15, layout = header[3] >> 4;
    const int depth = depths[header[3] >> 1 & 7];
    const int leading_ones = __builtin_clz(~((uint32_t)header[4] << 24));
    if (!size_code || rate_code == 15 || layout > MID_SIDE || header[3] & 1) return 0;
    if (leading_ones == 1 || leading_ones > 6) return 0;
    int position = 5;
    int64_t coded_index = header[4] & 0x7f >> leading_ones; /* UTF-8 encoding */
    for (; position < 4 + leading_ones; position++)
        coded_index = coded_index << 6 | (header[position] & 0x3f);
    int n = size_code == 1 ? 192 : size_code < 6 ? 144 << size_code : 1 << size_code;
    if (size_code == 6 || size_code == 7) n = 1 + header[position++];
    if (size_code == 7) n = 1 + ((n - 1) << 8 | header[position++]);
    position += 1 + (rate_code >= 12) + (rate_code >= 13);
    for (int bit = 0; bit < 8 * position; bit++) {
        if (bit % 8 == 0) crc ^= header[bit / 8];
        crc = crc << 1 ^ (crc & 0x80 ? 7 : 0);
    }
    const int matches_stream = (layout < LEFT_SIDE ? layout + 1 : 2) == stream->n_channels &&
                               (!depth || depth == stream->bits) &&
                               n == count_frame_samples(stream, frame_index);
    return !crc && matches_stream && coded_index == frame_index && position <= size ? position : 0;
}

static int find_frames(const aed_flac_stream *stream, const uint8_t *data, int64_t size,
                       int64_t first, int max_frames, int64_t *starts) {
    const uint8_t *position = data, *end = data + size;
    int n = 0;
    for (; n < max_frames && position; position = memchr(position + 1, 0xff, end - position - 1)) {
        if (parse_header(stream, position, end - position, first + n))
            starts[n++] = position - data;
        if (!n) break;
    }
    return n;
}

/* Read batch_size Rice codes per 64-bit load, until a batch does not fit. Return the new `out`. */
INLINE uint32_t *read_rice_codes(bit_reader *reader, int k, uint32_t *out, const uint32_t *stop,
                                 int batch_size) {
    const uint8_t *data = reader->data;
    const uint64_t end = reader->end;
    uint64_t position = reader->position;
    for (; stop - out >= batch_size * N_COLUMNS && position <= end; out += batch_size * N_COLUMNS) {
        uint64_t word = load_word(data, position), n_bits = 0;
        UNROLL for (int i = 0; i < batch_size; i++) {
            const uint64_t zeros = __builtin_clzll(word | 1), length = zeros + k + 1;
            /* The shifted word includes the code's stop bit, which adds 1 << k. */
            out[i * N_COLUMNS] = decode_zigzag((word >> (-length & 63)) + ((zeros - 1) << k));
            word <<= length & 63;
            n_bits += length;
        }
        if (n_bits > MIN_VALID_BITS) break;
        position += n_bits;
    }
    reader->position = position;
    return out;
}

static int read_residual(bit_reader *reader, int n, int order, uint32_t *column) {
    const int method = read_bits(reader, 2), partition_order = read_bits(reader, 4);
    const int partition_size = n >> partition_order;
    if (method > 1 || partition_size << partition_order != n || partition_size < order) return 0;
    uint32_t *out = column + order * N_COLUMNS;
    for (int partition_end = partition_size; partition_end <= n; partition_end += partition_size) {
        const uint32_t *stop = column + partition_end * N_COLUMNS;
        const int k = read_bits(reader, 4 + method);
        if (k == (16 << method) - 1)
            for (const int bits = read_bits(reader, 5); out < stop; out += N_COLUMNS)
                *out = read_signed(reader, bits);
        while (out < stop) {
            out = k < 10   ? read_rice_codes(reader, k, out, stop, 4)
                  : k < 15 ? read_rice_codes(reader, k, out, stop, 3)
                           : read_rice_codes(reader, k, out, stop, 2);
            if (out == stop) break;
            const uint32_t high = read_unary(reader) << k;
            *out = decode_zigzag(high | read_bits(reader, k));
            out += N_COLUMNS;
        }
    }
    return 1;
}

/* Read a subframe's warm-up samples and residual into column c. Return whether it is valid. */
static int read_subframe(bit_reader *reader, int n, int bits, int c, predictors *p,
                         sample_row *rows) {
    static const int fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    uint32_t *column = (uint32_t *)rows + c;
    const int subframe_type = read_bits(reader, 7), is_lpc = subframe_type >= 32;
    const uint32_t wasted_bits = read_bits(reader, 1) ? read_unary(reader) + 1ull : 0;
    if (wasted_bits >= (uint32_t)bits) return 0;
    bits -= p->wasted_bits[c] = wasted_bits;
    if (subframe_type < 2) { /* constant or verbatim */
        for (int t = 0; t < n; t++)
            column[t * N_COLUMNS] = t && !subframe_type ? *column : read_signed(reader, bits);
        return 1;
    }
    const int order = subframe_type - (is_lpc ? 31 : 8);
    if (order < 0 || order > (is_lpc ? MAX_ORDER : 4) || order > n) return 0;
    p->orders[c] = order;
    for (int t = 0; t < order; t++) column[t * N_COLUMNS] = read_signed(reader, bits);
    const int precision = is_lpc ? read_bits(reader, 4) + 1 : 0;
    const int shift = is_lpc ? read_bits(reader, 5) : 0;
    if (precision > 15 || shift > 15) return 0;
    p->shifts[c] = shift;
    for (int j = 0; j < order; j++)
        p->taps[j][c] = is_lpc ? read_signed(reader, precision) : (uint32_t)fixed[order][j];
    return read_residual(reader, n, order, column);
}

/* Sums wrap at 32 bits. The shift is at most 15, so 17 bits are correct, which suffices for a
 * 16-bit stream. For 24 bits, a second sum over the samples >> 12 gives the high bits. */
INLINE void restore_samples(const predictors *p, int n, sample_row *rows, int is_wide) {
    const int unused_bits = is_wide ? 32 - 25 : 32 - 17;
    const sample_row shifts = p->shifts;
    int order = 1;
    for (int c = 0; c < N_COLUMNS; c++) order = MAX(order, (int)p->orders[c]);
    sample_row previous = {0};
    for (int t = 0; t < n; t++) {
        sample_row sum = {0}, coarse = {0};
        for (int j = order - 1; j > 0; j--) {
            sum += p->taps[j] * rows[t - 1 - j];
            if (is_wide) coarse += p->taps[j] * (sample_row)((signed_row)rows[t - 1 - j] >> 12);
        }
        sum += p->taps[0] * previous;
        sample_row prediction = sum >> shifts;
        if (is_wide) {
            coarse += p->taps[0] * (sample_row)((signed_row)previous >> 12);
            coarse += (sample_row)((signed_row)(sum - (coarse << 12)) >> 12);
            prediction |= coarse >> 20 << (31 - shifts) << 1;
        }
        if (t < order) prediction &= (sample_row)(p->orders <= (uint32_t)t);
        rows[t] = previous =
            (sample_row)((signed_row)((rows[t] + prediction) << unused_bits) >> unused_bits);
    }
}

INLINE void store_sample(void *out, int64_t position, uint32_t sample, int is_wide) {
    if (is_wide) ((uint32_t *)out)[position] = sample;
    else ((uint16_t *)out)[position] = sample;
}

/* Interleave the frame that begins in column c. */
INLINE void write_frame(const aed_flac_stream *stream, const predictors *p, const sample_row *rows,
                        int c, int layout, int n, void *out, int is_wide) {
    const int n_channels = stream->n_channels, scale_shift = (is_wide ? 32 : 16) - stream->bits;
    const uint32_t *column = (const uint32_t *)rows + c;
    if (layout < LEFT_SIDE) {
        for (int k = 0; k < n_channels; k++)
            for (int t = 0, shift = p->wasted_bits[c + k] + scale_shift; t < n; t++)
                store_sample(out, t * n_channels + k, column[t * N_COLUMNS + k] << shift, is_wide);
        return;
    }
    const int wasted_a = p->wasted_bits[c], wasted_b = p->wasted_bits[c + 1];
    for (int t = 0; t < n; t++) {
        const uint32_t a = column[t * N_COLUMNS] << wasted_a;
        const uint32_t b = column[t * N_COLUMNS + 1] << wasted_b;
        const uint32_t right = layout == SIDE_RIGHT  ? b
                               : layout == LEFT_SIDE ? a - b
                                                     : a - ((int32_t)b >> 1);
        store_sample(out, 2 * t, (right + (layout == SIDE_RIGHT ? a : b)) << scale_shift, is_wide);
        store_sample(out, 2 * t + 1, right << scale_shift, is_wide);
    }
}

static int is_crc_valid(const uint8_t *data, int64_t size, const uint16_t *table) {
    uint64_t crc = 0;
    for (; size >= 8; data += 8, size -= 8) {
        const uint64_t first_bytes = (data[0] << 8 | data[1]) ^ crc;
        crc = 0;
        UNROLL for (int k = 0; k < 6; k++) crc ^= table[256 * k + data[7 - k]];
        crc ^= table[256 * 6 + (first_bytes & 255)] ^ table[256 * 7 + (first_bytes >> 8)];
    }
    for (; size; size--) crc = (crc << 8 & 0xffff) ^ table[crc >> 8 ^ *data++];
    return !crc;
}

static int read_frame(const aed_flac_stream *stream, const uint8_t *data, int64_t size,
                      int64_t frame_index, const uint16_t *crc_table, int c, predictors *p,
                      sample_row *rows) {
    bit_reader reader = {data, 8 * parse_header(stream, data, size, frame_index), 8 * size};
    if (!reader.position) return 0;
    const int layout = data[3] >> 4, n = count_frame_samples(stream, frame_index);
    const int side = layout < LEFT_SIDE ? -1 : layout != SIDE_RIGHT;
    for (int k = 0; k < stream->n_channels; k++)
        if (!read_subframe(&reader, n, stream->bits + (k == side), c + k, p, rows)) return 0;
    const int64_t n_bytes = CEIL_DIV(reader.position, 8) + 2;
    const int is_last =
        (frame_index + 1) * stream->block_size >= stream->n_samples; /* tags may follow it */
    return (is_last ? n_bytes <= size : n_bytes == size) && is_crc_valid(data, n_bytes, crc_table);
}

INLINE int decode_groups(const aed_flac_stream *stream, const uint8_t *data, const int64_t *starts,
                         int n, int64_t first, const uint16_t *crc_table, char *out,
                         sample_row *rows, int is_wide) {
    const int n_channels = stream->n_channels, group_size = N_COLUMNS / n_channels;
    const int64_t frame_bytes = (int64_t)stream->block_size * n_channels * (is_wide ? 4 : 2);
    for (int group_start = 0; group_start < n; group_start += group_size) {
        predictors p = {0};
        const int stop = MIN(group_start + group_size, n);
        int n_read = group_start;
        while (n_read < stop &&
               read_frame(stream, data + starts[n_read], starts[n_read + 1] - starts[n_read],
                          first + n_read, crc_table, (n_read - group_start) * n_channels, &p, rows))
            n_read++;
        restore_samples(&p, count_frame_samples(stream, first + group_start), rows, is_wide);
        for (int i = group_start; i < n_read; i++)
            write_frame(stream, &p, rows, (i - group_start) * n_channels, data[starts[i] + 3] >> 4,
                        count_frame_samples(stream, first + i), out + i * frame_bytes, is_wide);
        if (n_read < stop) return n_read;
    }
    return n;
}

static int decode_frames(const aed_flac_stream *stream, const uint8_t *data, const int64_t *starts,
                         int n, int64_t first, const uint16_t *crc_table, void *out) {
    const size_t bytes = (MAX_ORDER + stream->block_size + 1) * sizeof(sample_row);
    vf *scratch = v_alloc(CEIL_DIV(bytes, sizeof(vf)));
    if (!scratch) return 0;
    sample_row *rows = (sample_row *)memset(scratch, 0, bytes) + MAX_ORDER;
    n = stream->bits > 16 ? decode_groups(stream, data, starts, n, first, crc_table, out, rows, 1)
                          : decode_groups(stream, data, starts, n, first, crc_table, out, rows, 0);
    v_free(scratch);
    return n;
}

const aed_flac_kernels AED_TIERED(aed_flac_kernels) = {find_frames, decode_frames};
