/* Reads send WQEs from their ring, decodes them and checks their form. */
#include "sim/sim.h"

#include <inttypes.h>

enum {
    MMO_DMA = 1, /* the opcode's modifier */
    SHORT_AV_SIZE = 16,
    INLINE_HEADER = sizeof(struct mlx5_wqe_inl_data_seg)
};

const char *wqe_name(uint8_t opcode)
{
    static const char *const names[UINT8_MAX + 1] = {
        [MLX5_OPCODE_NOP] = "NOP",
        [MLX5_OPCODE_RDMA_WRITE] = "WRITE",
        [MLX5_OPCODE_RDMA_WRITE_IMM] = "WRITE_IMM",
        [MLX5_OPCODE_SEND] = "SEND",
        [MLX5_OPCODE_SEND_IMM] = "SEND_IMM",
        [MLX5_OPCODE_RDMA_READ] = "READ",
        [MLX5_OPCODE_ATOMIC_CS] = "COMPARE_SWAP",
        [MLX5_OPCODE_ATOMIC_FA] = "FETCH_ADD",
        [MLX5_OPCODE_MMO] = "MMO",
    };

    return names[opcode];
}

bool wqe_is_send(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_SEND || wqe->opcode == MLX5_OPCODE_SEND_IMM;
}

bool wqe_has_immediate(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_SEND_IMM || wqe->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
}

static bool is_atomic(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_ATOMIC_CS || wqe->opcode == MLX5_OPCODE_ATOMIC_FA;
}

bool wqe_has_response(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_RDMA_READ || is_atomic(wqe);
}

/* Decodes the data segment at *at and steps over it. Returns its bytes if they are inline. */
static const uint8_t *next_segment(const uint8_t **at, struct data_segment *segment)
{
    const uint8_t *start = *at;

    *segment = data_segment_at(start);
    if (!(segment->length & MLX5_INLINE_SEG)) {
        *at += SEGMENT;
        return NULL;
    }
    segment->length &= ~MLX5_INLINE_SEG;
    *at += MIN(roundup(INLINE_HEADER + segment->length, SEGMENT), MAX_WQE_SIZE);
    return start + INLINE_HEADER;
}

/* Gathers part of the message, or scatters part of a response. Only checks if buffer is NULL. */
bool wqe_copy(const struct qp *qp, const struct wqe *wqe, uint64_t offset, uint8_t *buffer,
              uint64_t length)
{
    unsigned rights = wqe_has_response(wqe) ? IBV_ACCESS_LOCAL_WRITE : 0;

    for (const uint8_t *at = wqe->data; length;) {
        struct data_segment segment;
        const uint8_t *bytes = next_segment(&at, &segment);

        if (offset >= segment.length) {
            offset -= segment.length;
            continue;
        }
        segment.address += offset;
        segment.length = MIN(segment.length - offset, length);
        if (!bytes && !key_access(qp, segment, rights, buffer))
            return false;
        if (bytes && buffer)
            memcpy(buffer, bytes + offset, segment.length);
        if (buffer)
            buffer += segment.length;
        length -= segment.length;
        offset = 0;
    }
    return true;
}

/* The decoders return what is wrong, or NULL. */

static const char *decode_data(struct wqe *wqe)
{
    const uint8_t *end = wqe->raw + wqe->size;
    uint64_t length = 0;

    for (const uint8_t *at = wqe->data; at < end;) {
        struct data_segment segment;
        const uint8_t *bytes = next_segment(&at, &segment);

        if (at > end)
            return "its inline data runs past its end";
        if (bytes && segment.length && wqe_has_response(wqe))
            return "a response cannot be scattered to inline data";
        if (!bytes && segment.length == 0)
            return "a data segment has a byte count of 0, which means 2 GiB";
        length += segment.length;
    }
    if (length > MAX_MESSAGE)
        return "it is longer than the largest message";
    if (wqe->atomic && length != sizeof(uint64_t))
        return "an atomic needs 8 bytes for its result";
    wqe->remote.length = wqe->length = length;
    return NULL;
}

/* Control, metadata, source and destination. */
static const char *decode_mmo(const struct qp *qp, struct wqe *wqe)
{
    if (!qp->mmo)
        return "MMO was not enabled on this QP";
    if (wqe->raw[0] != MMO_DMA || wqe->size != 4 * SEGMENT)
        return "an MMO WQE has modifier 1 and four segments";

    struct data_segment metadata = data_segment_at(wqe->raw + SEGMENT);
    struct data_segment source = data_segment_at(wqe->raw + 2 * SEGMENT);

    wqe->remote = data_segment_at(wqe->raw + 3 * SEGMENT);
    if (metadata.length != 0 || metadata.address % BLOCK != 0)
        return "its metadata needs a zero word and a scratch area aligned to 64 bytes";
    if (source.length != wqe->remote.length || source.length - 1 >= 1U << LOG_MAX_MMO)
        return "its source and destination need one length, from 1 byte to 2 MiB";
    wqe->data = wqe->raw + 2 * SEGMENT;
    wqe->length = source.length;
    return NULL;
}

