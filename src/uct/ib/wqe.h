/*
 * Work requests as a ConnectX reads them: 16-byte segments in 64-byte blocks, with big-endian
 * fields. rc_verbs queues its work in the same form, so this needs no header of libmlx5's.
 */
#ifndef UCT_IB_WQE_H
#define UCT_IB_WQE_H

#include "uct/ib/ib.h"

#include <endian.h>

enum {
    IB_SEGMENT = 16,
    IB_BLOCK = 64,
    IB_WQE_BLOCKS = 4, /* our longest */
    IB_VECTOR_MAX = 48,
    IB_INLINE_MAX = 168, /* payload that fits beside any address vector and header */
    IB_WQE_PIECES = 1 + UCT_PIECES,
    IB_SIGNALLED = 8 << 24 /* in `flags`, as it lies in memory */
};

#define IB_INLINE_SEGMENT UINT32_C(0x80000000)

enum ib_opcode {
    IB_OPCODE_NOP = 0x00,
    IB_OPCODE_WRITE = 0x08,
    IB_OPCODE_SEND = 0x0b, /* with immediate data */
    IB_OPCODE_READ = 0x10,
    IB_OPCODE_COMPARE_SWAP = 0x11,
    IB_OPCODE_FETCH_ADD = 0x12,
    IB_OPCODE_MMO = 0x2f
};

struct ib_control_segment {
    uint32_t index_opcode; /* modifier, 16 bits of block index, opcode */
    uint32_t qp_segments;  /* QP number, count of segments */
    uint32_t flags;
    uint32_t immediate;
};

struct ib_remote_segment {
    uint64_t address;
    uint32_t rkey, reserved;
};

struct ib_atomic_segment {
    uint64_t operand, compare;
};

struct ib_data_segment {
    uint32_t length, lkey;
    uint64_t address;
};

/* A work request in plain terms: what is posted, or what is read back from a queue. */
struct ib_wqe {
    enum ib_opcode opcode;
    uint32_t immediate;
    uint64_t remote_address;
    uint32_t rkey;
    uint64_t operand, compare;
    const void *header; /* posted inline, ahead of the pieces */
    uint32_t header_length;
    struct ibv_sge pieces[IB_WQE_PIECES];
    unsigned piece_count;

    /* Only when read back. Inline data then appears as pieces that point into the queue. */
    uint32_t length, blocks;
    bool signalled, all_inline;
};

static inline bool ib_is_atomic(enum ib_opcode opcode)
{
    return opcode == IB_OPCODE_FETCH_ADD || opcode == IB_OPCODE_COMPARE_SWAP;
}

static inline bool ib_is_one_sided(enum ib_opcode opcode)
{
    return opcode == IB_OPCODE_WRITE || opcode == IB_OPCODE_READ || ib_is_atomic(opcode);
}

static inline struct ib_data_segment ib_data_segment(struct ibv_sge piece)
{
    return (struct ib_data_segment){htobe32(piece.length), htobe32(piece.lkey),
                                    htobe64(piece.addr)};
}

#endif
