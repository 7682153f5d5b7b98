/*
 * What a failed RC link had delivered. The peer's QP stopped at some PSN; every WQE that ends at or
 * before it was executed there, and no other was executed whole.
 */
#include "uct/ib/receive.h"

void ib_halt(struct uct_link *base)
{
    ib_link_fail(ib_link_of(base), UCS_ERR_ENDPOINT_TIMEOUT, "halted to change paths");
}

/* The count of messages lets the sender check the PSN, which verbs do not promise after an error.
 */
ucs_status_t ib_receipt(struct uct_link *base, struct uct_receipt *receipt)
{
    const struct ib_link *link = ib_link_of(base);
    struct ibv_qp_init_attr unused;
    struct ibv_qp_attr attr;

    if (link->phase != IB_FAILED || !base->ready ||
        ibv_query_qp(link->sq->qp, &attr, IBV_QP_STATE | IBV_QP_RQ_PSN, &unused) != 0 ||
        attr.qp_state != IBV_QPS_ERR)
        return UCS_ERR_IO_ERROR;
    *receipt =
        (struct uct_receipt){link->token ^ 1, attr.rq_psn & IB_PSN_MASK, ib_link_received(link)};
    return UCS_OK;
}

static bool is_message(const struct ib_wqe *wqe)
{
    return wqe->opcode == IB_OPCODE_SEND && !(wqe->immediate & IB_CREDIT_FLAG);
}

/* Finds the first WQE that the peer did not execute. */
static bool find_cut(const struct ib_link *link, const struct uct_receipt *receipt, uint32_t *cut)
{
    const struct ib_sq *sq = link->sq;
    const uint32_t arrived = (receipt->position - ib_sq_psn_at(sq, sq->done)) & IB_PSN_MASK;
    uint32_t packets = 0, lost_messages = 0;
    struct ib_wqe wqe;

    *cut = sq->done;
    for (uint32_t position = sq->done; position != sq->next; position += wqe.blocks) {
        ib_sq_read(sq, position, &wqe);
        packets += ib_wqe_packets(sq, &wqe);
        if (packets <= arrived)
            *cut = position + wqe.blocks;
        else
            lost_messages += is_message(&wqe);
    }
    return arrived <= packets && link->sent - lost_messages == receipt->messages;
}

static void hand_back(const struct ib_sq *sq, uint32_t position, const struct ib_wqe *wqe,
                      struct uct_salvage *salvage)
{
    uint64_t bytes[IB_BUFFER_SIZE / IB_WORD] = {0};
    char *cursor = (char *)bytes;

    for (unsigned i = 0; i < wqe->piece_count; i++)
        cursor =
            mempcpy(cursor, (const void *)(uintptr_t)wqe->pieces[i].addr, wqe->pieces[i].length);
    if (is_message(wqe))
        salvage->message(salvage, wqe->immediate % UCT_TYPES, bytes[0], bytes + 1,
                         wqe->length - IB_WORD);
    else
        salvage->put(salvage, sq->regions[position % ib_sq_size(sq)], wqe->remote_address, bytes,
                     wqe->length);
}

/* How an operation ends that the adapter never reported. */
static ucs_status_t outcome_of(const struct ib_wqe *wqe, bool executed)
{
    if (is_message(wqe) || (executed && wqe->opcode == IB_OPCODE_WRITE))
        return UCS_OK;
    /* Its answer is lost, and to ask again would do it twice. */
    if (executed && ib_is_atomic(wqe->opcode))
        return UCS_ERR_IO_ERROR;
    return UCS_ERR_NO_PROGRESS;
}

static bool has_carried_work(const struct ib_link *link)
{
    const uint64_t *wqes = link->sq->record->wqes;

    return wqes[IB_FOR_SEND] || wqes[IB_FOR_WRITE] || wqes[IB_FOR_READ] || wqes[IB_FOR_ATOMIC];
}

ucs_status_t ib_salvage(struct uct_link *base, const struct uct_receipt *receipts, size_t count,
                        struct uct_salvage *salvage)
{
    struct ib_link *link = ib_link_of(base);
    struct ib_sq *sq = link->sq;
    bool executed = true;
    struct ib_wqe wqe;
    uint32_t cut;

    while (count && receipts[count - 1].link != link->token)
        count--;
    if (!count)
        return has_carried_work(link) ? UCS_ERR_NO_ELEM : UCS_OK;
    if (link->phase != IB_FAILED || !sq->drained || !find_cut(link, &receipts[count - 1], &cut))
        return UCS_ERR_OUT_OF_RANGE;
    for (uint32_t position = sq->done; position != sq->next; position += wqe.blocks) {
        const struct ib_op *op = STAILQ_FIRST(&sq->ops);

        ib_sq_read(sq, position, &wqe);
        executed &= position != cut;

        const uint32_t end = position + wqe.blocks;
        const bool repeatable = op && op->end == end && op->completion && !op->is_flush;

        if (!executed &&
            (is_message(&wqe) || (wqe.opcode == IB_OPCODE_WRITE && wqe.length && !repeatable)))
            hand_back(sq, position, &wqe, salvage);
        while ((op = STAILQ_FIRST(&sq->ops)) && op->end == end)
            ib_sq_finish_op(sq, op->is_flush ? UCS_ERR_NO_PROGRESS : outcome_of(&wqe, executed));
    }
    return UCS_OK;
}
