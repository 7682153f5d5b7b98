#include "node.h"

#include "uct/dgram/engine.h"

#include <stdlib.h>

struct node {
    struct uct_dgram engine;
    struct uct_host host;
    struct ucs_config config;
    uct_handler *handlers[UCT_TYPES];
    const struct node_calls *calls;
    void *context;
    uint32_t mtu;
    unsigned room;
    uint64_t train[UCT_DGRAM_MAX_TRAIN / 8];
};

struct pending {
    struct uct_completion base;
    struct uct_link *link;
};

static struct node *node_of(const struct uct_link *link)
{
    return (struct node *)link->iface;
}

static void *claim(struct uct_dgram *engine, size_t size, unsigned *count)
{
    struct node *node = (struct node *)engine;

    (void)size;
    *count = MIN(*count, node->room);
    node->room -= *count;
    return *count ? node->train : NULL;
}

static bool transmit(struct uct_dgram *engine, struct uct_dgram_path *path, size_t size,
                     size_t length)
{
    const struct node *node = (struct node *)engine;

    if (MIN(size, length) > node->mtu)
        return false;
    for (size_t at = 0; at < length; at += size)
        node->calls->emit(node->context, (uint32_t)path->opaque[0], (const char *)node->train + at,
                          MIN(size, length - at));
    return true;
}

static size_t path_mtu(struct uct_dgram *engine, struct uct_dgram_path *path)
{
    (void)path;
    return ((struct node *)engine)->mtu;
}

static void name(const struct uct_dgram_path *path, char text[UCT_DGRAM_PATH_TEXT])
{
    snprintf(text, UCT_DGRAM_PATH_TEXT, "node %u", (unsigned)path->opaque[0]);
}

static enum uct_dgram_presence presence(struct uct_dgram_link *link, bool suspect)
{
    const struct node *node = node_of(&link->base);

    (void)suspect;
    return !node->calls->exists || node->calls->exists(node->context, link->peer.instance)
               ? UCT_DGRAM_RUNNING
               : UCT_DGRAM_GONE;
}

static void deliver(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length)
{
    node_of(link)->calls->deliver(link->owner, type, word, data, length);
}

static ucs_status_t accept_link(struct uct_link *link, const uint8_t hello[UCT_HELLO_SIZE])
{
    uint64_t word;

    memcpy(&word, hello, sizeof(word));
    link->owner = node_of(link)->calls->accept(node_of(link)->context, link, word);
    return link->owner ? UCS_OK : UCS_ERR_REJECTED;
}

static void ready(struct uct_link *link)
{
    (void)link;
}

static void failed(struct uct_link *link, ucs_status_t status, const char *reason)
{
    node_of(link)->calls->failed(link->owner, status, reason);
}

static void *place(struct uct_link *link, unsigned type, uint64_t word, size_t length)
{
    (void)type, (void)word;
    return node_of(link)->calls->place(link->owner, length);
}

struct node *node_open(const struct node_calls *calls, void *context, uint32_t instance,
                       uint32_t mtu, uint32_t capacity)
{
    static const struct uct_dgram_driver driver = {claim, transmit, path_mtu, name};
    const struct uct_dgram_setup setup = {.driver = &driver,
                                          .presence = presence,
                                          .identity.instance = instance,
                                          .capacity = capacity,
                                          .packet_cost = mtu,
                                          .train_packets = 32};
    struct node *node = calloc(1, sizeof(*node));

    for (unsigned type = 0; type < UCT_TYPES; type++)
        node->handlers[type] = deliver;
    node->config.peer_timeout = 30 * UCS_SECOND;
    node->host = (struct uct_host){.handlers = node->handlers,
                                   .config = &node->config,
                                   .accept = accept_link,
                                   .ready = ready,
                                   .failed = failed,
                                   .place = place};
    node->engine.base.host = &node->host;
    node->calls = calls;
    node->context = context;
    node->mtu = mtu;
    node->room = UINT32_MAX;
    if (uct_dgram_init(&node->engine, &setup, "node") != UCS_OK)
        abort();
    return node;
}

void node_close(struct node *node)
{
    uct_dgram_cleanup(&node->engine);
    free(node);
}

