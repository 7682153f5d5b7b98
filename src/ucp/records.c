#include "ucp/core.h"

#include <inttypes.h>
#include <unistd.h>

/* Counting a posted receive takes a hundredth of this, at most. */
#define REST_PER_RECEIVE (2 * UCS_MICROSECOND)

enum {
    CONTEXT_FIELDS = 2 /* before the settings */
};

static struct ucs_field context_fields[CONTEXT_FIELDS + UCP_SETTINGS_SHOWN + 1] = {
    UCS_FIELD(struct ucp_context_record, regions, "mapped/num_regions", NUMBER),
    UCS_FIELD(struct ucp_context_record, region_bytes, "mapped/total_size", NUMBER)};
static struct ucs_schema context_schema = {"ucp/context", sizeof(struct ucp_context_record),
                                           context_fields};

#define WORKER(member, name, type) UCS_FIELD(struct ucp_worker_record, member, name, type)
static const struct ucs_field worker_fields[] = {
    WORKER(address_name, "address_name", TEXT),
    WORKER(thread_mode, "thread_mode", TEXT),
    WORKER(transports, "transports", TEXT),
    WORKER(application, "application", TEXT),
    WORKER(pending_requests, "pending_requests", NUMBER),
    WORKER(backlog_bytes, "backlog_bytes", NUMBER),
    WORKER(posted, "posted/depth", NUMBER),
    WORKER(posted_tags, "posted/tags", HEX_LIST),
    WORKER(posted_masks, "posted/masks", HEX_LIST),
    WORKER(unexpected, "unexpected/depth", NUMBER),
    WORKER(unexpected_tags, "unexpected/tags", HEX_LIST),
    WORKER(endpoints, "num_all_eps", NUMBER),
    WORKER(endpoints_created, "counters/ep_creations", NUMBER),
    WORKER(endpoints_refused, "counters/ep_creation_failures", NUMBER),
    WORKER(endpoints_closed, "counters/ep_closures", NUMBER),
    WORKER(endpoints_failed, "counters/ep_failures", NUMBER),
    {0}};
const struct ucs_schema ucp_worker_schema = {"worker", sizeof(struct ucp_worker_record),
                                             worker_fields};

static const struct ucs_field listener_fields[] = {
    UCS_FIELD(struct ucp_socket_record, ip, "ip", TEXT),
    UCS_FIELD(struct ucp_socket_record, port, "port", NUMBER),
    {0}};
const struct ucs_schema ucp_listener_schema = {"listener", sizeof(struct ucp_socket_record),
                                               listener_fields};

enum {
    SOCKET_FIELDS = 4 /* the first */
};

#define EP(member, type) UCS_FIELD(struct ucp_ep_record, member, #member, type)
static const struct ucs_field ep_fields[] = {
    UCS_FIELD(struct ucp_ep_record, local.ip, "local_address/ip", TEXT),
    UCS_FIELD(struct ucp_ep_record, local.port, "local_address/port", NUMBER),
    UCS_FIELD(struct ucp_ep_record, remote.ip, "remote_address/ip", TEXT),
    UCS_FIELD(struct ucp_ep_record, remote.port, "remote_address/port", NUMBER),
    UCS_FIELD(struct ucp_ep_record, peer, "peer_name", TEXT),
    EP(peer_transports, TEXT),
    EP(transport, TEXT),
    EP(transport_reason, TEXT),
    EP(state, TEXT),
    EP(error_mode, TEXT),
    EP(last_error, TEXT),
    EP(pending_requests, NUMBER),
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
    EP(failovers, NUMBER),
    EP(failbacks, NUMBER),
    EP(replayed, NUMBER),
    EP(rail_failures, NUMBER),
    {0}};
const struct ucs_schema ucp_socket_ep_schema = {"ep", sizeof(struct ucp_ep_record), ep_fields};
const struct ucs_schema ucp_ep_schema = {"ep", offsetof(struct ucp_ep_record, local),
                                         ep_fields + SOCKET_FIELDS};

static void add_setting_fields(void)
{
    static char paths[UCP_SETTINGS_SHOWN][48];
    const struct ucs_config any = {0};
    char value[UCS_CONFIG_TEXT];
    const char *name;

    for (size_t i = 0; i < UCP_SETTINGS_SHOWN && ucs_config_describe(&any, i, &name, value); i++) {
        snprintf(paths[i], sizeof(paths[i]), "settings/%s", name);
        context_fields[CONTEXT_FIELDS + i] =
            (struct ucs_field){paths[i], UCS_FIELD_TEXT, context_schema.size, UCS_CONFIG_TEXT};
        context_schema.size += UCS_CONFIG_TEXT;
    }
}

