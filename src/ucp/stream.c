/* A stream of bytes between two paired endpoints. */
#include "ucp/core.h"

#include <stdlib.h>

enum {
    CHUNK_MIN = 4000 /* small sends share a chunk */
};

struct ucp_stream {
    struct ucp_ep *ep;
    struct ucs_list chunks; /* data that has arrived; empty if any receive is waiting */
    struct ucs_list receives;
    struct ucs_list lent; /* chunks that ucp_stream_recv_data_nb gave out */
    struct ucs_list in_readable;
};

struct chunk {
    struct ucs_list list;
    size_t start, end, size;
    struct chunk *self; /* makes room for this pointer before any byte that may be lent */
    char bytes[];
};

static struct chunk *chunk_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct chunk, list);
}

static struct ucp_stream *stream_of(struct ucp_ep *ep)
{
    if (ep->work->stream || !ucp_ep_equip(ep))
        return ep->work->stream;

    struct ucp_stream *stream = ep->work->stream = malloc(sizeof(*stream));

    if (stream) {
        stream->ep = ep;
        ucs_list_init(&stream->chunks);
        ucs_list_init(&stream->receives);
        ucs_list_init(&stream->lent);
        ucs_list_init(&stream->in_readable);
    }
    return stream;
}

bool ucp_stream_has_data(const struct ucp_ep *ep)
{
    return ep->work->stream && !ucs_list_empty(&ep->work->stream->chunks);
}

