/* Links: finding, timing and ending them. */
#include "ucs/counters.h"
#include "ucs/process.h"
#include "uct/dgram/internal.h"

#include <stdlib.h>

enum {
    TICKS_PER_SECOND = UCS_SECOND / UCT_DGRAM_TICK,
    OFFER_TICKS = 4 * TICKS_PER_SECOND,
    KEEPALIVE_TICKS = 2 * TICKS_PER_SECOND,
    /* A packet size below what the peer takes is questioned after this. */
    SHRUNK_TICKS = 30 * TICKS_PER_SECOND,
    /* Enough polls to empty a full device, if it never is found empty. */
    DRAIN_POLLS = 4096,
    REST_PER_LINK = 100, /* nanoseconds; several times what it takes to look at one */
};

#define FIELD(member, name) UCS_FIELD(struct uct_dgram_counters, member, name, NUMBER)
static const struct ucs_field iface_fields[] = {
    FIELD(links, "links"),
    FIELD(capacity, "receive_capacity"),
    FIELD(malformed, "drops/malformed"),
    FIELD(foreign, "drops/foreign"),
    FIELD(replayed, "drops/replayed"),
    FIELD(unstored, "drops/no_room"),
    FIELD(overflowed, "drops/socket_full"),
    FIELD(reposts, "reposts"),
    FIELD(repost_batches, "repost_batches"),
    {0},
};
#undef FIELD

#define FIELD(member, name) UCS_FIELD(struct uct_dgram_link_counters, member, name, NUMBER)
static const struct ucs_field link_fields[] = {
    UCS_FIELD(struct uct_dgram_link_counters, peer, "peer", TEXT),
    FIELD(outstanding, "outstanding"),
    FIELD(mtu, "mtu"),
    FIELD(window, "window"),
    FIELD(in_flight, "in_flight"),
    FIELD(rtt, "rtt_ns"),
    FIELD(min_rtt, "min_rtt_ns"),
    FIELD(packets_sent, "tx/packets"),
    FIELD(packets_received, "rx/packets"),
    FIELD(out_of_order, "rx/out_of_order"),
    FIELD(retransmissions, "tx/retransmissions"),
    FIELD(probes, "tx/probes"),
    {0},
};
#undef FIELD

static const struct ucs_schema iface_schema = {"iface", sizeof(struct uct_dgram_counters),
                                               iface_fields};
static const struct ucs_schema link_schema = {"dgram", sizeof(struct uct_dgram_link_counters),
                                              link_fields};

/* The largest holds one whole message, or two of half the size with their protocols' headers. */
static const size_t pool_sizes[UCT_DGRAM_POOLS] = {64, 1 << 10, 8 << 10,
                                                   UCT_DGRAM_MAX_MESSAGE + 1024};

ucs_status_t uct_dgram_init(struct uct_dgram *engine, const struct uct_dgram_setup *setup,
                            const char *name)
{
    *engine = (struct uct_dgram){.base = engine->base,
                                 .setup = *setup,
                                 .deadline = UCT_DGRAM_NEVER,
                                 .tick_at = UCT_DGRAM_NEVER};
    ucs_list_init(&engine->links);
    ucs_list_init(&engine->senders);
    ucs_list_init(&engine->timed);
    ucs_list_init(&engine->stalled);
    for (unsigned i = 0; i < UCT_DGRAM_POOLS; i++)
        ucs_pool_init(&engine->pools[i], pool_sizes[i]);
    engine->counters = ucs_publish(&iface_schema, engine->base.host->record, "%s", name);
    if (!engine->counters)
        return UCS_ERR_NO_MEMORY;
    engine->counters->capacity = setup->capacity;
    return UCS_OK;
}

void uct_dgram_cleanup(struct uct_dgram *engine)
{
    ucs_list_for_each (node, &engine->links)
        uct_dgram_free_link(ucs_container_of(node, struct uct_dgram_link, listed));
    for (unsigned i = 0; i < UCT_DGRAM_POOLS; i++)
        ucs_pool_cleanup(&engine->pools[i]);
    ucs_unpublish(engine->counters);
    free(engine->slots);
}

