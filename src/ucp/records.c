#include "ucp/core.h"

#include <inttypes.h>
#include <unistd.h>

static const struct ucs_field no_fields[] = {{0}};
const struct ucs_schema ucp_context_schema = {"ucp/context", 1, no_fields};

#define WORKER(member, name, type) UCS_FIELD(struct ucp_worker_record, member, name, type)
static const struct ucs_field worker_fields[] = {
    WORKER(thread_mode, "thread_mode", TEXT),
    WORKER(endpoints, "num_all_eps", NUMBER),
    WORKER(endpoints_created, "counters/ep_creations", NUMBER),
    WORKER(endpoints_closed, "counters/ep_closures", NUMBER),
    WORKER(endpoints_failed, "counters/ep_failures", NUMBER),
    {0}};
const struct ucs_schema ucp_worker_schema = {"worker", sizeof(struct ucp_worker_record),
                                             worker_fields};

#define EP(member, type) UCS_FIELD(struct ucp_ep_record, member, #member, type)
static const struct ucs_field ep_fields[] = {
    UCS_FIELD(struct ucp_ep_record, peer, "peer_name", TEXT),
    EP(state, TEXT),
    EP(transport, TEXT),
    EP(last_error, TEXT),
    EP(messages_sent, NUMBER),
    EP(bytes_sent, NUMBER),
    EP(messages_received, NUMBER),
    EP(bytes_received, NUMBER),
    EP(puts, NUMBER),
    EP(put_bytes, NUMBER),
    EP(gets, NUMBER),
    EP(get_bytes, NUMBER),
    EP(atomics, NUMBER),
    EP(rendezvous_sent, NUMBER),
    EP(rendezvous_received, NUMBER),
    EP(stalls, NUMBER),
    {0}};
const struct ucs_schema ucp_ep_schema = {"ep", sizeof(struct ucp_ep_record), ep_fields};

void ucp_ep_describe(struct ucp_ep *ep)
{
    struct ucp_ep_record *record = ep->record;
    char peer[UCP_PEER_NAME_MAX];

    if (!record)
        return;
    snprintf(record->peer, sizeof(record->peer), "%s", ucp_ep_peer_name(ep, peer));
    snprintf(record->state, sizeof(record->state), "%s",
             ep->status != UCS_OK        ? "failed"
             : !ucp_ep_is_ready(ep)      ? "connecting"
             : ep->flags & UCP_EP_CLOSED ? "closing"
                                         : "connected");
    if (!ucp_ep_is_ready(ep))
        return;
    ep->transport = ep->link->transport->id;
    snprintf(record->transport, sizeof(record->transport), "%s/%s",
             uct_transport_names[ep->transport], ep->link->iface->device->name);
}

static struct totals {
    _Atomic uint64_t messages_sent, bytes_sent, messages_received, bytes_received;
    _Atomic bool used;
} totals[UCT_TRANSPORTS];

/* A put or an atomic counts as a message sent, and a get as one received. */
void ucp_ep_add_to_totals(struct ucp_ep *ep)
{
    const struct ucp_ep_record *record = ep->record;

    if (!ep->worker->context->config.stats || !record || ep->transport == UCT_TRANSPORTS)
        return;

    struct totals *total = &totals[ep->transport];

    ep->transport = UCT_TRANSPORTS;
    total->used = true;
    total->messages_sent += record->messages_sent + record->puts + record->atomics;
    total->bytes_sent += record->bytes_sent + record->put_bytes;
    total->messages_received += record->messages_received + record->gets;
    total->bytes_received += record->bytes_received + record->get_bytes;
}

static void forget_totals(void)
{
    memset(totals, 0, sizeof(totals));
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_totals);
}

__attribute__((destructor)) static void print_totals(void)
{
    const int rank = ucs_mpi_rank();
    char rank_text[16] = "-";

    ucs_duties_exit();
    if (rank >= 0)
        snprintf(rank_text, sizeof(rank_text), "%d", rank);
    for (const struct totals *total = totals; total < totals + UCT_TRANSPORTS; total++)
        if (total->used)
            fprintf(stderr,
                    "weft: pid %d rank %s: %s sent %" PRIu64 " messages %" PRIu64
                    " bytes, received %" PRIu64 " messages %" PRIu64 " bytes\n",
                    getpid(), rank_text, uct_transport_names[total - totals], total->messages_sent,
                    total->bytes_sent, total->messages_received, total->bytes_received);
}
