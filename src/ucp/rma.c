/* Put and get, at the side that starts them. */
#include "ucp/rma.h"

ucs_status_t ucp_rkey_refuse(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                             unsigned access)
{
    if (!rkey)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "a one-sided operation needs a key");
    if ((rkey->access & access) != access)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "a key does not allow remote %s. Its owner sets that in ucp_mem_map.",
                        access & ~rkey->access & UCT_REMOTE_WRITE ? "writing" : "reading");
    if (!ucs_range_within(address, length, rkey->address, rkey->length))
        return ucs_fail(UCS_ERR_INVALID_ADDR,
                        "%zu bytes at %#lx lie outside their key, which covers %lu at %#lx", length,
                        address, rkey->length, rkey->address);
    return ucs_fail(UCS_ERR_INVALID_ADDR, "a key is stale: its owner has unmapped the memory");
}

void ucp_rma_start(struct ucp_request *request, uint64_t address, struct ucp_rkey *rkey,
                   ucp_step *step)
{
    struct ucp_ep *ep = request->ep;

    request->remote_address = address;
    request->rkey = rkey;
    ucp_ep_mark_dirty(ep);
    if (ep->fence != ep->worker->fence) {
        ucs_list_remove(&request->in_ep);
        ucp_ep_obey_fence(ep);
        ucs_list_append(&ep->ordered, &request->in_ep);
    }
    ucp_ep_enqueue(ep, &ep->work->sends, request, step);
    /* The application may destroy the key before we have done with it. */
    if (!ucs_list_empty(&request->queue) || request->then) {
        rkey->references++;
        request->flags |= UCP_REQUEST_OWNS_RKEY;
    }
}

static ucs_status_ptr_t post(struct ucp_ep *ep, const void *buffer, size_t count, uint64_t address,
                             struct ucp_rkey *rkey, const ucp_request_param_t *param,
                             enum uct_opcode opcode);

static bool put_part(struct ucp_ep *ep, uint64_t region, uint64_t address, struct ucp_data *data)
{
    struct uct_link *link = ep->link;
    const size_t length = MIN(link->max_message - sizeof(address), ucp_data_left(data));
    uint64_t *room = link->transport->reserve(link, sizeof(address) + length);

    if (!room)
        return false;
    *room = address + data->offset;

    const size_t packed = ucp_data_pack(data, room + 1, length);

    if (!packed) {
        ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "a generic datatype packed fewer bytes than its size");
        return false;
    }
    link->transport->commit(link, UCP_MSG_PUT, region, sizeof(address) + packed);
    ucp_rma_leave_unflushed(ep, UCP_EP_UNFLUSHED_MESSAGES);
    return true;
}

static bool put_as_messages(struct ucp_request *request)
{
    struct ucp_ep *ep = request->ep;

    while (ucp_data_left(&request->data))
        if (!put_part(ep, request->rkey->region, request->remote_address, &request->data))
            return false;
    return !(request->flags & UCP_REQUEST_CONFIRM) || !ucp_request_await(request) ||
           ucp_link_send(ep->link, UCP_MSG_FLUSH, request->id, NULL, 0);
}

static bool get_as_messages(struct ucp_request *request)
{
    if (!ucp_request_await(request))
        return true;

    const struct ucp_get get = {request->remote_address, request->data.length, request->id};

    request->flags |= UCP_REQUEST_WANTS_DATA;
    return ucp_link_send(request->ep->link, UCP_MSG_GET, request->rkey->region, &get, sizeof(get));
}

static bool choose_way(struct ucp_request *request);

/* A flush that was posted since has already asked the peer, so a repeated put asks for itself. */
static void after_transfer(struct ucp_request *request)
{
    if (!ucp_transfer_must_repeat(request))
        return;
    request->flags |= UCP_REQUEST_CONFIRM;
    ucp_ep_enqueue(request->ep, &request->ep->work->replies, request, choose_way);
}

