/*
 * Gives endpoints their links. One is dialled at first use, unless the peer has dialled already.
 * When both dial at once, the side with the lower uid asks the other to move over to its link.
 */
#include "ucp/core.h"

#include <stdlib.h>

/* How long to wait for the last messages on one link once the other has ended. */
#define GRACE (500 * UCS_MILLISECOND)

void ucp_ep_attend(struct ucp_ep *ep)
{
    if (ep->flags & UCP_EP_ENDED)
        return;
    ucs_list_remove(&ep->in_attention);
    ucs_list_append(&ep->worker->attention, &ep->in_attention);
    ep->worker->has_chores = true;
    ucs_duty_urge(&ep->worker->duty);
}

void ucp_ep_attend_at(struct ucp_ep *ep, uint64_t deadline)
{
    ucs_list_enlist(&ep->worker->waiting, &ep->in_attention);
    ucs_timer_start(&ep->worker->timer, deadline);
}

unsigned ucp_ep_links(const struct ucp_ep *ep, struct uct_link *links[UCP_LINKS_MAX])
{
    unsigned count = 0;

    if (ep->link)
        links[count++] = ep->link;
    if (ep->work->spare)
        links[count++] = ep->work->spare;
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++)
        if (ep->work->bulk[i])
            links[count++] = ep->work->bulk[i];
    return count;
}

/* Scouts are meant to be refused, and their endpoint may have no record. */
static void note_reason(struct ucp_ep *ep, const struct uct_iface *iface, enum ucp_link_role role,
                        const char *reason)
{
    if (role == UCP_LINK_SCOUT || role == UCP_LINK_RETIRED)
        return;
    snprintf(ep->record->last_error, sizeof(ep->record->last_error), "%s/%s: %s",
             uct_transport_names[iface->transport->id], iface->device->name, reason);
    ucs_debug("worker %s: %s", ep->worker->name, ep->record->last_error);
}

static struct uct_link **free_bulk_slot(struct ucp_ep *ep)
{
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++)
        if (!ep->work->bulk[i])
            return &ep->work->bulk[i];
    return NULL;
}

/* Dialling */

ucs_status_t ucp_ep_dial(struct ucp_ep *ep, struct uct_iface *iface,
                         const struct ucp_remote_iface *remote, enum ucp_link_role role,
                         struct uct_link **slot)
{
    const struct uct_domain *domain = iface->device->domain;
    const struct ucp_hello hello = {.magic = UCP_HELLO_MAGIC,
                                    .version = UCP_WIRE_VERSION,
                                    .role = role,
                                    .pair = ep->pair ^ !!(ep->flags & UCP_EP_CROSSED),
                                    .secret = ep->peer->address->secret,
                                    .uid = ep->worker->host.uid,
                                    .domain = domain ? domain->id : 0};
    struct uct_dial request = {remote->address, remote->length, ep->peer->uid, {0}, ep, ep->record};
    char reason[UCT_REASON_MAX] = "";
    struct uct_link *link;

    memcpy(request.hello, &hello, sizeof(hello));

    const ucs_status_t status = iface->transport->connect(iface, &request, &link, reason);

    if (status != UCS_OK) {
        note_reason(ep, iface, role, reason);
        return status;
    }
    link->role = role;
    link->remote_domain = remote->domain;
    *slot = link;
    return UCS_OK;
}

static bool has_bulk_link_on(const struct ucp_ep *ep, const struct uct_iface *iface)
{
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++)
        if (ep->work->bulk[i] && ep->work->bulk[i]->status == UCS_OK &&
            ep->work->bulk[i]->iface == iface)
            return true;
    return false;
}

/* One copy engine, and further adapters of the kind that carries the messages. */
bool ucp_ep_dial_bulk_links(struct ucp_ep *ep)
{
    const struct ucp_worker *worker = ep->worker;
    const struct uct_iface *first = ep->link->iface;
    struct ucp_remote_iface remote;
    uint64_t rails = 1, engines = 0;
    bool lacks = false;

    if (uct_is_local(first->transport->id))
        return false;
    for (unsigned i = 0; i < worker->iface_count; i++) {
        struct uct_iface *iface = worker->ifaces[i];
        const bool is_rail = iface != first && iface->transport == first->transport &&
                             iface->transport->rma && rails < worker->context->config.rails;
        const bool is_engine = !iface->transport->send && !engines;

        if (!(is_rail || is_engine) ||
            !ucp_address_match(worker, iface, ep->peer->address, &remote))
            continue;
        if (!has_bulk_link_on(ep, iface) && free_bulk_slot(ep)) {
            lacks = true;
            ucp_ep_dial(ep, iface, &remote, UCP_LINK_BULK, free_bulk_slot(ep));
        }
        *(is_rail ? &rails : &engines) += has_bulk_link_on(ep, iface);
    }
    return lacks;
}