void node_set_mtu(struct node *node, uint32_t mtu)
{
    node->mtu = mtu;
}

void node_set_room(struct node *node, unsigned packets)
{
    node->room = packets;
}

void node_pause(struct node *node, bool paused)
{
    node->host.paused = paused;
}

struct node_counts node_count(const struct node *node)
{
    const struct uct_dgram_counters *c = node->engine.counters;

    return (struct node_counts){c->malformed, c->foreign, c->replayed,
                                c->unstored,  c->links,   node->engine.stored};
}

void node_input(struct node *node, uint32_t from, const void *packet, size_t length, uint64_t now)
{
    uct_dgram_input(&node->engine, packet, length, &(struct uct_dgram_path){{from}}, now);
}

void node_bounce(struct node *node, const void *packet, size_t length, uint64_t now)
{
    uct_dgram_bounced(&node->engine, packet, length, now);
}

uint64_t node_run(struct node *node, uint64_t now)
{
    uct_dgram_resume(&node->engine, now);
    uct_dgram_expire(&node->engine, now, true);
    uct_dgram_push_all(&node->engine, now);
    return uct_dgram_deadline(&node->engine);
}

struct uct_link *node_dial(struct node *node, const uint32_t *paths, unsigned count,
                           uint32_t instance, uint64_t hello, void *owner, uint64_t now)
{
    struct uct_dgram_path candidates[UCT_DGRAM_CANDIDATES];
    struct uct_dial dial = {.owner = owner};
    char reason[UCT_REASON_MAX];
    struct uct_link *link = NULL;

    for (unsigned i = 0; i < count; i++)
        candidates[i] = (struct uct_dgram_path){{paths[i]}};
    memcpy(dial.hello, &hello, sizeof(hello));
    uct_dgram_connect(&node->engine, &dial, &(struct uct_dgram_identity){.instance = instance},
                      candidates, count, now, &link, reason);
    return link;
}

bool link_send(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t length)
{
    void *room = uct_dgram_reserve(uct_dgram_link_of(link), length);

    if (!room)
        return false;
    ucs_copy(room, data, length);
    uct_dgram_commit(uct_dgram_link_of(link), type, word, length);
    return true;
}

static void complete(struct uct_completion *completion, ucs_status_t status)
{
    struct uct_link *link = ((struct pending *)completion)->link;

    free(completion);
    node_of(link)->calls->complete(link->owner, status);
}

static struct uct_completion *new_completion(struct uct_link *link)
{
    struct pending *pending = malloc(sizeof(*pending));

    *pending = (struct pending){{complete}, link};
    return &pending->base;
}

bool link_lend(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t length)
{
    struct uct_completion *completion = new_completion(link);

    if (uct_dgram_lend(uct_dgram_link_of(link), type, word, data, length, completion))
        return true;
    free(completion);
    return false;
}

bool link_flush(struct uct_link *link)
{
    struct uct_completion *completion = new_completion(link);

    if (uct_dgram_flush(uct_dgram_link_of(link), completion) == UCS_INPROGRESS)
        return true;
    free(completion);
    return false;
}

void link_close(struct uct_link *link, uint64_t now)
{
    uct_dgram_disconnect(uct_dgram_link_of(link), UCS_ERR_CANCELED, now);
}

struct link_counts link_count(const struct uct_link *base)
{
    const struct uct_dgram_link *link = uct_dgram_link_of(base);
    const struct uct_dgram_link_counters *c = link->counters;

    if (!c)
        return (struct link_counts){0};
    return (struct link_counts){c->packets_sent, c->retransmissions, c->probes, c->window, c->mtu,
                                c->rtt,          c->outstanding};
}

void link_age(struct uct_link *base, uint64_t bytes)
{
    struct uct_dgram_link *link = uct_dgram_link_of(base);

    link->queue.acked = link->queue.sent = link->queue.queued = bytes;
    link->queue.limit += bytes;
    link->inbox.consumed = link->inbox.received = bytes;
    link->recovery.serial = link->recovery.echoed = link->inbox.serial =
        bytes ? UINT32_MAX - 99 : 0;
}
