#include "uct/dgram/iface.h"

#include "ucs/log.h"
#include "ucs/process.h"

#include <inttypes.h>

enum {
    IDENTITY = sizeof(struct uct_dgram_identity)
};

static void ask_for_poll(const struct uct_dgram_iface *iface)
{
    iface->engine.base.host->poll_soon(iface->engine.base.host);
}

/* The first message since a poll goes at once. Those that follow wait to share packets and calls.
 */
static void dispatch(struct uct_dgram_link *link)
{
    struct uct_dgram_iface *iface = uct_dgram_iface_of(link->base.iface);

    if (link->round != iface->round && !iface->polling) {
        link->round = iface->round;
        while (uct_dgram_push(link, ucs_now()))
            continue;
    } else {
        while (uct_dgram_has_train(link) && uct_dgram_push(link, ucs_now()))
            continue;
    }
    ask_for_poll(iface);
}

void *uct_dgram_iface_reserve(struct uct_link *base, size_t length)
{
    void *room = uct_dgram_reserve(uct_dgram_link_of(base), length);

    if (ucs_unlikely(!room))
        uct_dgram_iface_of(base->iface)->refused = true;
    return room;
}

void uct_dgram_iface_commit(struct uct_link *base, unsigned type, uint64_t word, size_t length)
{
    uct_dgram_commit(uct_dgram_link_of(base), type, word, length);
    dispatch(uct_dgram_link_of(base));
}

bool uct_dgram_iface_send(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                          size_t length)
{
    void *room = uct_dgram_iface_reserve(base, length);

    if (!room)
        return false;
    ucs_copy(room, data, length);
    uct_dgram_iface_commit(base, type, word, length);
    return true;
}

bool uct_dgram_iface_send_zc(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                             size_t length, struct uct_completion *completion)
{
    if (!uct_dgram_lend(uct_dgram_link_of(base), type, word, data, length, completion)) {
        uct_dgram_iface_of(base->iface)->refused = true;
        return false;
    }
    dispatch(uct_dgram_link_of(base));
    return true;
}

ucs_status_t uct_dgram_iface_flush(struct uct_link *base, struct uct_completion *completion)
{
    ask_for_poll(uct_dgram_iface_of(base->iface));
    return uct_dgram_flush(uct_dgram_link_of(base), completion);
}

static void push_all(struct uct_dgram *engine)
{
    if (!ucs_list_empty(&engine->senders))
        uct_dgram_push_all(engine, ucs_now());
}

static void start_timer(struct uct_dgram_iface *iface, uint64_t deadline)
{
    if (deadline != UCT_DGRAM_NEVER)
        ucs_timer_start(&iface->timer, deadline);
}

unsigned uct_dgram_iface_poll(struct uct_iface *base)
{
    struct uct_dgram_iface *iface = uct_dgram_iface_of(base);
    struct uct_dgram *engine = &iface->engine;
    unsigned count = iface->refused && !ucs_list_empty(&engine->senders);

    iface->round++;
    iface->refused = false;
    push_all(engine);
    iface->polling = true;
    if (ucs_unlikely(!ucs_list_empty(&engine->stalled)))
        count += uct_dgram_resume(engine, ucs_now());

    const unsigned arrived = iface->ops->receive(iface);

    /* An idle poll reads no clock: the timer looks after the slow tick. */
    if (engine->deadline != UCT_DGRAM_NEVER || !iface->timer.deadline) {
        const uint64_t now = arrived ? engine->now : ucs_now();

        if (now >= uct_dgram_deadline(engine))
            count += uct_dgram_expire(engine, now, !arrived);
        start_timer(iface, engine->tick_at);
    }
    iface->polling = false;
    push_all(engine);
    if (arrived && engine->deadline != UCT_DGRAM_NEVER)
        ask_for_poll(iface);
    return count + arrived;
}

bool uct_dgram_iface_arm(struct uct_iface *base)
{
    struct uct_dgram_iface *iface = uct_dgram_iface_of(base);
    struct uct_dgram *engine = &iface->engine;
    const bool wanted_room = iface->refused && !ucs_list_empty(&engine->senders);

    iface->round++;
    uct_dgram_hasten_acks(engine);
    push_all(engine);
    start_timer(iface, uct_dgram_deadline(engine));
    if (wanted_room && ucs_list_empty(&engine->senders))
        return false;
    return (base->host->paused || ucs_list_empty(&engine->stalled)) && iface->ops->arm(iface);
}

