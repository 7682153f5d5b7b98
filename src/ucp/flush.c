/*
 * Flushes and fences. A flush follows the endpoint's queued sends, asks the peer about whatever
 * went as messages, asks the links about the rest, and ends after every older one-sided operation.
 * It does not wait for a rendezvous, whose receive may only be posted afterwards.
 */
#include "ucp/core.h"

bool ucp_flush_links(struct ucp_request *request)
{
    struct uct_link *links[UCP_LINKS_MAX];
    const unsigned count = ucp_ep_links(request->ep, links);

    for (; request->links_flushed < count; request->links_flushed++) {
        struct uct_link *link = links[request->links_flushed];

        if (!link->transport->flush || link->role == UCP_LINK_BULK ||
            (link == request->ep->work->spare &&
             (link->role != UCP_LINK_RETIRED || link->status != UCS_OK)))
            continue;

        const ucs_status_t status = link->transport->flush(link, &request->completion);

        if (status != UCS_OK && status != UCS_INPROGRESS)
            return false;
        request->holds += status == UCS_INPROGRESS;
    }
    return true;
}

static bool flush_step(struct ucp_request *request)
{
    struct ucp_ep *ep = request->ep;

    if (ep->flags & UCP_EP_UNFLUSHED_MESSAGES || request->flags & UCP_REQUEST_CONFIRM) {
        request->flags |= UCP_REQUEST_CONFIRM;
        if (!ucp_request_await(request))
            return true;
        if (!ucp_link_send(ep->link, UCP_MSG_FLUSH, request->id, NULL, 0))
            return false;
        ep->flags &= ~UCP_EP_UNFLUSHED_MESSAGES;
        request->flags &= ~UCP_REQUEST_CONFIRM;
    }
    if (!ucp_flush_links(request))
        return false;
    ep->flags &= ~UCP_EP_UNFLUSHED_RMA;
    return true;
}

static void after_flush(struct ucp_request *request)
{
    struct ucp_ep *ep = request->ep;

    if (ucp_transfer_must_repeat(request)) {
        request->links_flushed = 0;
        request->then = after_flush;
        return ucp_ep_enqueue(ep, &ep->work->replies, request, flush_step);
    }
    ucp_request_note(request, ep->flush_status);
    ep->flush_status = UCS_OK;
}

void ucp_ep_start_flush(struct ucp_ep *ep, struct ucp_request *request)
{
    request->links_flushed = 0;
    request->then = after_flush;
    if (ep->ordered.next != &request->in_ep) {
        request->flags |= UCP_REQUEST_AWAITS_TURN;
        request->holds++;
    }
    ucp_ep_enqueue(ep, &ep->work->sends, request, flush_step);
}

void ucp_ep_advance_flushes(struct ucp_ep *ep)
{
    /* A loop, where the flushes' own endings would recurse as deep as they are many. */
    if (ep->flags & UCP_EP_ADVANCING)
        return;
    ep->flags |= UCP_EP_ADVANCING;
    while (!ucs_list_empty(&ep->ordered)) {
        struct ucp_request *first = ucs_container_of(ep->ordered.next, struct ucp_request, in_ep);

        if (!(first->flags & UCP_REQUEST_AWAITS_TURN))
            break;
        first->flags &= ~UCP_REQUEST_AWAITS_TURN;
        ucp_request_drop_hold(first, ep->status);
    }
    ep->flags &= ~UCP_EP_ADVANCING;
}

static void flush_for(struct ucp_ep *ep, struct ucp_request *parent, uint32_t flags)
{
    struct ucp_request *flush = ucp_request_internal(ep, UCP_REQUEST_ORDERED | flags);

    if (!flush && parent)
        ucp_request_note(parent, UCS_ERR_NO_MEMORY);
    if (!flush)
        return;
    if (parent)
        ucp_request_adopt(parent, flush);
    ucp_ep_start_flush(ep, flush);
    ucp_request_drop_hold(flush, UCS_OK);
}

