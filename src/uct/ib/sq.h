/*
 * The send queue of every connected transport. Positions count blocks and run freely:
 *
 *     done <= rung <= next <= limit <= done + size
 *
 * A WQE stays in the ring until it has completed, which is all that replay needs.
 */
#ifndef UCT_IB_SQ_H
#define UCT_IB_SQ_H

#include "uct/ib/wqe.h"

#include <sys/queue.h>

enum {
    IB_SQ_BLOCKS = 256,
    IB_SIGNAL_INTERVAL = 32, /* blocks */
    IB_BURST = 16,           /* blocks behind one doorbell */
    IB_LARGE = 2048,         /* bytes; beside such a transfer a doorbell costs nothing */
    /* Blocks that all the queues of an iface may hold. Each might fail with a CQE of its own. */
    IB_SEND_BUDGET = 4096,
    IB_SEND_CQES = 2 * IB_SEND_BUDGET /* a stopped queue adds one for its last NOP */
};

/* What WQEs are counted as. */
enum ib_purpose {
    IB_FOR_SEND,
    IB_FOR_WRITE,
    IB_FOR_READ,
    IB_FOR_ATOMIC,
    IB_FOR_MMO,
    IB_FOR_NOP,
    IB_FOR_CREDIT,
    IB_FOR_PROBE,
    IB_PURPOSES
};

struct ib_qp_record {
    uint32_t next_psn; /* of the next WQE; runs freely, so read it with ib_sq_psn */
    uint16_t outstanding, path_mtu;
    union {
        struct {
            uint16_t unsignalled, available, hw_ci, sw_pi;
        };
        uint64_t positions;
    };
    uint64_t bytes, wqes[IB_PURPOSES];
    uint64_t blueflames, doorbells, completions, errors;
    uint32_t qp_num;
    char state[8];
};

/* Added to `positions`, it counts an unsignalled block. sw_pi is last, since it alone wraps. */
#define IB_ONE_MORE_BLOCK (UINT64_C(1) - (UINT64_C(1) << 16) + (UINT64_C(1) << 48))

/* What must happen when a WQE completes. Inline sends and puts need none. */
struct ib_op {
    STAILQ_ENTRY(ib_op) list;
    uint32_t end; /* the position after its WQE */
    struct uct_completion *completion;
    struct ib_bounce *bounce;
    void *result; /* where the bounce buffer's `length` bytes go */
    uint32_t length;
    bool borrows; /* the adapter touches the user's memory */
    bool is_flush;
};

struct ib_sq {
    char *ring;
    uint32_t byte_mask;
    uint32_t qp_field; /* as in a control segment, with no count of segments */
    uint32_t next, limit, rung, done;
    uint32_t last;      /* where the newest WQE starts, until it is rung */
    uint32_t signalled; /* the end of the newest WQE that will be reported */
    uint32_t epoch;     /* the iface's, at the last post */
    bool wants_signal;
    bool stopped; /* it takes no more work, and `done` stays at the first WQE that did not finish */
    bool faulted; /* a WQE has completed with an error */
    bool drained; /* stopped, and the adapter has let go of every WQE */
    uint32_t mtu_mask, mtu_shift;
    struct ib_qp_record *record;
    struct ib_iface *iface;
    /* Hands [rung, next) to the adapter. `lone` is for one small WQE that is not in a burst. */
    bool (*doorbell)(struct ib_sq *sq, bool lone);
    volatile uint32_t *doorbell_record;
    struct ucs_list held;     /* in the iface's list while WQEs wait for a doorbell */
    struct ucs_list advanced; /* likewise, while completions wait for their callbacks */
    STAILQ_HEAD(, ib_op) ops;
    struct ib_link *link; /* a DCI's changes, and may be NULL */
    struct ibv_qp *qp;
    uint32_t inline_lkey; /* for the ring, where that is registered */
    uint64_t *regions;    /* by block: the uct_rma.region of a put. NULL for a DCI */
    LIST_ENTRY(ib_sq) bucket;
};

UCS_INLINE void *ib_sq_at(const struct ib_sq *sq, uint32_t offset)
{
    return sq->ring + (offset & sq->byte_mask);
}

static inline uint32_t ib_sq_size(const struct ib_sq *sq)
{
    return (sq->byte_mask + 1) / IB_BLOCK;
}

static inline bool ib_sq_is_idle(const struct ib_sq *sq)
{
    return sq->done == sq->next && STAILQ_EMPTY(&sq->ops);
}

/* The PSNs that a message, read or atomic of `length` bytes, not 0, takes. */
UCS_INLINE uint32_t ib_sq_packets(const struct ib_sq *sq, uint32_t length)
{
    return (length + sq->mtu_mask) >> sq->mtu_shift;
}

/* The first PSN of the next WQE. Not for a DCI. */
static inline uint32_t ib_sq_psn(const struct ib_sq *sq)
{
    return sq->record->next_psn & IB_PSN_MASK;
}

/* The record of a QP; only `tracked` ones show a PSN. */
struct ib_qp_record *ib_qp_publish(const struct ibv_qp *qp, const void *parent, bool tracked);
void ib_qp_set_state(struct ib_qp_record *record, const char *state);

/* The caller has set qp, ring, byte_mask and the doorbell, and zeroed the rest. */
bool ib_sq_init(struct ib_sq *sq, struct ib_iface *iface, bool tracked);
/* Destroys the QP. Harmless after any part of the set-up. */
void ib_sq_cleanup(struct ib_sq *sq);
/* Shows a tracked queue's counters under `parent` from now on. */
void ib_sq_republish(struct ib_sq *sq, const void *parent);
/* Starts from position 0, as a QP does after a reset. */
void ib_sq_rewind(struct ib_sq *sq);
struct ib_sq *ib_sq_find(const struct ib_iface *iface, uint32_t qp_num);

/* Raises the limit, if the ring and the iface's budget have room for the longest WQE. */
bool ib_sq_extend(struct ib_sq *sq);
/* Gives back the part of the limit that is unused. */
void ib_sq_trim(struct ib_sq *sq);
bool ib_sq_ring(struct ib_sq *sq, bool lone);
/* Leaves the newest WQEs for the next poll to ring. */
bool ib_sq_hold(struct ib_sq *sq);
/* Sees to it that all that was posted will be reported. False if there is no room for that now. */
bool ib_sq_signal(struct ib_sq *sq);
/* Moves the QP to the error state; `drained` follows. */
void ib_sq_stop(struct ib_sq *sq);

/* These take a CQE for the WQE at `index`, and make no upcall. */
void ib_sq_completed(struct ib_sq *sq, uint16_t index);
void ib_sq_failed(struct ib_sq *sq, uint16_t index, enum ibv_wc_status status, unsigned syndrome,
                  unsigned vendor_syndrome);

/* Ends the oldest operation. */
void ib_sq_finish_op(struct ib_sq *sq, ucs_status_t status);
/* Ends the operations that have completed, and returns their number. */
unsigned ib_sq_retire(struct ib_sq *sq);
/* Ends all the operations. */
void ib_sq_abort(struct ib_sq *sq, ucs_status_t status);

/* Reads back the outstanding WQE at `position` of a tracked queue. */
void ib_sq_read(const struct ib_sq *sq, uint32_t position, struct ib_wqe *wqe);
uint32_t ib_wqe_packets(const struct ib_sq *sq, const struct ib_wqe *wqe);
/* The first PSN of the outstanding WQE at `position`. */
uint32_t ib_sq_psn_at(const struct ib_sq *sq, uint32_t position);

#endif