static void start_using_link(struct ucp_ep *ep)
{
    char peer[UCP_PEER_NAME_MAX];

    ep->work->deadline = 0;
    ucp_ep_update_limit(ep);
    ucp_ep_describe(ep);
    ucs_info("worker %s talks to %s over %s", ep->worker->name, ucp_ep_peer_name(ep, peer),
             ep->record->transport);
}

static void introduce(struct ucp_ep *ep)
{
    ep->flags &= ~UCP_EP_DIALLED;
    ucp_ep_tell(ep, UCP_MSG_INTRO, 0, ep->worker->address, ep->worker->address->length);
    if (!ep->work->spare || ep->worker->host.uid < ep->peer->uid)
        ucp_ep_dial_bulk_links(ep);
}

/* `status` is that of the last attempt. */
static void dial_next(struct ucp_ep *ep, ucs_status_t status)
{
    struct ucp_worker *worker = ep->worker;
    struct ucp_remote_iface remote;
    unsigned index;

    while (ep->peer->address &&
           (index = ucp_address_choose(worker, ep->peer->address, ep->work->next_iface, &remote)) <
               worker->iface_count) {
        ep->work->next_iface = (uint8_t)(index + 1);
        status = ucp_ep_dial(ep, worker->ifaces[index], &remote, UCP_LINK_MESSAGES, &ep->link);
        ucp_scout_note_dial(ep, worker->ifaces[index], status);
        if (status != UCS_OK)
            continue;
        ep->flags |= UCP_EP_DIALLED;
        if (ep->link->ready) {
            start_using_link(ep);
            introduce(ep);
        }
        return;
    }
    if (ucp_scout_will_redial(ep))
        return;
    if (status != UCS_ERR_NO_MEMORY && status != UCS_ERR_EXCEEDS_LIMIT)
        status = UCS_ERR_UNREACHABLE;
    ucp_ep_fail(ep, status, "%s. %s", ep->record->last_error,
                status == UCS_ERR_UNREACHABLE
                    ? "Its worker may have ended, leaving this address stale; if not, check "
                      "UCX_NET_DEVICES and the firewall"
                    : "Check ulimit -n and free memory");
}

void ucp_ep_connect(struct ucp_ep *ep)
{
    if (ep->link || ep->status != UCS_OK || ep->flags & UCP_EP_RECOVERING)
        return;
    if (!ucp_ep_publish(ep))
        ucp_ep_out_of_memory(ep);
    else if (ep->worker->polling)
        ucp_ep_attend(ep);
    else if (!ucp_handshake_is_pending(ep))
        dial_next(ep, UCS_ERR_UNREACHABLE);
}

/* Upcalls */

static struct ucp_ep *find_pair(const struct ucp_peer *peer, const struct ucp_hello *hello)
{
    struct ucp_ep *parting = NULL;

    ucs_list_for_each (node, &peer->endpoints) {
        struct ucp_ep *ep = ucs_container_of(node, struct ucp_ep, in_peer);

        if (ep->pair != hello->pair || ep->status != UCS_OK)
            continue;
        if (!(ep->flags & UCP_EP_SAID_BYE))
            return ep;
        parting = ep;
    }
    /* Its goodbye may be among what must be replayed. */
    return hello->role == UCP_LINK_RESCUE ? parting : NULL;
}

static struct uct_link **slot_for(struct ucp_ep *ep, enum ucp_link_role role)
{
    if (role == UCP_LINK_BULK)
        return free_bulk_slot(ep);
    if (role == UCP_LINK_RESCUE)
        return ucp_failover_free_slot(ep);
    return ucp_failover_has_chosen(ep) ? NULL : ep->link ? &ep->work->spare : &ep->link;
}

