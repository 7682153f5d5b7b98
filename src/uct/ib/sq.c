#include "uct/ib/link.h"

#include <stdlib.h>

#define FIELD(member, name, type) UCS_FIELD(struct ib_qp_record, member, name, type)

static const struct ucs_field fields[] = {
    FIELD(next_psn, "next_wqe_psn", PSN), /* first, so that it can be left out */
    FIELD(qp_num, "qp_num", HEX),
    FIELD(state, "state", TEXT),
    FIELD(path_mtu, "path_mtu", NUMBER),
    FIELD(sw_pi, "sw_pi", NUMBER),
    FIELD(hw_ci, "hw_ci", NUMBER),
    FIELD(outstanding, "outstanding", NUMBER),
    FIELD(available, "available", NUMBER),
    FIELD(unsignalled, "unsignaled", NUMBER),
    FIELD(wqes[IB_FOR_SEND], "wqes/send", NUMBER),
    FIELD(wqes[IB_FOR_WRITE], "wqes/write", NUMBER),
    FIELD(wqes[IB_FOR_READ], "wqes/read", NUMBER),
    FIELD(wqes[IB_FOR_ATOMIC], "wqes/atomic", NUMBER),
    FIELD(wqes[IB_FOR_MMO], "wqes/mmo", NUMBER),
    FIELD(wqes[IB_FOR_NOP], "wqes/nop", NUMBER),
    FIELD(wqes[IB_FOR_CREDIT], "wqes/credit", NUMBER),
    FIELD(wqes[IB_FOR_PROBE], "wqes/probe", NUMBER),
    FIELD(bytes, "bytes", NUMBER),
    FIELD(completions, "completions", NUMBER),
    FIELD(errors, "errors", NUMBER),
    FIELD(blueflames, "doorbells/blueflame", NUMBER),
    FIELD(doorbells, "doorbells/plain", NUMBER),
    {NULL}};

struct ib_qp_record *ib_qp_publish(const struct ibv_qp *qp, const void *parent, bool tracked)
{
    static const struct ucs_schema schemas[] = {{"qp", sizeof(struct ib_qp_record), fields + 1},
                                                {"qp", sizeof(struct ib_qp_record), fields}};
    struct ib_qp_record *record = ucs_publish(&schemas[tracked], parent, "0x%x", qp->qp_num);

    if (record)
        record->qp_num = qp->qp_num;
    return record;
}

void ib_qp_set_state(struct ib_qp_record *record, const char *state)
{
    snprintf(record->state, sizeof(record->state), "%s", state);
}

/* Unsignalled WQEs at the end of a queue are not waited for, so they are not outstanding. */
UCS_INLINE void show_positions(const struct ib_sq *sq)
{
    struct ib_qp_record *record = sq->record;

    record->sw_pi = (uint16_t)sq->next;
    record->available = (uint16_t)(ib_sq_size(sq) - (sq->next - sq->done));
    record->unsignalled = (uint16_t)(sq->next - sq->signalled);
}

static void show_progress(const struct ib_sq *sq)
{
    show_positions(sq);
    sq->record->hw_ci = (uint16_t)sq->done;
    sq->record->outstanding = (uint16_t)(sq->signalled - sq->done);
}

bool ib_sq_init(struct ib_sq *sq, struct ib_iface *iface, bool tracked)
{
    sq->iface = iface;
    sq->qp_field = htobe32(sq->qp->qp_num << 8);
    ucs_list_init(&sq->held);
    ucs_list_init(&sq->advanced);
    STAILQ_INIT(&sq->ops);
    LIST_INSERT_HEAD(&iface->queues[sq->qp->qp_num % IB_BUCKETS], sq, bucket);
    sq->record = ib_qp_publish(sq->qp, iface->record, tracked);
    sq->regions = tracked ? calloc(ib_sq_size(sq), sizeof(*sq->regions)) : NULL;
    if (!sq->record || (tracked && !sq->regions))
        return false;
    ib_qp_set_state(sq->record, "INIT");
    ib_sq_rewind(sq);
    return true;
}