void ucp_stream_update(struct ucp_ep *ep)
{
    if (ucp_stream_has_data(ep) && ep->flags & UCP_EP_CLAIMED && !(ep->flags & UCP_EP_CLOSED))
        ucs_list_enlist(&ep->worker->readable, &ep->work->stream->in_readable);
    else if (ep->work->stream)
        ucs_list_detach(&ep->work->stream->in_readable);
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = NULL;

    ucp_worker_enter(worker);
    if (!ucp_ep_send_at_once(ep, UCP_MSG_STREAM, 0, buffer, length)) {
        struct ucp_request *request = ucp_request_for_ep(ep, buffer, count, param, 0, true);

        if (request && request->result == UCS_OK) {
            request->type = UCP_MSG_STREAM;
            request->word = 0;
            ucp_ep_count_sent(ep, request->data.length);
            ucp_ep_enqueue(ep, &ep->work->sends, request, ucp_send_parts);
        }
        result = request ? ucp_request_return(request, param) : UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    ucp_worker_leave(worker);
    return result;
}

/* Gives a receive as much as it takes, and returns how much that was. */
static size_t feed(struct ucp_request *request, const void *bytes, size_t length)
{
    length = MIN(length, ucp_data_left(&request->data));
    ucp_request_note(request, ucp_data_unpack(&request->data, bytes, length));
    request->info.length = request->data.offset;
    return length;
}

static bool is_satisfied(const struct ucp_request *request)
{
    const size_t offset = request->data.offset;

    return offset == request->data.length || (offset && offset % request->granule == 0);
}

static void end_receive(struct ucp_request *request, ucs_status_t status)
{
    ucs_list_remove(&request->queue);
    request->flags &= ~UCP_REQUEST_IN_STREAM;
    ucp_request_drop_hold(request, status);
}

static bool store(struct ucp_stream *stream, const char *bytes, size_t length)
{
    struct chunk *last = ucs_list_empty(&stream->chunks) ? NULL : chunk_of(stream->chunks.prev);

    if (!last || length > last->size - last->end) {
        const size_t size = MAX(length, CHUNK_MIN);

        last = malloc(sizeof(*last) + size);
        if (!last)
            return false;
        *last = (struct chunk){.size = size};
        ucs_list_append(&stream->chunks, &last->list);
    }
    ucs_copy(last->bytes + last->end, bytes, length);
    last->end += length;
    return true;
}

void ucp_on_stream(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                   size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_stream *stream = stream_of(ep);
    size_t taken = 0;

    (void)type, (void)word;
    if (!stream)
        return ucp_ep_out_of_memory(ep);
    ucp_ep_count_received(ep, length);
    while (taken < length && !ucs_list_empty(&stream->receives)) {
        struct ucp_request *request = ucp_request_queued(stream->receives.next);

        taken += feed(request, (const char *)data + taken, length - taken);
        if (is_satisfied(request))
            end_receive(request, UCS_OK);
    }
    if (taken == length || ep->flags & UCP_EP_CLOSED)
        return;
    if (!store(stream, (const char *)data + taken, length - taken))
        return ucp_ep_out_of_memory(ep);
    ucp_stream_update(ep);
}

static void free_chunk(struct chunk *chunk)
{
    ucs_list_remove(&chunk->list);
    free(chunk);
}

static size_t granule_of(const struct ucp_data *data, const ucp_request_param_t *param)
{
    if (data->kind == UCP_DATATYPE_GENERIC || (param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS &&
                                               param->flags & UCP_STREAM_RECV_FLAG_WAITALL))
        return SIZE_MAX;
    return MAX(1, ucp_param_datatype(param) >> UCP_DATATYPE_SHIFT);
}

static void start_receive(struct ucp_stream *stream, struct ucp_request *request, bool may_wait)
{
    struct ucp_ep *ep = stream->ep;

    if (!may_wait && (!ucp_stream_has_data(ep) || request->granule != 1)) {
        size_t available = 0;

        ucs_list_for_each (node, &stream->chunks)
            available += chunk_of(node)->end - chunk_of(node)->start;
        if (available < request->data.length)
            return ucp_request_note(request, UCS_ERR_NO_RESOURCE);
    }
    while (ucp_stream_has_data(ep) && ucp_data_left(&request->data)) {
        struct chunk *chunk = chunk_of(stream->chunks.next);

        chunk->start += feed(request, chunk->bytes + chunk->start, chunk->end - chunk->start);
        if (chunk->start == chunk->end)
            free_chunk(chunk);
    }
    ucp_stream_update(ep);
    if (is_satisfied(request))
        return;
    if (ep->flags & UCP_EP_ENDED)
        return ucp_request_note(request, ep->status);
    request->flags |= UCP_REQUEST_IN_STREAM;
    request->holds++;
    ucs_list_append(&stream->receives, &request->queue);
    /* Only a link can tell us that the peer has died. */
    if (!ep->link)
        ucp_ep_connect(ep);
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param)
{
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucp_worker_enter(worker);

    struct ucp_stream *stream = stream_of(ep);
    struct ucp_request *request =
        stream ? ucp_request_new(worker, param, UCP_REQUEST_REPORTS_LENGTH) : NULL;

    if (request) {
        request->result = ucp_data_init(&request->data, buffer, count, param, false);
        request->granule = granule_of(&request->data, param);
        request->info.length = 0;
        if (request->result == UCS_OK)
            start_receive(stream, request,
                          !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
        if (length)
            *length = request->info.length;
        result = ucp_request_return(request, param);
    }
    ucp_worker_leave(worker);
    return result;
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length)
{
    ucs_status_ptr_t result = NULL;

    ucp_worker_enter(ep->worker);
    if (ucp_stream_has_data(ep)) {
        struct chunk *chunk = chunk_of(ep->work->stream->chunks.next);

        ucs_list_remove(&chunk->list);
        ucs_list_append(&ep->work->stream->lent, &chunk->list);
        *length = chunk->end - chunk->start;
        result = chunk->bytes + chunk->start;
        memcpy((char *)result - sizeof(chunk), &chunk, sizeof(chunk));
        ucp_stream_update(ep);
    } else if (ep->flags & UCP_EP_ENDED) {
        result = UCS_STATUS_PTR(ep->status);
    }
    ucp_worker_leave(ep->worker);
    return result;
}

void ucp_stream_data_release(ucp_ep_h ep, void *data)
{
    struct chunk *chunk;

    memcpy(&chunk, (char *)data - sizeof(chunk), sizeof(chunk));
    ucp_worker_enter(ep->worker);
    free_chunk(chunk);
    ucp_worker_leave(ep->worker);
}

ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *ready, size_t limit,
                               unsigned flags)
{
    size_t count = 0;

    (void)flags;
    ucp_worker_enter(worker);
    for (; count < limit && !ucs_list_empty(&worker->readable); count++) {
        struct ucp_stream *stream =
            ucs_container_of(worker->readable.next, struct ucp_stream, in_readable);

        ucs_list_detach(&stream->in_readable);
        ready[count].ep = stream->ep;
        ready[count].user_data = stream->ep->user_data;
    }
    ucp_worker_leave(worker);
    return (ssize_t)count;
}

void ucp_stream_end(struct ucp_ep *ep, ucs_status_t status)
{
    if (ep->work->stream)
        ucs_list_for_each (node, &ep->work->stream->receives)
            end_receive(ucp_request_queued(node), status);
}

void ucp_stream_free(struct ucp_ep *ep)
{
    struct ucp_stream *stream = ep->work->stream;

    if (!stream)
        return;
    ucs_list_splice(&stream->chunks, &stream->lent);
    ucs_list_for_each (node, &stream->chunks)
        free(chunk_of(node));
    ucs_list_remove(&stream->in_readable);
    free(stream);
}
