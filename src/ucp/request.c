#include "ucp/core.h"

#include <stdlib.h>

static const struct ucp_context *context_of(struct ucs_pool *pool)
{
    return ucs_container_of(pool, struct ucp_worker, requests)->context;
}

static void construct(struct ucs_pool *pool, void *request)
{
    context_of(pool)->request_init((struct ucp_request *)request + 1);
}

static void destruct(struct ucs_pool *pool, void *request)
{
    context_of(pool)->request_cleanup((struct ucp_request *)request + 1);
}

void ucp_request_pools_init(struct ucp_worker *worker)
{
    const struct ucp_context *context = worker->context;

    ucs_pool_init(&worker->internal_requests, sizeof(struct ucp_request));
    ucs_pool_init(&worker->requests, sizeof(struct ucp_request) + context->request_size);
    /* An application that had this many requests open will again, and making them anew is slow. */
    worker->requests.spare_bytes = 32 << 20;
    worker->requests.private_size = sizeof(struct ucp_request);
    worker->requests.construct = context->request_init ? construct : NULL;
    worker->requests.destruct = context->request_cleanup ? destruct : NULL;
}

static void transport_done(struct uct_completion *completion, ucs_status_t status)
{
    struct ucp_request *request = ucs_container_of(completion, struct ucp_request, completion);

    if (status == UCS_ERR_NO_PROGRESS) {
        request->flags |= UCP_REQUEST_REPEAT;
        status = UCS_OK;
    }
    ucp_request_drop_hold(request, status);
}

static void count_pending(struct ucp_ep *ep, int change)
{
    ep->requests += change;
    ep->worker->record->pending_requests += change;
    if (ep->record)
        ep->record->pending_requests = ep->requests;
}

void ucp_request_bind(struct ucp_request *request, struct ucp_ep *ep)
{
    request->flags |= UCP_REQUEST_BOUND;
    request->ep = ep;
    request->then = NULL;
    request->parent = NULL;
    request->completion.done = transport_done;
    request->id = 0;
    request->prefix_length = 0;
    request->owned = NULL;
    request->keys = NULL;
    ucs_list_init(&request->queue);
    if (!ep)
        return;
    ucs_list_append(request->flags & UCP_REQUEST_ORDERED ? &ep->ordered : &ep->work->others,
                    &request->in_ep);
    count_pending(ep, 1);
}

struct ucp_request *ucp_request_for_ep(struct ucp_ep *ep, const void *buffer, size_t count,
                                       const ucp_request_param_t *param, uint32_t flags,
                                       bool sending)
{
    struct ucp_request *request = ucp_request_new(ep->worker, param, flags);

    if (!request)
        return NULL;
    request->info = (ucp_tag_recv_info_t){0};
    request->result = ucp_data_init(&request->data, buffer, count, param, sending);
    if (ucs_unlikely(ucp_param_datatype(param) == weft_dt_make_file()))
        request->flags |= UCP_REQUEST_FROM_FILE;
    if (ucs_unlikely(!ep->link))
        ucp_ep_connect(ep);
    ucp_request_note(request, ep->status);
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        ucp_request_note(request, UCS_ERR_NO_RESOURCE);
        ucp_ep_update_limit(ep);
    }
    if (request->result == UCS_OK)
        ucp_request_bind(request, ep);
    return request;
}

/* Makes no call but the link's. */
__attribute__((flatten)) struct ucp_request *ucp_request_ask(struct ucp_ep *ep, void *buffer,
                                                             size_t length,
                                                             const ucp_request_param_t *param,
                                                             const struct ucp_question *question)
{
    struct ucp_worker *worker = ep->worker;
    struct ucp_request *request =
        ucp_request_new(worker, param, UCP_REQUEST_ORDERED | UCP_REQUEST_WANTS_DATA);

    if (!request)
        return NULL;

    const uint64_t id = *question->id =
        ucs_table_add(&worker->awaited, request, ++worker->next_salt);

    if (ucs_unlikely(!id || !ucp_link_send(ep->link, question->type, question->region,
                                           question->bytes, question->length))) {
        if (id)
            ucs_table_remove(&worker->awaited, id);
        *question->id = 0;
        ucp_request_recycle(request);
        return NULL;
    }
    ucp_data_init_plain(&request->data, buffer, length);
    ucp_request_bind(request, ep);
    request->id = id;
    ucp_ep_mark_dirty(ep);
    return request;
}

struct ucp_request *ucp_request_internal(struct ucp_ep *ep, uint32_t flags)
{
    struct ucp_request *request = ucs_pool_get(&ep->worker->internal_requests);

