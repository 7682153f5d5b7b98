/*
 * What put, get and atomics share. Each goes the best way that is open: straight to memory that is
 * mapped here, by the links' own operations, or as messages to the peer's worker.
 */
#ifndef UCP_RMA_H
#define UCP_RMA_H

#include "ucp/core.h"

#pragma GCC visibility push(hidden)

/* Logs why ucp_rkey_allows said no. */
ucs_status_t ucp_rkey_refuse(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                             unsigned access);
/* Queues an operation, behind a fence if one is due. */
void ucp_rma_start(struct ucp_request *request, uint64_t address, struct ucp_rkey *rkey,
                   ucp_step *step);

UCS_INLINE bool ucp_rkey_allows(const struct ucp_rkey *rkey, uint64_t address, size_t length,
                                unsigned access)
{
    return rkey && (rkey->access & access) == access &&
           ucs_range_within(address, length, rkey->address, rkey->length) &&
           !(rkey->mapping && atomic_load_explicit(rkey->revoked, memory_order_relaxed));
}

UCS_INLINE char *ucp_rkey_mapped(const struct ucp_rkey *rkey, uint64_t address)
{
    return rkey->mapping + (address - rkey->address);
}

/* Whether an operation may skip the queue. Messages keep their order without a fence's help. */
UCS_INLINE bool ucp_rma_may_start_now(struct ucp_ep *ep, bool as_message)
{
    if (!ep->eager_limit)
        return false;
    if (ucs_likely(ep->fence == ep->worker->fence))
        return true;
    if (!ucp_ep_is_flushed(ep))
        return as_message && ucs_list_empty(&ep->ordered) && !(ep->flags & UCP_EP_UNFLUSHED_RMA);
    ep->fence = ep->worker->fence;
    return true;
}

UCS_INLINE void ucp_rma_leave_unflushed(struct ucp_ep *ep, uint32_t flag)
{
    ep->flags |= flag;
    ucp_ep_mark_dirty(ep);
}

#pragma GCC visibility pop

#endif