void ucp_ep_flush_for(struct ucp_ep *ep, struct ucp_request *parent)
{
    flush_for(ep, parent, 0);
}

/* One hold is its creator's or its queue's; any other is its flush. */
static bool gate_is_open(struct ucp_request *gate)
{
    return gate->holds == 1;
}

void ucp_ep_obey_fence(struct ucp_ep *ep)
{
    ep->fence = ep->worker->fence;
    if (ucp_ep_is_flushed(ep))
        return;

    struct ucp_request *gate = ucp_request_internal(ep, 0);

    if (!gate)
        return;
    ucp_ep_flush_for(ep, gate);
    ucp_ep_enqueue(ep, &ep->work->sends, gate, gate_is_open);
    ucp_request_drop_hold(gate, UCS_OK);
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucp_worker_enter(worker);
    worker->fence++;
    ucp_worker_leave(worker);
    /* For what went straight to mapped memory. */
    atomic_thread_fence(memory_order_seq_cst);
    return UCS_OK;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucp_worker_enter(worker);

    struct ucp_request *request =
        ucp_request_new(worker, param, UCP_REQUEST_ORDERED | UCP_REQUEST_LAST);

    if (request) {
        ucp_data_init_plain(&request->data, NULL, 0);
        /* Those who ask about errors flush a new endpoint to learn whether its peer is there. */
        if (ep->flags & UCP_EP_PEER_ERRORS)
            ucp_ep_connect(ep);
        if (ep->status != UCS_OK) {
            /* A peer that left in good order has taken all that was flushed before. */
            if (!(ep->flags & UCP_EP_HEARD_BYE) || ep->flags & UCP_EP_PEER_ERRORS ||
                !ucp_ep_is_flushed(ep))
                request->result = ep->status;
        } else if (ep->record) {
            ucp_request_bind(request, ep);
            ucp_ep_start_flush(ep, request);
        }
        result = ucp_request_return(request, param);
    }
    ucp_worker_leave(worker);
    atomic_thread_fence(memory_order_seq_cst);
    return result;
}

/* An endpoint that needs nothing is not visited again until it has been used. */
static void flush_if_needed(struct ucp_ep *ep, struct ucp_request *parent)
{
    /* After the goodbye nothing is the application's, and the link may go at any time. */
    const bool is_open = !(ep->flags & UCP_EP_SAID_BYE);
    const bool link_holds =
        ep->status == UCS_OK && ucp_ep_is_ready(ep) && ep->link->transport->flush;

    if (ep->flags & UCP_EP_ENDED)
        ucs_list_detach(&ep->in_dirty);
    if (is_open && (!ucp_ep_is_flushed(ep) || !ucs_list_empty(&ep->work->sends) ||
                    ep->flush_status != UCS_OK)) {
        flush_for(ep, parent, 0);
    } else if (is_open && link_holds && ep->work->messages_flushed != ep->record->messages_sent) {
        ep->work->messages_flushed = ep->record->messages_sent;
        /* A peer may leave as soon as it has the last message. */
        flush_for(ep, parent, UCP_REQUEST_FORGIVING);
    } else {
        ucs_list_detach(&ep->in_dirty);
        /* The next send takes the slow way, which marks it again. */
        ep->eager_limit = link_holds ? 0 : ep->eager_limit;
    }
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucp_worker_enter(worker);

    struct ucp_request *request = ucp_request_new(worker, param, UCP_REQUEST_LAST);

    if (request) {
        ucp_data_init_plain(&request->data, NULL, 0);
        ucs_list_for_each (node, &worker->dirty)
            flush_if_needed(ucs_container_of(node, struct ucp_ep, in_dirty), request);
        result = ucp_request_return(request, param);
    }
    ucp_worker_leave(worker);
    atomic_thread_fence(memory_order_seq_cst);
    return result;
}
