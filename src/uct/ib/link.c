/* A link's life: it is opened, watched, stopped, and freed once the adapter and the peer know. */
#include "uct/ib/greeter.h"
#include "uct/ib/post.h"
#include "uct/ib/receive.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>

enum {
    ID_MASK = UINT32_MAX >> IB_ID_SHIFT,
    LAST_WQE_TICKS = 2, /* some drivers never send that event */
    DRAIN_TICKS = 25    /* nor does a broken adapter flush */
};

/* Ids that differ in their low bits still do when the table doubles. */
static bool grow_table(struct ib_iface *iface)
{
    const uint32_t mask = iface->link_mask * 2 + 1;
    struct ib_link **links = calloc(mask + 1, sizeof(*links));

    if (!links)
        return false;
    for (uint32_t i = 0; iface->links && i <= iface->link_mask; i++)
        if (iface->links[i])
            links[iface->links[i]->ours.id & mask] = iface->links[i];
    free(iface->links);
    iface->links = links;
    iface->link_mask = mask;
    return true;
}

static void count_links(struct ib_iface *iface, int change)
{
    iface->link_count += (uint32_t)change;
    iface->record->links = iface->link_count;
}

struct ib_link *ib_link_create(struct ib_iface *iface, const struct uct_dial *dial, uint64_t token)
{
    const struct ibv_device_attr *limits = &iface->device->adapter->attr;

    if ((2 * iface->link_count >= iface->link_mask && !grow_table(iface)) || !ib_iface_start(iface))
        return NULL;

    struct ib_link *link = calloc(1, iface->driver->link_size);

    if (!link)
        return NULL;
    while (iface->links[iface->next_id & iface->link_mask])
        iface->next_id++;
    uct_link_init(&link->base, &iface->base, dial);
    link->iface = iface;
    link->sq = &iface->no_queue;
    link->owned = true;
    link->token = token;
    link->ours = (struct ib_terms){
        .host = iface->host_id,
        .id = iface->next_id++ & ID_MASK,
        .reads = (uint8_t)MIN(MIN(limits->max_qp_rd_atom, limits->max_qp_init_rd_atom), 16)};
    ucs_list_init(&link->chore);
    ucs_list_init(&link->talk);
    LIST_INSERT_HEAD(&iface->tokens[token % IB_BUCKETS], link, bucket);
    iface->links[link->ours.id & iface->link_mask] = link;
    count_links(iface, 1);
    ucs_timer_start(&iface->timer, ucs_now() + IB_TICK);
    if (iface->driver->create(link)) {
        ib_window_open(link);
        return link;
    }

    const int error = errno;

    ib_explain_memlock(iface->device->adapter, 0);
    ib_link_free(link);
    errno = error;
    return NULL;
}

void ib_link_free(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;

    ib_sq_abort(link->sq, UCS_ERR_CANCELED);
    iface->driver->destroy(link);
    ib_window_close(link);
    iface->links[link->ours.id & iface->link_mask] = NULL;
    count_links(iface, -1);
    LIST_REMOVE(link, bucket);
    ucs_list_remove(&link->chore);
    ucs_list_remove(&link->talk);
    free(link);
}

bool ib_link_connect(struct ib_link *link, const struct ib_terms *theirs)
{
    link->same_host = theirs->host == link->ours.host;
    if (!link->iface->driver->connect(link, theirs))
        return false;
    link->immediate = theirs->id << IB_ID_SHIFT;
    link->send_limit = theirs->credits;
    link->base.max_message = IB_MESSAGE_MAX;
    link->base.ready = link->base.rma = true;
    return true;
}

void ib_link_open(struct ib_link *link)
{
    link->phase = IB_OPEN;
    link->ticks = 0;
    link->own_immediate = link->ours.id << IB_ID_SHIFT;
    link->own_qp_field = __builtin_bswap32(link->ours.qp_num);
    ib_greet(link, IB_SILENCE);
    ib_link_remind(link); /* so that the host tries again what was refused */
}

void ib_link_remind(struct ib_link *link)
{
    ucs_list_enlist(&link->iface->chores, &link->chore);
    link->iface->busy = true;
}

