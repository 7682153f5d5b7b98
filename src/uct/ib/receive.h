/*
 * Receiving. A peer sends only the messages for which it has credit, and the shared queue holds a
 * buffer for each credit, so nobody meets a receiver that is not ready.
 */
#ifndef UCT_IB_RECEIVE_H
#define UCT_IB_RECEIVE_H

#include "uct/ib/link.h"

/* One comparison with this admits a message: the right link, on the right QP, and no credit. */
UCS_INLINE uint64_t ib_receive_key(uint32_t qp_num, uint32_t immediate)
{
    return (uint64_t)qp_num << 32 | (immediate & ~(uint32_t)(UCT_TYPES - 1));
}

/* Sets a new link's first window aside. */
void ib_window_open(struct ib_link *link);
void ib_window_close(struct ib_link *link);
/* Half the window has been used. */
void ib_window_slide(struct ib_link *link);
/* Sends the credit that the link owes, if there is room. */
void ib_window_grant(struct ib_link *link);
/* Adds a chunk of buffers to the shared queue. */
bool ib_receive_grow(struct ib_iface *iface);

/* For any message, and reposts its slot. `data` need not be the slot's. */
void ib_receive_slowly(struct ib_iface *iface, unsigned slot, uint32_t qp_num, uint32_t immediate,
                       const char *data, uint32_t length);
/* For a receive that failed or has no immediate data; reposts its slot. */
void ib_receive_failed(struct ib_iface *iface, unsigned slot, uint32_t qp_num,
                       enum ibv_wc_status status);
/* Delivers the messages that came while the host was paused. */
unsigned ib_receive_parked(struct ib_iface *iface);

UCS_INLINE bool ib_may_deliver(const struct ib_iface *iface)
{
    return !(iface->parked | iface->base.host->paused);
}

/* The link of a message that can be delivered with no more ado, or NULL. */
UCS_INLINE struct ib_link *ib_receiver_of(const struct ib_iface *iface, uint32_t qp_num,
                                          uint32_t immediate, uint32_t length)
{
    struct ib_link *link = iface->links[immediate >> IB_ID_SHIFT & iface->link_mask];

    return ucs_likely(link && link->receive_key == ib_receive_key(qp_num, immediate) &&
                      length - IB_WORD <= IB_MESSAGE_MAX)
               ? link
               : NULL;
}

UCS_INLINE void ib_deliver(const struct ib_iface *iface, struct ib_link *link, uint32_t immediate,
                           const char *data, uint32_t length)
{
    uint64_t word;

    if (ucs_unlikely(++link->received == link->grant_at))
        ib_window_slide(link);
    memcpy(&word, data, IB_WORD);
    uct_deliver(iface->base.host, &link->base, immediate, word, data + IB_WORD, length - IB_WORD);
}

#endif
