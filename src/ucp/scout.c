/* Tries the other paths to a peer while an endpoint's first dial goes unanswered. */
#include "ucp/candidates.h"

#define SCOUT_WAIT (2 * STAGGER)

/* An endpoint that could not move back, or whose atomics would move, is slow to leave its path. */
static uint64_t scout_wait(const struct ucp_ep *ep, const struct uct_iface *iface)
{
    return iface->transport->salvage && !ucp_ep_is_bound_to(ep, iface)
               ? SCOUT_WAIT
               : MAX(patience(ep) / 8, SCOUT_WAIT);
}

/*
 * A first dial goes unanswered if the peer's port is down, but also if the peer is slow or stopped.
 * So it is given up only once the peer has answered on another path, and some time after that.
 */
void ucp_scout(struct ucp_ep *ep)
{
    struct ucp_ep_work *work = ep->work;
    const uint64_t now = ucs_now();

    if (now < work->deadline)
        return ucp_ep_attend_at(ep, work->deadline);
    if (!ucp_failover_of(ep))
        return;
    if (!work->failover->first_scout)
        work->failover->first_scout = now;
    ep->link->vouched = ucp_candidates_vouch(work->failover);
    work->deadline = now + SCOUT_WAIT;
    for (unsigned i = work->next_iface; i < ep->worker->iface_count; i++) {
        struct uct_link *link = ucp_candidate_on(work->failover, ep->worker->ifaces[i]);

        if (!link) {
            ucp_candidate_dial(ep, ep->worker->ifaces[i], UCP_LINK_SCOUT);
        } else if (link->marks & CAME_BACK && !ep->link->committed) {
            work->next_iface = (uint8_t)i;
            if (ep->link->transport->halt)
                return ep->link->transport->halt(ep->link);
            return ep->worker->host.failed(ep->link, UCS_ERR_ENDPOINT_TIMEOUT,
                                           "the peer answers only on another path");
        } else if (link->status == UCS_ERR_ALREADY_EXISTS) {
            link->marks |= CAME_BACK;
            work->deadline = now + scout_wait(ep, ep->link->iface);
        }
    }
    ucp_ep_attend_at(ep, work->deadline);
}

/* The other paths were tried beside the first, so their timeouts need not be waited out too. */
static bool scouts_found_nobody(const struct ucp_ep *ep)
{
    const struct ucp_failover *failover = ep->work->failover;

    if (!failover || !failover->first_scout || ucs_now() - failover->first_scout < patience(ep))
        return false;
    for (unsigned i = 0; i < CANDIDATES; i++)
        if (failover->candidates[i] && failover->candidates[i]->status == UCS_ERR_ALREADY_EXISTS)
            return false;
    return !ucp_candidates_vouch(failover);
}

void ucp_scout_note_dial(struct ucp_ep *ep, const struct uct_iface *iface, ucs_status_t status)
{
    if (uct_is_local(iface->transport->id))
        return;
    ep->work->deadline = 0;
    if (status == UCS_OK && ep->work->next_iface < ep->worker->iface_count) {
        ep->work->deadline = ucs_now() + scout_wait(ep, iface);
        ucp_ep_attend_at(ep, ep->work->deadline);
    }
    if (status == UCS_ERR_UNREACHABLE && scouts_found_nobody(ep))
        ep->work->next_iface = (uint8_t)ep->worker->iface_count;
    if (status != UCS_ERR_ENDPOINT_TIMEOUT || !iface->transport->salvage || !ucp_failover_of(ep))
        return;
    ep->work->failover->hopeful = true;
    ep->work->failover->next_dial = ucs_now() + STAGGER;
    if (!ep->work->failover->deadline)
        ep->work->failover->deadline = ucs_now() + patience(ep);
}

bool ucp_scout_will_redial(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ep->work->failover;

    if (!failover || !failover->hopeful || ucs_now() >= failover->deadline)
        return false;
    failover->hopeful = false;
    ep->work->next_iface = 0;
    ucp_ep_attend_at(ep, failover->next_dial);
    return true;
}
