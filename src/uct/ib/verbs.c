/*
 * rc_verbs: RC through ordinary verbs, for any vendor's adapter. Its send queue is a ring of our
 * own, and its doorbell passes what is new there to ibv_post_send as one list.
 */
#include "uct/ib/post.h"
#include "uct/ib/receive.h"

#include <errno.h>
#include <limits.h>

enum {
    BATCH = 16,
    WANTED_INLINE = 64
};

/* arm may not call the host, so what it finds waits here for the next poll. */
struct queue {
    struct ibv_cq *cq;
    bool armed;
    int count;
    struct ibv_wc found[BATCH];
};

struct verbs_iface {
    struct ib_iface base;
    struct queue sends, receives;
    struct ibv_srq *srq;
    uint32_t max_inline;
    unsigned repost_count;
    struct ibv_recv_wr reposts[IB_REPOST_BATCH];
    struct ibv_sge buffers[IB_REPOST_BATCH];
};

struct verbs_link {
    struct ib_rc_link base;
    struct ibv_mr *ring;
};

static struct verbs_iface *verbs_of(struct ib_iface *iface)
{
    return ucs_container_of(iface, struct verbs_iface, base);
}

static struct verbs_link *verbs_link_of(struct ib_link *link)
{
    return ucs_container_of(link, struct verbs_link, base.base);
}

static void translate(const struct verbs_iface *iface, struct ib_wqe *wqe,
                      struct ibv_send_wr *request)
{
    const bool is_inline = wqe->all_inline && wqe->length && wqe->length <= iface->max_inline;

    request->sg_list = wqe->pieces;
    request->num_sge = (int)wqe->piece_count;
    request->send_flags =
        (wqe->signalled ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0);
    request->imm_data = wqe->immediate;
    if (ib_is_atomic(wqe->opcode)) {
        const bool adds = wqe->opcode == IB_OPCODE_FETCH_ADD;

        request->opcode = adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
        request->wr.atomic.remote_addr = wqe->remote_address;
        request->wr.atomic.rkey = wqe->rkey;
        request->wr.atomic.compare_add = adds ? wqe->operand : wqe->compare;
        request->wr.atomic.swap = wqe->operand;
        return;
    }
    /* A NOP is only ever posted to be flushed, so an empty write serves. */
    request->opcode = wqe->opcode == IB_OPCODE_SEND   ? IBV_WR_SEND_WITH_IMM
                      : wqe->opcode == IB_OPCODE_READ ? IBV_WR_RDMA_READ
                                                      : IBV_WR_RDMA_WRITE;
    request->wr.rdma.remote_addr = wqe->remote_address;
    request->wr.rdma.rkey = wqe->rkey;
}

static bool doorbell(struct ib_sq *sq, bool lone)
{
    /* Fewer than a burst can be waiting when one more is posted, and then the NOP of a stop. */
    struct ibv_send_wr requests[IB_BURST + 1], *bad;
    struct ib_wqe wqes[IB_BURST + 1];
    unsigned count = 0;

    (void)lone;
    for (; sq->rung != sq->next; sq->rung += wqes[count++].blocks) {
        ib_sq_read(sq, sq->rung, &wqes[count]);
        translate(verbs_of(sq->iface), &wqes[count], &requests[count]);
        requests[count].wr_id = sq->rung;
        requests[count].next = &requests[count + 1];
    }
    requests[count - 1].next = NULL;
    sq->record->doorbells++;
    if ((errno = ibv_post_send(sq->qp, requests, &bad)) != 0)
        ib_link_fail(sq->link, UCS_ERR_IO_ERROR, "cannot post work: %m");
    return true;
}

static void flush_reposts(struct verbs_iface *iface)
{
    struct ibv_recv_wr *bad;

    iface->reposts[iface->repost_count - 1].next = NULL;
    iface->repost_count = 0;
    if ((errno = ibv_post_srq_recv(iface->srq, iface->reposts, &bad)) != 0)
        ib_device_error(iface->base.device, "post receive buffers");
}

