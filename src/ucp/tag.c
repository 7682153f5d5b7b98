#include "ucp/core.h"

#include <stdlib.h>

/* Early messages up to these sizes come from pools, which shrink again. */
static const size_t small_payloads[] = {16, 32, 64};

/*
 * A message that came before its receive. In `unexpected`, first_probed is 0 or the poll that such
 * a probe followed (see is_withheld), and a length of DESCRIBED means that `bytes` begin with a
 * struct content.
 */
struct ucp_recv_desc {
    struct ucp_unexpected unexpected;
    uint64_t bytes[];
};

struct content {
    struct ucp_ep *offerer; /* if the payload is an offer */
    size_t length;
};

enum {
    DESCRIBED = UINT16_MAX
};

static size_t payload_offset(const struct ucp_recv_desc *early)
{
    return early->unexpected.length == DESCRIBED ? sizeof(struct content) : 0;
}

static const void *payload_of(const struct ucp_recv_desc *early)
{
    return (const char *)early->bytes + payload_offset(early);
}

static struct content content_of(const struct ucp_recv_desc *early)
{
    struct content content = {NULL, early->unexpected.length};

    if (content.length == DESCRIBED)
        memcpy(&content, early->bytes, sizeof(content));
    return content;
}

static struct ucp_recv_desc *early_of(struct ucp_unexpected *unexpected)
{
    return ucs_container_of(unexpected, struct ucp_recv_desc, unexpected);
}

static UCS_NOINLINE ucs_status_ptr_t send_with_request(struct ucp_ep *ep, const void *buffer,
                                                       size_t count, ucp_tag_t tag,
                                                       const ucp_request_param_t *param,
                                                       uint32_t flags)
{
    struct ucp_request *request = ucp_request_for_ep(ep, buffer, count, param, flags, true);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    if (request->result == UCS_OK) {
        request->type = UCP_MSG_TAG;
        request->word = tag;
        ucp_ep_count_sent(ep, request->data.length);
        ucp_ep_enqueue(ep, &ep->work->sends, request, ucp_send_or_offer);
    }
    return ucp_request_return(request, param);
}

static UCS_NOINLINE ucs_status_ptr_t send_locked(struct ucp_ep *ep, const void *buffer,
                                                 size_t count, ucp_tag_t tag,
                                                 const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = NULL;

    ucp_worker_enter(worker);
    if (!ucp_ep_send_at_once(ep, UCP_MSG_TAG, tag, buffer, length))
        result = send_with_request(ep, buffer, count, tag, param, 0);
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    /* Seldom needed again, so cheaper on the stack than in registers that must be saved. */
    const void *const volatile given_buffer = buffer;
    const volatile size_t given_count = count;
    const volatile ucp_tag_t given_tag = tag;
    const ucp_request_param_t *const volatile given_param = param;
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);

    if (ucs_likely(ucs_lock_enter_briefly(&ep->worker->duty.lock))) {
        const bool sent = ucp_ep_send_at_once(ep, UCP_MSG_TAG, tag, buffer, length);

        ucs_lock_leave_briefly(&ep->worker->duty.lock);
        if (ucs_likely(sent))
            return NULL;
    }
    return send_locked(ep, given_buffer, given_count, given_tag, given_param);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    ucp_worker_enter(ep->worker);

    ucs_status_ptr_t result =
        send_with_request(ep, buffer, count, tag, param, UCP_REQUEST_SYNCHRONOUS);

    ucp_worker_leave(ep->worker);
    return result;
}

UCS_INLINE void receive_whole(struct ucp_request *request, ucp_tag_t tag, const void *data,
                              size_t length)
{
    request->info = (ucp_tag_recv_info_t){tag, length};
    if (ucs_unlikely(length > request->data.length))
        request->result = UCS_ERR_MESSAGE_TRUNCATED;
    else if (ucs_likely(request->data.kind == UCP_DATATYPE_CONTIG))
        ucs_copy(request->data.buffer, data, length);
    else
        request->result = ucp_data_unpack_pieces(&request->data, data, length);
}

static struct ucs_pool *pool_for(struct ucp_worker *worker, size_t size)
{
    for (size_t i = 0; i < ucs_count_of(small_payloads); i++)
        if (size <= small_payloads[i])
            return &worker->small_messages[i];
    return NULL;
}

