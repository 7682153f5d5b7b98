/* What a fuzz target defines. It reports a fault by crashing, as fuzz_check does. */
#ifndef TEST_FUZZ_H
#define TEST_FUZZ_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    FUZZ_SEED_MAX = 1 << 16
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
/* Writes valid input number `index` and returns its size, or 0 past the last one. */
size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX]);

static inline void fuzz_check(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "expected %s\n", what);
        abort();
    }
}

#endif