static bool choose_way(struct ucp_request *request)
{
    const bool is_put = request->type == UCT_PUT;
    struct ucp_data *data = &request->data;

    if (request->rkey->mapping && data->kind != UCP_DATATYPE_GENERIC) {
        char *memory = ucp_rkey_mapped(request->rkey, request->remote_address);

        if (is_put)
            ucp_data_pack(data, memory, data->length);
        else
            ucp_data_unpack(data, memory, data->length);
        return true;
    }
    if (request->rkey->key_count && ucp_transfer_prepare(request, request->type)) {
        request->then = after_transfer;
        request->step = ucp_transfer_step;
    } else {
        request->step = is_put ? put_as_messages : get_as_messages;
    }
    return request->step(request);
}

/* Each element of the lists becomes an operation of its own. */
static ucs_status_ptr_t post_list(struct ucp_ep *ep, const ucp_dt_local_sgl_t *local, size_t count,
                                  const ucp_request_param_t *param, enum uct_opcode opcode)
{
    const uint32_t fields = UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    const uint64_t ours = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const uint64_t theirs = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    const ucp_dt_remote_sgl_t *remote =
        (param->op_attr_mask & fields) == fields ? param->remote : NULL;

    if (!remote || param->remote_count != count || (local->field_mask & ours) != ours ||
        (remote->field_mask & theirs) != theirs)
        return UCS_STATUS_PTR(ucs_fail(UCS_ERR_INVALID_PARAM,
                                       "scatter-gather lists need buffers and lengths here, and as "
                                       "many addresses and keys there"));
    if (local->field_mask & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES))
        return UCS_STATUS_PTR(ucs_fail(UCS_ERR_UNSUPPORTED, "strided lists are not supported"));

    const unsigned access = opcode == UCT_PUT ? UCT_REMOTE_WRITE : UCT_REMOTE_READ;

    for (size_t i = 0; i < count; i++)
        if (local->lengths[i] &&
            !ucp_rkey_allows(remote->rkeys[i], remote->remote_addrs[i], local->lengths[i], access))
            return UCS_STATUS_PTR(ucp_rkey_refuse(remote->rkeys[i], remote->remote_addrs[i],
                                                  local->lengths[i], access));

    struct ucp_request *whole = ucp_request_new(ep->worker, param, 0);

    if (!whole)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_data_init_plain(&whole->data, NULL, 0);
    for (size_t i = 0; i < count && whole->result == UCS_OK; i++) {
        ucs_status_ptr_t part =
            post(ep, local->buffers[i], local->lengths[i], remote->remote_addrs[i],
                 remote->rkeys[i], &(ucp_request_param_t){0}, opcode);

        if (UCS_PTR_IS_PTR(part)) {
            ucp_request_adopt(whole, ucp_request_of(part));
            ucp_request_of(part)->flags |= UCP_REQUEST_RELEASED;
        } else {
            ucp_request_note(whole, UCS_PTR_STATUS(part));
        }
    }
    return ucp_request_return(whole, param);
}

static UCS_NOINLINE ucs_status_ptr_t post(struct ucp_ep *ep, const void *buffer, size_t count,
                                          uint64_t address, struct ucp_rkey *rkey,
                                          const ucp_request_param_t *param, enum uct_opcode opcode)
{
    if (ucs_unlikely(ucp_param_datatype(param) == ucp_dt_make_sgl()))
        return post_list(ep, buffer, count, param, opcode);

    const bool is_put = opcode == UCT_PUT;
    const unsigned access = is_put ? UCT_REMOTE_WRITE : UCT_REMOTE_READ;
    struct ucp_request *request =
        ucp_request_for_ep(ep, buffer, count, param, UCP_REQUEST_ORDERED, is_put);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    const size_t length = request->data.length;

    if (request->result == UCS_OK && length && !ucp_rkey_allows(rkey, address, length, access))
        request->result = ucp_rkey_refuse(rkey, address, length, access);
    if (request->result == UCS_OK && length) {
        request->type = opcode;
        ++*(is_put ? &ep->record->puts : &ep->record->gets);
        *(is_put ? &ep->record->put_bytes : &ep->record->get_bytes) += length;
        ucp_rma_start(request, address, rkey, choose_way);
    }
    return ucp_request_return(request, param);
}

