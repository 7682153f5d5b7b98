/* Active messages. */
#include "ucp/core.h"

#include <stdlib.h>

/* Lies just before the data that a handler is allowed to keep. */
struct kept {
    _Alignas(16) struct ucs_list list;
    void *allocation;
    struct ucp_ep *offerer; /* if the data is an offer, or is being fetched */
    union ucp_am_word am;
    size_t length;
    bool in_handler, released;
};

static size_t padded(size_t header_length)
{
    return ucs_align_up(header_length, sizeof(uint64_t));
}

static ucs_status_t set_handler(struct ucp_worker *worker, unsigned id,
                                struct ucp_am_handler handler)
{
    ucs_status_t status = UCS_OK;

    if (id > UINT16_MAX)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "active message id %u is above %u", id, UINT16_MAX);
    ucp_worker_enter(worker);
    if (id >= worker->am_handler_count) {
        struct ucp_am_handler *handlers =
            reallocarray(worker->am_handlers, id + 1, sizeof(handler));

        for (; handlers && worker->am_handler_count <= id; worker->am_handler_count++)
            handlers[worker->am_handler_count] = (struct ucp_am_handler){0};
        if (handlers)
            worker->am_handlers = handlers;
        else
            status = UCS_ERR_NO_MEMORY;
    }
    if (status == UCS_OK)
        worker->am_handlers[id] = handler;
    ucp_worker_leave(worker);
    return status;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param)
{
    const uint64_t needed = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB;

    if ((param->field_mask & needed) != needed)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "an active message handler needs an id and a callback");
    return set_handler(worker, param->id,
                       (struct ucp_am_handler){
                           .callback = param->cb,
                           .argument = UCP_FIELD(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg, NULL),
                           .flags = UCP_FIELD(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags, 0)});
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t callback,
                                       void *argument, uint32_t flags)
{
    return set_handler(worker, id, (struct ucp_am_handler){NULL, callback, argument, flags});
}

/* Sending */

static bool send_with_header(const struct ucp_ep *ep, union ucp_am_word am, const void *header,
                             const void *buffer, size_t length)
{
    const size_t start = padded(am.header_length);
    struct uct_link *link = ep->link;
    char *room;

    if (length >= ep->eager_limit || start + length >= ep->eager_limit ||
        !(room = link->transport->reserve(link, start + length)))
        return false;
    memset(room + start - sizeof(uint64_t), 0, sizeof(uint64_t));
    ucs_copy(room, header, am.header_length);
    ucs_copy(room + start, buffer, length);
    link->transport->commit(link, UCP_MSG_AM, am.word, start + length);
    ucp_ep_count_sent(ep, length);
    return true;
}

static UCS_NOINLINE ucs_status_ptr_t send_with_request(struct ucp_ep *ep, union ucp_am_word am,
                                                       const void *header, const void *buffer,
                                                       size_t count, uint32_t am_flags,
                                                       const ucp_request_param_t *param)
{
    const uint32_t flags = (am_flags & UCP_AM_SEND_FLAG_EAGER ? UCP_REQUEST_EAGER : 0) |
                           (am_flags & UCP_AM_SEND_FLAG_RNDV ? UCP_REQUEST_RENDEZVOUS : 0);

    if (flags == (UCP_REQUEST_EAGER | UCP_REQUEST_RENDEZVOUS))
        return UCS_STATUS_PTR(ucs_fail(UCS_ERR_INVALID_PARAM,
                                       "an active message cannot be both eager and a rendezvous"));

    struct ucp_request *request = ucp_request_for_ep(ep, buffer, count, param, flags, true);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    if (request->result == UCS_OK && am.header_length) {
        request->prefix_length = padded(am.header_length);
        request->prefix = request->owned = calloc(1, request->prefix_length);
        if (request->owned)
            memcpy(request->owned, header, am.header_length);
        else
            request->result = UCS_ERR_NO_MEMORY;
    }
    if (request->result == UCS_OK) {
        request->type = UCP_MSG_AM;
        request->word = am.word;
        ucp_ep_count_sent(ep, request->data.length);
        ucp_ep_enqueue(ep, &ep->work->sends, request, ucp_send_or_offer);
    }
    return ucp_request_return(request, param);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    const uint32_t flags = param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS ? param->flags : 0;
    const size_t length = flags & UCP_AM_SEND_FLAG_RNDV
                              ? SIZE_MAX
                              : ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    const union ucp_am_word am = {.id = (uint16_t)id,
                                  .wants_reply = flags & UCP_AM_SEND_FLAG_REPLY,
                                  .header_length = (uint32_t)header_length};
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = NULL;

    if (ucs_unlikely(id > UINT16_MAX || header_length > UCP_AM_HEADER_MAX))
        return UCS_STATUS_PTR(ucs_fail(UCS_ERR_INVALID_PARAM,
                                       "an active message has id %u and a header of %zu bytes; "
                                       "the limits are %u and %u",
                                       id, header_length, UINT16_MAX, UCP_AM_HEADER_MAX));
    ucp_worker_enter(worker);
    if (ucs_unlikely(header_length ? !send_with_header(ep, am, header, buffer, length)
                                   : !ucp_ep_send_at_once(ep, UCP_MSG_AM, am.word, buffer, length)))
        result = send_with_request(ep, am, header, buffer, count, flags, param);
    ucp_worker_leave(worker);
    return result;
}

