/* The contents of checked messages: 64-bit words that rise by a fixed odd step from a start that
 * depends on the message's number. Vectors keep this cheap beside the transfer. */
#include "tools/perf/worker/worker.h"

#include <inttypes.h>
#include <string.h>

typedef uint64_t block __attribute__((vector_size(16)));

#define STEP UINT64_C(0x9e3779b97f4a7c15)

static const block block_step = {2 * STEP, 2 * STEP};

static block first_block(uint64_t message)
{
    uint64_t start = (message + 1) * UINT64_C(0xd1342543de82ef95);

    start ^= start >> 32;
    return (block){start, start + STEP};
}

void perf_fill(void *buffer, size_t length, uint64_t message)
{
    block next = first_block(message);
    char *at = buffer;

#pragma GCC unroll 4
    for (size_t i = length / sizeof(next); i > 0; i--, at += sizeof(next), next += block_step)
        memcpy(at, &next, sizeof(next));

    block tail = next;

    memcpy(at, &tail, length % sizeof(tail));
}

static _Noreturn void report_difference(const uint8_t *got, size_t length, uint64_t message)
{
    uint8_t *wanted = perf_allocate(length);
    size_t at = 0;

    perf_fill(wanted, length, message);
    while (at + 1 < length && got[at] == wanted[at])
        at++;
    perf_fail("wrong data: byte %zu of message %" PRIu64 " is %#x, not %#x", at, message, got[at],
              wanted[at]);
}

void perf_verify(const void *buffer, size_t length, uint64_t message)
{
    block next = first_block(message), difference = {0}, got;
    const char *at = buffer;

#pragma GCC unroll 4
    for (size_t i = length / sizeof(next); i > 0; i--, at += sizeof(next), next += block_step) {
        memcpy(&got, at, sizeof(got));
        difference |= got ^ next;
    }

    block tail = next;

    if (difference[0] || difference[1] || memcmp(at, &tail, length % sizeof(tail)) != 0)
        report_difference(buffer, length, message);
}
