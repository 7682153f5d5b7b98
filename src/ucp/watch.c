/*
 * Tells an unused endpoint of its peer's end, if the application has asked for that, and keeps no
 * link for it. A peer on this host is watched by its beacon, and any other is called now and then.
 * One look, or one call, serves all the endpoints to a peer.
 */
#include "ucp/core.h"

#define ROUND (200 * UCS_MILLISECOND)
#define CALL_GAP (10 * UCS_MILLISECOND) /* so that many peers cause no flood */
#define FARTHEST_LOOK (ROUND << 20)

enum sighting {
    NEW,
    SEEN,
    MISSED, /* once: a link that it dialled before it ended may still wait to be accepted */
    GONE,
    FAR,    /* it is on another host, or ended before we looked */
    CALLED, /* by one of its endpoints */
    DOUBTED /* that one path failed. Its endpoints connect, which tries the others and logs why. */
};

static void look_at(struct ucp_peer *peer, uint64_t time)
{
    peer->next_look = (time / ROUND + 1) % UCP_LOOK_WRAP;
}

static uint64_t next_look(const struct ucp_peer *peer, uint64_t now)
{
    const uint64_t ahead = (peer->next_look - now / ROUND) % UCP_LOOK_WRAP * ROUND;

    return now - now % ROUND + (ahead > FARTHEST_LOOK ? 0 : ahead);
}

static uint64_t call_interval(const struct ucp_worker *worker)
{
    return MIN(worker->context->config.peer_timeout / 4, FARTHEST_LOOK / 2);
}

/* Peers take turns. First calls have a queue of their own, so that a stale address shows soon. */
static void book_call(struct ucp_worker *worker, struct ucp_peer *peer, uint64_t now)
{
    const bool first = peer->sighting == NEW;
    uint64_t *last = &worker->last_calls[first];

    *last = MIN(MAX(*last + CALL_GAP, now + (first ? 0 : call_interval(worker))),
                now + FARTHEST_LOOK - ROUND);
    peer->sighting = FAR;
    look_at(peer, *last);
}

/* A worker answers a call by refusing it. One that cannot be made or taken now casts no doubt. */
static void conclude(struct ucp_ep *ep, ucs_status_t status, uint64_t now)
{
    if (!ep->work->stream)
        ucp_ep_unequip(ep);
    if (status == UCS_ERR_ALREADY_EXISTS || status == UCS_ERR_EXCEEDS_LIMIT ||
        status == UCS_ERR_NO_MEMORY)
        book_call(ep->worker, ep->peer, now);
    else
        ep->peer->sighting = DOUBTED;
}

/* Over the last of the transports, which is the cheapest to connect. */
static void call(struct ucp_ep *ep, uint64_t now)
{
    struct ucp_worker *worker = ep->worker;
    struct ucp_remote_iface remote;
    ucs_status_t status = UCS_ERR_UNREACHABLE;

    for (unsigned i = worker->iface_count; i-- > 0;) {
        if (ucp_address_choose(worker, ep->peer->address, i, &remote) != i)
            continue;
        if (!ucp_ep_equip(ep))
            status = UCS_ERR_NO_MEMORY;
        else if (!uct_is_local(remote.transport))
            status = ucp_ep_dial(ep, worker->ifaces[i], &remote, UCP_LINK_SCOUT, &ep->work->call);
        break;
    }
    if (status != UCS_OK)
        return conclude(ep, status, now);
    ep->peer->sighting = CALLED;
    look_at(ep->peer, now + call_interval(worker));
}

void ucp_watch_hang_up(struct ucp_ep *ep)
{
    if (!ep->work->call)
        return;
    ucp_link_disconnect(&ep->work->call, UCS_ERR_CANCELED);
    ep->peer->sighting = FAR;
}

static void follow_call(struct ucp_ep *ep, uint64_t now)
{
    const struct uct_link *link = ep->work->call;
    const ucs_status_t status = link->status;

    /* A stopped peer answers when it runs again. Further calls would only fill its backlog. */
    if (status == UCS_OK && (link->vouched || now < next_look(ep->peer, now)))
        return;
    ucp_watch_hang_up(ep);
    conclude(ep, status, now);
}

static void look(struct ucp_ep *ep, uint64_t now)
{
    struct ucp_peer *peer = ep->peer;
    const enum ucs_light light = ucs_beacon_look(&ep->worker->beacon, peer->uid);

    look_at(peer, now);
    if (light == UCS_LIGHT_ON)
        peer->sighting = SEEN;
    else if (peer->sighting == NEW)
        book_call(ep->worker, peer, now);
    else if (light == UCS_LIGHT_OUT)
        peer->sighting = peer->sighting == SEEN ? MISSED : GONE;
}

static bool is_watched(const struct ucp_ep *ep)
{
    return !ep->record && ep->peer->address && ep->status == UCS_OK && ep->on_error &&
           (ep->flags & (UCP_EP_PEER_ERRORS | UCP_EP_CLOSED)) == UCP_EP_PEER_ERRORS;
}

void ucp_watch(struct ucp_ep *ep)
{
    struct ucp_peer *peer = ep->peer;

    if (!is_watched(ep))
        return ucp_watch_hang_up(ep);

    const uint64_t now = ucs_now();
    const bool is_due = peer->sighting == NEW || now >= next_look(peer, now);

    if (ep->work->call)
        follow_call(ep, now);
    else if (is_due && peer->sighting == FAR)
        call(ep, now);
    else if (is_due && peer->sighting < GONE)
        look(ep, now);

    if (peer->sighting == DOUBTED)
        ucp_ep_connect(ep);
    else if (peer->sighting == GONE)
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "its worker has ended");
    else
        ucp_ep_attend_at(ep, peer->sighting == CALLED ? now + ROUND : next_look(peer, now));
}

void ucp_watch_start(struct ucp_ep *ep)
{
    if (!is_watched(ep))
        return;
    if (ep->peer->sighting == NEW)
        look(ep, ucs_now());
    ucp_ep_attend_at(ep, ucs_now() + ROUND);
}
