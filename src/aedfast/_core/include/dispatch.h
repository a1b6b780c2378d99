/* Instruction-set tiers and status codes, shared by all kernels.
 *
 * A kernel family declares a struct of function pointers with AED_DECLARE_TIERS(name), and defines
 * it once per tier as AED_TIERED(name). Its binding calls select_<name>(tier) at import. */
#pragma once

#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#endif

/* Bit flags, so that threads combine them with OR. */
enum { AED_OK = 0, AED_NOT_FINITE = 1, AED_NO_MEMORY = 2 };

/* Arrays that Python pads for the kernels are padded to this many floats, on every tier. */
#define AED_PAD 16

#define AED_PASTE(name, tier) name##_##tier
#define AED_JOIN(name, tier) AED_PASTE(name, tier)
#define AED_TIERED(name) AED_JOIN(name, AED_TIER)
#define AED_DECLARE_TIERS(name)                                    \
    extern const name name##_baseline, name##_avx2, name##_avx512; \
    static inline const name *select_##name(int tier) { return AED_SELECT(name, tier); }

#ifdef __x86_64__
#define AED_SELECT(name, tier) \
    ((tier) == 2 ? &name##_avx512 : (tier) == 1 ? &name##_avx2 : &name##_baseline)
#else
#define AED_SELECT(name, tier) ((void)(tier), &name##_baseline)
#endif

#ifdef __x86_64__
/* Inline assembly, because clang-cl does not link the library of __builtin_cpu_supports. */
static inline void aed_read_cpuid(uint32_t leaf, uint32_t regs[4]) {
    __asm__("cpuid"
            : "=a"(regs[0]), "=b"(regs[1]), "=c"(regs[2]), "=d"(regs[3])
            : "a"(leaf), "c"(0));
}
#endif

/* 0 for the baseline, 1 for AVX2, 2 for AVX-512. */
static inline int aed_detect_best_tier(void) {
#ifdef __x86_64__
    const uint32_t fma_xgetbv_avx = 1u << 12 | 1u << 27 | 1u << 28, lzcnt = 1u << 5;
    const uint32_t bmi_avx2_bmi2 = 1u << 3 | 1u << 5 | 1u << 8;
    const uint32_t f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31, ymm = 0x06, zmm = 0xe6;
    uint32_t regs[4], xcr0; /* xcr0: the register sets that the operating system preserves */
    aed_read_cpuid(0, regs);
    if (regs[0] < 7) return 0;
    aed_read_cpuid(1, regs);
    if (~regs[2] & fma_xgetbv_avx) return 0;
    __asm__ volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
    aed_read_cpuid(0x80000001, regs);
    if (~regs[2] & lzcnt) return 0;
    aed_read_cpuid(7, regs);
    if (~regs[1] & bmi_avx2_bmi2 || ~xcr0 & ymm) return 0;
    return ~regs[1] & f_dq_bw_vl || ~xcr0 & zmm ? 1 : 2;
#else
    return 0;
#endif
}

/* Return omp_get_max_threads(), or 0 in a build without OpenMP. */
static inline int aed_get_openmp_threads(void) {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 0;
#endif
}
