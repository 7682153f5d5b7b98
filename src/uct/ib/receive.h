/*
 * Receiving. A peer sends only the messages for which it has credit, and the shared queue holds a
 * buffer for each credit, so nobody meets a receiver that is not ready.
 */
#ifndef UCT_IB_RECEIVE_H
#define UCT_IB_RECEIVE_H

#include "uct/ib/link.h"

static inline uint32_t ib_link_received(const struct ib_link *link)
{
    return link->grant_at - link->until_grant;
}

/* Sets a new link's first window aside. */
void ib_window_open(struct ib_link *link);
void ib_window_close(struct ib_link *link);
/* Sends the credit that the link owes, if there is room. */
void ib_window_grant(struct ib_link *link);
/* Adds a chunk of buffers to the shared queue. */
bool ib_receive_grow(struct ib_iface *iface);

/* For any message, and reposts its slot. `data` need not be the slot's. */
void ib_receive(struct ib_iface *iface, unsigned slot, uint32_t qp_num, uint32_t immediate,
                const char *data, uint32_t length);
/* For a receive that failed or has no immediate data; reposts its slot. */
void ib_receive_failed(struct ib_iface *iface, unsigned slot, uint32_t qp_num,
                       enum ibv_wc_status status);
/* Delivers the messages that came while the host was paused. */
unsigned ib_receive_parked(struct ib_iface *iface);

UCS_INLINE bool ib_may_deliver(const struct ib_iface *iface)
{
    return !iface->parked && !iface->base.host->paused;
}

/* `length` leaves out the word. */
UCS_INLINE void ib_deliver(const struct ib_iface *iface, struct ib_link *link, uint32_t immediate,
                           const char *data, uint32_t length)
{
    uint64_t word;

    memcpy(&word, data, IB_WORD);
    uct_deliver(iface->base.host, &link->base, immediate, word, data + IB_WORD, length);
}

#endif