static struct ucp_recv_desc *copy_early(struct ucp_ep *ep, ucp_tag_t tag, const void *data,
                                        struct content content)
{
    const size_t offset = content.offerer || content.length >= DESCRIBED ? sizeof(content) : 0;
    const size_t size = offset + content.length;
    struct ucs_pool *pool = pool_for(ep->worker, size);
    struct ucp_recv_desc *early = pool ? ucs_pool_get(pool) : malloc(sizeof(*early) + size);

    if (!early) {
        ucp_ep_out_of_memory(ep);
        return NULL;
    }
    early->unexpected.entry.tag = tag;
    early->unexpected.length = offset ? DESCRIBED : (uint16_t)content.length;
    early->unexpected.first_probed = 0;
    if (offset)
        memcpy(early->bytes, &content, sizeof(content));
    if (content.offerer)
        content.offerer->references++;
    ucs_copy((char *)early->bytes + offset, data, content.length);
    return early;
}

static void free_early(struct ucp_worker *worker, struct ucp_recv_desc *early)
{
    const struct content content = content_of(early);
    struct ucs_pool *pool = pool_for(worker, payload_offset(early) + content.length);

    if (content.offerer)
        ucp_ep_put(content.offerer);
    if (pool)
        ucs_pool_put(pool, early);
    else
        free(early);
}

static void receive_early(struct ucp_request *request, struct ucp_recv_desc *early)
{
    const struct content content = content_of(early);

    request->info.sender_tag = early->unexpected.entry.tag;
    if (content.offerer)
        ucp_offer_accept(content.offerer, payload_of(early), request);
    else
        receive_whole(request, early->unexpected.entry.tag, payload_of(early), content.length);
    free_early(request->worker, early);
}

UCS_INLINE struct ucp_request *take_posted(struct ucp_worker *worker, ucp_tag_t tag)
{
    struct ucp_posted *posted = ucp_match_take_posted(&worker->matcher, tag);

    if (!posted)
        return NULL;

    struct ucp_request *request = ucs_container_of(posted, struct ucp_request, posted);

    request->flags &= ~UCP_REQUEST_POSTED;
    return request;
}

static UCS_NOINLINE void keep_early(struct ucp_ep *ep, ucp_tag_t tag, const void *data,
                                    size_t length)
{
    struct ucp_recv_desc *early = copy_early(ep, tag, data, (struct content){NULL, length});

    if (early)
        ucp_match_add_unexpected(&ep->worker->matcher, &early->unexpected);
}

static UCS_NOINLINE void deliver(struct ucp_ep *ep, ucp_tag_t tag, const void *data, size_t length)
{
    struct ucp_request *request = take_posted(ep->worker, tag);

    if (!request)
        return keep_early(ep, tag, data, length);
    receive_whole(request, tag, data, length);
    ucp_request_end(request);
}

/* The case that sets the message rate is kept free of calls, so that it saves no registers. */
UCS_INLINE void deliver_short(struct ucp_ep *ep, ucp_tag_t tag, const void *data, size_t length)
{
    struct ucp_worker *worker = ep->worker;
    struct ucp_posted *first = ucp_match_first_posted(&worker->matcher, tag);

    if (!first)
        return deliver(ep, tag, data, length);

    struct ucp_request *request = ucs_container_of(first, struct ucp_request, posted);

    if (ucs_unlikely(length > request->data.length || request->data.kind != UCP_DATATYPE_CONTIG))
        return deliver(ep, tag, data, length);
    ucs_list_remove(&first->entry.list);
    request->info = (ucp_tag_recv_info_t){tag, length};
    ucs_copy(request->data.buffer, data, length);
    request->flags &= ~UCP_REQUEST_POSTED;
    ucp_request_end_plain(request, worker);
}

static UCS_NOINLINE void deliver_any(struct ucp_ep *ep, ucp_tag_t tag, const void *data,
                                     size_t length)
{
    if (length > UCS_SHORT_COPY)
        return deliver(ep, tag, data, length);
    deliver_short(ep, tag, data, length);
}

/* A word or two gets a copy of the code that is free of the other sizes. */
void ucp_on_tag(struct uct_link *link, unsigned type, uint64_t tag, const void *data, size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)type;
    ucp_ep_count_received(ep, length);
    if (length < 8 || length > 16)
        return deliver_any(ep, tag, data, length);
    deliver_short(ep, tag, data, length);
}