UCS_INLINE bool put_at_once(struct ucp_ep *ep, const void *buffer, size_t length, uint64_t address,
                            const struct ucp_rkey *rkey)
{
    struct uct_link *link = ep->link, *rails[UCP_LINKS_MAX];

    if (rkey->mapping) {
        if (!ucp_rma_may_start_now(ep, false))
            return false;
        ucp_put_bytes(ucp_rkey_mapped(rkey, address), buffer, length);
        return true;
    }
    if (length + sizeof(address) >= ep->eager_limit)
        return false;
    if (length >= link->iface->min_rma && ucp_ep_rails(ep, rkey, length, rails)) {
        const struct uct_rma rma = {.opcode = UCT_PUT,
                                    .buffer = (void *)buffer,
                                    .length = length,
                                    .remote_address = address,
                                    .key = ucp_rkey_for(rkey, link),
                                    .region = rkey->region};

        /* Only the link for messages: no other can give back, after a fault, what it has copied. */
        if (rails[0] != link || length > link->iface->max_rma_copy ||
            !ucp_rma_may_start_now(ep, false) || !link->transport->rma(link, &rma))
            return false;
        ucp_rma_leave_unflushed(ep, UCP_EP_UNFLUSHED_RMA);
        return true;
    }

    uint64_t *room = ucp_rma_may_start_now(ep, true)
                         ? link->transport->reserve(link, sizeof(address) + length)
                         : NULL;

    if (!room)
        return false;
    *room = address;
    ucs_copy(room + 1, buffer, length);
    link->transport->commit(link, UCP_MSG_PUT, rkey->region, sizeof(address) + length);
    ucp_rma_leave_unflushed(ep, UCP_EP_UNFLUSHED_MESSAGES);
    return true;
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = NULL;

    ucp_worker_enter(worker);
    if (length && ucp_rkey_allows(rkey, address, length, UCT_REMOTE_WRITE) &&
        put_at_once(ep, buffer, length, address, rkey)) {
        ep->record->puts++;
        ep->record->put_bytes += length;
    } else {
        result = post(ep, buffer, count, address, rkey, param, UCT_PUT);
    }
    ucp_worker_leave(worker);
    return result;
}

/* Returns whether it was done or begun, and if only begun sets `result`. */
UCS_INLINE bool get_at_once(struct ucp_ep *ep, void *buffer, size_t length, uint64_t address,
                            const struct ucp_rkey *rkey, const ucp_request_param_t *param,
                            ucs_status_ptr_t *result)
{
    struct uct_link *rails[UCP_LINKS_MAX];

    if (!ucp_rma_may_start_now(ep, false))
        return false;
    if (rkey->mapping) {
        ucs_copy(buffer, ucp_rkey_mapped(rkey, address), length);
        return true;
    }
    if (!length || param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL ||
        (length >= ep->link->iface->min_rma && ucp_ep_rails(ep, rkey, length, rails)))
        return false;

    struct ucp_get get = {address, length, 0};
    const struct ucp_question question = {UCP_MSG_GET, rkey->region, &get, sizeof(get), &get.id};
    struct ucp_request *asked = ucp_request_ask(ep, buffer, length, param, &question);

    *result = asked ? asked + 1 : NULL;
    return asked;
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    const size_t length = ucp_plain_length(count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    struct ucp_worker *worker = ep->worker;
    ucs_status_ptr_t result = NULL;

    ucp_worker_enter(worker);
    if (ucp_rkey_allows(rkey, address, length, UCT_REMOTE_READ) &&
        get_at_once(ep, buffer, length, address, rkey, param, &result)) {
        ep->record->gets++;
        ep->record->get_bytes += length;
    } else {
        result = post(ep, buffer, count, address, rkey, param, UCT_GET);
    }
    ucp_worker_leave(worker);
    return result;
}
