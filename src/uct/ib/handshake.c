/*
 * The conversation that opens and ends a link:
 *
 *     REQUEST ->  <- REPLY  READY ->        ...        GOODBYE ->  <- FAREWELL
 *
 * A request, reply or goodbye is repeated until the next greeting answers it.
 */
#include "uct/ib/greeter.h"

#include <errno.h>

#define FIRST_WAIT (10 * UCS_MILLISECOND)
#define GOODBYE_WAIT (2 * UCS_SECOND)

static struct ib_greeting compose(const struct ib_iface *iface, enum ib_greeting_kind kind,
                                  uint64_t token, uint64_t to_uid)
{
    struct ib_greeting greeting = {.version = IB_GREETING_VERSION,
                                   .kind = (uint8_t)kind,
                                   .transport = (uint8_t)iface->base.transport->id,
                                   .address_length = (uint8_t)iface->base.address_length,
                                   .token = token ^ 1,
                                   .to_uid = to_uid,
                                   .from_uid = iface->base.host->uid};

    memcpy(greeting.address, iface->base.address, iface->base.address_length);
    return greeting;
}

static bool say(const struct ib_link *link, enum ib_greeting_kind kind)
{
    struct ib_greeting greeting = compose(link->iface, kind, link->token, link->peer_uid);

    if (link->status == UCS_ERR_ENDPOINT_TIMEOUT || link->status == UCS_ERR_CANCELED)
        greeting.status = (int8_t)link->status;
    greeting.terms = link->ours;
    memcpy(greeting.hello, link->hello, UCT_HELLO_SIZE);
    return ib_greeter_send(link->iface, &link->peer, &greeting);
}

/* For a greeting that concerns no link of ours. */
static void answer(struct ib_iface *iface, const struct ib_peer *peer, const struct ib_greeting *to,
                   enum ib_greeting_kind kind, ucs_status_t status)
{
    struct ib_greeting greeting = compose(iface, kind, to->token, to->from_uid);

    greeting.status = (int8_t)status;
    ib_greeter_send(iface, peer, &greeting);
}

/* The waits are added up instead of reading the clock, so a job that was suspended carries on. */
static void repeat(struct ib_link *link, uint64_t now)
{
    const uint64_t timeout = link->iface->base.host->config->peer_timeout;
    const uint64_t least = MIN(FIRST_WAIT + link->greeting_waited, IB_TICK);
    const uint64_t wait = least + link->token % least / 4; /* spread, for a crowd */
    const bool parting = link->greeting == IB_GOODBYE;
    /* A DCT outlives its links and answers probes for them, so only a goodbye ends the peer's. */
    const uint64_t patience =
        parting && !link->iface->driver->shares_queues ? GOODBYE_WAIT : timeout;

    if (link->base.vouched && !link->base.ready)
        link->greeting_waited = MIN(link->greeting_waited, patience / 2);

    const bool excused = link->greeting_waited >= patience / 2 && ib_peer_is_still(link);

    link->iface->record->greetings_repeated += link->greeting_waited != 0;
    link->greeting_due = now + wait;
    if (ib_peer_is_gone(link))
        ib_link_fail(link, link->base.ready ? UCS_ERR_CONNECTION_RESET : UCS_ERR_UNREACHABLE,
                     "the peer's worker is gone");
    else if (link->greeting_waited >= patience && !excused)
        ib_link_fail(link, link->base.ready ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE,
                     "no answer within WEFT_PEER_TIMEOUT");
    else if (!say(link, link->greeting) && !parting)
        ib_link_fail(link, UCS_ERR_UNREACHABLE, "there is no path: %m");
    else {
        link->greeting_waited += wait;
        return;
    }
    ib_greet(link, IB_SILENCE);
}

static void send_if_due(struct ib_link *link, uint64_t now)
{
    /* Without room, the completion of an earlier greeting brings us back. */
    if (link->greeting_due <= now && ib_greeter_has_room(link->iface))
        repeat(link, now);
    if (link->greeting != IB_SILENCE && link->greeting_due > now)
        ucs_timer_start(&link->iface->timer, link->greeting_due);
}

void ib_greet(struct ib_link *link, enum ib_greeting_kind kind)
{
    link->greeting = kind;
    link->greeting_due = link->greeting_waited = link->vigil = 0;
    ucs_list_detach(&link->talk);
    if (kind == IB_SILENCE) {
        if (!link->owned)
            ib_link_remind(link);
        return;
    }
    ucs_list_append(&link->iface->talking, &link->talk);
    send_if_due(link, ucs_now());
}

static void meet(struct ib_link *link, const uint8_t *address, size_t length, uint64_t uid)
{
    ib_peer_unpack(&link->peer, address, length);
    link->peer_uid = uid;
}

bool ib_reaches(const struct uct_iface *base, const uint8_t *address, size_t length)
{
    const struct ib_iface *iface = ib_iface_of(base);
    struct ib_peer peer;

    return ib_peer_unpack(&peer, address, length) && peer.kin == iface->self.kin &&
           ib_address_reaches(&iface->self.port, &peer.port) &&
           /* Queues that all peers share cannot settle on an MTU with each. */
           (!iface->driver->shares_queues || peer.port.mtu == iface->self.port.mtu);
}

ucs_status_t ib_connect(struct uct_iface *base, const struct uct_dial *dial,
                        struct uct_link **result, char reason[UCT_REASON_MAX])
{
    struct ib_iface *iface = ib_iface_of(base);