bool ucp_context_publish(struct ucp_context *context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *name;

    pthread_once(&once, add_setting_fields);
    context->record = ucs_publish(&context_schema, NULL, "%s", context->name);
    for (size_t i = 0; context->record && context_fields[CONTEXT_FIELDS + i].name; i++)
        ucs_config_describe(&context->config, i, &name, context->record->settings[i]);
    return context->record;
}

static void sample_unexpected(struct ucp_worker_record *record, const struct ucp_matcher *matcher)
{
    const size_t shown = MIN(matcher->unexpected_count, UCP_TAGS_SHOWN);
    const struct ucs_list *node = matcher->unexpected.next;

    for (size_t i = 0; i < shown; i++, node = node->next)
        record->unexpected_tags.oldest[i] = ucs_container_of(node, struct ucp_tag_entry, list)->tag;
    record->unexpected_tags.count = shown;
    record->unexpected = matcher->unexpected_count;
}

static size_t sample_posted(struct ucp_worker_record *record, const struct ucp_matcher *matcher)
{
    struct ucp_posted *oldest[UCP_TAGS_SHOWN];
    const size_t depth = ucp_match_list_posted(matcher, oldest, UCP_TAGS_SHOWN);
    const size_t shown = MIN(depth, UCP_TAGS_SHOWN);

    for (size_t i = 0; i < shown; i++) {
        record->posted_tags.oldest[i] = oldest[i]->entry.tag;
        record->posted_masks.oldest[i] = oldest[i]->mask;
    }
    record->posted_tags.count = record->posted_masks.count = shown;
    return record->posted = depth;
}

uint64_t ucp_worker_take_stock(struct ucp_worker *worker)
{
    struct ucp_worker_record *record = worker->record;
    const uint64_t now = ucs_now();

    strcpy(record->application, !worker->background     ? "polling"
                                : worker->duty.sleeping ? "sleeping"
                                                        : "away");
    record->backlog_bytes = worker->backlog_bytes;
    sample_unexpected(record, &worker->matcher);
    if (now < worker->next_stock)
        return worker->next_stock - now;

    const size_t depth = sample_posted(record, &worker->matcher);

    worker->next_stock = now + MIN(depth * REST_PER_RECEIVE, UCS_SECOND - 1);
    return 0;
}

static const char *state_of(const struct ucp_ep *ep)
{
    if (ep->status != UCS_OK)
        return ep->flags & (UCP_EP_CLOSED | UCP_EP_HEARD_BYE) ? "closed" : "failed";
    if (ep->flags & UCP_EP_RECOVERING)
        return "recovering";
    if (ep->flags & UCP_EP_CLOSED)
        return "closing";
    return ucp_ep_is_ready(ep) ? "connected" : "connecting";
}

static const char *reason_for_transport(const struct ucp_ep *ep)
{
    const struct ucp_worker *worker = ep->worker;
    struct ucp_remote_iface remote;
    const unsigned best = ep->peer->address
                              ? ucp_address_choose(worker, ep->peer->address, 0, &remote)
                              : worker->iface_count;

    if (best < worker->iface_count && worker->ifaces[best]->transport == ep->link->transport)
        return "the best that reaches the peer";
    return *ep->record->last_error ? "a better one failed; see last_error" : "the peer chose it";
}

void ucp_ep_describe(struct ucp_ep *ep)
{
    struct ucp_ep_record *record = ep->record;
    char text[sizeof(record->peer_transports)];

    if (!record)
        return;
    strcpy(record->peer, ucp_ep_peer_name(ep, text));
    strcpy(record->state, state_of(ep));
    strcpy(record->error_mode, ep->flags & UCP_EP_PEER_ERRORS ? "peer" : "none");
    if (ep->peer->address && !*record->peer_transports)
        strcpy(record->peer_transports,
               ucp_address_transports(ep->peer->address, text, sizeof(text)));
    if (!ucp_ep_is_ready(ep))
        return;
    ep->transport = ep->link->transport->id;
    snprintf(record->transport, sizeof(record->transport), "%s/%s",
             uct_transport_names[ep->transport], ep->link->iface->device->name);
    strcpy(record->transport_reason, reason_for_transport(ep));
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