struct ucs_pool *uct_dgram_pool(struct uct_dgram *engine, size_t size)
{
    unsigned i = 0;

    while (i < UCT_DGRAM_POOLS - 1 && pool_sizes[i] < size)
        i++;
    return &engine->pools[i];
}

/* The table stays at most half full, so that a free slot is always near. */
static bool make_slot(struct uct_dgram *engine)
{
    if (engine->counters->links >= engine->slot_count / 2) {
        const uint32_t count = MAX(2 * engine->slot_count, 16);
        struct uct_dgram_link **slots = reallocarray(engine->slots, count, sizeof(*slots));

        if (!slots)
            return false;
        memset(slots + engine->slot_count, 0, (count - engine->slot_count) * sizeof(*slots));
        engine->slots = slots;
        engine->slot_count = count;
    }
    while (engine->slots[engine->next_slot])
        engine->next_slot = (engine->next_slot + 1) % engine->slot_count;
    return true;
}

void uct_dgram_new_epoch(struct uct_dgram_link *link)
{
    link->token = (ucs_random() | 1) << 32 | (uint32_t)link->token;
}

struct uct_dgram_link *uct_dgram_new_link(struct uct_dgram *engine, const struct uct_dial *dial)
{
    struct uct_dgram_link *link = make_slot(engine) ? malloc(sizeof(*link)) : NULL;

    if (!link)
        return NULL;
    *link = (struct uct_dgram_link){.state = dial ? UCT_DGRAM_DIALLING : UCT_DGRAM_OFFERED,
                                    .token = engine->next_slot,
                                    .ack_at = UCT_DGRAM_NEVER,
                                    .retry_at = UCT_DGRAM_NEVER,
                                    .queue.limit = UCT_DGRAM_SPAN};
    uct_dgram_new_epoch(link);
    uct_link_init(&link->base, &engine->base, dial);
    link->base.max_message = UCT_DGRAM_MAX_MESSAGE;
    ucs_list_init(&link->sending);
    ucs_list_init(&link->timed);
    ucs_list_init(&link->stalled);
    ucs_list_append(&engine->links, &link->listed);
    engine->slots[engine->next_slot] = link;
    engine->counters->links++;
    engine->offers += !dial;
    engine->tick_at = MIN(engine->tick_at, engine->now + UCT_DGRAM_TICK);
    engine->base.active = true;
    return link;
}

void uct_dgram_free_link(struct uct_dgram_link *link)
{
    struct uct_dgram *engine = uct_dgram_of(link);

    ucs_list_remove(&link->listed);
    ucs_list_remove(&link->sending);
    ucs_list_remove(&link->timed);
    ucs_list_remove(&link->stalled);
    engine->slots[(uint32_t)link->token] = NULL;
    engine->offers -= link->state == UCT_DGRAM_OFFERED;
    engine->counters->links--;
    uct_dgram_empty_inbox(link);
    ucs_unpublish(link->counters);
    free(link->recovery.flights);
    free(link->dialling);
    free(link);
}

struct uct_dgram_link *uct_dgram_find(const struct uct_dgram *engine, uint64_t token)
{
    const uint32_t slot = (uint32_t)token;
    struct uct_dgram_link *link = slot < engine->slot_count ? engine->slots[slot] : NULL;

    return link && link->token == token ? link : NULL;
}

bool uct_dgram_open(struct uct_dgram_link *link)
{
    link->counters = ucs_publish(&link_schema, link->base.record, "%u", (uint32_t)link->token);
    if (!link->counters) {
        uct_dgram_end(link, UCS_ERR_NO_MEMORY, "cannot be served, as memory is short", 0);
        return false;
    }
    uct_dgram_of(link)->setup.driver->name(&link->path, link->counters->peer);
    link->state = UCT_DGRAM_OPEN;
    link->retry_at = UCT_DGRAM_NEVER;
    link->base.ready = true;
    uct_dgram_start_recovery(link);
    return true;
}