    if (iface->port_down || !ib_reaches(base, dial->address, dial->address_length)) {
        snprintf(reason, UCT_REASON_MAX, "%s %s", base->device->name,
                 iface->port_down ? "is down" : "does not reach that address");
        return iface->port_down ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_UNREACHABLE;
    }

    struct ib_link *link = ib_link_create(iface, dial, ucs_random());

    if (!link) {
        snprintf(reason, UCT_REASON_MAX, "cannot create queues on %s: %m", base->device->name);
        return ucs_errno_status(errno);
    }
    meet(link, dial->address, dial->address_length, dial->uid);
    memcpy(link->hello, dial->hello, UCT_HELLO_SIZE);
    if (!iface->driver->shares_queues)
        ib_sq_republish(link->sq, dial->record);
    ib_greet(link, IB_REQUEST);
    *result = &link->base;
    return UCS_OK;
}

static ucs_status_t take_request(struct ib_iface *iface, const struct ib_greeting *request)
{
    struct ib_link *link = ib_link_create(iface, NULL, request->token);

    if (!link)
        return ucs_errno_status(errno);
    meet(link, request->address, request->address_length, request->from_uid);
    link->phase = IB_ANSWERED;

    const ucs_status_t status = ib_link_connect(link, &request->terms)
                                    ? iface->base.host->accept(&link->base, request->hello)
                                    : ucs_errno_status(errno);

    if (status != UCS_OK) {
        ib_link_free(link);
        return status;
    }
    if (!iface->driver->shares_queues)
        ib_sq_republish(link->sq, link->base.record);
    if (link->phase == IB_ANSWERED)
        ib_greet(link, IB_REPLY);
    return UCS_OK;
}

static void take_reply(struct ib_link *link, const struct ib_greeting *reply)
{
    const bool first = link->phase == IB_DIALLING;

    if (first && !ib_link_connect(link, &reply->terms))
        return ib_link_fail(link, UCS_ERR_UNREACHABLE, "cannot connect: %m");
    if (first)
        ib_link_open(link);
    if (link->base.ready)
        say(link, IB_READY);
    if (first)
        link->iface->base.host->ready(&link->base);
}

static void take_goodbye(struct ib_link *link, ucs_status_t status)
{
    /* A withdrawn dial has carried nothing, so the endpoint can go on as if it had failed. */
    if (status == UCS_ERR_CANCELED && link->phase == IB_ANSWERED)
        link->base.ready = false;
    if (status == UCS_ERR_ENDPOINT_TIMEOUT)
        ib_link_fail(link, status, "it broke at the other end");
    else if (status < 0 && status > UCS_ERR_LAST && link->phase == IB_DIALLING)
        ib_link_fail(link, status, "the peer refused: %s", ucs_status_string(status));
    else
        ib_link_fail(link, UCS_ERR_CONNECTION_RESET, "the peer closed the connection");
    ib_greet(link, IB_SILENCE);
}

static struct ib_link *find_link(const struct ib_iface *iface, const struct ib_greeting *greeting)
{
    struct ib_link *link;

    LIST_FOREACH (link, &iface->tokens[greeting->token % IB_BUCKETS], bucket)
        if (link->token == greeting->token)
            break;
    return link;
}

static void take_stranger(struct ib_iface *iface, const struct ib_peer *peer,
                          const struct ib_greeting *greeting)
{
    ucs_status_t status = UCS_ERR_UNREACHABLE;

    if (greeting->kind == IB_REQUEST && !iface->closing &&
        greeting->to_uid == iface->base.host->uid &&
        greeting->transport == iface->base.transport->id &&
        ib_reaches(&iface->base, greeting->address, greeting->address_length))
        status = take_request(iface, greeting);
    if (status != UCS_OK && (greeting->kind == IB_REQUEST || greeting->kind == IB_REPLY))
        answer(iface, peer, greeting, IB_GOODBYE, status);
}

static void take(struct ib_iface *iface, const struct ib_greeting *greeting)
{
    struct ib_peer peer;

    if (greeting->version != IB_GREETING_VERSION ||
        greeting->address_length > IB_IFACE_ADDRESS_MAX ||
        !ib_peer_unpack(&peer, greeting->address, greeting->address_length) ||
        !ib_address_reaches(&iface->self.port, &peer.port)) {
        iface->record->strays++;
        return;
    }

    struct ib_link *link = find_link(iface, greeting);

    if (greeting->kind == IB_GOODBYE)
        answer(iface, &peer, greeting, IB_FAREWELL, UCS_OK);
    if (!link)
        take_stranger(iface, &peer, greeting);
    else if (greeting->kind == IB_REPLY)
        take_reply(link, greeting);
    else if (greeting->kind == IB_READY && link->phase == IB_ANSWERED)
        ib_link_open(link);
    else if (greeting->kind == IB_GOODBYE)
        take_goodbye(link, greeting->status);
    else if (greeting->kind == IB_FAREWELL && link->greeting == IB_GOODBYE)
        ib_greet(link, IB_SILENCE);
}

void ib_converse(struct ib_iface *iface)
{
    ib_greeter_poll(iface, take);

    const uint64_t now = ucs_now();

    ucs_list_for_each (node, &iface->talking)
        send_if_due(ucs_container_of(node, struct ib_link, talk), now);
}
