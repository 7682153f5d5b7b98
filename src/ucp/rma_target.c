/* Put, get and atomics that come as messages, at the side whose memory they touch. */
#include "ucp/core.h"

#define DEFINE_APPLY(name, type)                                                                   \
    static type name(_Atomic(type) *target, unsigned opcode, type operand, type old)               \
    {                                                                                              \
        switch (opcode) {                                                                          \
        case UCP_ATOMIC_OP_ADD:                                                                    \
            return atomic_fetch_add(target, operand);                                              \
        case UCP_ATOMIC_OP_SWAP:                                                                   \
            return atomic_exchange(target, operand);                                               \
        case UCP_ATOMIC_OP_AND:                                                                    \
            return atomic_fetch_and(target, operand);                                              \
        case UCP_ATOMIC_OP_OR:                                                                     \
            return atomic_fetch_or(target, operand);                                               \
        case UCP_ATOMIC_OP_XOR:                                                                    \
            return atomic_fetch_xor(target, operand);                                              \
        default:                                                                                   \
            atomic_compare_exchange_strong(target, &old, operand);                                 \
            return old;                                                                            \
        }                                                                                          \
    }

DEFINE_APPLY(apply32, uint32_t)
DEFINE_APPLY(apply64, uint64_t)

uint64_t ucp_atomic_apply(void *target, const struct ucp_atomic *atomic)
{
    if (atomic->size == sizeof(uint32_t))
        return apply32(target, atomic->opcode, (uint32_t)atomic->operand,
                       (uint32_t)atomic->compare);
    return apply64(target, atomic->opcode, atomic->operand, atomic->compare);
}

void ucp_on_put(struct uct_link *link, unsigned type, uint64_t region, const void *data,
                size_t length)
{
    struct ucp_ep *ep = link->owner;
    uint64_t address;

    if (length <= sizeof(address))
        return ucp_ep_reject_message(ep, type);
    memcpy(&address, data, sizeof(address));
    length -= sizeof(address);

    const ucs_status_t status =
        ucp_region_check(ep->worker, region, address, length, UCT_REMOTE_WRITE);

    if (status == UCS_OK)
        ucp_put_bytes((void *)(uintptr_t)address, (const char *)data + sizeof(address), length);
    else
        ep->rma_status = status;
}

/* Checks the region at every step, since its owner may unmap it between two. */
static bool send_region(struct ucp_request *request)
{
    const ucs_status_t status =
        ucp_region_check(request->worker, request->remote_address, (uintptr_t)request->data.buffer,
                         request->data.length, UCT_REMOTE_READ);

    if (status == UCS_OK)
        return ucp_send_parts(request);
    return ucp_link_send(request->ep->link, UCP_MSG_DONE, request->word, &status, sizeof(status));
}

void ucp_on_get(struct uct_link *link, unsigned type, uint64_t region, const void *data,
                size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_get get;

    if (length != sizeof(get))
        return ucp_ep_reject_message(ep, type);
    memcpy(&get, data, sizeof(get));

    const void *memory = (const void *)(uintptr_t)get.address;
    const ucs_status_t status =
        ucp_region_check(ep->worker, region, get.address, get.length, UCT_REMOTE_READ);

    if (status != UCS_OK)
        return ucp_ep_tell_done(ep, get.id, status);
    if (get.length < ep->eager_limit &&
        ucp_link_send(ep->link, UCP_MSG_DATA, get.id, memory, get.length))
        return;

    struct ucp_request *request = ucp_request_internal(ep, 0);

    if (!request)
        return;
    request->type = UCP_MSG_DATA;
    request->word = get.id;
    request->remote_address = region;
    ucp_data_init_plain(&request->data, memory, get.length);
    ucp_ep_enqueue(ep, &ep->work->payloads, request, send_region);
    ucp_request_drop_hold(request, UCS_OK);
}

void ucp_on_atomic(struct uct_link *link, unsigned type, uint64_t region, const void *data,
                   size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_atomic atomic;

    if (length != sizeof(atomic))
        return ucp_ep_reject_message(ep, type);
    memcpy(&atomic, data, sizeof(atomic));
    if ((atomic.size != 4 && atomic.size != 8) || atomic.address & (atomic.size - 1) ||
        atomic.opcode >= UCP_ATOMIC_OP_LAST)
        return ucp_ep_reject_message(ep, type);

    const ucs_status_t status =
        ucp_region_check(ep->worker, region, atomic.address, atomic.size,
                         UCT_REMOTE_WRITE | (atomic.id ? UCT_REMOTE_READ : 0));

    if (status == UCS_OK) {
        const uint64_t old = ucp_atomic_apply((void *)(uintptr_t)atomic.address, &atomic);

        if (atomic.id)
            ucp_ep_tell(ep, UCP_MSG_DATA, atomic.id, &old, atomic.size);
    } else if (atomic.id) {
        ucp_ep_tell_done(ep, atomic.id, status);
    } else {
        ep->rma_status = status;
    }
}

void ucp_on_flush(struct uct_link *link, unsigned type, uint64_t id, const void *data,
                  size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)type, (void)data, (void)length;
    ucp_ep_tell_done(ep, id, ep->rma_status);
    ep->rma_status = UCS_OK;
}