static bool is_quiet(const struct ib_link *link)
{
    return (!link->awaits_last_wqe || link->ticks >= LAST_WQE_TICKS) &&
           (!link->sq->stopped || link->sq->drained || link->ticks >= DRAIN_TICKS);
}

/* The peer hears of this at once, as its part in a failover would otherwise wait for a timeout. */
static bool is_broken(const struct ib_link *link)
{
    return link->status == UCS_ERR_ENDPOINT_TIMEOUT;
}

static void stop(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;
    struct ib_sq *sq = link->sq;

    /* A QP that is destroyed before that event may take buffers of the shared queue with it. */
    link->awaits_last_wqe = link->base.ready && iface->slots && !iface->driver->shares_queues;
    link->phase = IB_STOPPING;
    link->ticks = 0;
    link->send_limit = link->sent;
    if (iface->driver->shares_queues && sq->done == sq->next && !sq->faulted)
        ib_sq_trim(sq);
    else
        ib_sq_stop(sq);
    ib_link_remind(link);
    ib_greet(link, !link->owned || is_broken(link) ? IB_GOODBYE : IB_SILENCE);
}

void ib_link_fail(struct ib_link *link, ucs_status_t status, const char *format, ...)
{
    char cause[UCT_REASON_MAX], peer[2 * UCT_NAME_MAX];
    va_list arguments;

    /* News of the peer's end can overtake the CQE that says what we did to cause it. */
    if (link->phase > IB_STOPPING || (link->phase == IB_STOPPING && status != UCS_ERR_INVALID_ADDR))
        return;
    va_start(arguments, format);
    vsnprintf(cause, sizeof(cause), format, arguments);
    va_end(arguments);
    snprintf(link->reason, sizeof(link->reason), "QP 0x%x to %.46s: %.90s",
             link->sq->qp ? link->sq->qp->qp_num : link->ours.qp_num,
             ib_address_text(&link->peer.port, peer), cause);
    link->status = status;
    if (status == UCS_ERR_ENDPOINT_TIMEOUT && link->base.ready && ib_peer_is_gone(link))
        link->status = UCS_ERR_CONNECTION_RESET;
    if (link->phase < IB_STOPPING)
        stop(link);
}

static void send_probe(struct ib_link *link)
{
    /* Any operation gets a CQE too, and on Soft-RoCE a probe behind a read can fail it. */
    if (!STAILQ_EMPTY(&link->sq->ops))
        link->owes_probe = false;
    if (!link->owes_probe || !ib_link_has_room(link))
        return;
    link->owes_probe = false;
    ib_post_empty(link, IB_FOR_PROBE);
    link->sq->wants_signal = true;
    ib_sq_ring(link->sq, false);
}

/* True once nothing is left to do. */
static bool attend_open(struct ib_link *link)
{
    if (!link->owned) {
        if (link->sq->done == link->sq->next)
            stop(link);
        else
            ib_sq_signal(link->sq);
        return false;
    }
    if (link->owes_grant)
        ib_window_grant(link);
    if (link->owes_probe)
        send_probe(link);
    return link->phase == IB_OPEN && !link->owes_grant && !link->owes_probe;
}

/* Everything that arrived on the link is in the CQ by now, though perhaps behind much else. */
static void settle(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;

    link->phase = IB_QUIET;
    for (unsigned count = 0, more = 1; iface->slots && more && count < IB_RECEIVE_ENTRIES;
         count += more)
        more = iface->driver->receive(iface);
    ib_sq_retire(link->sq);
    if (iface->driver->shares_queues) {
        ib_sq_abort(link->sq, link->status);
        iface->driver->destroy(link);
    }
}

unsigned ib_link_attend(struct ib_link *link)
{
    if (link->phase < IB_OPEN || (link->phase == IB_OPEN && attend_open(link)))
        ucs_list_detach(&link->chore);
    if (link->phase == IB_STOPPING && is_quiet(link))
        settle(link);
    if (link->phase < IB_QUIET)
        return 0;
    if (!link->owned) {
        ucs_list_detach(&link->chore);
        if (link->greeting == IB_SILENCE)
            ib_link_free(link);
        return 0;
    }
    /* A link that carried nonsense no longer has a QP number by which to find its messages. */
    if (link->parked && link->iface->parked)
        return 0;
    ucs_list_detach(&link->chore);
    if (link->phase == IB_FAILED)
        return 0;
    link->phase = IB_FAILED;
    link->own_qp_field = 0;
    link->iface->base.host->failed(&link->base, link->status, link->reason);
    return 1;
}