/* Receiving */

static struct kept *new_kept(struct ucp_ep *ep, union ucp_am_word am, size_t length)
{
    const size_t alignment = MAX(ep->worker->am_alignment, _Alignof(struct kept));
    const size_t slack = alignment - _Alignof(struct kept);
    char *allocation = length < SIZE_MAX / 2 ? malloc(sizeof(struct kept) + slack + length) : NULL;

    if (!allocation) {
        ucp_ep_out_of_memory(ep);
        return NULL;
    }

    struct kept *kept =
        (struct kept *)ucs_align_up((uintptr_t)allocation + sizeof(*kept), alignment) - 1;

    *kept = (struct kept){.allocation = allocation, .am = am, .length = length};
    ucs_list_append(&ep->worker->am_kept, &kept->list);
    return kept;
}

static void free_kept(struct kept *kept)
{
    kept->released = true;
    if (kept->in_handler)
        return;
    if (kept->offerer)
        ucp_ep_put(kept->offerer);
    ucs_list_remove(&kept->list);
    free(kept->allocation);
}

/* Lets go of data that was not received. The sender of an offer gets `status`. */
static void decline(struct kept *kept, ucs_status_t status)
{
    if (kept->offerer && !kept->released)
        ucp_ep_tell_done(kept->offerer, ((const struct ucp_offer *)(kept + 1))->id, status);
    free_kept(kept);
}

UCS_INLINE ucs_status_t call_handler(struct ucp_ep *ep, const struct ucp_am_handler *handler,
                                     union ucp_am_word am, const void *header, void *data,
                                     size_t length, uint64_t attributes)
{
    ucp_am_recv_param_t param = {attributes, NULL};

    if (am.wants_reply) {
        /* As UCX does: the handler would get a handle that the application has given up. */
        if (ucs_unlikely(ep->flags & UCP_EP_CLOSED)) {
            ucs_info("worker %s drops an active message whose reply endpoint is closed",
                     ep->worker->name);
            return UCS_ERR_CONNECTION_RESET;
        }
        if (!(ep->flags & UCP_EP_EXPOSED))
            ucp_ep_expose(ep);
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        param.reply_ep = ep;
    }
    ucp_regions_release(ep->worker);
    if (ucs_likely(handler->callback))
        return handler->callback(handler->argument, am.header_length ? header : NULL,
                                 am.header_length, data, length, &param);
    return handler->legacy_callback(handler->argument, data, length, param.reply_ep,
                                    attributes ? UCP_CB_PARAM_FLAG_DATA : 0);
}

static const struct ucp_am_handler *find_handler(const struct ucp_worker *worker, unsigned id)
{
    static const struct ucp_am_handler none;

    return id < worker->am_handler_count ? &worker->am_handlers[id] : &none;
}

static void hand_over(struct ucp_ep *ep, struct kept *kept, const void *header, size_t length)
{
    const struct ucp_am_handler *handler = find_handler(ep->worker, kept->am.id);
    ucs_status_t status = UCS_OK;

    kept->in_handler = true;
    if (handler->callback || handler->legacy_callback)
        status =
            call_handler(ep, handler, kept->am, header, kept + 1, length,
                         kept->offerer ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA);
    else
        ucs_warn(
            "worker %s drops an active message: id %u has no handler. Set it before peers send",
            ep->worker->name, kept->am.id);
    kept->in_handler = false;
    if (status != UCS_INPROGRESS || kept->released)
        decline(kept, status);
}

