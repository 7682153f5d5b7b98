/*
 * How endpoints end. Closing one does not take its link from a peer that still sends on it: each
 * side says goodbye when it has nothing left to do, and the link goes when both have.
 */
#include "ucp/core.h"

#include <poll.h>
#include <stdarg.h>

/* How long a worker that is going waits for a peer to take its last output. */
#define LINGER (2 * UCS_SECOND)

void ucp_ep_stop(struct ucp_ep *ep, ucs_status_t status)
{
    if (ep->status != UCS_OK)
        return;
    ep->status = status;
    ucp_ep_update_limit(ep);
    ucp_ep_attend(ep);
}

static bool has_users_requests(const struct ucs_list *requests)
{
    ucs_list_for_each (node, requests)
        if (!(ucs_container_of(node, struct ucp_request, in_ep)->flags &
              (UCP_REQUEST_INTERNAL | UCP_REQUEST_FORGIVING)))
            return true;
    return false;
}

/* A peer's end is news only if nobody else will tell the application, and it was not in order. */
static bool is_worth_logging(const struct ucp_ep *ep, ucs_status_t status)
{
    const bool loses_work =
        has_users_requests(&ep->ordered) || has_users_requests(&ep->work->others);

    if (status != UCS_ERR_CONNECTION_RESET && status != UCS_ERR_REJECTED)
        return loses_work || !(ep->flags & (UCP_EP_CLOSED | UCP_EP_PEER_LEFT));
    if (ep->on_error)
        return false;
    return loses_work ||
           (ep->flags & UCP_EP_CLAIMED && !(ep->flags & (UCP_EP_CLOSED | UCP_EP_HEARD_BYE)));
}

void ucp_ep_fail(struct ucp_ep *ep, ucs_status_t status, const char *format, ...)
{
    char reason[512], peer[UCP_PEER_NAME_MAX];
    va_list arguments;

    if (ep->status != UCS_OK)
        return;
    va_start(arguments, format);
    vsnprintf(reason, sizeof(reason), format, arguments);
    va_end(arguments);
    ucs_log(is_worth_logging(ep, status) ? UCS_LOG_LEVEL_ERROR : UCS_LOG_LEVEL_DIAG, "%s %s: %s.",
            ucp_ep_is_ready(ep) ? "lost" : "cannot reach", ucp_ep_peer_name(ep, peer), reason);
    if (ep->record)
        snprintf(ep->record->last_error, sizeof(ep->record->last_error), "%.159s", reason);
    if (!(ep->flags & (UCP_EP_CLOSED | UCP_EP_HEARD_BYE)))
        ep->worker->record->endpoints_failed++;
    /* A living peer keeps the link until both have said goodbye, unless it said otherwise. */
    if (!(ep->flags & UCP_EP_HEARD_BYE) || !(ep->flags & (UCP_EP_SAID_BYE | UCP_EP_PEER_FORCED)))
        ep->flags |= UCP_EP_PEER_LEFT;
    ucp_ep_stop(ep, status);
}

void ucp_ep_reject_message(struct ucp_ep *ep, unsigned type)
{
    ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "it sent a malformed message of type %u", type);
}

void ucp_ep_out_of_memory(struct ucp_ep *ep)
{
    ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "this process is out of memory");
}

void ucp_ep_report_failure(struct ucp_ep *ep)
{
    if (!ep->on_error || ep->flags & UCP_EP_CLOSED)
        return;
    ucs_list_enlist(&ep->worker->failed, &ep->in_attention);
    ep->worker->has_chores = true;
}

static void abort_all(struct ucs_list *requests, ucs_status_t status)
{
    while (!ucs_list_empty(requests))
        ucp_request_abort(ucs_container_of(requests->next, struct ucp_request, in_ep), status);
}

void ucp_ep_end(struct ucp_ep *ep)
{
    struct uct_link *links[UCP_LINKS_MAX];
    const unsigned count = ucp_ep_links(ep, links);

    if (ep->flags & UCP_EP_ENDED)
        return;
    ep->references++;
    ep->flags |= UCP_EP_ENDED;
    ucs_list_detach(&ep->in_attention);
    ep->link = ep->work->spare = NULL;
    memset(ep->work->bulk, 0, sizeof(ep->work->bulk));
    for (unsigned i = 0; i < count; i++)
        links[i]->transport->disconnect(links[i], ep->status);
    ucp_failover_end(ep);
    ucp_watch_hang_up(ep);
    ucp_handshake_hang_up(ep);
    ucp_ep_stop_holding(ep);
    ucp_stream_end(ep, ep->status);
    abort_all(&ep->ordered, ep->status);
    abort_all(&ep->work->others, ep->status);
    ucp_ep_update_limit(ep);
    ucp_ep_describe(ep);
    ucp_ep_report_failure(ep);
    /* A worker that is gone will pair no more endpoints, so it need not be remembered for good. */
    ep->peer->has_left |= !!(ep->flags & UCP_EP_PEER_LEFT);
    ucp_ep_put(ep);
}