/* The parts of a message that is truncated are counted off and dropped, as after any error. */
uint64_t ucp_tag_expect(struct ucp_ep *ep, ucp_tag_t tag, size_t length)
{
    struct ucp_request *request =
        ep->status == UCS_OK && length ? take_posted(ep->worker, tag) : NULL;

    if (!request)
        return 0;
    ucp_ep_count_received(ep, length);
    request->info = (ucp_tag_recv_info_t){tag, length};
    if (length > request->data.length)
        request->result = UCS_ERR_MESSAGE_TRUNCATED;
    request->data.length = length;
    request->flags |= UCP_REQUEST_WANTS_DATA | UCP_REQUEST_IN_PARTS;
    ucp_request_bind(request, ep);
    if (!ucp_request_await(request))
        ucp_ep_out_of_memory(ep);

    const uint64_t id = request->id;

    ucp_request_drop_hold(request, UCS_OK);
    return id;
}

void ucp_on_tag_offer(struct uct_link *link, unsigned type, uint64_t tag, const void *data,
                      size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_recv_desc *early = copy_early(ep, tag, data, (struct content){ep, length});

    if (!early)
        return;

    const struct ucp_offer *offer = payload_of(early);

    if (!ucp_offer_is_valid(offer, length)) {
        free_early(ep->worker, early);
        return ucp_ep_reject_message(ep, type);
    }
    ep->record->rendezvous_received++;
    ucp_ep_count_received(ep, offer->length);

    struct ucp_request *request = take_posted(ep->worker, tag);

    if (!request)
        return ucp_match_add_unexpected(&ep->worker->matcher, &early->unexpected);
    receive_early(request, early);
    ucp_request_drop_hold(request, UCS_OK);
}

/* With `early`, receives that message; otherwise the oldest that matches, now or later. */
static UCS_NOINLINE ucs_status_ptr_t receive(struct ucp_worker *worker, void *buffer, size_t count,
                                             ucp_tag_t tag, ucp_tag_t mask,
                                             const ucp_request_param_t *param,
                                             struct ucp_recv_desc *early)
{
    struct ucp_request *request = ucp_request_new(worker, param, UCP_REQUEST_REPORTS_TAG);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucs_status_t status = ucp_data_init(&request->data, buffer, count, param, false);
    struct ucp_unexpected *found =
        early ? NULL : ucp_match_find_unexpected(&worker->matcher, tag, mask);

    if (status == UCS_OK && param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL && !early &&
        (!found || content_of(early_of(found)).offerer))
        status = UCS_ERR_NO_RESOURCE;
    if (status != UCS_OK) {
        ucp_data_finish(&request->data);
        request->info = (ucp_tag_recv_info_t){0};
        request->status = status;
        ucp_request_recycle(request);
        return UCS_STATUS_PTR(status);
    }
    if (found) {
        ucp_match_remove_unexpected(&worker->matcher, found);
    } else if (early) {
        ucs_list_remove(&early->unexpected.entry.list);
    } else {
        request->flags |= UCP_REQUEST_POSTED;
        ucp_match_post(&worker->matcher, &request->posted, tag, mask);
        return request + 1;
    }
    receive_early(request, found ? early_of(found) : early);
    return ucp_request_return(request, param);
}

UCS_INLINE ucs_status_ptr_t post_plain(struct ucp_worker *worker, void *buffer, size_t length,
                                       ucp_tag_t tag, ucp_tag_t mask,
                                       const ucp_request_param_t *param)
{
    struct ucp_request *request =
        ucp_request_new(worker, param, UCP_REQUEST_REPORTS_TAG | UCP_REQUEST_POSTED);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_data_init_plain(&request->data, buffer, length);
    ucp_match_post(&worker->matcher, &request->posted, tag, mask);
    return request + 1;
}

