/* One side of one run. This program links no libucp: it opens the one that it is given, so that
 * every library is driven by the same instructions. It serves one job, so its state is global. */
#ifndef WEFT_PERF_WORKER_H
#define WEFT_PERF_WORKER_H

#include "tools/perf/perf.h"

#include <sys/socket.h>

struct perf_run {
    struct perf_job job;
    const struct perf_case *c;
    uint32_t flags; /* the case's and the job's */
    unsigned ranks;
    bool leads; /* rank 0, which keeps the time */
    /* Between two calls of a loop. */
    uint64_t sample_count;
    uint64_t untimed_ns;
    /* Called while waiting for the other ranks, which may still need this one. */
    void (*keep_alive)(void);
};

extern struct perf_run run;

/* Runs on every rank with the same count, a multiple of the window. */
typedef void perf_loop_fn(uint64_t count);

/* main.c */
__attribute__((format(printf, 1, 2))) _Noreturn void perf_fail(const char *format, ...);
/* Fails with errno's text if the result is negative, and returns it otherwise. */
long perf_require(long result, const char *action);
void *perf_allocate(size_t length);
/* Waits for all ranks to call it, and returns what the given one passed, until the next call. */
const struct perf_frame *perf_share(const void *data, size_t length, unsigned from);
/* The address at which the other side reaches this host, with port 0. */
socklen_t perf_own_address(struct sockaddr_storage *address);
/* Records the time since start_ns, unless that is 0, as a sample. Returns the present time. */
uint64_t perf_sample_since(uint64_t start_ns);
double perf_sample_quantile(double fraction);
/* Finds the count that fills the job's duration, and times the loop with it. */
void perf_measure(perf_loop_fn *loop, struct perf_result *result);

/* pattern.c: every message has contents of its own, so stale and misplaced bytes both show. */
void perf_fill(void *buffer, size_t length, uint64_t message);
void perf_verify(const void *buffer, size_t length, uint64_t message);

void perf_run_library(const char *path, struct perf_result *result);
void perf_run_bare(struct perf_result *result);

#endif