void ucp_ep_say_bye_if_done(struct ucp_ep *ep)
{
    const bool unwanted =
        !(ep->flags & UCP_EP_CLAIMED) && ep->flags & UCP_EP_HEARD_BYE && !ucp_stream_has_data(ep);
    const bool together = ep->flags & UCP_EP_CLIENT_SERVER;

    if (!(ep->flags & UCP_EP_CLOSED || unwanted) || ucp_ep_has_requests(ep))
        return;
    if (!ep->link || (together && !ep->link->ready))
        return ucp_ep_stop(ep, UCS_ERR_CANCELED);
    if (!(ep->flags & UCP_EP_SAID_BYE)) {
        ep->flags |= UCP_EP_SAID_BYE;
        ucp_ep_tell(ep, UCP_MSG_BYE, UCP_BYE_CLOSED, NULL, 0);
        ucp_ep_flush_for(ep, NULL);
    }
    if ((together || ep->flags & UCP_EP_HEARD_BYE) && !ucp_ep_has_requests(ep))
        ucp_ep_stop(ep, UCS_ERR_CONNECTION_RESET);
}

void ucp_on_bye(struct uct_link *link, unsigned type, uint64_t bye, const void *data, size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)type, (void)data, (void)length;
    ep->flags |= UCP_EP_HEARD_BYE | (bye == UCP_BYE_LEAVING ? UCP_EP_PEER_LEFT : 0) |
                 (bye == UCP_BYE_FORCED ? UCP_EP_PEER_FORCED : 0);
    ucp_ep_attend(ep);
}

static void close_now(struct ucp_ep *ep, struct ucp_request *request)
{
    /* Best effort: it only keeps the peer's log quiet. */
    if (ucp_ep_is_clear(ep))
        ucp_link_send(ep->link, UCP_MSG_BYE, UCP_BYE_FORCED, NULL, 0);
    ucp_ep_stop(ep, UCS_ERR_CANCELED);
    request->flags |= UCP_REQUEST_FORGIVING;
    if (ep->link || ucp_ep_has_requests(ep)) {
        ucp_request_bind(request, ep);
        request->flags |= UCP_REQUEST_AWAITS_TURN;
        request->holds++;
    }
}

static void close_when_flushed(struct ucp_ep *ep, struct ucp_request *request)
{
    const bool has_work = !ucs_list_empty(&ep->work->sends) || !ucp_ep_is_flushed(ep);

    ucp_ep_attend(ep);
    request->flags |= UCP_REQUEST_ORDERED | (has_work ? 0 : UCP_REQUEST_FORGIVING);
    if (has_work || ucp_ep_is_ready(ep)) {
        ucp_request_bind(request, ep);
        ucp_ep_start_flush(ep, request);
    }
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    struct ucp_worker *worker = ep->worker;
    const bool force =
        param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS && param->flags & UCP_EP_CLOSE_FLAG_FORCE;
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    if (ucp_context_is_inherited(worker->context))
        return NULL;
    ucp_worker_enter(worker);

    struct ucp_request *request = ucp_request_new(worker, param, UCP_REQUEST_LAST);

    if (request) {
        const bool was_open = !(ep->flags & UCP_EP_CLOSED);

        ucp_data_init_plain(&request->data, NULL, 0);
        ep->flags |= UCP_EP_CLOSED;
        worker->record->endpoints_closed += was_open;
        ucp_ep_describe(ep);
        if (ep->flags & UCP_EP_ENDED)
            ucs_list_detach(&ep->in_attention);
        ucp_stream_end(ep, UCS_ERR_CANCELED);
        ucp_stream_update(ep);
        if (force || ep->status != UCS_OK)
            close_now(ep, request);
        else
            close_when_flushed(ep, request);
        result = ucp_request_return(request, param);
        if (was_open)
            ucp_ep_put(ep);
    }
    ucp_worker_leave(worker);
    return result;
}

/* The worker's end */

static void count_left(struct ucp_request *request)
{
    if (!ucp_transfer_must_repeat(request)) {
        request->worker->leaving--;
        return;
    }
    request->then = count_left;
    request->links_flushed = 0;
    ucp_ep_enqueue(request->ep, &request->ep->work->replies, request, ucp_flush_links);
}

static void announce_leave(struct ucp_ep *ep)
{
    if (!ucp_ep_is_ready(ep) || ep->status != UCS_OK ||
        (ep->link->status != UCS_OK && ep->link->status != UCS_ERR_ENDPOINT_TIMEOUT))
        return;

    struct ucp_request *last = ucp_request_internal(ep, 0);

    if (!last)
        return;
    ep->worker->leaving++;
    last->then = count_left;
    last->links_flushed = 0;
    ucp_ep_tell(ep, UCP_MSG_BYE, UCP_BYE_LEAVING, NULL, 0);
    ucp_ep_enqueue(ep, &ep->work->replies, last, ucp_flush_links);
    ucp_request_drop_hold(last, UCS_OK);
}

void ucp_worker_take_leave(struct ucp_worker *worker)
{
    const uint64_t deadline = ucs_now() + LINGER;

    ucp_worker_set_background(worker, true);
    ucp_worker_each_ep(worker, announce_leave);
    while (worker->leaving && ucs_now() < deadline)
        if (!ucp_worker_poll(worker, true) && worker->leaving)
            poll(&(struct pollfd){worker->poller.fd, POLLIN, 0}, 1, 1);
    ucp_worker_set_background(worker, false);
}
