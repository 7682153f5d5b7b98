/* The operations that outlive their call: copied and zero-copy sends, rma, and flushes. */
#include "uct/ib/post.h"

bool ib_link_admit(struct ib_link *link)
{
    bool (*claim)(struct ib_link * link) = link->iface->driver->claim;

    return link->phase == IB_OPEN && link->owned && (!claim || claim(link)) &&
           ib_sq_extend(link->sq);
}

static bool add_bounces(struct ib_iface *iface)
{
    if (!ib_chunks_grow(&iface->send_chunks, iface->device->adapter))
        return false;
    for (unsigned i = 0; i < IB_CHUNK_BUFFERS; i++) {
        struct ib_bounce *bounce = &iface->send_chunks.newest->buffers[i];

        bounce->next = iface->bounces;
        iface->bounces = bounce;
    }
    iface->record->send_buffers = iface->send_chunks.count;
    return true;
}

bool ib_iface_provide(struct ib_iface *iface, bool bounce)
{
    if (!iface->spare_op)
        iface->spare_op = ucs_pool_get(&iface->ops);
    return iface->spare_op && (!bounce || iface->bounces || add_bounces(iface));
}

static struct ib_op *add_op(struct ib_sq *sq, struct uct_completion *completion, bool bounce)
{
    struct ib_iface *iface = sq->iface;
    struct ib_op *op = iface->spare_op;

    iface->spare_op = NULL;
    *op = (struct ib_op){.end = sq->next, .completion = completion};
    if (bounce) {
        op->bounce = iface->bounces;
        iface->bounces = op->bounce->next;
    }
    STAILQ_INSERT_TAIL(&sq->ops, op, list);
    return op;
}

void ib_submit_op(struct ib_sq *sq, size_t length)
{
    ucs_container_of(sq->ops.stqh_last, struct ib_op, list)->end = sq->next;
    sq->wants_signal = true;
    if (length >= IB_LARGE)
        ib_sq_ring(sq, false);
    else
        ib_sq_submit(sq);
}

static struct ibv_sge piece_of(const struct ib_bounce *bounce, size_t length)
{
    return (struct ibv_sge){(uintptr_t)bounce->data, (uint32_t)length, bounce->lkey};
}

static void post_message(struct ib_link *link, unsigned type, struct ib_wqe *wqe, size_t length)
{
    wqe->opcode = IB_OPCODE_SEND;
    wqe->immediate = link->immediate | type;
    link->sent++;
    link->iface->driver->post(link, wqe, IB_FOR_SEND);
    ib_submit_op(link->sq, length);
}

void *ib_reserve(struct uct_link *base, size_t length)
{
    struct ib_link *link = ib_link_of(base);

    (void)length;
    if (!ib_link_may_send(link) || !ib_iface_provide(link->iface, true))
        return NULL;
    return link->iface->bounces->data + IB_WORD;
}

void ib_post_bounced(struct ib_link *link, unsigned type, uint64_t word, size_t length)
{
    const struct ib_bounce *bounce = add_op(link->sq, NULL, true)->bounce;
    struct ib_wqe wqe;

    /* Not an initialiser: clearing all of it would cost more than the post. */
    wqe.header_length = 0;
    wqe.pieces[0] = piece_of(bounce, IB_WORD + length);
    wqe.piece_count = 1;
    memcpy(bounce->data, &word, IB_WORD);
    post_message(link, type, &wqe, length);
}

bool ib_send_bounced(struct ib_link *link, unsigned type, uint64_t word, const void *data,
                     size_t length)
{
    void *room = ib_reserve(&link->base, length);

    if (!room)
        return false;
    memcpy(room, data, length);
    ib_post_bounced(link, type, word, length);
    return true;
}

bool ib_send_pieces(struct uct_link *base, unsigned type, uint64_t word,
                    const struct uct_piece *pieces, unsigned count,
                    struct uct_completion *completion)
{
    struct ib_link *link = ib_link_of(base);
    struct ib_wqe wqe = {.header = &word, .header_length = IB_WORD};

    if (!ib_link_may_send(link) || !ib_iface_provide(link->iface, false))
        return false;
    /* To the adapter a length of 0 means 2 GiB. */
    for (const struct uct_piece *piece = pieces; piece < pieces + count; piece++)
        if (piece->length)
            wqe.pieces[wqe.piece_count++] = (struct ibv_sge){
                (uintptr_t)piece->buffer, (uint32_t)piece->length, ib_lkey(piece->memory)};
    add_op(link->sq, completion, false)->borrows = true;
    post_message(link, type, &wqe, IB_LARGE);
    return true;
}

