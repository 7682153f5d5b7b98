/* Talking to the adapter through memory: doorbells, completions and receive buffers. */
#include "uct/ib/mlx5/doorbell.h"

#include "uct/ib/receive.h"

enum {
    ARM_SEQUENCE_SHIFT = 28,
    INDEX_MASK = 0xffffff
};

/*
 * BlueFlame saves the adapter a read by writing the WQE itself to the register. Two such copies
 * must never meet there, whereas 8-byte doorbells are atomic.
 */
bool ib_mlx5_doorbell(struct ib_sq *base, bool lone)
{
    const struct ib_mlx5_sq *sq = ucs_container_of(base, struct ib_mlx5_sq, base);
    struct ib_mlx5_iface *iface = ib_mlx5_of(base->iface);
    const uint32_t first = base->rung, size = (base->next - first) * IB_BLOCK;
    char *target = iface->half_size ? (char *)iface->blueflame : sq->doorbell_register;

    begin_doorbell(base, base->next);
    if (lone && size <= iface->half_size && first == base->last) {
        for (uint32_t offset = 0; offset < size; offset += IB_BLOCK)
            copy_block((ib_segment *)(target + offset), ib_sq_at(base, first * IB_BLOCK + offset));
        base->record->blueflames++;
    } else {
        uint64_t start;

        memcpy(&start, ib_sq_at(base, base->last * IB_BLOCK), sizeof(start));
        *(volatile uint64_t *)target = start;
        base->record->doorbells++;
    }
    end_doorbell(iface);
    return true;
}

/* How the next entry's last byte differs from a small message's. The adapter writes it last. */
UCS_INLINE uint8_t peek(const struct ib_mlx5_cq *cq)
{
    const uint8_t difference = *(const volatile uint8_t *)&cq->next->op_own ^ cq->expected;

    from_device_barrier();
    return difference;
}

UCS_INLINE bool is_empty(const struct ib_mlx5_cq *cq)
{
    return peek(cq) & MLX5_CQE_OWNER_MASK;
}

static uint32_t index_of(const struct ib_mlx5_cq *cq)
{
    return (cq->laps * cq->size + (uint32_t)(cq->next - cq->entries)) & INDEX_MASK;
}

/* The adapter flips the owner bit on each lap. */
UCS_INLINE void wrap(struct ib_mlx5_cq *cq)
{
    if (cq->next != cq->entries + cq->size)
        return;
    cq->next = cq->entries;
    cq->laps++;
    cq->expected ^= MLX5_CQE_OWNER_MASK;
}

UCS_INLINE void release_cqes(const struct ib_mlx5_cq *cq)
{
    from_device_barrier();
    cq->record[0] = htobe32(index_of(cq));
}

UCS_INLINE uint32_t qp_num_of(const struct mlx5_cqe64 *cqe)
{
    return be32toh(cqe->sop_drop_qpn) & INDEX_MASK;
}

static enum ibv_wc_status status_of(const struct mlx5_err_cqe *cqe)
{
    static const uint8_t statuses[] = {
        [MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR] = IBV_WC_LOC_LEN_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR] = IBV_WC_LOC_QP_OP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_PROT_ERR] = IBV_WC_LOC_PROT_ERR,
        [MLX5_CQE_SYNDROME_WR_FLUSH_ERR] = IBV_WC_WR_FLUSH_ERR,
        [MLX5_CQE_SYNDROME_BAD_RESP_ERR] = IBV_WC_BAD_RESP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR] = IBV_WC_LOC_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR] = IBV_WC_REM_INV_REQ_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR] = IBV_WC_REM_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_OP_ERR] = IBV_WC_REM_OP_ERR,
        [MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR] = IBV_WC_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR] = IBV_WC_RNR_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR] = IBV_WC_REM_ABORT_ERR};

    return cqe->syndrome < ucs_count_of(statuses) && statuses[cqe->syndrome]
               ? statuses[cqe->syndrome]
               : IBV_WC_GENERAL_ERR;
}

