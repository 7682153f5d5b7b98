/* Talking to the adapter through memory: doorbells, completions and receive buffers. */
#include "uct/ib/mlx5/mlx5.h"

#include "uct/ib/receive.h"

enum {
    ARM_SEQUENCE_SHIFT = 28,
    INDEX_MASK = 0xffffff
};

#if defined(__x86_64__)
#define TO_DEVICE ""
#define FROM_DEVICE ""
#define WRITE_COMBINING "sfence"
#elif defined(__aarch64__)
#define TO_DEVICE "dmb oshst"
#define FROM_DEVICE "dmb oshld"
#define WRITE_COMBINING "dsb st"
#endif

/* The adapter sees our earlier stores to memory before our later ones. */
UCS_INLINE void to_device_barrier(void)
{
    __asm__ volatile(TO_DEVICE ::: "memory");
}

/* Our earlier loads come before our later accesses. */
UCS_INLINE void from_device_barrier(void)
{
    __asm__ volatile(FROM_DEVICE ::: "memory");
}

/* Orders stores to a register, which the CPU would otherwise gather, hold back and reorder. */
UCS_INLINE void register_barrier(void)
{
    __asm__ volatile(WRITE_COMBINING ::: "memory");
}

typedef uint64_t segment __attribute__((vector_size(IB_SEGMENT), may_alias));

static void copy_to_register(const struct ib_sq *sq, volatile segment *target)
{
    for (uint32_t position = sq->rung; position != sq->next; position++, target += 4) {
        const segment *block = ib_sq_at(sq, position * IB_BLOCK);

        target[0] = block[0];
        target[1] = block[1];
        target[2] = block[2];
        target[3] = block[3];
    }
}

/*
 * BlueFlame saves the adapter a read by writing the WQE itself to the register. Two such copies
 * must never meet there, whereas 8-byte doorbells are atomic.
 */
void ib_mlx5_doorbell(struct ib_sq *base, bool lone)
{
    const struct ib_mlx5_sq *sq = ucs_container_of(base, struct ib_mlx5_sq, base);
    struct ib_mlx5_iface *iface = ib_mlx5_of(base->iface);
    void *target = sq->doorbell_register + iface->half;

    to_device_barrier();
    *base->doorbell_record = htobe32((uint16_t)base->next);
    register_barrier();
    if (lone && (base->next - base->rung) * IB_BLOCK <= sq->half_size && base->rung == base->last) {
        copy_to_register(base, target);
        base->record->blueflames++;
    } else {
        uint64_t start;

        memcpy(&start, ib_sq_at(base, base->last * IB_BLOCK), sizeof(start));
        *(volatile uint64_t *)target = start;
        base->record->doorbells++;
    }
    /* The next doorbell may come from another thread, on another CPU. */
    register_barrier();
    iface->half ^= sq->half_size;
    base->rung = base->next;
}

/* The adapter flips the owner bit on each lap. */
UCS_INLINE const struct mlx5_cqe64 *next_cqe(const struct ib_mlx5_cq *cq)
{
    const struct mlx5_cqe64 *cqe = &cq->entries[cq->index & (cq->size - 1)];
    const uint8_t owner = *(const volatile uint8_t *)&cqe->op_own & MLX5_CQE_OWNER_MASK;

    if (owner != !!(cq->index & cq->size))
        return NULL;
    from_device_barrier();
    return cqe;
}

