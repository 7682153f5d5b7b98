/* An endpoint's queues, and the steps that turn a request into messages. */
#include "ucp/core.h"

#include <stdlib.h>

/* Small enough that other messages soon get a turn. */
#define ZERO_COPY_MAX ((size_t)2 << 20)
#define LONE_PART ((size_t)16 << 10)

/* A long message that is arriving. */
struct ucp_assembly {
    unsigned type;
    uint64_t word;
    size_t length, filled;
    uint64_t receiver; /* the id of a receive that takes the parts as they come, or 0 */
    _Alignas(16) char bytes[];
};

static bool is_idle(const struct ucp_ep *ep)
{
    return ucs_list_empty(&ep->work->sends) && ucs_list_empty(&ep->work->replies) &&
           ucs_list_empty(&ep->work->payloads);
}

static bool can_send(const struct ucp_ep *ep)
{
    return ucp_ep_is_ready(ep) && ep->status == UCS_OK && !(ep->flags & UCP_EP_RECOVERING);
}

bool ucp_ep_is_clear(const struct ucp_ep *ep)
{
    return can_send(ep) && is_idle(ep);
}

void ucp_ep_update_limit(struct ucp_ep *ep)
{
    const uint64_t threshold = ep->worker->context->config.rendezvous_threshold;

    ep->eager_limit = ucp_ep_is_clear(ep) ? MIN(threshold, ep->link->max_message + 1) : 0;
    /* Messages that go at once leave no mark of their own. */
    if (ep->eager_limit && ep->link->transport->flush)
        ucp_ep_mark_dirty(ep);
    if (can_send(ep) && !is_idle(ep)) {
        ucs_list_enlist(&ep->worker->blocked, &ep->work->in_blocked);
        ep->worker->has_chores = true;
    } else {
        ucs_list_detach(&ep->work->in_blocked);
    }
}

static bool try_step(struct ucp_request *request)
{
    /* Packing a generic datatype runs the application's code. */
    if (request->worker->background && request->data.kind == UCP_DATATYPE_GENERIC)
        return false;
    return request->step(request);
}

/* Returns whether the queue is now empty. */
static bool pump(struct ucp_ep *ep, struct ucs_list *queue, unsigned *count)
{
    while (!ucs_list_empty(queue) && can_send(ep)) {
        struct ucp_request *request = ucp_request_queued(queue->next);
        const size_t offset = request->data.offset;

        if (!try_step(request)) {
            *count += request->data.offset != offset;
            return false;
        }
        ++*count;
        ucs_list_detach(&request->queue);
        ucp_request_drop_hold(request, UCS_OK);
    }
    return true;
}

static unsigned pump_ep(struct ucp_ep *ep)
{
    unsigned count = 0;

    if (pump(ep, &ep->work->replies, &count)) {
        pump(ep, &ep->work->sends, &count);
        pump(ep, &ep->work->payloads, &count);
    }
    ucp_ep_update_limit(ep);
    return count;
}

void ucp_ep_enqueue(struct ucp_ep *ep, struct ucs_list *queue, struct ucp_request *request,
                    ucp_step *step)
{
    request->step = step;
    if (ep->flags & UCP_EP_ENDED)
        return ucp_request_note(request, ep->status);
    /* An application that only posts must not queue without end. */
    if (queue == &ep->work->sends && !is_idle(ep) && !ep->worker->polling) {
        ep->worker->polling = true;
        pump_ep(ep);
        ucp_regions_release(ep->worker);
        ep->worker->polling = false;
    }
    if (can_send(ep) && ucs_list_empty(queue) && ucs_list_empty(&ep->work->replies)) {
        if (!ep->eager_limit)
            ucp_ep_update_limit(ep);
        if (try_step(request))
            return;
        ep->record->stalls++;
    }
    ucp_request_promise(request);
    request->holds++;
    ucs_list_append(queue, &request->queue);
    ucp_ep_mark_dirty(ep);
    ucp_ep_update_limit(ep);
}

unsigned ucp_worker_pump(struct ucp_worker *worker)
{
    struct ucs_list round;
    unsigned count = 0;

    ucs_list_init(&round);
    ucs_list_splice(&round, &worker->blocked);
    while (!ucs_list_empty(&round)) {
        struct ucp_ep *ep = ucs_container_of(round.next, struct ucp_ep_work, in_blocked)->ep;

        ucs_list_detach(&ep->work->in_blocked);
        count += pump_ep(ep);
    }
    return count;
}

void ucp_ep_tell(struct ucp_ep *ep, unsigned type, uint64_t word, const void *payload,
                 size_t length)
{
    if (ep->status != UCS_OK || (can_send(ep) && ucs_list_empty(&ep->work->replies) &&
                                 ucp_link_send(ep->link, type, word, payload, length)))
        return;

    struct ucp_request *request = ucp_request_internal(ep, 0);

    if (!request)
        return;
    request->type = type;
    request->word = word;
    if (length && length <= sizeof(request->bytes))
        payload = memcpy(request->bytes, payload, length);
    ucp_data_init_plain(&request->data, payload, length);
    ucp_ep_enqueue(ep, &ep->work->replies, request, ucp_send_message);
    ucp_request_drop_hold(request, UCS_OK);
}

void ucp_ep_tell_done(struct ucp_ep *ep, uint64_t id, ucs_status_t status)
{
    ucp_ep_tell(ep, UCP_MSG_DONE, id, &status, status == UCS_OK ? 0 : sizeof(status));
}

