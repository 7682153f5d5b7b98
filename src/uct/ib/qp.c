/* Links that have a reliable-connection QP to themselves. */
#include "uct/ib/post.h"

#include <errno.h>

const char *ib_rc_check(struct ib_device *device)
{
    const struct ibv_device_attr *limits = &device->adapter->attr;

    device->base.domain = &device->adapter->domain.base;
    if (limits->max_srq == 0)
        return "the adapter has no shared receive queues";
    if (limits->max_sge < IB_WQE_PIECES || limits->max_cqe < IB_SEND_CQES ||
        limits->max_qp_wr < IB_SQ_BLOCKS)
        return "the adapter's queues are too small";
    return NULL;
}

uint8_t ib_ack_timeout(const struct ib_iface *iface, bool same_host)
{
    const uint64_t unit = 4096, tries = IB_RETRIES + 1;
    const uint64_t allowed =
        same_host ? UCS_SECOND / 2 : iface->base.host->config->peer_timeout / 4;
    uint8_t exponent = 10;

    while (exponent < 31 && (unit << (exponent + 1)) * tries <= allowed)
        exponent++;
    return exponent;
}

unsigned ib_remote_access(const struct ib_iface *iface)
{
    return IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
           (iface->device->adapter->attr.atomic_cap ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

bool ib_qp_modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
    attr->qp_state = state;
    return (errno = ibv_modify_qp(qp, attr, IBV_QP_STATE | mask)) == 0;
}

bool ib_rc_adopt(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;
    struct ib_sq *sq = ib_own_sq(link);
    struct ibv_qp_attr attr = {.port_num = iface->device->port,
                               .qp_access_flags = ib_remote_access(iface)};

    if (!ib_sq_init(sq, iface, true))
        return false;
    link->sq = sq;
    sq->link = link;
    link->ours.qp_num = sq->qp->qp_num;
    /* Far from the last QP's, so that a late packet is not taken by one that reuses its number. */
    link->ours.psn = iface->next_psn & IB_PSN_MASK;
    iface->next_psn += 0x9e3779;
    return ib_qp_modify(sq->qp, &attr, IBV_QPS_INIT,
                        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

bool ib_rc_connect(struct ib_link *link, const struct ib_terms *theirs)
{
    const struct ib_iface *iface = link->iface;
    struct ib_sq *sq = link->sq;
    struct ibv_qp_attr attr = {.path_mtu = MIN(iface->self.port.mtu, link->peer.port.mtu),
                               .rq_psn = theirs->psn & IB_PSN_MASK,
                               .sq_psn = link->ours.psn,
                               .dest_qp_num = theirs->qp_num,
                               .ah_attr = ib_path_to(iface->device, &link->peer.port),
                               .max_rd_atomic = MIN(link->ours.reads, theirs->reads),
                               .max_dest_rd_atomic = link->ours.reads,
                               .min_rnr_timer = IB_RNR_TIMER,
                               .timeout = ib_ack_timeout(iface, link->same_host),
                               .retry_cnt = IB_RETRIES,
                               .rnr_retry = IB_RNR_FOR_EVER};
    const unsigned mtu = ib_mtu_bytes(attr.path_mtu);

    /* RoCE v2 takes its UDP port from this, and switches spread flows over their paths by that. */
    if (iface->self.port.roce)
        attr.ah_attr.grh.flow_label = (link->ours.psn ^ theirs->psn) & 0xfffff;
    sq->mtu_mask = mtu - 1;
    sq->mtu_shift = (uint32_t)__builtin_ctz(mtu);
    sq->record->path_mtu = (uint16_t)mtu;
    sq->record->next_psn = attr.sq_psn;
    if (!ib_qp_modify(sq->qp, &attr, IBV_QPS_RTR,
                      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ||
        !ib_qp_modify(sq->qp, &attr, IBV_QPS_RTS, IB_RTS_MASK))
        return false;
    ib_qp_set_state(sq->record, "RTS");
    return true;
}

void ib_rc_destroy(struct ib_link *link)
{
    ib_sq_cleanup(ib_own_sq(link));
    link->sq = &link->iface->no_queue;
}

void ib_rc_post(struct ib_link *link, const struct ib_wqe *wqe, enum ib_purpose purpose)
{
    ib_post(link, wqe, purpose, false);
}

bool ib_rc_send(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                size_t length)
{
    return ib_send(ib_link_of(base), type, word, data, length, false);
}

void ib_rc_commit(struct uct_link *base, unsigned type, uint64_t word, size_t length)
{
    struct ib_link *link = ib_link_of(base);

    ib_commit(link, type, word, link->iface->bounces->data + IB_WORD, length, false);
}

bool ib_rc_rma(struct uct_link *base, const struct uct_rma *rma)
{
    return ib_rma(ib_link_of(base), rma, false);
}
