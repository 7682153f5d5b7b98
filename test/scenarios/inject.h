/* Makes the library's allocations and system calls fail, and counts what it holds. */
#ifndef TEST_INJECT_H
#define TEST_INJECT_H

#include <stdbool.h>

struct holdings {
    long blocks, mapped_bytes, descriptors, threads, adapter_objects;
};

/* Of the calls from now on, `count` fail, starting with number `first`. */
void inject_failures(long first, long count);
/* Stops that, and names the first call that failed, or gives NULL if there were too few. */
const char *inject_stop(void);
struct holdings inject_holdings(void);

/* For the wrappers. */

/* Counts a call. If it is to fail, sets errno. */
bool inject_fails(const char *name, int error);
long inject_adapter_objects(void);

/* Both ABIs pass six integers or pointers in registers, so one signature serves every call. */
#define INJECT_ARGUMENTS long a, long b, long c, long d, long e, long f
#define INJECT_BODY(name, error, failure, afterwards)                                              \
    long __wrap_##name(INJECT_ARGUMENTS)                                                           \
    {                                                                                              \
        const long result = (error) != 0 && inject_fails(#name, error)                             \
                                ? (failure)                                                        \
                                : __real_##name(a, b, c, d, e, f);                                 \
        afterwards;                                                                                \
        return result;                                                                             \
    }
#define INJECT(name, error, failure, afterwards)                                                   \
    long __real_##name(INJECT_ARGUMENTS), __wrap_##name(INJECT_ARGUMENTS);                         \
    INJECT_BODY(name, error, failure, afterwards)

#endif