static const char *decode(const struct qp *qp, struct wqe *wqe)
{
    const struct mlx5_wqe_ctrl_seg *control = (const void *)wqe->raw;
    const uint8_t *at = wqe->raw + SEGMENT;

    if ((uint16_t)(be32toh(control->opmod_idx_opcode) >> 8) != wqe->index)
        return "its index is not its place in the queue";
    if (be32toh(control->qpn_ds) >> 8 != qp->object.number)
        return "it names another QP";
    if (wqe->opcode == MLX5_OPCODE_MMO)
        return decode_mmo(qp, wqe);
    if (!wqe_name(wqe->opcode) || wqe->raw[0] != 0)
        return "its opcode or modifier is unknown";
    if (wqe->opcode == MLX5_OPCODE_NOP)
        return NULL;
    if (qp->type == QP_UD && !wqe_is_send(wqe))
        return "a UD QP can only send";

    if (qp->type != QP_RC) {
        wqe->av = (const void *)at;
        wqe->extended_av = be32toh(wqe->av->dqp_dct) & MLX5_EXTENDED_UD_AV;
        at += wqe->extended_av ? sizeof(*wqe->av) : SHORT_AV_SIZE;
        if (sim_options.roce && !wqe->extended_av)
            return "RoCE needs the extended address vector";
    }

    const struct mlx5_wqe_raddr_seg *remote = wqe_is_send(wqe) ? NULL : (const void *)at;

    at += remote ? SEGMENT : 0;
    wqe->atomic = is_atomic(wqe) ? (const void *)at : NULL;
    wqe->data = at + (wqe->atomic ? SEGMENT : 0);
    if (wqe->data > wqe->raw + wqe->size)
        return "it has too few segments for its opcode";
    if (remote)
        wqe->remote =
            (struct data_segment){.key = be32toh(remote->rkey), .address = be64toh(remote->raddr)};
    return decode_data(wqe);
}

/* Queues the WQE at the start of `blocks`, of which `available` were posted. */
static struct wqe *append(struct qp *qp, const uint8_t *blocks, uint32_t available)
{
    const struct mlx5_wqe_ctrl_seg *control = (const void *)blocks;
    uint32_t size = (be32toh(control->qpn_ds) & 0x3f) * SEGMENT;
    bool fits = size != 0 && size <= MIN(MAX_WQE_SIZE, available * BLOCK);
    uint32_t count = fits ? howmany(size, BLOCK) : 1;
    struct wqe *wqe = sim_allocate(sizeof(*wqe) + count * BLOCK);

    memcpy(wqe->raw, blocks, count * BLOCK);
    wqe->index = qp->fetched;
    wqe->blocks = count;
    wqe->size = fits ? size : BLOCK;
    wqe->opcode = be32toh(control->opmod_idx_opcode) & 0xff;
    wqe->flags = control->fm_ce_se;
    wqe->immediate = control->imm;

    const char *defect = fits ? decode(qp, wqe) : "its size is 0, or more than was posted";

    if (defect) {
        /* A failed queue executes nothing, and what follows a bad size is noise. */
        if (qp->state == IBV_QPS_RTS)
            violation(&qp->object, "WQE %u (opcode %#x) is malformed: %s", wqe->index, wqe->opcode,
                      defect);
        wqe->syndrome = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    } else if (wqe->opcode != MLX5_OPCODE_NOP && wqe->opcode != MLX5_OPCODE_MMO) {
        wqe->packets = MAX(howmany(wqe->length, qp_mtu(qp)), 1);
    }
    wqe->psn = qp->next_psn;
    trace(&qp->object,
          "WQE %u: %s %u bytes, PSN %#x + %u, flags %#x, remote key %#x address %#" PRIx64,
          wqe->index, wqe_name(wqe->opcode) ?: "?", wqe->length, wqe->psn, wqe->packets, wqe->flags,
          wqe->remote.key, wqe->remote.address);
    if (qp->state == IBV_QPS_RTS) {
        qp->next_psn = (qp->next_psn + wqe->packets) & PSN_MASK;
        qp->cursor = qp->cursor ?: wqe;
    }
    qp->fetched += count;
    STAILQ_INSERT_TAIL(&qp->wqes, wqe, link);
    fabric.counters[COUNT_WQES]++;
    return wqe;
}

/* Queues all WQEs up to the doorbell record. Returns the first, or NULL. */
struct wqe *wqe_fetch(struct qp *qp, uint16_t record)
{
    static _Alignas(8) uint8_t blocks[MAX_QUEUE * BLOCK];
    uint32_t count = (uint16_t)(record - qp->fetched);
    uint32_t in_use = (uint16_t)(qp->fetched - qp->freed) + count;

    qp->unrung_audits = 0;
    if (in_use > qp->sq_size) {
        violation(&qp->object, "send queue overrun: %u blocks are posted on a queue of %u", in_use,
                  qp->sq_size);
        event_raise(&qp->object, IBV_EVENT_QP_FATAL);
        qp_enter_error(qp);
        requester_forget(qp);
        qp->fetched = qp->freed = record;
        return NULL;
    }

    uint32_t start = qp->fetched % qp->sq_size, before_wrap = MIN(count, qp->sq_size - start);
    struct wqe *first = NULL;

    if (!queue_dma(&qp->object, DMA_READ, qp->sq_ring + start * BLOCK, blocks,
                   before_wrap * BLOCK) ||
        (count > before_wrap &&
         !queue_dma(&qp->object, DMA_READ, qp->sq_ring, blocks + before_wrap * BLOCK,
                    (count - before_wrap) * BLOCK)))
        return NULL;
    for (uint32_t at = 0; at < count;) {
        struct wqe *wqe = append(qp, blocks + at * BLOCK, count - at);

        first = first ?: wqe;
        at += wqe->blocks;
    }
    requester_schedule(qp);
    return first;
}
