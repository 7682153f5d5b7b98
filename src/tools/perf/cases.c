/* The table of cases, and the limits on a job. */
#include "tools/perf/perf.h"

#include <string.h>

const struct perf_case perf_cases[] = {
    {"tag_lat", PERF_PING_PONG, PERF_MICROSECONDS, 0, "8", NULL, "Latency, one way"},
    {"tag_rate", PERF_STREAM, PERF_MILLIONS, 0, "8", "64", "Message rate"},
    {"tag_burst", PERF_BURST, PERF_MILLIONS, 0, "8", "64", "Rate with a reply to each window"},
    {"tag_bw", PERF_STREAM, PERF_GIGABYTES, 0, "1m", "64", "Bandwidth, one way"},
    {"tag_bibw", PERF_STREAM, PERF_GIGABYTES, PERF_BOTH_WAYS, "1m", "64",
     "Bandwidth, both ways together"},
    {"fresh", PERF_PING_PONG, PERF_MICROSECONDS, PERF_CHECK, "32k", NULL,
     "Latency with every byte freshly written, then read"},
    {"am_lat", PERF_PING_PONG, PERF_MICROSECONDS, PERF_AM, "8", NULL, "Active message latency"},
    {"am_rate", PERF_STREAM, PERF_MILLIONS, PERF_AM, "8", "64", "Active message rate"},
    {"am_bw", PERF_STREAM, PERF_GIGABYTES, PERF_AM, "1m", "64", "Active message bandwidth"},
    {"stream_lat", PERF_PING_PONG, PERF_MICROSECONDS, PERF_STREAM_API, "8", NULL,
     "Latency of the stream interface"},
    {"stream_bw", PERF_STREAM, PERF_GIGABYTES, PERF_STREAM_API, "64k", "64",
     "Bandwidth of the stream interface"},
    {"rpc", PERF_RPC, PERF_GIGABITS, 0, "32k", "1:64", "Requests with 32-byte replies"},
    {"iov", PERF_STREAM, PERF_GIGABYTES, PERF_IOV, "64k", "64",
     "Bandwidth, gathered from 64-byte pieces"},
    {"generic", PERF_STREAM, PERF_GIGABYTES, PERF_GENERIC, "64k", "64",
     "Bandwidth through pack and unpack callbacks"},
    {"put", PERF_PUT, PERF_MILLIONS, 0, "8", "64", "Rate of puts, with a flush after each window"},
    {"put_bw", PERF_PUT, PERF_GIGABYTES, 0, "64k", "64", "Bandwidth of the same"},
    {"get", PERF_GET, PERF_MILLIONS, 0, "8", "64", "Rate of gets"},
    {"get_bw", PERF_GET, PERF_GIGABYTES, 0, "64k", "64", "Bandwidth of gets"},
    {"fadd", PERF_FETCH_ADD, PERF_MILLIONS, PERF_FIXED_SIZE, "8", "64", "Rate of fetch-and-add"},
    {"match", PERF_MATCH, PERF_MILLIONS, 0, "8", "2048",
     "A window of any-source receives, matched last first"},
    {"probe", PERF_PROBE, PERF_MILLIONS, 0, "8", "2048",
     "A window of unexpected messages, probed last first"},
    {"wakeup", PERF_WAKE_UP, PERF_MICROSECONDS, 0, "8", NULL,
     "Round trip to a peer asleep on its event descriptor"},
    {"idle", PERF_PING_PONG, PERF_MICROSECONDS, PERF_IDLE_PEERS, "8", "1000",
     "Latency beside a window of idle peers"},
    {"ring", PERF_PING_PONG, PERF_MICROSECONDS, PERF_RING, "8", NULL,
     "One hop in a ring of 8 processes on 2 cores"},
    {"connect", PERF_CONNECT, PERF_THOUSANDS, 0, "8", NULL,
     "Connections to a listener, each with one exchange"},
    {"startup", PERF_START_UP, PERF_MILLISECONDS, 0, "8", NULL, "From ucp_init to the first reply"},
    {"memory", PERF_PING_PONG, PERF_MEBIBYTES, 0, "8", NULL, "PSS of a process after a ping-pong"},
};

const size_t perf_case_count = sizeof(perf_cases) / sizeof(perf_cases[0]);

unsigned perf_case_ranks(const struct perf_case *c)
{
    return c->flags & PERF_RING ? PERF_MAX_RANKS : 2;
}

const char *perf_job_fault(const struct perf_job *job)
{
    if (job->magic != PERF_MAGIC || job->case_index >= perf_case_count)
        return "the other side is not this version of weft perf";

    const struct perf_case *c = &perf_cases[job->case_index];

    if (job->rank >= perf_case_ranks(c) || job->size > PERF_MAX_SIZE || job->window < 1 ||
        job->window > PERF_MAX_WINDOW || job->offset > PERF_MAX_OFFSET || job->timeout_s < 1 ||
        job->timeout_s > PERF_MAX_TIMEOUT_S || (job->flags & ~PERF_OPTION_FLAGS) ||
        ((c->flags & PERF_FIXED_SIZE) && job->size != sizeof(uint64_t)) ||
        !memchr(job->transport, 0, sizeof(job->transport)))
        return "the job is malformed";
    if ((job->flags & (PERF_CHECK | PERF_DISTINCT)) &&
        (uint64_t)(job->size + job->offset) * job->window > 2ULL * PERF_MAX_SIZE)
        return "a window of separate buffers would exceed 2 GiB; lower --window or --size";
    return NULL;
}