UCS_NOINLINE unsigned ib_mlx5_reap(struct ib_iface *base)
{
    struct ib_mlx5_cq *cq = &ib_mlx5_of(base)->sends;
    unsigned count = 0;

    for (; count < IB_POLL_BUDGET && !is_empty(cq); count++) {
        const struct mlx5_cqe64 *cqe = cq->next++;
        const struct mlx5_err_cqe *error = (const void *)cqe;
        struct ib_sq *sq = ib_sq_find(base, qp_num_of(cqe));

        if (sq && cqe->op_own >> 4 == MLX5_CQE_REQ)
            ib_sq_completed(sq, be16toh(cqe->wqe_counter));
        else if (sq)
            ib_sq_failed(sq, be16toh(cqe->wqe_counter), status_of(error), error->syndrome,
                         error->vendor_err_synd);
        wrap(cq);
        release_cqes(cq);
    }
    return count;
}

/* Messages finish out of order, so an entry goes back wherever the list now ends. */
UCS_INLINE void link_entry(struct ib_mlx5_srq *srq, unsigned slot)
{
    srq->tail->next.next_wqe_index = htobe16((uint16_t)slot);
    srq->tail = &srq->entries[slot];
    srq->linked++;
}

/* The CQ is told first: it has room for a CQE of every entry, and no more. */
UCS_INLINE void publish_entries(const struct ib_mlx5_iface *iface)
{
    release_cqes(&iface->receives);
    to_device_barrier();
    *iface->srq.record = htobe32(iface->srq.linked);
}

void ib_mlx5_repost(struct ib_iface *base, unsigned slot, bool flush)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(base);
    struct ib_mlx5_srq *srq = &iface->srq;
    const struct ib_slot *buffer = &base->slots[slot];

    srq->entries[slot].buffer =
        ib_data_segment((struct ibv_sge){(uintptr_t)buffer->data, IB_BUFFER_SIZE, buffer->lkey});
    if (srq->tail)
        link_entry(srq, slot);
    else
        srq->tail = &srq->entries[slot];
    if (flush)
        publish_entries(iface);
}

static UCS_NOINLINE void receive_slowly(struct ib_iface *iface, const struct mlx5_cqe64 *cqe)
{
    const unsigned opcode = cqe->op_own >> 4, slot = be16toh(cqe->wqe_counter);
    const bool is_inside = cqe->op_own & MLX5_INLINE_SCATTER_32;

    if (opcode == MLX5_CQE_RESP_SEND_IMM)
        ib_receive(iface, slot, qp_num_of(cqe), cqe->imm_inval_pkey,
                   is_inside ? (const char *)cqe : iface->slots[slot].data, be32toh(cqe->byte_cnt));
    else
        ib_receive_failed(iface, slot, qp_num_of(cqe),
                          opcode == MLX5_CQE_RESP_ERR ? status_of((const void *)cqe)
                                                      : IBV_WC_REM_INV_REQ_ERR);
}

/* The slot is linked before its message is handled, but the adapter only hears of that later. */
UCS_INLINE void receive(struct ib_mlx5_iface *iface, const struct mlx5_cqe64 *cqe, bool is_inside)
{
    struct ib_iface *base = &iface->base;
    const uint32_t immediate = cqe->imm_inval_pkey, length = be32toh(cqe->byte_cnt) - IB_WORD;
    const unsigned slot = be16toh(cqe->wqe_counter);
    struct ib_link *link = base->links[immediate >> IB_ID_SHIFT & base->link_mask];

    if (ucs_unlikely(!link || (immediate ^ link->own_immediate) >= UCT_TYPES ||
                     (le32toh(cqe->sop_drop_qpn) ^ link->own_qp_field) > UINT8_MAX ||
                     length > IB_MESSAGE_MAX || link->until_grant == 1))
        return receive_slowly(base, cqe);
    link->until_grant--;
    link_entry(&iface->srq, slot);
    ib_deliver(base, link, immediate, is_inside ? (const char *)cqe : base->slots[slot].data,
               length);
}