UCS_INLINE void release_cqes(const struct ib_mlx5_cq *cq)
{
    from_device_barrier();
    cq->record[0] = htobe32(cq->index & INDEX_MASK);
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
    const struct mlx5_cqe64 *cqe;
    unsigned count = 0;

    for (; count < IB_POLL_BUDGET && (cqe = next_cqe(cq)); count++) {
        const struct mlx5_err_cqe error = *(const struct mlx5_err_cqe *)cqe;
        struct ib_sq *sq = ib_sq_find(base, qp_num_of(cqe));
        const uint16_t index = be16toh(cqe->wqe_counter);

        /* Before the budget returns, since that may be spent at once. */
        cq->index++;
        release_cqes(cq);
        if (sq && error.op_own >> 4 == MLX5_CQE_REQ)
            ib_sq_completed(sq, index);
        else if (sq)
            ib_sq_failed(sq, index, status_of(&error), error.syndrome, error.vendor_err_synd);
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

/* The adapter puts a payload of up to 32 bytes in the CQE itself. */
UCS_INLINE const char *payload_of(const struct ib_iface *iface, const struct mlx5_cqe64 *cqe,
                                  unsigned slot)
{
    return cqe->op_own & MLX5_INLINE_SCATTER_32 ? (const char *)cqe : iface->slots[slot].data;
}

static UCS_NOINLINE void receive_slowly(struct ib_iface *iface, const struct mlx5_cqe64 *cqe,
                                        unsigned slot)
{
    const unsigned opcode = cqe->op_own >> 4;

    if (opcode == MLX5_CQE_RESP_SEND_IMM)
        ib_receive_slowly(iface, slot, qp_num_of(cqe), cqe->imm_inval_pkey,
                          payload_of(iface, cqe, slot), be32toh(cqe->byte_cnt));
    else
        ib_receive_failed(iface, slot, qp_num_of(cqe),
                          opcode == MLX5_CQE_RESP_ERR ? status_of((const void *)cqe)
                                                      : IBV_WC_REM_INV_REQ_ERR);
}

UCS_INLINE unsigned receive(struct ib_mlx5_iface *iface, const struct mlx5_cqe64 *cqe)
{
    struct ib_iface *base = &iface->base;
    const uint32_t first = iface->receives.index;

    do {
        const unsigned slot = be16toh(cqe->wqe_counter);
        const uint32_t immediate = cqe->imm_inval_pkey, length = be32toh(cqe->byte_cnt);
        struct ib_link *link = ib_receiver_of(base, qp_num_of(cqe), immediate, length);

        /* The buffers of the last batch stand in for those of this one before it is handled. */
        if (iface->receives.index % IB_REPOST_BATCH == 0)
            publish_entries(iface);
        if (ucs_likely(link && cqe->op_own >> 4 == MLX5_CQE_RESP_SEND_IMM &&
                       ib_may_deliver(base))) {
            ib_deliver(base, link, immediate, payload_of(base, cqe, slot), length);
            link_entry(&iface->srq, slot);
        } else {
            receive_slowly(base, cqe, slot);
        }
    } while (++iface->receives.index % IB_POLL_BUDGET && (cqe = next_cqe(&iface->receives)));
    return iface->receives.index - first;
}

UCS_NOINLINE unsigned ib_mlx5_receive(struct ib_iface *base)
{
    const struct mlx5_cqe64 *cqe = next_cqe(&ib_mlx5_of(base)->receives);

    return cqe ? receive(ib_mlx5_of(base), cqe) : 0;
}

static UCS_NOINLINE unsigned poll_all(struct ib_mlx5_iface *iface, const struct mlx5_cqe64 *cqe)
{
    unsigned count = cqe ? receive(iface, cqe) : 0;

    if (next_cqe(&iface->sends))
        count += ib_mlx5_reap(&iface->base);
    return ib_iface_end_poll(&iface->base, count);
}

/* An empty poll saves no register. */
unsigned ib_mlx5_poll(struct uct_iface *base)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(ib_iface_of(base));
    const struct mlx5_cqe64 *cqe = next_cqe(&iface->receives);

    if (cqe || next_cqe(&iface->sends) || iface->base.busy || iface->base.parked)
        return poll_all(iface, cqe);
    iface->base.epoch++;
    return 0;
}

/* The request names our index, so the event comes at once if a CQE has slipped in. */
static bool arm(struct ib_mlx5_cq *cq)
{
    const uint32_t request = cq->events << ARM_SEQUENCE_SHIFT & 3U << ARM_SEQUENCE_SHIFT;

    if (next_cqe(cq))
        return false;
    if (cq->armed)
        return true;
    cq->armed = true;
    release_cqes(cq);
    cq->record[1] = htobe32(request | (cq->index & INDEX_MASK));
    register_barrier();
    *cq->arm_register = htobe64((uint64_t)(request | (cq->index & INDEX_MASK)) << 32 | cq->number);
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
