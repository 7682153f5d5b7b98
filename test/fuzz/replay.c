/* Stands in for libFuzzer: gives a target its seeds, and a fixed series of damaged copies. */
#include "fuzz.h"

#include <limits.h>
#include <string.h>

enum {
    ROUNDS = 1000 /* for each seed */
};

static uint8_t seed[FUZZ_SEED_MAX], input[FUZZ_SEED_MAX];

static size_t below(size_t limit)
{
    static unsigned short state[3] = {1, 2, 3};

    return (size_t)nrand48(state) % limit;
}

static size_t damage(size_t size)
{
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff};
    const size_t at = below(size), from = below(size);

    switch (below(8)) {
    case 0:
        return at + 1;
    case 1:
        memmove(input + at, input + from, below(size - (at > from ? at : from)));
        break;
    case 2:
    case 3:
        input[at] = edges[below(sizeof(edges))];
        break;
    default:
        input[at] ^= 1U << below(CHAR_BIT);
    }
    return size;
}

/* From a block of the exact size, so that a sanitizer sees a read past the end. */
static void run(size_t size)
{
    uint8_t *copy = malloc(size);

    fuzz_check(copy != NULL, "memory");
    LLVMFuzzerTestOneInput(memcpy(copy, input, size), size);
    free(copy);
}

static void replay(size_t size)
{
    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t length = size;

        memcpy(input, seed, size);
        for (size_t faults = round ? 1 + below(4) : 0; faults; faults--)
            length = damage(length);
        run(length);
    }
}

static void write_seed(const char *directory, unsigned index, size_t size)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/seed%u", directory, index);

    FILE *file = fopen(path, "w");

    fuzz_check(file && fwrite(seed, size, 1, file) == 1 && fclose(file) == 0, "to write a seed");
}

/* Weak, so that libFuzzer's takes its place. */
__attribute__((weak)) int main(int argc, char **argv)
{
    const bool writes = argc == 3 && strcmp(argv[1], "--write-seeds") == 0;
    unsigned index = 0;

    for (size_t size; (size = fuzz_seed(index, seed)) != 0; index++) {
        if (writes)
            write_seed(argv[2], index, size);
        else
            replay(size);
    }
    fuzz_check(index > 0, "a seed");
    return 0;
}
