/* The links that an endpoint tries beside its own, for failover.c and scout.c. */
#ifndef UCP_CANDIDATES_H
#define UCP_CANDIDATES_H

#include "ucp/core.h"

#pragma GCC visibility push(hidden)

/* The head start of each path over the next, and of the leader over the follower. */
#define STAGGER (100 * UCS_MILLISECOND)

enum {
    CANDIDATES = 12,
    RECEIPTS = 32
};

enum link_marks {
    SAID_END = 1,
    HEARD_END = 2,
    RECEIPTED = 4,
    OUR_DIAL = 8,
    SAID_HELP = 16,
    HEARD_HELP = 32,
    CAME_BACK = 64,
    /* A link that the peer dialled is ready here even if our answers do not reach it. */
    WORKS_BOTH_WAYS = OUR_DIAL | HEARD_HELP
};

struct receipts {
    size_t count;
    struct uct_receipt list[RECEIPTS];
};

struct ucp_failover {
    struct uct_link *candidates[CANDIDATES];
    struct uct_link *chosen; /* one of them */
    union ucp_resume_word proposal;
    uint32_t adopted;      /* the attempt whose link is in use */
    uint32_t last_settled; /* the follower's: from the leader's previous proposal */
    bool wanted;           /* by the peer */
    bool spoke, heard;     /* RESUME, on the chosen link */
    bool is_return;        /* nothing broke: a faster path is back */
    bool hopeful;          /* a dial of this round failed in a way that may pass */
    unsigned next_iface;
    uint64_t next_dial, pause, deadline;
    uint64_t last_search, first_scout;
    uint32_t vigil; /* at the peer's beacon, once the deadline has passed */
    ucs_status_t verdict;
    struct receipts ours, theirs;
    char cause[80];
};

/* A link may have taken the other half to notice that it was broken. */
static inline uint64_t patience(const struct ucp_ep *ep)
{
    return ep->worker->context->config.peer_timeout / 2;
}

/* Makes it at first need. With NULL, the endpoint has failed for lack of memory. */
struct ucp_failover *ucp_failover_of(struct ucp_ep *ep);
/* The adapter's atomics exclude only each other, so they must not move to another. */
bool ucp_ep_is_bound_to(const struct ucp_ep *ep, const struct uct_iface *iface);
struct uct_link *ucp_candidate_on(const struct ucp_failover *failover,
                                  const struct uct_iface *iface);
/* True if a dial is now under way on the iface that was not before. */
bool ucp_candidate_dial(struct ucp_ep *ep, struct uct_iface *iface, enum ucp_link_role role);
/* Drops the candidates that have failed, and counts the rest. */
unsigned ucp_candidates_prune(struct ucp_failover *failover);
/* Whether one of them shows that the peer lives. */
bool ucp_candidates_vouch(const struct ucp_failover *failover);
void ucp_candidates_drop(struct ucp_failover *failover, const struct uct_link *except);

#pragma GCC visibility pop

#endif