static void return_budget(struct ib_sq *sq)
{
    sq->iface->budget += (int)(sq->limit - sq->done);
    ucs_list_detach(&sq->held);
}

void ib_sq_cleanup(struct ib_sq *sq)
{
    if (sq->iface) {
        return_budget(sq);
        ucs_list_remove(&sq->advanced);
        LIST_REMOVE(sq, bucket);
    }
    if (sq->qp)
        ibv_destroy_qp(sq->qp);
    ucs_unpublish(sq->record);
    free(sq->regions);
    memset(sq, 0, sizeof(*sq));
}

void ib_sq_republish(struct ib_sq *sq, const void *parent)
{
    struct ib_qp_record *record = parent ? ib_qp_publish(sq->qp, parent, true) : NULL;

    if (!record)
        return;
    *record = *sq->record;
    ucs_unpublish(sq->record);
    sq->record = record;
}

void ib_sq_rewind(struct ib_sq *sq)
{
    return_budget(sq);
    sq->next = sq->limit = sq->rung = sq->done = sq->signalled = 0;
    sq->stopped = sq->faulted = sq->drained = sq->wants_signal = false;
    sq->epoch = sq->iface->epoch - 1;
    show_progress(sq);
}

struct ib_sq *ib_sq_find(const struct ib_iface *iface, uint32_t qp_num)
{
    struct ib_sq *sq;

    LIST_FOREACH (sq, &iface->queues[qp_num % IB_BUCKETS], bucket)
        if (sq->qp->qp_num == qp_num)
            break;
    return sq;
}

static void set_limit(struct ib_sq *sq, uint32_t limit)
{
    sq->iface->budget -= (int)(limit - sq->limit);
    sq->limit = limit;
}

/*
 * Queues keep unused budget and unsignalled WQEs only while half the budget is free, so however
 * many there are, the other half always comes back.
 */
static bool is_budget_low(const struct ib_iface *iface)
{
    return iface->budget < IB_SEND_BUDGET / 2;
}

bool ib_sq_extend(struct ib_sq *sq)
{
    /* One block is kept for the NOP that stops the queue. */
    const uint32_t free_blocks = ib_sq_size(sq) - 1 - (sq->next - sq->done);
    const uint32_t wanted = is_budget_low(sq->iface) ? IB_WQE_BLOCKS : IB_SIGNAL_INTERVAL;

    if (sq->stopped || free_blocks < IB_WQE_BLOCKS || sq->iface->budget < IB_WQE_BLOCKS)
        return false;
    set_limit(sq, sq->next + MIN(wanted, free_blocks));
    return true;
}

void ib_sq_trim(struct ib_sq *sq)
{
    set_limit(sq, sq->next);
}

/* The adapter has not seen the newest WQE yet, so it is not too late to ask for its CQE. */
bool ib_sq_ring(struct ib_sq *sq, bool lone)
{
    const struct ib_iface *iface = sq->iface;
    const bool scarce = iface->budget < iface->signal_below;

    if (scarce || sq->wants_signal || sq->next - sq->signalled >= IB_SIGNAL_INTERVAL) {
        struct ib_control_segment *control = ib_sq_at(sq, sq->last * IB_BLOCK);

        control->flags = htole32(IB_SIGNALLED);
        sq->signalled = sq->next;
        sq->wants_signal = false;
        sq->record->outstanding = (uint16_t)(sq->next - sq->done);
        /* So that the next WQE comes this way too. */
        if (scarce)
            ib_sq_trim(sq);
    }
    sq->epoch = iface->epoch;
    show_positions(sq);
    return sq->doorbell(sq, lone);
}

bool ib_sq_hold(struct ib_sq *sq)
{
    struct ib_iface *iface = sq->iface;

    ucs_list_append(&iface->held, &sq->held);
    iface->busy = true;
    iface->base.host->poll_soon(iface->base.host);
    return true;
}

