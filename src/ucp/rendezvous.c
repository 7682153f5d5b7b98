/*
 * A large message waits at its sender, who offers it. The receiver reads it with the links' own
 * get and says when it is done, or else pulls it as messages.
 */
#include "ucp/core.h"

#include <stdlib.h>

enum {
    INLINE_MAX = 512 /* a synchronous send up to this long carries its data in the offer */
};

/* Sends the prefix, then the offer with its keys or its data. */
static bool send_offer(struct ucp_request *request)
{
    const struct ucp_data data = request->data;

    /* The offer is all prefix; the data stays where it is. */
    ucp_data_init_plain(&request->data, NULL, 0);

    const bool sent =
        request->type == UCP_MSG_LONG_PART ? ucp_send_parts(request) : ucp_send_message(request);

    request->data = data;
    request->step = send_offer;
    return sent;
}

static void after_offer(struct ucp_request *request)
{
    request->ep->work->open_offers--;
}

static bool make_offer(struct ucp_request *request)
{
    struct ucp_data *data = &request->data;
    struct uct_link *rails[UCP_LINKS_MAX];
    const bool plain = data->kind == UCP_DATATYPE_CONTIG;
    const bool has_data = plain && data->length <= INLINE_MAX;
    const unsigned rail_count =
        plain && !has_data ? ucp_ep_rails(request->ep, NULL, data->length, rails) : 0;
    const bool has_keys =
        rail_count && ucp_request_register(request, rails, rail_count, UCT_REMOTE_READ);
    /* If the receiver pulls, somebody has to answer while the application computes. */
    const bool is_attended = !has_data && (!has_keys || request->ep->flags & UCP_EP_PEER_PULLS);
    const unsigned key_count = has_keys ? request->keys->count : 0;
    const size_t tail = has_data ? data->length : key_count * sizeof(struct ucp_packed_key);
    const size_t length = request->prefix_length + sizeof(struct ucp_offer) + tail;
    char *message = malloc(length);

    if (!message || !ucp_request_await(request)) {
        free(message);
        ucp_request_note(request, UCS_ERR_NO_MEMORY);
        return true;
    }

    struct ucp_offer *offer = (struct ucp_offer *)(message + request->prefix_length);

    ucs_copy(message, request->prefix, request->prefix_length);
    *offer = (struct ucp_offer){request->id, data->length, has_keys ? (uintptr_t)data->buffer : 0,
                                key_count,   has_data,     is_attended};
    if (has_keys)
        ucp_keys_pack(request->keys, (struct ucp_packed_key *)(offer + 1));
    else
        ucs_copy(offer + 1, data->buffer, tail);
    free(request->owned);
    request->prefix = request->owned = message;
    request->prefix_length = length;
    request->type++;
    request->flags |= UCP_REQUEST_OFFERED;
    request->ep->record->rendezvous_sent++;
    if (has_keys) {
        request->ep->work->open_offers++;
        request->then = after_offer;
    }
    if (is_attended)
        ucp_request_promise(request);
    return send_offer(request);
}

/* The first long message since a poll, with no other under way, has the link to itself. */
static bool is_lone(const struct ucp_request *request)
{
    struct ucp_ep *ep = request->ep;
    const uint32_t poll = atomic_load_explicit(&ep->worker->duty.polls, memory_order_relaxed) + 1;
    const bool is_first = ep->work->long_poll != poll;

    ep->work->long_poll = poll;
    return is_first && ep->work->others.next == ep->work->others.prev;
}

static bool prefers_offer(struct ucp_request *request)
{
    const uint64_t setting = request->worker->context->config.rendezvous_threshold;
    const struct uct_link *link = request->ep->link;
    const size_t length = request->data.length;

    if (setting != UCS_CONFIG_AUTO_VALUE)
        return length >= setting;
    if (length <= link->max_message)
        return false;
    if (request->type != UCP_MSG_TAG || length > link->max_lone || !is_lone(request))
        return true;
    request->flags |= UCP_REQUEST_IN_PARTS;
    return false;
}

bool ucp_send_or_offer(struct ucp_request *request)
{
    if (request->flags & (UCP_REQUEST_SYNCHRONOUS | UCP_REQUEST_RENDEZVOUS) ||
        (!(request->flags & UCP_REQUEST_EAGER) && prefers_offer(request)))
        return make_offer(request);
    request->step = ucp_send_message;
    return ucp_send_message(request);
}

ucs_status_t ucp_offer_outcome(const struct ucp_request *request, ucs_status_t answer)
{
    if (!request->keys)
        return answer;
    request->ep->flags &= ~UCP_EP_PEER_PULLS;
    if (answer != UCP_DONE_WOULD_PULL)
        return answer;
    request->ep->flags |= UCP_EP_PEER_PULLS;
    return UCS_OK;
}

void ucp_on_pull(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_request *request = ucp_request_find(ep, word);
    struct ucp_pull pull;

    if (!request || !(request->flags & UCP_REQUEST_OFFERED) || !ucs_list_empty(&request->queue) ||
        length != sizeof(pull))
        return ucp_ep_reject_message(ep, type);
    memcpy(&pull, data, length);
    ep->flags |= UCP_EP_PEER_PULLS;
    request->word = pull.id;
    request->type = UCP_MSG_DATA;
    request->flags |= pull.in_place ? UCP_REQUEST_ZERO_COPY : 0;
    ucp_ep_enqueue(ep, &ep->work->payloads, request, ucp_transfer_pulled(request));
    ucp_request_answer(request, UCS_OK);
}

