/*
 * Whether the peer's core shares a cache with ours. The system cannot say: the scheduler moves
 * processes, and a hypervisor moves whole processors. So we time the taking of a line from it.
 */
#include "uct/shm/shm.h"

enum {
    NEAR_NANOSECONDS = 50,
    AGREEMENT = 3, /* a peer that has not polled since the last gauging seems near too */
};

#define PERIOD (50 * UCS_MICROSECOND)

void shm_gauge(struct shm_link *link)
{
    const uint64_t now = ucs_now();

    if (now < link->next_gauging)
        return;
    link->next_gauging = now + PERIOD;
    /* Or our earlier stores would be timed too. */
    atomic_thread_fence(memory_order_seq_cst);

    const uint64_t before = ucs_now(), start = ucs_now();

    /* Every poll of the peer's reads this. */
    atomic_fetch_add(&link->ours->posted, 0);

    const uint64_t took = ucs_now() - start, distance = took - MIN(took, start - before);

    link->record->distance = distance;
    link->near_gaugings = distance > NEAR_NANOSECONDS ? 0 : MIN(link->near_gaugings + 1, AGREEMENT);
    link->near = link->near_gaugings == AGREEMENT;
}