void ucp_on_done(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length)
{
    struct ucp_request *request = ucp_request_find(link->owner, word);
    int8_t status = length ? *(const int8_t *)data : UCS_OK;

    if (request && request->flags & UCP_REQUEST_OFFERED)
        status = (int8_t)ucp_offer_outcome(request, (ucs_status_t)status);
    /* Only the data itself can tell a receive that it has succeeded. */
    if (!request || status > UCS_OK || status < UCS_ERR_LAST ||
        request->flags & UCP_REQUEST_PLACING ||
        (status == UCS_OK && request->flags & UCP_REQUEST_WANTS_DATA))
        return ucp_ep_reject_message(link->owner, type);
    ucp_request_answer(request, (ucs_status_t)status);
}

/* Short parts let the receiver of a lone message start copying sooner. */
static size_t part_size(const struct ucp_request *request)
{
    const size_t most = request->ep->link->max_message;

    return request->flags & UCP_REQUEST_IN_PARTS ? MIN(most, LONE_PART) : most;
}

static bool pack_failed(struct ucp_request *request)
{
    ucp_ep_fail(request->ep, UCS_ERR_IO_ERROR,
                "a generic datatype packed fewer bytes than its size");
    ucp_request_note(request, UCS_ERR_IO_ERROR);
    return true;
}

/* Sends what is left of the prefix and then data, as much as one message holds. */
static bool send_packed(struct ucp_request *request, bool whole)
{
    struct uct_link *link = request->ep->link;
    struct ucp_data *data = &request->data;
    const size_t length = MIN(part_size(request), request->prefix_length + ucp_data_left(data));
    size_t filled = MIN(request->prefix_length, length), packed = 1;
    char *room = link->transport->reserve(link, length);

    if (!room)
        return false;
    if (filled) {
        ucs_copy(room, request->prefix, filled);
        request->prefix = (const char *)request->prefix + filled;
        request->prefix_length -= filled;
    }
    /* A generic datatype may stop short, at the end of an element. */
    for (; filled < length && packed; filled += packed)
        packed = ucp_data_pack(data, room + filled, length - filled);
    if (filled < length && (whole || !filled))
        return pack_failed(request);
    link->transport->commit(link, request->type, request->word, filled);
    return true;
}

static bool send_part(struct ucp_request *request, bool whole)
{
    struct uct_link *link = request->ep->link;
    struct ucp_data *data = &request->data;
    size_t length = ucp_data_left(data);

    if (request->prefix_length || data->kind != UCP_DATATYPE_CONTIG)
        return send_packed(request, whole);

    const char *next = length ? data->buffer + data->offset : NULL;

    if (request->flags & UCP_REQUEST_ZERO_COPY && link->transport->send_zc &&
        length > link->max_message) {
        length = MIN(length, ZERO_COPY_MAX);
        if (!link->transport->send_zc(link, request->type, request->word, next, length,
                                      &request->completion))
            return false;
        request->holds++;
    } else {
        /* The parts that follow then begin at a line, from where they are copied twice as fast. */
        if (length > part_size(request))
            length = part_size(request) - (uintptr_t)next % UCS_CACHE_LINE;
        if (!ucp_link_send(link, request->type, request->word, next, length))
            return false;
    }
    data->offset += length;
    return true;
}

bool ucp_send_parts(struct ucp_request *request)
{
    while (request->result == UCS_OK && (request->prefix_length || ucp_data_left(&request->data)))
        if (!send_part(request, false))
            return false;
    return true;
}

bool ucp_send_message(struct ucp_request *request)
{
    struct uct_link *link = request->ep->link;
    const struct ucp_long whole = {request->type, request->prefix_length + request->data.length};

    if (whole.length <= link->max_message)
        return send_part(request, true);
    if (!ucp_link_send(link, UCP_MSG_LONG, request->word, &whole, sizeof(whole)))
        return false;
    request->type = UCP_MSG_LONG_PART;
    request->step = ucp_send_parts;
    return ucp_send_parts(request);
}

void ucp_on_long(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_long whole;

    if (ep->work->assembly || length != sizeof(whole))
        return ucp_ep_reject_message(ep, type);
    memcpy(&whole, data, sizeof(whole));
    if (whole.type >= UCP_MSG_STREAM || whole.length > (uint64_t)1 << 40)
        return ucp_ep_reject_message(ep, type);

    const uint64_t receiver =
        whole.type == UCP_MSG_TAG ? ucp_tag_expect(ep, word, whole.length) : 0;

    ep->work->assembly = malloc(sizeof(*ep->work->assembly) + (receiver ? 0 : whole.length));
    if (!ep->work->assembly)
        return ucp_ep_out_of_memory(ep);
    *ep->work->assembly =
        (struct ucp_assembly){(unsigned)whole.type, word, whole.length, 0, receiver};
}

void ucp_on_long_part(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                      size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_assembly *assembly = ep->work->assembly;

    (void)word;
    if (!assembly || length > assembly->length - assembly->filled)
        return ucp_ep_reject_message(ep, type);
    if (assembly->receiver)
        ucp_on_data(link, type, assembly->receiver, data, length);
    else
        ucs_copy(assembly->bytes + assembly->filled, data, length);
    assembly->filled += length;
    if (assembly->filled < assembly->length)
        return;
    ep->work->assembly = NULL;
    if (!assembly->receiver)
        ucp_handlers[assembly->type](link, assembly->type, assembly->word, assembly->bytes,
                                     assembly->length);
    free(assembly);
}
