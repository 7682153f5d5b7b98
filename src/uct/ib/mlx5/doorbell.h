/* Ordering our stores with the adapter's, and the shortest way from a send to its doorbell. */
#ifndef UCT_IB_MLX5_DOORBELL_H
#define UCT_IB_MLX5_DOORBELL_H

#include "uct/ib/mlx5/mlx5.h"
#include "uct/ib/post.h"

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

typedef uint64_t ib_segment __attribute__((vector_size(IB_SEGMENT), may_alias));

UCS_INLINE void copy_block(volatile ib_segment *target, const ib_segment *block)
{
    target[0] = block[0];
    target[1] = block[1];
    target[2] = block[2];
    target[3] = block[3];
}

/* The adapter must find the WQEs in memory, and their count in the record, before it is rung. */
UCS_INLINE void begin_doorbell(struct ib_sq *sq, uint32_t next)
{
    sq->rung = next;
    to_device_barrier();
    *sq->doorbell_record = htobe32((uint16_t)next);
    register_barrier();
}

/* The next doorbell may come from another thread, on another CPU. */
UCS_INLINE void end_doorbell(struct ib_mlx5_iface *iface)
{
    register_barrier();
    iface->blueflame ^= iface->half_size;
}

UCS_INLINE bool ib_mlx5_can_send_word(const struct ib_link *link, size_t length, bool dc)
{
    return ucs_likely(length == IB_WORD && link->sent != link->send_limit &&
                      link->sq->next != link->sq->limit &&
                      (!dc || link->vector_size == IB_SEGMENT));
}

/*
 * The commonest message, of one word, fits a block and a packet. Whenever a signal is due the queue
 * is at its limit, so that is left to the longer way.
 */
UCS_INLINE bool ib_mlx5_send_word(struct ib_link *link, unsigned type, uint64_t word,
                                  const void *data, bool dc)
{
    struct ib_sq *sq = link->sq;
    struct ib_mlx5_iface *iface = ib_mlx5_of(link->iface);
    struct ib_qp_record *record = sq->record;
    const uint32_t header = IB_SEGMENT + (dc ? IB_SEGMENT : 0), position = sq->next;
    const uint32_t count = htobe32(IB_INLINE_SEGMENT | 2 * IB_WORD);
    char *wqe = ib_sq_at(sq, position * IB_BLOCK);

    link->sent++;
    ib_wqe_end(sq, (void *)wqe, IB_OPCODE_SEND, link->immediate | type,
               header + sizeof(count) + 2 * IB_WORD, IB_FOR_SEND, 2 * IB_WORD, !dc);
    if (dc)
        memcpy(wqe + IB_SEGMENT, link->vector, IB_SEGMENT);
    memcpy(wqe + header, &count, sizeof(count));
    memcpy(wqe + header + sizeof(count), &word, IB_WORD);
    memcpy(wqe + header + sizeof(count) + IB_WORD, data, IB_WORD);
    if (sq->epoch == iface->base.epoch || !iface->half_size) {
        sq->last = position;
        return ib_sq_submit(sq);
    }
    sq->epoch = iface->base.epoch;
    record->positions += IB_ONE_MORE_BLOCK;
    record->blueflames++;
    begin_doorbell(sq, position + 1);
    copy_block((ib_segment *)iface->blueflame, (const ib_segment *)wqe);
    end_doorbell(iface);
    return true;
}

#endif
