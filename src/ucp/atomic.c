/* Atomics, at the side that starts them. */
#include "ucp/rma.h"

static bool uses_device(const struct ucp_ep *ep, const struct ucp_rkey *rkey)
{
    return ep->worker->context->config.atomic_mode == UCS_ATOMIC_DEVICE && ep->link->rma &&
           ep->link->iface->atomics && ucp_rkey_for(rkey, ep->link);
}

static bool is_native(const struct ucp_atomic *atomic)
{
    return atomic->size == sizeof(uint64_t) &&
           (atomic->opcode == UCP_ATOMIC_OP_ADD || atomic->opcode == UCP_ATOMIC_OP_CSWAP);
}

static void give_reply(const struct ucp_request *request, const void *old)
{
    if (request->data.length)
        ucp_put_bytes(request->data.buffer, old, request->data.length);
}

static bool atomic_step(struct ucp_request *request);

/* `word` is what the adapter found in the aligned 8 bytes, and `remote_address` what we guessed. */
static void after_device_atomic(struct ucp_request *request)
{
    const bool repeat = ucp_transfer_must_repeat(request);

    if (request->result != UCS_OK)
        return;
    if (repeat || (!is_native(&request->atomic) && request->word != request->remote_address)) {
        request->remote_address = repeat ? 0 : request->word;
        request->flags |= UCP_REQUEST_CONFIRM;
        return ucp_ep_enqueue(request->ep, &request->ep->work->replies, request, atomic_step);
    }
    give_reply(request, (char *)&request->word + request->atomic.address % 8);
}

/* Adapters only add and compare-swap 8 bytes; the rest is a loop of compare-swaps. */
static bool post_device_atomic(struct ucp_request *request)
{
    const struct ucp_atomic *atomic = &request->atomic;
    struct uct_link *link = request->ep->link;
    struct uct_rma rma = {.opcode = atomic->opcode == UCP_ATOMIC_OP_ADD && is_native(atomic)
                                        ? UCT_FETCH_ADD
                                        : UCT_COMPARE_SWAP,
                          .buffer = &request->word,
                          .length = sizeof(request->word),
                          .remote_address = atomic->address - atomic->address % 8,
                          .key = ucp_rkey_for(request->rkey, link),
                          .region = request->rkey->region,
                          .operand = atomic->operand,
                          .compare = atomic->compare,
                          .completion = &request->completion};

    if (!is_native(atomic)) {
        rma.operand = rma.compare = request->remote_address;
        ucp_atomic_apply((char *)&rma.operand + atomic->address % 8, atomic);
    }
    if (!link->transport->rma(link, &rma))
        return false;
    request->holds++;
    request->then = after_device_atomic;
    return true;
}

static bool atomic_step(struct ucp_request *request)
{
    struct ucp_atomic *atomic = &request->atomic;
    struct ucp_ep *ep = request->ep;

    if (request->rkey->mapping) {
        const uint64_t old =
            ucp_atomic_apply(ucp_rkey_mapped(request->rkey, atomic->address), atomic);

        give_reply(request, &old);
        return true;
    }
    if (uses_device(ep, request->rkey))
        return post_device_atomic(request);
    if (!request->data.length && request->flags & UCP_REQUEST_CONFIRM)
        ucp_data_init_plain(&request->data, &request->word, atomic->size);
    if (request->data.length) {
        if (!ucp_request_await(request))
            return true;
        request->flags |= UCP_REQUEST_WANTS_DATA;
        atomic->id = request->id;
    } else {
        ucp_rma_leave_unflushed(ep, UCP_EP_UNFLUSHED_MESSAGES);
    }
    return ucp_link_send(ep->link, UCP_MSG_ATOMIC, request->rkey->region, atomic, sizeof(*atomic));
}

