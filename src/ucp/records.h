/* The counters that contexts, workers and endpoints publish. */
#ifndef UCP_RECORDS_H
#define UCP_RECORDS_H

#include "ucp/api/ucp.h"
#include "ucs/config.h"
#include "ucs/counters.h"

#include <netinet/in.h>

#pragma GCC visibility push(hidden)

enum {
    UCP_TAGS_SHOWN = 4,
    UCP_SETTINGS_SHOWN = 32
};

struct ucp_context_record {
    uint64_t regions, region_bytes;
    char settings[][UCS_CONFIG_TEXT];
};

struct ucp_tag_list {
    uint64_t count, oldest[UCP_TAGS_SHOWN];
};

struct ucp_worker_record {
    uint64_t pending_requests;
    /* These would cost something on every message, so ucp_worker_take_stock samples them. */
    uint64_t posted, unexpected, backlog_bytes;
    struct ucp_tag_list posted_tags, posted_masks, unexpected_tags;
    char application[16];

    uint64_t endpoints, endpoints_created, endpoints_refused, endpoints_closed, endpoints_failed;
    char thread_mode[16], address_name[48], transports[64];
};

struct ucp_socket_record {
    char ip[INET6_ADDRSTRLEN];
    uint16_t port;
};

/* Messages are the application's: tagged, active and stream. Each is counted as it is posted. */
struct ucp_ep_record {
    uint64_t messages_sent, bytes_sent, messages_received, bytes_received;
    uint64_t puts, put_bytes, gets, get_bytes;
    uint64_t atomics, rendezvous_sent, rendezvous_received;
    uint64_t stalls; /* times that a ready link had no room */
    uint64_t failovers, failbacks, replayed, rail_failures;
    uint64_t pending_requests;
    char state[16], error_mode[8], peer[48], peer_transports[64];
    char transport[48], transport_reason[40], last_error[160];
    struct ucp_socket_record local, remote; /* there only if it was made through a listener */
};

extern const struct ucs_schema ucp_worker_schema, ucp_listener_schema;
extern const struct ucs_schema ucp_ep_schema, ucp_socket_ep_schema;

/* Gives the context its record, with its settings. */
bool ucp_context_publish(struct ucp_context *context);
/*
 * Samples the worker's queues. A deep queue is slow to count, so that is done seldom: this returns
 * 0, or the nanoseconds (under a second) after which it should be called again.
 */
uint64_t ucp_worker_take_stock(struct ucp_worker *worker);
/* Brings up to date what an endpoint's record says in words. */
void ucp_ep_describe(struct ucp_ep *ep);
/* Adds the endpoint's counts to the totals that WEFT_STATS prints. Once for each endpoint. */
void ucp_ep_add_to_totals(struct ucp_ep *ep);

#pragma GCC visibility pop

#endif