/*
 * The adapter answers a probe, so a peer that is stopped or computing passes. Two intervals and the
 * QP's retries take half of peer_timeout at most, which leaves the rest for a failover.
 */
static void keep_alive(struct ib_link *link)
{
    const struct ib_iface *iface = link->iface;
    const uint64_t interval = link->same_host ? 0 : iface->base.host->config->peer_timeout / 8;

    if (link->ticks * IB_TICK < interval)
        return;
    link->ticks = 0;
    if (ib_peer_is_gone(link)) {
        ib_link_fail(link, UCS_ERR_CONNECTION_RESET, "the peer's worker is gone");
    } else if (!link->shows_life && link->sq->signalled == link->sq->done) {
        link->owes_probe = true;
        ib_link_remind(link);
    }
    link->shows_life = false;
}

void ib_link_tick(struct ib_link *link)
{
    link->ticks++;
    if (link->phase != IB_OPEN)
        return;
    ib_sq_trim(link->sq);
    if (link->owned)
        keep_alive(link);
    else if (link->ticks * IB_TICK > link->iface->base.host->config->peer_timeout)
        stop(link);
}

static bool borrows_memory(const struct ib_sq *sq)
{
    const struct ib_op *op;

    STAILQ_FOREACH (op, &sq->ops, list)
        if (op->borrows && (int32_t)(op->end - sq->done) > 0)
            return true;
    return false;
}

/* This waits for our own adapter alone, which flushes a stopped queue in microseconds. */
static void await_drain(struct ib_link *link)
{
    const uint64_t deadline = ucs_now() + DRAIN_TICKS * IB_TICK;

    while (!link->sq->drained && ucs_now() < deadline)
        if (!link->iface->driver->reap(link->iface))
            sched_yield();
}

/* Messages on their way keep the link alive, but the peer must not fetch what was withdrawn. */
static void linger(struct ib_link *link)
{
    struct ibv_qp_attr attr = {.qp_access_flags = IBV_ACCESS_REMOTE_WRITE};

    ib_sq_signal(link->sq);
    if (!link->iface->driver->shares_queues)
        ib_qp_modify(link->sq->qp, &attr, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS);
}

void ib_link_disconnect(struct uct_link *base, ucs_status_t status)
{
    struct ib_link *link = ib_link_of(base);
    struct ib_op *op;

    link->owned = false;
    link->own_qp_field = 0;
    link->ticks = 0;
    if (link->phase == IB_DIALLING && status == UCS_ERR_ENDPOINT_TIMEOUT)
        link->status = UCS_ERR_CANCELED;
    if (link->phase == IB_OPEN && link->sq->done != link->sq->next && !borrows_memory(link->sq))
        linger(link);
    else if (link->phase < IB_STOPPING)
        stop(link);
    else if (!is_broken(link))
        ib_greet(link, IB_GOODBYE);
    if (borrows_memory(link->sq))
        await_drain(link);

    /* From here on a completion's attempts to send must be refused. */
    link->send_limit = link->sent;
    ib_sq_trim(link->sq);
    STAILQ_FOREACH (op, &link->sq->ops, list) {
        struct uct_completion *completion = op->completion;

        op->completion = NULL;
        op->result = NULL;
        if (completion)
            completion->done(completion, status);
    }
    ib_link_remind(link);
    link->iface->base.host->poll_soon(link->iface->base.host);
}

void ib_link_describe(const struct uct_link *base, FILE *stream)
{
    const struct ib_link *link = ib_link_of(base);
    char peer[2 * UCT_NAME_MAX];

    fprintf(stream, "#   qp: 0x%x to %s\n#   mtu: %u\n", link->ours.qp_num,
            ib_address_text(&link->peer.port, peer),
            ib_mtu_bytes(MIN(link->peer.port.mtu, link->iface->self.port.mtu)));
}