bool ib_sq_signal(struct ib_sq *sq)
{
    if (sq->signalled == sq->next)
        return true;
    if (sq->rung == sq->next) {
        if (!ib_sq_extend(sq))
            return false;
        ib_post_empty(sq->link, sq->iface->driver->has_nop ? IB_FOR_NOP : IB_FOR_PROBE);
    }
    sq->wants_signal = true;
    ib_sq_ring(sq, false);
    return true;
}

/* WQEs that finished unsignalled are never reported, so a NOP marks the end of those that are. */
void ib_sq_stop(struct ib_sq *sq)
{
    if (sq->stopped)
        return;
    sq->stopped = true;
    ib_qp_modify(sq->qp, &(struct ibv_qp_attr){0}, IBV_QPS_ERR, 0);
    ib_qp_set_state(sq->record, "ERR");
    sq->drained = sq->done == sq->next;
    if (!sq->drained) {
        ib_post_empty(sq->link, IB_FOR_NOP);
        sq->wants_signal = true;
        ib_sq_ring(sq, false);
    }
    ib_sq_trim(sq);
}

static uint32_t position_of(const struct ib_sq *sq, uint16_t index)
{
    return sq->done + (uint16_t)(index - sq->done);
}

static uint32_t segments_at(const struct ib_sq *sq, uint32_t position)
{
    const struct ib_control_segment *control = ib_sq_at(sq, position * IB_BLOCK);

    return be32toh(control->qp_segments) & UINT8_MAX;
}

static uint32_t end_of(const struct ib_sq *sq, uint32_t position)
{
    return position + howmany(segments_at(sq, position), IB_BLOCK / IB_SEGMENT);
}

static void advance(struct ib_sq *sq, uint32_t position)
{
    sq->iface->budget += (int)(position - sq->done);
    sq->done = position;
    if (is_budget_low(sq->iface))
        ib_sq_trim(sq);
    show_progress(sq);
    ucs_list_enlist(&sq->iface->advanced, &sq->advanced);
    sq->iface->busy = true;
}

void ib_sq_completed(struct ib_sq *sq, uint16_t index)
{
    const uint32_t position = position_of(sq, index);

    if (position - sq->done >= sq->next - sq->done)
        return;
    sq->record->completions++;
    sq->link->shows_life = true;
    advance(sq, end_of(sq, position));
    sq->drained = sq->stopped && sq->done == sq->next;
}

/* A timeout says that the path is broken, not the work: only then is failover worth trying. */
static ucs_status_t status_of(enum ibv_wc_status status)
{
    switch (status) {
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
    case IBV_WC_REM_ACCESS_ERR:
        return UCS_ERR_INVALID_ADDR;
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_LOC_QP_OP_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
        return UCS_ERR_IO_ERROR;
    default:
        return UCS_ERR_ENDPOINT_TIMEOUT;
    }
}

void ib_sq_failed(struct ib_sq *sq, uint16_t index, enum ibv_wc_status status, unsigned syndrome,
                  unsigned vendor_syndrome)
{
    const uint32_t position = position_of(sq, index);

    if (position - sq->done >= sq->next - sq->done)
        return;
    /* The first error is for the first WQE that did not finish; the rest are flushed. */
    if (!sq->faulted) {
        sq->faulted = true;
        sq->record->errors++;
        advance(sq, position);
        ib_link_fail(sq->link, status_of(status), "%s (syndrome 0x%x, vendor 0x%x)",
                     ibv_wc_status_str(status), syndrome, vendor_syndrome);
    }
    sq->drained = end_of(sq, position) == sq->next;
    sq->iface->busy = true;
}

void ib_sq_finish_op(struct ib_sq *sq, ucs_status_t status)
{
    struct ib_iface *iface = sq->iface;
    struct ib_op *op = STAILQ_FIRST(&sq->ops);
    struct uct_completion *completion = op->completion;

    STAILQ_REMOVE_HEAD(&sq->ops, list);
    if (op->bounce) {
        if (op->result && status == UCS_OK)
            ucs_copy(op->result, op->bounce->data, op->length);
        op->bounce->next = iface->bounces;
        iface->bounces = op->bounce;
    }
    ucs_pool_put(&iface->ops, op);
    if (completion)
        completion->done(completion, status);
}