    if (!request) {
        ucp_ep_out_of_memory(ep);
        return NULL;
    }
    request->flags = flags | UCP_REQUEST_INTERNAL;
    request->result = UCS_OK;
    request->worker = ep->worker;
    request->memh = NULL;
    request->holds = 1;
    ucp_data_init_plain(&request->data, NULL, 0);
    ucp_request_bind(request, ep);
    return request;
}

void ucp_request_adopt(struct ucp_request *parent, struct ucp_request *child)
{
    child->parent = parent;
    parent->holds++;
}

void ucp_request_promise(struct ucp_request *request)
{
    if (!(request->flags & UCP_REQUEST_PROMISED))
        ucs_duty_promise(&request->worker->duty, 1);
    request->flags |= UCP_REQUEST_PROMISED;
    ucs_duty_urge(&request->worker->duty);
}

bool ucp_request_await(struct ucp_request *request)
{
    struct ucp_worker *worker = request->worker;

    if (request->id)
        return true;
    request->id = ucs_table_add(&worker->awaited, request, ++worker->next_salt);
    if (!request->id) {
        ucp_request_note(request, UCS_ERR_NO_MEMORY);
        return false;
    }
    request->holds++;
    return true;
}

struct ucp_request *ucp_request_find(const struct ucp_ep *ep, uint64_t id)
{
    struct ucp_request *request = ucs_table_find(&ep->worker->awaited, id);

    return request && request->ep == ep ? request : NULL;
}

__attribute__((flatten)) void ucp_request_answer(struct ucp_request *request, ucs_status_t status)
{
    ucs_table_remove(&request->worker->awaited, request->id);
    request->id = 0;
    request->flags &= ~(UCP_REQUEST_OFFERED | UCP_REQUEST_WANTS_DATA);
    ucp_request_drop_hold(request, status);
}

void ucp_request_abort(struct ucp_request *request, ucs_status_t status)
{
    request->holds++;
    request->flags &= ~UCP_REQUEST_REPEAT;
    if (request->id)
        ucp_request_answer(request, status);
    if (request->flags & UCP_REQUEST_AWAITS_TURN) {
        request->flags &= ~UCP_REQUEST_AWAITS_TURN;
        request->holds--;
    }
    if (!ucs_list_empty(&request->queue)) {
        ucs_list_detach(&request->queue);
        request->holds--;
    }
    ucp_request_drop_hold(request, status);
}

static void unbind(struct ucp_request *request)
{
    struct ucp_ep *ep = request->ep;

    if (request->flags & UCP_REQUEST_OWNS_KEYS) {
        if (request->result != UCS_OK)
            ucp_keys_revoke(request->keys);
        ucp_keys_release(request->keys);
    }
    if (request->flags & UCP_REQUEST_OWNS_RKEY)
        ucp_rkey_destroy(request->rkey);
    if (request->flags & UCP_REQUEST_PROMISED)
        ucs_duty_promise(&request->worker->duty, -1);
    if (request->owned)
        free(request->owned);
    request->flags &= ~UCP_REQUEST_BOUND;
    if (!ep)
        return;
    ucs_list_remove(&request->in_ep);
    count_pending(ep, -1);
    if (ep->flags & (UCP_EP_CLOSED | UCP_EP_HEARD_BYE | UCP_EP_MUST_MOVE) &&
        !ucp_ep_has_requests(ep))
        ucp_ep_attend(ep);
}

/* Drops a hold, and returns whether the request has nothing left to wait for or to do. */
static bool settle(struct ucp_request *request)
{
    while (--request->holds == 0) {
        if (!(request->flags & UCP_REQUEST_BOUND))
            return true;

        void (*then)(struct ucp_request *) = request->then;

        if (!then) {
            unbind(request);
            return true;
        }
        request->then = NULL;
        request->holds = 1;
        then(request);
    }
    return false;
}

void ucp_request_drop_hold(struct ucp_request *request, ucs_status_t status)
{
    const bool bound = request->flags & UCP_REQUEST_BOUND;

    ucp_request_note(request, status);
    if (!settle(request))
        return;

    struct ucp_request *parent = bound ? request->parent : NULL;
    struct ucp_ep *ordered_on = bound && request->flags & UCP_REQUEST_ORDERED ? request->ep : NULL;

    status = request->result;
    if (ordered_on && status != UCS_OK &&
        request->flags & (UCP_REQUEST_INTERNAL | UCP_REQUEST_RELEASED) &&
        !(request->flags & UCP_REQUEST_CALLBACK) &&
        (!parent || parent->flags & UCP_REQUEST_INTERNAL))
        ordered_on->flush_status = status;
    if (request->flags & UCP_REQUEST_INTERNAL)
        ucs_pool_put(&request->worker->internal_requests, request);
    else
        ucp_request_end(request);
    if (parent)
        ucp_request_drop_hold(parent, status);
    if (ordered_on && !ucs_list_empty(&ordered_on->ordered) &&
        ucs_container_of(ordered_on->ordered.next, struct ucp_request, in_ep)->flags &
            UCP_REQUEST_AWAITS_TURN)
        ucp_ep_advance_flushes(ordered_on);
}

