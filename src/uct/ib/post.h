/*
 * Writing WQEs. `dc` is a constant wherever these are used: DC adds an address vector, and RC
 * counts PSNs, and neither pays for the other.
 */
#ifndef UCT_IB_POST_H
#define UCT_IB_POST_H

#include "uct/ib/link.h"

static inline bool ib_is_soft_roce(const struct ib_iface *iface)
{
    return iface->device->adapter->attr.vendor_id == 0xffffff;
}

UCS_INLINE bool ib_link_has_room(struct ib_link *link)
{
    return ucs_likely(link->sq->limit - link->sq->next >= IB_WQE_BLOCKS) || ib_link_admit(link);
}

UCS_INLINE bool ib_link_may_send(struct ib_link *link)
{
    return link->sent != link->send_limit && ib_link_has_room(link);
}

/* Returns the offset of the segment after the control segment and the address vector. */
UCS_INLINE uint32_t ib_wqe_begin(const struct ib_link *link, bool dc)
{
    const uint32_t offset = link->sq->next * IB_BLOCK + IB_SEGMENT;

    if (!dc)
        return offset;
    /* Whatever lies past a short vector is overwritten or ignored. */
    memcpy(ib_sq_at(link->sq, offset), link->vector, IB_VECTOR_MAX);
    return offset + link->vector_size;
}

/* Writes the control segment and counts the WQE, which takes `packets` PSNs. */
UCS_INLINE void ib_wqe_end(struct ib_sq *sq, struct ib_control_segment *control, uint32_t opcode,
                           uint32_t immediate, uint32_t size, enum ib_purpose purpose,
                           uint32_t length, uint32_t packets)
{
    const uint32_t position = sq->next, qp_field = sq->qp_field;
    struct ib_qp_record *record = sq->record;

    sq->next = position + howmany(size, IB_BLOCK);
    record->wqes[purpose]++;
    record->bytes += length;
    record->next_psn += packets;
    control->index_opcode = htobe32((uint32_t)(uint16_t)position << 8 | opcode);
    control->qp_segments = qp_field | htobe32(howmany(size, IB_SEGMENT));
    control->flags = 0;
    control->immediate = immediate;
}

/* The same, for a WQE that has data and whose last segment ends at `offset`. */
UCS_INLINE void ib_wqe_end_at(struct ib_sq *sq, uint32_t offset, uint32_t opcode,
                              uint32_t immediate, enum ib_purpose purpose, uint32_t length,
                              bool takes_psns)
{
    const uint32_t start = sq->next * IB_BLOCK;

    sq->last = sq->next;
    ib_wqe_end(sq, ib_sq_at(sq, start), opcode, immediate, offset - start, purpose, length,
               takes_psns ? ib_sq_packets(sq, length) : 0);
}

/* An inline segment of a word, unless that is NULL, and some bytes. Returns where it ends. */
UCS_INLINE uint32_t ib_wqe_inline(const struct ib_sq *sq, uint32_t offset, const uint64_t *word,
                                  const void *data, uint32_t length)
{
    const uint32_t header = word ? IB_WORD : 0,
                   count = htobe32(IB_INLINE_SEGMENT | (header + length));
    char *segment = ib_sq_at(sq, offset), *body = segment + sizeof(count) + header;
    const size_t room = (size_t)(sq->ring + sq->byte_mask + 1 - body);

    memcpy(segment, &count, sizeof(count));
    if (word)
        memcpy(segment + sizeof(count), word, IB_WORD);
    if (ucs_likely(length <= room)) {
        ucs_copy(body, data, length);
    } else {
        memcpy(body, data, room);
        memcpy(sq->ring, (const char *)data + room, length - room);
    }
    return offset + roundup(sizeof(count) + header + length, IB_SEGMENT);
}

UCS_INLINE uint32_t ib_wqe_remote(const struct ib_sq *sq, uint32_t offset, uint64_t address,
                                  uint32_t rkey)
{
    *(struct ib_remote_segment *)ib_sq_at(sq, offset) =
        (struct ib_remote_segment){htobe64(address), htobe32(rkey), 0};
    return offset + IB_SEGMENT;
}