static bool atomic_at_once(struct ucp_ep *ep, const struct ucp_atomic *atomic,
                           const struct ucp_rkey *rkey, void *reply)
{
    if (rkey->mapping && ucp_rma_may_start_now(ep, false)) {
        const uint64_t old = ucp_atomic_apply(ucp_rkey_mapped(rkey, atomic->address), atomic);

        if (reply)
            ucp_put_bytes(reply, &old, atomic->size);
        return true;
    }
    if (rkey->mapping || reply || !ucp_rma_may_start_now(ep, true) || uses_device(ep, rkey) ||
        !ucp_link_send(ep->link, UCP_MSG_ATOMIC, rkey->region, atomic, sizeof(*atomic)))
        return false;
    ucp_rma_leave_unflushed(ep, UCP_EP_UNFLUSHED_MESSAGES);
    return true;
}

static ucs_status_ptr_t post_atomic(struct ucp_ep *ep, struct ucp_atomic *atomic,
                                    struct ucp_rkey *rkey, void *reply,
                                    const ucp_request_param_t *param)
{
    const bool wants_request = param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

    if (!wants_request && atomic_at_once(ep, atomic, rkey, reply)) {
        ep->record->atomics++;
        return NULL;
    }

    if (reply && !rkey->mapping && !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        ucp_rma_may_start_now(ep, false) && !uses_device(ep, rkey)) {
        const struct ucp_question question = {UCP_MSG_ATOMIC, rkey->region, atomic, sizeof(*atomic),
                                              &atomic->id};
        struct ucp_request *asked = ucp_request_ask(ep, reply, atomic->size, param, &question);

        ep->record->atomics += !!asked;
        if (asked)
            return asked + 1;
    }

    /* OSHMEM neither waits for nor frees an atomic that fetches nothing. */
    const bool unseen = !reply && !wants_request;
    const ucp_request_param_t none = {.op_attr_mask =
                                          param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    struct ucp_request *request =
        ucp_request_for_ep(ep, reply, !!reply, unseen ? &none : param, UCP_REQUEST_ORDERED, false);

    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    if (request->result == UCS_OK) {
        request->atomic = *atomic;
        ep->record->atomics++;
        ucp_rma_start(request, 0, rkey, atomic_step);
    }

    ucs_status_ptr_t result = ucp_request_return(request, unseen ? &none : param);

    if (!unseen || !UCS_PTR_IS_PTR(result))
        return result;
    request->flags |= UCP_REQUEST_RELEASED;
    return NULL;
}

UCS_INLINE void read_operand(struct ucp_atomic *atomic, const void *from)
{
    uint32_t narrow;

    if (atomic->size == sizeof(narrow)) {
        memcpy(&narrow, from, sizeof(narrow));
        atomic->operand = narrow;
    } else {
        memcpy(&atomic->operand, from, sizeof(atomic->operand));
    }
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t address, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    const size_t size = ucp_plain_length(count, param, 0);
    void *reply = param->op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER ? param->reply_buffer : NULL;
    const unsigned access = UCT_REMOTE_WRITE | (reply ? UCT_REMOTE_READ : 0);
    struct ucp_atomic atomic = {.address = address, .opcode = opcode, .size = (uint32_t)size};

    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE &&
        !ucp_is_host_memory(param->memory_type))
        return UCS_STATUS_PTR(ucs_fail(UCS_ERR_UNSUPPORTED, "atomics need host memory"));
    if (count != 1 || (size != 4 && size != 8) || address & (size - 1) ||
        (unsigned)opcode >= UCP_ATOMIC_OP_LAST || (opcode == UCP_ATOMIC_OP_CSWAP && !reply))
        return UCS_STATUS_PTR(ucs_fail(
            UCS_ERR_INVALID_PARAM, "an atomic needs a known opcode, one aligned element of 4 or "
                                   "8 bytes, and for compare-swap a reply buffer"));
    if (!ucp_rkey_allows(rkey, address, size, access))
        return UCS_STATUS_PTR(ucp_rkey_refuse(rkey, address, size, access));
    read_operand(&atomic, buffer);
    if (opcode == UCP_ATOMIC_OP_CSWAP) {
        atomic.compare = atomic.operand;
        read_operand(&atomic, reply);
    }
    ucp_worker_enter(ep->worker);

    ucs_status_ptr_t result = post_atomic(ep, &atomic, rkey, reply, param);

    ucp_worker_leave(ep->worker);
    return result;
}
