/*
 * Replaces an endpoint's message links when a path breaks, and again when a faster one is back.
 *
 * 1. Each side silences its links. One that can be salvaged is halted; any other says END, and is
 *    quiet once it has heard END too.
 * 2. Both dial rescue links. The follower, the side with the higher uid, says HELP on its own.
 * 3. The leader picks one and says RESUME, with receipts for what its halted links received.
 * 4. The follower answers with its own, adopts the link, and replays what did not arrive. The
 *    leader does the same on that answer.
 *
 * A link that fails between the two adoptions adds its receipt to the leader's, which goes back to
 * step 2. So each side repeats all its receipts until it knows that the other has used them.
 */
#include "ucp/candidates.h"

#include <stdlib.h>

#define LONGEST_PAUSE (4 * UCS_SECOND) /* between tries to win a lost path back */
#define SUSPENSION UCS_SECOND          /* so long a gap in the search means that we were stopped */

static bool leads(const struct ucp_ep *ep)
{
    const uint64_t ours = ep->worker->host.uid;

    return ours == ep->peer->uid ? ep->pair % 2 == 0 : ours < ep->peer->uid;
}

static bool is_loop(const struct ucp_ep *ep)
{
    return ep->worker->host.uid == ep->peer->uid && !(ep->flags & UCP_EP_CROSSED);
}

static bool is_usable(const struct uct_link *link)
{
    return link && link->ready && link->status == UCS_OK;
}

/* Nothing more can come on it, and nothing that we sent on it can be lost. */
static bool is_spent(const struct ucp_ep *ep, const struct uct_link *link)
{
    return !link || (link->role == UCP_LINK_RETIRED &&
                     (ep->flags & UCP_EP_SAW_RETIRED || !link->transport->salvage));
}

static bool is_broken(const struct ucp_ep *ep, const struct uct_link *link)
{
    return !is_spent(ep, link) && link->ready && link->transport->salvage &&
           link->status == UCS_ERR_ENDPOINT_TIMEOUT;
}

/* Step 1 */

/* UCS_OK once the link is quiet. */
static ucs_status_t silence(const struct ucp_ep *ep, struct uct_link *link)
{
    if (is_spent(ep, link) || (!link->ready && link->status != UCS_OK))
        return UCS_OK;
    if (link->transport->halt) {
        link->transport->halt(link);
        if (link->status == UCS_ERR_ENDPOINT_TIMEOUT || link->status == UCS_ERR_CONNECTION_RESET)
            return UCS_OK;
    } else {
        if (!(link->marks & SAID_END) && link->ready &&
            ucp_link_send(link, UCP_MSG_END, 0, NULL, 0))
            link->marks |= SAID_END;
        if (link->marks & SAID_END && link->marks & HEARD_END)
            return UCS_OK;
    }
    return link->status == UCS_OK ? UCS_INPROGRESS : link->status;
}

static ucs_status_t silence_both(const struct ucp_ep *ep)
{
    const ucs_status_t first = silence(ep, ep->link), second = silence(ep, ep->work->spare);

    return first == UCS_OK || UCS_STATUS_IS_ERR(second) ? second : first;
}

static ucs_status_t add_receipt(const struct ucp_ep *ep, struct uct_link *link)
{
    struct receipts *ours = &ep->work->failover->ours;

    if (is_spent(ep, link) || !link->ready || !link->transport->receipt || link->marks & RECEIPTED)
        return UCS_OK;
    link->marks |= RECEIPTED;
    return ours->count < RECEIPTS ? link->transport->receipt(link, &ours->list[ours->count++])
                                  : UCS_ERR_ENDPOINT_TIMEOUT;
}

static ucs_status_t add_receipts(const struct ucp_ep *ep)
{
    const ucs_status_t status = add_receipt(ep, ep->link);

    return status == UCS_OK ? add_receipt(ep, ep->work->spare) : status;
}

