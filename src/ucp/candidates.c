#include "ucp/candidates.h"

#include <stdlib.h>

struct ucp_failover *ucp_failover_of(struct ucp_ep *ep)
{
    if (!ep->work->failover && (ep->work->failover = calloc(1, sizeof(*ep->work->failover))))
        ep->work->failover->pause = STAGGER;
    if (!ep->work->failover)
        ucp_ep_out_of_memory(ep);
    return ep->work->failover;
}

struct uct_link **ucp_failover_free_slot(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ucp_failover_of(ep);

    for (unsigned i = 0; failover && i < CANDIDATES; i++)
        if (!failover->candidates[i])
            return &failover->candidates[i];
    return NULL;
}

bool ucp_ep_is_bound_to(const struct ucp_ep *ep, const struct uct_iface *iface)
{
    return ep->worker->context->config.atomic_mode == UCS_ATOMIC_DEVICE && iface->atomics;
}

static bool is_worth_dialling(const struct ucp_ep *ep, const struct uct_iface *iface,
                              enum ucp_link_role role)
{
    const struct uct_transport *transport = iface->transport;

    if (role == UCP_LINK_RESCUE && ep->link && ucp_ep_is_bound_to(ep, ep->link->iface))
        return iface == ep->link->iface;
    if (role == UCP_LINK_SCOUT && transport == ep->link->transport)
        return true;
    return transport->send && !uct_is_local(transport->id) &&
           (transport->salvage || !transport->rma);
}

static bool may_pass(ucs_status_t status)
{
    return status != UCS_ERR_UNREACHABLE && status != UCS_ERR_NOT_CONNECTED &&
           status != UCS_ERR_REJECTED;
}

struct uct_link *ucp_candidate_on(const struct ucp_failover *failover,
                                  const struct uct_iface *iface)
{
    for (unsigned i = 0; i < CANDIDATES; i++)
        if (failover->candidates[i] && failover->candidates[i]->iface == iface)
            return failover->candidates[i];
    return NULL;
}

bool ucp_candidate_dial(struct ucp_ep *ep, struct uct_iface *iface, enum ucp_link_role role)
{
    struct ucp_failover *failover = ep->work->failover;
    struct uct_link **slot = ucp_failover_free_slot(ep);
    struct ucp_remote_iface remote;

    if (!slot || ucp_candidate_on(failover, iface) || !is_worth_dialling(ep, iface, role) ||
        !ucp_address_match(ep->worker, iface, ep->peer->address, &remote))
        return false;

    const ucs_status_t status = ucp_ep_dial(ep, iface, &remote, role, slot);

    if (status == UCS_OK)
        (*slot)->marks = OUR_DIAL;
    else
        failover->hopeful |= may_pass(status);
    return status == UCS_OK;
}

unsigned ucp_candidates_prune(struct ucp_failover *failover)
{
    unsigned count = 0;

    for (struct uct_link **slot = failover->candidates; slot < failover->candidates + CANDIDATES;
         slot++) {
        if (*slot && *slot != failover->chosen && (*slot)->status != UCS_OK) {
            failover->hopeful |= may_pass((*slot)->status);
            ucp_link_disconnect(slot, UCS_ERR_CANCELED);
        }
        count += *slot != NULL;
    }
    return count;
}

bool ucp_candidates_vouch(const struct ucp_failover *failover)
{
    for (unsigned i = 0; i < CANDIDATES; i++)
        if (failover->candidates[i] && failover->candidates[i]->status == UCS_OK &&
            failover->candidates[i]->vouched)
            return true;
    return false;
}

void ucp_candidates_drop(struct ucp_failover *failover, const struct uct_link *except)
{
    for (unsigned i = 0; i < CANDIDATES; i++) {
        if (failover->candidates[i] && failover->candidates[i] != except)
            ucp_link_disconnect(&failover->candidates[i], UCS_ERR_CANCELED);
        failover->candidates[i] = NULL;
    }
}
