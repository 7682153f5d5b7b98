/* What the tests need from inside the RDMA module and UCP, whose headers are C alone. */
#ifndef TEST_IB_INSIDE_H
#define TEST_IB_INSIDE_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct uct_iface;
struct uct_link;
struct ucp_ep;
struct ucp_worker;

struct queue_view {
    uint32_t qp_num, mtu, position;
    uint32_t tracked_psn;
    uint32_t send_psn, receive_psn; /* as the adapter has them */
    uint64_t own_wqes;              /* credits and probes */
    uint64_t nops, mmos, completions, blueflames, doorbells, bytes;
};

struct queue_view view_queue(const struct uct_link *link);
uint32_t psn_at(const struct uct_link *link, uint32_t position);
void set_first_psn(struct uct_iface *iface, uint32_t psn);
/* Posts a message that no correct peer would, of `length` bytes with `noise` in its link id. */
void send_nonsense(struct uct_link *link, uint32_t length, uint32_t noise);

struct endpoint_view {
    struct uct_link *link, *rail; /* the second is NULL unless it takes work */
    const char *transport;
    bool settled; /* it has one link for messages, and that is sound */
    uint64_t failovers, failbacks, replayed, rail_failures;
};

struct endpoint_view view_endpoint(const struct ucp_ep *ep);
bool leads(const struct ucp_ep *ep);
/* For endpoints that are connected. A short timeout from the start would race with that. */
void shorten_peer_timeout(const struct ucp_worker *worker, uint64_t milliseconds);
void set_address_uid(void *address, uint64_t uid);
struct uct_iface *first_iface(const struct ucp_worker *worker);

#ifdef __cplusplus
}
#endif

#endif