static void begin(struct ucp_ep *ep, struct ucp_failover *failover)
{
    const uint64_t now = ucs_now();

    ep->flags |= UCP_EP_RECOVERING;
    failover->is_return = is_usable(ep->link) && !ep->link->transport->salvage && !ep->work->spare;
    failover->hopeful = false;
    failover->next_iface = 0;
    failover->next_dial = now + (leads(ep) ? 0 : STAGGER);
    failover->deadline = now + patience(ep);
    failover->last_search = now;
    failover->vigil = 0;
    snprintf(failover->cause, sizeof(failover->cause), "%.79s", ep->record->last_error);
    ucp_ep_update_limit(ep);
    ucp_ep_describe(ep);
}

/* Step 2 */

/* The ready candidate on the best iface, with one of these marks unless they are 0. */
static struct uct_link *best_candidate(const struct ucp_ep *ep, unsigned marks)
{
    for (unsigned rank = 0; rank < ep->worker->iface_count; rank++) {
        for (unsigned i = 0; i < CANDIDATES; i++) {
            struct uct_link *link = ep->work->failover->candidates[i];

            if (is_usable(link) && link->iface == ep->worker->ifaces[rank] &&
                (!marks || link->marks & marks))
                return link;
        }
    }
    return NULL;
}

/* Time does not run out while we are stopped, or while the peer is known to be. */
static bool is_out_of_time(const struct ucp_ep *ep, uint64_t now)
{
    struct ucp_failover *failover = ep->work->failover;

    if (failover->chosen || best_candidate(ep, 0) || ucp_candidates_vouch(failover) ||
        now - failover->last_search > SUSPENSION) {
        failover->deadline = now + patience(ep);
        failover->vigil = 0;
    }
    failover->last_search = now;
    return now >= failover->deadline &&
           !ucs_beacon_is_still(&ep->worker->beacon, ep->peer->uid, &failover->vigil);
}

/* Dials each iface in turn, round after round. An error ends the search. */
static ucs_status_t search(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ep->work->failover;
    const struct ucp_worker *worker = ep->worker;
    const unsigned pending = ucp_candidates_prune(failover);
    const uint64_t now = ucs_now();

    if (is_out_of_time(ep, now))
        return UCS_ERR_ENDPOINT_TIMEOUT;
    if (failover->chosen || best_candidate(ep, WORKS_BOTH_WAYS))
        return UCS_OK;
    if (now < failover->next_dial || !ep->peer->address)
        return UCS_OK;
    failover->next_dial = now + STAGGER;
    if (failover->next_iface == worker->iface_count) {
        if (!pending && !failover->hopeful)
            return UCS_ERR_CONNECTION_RESET;
        failover->next_iface = 0;
        failover->hopeful = false;
    }
    while (failover->next_iface < worker->iface_count &&
           !ucp_candidate_dial(ep, worker->ifaces[failover->next_iface++], UCP_LINK_RESCUE))
        continue;
    return UCS_OK;
}

/* False if there is more to say once a link has room. */
static bool ask_for_help(const struct ucp_ep *ep)
{
    struct uct_link *link = best_candidate(ep, OUR_DIAL);

    if (link && !(link->marks & SAID_HELP) &&
        ucp_link_send(link, UCP_MSG_HELP, ep->work->failover->adopted, NULL, 0))
        link->marks |= SAID_HELP;
    return !link || link->marks & SAID_HELP;
}

/* Steps 3 and 4 */

static ucs_status_t salvage(struct ucp_ep *ep, struct uct_link *link, const struct receipts *theirs)
{
    if (is_spent(ep, link) || !link->ready || !link->transport->salvage)
        return UCS_OK;

    const ucs_status_t status = ucp_replay(ep, link, theirs->list, theirs->count);

    /* The peer forgets a retired link only after its last message. */
    if (status == UCS_OK || (status == UCS_ERR_NO_ELEM && link->role == UCP_LINK_RETIRED))
        return UCS_OK;
    snprintf(ep->record->last_error, sizeof(ep->record->last_error),
             "the peer's account of what it received %s",
             status == UCS_ERR_NO_ELEM ? "is missing" : "cannot be true");
    return UCS_ERR_IO_ERROR;
}

