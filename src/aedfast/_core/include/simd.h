/* Portable vectors of LANES floats. All code that depends on an instruction set is here. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define N_REGISTERS 32
#define MAP_LANES(F, w)                                                                       \
    F(0, w), F(1, w), F(2, w), F(3, w), F(4, w), F(5, w), F(6, w), F(7, w), F(8, w), F(9, w), \
        F(10, w), F(11, w), F(12, w), F(13, w), F(14, w), F(15, w)
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define N_REGISTERS 16
#define MAP_LANES(F, w) F(0, w), F(1, w), F(2, w), F(3, w), F(4, w), F(5, w), F(6, w), F(7, w)
#else
#if defined(__SSE2__)
#include <emmintrin.h>
#define N_REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define N_REGISTERS 32
#else
#error "aedfast needs an x86-64 or AArch64 processor"
#endif
#define LANES 4
#define MAP_LANES(F, w) F(0, w), F(1, w), F(2, w), F(3, w)
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1") /* or GCC extends UNROLL to the outer loop */
#endif
/* Hide a pointer's derivation, or GCC may recompute it at every use in a loop. */
#define HIDE_FROM_OPTIMIZER(pointer) __asm__("" : "+r"(pointer))
/* Force one load into a register, or GCC may read the vector from memory at every use. */
#ifdef __SSE2__
#define PIN_TO_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define PIN_TO_REGISTER(vector) __asm__("" : "+w"(vector))
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

typedef float vf __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t vi __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t vu __attribute__((vector_size(4 * LANES), may_alias));
typedef float vf_unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double vd_unaligned __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

/* Allocate n uninitialised, cache-line-aligned vectors, or return NULL. Free with v_free. */
static inline vf *v_alloc(size_t n) {
    size_t bytes = ROUND_UP(MAX(n, 1) * sizeof(vf), 64);
#ifdef _WIN32
    return _aligned_malloc(bytes, 64);
#else
    return aligned_alloc(64, bytes);
#endif
}

static inline void v_free(void *p) {
#ifdef _WIN32
    _aligned_free(p);
#else
    free(p);
#endif
}

#define LANE_CONSTANT(i, x) x
#define LANE_INDEX(i, x) i
#define V_ZERO ((vf){0})
#define V_INDEX ((vi){MAP_LANES(LANE_INDEX, 0)})