bool ucp_offer_is_valid(const struct ucp_offer *offer, size_t length)
{
    if (length < sizeof(*offer) || offer->key_count > UCP_KEYS_MAX)
        return false;
    length -= sizeof(*offer);
    return length ==
           (offer->has_data ? offer->length : offer->key_count * sizeof(struct ucp_packed_key));
}

static bool fetch(struct ucp_request *request);

static void enter_race(struct ucp_request *request, bool may_pull)
{
    const struct uct_link *link = request->ep->link;

    if (!link || !link->rma || !link->rma_by_cpu || request->data.kind != UCP_DATATYPE_CONTIG)
        return;
    request->flags |= UCP_REQUEST_RACING;
    request->race.start = ucs_now();
    if (request->ep->work->open_offers)
        ucp_race_postpone(&request->ep->work->race, request->race.start);
    request->race.way = ucp_race_begin(&request->ep->work->race, may_pull);
}

static void leave_race(struct ucp_request *request)
{
    if (request->flags & UCP_REQUEST_RACING)
        ucp_race_end(&request->ep->work->race, request->race.way, request->data.length,
                     request->race.start, ucs_now());
    request->flags &= ~UCP_REQUEST_RACING;
}

static void after_get(struct ucp_request *request)
{
    const bool would_pull = request->flags & UCP_REQUEST_RACING && request->result == UCS_OK &&
                            request->ep->work->race.way == UCP_WAY_PULL;

    leave_race(request);
    if (ucp_transfer_must_repeat(request))
        ucp_ep_enqueue(request->ep, &request->ep->work->replies, request, fetch);
    else
        ucp_ep_tell_done(request->ep, request->word,
                         would_pull ? UCP_DONE_WOULD_PULL : request->result);
}

static bool send_pull(struct ucp_request *request)
{
    const struct ucp_pull pull = {request->id, request->data.kind == UCP_DATATYPE_CONTIG};

    return ucp_link_send(request->ep->link, UCP_MSG_PULL, request->word, &pull, sizeof(pull));
}

static bool fetch(struct ucp_request *request)
{
    const bool tries_pull =
        request->flags & UCP_REQUEST_RACING && request->race.way == UCP_WAY_PULL;

    if (request->flags & UCP_REQUEST_OWNS_RKEY && !tries_pull &&
        ucp_transfer_prepare(request, UCT_GET)) {
        request->then = after_get;
        request->step = ucp_transfer_step;
    } else if (ucp_request_await(request)) {
        request->flags |= UCP_REQUEST_WANTS_DATA;
        request->then = leave_race;
        request->step = send_pull;
    } else {
        request->then = after_get;
        return true;
    }
    return request->step(request);
}

void ucp_offer_accept(struct ucp_ep *ep, const struct ucp_offer *offer, struct ucp_request *request)
{
    request->info.length = offer->length;
    if (offer->length > request->data.length)
        ucp_request_note(request, UCS_ERR_MESSAGE_TRUNCATED);
    else if (offer->has_data)
        ucp_request_note(request, ucp_data_unpack(&request->data, offer + 1, offer->length));
    else if (offer->length)
        ucp_request_note(request, ep->status);
    if (request->result != UCS_OK || offer->has_data || !offer->length)
        return ucp_ep_tell_done(ep, offer->id, UCS_OK);

    ucp_request_bind(request, ep);
    request->data.length = offer->length;
    request->word = offer->id;
    request->remote_address = offer->address;
    if (offer->key_count && (request->rkey = ucp_rkey_new(offer + 1, offer->key_count))) {
        request->flags |= UCP_REQUEST_OWNS_RKEY;
        enter_race(request, offer->is_attended);
    }
    ucp_ep_enqueue(ep, &ep->work->replies, request, fetch);
}

static struct ucp_request *find_receiver(const struct uct_link *link, uint64_t id, size_t length)
{
    struct ucp_request *request = ucp_request_find(link->owner, id);

    return request && request->flags & UCP_REQUEST_WANTS_DATA &&
                   length <= ucp_data_left(&request->data)
               ? request
               : NULL;
}

void *ucp_place_data(struct uct_link *link, unsigned type, uint64_t word, size_t length)
{
    struct ucp_request *request = type == UCP_MSG_DATA ? find_receiver(link, word, length) : NULL;

    if (!request || request->data.kind != UCP_DATATYPE_CONTIG ||
        request->flags & UCP_REQUEST_IN_PARTS)
        return NULL;
    request->flags |= UCP_REQUEST_PLACING;
    return request->data.buffer + request->data.offset;
}

void ucp_on_data(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length)
{
    struct ucp_request *request = find_receiver(link, word, length);

    if (!request)
        return ucp_ep_reject_message(link->owner, type);

    struct ucp_data *target = &request->data;

    if (request->flags & UCP_REQUEST_PLACING && data == target->buffer + target->offset) {
        request->flags &= ~UCP_REQUEST_PLACING;
        target->offset += length;
    } else if (request->flags & UCP_REQUEST_PLACING) {
        return ucp_ep_reject_message(link->owner, type);
    } else if (request->result == UCS_OK) {
        request->result = ucp_data_unpack(target, data, length);
    } else {
        target->offset += length;
    }
    if (!ucp_data_left(target))
        ucp_request_answer(request, UCS_OK);
}