void uct_dgram_end(struct uct_dgram_link *link, ucs_status_t status, const char *cause,
                   uint64_t grace)
{
    if (link->state >= UCT_DGRAM_ENDING)
        return;
    link->state = UCT_DGRAM_ENDING;
    link->end_status = status;
    link->end_cause = cause;
    link->attempts = grace ? DRAIN_POLLS : 0;
    uct_dgram_schedule(link, &link->retry_at, grace);
}

static void lose_peer(struct uct_dgram_link *link, ucs_status_t status, const char *cause)
{
    if (link->state == UCT_DGRAM_OPEN)
        uct_dgram_end(link, status, cause, UCT_DGRAM_GRACE);
    else
        uct_dgram_end(link, UCS_ERR_UNREACHABLE, cause, 0);
}

void uct_dgram_disconnect(struct uct_dgram_link *link, ucs_status_t status, uint64_t now)
{
    uct_dgram_of(link)->now = now;
    if (link->state == UCT_DGRAM_OPEN) {
        /* It is the last chance for what is queued, and loss is no worse than not sending. */
        link->recovery.window = UINT32_MAX;
        while (uct_dgram_push(link, now))
            continue;
    }
    /* Twice, since nothing will repeat it, and it may carry an ack that the peer waits for. */
    for (int i = 0; i < 2 && link->counters; i++)
        uct_dgram_send_ack(link, UCT_DGRAM_CLOSE, 0);
    link->state = UCT_DGRAM_ENDED;
    uct_dgram_release(link, link->queue.queued, status);
    uct_dgram_free_link(link);
}

void uct_dgram_input(struct uct_dgram *engine, const void *packet, size_t length,
                     const struct uct_dgram_path *source, uint64_t now)
{
    const struct uct_dgram_header *header = packet;

    engine->now = now;
    if (ucs_unlikely(!uct_dgram_well_formed(packet, length))) {
        engine->counters->malformed++;
        return;
    }

    struct uct_dgram_link *link = uct_dgram_find(engine, header->token);

    if (ucs_unlikely(header->kind >= UCT_DGRAM_DIAL))
        return uct_dgram_handshake(engine, link, packet, source);
    if (ucs_unlikely(link && link->state == UCT_DGRAM_CONFIRMING))
        uct_dgram_accepted(link);
    if (ucs_likely(link && link->base.ready && link->state != UCT_DGRAM_ENDED))
        uct_dgram_receive(link, header);
    else
        uct_dgram_disown(engine, packet, source);
}

void uct_dgram_bounced(struct uct_dgram *engine, const void *packet, size_t length, uint64_t now)
{
    struct uct_dgram_control ours = {0};

    engine->now = now;
    memcpy(&ours, packet, MIN(length, sizeof(ours)));

    struct uct_dgram_link *link = uct_dgram_find(engine, ours.sender);

    /* Data does not name its link, but the probe that follows it will. */
    if (!link || link->state == UCT_DGRAM_OFFERED || ours.header.kind == UCT_DGRAM_DATA)
        return;
    if (ours.header.kind == UCT_DGRAM_DIAL)
        uct_dgram_rule_out(link, ours.greeting.candidate, "is not listening");
    else
        lose_peer(link, UCS_ERR_CONNECTION_RESET, "has exited");
}

static bool report_end(struct uct_dgram_link *link, bool drained)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    char peer[UCT_DGRAM_PATH_TEXT], reason[UCT_REASON_MAX];

    if (!ucs_list_empty(&link->stalled)) {
        uct_dgram_schedule(link, &link->retry_at, UCT_DGRAM_TICK);
        return false;
    }
    if (!drained && link->attempts > 0) {
        link->attempts--;
        return false;
    }
    link->state = UCT_DGRAM_ENDED;
    link->retry_at = UCT_DGRAM_NEVER;
    engine->setup.driver->name(&link->path, peer);
    snprintf(reason, sizeof(reason), "%s %s", peer, link->end_cause);
    engine->base.host->failed(&link->base, link->end_status, reason);
    return true;
}