static void report(const struct ucp_ep *ep, const struct uct_transport *before)
{
    const struct ucp_failover *failover = ep->work->failover;
    const bool slower = before && before->salvage && !ep->link->transport->salvage;
    char peer[UCP_PEER_NAME_MAX];

    ucs_log(slower ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_INFO,
            "traffic with %s goes on over %s: %s.", ucp_ep_peer_name(ep, peer),
            ep->record->transport,
            failover->is_return ? "the faster path is back" : failover->cause);
}

/* `link` is NULL for a loop, which then dials afresh. */
static ucs_status_t adopt(struct ucp_ep *ep, struct uct_link *link, const struct receipts *theirs)
{
    struct ucp_failover *failover = ep->work->failover;
    const struct uct_transport *before = ep->link ? ep->link->transport : NULL;
    ucs_status_t status = salvage(ep, ep->link, theirs);

    /* What a retired link held is older, and goes in front. */
    if (status != UCS_OK || (status = salvage(ep, ep->work->spare, theirs)) != UCS_OK)
        return status;
    if (ep->work->spare)
        ucp_link_disconnect(&ep->work->spare, UCS_ERR_NO_PROGRESS);
    if (ep->link)
        ucp_link_disconnect(&ep->link, UCS_ERR_NO_PROGRESS);
    ucp_candidates_drop(failover, link);
    ep->link = link;
    ep->work->deadline = 0;
    ep->work->next_iface = 0;
    ep->flags &=
        ~(UCP_EP_RECOVERING | UCP_EP_ASKED_TO_MOVE | UCP_EP_MUST_MOVE | UCP_EP_SAW_RETIRED);
    ++*(failover->is_return ? &ep->record->failbacks : &ep->record->failovers);
    if (leads(ep) || !link)
        failover->ours.count = 0;
    failover->adopted = failover->proposal.attempt;
    failover->chosen = NULL;
    failover->wanted = failover->spoke = failover->heard = false;
    failover->pause = STAGGER;
    failover->next_dial = ucs_now() + STAGGER;
    if (link)
        link->role = UCP_LINK_MESSAGES;
    ucp_ep_update_limit(ep);
    ucp_ep_describe(ep);
    if (link)
        report(ep, before);
    /* The new link may have broken already. */
    ucp_ep_attend(ep);
    return UCS_INPROGRESS;
}

static void say_resume(struct ucp_failover *failover)
{
    failover->spoke =
        ucp_link_send(failover->chosen, UCP_MSG_RESUME, failover->proposal.word,
                      failover->ours.list, failover->ours.count * sizeof(struct uct_receipt));
}

static ucs_status_t lead(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ep->work->failover;
    ucs_status_t status = add_receipts(ep);

    if (failover->heard)
        return adopt(ep, failover->chosen, &failover->theirs);
    if (status == UCS_OK && failover->chosen && failover->chosen->status != UCS_OK) {
        status = failover->spoke ? add_receipt(ep, failover->chosen) : UCS_OK;
        failover->chosen = NULL;
        failover->spoke = false;
    }
    if (!failover->chosen && (failover->chosen = best_candidate(ep, WORKS_BOTH_WAYS))) {
        failover->proposal.attempt++;
        failover->proposal.settled = failover->adopted;
    }
    if (status == UCS_OK && failover->chosen && !failover->spoke)
        say_resume(failover);
    return status == UCS_OK ? UCS_INPROGRESS : status;
}

static ucs_status_t follow(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ep->work->failover;

    if (!is_usable(failover->chosen)) {
        failover->chosen = NULL;
        return UCS_INPROGRESS;
    }
    if (failover->proposal.settled != failover->last_settled)
        failover->ours.count = 0;
    failover->last_settled = failover->proposal.settled;

    const ucs_status_t status = add_receipts(ep);

    if (status != UCS_OK)
        return status;
    say_resume(failover);
    return failover->spoke ? adopt(ep, failover->chosen, &failover->theirs) : UCS_INPROGRESS;
}