/* The ring starts on a page, so an entry's address tells where it is in a run of `count`. */
UCS_INLINE bool starts_run(const struct mlx5_cqe64 *cqe, size_t count)
{
    return (uintptr_t)cqe % (count * sizeof(*cqe)) == 0;
}

/* Each batch of buffers goes back before the next batch of messages is handled. */
static UCS_NOINLINE bool end_batch(struct ib_mlx5_iface *iface)
{
    wrap(&iface->receives);
    publish_entries(iface);
    return !starts_run(iface->receives.next, IB_POLL_BUDGET);
}

/* False when a poll has done its share. */
UCS_INLINE bool step(struct ib_mlx5_iface *iface)
{
    return ucs_likely(!starts_run(++iface->receives.next, IB_REPOST_BATCH)) || end_batch(iface);
}

unsigned ib_mlx5_receive(struct ib_iface *base)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(base);
    unsigned count = 0;

    for (; count < IB_POLL_BUDGET && !is_empty(&iface->receives); count++, step(iface))
        receive_slowly(base, iface->receives.next);
    return count;
}

static UCS_NOINLINE unsigned poll_all(struct ib_iface *base)
{
    const unsigned received = ib_may_deliver(base) ? 0 : ib_mlx5_receive(base);

    return ib_iface_end_poll(base, received + ib_mlx5_reap(base));
}

/* True if it is done, and needs no poll_all. */
UCS_INLINE bool end_poll(struct ib_mlx5_iface *iface)
{
    if (ucs_unlikely(!is_empty(&iface->sends) || iface->base.busy))
        return false;
    iface->base.epoch++;
    return true;
}

/* The adapter puts a payload of up to 32 bytes in the CQE itself. */
static UCS_NOINLINE unsigned poll_messages(struct ib_mlx5_iface *iface, uint8_t difference)
{
    do {
        const struct mlx5_cqe64 *cqe = iface->receives.next;

        if (ucs_likely(difference == 0))
            receive(iface, cqe, true);
        else if (difference == MLX5_INLINE_SCATTER_32)
            receive(iface, cqe, false);
        else
            receive_slowly(&iface->base, cqe);
    } while (step(iface) && !((difference = peek(&iface->receives)) & MLX5_CQE_OWNER_MASK));
    return end_poll(iface) ? 1 : 1 + poll_all(&iface->base);
}

/* An empty poll saves no register. */
unsigned ib_mlx5_poll(struct uct_iface *base)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(ib_iface_of(base));
    const uint8_t difference = peek(&iface->receives);

    if (ucs_unlikely(!ib_may_deliver(&iface->base)))
        return poll_all(&iface->base);
    if (!(difference & MLX5_CQE_OWNER_MASK))
        return poll_messages(iface, difference);
    return end_poll(iface) ? 0 : poll_all(&iface->base);
}

/* The request names our index, so the event comes at once if a CQE has slipped in. */
static bool arm(struct ib_mlx5_cq *cq)
{
    const uint32_t request = (cq->events % 4) << ARM_SEQUENCE_SHIFT | index_of(cq);

    if (!is_empty(cq))
        return false;
    if (cq->armed)
        return true;
    cq->armed = true;
    release_cqes(cq);
    cq->record[1] = htobe32(request);
    register_barrier();
    *cq->arm_register = htobe64((uint64_t)request << 32 | cq->number);
    register_barrier();
    return true;
}

bool ib_mlx5_arm(struct ib_iface *base)
{
    return arm(&ib_mlx5_of(base)->receives) && arm(&ib_mlx5_of(base)->sends);
}

void ib_mlx5_disarmed(struct ib_iface *base, struct ibv_cq *cq)
{
    struct ib_mlx5_cq *ours = cq->cq_context;

    (void)base;
    ours->armed = false;
    ours->events++;
}