static void on_fetched(void *request, ucs_status_t status, size_t length, void *argument)
{
    struct kept *whole = argument;
    struct ucp_ep *ep = whole->offerer;

    (void)request;
    whole->offerer = NULL;
    if (status == UCS_OK)
        hand_over(ep, whole, NULL, length);
    else
        free_kept(whole);
    ucp_ep_put(ep);
}

/* An older handler knows nothing of offers, so it is called once the data is here. */
static void fetch_whole(struct ucp_ep *ep, struct kept *offer, size_t length)
{
    struct kept *whole = new_kept(ep, offer->am, length);
    const ucp_request_param_t param = {.op_attr_mask =
                                           UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                       .cb.recv_am = on_fetched,
                                       .user_data = whole};

    if (!whole)
        return free_kept(offer);

    ucs_status_ptr_t request =
        ucp_am_recv_data_nbx(ep->worker, offer + 1, whole + 1, length, &param);

    if (UCS_PTR_IS_ERR(request)) {
        free_kept(whole);
        return decline(offer, UCS_PTR_STATUS(request));
    }
    whole->am.header_length = 0;
    whole->offerer = ep;
    ep->references++;
    ucp_request_release(request);
}

static UCS_NOINLINE void deliver_copy(struct ucp_ep *ep, unsigned type, union ucp_am_word am,
                                      const void *header, const void *data, size_t length)
{
    struct kept *kept = new_kept(ep, am, length);

    if (!kept)
        return;
    ucs_copy(kept + 1, data, length);
    if (type == UCP_MSG_AM_OFFER) {
        const struct ucp_offer *offer = (const struct ucp_offer *)(kept + 1);

        if (!ucp_offer_is_valid(offer, length)) {
            free_kept(kept);
            return ucp_ep_reject_message(ep, type);
        }
        kept->offerer = ep;
        ep->references++;
        ep->record->rendezvous_received++;
        length = offer->length;
    }
    ucp_ep_count_received(ep, length);
    if (kept->offerer && find_handler(ep->worker, am.id)->legacy_callback)
        fetch_whole(ep, kept, length);
    else
        hand_over(ep, kept, header, length);
}

void ucp_on_am(struct uct_link *link, unsigned type, uint64_t word, const void *payload,
               size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_worker *worker = ep->worker;
    const union ucp_am_word am = {word};
    const size_t start = padded(am.header_length);

    if (ucs_unlikely(start > length))
        return ucp_ep_reject_message(ep, type);
    /* A send's callback comes before the answer to it, whose handler MPICH lets reuse its state. */
    if (ucs_unlikely(!ucs_list_empty(&worker->finished))) {
        ucp_regions_release(worker);
        ucp_worker_report_finished(worker);
    }

    const struct ucp_am_handler *handler = find_handler(worker, am.id);
    char *data = (char *)payload + start;

    length -= start;
    if (ucs_unlikely(type != UCP_MSG_AM || handler->flags & UCP_AM_FLAG_PERSISTENT_DATA ||
                     (uintptr_t)data & (worker->am_alignment - 1) ||
                     !(handler->callback || handler->legacy_callback)))
        return deliver_copy(ep, type, am, payload, data, length);
    ucp_ep_count_received(ep, length);
    call_handler(ep, handler, am, payload, data, length, 0);
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *descriptor, void *buffer,
                                      size_t count, const ucp_request_param_t *given)
{
    struct kept *kept = (struct kept *)descriptor - 1;
    /* MPICH cannot cope with a receive that ends at once. */
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucp_worker_enter(worker);

    struct ucp_request *request = ucp_request_new(worker, given, UCP_REQUEST_REPORTS_LENGTH);

    if (request) {
        request->result = ucp_data_init(&request->data, buffer, count, given, false);
        request->info.length = kept->length;
        if (kept->offerer)
            ucp_offer_accept(kept->offerer, descriptor, request);
        else if (kept->length > request->data.length)
            ucp_request_note(request, UCS_ERR_MESSAGE_TRUNCATED);
        else if (request->result == UCS_OK)
            request->result = ucp_data_unpack(&request->data, descriptor, kept->length);
        free_kept(kept);
        result = ucp_request_return(request, &param);
    }
    ucp_worker_leave(worker);
    return result;
}

void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    ucp_worker_enter(worker);
    decline((struct kept *)data - 1, UCS_OK);
    ucp_worker_leave(worker);
}

void ucp_am_cleanup(struct ucp_worker *worker)
{
    ucs_list_for_each (node, &worker->am_kept)
        free_kept(ucs_container_of(node, struct kept, list));
    free(worker->am_handlers);
}
