#include "check.h"

#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void check(bool holds, const char *text, const char *file, int line)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: check failed: %s\n", file, line, text);
        _exit(EXIT_FAILURE);
    }
}

void *allocate(size_t length)
{
    void *memory = calloc(1, length + 1);

    CHECK(memory != NULL);
    return memory;
}

static uint8_t pattern(size_t offset, unsigned seed)
{
    return (uint8_t)((offset + 1 + ((uint64_t)seed << 20)) * 0x9e3779b97f4a7c15u >> 56) | 1;
}

void fill(void *buffer, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)buffer)[i] = pattern(i, seed);
}

bool is_filled(const void *buffer, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++) {
        if (((const uint8_t *)buffer)[i] != pattern(i, seed)) {
            fprintf(stderr, "byte %zu of %zu is wrong (seed %u)\n", i, length, seed);
            return false;
        }
    }
    return true;
}

bool is_zero(const void *buffer, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)buffer)[i] != 0)
            return false;
    return true;
}

static int count_libucp(struct dl_phdr_info *object, size_t size, void *count)
{
    (void)size;
    if (strstr(object->dlpi_name, "/libucp.so")) {
        CHECK(strcmp(object->dlpi_name, getenv("EXPECTED_LIBUCP")) == 0);
        ++*(int *)count;
    }
    return 0;
}

void check_library(void)
{
    int count = 0;

    if (getenv("EXPECTED_LIBUCP")) {
        dl_iterate_phdr(count_libucp, &count);
        CHECK(count == 1);
    }
}