static ucs_status_t on_accept(struct uct_link *link, const uint8_t bytes[UCT_HELLO_SIZE])
{
    struct ucp_worker *worker = ucs_container_of(link->iface->host, struct ucp_worker, host);
    struct ucp_hello hello;

    memcpy(&hello, bytes, sizeof(hello));
    if (hello.magic != UCP_HELLO_MAGIC || hello.version != UCP_WIRE_VERSION ||
        hello.secret != worker->secret || !hello.uid || hello.role >= UCP_LINK_RETIRED ||
        (hello.role != UCP_LINK_BULK && !link->transport->send))
        return UCS_ERR_REJECTED;
    if (hello.role == UCP_LINK_SCOUT)
        return UCS_ERR_ALREADY_EXISTS;

    struct ucp_peer *peer = ucp_peer_get(worker, hello.uid, NULL);
    struct ucp_ep *ep = peer ? find_pair(peer, &hello) : NULL;

    /* A listener's client dials only once it has been accepted, so its endpoint has gone. */
    if (peer && !ep && (hello.role != UCP_LINK_MESSAGES || hello.pair & UCP_PAIR_OF_LISTENER)) {
        ucp_peer_put(worker, peer);
        return UCS_ERR_NOT_CONNECTED;
    }
    if (!ep && !(ep = ucp_ep_new(worker, peer, hello.pair)))
        return UCS_ERR_NO_MEMORY;
    if (!ucp_ep_publish(ep)) {
        ucp_ep_out_of_memory(ep);
        return UCS_ERR_NO_MEMORY;
    }

    struct uct_link **slot = slot_for(ep, hello.role);

    if (!slot || *slot)
        return UCS_ERR_ALREADY_EXISTS;
    *slot = link;
    link->owner = ep;
    link->record = ep->record;
    link->role = hello.role;
    link->remote_domain = hello.domain;
    link->ready = true;
    if (link == ep->link)
        start_using_link(ep);
    ucp_ep_attend(ep);
    return UCS_OK;
}

static void on_ready(struct uct_link *link)
{
    struct ucp_ep *ep = link->owner;

    /* No correct peer accepts a scout, but now its messages may come, and they are counted. */
    if (link->role == UCP_LINK_SCOUT && ucp_ep_publish(ep))
        ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "it accepted a link that it must refuse");
    if (link == ep->link)
        start_using_link(ep);
    ucp_ep_attend(ep);
}

static void on_failed(struct uct_link *link, ucs_status_t status, const char *reason)
{
    struct ucp_ep *ep = link->owner;

    link->status = status;
    if (ep->status == UCS_OK)
        note_reason(ep, link->iface, link->role, reason);
    ucp_ep_attend(ep);
}

void ucp_wireup_init(struct ucp_worker *worker)
{
    worker->host.accept = on_accept;
    worker->host.ready = on_ready;
    worker->host.failed = on_failed;
}

void ucp_on_intro(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                  size_t length)
{
    struct ucp_ep *ep = link->owner;
    uint8_t copy[UCP_ADDRESS_MAX];
    const struct ucp_address *address = (const struct ucp_address *)copy;

    (void)word;
    length = MIN(length, sizeof(copy));
    ucs_copy(copy, data, length);
    if (ucp_address_fault(address, length) || address->uid != ep->peer->uid)
        return ucp_ep_reject_message(ep, type);
    ucp_peer_get(ep->worker, address->uid, address);
    ucp_ep_describe(ep);
}

/* Moving to one link */

void ucp_on_move(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)type, (void)word, (void)data, (void)length;
    if (link == ep->work->spare) {
        ep->flags |= UCP_EP_MUST_MOVE;
        ucp_ep_attend(ep);
    }
}

void ucp_on_moved(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                  size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)word, (void)data, (void)length;
    if (link != ep->link || !(ep->flags & UCP_EP_ASKED_TO_MOVE) || ep->flags & UCP_EP_HOLDING)
        return ucp_ep_reject_message(ep, type);
    if (ep->flags & UCP_EP_SAW_RETIRED)
        return;
    ep->flags |= UCP_EP_HOLDING;
    ep->worker->holding++;
    ucp_worker_route(ep->worker);
}

void ucp_on_retired(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)word, (void)data, (void)length;
    if (link != ep->work->spare || !(ep->flags & UCP_EP_ASKED_TO_MOVE))
        return ucp_ep_reject_message(ep, type);
    link->role = UCP_LINK_RETIRED;
    link->status = UCS_ERR_CANCELED;
    ep->flags |= UCP_EP_SAW_RETIRED;
    ucp_ep_stop_holding(ep);
    ucp_ep_attend(ep);
}

static void move(struct ucp_ep *ep)
{
    struct uct_link *old = ep->link;

    if (ep->worker->host.uid < ep->peer->uid && !(ep->flags & UCP_EP_ASKED_TO_MOVE)) {
        ep->flags |= UCP_EP_ASKED_TO_MOVE;
        ucp_ep_tell(ep, UCP_MSG_MOVE, 0, NULL, 0);
    }
    /* Only between operations, so that nothing but plain messages can be on the old link. */
    if (!(ep->flags & UCP_EP_MUST_MOVE) || ucp_ep_has_requests(ep) || !ucp_ep_is_flushed(ep) ||
        !ucp_link_send(old, UCP_MSG_RETIRED, 0, NULL, 0))
        return;
    ep->flags &= ~UCP_EP_MUST_MOVE;
    old->role = UCP_LINK_RETIRED;
    ep->link = ep->work->spare;
    ep->work->spare = old;
    ucp_ep_update_limit(ep);
    ucp_ep_describe(ep);
    ucp_failover_announce_move(ep);
}