static UCS_NOINLINE ucs_status_ptr_t receive_locked(struct ucp_worker *worker, void *buffer,
                                                    size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                    const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);

    ucp_worker_enter(worker);

    ucs_status_ptr_t result = length != SIZE_MAX && !worker->matcher.unexpected_count
                                  ? post_plain(worker, buffer, length, tag, mask, param)
                                  : receive(worker, buffer, count, tag, mask, param, NULL);

    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t mask, const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    struct ucs_lock *lock = &worker->duty.lock;

    if (ucs_unlikely(length == SIZE_MAX || !ucs_lock_enter_briefly(lock)))
        return receive_locked(worker, buffer, count, tag, mask, param);
    if (ucs_unlikely(worker->matcher.unexpected_count ||
                     !(param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST ||
                       ucs_pool_gets_quickly(&worker->requests)))) {
        ucs_lock_leave_briefly(lock);
        return receive_locked(worker, buffer, count, tag, mask, param);
    }

    ucs_status_ptr_t result = post_plain(worker, buffer, length, tag, mask, param);

    ucs_lock_leave_briefly(lock);
    return result;
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    ucp_worker_enter(worker);

    ucs_status_ptr_t result = receive(worker, buffer, count, 0, 0, param, message);

    ucp_worker_leave(worker);
    return result;
}

/* From any rank, on a collective context, for one of the two tags of MPI_Dist_graph_create. */
static bool is_mpich_graph_probe(ucp_tag_t tag, ucp_tag_t mask)
{
    const ucp_tag_t context = UINT64_C(0xffff) << 48, collective = UINT64_C(1) << 48;
    const ucp_tag_t top_of_rank = collective >> 1, number = 0xffff;

    return (mask & (context | top_of_rank | number)) == (context | number) && tag & collective &&
           ((tag & ~context) == 26 || (tag & ~context) == 27);
}

/*
 * MPICH sizes a buffer by that probe, polls once, and receives from any rank. The poll can bring in
 * the rank's message to itself from MPICH's own queue, which would be received in place of ours.
 * MPICH polls us only when that queue is empty, and probes it before us. So a message that we show
 * only after a probe and then a poll cannot be overtaken.
 */
static bool is_withheld(const struct ucp_worker *worker, struct ucp_recv_desc *early)
{
    const uint16_t poll = atomic_load_explicit(&worker->duty.polls, memory_order_relaxed) << 1 | 1;

    if (!early->unexpected.first_probed)
        early->unexpected.first_probed = poll;
    return early->unexpected.first_probed == poll;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask, int remove,
                                   ucp_tag_recv_info_t *info)
{
    ucp_worker_enter(worker);

    struct ucp_unexpected *found = ucp_match_find_unexpected(&worker->matcher, tag, mask);
    struct ucp_recv_desc *early = found ? early_of(found) : NULL;

    if (early && !remove && is_mpich_graph_probe(tag, mask) && is_withheld(worker, early))
        early = NULL;
    if (early) {
        const struct ucp_offer *offer = payload_of(early);
        const struct content content = content_of(early);

        *info = (ucp_tag_recv_info_t){found->entry.tag,
                                      content.offerer ? offer->length : content.length};
        if (remove) {
            ucp_match_remove_unexpected(&worker->matcher, found);
            ucs_list_append(&worker->probed, &found->entry.list);
        }
    }
    ucp_worker_leave(worker);
    return early;
}

void ucp_tag_init(struct ucp_worker *worker)
{
    ucp_match_init(&worker->matcher);
    ucs_list_init(&worker->probed);
    for (size_t i = 0; i < ucs_count_of(small_payloads); i++)
        ucs_pool_init(&worker->small_messages[i], sizeof(struct ucp_recv_desc) + small_payloads[i]);
}

/* As with UCX, receives that were never matched get no callback: it may name what is gone by now.
 */
void ucp_tag_cleanup(struct ucp_worker *worker)
{
    struct ucp_unexpected *unexpected;
    struct ucs_list posted;

    while ((unexpected = ucp_match_find_unexpected(&worker->matcher, 0, 0))) {
        ucp_match_remove_unexpected(&worker->matcher, unexpected);
        free_early(worker, early_of(unexpected));
    }
    ucs_list_for_each (node, &worker->probed)
        free_early(worker, ucs_container_of(node, struct ucp_recv_desc, unexpected.entry.list));
    ucs_list_init(&posted);
    ucp_match_take_all_posted(&worker->matcher, &posted);
    ucs_list_for_each (node, &posted)
        ucp_data_finish(&ucp_request_queued(node)->data);
    for (size_t i = 0; i < ucs_count_of(small_payloads); i++)
        ucs_pool_cleanup(&worker->small_messages[i]);
}