/* Both ends of the link are here, so there is nobody to ask. */
static ucs_status_t mend_loop(struct ucp_ep *ep)
{
    const ucs_status_t status = add_receipts(ep);

    ep->flags &= ~UCP_EP_DIALLED;
    return status == UCS_OK ? adopt(ep, NULL, &ep->work->failover->ours) : status;
}

static ucs_status_t recover(struct ucp_ep *ep)
{
    const struct ucp_failover *failover = ep->work->failover;
    ucs_status_t status = silence_both(ep);
    bool soon = status == UCS_INPROGRESS; /* END may have been refused */

    if (status == UCS_OK)
        status = is_loop(ep) ? mend_loop(ep) : leads(ep) ? lead(ep) : follow(ep);
    if (status != UCS_INPROGRESS || !(ep->flags & UCP_EP_RECOVERING) || is_loop(ep))
        return status;
    status = search(ep);
    soon |= (failover->chosen && !failover->spoke) || (!leads(ep) && !ask_for_help(ep));
    ucp_ep_attend_at(ep, ucs_now() + (soon ? STAGGER / 32 : STAGGER / 2));
    return status == UCS_OK ? UCS_INPROGRESS : status;
}

/* Winning lost paths back */

/* True if the endpoint is on a slow path, and knows a fast one. */
static bool dial_faster(struct ucp_ep *ep)
{
    struct ucp_remote_iface remote;
    bool any = false;

    for (unsigned i = 0; ep->worker->ifaces[i] != ep->link->iface; i++) {
        struct uct_iface *iface = ep->worker->ifaces[i];

        if (iface->transport->salvage && !ep->link->transport->salvage && !is_loop(ep) &&
            ucp_address_match(ep->worker, iface, ep->peer->address, &remote)) {
            any = true;
            ucp_candidate_dial(ep, iface, UCP_LINK_RESCUE);
        }
    }
    return any;
}

static void restore(struct ucp_ep *ep)
{
    struct ucp_failover *failover = ep->work->failover;
    const uint64_t now = ucs_now();

    ucp_candidates_prune(failover);
    if (!is_usable(ep->link) || ep->work->spare || !ep->peer->address ||
        ep->flags & UCP_EP_SAID_BYE)
        return;
    if (!leads(ep) && !ask_for_help(ep))
        ucp_ep_attend_at(ep, now + STAGGER);
    if (failover->next_dial && now >= failover->next_dial) {
        const bool lacks_rails = leads(ep) && ucp_ep_dial_bulk_links(ep);

        failover->next_dial = dial_faster(ep) || lacks_rails ? now + failover->pause : 0;
        failover->pause = MIN(2 * failover->pause, LONGEST_PAUSE);
    }
    if (failover->next_dial)
        ucp_ep_attend_at(ep, failover->next_dial);
}

static void notice_rails(struct ucp_ep *ep)
{
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++) {
        const struct uct_link *rail = ep->work->bulk[i];

        if (!rail || rail->status == UCS_OK ||
            (rail->status != UCS_ERR_ENDPOINT_TIMEOUT && !ep->work->failover) ||
            !ucp_failover_of(ep))
            continue;
        ep->record->rail_failures += rail->ready && rail->status == UCS_ERR_ENDPOINT_TIMEOUT;
        ep->work->failover->pause = rail->ready ? STAGGER : ep->work->failover->pause;
        ep->work->failover->next_dial = ucs_now() + ep->work->failover->pause;
    }
}

static bool has_heard_end(const struct uct_link *link)
{
    return link && link->marks & HEARD_END;
}

static bool must_begin(const struct ucp_ep *ep)
{
    const struct ucp_failover *failover = ep->work->failover;

    if (is_broken(ep, ep->link) || is_broken(ep, ep->work->spare))
        return !(ep->flags & UCP_EP_PEER_LEFT);
    return has_heard_end(ep->link) || has_heard_end(ep->work->spare) ||
           (failover && (failover->wanted || (leads(ep) && best_candidate(ep, OUR_DIAL))));
}