static void timer_expired(struct ucs_timer *timer)
{
    struct uct_dgram_iface *iface = ucs_container_of(timer, struct uct_dgram_iface, timer);

    uct_dgram_iface_poll(&iface->engine.base);
}

static unsigned unpack(const struct uct_iface *base, const uint8_t *address, size_t length,
                       struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES])
{
    const struct uct_dgram_iface *iface = uct_dgram_iface_of(base);

    return length > IDENTITY
               ? iface->ops->unpack(iface, address + IDENTITY, length - IDENTITY, paths)
               : 0;
}

bool uct_dgram_iface_reaches(const struct uct_iface *base, const uint8_t *address, size_t length)
{
    struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES];

    return unpack(base, address, length, paths) > 0;
}

ucs_status_t uct_dgram_iface_connect(struct uct_iface *base, const struct uct_dial *dial,
                                     struct uct_link **link, char reason[UCT_REASON_MAX])
{
    struct uct_dgram_iface *iface = uct_dgram_iface_of(base);
    struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES];
    const unsigned count = unpack(base, dial->address, dial->address_length, paths);
    struct uct_dgram_identity peer = {0};

    memcpy(&peer, dial->address, MIN(dial->address_length, IDENTITY));
    ask_for_poll(iface);
    return uct_dgram_connect(&iface->engine, dial, &peer, paths, count, ucs_now(), link, reason);
}

void uct_dgram_iface_disconnect(struct uct_link *base, ucs_status_t status)
{
    uct_dgram_disconnect(uct_dgram_link_of(base), status, ucs_now());
}

void uct_dgram_iface_describe(const struct uct_link *base, FILE *stream)
{
    const struct uct_dgram_link_counters *counters = uct_dgram_link_of(base)->counters;

    if (counters)
        fprintf(stream,
                "#   peer: %s\n#   mtu: %u\n#   window: %u\n#   rtt: %.1f us\n"
                "#   retransmissions: %" PRIu64 "\n",
                counters->peer, counters->mtu, counters->window,
                (double)counters->rtt / UCS_MICROSECOND, counters->retransmissions);
}

static enum uct_dgram_presence presence(struct uct_dgram_link *link, bool suspect)
{
    const struct ucs_beacon *beacon = link->base.iface->host->beacon;

    if (ucs_beacon_look(beacon, link->peer_uid) == UCS_LIGHT_OUT)
        return UCT_DGRAM_GONE;
    if (!suspect)
        link->vigil = 0;
    return !suspect || ucs_beacon_is_still(beacon, link->peer_uid, &link->vigil)
               ? UCT_DGRAM_PRESENT
               : UCT_DGRAM_RUNNING;
}

ucs_status_t uct_dgram_iface_open(struct uct_dgram_iface *iface,
                                  const struct uct_dgram_device_ops *ops,
                                  struct uct_dgram_setup setup, const char *transport_name)
{
    struct uct_iface *base = &iface->engine.base;
    char name[2 * UCT_NAME_MAX];
    ucs_status_t status = ucs_beacon_start_pulse(base->host->beacon);

    if (status != UCS_OK ||
        (status = ucs_timer_open(&iface->timer, base->host->poller, timer_expired)) != UCS_OK)
        return status;
    setup.identity = (struct uct_dgram_identity){base->host->beacon->place, (uint32_t)ucs_random()};
    setup.driver = &ops->driver;
    setup.presence = presence;
    iface->ops = ops;
    iface->round = 1;
    iface->polling = iface->refused = false;
    memcpy(base->address, &setup.identity, IDENTITY);
    base->address_length = IDENTITY;
    snprintf(name, sizeof(name), "%s:%s", transport_name, base->device->name);
    if (uct_dgram_init(&iface->engine, &setup, name) == UCS_OK)
        return UCS_OK;
    uct_dgram_iface_close(iface);
    return ucs_fail(UCS_ERR_NO_MEMORY, "cannot open %s: memory is short.", name);
}

void uct_dgram_iface_close(struct uct_dgram_iface *iface)
{
    uct_dgram_cleanup(&iface->engine);
    ucs_poller_drop(iface->engine.base.host->poller, &iface->timer.watch);
}
