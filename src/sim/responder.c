/* The receiving half of a QP: sequence checks, receive queues and remote access. */
#include "sim/sim.h"

#include <netinet/ip.h>

enum {
    VENDOR_ABORTED = 0x99, /* with REMOTE_ABORTED_ERR: a send was cut off, the entry is free */
    SOLICITED = 2,         /* in op_own */
    AV_HAS_GRH = 1 << 30,
    CQE_HAS_GRH = 1 << 28, /* in flags_rqpn, as is the kind of a RoCE v2 packet */
    CQE_IPV6 = 1 << 24,
    CQE_IPV4 = 1 << 25,
    NEXT_HEADER_BTH = 0x1b
};

static bool read_record(struct object *owner, struct receive_queue *queue, uint32_t capacity)
{
    uint32_t record;

    if (!record_read(owner, queue->record, &record))
        return false;

    uint16_t waiting = record - queue->taken;

    if (waiting > capacity) {
        violation(owner, "receive queue overrun: %u entries are posted, and it holds %u", waiting,
                  capacity);
        queue->taken = record;
    }
    queue->posted = record;
    return queue->posted != queue->taken;
}

/* Takes the next receive WQE. An SRQ is a linked list, whose last entry is never posted. */
static bool claim(struct qp *qp, struct inbound *inbound)
{
    struct srq *srq = qp->srq;
    struct object *owner = srq ? &srq->object : &qp->object;
    struct receive_queue *queue = srq ? &srq->queue : &qp->rq;
    _Alignas(8) uint8_t entry[MAX_WQE_SIZE];

    if (queue->size == 0 || ((queue->posted == queue->taken || (srq && srq->limit)) &&
                             !read_record(owner, queue, queue->size - (srq != NULL))))
        return false;
    inbound->index = srq ? srq->head : queue->taken;
    if (!queue_dma(owner, DMA_READ, queue->ring + inbound->index % queue->size * queue->stride,
                   entry, queue->stride))
        return false;
    queue->taken++;
    inbound->owner = qp;
    inbound->count = 0;
    for (uint32_t at = srq ? SEGMENT : 0; at < queue->stride; at += SEGMENT) {
        struct data_segment segment = data_segment_at(entry + at);

        if (segment.key == MLX5_INVALID_LKEY)
            break;
        segment.length = segment.length ?: UINT64_C(1) << 31;
        inbound->scatter[inbound->count++] = segment;
    }
    if (!srq)
        return true;
    srq->head = be16toh(((struct mlx5_wqe_srq_next_seg *)entry)->next_wqe_index) % queue->size;
    if ((uint16_t)(queue->posted - queue->taken) < srq->limit) {
        srq->limit = 0;
        event_raise(owner, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    return true;
}

/* Gives up the claimed WQE, and returns the start of its CQE. */
static struct mlx5_cqe64 release(struct inbound *inbound, uint8_t opcode)
{
    const struct qp *qp = inbound->owner;

    inbound->owner = NULL;
    return (struct mlx5_cqe64){.srqn_uidx = htobe32(qp->user_index),
                               .sop_drop_qpn = htobe32(qp->object.number),
                               .wqe_counter = htobe16(inbound->index),
                               .op_own = opcode << 4};
}

static void complete_in_error(struct inbound *inbound, uint8_t syndrome, uint8_t vendor)
{
    struct cq *cq = inbound->owner->recv_cq;
    struct mlx5_cqe64 cqe = release(inbound, MLX5_CQE_RESP_ERR);

    cq_push_error(cq, &cqe, syndrome, vendor);
}

static void complete(struct inbound *inbound, const struct burst *burst, uint32_t flags,
                     size_t in_cqe)
{
    const struct wqe *wqe = burst->wqe;
    const struct qp *sender = burst->sender;
    struct cq *cq = inbound->owner->recv_cq;
    struct mlx5_cqe64 cqe = release(inbound, !wqe_is_send(wqe)        ? MLX5_CQE_RESP_WR_IMM
                                             : wqe_has_immediate(wqe) ? MLX5_CQE_RESP_SEND_IMM
                                                                      : MLX5_CQE_RESP_SEND);

    cqe.slid = htobe16(adapter_lid(sender->object.context->adapter));
    cqe.flags_rqpn = htobe32(flags | sender->object.number);
    cqe.imm_inval_pkey = wqe_has_immediate(wqe) ? wqe->immediate : 0;
    cqe.byte_cnt = htobe32(wqe->length + (sender->type == QP_UD ? GRH_SIZE : 0));
    cqe.op_own |= wqe->flags & MLX5_WQE_CTRL_SOLICITED ? SOLICITED : 0;
    cq_push(cq, &cqe, burst->data, in_cqe);
}

/* Ends a send that will never get its last packet. */
void responder_abort(struct inbound *inbound)
{
    if (inbound->owner && inbound->owner->srq)
        complete_in_error(inbound, MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR, VENDOR_ABORTED);
    else if (inbound->owner)
        complete_in_error(inbound, MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0);
}

void responder_flush(struct qp *qp)
{
    while (claim(qp, &qp->inbound))
        responder_abort(&qp->inbound);
}

/* Copies into the claimed WQE, or only checks if data is NULL. Returns a syndrome, or 0. */
static uint8_t scatter(const struct inbound *inbound, uint64_t offset, uint8_t *data,
                       uint64_t length)
{
    for (unsigned i = 0; i < inbound->count && length; i++) {
        struct data_segment segment = inbound->scatter[i];

        if (offset >= segment.length) {
            offset -= segment.length;
            continue;
        }
        segment.address += offset;
        segment.length = MIN(segment.length - offset, length);
        if (!key_access(inbound->owner, segment, IBV_ACCESS_LOCAL_WRITE, data))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        if (data)
            data += segment.length;
        length -= segment.length;
        offset = 0;
    }
    return length ? MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR : 0;
}

static bool is_last(const struct burst *burst)
{
    return burst->first + burst->count == burst->wqe->packets;
}

/* A refusal takes an RC QP down with the request. A DCT serves its other senders on. */
static int refuse(struct qp *qp, uint8_t syndrome)
{
    if (qp->object.context->dead)
        return RESPONSE_NONE;
    if (qp->type == QP_RC && qp->state != IBV_QPS_ERR) {
        event_raise(&qp->object, syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR
                                     ? IBV_EVENT_QP_ACCESS_ERR
                                     : IBV_EVENT_QP_REQ_ERR);
        qp_enter_error(qp);
    }
    return syndrome;
}

static int receive_send(struct qp *qp, struct inbound *inbound, const struct burst *burst)
{
    bool in_cqe = qp->scatter_to_cqe && burst->wqe->length <= qp->recv_cq->cqe_size / 2;

    if ((burst->first == 0) == (inbound->owner != NULL))
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    if (burst->first == 0 && !claim(qp, inbound))
        return RESPONSE_RNR;

    uint8_t syndrome = scatter(inbound, burst->offset, in_cqe ? NULL : burst->data, burst->length);

    if (syndrome) {
        complete_in_error(inbound, syndrome, 0);
        if (qp->type == QP_RC)
            qp_enter_error(qp);
        return refuse(qp, syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
                              ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                              : MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
    }
    if (is_last(burst))
        complete(inbound, burst, 0, in_cqe ? burst->length : 0);
    return RESPONSE_ACK;
}

/* The QP and the key must both allow the whole message, so that a refusal changes nothing. */
static bool may_access(const struct qp *qp, const struct wqe *wqe, unsigned right)
{
    bool has_resources =
        right == IBV_ACCESS_REMOTE_WRITE || qp->type == QP_DCT || qp->attr.max_dest_rd_atomic;

    return (qp->attr.qp_access_flags & right) && has_resources &&
           key_access(qp, wqe->remote, right, NULL);
}

static int receive_rdma(struct qp *qp, struct inbound *inbound, const struct burst *burst)
{
    const struct wqe *wqe = burst->wqe;
    unsigned right = wqe_has_response(wqe) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    struct data_segment part = {wqe->remote.key, wqe->remote.address + burst->offset,
                                burst->length};

    if (!may_access(qp, wqe, right) || !key_access(qp, part, right, burst->data))
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    if (!wqe_has_immediate(wqe) || !is_last(burst))
        return RESPONSE_ACK;
    if (!claim(qp, inbound))
        return RESPONSE_RNR;
    complete(inbound, burst, 0, 0);
    return RESPONSE_ACK;
}

/* Operands travel in network order. Memory and the result are in the host's. */
static int receive_atomic(struct qp *qp, const struct burst *burst)
{
    struct wqe *wqe = burst->wqe;
    uint64_t value = be64toh(wqe->atomic->swap_add);

    if (wqe->remote.address % sizeof(value) != 0)
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    if (!may_access(qp, wqe, IBV_ACCESS_REMOTE_ATOMIC) ||
        !key_access(qp, wqe->remote, 0, &wqe->result))
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    if (wqe->opcode == MLX5_OPCODE_ATOMIC_FA)
        value += wqe->result;
    if ((wqe->opcode == MLX5_OPCODE_ATOMIC_FA || wqe->result == be64toh(wqe->atomic->compare)) &&
        !key_access(qp, wqe->remote, IBV_ACCESS_REMOTE_ATOMIC, &value))
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    wqe->executed = true;
    memcpy(burst->data, &wqe->result, sizeof(wqe->result));
    return RESPONSE_ACK;
}

/* A read is done again, an atomic's result is repeated, and the rest is only acknowledged. */
static int receive_duplicate(struct qp *qp, struct inbound *inbound, const struct burst *burst)
{
    const struct wqe *wqe = burst->wqe;

    if (!wqe->atomic)
        return wqe_has_response(wqe) ? receive_rdma(qp, inbound, burst) : RESPONSE_ACK;
    memcpy(burst->data, &wqe->result, sizeof(wqe->result));
    return wqe->executed ? RESPONSE_ACK : RESPONSE_NONE;
}

/* Hardware notices unequal MTUs only when a packet has the wrong size. */
static bool packets_fit(const struct qp *qp, const struct burst *burst)
{
    struct qp *sender = burst->sender;
    uint32_t ours = qp_mtu(qp), theirs = qp_mtu(sender), length = burst->wqe->length;
    bool fit = qp->type == QP_DCT ? MIN(theirs, length) <= ours
                                  : ours == theirs || length <= MIN(ours, theirs);

    if ((qp->type == QP_RC ? ours != theirs : !fit) && !sender->mtu_reported) {
        sender->mtu_reported = true;
        violation(&sender->object, "its path MTU is %u, but that of its peer %#x is %u", theirs,
                  qp->object.number, ours);
    }
    return fit;
}

int responder_receive(struct qp *qp, struct inbound *inbound, const struct burst *sent)
{
    struct burst burst = *sent;
    const struct wqe *wqe = burst.wqe;
    uint32_t psn = (wqe->psn + burst.first) & PSN_MASK;

    if (qp->type == QP_DCT && be64toh(wqe->av->key.dc_key) != qp->dc_key)
        return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    if (!packets_fit(qp, &burst))
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);

    uint32_t seen = (inbound->psn - psn) & PSN_MASK;

    if (seen > PSN_MASK / 2)
        return RESPONSE_NONE;
    if (seen >= (wqe_has_response(wqe) ? 1 : burst.count))
        return receive_duplicate(qp, inbound, &burst);

    /* A repeated burst may go further than the first attempt did. */
    uint32_t skipped = seen * qp_mtu(burst.sender);

    burst.first += seen;
    burst.count -= seen;
    burst.offset += skipped;
    burst.length -= skipped;
    burst.data += skipped;

    int response = wqe_is_send(wqe) ? receive_send(qp, inbound, &burst)
                   : wqe->atomic    ? receive_atomic(qp, &burst)
                                    : receive_rdma(qp, inbound, &burst);

    /* A read is one request, which takes the PSNs of all its responses. */
    if (response == RESPONSE_ACK)
        inbound->psn =
            (wqe->psn + (wqe_has_response(wqe) ? wqe->packets : burst.first + burst.count)) &
            PSN_MASK;
    return qp->object.context->dead ? RESPONSE_NONE : response;
}

static uint16_t checksum(const void *header)
{
    uint16_t words[sizeof(struct iphdr) / 2];
    uint32_t sum = 0;

    memcpy(words, header, sizeof(words));
    for (size_t i = 0; i < COUNT_OF(words); i++)
        sum += words[i];
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

/* An IPv6-style header, or an IPv4 header in the last twenty bytes. Returns the CQE's flags. */
static uint32_t build_grh(uint8_t grh[GRH_SIZE], const struct burst *burst)
{
    const struct mlx5_wqe_av *av = burst->wqe->av;
    unsigned index = be32toh(av->grh_gid_fl) >> 20 & 0xff;
    union ibv_gid source = adapter_gid(burst->sender->object.context->adapter, index);

    if (sim_options.roce && index == 3) {
        struct iphdr header = {.version = 4,
                               .ihl = sizeof(header) / 4,
                               .tos = av->tclass,
                               .tot_len = htobe16(burst->length + sizeof(header)),
                               .ttl = av->hop_limit,
                               .protocol = IPPROTO_UDP};

        memcpy(&header.saddr, source.raw + 12, sizeof(header.saddr));
        memcpy(&header.daddr, av->rgid + 12, sizeof(header.daddr));
        header.check = checksum(&header);
        memcpy(grh + GRH_SIZE - sizeof(header), &header, sizeof(header));
        return CQE_HAS_GRH | CQE_IPV4;
    }

    struct ibv_grh header = {.version_tclass_flow = htobe32(6U << 28 | av->tclass << 20),
                             .paylen = htobe16(burst->length),
                             .next_hdr = index % 2 ? IPPROTO_UDP : NEXT_HEADER_BTH,
                             .hop_limit = av->hop_limit,
                             .sgid = source};

    memcpy(header.dgid.raw, av->rgid, sizeof(header.dgid));
    memcpy(grh, &header, sizeof(header));
    return CQE_HAS_GRH | (index % 2 ? CQE_IPV6 : 0);
}

void responder_receive_datagram(struct qp *qp, const struct burst *burst)
{
    const struct mlx5_wqe_av *av = burst->wqe->av;
    uint32_t qkey = be32toh(av->key.qkey.qkey);
    bool global =
        sim_options.roce || (burst->wqe->extended_av && (be32toh(av->grh_gid_fl) & AV_HAS_GRH));
    uint8_t grh[GRH_SIZE] = {0};

    /* The top bit asks for the sending QP's own key. */
    if ((qkey >> 31 ? burst->sender->attr.qkey : qkey) != qp->attr.qkey ||
        burst->length > qp_mtu(qp) || !claim(qp, &qp->inbound)) {
        fabric.counters[COUNT_DROPS]++;
        trace(&qp->object, "drops a datagram: wrong Q_Key, too long, or no receive is posted");
        return;
    }

    uint32_t flags = global ? build_grh(grh, burst) : 0;
    uint8_t syndrome = scatter(&qp->inbound, 0, global ? grh : NULL, GRH_SIZE)
                           ?: scatter(&qp->inbound, GRH_SIZE, burst->data, burst->length);

    if (syndrome) {
        complete_in_error(&qp->inbound, syndrome, 0);
        qp_enter_error(qp);
    } else {
        complete(&qp->inbound, burst, flags, 0);
    }
}