/* Silence is counted in ticks, so that time for which we were stopped ourselves does not count. */
static void check_life(struct uct_dgram_link *link)
{
    const struct uct_dgram *engine = uct_dgram_of(link);
    const uint64_t limit = MAX(engine->base.host->config->peer_timeout / UCT_DGRAM_TICK, 2);
    const uint32_t silence = link->silent_ticks++;
    const enum uct_dgram_presence presence = silence > 0 && uct_dgram_is_neighbour(link)
                                                 ? engine->setup.presence(link, silence > limit / 2)
                                                 : UCT_DGRAM_RUNNING;

    if (presence == UCT_DGRAM_GONE)
        return lose_peer(link, UCS_ERR_CONNECTION_RESET, "has exited");
    if (link->base.vouched && !link->base.ready)
        link->silent_ticks = 0;
    link->losing_ticks += link->recovery.losing;
    link->recovery.losing = false;
    if (link->losing_ticks > limit)
        lose_peer(link, UCS_ERR_ENDPOINT_TIMEOUT,
                  "answers, but no data has reached it for WEFT_PEER_TIMEOUT; check the MTU");
    else if (silence >= limit && presence == UCT_DGRAM_RUNNING)
        lose_peer(link, UCS_ERR_ENDPOINT_TIMEOUT, "has been silent for WEFT_PEER_TIMEOUT");
    else if (link->state == UCT_DGRAM_OPEN && silence >= MAX(MIN(KEEPALIVE_TICKS, limit / 4), 1))
        uct_dgram_probe(link);
}

static void tick(struct uct_dgram_link *link)
{
    if (link->state == UCT_DGRAM_OFFERED) {
        if (++link->silent_ticks > OFFER_TICKS) {
            uct_dgram_of(link)->counters->replayed++;
            uct_dgram_free_link(link);
        }
        return;
    }
    if (link->state >= UCT_DGRAM_ENDING)
        return;
    if (link->shrunk_ticks && ++link->shrunk_ticks > SHRUNK_TICKS)
        uct_dgram_measure_path(link);
    if (link->queue.acked == link->queue.queued) {
        free(link->recovery.flights);
        link->recovery.flights = NULL;
        link->recovery.size = 0;
    }
    check_life(link);
}

unsigned uct_dgram_expire(struct uct_dgram *engine, uint64_t now, bool drained)
{
    unsigned failures = 0;

    engine->now = now;
    if (now >= engine->tick_at) {
        ucs_list_for_each (node, &engine->links)
            tick(ucs_container_of(node, struct uct_dgram_link, listed));
        engine->tick_at = engine->counters->links ? now + UCT_DGRAM_TICK : UCT_DGRAM_NEVER;
    }
    if (now < engine->deadline)
        return 0;
    engine->deadline = UCT_DGRAM_NEVER;
    engine->rest_until = now;
    ucs_list_for_each (node, &engine->timed) {
        struct uct_dgram_link *link = ucs_container_of(node, struct uct_dgram_link, timed);

        engine->rest_until += REST_PER_LINK;
        if (link->retry_at <= now) {
            if (link->state == UCT_DGRAM_OPEN)
                uct_dgram_timed_out(link);
            else if (link->state == UCT_DGRAM_ENDING)
                failures += report_end(link, drained);
            else
                uct_dgram_redial(link);
        }
        if (link->ack_at <= now)
            uct_dgram_ack_now(link);

        /* An ack that is due is the business of the list of senders. */
        const uint64_t next = MIN(link->ack_at ? link->ack_at : UCT_DGRAM_NEVER, link->retry_at);

        if (next == UCT_DGRAM_NEVER)
            ucs_list_detach(node);
        engine->deadline = MIN(engine->deadline, next);
    }
    engine->deadline = MAX(engine->deadline, engine->rest_until);
    return failures;
}

void uct_dgram_hasten_acks(struct uct_dgram *engine)
{
    engine->deadline = UCT_DGRAM_NEVER;
    ucs_list_for_each (node, &engine->timed) {
        struct uct_dgram_link *link = ucs_container_of(node, struct uct_dgram_link, timed);

        if (link->ack_at != UCT_DGRAM_NEVER)
            uct_dgram_ack_now(link);
        if (link->retry_at == UCT_DGRAM_NEVER)
            ucs_list_detach(node);
        engine->deadline = MIN(engine->deadline, MAX(link->retry_at, engine->rest_until));
    }
}