static void repost(struct ib_iface *base, unsigned slot, bool flush)
{
    struct verbs_iface *iface = verbs_of(base);

    if (iface->repost_count == IB_REPOST_BATCH)
        flush_reposts(iface);

    const unsigned i = iface->repost_count++;

    iface->buffers[i] =
        (struct ibv_sge){(uintptr_t)base->slots[slot].data, IB_BUFFER_SIZE, base->slots[slot].lkey};
    iface->reposts[i] = (struct ibv_recv_wr){slot, &iface->reposts[i + 1], &iface->buffers[i], 1};
    if (flush)
        flush_reposts(iface);
}

static unsigned fetch(struct queue *queue)
{
    if (queue->count <= 0)
        queue->count = ibv_poll_cq(queue->cq, BATCH, queue->found);
    return (unsigned)MAX(queue->count, 0);
}

static unsigned receive(struct ib_iface *base)
{
    struct verbs_iface *iface = verbs_of(base);
    const unsigned count = fetch(&iface->receives);

    /* The buffers of earlier messages take the place of these before any is handled. */
    if (count && iface->repost_count + count > IB_REPOST_BATCH)
        flush_reposts(iface);
    for (const struct ibv_wc *wc = iface->receives.found; wc < iface->receives.found + count;
         wc++) {
        const unsigned slot = (unsigned)wc->wr_id;

        if (wc->status != IBV_WC_SUCCESS)
            ib_receive_failed(base, slot, wc->qp_num, wc->status);
        else if (wc->opcode != IBV_WC_RECV || !(wc->wc_flags & IBV_WC_WITH_IMM))
            ib_receive_failed(base, slot, wc->qp_num, IBV_WC_REM_INV_REQ_ERR);
        else
            ib_receive(base, slot, wc->qp_num, wc->imm_data, base->slots[slot].data, wc->byte_len);
    }
    iface->receives.count = 0;
    return count;
}

static unsigned reap(struct ib_iface *base)
{
    struct queue *sends = &verbs_of(base)->sends;
    const unsigned count = fetch(sends);

    for (const struct ibv_wc *wc = sends->found; wc < sends->found + count; wc++) {
        struct ib_sq *sq = ib_sq_find(base, wc->qp_num);

        if (sq && wc->status == IBV_WC_SUCCESS)
            ib_sq_completed(sq, (uint16_t)wc->wr_id);
        else if (sq)
            ib_sq_failed(sq, (uint16_t)wc->wr_id, wc->status, wc->status, wc->vendor_err);
    }
    sends->count = 0;
    return count;
}

static unsigned poll_iface(struct uct_iface *base)
{
    struct ib_iface *iface = ib_iface_of(base);
    const unsigned received = receive(iface);

    return ib_iface_end_poll(iface, received + (iface->budget < IB_SEND_BUDGET ? reap(iface) : 0));
}

static bool arm_queue(struct queue *queue)
{
    if (!queue->armed)
        queue->armed = ibv_req_notify_cq(queue->cq, 0) == 0;
    return fetch(queue) == 0;
}

static bool arm(struct ib_iface *base)
{
    return arm_queue(&verbs_of(base)->receives) &&
           (base->budget == IB_SEND_BUDGET || arm_queue(&verbs_of(base)->sends));
}

static void disarmed(struct ib_iface *base, struct ibv_cq *cq)
{
    (void)base;
    ((struct queue *)cq->cq_context)->armed = false;
}

static bool open_queue(struct ib_iface *iface, struct queue *queue, int entries)
{
    *queue = (struct queue){.cq = ibv_create_cq(iface->device->adapter->context, entries - 1, queue,
                                                iface->events.channel, 0)};
    return queue->cq != NULL;
}

static bool start(struct ib_iface *base)
{
    struct verbs_iface *iface = verbs_of(base);
    struct ibv_srq_init_attr attr = {.attr = {base->receive_chunks.most, 1, 0}};

    iface->max_inline = WANTED_INLINE;
    return open_queue(base, &iface->sends, IB_SEND_CQES) &&
           open_queue(base, &iface->receives, IB_RECEIVE_ENTRIES) &&
           (iface->srq = ibv_create_srq(base->device->adapter->pd, &attr)) != NULL;
}