ucs_status_t ucp_failover_advance(struct ucp_ep *ep)
{
    if (!(ep->flags & UCP_EP_RECOVERING)) {
        if (!must_begin(ep)) {
            notice_rails(ep);
            if (ep->link && !ep->link->ready && ep->link->status == UCS_OK && ep->work->deadline)
                ucp_scout(ep);
            else if (ep->work->failover)
                restore(ep);
            return UCS_OK;
        }
        if (!ucp_failover_of(ep))
            return UCS_ERR_NO_MEMORY;
        begin(ep, ep->work->failover);
    }

    struct ucp_failover *failover = ep->work->failover;
    const ucs_status_t status = failover->verdict == UCS_OK ? recover(ep) : failover->verdict;
    char last[sizeof(ep->record->last_error)];

    if (status != UCS_INPROGRESS && failover->verdict == UCS_OK) {
        failover->verdict = status;
        snprintf(last, sizeof(last), "%s; failover failed: %.60s", failover->cause,
                 ep->record->last_error);
        memcpy(ep->record->last_error, last, sizeof(last));
    }
    return status;
}

void ucp_failover_end(struct ucp_ep *ep)
{
    if (ep->work->failover)
        ucp_candidates_drop(ep->work->failover, NULL);
    free(ep->work->failover);
    ep->work->failover = NULL;
}

/* Messages */

void ucp_on_end(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                size_t length)
{
    (void)type, (void)word, (void)data, (void)length;
    link->marks |= HEARD_END;
    ucp_ep_attend(link->owner);
}

void ucp_on_help(struct uct_link *link, unsigned type, uint64_t adopted, const void *data,
                 size_t length)
{
    struct ucp_ep *ep = link->owner;

    (void)type, (void)data, (void)length;
    link->marks |= HEARD_HELP;
    if (link->role == UCP_LINK_RESCUE && adopted == ep->work->failover->adopted)
        ep->work->failover->wanted = true;
    ucp_ep_attend(ep);
}

void ucp_on_resume(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                   size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_failover *failover = ep->work->failover;
    const union ucp_resume_word proposal = {word};

    if (link->role != UCP_LINK_RESCUE || length > sizeof(failover->theirs.list) ||
        length % sizeof(struct uct_receipt) ||
        (leads(ep) && (link != failover->chosen || !failover->spoke)))
        return ucp_ep_reject_message(ep, type);
    /* An abandoned proposal may arrive after its successor. */
    if (!leads(ep) && proposal.attempt <= failover->proposal.attempt)
        return;
    failover->proposal = proposal;
    failover->chosen = link;
    failover->wanted = failover->heard = true;
    failover->theirs.count = length / sizeof(struct uct_receipt);
    ucs_copy(failover->theirs.list, data, length);
    ucp_ep_attend(ep);
}

bool ucp_failover_has_chosen(const struct ucp_ep *ep)
{
    return ep->work->failover && ep->work->failover->chosen;
}

/* Were the two links to lose messages at once, the peer could not put them back in order. */
static bool announce_move(struct ucp_request *request)
{
    const struct ucp_ep *ep = request->ep;

    if (ep->work->failover && ep->work->failover->adopted)
        return true;
    return !is_broken(ep, ep->work->spare) && ucp_flush_links(request) && request->holds == 1 &&
           ucp_link_send(ep->link, UCP_MSG_MOVED, 0, NULL, 0);
}

void ucp_failover_announce_move(struct ucp_ep *ep)
{
    if (!ep->work->spare->transport->salvage)
        return ucp_ep_tell(ep, UCP_MSG_MOVED, 0, NULL, 0);

    struct ucp_request *request = ucp_request_internal(ep, 0);

    if (!request)
        return;
    request->links_flushed = 0;
    ucp_ep_enqueue(ep, &ep->work->replies, request, announce_move);
    ucp_request_drop_hold(request, UCS_OK);
}