bool ib_stage_rma(struct ib_link *link, const struct uct_rma *rma, struct ibv_sge *local)
{
    if (!ib_iface_provide(link->iface, !rma->memory))
        return false;

    struct ib_op *op = add_op(link->sq, rma->completion, !rma->memory);

    if (rma->memory) {
        op->borrows = true;
        *local =
            (struct ibv_sge){(uintptr_t)rma->buffer, (uint32_t)rma->length, ib_lkey(rma->memory)};
        return true;
    }
    *local = piece_of(op->bounce, rma->length);
    if (rma->opcode == UCT_PUT) {
        memcpy(op->bounce->data, rma->buffer, rma->length);
    } else {
        op->result = rma->buffer;
        op->length = (uint32_t)rma->length;
    }
    if (link->sq->regions)
        ib_sq_note_region(link->sq, rma);
    return true;
}

/*
 * After a loss, Soft-RoCE in Linux 6.12 can abandon a read half way, fail the QP, and still report
 * that read as a success. So the last packet is a read of its own, which would then be flushed.
 */
static void read_all_but_a_packet(struct ib_link *link, struct ib_wqe *wqe)
{
    const uint32_t length = wqe->pieces[0].length, head = (length - 1) & ~link->sq->mtu_mask;

    if (head == 0)
        return;
    wqe->pieces[0].length = head;
    link->iface->driver->post(link, wqe, IB_FOR_READ);
    wqe->pieces[0].length = length - head;
    wqe->pieces[0].addr += head;
    wqe->remote_address += head;
}

bool ib_post_rma(struct ib_link *link, const struct uct_rma *rma)
{
    static const struct {
        enum ib_opcode opcode;
        enum ib_purpose purpose;
    } kinds[] = {[UCT_PUT] = {IB_OPCODE_WRITE, IB_FOR_WRITE},
                 [UCT_GET] = {IB_OPCODE_READ, IB_FOR_READ},
                 [UCT_FETCH_ADD] = {IB_OPCODE_FETCH_ADD, IB_FOR_ATOMIC},
                 [UCT_COMPARE_SWAP] = {IB_OPCODE_COMPARE_SWAP, IB_FOR_ATOMIC}};
    struct ib_wqe wqe;

    if (!ib_link_has_room(link) || !ib_stage_rma(link, rma, wqe.pieces))
        return false;
    wqe.opcode = kinds[rma->opcode].opcode;
    wqe.immediate = 0;
    wqe.remote_address = rma->remote_address;
    wqe.rkey = ib_rkey(rma);
    wqe.operand = rma->operand;
    wqe.compare = rma->opcode == UCT_COMPARE_SWAP ? rma->compare : 0;
    wqe.header_length = 0;
    wqe.piece_count = 1;
    if (rma->opcode == UCT_GET && ib_is_soft_roce(link->iface))
        read_all_but_a_packet(link, &wqe);
    link->iface->driver->post(link, &wqe, kinds[rma->opcode].purpose);
    ib_submit_op(link->sq, rma->length);
    return true;
}

void ib_post_empty(struct ib_link *link, enum ib_purpose purpose)
{
    struct ib_sq *sq = link->sq;
    const bool dc = link->iface->driver->shares_queues, writes = purpose == IB_FOR_PROBE;
    const uint32_t start = sq->next * IB_BLOCK, header_end = ib_wqe_begin(link, dc);
    const uint32_t end = writes ? ib_wqe_remote(sq, header_end, 0, 0) : header_end;

    sq->last = sq->next;
    ib_wqe_end(sq, ib_sq_at(sq, start), writes ? IB_OPCODE_WRITE : IB_OPCODE_NOP, 0, end - start,
               purpose, 0, writes && !dc);
}

ucs_status_t ib_flush(struct uct_link *base, struct uct_completion *completion)
{
    struct ib_link *link = ib_link_of(base);
    struct ib_sq *sq = link->sq;

    if (link->phase >= IB_STOPPING || !base->ready || !link->owned)
        return UCS_ERR_NO_RESOURCE;
    if (ib_sq_is_idle(sq))
        return UCS_OK;
    if (!ib_iface_provide(link->iface, false) || !ib_sq_signal(sq))
        return UCS_ERR_NO_RESOURCE;
    add_op(sq, completion, false)->is_flush = true;
    return UCS_INPROGRESS;
}
