/* A view of mono samples. Kernels read int16 samples directly, because a separate conversion pass
 * would cost a fifth as much as the whole analysis. */
#pragma once

#include <stdint.h>

typedef struct {
    const void *samples;
    int64_t n_samples;
    int sample_bytes; /* 4 for float32, or 2 for int16 with a full scale of 32768 */
} aed_signal;
