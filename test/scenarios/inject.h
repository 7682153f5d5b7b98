/* Makes the library's allocations and system calls fail, and counts what it holds. */
#ifndef TEST_INJECT_H
#define TEST_INJECT_H

struct holdings {
    long blocks, mapped_bytes, descriptors, threads;
};

/* Of the calls from now on, `count` fail, starting with number `first`. */
void inject_failures(long first, long count);
/* Stops that, and names the first call that failed, or gives NULL if there were too few. */
const char *inject_stop(void);
struct holdings inject_holdings(void);

#endif