unsigned ib_sq_retire(struct ib_sq *sq)
{
    unsigned count = 0;

    for (; !STAILQ_EMPTY(&sq->ops) && (int32_t)(sq->done - STAILQ_FIRST(&sq->ops)->end) >= 0;
         count++)
        ib_sq_finish_op(sq, UCS_OK);
    return count;
}

void ib_sq_abort(struct ib_sq *sq, ucs_status_t status)
{
    while (!STAILQ_EMPTY(&sq->ops))
        ib_sq_finish_op(sq, status);
}

static void add_piece(struct ib_wqe *wqe, uint64_t address, uint32_t length, uint32_t lkey)
{
    wqe->pieces[wqe->piece_count++] = (struct ibv_sge){address, length, lkey};
    wqe->length += length;
}

/* Returns the segment's size. */
static uint32_t read_data(const struct ib_sq *sq, uint32_t offset, struct ib_wqe *wqe)
{
    const struct ib_data_segment *segment = ib_sq_at(sq, offset);
    const uint32_t length = be32toh(segment->length) & ~IB_INLINE_SEGMENT;

    if (length == be32toh(segment->length)) {
        wqe->all_inline = false;
        add_piece(wqe, be64toh(segment->address), length, be32toh(segment->lkey));
        return IB_SEGMENT;
    }

    const uint32_t body = (offset + sizeof(segment->length)) & sq->byte_mask;
    const uint32_t before_wrap = MIN(length, sq->byte_mask + 1 - body);

    add_piece(wqe, (uintptr_t)sq->ring + body, before_wrap, sq->inline_lkey);
    if (before_wrap < length)
        add_piece(wqe, (uintptr_t)sq->ring, length - before_wrap, sq->inline_lkey);
    return roundup(sizeof(segment->length) + length, IB_SEGMENT);
}

void ib_sq_read(const struct ib_sq *sq, uint32_t position, struct ib_wqe *wqe)
{
    const struct ib_control_segment *control = ib_sq_at(sq, position * IB_BLOCK);
    const uint32_t end = position * IB_BLOCK + segments_at(sq, position) * IB_SEGMENT;
    uint32_t offset = position * IB_BLOCK + IB_SEGMENT;

    wqe->opcode = be32toh(control->index_opcode) & UINT8_MAX;
    wqe->immediate = control->immediate;
    wqe->blocks = end_of(sq, position) - position;
    wqe->signalled = control->flags != 0;
    wqe->all_inline = true;
    wqe->remote_address = wqe->rkey = wqe->length = wqe->piece_count = 0;
    if (ib_is_one_sided(wqe->opcode)) {
        const struct ib_remote_segment *remote = ib_sq_at(sq, offset);

        wqe->remote_address = be64toh(remote->address);
        wqe->rkey = be32toh(remote->rkey);
        offset += IB_SEGMENT;
    }
    if (ib_is_atomic(wqe->opcode)) {
        const struct ib_atomic_segment *atomic = ib_sq_at(sq, offset);

        wqe->operand = be64toh(atomic->operand);
        wqe->compare = be64toh(atomic->compare);
        offset += IB_SEGMENT;
    }
    while (offset != end && wqe->opcode != IB_OPCODE_MMO)
        offset += read_data(sq, offset, wqe);
}

uint32_t ib_wqe_packets(const struct ib_sq *sq, const struct ib_wqe *wqe)
{
    const bool silent = wqe->opcode == IB_OPCODE_NOP || wqe->opcode == IB_OPCODE_MMO;

    return silent ? 0 : ib_sq_packets(sq, MAX(wqe->length, 1));
}

uint32_t ib_sq_psn_at(const struct ib_sq *sq, uint32_t position)
{
    uint32_t psn = ib_sq_psn(sq);

    for (struct ib_wqe wqe; position != sq->next; position += wqe.blocks) {
        ib_sq_read(sq, position, &wqe);
        psn -= ib_wqe_packets(sq, &wqe);
    }
    return psn & IB_PSN_MASK;
}