void ucp_request_recycle(struct ucp_request *request)
{
    if (!(request->flags & UCP_REQUEST_EXTERNAL))
        ucs_pool_put(&request->worker->requests, request);
}

/* Inside a handler no callback can run, so a blocking call would wait for them for ever. */
static bool must_follow_callbacks(const struct ucp_request *request)
{
    return request->flags & UCP_REQUEST_LAST && !ucs_list_empty(&request->worker->finished) &&
           (request->flags & UCP_REQUEST_CALLBACK || !request->worker->polling);
}

ucs_status_ptr_t ucp_request_return(struct ucp_request *request, const ucp_request_param_t *param)
{
    if (!settle(request))
        return request + 1;

    const ucs_status_t status = request->result;
    const uint32_t mask = param->op_attr_mask;
    const bool receives = request->flags & (UCP_REQUEST_REPORTS_TAG | UCP_REQUEST_REPORTS_LENGTH);

    ucp_data_finish(&request->data);
    if (ucs_unlikely(must_follow_callbacks(request))) {
        ucp_request_end(request);
        return request + 1;
    }
    if (mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL && (status == UCS_OK || receives)) {
        /* Never the callback inside the call: clients fill in their area only afterwards. */
        if (request->flags & UCP_REQUEST_CALLBACK)
            ucs_list_append(&request->worker->finished, &request->queue);
        else
            atomic_store_explicit(&request->status, status, memory_order_release);
        return request + 1;
    }
    if (mask & UCP_OP_ATTR_FIELD_RECV_INFO && request->flags & UCP_REQUEST_REPORTS_TAG)
        *param->recv_info.tag_info = request->info;
    else if (mask & UCP_OP_ATTR_FIELD_RECV_INFO && receives)
        *param->recv_info.length = request->info.length;
    /* Open MPI ignores what we return, and reads the status from a request of its own. */
    atomic_store_explicit(&request->status, status, memory_order_relaxed);
    ucp_request_recycle(request);
    return UCS_STATUS_PTR(status);
}

/* The older callbacks lack the last argument, which both ABIs let a caller pass all the same. */
UCS_INLINE void call_back(struct ucp_request *request, const struct ucp_request *fields,
                          uint32_t flags)
{
    if (flags & UCP_REQUEST_REPORTS_TAG)
        ((ucp_tag_recv_nbx_callback_t)fields->callback)(request + 1, fields->result, &fields->info,
                                                        fields->user_data);
    else if (flags & UCP_REQUEST_REPORTS_LENGTH)
        ((ucp_stream_recv_nbx_callback_t)fields->callback)(request + 1, fields->result,
                                                           fields->info.length, fields->user_data);
    else
        ((ucp_send_nbx_callback_t)fields->callback)(request + 1, fields->result, fields->user_data);
}

/* From a copy, since memory of the caller's may be reused once the status shows. */
static UCS_NOINLINE void report_external(struct ucp_request *request)
{
    struct ucp_request copy;

    memcpy(&copy, request, offsetof(struct ucp_request, data));
    atomic_store_explicit(&request->status, copy.result, memory_order_release);
    if (copy.flags & UCP_REQUEST_CALLBACK)
        call_back(request, &copy, copy.flags);
}

/* Lets the application see that it has ended, callback included. */
UCS_INLINE void report(struct ucp_worker *worker, struct ucp_request *request)
{
    if (ucs_unlikely(request->data.kind == UCP_DATATYPE_GENERIC))
        ucp_data_finish(&request->data);

    const uint32_t flags = request->flags;

    if (ucs_unlikely(flags & UCP_REQUEST_EXTERNAL))
        return report_external(request);
    request->flags = flags | UCP_REQUEST_IN_CALLBACK;
    atomic_store_explicit(&request->status, request->result, memory_order_release);
    if (flags & UCP_REQUEST_CALLBACK)
        call_back(request, request, flags);
    request->flags &= ~UCP_REQUEST_IN_CALLBACK;
    if (request->flags & UCP_REQUEST_RELEASED)
        ucs_pool_put(&worker->requests, request);
}

unsigned ucp_worker_report_finished(struct ucp_worker *worker)
{
    struct ucs_list *const last = worker->finished.prev;
    unsigned count = 0;

    /* Only those that are due now: a callback that posts again must not keep us here for ever. */
    for (bool more = true; more && !ucs_list_empty(&worker->finished); count++) {
        struct ucs_list *node = worker->finished.next;

        more = node != last;
        ucs_list_remove(node);
        report(worker, ucp_request_queued(node));
    }
    return count;
}