/*
 * The first WQE since a poll goes at once. Those after it are a burst, and share doorbells. This
 * and what it calls return true, so that a send can end in a jump.
 */
UCS_INLINE bool ib_sq_submit(struct ib_sq *sq)
{
    if (sq->epoch != sq->iface->epoch)
        return ib_sq_ring(sq, true);
    if (sq->next - sq->rung >= IB_BURST)
        return ib_sq_ring(sq, false);
    return !ucs_list_empty(&sq->held) || ib_sq_hold(sq);
}

/* Any WQE that has data, but MMO. The caller has made room, and submits it. */
UCS_INLINE void ib_post(struct ib_link *link, const struct ib_wqe *wqe, enum ib_purpose purpose,
                        bool dc)
{
    struct ib_sq *sq = link->sq;
    uint32_t offset = ib_wqe_begin(link, dc), length = wqe->header_length;

    if (ib_is_one_sided(wqe->opcode))
        offset = ib_wqe_remote(sq, offset, wqe->remote_address, wqe->rkey);
    if (ib_is_atomic(wqe->opcode)) {
        *(struct ib_atomic_segment *)ib_sq_at(sq, offset) =
            (struct ib_atomic_segment){htobe64(wqe->operand), htobe64(wqe->compare)};
        offset += IB_SEGMENT;
    }
    if (length)
        offset = ib_wqe_inline(sq, offset, NULL, wqe->header, length);
    for (unsigned i = 0; i < wqe->piece_count; i++, offset += IB_SEGMENT) {
        *(struct ib_data_segment *)ib_sq_at(sq, offset) = ib_data_segment(wqe->pieces[i]);
        length += wqe->pieces[i].length;
    }
    ib_wqe_end_at(sq, offset, wqe->opcode, wqe->immediate, purpose, length, !dc);
}

UCS_INLINE void ib_commit(struct ib_link *link, unsigned type, uint64_t word, const void *data,
                          size_t length, bool dc)
{
    if (length > IB_INLINE_MAX)
        return ib_post_bounced(link, type, word, length);

    struct ib_sq *sq = link->sq;
    const uint32_t end = ib_wqe_inline(sq, ib_wqe_begin(link, dc), &word, data, (uint32_t)length);

    link->sent++;
    ib_wqe_end_at(sq, end, IB_OPCODE_SEND, link->immediate | type, IB_FOR_SEND,
                  (uint32_t)(IB_WORD + length), !dc);
    ib_sq_submit(sq);
}

UCS_INLINE bool ib_send(struct ib_link *link, unsigned type, uint64_t word, const void *data,
                        size_t length, bool dc)
{
    if (length > IB_INLINE_MAX)
        return ib_send_bounced(link, type, word, data, length);
    if (!ib_link_may_send(link))
        return false;
    ib_commit(link, type, word, data, length, dc);
    return true;
}

UCS_INLINE uint32_t ib_rkey(const struct uct_rma *rma)
{
    uint32_t rkey;

    memcpy(&rkey, rma->key, sizeof(rkey));
    return rkey;
}

UCS_INLINE void ib_sq_note_region(struct ib_sq *sq, const struct uct_rma *rma)
{
    sq->regions[sq->next & sq->byte_mask / IB_BLOCK] = rma->region;
}

UCS_INLINE bool ib_rma(struct ib_link *link, const struct uct_rma *rma, bool dc)
{
    if (rma->completion || rma->length > IB_INLINE_MAX)
        return ib_post_rma(link, rma);
    if (!ib_link_has_room(link))
        return false;

    struct ib_sq *sq = link->sq;
    uint32_t offset = ib_wqe_remote(sq, ib_wqe_begin(link, dc), rma->remote_address, ib_rkey(rma));

    if (!dc)
        ib_sq_note_region(sq, rma);
    offset = ib_wqe_inline(sq, offset, NULL, rma->buffer, (uint32_t)rma->length);
    ib_wqe_end_at(sq, offset, IB_OPCODE_WRITE, 0, IB_FOR_WRITE, (uint32_t)rma->length, !dc);
    ib_sq_submit(sq);
    return true;
}

#endif