static void stop(struct ib_iface *base)
{
    struct verbs_iface *iface = verbs_of(base);

    if (iface->srq)
        ibv_destroy_srq(iface->srq);
    if (iface->receives.cq)
        ibv_destroy_cq(iface->receives.cq);
    if (iface->sends.cq)
        ibv_destroy_cq(iface->sends.cq);
    iface->srq = NULL;
    iface->receives.cq = iface->sends.cq = NULL;
    iface->repost_count = 0;
}

static struct ibv_qp *create_qp(struct verbs_iface *iface)
{
    struct ibv_qp_init_attr attr = {.send_cq = iface->sends.cq,
                                    .recv_cq = iface->receives.cq,
                                    .srq = iface->srq,
                                    .cap = {IB_SQ_BLOCKS, 0, IB_WQE_PIECES, 0, iface->max_inline},
                                    .qp_type = IBV_QPT_RC};

    return ib_events_adopt(&iface->base.events,
                           ibv_create_qp(iface->base.device->adapter->pd, &attr));
}

static bool create(struct ib_link *link)
{
    struct verbs_iface *iface = verbs_of(link->iface);
    struct ib_sq *sq = ib_own_sq(link);
    struct ibv_mr *ring = ib_buffer_alloc(iface->base.device->adapter, IB_SQ_BLOCKS * IB_BLOCK);

    verbs_link_of(link)->ring = ring;
    if (!ring)
        return false;
    *sq = (struct ib_sq){.ring = ring->addr,
                         .byte_mask = IB_SQ_BLOCKS * IB_BLOCK - 1,
                         .inline_lkey = ring->lkey,
                         .doorbell = doorbell,
                         .qp = create_qp(iface)};
    /* Verbs have no way to ask how much inline data an adapter takes. */
    if (!sq->qp && errno == EINVAL) {
        iface->max_inline = 0;
        sq->qp = create_qp(iface);
    }
    return sq->qp && ib_rc_adopt(link);
}

static void destroy(struct ib_link *link)
{
    ib_rc_destroy(link);
    ib_buffer_free(verbs_link_of(link)->ring);
    verbs_link_of(link)->ring = NULL;
}

static const struct ib_driver driver = {.name = "rc_verbs",
                                        .iface_size = sizeof(struct verbs_iface),
                                        .link_size = sizeof(struct verbs_link),
                                        .start = start,
                                        .stop = stop,
                                        .create = create,
                                        .connect = ib_rc_connect,
                                        .destroy = destroy,
                                        .post = ib_rc_post,
                                        .repost = repost,
                                        .receive = receive,
                                        .reap = reap,
                                        .arm = arm,
                                        .disarmed = disarmed};

static void suit_soft_roce(struct ib_iface *iface)
{
    /*
     * Linux 6.12 refuses to repeat a read that an empty write has followed. With a CQE for every
     * doorbell, a flush needs no such write. A fenced one would hang if it had to be repeated.
     */
    iface->signal_below = INT_MAX;
    /* Each lost answer to a read has the rest of all outstanding reads sent again. */
    iface->base.max_rma = 32 << 10;
}

static ucs_status_t open_iface(struct uct_device *device, struct uct_host *host,
                               struct uct_iface **iface)
{
    const ucs_status_t status = ib_iface_open(device, host, &driver, 0, iface);

    if (status == UCS_OK && ib_is_soft_roce(ib_iface_of(*iface)))
        suit_soft_roce(ib_iface_of(*iface));
    return status;
}

static const struct uct_transport transport = {
    IB_LINK_OPERATIONS, IB_RC_OPERATIONS,   IB_FAILOVER_OPERATIONS, .send = ib_rc_send,
    .poll = poll_iface, .open = open_iface, .id = UCT_RC_VERBS};

const struct ib_offer ib_rc_verbs_offer = {&transport, ib_rc_check};