/* Links that have ended */

void ucp_link_disconnect(struct uct_link **slot, ucs_status_t status)
{
    struct uct_link *link = *slot;

    *slot = NULL;
    link->transport->disconnect(link, status);
}

/* Whatever a rail was carrying is repeated on the others. Messages may have moved to its adapter.
 */
static void drop_needless_links(struct ucp_ep *ep)
{
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++)
        if (ep->work->bulk[i] &&
            (ep->work->bulk[i]->status != UCS_OK ||
             (ep->work->failover && ep->link && ep->work->bulk[i]->iface == ep->link->iface)))
            ucp_link_disconnect(&ep->work->bulk[i], UCS_ERR_NO_PROGRESS);
    if (ep->work->spare && ep->work->spare->status != UCS_OK &&
        (ep->work->spare->role == UCP_LINK_RETIRED || !ep->work->spare->ready))
        ucp_link_disconnect(&ep->work->spare, UCS_ERR_NO_PROGRESS);
}

static void give_up_dialling(struct ucp_ep *ep)
{
    const ucs_status_t status = ep->link->status;

    ep->flags &= ~(UCP_EP_DIALLED | UCP_EP_MUST_MOVE);
    ucp_scout_note_dial(ep, ep->link->iface, status);
    ucp_link_disconnect(&ep->link, status);
    ucp_ep_update_limit(ep);
    /* The dial was the peer's, and it has withdrawn it. Its next one makes a new endpoint. */
    if (!ep->work->spare && !ep->peer->address)
        return ucp_ep_stop(ep, status);
    if (!ep->work->spare)
        return dial_next(ep, status);
    ep->link = ep->work->spare;
    ep->work->spare = NULL;
    start_using_link(ep);
}

static bool may_still_deliver(const struct uct_link *link)
{
    return link && link->ready && link->status == UCS_OK;
}

/* A link that carried messages has ended, and nothing can replace it. */
static void handle_broken_link(struct ucp_ep *ep, ucs_status_t status)
{
    if (ep->worker->leaving)
        return ucp_ep_stop(ep, status);
    /* What came before the end, perhaps a goodbye, is still waiting for the application. */
    if (!ucs_list_empty(&ep->worker->backlog)) {
        ucs_list_enlist(&ep->worker->attention, &ep->in_attention);
        return;
    }
    if (may_still_deliver(ep->link) || may_still_deliver(ep->work->spare)) {
        const uint64_t now = ucs_now();

        if (!ep->work->deadline)
            ep->work->deadline = now + GRACE;
        if (now < ep->work->deadline)
            return ucp_ep_attend_at(ep, ep->work->deadline);
    }
    ucp_ep_fail(ep, status, "%s", ep->record->last_error);
}

static void advance(struct ucp_ep *ep)
{
    const ucs_status_t failover = ucp_failover_advance(ep);

    if (failover == UCS_INPROGRESS)
        return;
    if (failover != UCS_OK)
        return handle_broken_link(ep, failover);
    drop_needless_links(ep);
    if (ep->link && !ep->link->ready && ep->link->status != UCS_OK)
        give_up_dialling(ep);
    else if (!ep->link && ep->record && !ucp_handshake_is_pending(ep))
        dial_next(ep, UCS_ERR_UNREACHABLE);
    ucp_watch(ep);
    if (ep->status != UCS_OK)
        return;
    if (!ep->link && ep->work->deadline) {
        if (ucs_now() >= ep->work->deadline)
            return ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the client left before it connected");
        ucp_ep_attend_at(ep, ep->work->deadline);
    }
    if (ep->link && ep->link->status != UCS_OK)
        return handle_broken_link(ep, ep->link->status);
    if (ep->work->spare && ep->work->spare->status != UCS_OK)
        return handle_broken_link(ep, ep->work->spare->status);
    if (ucp_ep_is_ready(ep)) {
        if (ep->flags & UCP_EP_DIALLED)
            introduce(ep);
        if (ucp_handshake_is_pending(ep))
            ucp_handshake_hang_up(ep);
        if (ep->work->spare && !(ep->flags & UCP_EP_SAID_BYE))
            move(ep);
    }
    ucp_ep_say_bye_if_done(ep);
}

void ucp_ep_see_to(struct ucp_ep *ep)
{
    if (ep->status == UCS_OK)
        advance(ep);
    if (ep->status != UCS_OK)
        ucp_ep_end(ep);
}
