/* What `weft perf` and its workers share. The command measures nothing itself: for each run it
 * executes fresh workers, sends each a job over a control socket, relays what they have to tell
 * each other, and collects their results. */
#ifndef WEFT_PERF_H
#define WEFT_PERF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PERF_MAGIC 0x77667031U /* changes with the layout of anything sent below */

enum {
    PERF_CONTROL_FD = 3, /* where a worker finds its control socket */
    PERF_MAX_RANKS = 8,
    PERF_MAX_SIZE = 1 << 30,
    PERF_MAX_WINDOW = 1 << 20,
    PERF_MAX_OFFSET = 4095,
    PERF_MAX_TIMEOUT_S = 3600,
    PERF_BARE = 0xffff, /* the contender that uses no library */
};

enum perf_loop {
    PERF_PING_PONG,
    PERF_STREAM,
    PERF_BURST,
    PERF_RPC,
    PERF_PUT,
    PERF_GET,
    PERF_FETCH_ADD,
    PERF_MATCH,
    PERF_PROBE,
    PERF_WAKE_UP,
    PERF_CONNECT,
    PERF_START_UP,
};

enum perf_unit {
    PERF_MICROSECONDS,
    PERF_MILLISECONDS,
    PERF_MILLIONS,
    PERF_THOUSANDS,
    PERF_GIGABYTES,
    PERF_GIGABITS,
    PERF_MEBIBYTES,
};

enum perf_flag {
    /* Of a case. */
    PERF_AM = 1 << 0,
    PERF_STREAM_API = 1 << 1,
    PERF_IOV = 1 << 2,
    PERF_GENERIC = 1 << 3,
    PERF_BOTH_WAYS = 1 << 4,
    PERF_IDLE_PEERS = 1 << 5, /* as many as the window says */
    PERF_RING = 1 << 6,
    PERF_FIXED_SIZE = 1 << 7,
    /* Of the command line. */
    PERF_CHECK = 1 << 8,
    PERF_DISTINCT = 1 << 9,
    PERF_NO_CMA = 1 << 10,
    PERF_THREAD_SAFE = 1 << 11,
    PERF_ALLOCATE = 1 << 12,
    PERF_OPTION_FLAGS = (1 << 13) - PERF_CHECK,
};

struct perf_case {
    const char *name;
    enum perf_loop loop;
    enum perf_unit unit;
    uint32_t flags;
    const char *sizes;   /* the default, as typed on the command line */
    const char *windows; /* likewise; NULL if one message is in flight */
    const char *summary;
};

extern const struct perf_case perf_cases[];
extern const size_t perf_case_count;

struct perf_job {
    uint32_t magic;
    uint32_t case_index;
    uint32_t contender;
    uint32_t flags;
    uint32_t rank;
    uint32_t size;
    uint32_t window;
    uint32_t offset;
    uint32_t duration_us;
    uint32_t timeout_s;
    char transport[64];
};

/* Returns NULL, or why the job cannot be run. */
const char *perf_job_fault(const struct perf_job *job);
unsigned perf_case_ranks(const struct perf_case *c);

struct perf_result {
    double cost;             /* nanoseconds per message, or bytes of memory; 0: not applicable */
    double percentile_ns[3]; /* 50, 99 and 99.9; 0 if the case takes no samples */
    double mtu;              /* 0 if the library reports none */
    double retransmissions;
    double latency_bound; /* 0 or 1 */
};

enum perf_frame_type {
    PERF_FRAME_SHARE, /* once every rank has sent one, every rank gets them all, in rank order */
    PERF_FRAME_RESULT,
    PERF_FRAME_ERROR,
};

struct perf_frame {
    uint32_t type;
    uint32_t length;
    char data[8192];
};

/* Both return false if the other side has gone, or sent something that is no frame. */
bool perf_frame_send(int fd, enum perf_frame_type type, const void *data, size_t length);
bool perf_frame_receive(int fd, struct perf_frame *frame);

uint64_t perf_now_ns(void);
/* Sorts the values and returns the one that this fraction of them lies below. */
double perf_quantile(double *values, size_t count, double fraction);

#endif
