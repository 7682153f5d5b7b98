/* The counters that contexts, workers and endpoints publish. */
#ifndef UCP_RECORDS_H
#define UCP_RECORDS_H

#include "ucp/api/ucp.h"
#include "ucs/counters.h"

#pragma GCC visibility push(hidden)

struct ucp_worker_record {
    uint64_t endpoints, endpoints_created, endpoints_closed, endpoints_failed;
    char thread_mode[16];
};

/* Messages are the application's: tagged, active and stream. Each is counted as it is posted. */
struct ucp_ep_record {
    uint64_t messages_sent, bytes_sent, messages_received, bytes_received;
    uint64_t puts, put_bytes, gets, get_bytes;
    uint64_t atomics, rendezvous_sent, rendezvous_received;
    uint64_t stalls; /* times that a ready link had no room */
    char state[16], transport[48], peer[48], last_error[160];
};

extern const struct ucs_schema ucp_context_schema, ucp_worker_schema, ucp_ep_schema;

/* Brings up to date what an endpoint's record says in words. */
void ucp_ep_describe(struct ucp_ep *ep);
/* Adds the endpoint's counts to the totals that WEFT_STATS prints. Once for each endpoint. */
void ucp_ep_add_to_totals(struct ucp_ep *ep);

#pragma GCC visibility pop

#endif