ucs_status_t ucp_request_check_status(void *handle)
{
    return atomic_load_explicit(&ucp_request_of(handle)->status, memory_order_acquire);
}

ucs_status_t ucp_tag_recv_request_test(void *handle, ucp_tag_recv_info_t *info)
{
    const ucs_status_t status = ucp_request_check_status(handle);

    if (status != UCS_INPROGRESS && info)
        *info = ucp_request_of(handle)->info;
    return status;
}

ucs_status_t ucp_stream_recv_request_test(void *handle, size_t *length)
{
    const ucs_status_t status = ucp_request_check_status(handle);

    if (status != UCS_INPROGRESS)
        *length = ucp_request_of(handle)->info.length;
    return status;
}

/* MPI_Comm_connect of MPICH 5 releases a send in its callback, and again after it. */
UCS_INLINE bool is_kept(const struct ucp_request *request)
{
    return atomic_load_explicit(&request->status, memory_order_relaxed) == UCS_INPROGRESS ||
           request->flags & (UCP_REQUEST_IN_CALLBACK | UCP_REQUEST_EXTERNAL | UCP_REQUEST_RELEASED);
}

static UCS_NOINLINE void release(void *handle, uint32_t dropped_flags)
{
    struct ucp_request *request = ucp_request_of(handle);
    struct ucp_worker *worker = request->worker;

    ucp_worker_enter(worker);
    if (is_kept(request))
        request->flags = (request->flags & ~dropped_flags) | UCP_REQUEST_RELEASED;
    else
        ucs_pool_put(&worker->requests, request);
    ucp_worker_leave(worker);
}

void ucp_request_free(void *handle)
{
    struct ucp_request *request = ucp_request_of(handle);
    struct ucp_worker *worker = request->worker;

    if (ucs_lock_enter_briefly(&worker->duty.lock)) {
        const bool quick = !is_kept(request) && ucs_pool_puts_quickly(&worker->requests, request);

        if (ucs_likely(quick))
            ucs_pool_put(&worker->requests, request);
        ucs_lock_leave_briefly(&worker->duty.lock);
        if (ucs_likely(quick))
            return;
    } else if (ucs_lock_is_mine(&worker->duty.lock) && request->flags & UCP_REQUEST_IN_CALLBACK) {
        request->flags |= UCP_REQUEST_RELEASED;
        return;
    }
    release(handle, UCP_REQUEST_CALLBACK);
}

void ucp_request_release(void *handle)
{
    release(handle, 0);
}

void *ucp_request_alloc(ucp_worker_h worker)
{
    ucp_worker_enter(worker);

    struct ucp_request *request = ucp_request_new(worker, &(ucp_request_param_t){0}, 0);

    if (request)
        request->status = UCS_OK;
    ucp_worker_leave(worker);
    return request ? request + 1 : NULL;
}

void ucp_request_cancel(ucp_worker_h worker, void *handle)
{
    struct ucp_request *request = ucp_request_of(handle);

    ucp_worker_enter(worker);
    /* MPICH 5 passes a user's buffer here when it cancels a send to its own rank. */
    if (request->worker == worker &&
        request->flags & (UCP_REQUEST_POSTED | UCP_REQUEST_IN_STREAM)) {
        if (request->flags & UCP_REQUEST_POSTED) {
            ucp_match_remove_posted(&request->posted);
            request->info = (ucp_tag_recv_info_t){0};
        } else {
            ucs_list_remove(&request->queue);
        }
        request->flags &= ~(UCP_REQUEST_POSTED | UCP_REQUEST_IN_STREAM);
        request->result = UCS_ERR_CANCELED;
        report(worker, request);
    }
    ucp_worker_leave(worker);
}

ucs_status_t ucp_request_query(void *handle, ucp_request_attr_t *attr)
{
    const struct ucp_request *request = ucp_request_of(handle);
    const uint64_t text =
        UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;

    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
        if ((attr->field_mask & text) != text)
            return ucs_fail(UCS_ERR_INVALID_PARAM, "a request's description needs its size too");
        ucp_worker_enter(request->worker);
        snprintf(attr->debug_string, attr->debug_string_size, "%s of %zu bytes of host memory: %s",
                 request->flags & (UCP_REQUEST_REPORTS_TAG | UCP_REQUEST_REPORTS_LENGTH)
                     ? "receive"
                     : "operation",
                 request->data.length, ucs_status_string(request->status));
        ucp_worker_leave(request->worker);
    }
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_STATUS)
        attr->status = ucp_request_check_status(handle);
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = UCS_MEMORY_TYPE_HOST;
    return UCS_OK;
}

ucs_status_t ucp_request_wait(struct ucp_worker *worker, ucs_status_ptr_t result)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(result))
        return UCS_PTR_STATUS(result);
    while ((status = ucp_request_check_status(result)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(result);
    return status;
}