INLINE vf v_splat(float x) { return (vf){MAP_LANES(LANE_CONSTANT, x)}; }
INLINE vf v_load(const float *p) { return *(const vf_unaligned *)p; }
INLINE void v_store(float *p, vf x) { *(vf_unaligned *)p = x; }
INLINE vf v_mask(vi mask, vf x) { return (vf)(mask & (vi)x); }
INLINE vf v_select(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf v_abs(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf v_copy_sign(vf magnitude, vf sign) {
    return (vf)((vi)magnitude | ((vi)sign & INT32_MIN));
}

/* The address may lie past the end of the array. */
INLINE void v_prefetch(const void *p, size_t offset_bytes) {
    __builtin_prefetch((const void *)((uintptr_t)p + offset_bytes), 0, 2);
}

/* Enable flush-to-zero on this thread, since a subnormal operand costs over 100 cycles. Pass the
 * returned mode to v_restore_mode before returning to the caller. */
#ifdef __SSE2__
INLINE void v_restore_mode(uint64_t fp_mode) { _mm_setcsr(fp_mode); }
INLINE uint64_t v_flush_subnormals(void) {
    uint64_t fp_mode = _mm_getcsr();
    v_restore_mode(fp_mode | 0x8040);
    return fp_mode;
}
#else
INLINE void v_restore_mode(uint64_t fp_mode) {
    __asm__ volatile("msr fpcr, %0" ::"r"(fp_mode) : "memory");
}
INLINE uint64_t v_flush_subnormals(void) {
    uint64_t fp_mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(fp_mode));
    v_restore_mode(fp_mode | 1 << 24);
    return fp_mode;
}
#endif

/* v_load_n and v_store_n access only the first n floats, 0 <= n <= LANES; other lanes load as zero.
 * v_compare_greater returns a mask with bit i set where a[i] > b[i]. */
#if LANES == 16
INLINE vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf v_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf v_sqrt(vf x) { return _mm512_sqrt_ps(x); }
INLINE unsigned v_compare_greater(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE vf v_load_n(const float *p, int n) { return _mm512_maskz_loadu_ps((1u << n) - 1, p); }
INLINE void v_store_n(float *p, vf x, int n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, x); }
#else
#if LANES == 8
INLINE vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf v_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf v_sqrt(vf x) { return _mm256_sqrt_ps(x); }
INLINE unsigned v_compare_greater(vf a, vf b) { return _mm256_movemask_ps((vf)(a > b)); }
INLINE vf v_load_n(const float *p, int n) { return _mm256_maskload_ps(p, (__m256i)(V_INDEX < n)); }
#else
#ifdef __SSE2__
INLINE vf v_max(vf a, vf b) { return _mm_max_ps(a, b); }
INLINE vf v_min(vf a, vf b) { return _mm_min_ps(a, b); }
INLINE vf v_sqrt(vf x) { return _mm_sqrt_ps(x); }
INLINE unsigned v_compare_greater(vf a, vf b) { return _mm_movemask_ps((vf)(a > b)); }
#else
INLINE vf v_max(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf v_min(vf a, vf b) { return vminq_f32(a, b); }
INLINE vf v_sqrt(vf x) { return vsqrtq_f32(x); }
INLINE unsigned v_compare_greater(vf a, vf b) { return vaddvq_s32((a > b) & (vi){1, 2, 4, 8}); }
#endif
INLINE vf v_load_n(const float *p, int n) {
    if (n == LANES) return v_load(p);
    return (vf){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
}
#endif
INLINE void v_store_n(float *p, vf x, int n) {
    if (n == LANES) v_store(p, x);
    else
        for (int i = 0; i < n; i++) p[i] = x[i];
}
#endif

/* sqrt(x) for finite x >= 0, to 2e-7 relative. The exact AVX-512 instruction is 6x slower. */
INLINE vf v_approx_sqrt(vf x) {
#if LANES == 16
    vf inverse = _mm512_rsqrt14_ps(v_max(x, v_splat(1.2e-38f))), root = x * inverse;
    return root * (1.5f - 0.5f * inverse * root);
#else
    return v_sqrt(x);
#endif
}

/* Vectors of int16. v_madd_u8_i8 multiplies unsigned by signed bytes and adds adjacent products,
 * whose sum must not overflow. v_add_pairs adds adjacent elements in 32 bits. */
typedef int16_t vs __attribute__((vector_size(4 * LANES), may_alias));
#if LANES == 16
INLINE vs v_madd_u8_i8(vu a, vu b) { return (vs)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE vi v_add_pairs(vs x) { return (vi)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
#elif LANES == 8
INLINE vs v_madd_u8_i8(vu a, vu b) { return (vs)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE vi v_add_pairs(vs x) { return (vi)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
#else
INLINE vs v_madd_u8_i8(vu a, vu b) {
    return (vs)(a & 0x00ff00ff) * ((vs)(b << 8) >> 8) + (vs)(a >> 8 & 0x00ff00ff) * ((vs)b >> 8);
}
INLINE vi v_add_pairs(vs x) { return ((vi)((vu)x << 16) >> 16) + ((vi)x >> 16); }
#endif

/* v_madd_i16 multiplies 16-bit integers and adds adjacent products in 32 bits. */
#if LANES == 16
#define I16_INTRINSIC(name, a, b) _mm512_##name##_epi16((__m512i)(a), (__m512i)(b))
#elif LANES == 8
#define I16_INTRINSIC(name, a, b) _mm256_##name##_epi16((__m256i)(a), (__m256i)(b))
#elif defined(__SSE2__)
#define I16_INTRINSIC(name, a, b) _mm_##name##_epi16((__m128i)(a), (__m128i)(b))
#endif
#ifdef I16_INTRINSIC
INLINE vs v_max_i16(vs a, vs b) { return (vs)I16_INTRINSIC(max, a, b); }
INLINE vs v_min_i16(vs a, vs b) { return (vs)I16_INTRINSIC(min, a, b); }
INLINE vi v_madd_i16(vs a, vs b) { return (vi)I16_INTRINSIC(madd, a, b); }
#else
INLINE vs v_max_i16(vs a, vs b) { return vmaxq_s16(a, b); }
INLINE vs v_min_i16(vs a, vs b) { return vminq_s16(a, b); }
INLINE vi v_madd_i16(vs a, vs b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#endif
INLINE vs v_abs_i16(vs x) {
#if LANES == 16
    return (vs)_mm512_abs_epi16((__m512i)x);
#elif LANES == 8
    return (vs)_mm256_abs_epi16((__m256i)x);
#else
    return v_max_i16(x, -x);
#endif
}

/* Broadcast the four bytes at p to every lane. */
INLINE vu v_splat_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return (vu){MAP_LANES(LANE_CONSTANT, word)};
}

/* Add a vector of floats to LANES doubles in memory. */
INLINE void v_add_to_doubles(double *p, vf x) {
#if LANES == 16
    _mm512_storeu_pd(p, _mm512_loadu_pd(p) + _mm512_cvtps_pd(_mm512_castps512_ps256(x)));
    _mm512_storeu_pd(p + 8, _mm512_loadu_pd(p + 8) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)));
#elif LANES == 8
    _mm256_storeu_pd(p, _mm256_loadu_pd(p) + _mm256_cvtps_pd(_mm256_castps256_ps128(x)));
    _mm256_storeu_pd(p + 4, _mm256_loadu_pd(p + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
#else
    *(vd_unaligned *)p += __builtin_convertvector(x, vd_unaligned);
#endif
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif
#define EVEN_BLOCKS(i, w) ((i) & (w) ? LANES + (i) - (w) : (i))
#define ODD_BLOCKS(i, w) ((i) & (w) ? LANES + (i) : (i) + (w) % LANES)
#define SWAP_CASE(w)                                   \
    case w:                                            \
        *a = SHUFFLE(x, y, MAP_LANES(EVEN_BLOCKS, w)); \
        *b = SHUFFLE(x, y, MAP_LANES(ODD_BLOCKS, w));  \
        break;

/* Exchange the odd blocks of `width` lanes in a with the even blocks in b. */
INLINE void v_swap_blocks(vf *a, vf *b, int width) {
    vf x = *a, y = *b;
    switch (width) { SWAP_CASE(1) SWAP_CASE(2) SWAP_CASE(4) SWAP_CASE(8) }
}

#define LOG2_LANES (LANES == 16 ? 4 : LANES == 8 ? 3 : 2)

INLINE void v_transpose(vf rows[LANES]) {
    UNROLL for (int stage = 0; stage < LOG2_LANES; stage++) {
        UNROLL for (int i = 0; i < LANES; i++)
            if (!(i >> stage & 1)) v_swap_blocks(&rows[i], &rows[i + (1 << stage)], 1 << stage);
    }
}

/* Transposing load: lane i of columns[c] is 32-bit word c of row i. `pitch` is in bytes. */
INLINE void v_load_columns(const char *rows, int64_t pitch, vf columns[LANES]) {
#if LANES == 8 /* half-vector loads avoid shuffles across the 128-bit halves */
    UNROLL for (int c = 0; c < 8; c += 4) {
        vf x[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const char *row = rows + i * pitch + 4 * c;
            x[i] = _mm256_loadu2_m128((const float *)(row + 4 * pitch), (const float *)row);
        }
        const vf a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
        const vf d = _mm256_unpackhi_ps(x[0], x[1]), e = _mm256_unpackhi_ps(x[2], x[3]);
        columns[c] = _mm256_shuffle_ps(a, b, 0x44), columns[c + 1] = _mm256_shuffle_ps(a, b, 0xee);
        columns[c + 2] = _mm256_shuffle_ps(d, e, 0x44),
                    columns[c + 3] = _mm256_shuffle_ps(d, e, 0xee);
    }
#else
    UNROLL for (int i = 0; i < LANES; i++) memcpy(columns + i, rows + i * pitch, sizeof(vf));
    v_transpose(columns);
#endif
}

/* Lane i of the result is the sum of rows[i]. The rows are overwritten. */
#define SUM_ROWS(rows, type)                                       \
    UNROLL for (int stage = LOG2_LANES - 1; stage >= 0; stage--) { \
        UNROLL for (int i = 0; i < 1 << stage; i++) {              \
            vf a = (vf)rows[i], b = (vf)rows[i + (1 << stage)];    \
            v_swap_blocks(&a, &b, 1 << stage);                     \
            rows[i] = (type)a + (type)b;                           \
        }                                                          \
    }                                                              \
    return rows[0]

INLINE vf v_sum_rows(vf rows[LANES]) { SUM_ROWS(rows, vf); }
INLINE vu v_sum_rows_u32(vu rows[LANES]) { SUM_ROWS(rows, vu); }

INLINE float v_reduce_sum(vf x) {
    UNROLL for (int stage = LOG2_LANES - 1; stage >= 0; stage--) {
        vf y = x;
        v_swap_blocks(&x, &y, 1 << stage);
        x += y;
    }
    return x[0];
}

INLINE float v_reduce_max(vf x) {
    UNROLL for (int stage = LOG2_LANES - 1; stage >= 0; stage--) {
        vf y = x;
        v_swap_blocks(&x, &y, 1 << stage);
        x = v_max(x, y);
    }
    return x[0];
}

/* 2^x for x < 127, to 2e-7 relative. NaN and x <= -60 give exactly zero, so that products of the
 * result stay out of the slow subnormal range. */
INLINE vf v_exp2(vf x) {
#if LANES == 16
    vf f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    const float rounding_constant = 12582912.0f; /* 1.5 * 2^23: adding it rounds to an integer */
    vf shifted = (x - 0.5f) + rounding_constant, f = x - (shifted - rounding_constant);
#endif
    vf p = ((0.001867146f * f + 0.009016997f) * f + 0.055799937f) * f + 0.240164444f;
    p = (p * f + 0.693151312f) * f + 1.0f;
#if LANES == 16
    return _mm512_maskz_scalef_ps(v_compare_greater(x, v_splat(-60)), p, x);
#else
    return v_mask(x > -60.0f, (vf)((vu)p + ((vu)shifted << 23)));
#endif
}

/* 2^(x - max_x) times a constant near 1, to 4e-6 relative, for x <= max_x and |max_x| < 1e31. It is
 * twice as fast as v_exp2 and requires flush-to-zero. NaN gives NaN or zero. */
INLINE vf v_approx_exp2(vf x, vf max_x) {
#if LANES == 16
    x -= max_x;
    vf f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vf p = (((0.013426693f * f + 0.052242461f) * f + 0.241280211f) * f + 0.693044844f) * f + 1.0f;
    return _mm512_scalef_ps(p, x);
#elif defined(__SSE2__)
    /* In fixed point, x - max_x has the layout of a float's exponent and mantissa m. One saturating
     * subtraction adds the bias and clamps at zero. On [1, 2) the minimax quartic for 2^m has
     * almost no cubic term, so it takes three FMAs. Its error is zero at `biased_zero`. */
    const vi biased_zero = (vi){0} + 0x3c60ffff;
    const vf distance = max_x * 0x1p23f - x * 0x1p23f;
#if LANES == 8
    const vi bits = (vi)_mm256_subs_epu16((__m256i)biased_zero, _mm256_cvttps_epi32(distance));
#else
    const vi bits = (vi)_mm_subs_epu16((__m128i)biased_zero, _mm_cvttps_epi32(distance));
#endif
    const vf m = (vf)(bits | 0x3f800000), u = m * m + 6.1367598f;
    return (u * u + (24.019129f * m + 0.88728236f)) * (vf)(bits & 0x7f800000);
#else
    x = vmaxnmq_f32(x - max_x, v_splat(-127)); /* -127 gives zero exponent bits */
    vf shifted = x + 12582912.0f, f = x - (shifted - 12582912.0f);
    vf p = (((0.009582853f * f + 0.055906428f) * f + 0.240240986f) * f + 0.693124193f) * f + 1.0f;
    return (vf)((vu)p + ((vu)shifted << 23));
#endif
}

/* log2(x) for positive normal x, to 2e-7 absolute plus one rounding. */
INLINE vf v_log2(vf x) {
    vi exponent = (vi)((vu)x - 0x3f2aaaab) >> 23; /* leaves a mantissa from 2/3 to 4/3 */
    vf f = (vf)((vu)x - ((vu)exponent << 23)) - 1.0f;
    vf p = ((-0.231983356f * f + 0.252028877f) * f - 0.234679364f) * f + 0.284587561f;
    p = (((p * f - 0.3609277f) * f + 0.481019737f) * f - 0.721343931f) * f + 1.442694085f;
    return p * f + __builtin_convertvector(exponent, vf);
}

/* Transpose rows to lanes: columns[c] is column c of n_rows <= LANES rows that are `stride` floats
 * apart. Unused lanes repeat the last row. */
INLINE void v_gather_block(const float *rows, int64_t stride, int n_rows, int n_columns,
                           vf columns[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++) {
        columns[i] = n_columns == LANES ? v_load(rows) : v_load_n(rows, n_columns);
        if (i + 1 < n_rows) rows += stride;
    }
    v_transpose(columns);
}

/* Transpose lanes to rows: the inverse of v_gather_block, for any number of columns. */
INLINE void v_scatter_rows(const vf *columns, int step, int n_columns, float *rows, int64_t stride,
                           int n_rows) {
    for (int c = 0; c < n_columns; c += LANES) {
        int width = MIN(LANES, n_columns - c);
        vf block[LANES];
        UNROLL for (int i = 0; i < LANES; i++) block[i] = columns[(c + MIN(i, width - 1)) * step];
        v_transpose(block);
        UNROLL for (int i = 0; i < LANES; i++)
            if (i < n_rows) v_store_n(rows + i * stride + c, block[i], width);
    }
}
